"""Reads that run ahead in threads, while all else stays on the caller's thread and in the order in which it was asked.

Reads are grouped into jobs of about one chunk. A thread does a job's reads and nothing more, so it touches no device.
The caller then runs the job's actions: the casts, the copies to a device and the collectives. It does so only once it
can start no more reads, so the storage stays busy meanwhile.

A rank with no core to spare gains nothing from threads while its reads come from the page cache. It reads by itself,
until a read makes it wait.

Memory is a slot of the pool for each job in flight, and none for reads that go straight to their place.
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
from typing import NamedTuple

from zeroload.core import dtypes
from zeroload.core.catalog import Readable, StoredTensor
from zeroload.core.runs import Run, aligned
from zeroload.storage import positioned
from zeroload.transfer import pool as pools
from zeroload.transfer.pool import Pool, Slot

# What an object store or an array of disks needs to reach its rate.
IN_FLIGHT = 16
# So many jobs are prepared ahead, each with at most so many actions.
_JOBS = _ACTIONS = 64
# A local job under this share of a chunk is over before a thread could take it.
_SMALL_SHARE = 16


class _Read(NamedTuple):
    stored: StoredTensor
    offset: int
    into: memoryview
    once: bool


@dataclass
class _Job:
    reads: list[_Read] = field(default_factory=list)
    actions: list[Callable[[], object]] = field(default_factory=list)
    nbytes: int = 0
    slot: Slot | None = None
    remote: tuple[Readable, int] | None = None
    """If the reads are neighbours in an object: the object, and the position at which they end."""
    future: Future[None] | None = None


class Reader:
    def __init__(self, pool: Pool, heartbeat: Callable[[], None], ranks: int, in_flight: int) -> None:
        self._pool, self._heartbeat, self._in_flight = pool, heartbeat, in_flight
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

    def read_into(
        self, stored: StoredTensor, offset: int, into: memoryview, once: bool, then: Callable[[], None]
    ) -> None:
        """Fill `into` at any time from now on. `once` says that no other process wants these bytes."""
        self._job_for(stored, offset, len(into)).reads.append(_Read(stored, offset, into, once))
        self.after(then)

    def read(self, stored: StoredTensor, run: Run, once: bool, then: Callable[[Slot, int], None]) -> None:
        """Read at most a chunk, and tell `then` where it starts. Its slot is reused once `then`'s copies are done."""
        nbytes = run.length * dtypes.ITEMSIZE[stored.dtype]
        job = self._job_for(stored, run.offset, nbytes)
        job.slot = job.slot or self._slot()
        start = job.nbytes - aligned(nbytes)
        job.reads.append(_Read(stored, run.offset, job.slot.bytes[start : start + nbytes], once))
        self.after(partial(then, job.slot, start))

    def after(self, action: Callable[[], object]) -> None:
        """Call `action` when all that was asked before it is done."""
        if not self._open.reads and not self._started:
            action()
            return
        self._open.actions.append(action)
        if len(self._open.actions) >= _ACTIONS:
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

    def _job_for(self, stored: StoredTensor, offset: int, nbytes: int) -> _Job:
        job, remote = self._open, _remote_place(stored, offset, nbytes)
        if job.reads and (job.remote != remote or job.nbytes + nbytes > pools.CHUNK_BYTES):
            self.cut()
            job = self._open
        job.nbytes += aligned(nbytes)
        job.remote = remote and (remote[0], remote[1] + nbytes)
        return job

    def _slot(self) -> Slot:
        while self._slots_in_use > self._in_flight:
            self._finish_oldest()
        self._slots_in_use += 1
        return self._pool.lend()

    def _finish_oldest(self) -> None:
        job = self._started.popleft()
        if job.future:
            job.future.result()
        for action in job.actions:
            action()
        if job.slot:
            self._pool.give_back(job.slot)
            self._slots_in_use -= 1

    def _read(self, job: _Job, in_thread: bool = True) -> None:
        if job.remote and len(job.reads) > 1:
            source, stop = job.remote
            joined = memoryview(bytearray(sum(len(read.into) for read in job.reads)))
            source.read_into(stop - len(joined), joined)
            for _, _, into, _ in job.reads:
                into[:], joined = joined[: len(into)], joined[len(into) :]
            return self._heartbeat()
        for stored, offset, into, once in job.reads:
            if not self._abandoned:
                waits = None if self._uses_threads else _waits()
                positioned.intent.once = once and in_thread
                try:
                    stored.read(offset, into)
                finally:
                    positioned.intent.once = False
                if waits is not None and _waits() > waits:
                    self._uses_threads = True
                self._heartbeat()


def _remote_place(stored: StoredTensor, offset: int, nbytes: int) -> tuple[Readable, int] | None:
    """The object and the position of these bytes, if they lie side by side in a store."""
    first = stored.extents(Run(offset, 1))
    if not (first and getattr(first[0].file, "is_remote", False)):
        return None
    extents = stored.extents(Run(offset, nbytes // dtypes.ITEMSIZE[stored.dtype])) or []
    return extents[0][:2] if len(extents) == 1 else None


def _has_spare_cores(ranks: int) -> bool:
    stated = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE", "")
    on_this_host = int(stated) if stated.isdecimal() else ranks
    return not hasattr(resource, "RUSAGE_THREAD") or len(os.sched_getaffinity(0)) >= 2 * on_this_host


def _waits() -> int:
    """How often this thread has blocked."""
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw
