"""Times the public calls in every language, and ranks the gaps. Usage: main.py BUILD_DIRECTORY [WORD...]

Each language has a program with the same rows. It reads lines of "row url size count pause_us", and answers each with
the nanoseconds for one operation, or with "-" if it has no such row. For each line it connects two brokers, `near` to
send and `far` to receive, and repeats a burst of `count` operations, with a pause before each that is off the clock.
A burst returns how many operations it saw completed, and the program fails unless that is `count`.

One thread sends a burst and then takes it, so a figure is the cost of both ends, and not the rate of a pipeline.
"""

import json
import select
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from socket import create_server
from tempfile import TemporaryDirectory

from ranking import LANGUAGES, SIZES, URLS, Cell, print_rankings

HERE = Path(__file__).parent
SECONDS_FOR_A_CELL = 10
PAUSE_US = 1000

# The usual count of each row. A row that C lacks is compared with the one that has its name less the last word.
MESSAGE_ROWS = {
    1000: "callback callback.pattern callback.topic receive receive.pattern receive.topic receive.async batch poll "
    "publisher parts loan unheard",
    100: "group stream.read",
    20: "confirmed confirmed.async flush flush.async request request.async request.topic gather gather.async "
    "stream.publish stream.publish.async stream.receive stream.receive.async stream.last",
}
OTHER_ROWS = {
    200: "subscribe psubscribe path_subscribe client mailbox numsub channels totals",
    20: "presence.join presence.update presence.list streams",
    2: "connect peers",
}
PACED_ROWS = "callback receive receive.async loan confirmed group request request.async stream.receive"


def cells_of(language: str, url: str) -> Iterator[tuple[Cell, int]]:
    """Each cell, with the count of its burst."""
    for count, rows in MESSAGE_ROWS.items():
        for row in rows.split():
            for size in SIZES:
                yield Cell(language, row, url, size, "burst"), count if size < SIZES[-1] else 2
            yield Cell(language, row, url, 64, "tenfold"), count * 10
    for row in PACED_ROWS.split():
        yield Cell(language, row, url, 64, "paced"), 1
    for count, rows in OTHER_ROWS.items():
        for row in rows.split():
            yield Cell(language, row, url, 64, "burst"), count
            yield Cell(language, row, url, 64, "tenfold"), count * 10


def chosen_cells(language: str, words: list[str]) -> list[tuple[Cell, int]]:
    languages = [word for word in words if word in LANGUAGES] or LANGUAGES
    urls = [word for word in words if word in URLS] or URLS
    rows = tuple(word for word in words if word not in LANGUAGES + URLS) or ""
    cells = [pair for url in urls for pair in cells_of(language, url)]
    return [(cell, count) for cell, count in cells if language in languages and cell.row.startswith(rows)]


@contextmanager
def running(command: list[str]) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def redis_url() -> Iterator[str]:
    with create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with running(["redis-server", "--port", str(port), "--bind", "127.0.0.1", "--save", ""]) as server:
        if not any("ready to accept" in line.lower() for line in server.stdout):
            sys.exit("redis-server did not start")
        yield f"redis://127.0.0.1:{port}"


def measure(command: list[str], cells: list[tuple[Cell, int]], figures: dict[Cell, float]) -> list[Cell]:
    """Takes cells from the list until one fails, and returns that one."""
    with redis_url() as redis, running(command) as program:
        while cells:
            cell, count = cells.pop(0)
            figures.pop(cell, None)
            with TemporaryDirectory(dir="/dev/shm", ignore_cleanup_errors=True) as bus:
                url = {"memory": f"memory://{Path(bus).name}", "ipc": f"ipc://{bus}", "redis": redis}[cell.url]
                pause_us = PAUSE_US if cell.mode == "paced" else 0
                print(cell.row, url, cell.size, count, pause_us, file=program.stdin, flush=True)
                is_ready = select.select([program.stdout], [], [], SECONDS_FOR_A_CELL)[0]
                answer = program.stdout.readline().strip() if is_ready else ""
            if not answer:
                return [cell]
            if answer != "-":
                figures[cell] = float(answer)
    return []


def main(build: Path, words: list[str]) -> None:
    commands = {
        "c": [str(build / "width-c")],
        "rust": [str(build / "width-rust")],
        "python": [sys.executable, str(HERE / "rows.py")],
        "node": ["node", str(HERE / "rows.js")],
    }
    kept = build / "width.json"
    figures = {Cell(*cell): ns for *cell, ns in json.loads(kept.read_text())} if kept.exists() else {}
    failed = []
    for language, command in commands.items():
        cells = chosen_cells(language, words)
        while cells:
            failed += measure(command, cells, figures)
            kept.write_text(json.dumps([[*cell, ns] for cell, ns in figures.items()]))
    print_rankings(figures)
    if failed:
        sys.exit("These failed:\n" + "\n".join(map(str, failed)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
