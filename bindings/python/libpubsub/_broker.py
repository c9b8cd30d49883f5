"""The broker, and its clients, mailboxes and topics: the public classes that name each other."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar, overload

from . import _checks, _collected, _native, _options, _owner, _process
from ._checks import Name
from ._client import BaseClient, Callback
from ._errors import ClosedError
from ._lifecycle import ManagedBroker
from ._mailbox import Data, MessageMailbox, Value, ValueMailbox
from ._message import Message
from ._options import BoundOptions, ClientOptions, Overflow, PolicyOptions
from ._publishing import Attempt

if TYPE_CHECKING:
    from typing_extensions import Buffer, Unpack

Result = TypeVar("Result")
OfBytes = Callable[[Message[bytes]], object]
OfText = Callable[[Message[str]], object]
OfEither = Callable[[Message[bytes | str]], object]
BytesFunction = TypeVar("BytesFunction", bound=OfBytes)
TextFunction = TypeVar("TextFunction", bound=OfText)
EitherFunction = TypeVar("EitherFunction", bound=OfEither)

# NaN is no JSON, and other languages could not read it.
_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class _MadeByBroker:
    _broker: Any

    @property
    def broker(self) -> Broker:
        """The broker that it was made through."""
        broker: Broker = self._broker
        return broker


class Client(_MadeByBroker, BaseClient):
    """Subscriptions with a callback. It receives until it is closed, whether or not it is kept.

    Made by Broker.client, Broker.subscribe, Broker.psubscribe, Broker.path_subscribe and Topic.subscribe.
    """


class Mailbox(_MadeByBroker, MessageMailbox[Data]):
    """Subscriptions with a bounded queue, which any thread or event loop may read. Made by Broker.mailbox.

    `for` and `async for` take its messages until it is closed and drained.
    """


class TopicMailbox(_MadeByBroker, ValueMailbox[Value]):
    """A mailbox that gives a topic's values. Made by Topic.mailbox."""


class _Decorator(Protocol[Value]):
    def __call__(self, handler: Callable[[Value], Result], /) -> Callable[[Value], Result]: ...


class Topic(_MadeByBroker, _native.BaseTopic, Generic[Value]):
    """A channel that carries values. Made by Broker.topic.

    A handler that the publishing thread runs is given the publisher's own object. Everybody else gets the
    bytes that encode makes of it, which is called only if there is such a receiver.
    """

    if TYPE_CHECKING:

        def publish(self, value: Value) -> int: ...

    async def apublish(self, value: Value) -> int:
        """As publish, but it waits for room as Broker.apublish does."""
        return await self.broker._apublish(self.channel, self._attempts(value))

    def _publish_green(self, value: Value) -> int:
        return self.broker._publish_among_greenlets(self._attempts(value))

    def _attempts(self, value: Value) -> Attempt:
        encoded: list[object] = []

        def attempt(trying_for: float | None) -> int | None:
            if not encoded and self._has_only_handlers():
                count = _collected.offer(self.broker, self.channel, b"", (self._decoder, value, False), None)
                if count is not None:
                    return count
            if not encoded:
                encoded.append(self._encode(value))
            return _collected.offer(self.broker, self.channel, encoded[0], (self._decoder, value, True), trying_for)

        return attempt

    def subscribe(self, handler: Callable[[Value], object], **options: Unpack[ClientOptions]) -> Client:
        """Make a client that calls handler(value). The options are those of Broker.client."""
        client = self.broker._new_client(handler, self._decoder, options)
        return _subscribed(client, client.subscribe, self.channel)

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

    def __repr__(self) -> str:
        return f"<libpubsub.Topic {self.channel!r}>"


def _subscribed(client: Client, subscribe: Callable[..., object], *names: Name) -> Client:
    try:
        subscribe(*names)
    except BaseException:
        client.close(wait=False)
        raise
    return client


