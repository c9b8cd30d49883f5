"""Calling a client whose messages wait for its event loop in a mailbox, under the core's rules for one.

Invariant: while the mailbox has messages, the core will ring, or a turn is due, or a job will end and resume it.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from math import inf
from typing import TYPE_CHECKING

from .. import _native
from .._errors import Error
from .._green.collected import Call
from .._runtime import background, process
from . import main_loop
from .tasks import Loop, soon

if TYPE_CHECKING:
    from .._client import Client

# How many calls it makes before it lets the loop turn.
CALLS_IN_A_ROW = 256


class Pump:
    def __init__(self, client: Client, concurrency: int | None, needs_loop: bool, backlog: _native.Backlog) -> None:
        """needs_loop is for a member whose callback is a coroutine function."""
        self._needs_loop = needs_loop
        self._client, self._places, self._key = client, concurrency or inf, process.register(self)
        # The client's count of unsubscribes when its mailbox was last empty. Older messages need a second look.
        self._unsubscribes = 0
        self.start(backlog)

    def start(self, backlog: _native.Backlog) -> None:
        """A forked child calls this again."""
        self.is_due, self._in_turn = False, threading.Lock()
        self._lacks_loop = self._needs_loop and not self._has_loop()
        if self._lacks_loop:
            background.start("pubsub-main-loop", lambda: self._await_loop(backlog))
        else:
            self._ring(backlog)

    def _has_loop(self) -> bool:
        return bool(self._client._loop or main_loop.of(self._client._broker))

    def has_turn_due(self) -> bool:
        """Unlike is_due, this counts the first turn on a loop that has only just started."""
        return (self._lacks_loop and self._has_loop()) or self.is_due

    def _ring(self, backlog: _native.Backlog) -> None:
        # A member of a group never runs inside a publish, which would then wait for its work.
        self._client._ring(backlog, self._key, self._client._is_member)

    def _await_loop(self, backlog: _native.Backlog) -> None:
        client = self._client
        main_loop.await_start(f"the callback {client._name}", self._has_loop, lambda: client._closed, lambda: None)
        self.is_due, self._lacks_loop = True, False
        # The client or its broker may have closed.
        with contextlib.suppress(Error):
            self._ring(backlog)
        self.hear()

    def hear(self, _: None = None) -> None:
        """The mailbox has become readable."""
        loop = self._client._find_loop()
        if loop is None or not loop.is_running() or (loop is asyncio._get_running_loop() and not _native.in_callback()):
            self.run()
        else:
            self._run_later(loop)

    def resume(self, loop: Loop | None, delay: float) -> None:
        """A job on that loop has ended."""
        if self._places < inf:
            self._run_later(loop, delay) if loop is not None and delay else self.hear()

    def _run_later(self, loop: Loop, delay: float = 0) -> None:
        self.is_due = True
        soon(loop, self.run, self.run, delay)

    def run(self) -> None:
        has_more, loop = True, asyncio._get_running_loop()
        try:
            while (has_more := self.turn()) and loop is None:
                pass
        finally:
            self.is_due = False
            if has_more and loop is not None:
                self._run_later(loop)
            _native.note_progress()

    def turn(self) -> bool:
        """Make some calls, and return whether there may be more. If a turn is under way, its caller takes another."""
        self._is_wanted = True
        if not self._in_turn.acquire(blocking=False):
            return False
        try:
            self._is_wanted = False
            has_more = self._turn()
        finally:
            self._in_turn.release()
        return has_more or self._is_wanted

    def _turn(self) -> bool:
        client = self._client
        if self._lacks_loop and not self._has_loop():
            return False
        for _ in range(CALLS_IN_A_ROW):
            unsubscribes = client._unsubscribes
            try:
                if len(client._jobs) >= self._places:
                    return False
                if (message := client._get(0)) is None:
                    self._unsubscribes = unsubscribes
                    return False
            except Error:
                # It is closed, or was cut off, which the core has reported, or is the parent process's.
                return False
            client._broker._calls += 1
            contextvars.Context().run(Call(client, message, 0, self._unsubscribes).make)
        return True
