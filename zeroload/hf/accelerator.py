"""Accelerate's two ways of saving a model, and when they may overwrite. A script may have no transformers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from zeroload.core.catalog import Location
from zeroload.core.errors import UnsupportedError
from zeroload.core.patching import wrapped
from zeroload.core.runs import Run
from zeroload.formats.folder import ALL_POINTS, STATE_PREFIX, are_diffusers
from zeroload.models.deepspeed import engines
from zeroload.models.deepspeed.partitions import is_partitioned
from zeroload.models.model import LiveModel
from zeroload.models.transformers.diffusers import is_diffusers
from zeroload.ops.fallback import TIMEOUT_SECONDS, is_supported, offering
from zeroload.ops.save import save
from zeroload.ops.stream import state_dict
from zeroload.ranks.group import RankGroup
from zeroload.storage import fs
from zeroload.storage.urls import locate

# Counting NaNs takes a few bytes of memory for each.
_BLOCK_ELEMENTS = 1 << 22


@contextmanager
def hooked() -> Iterator[None]:
    from accelerate import Accelerator  # type: ignore[import-untyped,unused-ignore]

    with wrapped(Accelerator, "get_state_dict", get_state_dict), wrapped(Accelerator, "save_model", save_model):
        yield


def _is_partitioned_and_supported(model: Any, what: str) -> bool:
    return any(map(is_partitioned, model.parameters())) and is_supported(model, what)


def get_state_dict(accelerator: Any, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_partitioned_and_supported(model, "get_state_dict"):
        return original(model, *args, **kwargs)
    return state_dict(model, timeout=TIMEOUT_SECONDS) or None


@offering()
def save_model(
    accelerator: Any,
    original: Any,
    model: Any,
    save_directory: Any,
    max_shard_size: int | str = "10GB",
    safe_serialization: bool = True,
) -> None:
    if not _is_partitioned_and_supported(model, "save_model"):
        original(model, save_directory, max_shard_size, safe_serialization)
        return
    # Accelerate writes a bare state dict, and inside another module no model is taken for transformers' or PEFT's.
    save(
        torch.nn.ModuleDict({"inner": engines.unwrap(model)[0]}),
        save_directory,
        rename={"inner.": ""},
        format="safetensors" if safe_serialization else "torch",
        max_shard_size=max_shard_size,
        overwrite=may_overwrite(RankGroup("save_model", None, TIMEOUT_SECONDS), model, locate(save_directory)),
        timeout=TIMEOUT_SECONDS,
    )


def has_training_state(folder: Location) -> bool:
    names = fs.list_folder(folder) if fs.is_folder(folder) else ()
    return any(name.startswith(STATE_PREFIX) and fs.is_folder(folder / name) for name in names)


def may_overwrite(group: RankGroup, model: Any, folder: Location) -> bool:
    """Collective. The frameworks' `save_model` overwrite any weights, and have no `overwrite=`.

    A refusal at the end of a run would lose the model that was just trained, so ours overwrite too, unless that costs
    training state or finite weights.
    """
    with group.assembled():
        there = [name for name in ALL_POINTS if fs.is_file(folder / name)] if group.rank == 0 else []
        # diffusers' own method would leave the weights of another library.
        has_weights = bool(there) and (are_diffusers(there[:1]) or not is_diffusers(model))
        if not group.share("looking at the folder", has_weights and not has_training_state(folder)):
            return False
        return not group.rendezvous("looking for NaN", any(count_not_finite(model)), any)


def count_not_finite(model: Any) -> tuple[int, int]:
    """The NaNs and the infinities in this rank's share of what is trained."""
    counts: dict[torch.device, torch.Tensor] = {}
    for values in _trained_values(model):
        found = torch.stack([values.isnan().sum(), values.isinf().sum()])
        counts[values.device] = found + counts.get(values.device, 0)
    return sum(int(one[0]) for one in counts.values()), sum(int(one[1]) for one in counts.values())


def _trained_values(module: Any) -> Iterator[torch.Tensor]:
    try:
        model = LiveModel(module, dist.group.WORLD)
    except UnsupportedError:
        yield from (getattr(one, "ds_tensor", one).detach() for one in module.parameters() if one.requires_grad)
        return
    for piece in (shard.weight for _, shard in model.held() if shard.tensor.requires_grad):
        for start in range(piece.run.offset, piece.run.stop, _BLOCK_ELEMENTS):
            run = Run(start, min(_BLOCK_ELEMENTS, piece.run.stop - start))
            yield piece.read(run)