class Broker(ManagedBroker):
    """A bus of channels and patterns. Any thread may call any method.

    on_error(exception, message) hears of each callback's exception, and of each loss that no caller can be
    told of, for which message is None. Without it, they go to the logger "libpubsub". With on_error="raise",
    which is for tests, the first of them is raised by publish, or else by drain or close.
    """

    @overload
    def client(self, callback: OfBytes, decode: Literal[False] = False, **options: Unpack[ClientOptions]) -> Client: ...
    @overload
    def client(self, callback: OfText, decode: Literal[True], **options: Unpack[ClientOptions]) -> Client: ...
    @overload
    def client(self, callback: OfEither, decode: bool, **options: Unpack[ClientOptions]) -> Client: ...
    def client(self, callback: Callback, decode: bool = False, **options: Unpack[ClientOptions]) -> Client:
        """Make a client that calls callback(message), with no subscriptions yet.

        With decode, payloads are str. With once, the client closes at its first message. With weak, callback is a
        bound method, and the client closes when its object goes. An awaitable that the callback returns runs as
        a task, and concurrency bounds how many do at once. The other options are those of mailbox, and bound
        the messages that wait for a task's place, or for the callback when the publisher is not Python.
        """
        return self._new_client(callback, _checks.flag("decode", decode), options)

    @overload
    def subscribe(
        self, channel: Name, callback: OfBytes, *, decode: Literal[False] = False, **options: Unpack[ClientOptions]
    ) -> Client: ...
    @overload
    def subscribe(
        self, channel: Name, callback: OfText, *, decode: Literal[True], **options: Unpack[ClientOptions]
    ) -> Client: ...
    @overload
    def subscribe(
        self, channel: Name, callback: OfEither, *, decode: bool, **options: Unpack[ClientOptions]
    ) -> Client: ...
    def subscribe(self, channel: Name, callback: Callback, **options: Any) -> Client:
        """Make a client, as client does, and subscribe it to a channel."""
        client = self.client(callback, **options)
        return _subscribed(client, client.subscribe, channel)

    @overload
    def psubscribe(
        self, pattern: Name, callback: OfBytes, *, decode: Literal[False] = False, **options: Unpack[ClientOptions]
    ) -> Client: ...
    @overload
    def psubscribe(
        self, pattern: Name, callback: OfText, *, decode: Literal[True], **options: Unpack[ClientOptions]
    ) -> Client: ...
    @overload
    def psubscribe(
        self, pattern: Name, callback: OfEither, *, decode: bool, **options: Unpack[ClientOptions]
    ) -> Client: ...
    def psubscribe(self, pattern: Name, callback: Callback, **options: Any) -> Client:
        """Make a client, as client does, and subscribe it to a Redis pattern."""
        client = self.client(callback, **options)
        return _subscribed(client, client.psubscribe, pattern)

    @overload
    def path_subscribe(
        self, pattern: Name, callback: OfBytes, *, decode: Literal[False] = False, **options: Unpack[ClientOptions]
    ) -> Client: ...
    @overload
    def path_subscribe(
        self, pattern: Name, callback: OfText, *, decode: Literal[True], **options: Unpack[ClientOptions]
    ) -> Client: ...
    @overload
    def path_subscribe(
        self, pattern: Name, callback: OfEither, *, decode: bool, **options: Unpack[ClientOptions]
    ) -> Client: ...
    def path_subscribe(self, pattern: Name, callback: Callback, **options: Any) -> Client:
        """Make a client, as client does, and subscribe it to a path pattern."""
        client = self.client(callback, **options)
        return _subscribed(client, client.path_subscribe, pattern)

    @overload
    def on(
        self,
        *channels: Name,
        pattern: Name | None = None,
        path: Name | None = None,
        decode: Literal[False] = False,
        **options: Unpack[ClientOptions],
    ) -> Callable[[BytesFunction], BytesFunction]: ...
    @overload
    def on(
        self,
        *channels: Name,
        pattern: Name | None = None,
        path: Name | None = None,
        decode: Literal[True],
        **options: Unpack[ClientOptions],
    ) -> Callable[[TextFunction], TextFunction]: ...
    @overload
    def on(
        self,
        *channels: Name,
        pattern: Name | None = None,
        path: Name | None = None,
        decode: bool,
        **options: Unpack[ClientOptions],
    ) -> Callable[[EitherFunction], EitherFunction]: ...
    def on(self, *channels: Name, pattern: Name | None = None, path: Name | None = None, **options: Any) -> Any:
        """A decorator that subscribes a function until off or close, and leaves it as it is."""
        if not channels and pattern is None and path is None:
            raise TypeError("on() needs a channel, a pattern or a path")
        for channel in channels:
            if not isinstance(channel, (str, bytes)):
                raise _checks.wrong_type("channel", "str or bytes", channel)

        def subscribe(client: Client) -> None:
            try:
                if path is not None:
                    client.path_subscribe(path)
                if pattern is not None:
                    client.psubscribe(pattern)
                if channels:
                    client.subscribe(*channels)
            except ClosedError:
                # Another thread's publish may use up a `once` client between two of these.
                if self.closed:
                    raise

        def decorate(function: Callback) -> Callback:
            client = self.client(function, **options)
            _subscribed(client, lambda: subscribe(client))
            return function

        return decorate

    def off(self, function: Callable[..., object]) -> int:
        """Close every client that was made through this handle to call function, and return how many there were."""
        _checks.function("function", function)
        with _process.lock():
            clients = list(self._clients)
        clients = [client for client in clients if client._callback() == function]
        for client in clients:
            client.close()
        return len(clients)

    @overload
    def mailbox(self, *, decode: Literal[False] = False, **options: Unpack[BoundOptions]) -> Mailbox[bytes]: ...
    @overload
    def mailbox(self, *, decode: Literal[True], **options: Unpack[BoundOptions]) -> Mailbox[str]: ...
    @overload
    def mailbox(
        self,
        max_messages: int | None = None,
        max_bytes: int = ...,
        overflow: Overflow = ...,
        *,
        decode: bool = False,
        **options: Unpack[PolicyOptions],
    ) -> Mailbox[Any]: ...
    def mailbox(self, *bounds: object, decode: bool = False, **options: object) -> Mailbox[Any]:
        """Make a mailbox, with no subscriptions yet. It closes when nothing refers to it.

        When it is full, overflow says what happens: "disconnect" ends its subscriptions, "drop_oldest" and
        "drop_newest" drop a message, and "block" makes the publisher wait up to block_timeout seconds and
        then drops the new one. With latest, a message replaces the one of its channel that is waiting.
        With decode, payloads are str.
        """
        if len(bounds) > 3:
            raise TypeError(f"mailbox() takes at most 3 positional arguments, not {len(bounds)}")
        options = dict(**dict(zip(("max_messages", "max_bytes", "overflow"), bounds, strict=False)), **options)
        return self._new_mailbox(Mailbox, _checks.flag("decode", decode), options)  # type: ignore[no-any-return]

    @overload
    def topic(self, channel: Name, *, encode: Callable[[Any], str | Buffer] = ...) -> Topic[Any]: ...
    @overload
    def topic(
        self, channel: Name, *, encode: Callable[[Value], str | Buffer] = ..., decode: Callable[[bytes], Value]
    ) -> Topic[Value]: ...
    def topic(self, channel: Name, *, encode: Callback = _to_json, decode: Callback = json.loads) -> Topic[Any]:
        """A channel whose values are turned to and from bytes by encode and decode; by default, as JSON."""
        name = _checks.name("channel", channel)
        _checks.function("encode", encode)
        _checks.function("decode", decode)
        key = name, decode if _checks.is_hashable(decode) else id(decode)
        with _process.lock():
            decoder = self._open_delivery().decoders.setdefault(key, _native.Decoder(decode))
        return Topic(self, name, encode, decoder)

    def _new_client(self, callback: Callback, decode: bool | _native.Decoder, options: ClientOptions) -> Client:
        _checks.function("callback", callback)
        checked = _options.checked(ClientOptions, options)
        with _process.lock():
            delivery = self._open_delivery()
            client = Client(self, delivery.backlog, callback, decode, checked)
            if checked.get("overflow") == "disconnect":
                client._report_cut_off(delivery.backlog, self._key)
            if delivery.is_pinning:
                _owner.pinned.add(client)
            self._clients[client] = None
        if delivery.is_shared:
            delivery.start()
        return client

    def _new_mailbox(self, kind: type[Any], decode: bool | _native.Decoder, options: Any) -> Any:
        checked = _options.checked(BoundOptions, options)
        with _process.lock():
            delivery = self._open_delivery()
            self._mailboxes.add(mailbox := kind(self, decode, checked))
            mailbox._report_cut_off(delivery.backlog, self._key)
        if delivery.is_shared:
            delivery.start()
        return mailbox


Broker._adopt_publish()
