"""Requests from threads, event loops, greenlets and forked children: what the shared table cannot say."""

import asyncio
import dataclasses
import gc
import pickle
import re
import sys
import threading

import numpy
import pytest
import uvloop

import libpubsub
from libpubsub import Broker, NoRespondersError, RemoteError
from libpubsub._aio import main_loop
from libpubsub._together import linger
from libpubsub.contrib.numpy import array_topic
from support import (
    PATIENCE,
    ROOT,
    between_processes,
    ended_by_ctrl_c,
    eventually,
    everywhere,
    in_thread,
    run,
    run_script,
)
from test_greenlets import green  # noqa: F401


@dataclasses.dataclass
class Order:
    number: int


@dataclasses.dataclass
class Receipt:
    order: Order


def echo(message):
    return message.data


class Gate:
    """A handler that waits until it is opened."""

    def __init__(self):
        self.entered, self.opened = threading.Semaphore(0), threading.Event()

    def __call__(self, message):
        self.entered.release()
        assert self.opened.wait(PATIENCE)
        return message.data


@pytest.mark.parametrize(
    ("result", "reply"),
    [(None, b""), ("é", "é".encode()), ([b"a", "b"], b"ab"), (bytearray(1 << 20), bytes(1 << 20))],
    ids=["None", "str", "list", "buffer"],
)
def test_a_reply_is_any_payload(broker, result, reply):
    broker.serve("a", lambda _: result)
    assert broker.request("a", b"") == reply


def test_a_handlers_failure_goes_to_its_requester_alone(broker):
    def refuse(_):
        raise RemoteError("as it is")

    for handler, text in [
        (lambda _: 1 / 0, "^ZeroDivisionError: division by zero$"),
        (lambda _: 7, "^TypeError: data must be bytes"),
        (lambda _: exit(3), "^SystemExit: 3$"),
        (refuse, "^as it is$"),
    ]:
        with broker.serve("a", handler):
            for _ in range(2):
                with pytest.raises(RemoteError, match=text):
                    broker.request("a", b"")
    with pytest.raises(NoRespondersError):
        broker.request("a", b"")


def test_topics_carry_values_both_ways(broker):
    orders = broker.topic("orders", Order)
    with orders.serve(lambda order: Order(order.number + 1)):
        assert (orders.request(Order(1)), orders.gather(Order(2))) == (Order(2), [Order(3)])
        with pytest.raises(RemoteError, match=r"Order\.number must be int"):
            broker.topic("orders").request({"number": "one"})
    receipts = orders.with_replies(Receipt)
    receipts.serve(Receipt)
    assert asyncio.run(receipts.arequest(Order(1))) == Receipt(Order(1))
    assert asyncio.run(orders.with_replies().agather(Order(1))) == [{"order": {"number": 1}}]
    receipts.serve(lambda order: order)
    with pytest.raises(RemoteError, match="exactly Receipt, not Order") as raised:
        receipts.gather(Order(1))
    assert pickle.loads(pickle.dumps(raised.value)).replies == [Receipt(Order(1))]


@everywhere
def test_a_lent_array_is_asked_about_and_an_array_comes_back(connected):
    frames = array_topic(connected, "frames")
    frames.serve(lambda frame: frame[::-1] * 2)
    frame = frames.loan((300, 300), "int32")
    frame[:] = numpy.arange(300)[:, None]
    reply = frames.request(frame, PATIENCE)
    assert (reply[0, 0], reply.shape, reply.flags.writeable, frame.flags.writeable) == (598, (300, 300), False, False)


def test_a_handler_may_ask_another_and_concurrency_gives_it_threads(broker):
    together = threading.Barrier(3, timeout=PATIENCE)
    broker.serve("inner", lambda message: str(together.wait()), concurrency=3)
    broker.serve("outer", lambda message: broker.request("inner", message.data, PATIENCE), concurrency=3)
    askers = [in_thread(lambda: broker.request("outer", b"", PATIENCE)) for _ in range(3)]
    assert sorted(asker.result(PATIENCE) for asker in askers) == [b"0", b"1", b"2"]


@pytest.mark.asyncio
async def test_a_request_that_only_its_own_thread_could_answer_fails_at_once(broker):
    broker.serve("on the loop", echo)
    await asyncio.to_thread(broker.serve, "itself", lambda _: broker.request("itself", b"", None))
    with pytest.raises(RemoteError, match=r"NoRespondersError: .*thread"):
        await broker.arequest("itself", b"", PATIENCE)
    with pytest.raises(NoRespondersError, match="thread"):
        broker.request("on the loop", b"", PATIENCE)


def test_ctrl_c_ends_a_request_whose_late_reply_reaches_nobody(broker):
    broker.serve("a", gate := Gate())
    with ended_by_ctrl_c():
        broker.request("a", b"first", None)
    gate.opened.set()
    assert broker.request("a", b"second", PATIENCE) == b"second"


@everywhere
@pytest.mark.parametrize("closed", ["service", "broker"])
def test_closing_finishes_what_has_begun(url, connected, closed):
    url = "memory://closing" if url == "memory://" else url
    with Broker.connect(url) as asker, Broker.connect(url, close_timeout=PATIENCE) as worker:
        service = worker.serve("a", gate := Gate())
        reply = in_thread(lambda: asker.request("a", b"x", PATIENCE))
        assert gate.entered.acquire(timeout=PATIENCE)
        closing = in_thread((service if closed == "service" else worker).close)
        eventually(lambda: service.closed)
        assert not closing.done()
        gate.opened.set()
        assert (reply.result(PATIENCE), closing.result(PATIENCE)) == (b"x", None)


def test_a_service_lives_unkept_until_off_or_its_weak_object_goes_and_may_close_itself(broker):
    class Model:
        def answer(self, message):
            return message.data

    model = Model()
    broker.serve("a", echo), broker.serve("a", model.answer, weak=True)
    last = broker.serve("a", lambda _: last.close())
    gc.collect()
    assert sorted(broker.gather("a", b"x", PATIENCE)) == [b"", b"x", b"x"]
    del model
    eventually(lambda: (gc.collect(), broker.gather("a", b"x", PATIENCE))[1] == [b"x"])
    assert (broker.off(echo), broker.gather("a", b"x")) == (1, [])
    eventually(lambda: "pubsub-service" not in [thread.name for thread in threading.enumerate()])


def test_two_handlers_may_close_each_others_services(broker):
    both = threading.Barrier(2, timeout=PATIENCE)
    services = [broker.serve("a", lambda _, n=n: (both.wait(), services[1 - n].close())[1]) for n in range(2)]
    assert broker.gather("a", b"", PATIENCE) == [b"", b""]


def test_bad_arguments_are_named(broker):
    for call, kind, text in [
        (lambda: broker.serve("a", 1), TypeError, "handler must be callable"),
        (lambda: broker.serve(1, echo), TypeError, "channel must be"),
        (lambda: broker.serve("a", echo, group="g"), TypeError, "unexpected keyword argument 'group'"),
        (lambda: broker.serve("a", echo, prefetch=0), ValueError, "prefetch must be"),
        (lambda: broker.request("a", 1), TypeError, "data must be"),
        (lambda: broker.gather("a", b"", -1), ValueError, "timeout must be"),
    ]:
        with pytest.raises(kind, match=text):
            call()
    broker.close()
    for call in lambda: broker.serve("a", echo), lambda: asyncio.run(broker.arequest("a", b"")):
        with pytest.raises(libpubsub.ClosedError):
            call()


@everywhere
@pytest.mark.parametrize("run_loop", [asyncio.run, uvloop.run])
def test_a_thousand_requests_wait_at_once_in_a_coroutine_handler(connected, run_loop):
    async def main():
        begun, all_have_begun = [], asyncio.Event()

        async def handle(number):
            begun.append(number)
            if len(begun) == 1000:
                all_have_begun.set()
            await all_have_begun.wait()
            return -number

        async with (numbers := connected.topic("a")).serve(handle, prefetch=64):
            return await asyncio.gather(*(numbers.arequest(number, PATIENCE) for number in range(1000)))

    assert run_loop(main()) == [-number for number in range(1000)]


@pytest.mark.asyncio
async def test_handlers_run_on_their_loop_within_their_concurrency(broker):
    running, most = set(), []

    async def handle(message):
        running.add(message.data)
        most.append(len(running))
        await asyncio.sleep(0.001)
        running.remove(message.data)
        return str(1 // int(message.data))

    broker.serve("plain", lambda _: threading.current_thread().name)
    broker.serve("a", handle, concurrency=2)
    assert await broker.arequest("plain", b"") == b"MainThread"
    replies = await asyncio.gather(*(broker.arequest("a", str(n), PATIENCE) for n in range(20)), return_exceptions=True)
    assert (type(replies[0]), replies[1:], max(most)) == (RemoteError, [b"1"] + [b"0"] * 18, 2)


@pytest.mark.asyncio
async def test_a_request_that_is_cancelled_or_late_leaves_nothing_and_disturbs_no_other(broker):
    broker.serve("a", lambda message: asyncio.sleep(0, message.data) if message.data else gate.wait())
    gate, tasks = asyncio.Event(), len(asyncio.all_tasks())
    cancelled, closed = (asyncio.create_task(broker.arequest("a", b"", None)) for _ in range(2))
    with pytest.raises(libpubsub.TimeoutError):
        await broker.arequest("a", b"", 0.01)
    cancelled.cancel()
    assert await broker.arequest("a", b"x", PATIENCE) == b"x"
    broker.close()
    with pytest.raises((libpubsub.ClosedError, libpubsub.ConnectionError)):
        await closed
    gate.set()
    await asyncio.to_thread(eventually, lambda: not broker._roles.services)
    assert len(asyncio.all_tasks()) < tasks


@pytest.mark.parametrize("ending", ["cancelled", "timed out"])
def test_late_replies_are_not_kept_though_no_request_follows(ending):
    script = """
        import asyncio, libpubsub, resource, sys

        async def main():
            begun, opened, reply = asyncio.Semaphore(0), asyncio.Event(), bytes(16 << 20)

            async def handle(_):
                begun.release()
                await opened.wait()
                return reply

            async with libpubsub.Broker() as broker, broker.serve("a", handle):
                broker.serve("echo", lambda message: message.data)
                # With this, a request to "a" is sent before it can time out.
                opened.set(), await broker.arequest("a", b"", 30), await begun.acquire(), opened.clear()
                timeout = None if sys.argv[1] == "cancelled" else 0.01
                asks = [asyncio.create_task(broker.arequest("a", b"", timeout)) for _ in range(16)]
                for _ in asks:
                    await begun.acquire()
                for ask in asks if timeout is None else []:
                    ask.cancel()
                await asyncio.wait(asks)
                print(all(ask.cancelled() or type(ask.exception()) is libpubsub.TimeoutError for ask in asks))
                before = resident()
                opened.set()
                await broker.drain(30)
                print(resident() - before < 8 * len(reply), await broker.arequest("echo", b"x", 30))

        def resident():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * resource.getpagesize()

        asyncio.run(main())
    """
    assert run_script(script, ending) == "True\nTrue b'x'\n"


@everywhere
def test_a_loop_that_lingers_for_replies_and_requests_turns_for_each_and_waits_for_a_slow_one(connected, monkeypatch):
    async def serve():
        async with connected.serve("a", lambda message: asyncio.sleep(0.002 * (message.data == b"7"), message.data)):
            is_serving.set()
            await asyncio.to_thread(is_over.wait, PATIENCE)

    async def ask():
        for number in range(50):
            turns = []
            asyncio.get_running_loop().call_soon(turns.append, number)
            assert (await connected.arequest("a", str(number), PATIENCE), turns) == (b"%d" % number, [number])

    monkeypatch.setattr(linger, "IDLE_TURN", PATIENCE)
    is_serving, is_over = threading.Event(), threading.Event()
    server = in_thread(lambda: asyncio.run(serve()))
    try:
        assert is_serving.wait(PATIENCE)
        asyncio.run(ask())
    finally:
        is_over.set()
        server.result(PATIENCE)


@pytest.mark.asyncio
async def test_leaving_async_with_answers_what_has_begun(tmp_path):
    async def handle(message):
        begun.set()
        await asyncio.sleep(0.05)
        return message.data

    begun, url = asyncio.Event(), f"ipc://{tmp_path}"
    async with await Broker.aconnect(url) as asker:
        async with await Broker.aconnect(url, close_timeout=PATIENCE) as worker:
            worker.serve("a", handle)
            reply = asyncio.create_task(asker.arequest("a", b"x", PATIENCE))
            await begun.wait()
        assert await reply == b"x"


def test_several_loops_ask_through_one_broker(broker):
    async def ask(name):
        return [await broker.arequest("a", f"{name}{number}", PATIENCE) for number in range(200)]

    broker.serve("a", echo)
    askers = {name: in_thread(lambda name=name: asyncio.run(ask(name))) for name in "xyz"}
    for name, asker in askers.items():
        assert asker.result(PATIENCE) == [f"{name}{number}".encode() for number in range(200)]


def test_a_coroutine_handler_from_import_time_finds_the_main_loop_and_ends_with_it(broker, errors, monkeypatch):
    async def handle(_):
        return threading.current_thread().name

    async def main():
        broker.serve("plain", echo)
        return [await broker.arequest("a", b"", PATIENCE) for _ in range(3)]

    with monkeypatch.context() as patch, broker.serve("b", lambda request: handle(request)):
        patch.setattr(main_loop, "START_TIMEOUT", 0)
        with pytest.raises(RemoteError, match="no asyncio loop"):
            broker.request("b", b"", PATIENCE)
    eventually(lambda: errors)
    assert type(errors.pop()[0]) is libpubsub.NoEventLoopError
    service = broker.serve("a", handle)
    assert asyncio.run(main()) == [b"MainThread"] * 3
    assert (service.closed, broker.request("plain", b"x", PATIENCE)) == (True, b"x")


@everywhere
def test_greenlets_ask_and_answer_without_holding_up_each_other(green, url):  # noqa: F811
    script = """
        with libpubsub.Broker.connect(sys.argv[1]) as broker:
            numbers, opened = broker.topic("a"), threading.Event()
            is_main = lambda: threading.get_native_id() == os.getpid()
            numbers.serve(lambda number: opened.wait(30) and is_main() and -number, concurrency=4)
            try:
                with Timeout(0.01):
                    numbers.request(0, None)
            except Timeout:
                print("timed out")
            askers = [spawn(numbers.request, number, 30) for number in range(1, 30)]
            later(0.01, opened.set)
            print([-join(asker) for asker in askers] == list(range(1, 30)), numbers.gather(1, 30))
    """
    assert green(script, url) == "timed out\nTrue [-1]\n"


def test_a_service_moves_to_the_hub_when_gevent_patches_later():
    script = """
        import gevent.monkey, libpubsub, os, threading, warnings
        broker = libpubsub.Broker()
        broker.topic("a").serve(lambda _: threading.get_native_id() == os.getpid())
        print(broker.topic("a").request(0, 30))
        warnings.simplefilter("ignore")
        gevent.monkey.patch_all(ssl=False)
        print(broker.topic("a").gather(0, 30))
    """
    assert run_script(script) == "False\n[True]\n"


@everywhere
@pytest.mark.parametrize("after_fork", ["rejoin", ""])
def test_a_forked_child_asks_for_itself_and_serves_only_if_it_rejoins(url, after_fork):
    script = """
        import asyncio, libpubsub, os, sys
        broker = libpubsub.Broker.connect(sys.argv[1], after_fork=sys.argv[2] or None, on_error=lambda *_: None)
        pids, parent = broker.topic("pids"), os.getpid()
        service = pids.serve(lambda _: "parent" if os.getpid() == parent else "child")
        asyncio.run(pids.arequest(0, 30))
        if not os.fork():
            if sys.argv[2]:
                service.flush(30)
            print(*sorted(pids.gather(0, 30)), *sorted(asyncio.run(pids.agather(0, 30))))
            sys.exit()
        print(os.wait()[1], *asyncio.run(pids.agather(0, 30)))
    """
    servers = "child" if url == "memory://" else "child parent" if after_fork else "parent"
    assert run_script(script, url, after_fork) == f"{servers} {servers}\n0 parent\n"


@between_processes
def test_a_program_that_ends_answers_what_it_has_begun(connected, url):
    script = """
        import libpubsub, sys, threading, time
        broker, begun = libpubsub.Broker.connect(sys.argv[1]), threading.Event()
        broker.serve("a", lambda _: (begun.set(), time.sleep(0.05), "last")[2])
        broker.publish("serving", "")
        begun.wait(30)
    """
    with connected.mailbox() as box:
        box.subscribe("serving")
        box.flush(PATIENCE)
        program = in_thread(lambda: run_script(script, url))
        assert box.get(PATIENCE)
    assert (connected.request("a", b"", PATIENCE), program.result(PATIENCE)) == (b"last", "")


def test_the_pool_example_answers_every_frame_while_a_worker_is_killed_and_one_is_restarted(tmp_path):
    *steps, summary = run(sys.executable, ROOT / "examples/pool/camera.py", f"ipc://{tmp_path}").splitlines()
    assert steps == ["three workers answer", "one was killed", "one was restarted"]
    # The killed worker had begun one frame at most, and may have fetched one more.
    assert re.fullmatch(r"(\d+) of \1 frames were answered, [012] asked twice", summary)
