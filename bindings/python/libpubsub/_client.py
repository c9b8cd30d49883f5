"""A client that receives through a callback."""

from __future__ import annotations

import asyncio
import inspect
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from . import _checks, _native, _process, _tasks
from ._errors import NoEventLoopError
from ._message import Message
from ._owner import Owner
from ._subscriber import Subscriber

Callback = Callable[[Message[Any]], object]


class BaseClient(Subscriber):
    def __init__(
        self, broker: Owner, backlog: _native.Backlog, callback: Callback, decode: bool, options: dict[str, Any]
    ) -> None:
        self._broker = broker
        self._name = getattr(callback, "__qualname__", type(callback).__qualname__)
        self._loop = asyncio._get_running_loop()
        if self._loop is None and inspect.iscoroutinefunction(callback):
            raise NoEventLoopError(f"callback {self._name} is async, so subscribe it while an event loop is running")
        receive = self._once(callback) if options.get("once") else callback
        self._open_client(backlog, options, decode, (receive, broker._failed, self._returned))

    def close(self, *, wait: bool = True) -> None:
        """End every subscription, and let go of the callback.

        Unless wait is False, this also waits until the callback is running on no other thread.
        It does not wait for the tasks of an async callback.
        """
        wait = _checks.flag("wait", wait)
        self._closed = True
        is_over = self._retire(False)
        self._broker._forget(self)
        # Once the interpreter finalises, a daemon thread never leaves the callback that it is in.
        if is_over or not wait or sys.is_finalizing():
            return
        # The callback may be waiting for the lock.
        if _process.holds_lock():
            return
        if threading.current_thread() is not threading.main_thread() or _native.in_callback():
            self._retire(True)
            return
        # The core's wait, which sees cycles of callbacks that close each other, is deaf to Ctrl-C.
        pause = 0.0001
        while not self._retire(False):
            time.sleep(pause)
            pause = min(pause * 2, 0.1)

    def __repr__(self) -> str:
        return f"<libpubsub.Client {self._name} {self._describe()}>"

    def _once(self, callback: Callback) -> Callback:
        ticket = threading.Lock()

        def first_only(message: Message[Any]) -> object:
            if not ticket.acquire(blocking=False):
                return None
            self.close(wait=False)
            return callback(message)

        return first_only

    def _returned(self, value: object, message: Message[Any]) -> None:
        if inspect.isawaitable(value):
            _tasks.Job(value, lambda exception: self._broker._report(exception, message)).start_on(self._loop)
