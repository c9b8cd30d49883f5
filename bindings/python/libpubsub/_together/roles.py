"""What one Broker does as a requester, a server and a visitor of rooms, which ends and rejoins with it."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from .. import _native
from .._runtime import process
from .._subscriber import Subscriber
from .linger import Linger
from .presence import Joined
from .service import Service

if TYPE_CHECKING:
    from .._broker import Broker

_asking: weakref.WeakSet[Roles] = weakref.WeakSet()


class Roles:
    def __init__(self) -> None:
        # The services that are open, or have requests to finish.
        self.services: set[Service] = set()
        self.entries: set[Joined[Any]] = set()
        self.watchers: weakref.WeakSet[Subscriber] = weakref.WeakSet()
        self.linger = Linger()
        self._requester: _native.Requester | None = None
        # In a forked child that has not rejoined, the services that are waiting for that.
        self._dormant: list[Service] = []

    def requester(self, broker: Broker, spent: _native.Requester | None = None) -> _native.Requester:
        if (requester := self._requester) is None or requester is spent:
            with process.lock():
                broker._open_delivery()
                if (requester := self._requester) is None or requester is spent:
                    requester = self._requester = _native.Requester(broker._handle)
                _asking.add(self)
        return requester

    def stop_serving(self) -> list[Service]:
        for service in (services := list(self.services)):
            service.close(wait=False)
        return services

    def off(self, handler: object) -> int:
        found = [service for service in list(self.services) if not service.closed and service._handler() == handler]
        for service in found:
            service.close()
        return len(found)

    def has_tasks(self, ignored: set[object]) -> bool:
        return any(service._has_tasks(ignored) for service in list(self.services))

    def close(self) -> None:
        self.stop_serving()
        for joined in list(self.entries):
            joined.leave()
        self.stop_asking()

    def stop_asking(self) -> None:
        requester, self._requester = self._requester, None
        if requester is not None:
            requester.close()

    def after_fork(self) -> bool:
        """Return whether the child has inherited a service or a watcher."""
        self._dormant = [service for service in self.services if not service.closed]
        return bool(self._dormant) or any(not watcher.closed for watcher in self.watchers)

    def rejoin(self) -> None:
        dormant, self._dormant = self._dormant, []
        for service in dormant:
            if not service.closed:
                service._reopen()

    def move_to_greenlets(self) -> None:
        """gevent has patched the process, so the handlers that threads ran belong on its hub."""
        for service in list(self.services):
            if not service.closed and service._follower is None and service not in self._dormant:
                service._reopen()


def _after_fork() -> None:
    """The replies that are on their way are the parent's."""
    for roles in list(_asking):
        roles.stop_asking()


process.after_fork.append(_after_fork)
