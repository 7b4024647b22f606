"""The optimizer's state by parameter. At `resume`, each gets its saved moments and scalars, or starts as new."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from zeroload.core.errors import UnsupportedError, shorten
from zeroload.core.reports import ResumeReport
from zeroload.core.runs import Run
from zeroload.core.training import ADAM, VERBATIM, Record, Scalars, StateGroup, Training
from zeroload.models.deepspeed import optimizer_state
from zeroload.models.deepspeed.ages import Stretch
from zeroload.models.deepspeed.optimizer_state import StateSchema
from zeroload.models.deepspeed.optimizers import FlatGroup
from zeroload.models.tensors import LiveTensor, Shard
from zeroload.models.training import LiveTraining
from zeroload.ops.call import Call
from zeroload.ops.matching import Pair, refuse_overflow
from zeroload.transfer.buffers import Piece
from zeroload.transfer.memory import local
from zeroload.transfer.tensors import Move, Tensor


class Moments:
    """The per-element state as live pieces, which all ranks list alike though each has only its own."""

    def __init__(self, call: Call, writing: bool) -> None:
        self._call, self._writing = call, writing
        self._dtypes: dict[tuple[str, str], torch.dtype] = {}
        self._own: dict[tuple[int, str], tuple[FlatGroup, torch.Tensor]] = {}

    def add(self, name: str, flat: FlatGroup, piece: Piece, state: Mapping[str, torch.Tensor]) -> None:
        """This rank's `piece` of a flat group belongs to the model's `name`, and has these moments."""
        for key, memory in state.items():
            self._dtypes[name, key] = memory.dtype
            self._own[id(piece.memory), key] = flat, memory

    def of_all_ranks(self) -> Iterator[tuple[str, str, LiveTensor, Callable[[Shard], list[Piece]]]]:
        """Collective. Each name and key, with the tensor, and what gives a shard's piece of that moment."""
        call = self._call
        call.executor.watch(local(memory) for _, memory in self._own.values())
        found = call.model.of_all_ranks(call.group, "the optimizer's state", self._dtypes)
        for (name, key), dtype in {moment: dtype for some in found for moment, dtype in some.items()}.items():
            yield name, key, call.model.by_name[name], partial(self._pieces, key, dtype)

    def _pieces(self, key: str, dtype: torch.dtype, shard: Shard) -> list[Piece]:
        if not (piece := shard.updated):
            return []
        if own := self._own.get((id(piece.memory), key)):
            return [own[0].moment(piece, own[1], shard.numel, self._writing)]
        if piece.run.length:
            raise LookupError(f"the ranks that share a parameter disagree on whether it has {key}")
        return [piece._replace(memory=piece.memory.new_empty(0, dtype=dtype), file=None)]


USE_LOAD = "Nothing was changed. To take the weights alone, with a new optimizer, use zeroload.load."

Cohorts = dict[str, list[StateGroup]]
"""Each parameter's, from its first element on."""


def by_name(record: Record) -> Cohorts:
    cohorts: Cohorts = {}
    for cohort in sorted(record.cohorts, key=lambda cohort: cohort.start):
        for name in cohort.names:
            cohorts.setdefault(name, []).append(cohort)
    return cohorts


def check(call: Call, live: LiveTraining, training: Training[Tensor], cohorts: Cohorts, label: str) -> None:
    saved, moments = training.record, training.moments
    if saved.optimizer is None:  # DeepSpeed doesn't record the class.
        fits = live.kind != ADAM and all(live.setting_names() <= set(group) for group in saved.groups)
    else:
        fits = saved.optimizer == live.kind
    if not fits:
        had = saved.optimizer or f"an optimizer with {shorten(saved.groups[0] if saved.groups else moments)}"
        raise UnsupportedError(f"{label} was trained with {had}, and this job has {live.kind}. {USE_LOAD}")
    if VERBATIM in saved.helpers:
        return
    if live.why_verbatim:
        raise live.why_verbatim
    optimizer_state.read(live.schemas)  # It raises if the steps so far have shown other state.
    has_scalars = any(cohort.scalars for cohort in saved.cohorts)
    for flat, schema in live.schemas.items():
        for name in (name for tensor, _ in call.model.updated_in(flat) for name in tensor.names if name in cohorts):
            scalars = cohorts[name][0].scalars
            held = {*scalars, *(key for key, named in moments.items() if name in named)}
            # One that was saved before its first step has no scalars, even if its flat tensor had moments.
            needed = {*schema.moments, *(schema.scalars if scalars or not has_scalars else ())}
            if held and (lacking := needed - held):
                raise UnsupportedError(
                    f"This job's {live.kind} needs {shorten(sorted(lacking))} for {name}, and {label} has only "
                    f"{shorten(sorted(held))}. {USE_LOAD}"
                )


