"""Copies between ranks, a bucket at a time.

What several ranks need whole is spread to all. Between hosts' memories, slices go by all-to-all. Between devices they
are spread too, and each rank takes its own: NCCL connects every pair of ranks for an all-to-all, and keeps hundreds of
MB on the device for each peer, while spreading uses the rings that training has made already.

Ranks enter a collective only after all have said that their bytes are ready. While one bucket travels, a rank empties
the one before it and fills the one after it. Collectives are started and waited for from the caller's thread, as NCCL
requires. Memory is two buckets going out, two coming in, and at most one more.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zeroload.core import dtypes
from zeroload.core.runs import Placement, aligned
from zeroload.ranks.group import RankGroup
from zeroload.transfer import buckets, device, pool, spreading
from zeroload.transfer.buckets import Bucket, Slice
from zeroload.transfer.buffers import Buffer, Piece
from zeroload.transfer.copying import Copier, Task
from zeroload.transfer.plan import Copy, Round
from zeroload.transfer.tensors import Data


class _Shipment(NamedTuple):
    start: Callable[[], list[Any]]
    """It starts the sending, and gives what to wait for."""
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
            pack = self._pack_slices if device.is_host(self._buffer("out 0", 0)) else self._pack_windows
            self._ship(buckets.slice_buckets(step.to_some, self._group.rank), pack, advance)
        self._slots = {}

    def _ship(
        self, cut: Iterable[Bucket], pack: Callable[[Bucket, int], _Shipment], advance: Callable[[int], None]
    ) -> None:
        reader = self._copier.reader
        travelling: list[Any] = []
        arrived: list[_Shipment] = []

        def wait() -> None:
            while travelling:
                travelling.pop(0).wait()

        def send(bucket: Bucket, shipment: _Shipment) -> None:
            wait()
            self._copier.pool.drain()
            # With the size, so that ranks whose plans differ get an error, and never each other's wrong bytes.
            self._group.rendezvous(f"sending {bucket.name} ({sum(window.nbytes for window in bucket.windows):,} bytes)")
            travelling.extend(shipment.start())
            if arrived:
                arrived.pop().unpack()
            arrived.append(shipment)
            advance(bucket.nbytes)

        try:
            for turn, bucket in enumerate(cut):
                reader.after(partial(send, bucket, pack(bucket, turn % 2)))
                reader.cut()
            reader.finish()
        finally:
            wait()  # After an error too: all ranks have entered it, and the next call needs the group.
            if arrived:
                device.synchronize(self._copier.pool.devices)
        if arrived:
            arrived.pop().unpack()

    def _pack_for_all(self, bucket: Bucket, side: int) -> _Shipment:
        reader, group, (window,) = self._copier.reader, self._group, bucket.windows
        reader.after(self._copier.pool.drain)  # The bucket before last may still be on its way out of this buffer.
        buffer = self._buffer(f"in {side}", window.nbytes)
        places = (
            spreading.Laid(
                buckets.sole_senders(copy), copy.run, dtypes.ITEMSIZE[copy.sent_as], at, at + aligned(copy.sent_bytes)
            )
            for copy, at in window.own
        )
        steps = spreading.steps(places, group.size, device.is_host(buffer))
        reader.after(partial(spreading.clear, buffer, steps))
        laid = [(copy, _laid(copy, buffer, start)) for copy, start in window.own]
        for copy, into in laid:
            self._pack(copy.part(buckets.sole_senders(copy).held_by(group.rank, copy.run)), into)
        unpack = partial(self._unpack, [one for one in laid if group.rank in one[0].receivers.ranks])
        return _Shipment(partial(spreading.start, buffer, steps, group.process_group), unpack)

    def _pack_slices(self, bucket: Bucket, side: int) -> _Shipment:
        rank, size, own = self._group.rank, self._group.size, bucket.own
        sends, receives = (buckets.route(own, rank, size, sending) for sending in (True, False))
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
        for copy in buckets.kept(own, rank):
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

        trade = partial(dist.all_to_all_single, incoming, outgoing, receives.sizes, sends.sizes)
        return _Shipment(lambda: [trade(group=self._group.process_group, async_op=True)], unpack)

    def _pack_windows(self, bucket: Bucket, side: int) -> _Shipment:
        """All ranks see each window of the bucket, and each takes its own part of it."""
        shown = self._buffer("window", buckets.BUCKET_BYTES)
        sends, to_windows = self._own_end(bucket, buckets.sole_senders, f"out {side}", shown)
        receives, from_windows = self._own_end(bucket, attrgetter("receivers"), f"in {side}", shown)
        for copy, into in sends:
            self._pack(copy, into)

        def trade() -> list[Any]:
            """It only starts work on the device, so no rank can fail between one window and the next."""
            for window, giving, taking in zip(bucket.windows, to_windows, from_windows, strict=True):
                kind: Any = "sum" if window.sender is None else "broadcast"
                steps = [spreading.Step(kind, window.sender or 0, 0, window.nbytes)]
                spreading.clear(shown, steps)
                _start_copies(giving)
                spreading.start(shown, steps, self._group.process_group)[0].wait()
                _start_copies(pair[::-1] for pair in taking)
            return []

        return _Shipment(trade, partial(self._unpack, receives))

    def _own_end(
        self, bucket: Bucket, end: Callable[[Copy], Placement], name: str, shown: torch.Tensor
    ) -> tuple[list[tuple[Copy, Buffer]], list[list[Any]]]:
        """This rank's parts, end to end in a buffer. Then for each window, their bytes in it and in that buffer."""
        held = buckets.held(bucket, end, self._group.rank)
        buffer = self._buffer(name, sum(aligned(copy.sent_bytes) for _, copy, _ in held))
        laid, start = [], 0
        places: list[list[Any]] = [[] for _ in bucket.windows]
        for window, copy, first in held:
            laid.append((copy, _laid(copy, buffer, start)))
            places[window].append((shown.narrow(0, first, copy.sent_bytes), buffer.narrow(0, start, copy.sent_bytes)))
            start += aligned(copy.sent_bytes)
        return laid, places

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
