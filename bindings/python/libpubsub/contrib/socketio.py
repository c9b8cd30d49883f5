"""Client managers for python-socketio.

    sio = socketio.Server(client_manager=Manager("ipc://chat"))
    sio = socketio.AsyncServer(client_manager=AsyncManager("ipc://chat"))

The messages are those of python-socketio's own Redis managers, which have one channel for all of them. On a bus, and
with by_room on a server, what is emitted to one room has a channel of its own, which only that room's workers hear.
"""

# mypy: disable-error-code="import-not-found, import-untyped", allow-subclassing-any

from __future__ import annotations

import asyncio
import base64
import contextlib
import inspect
import logging
import uuid
from collections.abc import AsyncIterator, Iterator
from typing import Any

import socketio
from socketio.packet import Packet

from .. import _checks
from .._errors import ClosedError, Error
from .._message import Message
from ._connection import PATIENCE, Adapter, Connection, refuse_if_too_old

__all__ = ["AsyncManager", "Manager"]

_takes_json = "json" in inspect.signature(socketio.PubSubManager).parameters
refuse_if_too_old("python-socketio", "5.20", has_all_we_need=_takes_json and hasattr(Packet, "reconstruct_binary"))


class _BaseManager(Adapter[Connection], socketio.base_manager.BaseManager):
    name = "libpubsub"
    channel: str

    def __init__(
        self,
        url: str,
        channel: str = "socketio",
        write_only: bool = False,
        logger: logging.Logger | None = None,
        json: Any = None,
        *,
        by_room: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(channel=_checks.text("channel", channel), write_only=write_only, logger=logger, json=json)
        self._by_room = _checks.flag("by_room", by_room)
        self._prepare(Connection, url, options)

    def _start_afresh(self) -> None:
        super()._start_afresh()
        # Workers that shared an id would each skip the others' messages as their own.
        self.host_id = uuid.uuid4().hex
        self._mailbox: Any = None
        self._has_flushed = False
        # The channels of the rooms that another process is about to put a client of this one in.
        self._expected: set[str] = set()
        if self.server is not None:
            self.server.manager_initialized = False

    def initialize(self) -> None:
        """Subscribe, and start the server's listening task. The server calls this for its first client."""
        connection = self._connected()
        with self._lock:
            if self._mailbox is not None or self.write_only:
                return
            self._mailbox = connection.broker.mailbox(overflow="block", on_gap=self._log_gap, echo=connection.echoes)
            self._mailbox.subscribe(self.channel)
            connection.receivers, connection.is_new = [self._mailbox], True
            if self._by_room or not connection.is_to_a_server:
                connection.receivers.append(connection.serve(self.channel, self._expect))
        super().initialize()

    def _log_gap(self, missed: int | None) -> None:
        if missed is not None:
            self._get_logger().error("%d messages were dropped: this worker is behind", missed)

    def _unflushed(self) -> list[object]:
        """What other workers may not know of yet."""
        if not self._has_flushed:
            return self._connected().receivers
        return [self._mailbox] if self._by_room and self._mailbox else []

    def _channel_of(self, namespace: str, room: object) -> str:
        """A room whose name is no short text has the common channel, as a list of rooms does."""
        has_its_own = self._by_room or not self._connected().is_to_a_server
        if has_its_own and isinstance(room, str) and len(name := namespace + room) < 1000 and name.isprintable():
            return self.channel + "\t" + namespace + "\t" + room
        return self.channel

    def _follow(self, namespace: str, room: object) -> None:
        with self._lock, contextlib.suppress(ClosedError):
            if self._mailbox is not None and (channel := self._channel_of(namespace, room)) != self.channel:
                is_wanted = room in self.rooms.get(namespace, ()) or channel in self._expected
                self._mailbox.subscribe(channel) if is_wanted else self._mailbox.unsubscribe(channel)

    def basic_enter_room(self, sid: str, namespace: str, room: object, eio_sid: str | None = None) -> None:
        super().basic_enter_room(sid, namespace, room, eio_sid)
        self._follow(namespace, room)

    def basic_leave_room(self, sid: str, namespace: str, room: object) -> None:
        super().basic_leave_room(sid, namespace, room)
        self._follow(namespace, room)

    def _expect(self, request: Message[bytes]) -> None:
        """The asker's next emit to the room must find this worker, though its enter_room may still be waiting."""
        message = self.json.loads(request.data.decode())
        if message["sid"] in self.rooms.get(message["namespace"], ()):
            self._expected.add(self._channel_of(message["namespace"], message["room"]))
            self._follow(message["namespace"], message["room"])
            self._mailbox.flush(PATIENCE)

    def _handled(self, message: dict[str, Any]) -> None:
        if self._expected and message["method"] == "enter_room":
            self._expected.discard(self._channel_of(message["namespace"], message["room"]))
            self._follow(message["namespace"], message["room"])

    def _encoded(self, message: dict[str, Any]) -> tuple[str, str | bytes]:
        """Its channel and its payload."""
        channel = self.channel
        if message.get("callback") is not None:
            # The answer needs a listener, even in a worker that has had no client.
            self.initialize()
        elif message["method"] == "emit":
            channel = self._channel_of(message["namespace"], message["room"])
        elif message["method"] == "callback" and Packet.data_is_binary(arguments := list(message["args"])):
            arguments, attachments = Packet.deconstruct_binary(arguments)
            message = {**message, "args": arguments, "attachments": [base64.b64encode(a).decode() for a in attachments]}
        return channel, self.json.dumps(message)

    def _decoded(self, data: bytes) -> dict[str, Any] | None:
        """The message, or None if it is to be skipped."""
        try:
            message: dict[str, Any] = self.json.loads(data.decode())
            if message["method"] == "callback" and "attachments" in message:
                attachments = [base64.b64decode(each) for each in message["attachments"]]
                message["args"] = Packet.reconstruct_binary(message["args"], attachments)
        except Exception as error:
            self._get_logger().error("skipped a message on %r that cannot be decoded: %r", self.channel, error)
            return None
        return message


class Manager(_BaseManager, socketio.PubSubManager):
    """The client_manager of a socketio.Server, under threads or gevent. Other options are Broker.connect's.

    Servers with the same url and channel share their clients. With write_only it only emits, and needs no server.
    On Redis, by_room sends a room's events only to the workers that have a client in it, as a bus always does. Every
    process must then have it, and python-socketio's RedisManager does not hear those events.
    """

    def pre_connect(self, *arguments: Any, **keywords: Any) -> Any:
        """Admit a client once other workers' messages reach this one, or the link proves to be down."""
        self.initialize()
        sid = super().pre_connect(*arguments, **keywords)
        self._connected().settle(*self._unflushed())
        self._has_flushed = True
        return sid

    def enter_room(self, *arguments: Any, **keywords: Any) -> None:
        """Return once what any process emits to the room reaches the client."""
        super().enter_room(*arguments, **keywords)
        self._connected().settle(*self._unflushed())

    def close(self) -> None:
        """Stop listening, and leave the bus. The process's exit does so too."""
        if self._connection is not None:
            self._connection.broker.close()

    def _publish(self, data: dict[str, Any]) -> None:
        connection = self._connected()
        channel, payload = self._encoded(data)
        if data["method"] == "enter_room" and (self._by_room or not connection.is_to_a_server):
            with contextlib.suppress(Error):
                connection.broker.gather(channel, payload, PATIENCE)
        connection.broker.publish(channel, payload)
        if self._mailbox is None:
            connection.settle(connection.broker)

    def _listen(self) -> Iterator[dict[str, Any]]:
        for received in self._mailbox or ():
            if message := self._decoded(received.data):
                yield message
                self._handled(message)
        # The base classes log a return, and start again after any Exception.
        raise asyncio.CancelledError

    def _thread(self) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            super()._thread()


class AsyncManager(_BaseManager, socketio.async_pubsub_manager.AsyncPubSubManager):
    """The client_manager of a socketio.AsyncServer. Its arguments are Manager's."""

    async def pre_connect(self, *arguments: Any, **keywords: Any) -> Any:
        """Admit a client once other workers' messages reach this one, or the link proves to be down."""
        self.initialize()
        sid = await super().pre_connect(*arguments, **keywords)
        await self._connected().asettle(*self._unflushed())
        self._has_flushed = True
        return sid

    async def enter_room(self, *arguments: Any, **keywords: Any) -> None:
        """Return once what any process emits to the room reaches the client."""
        await super().enter_room(*arguments, **keywords)
        await self._connected().asettle(*self._unflushed())

    async def close(self) -> None:
        """Stop listening, and leave the bus. The process's exit does so too."""
        if self._connection is not None:
            await self._connection.broker.aclose()

    async def _publish(self, data: dict[str, Any]) -> None:
        connection = self._connected()
        channel, payload = self._encoded(data)
        if data["method"] == "enter_room" and (self._by_room or not connection.is_to_a_server):
            with contextlib.suppress(Error):
                await connection.broker.agather(channel, payload, PATIENCE)
        await connection.broker.apublish(channel, payload)
        if self._mailbox is None:
            await connection.asettle(connection.broker)

    async def _listen(self) -> AsyncIterator[dict[str, Any]]:
        if self._mailbox is not None:
            async for received in self._mailbox:
                if message := self._decoded(received.data):
                    yield message
                    self._handled(message)
        raise asyncio.CancelledError
