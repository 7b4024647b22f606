"""Moving a learning-rate schedule to a step, keeping its own length and peak.

A saved `state_dict` would bring the old ones back. So the running schedule is stepped instead, which is also exact for
those that compute each rate from the one before. Only a schedule that follows a metric has to take its saved state.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import lr_scheduler

from zeroload.core.errors import UnsupportedError
from zeroload.formats.deepspeed import settings

_POSITION_ARGUMENTS = {"epoch", "last_batch_iteration", "batch_iteration"}


def state_of(scheduler: Any) -> dict[str, Any] | None:
    """Its attributes, and the arguments of its function where those show, as with transformers' schedules."""
    if scheduler is None:
        return None
    function = next(iter(getattr(scheduler, "lr_lambdas", ())), None)
    return (function.keywords if isinstance(function, functools.partial) else {}) | vars(scheduler)


def inputs_of(scheduler: Any) -> list[str]:
    """What it steps with, if its rate is no function of the step."""
    return sorted(set(inspect.signature(scheduler.step).parameters) - _POSITION_ARGUMENTS) if scheduler else []


def progress_of(scheduler: Any, saved: object) -> dict[str, Any]:
    """The `saved` state of a schedule that has inputs, with the running one's arguments."""
    own = scheduler.state_dict() if hasattr(scheduler, "state_dict") else None
    arguments = inspect.signature(type(scheduler)).parameters
    # ReduceLROnPlateau keeps `min_lr` as `min_lrs` and `default_min_lr`.
    kept = {key for key in own or () if {key, key.removeprefix("default_").removesuffix("s")} & arguments.keys()}
    kept -= {"last_epoch"}
    if own is None or type(saved) is not dict or any(key[:1] != "_" for key in own.keys() - kept - saved.keys()):
        raise UnsupportedError(
            f"The scheduler {type(scheduler).__name__} steps with {', '.join(inputs_of(scheduler))}, so its rate is no "
            "function of the step, and the checkpoint doesn't hold its state. Nothing was changed. To start it anew, "
            "keep it out of deepspeed.initialize and step it yourself."
        )
    return saved | {key: own[key] for key in kept}


def prepare_restore(scheduler: Any, groups: list[dict[str, Any]], taken: int, steps: int) -> Callable[[], None]:
    """Try the move from step `taken` to `steps` and undo it. Returns the function that makes it for good."""
    if scheduler is None or inputs_of(scheduler):
        return lambda: None
    name = type(scheduler).__name__
    undo = _snapshot(scheduler, groups)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That the optimizer has not stepped yet.
            _move(scheduler, taken, steps)
        return _snapshot(scheduler, groups)
    except ValueError as error:
        raise UnsupportedError(f"The scheduler {name} can't move to step {steps}: {error}") from error
    finally:
        undo()


def _move(scheduler: Any, taken: int, steps: int) -> None:
    position = settings.scheduler_steps(vars(scheduler))
    position = taken if position is None else position
    if position == steps:
        return
    if type(scheduler).__module__ == "deepspeed.runtime.lr_schedules":
        scheduler.step(steps - 1)
    elif type(scheduler) is lr_scheduler.LambdaLR:
        scheduler.last_epoch = steps - 1
        scheduler.step()
    elif position > steps:
        raise ValueError(f"it is already at step {position}, and can't go back. Resume into a new engine.")
    else:
        for _ in range(steps - position):
            scheduler.step()


def _snapshot(scheduler: Any, groups: list[dict[str, Any]]) -> Callable[[], None]:
    # A scheduler may drive others. Optimizers step too, but only their groups change.
    family = [scheduler]
    for one in family:
        held = [item for value in vars(one).values() for item in (value if type(value) in (list, tuple) else [value])]
        stepping = (item for item in held if hasattr(item, "step") and hasattr(item, "optimizer"))
        family += [item for item in stepping if not hasattr(item, "param_groups") and item not in family]
    tables: list[Any] = [*groups, *map(vars, family)]
    copies = [{key: value.copy() if type(value) in (list, dict) else value for key, value in t.items()} for t in tables]
    rates = [(group["lr"], group["lr"].clone()) for group in groups if isinstance(group.get("lr"), torch.Tensor)]

    def restore() -> None:
        for table, old in zip(tables, copies, strict=True):
            for key in table.keys() - old.keys():
                del table[key]
            table.update({key: value for key, value in old.items() if key != "params"})
        for rate, old_rate in rates:
            rate.copy_(old_rate)

    return restore
