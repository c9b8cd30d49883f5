"""Who is in a room."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from .. import _checks, _native
from .._checks import Name
from .._client import Client
from .._errors import Error
from .._mailbox import TopicMailbox
from .._options import HandlerOptions
from .._resource import Uncopyable
from .._runtime import process, waiting
from .._subscriber import Subscriber

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from .._broker import Broker

Value = TypeVar("Value")
Watcher = TypeVar("Watcher", bound=Subscriber)

# Each stays in its room whether or not the program keeps it or its broker.
_present: set[Joined[Any]] = set()


@dataclass(frozen=True)
class PresenceEntry(Generic[Value]):
    """One joining of a room. Several may have the same key, and each has an id of its own."""

    id: str
    key: str
    value: Value


@dataclass(frozen=True)
class PresenceEvent(Generic[Value]):
    """A change in a room. The entry of a "leave" has its last value."""

    kind: Literal["join", "update", "leave"]
    entry: PresenceEntry[Value]


class Presence(Uncopyable, Generic[Value]):
    """A room, whose entries every process sees. Made by Broker.presence.

    An entry leaves when its process dies: at once on a bus, and within three heartbeats on Redis, where it returns by
    itself after an outage. A value that cannot be decoded goes to on_error, and its entry or event is left out.
    """

    def __init__(
        self, broker: Broker, name: str, encode: Callable[[Value], object], decode: Callable[[bytes], Value]
    ) -> None:
        self._broker, self._name, self._encode, self._decode = broker, name, encode, decode
        self._room = _native.Room(broker._handle, name)

    @property
    def broker(self) -> Broker:
        """The broker that it was made through."""
        return self._broker

    @property
    def name(self) -> str:
        """The room's name."""
        return self._name

    def join(self, key: Name, value: Value = None) -> Joined[Value]:  # type: ignore[assignment]
        """Add an entry, which stays until its leave, the end of its `with`, or the broker's close. It never waits."""
        data = self._encode(value)
        with process.lock():
            self._broker._open_delivery()
            _present.add(joined := Joined(self, _checks.name("key", key), self._room.join(key, data)))
            self._broker._roles.entries.add(joined)
        return joined

    def list(self) -> builtins.list[PresenceEntry[Value]]:
        """The entries, oldest first. On Redis it waits for the server, for up to 10 seconds."""
        return self._entries(waiting.answer_of(self._room.list()))

    async def alist(self) -> builtins.list[PresenceEntry[Value]]:
        """As list, on an event loop."""
        return self._entries(await waiting.answered(self._room.list()))

    def watch(self, handler: Callable[[PresenceEvent[Value]], object], **options: Unpack[HandlerOptions]) -> Client:
        """Make a client that calls handler(event): with a "join" for each entry that is there, and then each change.

        The events add up to what list gives. While the handler is behind, those of one entry are folded into one.
        It runs where a callback does for a message of another process.
        """
        self._broker._expect_native_publishes()
        return self._watched_by(self._broker._new_client(handler, _native.Decoder(self._event), options))

    def mailbox(self) -> TopicMailbox[PresenceEvent[Value]]:
        """Make a mailbox of the events that watch would give."""
        mailbox: TopicMailbox[Any] = self._broker._new_mailbox(TopicMailbox, _native.Decoder(self._event), {})
        return self._watched_by(mailbox)

    def flush(self, timeout: float | None = 10.0) -> None:
        """Wait until everybody's list shows this broker's changes, and its watches have begun. Only Redis needs it."""
        waiting.answer_of(self._room.flush(_checks.seconds("timeout", timeout)))

    async def aflush(self, timeout: float | None = 10.0) -> None:
        """As flush, on an event loop."""
        await waiting.answered(self._room.flush(_checks.seconds("timeout", timeout)))

    def _watched_by(self, watcher: Watcher) -> Watcher:
        try:
            self._room.watch(watcher)
        except BaseException:
            watcher.close()
            raise
        with process.lock():
            self._broker._roles.watchers.add(watcher)
        return watcher

    def _event(self, payload: bytes) -> PresenceEvent[Value]:
        kind, (number, key, data) = _native.presence_event(payload)
        return PresenceEvent(kind, PresenceEntry(number, key, self._decode(data)))

    def _entries(self, found: builtins.list[tuple[str, str, bytes]]) -> builtins.list[PresenceEntry[Value]]:
        entries = []
        for number, key, data in found:
            try:
                entries.append(PresenceEntry(number, key, self._decode(data)))
            except Exception as exception:
                self._broker._reporter.report(exception, _native.new_message(self._name, data, None))
        return entries

    def __repr__(self) -> str:
        return f"<libpubsub.Presence {self._name!r}>"


class Joined(Uncopyable, Generic[Value]):
    """An entry of this process's in a room. A forked child does not inherit it. Made by Presence.join."""

    def __init__(self, room: Presence[Value], key: str, joined: _native.Joined) -> None:
        self._room, self._key, self._joined = room, key, joined

    @property
    def id(self) -> str:
        """The id of its entry."""
        return self._joined.id()

    @property
    def key(self) -> str:
        """The key that it joined with."""
        return self._key

    def update(self, value: Value) -> None:
        """Replace its value. It never waits, and raises ClosedError once it has left."""
        self._joined.update(self._room._encode(value))

    def leave(self) -> None:
        """Take the entry out of the room, if it is still there. It never waits."""
        self._joined.leave()
        _present.discard(self)
        self._room.broker._roles.entries.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.leave()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.leave()

    def __repr__(self) -> str:
        return f"<libpubsub.Joined {self._key!r} in {self._room.name!r}>"


def _leave_all() -> dict[Broker, Presence[Any]]:
    """Return a room of each broker that had entries."""
    entries = list(_present)
    for joined in entries:
        joined.leave()
    return {joined._room.broker: joined._room for joined in entries}


def _at_exit() -> None:
    """Otherwise Redis would keep the entries until their heartbeats are missed."""
    for broker, room in _leave_all().items():
        with contextlib.suppress(Error):
            if broker._is_connected_to_a_server():
                room.flush(min(broker._close_timeout, _native.CLOSE_TIMEOUT))


def _after_fork() -> None:
    _leave_all()


process.at_exit.append(_at_exit)
process.after_fork.append(_after_fork)
