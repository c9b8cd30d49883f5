"""What this interpreter keeps for each broker: its backlog and, once others can publish, something to drain it.

Invariant: every Broker object for one broker shares one Delivery, so that each runs the others' callbacks at
once. While it is shared, its open clients are pinned, and a drainer runs from its first client or mailbox on.
"""

from __future__ import annotations

import contextvars
import itertools
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .. import _native
from .._errors import HeldUpError
from .._green import collected, libraries
from .._green.callers import Caller, caller
from .._green.collected import Call
from . import process, signals, waiting
from .process import lock, logger
from .turns import Turns

if TYPE_CHECKING:
    from .._broker import Broker
    from .._client import Client

# How much of a link's news is told between two batches of messages.
NEWS_IN_A_ROW = 16

# The open clients of brokers that others can publish to, which must not be collected.
pinned: set[Client] = set()

# By the id of each broker that other handles may share.
deliveries: weakref.WeakValueDictionary[int, Delivery] = weakref.WeakValueDictionary()


class Delivery:
    def __init__(self, handle: _native.Handle) -> None:
        self.id = handle.id()
        self.backlog = _native.Backlog(handle, process.register(self))
        self.turns = Turns(self.backlog)
        self.brokers: weakref.WeakValueDictionary[int, Broker] = weakref.WeakValueDictionary()
        # What the topics with one channel and one decode share.
        self.decoders: weakref.WeakValueDictionary[object, _native.Decoder] = weakref.WeakValueDictionary()
        self.is_pinning = self.is_shared = self.is_shared_in_process = False
        # A thread, under None; or greenlets, under the main greenlet of each thread that has subscribed.
        self.drainers: dict[object, Drainer] = {}
        # The newest request to drain and the position that it is for, the newest that was met, and the batches so far.
        self.asked, self.answered, self.batches = (0, 0), 0, 0

    @classmethod
    def of(cls, handle: _native.Handle) -> Delivery:
        """The lock is held."""
        return deliveries.get(handle.id()) or cls(handle)

    def owners(self) -> list[Broker]:
        with lock():
            return list(self.brokers.values())

    def pin(self) -> None:
        """Other handles may be made from now on, so a client must live though nothing refers to its own."""
        with lock():
            if not self.is_pinning:
                pinned.update([client for broker in self.owners() for client in broker._clients])
                self.is_pinning = True
                deliveries[self.id] = self

    def share(self, *, in_process: bool) -> None:
        """Others than this interpreter may publish from now on."""
        with lock():
            self.pin()
            self.is_shared = True
            self.is_shared_in_process |= in_process
            has_clients = any(broker._clients or broker._mailboxes for broker in self.owners())
        if has_clients:
            self.start()

    def start(self) -> None:
        """The lock is not held: this waits for a new thread, where a destructor may need it."""
        green = libraries.for_background()
        home = None if green is None else libraries.main()
        with lock():
            if home in self.drainers or (home is None and self.drainers):
                return
            drainer = self.drainers[home] = _Thread(self) if green is None else _Greenlet(self, green)
            if home is not None and (thread := self.drainers.pop(None, None)):
                thread.is_replaced = True
                self.backlog.wake()
        try:
            drainer.start()
        except BaseException:
            del self.drainers[home]
            raise

    def after_fork(self, *, expects_subscriptions: bool) -> None:
        """Of the drainers, only a greenlet of the thread that forked is still there. The news is the parent's."""
        had_any, home = bool(self.drainers), libraries.main()
        self.drainers = {key: drainer for key, drainer in self.drainers.items() if key is not None and key is home}
        self.answered = self.asked[0]
        while self.backlog.take_news() is not None:
            pass
        for broker in self.owners():
            broker._after_fork(expects_subscriptions=expects_subscriptions)
            for client in list(broker._clients):
                client._after_fork(self.backlog)
        # An inherited client of a connected broker may subscribe anew.
        has_clients = any(broker._link and broker._clients for broker in self.owners())
        if had_any and (self.is_shared_in_process or has_clients):
            self.start()

    def ask(self) -> Callable[[], bool]:
        """Return what says whether all that waits now has been delivered. With nobody to deliver it, it says yes."""
        with lock():
            if not any(drainer.is_alive() for drainer in self.drainers.values()):
                return lambda: True
            asked, _ = self.asked = self.asked[0] + 1, self.backlog.position()
        self.backlog.wake()
        return lambda: self.answered >= asked

    def can_wait(self) -> bool:
        """Whether the drainers can go on while the caller waits for them."""
        is_drainer = any(drainer.caller == caller() for drainer in self.drainers.copy().values())
        return not (is_drainer or _native.in_callback() or sys.is_finalizing() or process.holds_lock())

    def tell_news(self, closing: Broker | None = None) -> bool:
        """Give some of the news to its owner, or to the hooks of each Broker. Return whether there may be more."""
        for _ in range(NEWS_IN_A_ROW):
            # With no Broker left, the one that is closing takes it.
            if not (brokers := [closing] if closing else self.owners()) or (news := self.backlog.take_news()) is None:
                return False
            if isinstance(news, tuple) and isinstance(news[0], int):
                contextvars.Context().run(process.tell, *news)
            else:
                for broker in brokers:
                    contextvars.Context().run(broker._reporter.hear_link, news)
        return True

    def hear(self, loss: Exception) -> None:
        """A callback has lost messages, or a publish is held up. One warning does for the handles with no hook."""
        brokers = [broker for broker in self.owners() if broker._clients or isinstance(loss, HeldUpError)]
        hooked = [broker for broker in brokers if broker._reporter.on_error is not None]
        for broker in hooked + [broker for broker in brokers if broker not in hooked][:1]:
            contextvars.Context().run(broker._reporter.hear, loss)


