"""Callbacks of an embedded broker, which run on the publishing thread."""

import asyncio
import functools
import gc
import inspect
import logging
import sys
import threading
import weakref
from collections import Counter
from typing import Any

import pytest

import libpubsub
from libpubsub import Broker, Message, Totals
from support import PATIENCE, Errors, ended_by_ctrl_c, eventually, ignore, in_thread, run_script


def test_callbacks_are_given_the_publishers_own_objects_before_publish_returns(broker: Broker) -> None:
    heard: list[Message[Any]] = []
    for decode in (False, True, False):
        broker.subscribe("a", heard.append, decode=decode)
    data = bytes(1000)
    broker.publish("a", data)
    assert heard[0] is heard[2]
    assert heard[0].data is data
    assert heard[1].data == data.decode()


def test_every_kind_of_callable_gets_its_own_subscriptions_message(broker: Broker) -> None:
    heard: list[Message] = []

    class Handler:
        def __call__(self, message: Message) -> None:
            heard.append(message)

    callbacks = [heard.append, Handler(), Handler().__call__, functools.partial(list.append, heard)] * 3
    for callback in callbacks:
        broker.subscribe("a", callback).psubscribe("*", "?")
    assert broker.publish("a", b"x") == 36
    assert Counter(heard) == {Message("a", b"x", pattern): 12 for pattern in (None, "*", "?")}


def test_late_in_a_long_fan_out_failures_and_awaitables_are_still_seen(broker: Broker, errors: Errors) -> None:
    for callback in [ignore] * 10 + [lambda _: 1 / 0, lambda _: asyncio.sleep(0), ignore]:
        broker.subscribe("a", callback)
    broker.publish("a", b"")
    assert errors.types() == [ZeroDivisionError, libpubsub.NoEventLoopError]
    errors.clear()


def test_publishing_leaks_no_reference(broker: Broker, errors: Errors) -> None:
    channel, data, value = "".join(["ch", "annel"]), bytes(100), object()
    for _ in range(5):
        broker.subscribe(channel, lambda _: value)
    broker.psubscribe("*", ignore, decode=True)
    broker.subscribe(channel, lambda message: broker.publish("nested", message.data))
    broker.subscribe(channel, lambda _: 1 / 0)
    broker.publish(channel, data)
    errors.clear()
    gc.collect()
    before = [sys.getrefcount(each) for each in (channel, data, value)], sys.getallocatedblocks()
    for _ in range(5000):
        broker.publish(channel, data)
        broker.publish(channel, bytearray(data))
        errors.clear()
    gc.collect()
    assert [sys.getrefcount(each) for each in (channel, data, value)] == before[0]
    assert sys.getallocatedblocks() < before[1] + 1000


def test_a_failed_callbacks_frame_goes_with_its_publish_though_no_other_call_follows() -> None:
    script = """
        import libpubsub, weakref

        def fail(message):
            alive.add(local := lambda: None)
            raise ValueError

        alive, broker = weakref.WeakSet(), libpubsub.Broker(on_error=lambda *_: None)
        broker.subscribe("a", fail)
        print([(broker.publish("a", b""), len(alive)) for _ in range(3)])
    """
    assert run_script(script) == "[(1, 0), (1, 0), (1, 0)]\n"


def test_without_a_hook_a_failure_is_logged_with_its_traceback(caplog: pytest.LogCaptureFixture) -> None:
    broker = Broker()
    broker.psubscribe("*", lambda _: 1 / 0)
    broker.publish("a\nb", b"")
    [record] = caplog.records
    assert (record.name, record.levelno) == ("libpubsub", logging.ERROR)
    assert record.getMessage() == r"a callback failed on channel 'a\nb'"
    assert "ZeroDivisionError" in caplog.text
    assert "<lambda>" in caplog.text


