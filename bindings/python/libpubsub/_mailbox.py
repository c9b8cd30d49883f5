"""A client that receives from a bounded queue."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from math import inf
from typing import TYPE_CHECKING, Generic, overload

from . import _checks, _delivery, _native, _waiting
from ._errors import ClosedError
from ._native import Message
from ._subscriber import Subscriber

if TYPE_CHECKING:
    from typing_extensions import Self, TypeVar

    from ._broker import Broker

    Data = TypeVar("Data", bound=bytes | str, default=bytes, covariant=True)
else:
    from typing import TypeVar

    Data = TypeVar("Data")


class Mailbox(Subscriber, Generic[Data]):
    """Subscriptions with a bounded queue, which any thread or event loop may read. Made by Broker.mailbox.

    `for` and `async for` take its messages until it is closed and drained.
    """

    def __init__(self, broker: Broker, member: _native.Member, blocks: bool) -> None:
        self._broker = broker
        self._blocks = blocks
        self._member = member

    @overload
    def get(self, timeout: None = None) -> Message[Data]: ...
    @overload
    def get(self, timeout: float | None) -> Message[Data] | None: ...
    def get(self, timeout: float | None = None) -> Message[Data] | None:
        """Take the next message. Return None only once timeout seconds have passed.

        When none is left, raise ClosedError if the mailbox is closed, and OverflowError if it was cut off.
        """
        try:
            return self._member.get(inf if timeout is None else _checks.seconds("timeout", timeout))
        except ClosedError:
            _delivery.end_daemon_at_exit()
            raise

    @overload
    async def aget(self, timeout: None = None) -> Message[Data]: ...
    @overload
    async def aget(self, timeout: float | None) -> Message[Data] | None: ...
    async def aget(self, timeout: float | None = None) -> Message[Data] | None:
        """As get, on an event loop. Cancelling it loses no message."""
        member, loop = self._member, asyncio.get_running_loop()
        deadline = None if timeout is None else loop.time() + _checks.seconds("timeout", timeout)
        while (message := member.poll()) is None:
            if deadline is not None and loop.time() >= deadline:
                return member.get(0)
            await _waiting.ready(member, None if deadline == inf else deadline)
        return message

    def __iter__(self) -> Iterator[Message[Data]]:
        return self

    def __next__(self) -> Message[Data]:
        try:
            return self._member.get(inf)  # type: ignore[return-value]
        except ClosedError:
            raise StopIteration from None

    def __aiter__(self) -> AsyncIterator[Message[Data]]:
        return _native.Reader(self._member, lambda: self.__anext__().__await__())

    async def __anext__(self) -> Message[Data]:
        try:
            while (message := self._member.poll()) is None:
                await _waiting.ready(self._member)
        except ClosedError:
            raise StopAsyncIteration from None
        return message

    def fileno(self) -> int:
        """A descriptor that is readable while get would not wait. Poll it, but never read or close it."""
        return self._member.fileno()

    def close(self) -> None:
        """End every subscription and wake every reader. What is queued stays readable."""
        self._closed = True
        self._member.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<libpubsub.Mailbox {self._describe()} queued={self.queued_messages} dropped={self.dropped}>"
