"""What this interpreter keeps for each broker: its backlog and, once others can publish, a thread to drain it.

Invariant: every Broker object for one broker shares one Delivery, so that each runs the others' callbacks at
once. While it is shared, its open clients are pinned, and a thread runs from the first of them on.
"""

from __future__ import annotations

import atexit
import logging
import os
import sys
import threading
import time
import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from . import _native

if TYPE_CHECKING:
    from ._broker import Broker
    from ._client import Client

# At exit, how long waiting messages have to be delivered, and then how long a running callback has to return.
EXIT_GRACE = 0.5

logger = logging.getLogger("libpubsub")

_lock = threading.RLock()
_is_exiting = False
pinned: set[Client] = set()
_shared: weakref.WeakValueDictionary[int, Delivery] = weakref.WeakValueDictionary()


def lock() -> AbstractContextManager[object]:
    """Guards the registries here, and what a Broker has. A destructor or a signal handler may re-enter it."""
    # Once the interpreter finalises only one thread runs, and another may have been stopped with the lock held.
    return nullcontext() if sys.is_finalizing() else _lock


def holds_lock() -> bool:
    """Whether the caller is a destructor or a signal handler that interrupted the lock's holder."""
    return _lock._is_owned()  # type: ignore[attr-defined, no-any-return]


class Delivery:
    def __init__(self, handle: _native.Handle) -> None:
        self.backlog = _native.Backlog(handle)
        self.brokers: weakref.WeakValueDictionary[int, Broker] = weakref.WeakValueDictionary()
        self.is_shared = False
        self.is_shared_in_process = False
        self.thread: _Thread | None = None
        self._id = handle.id()

    @classmethod
    def of(cls, handle: _native.Handle) -> Delivery:
        """The lock is held."""
        return _shared.get(handle.id()) or cls(handle)

    def share(self, *, in_process: bool) -> None:
        """Others may publish from now on."""
        with lock():
            self.mark_shared(in_process=in_process)
            has_clients = any(broker._clients for broker in list(self.brokers.values()))
        if has_clients:
            self.start()

    def mark_shared(self, *, in_process: bool) -> None:
        """The lock is held."""
        self.is_shared_in_process |= in_process
        if not self.is_shared:
            for broker in list(self.brokers.values()):
                pinned.update(list(broker._clients))
            self.is_shared = True
            _shared[self._id] = self

    def start(self) -> None:
        """The lock is not held: this waits for the new thread, where a destructor may need it."""
        with lock():
            if self.thread is not None:
                return
            thread = self.thread = _Thread(self)
        try:
            thread.start()
        except BaseException:
            self.thread = None
            raise

    def tell_news(self) -> None:
        """Give what a link has reported to the hooks of each Broker."""
        while True:
            with lock():
                brokers = list(self.brokers.values())
            # With no Broker left, the one that is closing takes it.
            if not brokers or (news := self.backlog.take_news()) is None:
                return
            for broker in brokers:
                broker._hear(news)

    def report(self, loss: Exception, again: bool) -> None:
        with lock():
            brokers = [broker for broker in self.brokers.values() if broker._clients]
        for broker in brokers:
            if broker._on_error is not None:
                broker._report(loss, None)
        if not again and any(broker._on_error is None for broker in brokers):
            logger.warning("%s", loss)


class _Thread(threading.Thread):
    """Drains a backlog until its Delivery is gone."""

    def __init__(self, delivery: Delivery) -> None:
        super().__init__(name="pubsub-delivery", daemon=True)
        self._backlog = delivery.backlog
        self._delivery = weakref.ref(delivery, lambda _: self.finish())
        self._is_finishing = False
        self._backlog.reset()

    def finish(self) -> None:
        """End once nothing is waiting."""
        self._is_finishing = True
        self._backlog.wake()

    def run(self) -> None:
        while True:
            is_last_look = self._is_finishing
            try:
                self._tell_news()
                if self._backlog.drain(self._report):
                    continue
            except Exception:
                logger.exception("a failure could not be reported")
                continue
            if is_last_look:
                return
            self._backlog.wait()

    def _tell_news(self) -> None:
        if delivery := self._delivery():
            delivery.tell_news()

    def _report(self, loss: Exception, again: bool) -> None:
        if delivery := self._delivery():
            delivery.report(loss, again)


def is_for_the_publisher(exception: BaseException) -> bool:
    """Whether a callback's exception is a request to stop, with a caller of publish to raise it in."""
    is_stop = isinstance(exception, (KeyboardInterrupt, SystemExit))
    return is_stop and not isinstance(threading.current_thread(), _Thread)


def end_daemon_at_exit() -> None:
    """End a daemon thread quietly, if it is exit that has closed what it reads."""
    if _is_exiting and threading.current_thread().daemon:
        raise SystemExit from None


def _finish(threads: list[_Thread]) -> None:
    deadline = time.monotonic() + EXIT_GRACE
    for thread in threads:
        thread.finish()
    for thread in threads:
        # Another thread may be about to start it.
        if thread.is_alive():
            thread.join(max(0, deadline - time.monotonic()))


@atexit.register
def _at_exit() -> None:
    """Flush, and leave no native publisher waiting for us and no thread of ours holding a lock of sys.stdout."""
    global _is_exiting
    with lock():
        deliveries = list(_shared.values())
        brokers = [broker for delivery in deliveries for broker in delivery.brokers.values()]
    threads = [delivery.thread for delivery in deliveries if delivery.thread is not None]
    for wait in [link.start_last_flush(broker._report) for broker in brokers if (link := broker._link)]:
        wait()
    _finish(threads)
    _is_exiting = True
    for broker in brokers:
        broker._leave()
    _finish(threads)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _native.set_main_thread()
    for delivery in list(_shared.values()):
        had_thread, delivery.thread = delivery.thread is not None, None
        # Only native code can still publish to the child's copy.
        if had_thread and delivery.is_shared_in_process:
            delivery.start()


os.register_at_fork(after_in_child=_after_fork)
if threading.current_thread() is threading.main_thread():
    _native.set_main_thread()
