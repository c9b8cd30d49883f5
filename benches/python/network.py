"""Publishing to and receiving from a real server, against redis-py with hiredis."""

import socket
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice, repeat
from time import perf_counter_ns

import redis

import libpubsub
from harness import PAYLOAD, compare, require, wanted

MESSAGES = 50_000
PIPELINE = 1000


@contextmanager
def redis_server() -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = ["redis-server", "--port", str(port), "--bind", "127.0.0.1", "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            require(any("ready to accept" in line.lower() for line in server.stdout), "the server did not start")
            yield port
        finally:
            server.kill()


def publish_ours(port: int) -> float:
    with libpubsub.Broker.connect(f"redis://127.0.0.1:{port}") as broker:
        start = perf_counter_ns()
        for _ in repeat(None, MESSAGES):
            broker.publish("news", PAYLOAD)
        broker.flush()
        return (perf_counter_ns() - start) / MESSAGES


def publish_pipelined(port: int) -> float:
    with redis.Redis("127.0.0.1", port) as client, client.pipeline(transaction=False) as pipeline:
        client.ping()
        start = perf_counter_ns()
        for _ in repeat(None, MESSAGES // PIPELINE):
            for _ in repeat(None, PIPELINE):
                pipeline.publish("news", PAYLOAD)
            pipeline.execute()
        return (perf_counter_ns() - start) / MESSAGES


def timed_feed(port: int, receive: Callable[[int], int]) -> float:
    """From reading the first of another process's pipelined publishes until reading the last."""
    command = ["redis-benchmark", "-p", str(port), "-c", "1", "-P", str(PIPELINE), "-n", str(MESSAGES), "-q"]
    with subprocess.Popen([*command, "publish", "news", "x" * len(PAYLOAD)], stdout=subprocess.DEVNULL) as feeder:
        received = receive(1)
        start = perf_counter_ns()
        received += receive(MESSAGES - 1)
        elapsed = perf_counter_ns() - start
    require(feeder.returncode == 0 and received == MESSAGES * len(PAYLOAD), "a message was lost")
    return elapsed / (MESSAGES - 1)


def receive_ours(port: int) -> float:
    with libpubsub.Broker.connect(f"redis://127.0.0.1:{port}") as broker, broker.mailbox() as box:
        box.subscribe("news")
        broker.flush()
        return timed_feed(port, lambda count: sum(len(message.data) for message in islice(box, count)))


def receive_redis_py(port: int) -> float:
    with redis.Redis("127.0.0.1", port) as client, client.pubsub() as listening:
        listening.subscribe("news")
        messages = listening.listen()
        require(next(messages)["type"] == "subscribe", "the subscription was not acknowledged")
        return timed_feed(port, lambda count: sum(len(message["data"]) for message in islice(messages, count)))


def run() -> None:
    if not wanted("python.redis.publish") and not wanted("python.redis.receive"):
        return
    require(redis.utils.HIREDIS_AVAILABLE, "hiredis is missing")
    with redis_server() as port:
        what, peer = "Python: publish through a server, until flush returns", "redis-py with hiredis, pipelined"
        compare(
            "python.redis.publish", what, lambda: publish_ours(port), peer, lambda: publish_pipelined(port), ">=5", 5
        )
        what, peer = "Python: receive from a server", "redis-py with hiredis"
        compare(
            "python.redis.receive", what, lambda: receive_ours(port), peer, lambda: receive_redis_py(port), ">=6", 5
        )
