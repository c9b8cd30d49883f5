"""What callback clients and mailboxes have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from . import _checks, _native
from ._resource import Resource
from ._runtime import waiting

if TYPE_CHECKING:
    from ._broker import Broker


class Subscriber(_native.BaseSubscriber, Resource):
    """A set of subscriptions. The calls that change it return how many channels and patterns it then has."""

    _broker: Broker
    _on_gap: Callable[[int | None], object] | None
    _closed = False

    @property
    def broker(self) -> Broker:
        """The broker that it was made through."""
        return self._broker

    @property
    def closed(self) -> bool:
        """Whether it, or its broker, has been closed."""
        return self._closed

    def flush(self, timeout: float | None = 10.0) -> None:
        """Wait until its subscriptions hold for publishers everywhere. Nobody's lost publishes make this fail."""
        waiting.answer_of(_native.Answer.to_flush_client(self, _checks.seconds("timeout", timeout)))

    async def aflush(self, timeout: float | None = 10.0) -> None:
        """As flush, on an event loop."""
        await waiting.answered(_native.Answer.to_flush_client(self, _checks.seconds("timeout", timeout)))

    def _gap(self, missed: int | None) -> None:
        try:
            if self._on_gap is not None:
                self._on_gap(missed)
        except BaseException as exception:
            self._broker._reporter.report_unless_stop(exception, None)

    def _describe(self) -> str:
        if self._closed:
            return "closed"
        kinds = {"channels": self.channels(), "patterns": self.patterns(), "path_patterns": self.path_patterns()}
        held = [f"{kind}={sorted(names) if len(names) <= 4 else len(names)}" for kind, names in kinds.items() if names]
        return " ".join(held) or "unsubscribed"
