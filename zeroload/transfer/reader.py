"""Reads that run ahead in threads, while all else stays on the caller's thread and in the order in which it was asked.

Reads are grouped into jobs of about one chunk. A thread does a job's reads and nothing more, so it touches no device.
The caller then runs the job's actions: the casts, the copies to a device and the collectives. It does so only once it
can start no more reads, so the storage stays busy meanwhile. Neighbours in a file are read as one.

A rank with no core to spare gains nothing from threads while its reads come from the page cache. It reads by itself,
until a read makes it wait.

Memory is a slot of the pool for each job in flight, and none for reads that go straight to their place. Neighbours pass
through a buffer of at most a chunk.
"""

from __future__ import annotations

import os
import resource
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from zeroload.core import dtypes
from zeroload.core.catalog import Readable, StoredTensor
from zeroload.core.checksums import Checked, Ledger
from zeroload.core.runs import Run, aligned
from zeroload.storage import positioned
from zeroload.transfer import pool as pools
from zeroload.transfer.pool import Pool, Slot

# What an object store or an array of disks needs to reach its rate.
IN_FLIGHT = 16
# So many of them may hold a slot. With the threads' own buffers, that stays under 64 MiB.
_SLOTS_FOR_A_DISK, _SLOTS_FOR_A_STORE = 8, 12
# So many jobs are prepared ahead, each with at most so many reads and actions.
_JOBS, _PER_JOB = 64, 128
# Copying a read of this size, and reading through a gap of that, are both cheaper than one more system call.
_SMALL_BYTES, _GAP_BYTES = 16 << 10, 4 << 10
# A local job under this share of a chunk is over before a thread could take it.
_SMALL_SHARE = 16


class _Read(NamedTuple):
    position: int
    into: memoryview
    once: bool
    name: str


@dataclass
class _Job:
    reads: dict[Readable, list[_Read]] = field(default_factory=dict)
    actions: list[Callable[[], object]] = field(default_factory=list)
    count: int = 0
    nbytes: int = 0
    progress: float = 0
    slot: Slot | None = None
    remote: tuple[Readable, int] | None = None
    """If the reads are neighbours in an object: the object, and the position at which they end."""
    future: Future[None] | None = None


