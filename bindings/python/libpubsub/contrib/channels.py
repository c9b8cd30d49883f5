"""A channel layer for Django Channels.

CHANNEL_LAYERS = {
    "default": {"BACKEND": "libpubsub.contrib.channels.ChannelLayer", "CONFIG": {"url": "ipc://chat"}},
}
"""

# It must also pass where Channels is not installed.
# mypy: disable-error-code="import-not-found, import-untyped, unused-ignore", allow-subclassing-any

from __future__ import annotations

import asyncio
import base64
import json
import re
import secrets
import time
from typing import Any

from channels.exceptions import ChannelFull, MessageTooLarge
from channels.layers import BaseChannelLayer

from .. import _checks, _native
from .._runtime.process import logger
from ._connection import Adapter, database_of, refuse_if_too_old
from ._layer import Layer, addressed
from ._queues import owner_of

__all__ = ["ChannelLayer"]

refuse_if_too_old("channels", "4.3", has_all_we_need=hasattr(BaseChannelLayer, "require_valid_channel_name"))

# Well under what makes a Redis server drop its subscribers.
_MAX_MESSAGE_BYTES = 8 << 20

_KEY_LENGTH = 32

# A reader that always has messages lets its loop turn after this many.
_RECEIVES_IN_A_ROW = 256


class _HoldsBytes(Exception):
    pass


def _require_bytes(value: object) -> bytes | bytearray:
    if not isinstance(value, (bytes, bytearray)):
        raise TypeError(f"a message cannot hold a {type(value).__name__}")
    return value


def _stop_at_bytes(value: object) -> None:
    _require_bytes(value)
    raise _HoldsBytes


_to_json = json.JSONEncoder(separators=(",", ":"), default=_stop_at_bytes).encode
_from_json = json.JSONDecoder().raw_decode


