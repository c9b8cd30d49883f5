"""A stream as programs hold it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, cast

from .. import _checks, _native
from .._green import libraries
from .._resource import Uncopyable
from .._runtime import waiting
from .mailbox import IN_A_ROW, OnGap, StreamMailbox, Value, gap_error
from .subscription import StreamSubscription

if TYPE_CHECKING:
    from .._broker import Broker


class Stream(Uncopyable, Generic[Value]):
    """A channel that remembers its newest values, in one order for everybody. Made by Broker.stream.

    A position is a short ASCII string that means the same in every process. As `after`, None stands for the
    oldest value that is kept, and "now" skips what is kept. A malformed position raises InvalidError.

    On Redis its calls wait for the server, for up to 10 seconds. Each has a form for event loops, with an `a`.
    """

    def __init__(
        self,
        broker: Broker,
        name: str,
        keep: int,
        ttl: float,
        encode: Callable[[Value], object],
        decode: Callable[[bytes], Value],
    ) -> None:
        self._broker, self._name, self._encode, self._decode = broker, name, encode, decode
        self._native = _native.Stream(broker._handle, name, keep, ttl)
        self._is_remote = self._native.is_remote
        # Calling bytes on a payload would change nothing.
        self._is_raw = cast(object, decode) is bytes

    @property
    def broker(self) -> Broker:
        """The broker that it was made through."""
        return self._broker

    @property
    def name(self) -> str:
        """Its name, which is also that of the plain channel that gets a copy of each message."""
        return self._name

    def publish(self, value: Value) -> str:
        """Append a value, and return its position. It waits for no reader.

        After a TimeoutError or a ConnectionError the value may have been appended.
        """
        outcome = self._native.publish(self._encode(value))
        position: str = waiting.answer_of(outcome) if self._is_remote else outcome
        return position

    async def apublish(self, value: Value) -> str:
        """As publish, on an event loop."""
        position: str = await self._result(self._native.publish, self._encode(value))
        return position

    def read(self, after: str | None = None, limit: int | None = None) -> list[tuple[str, Value]]:
        """The (position, value) of what is kept after a position, up to limit of them.

        If some of what was asked for is no longer kept, it raises GapError, whose entries are the rest.
        """
        outcome = self._native.read(after, _limit(limit))
        entries, gaps = waiting.answer_of(outcome) if self._is_remote else outcome
        return self._unless_gaps(self._decoded(entries), gaps)

    async def aread(self, after: str | None = None, limit: int | None = None) -> list[tuple[str, Value]]:
        """As read, on an event loop."""
        limit = _limit(limit)
        if self._is_remote or (limit is not None and limit <= IN_A_ROW):
            entries, gaps = await self._result(self._native.read, after, limit)
        else:
            entries, gaps = await _in_thread(self._native.read, after, limit)
        decoded = self._decoded(entries[:IN_A_ROW])
        for start in range(IN_A_ROW, len(entries), IN_A_ROW):
            await asyncio.sleep(0)
            decoded += self._decoded(entries[start : start + IN_A_ROW])
        return self._unless_gaps(decoded, gaps)

    def last(self) -> tuple[str, Value] | None:
        """The newest (position, value), or None if the stream does not exist."""
        entry = waiting.answer_of(self._native.last()) if self._is_remote else self._native.last()
        return (entry[0], self._decode(entry[1])) if entry else None

    async def alast(self) -> tuple[str, Value] | None:
        """As last, on an event loop."""
        entry = await self._result(self._native.last)
        return (entry[0], self._decode(entry[1])) if entry else None

    def delete(self) -> bool:
        """Forget the stream, and return whether it existed. Its readers get a gap, and then what is published next."""
        return bool(waiting.answer_of(self._native.delete()) if self._is_remote else self._native.delete())

    async def adelete(self) -> bool:
        """As delete, on an event loop."""
        return bool(await self._result(self._native.delete))

    def mailbox(self, after: str | None = None, on_gap: OnGap | None = None) -> StreamMailbox[Value]:
        """Make a mailbox of what is kept after a position, and then of what is published.

        Where values are no longer kept, its reader calls on_gap with how many were missed, or with None if that
        is unknown. Without on_gap it raises GapError, once. Either way it goes on with what is kept.
        """
        _checks.hook("on_gap", on_gap)
        mailbox = StreamMailbox(self, after, on_gap)
        self._broker._followers.add_mailbox(mailbox)
        # An event loop must not wait. There, `async with` or aflush does.
        if mailbox._is_from_now and asyncio._get_running_loop() is None:
            mailbox.flush()
        return mailbox

    def subscribe(
        self, handler: Callable[[str, Value], object], after: str | None = None, on_gap: OnGap | None = None
    ) -> StreamSubscription:
        """Call handler(position, value) for what a mailbox would give, one call at a time.

        It runs on the event loop that subscribed, or else on the broker's delivery thread. An awaitable that it
        returns is awaited before the next call. Without on_gap, a gap goes to on_error as a GapError.
        """
        _checks.function("handler", handler)
        return StreamSubscription(self.mailbox(after, on_gap), handler)

    async def _result(self, call: Callable[..., Any], *arguments: object) -> Any:
        """A loop of calls that never wait must still let other tasks run."""
        waiting.running_loop()
        outcome = call(*arguments)
        if self._is_remote:
            return await waiting.answered(outcome)
        if self._broker._followers.is_loop_owed_a_turn():
            await asyncio.sleep(0)
        return outcome

    def _decoded(self, entries: list[tuple[str, Any]]) -> list[tuple[str, Value]]:
        decode = self._decode
        return entries if self._is_raw else [(position, decode(data)) for position, data in entries]

    def _unless_gaps(self, entries: list[tuple[str, Value]], gaps: list[Any]) -> list[tuple[str, Value]]:
        if not gaps:
            return entries
        error = gap_error(self._name, None if None in gaps else sum(gaps))
        error.entries = entries
        raise error

    def __repr__(self) -> str:
        return f"<libpubsub.Stream {self._name!r}>"


def _limit(limit: object) -> int | None:
    return 0 if type(limit) is int and limit == 0 else _checks.optional_count("limit", limit)


async def _in_thread(call: Callable[..., Any], *arguments: object) -> Any:
    """For a call that reads files for as long as there are any."""
    return await waiting.running_loop().run_in_executor(None, call, *arguments)


def names(broker: Broker, pattern: _checks.Name) -> Any:
    if broker._is_on_a_server():
        return waiting.answer_of(_native.Stream.names(broker._handle, pattern))
    return libraries.blocking(lambda: _native.Stream.names(broker._handle, pattern))


async def anames(broker: Broker, pattern: _checks.Name) -> Any:
    if broker._is_on_a_server():
        return await waiting.answered(_native.Stream.names(broker._handle, pattern))
    return await _in_thread(_native.Stream.names, broker._handle, pattern)
