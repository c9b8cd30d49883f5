"""Running callbacks outside the core, where one of them may switch greenlets.

The core keeps the state of a publish with its thread. So among greenlets it only collects the calls that it would
have made, and they are made here, under the same rules but with that state kept for each greenlet.
"""

from __future__ import annotations

import contextvars
import sys
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _native
from .._errors import FeedbackLoopError
from .._message import Message
from . import libraries
from .callers import caller

if TYPE_CHECKING:
    from .._broker import Broker

# A topic's decoder, the value that was published through it, and whether the payload encodes that.
Own = tuple[_native.Decoder, object, bool]

# For how long a publish has been tried, and whether its caller is itself a reader. None waits in the core.
Trying = tuple[float, bool] | None


class Call(NamedTuple):
    client: Any
    # For a gap, how many were missed, or None.
    message: Any
    # The same for the calls of one message.
    note: int
    # The client's count of unsubscribes when the message was routed to it, or earlier.
    unsubscribes: int

    def make(
        self, own: Own | None = None, failed: Callable[[Broker, BaseException, Message[Any]], object] | None = None
    ) -> None:
        client, message, me = self.client, self.message, caller()
        if not isinstance(message, Message):
            client._gap(message)
            return
        client._running.append(me)
        try:
            function, decoder = client._function, client._decoder
            has_left = client._unsubscribes != self.unsubscribes and not client._is_subscribed_for(message)
            if function is None or has_left:
                client._discard(1, False)
                return
            if decoder is None:
                result = function(message)
            else:
                result = function(own[1] if own is not None and own[0] is decoder else decoder.value_of(message))
            if result is not None:
                client._returned(result, message)
        except BaseException as exception:
            # The traceback starts at the callback, as it does when the core makes the call.
            inner = exception.__traceback__ and exception.__traceback__.tb_next
            (failed or _report)(client._broker, exception.with_traceback(inner), message)
        finally:
            client._running.remove(me)
            _native.note_progress()


def _report(broker: Broker, exception: BaseException, message: Message[Any]) -> None:
    broker._reporter.report_unless_stop(exception, message)


def collector(calls: list[Call]) -> Callable[[Any, Message[Any], int], None]:
    return lambda client, message, note: calls.append(Call(client, message, note, client._unsubscribes))


class _Outermost:
    """An outermost publish, and the nested ones that wait for their turn under it."""

    def __init__(self, *, is_from_backlog: bool) -> None:
        self.nested: deque[tuple[list[Call], Own | None, contextvars.Context, int]] = deque()
        self.count = self.size = 0
        self.interrupt: BaseException | None = None
        self.is_from_backlog = is_from_backlog

    def check(self) -> None:
        """Refuse a nested publish before anybody has received it."""
        if self.count >= _native.MAX_NESTED_PUBLISHES or self.size >= _native.MAX_NESTED_BYTES:
            raise FeedbackLoopError("feedback loop: callbacks have queued too much under one publish")

    def add(self, calls: list[Call], own: Own | None) -> None:
        size = len(calls[0].message.channel) + len(calls[0].message.view) + 64 * len(calls)
        self.count, self.size = self.count + 1, self.size + size
        self.nested.append((calls, own, contextvars.copy_context(), size))

    def run(self, key: tuple[object, int], calls: list[Call], own: Own | None) -> None:
        _outermost[key] = self
        try:
            for call in calls:
                if self.is_from_backlog:
                    contextvars.Context().run(call.make, own, self._failed)
                else:
                    call.make(own, self._failed)
            while self.nested:
                calls, own, context, size = self.nested.popleft()
                self.size -= size
                for call in calls:
                    context.run(call.make, own, self._failed)
        finally:
            del _outermost[key]
        if self.interrupt is not None:
            raise self.interrupt

    def _failed(self, broker: Broker, exception: BaseException, message: Message[Any]) -> None:
        is_stop = isinstance(exception, (KeyboardInterrupt, SystemExit))
        try:
            if self.is_from_backlog and not is_stop:
                broker._reporter.report(exception, message)
            else:
                broker._reporter.failed(exception, message)
        except BaseException as interrupt:
            if self.interrupt is None or (is_stop and isinstance(self.interrupt, Exception)):
                self.interrupt = interrupt


# By greenlet and broker.
_outermost: dict[tuple[object, int], _Outermost] = {}


def offer(broker: Broker, channel: object, data: object, own: Own | None, trying: Trying) -> int | float | None:
    """As the broker's own _offer, on any greenlet."""
    if not libraries.may_switch():
        return broker._offer(channel, data, own, trying, None)
    calls: list[Call] = []
    key = libraries.current(), broker._id
    if (outermost := _outermost.get(key)) is not None:
        outermost.check()
    count = broker._offer(channel, data, own, trying, collector(calls))
    if calls and outermost is not None:
        outermost.add(calls, own)
    elif calls:
        _Outermost(is_from_backlog=False).run(key, calls, own)
    return count


def is_answering(broker: Broker) -> bool:
    """Whether the calling greenlet is in a callback."""
    return (libraries.current(), broker._id) in _outermost


def run_from_backlog(broker_id: int, calls: list[Call]) -> None:
    """Make the calls of one message, as an outermost publish."""
    _Outermost(is_from_backlog=True).run((libraries.current(), broker_id), calls, None)


_native.watch_greenlets(sys.modules, libraries.may_switch, lambda target, *arguments: target._publish_green(*arguments))
