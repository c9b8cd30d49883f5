"""Whether an event loop waits a moment for the next request or reply, in the place of going to sleep.

To wake a loop, a bus has to wake a thread of its own first. Those two wake-ups cost several times what a round trip
between two waiting processes does.
"""

import asyncio
import time

MOMENT = 0.0002
MOST_SKIPPED = 256

# A loop whose turn takes longer than this has other work.
IDLE_TURN = 0.00005


class Linger:
    """After each wait in vain it skips twice as many, so sparse or slow traffic loses under a microsecond a message."""

    def __init__(self) -> None:
        self._skips, self._skips_after_miss = 0, 1

    async def is_due(self) -> bool:
        """Let the loop turn once, and return whether to wait now. After a wait, note must be told the outcome."""
        start = time.monotonic()
        await asyncio.sleep(0)
        if self._skips > 0:
            self._skips -= 1
            return False
        return time.monotonic() - start < IDLE_TURN

    def note(self, has_come: bool) -> None:
        self._skips = 0 if has_come else self._skips_after_miss
        self._skips_after_miss = 1 if has_come else min(2 * self._skips_after_miss, MOST_SKIPPED)
