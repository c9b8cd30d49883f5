"""The report: every figure, and then the cells that cost most beside a cell that should be like them."""

from collections.abc import Callable
from typing import NamedTuple

LANGUAGES = ["c", "rust", "python", "node"]
URLS = ["memory", "ipc", "redis"]
SIZES = [0, 64, 4096, 1 << 20]
WORST = 20

# Each cell is allowed this for a byte of its payload, which is about one copy to fresh memory.
NS_FOR_A_BYTE = 0.2
# No ratio is taken to less, or the cheapest calls would fill every ranking.
LEAST_NS = 100


class Cell(NamedTuple):
    language: str
    row: str
    url: str
    size: int
    mode: str

    def __str__(self) -> str:
        return f"{self.language} {self.row} {self.url} {self.size} B {self.mode}"


Figures = dict[Cell, float]


def in_c(cell: Cell, figures: Figures) -> Cell:
    twin = cell._replace(language="c")
    return twin if twin in figures else twin._replace(row=cell.row.rpartition(".")[0])


def next_smaller(cell: Cell, _: Figures) -> Cell:
    return cell._replace(size=SIZES[SIZES.index(cell.size) - 1] if cell.size else 64)


RANKINGS: dict[str, Callable[[Cell, Figures], Cell | None]] = {
    "Gaps to C": in_c,
    "Cliffs between sizes": next_smaller,
    "Cliffs from memory:// to ipc://": lambda cell, _: cell._replace(url="memory") if cell.url == "ipc" else None,
    "Cliffs from ipc:// to redis://": lambda cell, _: cell._replace(url="ipc") if cell.url == "redis" else None,
    "Growth at ten times the count": lambda cell, _: cell._replace(mode="burst") if cell.mode == "tenfold" else None,
}


def print_figures(figures: Figures) -> None:
    columns = [*((size, "burst") for size in SIZES), (64, "tenfold"), (64, "paced")]
    headings = (f"{size} B" if mode == "burst" else mode for size, mode in columns)
    print(f"{'Nanoseconds for each operation':36}", *(f"{heading:>10}" for heading in headings))
    for row, url in dict.fromkeys((cell.row, cell.url) for cell in figures):
        for language in LANGUAGES:
            costs = [figures.get(Cell(language, row, url, *column)) for column in columns]
            if any(costs):
                print(f"{row:21} {url:7} {language:6}", *(f"{ns:10,.0f}" if ns else " " * 10 for ns in costs))


def print_rankings(figures: Figures) -> None:
    print_figures(figures)
    print(f"\nThe ratios below allow {NS_FOR_A_BYTE} ns for each byte, and {LEAST_NS} ns at least.")
    for title, like in RANKINGS.items():
        gaps = []
        for cell, ns in figures.items():
            if (other := like(cell, figures)) in figures:
                allowed = figures[other] + NS_FOR_A_BYTE * cell.size
                gaps.append((ns / max(allowed, LEAST_NS), cell, other))
        worst_of_each_row = {(cell.language, cell.row): (ratio, cell, other) for ratio, cell, other in sorted(gaps)}
        print(f"\n{title}")
        for ratio, cell, other in sorted(worst_of_each_row.values(), reverse=True)[:WORST]:
            print(f"{ratio:8.1f}x  {cell!s:52} {figures[cell]:12,.0f} ns, against {figures[other]:,.0f}")
