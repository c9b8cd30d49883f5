"""Running what callbacks return, as tasks."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from ._errors import NoEventLoopError

# A loop holds its tasks only weakly. Each set is touched by its own loop's thread alone.
_running: dict[asyncio.AbstractEventLoop, set[asyncio.Future[Any]]] = {}


class Job:
    """An awaitable that becomes a task, or else is reported: it is never just dropped."""

    def __init__(self, awaitable: Awaitable[object], report: Callable[[BaseException], None]) -> None:
        self._awaitable: Awaitable[object] | None = awaitable
        self._report = report

    def start_on(self, loop: asyncio.AbstractEventLoop | None) -> None:
        if loop is None:
            self._abandon("no event loop was running when its client was made")
        elif loop is asyncio._get_running_loop():
            self._start(loop)
        else:
            try:
                loop.call_soon_threadsafe(self._start, loop)
            except RuntimeError:
                self._abandon("its client's event loop is closed")

    def __del__(self) -> None:
        self._abandon("its client's event loop closed before it could start")

    def _abandon(self, cause: str) -> None:
        awaitable, self._awaitable = self._awaitable, None
        if inspect.iscoroutine(awaitable):
            awaitable.close()
        if awaitable is not None:
            self._report(NoEventLoopError(f"a callback returned an awaitable, but {cause}"))

    def _start(self, loop: asyncio.AbstractEventLoop) -> None:
        awaitable, self._awaitable = self._awaitable, None
        assert awaitable is not None
        try:
            task = asyncio.ensure_future(awaitable, loop=loop)
        except Exception as exception:
            self._report(exception)
            return
        if loop not in _running:
            for other in _running.copy():
                if other.is_closed():
                    _running.pop(other, None)
        _running.setdefault(loop, set()).add(task)
        task.add_done_callback(self._finish)

    def _finish(self, task: asyncio.Future[Any]) -> None:
        tasks = _running.get(task.get_loop(), set())
        tasks.discard(task)
        if not tasks:
            _running.pop(task.get_loop(), None)
        if not task.cancelled() and (exception := task.exception()) is not None:
            self._report(exception)
