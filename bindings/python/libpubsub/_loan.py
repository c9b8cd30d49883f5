"""Loans, and the payloads that are joined in one. The class itself is native."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from . import _checks, _native
from ._native import Loan as Loan

if TYPE_CHECKING:
    from typing_extensions import Buffer

    # What can be published. The parts of a list are joined.
    Payload = str | Buffer | list[Any]


def joined(handle: _native.Handle, parts: list[Any]) -> bytes | Loan:
    """Copy the parts, once. Large ones go straight to where their readers will find them."""
    if set(map(type, parts)) == {bytes} and sum(map(len, parts)) <= _native.LARGE:
        return b"".join(parts)
    views = [_native.view_of(part) for part in parts]
    if (size := sum(view.nbytes for view in views)) <= _native.LARGE:
        return b"".join(map(bytes, views))
    rest = memoryview(loan := handle.loan(size))
    for view in filter(None, (view.cast("B") if view.c_contiguous and view.nbytes else bytes(view) for view in views)):
        rest[: len(view)] = view
        rest = rest[len(view) :]
    return loan


def truncate(self: Loan, size: int) -> None:
    """Leave only the first size bytes to be published."""
    _native.truncate_loan(self, _checks.size("size", size))


Loan.truncate = truncate  # type: ignore[method-assign]
