"""Answering requests with what a handler returns.

Invariant: each request that is taken is answered once, and whoever takes or answers one is counted until it is done.
Those are threads or greenlets of the service's own, until the service has an event loop, and then that loop's tasks.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import inspect
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _checks, _native
from .._aio import main_loop
from .._aio.tasks import Loop, soon
from .._client import weak_method
from .._errors import ClosedError, Error, NoEventLoopError, describe
from .._green import libraries
from .._green.callers import caller
from .._message import Message
from .._resource import Resource
from .._runtime import background, process, waiting
from .._runtime.delivery import expect_patching
from .._runtime.process import logger
from .linger import MOMENT, Linger

if TYPE_CHECKING:
    from typing_extensions import Self

    from .._broker import Broker

# How many requests are taken before the loop has a turn.
IN_A_ROW = 64

# Each serves, or finishes its requests, whether or not the program keeps it or its broker.
_live: set[Service] = set()


class Codec(NamedTuple):
    """What makes a handler's argument of a request, and a reply's payload of its result."""

    value_of: Callable[[Message[Any]], object] = lambda message: message
    encode: Callable[[Any], Any] = lambda result: b"" if result is None else result
    is_text: bool = False


class Pending(NamedTuple):
    """A request whose handler has returned an awaitable."""

    ticket: _native.Ticket
    awaitable: Awaitable[object]


class Service(Resource):
    """Answers a channel's requests until it is closed, whether or not it is kept. Made by serve."""

    def __init__(
        self,
        broker: Broker,
        channel: str,
        handler: Callable[[Any], object],
        codec: Codec,
        options: dict[str, Any],
        loop: Loop | None,
    ) -> None:
        _checks.function("handler", handler)
        self._broker, self._channel, self._codec, self._options = broker, channel, codec, options
        self._handler: Callable[[], Any] = lambda: handler
        if options.get("weak"):
            self._handler = weak_method("handler", handler, lambda: self.close(wait=False))
        self._is_async, self._closed = inspect.iscoroutinefunction(handler), False
        self._concurrency: int | None = options.get("concurrency")
        # The callers that take requests, or a placeholder for each that is starting; and the tasks that answer some.
        self._takers: set[object] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        # The responder that was stopped because its coroutine function had no loop.
        self._resting: _native.Responder | None = None
        self._open(loop)

    @property
    def broker(self) -> Broker:
        """The broker that it was made through."""
        return self._broker

    @property
    def channel(self) -> str:
        """The channel that it serves."""
        return self._channel

    @property
    def closed(self) -> bool:
        """Whether it, or its broker, has been closed."""
        return self._closed

    def flush(self, timeout: float | None = 10.0) -> None:
        """Wait until requesters everywhere see it. Only one that was made on an event loop, on Redis, needs it."""
        if answer := self._when_seen(timeout):
            waiting.answer_of(answer)

    async def aflush(self, timeout: float | None = 10.0) -> None:
        """As flush, on an event loop. `async with` does this."""
        if answer := self._when_seen(timeout):
            await waiting.answered(answer)

    def close(self, *, wait: bool = True) -> None:
        """Take no more requests, and leave those that wait to other servers. Those that have begun are answered.

        Unless wait is False, or a handler is the caller, this waits for that, but not for the caller's own loop.
        """
        wait = _checks.flag("wait", wait)
        self._closed = True
        self._responder.stop()
        if (follower := self._follower) is not None and follower.get_loop() is asyncio._get_running_loop():
            follower.cancel()
        self._note_end()
        # Two handlers may be closing each other's services.
        if wait and not any(caller() in service._takers for service in list(_live)):
            finish([self], inf)

    async def aclose(self) -> None:
        """As close, but it waits for the tasks of this event loop too."""
        self.close(wait=False)
        await waiting.auntil(functools.partial(self._is_idle, {asyncio.current_task(waiting.running_loop())}), inf)

    def _is_idle(self, ignored: set[Any]) -> bool:
        """Whether a closed service has answered all but the ignored tasks' requests. A closed loop answers no more."""
        return not self._takers and not self._has_tasks(ignored)

    def _has_tasks(self, ignored: set[Any]) -> bool:
        return any(not task.get_loop().is_closed() for task in self._tasks.copy() - ignored)

    def _note_end(self) -> None:
        if self._closed and not self._takers and not self._tasks:
            _live.discard(self)
            self._broker._roles.services.discard(self)
        _native.note_progress()

    def _open(self, loop: Loop | None) -> None:
        broker = self._broker
        with process.lock():
            delivery = broker._open_delivery()
            arguments = self._options, self._codec.is_text, delivery.backlog, broker._reporter.key
            self._responder = _native.Responder(broker._handle, self._channel, *arguments)
            delivery.pin()
            broker._roles.services.add(self)
            _live.add(self)
        if delivery.is_shared:
            delivery.start()
        self._follower: asyncio.Task[None] | None = None
        if loop is None:
            self._start_takers()
        else:
            self._move_to(loop, None)

    def _reopen(self) -> None:
        """Serve anew, with new takers. The old ones end as they do at close."""
        old = self._responder
        self._open(None)
        old.stop()

    def _call(self, ticket: _native.Ticket, message: Message[Any]) -> Pending | None:
        try:
            if (handler := self._handler()) is None:
                raise ClosedError("the handler's object is gone")
            result = contextvars.Context().run(handler, self._codec.value_of(message))
            if type(result) is not bytes and inspect.isawaitable(result):
                return Pending(ticket, result)
            ticket.reply(self._broker, self._codec.encode(result))
        except BaseException as exception:
            self._fail(ticket, exception)
        return None

    def _fail(self, ticket: _native.Ticket, exception: BaseException) -> None:
        ticket.fail(describe(exception))
        logger.debug("a request on %.200r failed", self._channel, exc_info=exception)
        if isinstance(exception, (KeyboardInterrupt, SystemExit)) and process.has_publisher():
            self.close(wait=False)
            raise exception

    # On threads or greenlets

    def _start_takers(self) -> None:
        for _ in range(1 if self._is_async else self._concurrency or 1):
            self._start_taker()
        expect_patching()

    def _start_taker(self) -> None:
        self._takers.add(placeholder := object())
        try:
            background.start("pubsub-service", functools.partial(self._take_requests, self._responder, placeholder))
        except BaseException:
            self._takers.discard(placeholder)
            self.close(wait=False)
            raise

    def _take_requests(self, responder: _native.Responder, placeholder: object) -> None:
        self._takers.add(me := caller())
        self._takers.discard(placeholder)
        if self._is_async and not self._await_loop(responder):
            self._takers.discard(me)
            return self._note_end()
        green, pending = libraries.for_background(), None
        take = responder.wait if green is None else functools.partial(_wait_among_greenlets, green, responder)
        if green is None:
            _native.begin_callbacks()
        try:
            # The responder ends with an error, and a cut-off has been reported by then.
            with contextlib.suppress(Error):
                if green is None and not self._is_async and (self._concurrency or 1) == 1:
                    responder.bind_to_this_thread()
                while pending is None and (request := take()):
                    pending = self._call(*request)
            if pending is not None:
                self._look_for_a_loop(pending)
        finally:
            self._takers.discard(me)
            self._note_end()
            _native.end_callbacks()

    def _await_loop(self, responder: _native.Responder) -> bool:
        """Return whether the responder is to be used. One that waits too long rests, so that no gather waits for it."""

        def is_over() -> bool:
            return self._closed or self._responder is not responder

        def rest() -> None:
            with process.lock():
                self._resting = responder
                responder.stop()

        main_loop.await_start(f"the server of {self._channel!r}", lambda: main_loop.of(self._broker), is_over, rest)
        with contextlib.suppress(ClosedError), process.lock():
            if self._is_resting():
                self._reopen()
        return not is_over()

    def _is_resting(self) -> bool:
        return self._resting is self._responder and not self._closed

    def _when_seen(self, timeout: float | None) -> _native.Answer | None:
        """None while it rests, since there is nothing to see."""
        seconds = _checks.seconds("timeout", timeout)
        with process.lock():
            if self._is_resting() and main_loop.of(self._broker):
                self._reopen()
            return None if self._is_resting() else self._responder.when_seen(seconds)

    def _look_for_a_loop(self, pending: Pending) -> None:
        """The loop is found as for a client that was made where none ran."""
        self._takers.add(placeholder := object())

        def hand_over(loop: Loop | None) -> None:
            soon(loop, lambda: end(loop), lambda: end(None)) if loop is not None else end(None)

        def end(loop: Loop | None) -> None:
            try:
                self._move_to(loop, pending) if loop is not None else self._abandon(pending)
            finally:
                self._takers.discard(placeholder)
                self._note_end()

        loop = main_loop.of(self._broker)
        hand_over(loop) if loop is not None else main_loop.when_running(hand_over)

    def _abandon(self, pending: Pending) -> None:
        if inspect.iscoroutine(pending.awaitable):
            pending.awaitable.close()
        error = NoEventLoopError(f"the handler of {self._channel!r} returned an awaitable, but no asyncio loop runs")
        self._fail(pending.ticket, error)
        self._broker._reporter.report(error, None)
        if not self._closed:
            self._start_taker()

    # On an event loop

    def _move_to(self, loop: Loop, pending: Pending | None) -> None:
        if pending is not None:
            self._start_task(loop, pending)
        if self._follower is None and not self._closed:
            self._follower = contextvars.Context().run(loop.create_task, self._follow(self._responder))
            self._follower.add_done_callback(self._lose_loop)

    def _lose_loop(self, follower: asyncio.Task[None]) -> None:
        """A loop that shuts down cancels its tasks. A plain handler can go on without it."""
        if follower is self._follower and not self._closed:
            goes_on = follower.cancelled() and not self._is_async and not self._broker.closed
            # The responder is bound to the loop's thread, so the takers need a new one.
            self._reopen() if goes_on else self.close(wait=False)

    async def _follow(self, responder: _native.Responder) -> None:
        loop, linger, is_warm = asyncio.get_running_loop(), Linger(), False
        with contextlib.suppress(Error):
            responder.bind_to_this_thread()
            while True:
                for _ in range(IN_A_ROW):
                    while len(self._tasks) >= (self._concurrency or inf):
                        await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
                    request = responder.take()
                    # The next request often follows the last reply at once.
                    if request is None and is_warm and await linger.is_due() and self._has_answered():
                        linger.note((request := responder.linger(MOMENT)) is not None)
                    is_warm = request is not None
                    if request is None:
                        await waiting.ready(responder)
                        break
                    if pending := self._call(*request):
                        self._start_task(loop, pending)
                else:
                    await asyncio.sleep(0)

    def _has_answered(self) -> bool:
        return all(task.done() for task in self._tasks)

    def _start_task(self, loop: Loop, pending: Pending) -> None:
        self._tasks.add(task := contextvars.Context().run(loop.create_task, self._answer(pending)))
        task.add_done_callback(functools.partial(self._end_task, pending))

    async def _answer(self, pending: Pending) -> None:
        try:
            pending.ticket.reply(self._broker, self._codec.encode(await pending.awaitable))
        except Exception as exception:
            self._fail(pending.ticket, exception)

    def _end_task(self, pending: Pending, task: asyncio.Task[None]) -> None:
        if task.cancelled() or task.exception() is not None:
            pending.ticket.fail("the handler was cancelled")
            # It may have been cancelled before its first step.
            if inspect.iscoroutine(pending.awaitable):
                pending.awaitable.close()
        self._tasks.discard(task)
        self._broker._calls += 1
        self._note_end()

    async def __aenter__(self) -> Self:
        try:
            await self.aflush()
        except BaseException:
            self.close(wait=False)
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<libpubsub.Service {self._channel!r}{' closed' if self._closed else ''}>"


