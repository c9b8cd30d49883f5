"""Checks of arguments, whose errors name the argument."""

import math
import operator
import sys
from numbers import Real
from typing import Any, Literal

Name = str | bytes
Overflow = Literal["disconnect", "drop_oldest", "drop_newest", "block"]
Bounds = tuple[int, int, str, float]

MAX_BYTES = 32 << 20


def wrong_type(what: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{what} must be {expected}, not {type(value).__name__}")


def function(what: str, value: object, *, optional: bool = False) -> None:
    if not callable(value) and not (optional and value is None):
        raise wrong_type(what, "callable", value)


def flag(what: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(what, "a bool", value)
    return value


def integer(what: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise wrong_type(what, "an int", value)
    return operator.index(value)


def count(what: str, value: object) -> int:
    number = integer(what, value)
    if number < 1:
        raise ValueError(f"{what} must be at least 1, not {number}")
    return min(number, sys.maxsize)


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


def bounds(max_messages: int | None, max_bytes: int, overflow: Overflow, block_timeout: float | None) -> Bounds:
    if not isinstance(overflow, str):
        raise wrong_type("overflow", "a str", overflow)
    most = 0 if max_messages is None else count("max_messages", max_messages)
    return most, count("max_bytes", max_bytes), overflow, seconds("block_timeout", block_timeout)
