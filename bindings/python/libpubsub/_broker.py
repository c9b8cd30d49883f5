"""The broker, and its clients and mailboxes: the public classes that name each other."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn, TypeVar, overload

from . import _checks, _native, _options, _owner, _process
from ._checks import Name
from ._client import BaseClient, Callback
from ._delivery import Delivery
from ._errors import ClosedError
from ._link import Link, OwnLink, answered
from ._mailbox import BaseMailbox, Data
from ._options import BoundOptions, ClientOptions, ConnectOptions, ListenOptions, Overflow, PolicyOptions
from ._owner import ErrorHook, Owner, StatusHook
from ._server import Server

if TYPE_CHECKING:
    from typing_extensions import Buffer, Self, Unpack

Function = TypeVar("Function", bound=Callback)


class Totals(NamedTuple):
    """A broker's counts, in every language that shares it."""

    clients: int
    channels: int
    patterns: int
    published: int
    delivered: int
    dropped: int


class _MadeByBroker:
    _broker: Any

    @property
    def broker(self) -> Broker:
        """The broker that it was made through."""
        broker: Broker = self._broker
        return broker


class Client(_MadeByBroker, BaseClient):
    """Subscriptions with a callback. It receives until it is closed, whether or not it is kept.

    Made by Broker.client, Broker.subscribe, Broker.psubscribe and Broker.path_subscribe.
    """


class Mailbox(_MadeByBroker, BaseMailbox[Data]):
    """Subscriptions with a bounded queue, which any thread or event loop may read. Made by Broker.mailbox.

    `for` and `async for` take its messages until it is closed and drained.
    """


