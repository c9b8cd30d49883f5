"""What callback clients and mailboxes have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

from . import _native
from ._checks import Name

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._broker import Broker


class Subscriber:
    """A set of subscriptions. The calls that change it return how many channels and patterns it then has."""

    _broker: Broker
    _member: _native.Member
    _closed = False

    def subscribe(self, channel: Name, /, *channels: Name) -> int:
        """Subscribe to channels. A publish that starts after this returns is received."""
        return self._member.subscribe("channel", (channel, *channels))

    def psubscribe(self, pattern: Name, /, *patterns: Name) -> int:
        """Subscribe to Redis patterns, such as `news.*` and `user:[0-9]`."""
        return self._member.subscribe("pattern", (pattern, *patterns))

    def path_subscribe(self, pattern: Name, /, *patterns: Name) -> int:
        """Subscribe to path patterns, such as `sensors/*/temp` and `logs/**/*.{err,warn}`."""
        return self._member.subscribe("path", (pattern, *patterns))

    def unsubscribe(self, *channels: Name) -> int:
        """Leave these channels, or with no names every channel."""
        return self._member.unsubscribe("channel", channels)

    def punsubscribe(self, *patterns: Name) -> int:
        """Leave these Redis patterns, or with no names every pattern of both kinds."""
        return self._member.unsubscribe("pattern", patterns)

    def path_unsubscribe(self, pattern: Name, /, *patterns: Name) -> int:
        """Leave these path patterns."""
        return self._member.unsubscribe("path", (pattern, *patterns))

    def channels(self) -> list[str]:
        """The channels that it is subscribed to, in no particular order."""
        return self._member.names("channel")

    def patterns(self) -> list[str]:
        """Its Redis patterns, in no particular order."""
        return self._member.names("pattern")

    def path_patterns(self) -> list[str]:
        """Its path patterns, in no particular order."""
        return self._member.names("path")

    @property
    def broker(self) -> Broker:
        """The broker that it was made through."""
        return self._broker

    @property
    def closed(self) -> bool:
        """Whether it, or that broker, has been closed."""
        return self._closed

    @property
    def dropped(self) -> int:
        """How many messages it has lost by falling behind."""
        return self._member.dropped()

    @property
    def queued_messages(self) -> int:
        """How many messages wait for it."""
        return self._member.queued()[0]

    @property
    def queued_bytes(self) -> int:
        """The size of the messages that wait for it, as max_bytes counts it."""
        return self._member.queued()[1]

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")

    def _describe(self) -> str:
        if self._closed:
            return "closed"
        kinds = {"channels": self.channels(), "patterns": self.patterns(), "path_patterns": self.path_patterns()}
        held = [f"{kind}={sorted(names) if len(names) <= 4 else len(names)}" for kind, names in kinds.items() if names]
        return " ".join(held) or "unsubscribed"
