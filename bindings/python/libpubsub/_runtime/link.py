"""A broker's connection to a server, as far as Python is concerned with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import _checks, _native, _options
from .._errors import ClosedError, Error, TimeoutError
from .._options import ConnectOptions
from . import process, waiting
from .credentials import CredentialsSource
from .process import logger
from .reporter import OnError, StatusHook


def ask_to_connect(
    url: str, on_error: OnError, on_status: StatusHook | None, options: ConnectOptions
) -> tuple[_native.Answer, dict[str, Any]]:
    _checks.on_error("on_error", on_error)
    _checks.hook("on_status", on_status)
    checked = _options.checked(ConnectOptions, options)
    url, function = _checks.text("url", url), checked.get("credentials")
    source = checked["credentials"] = None if function is None else CredentialsSource(function)
    added = {"credentials": source and source.questions, "program": process.program_name()}
    answer = _native.Answer.to_connect(url, checked | added)
    if source is not None:
        source.start()
    return answer, checked


class Link:
    """Belongs to a connected Broker, and sees that no loss of its pending publishes at exit is silent."""

    def __init__(self, handle: _native.Handle, close_timeout: float) -> None:
        self._handle = handle
        self._close_timeout = close_timeout

    def may_wait(self) -> bool:
        """Whether closing the handle may have to wait for the server."""
        try:
            return self._handle.pending() > 0
        except ClosedError:
            return False

    def start_last_flush(self, report: Callable[[BaseException, None], None]) -> Callable[[], None]:
        """For exit. It returns the wait, so that several links can share the time. Later publishes still work."""
        try:
            answer = _native.Answer.when_idle(self._handle, self._close_timeout) if self.may_wait() else None
        except ClosedError:
            answer = None

        def wait() -> None:
            try:
                if answer is not None:
                    waiting.answer_of(answer)
            except Error as error:
                self._give_up()
                report(TimeoutError(f"at exit, publishes were still not acknowledged: {error}"), None)

        return wait

    def _give_up(self) -> None:
        """Whoever made the broker may outlive the interpreter, and must still be able to close it."""


class OwnLink(Link):
    """That of the Broker that connected, which also hears what the link reports."""

    def __init__(self, handle: _native.Handle, close_timeout: float, backlog: _native.Backlog) -> None:
        super().__init__(handle, close_timeout)
        self._backlog = backlog

    def _give_up(self) -> None:
        # Closing would wait as long again, and report the same loss.
        self._handle.abandon()

    def __del__(self) -> None:
        self._handle.close()
        while (news := self._backlog.take_news()) is not None:
            if isinstance(news, Exception):
                logger.error("%s", news)
