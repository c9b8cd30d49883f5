"""What this interpreter keeps for each broker: its backlog and, once others can publish, a thread to drain it.

Invariant: every Broker object for one broker shares one Delivery, so that each runs the others' callbacks at
once. While it is shared, its open clients are pinned, and a thread runs from the first of them on.
"""

from __future__ import annotations

import atexit
import os
import signal
import threading
import time
import weakref

from . import _native, _process
from ._owner import Owner, pinned
from ._process import lock, logger

# At exit, how long waiting messages have to be delivered, and then how long a running callback has to return.
EXIT_GRACE = 0.5

# A fault belongs to the thread that causes it. Any other signal is for the program's own threads.
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP, signal.SIGSYS}

_shared: weakref.WeakValueDictionary[int, Delivery] = weakref.WeakValueDictionary()


class Delivery:
    def __init__(self, handle: _native.Handle) -> None:
        self.backlog = _native.Backlog(handle)
        self.brokers: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()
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


class _Thread(_process.BackgroundThread):
    """Drains a backlog until its Delivery is gone."""

    def __init__(self, delivery: Delivery) -> None:
        super().__init__(name="pubsub-delivery", daemon=True)
        self._backlog = delivery.backlog
        self._delivery = weakref.ref(delivery, lambda _: self.finish())
        self._is_finishing = False
        self._backlog.reset()

    def start(self) -> None:
        # The thread inherits the mask, so there is no moment at which it lacks it.
        self.starters_mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, self.starters_mask)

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
    with lock():
        deliveries = list(_shared.values())
        brokers = [broker for delivery in deliveries for broker in delivery.brokers.values()]
    threads = [delivery.thread for delivery in deliveries if delivery.thread is not None]
    for wait in [link.start_last_flush(broker._report) for broker in brokers if (link := broker._link)]:
        wait()
    _finish(threads)
    _process.is_exiting = True
    for broker in brokers:
        broker._close_owned(wait=False, at_exit=True)
    _finish(threads)


def _after_fork() -> None:
    if isinstance(thread := threading.current_thread(), _Thread):
        signal.pthread_sigmask(signal.SIG_SETMASK, thread.starters_mask)
    for delivery in list(_shared.values()):
        had_thread, delivery.thread = delivery.thread is not None, None
        # Only native code can still publish to the child's copy.
        if had_thread and delivery.is_shared_in_process:
            delivery.start()


os.register_at_fork(after_in_child=_after_fork)
