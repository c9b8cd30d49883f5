"""Turn benchmark output into one Markdown table.

Each input line is one figure, in seven tab-separated fields: id, what is measured,
our figure, the peer's name, the peer's figure, their ratio, and the target for that
ratio (">=2.5", "<=4", or "-" for none).
"""

from __future__ import annotations

import argparse
import math
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

HEADINGS = ("Id", "Figure", "Ours", "Peer", "Ratio", "Target", "Result")
TARGET = re.compile(r"-|[<>]=\d+(\.\d+)?")


@dataclass(frozen=True)
class Figure:
    id: str
    what: str
    ours: str
    peer: str
    theirs: str
    ratio: float
    target: str

    @classmethod
    def parse(cls, line: str) -> Figure:
        fields = line.split("\t")
        if len(fields) != 7:
            raise ValueError(f"expected 7 tab-separated fields, found {len(fields)}")
        id_, what, ours, peer, theirs, ratio, target = fields
        if not math.isfinite(float(ratio)):
            raise ValueError(f"the ratio is {ratio}")
        if not TARGET.fullmatch(target):
            raise ValueError(f"the target is {target!r}, not >=N, <=N or -")
        return cls(id_, what, ours, peer, theirs, float(ratio), target)

    @property
    def result(self) -> str:
        if self.target == "-":
            return ""
        bound = float(self.target[2:])
        met = self.ratio >= bound if self.target[0] == ">" else self.ratio <= bound
        return "met" if met else "**missed**"

    def cells(self) -> tuple[str, ...]:
        ratio = f"{self.ratio:,.0f}" if self.ratio >= 100 else f"{self.ratio:.2f}"
        peer = f"{self.peer}: {self.theirs}"
        return (self.id, self.what, self.ours, peer, ratio, self.target, self.result)


def read(path: Path) -> Iterator[Figure]:
    for number, line in enumerate(path.read_text("utf-8").splitlines(), start=1):
        try:
            yield Figure.parse(line)
        except ValueError as error:
            raise ValueError(f"{path}:{number}: {error}") from None


def table(figures: Iterable[Figure]) -> str:
    rows = [list(HEADINGS)]
    rows += [[cell.replace("|", r"\|") for cell in each.cells()] for each in figures]
    widths = [max(len(row[column]) for row in rows) for column in range(len(HEADINGS))]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="benchmark output")
    try:
        figures = [each for path in parser.parse_args().files for each in read(path)]
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    if not figures:
        sys.exit("no figures were measured: does any id start with the given prefix?")
    results = [figure.result for figure in figures if figure.result]
    print(table(figures))
    print(f"\n{results.count('met')} of {len(results)} targets met.")
    print("A ratio to be kept high is a speed-up; one to be kept low is a cost.")


if __name__ == "__main__":
    main()
