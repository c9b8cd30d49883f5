"""What every benchmark shares: choosing figures, timing two sides fairly, and printing the result."""

import gc
import sys
from collections.abc import Callable

PAYLOAD = bytes(64)

# Does its work, checks it, and returns the nanoseconds that one operation took.
Side = Callable[[], float]


def wanted(figure: str) -> bool:
    return len(sys.argv) == 1 or figure.startswith(tuple(sys.argv[1:]))


def require(condition: bool, what: str) -> None:
    """A figure whose work went wrong is never printed."""
    if not condition:
        raise RuntimeError(f"the benchmark's work went wrong: {what}")


def report(figure: str, what: str, ours: str, peer: str, theirs: str, ratio: float, target: str) -> None:
    print(figure, what, ours, peer, theirs, f"{ratio:.4f}", target, sep="\t", flush=True)


def compare(figure: str, what: str, ours: Side, peer: str, theirs: Side, target: str, pairs: int = 9) -> None:
    """Warm both sides up, and report the pair whose ratio is the median. The sides take turns to go first."""
    if not wanted(figure):
        return
    timings = []
    for turn in range(pairs + 1):
        gc.collect()
        costs = {side: side() for side in ((ours, theirs) if turn % 2 else (theirs, ours))}
        timings.append((costs[theirs] / costs[ours], costs[ours], costs[theirs]))
    ratio, our_cost, their_cost = sorted(timings[1:])[pairs // 2]
    report(figure, what, f"{our_cost:,.0f} ns", peer, f"{their_cost:,.0f} ns", ratio, target)
