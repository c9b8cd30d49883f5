"""What the package does when its process ends in an orderly way."""

from __future__ import annotations

import atexit
import sys
import threading
import time
from typing import Any

from .. import _draining, _native
from . import process, waiting
from .delivery import Delivery, deliveries

# At exit, how long a running callback has to return once its client has been closed.
EXIT_GRACE = 0.5


def install() -> None:
    atexit.register(_at_exit)
    process.after_fork.append(_expect_a_worker)
    if "multiprocessing.util" in sys.modules and sys.modules["multiprocessing"].parent_process() is not None:
        _end_with_the_worker(None)
    else:
        # A child of a fork server imports the main module before it knows that it is a worker.
        _expect_a_worker()


def _expect_a_worker() -> None:
    """A worker of multiprocessing's forgets the finalizers that it has, and then calls what is registered here."""
    if (util := sys.modules.get("multiprocessing.util")) is not None:
        util.register_after_fork(_end_with_the_worker, _end_with_the_worker)


def _end_with_the_worker(_: object) -> None:
    """A forked worker leaves by os._exit, which skips atexit. This finalizer comes after the program's own."""
    sys.modules["multiprocessing.util"].Finalize(None, _at_a_workers_end, exitpriority=-sys.maxsize)


def _at_a_workers_end() -> None:
    # The worker is about to wait for its threads in this way, and they may still publish.
    threads: Any = threading
    threads._shutdown()
    _send_what_is_pending()


def _shared() -> list[Delivery]:
    with process.lock():
        return [delivery for delivery in deliveries.values() if delivery.is_shared]


def _send_what_is_pending() -> None:
    for report_losses in process.at_exit:
        report_losses()
    brokers = [broker for delivery in _shared() for broker in delivery.owners()]
    for wait in [link.start_last_flush(broker._reporter.report) for broker in brokers if (link := broker._link)]:
        wait()
    # A forked child that only publishes has no thread to tell it what its link has reported.
    for delivery in _shared():
        while not delivery.drainers and delivery.tell_news():
            pass


def _at_exit() -> None:
    """Flush, and leave no native publisher waiting for us and no thread of ours holding a lock of sys.stdout."""
    with process.lock():
        brokers = [broker for delivery in _shared() for broker in delivery.owners()]
        drainers = [drainer for delivery in _shared() for drainer in delivery.drainers.values()]
    _send_what_is_pending()
    start = time.monotonic()
    for broker in brokers:
        deadline, left = start + min(broker._close_timeout, _native.CLOSE_TIMEOUT), _draining.leave_groups(broker)
        _draining.wind_down(broker, left, deadline)
    process.is_exiting = True
    for broker in brokers:
        broker._close_subscribers(at_exit=True)
        broker._close_servers()
    for drainer in drainers:
        drainer.finish()
    waiting.until(lambda: not any(drainer.is_alive() for drainer in drainers), time.monotonic() + EXIT_GRACE)
    for broker in brokers:
        broker._report_undelivered()
