"""Plans: which rank copies which runs, and what goes between ranks. Pure functions of shapes and placements.

A rank's work to plan is in proportion to the moves, plus the slices that it sends and gets itself. Buckets
are planned one at a time, while the one before travels.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from zeroload.core.dtypes import ITEMSIZE
from zeroload.core.runs import Placement, Ranks, Run

if TYPE_CHECKING:
    from zeroload.transfer.ends import Source, Target

T = TypeVar("T")

# The most that a rank sends, and the most that it gets, in one collective.
BUCKET_BYTES = 16 << 20
# A read that lands in place takes no memory, so it can be as large as an object store likes.
READ_BYTES = 8 << 20
# Whole tensors are handled this many bytes at a time, or one by one if they are larger.
BATCH_BYTES = 32 << 20
# The widest element, so that any part of a byte buffer can be viewed as any type.
_ALIGNMENT = 16
# Slices under this size are read and written joined, since a disk is slow at them. Larger ones are spared that copy.
THIN_BYTES = 256 << 10
# Moves are cut into parts of which four fit in a bucket, padding included, so that senders can share a receiver.
_PART_OF_BUCKET = 63 / 256
# Beyond this many holders of a run, we charge every rank the largest slice instead of counting for each.
_HOLDERS_COUNTED = 16
# Two keep a host's disk and network busy. More hosts than this would only add load to a shared filesystem.
_WORKERS_PER_HOST, _WORKERS = 2, 64
_WIDE_FLOATS = ("float64", "float32", "bfloat16", "float16")


class Move(NamedTuple):
    """A run of a source, to be put at the same place in a target."""

    name: str
    source: Source
    target: Target
    run: Run

    @property
    def nbytes(self) -> int:
        return self.run.length * ITEMSIZE[self.source.dtype]

    @property
    def wire_dtype(self) -> str:
        """As it is sent: cast first, if no copy in the target's memory could keep the source's precision."""
        source, target = self.source.dtype, getattr(self.target, "dtype", None)
        if source in _WIDE_FLOATS and target in _WIDE_FLOATS:
            return target if ITEMSIZE[target] == self.target.itemsize < ITEMSIZE[source] else source
        return source

    @property
    def wire_bytes(self) -> int:
        return self.run.length * ITEMSIZE[self.wire_dtype]

    @property
    def is_thin(self) -> bool:
        shares = (end.placement.share for end in (self.source, self.target))
        return any(share is not None and share * ITEMSIZE[self.wire_dtype] < THIN_BYTES for share in shares)

    def part(self, run: Run) -> Move:
        return Move(self.name, self.source, self.target, run)


class Parcel(NamedTuple):
    """A run that goes to or comes from one peer, and its first byte in the rank's buffer."""

    run: Run
    start: int


class Route(NamedTuple):
    """What one rank sends in a bucket, or what it gets."""

    parcels: list[tuple[Move, list[Parcel]]]
    """In the bucket's order: this rank's part of a move, and its parcels, which follow each other in the tensor."""
    sizes: list[int]
    """The bytes for each peer. They lie in the buffer in the order of the ranks."""


def aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def is_local(move: Move, ranks: range) -> bool:
    """Whether each rank can itself read all that it must write."""
    source, target = move.source.placement, move.target.placement
    if len(ranks) == 1 or source in (target, Placement(ranks)):
        return True
    return len(source.ranks) == 1 and target.share is not None and target.held_by(source.ranks[0], move.run) == move.run


def workers(hosts: Iterable[Sequence[int]]) -> list[int]:
    """A few of each host's ranks, to do the I/O for all. They take turns by host, so any first few are spread out."""
    turns = itertools.zip_longest(*(ranks[:_WORKERS_PER_HOST] for ranks in hosts))
    return [rank for turn in turns for rank in turn if rank is not None][:_WORKERS]


