"""What goes between ranks: who reads for whom, and which bytes travel in each collective. Pure functions.

Buckets are cut one at a time, while the one before travels. A model has few distinct shapes, so each kind of copy is
cut into parts once. A rank only counts the bytes of the parts that others send and get.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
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
# So many kinds of copy keep their parts. Each lane needs a few at a time.
_KINDS = 1024
# Two keep a host's disk and network busy. More hosts than this would only add load to a shared filesystem.
_WORKERS_PER_HOST, _WORKERS = 2, 64
# Fewer ranks or requests than this are no load for a parallel filesystem, and an exchange has costs of its own.
_DISK_RANKS, _DISK_REQUESTS = 64, 100_000
# A store's requests each take tens of milliseconds, and are charged for.
_STORE_RANKS, _STORE_REQUESTS = 2, 1_000


class Window(NamedTuple):
    """A stretch of a bucket's parts, end to end, which fits in one buffer."""

    nbytes: int
    sender: int | None
    """If one rank sends all of it."""
    own: list[tuple[Copy, int]]
    """The parts of which this rank sends or gets something, each with its first byte."""


class Bucket(NamedTuple):
    name: str
    """Of its first tensor."""
    nbytes: int
    """As the sources have them."""
    windows: list[Window]

    @property
    def own(self) -> list[Copy]:
        return [copy for window in self.windows for copy, _ in window.own]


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


def whole_buckets(copies: Iterable[Copy]) -> Iterator[Bucket]:
    """Cut copies that go to every rank into buckets of one window, in order."""
    parts = (copy.part(run) for copy in copies for run in _runs(copy.run, copy.sent_as))
    for batch in batches(parts, lambda copy: aligned(copy.sent_bytes), BUCKET_BYTES):
        *starts, nbytes = itertools.accumulate((aligned(copy.sent_bytes) for copy in batch), initial=0)
        window = Window(nbytes, None, list(zip(batch, starts, strict=True)))
        yield Bucket(batch[0].name, sum(copy.nbytes for copy in batch), [window])


def slice_buckets(copies: Iterable[Copy], rank: int) -> Iterator[Bucket]:
    """Cut copies into buckets in which all readers and all writers are busy at once, each going on in its own order."""
    by_ends: dict[tuple[Ranks, Ranks], list[Copy]] = defaultdict(list)
    for copy in copies:
        by_ends[copy.senders.ranks, copy.receivers.ranks].append(copy)
    parts_of = functools.lru_cache(_KINDS)(functools.partial(_parts, rank))
    waiting = deque(lane for some in by_ends.values() if (lane := _Lane(some, parts_of)).following)
    while waiting:
        lanes, sent, received = list(waiting), _Load(), _Load()
        # A part from each lane in turn. Those that found no room go first in the next bucket.
        open_lanes, waiting, is_empty = waiting, deque(), True
        while open_lanes:
            lane = open_lanes.popleft()
            assert lane.following
            part = lane.following[1]
            if not (is_empty or (sent.has_room(part.out) and received.has_room(part.into))):
                waiting.append(lane)
                continue
            sent.add(part.out)
            received.add(part.into)
            lane.taken.append(lane.following)
            lane.following, is_empty = next(lane.rest, None), False
            if lane.following:
                open_lanes.append(lane)
        yield _emptied(lanes)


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


def held(bucket: Bucket, end: Callable[[Copy], Placement], rank: int) -> list[tuple[int, Copy, int]]:
    """This rank's runs at one end, each with the number of its window and its first byte there."""
    return [
        (number, copy.part(run), start + (run.offset - copy.run.offset) * ITEMSIZE[copy.sent_as])
        for number, window in enumerate(bucket.windows)
        for copy, start in window.own
        if (run := end(copy).held_by(rank, copy.run)).length
    ]


def holder_count(placement: Placement, run: Run) -> int:
    """At most."""
    return min(len(placement.ranks), run.length // placement.share + 2) if placement.share else len(placement.ranks)


def sole_senders(copy: Copy) -> Placement:
    """Of replicas, the first."""
    return Placement.on(copy.senders.ranks[0]) if copy.senders.share is None else copy.senders


def _runs(run: Run, dtype: str) -> Iterable[Run]:
    return run.chunks(max(1, int(BUCKET_BYTES * _PART_OF_BUCKET) // ITEMSIZE[dtype]))


class _Charge(NamedTuple):
    """At most how many bytes of their buffers a part takes on the ranks at one end."""

    on_each: int
    by_rank: tuple[tuple[int, int], ...]


class _Part(NamedTuple):
    run: Run
    nbytes: int
    """In a window."""
    is_own: bool
    out: _Charge
    into: _Charge


def _parts(rank: int, senders: Placement, receivers: Placement, whole: Run, dtype: str) -> list[_Part]:
    def charge(near: Placement, far: Placement, run: Run) -> _Charge:
        def nbytes(part: Run) -> int:
            return part.length * ITEMSIZE[dtype] + ALIGNMENT * holder_count(far, part)

        if near.share and holder_count(near, run) > _HOLDERS_COUNTED:
            return _Charge(nbytes(Run(0, near.share)), ())
        return _Charge(0, tuple((holder, nbytes(part)) for holder, part in near.holders(run)))

    return [
        _Part(
            run,
            aligned(run.length * ITEMSIZE[dtype]),
            bool(senders.held_by(rank, run).length or receivers.held_by(rank, run).length),
            charge(senders, receivers, run),
            charge(receivers, senders, run),
        )
        for run in _runs(whole, dtype)
    ]


class _Lane:
    """The parts that go between the same ranks, in order."""

    def __init__(self, copies: list[Copy], parts_of: Callable[..., list[_Part]]) -> None:
        senders = copies[0].senders.ranks
        self.sender = senders[0] if len(senders) == 1 else None
        self.rest = (
            (one, part) for one in copies for part in parts_of(one.senders, one.receivers, one.run, one.sent_as)
        )
        self.following = next(self.rest, None)
        self.taken: list[tuple[Copy, _Part]] = []


def _emptied(lanes: list[_Lane]) -> Bucket:
    """What the lanes have taken. A sender's parts get a window of their own, unless they are too small for that."""
    name = next(lane.taken[0][0].name for lane in lanes if lane.taken)
    windows: list[Window] = []
    total = 0
    for lane in lanes:
        is_large = sum(part.nbytes for _, part in lane.taken) >= THIN_BYTES
        sender = lane.sender if is_large else None
        start, _, own = windows.pop() if windows and windows[-1].sender == sender else (0, None, [])
        for copy, part in lane.taken:
            if start and start + part.nbytes > BUCKET_BYTES:
                windows.append(Window(start, sender, own))
                start, own = 0, []
            if part.is_own:
                own.append((copy.part(part.run), start))
            start += part.nbytes
            total += part.run.length * ITEMSIZE[copy.dtype]
        windows += [Window(start, sender, own)] if start else []
        lane.taken = []
    return Bucket(name, total, windows)


class _Load:
    """The bytes of a bucket on each rank."""

    def __init__(self) -> None:
        self._by_rank: dict[int, int] = defaultdict(int)
        self._room, self._most = BUCKET_BYTES, 0

    def has_room(self, charge: _Charge) -> bool:
        room = self._room - charge.on_each
        for rank, more in charge.by_rank:
            if self._by_rank[rank] + more > room:
                return False
        return self._most <= room

    def add(self, charge: _Charge) -> None:
        self._room -= charge.on_each
        for rank, more in charge.by_rank:
            load = self._by_rank[rank] = self._by_rank[rank] + more
            if load > self._most:
                self._most = load