def test_a_hook_that_fails_hides_neither_failure(caplog: pytest.LogCaptureFixture) -> None:
    broker, heard = Broker(on_error=lambda *_: {}["key"]), []
    broker.subscribe("a", lambda _: 1 / 0)
    broker.subscribe("a", heard.append)
    broker.publish("a", b"")
    assert [record.exc_info[0] for record in caplog.records] == [KeyError, ZeroDivisionError]
    assert len(heard) == 1


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])
def test_a_request_to_stop_is_raised_by_the_outermost_publish_after_the_fan_out(broker: Broker, stop: type) -> None:
    def interrupted(_: Message) -> None:
        raise stop

    other, heard = Broker(), []
    other.subscribe("c", heard.append)
    broker.subscribe("a", interrupted)
    broker.subscribe("a", lambda _: heard.extend([broker.publish("b", b""), other.publish("c", b"")]))
    with pytest.raises(stop):
        broker.publish("a", b"")
    assert heard == [Message("c", b""), 0, 1]
    assert broker.publish("b", b"") == 0


def test_queued_messages_keep_their_own_payloads_across_other_brokers(broker: Broker) -> None:
    other, heard = Broker(), []
    other.subscribe("x", lambda _: other.publish("y", b"other"))
    other.subscribe("y", ignore)
    broker.subscribe("a", lambda _: [broker.publish("b", data) for data in "12"])
    for _ in range(2):
        broker.subscribe("b", lambda message: heard.append(message.data))
        broker.subscribe("b", lambda _: other.publish("x", b""))
    broker.publish("a", b"")
    assert heard == [b"1", b"1", b"2", b"2"]


def test_a_feedback_loop_ends_with_an_error(broker: Broker, errors: Errors) -> None:
    broker.subscribe("a", lambda message: [broker.publish("a", message.data) for _ in range(2)], once=False)
    client = broker.subscribe("a", lambda _: errors and broker.close(wait=False))
    broker.publish("a", bytes(1 << 20))
    assert errors.types() == [libpubsub.FeedbackLoopError]
    assert client.closed
    errors.clear()


def test_a_callback_may_close_itself_a_later_client_or_the_broker(broker: Broker) -> None:
    heard: list[str] = []
    first = broker.subscribe("a", lambda _: (heard.append("first"), first.close(), second.close()))
    second = broker.subscribe("a", lambda _: heard.append("second"))
    broker.subscribe("a", lambda _: (heard.append("third"), broker.close()))
    broker.subscribe("a", lambda _: heard.append("fourth"))
    assert broker.publish("a", b"") == 4
    assert heard == ["first", "third"]


def test_the_decorator_leaves_the_function_callable(broker: Broker) -> None:
    heard: list[Any] = []

    @broker.on("a", "b", pattern="c*", path="d/*")
    def listen(message: Any) -> str:
        heard.append(message)
        return "result"

    assert listen(None) == "result"
    assert [broker.publish(name, b"") for name in ("a", "b", "cc", "d/e", "d/e/f")] == [1, 1, 1, 1, 0]
    assert len(heard) == 5


def test_threads_that_publish_at_a_once_client_fire_it_one_time(broker: Broker) -> None:
    heard, stop = [], threading.Event()

    def publish() -> None:
        while not stop.is_set():
            broker.publish("a", b"")

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    publishers = [in_thread(publish) for _ in range(2)]
    try:
        for number in range(100):
            client = broker.subscribe("a", lambda _, number=number: heard.append(number), once=True)
            eventually(lambda number=number: number in heard)
            client.close()
    finally:
        stop.set()
        sys.setswitchinterval(interval)
    assert [publisher.result(PATIENCE) for publisher in publishers] == [None, None]
    assert heard == list(range(100))


class Stuck:
    """A client whose callback is running on another thread, until it is released."""

    def __init__(self, broker: Broker) -> None:
        entered, self.release, self.left = threading.Event(), threading.Event(), threading.Event()
        self.client = broker.subscribe("a", lambda _: (entered.set(), self.release.wait(), self.left.set()))
        in_thread(lambda: broker.publish("a", b""))
        assert entered.wait(PATIENCE)


@pytest.mark.parametrize("on_main_thread", [True, False])
def test_close_waits_for_a_running_callback_without_the_gil(broker: Broker, on_main_thread: bool) -> None:
    stuck = Stuck(broker)
    stuck.client.close(wait=False)
    assert not stuck.left.is_set()
    threading.Timer(0.1, stuck.release.set).start()
    if on_main_thread:
        stuck.client.close()
    else:
        in_thread(stuck.client.close).result(PATIENCE)
    assert stuck.left.is_set()


