"""Where zeroload stands in for a framework's own code and can't do the job, it says so and lets that code run."""

from __future__ import annotations

import warnings

import torch.distributed as dist
from torch import nn

from zeroload.core.errors import UnsupportedError
from zeroload.models.deepspeed.training import LiveTraining
from zeroload.models.model import LiveModel

# A framework's ranks wait for each other as long as DeepSpeed's process group does: one may still be downloading.
TIMEOUT_SECONDS = 1800


def fall_back(what: str, why: object) -> None:
    warnings.warn(f"zeroload leaves {what} to the library's own code. {why}", stacklevel=3)


def is_supported(model: nn.Module, what: str, training: bool = False) -> bool:
    """Whether zeroload knows the model's layout and, if `training`, its optimizer's. If not, it says so."""
    try:
        live = LiveModel(model, dist.group.WORLD)
        live.deepspeed.require_masters()
        if training:
            LiveTraining(live.deepspeed, dist.get_world_size())
    except UnsupportedError as error:
        fall_back(what, error)
        return False
    return True
