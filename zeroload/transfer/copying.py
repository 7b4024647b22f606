"""Copies within one rank, chunk by chunk: from a file or a buffer, through a cast, into a buffer or a sink."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from zeroload.core import dtypes
from zeroload.core.catalog import StoredTensor
from zeroload.core.checksums import Ledger
from zeroload.core.reports import Progress
from zeroload.core.runs import Run
from zeroload.ranks.group import RankGroup
from zeroload.transfer import device, pool
from zeroload.transfer.buffers import Buffer
from zeroload.transfer.pool import Pool, Slot
from zeroload.transfer.reader import Reader
from zeroload.transfer.tensors import Data, Sink

if TYPE_CHECKING:
    import torch

# A read that goes straight to its place takes no memory, so it can be as large as an object store likes.
READ_BYTES = 8 << 20


class Task(NamedTuple):
    """A run of `source`, to be put `shift` further on in `target`."""

    name: str
    source: Data
    target: Data
    run: Run
    shift: int = 0
    weight: float = 0
    """What each of its elements adds to the progress."""


class Copier:
    def __init__(self, group: RankGroup, progress: Progress, in_flight: int) -> None:
        # Not a method: the reader would then keep this object, and so the pool, until Python collects cycles.
        self._advance = partial(_advance, group, progress)
        self.pool = Pool()
        self.ledger = Ledger(partial(group.rendezvous, "checking checksums"), group.rank)
        self.reader = Reader(self.pool, self.ledger, self._advance, group.size, in_flight)
        self.bytes_read = 0
        self.overflowed: set[str] = set()
        """The names in which a cast has taken a finite value out of range. It is complete after `pool.drain`."""

    def queue(self, task: Task, once: bool = True, in_place: bool = True) -> None:
        """Copy in turn. Unless `in_place`, the target is not touched before all that was queued earlier is done.

        `once` says that no other process wants the same bytes.
        """
        name, source, target, run, shift, weight = task
        if not (isinstance(source, StoredTensor) and source.reads_ahead):
            return self.reader.after(partial(self.copy, task))
        itemsize = dtypes.ITEMSIZE[source.dtype]
        self.bytes_read += run.length * itemsize
        buffer = target if (in_place or self.reader.is_idle) and isinstance(target, Buffer) else None
        # The usual load: the read is all that there is to do.
        if buffer and (memory := buffer.host_bytes(_shifted(run, shift), source.dtype)) is not None:
            for chunk in run.chunks(READ_BYTES // itemsize):
                into, memory = memory[: chunk.length * itemsize], memory[chunk.length * itemsize :]
                self.reader.read_into(name, source, chunk, into, once, chunk.length * weight)
            return
        for chunk in run.chunks(_chunk_length(task)):
            if buffer and (piece := buffer.direct_piece(_shifted(chunk, shift), source.dtype)):
                values = piece.read(_shifted(chunk, shift))
                self.reader.read_into(name, source, chunk, device.host_bytes(values), once)
                self.reader.after(partial(self._put, task, chunk, values))
            else:
                self.reader.read(name, source, chunk, once, partial(self._put_from_slot, task, chunk))

    def copy(self, task: Task) -> None:
        """Copy now."""
        source, target = task.source, task.target
        for chunk in task.run.chunks(_chunk_length(task)):
            if isinstance(source, StoredTensor):
                nbytes, slot = chunk.length * dtypes.ITEMSIZE[source.dtype], self.pool.lend()
                with self.ledger.reading(task.name):
                    source.read(chunk.offset, slot.bytes[:nbytes])
                self._put_from_slot(task, chunk, slot, 0)
                self.pool.give_back(slot)
                self.bytes_read += nbytes
                continue
            assert isinstance(source, Buffer)
            data = source.host_bytes(chunk, target.dtype)
            into = target.host_bytes(_shifted(chunk, task.shift), source.dtype) if type(target) is Buffer else None
            if data and isinstance(target, Sink):
                self._hand_over(task, chunk, data)
            elif data and into:
                into[:] = data  # A fifth faster than torch's copy.
                self._advance(chunk.length * task.weight)
            else:
                self._put(task, chunk, source.pieces[0].read(chunk, self.pool))

    def _put_from_slot(self, task: Task, chunk: Run, slot: Slot, start: int) -> None:
        target, dtype = task.target, task.source.dtype
        if isinstance(target, Sink) and target.dtype == dtype:
            self._hand_over(task, chunk, slot.bytes[start : start + chunk.length * target.itemsize])
        else:
            self._put(task, chunk, slot.values(start, chunk.length, dtypes.to_torch(dtype)))

    def _hand_over(self, task: Task, chunk: Run, data: memoryview) -> None:
        """Bytes that a sink can take as they are."""
        if isinstance(task.target, Sink) and task.target.take:
            task.target.take(_shifted(chunk, task.shift), data)
        self._advance(chunk.length * task.weight)

    def _put(self, task: Task, chunk: Run, values: torch.Tensor) -> None:
        target, run, dtype = task.target, _shifted(chunk, task.shift), dtypes.to_torch(task.target.dtype)
        if isinstance(target, Buffer):
            values = target.write(run, values, self.pool)
        elif isinstance(target, Sink) and (take := target.take):
            cast = values
            if values.dtype != dtype and not device.is_host(values):
                cast = values.new_empty(values.shape, dtype=dtype)
                device.start_copy(cast, values)
            self.pool.on_host(cast, lambda on_host: take(run, device.host_bytes(self.pool.cast(on_host, dtype))))
        if values.dtype != dtype and dtypes.overflow_limit(values.dtype, dtype):
            # From a device, only one element comes to the host.
            telling = values if device.is_host(values) else device.start_peak(values)
            self.pool.on_host(telling, partial(self._check_range, task.name, dtype))
        self._advance(chunk.length * task.weight)

    def _check_range(self, name: str, dtype: torch.dtype, values: torch.Tensor) -> None:
        if name not in self.overflowed and dtypes.overflows(values, dtype):
            self.overflowed.add(name)


def _advance(group: RankGroup, progress: Progress, nbytes: float) -> None:
    group.heartbeat()
    progress.advance(nbytes)


def _shifted(run: Run, shift: int) -> Run:
    return Run(run.offset + shift, run.length) if shift else run


def _chunk_length(task: Task) -> int:
    source, target = task.source, task.target
    assert isinstance(target, Buffer | Sink)
    if isinstance(source, Buffer) and isinstance(target, Buffer) and target.takes_whole(source.pieces[0]):
        return max(1, task.run.length)
    return pool.CHUNK_BYTES // max(dtypes.ITEMSIZE[source.dtype], target.itemsize)
