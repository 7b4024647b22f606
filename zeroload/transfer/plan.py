"""The planner: from moves to a schedule of plain data, which has slots and offsets where the moves had tensors.

It is a pure function of shapes, types and placements. Its work is in proportion to the regions, whatever the world.

A region that is one run of its tensor is copied as that run. Columns would be thin reads and writes, so they only ever
go from memory to memory: a block of the tensor is spread evenly over the ranks, each of which reads or writes one run
of it, and they trade the columns. That adds `BATCH_BYTES` to a rank's memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from zeroload.core.dtypes import ITEMSIZE
from zeroload.core.patching import without_collections
from zeroload.core.runs import Placement, Run, Strided, batches
from zeroload.transfer.tensors import Data, Derived, Move, Region

# Whole tensors are handled this many bytes at a time, or one by one if they are larger.
BATCH_BYTES = 32 << 20
_WIDE_FLOATS = {"float64", "float32", "bfloat16", "float16"}


class Copy(NamedTuple):
    """A run of one slot's elements, to be put `shift` further on in another's."""

    run: Run
    name: str
    source: int
    target: int
    shift: int
    senders: Placement
    receivers: Placement
    """Both placements count as the source does."""
    dtype: str
    sent_as: str
    """It is cast before it is sent, if no copy in the target could keep the source's precision."""

    @property
    def nbytes(self) -> int:
        return self.run.length * ITEMSIZE[self.dtype]

    @property
    def sent_bytes(self) -> int:
        return self.run.length * ITEMSIZE[self.sent_as]

    def part(self, run: Run) -> Copy:
        return self if run is self.run else Copy(run, *self[1:])


class Round(NamedTuple):
    """Copies that don't depend on each other. All are complete before the next step."""

    local: list[Copy]
    """This rank's parts of those that need nothing sent."""
    to_all: list[Copy]
    """Those of which several ranks each need the whole."""
    to_some: list[Copy]
    nbytes: int
    """What it adds to the progress of all ranks."""


class Derive(NamedTuple):
    """Every rank computes what the slot describes, for the tensor of this name."""

    slot: int
    name: str


class Allocate(NamedTuple):
    """Memory for a run of a block, with a slot for each set of its columns."""

    slot: int
    dtype: str
    placement: Placement
    run: Run
    views: list[tuple[int, Strided]]


class Free(NamedTuple):
    slots: list[int]


Schedule = list[Round | Derive | Allocate | Free]


# A region that is one run: its slot, its placement, where it lies in its tensor, its type and its widest copy's bytes.
_End = tuple[int, Placement, int, str, int]


@without_collections()
def plan(moves: Iterable[Move], rank: int, world: int) -> tuple[Schedule, dict[int, Data]]:
    """This rank's schedule, and the data that its slots stand for. All ranks get the same steps, but for `local`."""
    planner = _Planner(rank, range(world))
    for derived, parts in itertools.groupby((part for move in moves for part in _by_derived(move)), lambda p: p[0]):
        made = [planner.slot(derived)] if derived else []
        own = [move for _, move in parts]
        planner.schedule += [Derive(slot, own[0].name) for slot in made]
        for in_columns, alike in itertools.groupby(own, attrgetter("has_columns")):
            (planner.through_blocks if in_columns else planner.directly)(list(alike))
        planner.schedule += [Free(made)] if made else []
    return planner.schedule, {slot: data for data, slot in planner.slots.items()}


def is_local(senders: Placement, receivers: Placement, run: Run, ranks: range) -> bool:
    """Whether each rank can itself read all that it must write."""
    if len(ranks) == 1 or senders == receivers or (senders.share is None and senders.ranks in (ranks, receivers.ranks)):
        return True
    if senders.share is not None:  # A short tensor leaves the last ranks without a share.
        return senders == receivers._replace(ranks=receivers.ranks[: len(senders.ranks)])
    return len(senders.ranks) == 1 and receivers.share is not None and receivers.held_by(senders.ranks[0], run) == run


