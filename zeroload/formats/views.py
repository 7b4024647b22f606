"""Tensors that lie in a file: a view of a storage, with any strides.

A contiguous view is one read. A strided one is cut into boxes, and each box is read through a buffer of at most
`_SPAN_BYTES`: whole if its elements lie close together, and otherwise slab by slab, skipping the gaps. So the cost of
a run follows the run's size, and not the tensor's.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from zeroload.core.catalog import Extent, Readable, StoredTensor
from zeroload.core.dtypes import FLOATS, ITEMSIZE
from zeroload.core.runs import Run, boxes

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Large enough for an efficient read, and small beside the staging budget.
_SPAN_BYTES = 4 << 20
# Reading through a gap of one page is cheaper than another system call.
_GAP_BYTES = 4096


@dataclass(eq=False, slots=True)
class Storage:
    """Bytes `[start, start + nbytes)` of `source`."""

    source: Readable
    start: int
    nbytes: int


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
        itemsize = ITEMSIZE[self.dtype]
        return [
            Extent(
                self.storage.source, self.storage.start + (self.offset + run.offset) * itemsize, run.length * itemsize
            )
        ]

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
