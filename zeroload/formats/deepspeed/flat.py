"""Flat groups: where each tensor lies in the buffers that ranks saved, and reading it from there.

An optimizer keeps its masters in a few flat groups, and each rank saves its partition of each. Below stage 3 these are
consecutive, so a tensor is a view of their join. At stage 3 each holds an equal share of every tensor, at the same
position. The moments are laid out like the masters, so `named` serves both.

Below stage 3 the model file's weights are the masters, rounded, and are views of a storage that is laid out like the
group. So they can place masters that were saved without names, and they show when a rank's file is from another save.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from zeroload.core import limits
from zeroload.core.catalog import Concatenated, StoredTensor
from zeroload.core.dtypes import ITEMSIZE
from zeroload.core.runs import Placement, Run
from zeroload.formats import rounding
from zeroload.formats.views import Storage, View, span

Shapes = dict[str, tuple[int, ...]]
# Per rank. A trainer may change a weight or two behind the optimizer's back, so they vote.
_WITNESSES = 9
# A sample takes about as long as this many comparisons of lengths.
_SAMPLE_COST = 200


class Partition(NamedTuple):
    rank: int
    tensor: StoredTensor


class Place(NamedTuple):
    group: int
    start: int
    """The tensor's first element in the joined group; at stage 3, its share's first element in each part."""
    shape: tuple[int, ...]
    share: int | None = None
    """At stage 3, the number of elements that each part holds."""
    strides: tuple[int, ...] | None = None
    skipped: int = 0
    """At stage 3, how many elements of the joined shares come before the tensor."""

    def narrowed(self, offset: int, shape: tuple[int, ...]) -> Place:
        """The place of some of a contiguous tensor's elements."""
        if self.share is None:
            return self._replace(start=self.start + offset, shape=shape)
        return self._replace(skipped=self.skipped + offset, shape=shape)


