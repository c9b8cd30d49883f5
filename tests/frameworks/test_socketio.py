"""python-socketio's managers, under real servers and with real WebSocket clients."""

import asyncio
import datetime
import functools
import json
import pickle
import queue
import subprocess
import sys
import types
from contextlib import ExitStack, closing

import pytest
import socketio

import libpubsub
from libpubsub.contrib.socketio import AsyncManager, Manager
from servers import PATIENCE, counting, eventually, on_another_worker


class Client:
    def __init__(self, address):
        self._heard = queue.Queue()
        self.socket = socketio.Client(reconnection=False, handle_sigint=False, request_timeout=PATIENCE)
        self.socket.on("said", self._heard.put)
        self.socket.on("question", lambda: {"answer": b"\xff"})
        # The client would handle each message on a thread of its own, and so in any order.
        trigger = self.socket.eio._trigger_event
        self.socket.eio._trigger_event = lambda *event, **options: trigger(*event, **{**options, "run_async": False})
        self.socket.connect(f"http://{address}", transports=["websocket"], wait_timeout=PATIENCE)
        self.worker = self.socket.call("worker", timeout=PATIENCE)

    def receive(self):
        return self._heard.get(timeout=PATIENCE)

    def close(self):
        if connection := self.socket.eio.ws:
            connection.abort()
            self.socket.eio.wait()
            connection.shutdown()


START = {
    "threads": lambda servers: servers.gunicorn("socketio_chat:wsgi('threading')", "-w2", "--threads=8"),
    "gevent": lambda servers: servers.gunicorn("socketio_chat:wsgi('gevent')", "-w2", "-kgevent"),
    "asyncio": lambda servers: servers.uvicorn("socketio_chat:asgi", "--factory", "--workers", "2"),
}


@pytest.mark.parametrize("mode", START)
def test_clients_miss_nothing_while_another_worker_is_killed_and_replaced(servers, url, mode):
    address = START[mode](servers)
    with ExitStack() as stack:

        def client(*known):
            return stack.enter_context(closing(on_another_worker(lambda: Client(address), known)))

        emitter = stack.enter_context(closing(Manager(url, write_only=True)))
        survivor = client()
        victim = client(survivor.worker)
        survivor.socket.emit("say", {"binary": [b"\0"]})
        assert [survivor.receive(), victim.receive()] == [{"binary": [b"\0"]}] * 2

        with counting(lambda number: emitter.emit("said", number, to="chat*")) as sent:
            assert victim.receive() == 0
            servers.kill(victim.worker)
            newcomer = client(survivor.worker, victim.worker)
        assert [survivor.receive() for _ in sent] == sent
        first = newcomer.receive()
        assert [newcomer.receive() for _ in sent[first + 1 :]] == sent[first + 1 :]

        newcomer.socket.emit("ask", survivor.socket.get_sid())
        assert newcomer.receive() == {"answer": b"\xff"}

        emitter.emit("said", "not for a room whose name is no pattern", to="chatter")
        emitter.enter_room(survivor.socket.get_sid(), "/", "private")
        emitter.emit("said", "private", to="private")
        emitter.emit("said", "public")
        assert [survivor.receive(), survivor.receive(), newcomer.receive()] == ["private", "public", "public"]


def listening(manager):
    """Give the manager a server, and return a queue of what it would emit."""
    heard = queue.Queue()
    socketio.Server(async_mode="threading", client_manager=manager)
    manager._handle_emit = lambda message: heard.put(message["data"][0])
    manager.connect("a client", "/")
    return functools.partial(heard.get, timeout=PATIENCE)


def test_a_rooms_events_go_only_to_its_workers_from_the_moment_that_a_client_enters(url):
    with ExitStack() as stack:
        inside, outside, emitter = (
            stack.enter_context(closing(Manager(url, by_room=url.startswith("redis"), write_only=write_only)))
            for write_only in (False, False, True)
        )
        heard_inside, heard_outside = listening(inside), listening(outside)
        sid = inside.sid_from_eio_sid("a client", "/")
        for room in [*(f"room {number}" for number in range(20)), "odd\t\ud800", 7]:
            emitter.enter_room(sid, "/", room)
            emitter.emit("said", room, to=room)
        emitter.emit("said", "direct", to=sid)
        assert [heard_inside() for _ in range(23)][-4:] == ["room 19", "odd\t\ud800", 7, "direct"]
        inside.leave_room(sid, "/", "room 0")
        emitter.emit("said", "left", to="room 0")
        emitter.emit("said", "public")
        assert [heard_inside(), *(heard_outside() for _ in range(3))] == ["public", "odd\t\ud800", 7, "public"]
        inside.disconnect(sid, "/", ignore_queue=True)
        assert inside._mailbox.channels() == ["socketio"]