class _Elements(NamedTuple):
    """A tensor whose elements don't lie side by side in a file, read as if they did."""

    stored: StoredTensor

    def read_into(self, position: int, into: memoryview) -> None:
        self.stored.read(position // dtypes.ITEMSIZE[self.stored.dtype], into)


class Reader:
    def __init__(
        self, pool: Pool, ledger: Ledger, advance: Callable[[float], None], ranks: int, in_flight: int
    ) -> None:
        """`advance` is told of progress. From other threads it is told only 0, to show that reads go on."""
        self._pool, self._ledger, self._advance, self._in_flight = pool, ledger, advance, in_flight
        self._uses_threads = _has_spare_cores(ranks)
        self._open = _Job()
        self._started: deque[_Job] = deque()
        self._slots_in_use = 0
        self._threads: ThreadPoolExecutor | None = None
        self._abandoned = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """However the block ends, no read outlives it."""
        self._abandoned = False
        try:
            yield
            self.finish()
        finally:
            self._abandoned = True
            if self._threads:
                self._threads.shutdown(cancel_futures=True)
            self._threads, self._open, self._started, self._slots_in_use = None, _Job(), deque(), 0

    @property
    def is_idle(self) -> bool:
        """Whether every action so far has run."""
        return not (self._started or self._open.actions)

    def read_into(
        self, name: str, stored: StoredTensor, run: Run, into: memoryview, once: bool, progress: float = 0
    ) -> None:
        """Fill `into` at any time from now on. `once` says that no other process wants these bytes."""
        job, reads, position = self._job_for(stored, run, len(into))
        reads.append(_Read(position, into, once, name))
        job.progress += progress

    def read(self, name: str, stored: StoredTensor, run: Run, once: bool, then: Callable[[Slot, int], None]) -> None:
        """Read at most a chunk, and tell `then` where it starts. Its slot is reused once `then`'s copies are done."""
        nbytes = run.length * dtypes.ITEMSIZE[stored.dtype]
        job, reads, position = self._job_for(stored, run, nbytes)
        job.slot = job.slot or self._slot(_SLOTS_FOR_A_STORE if job.remote else _SLOTS_FOR_A_DISK)
        start = job.nbytes - aligned(nbytes)
        reads.append(_Read(position, job.slot.bytes[start : start + nbytes], once, name))
        self.after(partial(then, job.slot, start))

    def after(self, action: Callable[[], object]) -> None:
        """Call `action` when all that was asked before it is done."""
        if not self._open.reads and not self._started:
            action()
            return
        self._open.actions.append(action)
        if len(self._open.actions) >= _PER_JOB:
            self.cut()

    def cut(self) -> None:
        """End the job that is being prepared, and start it."""
        job, self._open = self._open, _Job()
        if job.remote or (self._uses_threads and job.nbytes * _SMALL_SHARE >= pools.CHUNK_BYTES):
            self._threads = self._threads or ThreadPoolExecutor(self._in_flight, "zeroload-read")
            job.future = self._threads.submit(self._read, job)
        else:
            self._read(job, in_thread=False)
        self._started.append(job)
        while self._started and (len(self._started) > _JOBS or self._started[0].future is None):
            self._finish_oldest()

    def finish(self) -> None:
        self.cut()
        while self._started:
            self._finish_oldest()

    def _job_for(self, stored: StoredTensor, run: Run, nbytes: int) -> tuple[_Job, list[_Read], int]:
        """With its reads of the file that has the run, and the run's position there."""
        extents = stored.extents(run)
        if extents and len(extents) == 1:
            file, position, _ = extents[0]
        else:
            file, position = _Elements(stored), run.offset * dtypes.ITEMSIZE[stored.dtype]
        job, remote = self._open, (file, position) if getattr(file, "is_remote", False) else None
        if job.reads and (job.remote != remote or job.nbytes + nbytes > pools.CHUNK_BYTES or job.count >= _PER_JOB):
            self.cut()
            job = self._open
        job.count += 1
        job.nbytes += aligned(nbytes)
        job.remote = remote and (file, position + nbytes)
        return job, job.reads.setdefault(file, []), position

    def _slot(self, most: int) -> Slot:
        while self._slots_in_use >= min(most, self._in_flight + 1):
            self._finish_oldest()
        self._slots_in_use += 1
        return self._pool.lend()

    def _finish_oldest(self) -> None:
        job = self._started.popleft()
        if job.future:
            job.future.result()
        self._advance(job.progress)
        for action in job.actions:
            action()
        if job.slot:
            self._pool.give_back(job.slot)
            self._slots_in_use -= 1

    def _read(self, job: _Job, in_thread: bool = True) -> None:
        for file, reads in job.reads.items():
            for neighbours in [reads] if job.remote else _neighbours(reads):
                if self._abandoned:
                    return
                waits = None if self._uses_threads else _waits()
                positioned.intent.once = in_thread and neighbours[0].once
                try:
                    _read_together(file, neighbours, self._ledger)
                finally:
                    positioned.intent.once = False
                if waits is not None and _waits() > waits:  # Not counting the heartbeat, which waits for the store.
                    self._uses_threads = True
                self._advance(0)


def _neighbours(reads: list[_Read]) -> Iterator[list[_Read]]:
    """Small reads that lie close to each other come together. Any other is alone."""
    together: list[_Read] = []
    reach = -1
    for read in sorted(reads, key=itemgetter(0)):
        is_small = len(read.into) <= _SMALL_BYTES
        if together and not (is_small and read.position <= reach):
            yield together
            together = []
        together.append(read)
        reach = read.position + len(read.into) + _GAP_BYTES if is_small else -1
    yield together


def _read_together(file: Readable, reads: list[_Read], ledger: Ledger) -> None:
    start = reads[0].position
    if len(reads) == 1 or isinstance(file, _Elements):
        for position, into, _, name in reads:
            with ledger.reading(name):
                file.read_into(position, into)
        return
    joined = memoryview(bytearray(max(read.position + len(read.into) for read in reads) - start))
    # What lies between them may be damaged, and left out for that reason.
    (file.source if isinstance(file, Checked) else file).read_into(start, joined)
    for position, into, _, name in reads:
        into[:] = joined[position - start : position - start + len(into)]
        if isinstance(file, Checked):
            with ledger.reading(name):
                file.note(position, into)


def _has_spare_cores(ranks: int) -> bool:
    stated = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE", "")
    on_this_host = int(stated) if stated.isdecimal() else ranks
    return not hasattr(resource, "RUSAGE_THREAD") or len(os.sched_getaffinity(0)) >= 2 * on_this_host


def _waits() -> int:
    """How often this thread has blocked."""
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw
