"""A broker served over Redis's protocol."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from . import _native
from ._resource import Resource

if TYPE_CHECKING:
    from ._broker import Broker


class ServerTotals(NamedTuple):
    """A server's counts: connections open now, and those accepted, refused and cut off for falling behind so far."""

    connections: int
    accepted: int
    refused: int
    overflowed: int


class Server(Resource):
    """Serves until it is closed, or its Broker is closed or collected. Made by Broker.listen."""

    def __init__(self, broker: Broker, server: _native.Server) -> None:
        self._broker = broker
        self._server = server
        self._port = server.port()

    @property
    def port(self) -> int | None:
        """The TCP port, or None on a Unix socket."""
        return self._port

    @property
    def closed(self) -> bool:
        """Whether it, or its broker, has been closed."""
        return self not in self._broker._servers

    def totals(self) -> ServerTotals:
        """Its counts of connections."""
        return ServerTotals(*self._server.totals())

    def close(self) -> None:
        """Close every connection. When this returns, the address is free."""
        self._server.close()
        self._broker._servers.discard(self)

    def __del__(self) -> None:
        self._server.close()

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"port={self._port} connections={self.totals().connections}"
        return f"<libpubsub.Server {state}>"