def test_a_script_may_emit_and_exit_at_once(servers, url):
    with closing(Manager(url)) as manager:
        heard = listening(manager)
        servers.run(f"""
import asyncio, os
from libpubsub.contrib.socketio import AsyncManager, Manager
if os.fork() == 0:
    Manager({url!r}, write_only=True).emit("said", "sync")
else:
    os.wait()
    asyncio.run(AsyncManager({url!r}, write_only=True).emit("said", "async"))
os._exit(0)
""")
        assert {heard(), heard()} == {"sync", "async"}


def test_what_cannot_be_decoded_is_reported_and_skipped(url, caplog):
    bad = [b"", b"\xff", b"[]", b"{}", b"[" * 100_000, pickle.dumps({"method": "emit", "data": ["pickled"]})]
    with closing(Manager(url)) as manager, libpubsub.Broker.connect(url) as broker:
        heard = listening(manager)
        for data in *bad, json.dumps({"method": "emit", "data": ["good"]}):
            broker.publish("socketio", data)
        assert heard() == "good"
    assert ["cannot be decoded" in message for message in caplog.messages] == [True] * len(bad)


def test_a_channel_keeps_applications_apart_and_is_no_pattern(url):
    with closing(Manager(url, channel="app*")) as manager:
        heard = listening(manager)
        for channel in "apple", "app*":
            with closing(Manager(url, channel=channel, write_only=True)) as emitter:
                emitter.emit("said", channel)
        assert heard() == "app*"


def test_an_emitter_may_have_a_json_of_its_own(url):
    own = types.SimpleNamespace(dumps=functools.partial(json.dumps, default=str), loads=json.loads)
    with closing(Manager(url)) as manager, closing(Manager(url, write_only=True, json=own)) as emitter:
        heard = listening(manager)
        emitter.emit("said", datetime.date(2000, 1, 2))
        assert heard() == "2000-01-02"


def test_it_runs_beside_the_frameworks_own_redis_manager(redis):
    theirs = socketio.RedisManager(redis.url, write_only=True)
    with closing(Manager(redis.url)) as manager:
        heard = listening(manager)
        theirs.emit("said", "theirs", to="room")
        assert heard() == "theirs"
        with theirs.redis.pubsub() as subscriber:
            subscriber.subscribe(theirs.channel)
            assert subscriber.get_message(timeout=PATIENCE)["type"] == "subscribe"
            manager.emit("said", "ours", to="room")
            assert json.loads(subscriber.get_message(timeout=PATIENCE)["data"])["data"] == ["ours"]
    theirs.redis.close()


@pytest.mark.asyncio
async def test_a_worker_with_no_client_hears_its_answer_and_closes_quietly(url, caplog):
    asker, answer = AsyncManager(url), asyncio.Queue()
    server = socketio.AsyncServer(async_mode="asgi", client_manager=asker)
    with closing(Manager(url)) as other:
        listening(other)
        other._handle_emit = lambda message: other._return_callback(message["host_id"], *message["callback"], 42)
        await server.emit("question", to="somebody", callback=answer.put_nowait)
        assert await asyncio.wait_for(answer.get(), PATIENCE) == 42
    await asker.close()
    await asyncio.wait_for(asker.thread, PATIENCE)
    eventually(lambda: not other.thread.is_alive())
    assert caplog.messages == []


def test_a_bad_option_is_refused_at_once():
    with pytest.raises(TypeError, match="redis_options"):
        Manager("ipc://chat", redis_options={})


def test_the_package_imports_no_framework():
    program = "import sys, libpubsub.contrib; assert not {'channels', 'django', 'socketio'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
