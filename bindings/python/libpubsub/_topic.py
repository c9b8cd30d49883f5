"""A channel that carries values."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from . import _native, _publishing
from ._client import Callback, Client, subscribed
from ._green import collected
from ._mailbox import TopicMailbox, Value
from ._options import BoundOptions, ClientOptions
from ._together.requests import RequestCalls, Requests

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._broker import Broker
    from ._loan import Payload

Result = TypeVar("Result")


class _Decorator(Protocol[Value]):
    def __call__(self, handler: Callable[[Value], Result], /) -> Callable[[Value], Result]: ...


def _spread(handler: Callable[..., object]) -> Callback:
    return lambda pair: handler(*pair)


class Topic(_native.BaseTopic, RequestCalls[Value, Value]):
    """A channel that carries values. Made by Broker.topic.

    Every receiver gets decode(encode(value)). With by_reference, a handler that the publishing thread runs is
    given the publisher's own object instead, and encode is called only if somebody else receives.
    The replies to its requests are encoded as its values are, unless with_replies says otherwise.
    """

    _broker: Broker

    if TYPE_CHECKING:

        def publish(self, value: Value) -> int: ...

    @property
    def broker(self) -> Broker:
        """The broker that it was made through."""
        return self._broker

    async def apublish(self, value: Value) -> int:
        """As publish, but it waits for room as Broker.apublish does."""
        return await self.broker._lines.publish(self.channel, self._attempts(value))

    def publish_confirmed(self, value: Value, timeout: float | None = 10.0) -> int:
        """Publish, wait for the server or the bus, and return its count, as Broker.publish_confirmed does."""
        return _publishing.confirmed(self.broker, self.channel, self._payload(value), self._own(value), timeout)

    async def apublish_confirmed(self, value: Value, timeout: float | None = 10.0) -> int:
        """As publish_confirmed, on an event loop."""
        return await _publishing.aconfirmed(self.broker, self.channel, self._payload(value), self._own(value), timeout)

    def _own(self, value: Value) -> collected.Own | None:
        return (self._decoder, value, True) if self._by_reference else None

    def _publish_green(self, value: Value) -> int:
        return _publishing.among_greenlets(self.broker, self._attempts(value))

    def _attempts(self, value: Value) -> _publishing.Attempt:
        encoded: list[object] = []

        def attempt(trying: collected.Trying) -> int | float | None:
            if not encoded and self._by_reference and self._has_only_handlers():
                count = collected.offer(self.broker, self.channel, b"", (self._decoder, value, False), None)
                if count is not None:
                    return count
            if not encoded:
                encoded.append(self.broker._settled(self._encode(value)))
            return collected.offer(self.broker, self.channel, encoded[0], self._own(value), trying)

        return attempt

    def subscribe(self, handler: Callable[[Value], object], **options: Unpack[ClientOptions]) -> Client:
        """Make a client that calls handler(value). The options are those of Broker.client."""
        client = self.broker._new_client(handler, self._decoder, options)
        return subscribed(client, client.subscribe, self.channel)

    def psubscribe(self, handler: Callable[[Value, str], object], **options: Unpack[ClientOptions]) -> Client:
        """Take the topic's name as a Redis pattern, and make a client that calls handler(value, channel)."""
        client = self.broker._new_client(handler, self._pair_decoder(), options, _spread)
        return subscribed(client, client.psubscribe, self.channel)

    @overload
    def on(self, handler: Callable[[Value], Result], /) -> Callable[[Value], Result]: ...
    @overload
    def on(self, handler: None = None, /, **options: Unpack[ClientOptions]) -> _Decorator[Value]: ...
    def on(self, handler: Any = None, /, **options: Any) -> Any:
        """A decorator, with or without options, that subscribes a function and leaves it as it is."""
        if handler is None:
            return lambda handler: self.on(handler, **options)
        self.subscribe(handler, **options)
        return handler

    def mailbox(self, **options: Unpack[BoundOptions]) -> TopicMailbox[Value]:
        """Make a mailbox that is subscribed to the topic. The options are those of Broker.mailbox."""
        mailbox: TopicMailbox[Value] = self.broker._new_mailbox(TopicMailbox, self._decoder, options)
        mailbox.subscribe(self.channel)
        return mailbox

    def pmailbox(self, **options: Unpack[BoundOptions]) -> TopicMailbox[tuple[Value, str]]:
        """Take the topic's name as a Redis pattern, and make a mailbox that gives (value, channel)."""
        mailbox: TopicMailbox[tuple[Value, str]] = self.broker._new_mailbox(TopicMailbox, self._pair_decoder(), options)
        mailbox.psubscribe(self.channel)
        return mailbox

    @overload
    def with_replies(self, like: type[Result] | Topic[Result], /) -> Requests[Value, Result]: ...
    @overload
    def with_replies(self, like: None = None, /) -> Requests[Value, Any]: ...
    def with_replies(self, like: Any = None, /) -> Requests[Value, Any]:
        """Its serve, request and gather, with replies that are any JSON, of a type, or like a topic's values."""
        return Requests(self, like if isinstance(like, Topic) else self.broker.topic(self.channel, like))

    def _topics(self) -> tuple[Topic[Value], Topic[Value]]:
        return self, self

    def _payload(self, value: Value) -> Payload:
        """A value's encoding, which is about to be sent by another call than publish."""
        return self._encode(value)

    def _pair_decoder(self) -> _native.Decoder:
        value_of = self._decoder.value_of
        return _native.Decoder(lambda message: (value_of(message), message.channel), takes_message=True)

    def __repr__(self) -> str:
        return f"<libpubsub.Topic {self.channel!r}>"
