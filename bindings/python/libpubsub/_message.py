"""The methods of Message that need no speed. The class itself is native."""

from types import GenericAlias
from typing import Any

from . import _native
from ._native import Message

__all__ = ["Message"]


class _Methods:
    __match_args__ = ("channel", "data", "pattern")
    __class_getitem__: Any = classmethod(GenericAlias)

    def __new__(cls, channel: str, data: bytes | str, pattern: str | None = None) -> Any:
        return _native.new_message(channel, data, pattern)

    def __getnewargs__(self: Any) -> tuple[object, ...]:
        return self.channel, self.data, self.pattern

    def __eq__(self, other: object, /) -> bool:
        return self.__getnewargs__() == other.__getnewargs__() if isinstance(other, Message) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.__getnewargs__())

    def __repr__(self) -> str:
        return "Message(channel={!r}, data={!r}, pattern={!r})".format(*self.__getnewargs__())


for _name in ("match_args", "class_getitem", "new", "getnewargs", "eq", "hash", "repr"):
    setattr(Message, f"__{_name}__", vars(_Methods)[f"__{_name}__"])