def share_out(sizes: Sequence[int], ranks: Sequence[int]) -> list[int]:
    """A rank for each item, such that each rank has one stretch of items, and about the same number of bytes."""
    ranks = ranks[: len(sizes)]
    total = max(1, sum(sizes))
    bounds = [2 * total * (at + 1) // len(ranks) for at in range(len(ranks) - 1)]
    middles = (2 * end - size for end, size in zip(itertools.accumulate(sizes), sizes, strict=True))
    return [ranks[bisect.bisect_right(bounds, middle)] for middle in middles]


def whole_buckets(moves: Iterable[Move]) -> Iterator[list[Move]]:
    """Cut moves that go to every rank into buckets, in order."""
    return batches(_parts(moves), lambda move: aligned(move.wire_bytes), BUCKET_BYTES)


def slice_buckets(moves: Iterable[Move]) -> Iterator[list[Move]]:
    """Cut moves into buckets in which all readers and all writers are busy at once, each going on in its own order."""
    lanes: dict[tuple[Ranks, Ranks], list[Move]] = defaultdict(list)
    for move in moves:
        lanes[move.source.placement.ranks, move.target.placement.ranks].append(move)
    waiting = deque((first, rest) for rest in map(_parts, lanes.values()) if (first := next(rest, None)))
    while waiting:
        bucket: list[Move] = []
        sent, received = _Load(), _Load()
        # A part from each lane in turn. Those that found no room go first in the next bucket.
        open_lanes, waiting = waiting, deque()
        while open_lanes:
            part, rest = open_lanes.popleft()
            out, into = _charges(part.source.placement, part.target.placement, part.run, ITEMSIZE[part.wire_dtype])
            if bucket and not (sent.has_room(out) and received.has_room(into)):
                waiting.append((part, rest))
                continue
            sent.add(out)
            received.add(into)
            bucket.append(part)
            if following := next(rest, None):
                open_lanes.append((following, rest))
        yield bucket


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


def route(bucket: Sequence[Move], rank: int, size: int, sending: bool) -> Route:
    """Every element has one sender and one receiver. A rank's slices for itself are left out, unless they are thin."""
    sizes = [0] * size
    found = []
    for move in bucket:
        near, far = (move.source, move.target) if sending else (move.target, move.source)
        mine = near.placement.held_by(rank, move.run)
        if not mine.length:
            continue
        itemsize, is_thin = ITEMSIZE[move.wire_dtype], move.is_thin
        slices = []
        for peer, run in far.placement.holders(mine):
            if peer != rank or is_thin:
                slices.append((peer, run, sizes[peer]))
                sizes[peer] += aligned(run.length * itemsize)
        if slices:
            found.append((move.part(mine), slices))
    starts = [0, *itertools.accumulate(sizes)]
    return Route([(move, [Parcel(run, starts[p] + at) for p, run, at in slices]) for move, slices in found], sizes)


def kept(bucket: Sequence[Move], rank: int) -> Iterator[Move]:
    """The slices that `route` leaves out."""
    for move in bucket:
        run = move.target.placement.held_by(rank, move.source.placement.held_by(rank, move.run))
        if run.length and not move.is_thin:
            yield move.part(run)


def _parts(moves: Iterable[Move]) -> Iterator[Move]:
    for move in moves:
        length = max(1, int(BUCKET_BYTES * _PART_OF_BUCKET) // ITEMSIZE[move.wire_dtype])
        yield from map(move.part, move.run.chunks(length))


def _holder_count(placement: Placement, run: Run) -> int:
    return min(len(placement.ranks), run.length // placement.share + 2) if placement.share else len(placement.ranks)


class _Charge(NamedTuple):
    """At most how many bytes of their buffers a part takes on the ranks at one end."""

    on_each: int
    by_rank: tuple[tuple[int, int], ...]


@functools.lru_cache(4096)  # A model has few distinct shapes.
def _charges(source: Placement, target: Placement, run: Run, itemsize: int) -> tuple[_Charge, _Charge]:
    def charge(near: Placement, far: Placement) -> _Charge:
        def nbytes(held: Run) -> int:
            return held.length * itemsize + _ALIGNMENT * _holder_count(far, held)

        if near.share and _holder_count(near, run) > _HOLDERS_COUNTED:
            return _Charge(nbytes(Run(0, near.share)), ())
        return _Charge(0, tuple((rank, nbytes(held)) for rank, held in near.holders(run)))

    return charge(source, target), charge(target, source)


class _Load:
    """The bytes of a bucket on each rank."""

    def __init__(self) -> None:
        self._by_rank: dict[int, int] = defaultdict(int)
        self._on_each = self._most = 0

    def has_room(self, charge: _Charge) -> bool:
        most = self._most
        for rank, more in charge.by_rank:
            most = max(most, self._by_rank[rank] + more)
        return most + self._on_each + charge.on_each <= BUCKET_BYTES

    def add(self, charge: _Charge) -> None:
        self._on_each += charge.on_each
        for rank, more in charge.by_rank:
            self._by_rank[rank] += more
            self._most = max(self._most, self._by_rank[rank])