class Drainer:
    """Drains a backlog until its Delivery is gone."""

    def __init__(self, delivery: Delivery) -> None:
        self.backlog = delivery.backlog
        self.is_replaced = False
        # Collected messages, each as the calls that are this drainer's to make.
        self.inbox: deque[list[Call]] = deque()
        self._delivery = weakref.ref(delivery, lambda _: self.finish())
        self._is_finishing = False
        self.caller: Caller | None = None

    def start(self) -> None:
        raise NotImplementedError

    def is_alive(self) -> bool:
        raise NotImplementedError

    def pause(self, work: _native.Answer | None) -> None:
        """Let others run, and if work is given wait for it."""
        raise NotImplementedError

    def finish(self) -> None:
        """End once nothing is waiting."""
        self._is_finishing = True
        self.backlog.wake()

    def run(self) -> None:
        self.caller = caller()
        while self.inbox or not self.is_replaced:
            work, is_last_look = self.backlog.next_work(), self._is_finishing
            try:
                has_more = self._turn()
            except Exception:
                logger.exception("a failure could not be reported")
                has_more = True
            if is_last_look and not has_more:
                return
            self.pause(None if has_more or self.is_replaced else work)

    def _turn(self) -> bool:
        """Deliver a batch, and return whether there may be more."""
        if (delivery := self._delivery()) is None:
            return False
        if self.inbox:
            self._empty_inbox(delivery)
            return True
        drainers = [drainer for drainer in delivery.drainers.copy().values() if drainer.is_alive()]
        if any(other.inbox for other in drainers):
            return False
        (asked, position), has_news, context = delivery.asked, delivery.tell_news(), contextvars.Context()
        had_turns = delivery.turns.give()
        if (is_asked := asked > delivery.answered) and not has_news and self.backlog.has_run(position):
            delivery.answered = max(delivery.answered, asked)
            _native.note_progress()
        calls: list[Call] = []
        collect = collected.collector(calls) if libraries.may_switch() else None
        has_run, has_more = context.run(self.backlog.drain, context, collect)
        if calls:
            self._hand_out(delivery, calls)
        delivery.batches += has_run
        return has_more or has_news or had_turns or bool(self.inbox) or (is_asked and asked > delivery.answered)

    def _hand_out(self, delivery: Delivery, calls: list[Call]) -> None:
        for _, of_message in itertools.groupby(calls, lambda call: call.note):
            shares: dict[Drainer, list[Call]] = {}
            for call in of_message:
                drainer = delivery.drainers.get(call.client._thread, self)
                shares.setdefault(drainer if drainer.is_alive() else self, []).append(call)
            for drainer, share in shares.items():
                drainer.inbox.append(share)
        if len(delivery.drainers) > 1:
            self.backlog.wake()

    def _empty_inbox(self, delivery: Delivery) -> None:
        while self.inbox:
            try:
                collected.run_from_backlog(delivery.id, self.inbox[0])
            finally:
                self.inbox.popleft()
        delivery.batches += 1
        if len(delivery.drainers) > 1:
            self.backlog.wake()


class _Thread(Drainer, process.BackgroundThread):
    def __init__(self, delivery: Delivery) -> None:
        Drainer.__init__(self, delivery)
        threading.Thread.__init__(self, name="pubsub-delivery", daemon=True)
        self._is_over = False

    def start(self) -> None:
        signals.start_without_signals(lambda: threading.Thread.start(self))
        expect_patching()

    def is_alive(self) -> bool:
        # After a fork from C, threading may take a thread of the child's for one of the parent's.
        return not self._is_over

    def pause(self, work: _native.Answer | None) -> None:
        self.backlog.pause(work)

    def run(self) -> None:
        _native.begin_callbacks()
        try:
            Drainer.run(self)
        finally:
            self._is_over = True
            _native.end_callbacks()
            _native.note_progress()
        # Whoever replaced it may have found it in the middle of a batch.
        self.backlog.wake()


class _Greenlet(Drainer):
    def __init__(self, delivery: Delivery, green: libraries.Library) -> None:
        super().__init__(delivery)
        self._green = green
        self._main = libraries.main()
        self._is_over = False

    def start(self) -> None:
        self._green.spawn(self.run)

    def is_alive(self) -> bool:
        return not self._is_over and not self._main.dead

    def pause(self, work: _native.Answer | None) -> None:
        if work is not None:
            waiting.HubWaiters.current().wait(self._green, work)
        else:
            self._green.sleep(0)

    def run(self) -> None:
        try:
            super().run()
            self._is_over = True
            _native.note_progress()
        except (KeyboardInterrupt, SystemExit):
            # The hub passes these to the main greenlet, which may choose to go on.
            self.start()
            raise


def expect_patching() -> None:
    """A server that loads the application first, as `gunicorn --preload` does, patches each worker later."""
    if "gevent" in sys.modules:
        events = import_module("gevent.events")
        if _after_gevent_event not in events.subscribers:
            events.subscribers.append(_after_gevent_event)


def _after_gevent_event(event: Any) -> None:
    if isinstance(event, sys.modules["gevent.events"].GeventDidPatchAllEvent):
        for delivery in list(deliveries.values()):
            if delivery.drainers:
                delivery.start()
            for broker in delivery.owners():
                broker._roles.move_to_greenlets()