class Broker(Owner):
    """A bus of channels and patterns. Any thread may call any method.

    on_error(exception, message) hears of each callback's exception, and of each loss that no caller can be
    told of, for which message is None. Without it, they go to the logger "libpubsub".
    """

    def __init__(self, on_error: ErrorHook | None = None) -> None:
        _checks.hook("on_error", on_error)
        self._open(_native.Handle(), on_error)

    def _open(self, handle: _native.Handle, on_error: ErrorHook | None) -> Delivery:
        with _process.lock():
            delivery = Delivery.of(handle)
            self._start(delivery.backlog, handle)
            self._own(handle, on_error)
            self._delivery: Delivery | None = delivery
            delivery.brokers[id(self)] = self
        return delivery

    # Subscribing

    def client(self, callback: Callback, decode: bool = False, **options: Unpack[ClientOptions]) -> Client:
        """Make a client that calls callback(message), with no subscriptions yet.

        With decode, payloads are str. With once, the client closes at its first message. An awaitable that
        the callback returns runs as a task on the event loop that is running now. The other options are those
        of mailbox, and bound what may wait for the callback when the publisher is not Python.
        """
        _checks.function("callback", callback)
        decode, checked = _checks.flag("decode", decode), _options.checked(ClientOptions, options)
        with _process.lock():
            delivery = self._open_delivery()
            client = Client(self, delivery.backlog, callback, decode, checked)
            if delivery.is_shared:
                _owner.pinned.add(client)
            self._clients[client] = None
        if delivery.is_shared:
            delivery.start()
        return client

    def subscribe(
        self, channel: Name, callback: Callback, *, decode: bool = False, **options: Unpack[ClientOptions]
    ) -> Client:
        """Make a client, as client does, and subscribe it to a channel."""
        return self._subscribed(callback, decode, options, lambda client: client.subscribe(channel))

    def psubscribe(
        self, pattern: Name, callback: Callback, *, decode: bool = False, **options: Unpack[ClientOptions]
    ) -> Client:
        """Make a client, as client does, and subscribe it to a Redis pattern."""
        return self._subscribed(callback, decode, options, lambda client: client.psubscribe(pattern))

    def path_subscribe(
        self, pattern: Name, callback: Callback, *, decode: bool = False, **options: Unpack[ClientOptions]
    ) -> Client:
        """Make a client, as client does, and subscribe it to a path pattern."""
        return self._subscribed(callback, decode, options, lambda client: client.path_subscribe(pattern))

    def on(
        self,
        *channels: Name,
        pattern: Name | None = None,
        path: Name | None = None,
        decode: bool = False,
        **options: Unpack[ClientOptions],
    ) -> Callable[[Function], Function]:
        """A decorator that subscribes a function until the broker closes, and leaves it as it is."""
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

        def decorate(function: Function) -> Function:
            self._subscribed(function, decode, options, subscribe)
            return function

        return decorate

    def _subscribed(
        self, callback: Callback, decode: bool, options: ClientOptions, subscribe: Callable[[Client], object]
    ) -> Client:
        client = self.client(callback, decode=decode, **options)
        try:
            subscribe(client)
        except BaseException:
            client.close(wait=False)
            raise
        return client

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
        then drops the new one. With decode, payloads are str.
        """
        if len(bounds) > 3:
            raise TypeError(f"mailbox() takes at most 3 positional arguments, not {len(bounds)}")
        options = dict(**dict(zip(("max_messages", "max_bytes", "overflow"), bounds, strict=False)), **options)
        decode, checked = _checks.flag("decode", decode), _options.checked(BoundOptions, options)
        with _process.lock():
            self._open_delivery()
            mailbox: Mailbox[Any] = Mailbox(self, decode, checked)
            self._mailboxes.add(mailbox)
        return mailbox

    def totals(self) -> Totals:
        """Open clients, channels and patterns now, and messages published, delivered and dropped so far."""
        return Totals(*self._handle.totals())

    # Past one process

    @classmethod
    def connect(
        cls,
        url: str,
        *,
        on_error: ErrorHook | None = None,
        on_status: StatusHook | None = None,
        **options: Unpack[ConnectOptions],
    ) -> Self:
        """Make a broker whose messages go through a Redis or Valkey server, or for `memory://` an embedded one.

        The URL is `redis://[[user]:password@]host[:port]`, the same with `rediss://` for TLS, or `unix:///path`.
        The first connection is made within timeout. After an outage the broker connects again by itself, and
        on_status("disconnected" or "connected", cause) hears of both. Publishes wait in a buffer of
        max_buffered_bytes, and have close_timeout to leave it at close or exit.
        """
        _checks.hook("on_error", on_error)
        _checks.hook("on_status", on_status)
        checked = _options.checked(ConnectOptions, options)
        handle = _native.connect(_checks.text("url", url), checked)
        broker = cls.__new__(cls)
        delivery = broker._open(handle, on_error)
        if broker.status != "embedded":
            close_timeout = checked.get("close_timeout", _native.CLOSE_TIMEOUT)
            broker._link, broker._on_status = OwnLink(handle, close_timeout, delivery.backlog), on_status
            delivery.backlog.hear_link(handle, on_status is not None)
            delivery.share(in_process=False)
            delivery.start()
        return broker

    def flush(self, timeout: float | None = 10.0) -> None:
        """Wait until the server has acknowledged every earlier publish and change of subscription.

        Raise if anything was refused, or lost to an outage, that no earlier flush has told of.
        """
        _native.Answer.to_flush(self._handle, _checks.seconds("timeout", timeout)).wait()

    async def aflush(self, timeout: float | None = 10.0) -> None:
        """As flush, on an event loop."""
        await answered(_native.Answer.to_flush(self._handle, _checks.seconds("timeout", timeout)))

    def publish_confirmed(self, channel: Name, data: str | Buffer, timeout: float | None = 10.0) -> int:
        """Publish, wait for the server, and return its count. After a TimeoutError the message may still be sent."""
        confirmation = self._confirm(channel, data, timeout)
        return confirmation if isinstance(confirmation, int) else confirmation.wait()

    async def apublish_confirmed(self, channel: Name, data: str | Buffer, timeout: float | None = 10.0) -> int:
        """As publish_confirmed, on an event loop."""
        confirmation = self._confirm(channel, data, timeout)
        return confirmation if isinstance(confirmation, int) else await answered(confirmation)

    def _confirm(self, channel: Name, data: str | Buffer, timeout: float | None) -> int | _native.Answer:
        timeout = _checks.seconds("timeout", timeout)
        if self.status == "embedded":
            return super().publish(channel, data)
        return _native.Answer.to_publish(self._handle, channel, data, timeout)

    def listen(self, address: int | str, **options: Unpack[ListenOptions]) -> Server:
        """Serve this embedded broker over Redis's protocol, so that any Redis client can join it.

        The address is a port on loopback (0 picks one), "host:port" or "unix:PATH". Any interface but loopback
        needs a password. max_bytes, max_frame_bytes and max_subscriptions are for each connection.
        """
        if isinstance(address, bool) or not isinstance(address, (int, str)):
            raise _checks.wrong_type("address", "an int or a str", address)
        address = address if isinstance(address, str) else str(int(address))
        server = Server(self, _native.Server(self._handle, address, _options.checked(ListenOptions, options)))
        self._open_delivery().share(in_process=False)
        with _process.lock():
            self._open_delivery()
            self._servers.add(server)
        return server

    # Sharing with native code

    def capsule(self) -> object:
        """A capsule named "libpubsub.Broker" that holds a `pubsub_broker *`, and keeps the broker open."""
        self._open_delivery().share(in_process=True)
        return self._handle.capsule()

    @property
    def address(self) -> int:
        """A `pubsub_broker *` for ctypes or cffi. It is valid until this object is closed or collected."""
        self._open_delivery().share(in_process=True)
        return self._handle.address()

    @classmethod
    def attach(cls, capsule: object, on_error: ErrorHook | None = None) -> Self:
        """Make another handle to the broker in a capsule named "libpubsub.Broker"."""
        _checks.hook("on_error", on_error)
        return cls._around(_native.Handle.from_capsule(capsule), on_error)

    @classmethod
    def from_address(cls, address: int, on_error: ErrorHook | None = None) -> Self:
        """Make another handle to the broker at a live `pubsub_broker *`. As with ctypes, a wild one can crash."""
        _checks.hook("on_error", on_error)
        address = _checks.integer("address", address)
        if not 0 <= address <= 2 * sys.maxsize:
            raise ValueError("address does not lead to a pubsub_broker")
        return cls._around(_native.Handle.from_address(address), on_error)

    @classmethod
    def _around(cls, handle: _native.Handle, on_error: ErrorHook | None) -> Self:
        broker = cls.__new__(cls)
        with _process.lock():
            broker._open(handle, on_error).mark_shared(in_process=True)
        if broker.status != "embedded":
            broker._link = Link(handle, _native.CLOSE_TIMEOUT)
        return broker

    # Closing

    @property
    def closed(self) -> bool:
        """Whether close has been called."""
        return self._delivery is None

    def close(self, *, wait: bool = True) -> None:
        """Close this handle, and the clients, mailboxes and servers made through it. For wait, see Client.close.

        A broker that has other handles stays open for them. The last handle to a connected broker waits up to
        close_timeout for its pending publishes.
        """
        wait = _checks.flag("wait", wait)
        with _process.lock():
            delivery, self._delivery = self._delivery, None
            if delivery is not None:
                # The collector clears weak references before it runs a destructor that may call this.
                delivery.brokers.pop(id(self), None)
        self._stop_publishing()
        try:
            self._close_owned(wait=wait)
        finally:
            self._handle.close()
        while delivery is not None and not delivery.brokers and (news := delivery.backlog.take_news()) is not None:
            self._hear(news)
        if delivery is not None:
            self._link = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Broker cannot be copied or pickled")

    def __repr__(self) -> str:
        try:
            totals, status = self.totals(), self.status
        except ClosedError:
            return "<libpubsub.Broker closed>"
        counts = f"clients={totals.clients} channels={totals.channels} patterns={totals.patterns}"
        return f"<libpubsub.Broker {status} {counts}>"

    def _open_delivery(self) -> Delivery:
        if (delivery := self._delivery) is None:
            raise ClosedError("the broker is closed")
        return delivery
