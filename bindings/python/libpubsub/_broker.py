"""The broker."""

from __future__ import annotations

import asyncio
import sys
import time
import weakref
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from . import _checks, _draining, _encoding, _native, _options, _publishing
from ._checks import Name
from ._client import Adapt, Callback, Client, subscribed
from ._errors import ClosedError, DroppedError, Error, ForkedError
from ._green import libraries
from ._loan import Loan, joined
from ._mailbox import AnyMailbox, Mailbox, Value
from ._message import Message
from ._options import BoundOptions, ClientOptions, ConnectOptions, ListenOptions, Overflow, PolicyOptions, ServeOptions
from ._resource import Resource
from ._runtime import ending, forks, process, waiting
from ._runtime.credentials import CredentialsSource
from ._runtime.delivery import Delivery, pinned
from ._runtime.link import Link, OwnLink, ask_to_connect
from ._runtime.reporter import OnError, Reporter, StatusHook
from ._server import Server
from ._stream import handle as stream_calls
from ._stream.followers import Followers
from ._stream.handle import Stream
from ._together import asking, peers
from ._together.peers import Peer
from ._together.presence import Presence
from ._together.roles import Roles
from ._together.service import Codec, Service, finish
from ._topic import Topic
from ._totals import LinkTotals, Totals

if TYPE_CHECKING:
    from typing_extensions import Buffer, Self, Unpack

    from ._loan import Payload

    Reply = Payload | Awaitable[Payload | None] | None

OfBytes = Callable[[Message[bytes]], object]
OfText = Callable[[Message[str]], object]
OfEither = Callable[[Message[bytes | str]], object]
BytesFunction = TypeVar("BytesFunction", bound=OfBytes)
TextFunction = TypeVar("TextFunction", bound=OfText)
EitherFunction = TypeVar("EitherFunction", bound=OfEither)