def restore(
    call: Call,
    live: LiveTraining,
    training: Training[Tensor],
    cohorts: Cohorts,
    loaded: list[Pair],
    saved_groups: Sequence[Mapping[str, Any] | None],
    report: ResumeReport,
) -> None:
    """A parameter goes on with its state only if it got its weights too, and for the rows that it got."""
    moments = training.moments
    runs = {pair.tensor: pair.run for pair in loaded}
    restored, fresh = Moments(call, writing=True), set()
    for flat, schema in live.schemas.items():
        going_on, stretches = [], []
        _restore_progress(flat, schema, saved_groups[flat.group] if loaded else None)
        for tensor, piece in call.model.updated_in(flat):
            name = next((name for name in tensor.names if name in cohorts and tensor in runs), None)
            sources = (
                {key: moments[key][name] for key in schema.moments if name in moments.get(key, ())} if name else {}
            )
            from_on: dict[int, Scalars | None] = {0: None}
            if name is None or not all(_covers(source, tensor.shape, runs[tensor]) for source in sources.values()):
                fresh.update(tensor.names)
            elif cohorts[name][0].scalars if schema.scalars else sources:  # Else it was saved before its first step.
                going_on.append((name, tensor, piece, sources))
                for cohort in (cohort for cohort in cohorts[name] if cohort.start < runs[tensor].length):
                    scalars = {key: value for key, value in cohort.scalars.items() if key in schema.scalars}
                    from_on[cohort.start] = scalars if len(scalars) == len(schema.scalars) else None
                from_on[runs[tensor].length] = None
            stretches += _stretches(tensor, piece, from_on)
        if not (stepped := [scalars for _, scalars in stretches if scalars is not None]):
            optimizer_state.clear(flat, schema)
            continue
        oldest = max(stepped, key=lambda scalars: scalars.get("step", 0))
        whole = [piece for _, tensor, piece, _ in going_on if runs[tensor].length == math.prod(tensor.shape)]
        state = optimizer_state.prepare(flat, schema, oldest, [piece.locate(piece.run) for piece in whole], stretches)
        for name, _, piece, sources in going_on:
            restored.add(name, flat, piece, {key: state[key] for key in sources})
    optimizer_state.separate_counts(live.schemas)
    moves = [
        Move(f"{name}.{key}", moments[key][name], tensor.target(pieces), runs[tensor])
        for name, key, tensor, pieces in restored.of_all_ranks()
    ]
    call.executor.progress.expect(sum(move.nbytes for move in moves))
    overflowed = call.move(moves, writing=True)
    report.notes += [note for note in call.executor.finish_checks() if note not in report.notes]
    refuse_overflow(overflowed, report)
    call.model.deepspeed.relink_state()
    fresh = {
        name for names in call.model.of_all_ranks(call.group, "what starts fresh", sorted(fresh)) for name in names
    }
    report.fresh_keys = [name for name in call.model.by_name if name in fresh]


def _restore_progress(flat: FlatGroup, schema: StateSchema, saved: Mapping[str, Any] | None) -> None:
    """A new group starts from the defaults, in the mode that the user has put it in."""
    values = saved or {key: value for key, value in flat.optimizer.defaults.items() if type(value) is not bool}
    flat.optimizer.param_groups[flat.group].update({key: values[key] for key in schema.progress if key in values})


def _stretches(
    tensor: LiveTensor, piece: Piece, from_on: dict[int, Scalars | None]
) -> list[tuple[Stretch, Scalars | None]]:
    """`from_on` has the scalars that apply from each element of the unsplit tensor on, in order."""
    numel = math.prod(tensor.shape)
    starts = [start for start in from_on if start < numel]
    if len(starts) == 1:
        return [(Stretch(tensor.names[0], 0, piece.locate(piece.run)), from_on[0])]
    shard = next(
        s for s in tensor.shards if s.updated and s.updated.memory is piece.memory and s.updated.start == piece.start
    )
    # Rows come in the same order in a shard.
    ends = [sum(part.whole.inside(Run(0, end)).length for part in tensor.parts_of(shard)) for end in (*starts, numel)]
    runs = (piece.run.overlap(Run(first, stop - first)) for first, stop in itertools.pairwise(ends))
    return [
        (Stretch(tensor.names[0], start, piece.locate(run)), from_on[start])
        for start, run in zip(starts, runs, strict=True)
    ]


def _covers(source: Tensor, shape: tuple[int, ...], run: Run) -> bool:
    return source.shape == shape or (source.shape[1:] == shape[1:] and source.whole.length >= run.length)
