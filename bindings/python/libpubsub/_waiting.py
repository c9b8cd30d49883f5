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
    def watch(self, bell: _native.Bell, token: int) -> None: ...
    def unwatch(self, bell: _native.Bell) -> None: ...


class Room:
    """One loop's waiters. The loop's reader holds it, so it goes when the loop closes."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.bell = _native.Bell(_answer_now)
        self.waiters: dict[int, OrderedDict[asyncio.Future[None], None]] = {}
        loop.add_reader(self.bell.fileno(), self.answer)

    def answer(self) -> None:
        for token in self.bell.take():
            if waiters := self.waiters.get(token):
                _wake(next(iter(waiters)))


_rooms: weakref.WeakValueDictionary[int, Room] = weakref.WeakValueDictionary()


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _answer_now() -> None:
    # With no task, this may be a signal handler, and the loop asleep in its selector.
    loop = asyncio._get_running_loop()
    if loop is not None and asyncio.current_task(loop) is not None and (room := _rooms.get(id(loop))):
        room.answer()


async def ready(source: Source, deadline: float | None = None) -> None:
    """Wait until source may be ready, or until the loop's clock reaches deadline."""
    loop, token = asyncio.get_running_loop(), id(source)
    room = _rooms.get(id(loop))
    if room is None:
        room = _rooms[id(loop)] = Room(loop)
    waiter = loop.create_future()
    waiters = room.waiters.get(token)
    if waiters is None:
        source.watch(room.bell, token)
        waiters = room.waiters[token] = OrderedDict()
    waiters[waiter] = None
    timer = None if deadline is None else loop.call_at(deadline, _wake, waiter)
    try:
        await waiter
    finally:
        if timer is not None:
            timer.cancel()
        del waiters[waiter]
        if waiters:
            source.watch(room.bell, token)
        else:
            del room.waiters[token]
            source.unwatch(room.bell)
