"""Lightning's own methods, as `enable` replaces them. Its strategies resume through DeepSpeed's `load_checkpoint`."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from zeroload.core.patching import replaced, wrapped
from zeroload.lightning.folders import own_state
from zeroload.ops.fallback import TIMEOUT_SECONDS, is_supported, offering
from zeroload.ops.load import load
from zeroload.ops.open import open as open_checkpoint


@contextmanager
def hooked(package: str) -> Iterator[None]:
    saving, strategies = (importlib.import_module(f"{package}.{name}") for name in ("core.saving", "strategies"))
    original = saving.pl_load

    def read(path: Any, *args: Any, **kwargs: Any) -> Any:
        """For `load_from_checkpoint`, which takes only files."""
        if not (isinstance(path, str | os.PathLike) and os.path.isdir(path)):
            return original(path, *args, **kwargs)
        with offering(), open_checkpoint(path) as weights:
            state = own_state(Path(path), kwargs.get("weights_only") is not False, needs_hyperparameters=True)
            where = kwargs.get("map_location")
            where = where if isinstance(where, str | torch.device) else "cpu"
            return state | {"state_dict": {k: v.to(where) if torch.is_tensor(v) else v for k, v in weights.items()}}

    with replaced(saving, "pl_load", read), wrapped(strategies.DeepSpeedStrategy, "_restore_zero_state", _full_weights):
        yield


@offering()
def _full_weights(strategy: Any, original: Any, ckpt: Mapping[str, Any], strict: bool = True) -> None:
    """The stock `load_full_weights` misses the masters, so the first step undoes it."""
    if is_supported(strategy.deepspeed_engine, "load_full_weights"):
        load(strategy.deepspeed_engine, ckpt["state_dict"], strict=strict, timeout=TIMEOUT_SECONDS)
    else:
        original(ckpt, strict)
