"""The inner optimizer's state: what form it has, reading it, and making room to restore it.

Optimizers make their state at their first step, so there may be none to look at. We learn its form from a second
instance of the class, which takes two steps on a small parameter.
"""

from __future__ import annotations

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from zeroload.core.errors import UnsupportedError
from zeroload.core.runs import Run
from zeroload.core.training import ADAM, Scalars, simple_values
from zeroload.models.deepspeed import ages, nvme
from zeroload.models.deepspeed.ages import Age, Stretch
from zeroload.models.deepspeed.optimizers import FlatGroup
from zeroload.models.deepspeed.partitions import is_partitioned
from zeroload.transfer.memory import local

_FUSED_ADAM = "deepspeed.ops.adam.fused_adam"
MUON = "MuonWithAuxAdam"
_DEEPSPEED_ADAMS = {_FUSED_ADAM, "deepspeed.ops.adam.cpu_adam"}
# 8-bit optimizers keep smaller parameters' state in fp32.
_PROBE_SHAPE = (64, 65)
# These choose an implementation or are labels, and don't change what it computes.
_IMPLEMENTATION = ("params", "step", "foreach", "fused", "capturable", "differentiable", "param_names", "name")
# At stage 3, `offload_states` keeps each moment's host buffer in the state, and `reload_states` copies from there.
_OFFLOADED = "_offload_buffer"


class NotSplittable(UnsupportedError):
    """An optimizer's state is not one value for each element, and some numbers."""


@dataclass
class StateSchema:
    kind: str
    moments: dict[str, torch.Tensor]
    """For each per-element tensor, one element as it starts."""
    scalars: dict[str, Any]
    """An example of each, for its type and device."""
    made_at_once: dict[str, Any] = field(default_factory=dict)
    """The state that the constructor makes, if it does."""
    progress: tuple[str, ...] = ()
    """The keys of its parameter group that are state, and no settings."""

    @property
    def first_scalars(self) -> Scalars | None:
        """Before the first step. None if only the optimizer can tell, by taking it."""
        if self.made_at_once:
            return {key: float(value) for key, value in self.made_at_once.items() if key in self.scalars}
        return dict.fromkeys(self.scalars, 0) if self.kind == ADAM else None


class State(NamedTuple):
    """A flat group's. All are empty before its first step."""

    moments: dict[str, torch.Tensor]
    scalars: Scalars
    others: list[tuple[Stretch, Scalars | None]]
    """The elements that have other scalars, or none yet."""


def schemas_of(flats: Iterable[FlatGroup]) -> dict[FlatGroup, StateSchema]:
    known: dict[object, StateSchema] = {}
    schemas = {}
    for flat in flats:
        memory = flat.memory
        key = (id(flat.optimizer), flat.group, bool(flat.swapped), memory.device, memory.dtype, memory.dim() > 1)
        if key not in known:
            known[key] = _form(flat)
        schemas[flat] = known[key]
    return schemas


def schemas_for_reset(flats: Iterable[FlatGroup]) -> dict[FlatGroup, StateSchema]:
    schemas = schemas_of(flats)
    for flat in (flat for flat, schema in schemas.items() if schema.progress):
        raise _other_state(flat.optimizer, "counts its steps by the parameter group")
    read(schemas)
    return schemas


def hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    def number(value: Any) -> Any:
        return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value

    return simple_values({key: number(value) for key, value in group.items()}, _IMPLEMENTATION)


def read(schemas: Mapping[FlatGroup, StateSchema]) -> dict[FlatGroup, State]:
    states = {flat: _read(flat, schema) for flat, schema in schemas.items()}
    for flats in _counted_together(schemas):
        stepped = [states[flat].scalars for flat in flats if states[flat].scalars and ages.of(flat) is None]
        step = max((scalars["step"] for scalars in stepped), default=0)
        for scalars in stepped:
            scalars["step"] = step
    return states


