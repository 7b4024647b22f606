"""Training state by parameter name, and our own format for it (docs/resuming.md).

It is a folder beside the weights: a JSON record, and safetensors files of whole, named tensors. The weights' header
names the folder, so whichever weights a reader finds, it finds the state that belongs to them.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Generic, NamedTuple, TypeVar

from zeroload.core import dtypes, limits
from zeroload.core.errors import CheckpointError, UnsupportedError
from zeroload.core.names import rekeyed
from zeroload.formats import plain
from zeroload.formats.torch.unpickling import as_key
from zeroload.storage import folder as folders
from zeroload.storage.local import File

T = TypeVar("T")
U = TypeVar("U")

VERSION = 2
RECORD_NAME = "state.json"
MASTERS, RANDOM, MOMENT = "masters", "random", "optimizer."
BY_RANK, SAMPLES = "by_rank", "samples"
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


_SINCE_VERSION_2 = {"default_lr", "helpers", "sampled", "save"}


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
        tensors = {role: rekeyed(named, names) for role, named in self.tensors.items() if role not in (MASTERS, RANDOM)}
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


def encode(record: Record, files: Mapping[str, list[str]]) -> bytes:
    """The record's file. `files` lists each role's."""
    states = [json.dumps(plain.to_json(state)) for state in record.client_states]
    distinct = {state: index for index, state in enumerate(dict.fromkeys(states))}
    values = {"version": VERSION, **{one.name: getattr(record, one.name) for one in fields(Record)}, "files": files}
    values["cohorts"] = [cohort._asdict() for cohort in record.cohorts]
    values["helpers"] = plain.to_json(record.helpers)
    values["client_states"] = {"values": [*map(json.loads, distinct)], "by_rank": [distinct[s] for s in states]}
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def decode(file: File) -> tuple[Record, dict[str, list[str]]]:
    """The record, and each role's files."""
    values = folders.read_json(file)
    version = values.get("version") if isinstance(values, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise UnsupportedError(
            f"{file.path} is training state of version {version}, and this release reads up to {VERSION}. "
            "Upgrade zeroload."
        )
    try:
        absent = _SINCE_VERSION_2 - values.keys() if version == 1 else ()
        record = Record(**{one.name: values[one.name] for one in fields(Record) if one.name not in absent})
        record.cohorts = [StateGroup(**cohort) for cohort in values["cohorts"]]
        if "helpers" not in absent:
            record.helpers = plain.from_json(record.helpers, as_key)
        if version == 1 and record.settings.get("optimizer") == "FusedAdam":
            record.cohorts = with_fused_counts(record.cohorts)
        states = [plain.from_json(state, as_key) for state in values["client_states"]["values"]]
        record.client_states = [states[index] for index in values["client_states"]["by_rank"]]
        listed = {role: list(names) for role, names in values["files"].items()}
        sound = version in (1, VERSION) and _is_sound(record)
        if sound and all(folders.stays_inside(name) for names in listed.values() for name in names):
            return record, listed
    except (AttributeError, LookupError, TypeError, ValueError):
        pass
    raise CheckpointError(f"{file.path} is not as zeroload writes it. Copy it again, or use another tag.")


def _is_sound(record: Record) -> bool:
    counts = (record.global_steps, record.global_samples, record.skipped_steps, record.scheduler_steps or 0)
    tables = (record.settings, record.lost_client_state, record.helpers, *record.groups, *record.client_states)
    numbers = [*record.loss_scale.values(), *(value for c in record.cohorts for value in c.scalars.values())]
    return (
        all(map(limits.is_count, counts))
        and all(isinstance(table, dict) for table in tables)
        and all(type(number) in (int, float) for number in numbers)
        and (record.default_lr is None or type(record.default_lr) in (int, float))
        and isinstance(record.save, str | None)
        and all(map(limits.is_shape, record.sampled.values()))
        and all(limits.is_count(c.start) for c in record.cohorts)
        and all(limits.is_count(c.group) and all(type(name) is str for name in c.names) for c in record.cohorts)
    )
