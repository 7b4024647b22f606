"""Moving a learning-rate schedule to a step, keeping its own length and peak.

A saved `state_dict` would bring the old ones back. So the running schedule is stepped instead, which is also exact for
those that compute each rate from the one before. Only a schedule that follows a metric has to take its saved state.

One that we can't step, because it follows a metric or lies outside the engine, gets its saved rates back. Its state
dict doesn't hold them, since PyTorch counts on the optimizer's.
"""

from __future__ import annotations

import functools
import gc
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import lr_scheduler

from zeroload.core.errors import UnsupportedError
from zeroload.core.training import Record, scheduler_steps

Group = dict[str, Any]

_POSITION_ARGUMENTS = {"epoch", "last_batch_iteration", "batch_iteration"}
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


def prepare_move(scheduler: Any, groups: list[Group], taken: int, steps: int) -> Callable[[], None]:
    """Try the move from step `taken` to `steps` and undo it. Returns the function that makes it for good."""
    if scheduler is None or inputs_of(scheduler):
        return lambda: None
    name = type(scheduler).__name__
    undo, before = _snapshot(scheduler, groups), [dict(group) for group in groups]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That the optimizer has not stepped yet.
            _move(scheduler, taken, steps)
        # Some optimizers keep their own progress in the groups, which is restored meanwhile.
        moved = [
            {k: v for k, v in g.items() if k not in old or old[k] is not v}
            for g, old in zip(groups, before, strict=True)
        ]
        return _snapshot(scheduler, groups, moved)
    except ValueError as error:
        raise UnsupportedError(f"The scheduler {name} can't move to step {steps}: {error}") from error
    finally:
        undo()


def _move(scheduler: Any, taken: int, steps: int) -> None:
    position = scheduler_steps(vars(scheduler))
    position = taken if position is None else position
    if position == steps:
        return
    if type(scheduler).__module__ == "deepspeed.runtime.lr_schedules":
        scheduler.step(steps - 1)
    elif type(scheduler) is lr_scheduler.LambdaLR:
        scheduler.last_epoch = steps - 1
        scheduler.step()
    elif position > steps:
        raise ValueError(f"it is already at step {position}, and can't go back. Resume with a new one.")
    else:
        for _ in range(steps - position):
            scheduler.step()


def _snapshot(scheduler: Any, groups: list[Group], changes: list[Group] | None = None) -> Callable[[], None]:
    """Given `changes`, only those are put into the groups."""
    # A scheduler may drive others. Optimizers step too, but only their groups change.
    family = [scheduler]
    for one in family:
        held = [item for value in vars(one).values() for item in (value if type(value) in (list, tuple) else [value])]
        stepping = (item for item in held if hasattr(item, "step") and hasattr(item, "optimizer"))
        family += [item for item in stepping if not hasattr(item, "param_groups") and item not in family]
    tables: list[Any] = [*(groups if changes is None else ()), *map(vars, family)]
    copies = [{key: value.copy() if type(value) in (list, dict) else value for key, value in t.items()} for t in tables]
    rates = [(group["lr"], group["lr"].clone()) for group in groups if isinstance(group.get("lr"), torch.Tensor)]

    def restore() -> None:
        for table, old in zip(tables, copies, strict=True):
            for key in table.keys() - old.keys():
                del table[key]
            table.update({key: value for key, value in old.items() if key != "params"})
        for group, change in zip(groups, changes or (), strict=False):
            group.update(change)
        for rate, old_rate in rates:
            rate.copy_(old_rate)

    return restore


def restore_rates(run: Any, inner: Any, saved: Sequence[Group | None], record: Record, default: Any) -> list[str]:
    """If this job has a schedule, put each group's rate where its `saved` group's was. Returns notes for the report.

    `run` has the `lr_scheduler` and the outer `optimizer`. `default` is the inner optimizer's own rate.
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
    is_driven = has_mark or run.lr_scheduler is not None or _has_scheduler(inner, run.optimizer)
    has_state = any(map(_is_schedule, _nested(next(iter(record.client_states), {}).values())))
    if not is_driven and not (has_state and record.default_lr in (None, default)):
        return [_NOT_RESTORED] if inner in _marked else []
    for group, move in zip(groups, moves, strict=True):
        assign(group, move)
    if is_driven:
        return [_RESTORED] if run.lr_scheduler is None else []
    _undo_unless_scheduled(run, inner, moves, own)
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


def _undo_unless_scheduled(run: Any, inner: Any, moves: list[Group], own: list[Group]) -> None:
    """A scheduler may be made after `resume`, from the state in `client_state`. Only the next step can tell."""
    pending = list(zip(inner.param_groups, moves, own, strict=True))

    def before_step(*_: Any) -> None:
        if pending and not _has_scheduler(inner, run.optimizer):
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
    return type(state) is dict and scheduler_steps(state) is not None


def _nested(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield value
        if type(value) in (dict, list, tuple):
            yield from _nested(value.values() if type(value) is dict else value)
