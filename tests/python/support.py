"""What the tests share."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from libpubsub import Broker, HeldUpError, Mailbox, Message

ROOT = Path(__file__).parents[2]

# A bound against hangs, never a measure of speed.
PATIENCE = 30

# What the package, and asyncio under `-X dev`, say on a slow machine.
SLOWNESS = re.compile(r"a publish has waited a second|^Executing <.* took [\d.]+ seconds$")

everywhere = pytest.mark.parametrize("url", ["memory", "ipc", "redis"], indirect=True)
between_processes = pytest.mark.parametrize("url", ["ipc", "redis"], indirect=True)


class Errors(list[tuple[BaseException, Message[Any] | None]]):
    """An on_error hook that remembers. On a slow machine any publish may be held up, so that is kept apart."""

    def __init__(self) -> None:
        super().__init__()
        self.held_up: list[HeldUpError] = []

    def __call__(self, exception: BaseException, message: Message[Any] | None) -> None:
        self.held_up.append(exception) if isinstance(exception, HeldUpError) else self.append((exception, message))

    def types(self) -> list[type]:
        return [type(exception) for exception, _ in self]


def ignore(message: Message[Any]) -> None:
    pass


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def settle(broker: Broker) -> None:
    """Wait until all that this thread has published has been delivered, wherever callbacks run."""
    arrived = threading.Event()
    with broker.subscribe("settle", lambda _: arrived.set()):
        broker.publish("settle", b"")
        assert arrived.wait(PATIENCE)


def drain(box: Mailbox[Any]) -> list[Any]:
    return [message.data for message in iter(lambda: box.get(0), None)]


def in_thread(function: Callable[[], object]) -> Future[Any]:
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as exception:
            outcome.set_exception(exception)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def run(*command: object, **environment: str) -> str:
    """The output of a program that must exit 0 and write nothing to standard error, but that it was slow."""
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=60, env=os.environ | environment
    )
    complaints = [line for line in done.stderr.splitlines() if not SLOWNESS.search(line)]
    assert (done.returncode, complaints) == (0, []), f"exit status {done.returncode}\n{done.stderr}\n{done.stdout}"
    return done.stdout


def run_script(script: str, *arguments: object) -> str:
    # From 3.12, forking a process that has threads warns, and that is what some of these scripts test.
    options = ["-X", "dev", "-W", "ignore:This process:DeprecationWarning"]
    return run(sys.executable, *options, "-c", textwrap.dedent(script), *arguments)


@contextmanager
def signalled(handler: Callable[..., object]) -> Iterator[None]:
    """Run a signal handler on the main thread, once the block has been asleep in one place for a moment."""
    thread, status = threading.get_ident(), Path(f"/proc/self/task/{threading.get_native_id()}/status")
    has_begun, has_ended, places = threading.Event(), threading.Event(), []

    def is_settled() -> bool:
        # A thread that waits for the GIL is asleep too, but it moves on between two looks.
        frame = sys._current_frames()[thread]
        places.append("(sleeping)" in status.read_text() and (frame.f_code, frame.f_lasti))
        return has_ended.is_set() or (places[-1] and places[-20:] == [places[-1]] * 20)

    def send() -> None:
        has_begun.wait()
        eventually(is_settled)
        if not has_ended.is_set():
            signal.pthread_kill(thread, signal.SIGUSR1)

    previous, sender = signal.signal(signal.SIGUSR1, handler), in_thread(send)
    try:
        has_begun.set()
        yield
    finally:
        has_ended.set()
        sender.result(PATIENCE)
        signal.signal(signal.SIGUSR1, previous)


@contextmanager
def ended_by_ctrl_c() -> Iterator[None]:
    with pytest.raises(KeyboardInterrupt), signalled(signal.default_int_handler):
        yield
