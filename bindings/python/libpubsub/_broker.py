"""The broker."""

from __future__ import annotations

import inspect
import os
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn, TypedDict, TypeVar, overload

from . import _checks, _delivery, _native
from ._checks import MAX_BYTES, Name, Overflow
from ._client import Callback, Client
from ._delivery import Delivery, logger
from ._errors import ClosedError
from ._link import CLOSE_TIMEOUT, Link, OwnLink, StatusHook, answered
from ._mailbox import Mailbox
from ._native import Message
from ._server import Server

if TYPE_CHECKING:
    from typing_extensions import Buffer, Self, Unpack

ErrorHook = Callable[[BaseException, Message[Any] | None], object]
Function = TypeVar("Function", bound=Callback)


class BoundOptions(TypedDict, total=False):
    max_messages: int | None
    max_bytes: int
    overflow: Overflow
    block_timeout: float | None


class ClientOptions(BoundOptions, total=False):
    decode: bool
    once: bool


class Totals(NamedTuple):
    """A broker's counts, in every language that shares it."""

    clients: int
    channels: int
    patterns: int
    published: int
    delivered: int
    dropped: int


def check_hook(what: str, hook: object) -> None:
    _checks.function(what, hook, optional=True)
    if inspect.iscoroutinefunction(hook):
        raise TypeError(f"{what} must not be async: it may be called where no event loop runs")


