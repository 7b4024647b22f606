"""Saving and restoring optimizer state that can't be divided by parameter, for a run that keeps its set-up.

A stored tensor is the ranks' own ones, end to end. The record has each rank's tree, which describes them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container
from typing import Any

import torch

from zeroload.core import dtypes
from zeroload.core.errors import CheckpointError, UnsupportedError, shorten
from zeroload.core.runs import Placement, Run
from zeroload.core.training import VERBATIM, Training
from zeroload.models import joining, verbatim
from zeroload.models.training import LiveTraining
from zeroload.ops.call import Call
from zeroload.ops.training.optimizer import USE_LOAD
from zeroload.transfer.buffers import Buffer, Piece
from zeroload.transfer.tensors import Move, Region, Tensor


def describe(call: Call, live: LiveTraining, as_they_are: Container[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Collective. What the record gets, and the tensors. `as_they_are` are the names that are saved unchanged."""
    _require_all(call, live, as_they_are)
    group, (tree, own) = call.group, verbatim.describe(live.flats)
    call.executor.watch(own.values())
    found = joining.variants(group, "the optimizer's state", tree)
    set_ups = group.rendezvous("describing the set-up", verbatim.set_up(call.model), list)
    by_rank = [at for _, at in sorted((rank, at) for at, (ranks, _) in enumerate(found) for rank in ranks)]
    count = 1 if verbatim.is_replicated(call.model) else group.size
    saved = {"trees": [tree for _, tree in found], "by_rank": by_rank[:count], "set_ups": set_ups[:count]}
    return saved, {name: _end_to_end(call, name, sizes, own.get(name)) for name, sizes in _sizes(saved).items()}


def prepare_restore(
    call: Call, live: LiveTraining, training: Training[Tensor], as_they_are: Container[str], label: str
) -> Callable[[], None]:
    """Raise unless this rank has the share that it had. Returns the collective function that restores the state."""
    saved, stored, group = training.record.helpers[VERBATIM], training.tensors.get(VERBATIM, {}), call.group
    try:
        sizes = _sizes(saved)
        set_ups = dict(enumerate(saved["set_ups"]))
        is_sound = all(
            (stored[name].shape, stored[name].dtype) == ((sum(sizes[name]),), _dtype(name)) for name in sizes
        )
    except (LookupError, TypeError, ValueError):
        is_sound = False
    if not is_sound:
        raise CheckpointError(f"The optimizer's state in {label} is not as zeroload writes it. Copy it again.")
    is_replicated = verbatim.is_replicated(call.model)
    rank, count = (0, 1) if is_replicated else (group.rank, group.size)
    is_same = len(set_ups) == count and set_ups[rank] == verbatim.set_up(call.model)
    if not group.rendezvous("comparing the set-up", is_same, all):
        was = {key: training.record.settings.get(key) for key in ("world_size", "zero_stage", "precision")}
        raise UnsupportedError(
            f"The state of the {live.kind} in {label} can't be divided anew, so it needs the same ranks, sharding, "
            f"parameters and groups as it had ({shorten(f'{key} {one}' for key, one in was.items() if one is not None)}"
            f"). {USE_LOAD} To keep the step too, pass reset_optimizer=True."
        )
    _require_all(call, live, as_they_are)
    put_in_place = verbatim.prepare_restore(live.flats, saved["trees"][saved["by_rank"][rank]])

    def restore() -> None:
        own = put_in_place()
        call.executor.watch(own.values())
        moves = []
        for name, some in sizes.items():
            target = _end_to_end(call, name, some, own.get(name), is_replicated)
            moves.append(Move(f"the optimizer's {name}", stored[name], target, target.whole))
        call.executor.progress.expect(sum(move.nbytes for move in moves))
        call.move(moves, writing=True)

    return restore


def _require_all(call: Call, live: LiveTraining, as_they_are: Container[str]) -> None:
    trained = (tensor for flat in live.flats for tensor, _ in call.model.updated_in(flat))
    if left := [one.names[0] for one in trained if not any(name in as_they_are for name in one.names)]:
        raise UnsupportedError(
            f"The state of {live.kind} can't be divided by parameter, so no trained parameter may be left out or "
            f"renamed, as these are: {shorten(left)}. Nothing was changed."
        )


def _sizes(saved: dict[str, Any]) -> dict[str, list[int]]:
    """Each tensor's elements on each rank."""
    trees = [verbatim.sizes_in(tree) for tree in saved["trees"]]
    names = dict.fromkeys(name for at in saved["by_rank"] for name in trees[at] if trees[at][name])
    return {name: [trees[at].get(name, 0) for at in saved["by_rank"]] for name in names}


def _dtype(name: str) -> str:
    return name.rpartition(".")[2]


def _end_to_end(call: Call, name: str, sizes: list[int], own: torch.Tensor | None, to_all: bool = False) -> Tensor:
    """Ranks that have equal sizes are one region."""
    own = torch.empty(0, dtype=dtypes.to_torch(_dtype(name))) if own is None else own
    regions, rank, done = [], 0, 0
    for size, alike in itertools.groupby(sizes):
        ranks = range(rank, rank := rank + len([*alike]))
        run, placement = Run(0, size * len(ranks)), call.executor.everyone if to_all else Placement(ranks, size)
        if size:
            piece = Piece(placement, placement.held_by(call.group.rank, run), own)
            regions.append(Region(Buffer([piece]), placement, run, done))
        done += run.length
    return Tensor((done,), _dtype(name), regions)
