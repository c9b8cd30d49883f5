"""What the whole package shares: its logger, its lock, and what it knows of the threads and of exit."""

import logging
import os
import sys
import threading
from contextlib import AbstractContextManager, nullcontext

from . import _native

logger = logging.getLogger("libpubsub")

is_exiting = False
_lock = threading.RLock()


class BackgroundThread(threading.Thread):
    """A thread of ours, in whose callbacks no caller of publish waits."""


def lock() -> AbstractContextManager[object]:
    """Guards the package's registries, and what a Broker has. A destructor or a signal handler may re-enter it."""
    # Once the interpreter finalises only one thread runs, and another may have been stopped with the lock held.
    return nullcontext() if sys.is_finalizing() else _lock


def holds_lock() -> bool:
    """Whether the caller is a destructor or a signal handler that interrupted the lock's holder."""
    return _lock._is_owned()  # type: ignore[attr-defined, no-any-return]


def is_for_the_publisher(exception: BaseException) -> bool:
    """Whether a callback's exception is a request to stop, with a caller of publish to raise it in."""
    is_stop = isinstance(exception, (KeyboardInterrupt, SystemExit))
    return is_stop and not isinstance(threading.current_thread(), BackgroundThread)


def end_daemon_at_exit() -> None:
    """End a daemon thread quietly, if it is exit that has closed what it reads."""
    if is_exiting and threading.current_thread().daemon:
        raise SystemExit from None


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _native.set_main_thread()


os.register_at_fork(after_in_child=_after_fork)
if threading.current_thread() is threading.main_thread():
    _native.set_main_thread()
