"""A checkpoint made without DeepSpeed, as one to resume from. Its torch optimizer knows parameters only by position."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from zeroload.core.catalog import StoredTensor
from zeroload.core.errors import MismatchError
from zeroload.core.training import ADAM, MOMENT, Record, Training, cohorts_of, simple_values, with_fused_counts
from zeroload.models.deepspeed.partitions import full_shape
from zeroload.ops.open import Checkpoint
from zeroload.transfer.memory import MemoryTensor


def with_optimizer(
    weights: Checkpoint, engine: Any, groups: Sequence[Sequence[nn.Parameter]], saved: Mapping[str, Any], steps: int
) -> Checkpoint:
    """`saved` is the `state_dict()` of an optimizer over `groups`, or empty if there is none."""
    label, saved_groups = weights._catalog.label, saved.get("param_groups", [])
    sizes, saved_sizes = [len(group) for group in groups], [len(group["params"]) for group in saved_groups]
    unfit = f"The optimizer state beside {label} goes by position, and doesn't fit this model"
    advice = "Build the optimizer as that run did, or take the weights alone with zeroload.load."
    if saved and list(filter(None, sizes)) != list(filter(None, saved_sizes)):
        raise MismatchError(f"{unfit}: its groups have {saved_sizes} parameters, not {sizes}. {advice}")

    names = {parameter: name for name, parameter in engine.module.named_parameters()}
    places = [(number, index) for number, group in enumerate(saved_groups) for index in group["params"]]
    tensors: dict[str, dict[str, StoredTensor]] = {}
    parameters = []
    for (number, index), parameter in zip(places, (one for group in groups for one in group), strict=False):
        name, scalars = names[parameter], {}
        for key, value in saved["state"].get(index, {}).items():
            if torch.is_tensor(value) and key != "step" and value.shape == full_shape(parameter):
                tensors.setdefault(MOMENT + key, {})[name] = MemoryTensor(value)
            elif torch.is_tensor(value) and value.ndim:
                raise MismatchError(f"{unfit}: the {key} in the place of {name} is {list(value.shape)}. {advice}")
            elif value is not None:
                scalars[key] = value.item() if torch.is_tensor(value) else value
        parameters.append((name, number, scalars))

    settings = [simple_values(group, ("params", "param_names")) for group in saved_groups]
    cohorts = cohorts_of(parameters)
    is_fused = bool(settings) and "bias_correction" in settings[0] and "max_coeff" not in settings[0]
    record = Record(
        global_steps=steps,
        global_samples=steps * engine.train_batch_size(),
        skipped_steps=0,
        scheduler_steps=None,
        loss_scale={},
        optimizer=ADAM if is_fused or (settings and "amsgrad" in settings[0]) else None,
        groups=settings,
        cohorts=with_fused_counts(cohorts) if is_fused else cohorts,
        settings={},
        client_states=[{}],
    )
    return Checkpoint(dataclasses.replace(weights._catalog, training=lambda: Training(record, tensors)))