class Broker(_native.BaseBroker, Resource):
    """A bus of channels and patterns. Any thread may call any method.

    on_error(exception, message) hears of each callback's exception, and of each loss that no caller can be
    told of, for which message is None. Without it, they go to the logger "libpubsub". With on_error="raise",
    which is for tests, the first of them is raised by publish, or else by drain or close.
    """

    _link: Link | None = None
    _credentials: CredentialsSource | None = None
    _is_closed = False
    # The loop that is inside `async with`.
    _loop: asyncio.AbstractEventLoop | None = None
    # It grows with each call and task that is made for its clients on an event loop.
    _calls = 0
    _close_timeout = _native.CLOSE_TIMEOUT
    _in_child: str | None = None

    def __init__(self, on_error: OnError = None, *, close_timeout: float | None = _native.CLOSE_TIMEOUT) -> None:
        _checks.on_error("on_error", on_error)
        self._close_timeout = _checks.seconds("close_timeout", close_timeout)
        self._open(_native.Handle(), on_error)

    def _open(self, handle: _native.Handle, on_error: OnError) -> Delivery:
        with process.lock():
            delivery = Delivery.of(handle)
            self._start(delivery.backlog, handle)
            self._handle = handle
            self._id = handle.id()
            self._reporter = Reporter(on_error)
            self._lines = _publishing.Lines()
            self._clients: dict[Client, None] = {}
            # The clients that closed with it, each with what it had dropped before.
            self._closed_clients: dict[Client, int] = {}
            self._mailboxes: weakref.WeakSet[AnyMailbox] = weakref.WeakSet()
            self._followers = Followers()
            self._roles = Roles()
            self._servers: set[Server] = set()
            self._delivery: Delivery | None = delivery
            delivery.brokers[id(self)] = self
        return delivery

    def _open_delivery(self) -> Delivery:
        if (delivery := self._delivery) is None:
            raise ClosedError("the broker is closed")
        return delivery

    def totals(self) -> Totals:
        """Open clients, channels and patterns now, and messages published, delivered and dropped so far."""
        return Totals(*self._handle.totals())

    def link_totals(self) -> LinkTotals:
        """The counts of its link to a server or a bus. They are all 0 on an embedded broker."""
        return LinkTotals(*self._handle.link_totals())

    # Subscribing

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
        a task, and concurrency bounds how many do at once. The other options are those of mailbox, and apply
        to the messages that wait: for a task's place, for its event loop, or because the publisher is not Python.

        In a group, concurrency is 1 unless it is given.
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
        return subscribed(client, client.subscribe, channel)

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
        return subscribed(client, client.psubscribe, pattern)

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
        return subscribed(client, client.path_subscribe, pattern)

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
            subscribed(client, lambda: subscribe(client))
            return function

        return decorate

    def off(self, function: Callable[..., object]) -> int:
        """Close every client and service that was made through this handle to call function, and return how many."""
        _checks.function("function", function)
        with process.lock():
            clients = list(self._clients)
        clients = [client for client in clients if client._callback() == function]
        for client in clients:
            client.close()
        return len(clients) + self._followers.off(function) + self._roles.off(function)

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

        When it is full, overflow says what happens: "block", the default, makes publishers wait until it has taken
        nothing for block_timeout seconds, "drop_oldest" and "drop_newest" drop a message, and "disconnect" ends its
        subscriptions. With latest, a message replaces the one of its channel that is waiting. on_gap(count or None)
        is called by the reader, where messages are missing. With decode, payloads are str.

        With group, each message goes to one of the subscribers that name that group, in any process: whichever is
        ready first. What a killed member held is lost. A member holds at most prefetch messages that it has not
        begun, by default 1, and hands them back if it closes. With echo=False it gets nothing that its own broker
        publishes.
        """
        if len(bounds) > 3:
            raise TypeError(f"mailbox() takes at most 3 positional arguments, not {len(bounds)}")
        options = dict(**dict(zip(("max_messages", "max_bytes", "overflow"), bounds, strict=False)), **options)
        return self._new_mailbox(Mailbox, _checks.flag("decode", decode), options)  # type: ignore[no-any-return]

    @overload
    def topic(self, channel: Name, type: type[Value], *, by_reference: bool = False) -> Topic[Value]: ...
    @overload
    def topic(
        self,
        channel: Name,
        type: None = None,
        *,
        encode: Callable[[Any], str | Buffer] = ...,
        by_reference: bool = False,
    ) -> Topic[Any]: ...
    @overload
    def topic(
        self,
        channel: Name,
        type: None = None,
        *,
        encode: Callable[[Value], str | Buffer] = ...,
        decode: Callable[[bytes], Value],
        by_reference: bool = False,
    ) -> Topic[Value]: ...
    def topic(
        self,
        channel: Name,
        type: type[Any] | None = None,
        *,
        encode: Callback = _encoding.to_json,
        decode: Callback = _encoding.from_json,
        by_reference: bool = False,
    ) -> Topic[Any]:
        """A channel whose values are turned to and from bytes by encode and decode; by default, as JSON.

        type, a dataclass or a class with model_dump_json and model_validate_json, gives both functions.
        With by_reference, handlers that the publishing thread runs get the publisher's own object.
        """
        name = _checks.name("channel", channel)
        _checks.flag("by_reference", by_reference)
        key = name, type, decode if _checks.is_hashable(decode) else id(decode), by_reference
        encode, decode = _encoding.chosen("topic", type, encode, decode)
        with process.lock():
            decoder = self._open_delivery().decoders.setdefault(key, _native.Decoder(decode))
        return Topic(self, name, encode, decoder, by_reference)

    def _new_client(
        self,
        callback: Callable[..., object],
        decode: bool | _native.Decoder,
        options: Mapping[str, object],
        adapt: Adapt | None = None,
    ) -> Client:
        _checks.function("callback", callback)
        checked = _options.checked(ClientOptions, options)
        if checked.get("group") is not None:
            self._expect_native_publishes()
        with process.lock():
            delivery = self._open_delivery()
            client = Client(self, delivery.backlog, callback, decode, checked, adapt)
            if client._pump or checked.get("overflow") == "disconnect":
                client._report_losses(delivery.backlog, self._reporter.key)
            if delivery.is_pinning:
                pinned.add(client)
            self._clients[client] = None
        if delivery.is_shared:
            delivery.start()
        return client

    def _new_mailbox(self, kind: type[Any], decode: bool | _native.Decoder, options: Any) -> Any:
        checked = _options.checked(BoundOptions, options)
        with process.lock():
            delivery = self._open_delivery()
            self._mailboxes.add(mailbox := kind(self, decode, checked))
            mailbox._report_losses(delivery.backlog, self._reporter.key)
        if delivery.is_shared:
            delivery.start()
        return mailbox

    def _expect_native_publishes(self) -> None:
        """What the core itself sends to callbacks waits in the backlog, which then needs a drainer."""
        if not (delivery := self._open_delivery()).is_shared_in_process and self._link is None:
            delivery.share(in_process=True)

    def _forget(self, client: Client) -> None:
        with process.lock():
            self._clients.pop(client, None)
            pinned.discard(client)

    def loan(self, size: int) -> Loan:
        """Lend size bytes to write a payload in, which publish sends with no copy. They need not be zero."""
        return self._handle.loan(_checks.size("size", size))

    def _join(self, parts: list[Any]) -> bytes | Loan:
        return joined(self._handle, parts)

    async def apublish(self, channel: Name, data: Payload) -> int:
        """As publish, but the loop runs while it waits for room in a subscriber or in the link's buffer."""
        # Most publishes find room, and need none of what a second attempt would.
        if not self._lines.is_clear() or type(count := self._offer(channel, data, None, (0.0, False), None)) is not int:
            return await self._lines.publish(channel, _publishing.attempts(self, channel, data))
        if self._lines.is_loop_owed_a_turn():
            await asyncio.sleep(0)
        return count

    def _publish_green(self, channel: Name, data: Payload) -> int:
        return _publishing.among_greenlets(self, _publishing.attempts(self, channel, data))

    # Streams

    @overload
    def stream(self, name: Name, type: type[Value], *, keep: int = 1000, ttl: float | None = None) -> Stream[Value]: ...
    @overload
    def stream(
        self,
        name: Name,
        type: None = None,
        *,
        keep: int = 1000,
        ttl: float | None = None,
        encode: Callable[[Any], str | Buffer] = ...,
    ) -> Stream[Any]: ...
    @overload
    def stream(
        self,
        name: Name,
        type: None = None,
        *,
        keep: int = 1000,
        ttl: float | None = None,
        encode: Callable[[Value], str | Buffer] = ...,
        decode: Callable[[bytes], Value],
    ) -> Stream[Value]: ...
    def stream(
        self,
        name: Name,
        type: type[Any] | None = None,
        *,
        keep: int = 1000,
        ttl: float | None = None,
        encode: Callback = _encoding.to_json,
        decode: Callback = _encoding.from_json,
    ) -> Stream[Any]:
        """A channel that remembers, for subscribers that come late or come back. Values are encoded as a topic's.

        Each publish through this handle trims the stream to its newest keep values, and has it go ttl seconds later
        unless another follows.
        """
        encode, decode = _encoding.chosen("stream", type, encode, decode)
        keep, ttl = _checks.count("keep", keep), _checks.period("ttl", ttl)
        # The core sends the plain copies.
        self._expect_native_publishes()
        return Stream(self, _checks.name("name", name), keep, ttl, encode, decode)

    def streams(self, pattern: Name = "*") -> list[str]:
        """The names of the streams that exist and match a Redis pattern, sorted."""
        return list(stream_calls.names(self, pattern))

    async def astreams(self, pattern: Name = "*") -> list[str]:
        """As streams, on an event loop."""
        return list(await stream_calls.anames(self, pattern))

    # Working together

    @overload
    def serve(
        self,
        channel: Name,
        handler: Callable[[Message[bytes]], Reply],
        *,
        decode: Literal[False] = False,
        **options: Unpack[ServeOptions],
    ) -> Service: ...
    @overload
    def serve(
        self,
        channel: Name,
        handler: Callable[[Message[str]], Reply],
        *,
        decode: Literal[True],
        **options: Unpack[ServeOptions],
    ) -> Service: ...
    def serve(self, channel: Name, handler: Callback, *, decode: bool = False, **options: Any) -> Service:
        """Answer each request with what handler(message) returns, awaited if need be. None is an empty reply.

        The servers of one channel share its requests as a group does. The handler's exception goes to the requester.
        It runs on the event loop that called this, and concurrency bounds how many of its tasks run at once. With no
        loop it runs on a thread of its own, or on as many as concurrency says, until it returns an awaitable, which
        takes the service to the main thread's loop. The other options are those of client.

        Requesters everywhere see the service when this returns. On Redis and on an event loop, await its aflush.
        """
        return self._serve(channel, handler, Codec(is_text=_checks.flag("decode", decode)), options)

    def _serve(self, channel: Name, handler: Callback, codec: Codec, options: Any) -> Service:
        loop, checked = asyncio._get_running_loop(), _options.checked(ServeOptions, options)
        service = Service(self, _checks.name("channel", channel), handler, codec, checked, loop)
        try:
            if loop is None and self.status != "disconnected":
                service.flush()
        except BaseException:
            service.close(wait=False)
            raise
        return service

    def request(self, channel: Name, data: Payload, timeout: float | None = 10.0) -> bytes:
        """Ask one of the channel's servers, and return its reply. Ctrl-C cancels it.

        It raises NoRespondersError at once if nobody serves, RemoteError if the handler raised, ConnectionError as
        soon as the server has died, or TimeoutError. After the last two the handler may have run.
        """
        return asking.payloads(asking.ask(self, channel, data, timeout, everybody=False))[0]

    async def arequest(self, channel: Name, data: Payload, timeout: float | None = 10.0) -> bytes:
        """As request, on an event loop. Cancelling it discards the reply, and does not stop the handler."""
        return asking.payloads(await asking.aask(self, channel, data, timeout, everybody=False))[0]

    def gather(self, channel: Name, data: Payload, timeout: float | None = 10.0) -> list[bytes]:
        """Ask every server of the channel, and return the replies in order of arrival, once each has answered or died.

        It raises RemoteError if a handler raised, or TimeoutError. The error's `replies` are those that did come.
        """
        return asking.payloads(asking.ask(self, channel, data, timeout, everybody=True))

    async def agather(self, channel: Name, data: Payload, timeout: float | None = 10.0) -> list[bytes]:
        """As gather, on an event loop."""
        return asking.payloads(await asking.aask(self, channel, data, timeout, everybody=True))

    @overload
    def presence(self, name: Name, type: type[Value]) -> Presence[Value]: ...
    @overload
    def presence(
        self, name: Name, type: None = None, *, encode: Callable[[Any], str | Buffer] = ...
    ) -> Presence[Any]: ...
    @overload
    def presence(
        self,
        name: Name,
        type: None = None,
        *,
        encode: Callable[[Value], str | Buffer] = ...,
        decode: Callable[[bytes], Value],
    ) -> Presence[Value]: ...
    def presence(
        self,
        name: Name,
        type: type[Any] | None = None,
        *,
        encode: Callback = _encoding.to_json,
        decode: Callback = _encoding.from_json,
    ) -> Presence[Any]:
        """A room, which tells every process who has joined it. The entries' values are encoded as a topic's."""
        return Presence(self, _checks.name("name", name), *_encoding.chosen("presence", type, encode, decode))

    def peers(self, timeout: float | None = 1.0) -> list[Peer]:
        """The members of its bus, or on Redis the brokers that were given a name, sorted by name and pid.

        It is among them itself. One that has not answered within timeout is listed as stalled.
        """
        return peers.from_json(waiting.answer_of(self._ask_peers(timeout)))

    async def apeers(self, timeout: float | None = 1.0) -> list[Peer]:
        """As peers, on an event loop."""
        return peers.from_json(await waiting.answered(self._ask_peers(timeout)))

    def _ask_peers(self, timeout: float | None) -> _native.Answer:
        return _native.Answer.to_list_peers(self._handle, _checks.seconds("timeout", timeout))

    # Past one process

    @classmethod
    def connect(
        cls,
        url: str,
        *,
        on_error: OnError = None,
        on_status: StatusHook | None = None,
        **options: Unpack[ConnectOptions],
    ) -> Self:
        """Make a broker for `memory://[NAME]`, for the machine bus `ipc://NAME`, or for a Redis or Valkey server.

        A server's URL is `redis://[[user]:password@]host[:port]`, the same with `rediss://` for TLS, or
        `unix:///path`. The first connection is made within timeout. After an outage the broker connects again by
        itself, and on_status("disconnected" or "connected", cause) hears of both. Publishes wait in a buffer of
        max_buffered_bytes, and have close_timeout to leave it at close or exit. With wait=False it returns at
        once, and a server that is not up yet is an outage. A forked child can publish, but has none of the
        parent's subscriptions unless after_fork is "rejoin". With "close" it closes the broker.

        name is what peers and error messages call it; the default is the program's. With sharded, a Redis Cluster
        spreads the channels over its nodes, and patterns are refused. credentials() is called on a thread of its own
        for each connection, and returns (username or None, password), or those and the seconds for which they hold.
        It is then called again in time, and the link logs in anew with no gap.
        """
        answer, checked = ask_to_connect(url, on_error, on_status, options)
        return cls._connected(waiting.answer_of(answer), url, on_error, on_status, checked)

    @classmethod
    async def aconnect(
        cls,
        url: str,
        *,
        on_error: OnError = None,
        on_status: StatusHook | None = None,
        **options: Unpack[ConnectOptions],
    ) -> Self:
        """As connect, on an event loop."""
        answer, checked = ask_to_connect(url, on_error, on_status, options)
        return cls._connected(await waiting.answered(answer), url, on_error, on_status, checked)

    @classmethod
    def _connected(
        cls, handle: _native.Handle, url: str, on_error: OnError, on_status: StatusHook | None, options: dict[str, Any]
    ) -> Self:
        broker = cls.__new__(cls)
        broker._close_timeout = options.get("close_timeout", _native.CLOSE_TIMEOUT)
        delivery = broker._open(handle, on_error)
        if broker.status != "embedded":
            broker._link = OwnLink(handle, broker._close_timeout, delivery.backlog)
            broker._reporter.on_status, broker._in_child = on_status, options.get("after_fork")
            broker._credentials = options["credentials"]
            delivery.backlog.hear_link(handle, on_status is not None, options.get("wait", True))
            delivery.share(in_process=False)
            delivery.start()
        elif url.partition("://")[2]:
            delivery.pin()
        return broker

    def rejoin(self) -> None:
        """In a forked child, connect anew with the subscriptions that it inherited, as after_fork="rejoin" does.

        It does nothing to an embedded broker, or in a process that has connected or rejoined.
        """
        delivery = self._open_delivery()
        self._handle.rejoin()
        if self._link is not None:
            self._followers.rejoin()
            self._roles.rejoin()
            delivery.start()

    def _after_fork(self, *, expects_subscriptions: bool) -> None:
        has_roles = self._roles.after_fork()
        if self._credentials is not None and self._in_child != "close":
            self._credentials.start()
        try:
            if self._link is None:
                self._followers.rejoin()
                self._roles.rejoin()
            if self._in_child == "rejoin":
                self.rejoin()
            elif self._in_child == "close":
                self._close(wait=False, reports=False)
            elif self._in_child is None and expects_subscriptions and isinstance(self._link, OwnLink):
                totals = self.totals()
                follows = any(not mailbox.closed for mailbox in self._followers.mailboxes())
                if totals.channels or totals.patterns or has_roles or follows:
                    self._in_child = "warned"
                    advice = 'connect with after_fork="rejoin" to keep them'
                    raise ForkedError(f"a forked child does not inherit its parent's subscriptions: {advice}")
        except Error as error:
            self._reporter.hear(error)

    def flush(self, timeout: float | None = 10.0) -> None:
        """Wait until the server has acknowledged every earlier publish and change of subscription.

        Raise if anything was refused, or lost to an outage, that no earlier flush has told of.
        """
        waiting.answer_of(_native.Answer.to_flush(self._handle, _checks.seconds("timeout", timeout)))

    async def aflush(self, timeout: float | None = 10.0) -> None:
        """As flush, on an event loop."""
        await waiting.answered(_native.Answer.to_flush(self._handle, _checks.seconds("timeout", timeout)))

    def publish_confirmed(self, channel: Name, data: Payload, timeout: float | None = 10.0) -> int:
        """Publish, wait for the server, and return its count. After a TimeoutError the message may still be sent."""
        return _publishing.confirmed(self, channel, data, None, timeout)

    async def apublish_confirmed(self, channel: Name, data: Payload, timeout: float | None = 10.0) -> int:
        """As publish_confirmed, on an event loop."""
        return await _publishing.aconfirmed(self, channel, data, None, timeout)

    def _is_on_a_server(self) -> bool:
        return self.members is None

    def _is_connected_to_a_server(self) -> bool:
        return not self._is_closed and self.status == "connected" and self._is_on_a_server()

    def _when_idle(self, deadline: float) -> _native.Answer:
        return _native.Answer.when_idle(self._handle, max(0, deadline - time.monotonic()))

    def listen(self, address: int | str = "", **options: Unpack[ListenOptions]) -> Server:
        """Serve this broker over Redis's protocol, so that any Redis client can join it.

        The address is a port on loopback (0 picks one), "host:port" or "unix:PATH". Any interface but loopback
        needs a password. max_bytes, max_frame_bytes and max_subscriptions are for each connection, and
        max_total_bytes is for all of them.

        On a bus every TCP address needs a password, and the default is the socket redis.sock in the bus's directory.
        """
        if isinstance(address, bool) or not isinstance(address, (int, str)):
            raise _checks.wrong_type("address", "an int or a str", address)
        text = address if isinstance(address, str) else str(int(address))
        checked = _options.checked(ListenOptions, options)
        server = Server(self, libraries.blocking(lambda: _native.Server(self._handle, text, checked)))
        self._open_delivery().share(in_process=False)
        with process.lock():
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
    def attach(cls, capsule: object, on_error: OnError = None) -> Self:
        """Make another handle to the broker in a capsule named "libpubsub.Broker"."""
        _checks.on_error("on_error", on_error)
        return cls._around(_native.Handle.from_capsule(capsule), on_error)

    @classmethod
    def from_address(cls, address: int, on_error: OnError = None) -> Self:
        """Make another handle to the broker at a live `pubsub_broker *`. As with ctypes, a wild one can crash."""
        _checks.on_error("on_error", on_error)
        address = _checks.integer("address", address)
        if not 0 <= address <= 2 * sys.maxsize:
            raise ValueError("address does not lead to a pubsub_broker")
        return cls._around(_native.Handle.from_address(address), on_error)

    @classmethod
    def _around(cls, handle: _native.Handle, on_error: OnError) -> Self:
        broker = cls.__new__(cls)
        with process.lock():
            (delivery := broker._open(handle, on_error)).pin()
        delivery.share(in_process=True)
        if broker.status != "embedded":
            broker._link = Link(handle, _native.CLOSE_TIMEOUT)
        return broker

    # Closing

    async def drain(self, timeout: float | None = None) -> None:
        """Wait for the backlog and for the handlers' tasks, also those that they start by publishing.

        Raise TimeoutError once timeout seconds have passed. It does not wait for mailboxes to be read.
        """
        try:
            await _draining.drain(self, _checks.seconds("timeout", timeout))
        finally:
            self._reporter.raise_kept()

    @property
    def closed(self) -> bool:
        """Whether close has been called."""
        return self._is_closed

    def close(self, *, wait: bool = True) -> None:
        """Close this handle, and the clients, mailboxes, services, entries and servers made through it.

        Unless wait is False, the callbacks first have up to close_timeout for the messages that wait, and then it waits
        as Client.close does. What is left goes to on_error. A broker that has other handles stays open for them.
        The last handle to a connected broker waits up to close_timeout for its pending publishes.
        """
        wait = _checks.flag("wait", wait)
        try:
            if wait:
                deadline, left = time.monotonic() + self._close_timeout, _draining.leave_groups(self)
                finish(self._roles.stop_serving(), deadline)
                _draining.wind_down(self, left, deadline)
        finally:
            self._close(wait=wait)

    def _close(self, *, wait: bool, reports: bool = True) -> None:
        with process.lock():
            delivery, self._delivery, self._is_closed = self._delivery, None, True
            if delivery is not None:
                # The collector clears weak references before it runs a destructor that may call this.
                delivery.brokers.pop(id(self), None)
        self._stop_publishing()
        _native.note_progress()
        try:
            clients = self._close_subscribers()
            self._roles.close()
            for client in clients:
                client.close(wait=wait)
            self._followers.close(wait=wait, at_exit=False)
            if wait and clients and delivery is not None and delivery.can_wait():
                # What a batch had in hand for them is counted as the batch ends.
                waiting.until(delivery.ask(), time.monotonic() + ending.EXIT_GRACE)
            if reports:
                self._report_undelivered()
        finally:
            self._close_servers()
            if self._link is not None and self._link.may_wait():
                libraries.blocking(self._handle.close)
            else:
                self._handle.close()
        while delivery is not None and not delivery.brokers and delivery.tell_news(self):
            pass
        if delivery is not None:
            self._link = None
        self._reporter.raise_kept()

    async def aclose(self) -> None:
        """Drain for up to close_timeout, and then close, while the loop runs. What was left goes to on_error."""
        try:
            if not self._is_closed:
                deadline, services = time.monotonic() + self._close_timeout, self._roles.stop_serving()
                _draining.leave_groups(self)
                await waiting.auntil(lambda: not any(service._takers for service in services), deadline)
                await _draining.drain(self, max(0, deadline - time.monotonic()))
        except Error as error:
            self._reporter.report(error, None)
        finally:
            self._loop = None
            is_idle = all(client._is_idle() for client in self._close_subscribers())
            if is_idle and self._followers.is_idle() and self._link is None and not self._servers:
                self._close(wait=False)
            else:
                await asyncio.shield(asyncio.to_thread(self._close, wait=True))

    def _close_subscribers(self, *, at_exit: bool = False) -> list[Client]:
        """Close the mailboxes and the clients, and return the clients, whose callbacks may still be running.

        At exit, a mailbox stays open unless it could keep a native publisher waiting.
        """
        with process.lock():
            clients, mailboxes = list(self._clients), list(self._mailboxes)
        for mailbox in mailboxes:
            if mailbox._blocks or not at_exit:
                mailbox.close()
        for client in clients:
            self._close_client(client)
        self._followers.close(wait=False, at_exit=at_exit)
        return list(self._closed_clients)

    def _close_client(self, client: Client) -> None:
        self._closed_clients.setdefault(client, client.dropped)
        client.close(wait=False)

    def _close_servers(self) -> None:
        for server in self._servers.copy():
            server.close()

    def _report_undelivered(self) -> None:
        clients, self._closed_clients = self._closed_clients, {}
        # A room may change at any moment, as when this broker leaves it, and nobody counts on those events arriving.
        losses = (client.dropped - before for client, before in clients.items() if client not in self._roles.watchers)
        if count := sum(losses):
            text = f"the broker closed while messages waited for its callbacks; dropped: {count}"
            self._reporter.hear(DroppedError(text))

    async def __aenter__(self) -> Self:
        self._loop = waiting.running_loop()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        try:
            totals, status = self.totals(), self.status
        except ClosedError:
            return "<libpubsub.Broker closed>"
        counts = f"clients={totals.clients} channels={totals.channels} patterns={totals.patterns}"
        return f"<libpubsub.Broker {status} {counts}>"


Broker._adopt_publish()
forks.install()
ending.install()
