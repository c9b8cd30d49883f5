"""A reader of a stream that is asked for each entry."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from .. import _checks, _native
from .._errors import ClosedError, GapError
from .._green import libraries
from .._resource import Resource
from .._runtime import process, waiting

if TYPE_CHECKING:
    from typing_extensions import Self

    from .handle import Stream

Value = TypeVar("Value")
OnGap = Callable[[int | None], object]

# A position and a payload, or None and how many messages were missed.
Event = tuple[str | None, Any]

# How many entries are handled before other tasks, or other callbacks, have a turn.
IN_A_ROW = 256


def gap_error(name: str, missed: int | None) -> GapError:
    count = "an unknown number" if missed is None else missed
    error = GapError(f"the stream {name!r} no longer keeps messages that were asked for; missed: {count}")
    error.missed = missed
    return error


class StreamMailbox(Resource, Generic[Value]):
    """Gives a stream's (position, value) to any thread or event loop. Made by Stream.mailbox.

    Its entries wait in the stream, so it has no bound and slows no publisher. `for` and `async for` take them
    until it is closed. A payload that cannot be decoded goes to on_error. It closes when nothing refers to it.
    """

    def __init__(self, stream: Stream[Value], after: str | None, on_gap: OnGap | None) -> None:
        self._stream, self._decode, self._on_gap = stream, stream._decode, on_gap
        self._reader = stream._native.reader(after)
        self._is_raw = stream._is_raw
        self._is_from_now = after == "now"
        self._closed = False
        self._in_a_row = 0

    @property
    def stream(self) -> Stream[Value]:
        """The stream that it reads."""
        return self._stream

    @property
    def closed(self) -> bool:
        """Whether it, or its broker, has been closed."""
        return self._closed

    @overload
    def get(self, timeout: None = None) -> tuple[str, Value]: ...
    @overload
    def get(self, timeout: float | None) -> tuple[str, Value] | None: ...
    def get(self, timeout: float | None = None) -> tuple[str, Value] | None:
        """Take the next entry. Return None only once timeout seconds have passed. Raise ClosedError once closed."""
        deadline = time.monotonic() + _checks.seconds("timeout", timeout)
        while event := self._wait(deadline):
            if entry := self._entry(event):
                return entry
        return None

    @overload
    async def aget(self, timeout: None = None) -> tuple[str, Value]: ...
    @overload
    async def aget(self, timeout: float | None) -> tuple[str, Value] | None: ...
    async def aget(self, timeout: float | None = None) -> tuple[str, Value] | None:
        """As get, on an event loop. Cancelling it loses no entry."""
        deadline = waiting.running_loop().time() + _checks.seconds("timeout", timeout)
        while event := self._take_in_turn() or await self._await(deadline):
            if entry := self._entry(event):
                return entry
        return None

    def flush(self) -> None:
        """Wait until it is settled where it begins. Only after="now" on Redis, made on an event loop, needs that."""
        waiting.answer_of(self._reader.when_ready())

    async def aflush(self) -> None:
        """As flush, on an event loop. `async with` does this."""
        await waiting.answered(self._reader.when_ready())

    def close(self) -> None:
        """Stop reading, and wake every reader. What it has not given stays in the stream."""
        self._closed = True
        self._reader.close()

    def _entry(self, event: Event) -> tuple[str, Value] | None:
        position, data = event
        if position is None:
            self._tell_gap(data)
            return None
        try:
            return position, data if self._is_raw else self._decode(data)
        except Exception as exception:
            self._stream._broker._reporter.report(exception, self._message(data))
            return None

    def _tell_gap(self, missed: int | None) -> None:
        if self._on_gap is None:
            raise gap_error(self._stream.name, missed)
        self._on_gap(missed)

    def _message(self, data: bytes) -> _native.Message[Any]:
        return _native.new_message(self._stream.name, data, None)

    def _wait(self, deadline: float) -> Event | None:
        try:
            while (event := self._reader.take()) is None and (left := deadline - time.monotonic()) > 0:
                if (green := libraries.for_waiting()) is None:
                    return self._reader.wait(left)
                waiting.HubWaiters.current().wait(green, self._reader, left)
        except ClosedError:
            process.end_daemon_at_exit()
            raise
        return event

    def _take_in_turn(self) -> Event | None:
        self._in_a_row += 1
        return self._reader.take() if self._in_a_row <= IN_A_ROW else None

    async def _await(self, deadline: float) -> Event | None:
        """It lets the loop turn at least once."""
        loop, is_owed, self._in_a_row = waiting.running_loop(), self._in_a_row > IN_A_ROW, 0
        if is_owed or loop.time() >= deadline:
            await asyncio.sleep(0)
        else:
            await waiting.ready(self._reader, deadline - loop.time())
        while (event := self._reader.take()) is None and loop.time() < deadline:
            await waiting.ready(self._reader, deadline - loop.time())
        return event

    def _rejoin(self) -> bool:
        """In a forked child, go on from where the parent was. Return whether there was that to do."""
        successor = None if self._closed else self._reader.successor(self._stream._native)
        self._reader = successor or self._reader
        return successor is not None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[str, Value]:
        while True:
            try:
                event = self._reader.take() or self._wait(inf)
            except ClosedError:
                raise StopIteration from None
            if self._is_raw and event and event[0]:
                return event  # type: ignore[return-value]
            if event and (entry := self._entry(event)):
                return entry

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Value]:
        while True:
            try:
                event = self._take_in_turn() or await self._await(inf)
            except ClosedError:
                raise StopAsyncIteration from None
            if event and (entry := self._entry(event)):
                return entry

    async def __aenter__(self) -> Self:
        if self._is_from_now:
            await self.aflush()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<libpubsub.StreamMailbox {self._stream.name!r}{' closed' if self._closed else ''}>"