def _encode(message: dict[str, Any]) -> bytes:
    """JSON. Bytes become {key: base64}, under a key that comes first and is random, so that no dict passes for them."""
    if not isinstance(message, dict):
        raise _checks.wrong_type("message", "a dict", message)
    try:
        text = _to_json(message)
    except _HoldsBytes:
        key = secrets.token_hex(_KEY_LENGTH // 2)
        text = key + json.dumps(message, default=lambda value: {key: base64.b64encode(_require_bytes(value)).decode()})
    _native.check_keys(message)
    if len(text) > _MAX_MESSAGE_BYTES:
        raise MessageTooLarge(f"the message is {len(text)} bytes as JSON, and the limit is {_MAX_MESSAGE_BYTES}")
    return text.encode()


def _decode(body: bytes) -> dict[str, Any]:
    text = body.decode()
    if text.startswith("{"):
        message, _ = _from_json(text)
    else:
        key, text = text[:_KEY_LENGTH], text[_KEY_LENGTH:]
        message = json.loads(text, object_hook=lambda each: base64.b64decode(each[key]) if key in each else each)
    if not isinstance(message, dict):
        raise ValueError("it is not a dict")
    return message


class ChannelLayer(Adapter[Layer], BaseChannelLayer):
    """Channels and groups across all the processes that have the same url and prefix. Any loop or thread may call it.

    A message waits for up to expiry seconds, among at most capacity others, or what channel_capacity gives for
    a glob or a regular expression of names. A membership lasts for group_expiry seconds. Other options are
    Broker.connect's. Each process connects when it first uses the layer.
    """

    extensions = ["groups", "flush"]  # noqa: RUF012
    ChannelFull = ChannelFull
    MessageTooLarge = MessageTooLarge

    def __init__(
        self,
        url: str,
        *,
        prefix: str = "asgi",
        expiry: int = 60,
        group_expiry: int = 86_400,
        capacity: int = 10_000,
        channel_capacity: dict[re.Pattern[str] | str, int] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(capacity=_checks.count("capacity", capacity))
        capacities = {name: _checks.count("channel_capacity", most) for name, most in (channel_capacity or {}).items()}
        self.channel_capacity = self.compile_capacities(capacities)  # type: ignore[assignment]
        self.expiry: Any = _checks.period("expiry", expiry)
        self.group_expiry = _checks.period("group_expiry", group_expiry)
        self.prefix, self._receives = _checks.text("prefix", prefix), 0
        self._prepare(Layer, url, options)
        # Redis's own channels belong to no database, so the number goes into their names.
        self._namespace = f"{prefix}:db{database}" if (database := database_of(url)) else prefix

    async def new_channel(self, prefix: str = "specific") -> str:
        """Name a new channel of this process. What any process sends to it from now on is received."""
        layer = self._connected()
        self.require_valid_channel_name(channel := layer.queues.new_name(prefix))
        layer.has_readers = True
        await layer.become_known()
        return channel

    async def send(self, channel: str, message: dict[str, Any]) -> None:
        """Send to a channel. Raise ChannelFull if the message would wait in this process, and there is no room."""
        self.require_valid_channel_name(channel)
        layer, body = self._connected(), _encode(message)
        if (owner := owner_of(channel)) not in (None, layer.queues.id):
            await layer.broker.apublish(layer.address_of(owner), addressed(channel, self.expiry, body))
        else:
            queue, had_room = layer.queues.put(channel, body, self.expiry)
            if not had_room:
                raise ChannelFull(channel)
            if not queue.is_wanted:
                await layer.offer(queue)
                # Such a process may end by os._exit, when nothing more can be said.
                if not layer.has_readers:
                    queue.report_no_reader()
        if not layer.has_readers:
            await layer.asettle(layer.broker)

    async def receive(self, channel: str) -> dict[str, Any]:
        """Take the channel's next message. Cancelling it loses no message and no membership."""
        self.require_valid_channel_name(channel)
        layer = self._connected()
        while True:
            self._receives += 1
            if not self._receives % _RECEIVES_IN_A_ROW:
                await asyncio.sleep(0)
            with layer.queues.lock:
                body = queue.take(channel) if (queue := layer.queues.find(channel)) else None
            if body is None:
                body = await layer.receive(channel)
            try:
                return _decode(body)
            except (ValueError, TypeError, RecursionError) as error:
                logger.error("skipped a message for %r that cannot be decoded: %r", channel, error)

    async def group_add(self, group: str, channel: str) -> None:
        """Add any process's channel to a group. What is sent to the group from now on reaches it."""
        self.require_valid_group_name(group)
        self.require_valid_channel_name(channel)
        layer = self._connected()
        if (owner := owner_of(channel)) not in (None, layer.queues.id):
            return await layer.tell(owner, "add", group, channel)
        await layer.become_known()
        layer.add(group, channel, added := time.time())
        await layer.client.aflush()
        if owner is None:
            await layer.tell(None, "discard", group, channel, added)

    async def group_discard(self, group: str, channel: str) -> None:
        """Take any process's channel out of a group, if it is in it."""
        self.require_valid_group_name(group)
        self.require_valid_channel_name(channel)
        layer = self._connected()
        layer.queues.discard(group, channel)
        if (owner := owner_of(channel)) != layer.queues.id:
            await layer.tell(owner, "discard", group, channel)

    async def group_send(self, group: str, message: dict[str, Any]) -> None:
        """Send to each channel of a group. One that is full goes without."""
        self.require_valid_group_name(group)
        layer, body = self._connected(), _encode(message)
        unread = [] if layer.echoes else layer.queues.put_in_group(group, body)
        await layer.broker.apublish(layer.group_prefix + group, body)
        for queue in unread:
            await layer.offer(queue)
        if not layer.has_readers:
            await layer.asettle(layer.broker)

    async def flush(self) -> None:
        """Empty the channels and groups of every process."""
        self._connected().queues.clear()
        await self._connected().tell(None, "flush")

    async def close(self) -> None:
        """Leave the bus, and forget this process's channels. A later call joins anew."""
        layer, self._connection = self._connection, None
        if layer is not None:
            await layer.broker.aclose()
            layer.queues.wake_readers()
            layer.queues.abandon_unread()
