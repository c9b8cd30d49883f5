"""The messages and memberships of a channel layer that one process holds.

Invariant: the lock is held for every change, and never during a wait. A reader is only woken, never handed a
message, so cancelling one loses nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import re
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .._runtime import process
from .._runtime.process import logger
from .._runtime.waiting import wake

# What may wait for one channel, as in a mailbox.
MAX_BYTES = 32 << 20

# A channel from new_channel is named for its process, and for the task that made it: a consumer, as a rule.
_OWNER = re.compile(r"\.pubsub-([0-9a-f]{16})-([0-9a-f]+)-\d+!")

Waiter = asyncio.Future[None]

# When a message expires, its channel's whole name, and its encoding.
Entry = tuple[float, str, bytes]


def owner_of(channel: str) -> str | None:
    return found[1] if (found := _OWNER.search(channel)) else None


class Queue:
    """What waits for the channels whose names are the same up to the "!"."""

    def __init__(self, name: str, capacity: int, is_own: bool) -> None:
        self.name, self.capacity = name, capacity
        # Whether new_channel named it here. Any other may have its readers anywhere.
        self.is_own = is_own
        # Whether this process reads it, and so keeps its messages and accepts those that others hold.
        self.is_wanted = is_own
        # While this process is one of a named channel's readers, what ends that.
        self.reading: contextlib.ExitStack | None = None
        # The handovers of its messages to other processes take turns, and this is the one that has yet to begin.
        self.turn = threading.Lock()
        self.next_handover: Future[None] | None = None
        self.entries: deque[Entry] = deque()
        self.size = 0
        self.waiters: list[Waiter] = []
        self.read_at = time.monotonic()
        self.is_dropping = self._has_warned = False
        # How many messages have expired since the last sweep.
        self.expired = 0

    def has_room(self) -> bool:
        return len(self.entries) < self.capacity and self.size < MAX_BYTES

    def pop(self) -> Entry:
        entry = self.entries.popleft()
        self.size -= len(entry[2])
        return entry

    def expire(self, now: float) -> None:
        while self.entries and self.entries[0][0] <= now:
            self.pop()
            self.expired += 1

    def put(self, entry: Entry, now: float, woken: list[Waiter], force: bool = False) -> bool:
        """Return whether there was room. Its readers are added to woken."""
        if not self.has_room():
            self.expire(now)
            if not (force or self.has_room()):
                return False
        self.entries.append(entry)
        self.size += len(entry[2])
        if self.waiters:
            woken += self.waiters
            self.waiters.clear()
        return True

    def take(self, channel: str) -> bytes | None:
        """A name that ends at its "!" stands for all the channels here."""
        self.read_at = now = time.monotonic()
        for index, (deadline, name, body) in enumerate(self.entries):
            if deadline > now and channel in (name, self.name):
                del self.entries[index]
                self.size -= len(body)
                if index:
                    self.expire(now)
                if not self.entries:
                    self.is_dropping = False
                return body
        return None

    def stop_reading(self) -> None:
        if self.reading is not None:
            self.reading.close()
        self.is_wanted, self.reading = self.is_own, None

    def report_drop(self) -> None:
        """Only the first is logged, until the reader has caught up."""
        if not self.is_dropping:
            self.is_dropping = True
            logger.warning("the channel %r is over its capacity, and its new messages are dropped", self.name)

    def report_no_reader(self) -> None:
        """Only the first time is logged."""
        if self.entries and not self._has_warned:
            self._has_warned = True
            logger.warning("no reader is ready for %r, so its messages wait here and end with this process", self.name)


def _wake_each(waiters: list[Waiter]) -> None:
    for waiter in waiters:
        wake(waiter)


def wake_all(waiters: list[Waiter]) -> None:
    """Any thread may call it. Each loop is woken once."""
    by_loop: dict[asyncio.AbstractEventLoop, list[Waiter]] = {}
    for waiter in waiters:
        by_loop.setdefault(waiter.get_loop(), []).append(waiter)
    for loop, its_own in by_loop.items():
        if loop is asyncio._get_running_loop():
            _wake_each(its_own)
        else:
            # The loop may have been closed.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(_wake_each, its_own)


class Queues:
    """A channel costs nothing while it has no message, reader or group, since Channels never says that one has ended.

    config is the ChannelLayer. group_ended hears of a group that has lost its last member here.
    """

    def __init__(self, config: Any, group_ended: Callable[[str], object]) -> None:
        # The collector may end an abandoned reader on a thread that holds it.
        self.lock = threading.RLock()
        self.id = secrets.token_hex(8)
        self._config, self._group_ended = config, group_ended
        self._queues: dict[str, Queue] = {}
        # A member has its queue, its deadline, and the time of day at which it was added, for others to compare.
        self._groups: dict[str, dict[str, tuple[Queue, float, float]]] = {}
        self._makers: weakref.WeakValueDictionary[int, asyncio.Task[Any]] = weakref.WeakValueDictionary()
        self._numbers = itertools.count(1)
        self._next_sweep = 0.0
        _all.add(self)

    def new_name(self, prefix: str) -> str:
        if (task := asyncio.current_task()) is not None:
            self._makers[id(task)] = task
        return f"{prefix.removesuffix('.')}.pubsub-{self.id}-{id(task):x}-{next(self._numbers)}!{secrets.token_hex(8)}"

    def _has_ended(self, queue: Queue) -> bool:
        found = _OWNER.search(queue.name) if queue.is_own else None
        return found is not None and ((maker := self._makers.get(int(found[2], 16))) is None or maker.done())

    def find(self, channel: str) -> Queue | None:
        return self._queues.get(channel[: channel.find("!") + 1] or channel)

    def of(self, channel: str) -> Queue:
        """The lock is held."""
        self.sweep(time.monotonic())
        if (queue := self.find(channel)) is None:
            name = channel[: channel.find("!") + 1] or channel
            queue = self._queues[name] = Queue(name, self._config.get_capacity(channel), owner_of(name) == self.id)
        return queue

    def put(self, channel: str, body: bytes, lifetime: float, *, force: bool = False) -> tuple[Queue, bool]:
        """Return the channel's queue, and whether it had room."""
        woken: list[Waiter] = []
        with self.lock:
            queue, now = self.of(channel), time.monotonic()
            had_room = queue.put((now + lifetime, channel, body), now, woken, force)
        wake_all(woken)
        return queue, had_room

    def put_in_group(self, group: str, body: bytes) -> list[Queue]:
        """Return the queues that got it and have no reader here."""
        woken: list[Waiter] = []
        unread: list[Queue] = []
        if group not in self._groups:
            return unread
        with self.lock:
            self.sweep(now := time.monotonic())
            expires = now + self._config.expiry
            for channel, (queue, deadline, _) in self._groups.get(group, {}).items():
                if deadline <= now:
                    continue
                if not queue.put((expires, channel, body), now, woken):
                    queue.report_drop()
                elif not queue.is_wanted:
                    unread.append(queue)
        if woken:
            wake_all(woken)
        return unread

    def add(self, group: str, channel: str, added: float) -> None:
        """The lock is held."""
        member = self.of(channel), time.monotonic() + self._config.group_expiry, added
        self._groups.setdefault(group, {})[channel] = member

    def discard(self, group: str, channel: str, added_before: float = float("inf")) -> None:
        with self.lock:
            members = self._groups.get(group, {})
            if channel in members and members[channel][2] < added_before:
                del members[channel]
                if not members:
                    del self._groups[group]
                    self._group_ended(group)

    def clear(self) -> None:
        with self.lock:
            for queue in self._queues.values():
                queue.entries.clear()
                queue.size = 0
            while self._groups:
                self._group_ended(self._groups.popitem()[0])

    def wake_readers(self) -> None:
        with self.lock:
            wake_all([waiter for queue in self._queues.values() for waiter in queue.waiters])

    def abandon_unread(self) -> None:
        """The layer is ending, so the messages of named channels that wait here will reach nobody."""
        with self.lock:
            for queue in self._queues.values():
                if not queue.is_own:
                    queue.expire(float("inf"))
                    if lost := queue.expired:
                        logger.error("messages for %r that no reader took are lost: %d", queue.name, lost)
                    queue.expired = 0

    def sweep(self, now: float) -> None:
        """Free what has expired, if that is due. The lock is held.

        A channel whose consumer has ended leaves its groups once it lets a message expire, and was not read meanwhile.
        """
        if now < self._next_sweep:
            return
        self._next_sweep = now + min(self._config.expiry, self._config.group_expiry, 10)
        idle = {q for q in self._queues.values() if not q.waiters and q.read_at <= now - self._config.expiry}
        abandoned = set()
        for queue in self._queues.values():
            queue.expire(now)
            lost, queue.expired = queue.expired, 0
            if lost and queue in idle and self._has_ended(queue):
                abandoned.add(queue)
            elif lost:
                logger.warning("messages for %r expired before they were read: %d", queue.name, lost)
        in_groups = set()
        for group, members in list(self._groups.items()):
            for channel, (queue, deadline, _) in list(members.items()):
                if deadline <= now or queue in abandoned:
                    self.discard(group, channel)
                else:
                    in_groups.add(queue)
        for queue in idle:
            queue.stop_reading()
            if not queue.entries and queue not in in_groups:
                del self._queues[queue.name]


_all: weakref.WeakSet[Queues] = weakref.WeakSet()


def _at_exit() -> None:
    for queues in list(_all):
        queues.abandon_unread()


process.after_fork.append(_all.clear)
process.at_exit.append(_at_exit)
