"""Flat groups: where each tensor lies in the buffers that ranks saved, and reading it from there.

An optimizer keeps its masters in a few flat groups, and each rank saves its part of each. Below stage 3 the parts are
consecutive, so a tensor is a view of their join. At stage 3 every part holds an equal share of every tensor, at the
same position. The moments are laid out like the masters, so `named` serves both.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from zeroload.core.catalog import Concatenated, StoredTensor
from zeroload.core.dtypes import ITEMSIZE
from zeroload.core.runs import Placement, Run
from zeroload.formats.views import Storage, View

Shapes = dict[str, tuple[int, ...]]


class Part(NamedTuple):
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


class Group(Concatenated):
    """One flat group's parts, in order. It reads as their join."""

    def __init__(self, parts: Sequence[Part]) -> None:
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
    def __init__(self, group: Group, place: Place) -> None:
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


def named(places: Mapping[str, Place], groups: Sequence[Group]) -> dict[str, StoredTensor]:
    """The tensors in `groups`. Names with one place get one object."""
    tensors = {place: groups[place.group].tensor(place) for place in places.values()}
    return {name: tensors[place] for name, place in places.items()}


def place_consecutively(
    shapes: Sequence[Shapes], gaps: Sequence[Sequence[int]], groups: Sequence[Group]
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


def place_shares(shapes: Sequence[Shapes], groups: Sequence[Group]) -> dict[str, Place] | None:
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