class _Planner:
    def __init__(self, rank: int, ranks: range) -> None:
        self._rank, self._ranks = rank, ranks
        self._numbers = itertools.count()
        self.slots: dict[Data, int] = {}
        self.schedule: Schedule = []

    def slot(self, data: Data) -> int:
        if data not in self.slots:
            self.slots[data] = next(self._numbers)
        return self.slots[data]

    def directly(self, moves: list[Move]) -> None:
        copies = (
            _copy(name, self._end(out_of), self._end(into), out_of.run)
            for name, source, target, run in moves
            for into in target.within(run)
            for out_of in source.within(into.span)
        )
        self._round(copies, sum(move.nbytes for move in moves))

    def through_blocks(self, moves: list[Move]) -> None:
        world = len(self._ranks)
        blocks = (
            move._replace(run=run)
            for move in moves
            for run in move.run.chunks(BATCH_BYTES // ITEMSIZE[move.source.dtype] * world)
        )
        for batch in batches(blocks, lambda block: block.nbytes // world, BATCH_BYTES):
            filling, emptying, made = [], [], []
            for name, source, target, run in batch:
                placement = Placement.even(self._ranks, run.length).shifted(-run.offset)
                block = Allocate(next(self._numbers), source.dtype, placement, placement.held_by(self._rank, run), [])
                for region in source.within(run):
                    filling.append(_copy(name, self._end(region), self._facing(region, block), region.run))
                for region in target.within(run):
                    near = self._facing(region, block)
                    emptying.append(_copy(name, near, self._end(region), region.run if region.columns else region.span))
                self.schedule.append(block)
                made += [block.slot, *(slot for slot, _ in block.views)]
            self._round(filling, 0)
            self._round(emptying, sum(block.nbytes for block in batch))
            self.schedule.append(Free(made))

    def _end(self, region: Region) -> _End:
        data = region.data
        at = 0 if region.columns else region.at
        return self.slot(data), region.placement, at, data.dtype, getattr(data, "itemsize", 0)

    def _facing(self, region: Region, block: Allocate) -> _End:
        """The block as the other end of a region's copy. For columns, it is a view that counts as the region does."""
        slot, placement = block.slot, block.placement
        if region.columns:
            columns = region.columns._replace(offset=region.at + region.columns.offset)
            slot, placement = next(self._numbers), placement.picked(columns)
            block.views.append((slot, columns))
        return slot, placement, 0, block.dtype, ITEMSIZE[block.dtype]

    def _round(self, copies: Iterable[Copy], nbytes: int) -> None:
        step = Round([], [], [], nbytes)
        for copy in copies:
            if is_local(copy.senders, copy.receivers, copy.run, self._ranks):
                if (mine := copy.receivers.held_by(self._rank, copy.run)).length:
                    step.local.append(copy.part(mine))
            elif copy.receivers.share is None and len(copy.receivers.ranks) > 1:
                step.to_all.append(copy)  # A copy for each of them would fill the sender's memory.
            else:
                step.to_some.append(copy)
        self.schedule.append(step)


def _copy(name: str, source: _End, target: _End, run: Run) -> Copy:
    (out_of, senders, source_at, dtype, _), (into, receivers, target_at, target_dtype, widest) = source, target
    if shift := source_at - target_at:
        receivers = receivers.shifted(shift)
    narrows = widest < ITEMSIZE[dtype] and widest == ITEMSIZE[target_dtype] and {dtype, target_dtype} <= _WIDE_FLOATS
    return Copy(run, name, out_of, into, shift, senders, receivers, dtype, target_dtype if narrows else dtype)


def _by_derived(move: Move) -> Iterator[tuple[Derived | None, Move]]:
    """Cut a move so that each part needs at most one derived tensor. Those that need the same one come together."""
    if not move.source.has_derived:
        yield None, move
        return
    runs: dict[Derived | None, list[Run]] = {}
    done = move.run.offset
    for region in move.source.within(move.run):
        if isinstance(region.data, Derived):
            runs.setdefault(None, []).append(Run(done, region.span.offset - done))
            runs.setdefault(region.data, []).append(region.span)
            done = region.span.stop
    runs.setdefault(None, []).append(Run(done, move.run.stop - done))
    yield from ((derived, move._replace(run=run)) for derived, some in runs.items() for run in some if run.length)
