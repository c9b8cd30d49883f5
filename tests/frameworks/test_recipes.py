"""The recipes in examples/python, each on the bus and moved to Redis."""

import concurrent.futures
import os
from contextlib import ExitStack, closing

import libpubsub
from clients import EventStream, WebSocket, http
from redis_server import RedisServer
from servers import Servers, counting, eventually, on_another_worker


def test_rooms_reach_every_worker_while_one_is_killed_and_replaced(servers, url):
    room = servers.uvicorn("rooms:app", "--workers", "4") + "/rooms/a*"
    with ExitStack() as stack:

        def client(kind, address, *known):
            return stack.enter_context(closing(on_another_worker(lambda: kind(address), known)))

        speaker = client(WebSocket, room)
        stream = client(EventStream, f"{room}/events", speaker.worker)
        victim = client(WebSocket, room, speaker.worker, stream.worker)
        fourth = client(WebSocket, room, speaker.worker, stream.worker, victim.worker)
        http("POST", room.replace("*", "b"), data="another room")
        http("POST", room, data="two\n\nlines")
        assert [each.receive() for each in (speaker, stream, victim, fourth)] == [{"text": "two\n\nlines"}] * 4

        with counting(speaker.send) as sent:
            assert victim.receive() == {"text": "0"}
            servers.kill(victim.worker)
            newcomer = client(WebSocket, room, speaker.worker, stream.worker, victim.worker, fourth.worker)
        for each in speaker, stream, fourth:
            assert [int(each.receive()["text"]) for _ in sent] == sent
        first = int(newcomer.receive()["text"])
        assert [int(newcomer.receive()["text"]) for _ in sent[first + 1 :]] == sent[first + 1 :]

    # Clients that leave free their subscriptions.
    with libpubsub.Broker.connect(url) as broker:
        eventually(lambda: broker.publish_confirmed("room:a*", "{}") == 0)


def cached_everywhere(address, price, count):
    """Wait until count workers answer with this price from their caches, and return them."""
    workers = set()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:

        def ask():
            answers = pool.map(lambda _: http("GET", address).json(), range(4))
            workers.update(each["worker"] for each in answers if each["cached"] and each["price"] == price)
            return len(workers) == count

        eventually(ask)
    return workers


def test_a_change_reaches_the_caches_of_preloaded_workers_and_of_a_replacement(servers):
    tea = servers.gunicorn("prices:app", "--workers", "3") + "/prices/tea"
    for price in 1, 2:
        http("PUT", tea, json=price)
        workers = cached_everywhere(tea, price, 3)
    servers.kill(victim := workers.pop())
    for price in 3, 4:
        eventually(lambda: not is_running(victim))
        http("PUT", tea, json=price)
        assert cached_everywhere(tea, price, 3) > workers


def is_running(process):
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    return True


def test_no_price_stays_stale_through_an_outage(tmp_path):
    with RedisServer() as redis, closing(Servers(redis.url, tmp_path)) as servers:
        tea = servers.gunicorn("prices:app", "--workers", "2") + "/prices/tea"
        http("PUT", tea, json=1)
        cached_everywhere(tea, 1, 2)
        redis.kill()
        http("PUT", tea, json=2)
        eventually(lambda: [http("GET", tea).json()["price"] for _ in range(6)] == [2] * 6)
        redis.restart()
        cached_everywhere(tea, 2, 2)