class Broker(_native.Publisher):
    """A bus of channels and patterns. Any thread may call any method.

    on_error(exception, message) hears of each callback's exception, and of each loss that no caller can be
    told of, for which message is None. Without it, they go to the logger "libpubsub".
    """

    _link: Link | None = None
    _on_status: StatusHook | None = None

    def __init__(self, on_error: ErrorHook | None = None) -> None:
        check_hook("on_error", on_error)
        self._open(_native.Handle(), on_error)

    def _open(self, handle: _native.Handle, on_error: ErrorHook | None) -> Delivery:
        with _delivery.lock():
            delivery = Delivery.of(handle)
            self._start_publishing(delivery.backlog)
            self._handle = handle
            self._on_error = on_error
            self._clients: dict[Client, None] = {}
            self._mailboxes: weakref.WeakSet[Mailbox[Any]] = weakref.WeakSet()
            self._servers: set[Server] = set()
            self._delivery: Delivery | None = delivery
            delivery.brokers[id(self)] = self
        return delivery

    # Subscribing

    def client(
        self,
        callback: Callback,
        decode: bool = False,
        *,
        once: bool = False,
        max_messages: int | None = None,
        max_bytes: int = MAX_BYTES,
        overflow: Overflow = "drop_oldest",
        block_timeout: float | None = 1.0,
    ) -> Client:
        """Make a client that calls callback(message), with no subscriptions yet.

        With decode, payloads are str. With once, the client closes at its first message. An awaitable that
        the callback returns runs as a task on the event loop that is running now. The other options are those
        of mailbox, and bound what may wait for the callback when the publisher is not Python.
        """
        _checks.function("callback", callback)
        bounds = _checks.bounds(max_messages, max_bytes, overflow, block_timeout)
        decode, once = _checks.flag("decode", decode), _checks.flag("once", once)
        with _delivery.lock():
            delivery = self._open_delivery()
            client = Client(self, delivery.backlog, callback, bounds, decode, once)
            if delivery.is_shared:
                _delivery.pinned.add(client)
            self._clients[client] = None
        if delivery.is_shared:
            delivery.start()
        return client

    def subscribe(self, channel: Name, callback: Callback, **options: Unpack[ClientOptions]) -> Client:
        """Make a client, as client does, and subscribe it to a channel."""
        return self._subscribed(callback, options, lambda client: client.subscribe(channel))

    def psubscribe(self, pattern: Name, callback: Callback, **options: Unpack[ClientOptions]) -> Client:
        """Make a client, as client does, and subscribe it to a Redis pattern."""
        return self._subscribed(callback, options, lambda client: client.psubscribe(pattern))

    def path_subscribe(self, pattern: Name, callback: Callback, **options: Unpack[ClientOptions]) -> Client:
        """Make a client, as client does, and subscribe it to a path pattern."""
        return self._subscribed(callback, options, lambda client: client.path_subscribe(pattern))

    def on(
        self, *channels: Name, pattern: Name | None = None, path: Name | None = None, **options: Unpack[ClientOptions]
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
            self._subscribed(function, options, subscribe)
            return function

        return decorate

    def _subscribed(self, callback: Callback, options: ClientOptions, subscribe: Callable[[Client], object]) -> Client:
        client = self.client(callback, **options)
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
        max_bytes: int = MAX_BYTES,
        overflow: Overflow = "disconnect",
        *,
        block_timeout: float | None = 1.0,
        decode: bool = False,
    ) -> Mailbox[Any]: ...
    def mailbox(
        self,
        max_messages: int | None = None,
        max_bytes: int = MAX_BYTES,
        overflow: Overflow = "disconnect",
        *,
        block_timeout: float | None = 1.0,
        decode: bool = False,
    ) -> Mailbox[Any]:
        """Make a mailbox, with no subscriptions yet. It closes when nothing refers to it.

        When it is full, overflow says what happens: "disconnect" ends its subscriptions, "drop_oldest" and
        "drop_newest" drop a message, and "block" makes the publisher wait up to block_timeout seconds and
        then drops the new one. With decode, payloads are str.
        """
        bounds, decode = (
            _checks.bounds(max_messages, max_bytes, overflow, block_timeout),
            _checks.flag("decode", decode),
        )
        with _delivery.lock():
            self._open_delivery()
            mailbox: Mailbox[Any] = Mailbox(self, self._handle.mailbox(bounds, decode), overflow == "block")
            self._mailboxes.add(mailbox)
        return mailbox

    # Introspection

    def channels(self, pattern: Name | None = None) -> list[str]:
        """The channels that have a subscriber, or those of them that match a Redis pattern."""
        return self._handle.channels(pattern)

    def numsub(self, channel: Name) -> int:
        """How many clients are subscribed to the channel itself."""
        return self._handle.numsub(channel)

    def numpat(self) -> int:
        """How many distinct patterns have a subscriber."""
        return self._handle.numpat()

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
        timeout: float | None = 10.0,
        ca_file: str | os.PathLike[str] | None = None,
        heartbeat: float | None = 5.0,
        max_buffered_bytes: int = 64 << 20,
        close_timeout: float | None = CLOSE_TIMEOUT,
    ) -> Self:
        """Make a broker whose messages go through a Redis or Valkey server, or for `memory://` an embedded one.

        The URL is `redis://[[user]:password@]host[:port]`, the same with `rediss://` for TLS, or `unix:///path`.
        The first connection is made within timeout. After an outage the broker connects again by itself, and
        on_status("disconnected" or "connected", cause) hears of both. Publishes wait in a buffer of
        max_buffered_bytes, and have close_timeout to leave it at close or exit.
        """
        if not isinstance(url, str):
            raise _checks.wrong_type("url", "a str", url)
        if not isinstance(ca_file, (str, os.PathLike, type(None))):
            raise _checks.wrong_type("ca_file", "a path or None", ca_file)
        check_hook("on_error", on_error)
        check_hook("on_status", on_status)
        close_timeout = _checks.seconds("close_timeout", close_timeout)
        handle = _native.connect(
            url,
            _checks.period("timeout", timeout),
            ca_file,
            _checks.period("heartbeat", heartbeat),
            _checks.count("max_buffered_bytes", max_buffered_bytes),
            close_timeout,
        )
        broker = cls.__new__(cls)
        delivery = broker._open(handle, on_error)
        if handle.status() != "embedded":
            broker._link, broker._on_status = OwnLink(handle, close_timeout, delivery.backlog), on_status
            delivery.backlog.hear_link(handle, on_status is not None)
            delivery.share(in_process=False)
            delivery.start()
        return broker

    @property
    def status(self) -> Literal["embedded", "connected", "disconnected"]:
        """Whether the broker goes through a server, and if so whether the link is up."""
        return self._handle.status()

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

    def listen(
        self,
        address: int | str,
        *,
        password: str | bytes | None = None,
        max_connections: int = 10_000,
        max_bytes: int = MAX_BYTES,
        max_frame_bytes: int = (512 << 20) + (128 << 10),
        max_subscriptions: int = 1_000_000,
        auth_timeout: float | None = 10.0,
    ) -> Server:
        """Serve this embedded broker over Redis's protocol, so that any Redis client can join it.

        The address is a port on loopback (0 picks one), "host:port" or "unix:PATH". Any interface but loopback
        needs a password. max_bytes, max_frame_bytes and max_subscriptions are for each connection.
        """
        if isinstance(address, bool) or not isinstance(address, (int, str)):
            raise _checks.wrong_type("address", "an int or a str", address)
        if isinstance(password, (str, bytes)) and not 0 < len(os.fsencode(password)) <= 4096:
            raise ValueError("password must have 1 to 4,096 bytes")
        limits = (
            _checks.count("max_connections", max_connections),
            _checks.count("max_bytes", max_bytes),
            _checks.count("max_frame_bytes", max_frame_bytes),
            _checks.count("max_subscriptions", max_subscriptions),
        )
        address = address if isinstance(address, str) else str(int(address))
        native = _native.Server(self._handle, address, password, limits, _checks.period("auth_timeout", auth_timeout))
        server = Server(self, native)
        self._open_delivery().share(in_process=False)
        with _delivery.lock():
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
        check_hook("on_error", on_error)
        return cls._around(_native.Handle.from_capsule(capsule), on_error)

    @classmethod
    def from_address(cls, address: int, on_error: ErrorHook | None = None) -> Self:
        """Make another handle to the broker at a live `pubsub_broker *`. As with ctypes, a wild one can crash."""
        check_hook("on_error", on_error)
        address = _checks.integer("address", address)
        if not 0 <= address <= 2 * sys.maxsize:
            raise ValueError("address does not lead to a pubsub_broker")
        return cls._around(_native.Handle.from_address(address), on_error)

    @classmethod
    def _around(cls, handle: _native.Handle, on_error: ErrorHook | None) -> Self:
        broker = cls.__new__(cls)
        with _delivery.lock():
            broker._open(handle, on_error).mark_shared(in_process=True)
        if handle.status() != "embedded":
            broker._link = Link(handle, CLOSE_TIMEOUT)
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
        with _delivery.lock():
            delivery, self._delivery = self._delivery, None
            if delivery is not None:
                # The collector clears weak references before it runs a destructor that may call this.
                delivery.brokers.pop(id(self), None)
        self._stop_publishing()
        try:
            self._close_subscribers(wait=wait)
        finally:
            for server in self._servers.copy():
                server.close()
            self._handle.close()
        while delivery is not None and not delivery.brokers and (news := delivery.backlog.take_news()) is not None:
            self._hear(news)
        if delivery is not None:
            self._link = None

    def _close_subscribers(self, *, wait: bool) -> None:
        with _delivery.lock():
            clients, mailboxes = list(self._clients), list(self._mailboxes)
        for mailbox in mailboxes:
            mailbox.close()
        for client in clients:
            client.close(wait=False)
        for client in clients if wait else ():
            client.close()

    def _leave(self) -> None:
        """At exit, close what would otherwise run Python, or keep a native publisher waiting."""
        with _delivery.lock():
            clients, mailboxes = list(self._clients), [mailbox for mailbox in self._mailboxes if mailbox._blocks]
        for mailbox in mailboxes:
            mailbox.close()
        for client in clients:
            client.close(wait=False)
        for server in self._servers.copy():
            server.close()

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

    def _forget(self, client: Client) -> None:
        with _delivery.lock():
            self._clients.pop(client, None)
            _delivery.pinned.discard(client)

    def _hear(self, news: Exception | tuple[Literal["connected", "disconnected"], str]) -> None:
        if isinstance(news, Exception):
            self._report(news, None)
        elif self._on_status is not None:
            try:
                self._on_status(*news)
            except BaseException as exception:
                if _delivery.is_for_the_publisher(exception):
                    raise
                self._report(exception, None)

    def _report(self, exception: BaseException, message: Message[Any] | None) -> None:
        if self._on_error is not None:
            try:
                self._on_error(exception, message)
                return
            except BaseException as failure:
                if _delivery.is_for_the_publisher(failure):
                    raise
                logger.exception("on_error failed")
        if message is None:
            logger.error("%s", exception, exc_info=exception if exception.__traceback__ else None)
        else:
            logger.error("a callback failed on channel %.200r", message.channel, exc_info=exception)
