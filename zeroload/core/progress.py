"""The one progress bar of a call."""

from __future__ import annotations

import time
from typing import Any

# Shorter work is over before anyone wonders.
_PATIENCE_SECONDS = 2.0


class Progress:
    """`shown` is True for a bar at once, False for none, and None for one when the work takes long.

    The bar is made only when it is due, since tqdm starts a thread and takes a lock between processes for each.
    """

    def __init__(self, title: str, shown: bool | None) -> None:
        self._title, self._shown = title, shown
        self._started = time.monotonic()
        self._bar: Any = None
        self._done_bytes = self._total_bytes = 0.0

    def expect(self, nbytes: int) -> None:
        self._total_bytes += nbytes

    def advance(self, nbytes: float) -> None:
        if not nbytes or self._shown is False:
            return
        self._done_bytes += nbytes
        if self._bar is None and (self._shown or time.monotonic() - self._started > _PATIENCE_SECONDS):
            from tqdm import tqdm

            self._bar = tqdm(desc=self._title, total=self._total_bytes, unit="B", unit_scale=True)
        if self._bar is not None:
            self._bar.total = self._total_bytes
            self._bar.update(min(round(self._done_bytes), self._total_bytes) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
