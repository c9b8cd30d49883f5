"""Waiting until a Broker's handlers are done with what has been published, for drain, close and exit."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from . import _native
from ._aio import tasks
from ._errors import ClosedError, Error, TimeoutError
from ._green.callers import caller
from ._runtime import waiting

if TYPE_CHECKING:
    from ._broker import Broker
    from ._client import Client

# The tasks that are in drain, and so must not be waited for by it.
_draining: set[object] = set()


async def drain(broker: Broker, timeout: float) -> None:
    task, deadline = asyncio.current_task(waiting.running_loop()), time.monotonic() + timeout
    _draining.add(task)
    _native.note_progress()
    try:
        tasks.prune()
        while await _drain_once(broker, deadline):
            if time.monotonic() >= deadline:
                raise TimeoutError("the broker did not drain in time: messages keep arriving")
    finally:
        _draining.discard(task)


async def _drain_once(broker: Broker, deadline: float) -> bool:
    """Return whether any handler ran meanwhile, and so may have published."""
    delivery = broker._delivery
    before = broker._calls, delivery and delivery.batches
    if answer := _ask_for_own_messages(broker, deadline):
        await waiting.answered(answer)
    is_delivered = delivery.ask() if delivery else lambda: True
    is_followed = _ask_followers(broker, None)
    await asyncio.sleep(0)
    if not await waiting.auntil(lambda: is_delivered() and is_followed() and not _has_tasks(broker), deadline):
        cause = "its handlers still have tasks" if _has_tasks(broker) else "messages still wait for its callbacks"
        raise TimeoutError(f"the broker did not drain in time: {cause}")
    has_been_dealt = await _catch_up_with_dealer(broker, deadline)
    return has_been_dealt or before != (broker._calls, delivery and delivery.batches)


async def _catch_up_with_dealer(broker: Broker, deadline: float) -> bool:
    """On Redis, a group that is all in this broker has its messages at our dealer. Return whether it has dealt any."""
    last = [client for client in _members(broker, have_successors=False) if client._pump]
    if not last or not broker._is_connected_to_a_server():
        return False
    for client in last:
        # A subscription that fails is reported by other means.
        with contextlib.suppress(Error):
            await client.aflush(max(0, deadline - time.monotonic()))
    # A job that has begun is counted elsewhere, and may be the caller.
    return any(client.queued_messages and not client._jobs for client in last if not client.closed)


def _members(broker: Broker, *, have_successors: bool) -> list[Client]:
    """Its members whose work would go on without this Broker, or else the others."""
    members = [client for client in list(broker._clients) if client._is_member]
    counts = Counter(client._group for client in members)
    return [client for client in members if client._has_successor(counts[client._group]) == have_successors]


def wind_down(broker: Broker, left: list[Client], deadline: float) -> None:
    """What a close that waits does before it ends the subscriptions. left is what leave_groups returned."""
    while delivery := broker._delivery:
        before = broker._calls, delivery.batches
        _deliver_what_waits(broker, deadline)
        # One group's callback may have given work to the next.
        is_chain = len(_members(broker, have_successors=False)) > 1 and delivery.can_wait()
        if not is_chain or before == (broker._calls, delivery.batches) or time.monotonic() >= deadline:
            break
    _finish_jobs(broker, left, deadline)


def leave_groups(broker: Broker) -> list[Client]:
    """Close the members whose work others go on with, since their groups could keep them busy for ever."""
    for client in (leaving := _members(broker, have_successors=True)):
        broker._close_client(client)
    return leaving


def _finish_jobs(broker: Broker, left: list[Client], deadline: float) -> None:
    """Close every member, and wait for the jobs that have begun, which may yet publish their results."""
    delivery, here = broker._delivery, asyncio._get_running_loop()
    if delivery is None or not delivery.can_wait():
        return
    for client in (members := [client for client in list(broker._clients) if client._is_member]):
        broker._close_client(client)

    def is_idle(client: Client) -> bool:
        loops = (job.loop for job in client._jobs.copy())
        is_over = client._is_idle() or caller() in client._running
        return is_over and not any(loop is not here and loop and loop.is_running() for loop in loops)

    waiting.until(lambda: all(map(is_idle, left + members)), deadline)


def _ask_followers(broker: Broker, blocked: object) -> Callable[[], bool]:
    """In an outage the handlers of streams have nothing to read, and so are not waited for."""
    try:
        return (lambda: True) if broker.status == "disconnected" else broker._followers.ask(blocked, _draining)
    except ClosedError:
        return lambda: True


def _has_tasks(broker: Broker) -> bool:
    is_due = (client._pump and client._pump.has_turn_due() for client in list(broker._clients))
    if broker._roles.has_tasks(_draining):
        return True
    return tasks.any_running(broker, _draining) or any(is_due) or tasks.any_running(broker, _draining)


def _ask_for_own_messages(broker: Broker, deadline: float) -> _native.Answer | None:
    """A server may acknowledge a publish before it sends the message back, so that takes a further round trip."""
    is_owed = broker._clients and broker._is_connected_to_a_server() and broker.totals().published
    return broker._when_idle(deadline) if is_owed or (not broker._is_closed and broker._handle.pending()) else None


def _deliver_what_waits(broker: Broker, deadline: float) -> None:
    """Wait for the backlog and for other threads' loops, and make the plain calls that wait for this thread's."""
    delivery, here = broker._delivery, asyncio._get_running_loop()
    if delivery is None or not delivery.can_wait():
        return
    waiting.until(_ask_followers(broker, here), deadline)
    if not broker._clients:
        return
    if broker._is_connected_to_a_server():
        with contextlib.suppress(Error):
            if answer := _ask_for_own_messages(broker, deadline):
                waiting.answer_of(answer)
    is_delivered = delivery.ask()

    def is_over() -> bool:
        is_late = not is_delivered()
        for job in tasks.of(broker):
            if job.loop is here and here and type(job) is tasks.PlainJob and job in job.client._waiting:
                job.start()
        return not [client for client in list(broker._clients) if not client._deliver_here(deadline)] and not is_late

    waiting.until(is_over, deadline)
