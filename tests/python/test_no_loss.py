"""Nothing is lost by default: what the shared table cannot say of event loops, closing and stopped processes."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from libpubsub import Broker, DroppedError, _native
from support import PATIENCE, eventually, in_thread


@pytest.fixture(params=["ipc", "redis"])
def pair(request, tmp_path, errors):
    url = f"ipc://{tmp_path}" if request.param == "ipc" else request.getfixturevalue("server").url
    with Broker.connect(url, on_error=errors, close_timeout=PATIENCE) as here, Broker.connect(url) as there:
        yield here, there


def send(here, there, count):
    here.flush()
    for number in range(count):
        there.publish("a", str(number))
    there.flush()
    # Redis may acknowledge a publish before it has sent the message to its subscribers.
    eventually(lambda: here.totals().delivered == count)


@pytest.mark.asyncio
@pytest.mark.parametrize("read", ["get", "next", "aget", "anext"])
@pytest.mark.parametrize("is_topic", [False, True])
async def test_every_way_of_reading_calls_on_gap_in_its_place(broker, read, is_topic):
    heard = []
    options = {"max_messages": 1, "overflow": "drop_oldest", "on_gap": heard.append}
    box = broker.topic("a").mailbox(**options) if is_topic else broker.mailbox(**options)
    box.subscribe("a")
    for data in "123":
        broker.publish("a", data)
    got = {"get": box.get, "next": box.__next__, "aget": box.aget, "anext": lambda: anext(aiter(box))}[read]()
    got = await got if read.startswith("a") else got
    assert (heard, got if is_topic else int(got.data)) == ([2], 3)


def test_what_on_gap_raises_is_reported_and_costs_no_message(broker, errors):
    box = broker.mailbox(1, overflow="drop_oldest", on_gap=lambda _: 1 / 0)
    box.subscribe("a")
    for data in "12":
        broker.publish("a", data)
    assert (box.get(0).data, type(errors.pop()[0])) == (b"2", ZeroDivisionError)


@pytest.mark.asyncio
async def test_an_outage_is_a_gap_of_unknown_size_on_the_thread_or_loop_that_receives(server):
    async def handle(_):
        pass

    heard = asyncio.Queue()
    loop, main = asyncio.get_running_loop(), threading.current_thread().name

    def on_gap(missed):
        loop.call_soon_threadsafe(heard.put_nowait, (missed, threading.current_thread().name))

    async with await Broker.aconnect(server.url, on_error=lambda *_: None) as broker:
        broker.subscribe("a", handle, on_gap=on_gap)
        await asyncio.to_thread(broker.subscribe, "a", id, on_gap=on_gap)
        await broker.aflush()
        server.kill()
        server.restart()
        told = {await asyncio.wait_for(heard.get(), PATIENCE) for _ in range(2)}
        assert told == {(None, main), (None, "pubsub-delivery")}


@pytest.mark.asyncio
async def test_apublish_is_woken_and_told_who_holds_it_up_without_polling(broker, errors, monkeypatch):
    box, offer, attempts = broker.mailbox(1, block_timeout=None), broker._offer, []
    box.subscribe("a")
    broker.publish("a", "1")
    monkeypatch.setattr(broker, "_offer", lambda *arguments: attempts.append(0) or offer(*arguments))
    second = asyncio.create_task(broker.apublish("a", "2"))
    await asyncio.to_thread(eventually, lambda: errors.held_up)
    assert (len(errors.held_up), second.done()) == (1, False)
    assert (box.get().data, await asyncio.wait_for(second, PATIENCE)) == (b"1", 1)
    assert len(attempts) < 10


@pytest.mark.asyncio
async def test_handlers_that_answer_each_other_neither_deadlock_nor_lose(broker):
    acks = []

    async def serve(message):
        await broker.apublish("reply", message.data) if message.channel == "request" else acks.append(int(message.data))

    async def acknowledge(message):
        await broker.apublish("ack", message.data)

    broker.client(serve, concurrency=1, max_messages=4, block_timeout=None).subscribe("request", "ack")
    broker.subscribe("reply", acknowledge, concurrency=1, max_messages=4, block_timeout=None)
    for number in range(500):
        await asyncio.wait_for(broker.apublish("request", str(number)), PATIENCE)
    await broker.drain(PATIENCE)
    assert acks == list(range(500))


@pytest.mark.asyncio
async def test_a_handler_whose_places_are_taken_holds_up_no_other_callback(pair):
    (here, there), gate, heard = pair, asyncio.Event(), []

    async def handle(message):
        await gate.wait()
        heard.append(int(message.data))

    here.subscribe("a", handle, concurrency=1)
    here.subscribe("go", lambda _: gate.set())
    await asyncio.to_thread(send, here, there, 2000)
    there.publish("go", "")
    await here.drain(PATIENCE)
    assert heard == list(range(2000))


@pytest.mark.asyncio
async def test_a_slow_loop_slows_a_publishing_thread_and_a_stalled_one_loses_and_says_so(broker, errors, monkeypatch):
    monkeypatch.setattr(_native, "MAX_BYTES", 10_000)
    heard = []
    client = broker.subscribe("a", lambda message: heard.append(int(message.data)))

    def publish():
        return [broker.publish("a", str(number)) for number in range(100)]

    publisher = in_thread(publish)
    eventually(lambda: broker.totals().published == 11)
    assert not publisher.done()
    await asyncio.wrap_future(publisher)
    await broker.drain()
    assert heard == list(range(100))

    monkeypatch.setattr(_native, "BLOCK_TIMEOUT", 0.05)
    in_thread(publish).result(PATIENCE)
    await broker.drain()
    assert (len(heard), client.dropped, type(errors.pop()[0])) == (110, 90, DroppedError)


@pytest.mark.parametrize("options", [{}, {"max_messages": 1000}])
@pytest.mark.parametrize("where", ["no loop", "this loop", "another loop"])
def test_closing_first_delivers_what_waits(pair, where, options):
    (here, there), heard = pair, []

    def subscribe():
        here.subscribe("a", lambda message: (time.sleep(0.0002), heard.append(int(message.data))), **options)

    def finish():
        send(here, there, 300)
        here.close()
        assert heard == list(range(300))

    async def main():
        subscribe()
        finish() if where == "this loop" else await asyncio.to_thread(finish)

    (subscribe(), finish()) if where == "no loop" else asyncio.run(main())


def test_closing_reports_how_many_it_had_no_time_for(tmp_path, errors):
    heard, url = [], f"ipc://{tmp_path}"
    with Broker.connect(url) as there, Broker.connect(url, on_error=errors, close_timeout=0.05) as here:
        here.subscribe("a", lambda _: heard.append(time.sleep(0.01)))
        send(here, there, 2000)
    loss, _ = errors.pop()
    assert (type(loss), str(loss).split()[-1]) == (DroppedError, str(2000 - len(heard)))


@pytest.mark.parametrize("read", ["box.get(1)", "asyncio.run(box.aget(1))"])
def test_a_timed_get_that_a_stop_cuts_in_two_finds_what_was_sent_meanwhile(pair, request, tmp_path, read):
    _, there = pair
    url = request.getfixturevalue("server").url if there.members is None else f"ipc://{tmp_path}"
    script = f"""if True:
        import asyncio, ctypes, libpubsub, os, signal, sys, threading, time
        box, message = libpubsub.Broker.connect({url!r}).mailbox(), None
        box.subscribe("a")
        box.flush()
        # The timer keeps the interpreter until the stop, which so comes between two slices of a plain wait.
        libc = ctypes.PyDLL(None)
        threading.Timer(0.02, lambda: (libc.usleep(60_000), libc.kill(os.getpid(), signal.SIGSTOP))).start()
        sys.setswitchinterval(10)
        while message is None:
            print(time.monotonic())
            message = {read}
        print(message.data)
    """
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as reader:
        try:
            os.waitpid(reader.pid, os.WUNTRACED)
            stopped_at = time.monotonic()
            there.publish_confirmed("a", "x")
            time.sleep(1.2)
            reader.send_signal(signal.SIGCONT)
            *starts, data = reader.communicate(timeout=PATIENCE)[0].split()
        finally:
            reader.kill()
    # Only the last call found it. On a slow machine the stop may have come when a call's time was already up.
    cut_in_vain = [start for start in map(float, starts[:-1]) if start < stopped_at < start + 1]
    assert (data, cut_in_vain) == (b"b'x'", [])
