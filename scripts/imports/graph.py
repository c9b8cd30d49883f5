"""Imports between files, and the circles that they form."""

from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple


class Import(NamedTuple):
    """A place where one file names something of another."""

    source: Path
    line: int
    text: str
    target: Path
    fault: str | None = None
    """The rule that it breaks by itself."""

    def __str__(self) -> str:
        return f"{self.source}:{self.line}: {self.text} (from {self.target})"


def circles(imports: Iterable[Import]) -> Iterator[list[Import]]:
    """Yields circles, taking one import out of each, until none is left."""
    graph: dict[Path, dict[Path, Import]] = {}
    for each in imports:
        if each.source != each.target:
            graph.setdefault(each.source, {}).setdefault(each.target, each)
    while True:
        try:
            TopologicalSorter(graph).prepare()
            return
        except CycleError as error:
            circle = [graph[source][target] for source, target in pairwise(reversed(error.args[1]))]
        yield circle
        del graph[circle[-1].source][circle[-1].target]
