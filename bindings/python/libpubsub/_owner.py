"""The part of a Broker that its clients, mailboxes, servers and delivery thread know."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Literal, Protocol

from . import _native, _process
from ._link import Link
from ._message import Message
from ._process import logger

ErrorHook = Callable[[BaseException, Message[Any] | None], object]
StatusHook = Callable[[Literal["connected", "disconnected"], str], object]


class OwnedClient(Protocol):
    def close(self, *, wait: bool = True) -> None: ...


class OwnedMailbox(Protocol):
    _blocks: bool

    def close(self) -> None: ...


class OwnedServer(Protocol):
    def close(self) -> None: ...


# The open clients of brokers that others can publish to, which must not be collected.
pinned: set[OwnedClient] = set()


class Owner(_native.BaseBroker):
    """Holds the hooks, and all that was made through one handle."""

    _link: Link | None = None
    _on_status: StatusHook | None = None

    def _own(self, handle: _native.Handle, on_error: ErrorHook | None) -> None:
        self._handle = handle
        self._on_error = on_error
        self._clients: dict[OwnedClient, None] = {}
        self._mailboxes: weakref.WeakSet[OwnedMailbox] = weakref.WeakSet()
        self._servers: set[OwnedServer] = set()

    def _forget(self, client: OwnedClient) -> None:
        with _process.lock():
            self._clients.pop(client, None)
            pinned.discard(client)

    def _close_owned(self, *, wait: bool, at_exit: bool = False) -> None:
        """At exit, a mailbox stays open unless it could keep a native publisher waiting."""
        with _process.lock():
            clients, mailboxes = list(self._clients), list(self._mailboxes)
        try:
            for mailbox in mailboxes:
                if mailbox._blocks or not at_exit:
                    mailbox.close()
            for client in clients:
                client.close(wait=False)
            for client in clients if wait else ():
                client.close()
        finally:
            for server in self._servers.copy():
                server.close()

    def _hear(self, news: Exception | tuple[Literal["connected", "disconnected"], str]) -> None:
        if isinstance(news, Exception):
            self._report(news, None)
        elif self._on_status is not None:
            try:
                self._on_status(*news)
            except BaseException as exception:
                self._failed(exception, None)

    def _failed(self, exception: BaseException, message: Message[Any] | None) -> None:
        """A callback or the status hook has raised."""
        if _process.is_for_the_publisher(exception):
            raise exception
        self._report(exception, message)

    def _report(self, exception: BaseException, message: Message[Any] | None) -> None:
        if self._on_error is not None:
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
