"""The settings of a run that `resume` compares, from a DeepSpeed config: a checkpoint's or a running engine's."""

from __future__ import annotations

from typing import Any

from zeroload.core.training import simple_values
from zeroload.formats.deepspeed.states import lookup, scalar

# What a scheduler keeps that is its position and not its shape.
_POSITION = ("last_epoch", "last_batch_iteration", "T_cur", "T_i", "verbose")


def settings_of(config: object, world_size: int, scheduler_state: object) -> dict[str, Any]:
    """Only what is known: old releases saved no config, or just its path."""
    settings: dict[str, Any] = {"world_size": world_size}
    if isinstance(config, dict):

        def value(*path: str) -> Any:
            return scalar(lookup(config, *path))

        precisions = {"fp16": "fp16", "bf16": "bf16", "bfloat16": "bf16", "torch_autocast": "autocast"}
        settings["precision"] = next((name for key, name in precisions.items() if value(key, "enabled")), "fp32")
        settings["zero_stage"] = value("zero_optimization", "stage") or 0
        for offload in ("offload_optimizer", "offload_param"):
            settings[offload] = value("zero_optimization", offload, "device") or "none"
        settings["gradient_clipping"] = value("gradient_clipping")
        settings |= _batch_sizes(world_size, *map(value, _BATCH_KEYS))
    shape = lookup(config, "scheduler", "params")
    if shape is None:
        shape = {key: value for key, value in simple_values(scheduler_state, _POSITION).items() if key[:1] != "_"}
    else:
        settings["scheduler"] = scalar(lookup(config, "scheduler", "type"))
    if scheduler_state is None:
        settings["scheduler"] = None
    for key, one in simple_values(shape).items():
        # A list has a value for each group, and regrouping alone changes no setting.
        settings[f"scheduler.{key}"] = one[0] if type(one) is list and len(set(one)) == 1 else one
    return settings


_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def _batch_sizes(world_size: int, total: Any, micro: Any, steps: Any) -> dict[str, int]:
    """A config may give any one or two of the three."""
    total, micro, steps = (value if type(value) is int and value > 0 else None for value in (total, micro, steps))
    if not total and not micro:
        return {}
    steps = steps or (total // (micro * world_size) if total and micro else 1)
    micro = micro or total // (steps * world_size)
    return dict(zip(_BATCH_KEYS, (micro * steps * world_size, micro, steps), strict=True))


def scheduler_steps(state: object) -> int | None:
    """How often a scheduler has stepped, if its state says."""
    if type(steps := scalar(lookup(state, "last_batch_iteration"))) is int:
        return max(0, steps + 1)
    steps = scalar(lookup(state, "last_epoch"))
    return max(0, steps) if type(steps) is int else None


def loss_scale(scaler: object) -> dict[str, int | float]:
    """The position of a dynamic loss scaler, from its attributes."""
    keys = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
    found = {key: value for key in keys if type(value := scalar(lookup(scaler, key))) in (int, float)}
    return found if "last_overflow_iter" in found else {}
