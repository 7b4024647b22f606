"""zeroload in Lightning. Importing this imports none of it, since `enable` also serves `pytorch_lightning`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zeroload.lightning.strategy import DeepSpeedStrategy

__all__ = ["DeepSpeedStrategy"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.strategy"), name)
