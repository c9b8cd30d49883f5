"""Publishing that waits, for room or for a confirmation, while an event loop or other greenlets go on."""

from __future__ import annotations

import asyncio
import functools
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import _checks, _native
from ._aio import tasks
from ._checks import Name
from ._errors import TimeoutError
from ._green import collected, libraries
from ._green.collected import Own, Trying
from ._runtime import waiting

if TYPE_CHECKING:
    from ._broker import Broker
    from ._loan import Payload

# Publishes, and returns the count. With no room it returns, as a float, the seconds after which to try again.
Attempt = Callable[[Trying], Any]

# apublish lets its loop turn after this many publishes.
IN_A_ROW = 256


def attempts(broker: Broker, channel: Name, data: Payload, own: Own | None = None) -> Attempt:
    return functools.partial(collected.offer, broker, channel, broker._settled(data), own)


def _until(deadline: float, offer: Attempt) -> Attempt:
    def attempt(trying: Trying) -> object:
        if type(outcome := offer(trying)) is not float:
            return outcome
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError("there was no room for the message in the time allowed, so it was not sent")
        return min(outcome, left)

    return attempt


class Lines:
    """For each loop and channel that has no room, the line in which one Broker's publishers take their turns."""

    def __init__(self) -> None:
        self._lines: weakref.WeakValueDictionary[object, asyncio.Lock] | None = None
        self._in_a_row = 0

    def is_clear(self) -> bool:
        """Whether the caller is on a loop, would overtake nobody, and may have the core run its callbacks."""
        return not self._lines and asyncio._get_running_loop() is not None and not libraries.may_switch()

    def is_loop_owed_a_turn(self) -> bool:
        """Count a publish."""
        self._in_a_row = (self._in_a_row + 1) % IN_A_ROW
        return not self._in_a_row

    async def publish(self, channel: Name, attempt: Attempt) -> int:
        loop = waiting.running_loop()
        is_in_line = self._lines and ((loop, channel, False) in self._lines or (loop, channel, True) in self._lines)
        count: int
        if is_in_line or type(count := attempt((0.0, False))) is float:
            count = await self._wait_for_room(channel, attempt)
        if self.is_loop_owed_a_turn():
            await asyncio.sleep(0)
        return count

    async def _wait_for_room(self, channel: Name, attempt: Attempt) -> Any:
        if self._lines is None:
            self._lines = weakref.WeakValueDictionary()
        start, task = time.monotonic(), asyncio.current_task()
        is_reader = task is not None and (task in waiting.readers or isinstance(task.get_coro(), tasks.Job))
        async with self._lines.setdefault((waiting.running_loop(), channel, is_reader), asyncio.Lock()):
            while True:
                progress = _native.Answer.to_progress()
                if type(outcome := attempt((time.monotonic() - start, is_reader))) is not float:
                    return outcome
                await waiting.ready(progress, outcome)


def among_greenlets(broker: Broker, attempt: Attempt) -> int:
    if type(count := attempt((0.0, False))) is float:
        count = _keep_trying(broker, attempt) if libraries.for_waiting() else attempt(None)
    return int(count)


def _keep_trying(broker: Broker, attempt: Attempt) -> Any:
    start, is_reader = time.monotonic(), libraries.current() in waiting.readers or collected.is_answering(broker)
    while True:
        progress = _native.Answer.to_progress()
        if type(outcome := attempt((time.monotonic() - start, is_reader))) is not float:
            return outcome
        waiting.wait(progress, outcome)


def confirmed(broker: Broker, channel: Name, data: Payload, own: Own | None, timeout: float | None) -> int:
    timeout = _checks.seconds("timeout", timeout)
    if broker.status == "embedded":
        return among_greenlets(broker, attempts(broker, channel, data, own))
    if broker._is_on_a_server():
        return int(waiting.answer_of(_native.Answer.to_publish(broker, broker._handle, channel, data, timeout)))
    # On a bus it is an ordinary publish, so that this thread runs its own callbacks.
    deadline = time.monotonic() + timeout
    count: int = waiting.answer_of(_native.Answer.to_count(broker._handle, channel, timeout))
    _keep_trying(broker, _until(deadline, attempts(broker, channel, data, own)))
    waiting.answer_of(broker._when_idle(deadline))
    return count


async def aconfirmed(broker: Broker, channel: Name, data: Payload, own: Own | None, timeout: float | None) -> int:
    timeout = _checks.seconds("timeout", timeout)
    if broker.status == "embedded":
        return await broker._lines.publish(channel, attempts(broker, channel, data, own))
    if broker._is_on_a_server():
        return int(await waiting.answered(_native.Answer.to_publish(broker, broker._handle, channel, data, timeout)))
    deadline = time.monotonic() + timeout
    count: int = await waiting.answered(_native.Answer.to_count(broker._handle, channel, timeout))
    await broker._lines.publish(channel, _until(deadline, attempts(broker, channel, data, own)))
    await waiting.answered(broker._when_idle(deadline))
    return count
