"""A tensor that is stored as rectangular blocks: the shards of a tensor-parallel weight, or a sharded save's chunks.

A run of the whole meets a block in a run of that block, so a read touches only the blocks and bytes that it needs. A
block of whole rows is read in place. Any other goes through a buffer of at most `_BUFFER_BYTES`.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from zeroload.core.catalog import Extent, StoredTensor
from zeroload.core.dtypes import ITEMSIZE
from zeroload.core.runs import Run, boxes

# Large enough for an efficient read, and small beside the staging budget.
_BUFFER_BYTES = 8 << 20
# Checking the blocks costs two to this power for each. Real tensors are split along one or two dimensions.
_SPLIT_DIMENSIONS = 6

Shape = tuple[int, ...]


class Block(NamedTuple):
    origin: Shape
    sizes: Shape
    tensor: StoredTensor
    """The block's elements in row-major order, under any shape."""


class Assembled(StoredTensor):
    """The blocks must pass `tiles(grid, ...)`. `shape` has as many elements as `grid`."""

    def __init__(self, grid: Shape, dtype: str, blocks: Iterable[Block], shape: Shape | None = None) -> None:
        super().__init__(grid if shape is None else shape, dtype)
        self._grid = grid
        self._blocks = sorted((block for block in blocks if all(block.sizes)), key=lambda block: block.origin)
        strides = row_major(grid)
        self._starts = [sum(map(int.__mul__, block.origin, strides)) for block in self._blocks]
        self._stops = [
            start + 1 + sum((size - 1) * stride for size, stride in zip(block.sizes, strides, strict=True))
            for start, block in zip(self._starts, self._blocks, strict=True)
        ]
        self._reaches = list(itertools.accumulate(self._stops, max))
        self.is_strided = sum(self._stops) - sum(self._starts) > self.numel
        """Whether some block is not one run of the whole."""

    def read(self, offset: int, into: memoryview) -> None:
        itemsize = ITEMSIZE[self.dtype]
        wanted = Run(offset, len(into) // itemsize)
        for index in range(bisect.bisect_right(self._reaches, offset), bisect.bisect_left(self._starts, wanted.stop)):
            block, start, stop = self._blocks[index], self._starts[index], self._stops[index]
            run = wanted.overlap(Run(start, stop - start))
            if run.length and stop - start == block.tensor.numel:
                block.tensor.read(
                    run.offset - start, into[(run.offset - offset) * itemsize : (run.stop - offset) * itemsize]
                )
                continue
            for part in run.chunks(_BUFFER_BYTES // itemsize):
                self._spread(block, part, into[(part.offset - offset) * itemsize : (part.stop - offset) * itemsize])

    def extents(self, run: Run) -> list[Extent] | None:
        if self.is_strided:
            return None
        found: list[Extent] = []
        for index in range(bisect.bisect_right(self._reaches, run.offset), bisect.bisect_left(self._starts, run.stop)):
            tensor = self._blocks[index].tensor
            held = Run(run.offset - self._starts[index], run.length).overlap(Run(0, tensor.numel))
            if (extents := tensor.extents(held)) is None:
                return None
            found += extents
        return found

    def _spread(self, block: Block, run: Run, into: memoryview) -> None:
        """Write the elements of `run` that the block holds, and leave the rest."""
        import numpy

        itemsize = ITEMSIZE[self.dtype]
        flat = numpy.frombuffer(into, f"u{itemsize}" if itemsize <= 8 else f"V{itemsize}")
        targets, firsts = [], []
        for box in boxes(self._grid, run):
            sizes = [edge.stop - edge.start for edge in box]
            part, flat = numpy.split(flat, [math.prod(sizes)])
            shared = [
                (max(edge.start, low), min(edge.stop, low + size))
                for edge, low, size in zip(box, block.origin, block.sizes, strict=True)
            ]
            if all(start < stop for start, stop in shared):
                inside = (slice(start - e.start, stop - e.start) for e, (start, stop) in zip(box, shared, strict=True))
                targets.append(part.reshape(sizes)[tuple(inside)])
                firsts.append([start - low for (start, _), low in zip(shared, block.origin, strict=True)])
        if targets:
            data = memoryview(bytearray(sum(target.nbytes for target in targets)))
            block.tensor.read(sum(map(int.__mul__, firsts[0], row_major(block.sizes))), data)
            for target in targets:
                target[...] = numpy.ndarray(target.shape, target.dtype, data)
                data = data[target.nbytes :]


def row_major(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def tiles(grid: Shape, extents: Sequence[tuple[Shape, Shape]]) -> bool:
    """Whether blocks, each an origin and sizes, hold every element of `grid` once and nothing else.

    They do exactly if their corners, counted with alternating signs, cancel to leave the grid's own.
    """
    if any(len(part) != len(grid) for extent in extents for part in extent):
        return False
    filled = [extent for extent in extents if all(extent[1])]
    if not all(grid):
        return not filled
    split = [axis for axis, size in enumerate(grid) if any(o[axis] or s[axis] != size for o, s in filled)]
    if len(split) > _SPLIT_DIMENSIONS:
        return False
    corners: Counter[Shape] = Counter()
    for weight, (origin, sizes) in [(-1, ((0,) * len(grid), grid)), *((1, extent) for extent in filled)]:
        for far in itertools.product((0, 1), repeat=len(split)):
            corner = tuple(origin[axis] + side * sizes[axis] for axis, side in zip(split, far, strict=True))
            corners[corner] += weight * (-1) ** sum(far)
    return not any(corners.values())
