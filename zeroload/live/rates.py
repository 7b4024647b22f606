"""Rates that are progress and not a setting: those that a schedule has moved, where we can't move it ourselves.

A scheduler's state dict doesn't hold the current rate, since PyTorch counts on the optimizer's to bring it back.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from zeroload.formats import settings
from zeroload.formats.training import Record

Group = dict[str, Any]


def follow(
    groups: Sequence[Group], saved: Sequence[Group | None], record: Record, default: Any, driven: Callable[[], bool]
) -> None:
    """Put each group's rate where its `saved` group's was, in proportion if this job starts from another rate.

    `default` is the optimizer's own rate. `driven` says that this job has a schedule even if no group shows it.
    """
    is_rescaled = record.default_lr not in (None, default)
    for group, old in zip(groups, saved, strict=True):
        like = old or record.groups[0]
        if "lr" not in like or "lr" not in group:
            continue
        if "initial_lr" in like:  # PyTorch's schedulers leave this mark, but for ReduceLROnPlateau.
            base, old_base = float(group["initial_lr" if "initial_lr" in group else "lr"]), like["initial_lr"]
            # With the same rate as ever, the schedule may be yet to be made.
            is_same = base == old_base and record.settings.get("scheduler") is None
            if not ("initial_lr" in group or is_same or driven()):
                continue
            group.setdefault("initial_lr", base)
        elif old and "initial_lr" not in group and (old["lr"] != float(group["lr"]) or is_rescaled) and driven():
            is_known = record.default_lr and float(group["lr"]) == default
            base, old_base = (default, record.default_lr) if is_known else (1, 1)
        else:
            continue
        assign(group, {"lr": like["lr"] if base == old_base or not old_base else like["lr"] / old_base * base})
        if "base_momentum" in like:  # Cyclic schedules move this too.
            assign(group, {key: like[key] for key in ("betas", "momentum") if key in like and key in group})


def assign(group: Group, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(group.get(key), torch.Tensor):
            group[key].fill_(value)
        else:
            group[key] = tuple(value) if isinstance(group.get(key), tuple) else value


def has_outside_schedule(optimizers: Sequence[Any], client_state: Mapping[Any, Any]) -> bool:
    """Whether a scheduler's state was saved, or a scheduler refers to the optimizer. That looks at every object."""

    def is_schedule(state: object) -> bool:
        return type(state) is dict and settings.scheduler_steps(state) is not None

    def nested(values: Iterable[Any]) -> Iterable[Any]:
        for value in values:
            yield value
            if type(value) in (dict, list, tuple):
                yield from nested(value.values() if type(value) is dict else value)

    if any(map(is_schedule, nested(client_state.values()))):
        return True
    # Whether an object or its dict is found depends on the release of Python.
    found = gc.get_referrers(*optimizers)
    return any(is_schedule(one if type(one) is dict else getattr(one, "__dict__", None)) for one in found)
