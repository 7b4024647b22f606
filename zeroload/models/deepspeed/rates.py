"""Rates that are progress and not a setting: those that a schedule has moved, where we can't move it ourselves.

A scheduler's state dict doesn't hold the current rate, since PyTorch counts on the optimizer's to bring it back.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from zeroload.core.training import Record
from zeroload.formats.deepspeed import settings

Group = dict[str, Any]

_RESTORED = (
    "The rates were restored, for a scheduler outside the engine. Load its state dict, and don't step it up to the "
    "saved step, which would move them a second time."
)
_AWAITED = " There is no such scheduler yet. If there is none at the next step either, this job's own rates apply."
_NOT_RESTORED = (
    "The saved run had a scheduler outside the engine. This job has none, so its own rates apply. To go on at the "
    "saved rates, make the scheduler before resume."
)
# Optimizers whose groups have an `initial_lr` from us, and so not from a scheduler.
_marked: weakref.WeakSet[Any] = weakref.WeakSet()


def follow(engine: Any, inner: Any, saved: Sequence[Group | None], record: Record, default: Any) -> list[str]:
    """If this job has a schedule, put each group's rate where its `saved` group's was. Returns notes for the report.

    `default` is the inner optimizer's own rate.
    """
    groups = inner.param_groups
    has_mark = inner not in _marked and any("initial_lr" in group for group in groups)
    moves = [_moved(group, old, record, default) for group, old in zip(groups, saved, strict=True)]
    for group, move in zip(groups, moves, strict=True):
        if "initial_lr" in move:  # A scheduler that is made with `last_epoch` needs it.
            group["initial_lr"] = move.pop("initial_lr")
            _marked.add(inner)
    own = [_values(group, move) for group, move in zip(groups, moves, strict=True)]
    if own == moves:
        return []
    is_driven = has_mark or engine.lr_scheduler is not None or _has_scheduler(inner, engine.optimizer)
    has_state = any(map(_is_schedule, _nested(next(iter(record.client_states), {}).values())))
    if not is_driven and not (has_state and record.default_lr in (None, default)):
        return [_NOT_RESTORED] if inner in _marked else []
    for group, move in zip(groups, moves, strict=True):
        assign(group, move)
    if is_driven:
        return [_RESTORED] if engine.lr_scheduler is None else []
    _undo_unless_scheduled(engine, inner, moves, own)
    return [_RESTORED + _AWAITED]


def _moved(group: Group, old: Group | None, record: Record, default: Any) -> Group:
    """What the saved schedule would have changed in this group: in proportion, if it starts from another rate."""
    like = old or record.groups[0]
    if "lr" not in like or "lr" not in group:
        return {}
    rate, move = float(group["lr"]), {}
    if "initial_lr" in like:  # PyTorch's schedulers leave this mark, but for ReduceLROnPlateau.
        base, old_base = float(group.get("initial_lr", rate)), like["initial_lr"]
        if "initial_lr" not in group:
            if base != old_base or record.settings.get("scheduler") is not None:
                return {}
            move["initial_lr"] = base
    elif old and "initial_lr" not in group:
        base, old_base = (default, record.default_lr) if rate == default else (1, 1)
    else:
        return {}
    move["lr"] = like["lr"] if base == old_base or not old_base else like["lr"] / old_base * base
    if "base_momentum" in like:  # Cyclic schedules move this too.
        move |= {key: like[key] for key in ("betas", "momentum") if key in like and key in group}
    return move


def _undo_unless_scheduled(engine: Any, inner: Any, moves: list[Group], own: list[Group]) -> None:
    """A scheduler may be made after `resume`, from the state in `client_state`. Only the next step can tell."""
    pending = list(zip(inner.param_groups, moves, own, strict=True))

    def before_step(*_: Any) -> None:
        if pending and not _has_scheduler(inner, engine.optimizer):
            for group, move, values in pending:
                if _values(group, move) == move:  # Else the loop has set it since.
                    assign(group, values)
        pending.clear()

    inner.register_step_pre_hook(before_step)


def _values(group: Group, keys: Iterable[str]) -> Group:
    """In the form that a record has them."""
    return {key: list(group[key]) if key == "betas" else float(group[key]) for key in keys}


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
