"""Copies between ranks, a bucket at a time.

Where several ranks need the whole, that is a broadcast, or a sum of zero-filled buffers. Between hosts' memories,
slices go by all-to-all. Between devices they go as sums too: NCCL connects every pair of ranks for an all-to-all, and
keeps hundreds of MB on the device for each peer, while a sum uses the rings that training has made already.

Ranks enter a collective only after all have said that their bytes are ready. While one bucket travels, a rank empties
the one before it and fills the one after it. Collectives are started and waited for from the caller's thread, as NCCL
requires. Memory is two buckets going out, two coming in, and at most one more.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zeroload.core import dtypes
from zeroload.core.runs import aligned, batches
from zeroload.ranks.group import RankGroup
from zeroload.transfer import buckets, device, pool
from zeroload.transfer.buckets import Slice
from zeroload.transfer.buffers import Buffer, Piece
from zeroload.transfer.copying import Copier, Task
from zeroload.transfer.plan import Copy, Round
from zeroload.transfer.tensors import Data


class _Shipment(NamedTuple):
    collective: Callable[..., Any]
    """It starts the sending, and gives what to wait for, if anything."""
    unpack: Callable[[], None]


class Exchange:
    def __init__(self, group: RankGroup, copier: Copier, devices: list[torch.device]) -> None:
        """`devices` are the model's. A source's would not do: `torch.load` may put it on GPU 0 of every rank."""
        self._group, self._copier, self._devices = group, copier, devices
        self._buffers: dict[str, torch.Tensor] = {}
        self._slots: Mapping[int, Data] = {}

    def new_buffer(self, nbytes: int) -> torch.Tensor:
        """Memory that the group's collectives accept."""
        if self._group.is_on_host:
            return device.host_buffer(nbytes, pinned=False)
        buffer = device.comm_buffer(nbytes, self._group.process_group, self._devices)
        self._copier.pool.watch([buffer])
        return buffer

    def run(self, step: Round, slots: Mapping[int, Data], advance: Callable[[int], None]) -> None:
        """Collective. `advance` is told the bytes of each bucket."""
        self._group.connect()
        self._slots = slots
        self._ship(buckets.whole_buckets(step.to_all), self._pack_for_all, advance)
        if step.to_some:
            pack = self._pack_slices if device.is_host(self._buffer("out 0", 0)) else self._pack_for_summing
            self._ship(buckets.slice_buckets(step.to_some), pack, advance)
        self._slots = {}

    def _ship(
        self, cut: Iterable[list[Copy]], pack: Callable[[list[Copy], int], _Shipment], advance: Callable[[int], None]
    ) -> None:
        reader = self._copier.reader
        travelling: list[Any] = []
        arrived: list[_Shipment] = []

        def wait() -> None:
            if travelling and (work := travelling.pop()):
                work.wait()

        def send(bucket: list[Copy], shipment: _Shipment) -> None:
            wait()
            self._copier.pool.drain()
            # With the size, so that ranks whose plans differ get an error, and never each other's wrong bytes.
            self._group.rendezvous(f"sending {bucket[0].name} ({sum(copy.sent_bytes for copy in bucket):,} bytes)")
            travelling.append(shipment.collective(group=self._group.process_group, async_op=True))
            if arrived:
                arrived.pop().unpack()
            arrived.append(shipment)
            advance(sum(copy.nbytes for copy in bucket))

        try:
            for turn, bucket in enumerate(cut):
                reader.after(partial(send, bucket, pack(bucket, turn % 2)))
                reader.cut()
            reader.finish()
        finally:
            if travelling:  # After an error too: all ranks have entered it, and the next call needs the group.
                wait()
                device.synchronize(self._copier.pool.devices)
        if arrived:
            arrived.pop().unpack()

    def _pack_for_all(self, bucket: list[Copy], side: int) -> _Shipment:
        reader, rank = self._copier.reader, self._group.rank
        reader.after(self._copier.pool.drain)  # The bucket before last may still be on its way out of this buffer.
        *starts, nbytes = itertools.accumulate((aligned(copy.sent_bytes) for copy in bucket), initial=0)
        buffer, senders = self._buffer(f"in {side}", nbytes), bucket[0].senders.ranks
        if len(senders) == 1 and all(copy.senders.ranks == senders for copy in bucket):
            collective = partial(dist.broadcast, buffer, group_src=senders[0])
        else:  # Each byte has one sender, so the sum is exact, and no rank needs to know who holds what.
            reader.after(buffer.zero_)
            collective = partial(dist.all_reduce, buffer)
        laid = [(copy, _laid(copy, buffer, start)) for copy, start in zip(bucket, starts, strict=True)]
        for (mine, _), (_, into) in zip(buckets.held(bucket, rank, sending=True)[0], laid, strict=True):
            self._pack(mine, into)
        return _Shipment(collective, partial(self._unpack, [one for one in laid if rank in one[0].receivers.ranks]))

    def _pack_slices(self, bucket: list[Copy], side: int) -> _Shipment:
        rank, size = self._group.rank, self._group.size
        sends, receives = (buckets.route(bucket, rank, size, sending) for sending in (True, False))
        outgoing = self._buffer(f"out {side}", sum(sends.sizes))
        incoming = self._buffer(f"in {side}", sum(receives.sizes))
        for copy, slices in sends.slices:
            if len(slices) > 1 and buckets.is_thin(copy):
                joined = self._buffer("joined", copy.sent_bytes)
                self._pack(copy, _laid(copy, joined, 0))
                self._copier.reader.after(partial(_start_copies, _sliced(copy, slices, outgoing, joined)))
            else:
                for run, start in slices:
                    self._pack(copy.part(run), _laid(copy.part(run), outgoing, start))
        for copy in buckets.kept(bucket, rank):
            self._copier.queue(
                Task(copy.name, self._slots[copy.source], self._slots[copy.target], copy.run, copy.shift)
            )

        def unpack() -> None:
            for copy, slices in receives.slices:
                if len(slices) > 1 and buckets.is_thin(copy):
                    joined = self._buffer("joined", copy.sent_bytes)
                    _start_copies(pair[::-1] for pair in _sliced(copy, slices, incoming, joined))
                    self._unpack([(copy, _laid(copy, joined, 0))])
                else:
                    self._unpack((copy.part(run), _laid(copy.part(run), incoming, start)) for run, start in slices)

        return _Shipment(partial(dist.all_to_all_single, incoming, outgoing, receives.sizes, sends.sizes), unpack)

    def _pack_for_summing(self, bucket: list[Copy], side: int) -> _Shipment:
        """All ranks see each window of the bucket, and each takes its own part of it."""
        (sends, sent), (receives, received) = (buckets.held(bucket, self._group.rank, out) for out in (True, False))
        outgoing, incoming = self._buffer(f"out {side}", sent), self._buffer(f"in {side}", received)
        window, sizes = self._buffer("window", buckets.BUCKET_BYTES), [aligned(copy.sent_bytes) for copy in bucket]
        for copy, start in sends:
            self._pack(copy, _laid(copy, outgoing, start))

        def places(held: list[tuple[Copy, int]], buffer: torch.Tensor, starts: dict[int, int]) -> Iterator[Any]:
            """This rank's part of each copy: in the window, and in its own buffer."""
            for at, first in starts.items():
                part, start = held[at]
                if nbytes := part.sent_bytes:
                    skipped = (part.run.offset - bucket[at].run.offset) * dtypes.ITEMSIZE[part.sent_as]
                    yield window.narrow(0, first + skipped, nbytes), buffer.narrow(0, start, nbytes)

        def trade(group: dist.ProcessGroup, async_op: bool) -> None:
            """It only starts work on the device, so no rank can fail between one sum and the next."""
            for batch in batches(range(len(bucket)), sizes.__getitem__, len(window)):
                *offsets, used = itertools.accumulate((sizes[at] for at in batch), initial=0)
                starts = dict(zip(batch, offsets, strict=True))
                device.start_zeroing(window[:used])
                _start_copies(places(sends, outgoing, starts))
                dist.all_reduce(window[:used], group=group)
                _start_copies(pair[::-1] for pair in places(receives, incoming, starts))

        return _Shipment(trade, partial(self._unpack, [(copy, _laid(copy, incoming, at)) for copy, at in receives]))

    def _pack(self, copy: Copy, into: Buffer) -> None:
        if copy.run.length:
            self._copier.queue(Task(copy.name, self._slots[copy.source], into, copy.run), in_place=False)

    def _unpack(self, laid: Iterable[tuple[Copy, Buffer]]) -> None:
        for copy, buffer in laid:
            self._copier.copy(Task(copy.name, buffer, self._slots[copy.target], copy.run, copy.shift))

    def _buffer(self, name: str, nbytes: int) -> torch.Tensor:
        if name not in self._buffers or len(self._buffers[name]) < nbytes:
            usual_bytes = pool.CHUNK_BYTES if name == "joined" else buckets.BUCKET_BYTES
            self._buffers[name] = self.new_buffer(max(nbytes, usual_bytes))
        return self._buffers[name][:nbytes]


def _laid(copy: Copy, buffer: torch.Tensor, start: int) -> Buffer:
    """The copy's run, as it lies in a buffer."""
    values = buffer[start : start + copy.sent_bytes].view(dtypes.to_torch(copy.sent_as))
    return Buffer([Piece(copy.senders, copy.run, values)])


def _sliced(copy: Copy, slices: list[Slice], buffer: torch.Tensor, joined: torch.Tensor) -> Iterator[Any]:
    """Each slice's bytes in the buffer, with its bytes in the whole run."""
    parts = joined.split([run.length * dtypes.ITEMSIZE[copy.sent_as] for run, _ in slices])
    return ((buffer[start : start + len(part)], part) for (_, start), part in zip(slices, parts, strict=True))


def _start_copies(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for target, source in pairs:
        device.start_copy(target, source)
