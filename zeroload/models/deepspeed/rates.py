"""Rates that are progress and not a setting: those that a schedule has moved, where we can't move it ourselves.

A scheduler's state dict doesn't hold the current rate, since PyTorch counts on the optimizer's to bring it back.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from zeroload.core.training import Record
from zeroload.formats.deepspeed import settings

Group = dict[str, Any]


def follow(engine: Any, inner: Any, saved: Sequence[Group | None], record: Record, default: Any) -> None:
    """Put each group's rate where its `saved` group's was, in proportion if this job starts from another rate.

    `default` is the inner optimizer's own rate. A job that shows no schedule, and has a new rate, keeps that.
    """
    is_new = record.default_lr not in (None, default)

    @functools.cache
    def is_driven() -> bool:
        may_come_later = not is_new and any(map(_is_schedule, _nested(next(iter(record.client_states), {}).values())))
        return engine.lr_scheduler is not None or may_come_later or _has_scheduler(inner, engine.optimizer)

    for group, old in zip(inner.param_groups, saved, strict=True):
        like = old or record.groups[0]
        if "lr" not in like or "lr" not in group:
            continue
        rate = float(group["lr"])
        if "initial_lr" in like:  # PyTorch's schedulers leave this mark, but for ReduceLROnPlateau.
            base, old_base = float(group.get("initial_lr", rate)), like["initial_lr"]
            may_come_later = base == old_base and record.settings.get("scheduler") is None
            if "initial_lr" not in group and not may_come_later:
                continue
            group.setdefault("initial_lr", base)
        elif old and "initial_lr" not in group and (old["lr"] != rate or is_new) and is_driven():
            base, old_base = (default, record.default_lr) if is_new and rate == default else (1, 1)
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


def _has_scheduler(*optimizers: Any) -> bool:
    """It looks at every object. Whether that finds a scheduler or its dict depends on the release of Python."""
    found = gc.get_referrers(*optimizers)
    return any(_is_schedule(one if type(one) is dict else getattr(one, "__dict__", None)) for one in found)


def _is_schedule(state: object) -> bool:
    return type(state) is dict and settings.scheduler_steps(state) is not None


def _nested(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield value
        if type(value) in (dict, list, tuple):
            yield from _nested(value.values() if type(value) is dict else value)
