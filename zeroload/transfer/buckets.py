"""What goes between ranks: who reads for whom, and which bytes travel in each collective. Pure functions.

Buckets are cut one at a time, while the one before travels. A rank's work for one is in proportion to its copies,
plus the slices that the rank sends and gets itself.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from zeroload.core.dtypes import ITEMSIZE
from zeroload.core.reports import format_bytes
from zeroload.core.runs import ALIGNMENT, Placement, Ranks, Run, aligned, batches
from zeroload.transfer.plan import Copy

# The most that a rank sends, and the most that it gets, in one collective.
BUCKET_BYTES = 16 << 20
# Slices under this size are read and written joined, since a disk is slow at them. Larger ones are spared that copy.
THIN_BYTES = 256 << 10
# Copies are cut into parts of which four fit in a bucket, padding included, so that senders can share a receiver.
_PART_OF_BUCKET = 63 / 256
# Beyond this many holders of a run, we charge every rank the largest slice instead of counting for each.
_HOLDERS_COUNTED = 16
# Two keep a host's disk and network busy. More hosts than this would only add load to a shared filesystem.
_WORKERS_PER_HOST, _WORKERS = 2, 64
# Fewer ranks or requests than this are no load for a parallel filesystem, and an exchange has costs of its own.
_DISK_RANKS, _DISK_REQUESTS = 64, 100_000
# A store's requests each take tens of milliseconds, and are charged for.
_STORE_RANKS, _STORE_REQUESTS = 2, 1_000


class Slice(NamedTuple):
    """A run that goes to or comes from one peer, and its first byte in the rank's buffer."""

    run: Run
    start: int


class Route(NamedTuple):
    """What one rank sends in a bucket, or what it gets."""

    slices: list[tuple[Copy, list[Slice]]]
    """In the bucket's order: this rank's part of a copy, and its slices, which follow each other in the tensor."""
    sizes: list[int]
    """The bytes for each peer. They lie in the buffer in the order of the ranks."""


def why_exchange(
    ranks: int, tensors: int, sizes: Iterable[int], *, partitioned: bool, remote: bool, saved_in_slices: bool = False
) -> str | None:
    """Why a few ranks should read for all, although each could read for itself. None if they should not.

    `sizes` are the tensors' bytes. A checkpoint that was `saved_in_slices` has no larger runs to read.
    """
    if remote and ranks > 1 and not partitioned:
        return "each rank would fetch all of it from the store"
    least_ranks, least_requests = (_STORE_RANKS, _STORE_REQUESTS) if remote else (_DISK_RANKS, _DISK_REQUESTS)
    requests = ranks * tensors
    if saved_in_slices or not partitioned or ranks < least_ranks or requests < least_requests:
        return None
    mean = sum(sizes) // requests
    if mean >= THIN_BYTES:
        return None
    return f"the ranks would make {requests:,} reads of {format_bytes(mean)} on average"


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


def whole_buckets(copies: Iterable[Copy]) -> Iterator[list[Copy]]:
    """Cut copies that go to every rank into buckets, in order."""
    return batches(_parts(copies), lambda copy: aligned(copy.sent_bytes), BUCKET_BYTES)


def slice_buckets(copies: Iterable[Copy]) -> Iterator[list[Copy]]:
    """Cut copies into buckets in which all readers and all writers are busy at once, each going on in its own order."""
    lanes: dict[tuple[Ranks, Ranks], list[Copy]] = defaultdict(list)
    for copy in copies:
        lanes[copy.senders.ranks, copy.receivers.ranks].append(copy)
    waiting = deque((first, rest) for rest in map(_parts, lanes.values()) if (first := next(rest, None)))
    while waiting:
        bucket: list[Copy] = []
        sent, received = _Load(), _Load()
        # A part from each lane in turn. Those that found no room go first in the next bucket.
        open_lanes, waiting = waiting, deque()
        while open_lanes:
            part, rest = open_lanes.popleft()
            out, into = _charges(part.senders, part.receivers, part.run, ITEMSIZE[part.sent_as])
            if bucket and not (sent.has_room(out) and received.has_room(into)):
                waiting.append((part, rest))
                continue
            sent.add(out)
            received.add(into)
            bucket.append(part)
            if following := next(rest, None):
                open_lanes.append((following, rest))
        yield bucket


def is_thin(copy: Copy) -> bool:
    shares = copy.senders.share, copy.receivers.share
    return any(share is not None and share * ITEMSIZE[copy.sent_as] < THIN_BYTES for share in shares)


def route(bucket: Sequence[Copy], rank: int, size: int, sending: bool) -> Route:
    """Every element has one sender and one receiver. A rank's slices for itself are left out, unless they are thin."""
    sizes = [0] * size
    found = []
    for copy in bucket:
        near, far = (copy.senders, copy.receivers) if sending else (copy.receivers, copy.senders)
        mine = near.held_by(rank, copy.run)
        if not mine.length:
            continue
        itemsize, joined = ITEMSIZE[copy.sent_as], is_thin(copy)
        slices = []
        for peer, run in far.holders(mine):
            if peer != rank or joined:
                slices.append((peer, run, sizes[peer]))
                sizes[peer] += aligned(run.length * itemsize)
        if slices:
            found.append((copy.part(mine), slices))
    starts = [0, *itertools.accumulate(sizes)]
    return Route([(copy, [Slice(run, starts[p] + at) for p, run, at in slices]) for copy, slices in found], sizes)


def kept(bucket: Sequence[Copy], rank: int) -> Iterator[Copy]:
    """The slices that `route` leaves out."""
    for copy in bucket:
        run = copy.receivers.held_by(rank, copy.senders.held_by(rank, copy.run))
        if run.length and not is_thin(copy):
            yield copy.part(run)


def held(bucket: Sequence[Copy], rank: int, sending: bool) -> tuple[list[tuple[Copy, int]], int]:
    """This rank's part of each copy at one end, with where it starts if all lie end to end. Then the bytes of all."""
    found, start = [], 0
    for copy in bucket:
        placement = copy.senders if sending else copy.receivers
        if sending and placement.share is None:  # A sum is exact only if each byte has one sender.
            placement = Placement.on(placement.ranks[0])
        found.append((copy.part(placement.held_by(rank, copy.run)), start))
        start += aligned(found[-1][0].sent_bytes)
    return found, start


def _parts(copies: Iterable[Copy]) -> Iterator[Copy]:
    for copy in copies:
        length = max(1, int(BUCKET_BYTES * _PART_OF_BUCKET) // ITEMSIZE[copy.sent_as])
        yield from map(copy.part, copy.run.chunks(length))


def _holder_count(placement: Placement, run: Run) -> int:
    return min(len(placement.ranks), run.length // placement.share + 2) if placement.share else len(placement.ranks)


class _Charge(NamedTuple):
    """At most how many bytes of their buffers a part takes on the ranks at one end."""

    on_each: int
    by_rank: tuple[tuple[int, int], ...]


@functools.lru_cache(4096)  # A model has few distinct shapes.
def _charges(source: Placement, target: Placement, run: Run, itemsize: int) -> tuple[_Charge, _Charge]:
    def charge(near: Placement, far: Placement) -> _Charge:
        def nbytes(part: Run) -> int:
            return part.length * itemsize + ALIGNMENT * _holder_count(far, part)

        if near.share and _holder_count(near, run) > _HOLDERS_COUNTED:
            return _Charge(nbytes(Run(0, near.share)), ())
        return _Charge(0, tuple((rank, nbytes(part)) for rank, part in near.holders(run)))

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
