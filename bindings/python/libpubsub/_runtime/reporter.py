"""Telling a Broker's hooks, or else the logger, of failures, losses and changes of status."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from .._errors import HeldUpError
from .._message import Message
from . import process
from .process import logger

ErrorHook = Callable[[BaseException, Message[Any] | None], object]
OnError = ErrorHook | Literal["raise"] | None
StatusHook = Callable[[Literal["connected", "disconnected"], str], object]


class Reporter:
    def __init__(self, on_error: OnError) -> None:
        self.on_error = on_error
        self.on_status: StatusHook | None = None
        self.key = process.register(self)
        # With on_error="raise", the first failure that no publish could raise.
        self._kept: BaseException | None = None

    def hear(self, loss: Exception) -> None:
        """With no hook a loss is a warning. A publish that is held up has not failed, so "raise" only logs that."""
        if self.on_error is None or (self.on_error == "raise" and isinstance(loss, HeldUpError)):
            logger.warning("%s", loss)
        else:
            self.report(loss, None)

    def hear_link(self, news: Exception | tuple[Any, Any]) -> None:
        if isinstance(news, Exception):
            self.report(news, None)
        elif self.on_status is not None:
            try:
                self.on_status(*news)
            except BaseException as exception:
                self.report_unless_stop(exception, None)

    def report_unless_stop(self, exception: BaseException, message: Message[Any] | None) -> None:
        if process.is_for_the_publisher(exception):
            raise exception
        self.report(exception, message)

    def failed(self, exception: BaseException, message: Message[Any] | None) -> None:
        """A callback has raised. What this raises, publish does once the fan-out is over."""
        if process.is_for_the_publisher(exception) or (self.on_error == "raise" and process.has_publisher()):
            raise exception
        self.report(exception, message)

    def raise_kept(self) -> None:
        kept, self._kept = self._kept, None
        if kept is not None:
            raise kept

    def report(self, exception: BaseException, message: Message[Any] | None) -> None:
        if self.on_error == "raise":
            if self._kept is None:
                self._kept = exception
                return
        elif self.on_error is not None:
            try:
                self.on_error(exception, message)
                return
            except BaseException as failure:
                if process.is_for_the_publisher(failure):
                    raise
                logger.exception("on_error failed")
        if message is None:
            logger.error("%s", exception, exc_info=exception if exception.__traceback__ else None)
        else:
            logger.error("a callback failed on channel %.200r", message.channel, exc_info=exception)
