"""A reader of a stream that calls a handler.

Invariant: one party at a time delivers for it. That is a task, if it was made on an event loop or its handler has
returned an awaitable, and otherwise whoever drains the broker's backlog.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from .. import _checks, _native
from .._aio import main_loop
from .._errors import ClosedError, Error, ForkedError, NoEventLoopError
from .._green.callers import Caller, caller, can_run
from .._resource import Resource
from .._runtime import process, waiting
from .mailbox import IN_A_ROW, Event, StreamMailbox

if TYPE_CHECKING:
    pass

# What a handler returned, and the payload that it was called for.
Pending = tuple[Awaitable[object], bytes]

# Each receives whether or not the program keeps it or its broker.
_open: set[StreamSubscription] = set()

# Who is calling a handler of any stream.
_callers: list[Caller] = []


class StreamSubscription(Resource):
    """Calls a stream's handler until it is closed, whether or not it is kept. Made by Stream.subscribe."""

    def __init__(self, mailbox: StreamMailbox[Any], handler: Callable[[str, Any], object]) -> None:
        self._mailbox, self._handler, self._broker = mailbox, handler, mailbox.stream.broker
        self._loop = asyncio._get_running_loop()
        self._task: asyncio.Task[None] | None = None
        self._is_with_drainer = False
        # The newest mark of its reader's that somebody waits for, and the newest that the handler is done with.
        self._marked = self._passed = 0
        # Who is calling the handler.
        self._caller: Caller | None = None
        with process.lock():
            delivery = self._broker._open_delivery()
            self._turns = delivery.turns
            self._broker._followers.add_subscription(self)
            _open.add(self)
        delivery.start()
        if self._loop is None:
            self._ask_for_a_turn()
        else:
            self._start_task(self._loop, None)

    @property
    def closed(self) -> bool:
        """Whether it, or its broker, has been closed."""
        return self._mailbox.closed

    @property
    def _is_following(self) -> bool:
        """In a forked child it is not, until that rejoins."""
        return not self._mailbox._closed and not self._mailbox._reader.is_inherited

    def flush(self) -> None:
        """As StreamMailbox.flush."""
        self._mailbox.flush()

    async def aflush(self) -> None:
        """As flush, on an event loop."""
        await self._mailbox.aflush()

    def close(self, *, wait: bool = True) -> None:
        """Stop calling the handler. What it has not been given stays in the stream.

        Unless wait is False, or a handler is the caller, this also waits until the handler is running on no other
        thread or greenlet. It neither waits for an awaitable that has started, nor cancels it.
        """
        wait = _checks.flag("wait", wait)
        self._mailbox.close()
        _open.discard(self)
        _native.note_progress()
        if wait and _may_wait():
            waiting.until(lambda: (other := self._caller) is None or not can_run(other))

    def _ask(self, blocked: object, ignored: set[object]) -> Callable[[], bool]:
        """Return what says whether the handler is done with all that has been published, or cannot get there.

        blocked is an event loop that stands still meanwhile, or None. ignored are the tasks that wait too.
        """
        # This comes first, since the mark wakes whoever delivers.
        with process.lock():
            self._marked += 1
            mark = self._mailbox._reader.mark()

        def can_go_on() -> bool:
            if not self._is_following or self._task in ignored:
                return False
            loop = self._loop
            return self._is_with_drainer or (loop is not None and loop is not blocked and loop.is_running())

        return lambda: self._passed >= mark or not can_go_on()

    def _note_marks(self) -> None:
        """No call of the handler is under way."""
        if self._marked > self._passed and (passed := self._mailbox._reader.passed_mark()) > self._passed:
            self._passed = passed
            _native.note_progress()

    def _deliver(self) -> Pending | None:
        """Call the handler for some of what is there, and stop at the first call that must be awaited."""
        _callers.append(me := caller())
        self._caller = me
        try:
            for _ in range(IN_A_ROW):
                self._note_marks()
                if (event := self._take()) is None:
                    self._note_marks()
                    break
                self._broker._calls += 1
                if (result := contextvars.Context().run(self._call, event)) is not None and inspect.isawaitable(result):
                    return result, event[1]
            return None
        finally:
            self._caller = None
            _callers.remove(me)
            if not self._is_following:
                _native.note_progress()

    def _take(self) -> Event | None:
        try:
            return self._mailbox._reader.take()
        except ClosedError:
            self.close(wait=False)
        except ForkedError:
            pass
        except Error as error:
            self._broker._reporter.report(error, None)
        return None

    def _call(self, event: Event) -> object:
        try:
            return self._handler(*entry) if (entry := self._mailbox._entry(event)) else None
        except BaseException as exception:
            if isinstance(exception, (KeyboardInterrupt, SystemExit)) and process.has_publisher():
                raise
            self._broker._reporter.report(exception, None if event[0] is None else self._mailbox._message(event[1]))
            return None

    # With the backlog's drainer

    def _ask_for_a_turn(self) -> None:
        if self._is_following:
            self._is_with_drainer = True
            self._turns.ask(self._mailbox._reader, self)

    def _take_turn(self) -> None:
        pending = None
        try:
            pending = self._deliver()
        finally:
            if pending is None:
                self._ask_for_a_turn()
        if pending is None:
            return
        own = self._loop if self._loop is not None and self._loop.is_running() else None
        self._loop, self._is_with_drainer = own or self._broker._loop or main_loop.find(), False
        _native.note_progress()
        if self._loop is not None:
            self._hand_over(self._loop, pending)
        else:
            main_loop.when_running(lambda loop: self._hand_over(loop, pending))

    def _hand_over(self, loop: asyncio.AbstractEventLoop | None, pending: Pending) -> None:
        if loop is not None:
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(self._start_task, loop, pending)
                return
        _discard(pending)
        if not self.closed:
            text = f"a handler of the stream {self._mailbox.stream.name!r} returned an awaitable, but no loop runs"
            self._broker._reporter.report(NoEventLoopError(text), self._mailbox._message(pending[1]))
        self._ask_for_a_turn()

    # On an event loop

    def _start_task(self, loop: asyncio.AbstractEventLoop, pending: Pending | None) -> None:
        def end(_: object) -> None:
            # A loop that shuts down cancels its tasks. The drainer takes over, as it does for a client.
            self._task = None
            _discard(pending)
            self._ask_for_a_turn()

        self._loop = loop
        self._task = contextvars.Context().run(loop.create_task, self._follow(pending))
        self._task.add_done_callback(end)

    async def _follow(self, pending: Pending | None) -> None:
        in_a_row = 0
        while self._is_following:
            if (pending := pending or self._deliver()) is None:
                await waiting.ready(self._mailbox._reader)
                continue
            try:
                await pending[0]
            except Exception as exception:
                self._broker._reporter.report(exception, self._mailbox._message(pending[1]))
            pending, in_a_row = None, (in_a_row + 1) % IN_A_ROW
            if not in_a_row:
                await asyncio.sleep(0)

    def _rejoin(self) -> None:
        if self._mailbox._rejoin():
            self._loop, self._task, self._marked, self._passed = None, None, 0, 0
            self._ask_for_a_turn()

    def __repr__(self) -> str:
        return f"<libpubsub.StreamSubscription {self._mailbox.stream.name!r}{' closed' if self.closed else ''}>"


def _discard(pending: Pending | None) -> None:
    if pending is not None and inspect.iscoroutine(pending[0]):
        pending[0].close()


def _may_wait() -> bool:
    """A callback must not, since the handler may be closing that callback's own client."""
    return not (sys.is_finalizing() or process.holds_lock() or _native.in_callback() or caller() in _callers)
