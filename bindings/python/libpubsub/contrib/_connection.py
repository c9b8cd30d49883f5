"""What the adapters share: a broker that belongs to one process, and is never waited for to connect."""

from __future__ import annotations

import contextlib
import importlib.metadata
import re
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from urllib.parse import parse_qsl

from .. import _checks, _options
from .._broker import Broker
from .._errors import AddressError, Error
from .._message import Message
from .._runtime import process
from .._together.service import Codec, Service

# How many seconds an adapter waits for a server or another process, where it can go on without the answer.
PATIENCE = 2.0


def refuse_if_too_old(framework: str, tested: str, *, has_all_we_need: bool) -> None:
    if not has_all_we_need:
        installed = importlib.metadata.version(framework)
        raise ImportError(f"{framework} {installed} is too old for libpubsub's adapter, which is tested with {tested}")


def database_of(url: str) -> int:
    """The number of the Redis database that a URL names, or 0. As in redis-py, `?db=` overrules the path."""
    parts = re.match(r"\s*([^:]*):(?://[^/?#]*)?([^?#]*)\??([^#]*)", url)
    if parts is None or parts[1].lower() in ("memory", "ipc"):
        return 0
    in_query = [value.strip() for name, value in parse_qsl(parts[3]) if name.lower() == "db"]
    if in_query and not in_query[0].isdecimal():
        raise AddressError("the URL is malformed: its db is not a database's number")
    # A Sentinel URL has the service's name before the number, or after it.
    in_path = [] if "unix" in parts[1].lower() else parts[2].strip().strip("/").split("/")[::-1]
    if "sentinel" in parts[1].lower() and len(in_path) == 1:
        in_path = []
    return next((int(number) for number in in_query + in_path if number.isdecimal()), 0)


class Connection:
    def __init__(self, adapter: Adapter[Any]) -> None:
        self.broker = Broker.connect(adapter._url, wait=False, after_fork="close", **adapter._options)
        self.is_to_a_server = self.broker.members is None
        # On memory:// the adapters share one broker, and would not hear each other without its echo.
        self.echoes = self.broker.status == "embedded"
        self.is_new = True
        # The clients and services that others must reach.
        self.receivers: list[Any] = []

    def serve(self, channel: str, method: Callable[[Message[bytes]], object]) -> Service:
        """Answer other processes on a thread, since the loop that happens to be running may be busy, or may end."""
        return Service(self.broker, channel, method, Codec(), {"weak": True, "echo": self.echoes}, None)

    def is_up(self) -> bool:
        """Whether it is up, or may be about to be. In an outage nobody is kept waiting."""
        return self.is_new or self.broker.status != "disconnected"

    def settle(self, *parts: Any) -> None:
        """Flush the broker, or some receivers. A bus needs none of that, and the hook tells of failures.

        What was published then survives os._exit, with which task queues end their workers.
        """
        if self.is_to_a_server and self.is_up():
            with contextlib.suppress(Error):
                for part in parts:
                    part.flush(PATIENCE)
            self.is_new = False

    async def asettle(self, *parts: Any) -> None:
        """As settle, on an event loop."""
        if self.is_to_a_server and self.is_up():
            with contextlib.suppress(Error):
                for part in parts:
                    await part.aflush(PATIENCE)
            self.is_new = False


Kind = TypeVar("Kind", bound=Connection)


class Adapter(Generic[Kind]):
    """Each process connects when it first uses it, so that a forked child does not answer to its parent's names."""

    def _prepare(self, kind: type[Kind], url: str, options: dict[str, Any]) -> None:
        """The options are for Broker.connect. A misspelt one fails now, not at the first message."""
        if own := options.keys() & {"wait", "after_fork"}:
            raise TypeError(f"got an unexpected keyword argument {min(own)!r}")
        hooks = "on_error", "on_status"
        _options.checked(_options.ConnectOptions, {name: each for name, each in options.items() if name not in hooks})
        self._kind, self._url, self._options = kind, _checks.text("url", url), options
        self._start_afresh()
        _adapters.add(self)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._connection: Kind | None = None

    def _connected(self) -> Kind:
        if (connection := self._connection) is None:
            with self._lock:
                connection = self._connection or self._kind(self)
                # A lock from before gevent's patch lets the thread's other greenlets in.
                connection = self._connection = self._connection or connection
        return connection


_adapters: weakref.WeakSet[Adapter[Any]] = weakref.WeakSet()


def _after_fork() -> None:
    for adapter in list(_adapters):
        adapter._start_afresh()


process.after_fork.append(_after_fork)
