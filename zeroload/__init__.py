"""Get weights into and out of DeepSpeed ZeRO-3 models, each rank moving only its own slice."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from zeroload.core.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    MismatchError,
    RankError,
    UnsupportedError,
    ZeroloadError,
)

if TYPE_CHECKING:
    import zeroload.hf as hf  # noqa: F401
    import zeroload.lightning as lightning  # noqa: F401
    from zeroload.core.reports import Diff, LoadReport, ResumeReport, SaveReport
    from zeroload.ops.average import Average
    from zeroload.ops.blend import blend
    from zeroload.ops.convert import convert
    from zeroload.ops.launch import init_distributed
    from zeroload.ops.load import load, verify
    from zeroload.ops.open import Checkpoint, open
    from zeroload.ops.resume import resume
    from zeroload.ops.save import save, save_async
    from zeroload.ops.stream import Stream, state_dict, stream
    from zeroload.patches import disable, enable

__all__ = [
    "Average",
    "Checkpoint",
    "CheckpointError",
    "CheckpointNotFoundError",
    "Diff",
    "LoadReport",
    "MismatchError",
    "RankError",
    "ResumeReport",
    "SaveReport",
    "Stream",
    "UnsupportedError",
    "ZeroloadError",
    "blend",
    "convert",
    "disable",
    "enable",
    "init_distributed",
    "load",
    "open",
    "resume",
    "save",
    "save_async",
    "state_dict",
    "stream",
    "verify",
]

# Imported at first use, since torch takes seconds and the command line mostly does without it.
_MODULES = {
    "core.reports": ("Diff", "LoadReport", "ResumeReport", "SaveReport"),
    "ops.average": ("Average",),
    "ops.blend": ("blend",),
    "ops.convert": ("convert",),
    "ops.launch": ("init_distributed",),
    "ops.load": ("load", "verify"),
    "ops.open": ("Checkpoint", "open"),
    "ops.resume": ("resume",),
    "ops.save": ("save", "save_async"),
    "ops.stream": ("Stream", "state_dict", "stream"),
    "patches": ("disable", "enable"),
}


def __getattr__(name: str) -> Any:
    if name in ("hf", "lightning"):
        return importlib.import_module(f"{__name__}.{name}")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