def _read(flat: FlatGroup, schema: StateSchema) -> State:
    moments, scalars = {}, {}
    if flat.covered is not None and not flat.optimizer.state.get(flat.memory):  # A rank may never make any.
        clear(flat, schema)
    for key, value in flat.optimizer.state.get(flat.memory, {}).items():
        if key in schema.moments and isinstance(value, torch.Tensor) and value.shape == flat.moment_shape:
            moments[key] = value
        elif key in schema.scalars:
            # Adafactor's is of this rank's elements, and each step computes it before it uses it.
            scalars[key] = 0.0 if (schema.kind, key) == ("Adafactor", "RMS") else value
        elif value is not None and not str(key).endswith(_OFFLOADED):
            raise _other_state(flat.optimizer, f"keeps {key!r}")
    by_age = ((age, ages.numbers(age.scalars) or None) for age in ages.of(flat) or ())
    return State(moments, ages.numbers(scalars), [(one, numbers) for age, numbers in by_age for one in age.stretches])


def _counted_together(flats: Iterable[FlatGroup]) -> list[list[FlatGroup]]:
    """FusedAdam steps all the tensors of a group by the count of the last, and advances only that."""
    groups = defaultdict(list)
    for flat in flats:
        is_fused = any(kind.__module__ == _FUSED_ADAM for kind in type(flat.optimizer).__mro__)
        if is_fused and len(flat.optimizer.param_groups[flat.group]["params"]) > 1:
            groups[id(flat.optimizer), flat.group].append(flat)
    return list(groups.values())


def separate_counts(schemas: Mapping[FlatGroup, StateSchema]) -> None:
    """Once each flat group has its own count, have those step apart that would get another's."""
    for flats in _counted_together(schemas):
        steps = {flat: _read(flat, schemas[flat]).scalars.get("step", 0) for flat in flats}
        most = max(steps.values())
        for flat in flats:
            if steps[flat] != most:
                ages.keep_apart(flat, schemas[flat].moments, ages.of(flat) or [])


def reset(schemas: Mapping[FlatGroup, StateSchema], names: Mapping[int, str]) -> None:
    """Start the state of some parameters anew. `names` has theirs, by their ids."""
    fresh = set(names.values())
    for flat, state in read(schemas).items():
        chosen = [Stretch(names[id(one)], 0, piece.locate(piece.run)) for one, piece in flat.pieces if id(one) in names]
        kept = [piece.locate(piece.run) for one, piece in flat.pieces if id(one) not in names]
        if not kept:
            clear(flat, schemas[flat])
        elif state.moments or state.scalars:
            others = [(stretch, scalars) for stretch, scalars in state.others if stretch.name not in fresh]
            others += [(stretch, None) for stretch in chosen]
            prepare(flat, schemas[flat], state.scalars, kept, others)
    separate_counts(schemas)


def clear(flat: FlatGroup, schema: StateSchema) -> None:
    """As before the first step."""
    if schema.made_at_once:
        prepare(flat, schema, schema.first_scalars or {}, [], [])
    else:
        ages.forget(flat)
        flat.optimizer.state.pop(flat.memory, None)
        if flat.swapped:
            flat.swapped.drop_state()


