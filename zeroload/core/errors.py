"""The errors that zeroload raises. All of them pickle, so that every rank can raise the same one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

# Enough names to show a pattern, few enough to fit a screen.
_NAMES_SHOWN = 8


class ZeroloadError(RuntimeError):
    """The base class of zeroload's own errors."""


class CheckpointError(ZeroloadError):
    """A checkpoint is damaged or hollow, or can't be read or written."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """There is no checkpoint at the given place, not even a damaged one."""


class MismatchError(ZeroloadError):
    """The source's names, shapes or values don't fit the model.

    Attributes:
        report: A `LoadReport`, which lists all the names that don't fit, where the message shows only the first few.
    """

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class RankError(ZeroloadError):
    """The ranks disagree about a call, or some of them did not make it."""


class UnsupportedError(ZeroloadError):
    """zeroload can't be sure of the right result for this layout or tensor, and has changed nothing."""


def shorten(items: Iterable[object], separator: str = ", ") -> str:
    """List the first few items for a message, and count the rest."""
    texts = [str(item) for item in items]
    if len(texts) > _NAMES_SHOWN:
        texts[_NAMES_SHOWN:] = [f"and {len(texts) - _NAMES_SHOWN:,} more"]
    return separator.join(texts)
