"""What the verbs return. Each prints as a short summary."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zeroload.core.errors import shorten


@dataclass(repr=False)
class LoadReport:
    """The outcome of `load`. It unpacks as `missing, unexpected`, like the result of `load_state_dict`."""

    missing_keys: list[str] = field(default_factory=list)
    unexpected_keys: list[str] = field(default_factory=list)
    mismatched_keys: list[str] = field(default_factory=list)
    method: str = "direct"
    reason: str = ""
    """Why that method ran."""
    notes: list[str] = field(default_factory=list)
    """What was decided on the way: prefixes that were resolved, values that were rounded."""
    tensors: int = 0
    bytes_read: int = 0
    """By this rank, from the source."""
    seconds: float = 0.0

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
    """The outcome of `resume`."""

    global_steps: int = 0
    client_states: list[dict[Any, Any]] = field(default_factory=list)
    """Every saving rank's."""
    fresh_keys: list[str] = field(default_factory=list)
    """Parameters that train now, and start without optimizer state."""
    changed: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """`{setting: (saved, current)}`. The current ones apply."""
    skipped_keys: list[str] = field(default_factory=list)
    """Keys of `client_state` that are not plain data, and that `exclude` left out."""

    @property
    def client_state(self) -> dict[Any, Any]:
        """Rank 0's."""
        return self.client_states[0] if self.client_states else {}

    def __repr__(self) -> str:
        head = f"Resumed at step {self.global_steps:,}. {super().__repr__()}"
        return _summary(
            head, {"fresh": self.fresh_keys}, [f"changed: {list_changes(self.changed)}"] * bool(self.changed)
        )


@dataclass(repr=False)
class SaveReport:
    """The outcome of `save`, `save_async` or `convert`."""

    files: list[Path] = field(default_factory=list)
    """Any files of training state, the weight files, and their index."""
    skipped_keys: list[str] = field(default_factory=list)
    """Keys of `client_state` that `convert` was allowed to leave out, because they are not plain data."""
    method: str = "direct"
    reason: str = ""
    notes: list[str] = field(default_factory=list)
    tensors: int = 0
    bytes_written: int = 0
    """By all ranks together."""
    seconds: float = 0.0
    """From the call until all was on the disk."""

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
    different: list[str]
    missing_keys: list[str]
    unexpected_keys: list[str]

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