def prepare(
    flat: FlatGroup,
    schema: StateSchema,
    scalars: Scalars,
    filled: list[Run],
    others: list[tuple[Stretch, Scalars | None]],
) -> dict[str, Any]:
    """Set the scalars, and give the moments their starting value except in the runs that the caller will fill."""
    state, memory = flat.optimizer.state[flat.memory], flat.memory.detach()
    state.update(ages.like(schema.scalars, scalars))
    _set_ages(flat, schema, scalars, others)
    # Only those that are absent: DeepSpeed keeps views of the others.
    absent = [key for key in schema.moments if not torch.is_tensor(state.get(key)) or state[key].is_meta]
    if flat.swapped:
        flat.swapped.add_state(state, absent)
    if flat.covered is not None:
        state.update({key: schema.moments[key].new_empty(flat.moment_shape) for key in absent})
        filled, absent = [flat.covered[run.offset] for run in filled if run.length], []
    for key in () if flat.swapped else absent:
        state[key] = torch.empty_like(memory, dtype=schema.moments[key].dtype, device=_home(flat))
        if "optim_states" in flat.offloaded and is_partitioned(flat.pieces[0][0]):
            state[key + _OFFLOADED] = state[key].detach()
    for key, start in schema.moments.items():
        gaps = ages.gaps(filled, flat.swapped.numel if flat.swapped else local(state[key]).numel())
        if gaps and not memory.is_contiguous():
            local(state[key]).copy_(start)
            continue
        for gap in gaps:
            if flat.swapped:
                nvme.fill(flat.swapped.file_of(state[key]), gap, start.to(state[key].dtype))
            else:
                local(state[key]).view(-1)[gap.offset : gap.stop].copy_(start)
    return state


def _set_ages(flat: FlatGroup, schema: StateSchema, own: Scalars, others: list[tuple[Stretch, Scalars | None]]) -> None:
    found: dict[object, Age] = {}
    for stretch, given in others:
        scalars = schema.first_scalars if given is None else given
        if scalars != own:
            key = scalars and tuple(scalars.items())
            found.setdefault(key, Age([], scalars and ages.like(schema.scalars, scalars))).stretches.append(stretch)
    if found:
        ages.keep_apart(flat, schema.moments, list(found.values()))
    else:
        ages.forget(flat)


def _home(flat: FlatGroup) -> torch.device | str:
    """Where `reload_states` expects a moment: it moves the moments and the masters apart."""
    if not flat.offloaded & {"optim_states", "hp_params"}:
        return flat.memory.device
    from deepspeed import get_accelerator

    return "cpu" if "optim_states" in flat.offloaded else get_accelerator().current_device_name()


def _form(flat: FlatGroup) -> StateSchema:
    optimizer = flat.optimizer
    if any(group.get("use_muon") for group in optimizer.param_groups):
        return _muon_form(flat)
    return _schema_in(optimizer, optimizer.param_groups[flat.group], local(flat.memory))


def _muon_form(flat: FlatGroup) -> StateSchema:
    """DeepSpeed keeps the momentum itself. The other groups are an Adam's."""
    optimizer, memory = flat.optimizer, flat.memory
    group = optimizer.param_groups[flat.group]
    if type(optimizer).__name__ != MUON or flat.swapped:
        raise _other_state(optimizer, "is not DeepSpeed's own Muon, or is on NVMe")
    if group["use_muon"]:
        first = {"momentum_buffer": _first_momentum(flat)}
        return StateSchema(MUON, first, {}, made_at_once=first)
    adam = getattr(optimizer, "aux_optimizer", None)
    return replace(_schema_in(adam, group, memory) if adam else _adam_form(memory.new_zeros(())), kind=MUON)


def _first_momentum(flat: FlatGroup) -> torch.Tensor:
    """One element of it. It lies like the master, except at stages 1 and 2 without offload."""
    zero, memory = flat.wrapper, flat.memory
    if all(is_partitioned(one) for one, _ in flat.pieces):
        momentum = flat.optimizer.state.get(memory, {}).get("momentum_buffer")
        if getattr(momentum, "shape", None) == memory.shape:
            return momentum.new_zeros(())
    elif hasattr(zero, "params_in_partition") and not zero.cpu_offload:
        own = [one for one, piece in flat.pieces if piece.run.length]
        if [*map(id, own)] == [*map(id, zero.params_in_partition[flat.group])]:
            flat.cover_whole_parameters()
            is_wide = getattr(zero, "use_grad_accum_attribute", False)
            return memory.new_zeros((), dtype=zero.gradient_accumulation_dtype if is_wide else zero.dtype)
    elif memory.dim() > 1 or hasattr(zero, "_apply_muon_updates_cpu_offload") or hasattr(zero, "_uses_muon"):
        return memory.new_zeros(())
    raise _other_state(flat.optimizer, "has its momentum in a place that zeroload doesn't know")