def test_ctrl_c_ends_the_wait_of_close(broker: Broker) -> None:
    stuck = Stuck(broker)
    with ended_by_ctrl_c():
        broker.close()
    assert (broker.closed, stuck.client.closed, stuck.left.is_set()) == (True, True, False)
    stuck.release.set()


def test_two_callbacks_that_close_each_other_both_return(broker: Broker) -> None:
    both = threading.Barrier(2, timeout=PATIENCE)
    first = broker.subscribe("a", lambda _: (both.wait(), second.close()))
    second = broker.subscribe("b", lambda _: (both.wait(), first.close()))
    other = in_thread(lambda: broker.publish("b", b""))
    assert (broker.publish("a", b""), other.result(PATIENCE)) == (1, 1)


def test_a_close_that_interrupts_subscribe_does_not_deadlock_with_a_callback_that_subscribes() -> None:
    script = """
        import libpubsub, threading

        class Interrupts:
            # Stands for a destructor or a signal handler, which can run at the same point.
            __call__ = print

            def __getattr__(self, name):
                release.set()
                first.close()
                raise AttributeError(name)

        broker, entered, release = libpubsub.Broker(), threading.Event(), threading.Event()
        first = broker.subscribe("a", lambda _: (entered.set(), release.wait(), broker.subscribe("b", print)))
        publisher = threading.Thread(target=broker.publish, args=("a", b""))
        publisher.start()
        entered.wait()
        broker.subscribe("b", Interrupts())
        publisher.join()
        print(first.closed, broker.numsub("b"))
    """
    assert run_script(script) == "True 2\n"


def test_a_lambda_with_no_other_reference_keeps_receiving(broker: Broker) -> None:
    heard: list[Message] = []
    broker.subscribe("a", lambda message: heard.append(message))
    gc.collect()
    broker.publish("a", b"")
    assert len(heard) == 1


def test_closing_a_client_lets_go_of_its_callback(broker: Broker) -> None:
    def callback(_: Message) -> None:
        pass

    client, reference = broker.subscribe("a", callback), weakref.ref(callback)
    del callback
    client.close()
    assert reference() is None


def test_an_unreachable_broker_is_collected_with_the_cycles_through_its_callbacks() -> None:
    class Service:
        def __init__(self) -> None:
            self.broker = Broker(on_error=self.hear)
            self.client = self.broker.subscribe("a", self.hear, once=True)
            self.broker.subscribe("b", self.hear)
            self.broker.subscribe("c", self.broker.publish)

        def hear(self, *_: object) -> None:
            pass

    service = Service()
    references = [weakref.ref(each) for each in (service, service.broker, service.client)]
    del service
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_client_or_mailbox_keeps_its_broker_alive() -> None:
    client, box = Broker().subscribe("a", ignore), Broker().mailbox()
    gc.collect()
    assert (client.broker.publish("a", b""), box.subscribe("a"), box.broker.publish("a", b"")) == (1, 1, 1)


def test_totals_count_what_happened(broker: Broker) -> None:
    box = broker.mailbox(max_messages=1, overflow="drop_newest")
    box.subscribe("a")
    broker.psubscribe("*", ignore)
    for _ in range(3):
        broker.publish("a", b"")
    assert broker.totals() == Totals(clients=2, channels=1, patterns=1, published=3, delivered=4, dropped=2)


def test_a_subclass_may_have_its_own_arguments_and_override_publish() -> None:
    class Prefixed(Broker):
        def __init__(self, prefix: str) -> None:
            super().__init__()
            self.prefix = prefix

        def publish(self, channel: Any, data: Any) -> int:
            return super().publish(self.prefix + channel, data)

    broker = Prefixed("app.")
    broker.subscribe("app.a", ignore)
    assert broker.publish(channel="a", data=b"") == 1


def test_publish_has_its_signature_and_its_documentation(broker: Broker) -> None:
    assert str(inspect.signature(broker.publish)) == "(channel, data)"
    assert str(Broker.publish.__doc__).startswith("Publish `data`")
    assert broker.publish(data=b"", channel="news") == 0
