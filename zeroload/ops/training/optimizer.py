"""The optimizer's part of `resume`: each parameter gets its saved moments and scalars, or starts as a new one does."""

from __future__ import annotations

import itertools
import math
from functools import partial

from zeroload.core.errors import UnsupportedError, shorten
from zeroload.core.reports import ResumeReport
from zeroload.core.runs import Run
from zeroload.core.training import ADAM, Record, Scalars, StateGroup, Training
from zeroload.models.deepspeed import optimizer_state
from zeroload.models.deepspeed.ages import Stretch
from zeroload.models.deepspeed.training import LiveTraining
from zeroload.ops.call import Call
from zeroload.ops.checking import refuse_overflow
from zeroload.ops.matching import Pair
from zeroload.ops.training.moments import Moments
from zeroload.transfer import derived, shards
from zeroload.transfer.ends import Source
from zeroload.transfer.plan import Move
from zeroload.transfer.tensors import LiveTensor, Piece

USE_LOAD = "Nothing was changed. To take the weights alone, with a new optimizer, use zeroload.load."

Cohorts = dict[str, list[StateGroup]]
"""Each parameter's, from its first element on."""


def by_name(record: Record) -> Cohorts:
    cohorts: Cohorts = {}
    for cohort in sorted(record.cohorts, key=lambda cohort: cohort.start):
        for name in cohort.names:
            cohorts.setdefault(name, []).append(cohort)
    return cohorts


def check(call: Call, live: LiveTraining, training: Training[Source], cohorts: Cohorts, label: str) -> None:
    saved, moments = training.record, training.moments
    if saved.optimizer is None:  # DeepSpeed doesn't record the class.
        fits = live.kind != ADAM and all(live.setting_names() <= set(group) for group in saved.groups)
    else:
        fits = saved.optimizer == live.kind
    if not fits:
        had = saved.optimizer or f"an optimizer with {shorten(saved.groups[0] if saved.groups else moments)}"
        raise UnsupportedError(f"{label} was trained with {had}, and this engine has {live.kind}. {USE_LOAD}")
    has_scalars = any(cohort.scalars for cohort in saved.cohorts)
    for buffer, form in live.forms.items():
        for name in (name for tensor, _ in call.model.updated_in(buffer) for name in tensor.names if name in cohorts):
            scalars = cohorts[name][0].scalars
            held = {*scalars, *(key for key, named in moments.items() if name in named)}
            # One that was saved before its first step has no scalars, even if its flat tensor had moments.
            needed = {*form.moments, *(form.scalars if scalars or not has_scalars else ())}
            if held and (lacking := needed - held):
                raise UnsupportedError(
                    f"This engine's {live.kind} needs {shorten(sorted(lacking))} for {name}, and {label} has only "
                    f"{shorten(sorted(held))}. {USE_LOAD}"
                )


def restore(
    call: Call,
    live: LiveTraining,
    training: Training[Source],
    cohorts: Cohorts,
    loaded: list[Pair],
    report: ResumeReport,
) -> None:
    """A parameter goes on with its state only if it got its weights too, and for the rows that it got."""
    moments = training.moments
    runs = {pair.tensor: pair.run for pair in loaded}
    restored, fresh = Moments(call), set()
    for buffer, form in live.forms.items():
        going_on, stretches = [], []
        for tensor, piece in call.model.updated_in(buffer):
            name = next((name for name in tensor.names if name in cohorts and tensor in runs), None)
            sources = {key: moments[key][name] for key in form.moments if name in moments.get(key, ())} if name else {}
            from_on: dict[int, Scalars | None] = {0: None}
            if name is None or not all(_covers(source, tensor.shape, runs[tensor]) for source in sources.values()):
                fresh.update(tensor.names)
            elif cohorts[name][0].scalars if form.scalars else sources:  # Else it was saved before its first step.
                going_on.append((name, tensor, piece, sources))
                for cohort in (cohort for cohort in cohorts[name] if cohort.start < runs[tensor].length):
                    scalars = {key: value for key, value in cohort.scalars.items() if key in form.scalars}
                    from_on[cohort.start] = scalars if len(scalars) == len(form.scalars) else None
                from_on[runs[tensor].length] = None
            stretches += _stretches(tensor, piece, from_on)
        if not (stepped := [scalars for _, scalars in stretches if scalars is not None]):
            optimizer_state.clear(buffer, form)
            continue
        oldest = max(stepped, key=lambda scalars: scalars.get("step", 0))
        whole = [piece for _, tensor, piece, _ in going_on if runs[tensor].length == math.prod(tensor.shape)]
        state = optimizer_state.prepare(buffer, form, oldest, [piece.locate(piece.run) for piece in whole], stretches)
        for name, _, piece, sources in going_on:
            restored.add(name, buffer, piece, {key: state[key] for key in sources})
    optimizer_state.separate_counts(live.forms)
    moves = [
        Move(f"{name}.{key}", moments[key][name], shards.target_of(tensor, pieces), runs[tensor])
        for name, key, tensor, pieces in restored.of_all_ranks()
    ]
    call.mover.progress.expect(sum(move.nbytes for move in moves))
    derived.carry_out(call.mover, moves, partial(call.move, writing=True))
    refuse_overflow(call, moves, report)
    call.model.relink_state()
    fresh = {
        name for names in call.model.of_all_ranks(call.group, "what starts fresh", sorted(fresh)) for name in names
    }
    report.fresh_keys = [name for name in call.model.by_name if name in fresh]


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


def _covers(source: Source, shape: tuple[int, ...], run: Run) -> bool:
    return source.shape == shape or (source.shape[1:] == shape[1:] and source.whole.length >= run.length)
