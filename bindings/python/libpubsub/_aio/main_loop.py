"""The main thread's event loop, on which an async handler runs that was subscribed outside any loop."""

from __future__ import annotations

import asyncio
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import _native
from .._runtime import process, waiting

if TYPE_CHECKING:
    from .._broker import Broker

Loop = asyncio.AbstractEventLoop

# How many seconds a handler's call waits for the loop to start. A process that never runs one must not keep them all.
START_TIMEOUT = 10.0

# Where a running loop is held in a variable.
_RUNNER_PACKAGES = "asyncio", "uvloop", "uvicorn"
_RUNNER_FUNCTIONS = "run", "run_forever", "asyncio_run"

_last_found: Callable[[], Loop | None] = type(None)
_ends_at = float("inf")

# The calls that wait, each as its deadline and what is to be given the loop, or None.
_waiting: deque[tuple[float, Callable[[Loop | None], None]]] = deque()


def find() -> Loop | None:
    """The loop that the main thread is running. asyncio tells that only to the thread, so others read its stack."""
    global _last_found
    if threading.current_thread() is threading.main_thread():
        return asyncio._get_running_loop()
    if (loop := _last_found()) is not None and loop.is_running():
        return loop
    frame: Any = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _RUNNER_PACKAGES and frame.f_code.co_name in _RUNNER_FUNCTIONS:
            owner = frame.f_locals.get("self")
            for found in (owner, getattr(owner, "_loop", None), frame.f_locals.get("loop")):
                if isinstance(found, Loop) and found.is_running():
                    _last_found = weakref.ref(found)
                    return found
        frame = frame.f_back
    return None


def of(broker: Broker) -> Loop | None:
    """The loop inside `async with broker`, or else the main thread's."""
    return broker._loop or find()


def is_awaited() -> bool:
    """Whether calls are waiting, which a later one must not overtake."""
    return bool(_waiting)


def when_running(call: Callable[[Loop | None], None]) -> None:
    """Give call the loop once there is one, or None if there is none in time."""
    with process.lock():
        _waiting.append((time.monotonic() + START_TIMEOUT, call))
        is_first = len(_waiting) == 1
    if is_first:
        process.BackgroundThread(target=_watch, name="pubsub-main-loop", daemon=True).start()


def await_start(
    name: str, has_loop: Callable[[], object], is_over: Callable[[], object], rest: Callable[[], object]
) -> None:
    """Wait for the loop of a coroutine function that shares its work with others, and so must take none before then.

    The parent of a pre-fork server runs no loop at all. So after START_TIMEOUT this calls rest, and goes on waiting.
    """
    start, is_resting = time.monotonic(), False
    while not is_over() and not has_loop():
        waited = time.monotonic() - start
        if waited >= START_TIMEOUT and not is_resting:
            is_resting = True
            process.logger.warning("%s takes no work in this process until an asyncio event loop runs", name)
            rest()
        waiting.until(is_over, time.monotonic() + min(0.1, 0.01 + waited / 20))


def _watch() -> None:
    """Nothing announces that a loop has started, so this looks until no call is left."""
    while True:
        deadline, call = _waiting[0]
        if (loop := find()) is None and time.monotonic() < min(deadline, _ends_at):
            time.sleep(0.01)
            continue
        try:
            call(loop)
        finally:
            with process.lock():
                _waiting.popleft()
                is_last = not _waiting
        if is_last:
            _native.note_progress()
            return


def _give_up() -> None:
    """At exit no loop is going to start, so each call is told now."""
    global _ends_at
    _ends_at = time.monotonic()
    waiting.until(lambda: not _waiting, _ends_at + 1)


process.after_fork.append(_waiting.clear)
process.at_exit.append(_give_up)
