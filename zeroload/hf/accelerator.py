"""What stands in for the methods of Accelerate's `Accelerator` that need the whole model."""

from __future__ import annotations

from typing import Any

from torch import nn

import zeroload
from zeroload.hf import replacing
from zeroload.models.deepspeed import engines
from zeroload.models.deepspeed.partitions import is_partitioned
from zeroload.ops.fallback import TIMEOUT_SECONDS, is_supported
from zeroload.ranks.group import RankGroup
from zeroload.storage.urls import locate


def _is_ours(model: nn.Module, what: str) -> bool:
    return any(map(is_partitioned, model.parameters())) and is_supported(model, what)


def get_state_dict(accelerator: Any, original: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not _is_ours(model, "get_state_dict"):
        return original(model, *args, **kwargs)
    return zeroload.state_dict(model, timeout=TIMEOUT_SECONDS) or None


def save_model(
    accelerator: Any,
    original: Any,
    model: nn.Module,
    save_directory: Any,
    max_shard_size: int | str = "10GB",
    safe_serialization: bool = True,
) -> None:
    if not _is_ours(model, "save_model"):
        original(model, save_directory, max_shard_size, safe_serialization)
        return
    # Accelerate writes a bare state dict, and inside another module no model is taken for transformers' or PEFT's.
    zeroload.save(
        nn.ModuleDict({"inner": engines.unwrap(model)[0]}),
        save_directory,
        rename={"inner.": ""},
        format="safetensors" if safe_serialization else "torch",
        max_shard_size=max_shard_size,
        overwrite=replacing.may_overwrite(
            RankGroup("save_model", None, TIMEOUT_SECONDS), model, locate(save_directory)
        ),
        timeout=TIMEOUT_SECONDS,
    )
