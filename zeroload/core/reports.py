"""What a call tells its user: a progress bar while it runs, and a report that prints as a short summary."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zeroload.core.errors import shorten


@dataclass(repr=False)
class LoadReport:
    """The outcome of `load`. It unpacks as `missing, unexpected`, like the result of `load_state_dict`."""

    missing_keys: list[str] = field(default_factory=list)
    """The model's names that the source lacks."""
    unexpected_keys: list[str] = field(default_factory=list)
    """The source's names that the model lacks."""
    mismatched_keys: list[str] = field(default_factory=list)
    """The names whose shapes differ between the source and the model."""
    method: str = "direct"
    """How the bytes moved: `"direct"`, `"exchange"` or `"gather"`."""
    reason: str = ""
    """Why that method ran."""
    notes: list[str] = field(default_factory=list)
    """What was decided on the way, such as a prefix that was dropped or values that were rounded."""
    tensors: int = 0
    """How many tensors were loaded."""
    bytes_read: int = 0
    """How many bytes this rank read from the source."""
    seconds: float = 0.0
    """How long the call took."""

    def __iter__(self) -> Iterator[list[str]]:
        return iter((self.missing_keys, self.unexpected_keys))

    def __repr__(self) -> str:
        head = (
            f"Loaded {self.tensors:,} tensors in {self.seconds:.2f} s by the {self.method} method ({self.reason}); "
            f"this rank read {format_bytes(self.bytes_read)}."
        )
        names = {"missing": self.missing_keys, "unexpected": self.unexpected_keys, "mismatched": self.mismatched_keys}
        return _summary(head, names, self.notes)


@dataclass(repr=False)
class ResumeReport(LoadReport):
    """The outcome of `resume`. It also has the attributes of a `LoadReport`."""

    global_steps: int = 0
    """The number of optimizer steps that the run had taken when it was saved."""
    client_states: list[dict[Any, Any]] = field(default_factory=list)
    """The `client_state` of each rank that took part in the save."""
    fresh_keys: list[str] = field(default_factory=list)
    """The parameters that train now, and start without optimizer state."""
    changed: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """The settings that differ from the saved ones, as `{setting: (saved, current)}`. The current ones apply."""
    skipped_keys: list[str] = field(default_factory=list)
    """Keys of `client_state` that are not plain data, and that `exclude` left out."""
    passed_over: dict[str, str] = field(default_factory=dict)
    """The newer tags that `fallback` could not resume, each with the reason."""

    @property
    def client_state(self) -> dict[Any, Any]:
        """The `client_state` that rank 0 saved."""
        return self.client_states[0] if self.client_states else {}

    def __repr__(self) -> str:
        head = f"Resumed at step {self.global_steps:,}. {super().__repr__()}"
        names = {"fresh": self.fresh_keys, "passed over": list(self.passed_over)}
        return _summary(head, names, [f"changed: {list_changes(self.changed)}"] * bool(self.changed))


@dataclass(repr=False)
class SaveReport:
    """The outcome of `save`, `save_async` or `convert`."""

    files: list[Path] = field(default_factory=list)
    """The paths that were written: any files of training state, the weight files, and their index."""
    skipped_keys: list[str] = field(default_factory=list)
    """Keys of `client_state` that `convert` was allowed to leave out, because they are not plain data."""
    method: str = "direct"
    """How the bytes moved: `"direct"`, `"exchange"` or `"gather"`."""
    reason: str = ""
    """Why that method ran."""
    notes: list[str] = field(default_factory=list)
    """What was decided on the way, such as the tags that `keep` left in place."""
    tensors: int = 0
    """How many tensors were saved."""
    bytes_written: int = 0
    """How many bytes all ranks wrote together."""
    seconds: float = 0.0
    """The time from the call until everything was on the disk."""
    _flaws: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        where = self.files[0] if len(self.files) == 1 else f"{len(self.files)} files in {self.files[-1].parent}"
        head = (
            f"Saved {self.tensors:,} tensors ({format_bytes(self.bytes_written)}) to {where} "
            f"in {self.seconds:.2f} s by the {self.method} method ({self.reason})."
        )
        return _summary(head, {"left out, not plain data": self.skipped_keys}, self.notes)


@dataclass(repr=False)
class Diff:
    """The outcome of `verify`. It is true when `ok` is."""

    ok: bool
    """Whether the model holds what `load` would put there."""
    different: list[str]
    """The names whose values differ."""
    missing_keys: list[str]
    """The model's names that the source lacks."""
    unexpected_keys: list[str]
    """The source's names that the model lacks."""

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        head = "The model equals the source." if self.ok else "The model differs from the source."
        names = {"different": self.different, "missing": self.missing_keys, "unexpected": self.unexpected_keys}
        return _summary(head, names, [])


def list_changes(changed: dict[str, tuple[Any, Any]]) -> str:
    return ", ".join(f"{setting} {saved} -> {current}" for setting, (saved, current) in changed.items())


def format_bytes(count: int) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def _summary(head: str, names: dict[str, list[str]], notes: list[str]) -> str:
    lists = [f"{title} ({len(keys):,}): {shorten(keys)}" for title, keys in names.items() if keys]
    return "\n  ".join([head, *lists, *notes])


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
