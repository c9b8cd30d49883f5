"""What the whole package shares: its logger, its lock, and what it knows of the threads and of exit."""

import itertools
import logging
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import PurePath
from typing import Any

from .. import _native
from .._green import callers, libraries

logger = logging.getLogger("libpubsub")

is_exiting = False
_lock = threading.RLock()

_keys = itertools.count()
_by_key: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class BackgroundThread(threading.Thread):
    """A thread of ours, in whose callbacks no caller of publish waits."""

    def _delete(self) -> None:
        # A thread's identity changes when gevent patches the process, so threading may not find it as it ends.
        with suppress(KeyError):
            super()._delete()  # type: ignore[misc]


def lock() -> AbstractContextManager[object]:
    """Guards the package's registries, and what a Broker has. A destructor or a signal handler may re-enter it."""
    # Once the interpreter finalises only one thread runs, and another may have been stopped with the lock held.
    return nullcontext() if sys.is_finalizing() else _lock


def holds_lock() -> bool:
    """Whether the caller is a destructor or a signal handler that interrupted the lock's holder."""
    return _lock._is_owned()  # type: ignore[attr-defined, no-any-return]


def register(owner: object) -> int:
    """Return the key by which the core's threads, which never touch Python, name an object that has `hear`."""
    _by_key[key := next(_keys)] = owner
    return key


def tell(key: int, loss: Exception | None) -> None:
    if (owner := _by_key.get(key)) is not None:
        owner.hear(loss)


def program_name() -> str | None:
    """The script's name, or the package's under `python -m`. Otherwise peers would all have the interpreter's."""
    script = PurePath(sys.argv[0] if getattr(sys, "argv", None) else "")
    name = script.parent.name if script.name == "__main__.py" else script.name
    return name.encode(errors="replace").decode() if name and not name.startswith("-") else None


def has_publisher() -> bool:
    """Whether a callback that runs on this thread has a caller of publish to raise an exception in."""
    return not isinstance(threading.current_thread(), BackgroundThread)


def is_for_the_publisher(exception: BaseException) -> bool:
    """Whether a callback's exception is a request to stop, which publish must pass on."""
    is_stop = isinstance(exception, (KeyboardInterrupt, SystemExit)) or libraries.is_for_the_greenlet(exception)
    return is_stop and has_publisher()


def end_daemon_at_exit() -> None:
    """End a daemon thread quietly, if it is exit that has closed what it reads."""
    if is_exiting and threading.current_thread().daemon:
        raise SystemExit from None


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    callers.count_fork()
    _native.set_main_thread()


# What a forked child calls, in this order. Unlike the hooks of os.register_at_fork, these also follow a fork from C.
after_fork: list[Callable[[], None]] = [_after_fork]

# What reports the messages that end with the process. Unlike atexit's, these also run in multiprocessing's workers.
at_exit: list[Callable[[], None]] = []

_native.set_teller(tell)
if threading.current_thread() is threading.main_thread():
    _native.set_main_thread()
