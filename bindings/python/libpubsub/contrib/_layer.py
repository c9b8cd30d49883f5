"""One process's part of a channel layer, and what it says to the others.

A channel from new_channel has its process's id in its name, and that process holds its messages and memberships.
Any other channel is a named one, which may have readers anywhere. Its messages wait with their sender until a reader
volunteers for one. Its membership of a group is held by the last to add it.

    PREFIX:group:GROUP     a group's messages
    PREFIX:process:ID      the messages for one process's channels, and the requests to change their groups
    PREFIX:all             the requests for every process
    PREFIX:channel:NAME    the requests for a volunteer among a named channel's readers
    PREFIX:readers         the room in which a named channel's readers are, under its name

But for a group's, a message follows a line of JSON: its channel, and the seconds that it has left.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import threading
import time
from concurrent.futures import Future
from typing import Any

from .._errors import ClosedError, ConnectionError, Error, NoRespondersError, TimeoutError
from .._message import Message
from .._runtime import waiting
from .._runtime.process import logger
from .._together.presence import PresenceEvent
from .._together.service import Service
from ._connection import PATIENCE, Connection
from ._queues import Queue, Queues, owner_of


def addressed(channel: str, lifetime: float, body: bytes) -> bytes:
    return f"{json.dumps([channel, lifetime])}\n".encode() + body


class Layer(Connection):
    def __init__(self, config: Any) -> None:
        """config is the ChannelLayer."""
        super().__init__(config)
        self._prefix = config._namespace
        self.group_prefix = f"{self._prefix}:group:"
        self.queues = Queues(config, lambda group: self.client.unsubscribe(self.group_prefix + group))
        self._readers = self.broker.presence(f"{self._prefix}:readers")
        self._is_known = self.has_readers = False
        self.client = self.broker.client(self._hear, weak=True, echo=self.echoes)
        # The loop that happens to be running may be busy, or may end with this call.
        self.client._loop = None
        self.client.subscribe(self.address_of(self.queues.id))

    def address_of(self, process: str | None) -> str:
        return f"{self._prefix}:process:{process}" if process else f"{self._prefix}:all"

    def _serve(self) -> None:
        """A process that holds nothing is never asked, and so never waited for."""
        with self.queues.lock, contextlib.suppress(ClosedError):
            if not self.receivers:
                self.receivers = [self.serve(self.address_of(who), self._obey) for who in (self.queues.id, None)]
                self._readers.watch(self._hear_of_reader, weak=True)._loop = None

    async def become_known(self) -> None:
        if not self._is_known:
            self._serve()
            await asyncio.gather(self.client.aflush(), *(service.aflush() for service in self.receivers))
            self._is_known = True

    async def tell(self, owner: str | None, *command: object) -> None:
        """Wait for one process, or for all, to obey. What was sent before arrives before."""
        with contextlib.suppress(Error):
            await self.broker.aflush(PATIENCE)
        try:
            await self.broker.agather(self.address_of(owner), json.dumps(command), PATIENCE)
        except Error as error:
            logger.warning("%r was not confirmed on %r: %s", command[0], self.address_of(owner), error)

    def _obey(self, request: Message[bytes]) -> None:
        waiting.until(self.broker._open_delivery().ask(), time.monotonic() + PATIENCE)
        match json.loads(request.data):
            case "add", group, channel:
                self.add(group, channel, time.time())
                self.client.flush(PATIENCE)
            case "discard", *arguments:
                self.queues.discard(*arguments)
            case ["flush"]:
                self.queues.clear()

    def add(self, group: str, channel: str, added: float) -> None:
        with self.queues.lock:
            self.queues.add(group, channel, added)
            self.client.subscribe(self.group_prefix + group)

    def _hear(self, message: Message[bytes]) -> None:
        if message.channel.startswith(self.group_prefix):
            for queue in self.queues.put_in_group(message.channel[len(self.group_prefix) :], message.data):
                self._forward(queue)
            return
        try:
            line, _, body = message.data.partition(b"\n")
            channel, lifetime = json.loads(line)
            # A named channel's reader has volunteered for it, and may have been filled by others since.
            queue, had_room = self.queues.put(channel, body, lifetime, force=owner_of(channel) is None)
        except (ValueError, TypeError, RecursionError) as error:
            logger.error("skipped a message on %r that cannot be decoded: %r", message.channel, error)
        else:
            if not had_room:
                queue.report_drop()
            elif not queue.is_wanted:
                self._forward(queue)

    async def receive(self, channel: str) -> bytes:
        if (owner := owner_of(channel)) not in (None, self.queues.id):
            raise ValueError(f"only the process that made the channel {channel!r} can receive from it")
        self.has_readers = True
        while not self.broker.closed:
            with self.queues.lock:
                queue = self.queues.of(channel)
                if (body := queue.take(channel)) is not None:
                    return body
                if owner is None and queue.reading is None:
                    self._read(queue)
                queue.waiters.append(waiter := asyncio.get_running_loop().create_future())
                queue.is_wanted = True
            try:
                await waiter
            except BaseException:
                with self.queues.lock, contextlib.suppress(ValueError):
                    queue.is_wanted = owner is not None or any(other is not waiter for other in queue.waiters)
                    queue.waiters.remove(waiter)
                raise
        raise ClosedError("the channel layer was closed")

    # Named channels

    def _read(self, queue: Queue) -> None:
        service = self.serve(f"{self._prefix}:channel:{queue.name}", self._volunteer)
        queue.reading = contextlib.ExitStack()
        queue.reading.callback(service.close, wait=False)
        threading.Thread(target=self._announce, args=[queue, service], daemon=True).start()

    def _announce(self, queue: Queue, service: Service) -> None:
        """Those who hold messages ask once when a reader joins, so by then they must see its service."""
        with contextlib.suppress(Error):
            service.flush(None)
        with self.queues.lock, contextlib.suppress(ClosedError):
            if queue.reading is not None and not service.closed:
                queue.reading.enter_context(self._readers.join(queue.name))

    def _volunteer(self, request: Message[bytes]) -> str | None:
        """A reader that is full, or has stopped, refuses. It is asked no more until it waits for a message again."""
        with self.queues.lock:
            if (queue := self.queues.of(request.data.decode())).is_wanted and queue.has_room():
                return self.queues.id
            queue.stop_reading()
            return None

    def _hear_of_reader(self, event: PresenceEvent[None]) -> None:
        if event.kind == "join" and (queue := self.queues.find(event.entry.key)) and queue.entries:
            self._forward(queue)

    async def offer(self, queue: Queue) -> None:
        """Wait for a reader to take the messages if there is one, since this process may be about to exit."""
        handover = self._forward(queue)
        if self.is_new:
            await self.asettle(self.broker)
        if self.is_up():
            await asyncio.wait([asyncio.wrap_future(handover)], timeout=PATIENCE)

    def _forward(self, queue: Queue) -> Future[None]:
        """Have a thread hand the queue's messages to its readers, in order. The caller's loop may end before that."""
        with self.queues.lock:
            if queue.next_handover is None:
                queue.next_handover = Future()
                threading.Thread(target=self._hand_over, args=[queue, queue.next_handover], daemon=True).start()
            return queue.next_handover

    def _hand_over(self, queue: Queue, handover: Future[None]) -> None:
        with queue.turn:
            with self.queues.lock:
                queue.next_handover = None
            try:
                while queue.entries and not queue.is_wanted:
                    self._hand_over_one(queue)
            except NoRespondersError:
                self._serve()
            except Error as error:
                if not self.broker.closed:
                    logger.error("the messages for %r cannot be handed to a reader: %s", queue.name, error)
        handover.set_result(None)

    def _hand_over_one(self, queue: Queue) -> None:
        """The request carries no message, so that it can be made again when a reader has died or is frozen."""
        try:
            reader = self.broker.request(f"{self._prefix}:channel:{queue.name}", queue.name, PATIENCE).decode()
        except (ConnectionError, TimeoutError):
            reader = ""
            with contextlib.suppress(Error):
                self.client.flush(PATIENCE)
        with self.queues.lock:
            queue.expire(now := time.monotonic())
            if not (reader and queue.entries):
                return
            expires, channel, body = queue.pop()
        self.broker.publish(self.address_of(reader), addressed(channel, expires - now, body))