def _adam_form(zero: torch.Tensor) -> StateSchema:
    return StateSchema(ADAM, {"exp_avg": zero, "exp_avg_sq": zero}, {"step": 0})


def _schema_in(optimizer: Any, group: dict[str, Any], memory: torch.Tensor) -> StateSchema:
    for kind in type(optimizer).__mro__:
        # A second instance would load their compiled code.
        if hasattr(kind, "step") and inspect.unwrap(kind.step).__module__ in _DEEPSPEED_ADAMS:
            is_wide = getattr(optimizer, "fp32_optimizer_states", False)
            return _adam_form(memory.new_zeros((), dtype=torch.float32 if is_wide else None))
        if kind is torch.optim.Optimizer:
            break
        # Zero, so that weight decay adds nothing to the state.
        parameter = memory.new_zeros(_PROBE_SHAPE if memory.dim() > 1 else (math.prod(_PROBE_SHAPE),)).requires_grad_()
        accepted = inspect.signature(kind).parameters
        try:
            second = kind(
                [
                    copy.deepcopy({key: value for key, value in group.items() if key != "params"})
                    | {"params": [parameter]}
                ],
                **{key: value for key, value in optimizer.defaults.items() if key in accepted},
            )
        except (TypeError, ValueError):
            continue  # A subclass that takes other arguments: its base may tell.
        return _watch_a_step(optimizer, second, parameter)
    raise _other_state(optimizer, "can't be built from its own defaults, so its state is unknown")


def _watch_a_step(optimizer: Any, second: Any, parameter: torch.Tensor) -> StateSchema:
    def outside_state() -> object:
        own = {key: value for key, value in simple_values(vars(second)).items() if type(value) is not bool}
        return second.param_groups[0].get("step"), own, [key for key in second.state if key is not parameter]

    made_at_once, before = copy.deepcopy(second.state.get(parameter, {})), outside_state()
    settings, states = hyperparameters(second.param_groups[0]), []
    try:
        getattr(second, "train", lambda: None)()  # A schedule-free optimizer steps only in this mode.
        # The first step shows how the state starts. Some optimizers count only a step that has a gradient.
        for gradient in (0, 1):
            parameter.grad = torch.full_like(parameter, gradient)
            second.step()
            states.append(copy.deepcopy(second.state[parameter]))
    except Exception as error:
        raise _other_state(optimizer, f"fails a plain step() ({error})") from error
    if outside_state() != before or states[0].keys() != states[1].keys():
        raise _other_state(optimizer, "keeps progress outside its `state`")
    is_adam = isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)
    schema = StateSchema(ADAM if is_adam else type(optimizer).__name__, {}, {}, made_at_once)
    if changed := {key for key, one in hyperparameters(second.param_groups[0]).items() if one != settings.get(key)}:
        # One step doesn't move all of its counters. What the constructor doesn't take is no setting.
        unsettable = hyperparameters(second.defaults).keys() - inspect.signature(type(second)).parameters.keys()
        schema.progress = tuple(sorted(changed | unsettable))
    for key, value in states[0].items():
        if isinstance(value, torch.Tensor) and value.shape == parameter.shape and str(key).isidentifier():
            schema.moments[key] = value.detach().flatten()[0]
        elif type(value) in (int, float) or (isinstance(value, torch.Tensor) and value.numel() == 1):
            schema.scalars[key] = value
        elif value is not None:
            raise _other_state(optimizer, f"keeps {key!r}")
    return schema


def _other_state(optimizer: Any, what: str) -> NotSplittable:
    return NotSplittable(
        f"The optimizer {type(optimizer).__name__} {what}, so zeroload can't divide its state by parameter. Nothing "
        "was changed. Such state resumes only from a resumable save in the same set-up, and can't be reset. For the "
        "weights alone, use zeroload.load without reset_optimizer."
    )
