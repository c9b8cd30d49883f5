"""Draw the headline ratios of the benchmarks' output as an SVG bar chart."""

from __future__ import annotations

import argparse
import math
import sys
from html import escape
from pathlib import Path

from report import Figure, read

# Each is a speed-up over its peer.
HEADLINES = {
    "callback.one.boost": "C, one callback",
    "callback.hundred.boost": "C, 100 callbacks",
    "mailbox.throughput.single": "C, thread to thread",
    "bus.stream.1": "C, process to process",
    "python.one.pyee": "Python, one callback",
    "python.hundred": "Python, 100 callbacks",
    "python.threads": "Python, thread to thread",
    "python.async.burst": "Python, async for, in bursts",
    "python.async.single": "Python, async for, one at a time",
    "python.bus.pyzmq": "Python, process to process",
    "python.redis.publish": "Python, publishing to Redis",
    "node.emit.1": "Node, one listener",
    "node.patterns": "Node, patterns",
    "node.worker": "Node, worker to main thread",
    "node.bus": "Node, process to process",
    "node.redis.publish": "Node, publishing to Redis",
    "server.publish.1": "Listener, one subscriber",
}

WIDTH, ROW, TOP = 860, 26, 56
BARS_LEFT, BARS_RIGHT = 460, 810
INK, BAR, SLOWER = "#24292f", "#2f6fb3", "#c4562b"


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def chart(figures: list[Figure]) -> str:
    """The scale is logarithmic, and each bar starts at 1x, so a loss points left."""
    ratios = [figure.ratio for figure in figures]
    low, high = math.floor(math.log2(min(*ratios, 1))), math.ceil(math.log2(max(*ratios, 2)))
    bottom = TOP + ROW * len(figures)

    def x_of(ratio: float) -> float:
        return BARS_LEFT + (math.log2(ratio) - low) / (high - low) * (BARS_RIGHT - BARS_LEFT)

    parts = [text(16, 24, "libpubsub's speed as a multiple of a peer's, in the same run")]
    for tick in (2.0**power for power in range(low, high + 1)):
        colour = INK if tick == 1 else "#d0d7de"
        parts.append(f'<path d="M{x_of(tick):.0f} {TOP - 4}V{bottom}" stroke="{colour}"/>')
        parts.append(text(x_of(tick), TOP - 10, f"{tick:g}x", "middle"))
    for row, figure in enumerate(figures):
        y = TOP + ROW * row
        left, right = sorted((x_of(1), x_of(figure.ratio)))
        colour = BAR if figure.ratio >= 1 else SLOWER
        parts.append(f'<rect x="{left:.0f}" y="{y + 3}" width="{right - left:.0f}" height="18" fill="{colour}"/>')
        parts.append(text(16, y + 17, HEADLINES[figure.id]))
        parts.append(text(BARS_LEFT - 10, y + 17, figure.peer, "end"))
        parts.append(text(right + 6, y + 17, f"{figure.ratio:.1f}x"))
    size = f'width="{WIDTH}" height="{bottom + 12}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="{INK}">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="benchmark output")
    try:
        figures = {each.id: each for path in parser.parse_args().files for each in read(path)}
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    if missing := [name for name in HEADLINES if name not in figures]:
        sys.exit(f"not measured: {', '.join(missing)}. Run the whole of `make bench`.")
    print(chart([figures[name] for name in HEADLINES]))


if __name__ == "__main__":
    main()
