"""Reads that run ahead in threads, while all else stays on the caller's thread and in the order in which it was asked.

Reads are grouped into jobs of about one chunk. A thread does a job's reads and nothing more, so it touches no device.
The caller then runs the job's actions: the casts, the copies to a device and the collectives. It does so only once it
can start no more reads, so the storage stays busy meanwhile.

A rank with no core to spare gains nothing from threads while its reads come from the page cache. It reads by itself,
until a read makes it wait.

Memory is at most `IN_FLIGHT + 2` chunks, and none for reads that land in place.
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

import torch

from zeroload.core import dtypes
from zeroload.core.catalog import Readable, StoredTensor
from zeroload.core.runs import Run
from zeroload.storage import positioned
from zeroload.transfer import device, staging
from zeroload.transfer.plan import aligned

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


class _Slot(NamedTuple):
    memory: torch.Tensor
    wait: Callable[[], None]
    """For the copies out of it."""


@dataclass
class _Job:
    reads: list[_Read] = field(default_factory=list)
    actions: list[Callable[[], object]] = field(default_factory=list)
    nbytes: int = 0
    memory: torch.Tensor | None = None
    remote: tuple[Readable, int] | None = None
    """If the reads are neighbours in an object: the object, and the position at which they end."""
    future: Future[None] | None = None


class Reader:
    def __init__(self, devices: list[torch.device], heartbeat: Callable[[], None], ranks: int) -> None:
        self._devices, self._heartbeat = devices, heartbeat
        self._uses_threads = _has_spare_cores(ranks)
        self._open = _Job()
        self._started: deque[_Job] = deque()
        self._free: deque[_Slot] = deque()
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

    def read(self, stored: StoredTensor, run: Run, once: bool, then: Callable[[torch.Tensor], None]) -> None:
        """Give `then` at most a chunk of values in host memory, which is reused once the copies it starts are done."""
        dtype = dtypes.to_torch(stored.dtype)
        nbytes = run.length * dtype.itemsize
        job = self._job_for(stored, run.offset, nbytes)
        if job.memory is None:
            job.memory = self._slot()
        data = job.memory[job.nbytes - aligned(nbytes) :][:nbytes]
        job.reads.append(_Read(stored, run.offset, device.host_bytes(data), once))
        self.after(partial(then, data.view(dtype)))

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
        if job.remote or (self._uses_threads and job.nbytes * _SMALL_SHARE >= staging.CHUNK_BYTES):
            self._threads = self._threads or ThreadPoolExecutor(IN_FLIGHT, "zeroload-read")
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
        extents, job = stored.extents(Run(offset, nbytes // dtypes.ITEMSIZE[stored.dtype])) or [], self._open
        remote = extents[0][:2] if len(extents) == 1 and getattr(extents[0].file, "is_remote", False) else None
        if job.reads and (job.remote != remote or job.nbytes + nbytes > staging.CHUNK_BYTES):
            self.cut()
            job = self._open
        job.nbytes += aligned(nbytes)
        job.remote = remote and (remote[0], remote[1] + nbytes)
        return job

    def _slot(self) -> torch.Tensor:
        while self._slots_in_use > IN_FLIGHT:
            self._finish_oldest()
        self._slots_in_use += 1
        if len(self._free) <= bool(self._devices):  # On a device, the last to be freed is still being copied.
            return device.host_buffer(staging.CHUNK_BYTES, pinned=bool(self._devices))
        slot = self._free.popleft()
        slot.wait()
        return slot.memory

    def _finish_oldest(self) -> None:
        job = self._started.popleft()
        if job.future:
            job.future.result()
        for action in job.actions:
            action()
        if job.memory is not None:
            self._free.append(_Slot(job.memory, device.fence(self._devices)))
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


def _has_spare_cores(ranks: int) -> bool:
    stated = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE", "")
    on_this_host = int(stated) if stated.isdecimal() else ranks
    return not hasattr(resource, "RUSAGE_THREAD") or len(os.sched_getaffinity(0)) >= 2 * on_this_host


def _waits() -> int:
    """How often this thread has blocked."""
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw
