"""Parameters that started training at different steps, in one tensor of the optimizer.

ZeRO gives the optimizer many parameters as one flat tensor, which has one step count. Under a count that is not its
own, a newly trained parameter misses Adam's bias correction, and takes steps several times too large. So for the span
of each step, hooks put views of the tensor in its place: a parameter group for each age, with its own scalars. The
optimizer's own code does the arithmetic, in place, and between steps nothing shows.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from zeroload.core.runs import Run
from zeroload.core.training import AGES_KEY
from zeroload.models.deepspeed.optimizers import FlatGroup
from zeroload.transfer.memory import local

_ATTRIBUTE = "_zeroload_ages"


class Stretch(NamedTuple):
    """Elements of a parameter that don't go by their flat group's scalars."""

    name: str
    start: int
    """The first of them, in the whole parameter."""
    run: Run
    """Where this rank has any of them in the flat group."""


@dataclass
class Age:
    stretches: list[Stretch]
    scalars: dict[str, Any] | None
    """As the optimizer keeps them. None until it has made them, at its first step."""


def of(flat: FlatGroup) -> list[Age] | None:
    """None unless the flat group steps apart from the rest of its parameter group."""
    hooks = vars(flat.optimizer).get(_ATTRIBUTE)
    return hooks.ages.get(flat.memory) if hooks else None


def keep_apart(flat: FlatGroup, moments: Collection[str], ages: list[Age]) -> None:
    if _ATTRIBUTE not in vars(flat.optimizer):
        vars(flat.optimizer)[_ATTRIBUTE] = _Hooks(flat.optimizer)
    hooks = vars(flat.optimizer)[_ATTRIBUTE]
    hooks.ages[flat.memory], hooks.moments[flat.memory] = ages, set(moments)


def forget(flat: FlatGroup) -> None:
    if of(flat) is not None:
        del vars(flat.optimizer)[_ATTRIBUTE].ages[flat.memory]


def numbers(scalars: dict[str, Any] | None) -> dict[str, int | float]:
    return {key: value.item() if torch.is_tensor(value) else value for key, value in (scalars or {}).items()}


def gaps(runs: Iterable[Run], numel: int) -> list[Run]:
    """What the runs leave of that many elements."""
    ends = [*sorted(run for run in runs if run.length), Run(numel, 0)]
    between = (Run(done.stop, run.offset - done.stop) for done, run in zip([Run(0, 0), *ends], ends, strict=False))
    return [gap for gap in between if gap.length > 0]


class _Views(NamedTuple):
    """Those of one age in one flat group, during a step. `age` is None for the flat group's own."""

    memory: torch.Tensor
    age: Age | None
    runs: dict[torch.Tensor, Run]


