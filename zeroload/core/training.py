"""Training state by parameter name: the optimizer's, the run's progress, and what each rank has for itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

from zeroload.core import dtypes
from zeroload.core.names import rekeyed

T = TypeVar("T")
U = TypeVar("U")

MASTERS, RANDOM, MOMENT = "masters", "random", "optimizer."
BY_RANK, SAMPLES, VERBATIM = "by_rank", "samples", "verbatim"
AGES_KEY = "zeroload_ages"
"""In an optimizer's state dict: the name, first element and scalars of what steps apart from its flat tensor."""
ADAM = "Adam"
"""The kind of optimizer that Adam and AdamW are, whoever implements them."""

Scalars = dict[str, int | float]


class StateGroup(NamedTuple):
    """Trained parameters that have one group and the same scalars in the optimizer's state, such as `step`."""

    names: list[str]
    group: int
    scalars: Scalars
    start: int = 0
    """The element from which on they apply. Rows that were added to a parameter are younger than the rest."""


@dataclass
class Record:
    """Everything but the tensors."""

    global_steps: int
    global_samples: int
    skipped_steps: int
    scheduler_steps: int | None
    loss_scale: dict[str, int | float]
    """Empty unless it is dynamic."""
    optimizer: str | None
    """Its kind, where that is known."""
    groups: list[dict[str, Any]]
    """Each group's hyperparameters."""
    cohorts: list[StateGroup]
    settings: dict[str, Any]
    client_states: list[dict[Any, Any]]
    """Each rank's, frozen."""
    lost_client_state: dict[str, str] = field(default_factory=dict)
    """The keys whose values are not plain data, with the reasons."""
    default_lr: float | None = None
    """The rate that the optimizer was made with, where that is known."""
    helpers: dict[str, Any] = field(default_factory=dict)
    """The frozen state dicts of the engine's sampler, gradient scaler and the like."""
    sampled: dict[str, list[int]] = field(default_factory=dict)
    """The shapes of the frozen parameters that were left out, and have `SAMPLES`."""
    save: str | None = None
    """The identity of the save that it belongs to."""


@dataclass
class Training(Generic[T]):
    record: Record
    tensors: dict[str, dict[str, T]]
    """By role and name. A moment's role is `MOMENT` and its key; under `RANDOM` and `BY_RANK`, each rank has a row."""

    @property
    def moments(self) -> dict[str, dict[str, T]]:
        return {role.removeprefix(MOMENT): named for role, named in self.tensors.items() if role.startswith(MOMENT)}

    def parameter_names(self) -> list[str]:
        """Of all the model's tensors and extra state that it knows anything about."""
        trained = (name for cohort in self.record.cohorts for name in cohort.names)
        others = (name for role in (BY_RANK, SAMPLES) for name in self.tensors.get(role, ()))
        return list(dict.fromkeys([*trained, *others]))

    def distinct(self) -> list[tuple[str, tuple[str, ...], T]]:
        """Each tensor once, with its role and names, in the order in which they are written."""
        found: dict[tuple[str, int], tuple[list[str], T]] = {}
        for role, named in self.tensors.items():
            for name, tensor in named.items():
                found.setdefault((role, id(tensor)), ([], tensor))[0].append(name)
        return [(role, tuple(names), tensor) for (role, _), (names, tensor) in found.items()]

    def mapped(self, function: Callable[[T], U]) -> Training[U]:
        """With each tensor replaced. Ties stay ties."""
        distinct = {id(tensor): tensor for named in self.tensors.values() for tensor in named.values()}
        made = {key: function(tensor) for key, tensor in distinct.items()}
        tensors = {role: {name: made[id(t)] for name, t in named.items()} for role, named in self.tensors.items()}
        return Training(self.record, tensors)

    def renamed(self, names: Mapping[str, str]) -> Training[T]:
        """Parameters without a new name are dropped."""
        cohorts = [c._replace(names=[names[name] for name in c.names if name in names]) for c in self.record.cohorts]
        sampled = rekeyed(self.record.sampled, names)
        by_name = self.tensors.keys() - {MASTERS, RANDOM, VERBATIM}
        tensors = {role: rekeyed(self.tensors[role], names) for role in by_name}
        record = replace(self.record, cohorts=[c for c in cohorts if c.names], sampled=sampled)
        return Training(record, self.tensors | tensors)


def masters_of(exact: Mapping[str, Any], written: Mapping[str, str]) -> dict[str, Any]:
    """Of the `exact` tensors, those that are rounded in the weights, whose dtypes `written` gives."""
    return {name: t for name, t in exact.items() if name in written and dtypes.rounds(t.dtype, written[name])}


def cohorts_of(parameters: Iterable[tuple[str, int, Scalars] | tuple[str, int, Scalars, int]]) -> list[StateGroup]:
    """From each parameter's name, group and scalars, and the element from which on they apply."""
    cohorts: dict[object, StateGroup] = {}
    for name, group, scalars, *start in parameters:
        cohort = StateGroup([], group, scalars, *start)
        cohorts.setdefault((group, cohort.start, *scalars.items()), cohort).names.append(name)
    return list(cohorts.values())


def with_fused_counts(cohorts: list[StateGroup]) -> list[StateGroup]:
    """FusedAdam counts the steps of a whole group in its last parameter, and leaves the others' at 0."""
    most: dict[int, int | float] = {}
    for cohort in cohorts:
        most[cohort.group] = max(most.get(cohort.group, 0), cohort.scalars.get("step", 0))
    return [c._replace(scalars={"step": most[c.group]}) if c.scalars == {"step": 0} else c for c in cohorts]


def scheduler_steps(state: object) -> int | None:
    """How often a scheduler has stepped, if its state says."""
    if not isinstance(state, dict):
        return None
    if type(steps := state.get("last_batch_iteration")) is int:
        return max(0, steps + 1)
    return max(0, steps) if type(steps := state.get("last_epoch")) is int else None


def simple_values(values: object, ignored: Iterable[str] = ()) -> dict[str, Any]:
    """The numbers, texts and short lists of them in a dict of settings, as JSON will give them back."""

    def is_simple(value: object) -> bool:
        return value is None or type(value) in (bool, int, float, str)

    pairs = values.items() if isinstance(values, dict) else ()
    listed = {key: list(value) if type(value) is tuple else value for key, value in pairs if type(key) is str}
    return {
        key: value
        for key, value in listed.items()
        if key not in ignored and (all(map(is_simple, value)) if type(value) is list else is_simple(value))
    }
