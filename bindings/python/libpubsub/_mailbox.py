"""A client that receives from a bounded queue."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from math import inf
from typing import TYPE_CHECKING, Any, Generic, overload

from . import _checks, _native, _process, _waiting
from ._errors import ClosedError
from ._message import Message
from ._owner import Owner
from ._subscriber import Subscriber

if TYPE_CHECKING:
    from typing_extensions import Self, TypeVar

    Data = TypeVar("Data", bound=bytes | str, default=bytes, covariant=True)
else:
    from typing import TypeVar

    Data = TypeVar("Data")


class BaseMailbox(Subscriber, Generic[Data]):
    def __init__(self, broker: Owner, decode: bool, options: dict[str, Any]) -> None:
        self._broker = broker
        self._blocks = options.get("overflow") == "block"
        self._open_mailbox(broker._handle, options, decode)

    @overload
    def get(self, timeout: None = None) -> Message[Data]: ...
    @overload
    def get(self, timeout: float | None) -> Message[Data] | None: ...
    def get(self, timeout: float | None = None) -> Message[Data] | None:
        """Take the next message. Return None only once timeout seconds have passed.

        When none is left, raise ClosedError if the mailbox is closed, and OverflowError if it was cut off.
        """
        try:
            return self._get(inf if timeout is None else _checks.seconds("timeout", timeout))
        except ClosedError:
            _process.end_daemon_at_exit()
            raise

    @overload
    async def aget(self, timeout: None = None) -> Message[Data]: ...
    @overload
    async def aget(self, timeout: float | None) -> Message[Data] | None: ...
    async def aget(self, timeout: float | None = None) -> Message[Data] | None:
        """As get, on an event loop. Cancelling it loses no message."""
        loop = asyncio.get_running_loop()
        deadline = None if timeout is None else loop.time() + _checks.seconds("timeout", timeout)
        while (message := self._poll()) is None:
            if deadline is not None and loop.time() >= deadline:
                return self._get(0)
            await _waiting.ready(self, None if deadline == inf else deadline)
        return message

    def __iter__(self) -> Iterator[Message[Data]]:
        return self

    def __next__(self) -> Message[Data]:
        try:
            return self._get(inf)  # type: ignore[return-value]
        except ClosedError:
            raise StopIteration from None

    def __aiter__(self) -> AsyncIterator[Message[Data]]:
        return _native.Reader(self, lambda: self.__anext__().__await__())

    async def __anext__(self) -> Message[Data]:
        try:
            while (message := self._poll()) is None:
                await _waiting.ready(self)
        except ClosedError:
            raise StopAsyncIteration from None
        return message

    def fileno(self) -> int:
        """A descriptor that is readable while get would not wait. Poll it, but never read or close it."""
        return self._fileno()

    def close(self) -> None:
        """End every subscription and wake every reader. What is queued stays readable."""
        self._closed = True
        self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<libpubsub.Mailbox {self._describe()} queued={self.queued_messages} dropped={self.dropped}>"
