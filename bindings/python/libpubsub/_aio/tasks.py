"""Running a client's calls, and the awaitables that they return, on its event loop.

Invariant: a job waits in its client's `_waiting` until one party takes it out, and that party starts it, counts it as
dropped, or reports it.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import sys
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from .. import _native
from .._errors import NoEventLoopError
from .._green.callers import caller
from .._message import Message
from .._runtime.process import lock

if TYPE_CHECKING:
    from .._broker import Broker
    from .._client import Client

Loop = asyncio.AbstractEventLoop

# A loop that shuts down cancels its tasks, and would leave one that started at once pending.
PAUSE_AFTER_CANCEL = 0.05

# The jobs that are not over, in order. A loop holds its tasks only weakly.
_jobs: dict[Job, None] = {}
_prune_at = 64

# For each call that a loop has been given, what notices if the loop forgets it.
_guards: dict[object, object] = {}


def soon(loop: Loop, call: Callable[[], object], otherwise: Callable[[], object], delay: float = 0) -> None:
    """Have a loop make a call, from any thread. If the loop closes first, `otherwise` is called instead."""
    key = object()

    def make() -> None:
        _guards.pop(key)
        call()

    def forget(_: object) -> None:
        if _guards.pop(key, None):
            otherwise()

    _guards[key] = weakref.ref(make, forget)
    try:
        loop.call_later(delay, make) if delay else loop.call_soon_threadsafe(make)
    except RuntimeError:
        forget(None)


async def _await(awaitable: Awaitable[object]) -> None:
    await awaitable


class Job(Coroutine[Any, Any, Any]):
    """One call's awaitable. As its task's coroutine, it takes no first step once the client has closed."""

    __slots__ = ("_has_started", "awaitable", "client", "context", "loop", "message", "task")

    def __init__(self, client: Client, awaitable: Any, message: Message[Any], size: int) -> None:
        """size is what it counts for while it waits for another thread."""
        self.client, self.awaitable, self.message = client, awaitable, message
        self.context = contextvars.copy_context()
        self.loop: Loop | None = None
        self.task: asyncio.Future[Any] | None = None
        self._has_started = False
        if size:
            with lock():
                client._moved_at = client._moved_at if client._waiting_bytes else time.monotonic()
                client._waiting_bytes += size
        client._waiting[self] = size
        client._jobs.add(self)
        _jobs[self] = None
        if len(_jobs) > _prune_at:
            prune()

    def take(self) -> bool:
        """Return whether the caller is the one who decides what becomes of it."""
        if size := self.client._waiting.pop(self, None):
            with lock():
                self.client._waiting_bytes -= size
                self.client._moved_at = time.monotonic()
        return size is not None

    def _may_start(self) -> bool:
        if (is_taken := self.take()) and self.client._closed and not self.client._may_start_tasks():
            self.client._discard(1, False)
            return False
        return is_taken

    def send(self, value: Any, /) -> Any:
        if self._has_started:
            return self.awaitable.send(value)
        self._has_started, client, me = True, self.client, caller()
        # A close on another thread waits for this step, or else is seen by it.
        client._running.append(me)
        try:
            if not self._may_start():
                self.close()
                raise StopIteration
            if type(self.awaitable) is not CoroutineType:
                self.awaitable = _await(self.awaitable)
            return self.awaitable.send(value)
        finally:
            client._running.remove(me)
            _native.note_progress()

    def throw(self, *exception: Any) -> Any:
        if type(self.awaitable) is not CoroutineType:
            self.awaitable = _await(self.awaitable)
        return self.awaitable.throw(*exception)

    def close(self) -> None:
        if inspect.iscoroutine(self.awaitable):
            self.awaitable.close()

    def __await__(self) -> Any:
        return self.awaitable.__await__()

    def __getattr__(self, name: str) -> Any:
        """Tools that show or inspect a task find the handler's own name and frame."""
        return getattr(self.awaitable, name)

    def launch(self, loop: Loop | None) -> None:
        self.loop = loop
        if loop is None:
            self._abandon(
                "no asyncio event loop was running where it was subscribed, inside `async with broker`, on the main"
                " thread or where the message was published"
            )
        elif loop is asyncio._get_running_loop():
            self.start()
        else:
            soon(loop, self.start, lambda: self._abandon("its event loop closed before that could start"))

    def _abandon(self, cause: str) -> None:
        self.close()
        text = f"the callback {self.client._name} returned an awaitable, but {cause}"
        self._end(NoEventLoopError(text) if self._may_start() else None)

    def start(self) -> None:
        assert self.loop is not None
        try:
            if type(self.awaitable) is CoroutineType or not asyncio.isfuture(self.awaitable):
                self.task = self.context.run(self.loop.create_task, self)
            else:
                self.take()
                self.task = asyncio.ensure_future(self.awaitable, loop=self.loop)
        except Exception as exception:
            self._end(exception)
        else:
            self.task.add_done_callback(self._done, context=self.context)

    def _done(self, task: asyncio.Future[Any]) -> None:
        self._end(None, PAUSE_AFTER_CANCEL) if task.cancelled() else self._end(task.exception())

    def _end(self, exception: BaseException | None, delay: float = 0) -> None:
        client = self.client
        try:
            if exception is not None:
                client._broker._reporter.report(exception, self.message)
        finally:
            self.task = None
            self.take()
            client._jobs.discard(self)
            if client._pump is not None:
                client._pump.resume(self.loop, delay)
            client._broker._calls += 1
            _jobs.pop(self, None)
            _native.note_progress()


class PlainJob(Job):
    """The call of a plain callback, which needs no task. It is made even if the loop closes first."""

    def start(self) -> None:
        try:
            if self._may_start():
                self.context.run(self.awaitable)
        finally:
            self._end(None)

    def _abandon(self, cause: str) -> None:
        self.start()


def prune() -> None:
    """Forget the tasks that a closed loop has left pending."""
    global _prune_at
    _prune_at = sys.maxsize
    try:
        for job in list(_jobs):
            if job.task is not None and job.task.get_loop().is_closed():
                job._end(None)
    finally:
        _prune_at = 64 + 2 * len(_jobs)


def of(broker: Broker) -> list[Job]:
    """The jobs of a broker's clients, in order."""
    return [job for job in list(_jobs) if job.client._broker is broker]


def any_running(broker: Broker, ignored: set[object]) -> bool:
    """Whether a handler of the broker has a task, other than those ignored, or is about to."""
    jobs = (job for job in list(_jobs) if job.client._broker is broker and job.task not in ignored)
    return any(job.loop is None or not job.loop.is_closed() for job in jobs)
