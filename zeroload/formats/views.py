"""Tensors that lie in files: a view of a storage, with any strides, or a grid of rectangular blocks.

What is contiguous is read in place. Anything else is cut into boxes, and each box is read through a bounded buffer. So
the cost of a run follows the run's size, and not the tensor's.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from zeroload.core.catalog import Extent, Readable, StoredTensor
from zeroload.core.dtypes import FLOATS, ITEMSIZE
from zeroload.core.runs import Run, boxes

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Large enough for an efficient read, and small beside the staging budget.
_SPAN_BYTES = 4 << 20
# Reading through a gap of one page is cheaper than another system call.
_GAP_BYTES = 4096
# Large enough for an efficient read, and small beside the staging budget.
_BUFFER_BYTES = 8 << 20
# Checking the blocks costs two to this power for each. Real tensors are split along one or two dimensions.
_SPLIT_DIMENSIONS = 6

Shape = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Storage:
    """Bytes `[start, start + nbytes)` of `source`."""

    source: Readable
    start: int
    nbytes: int

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Storage, (self.source, self.start, self.nbytes)  # Several times as fast as the default for slots.


class View(StoredTensor):
    """`offset` and `strides` count elements. No strides means row-major."""

    def __init__(
        self,
        storage: Storage,
        shape: tuple[int, ...],
        dtype: str,
        offset: int = 0,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__(shape, dtype)
        self.storage = storage
        self.offset = offset
        self.strides = strides

    @property
    def reads_ahead(self) -> bool:
        return not getattr(self.storage.source, "in_order", False)

    def read(self, offset: int, into: memoryview) -> None:
        itemsize = ITEMSIZE[self.dtype]
        if offset < 0 or offset * itemsize + len(into) > self.numel * itemsize or len(into) % itemsize:
            raise ValueError(
                f"{len(into)} bytes from element {offset} are not a run of a tensor of shape {self.shape}."
            )
        if not len(into):
            return
        if self.strides is None:
            return self._read_storage(self.offset + offset, into)
        import numpy

        flat = numpy.frombuffer(into, f"u{itemsize}" if itemsize <= 8 else f"V{itemsize}")
        for box in boxes(self.shape, Run(offset, len(flat))):
            sizes = [edge.stop - edge.start for edge in box]
            part, flat = numpy.split(flat, [math.prod(sizes)])
            first = self.offset + sum(edge.start * stride for edge, stride in zip(box, self.strides, strict=True))
            self._fill(part.reshape(sizes), first, self.strides)

    def extents(self, run: Run) -> list[Extent] | None:
        if self.strides is not None or not self.reads_ahead:
            return None
        itemsize, storage = ITEMSIZE[self.dtype], self.storage
        return [Extent(storage.source, storage.start + (self.offset + run.offset) * itemsize, run.length * itemsize)]

    def _read_storage(self, element: int, into: memoryview) -> None:
        self.storage.source.read_into(self.storage.start + element * ITEMSIZE[self.dtype], into)

    def _fill(self, box: NDArray[Any], first: int, strides: tuple[int, ...]) -> None:
        import numpy

        itemsize = box.itemsize
        axis = max(range(box.ndim), key=lambda axis: strides[axis] * (box.shape[axis] > 1))
        count, step = box.shape[axis], strides[axis]
        whole = span(box.shape, strides)
        slab = whole - (count - 1) * step
        # Slabs along the widest stride are read apart if the gaps between them are worth skipping.
        apart = count > 1 and (step - slab) * itemsize > _GAP_BYTES
        needed = count * slab if apart else whole
        if needed * itemsize > _SPAN_BYTES:
            front, back = numpy.split(box, [count // 2], axis)
            self._fill(front, first, strides)
            return self._fill(back, first + count // 2 * step, strides)
        buffer = memoryview(bytearray(needed * itemsize))
        if apart:
            for index in range(count):
                self._read_storage(
                    first + index * step, buffer[index * slab * itemsize : (index + 1) * slab * itemsize]
                )
            strides = (*strides[:axis], slab, *strides[axis + 1 :])
        else:
            self._read_storage(first, buffer)
        box[...] = numpy.ndarray(box.shape, box.dtype, buffer, strides=[stride * itemsize for stride in strides])


class Signed(StoredTensor):
    """A tensor that torch saved with a pending negation or conjugation."""

    def __init__(self, base: StoredTensor, *, negative: bool, conjugate: bool) -> None:
        super().__init__(base.shape, base.dtype)
        self._base = base
        self._negative = negative
        self._conjugate = conjugate

    @property
    def reads_ahead(self) -> bool:
        return self._base.reads_ahead

    def read(self, offset: int, into: memoryview) -> None:
        import numpy

        self._base.read(offset, into)
        itemsize = ITEMSIZE[self.dtype]
        # A float's sign is the top bit of its last byte.
        elements = numpy.frombuffer(into, "u1").reshape(-1, itemsize)
        if self.dtype.startswith("complex"):
            elements[:, itemsize // 2 - 1] ^= 0x80 * self._negative
            elements[:, -1] ^= 0x80 * (self._negative != self._conjugate)
        elif self._negative and self.dtype in FLOATS:
            elements[:, -1] ^= 0x80
        elif self._negative:
            integers = numpy.frombuffer(into, f"i{itemsize}")
            numpy.negative(integers, out=integers)


def span(shape: tuple[int, ...], strides: tuple[int, ...] | None) -> int:
    """How many elements of its storage a view reaches over. An empty view has no strides."""
    if strides is None:
        return math.prod(shape)
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def is_row_major(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True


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
