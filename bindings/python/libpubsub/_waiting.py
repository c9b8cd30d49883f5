"""Waiting on an event loop for what another thread provides, with one descriptor for each loop.

Invariant: a waiter is only ever woken, never handed anything, so cancelling one loses nothing. Of a
source's waiters, the first is awake or the source is watched.
"""

from __future__ import annotations

import asyncio
import weakref
from collections import OrderedDict
from typing import Protocol

from . import _native


class Source(Protocol):
    def _watch(self, waker: _native.LoopWaker, token: int) -> None: ...
    def _unwatch(self, waker: _native.LoopWaker) -> None: ...


class LoopWaiters:
    """One loop's waiters. The loop's reader holds it, so it goes when the loop closes."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.waker = _native.LoopWaker(_answer_now)
        self.by_source: dict[int, OrderedDict[asyncio.Future[None], None]] = {}
        loop.add_reader(self.waker.fileno(), self.answer)

    def answer(self) -> None:
        for token in self.waker.take():
            if waiters := self.by_source.get(token):
                _wake(next(iter(waiters)))


_loops: weakref.WeakValueDictionary[int, LoopWaiters] = weakref.WeakValueDictionary()


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _answer_now() -> None:
    # With no task, this may be a signal handler, and the loop asleep in its selector.
    loop = asyncio._get_running_loop()
    if loop is not None and asyncio.current_task(loop) is not None and (of_loop := _loops.get(id(loop))):
        of_loop.answer()


async def ready(source: Source, deadline: float | None = None) -> None:
    """Wait until source may be ready, or until the loop's clock reaches deadline."""
    loop, token = asyncio.get_running_loop(), id(source)
    of_loop = _loops.get(id(loop))
    if of_loop is None:
        of_loop = _loops[id(loop)] = LoopWaiters(loop)
    waiter = loop.create_future()
    waiters = of_loop.by_source.get(token)
    if waiters is None:
        source._watch(of_loop.waker, token)
        waiters = of_loop.by_source[token] = OrderedDict()
    waiters[waiter] = None
    timer = None if deadline is None else loop.call_at(deadline, _wake, waiter)
    try:
        await waiter
    finally:
        if timer is not None:
            timer.cancel()
        del waiters[waiter]
        if waiters:
            source._watch(of_loop.waker, token)
        else:
            del of_loop.by_source[token]
            source._unwatch(of_loop.waker)
