"""What a stand-in for the Trainer's or Accelerate's `save_model` may replace.

Those overwrite whatever weights a folder holds, and have no `overwrite=`. A refusal at the end of a run would lose the
model that was just trained, so ours overwrite too, unless that costs training state or finite weights.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from zeroload.core.errors import UnsupportedError
from zeroload.core.runs import Run
from zeroload.models.model import LiveModel
from zeroload.ranks.group import RankGroup
from zeroload.storage import local
from zeroload.storage.folder import ALL_POINTS, STATE_PREFIX

# The count takes a few bytes of memory for each.
_BLOCK_ELEMENTS = 1 << 22


def has_training_state(folder: Path) -> bool:
    names = local.list_folder(folder) if local.is_folder(folder) else ()
    return any(name.startswith(STATE_PREFIX) and local.is_folder(folder / name) for name in names)


def may_overwrite(group: RankGroup, model: Any, folder: Path) -> bool:
    """Collective."""
    with group.assembled():
        has_weights = group.rank == 0 and any(local.is_file(folder / name) for name in ALL_POINTS)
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
