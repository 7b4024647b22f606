"""Range arithmetic: runs of a tensor's flat elements, and which ranks hold them. Pure functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")
# The widest element, so that any part of a byte buffer can be viewed as any type.
ALIGNMENT = 16


class Run(NamedTuple):
    """Elements `[offset, offset + length)` of a tensor flattened in row-major order."""

    offset: int
    length: int

    @property
    def stop(self) -> int:
        return self.offset + self.length

    def overlap(self, other: Run) -> Run:
        """The elements in both runs; its length is 0 if there are none."""
        return _clipped(self, *other)

    def chunks(self, length: int) -> Iterable[Run]:
        if 0 < self.length <= length:
            return (self,)
        stop = self.stop
        return (Run(offset, min(length, stop - offset)) for offset in range(self.offset, stop, length))


def _clipped(run: Run, offset: int, length: int) -> Run:
    # Without min, max or a new object where none is needed: every tensor of a load comes through here several times.
    start, stop = run.offset, run.offset + run.length
    if offset <= start and stop <= offset + length:
        return run
    start, stop = start if start > offset else offset, stop if stop < offset + length else offset + length
    return Run(start, stop - start if stop > start else 0)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def batches(items: Iterable[T], nbytes: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Group items in order, up to `limit` bytes. A larger item is a group of its own."""
    batch: list[T] = []
    total = 0
    for item in items:
        size = nbytes(item)
        if batch and total + size > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch


Box = tuple[slice, ...]


def boxes(shape: Sequence[int], run: Run) -> Iterator[Box]:
    """Cut a run into rectangular blocks of a tensor, in order: fewer than two for each dimension.

    A block has one slice for every dimension, so it can index a tensor whatever its strides.
    """
    if not run.length:
        return
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    offset = run.offset
    while offset < run.stop:
        index, inside = divmod(offset, row)
        rows = 0 if inside else (run.stop - offset) // row
        if rows:
            yield (slice(index, index + rows), *(slice(0, size) for size in shape[1:]))
            offset += rows * row
        else:
            part = Run(inside, min(row - inside, run.stop - offset))
            for box in boxes(shape[1:], part):
                yield (slice(index, index + 1), *box)
            offset += part.length


class Strided(NamedTuple):
    """`rows` runs of `length` elements, `stride` apart from `offset` on: some columns of a matrix.

    Its own elements are numbered from 0 in the tensor's order, so a run of the tensor has a run of them.
    """

    offset: int
    length: int
    stride: int
    rows: int

    @staticmethod
    def of(run: Run) -> Strided:
        return Strided(run.offset, run.length, run.length, 1)

    @property
    def numel(self) -> int:
        return self.length * self.rows

    def position(self, index: int) -> int:
        """Where one of its own elements lies in the tensor."""
        row, column = divmod(index, self.length)
        return self.offset + row * self.stride + column

    def inside(self, run: Run) -> Run:
        """Its own elements that lie in a run of the tensor."""
        first, stop = self._before(run.offset), self._before(run.stop)
        return Run(first, stop - first)

    def blocks(self, own: Run) -> Iterator[Strided]:
        """A run of its own elements, as at most three rectangles."""
        for rows, columns in boxes((self.rows, self.length), own):
            first = self.offset + rows.start * self.stride + columns.start
            yield Strided(first, columns.stop - columns.start, self.stride, rows.stop - rows.start)

    def _before(self, position: int) -> int:
        row, column = divmod(max(0, position - self.offset), self.stride)
        return min(self.numel, row * self.length + min(column, self.length))


Ranks = range | tuple[int, ...]


def as_ranks(ranks: Sequence[int]) -> Ranks:
    """As a range where they are evenly spaced, so that equal lists compare equal and large ones stay small."""
    step = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    spaced = range(ranks[0], ranks[-1] + 1, max(1, step))
    return spaced if list(spaced) == list(ranks) else tuple(ranks)


class Placement(NamedTuple):
    """Which ranks hold which elements of a tensor, as a rule and not a list, so its size is the same for any world.

    Without a `share`, each of `ranks` holds the whole tensor. With one, the tensor lies at `start` in a flat buffer
    of which the k-th rank holds elements `[k * share, (k + 1) * share)`.
    """

    ranks: Ranks
    share: int | None = None
    start: int = 0
    through: Strided | None = None
    """If it is given, runs count only these elements of the tensor."""

    @staticmethod
    def on(rank: int) -> Placement:
        return Placement(range(rank, rank + 1))

    @staticmethod
    def even(ranks: Ranks, numel: int) -> Placement:
        """The split that ZeRO-3 makes."""
        return Placement(ranks, max(1, -(-numel // len(ranks))))

    def shifted(self, by: int) -> Placement:
        """For a tensor whose element `i` is this one's `i + by`."""
        return self if self.share is None else Placement(self.ranks, self.share, self.start + by)

    def picked(self, elements: Strided) -> Placement:
        """For a tensor that consists of these elements of this one."""
        if elements.rows == 1:
            return self.shifted(elements.offset)
        return self._replace(through=elements) if self.share else self

    def held_by(self, rank: int, run: Run) -> Run:
        """The part of `run` that `rank` holds."""
        if rank not in self.ranks:
            return Run(run.offset, 0)
        if self.share is None:
            return run
        first = self.ranks.index(rank) * self.share - self.start
        if self.through:
            return run.overlap(self.through.inside(Run(first, self.share)))
        return _clipped(run, first, self.share)

    def holders(self, run: Run) -> Iterator[tuple[int, Run]]:
        """Every rank that holds some of `run`, with its part."""
        if not run.length:
            return
        ranks = self.ranks
        if self.share is not None:
            first, last = run.offset, run.stop - 1
            if self.through:
                first, last = self.through.position(first), self.through.position(last)
            ranks = ranks[(self.start + first) // self.share : (self.start + last) // self.share + 1]
        for rank in ranks:
            if (held := self.held_by(rank, run)).length:
                yield rank, held
