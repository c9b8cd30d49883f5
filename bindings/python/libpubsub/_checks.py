"""Checks of arguments, whose errors name the argument."""

import inspect
import math
import operator
import os
import sys
from numbers import Real
from typing import Any

Name = str | bytes


def wrong_type(what: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{what} must be {expected}, not {type(value).__name__}")


def function(what: str, value: object) -> None:
    if not callable(value):
        raise wrong_type(what, "callable", value)


def hook(what: str, value: object) -> object:
    if value is not None:
        function(what, value)
    if inspect.iscoroutinefunction(value):
        raise TypeError(f"{what} must not be async: it may be called where no event loop runs")
    return value


def on_error(what: str, value: object) -> None:
    if not isinstance(value, str):
        hook(what, value)
    elif value != "raise":
        raise TypeError(f'{what} must be callable, "raise" or None, not {value!r}')


def text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong_type(what, "a str", value)
    return value


def name(what: str, value: object) -> str:
    """A channel, as messages spell it."""
    if not isinstance(value, (str, bytes)):
        raise wrong_type(what, "str or bytes", value)
    return (value if isinstance(value, bytes) else value.encode(errors="surrogateescape")).decode(
        errors="surrogateescape"
    )


def group(what: str, value: object) -> bytes | None:
    return None if value is None else name(what, value).encode(errors="surrogateescape")


def optional_text(what: str, value: object) -> str | None:
    return None if value is None else text(what, value)


def is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def after_fork(what: str, value: object) -> object:
    if value not in (None, "rejoin", "close"):
        raise ValueError(f"{what} must be 'rejoin', 'close' or None, not {value!r}")
    return value


def path(what: str, value: object) -> str | None:
    if not isinstance(value, (str, os.PathLike, type(None))):
        raise wrong_type(what, "a path or None", value)
    return None if value is None else os.fsdecode(value)


def password(what: str, value: object) -> bytes | None:
    if not isinstance(value, (str, bytes, type(None))):
        raise wrong_type(what, "str or bytes", value)
    encoded = value.encode(errors="surrogateescape") if isinstance(value, str) else value
    if encoded is not None and not 0 < len(encoded) <= 4096:
        raise ValueError(f"{what} must have 1 to 4,096 bytes")
    return encoded


def flag(what: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(what, "a bool", value)
    return value


def integer(what: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise wrong_type(what, "an int", value)
    return operator.index(value)


def size(what: str, value: object, least: int = 0) -> int:
    number = value if type(value) is int else integer(what, value)
    if number < least:
        raise ValueError(f"{what} must be at least {least}, not {number}")
    return number if number < sys.maxsize else sys.maxsize


def count(what: str, value: object) -> int:
    return size(what, value, 1)


def optional_count(what: str, value: object) -> int | None:
    return None if value is None else count(what, value)


def seconds(what: str, value: float | None) -> float:
    """None is for ever."""
    if value is None:
        return math.inf
    if not isinstance(value, (float, int, Real)):
        raise wrong_type(what, "a number of seconds or None", value)
    if not value >= 0:
        raise ValueError(f"{what} must be 0 or more, not {value}")
    return float(value) if value < sys.maxsize else math.inf


def period(what: str, value: float | None) -> float:
    if (checked := seconds(what, value)) < 1e-9:
        raise ValueError(f"{what} must be more than 0")
    return checked
