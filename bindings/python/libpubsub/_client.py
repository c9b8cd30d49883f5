"""A client that receives through a callback."""

from __future__ import annotations

import asyncio
import functools
import inspect
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from . import _checks, _native
from ._aio import main_loop, tasks
from ._aio.pump import Pump
from ._checks import Name
from ._errors import DroppedError
from ._green import libraries
from ._green.callers import Caller, caller, can_run
from ._green.collected import Call
from ._message import Message
from ._options import BoundOptions
from ._runtime import process, waiting
from ._subscriber import Subscriber

if TYPE_CHECKING:
    from ._broker import Broker

Callback = Callable[[Any], object]

# Makes the callback of a program's function, which is to be called in another way than with one argument.
Adapt = Callable[[Callable[..., object]], Callback]

# What a call on its way to a loop takes besides its payload: its job, its coroutine and its context.
JOB_BYTES = 1024

# The options that need a queue of the client's own.
_BOUNDS = BoundOptions.__annotations__.keys() - {"echo"}

# The client that each thread or greenlet is waiting for in close.
_closing: dict[Caller, Client] = {}


class Client(Subscriber):
    """Subscriptions with a callback. It receives until it is closed, whether or not it is kept.

    Made by Broker.client, Broker.subscribe, Broker.psubscribe, Broker.path_subscribe and Topic.subscribe.
    """

    def __init__(
        self,
        broker: Broker,
        backlog: _native.Backlog,
        callback: Callable[..., object],
        decode: bool | _native.Decoder,
        options: dict[str, Any],
        adapt: Adapt | None,
    ) -> None:
        self._broker, self._on_gap = broker, options.get("on_gap")
        self._name: str = getattr(callback, "__qualname__", type(callback).__qualname__)
        self._loop = asyncio._get_running_loop()
        self._thread = libraries.main() if libraries.may_switch() else None
        self._decoder = None if isinstance(decode, bool) else decode
        self._is_used_up = self._is_stalled = False
        # Its jobs; those that have not started, with their sizes; and when one of those last did.
        self._jobs: set[tasks.Job] = set()
        self._waiting: dict[tasks.Job, int] = {}
        self._waiting_bytes, self._moved_at = 0, 0.0
        # Who is in a call of it that the core knows nothing of: a collected one, or a task's first step.
        self._running: list[Caller] = []
        self._callback: Callable[[], object] = lambda: callback
        function = self._weakly(callback) if options.get("weak") else callback
        function = function if adapt is None else adapt(function)
        self._function: Callback | None = self._once(function) if options.get("once") else function
        self._pump: Pump | None = None
        self._group = options.get("group")
        self._is_member = self._group is not None
        is_async = inspect.iscoroutinefunction(callback)
        # With no limit, a member would begin all of its group's messages.
        concurrency = options.get("concurrency", 1 if self._is_member and (is_async or self._loop) else None)
        has_bounds = any(options.get(name) for name in _BOUNDS) or "block_timeout" in options
        if concurrency or (has_bounds and (is_async or self._loop)) or (self._is_member and self._thread is not None):
            self._open_mailbox(broker._handle, {"overflow": "block", **options}, decode is True)
            self._pump = Pump(self, concurrency, self._is_member and is_async, backlog)
            return
        if self._loop is not None and not is_async:
            self._function = self._on_its_loop(self._function)
        objects = (self._function, broker._reporter.failed, self._returned, self)
        self._open_client(backlog, options, decode is True, self._decoder, objects)

    def close(self, *, wait: bool = True) -> None:
        """End every subscription, and let go of the callback. No task of it starts afterwards.

        Unless wait is False, this also waits until the callback is running on no other thread or greenlet.
        It neither waits for the tasks that have started, nor cancels them. A member of a group hands back
        what it has not taken, and still starts a task for what it has.
        """
        wait = _checks.flag("wait", wait)
        self._is_used_up = False
        is_over = self._stop()
        if not self._is_member:
            self._discard(sum(job.take() for job in list(self._waiting)), False)
        _native.note_progress()
        # Once the interpreter finalises, a daemon thread never leaves the callback that it is in.
        # And the callback may be waiting for the lock.
        if not wait or sys.is_finalizing() or process.holds_lock():
            return
        if _native.in_callback():
            self._retire(True)
        elif not is_over or self._running:
            self._wait_for_calls()

    def __repr__(self) -> str:
        return f"<libpubsub.Client {self._name} {self._describe()}>"

    def _stop(self) -> bool:
        self._closed, self._callback = True, lambda: None
        # A member finishes what it has taken from its mailbox, since that cannot be handed back.
        if not (self._is_member and self._pump):
            self._function = None
        is_over = self._retire(False)
        self._discard(0, self._pump is not None)
        self._broker._forget(self)
        return is_over

    def _is_idle(self) -> bool:
        """Whether the callback of this closed client is running nowhere."""
        return self._retire(False) and not self._running

    def _wait_for_calls(self) -> None:
        """Unlike the core's wait, this one hears Ctrl-C and lets other greenlets run."""
        _closing[me := caller()] = self

        def is_over() -> bool:
            others = (other for other in self._running.copy() if can_run(other) and not _waits_for(other, me))
            return self._retire(False) and not any(others)

        try:
            waiting.until(is_over)
        finally:
            _closing.pop(me, None)

    def _may_start_tasks(self) -> bool:
        return not self._closed or self._is_member or (self._is_used_up and not self._broker._is_closed)

    def _once(self, callback: Callback) -> Callback:
        ticket = threading.Lock()

        def first_only(argument: object) -> object:
            if not ticket.acquire(blocking=False):
                return None
            self._is_used_up = not self._closed
            self._stop()
            return callback(argument)

        return first_only

    def _weakly(self, method: Callable[..., object]) -> Callable[..., object]:
        reference = self._callback = weak_method("callback", method, lambda: self.close(wait=False))
        return lambda *arguments: None if (alive := reference()) is None else alive(*arguments)

    def _is_subscribed_for(self, message: Message[Any]) -> bool:
        if self._is_member:
            return True
        if message.pattern is None:
            return message.channel in self.channels()
        return message.pattern in self.patterns() + self.path_patterns()

    def _on_its_loop(self, callback: Callback) -> Callback:
        """A callback that was subscribed on a loop may use that loop's objects, which no other thread may."""
        running_loop = asyncio._get_running_loop

        def call(argument: object) -> object:
            if (loop := self._loop) is running_loop() or loop is None or not loop.is_running():
                return callback(argument)
            return _ForTheLoop(argument)

        return call

    def _find_loop(self) -> asyncio.AbstractEventLoop | None:
        loop = self._loop or self._broker._loop
        if loop is None and not main_loop.is_awaited():
            loop = main_loop.find()
        return loop or asyncio._get_running_loop()

    def _returned(self, value: object, message: Message[Any]) -> None:
        kind = tasks.Job
        if type(value) is _ForTheLoop:
            own = self._decoder and (self._decoder, value.argument, True)
            kind, value = tasks.PlainJob, functools.partial(Call(self, message, 0, self._unsubscribes).make, own)
        elif type(value) is not CoroutineType and not inspect.isawaitable(value):
            return
        loop = self._find_loop()
        is_here = loop is asyncio._get_running_loop() and (loop is not None or process.has_publisher())
        if not is_here and not self._has_room():
            if inspect.iscoroutine(value):
                value.close()
            return
        job = kind(self, value, message, 0 if is_here else len(message.view) + JOB_BYTES)
        if loop is not None or is_here:
            job.launch(loop)
        else:
            main_loop.when_running(job.launch)

    def _has_room(self) -> bool:
        """A loop that is far behind holds up the calling thread as a slow callback would, unless it has stalled."""

        def has_room() -> bool:
            return self._waiting_bytes < _native.MAX_BYTES or self._closed

        while not has_room():
            if time.monotonic() >= (stalls_at := self._moved_at + _native.BLOCK_TIMEOUT):
                self._discard(1, False)
                if not self._is_stalled:
                    self._is_stalled = True
                    text = f"the event loop of the callback {self._name} has stalled; its messages are being dropped"
                    self._broker._reporter.hear(DroppedError(text))
                return False
            waiting.until(has_room, stalls_at)
        self._is_stalled = False
        return True

    def _deliver_here(self, deadline: float) -> bool:
        """Do what this thread can for a closing broker. Return whether nothing waits for another thread's loop."""
        loop = self._find_loop() if self._pump or self._waiting else None
        if loop is not None and loop.is_running() and loop is not asyncio._get_running_loop():
            return not self._waiting and not (self._pump and (self.queued_messages or self._pump.has_turn_due()))
        while self._pump and self._pump.turn() and time.monotonic() < deadline:
            pass
        return True

    def _after_fork(self, backlog: _native.Backlog) -> None:
        """What waits is the parent's to deliver."""
        if self._pump is not None:
            self._jobs.clear()
            self._discard(0, True)
            self._pump.start(backlog)


class _ForTheLoop:
    """What a plain callback is to be given on its loop."""

    # The native caller passes on only what may be awaitable.
    __await__ = None

    def __init__(self, argument: object) -> None:
        self.argument = argument


def _waits_for(first: Caller, last: Caller) -> bool:
    """Whether first is last, or is closing a client whose call is waiting for last in the same way."""
    pending, seen = [first], {first}
    while pending and last not in seen:
        if client := _closing.get(pending.pop()):
            pending += set(client._running) - seen
            seen.update(pending)
    return last in seen


def weak_method(what: str, method: object, on_death: Callable[[], object]) -> Callable[[], Any]:
    if not inspect.ismethod(method):
        raise _checks.wrong_type(f"with weak=True, {what}", "a bound method", method)
    return weakref.WeakMethod(method, lambda _: on_death())


def subscribed(client: Client, subscribe: Callable[..., object], *names: Name) -> Client:
    try:
        subscribe(*names)
    except BaseException:
        client.close(wait=False)
        raise
    return client