def _wait_among_greenlets(
    green: libraries.Library, responder: _native.Responder
) -> tuple[_native.Ticket, Message[Any]]:
    """It lets the others run first, so that a flood of requests starves nobody."""
    green.sleep(0)
    while (request := responder.take()) is None:
        waiting.HubWaiters.current().wait(green, responder)
    return request


def finish(services: Iterable[Service], deadline: float) -> None:
    """Wait until closed services have answered what they began, as far as they can while the caller waits."""
    if sys.is_finalizing() or process.holds_lock():
        return
    me, here = caller(), asyncio._get_running_loop()

    def is_idle(service: Service) -> bool:
        if me in service._takers:
            return True
        loops = {task.get_loop() for task in service._tasks.copy()}
        can_go_on = any(loop is not here and loop.is_running() for loop in loops)
        return not can_go_on and not any(here is None or type(each) is tuple for each in service._takers.copy())

    waiting.until(lambda: all(map(is_idle, services)), deadline)


def _at_exit() -> None:
    for service in (services := list(_live)):
        service.close(wait=False)
    finish(services, time.monotonic() + _native.CLOSE_TIMEOUT)


def _after_fork() -> None:
    """The requests that have begun are the parent's to answer."""
    for service in list(_live):
        service._responder.stop()
        service._takers, service._tasks, service._follower = set(), set(), None
        service._note_end()


process.at_exit.append(_at_exit)
process.after_fork.append(_after_fork)
