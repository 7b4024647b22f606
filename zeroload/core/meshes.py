"""Which block of a tensor a rank of a device mesh holds, as PyTorch's DTensor cuts it. Pure functions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from zeroload.core.runs import Run, Strided


class Cut(NamedTuple):
    """One axis of a mesh, which shards the dimension `dim` among `size` ranks."""

    axis: int
    dim: int
    size: int
    place: int
    """This rank's, along the axis."""
    split_factor: int = 1
    """Above 1, the later axes have cut that dimension first, as tensor parallelism does before FSDP."""

    def chunk(self, length: int) -> int:
        """How much of a dimension each rank gets. The last ones get what is left."""
        return -(-length // self.size)


def in_order(cuts: Sequence[Cut]) -> list[Cut] | None:
    """The cuts as they are made. None if they leave a rank several blocks."""
    for cut in cuts:
        later = math.prod(other.size for other in cuts if other.axis > cut.axis and other.dim == cut.dim)
        if cut.split_factor not in (1, later) and cut.size > 1:
            return None
    real = [cut for cut in cuts if cut.size > 1]
    return [cut for cut in real if cut.split_factor == 1] + [cut for cut in reversed(real) if cut.split_factor > 1]


def block_of(shape: Sequence[int], cuts: Iterable[Cut]) -> list[Run]:
    """Its extent in each dimension."""
    block = [Run(0, size) for size in shape]
    for cut in cuts:
        run = block[cut.dim]
        block[cut.dim] = run.overlap(Run(run.offset + cut.place * cut.chunk(run.length), cut.chunk(run.length)))
    return block


def elements_of(shape: Sequence[int], block: Sequence[Run], inner: int | None) -> Strided:
    """Of a block that is whole in all dimensions but the first and `inner`."""
    first = block[0].offset * math.prod(shape[1:])
    if inner is None:
        return Strided.of(Run(first, math.prod(run.length for run in block)))
    below, rows = math.prod(shape[inner + 1 :]), math.prod(run.length for run in block[:inner])
    return Strided(first + block[inner].offset * below, block[inner].length * below, shape[inner] * below, rows)
