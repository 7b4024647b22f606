"""The errors that zeroload raises. All of them pickle, so that every rank can raise the same one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zeroload.core.reports import LoadReport

# Enough names to show a pattern, few enough to fit a screen.
_NAMES_SHOWN = 8


class ZeroloadError(RuntimeError):
    """The base of every error below."""


class CheckpointError(ZeroloadError):
    """A checkpoint is damaged or hollow, or can't be read or written."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """Nothing is there at all."""


class MismatchError(ZeroloadError):
    """Names, shapes or values don't fit the model. `report` lists them all."""

    def __init__(self, message: str, report: LoadReport | None = None) -> None:
        super().__init__(message)
        self.report = report


class RankError(ZeroloadError):
    """Ranks disagree, or some did not arrive."""


class UnsupportedError(ZeroloadError):
    """A layout or a tensor that zeroload can't move correctly."""


def shorten(items: Iterable[object], separator: str = ", ") -> str:
    """List the first few items for a message, and count the rest."""
    texts = [str(item) for item in items]
    if len(texts) > _NAMES_SHOWN:
        texts[_NAMES_SHOWN:] = [f"and {len(texts) - _NAMES_SHOWN:,} more"]
    return separator.join(texts)