class FlatGroup(Concatenated):
    """One flat group's parts, in order. It reads as their join."""

    def __init__(self, parts: Sequence[Partition]) -> None:
        self.parts = parts
        self.starts = [0, *itertools.accumulate(part.tensor.numel for part in parts)]
        super().__init__((self.starts[-1],), parts[0].tensor.dtype)
        self.storage = Storage(self, 0, self.nbytes)

    def spans(self, run: Run) -> Iterator[tuple[StoredTensor, Run]]:
        for index in range(bisect.bisect_right(self.starts, run.offset) - 1, bisect.bisect_left(self.starts, run.stop)):
            part = self.parts[index].tensor
            if (held := Run(run.offset - self.starts[index], run.length).overlap(Run(0, part.numel))).length:
                yield part, held

    def read_into(self, position: int, into: memoryview) -> None:
        self.read(position // ITEMSIZE[self.dtype], into)

    def tensor(self, place: Place) -> StoredTensor:
        if place.share is None and place.strides:
            return View(self.storage, place.shape, self.dtype, place.start, place.strides)
        return _Placed(self, place)


class _Placed(Concatenated):
    def __init__(self, group: FlatGroup, place: Place) -> None:
        super().__init__(place.shape, group.dtype)
        self._group, self._place = group, place

    def spans(self, run: Run) -> Iterator[tuple[StoredTensor, Run]]:
        place, parts = self._place, self._group.parts
        if place.share is None:
            yield self._group, Run(place.start + run.offset, run.length)
            return
        shares = Placement(range(len(parts)), place.share)
        for index, held in shares.holders(Run(place.skipped + run.offset, run.length)):
            yield parts[index].tensor, Run(place.start + held.offset - index * place.share, held.length)


def named(places: Mapping[str, Place], groups: Sequence[FlatGroup]) -> dict[str, StoredTensor]:
    """The tensors in `groups`. Names with one place get one object."""
    tensors = {place: groups[place.group].tensor(place) for place in places.values()}
    return {name: tensors[place] for name, place in places.items()}


def place_consecutively(
    shapes: Sequence[Shapes], gaps: Sequence[Sequence[int]], groups: Sequence[FlatGroup]
) -> dict[str, Place] | None:
    """Below stage 3: each tensor follows the last one's gap. None if they don't fit the groups."""
    if len(shapes) != len(groups):
        return None
    places = {}
    for index, group in enumerate(groups):
        start = 0
        for (name, shape), gap in zip(shapes[index].items(), gaps[index], strict=True):
            places[name] = Place(index, start, shape)
            if start + math.prod(shape) > group.numel:
                return None
            start += math.prod(shape) + gap
    return places


def place_shares(shapes: Sequence[Shapes], groups: Sequence[FlatGroup]) -> dict[str, Place] | None:
    """At stage 3: shares follow each other through all the groups, and fill them exactly. None if they don't."""
    lengths = [{part.tensor.numel for part in group.parts} for group in groups]
    if not groups or any(len(length) > 1 for length in lengths):
        return None
    places, index, start = {}, 0, 0
    ends = [length.pop() for length in lengths]
    for name, shape in itertools.chain.from_iterable(group.items() for group in shapes):
        while all(shape) and start == ends[index] and index + 1 < len(groups):
            index, start = index + 1, 0
        share = -(-math.prod(shape) // len(groups[index].parts))
        places[name] = Place(index, start, shape, share)
        start += share
    return places if start == ends[index] and not any(ends[index + 1 :]) else None


def place_by_storage(
    module: Mapping[str, StoredTensor], groups: Sequence[FlatGroup], work: limits.Budget, ties_are_cloned: bool
) -> dict[str, Place]:
    """Place the tensors of each storage that holds one group's values, where no other storage or group does."""
    views: dict[tuple[Storage, str], dict[str, View]] = defaultdict(dict)
    for name, tensor in module.items():
        if isinstance(tensor, View) and tensor.numel and tensor.dtype in rounding.DTYPES:
            views[tensor.storage, tensor.dtype][name] = tensor
    usable = {index: group for index, group in enumerate(groups) if group.numel and group.dtype in rounding.DTYPES}
    lengths = {group.numel for group in usable.values()}

    def signature(storage: Storage, dtype: str, length: int, rounded_to: str) -> tuple[int, str, tuple[object, ...]]:
        work.spend(_SAMPLE_COST)
        return length, rounded_to, rounding.sample(View(storage, (length,), dtype), Run(0, length), rounded_to)

    storages = defaultdict(list)
    for (storage, dtype), members in views.items():
        work.spend(len(lengths))
        reach = max(view.offset + span(view.shape, view.strides) for view in members.values())
        for length in lengths:
            if reach <= length <= storage.nbytes // ITEMSIZE[dtype]:  # Masters may have lost some padding.
                storages[signature(storage, dtype, length, dtype)].append((storage, dtype))
    fitting = defaultdict(list)
    for dtype in {dtype for _, dtype in views}:
        for index, group in usable.items():
            own = signature(group.storage, group.dtype, group.numel, dtype)
            matches = storages.get(own, [])
            work.spend(len(matches))
            is_one = len(matches) == 1 or (ties_are_cloned and len(set(own[2])) > 1)
            for match in matches:
                fitting[match].append(index if is_one else None)
    return {
        name: Place(index, view.offset, view.shape, strides=view.strides)
        for match, (index, *rivals) in fitting.items()
        if index is not None and not rivals
        for name, view in views[match].items()
    }


def copies(module: Mapping[str, StoredTensor], trained: Collection[str]) -> dict[str, str]:
    """The names without a master that hold just one trained tensor's values, each with that tensor's name.

    Some layouts clone what they save and record no ties, and then this is all that shows one.
    """
    usable = {name: t for name, t in module.items() if t.dtype in rounding.DTYPES and t.numel}
    shapes = {tensor.shape for name, tensor in usable.items() if name not in trained}
    shapes &= {tensor.shape for name, tensor in usable.items() if name in trained}
    lookalikes = defaultdict(list)
    for name, tensor in usable.items():
        if (
            tensor.shape in shapes
            and len(set(sample := rounding.sample(tensor, Run(0, tensor.numel), tensor.dtype))) > 1
        ):
            lookalikes[tensor.shape, sample].append(name)
    found = {}
    for names in lookalikes.values():
        twins = [name for name in names if name in trained]
        for name in names if len(twins) == 1 else ():
            if name not in trained and rounding.are_alike(module[name], module[twins[0]]):
                found[name] = twins[0]
    return found


def foreign_ranks(
    module: Mapping[str, StoredTensor], places: Mapping[str, Place], groups: Sequence[FlatGroup]
) -> list[int]:
    """The ranks whose masters mostly don't round to the model file's weights."""
    held: dict[int, list[tuple[str, Run]]] = defaultdict(list)
    for name, place in {place: (name, place) for name, place in places.items() if name in module}.values():
        group, whole = groups[place.group], Run(place.start, math.prod(place.shape))
        if (
            module[name].shape != place.shape
            or place.strides
            or not {module[name].dtype, group.dtype} <= rounding.DTYPES
        ):
            continue
        for index in range(
            bisect.bisect_right(group.starts, whole.offset) - 1, bisect.bisect_left(group.starts, whole.stop)
        ):
            run = whole.overlap(Run(group.starts[index], group.parts[index].tensor.numel))
            if run.length:
                held[group.parts[index].rank].append((name, Run(run.offset - whole.offset, run.length)))
    foreign = []
    for rank, runs in sorted(held.items()):
        witnesses = sorted(runs, key=lambda item: -item[1].length)[:_WITNESSES]
        votes = [
            rounding.agree(groups[places[name].group].tensor(places[name]), module[name], run)
            for name, run in witnesses
        ]
        if 2 * sum(votes) < len(votes):
            foreign.append(rank)
    return foreign
