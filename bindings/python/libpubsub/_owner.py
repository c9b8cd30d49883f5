"""The part of a Broker that its clients, mailboxes, servers and delivery thread know."""

from __future__ import annotations

import asyncio
import itertools
import weakref
from collections.abc import Callable
from typing import Any, Literal, Protocol

from . import _native, _process
from ._link import Link
from ._message import Message
from ._process import logger

ErrorHook = Callable[[BaseException, Message[Any] | None], object]
OnError = ErrorHook | Literal["raise"] | None
StatusHook = Callable[[Literal["connected", "disconnected"], str], object]


class OwnedClient(Protocol):
    _callback: Callable[[], object]

    def _is_idle(self) -> bool: ...
    def close(self, *, wait: bool = True) -> None: ...


class OwnedMailbox(Protocol):
    _blocks: bool

    def close(self) -> None: ...


class OwnedServer(Protocol):
    def close(self) -> None: ...


# The open clients of brokers that others can publish to, which must not be collected.
pinned: set[OwnedClient] = set()


_keys = itertools.count()
_by_key: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()


class Owner(_native.BaseBroker):
    """Holds the hooks, and all that was made through one handle."""

    _link: Link | None = None
    _on_status: StatusHook | None = None
    _is_closed = False
    # The loop that is inside `async with`.
    _loop: asyncio.AbstractEventLoop | None = None
    # The messages that were dropped while they waited for a task's place, which the core does not count.
    _dropped = 0
    # With on_error="raise", the first failure that no publish could raise.
    _kept: BaseException | None = None

    def _own(self, handle: _native.Handle, on_error: OnError) -> None:
        self._handle = handle
        self._id = handle.id()
        self._on_error = on_error
        self._key = next(_keys)
        _by_key[self._key] = self
        self._clients: dict[OwnedClient, None] = {}
        self._mailboxes: weakref.WeakSet[OwnedMailbox] = weakref.WeakSet()
        self._servers: set[OwnedServer] = set()

    def _forget(self, client: OwnedClient) -> None:
        with _process.lock():
            self._clients.pop(client, None)
            pinned.discard(client)

    def _close_owned_at_once(self, *, at_exit: bool = False) -> list[OwnedClient]:
        """Close the mailboxes and the clients, and return the clients, whose callbacks may still be running.

        At exit, a mailbox stays open unless it could keep a native publisher waiting.
        """
        with _process.lock():
            clients, mailboxes = list(self._clients), list(self._mailboxes)
        for mailbox in mailboxes:
            if mailbox._blocks or not at_exit:
                mailbox.close()
        for client in clients:
            client.close(wait=False)
        return clients

    def _close_owned(self, *, wait: bool, at_exit: bool = False) -> None:
        try:
            for client in self._close_owned_at_once(at_exit=at_exit):
                client.close(wait=wait)
        finally:
            for server in self._servers.copy():
                server.close()

    def _after_fork(self) -> bool:
        """Return whether others can publish to this, the child's, copy."""
        return False

    def _hear(self, news: Exception | tuple[Any, Any]) -> None:
        if isinstance(news, Exception):
            self._report(news, None)
        elif isinstance(news[1], Exception):
            if news[0] == self._key:
                self._report_loss(news[1], again=False)
        elif self._on_status is not None:
            try:
                self._on_status(*news)
            except BaseException as exception:
                if _process.is_for_the_publisher(exception):
                    raise
                self._report(exception, None)

    def _failed(self, exception: BaseException, message: Message[Any] | None) -> None:
        """A callback has raised. What this raises, publish does once the fan-out is over."""
        if _process.is_for_the_publisher(exception) or (self._on_error == "raise" and _process.has_publisher()):
            raise exception
        self._report(exception, message)

    def _raise_kept(self) -> None:
        kept, self._kept = self._kept, None
        if kept is not None:
            raise kept

    def _report_loss(self, loss: Exception, *, again: bool) -> None:
        """With no hook, only the first report of a run of drops is logged."""
        if self._on_error is not None:
            self._report(loss, None)
        elif not again:
            logger.warning("%s", loss)

    def _report(self, exception: BaseException, message: Message[Any] | None) -> None:
        if self._on_error == "raise":
            if self._kept is None:
                self._kept = exception
                return
        elif self._on_error is not None:
            try:
                self._on_error(exception, message)
                return
            except BaseException as failure:
                if _process.is_for_the_publisher(failure):
                    raise
                logger.exception("on_error failed")
        if message is None:
            logger.error("%s", exception, exc_info=exception if exception.__traceback__ else None)
        else:
            logger.error("a callback failed on channel %.200r", message.channel, exc_info=exception)


def _report_cut_off(key: int, loss: Exception) -> None:
    if (owner := _by_key.get(key)) is not None:
        owner._report_loss(loss, again=False)


_native.set_reporter(_report_cut_off)
