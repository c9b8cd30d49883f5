"""Making a request, from a thread, a greenlet or an event loop. The core keeps its time."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, cast

from .. import _checks, _native
from .._checks import Name
from .._errors import Error
from .._green import libraries
from .._message import Message
from .._runtime import waiting
from .linger import MOMENT

if TYPE_CHECKING:
    from .._broker import Broker
    from .._loan import Payload

Outcome = tuple[list[Message[bytes]], Error | None]

_data_of = attrgetter("data")


def ask(broker: Broker, channel: Name, data: Payload, timeout: float | None, *, everybody: bool) -> Outcome:
    timeout = _checks.seconds("timeout", timeout)
    if (green := libraries.for_waiting()) is None:
        return _native.ask(broker, broker._handle, channel, data, everybody, timeout)
    requester, number, answer = _start(broker, channel, data, timeout, everybody)
    try:
        while (outcome := _outcome(requester, answer)) is None:
            waiting.HubWaiters.current().wait(green, answer, other=requester)
    except BaseException:
        requester.cancel(number)
        raise
    return outcome


async def aask(broker: Broker, channel: Name, data: Payload, timeout: float | None, *, everybody: bool) -> Outcome:
    waiting.running_loop()
    requester, number, answer = _start(broker, channel, data, _checks.seconds("timeout", timeout), everybody)
    try:
        # The loop always turns here, so that a loop of requests starves nobody.
        if await (linger := broker._roles.linger).is_due():
            linger.note(requester.linger(number, MOMENT))
        while (outcome := _outcome(requester, answer)) is None:
            await waiting.ready(answer, other=requester)
    except BaseException:
        requester.cancel(number)
        raise
    return outcome


def _start(
    broker: Broker, channel: Name, data: Payload, timeout: float, everybody: bool
) -> tuple[_native.Requester, int, _native.Answer]:
    requester = broker._roles.requester(broker)
    while (started := requester.start(broker, channel, data, everybody, timeout)) is None:
        requester = broker._roles.requester(broker, spent=requester)
    return requester, *started


def _outcome(requester: _native.Requester, answer: _native.Answer) -> Outcome | None:
    requester.settle()
    return cast("Outcome | None", answer.poll())


def payloads(outcome: Outcome) -> list[bytes]:
    return results(outcome, _data_of)


def results(outcome: Outcome, value_of: Callable[[Message[bytes]], Any]) -> list[Any]:
    """The replies' values. If there was a failure it is raised, and has them."""
    values = list(map(value_of, outcome[0]))
    if outcome[1] is not None:
        outcome[1].replies = values
        raise outcome[1]
    return values