class _Hooks:
    def __init__(self, optimizer: Any) -> None:
        self.ages: dict[torch.Tensor, list[Age]] = {}
        self.moments: dict[torch.Tensor, set[str]] = {}
        # A stack, since hooks run again where a subclass calls its base's `step`.
        self._steps: list[tuple[list[dict[str, Any]], list[dict[str, Any]], list[_Views]]] = []
        optimizer.register_step_pre_hook(self._split)
        optimizer.register_step_post_hook(self._join)
        optimizer.register_state_dict_post_hook(self._save)
        optimizer.register_load_state_dict_pre_hook(self._load)

    def _split(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        groups, made, firsts = [], [], []
        for group in optimizer.param_groups:
            apart = dict.fromkeys(one for one in group["params"] if one in self.ages and one.grad is not None)
            groups.append(group | {"params": [one for one in group["params"] if one not in apart]} if apart else group)
            firsts.append(groups[-1])
            for memory in apart:
                if not optimizer.state.get(memory):  # The user has cleared it, so all are of one age again.
                    self.ages[memory] = []
                views = list(self._views(optimizer, memory)) if self.ages[memory] else []
                groups += [group | {"params": list(one.runs)} for one in views] or [group | {"params": [memory]}]
                made += views
        self._steps.append((optimizer.param_groups, firsts, made))
        optimizer.param_groups = groups
        if made and kwargs.get("bf16_copy"):
            runs = {view: run for one in made for view, run in one.runs.items()}
            kwargs = kwargs | {"bf16_copy": _copying_views(runs, *kwargs["bf16_copy"])}
        return args, kwargs

    def _views(self, optimizer: Any, memory: Any) -> Iterator[_Views]:
        state, keys = optimizer.state[memory], self.moments[memory]
        own = {key: value for key, value in state.items() if key not in keys and not _is_like(value, memory)}
        numel = local(memory).numel()
        rest = gaps((stretch.run for age in self.ages[memory] for stretch in age.stretches), numel)
        for age in (None, *self.ages[memory]):
            runs = gaps(gaps((one.run for one in age.stretches), numel), numel) if age else rest
            scalars, views = age.scalars if age else own, {}
            # A rank that has none of these elements must count the step too.
            for run in runs or [Run(0, 0)]:
                view = _view(memory.detach(), run)
                view.grad, views[view] = _view(memory.grad, run), run
                if scalars is not None:
                    copies = {key: value.clone() if torch.is_tensor(value) else value for key, value in scalars.items()}
                    optimizer.state[view] = copies | {key: _view(state[key], run) for key in keys}
            yield _Views(memory, age, views)

    def _join(self, optimizer: Any, *_: object) -> None:
        optimizer.param_groups, firsts, made = self._steps.pop()
        for group, stepped in zip(optimizer.param_groups, firsts, strict=True):  # Some count their steps there.
            group.update(stepped, params=group["params"])
        for memory, age, runs in made:
            state, keys = optimizer.state[memory], self.moments[memory]
            for view, run in runs.items():
                stepped = optimizer.state.pop(view)
                for key in keys if age and age.scalars is None else ():
                    _view(state[key], run).copy_(stepped[key])
            # The last view's, since FusedAdam counts only there.
            scalars = {key: value for key, value in stepped.items() if key not in keys and value is not None}
            if age is None:
                state.update(scalars)
            elif scalars:
                age.scalars = scalars
            else:  # It counts nothing, so only its first step was different.
                self.ages[memory] = [other for other in self.ages[memory] if other is not age]

    def _save(self, _: Any, state: dict[str, Any]) -> None:
        """So that `resume` finds them in what `save_checkpoint` writes."""
        ages = (age for some in self.ages.values() for age in some)
        state[AGES_KEY] = [(one.name, one.start, numbers(age.scalars)) for age in ages for one in age.stretches]

    def _load(self, _: Any, state: dict[str, Any]) -> None:
        """`load_checkpoint` replaces the flat groups' scalars, and these must go with them."""
        saved = {(name, start): scalars for name, start, scalars in state.get(AGES_KEY, ())}
        for memory, ages in self.ages.items():
            self.ages[memory] = [age for age in ages if age.stretches[0][:2] in saved]
            for age in self.ages[memory]:
                scalars = saved[age.stretches[0][:2]]
                age.scalars = like(age.scalars, scalars) if age.scalars and scalars else None


def like(examples: dict[str, Any], scalars: dict[str, int | float]) -> dict[str, Any]:
    """Numbers, in the type and on the device in which the optimizer keeps them."""
    return {
        key: torch.full_like(example, scalars[key]) if torch.is_tensor(example) else type(example)(scalars[key])
        for key, example in examples.items()
    }


def _is_like(value: object, memory: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == memory.shape


def _view(tensor: torch.Tensor, run: Run) -> torch.Tensor:
    """Of a tensor that is not flat, a run is whole rows. An empty run gets a new element: kernels skip empty ones."""
    tensor = local(tensor)
    if not run.length:
        return tensor.new_zeros(1)
    row = tensor.numel() // len(tensor)
    return (tensor.narrow_copy if tensor.is_sparse else tensor.narrow)(0, run.offset // row, run.length // row)


def _copying_views(runs: dict[torch.Tensor, Run], numel: int, before: Any, after: Any) -> tuple[int, Any, Any]:
    """DeepSpeedCPUAdam sends each updated piece to the GPU, by its place in the tensor that it steps."""

    def after_piece(view: torch.Tensor, start: int, count: int, values: torch.Tensor) -> None:
        if runs[view].length:
            after(view, runs[view].offset + start, count, values)

    return numel, before, after_piece
