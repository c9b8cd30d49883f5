"""Publishing that waits for room while an event loop, or other greenlets, go on.

The core says when there is no room, and has then sent nothing. It does not say when there is, so the publisher
tries again: at once a few times, for a reader on the same loop, and then after ever longer pauses.
"""

from __future__ import annotations

import asyncio
import itertools
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from . import _collected, _green, _tasks, _waiting
from ._checks import Name
from ._errors import TimeoutError
from ._owner import Owner

if TYPE_CHECKING:
    from typing_extensions import Buffer

# Publishes, given for how long it has been tried, or None to wait in the core. It returns None if there is no room.
Attempt = Callable[[float | None], int | None]

# apublish lets its loop turn after this many publishes.
PUBLISHES_IN_A_ROW = 256


def _pauses() -> Iterator[float]:
    return itertools.chain((0, 0, 0), _waiting.pauses(0.005))


class PublishingBroker(Owner):
    _publishes_in_a_row = 0
    # For each loop and channel that has no room, the line in which its publishers take their turns.
    _lines: weakref.WeakValueDictionary[object, asyncio.Lock] | None = None

    async def apublish(self, channel: Name, data: str | Buffer) -> int:
        """As publish, but the loop runs while it waits for room in "block" mailboxes and in the link's buffer."""
        return await self._apublish(channel, lambda waited: _collected.offer(self, channel, data, None, waited))

    async def _apublish(self, channel: Name, attempt: Attempt) -> int:
        held: list[asyncio.Future[None]] = []
        is_in_line = self._lines and (asyncio.get_running_loop(), channel) in self._lines
        if is_in_line or (count := _tasks.holding_in(held, attempt, 0.0)) is None:
            count = await self._wait_for_room(channel, attempt, held)
        for admitted in held:
            await admitted
        self._publishes_in_a_row = (self._publishes_in_a_row + 1) % PUBLISHES_IN_A_ROW
        if not self._publishes_in_a_row:
            await asyncio.sleep(0)
        return count

    async def _wait_for_room(self, channel: Name, attempt: Attempt, held: list[asyncio.Future[None]]) -> int:
        if self._lines is None:
            self._lines = weakref.WeakValueDictionary()
        start, pauses = time.monotonic(), _pauses()
        async with self._lines.setdefault((asyncio.get_running_loop(), channel), asyncio.Lock()):
            while (count := _tasks.holding_in(held, attempt, time.monotonic() - start)) is None:  # noqa: ASYNC110
                await asyncio.sleep(next(pauses))
        return count

    def _publish_green(self, channel: Name, data: str | Buffer) -> int:
        return self._publish_among_greenlets(lambda waited: _collected.offer(self, channel, data, None, waited))

    def _publish_among_greenlets(self, attempt: Attempt) -> int:
        if (count := attempt(0.0)) is not None:
            return count
        # A publish to a server never waits, but fails when the buffer is full.
        if self._is_on_a_server() or _green.for_waiting() is None:
            return attempt(None) or 0
        return self._keep_trying(attempt)

    def _is_on_a_server(self) -> bool:
        return self.members is None

    def _keep_trying(self, attempt: Attempt) -> int:
        start, pauses = time.monotonic(), _pauses()
        while (count := attempt(time.monotonic() - start)) is None:
            _green.sleep(next(pauses))
        return count

    def _attempts_until(self, deadline: float, channel: Name, data: str | Buffer) -> Attempt:
        def attempt(waited: float | None) -> int | None:
            count = _collected.offer(self, channel, data, None, waited)
            if count is None and time.monotonic() >= deadline:
                raise TimeoutError("there was no room for the message in the time allowed, so it was not sent")
            return count

        return attempt
