"""Clients that receive from a bounded queue."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncIterator, Iterator
from math import inf
from typing import TYPE_CHECKING, Any, Generic, overload

from . import _checks, _native
from ._errors import ClosedError, Error
from ._green import libraries
from ._message import Message
from ._runtime import process, waiting
from ._subscriber import Subscriber

if TYPE_CHECKING:
    from typing_extensions import Self, TypeVar

    from ._broker import Broker

    Data = TypeVar("Data", bound=bytes | str, default=bytes, covariant=True)
else:
    from typing import TypeVar

    Data = TypeVar("Data")

Value = TypeVar("Value")
Default = TypeVar("Default")

# A wait that ends this late was probably cut in two by a stop of the whole process.
OVERSLEPT = 0.1


def _note_reader() -> None:
    if (task := asyncio.current_task(waiting.running_loop())) is not None:
        waiting.readers.add(task)


class AnyMailbox(Subscriber):
    def __init__(self, broker: Broker, decode: bool, options: dict[str, Any]) -> None:
        self._broker, self._on_gap = broker, options.get("on_gap")
        self._blocks = options.get("overflow", "block") == "block" and not options.get("latest")
        self._open_mailbox(broker._handle, options, decode)

    def _wait(self, timeout: float) -> Message[Any] | None:
        deadline = time.monotonic() + timeout
        if not timeout or "greenlet" not in sys.modules or (green := libraries.for_waiting()) is None:
            message = self._get(timeout)
        elif (message := self._get(0)) is None:
            waiting.readers.add(libraries.current())
            while (message := self._get(0)) is None and (left := deadline - time.monotonic()) > 0:
                waiting.HubWaiters.current().wait(green, self, left)
        if message is None and timeout and (answer := self._after_a_stop(deadline)):
            with contextlib.suppress(Error):
                waiting.answer_of(answer)
            return self._get(0)
        return message

    async def _await(self, timeout: float) -> Message[Any] | None:
        _note_reader()
        deadline, has_waited = time.monotonic() + timeout, False
        while (message := self._poll()) is None:
            if (left := deadline - time.monotonic()) <= 0:
                # Else a loop of calls with no timeout to speak of would starve the task that is to publish.
                if not has_waited:
                    await asyncio.sleep(0)
                elif answer := self._after_a_stop(deadline):
                    with contextlib.suppress(Error):
                        await waiting.answered(answer)
                return self._get(0)
            await waiting.ready(self, left)
            has_waited = True
        return message

    def _after_a_stop(self, deadline: float) -> _native.Answer | None:
        """What a server sent to a stopped process may not have been read yet. If so, this is answered once it has."""
        is_late = time.monotonic() > deadline + OVERSLEPT and self._broker._is_connected_to_a_server()
        return self._broker._when_idle(time.monotonic() + 1) if is_late else None

    def _wait_for_next(self, _: None = None) -> Any:
        try:
            return self._wait(inf)
        except ClosedError:
            raise StopIteration from None

    async def _anext(self) -> Message[Any]:
        try:
            while (message := self._poll()) is None:
                await waiting.ready(self)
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
        counts = f"queued={self.queued_messages} dropped={self.dropped}"
        return f"<libpubsub.{type(self).__name__} {self._describe()} {counts}>"


class Mailbox(AnyMailbox, _native.BaseMailbox, Generic[Data]):
    """Subscriptions with a bounded queue, which any thread or event loop may read. Made by Broker.mailbox.

    `for` and `async for` take its messages until it is closed and drained.
    """

    if TYPE_CHECKING:

        @overload  # type: ignore[override]
        def get(self, timeout: None = None) -> Message[Data]: ...
        @overload
        def get(self, timeout: float | None) -> Message[Data] | None: ...
        def get(self, timeout: float | None = None) -> Message[Data] | None: ...
        def __next__(self) -> Message[Data]: ...

    def _wait_for_get(self, timeout: float | None) -> Message[Data] | None:
        try:
            return self._wait(inf if timeout is None else _checks.seconds("timeout", timeout))
        except ClosedError:
            process.end_daemon_at_exit()
            raise

    @overload
    async def aget(self, timeout: None = None) -> Message[Data]: ...
    @overload
    async def aget(self, timeout: float | None) -> Message[Data] | None: ...
    async def aget(self, timeout: float | None = None) -> Message[Data] | None:
        """As get, on an event loop. Cancelling it loses no message."""
        return await self._await(_checks.seconds("timeout", timeout))

    def __iter__(self) -> Iterator[Message[Data]]:
        return self

    def __aiter__(self) -> AsyncIterator[Message[Data]]:
        # The native reader lets the loop turn in a way that only asyncio understands.
        if asyncio._get_running_loop() is None:
            return self
        _note_reader()
        return _native.new_reader(self, lambda: self._anext().__await__())

    async def __anext__(self) -> Message[Data]:
        return await self._anext()


_NOTHING: Any = object()


class TopicMailbox(AnyMailbox, Generic[Value]):
    """A mailbox that gives a topic's values. Made by Topic.mailbox."""

    def __init__(self, broker: Broker, decoder: _native.Decoder, options: dict[str, Any]) -> None:
        super().__init__(broker, False, options)
        self._decode = decoder.value_of

    def _decoded(self, message: Message[Any]) -> Any:
        try:
            return self._decode(message)
        except Exception as exception:
            self._broker._reporter.report(exception, message)
            return _NOTHING

    @overload
    def get(self, timeout: None = None) -> Value: ...
    @overload
    def get(self, timeout: float | None) -> Value | None: ...
    @overload
    def get(self, timeout: float | None, default: Default) -> Value | Default: ...
    def get(self, timeout: float | None = None, default: object = None) -> object:
        """Take the next value, or return default once timeout seconds have passed. It raises as Mailbox.get does."""
        deadline = time.monotonic() + _checks.seconds("timeout", timeout)
        try:
            while message := self._wait(max(0, deadline - time.monotonic())):
                if (value := self._decoded(message)) is not _NOTHING:
                    return value
        except ClosedError:
            process.end_daemon_at_exit()
            raise
        return default

    @overload
    async def aget(self, timeout: None = None) -> Value: ...
    @overload
    async def aget(self, timeout: float | None) -> Value | None: ...
    @overload
    async def aget(self, timeout: float | None, default: Default) -> Value | Default: ...
    async def aget(self, timeout: float | None = None, default: object = None) -> object:
        """As get, on an event loop. Cancelling it loses no value."""
        deadline = time.monotonic() + _checks.seconds("timeout", timeout)
        while message := await self._await(max(0, deadline - time.monotonic())):
            if (value := self._decoded(message)) is not _NOTHING:
                return value
        return default

    def __iter__(self) -> Iterator[Value]:
        return self

    def __next__(self) -> Value:
        value: Value
        while (value := self._decoded(self._wait_for_next())) is _NOTHING:
            pass
        return value

    def __aiter__(self) -> AsyncIterator[Value]:
        if asyncio._get_running_loop() is not None:
            _note_reader()
        return self

    async def __anext__(self) -> Value:
        value: Value
        while (value := self._decoded(await self._anext())) is _NOTHING:
            pass
        return value
