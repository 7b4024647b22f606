"""Carries out moves, for every verb.

Where a rank can read what it must write, it copies chunk by chunk, and nothing is sent. The rest goes between ranks
in buckets. Where every rank needs the whole, that is a broadcast or a sum of zero-filled buffers. Slices go by
all-to-all between hosts' memories, and by `summing` between devices. Ranks enter a collective only after all have said
that their bytes are ready.

While one bucket travels, a rank empties the one before it and fills the one after it. The collective runs in the
background, and is started and waited for from the caller's thread, as NCCL requires. Only reads have threads: they run
ahead of all this, across tensors and buckets.

Memory is the reader's and the staging ring and, if anything is sent, two buckets going out, two coming in, and at most
one more.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeGuard

import torch
import torch.distributed as dist

from zeroload.core import dtypes
from zeroload.core.progress import Progress
from zeroload.core.runs import Placement, Run
from zeroload.ranks.group import RankGroup
from zeroload.transfer import device, plan, staging, summing
from zeroload.transfer.ends import Memory, Source, Stored, Target
from zeroload.transfer.parts import in_parts
from zeroload.transfer.plan import Move
from zeroload.transfer.reader import Reader
from zeroload.transfer.tensors import Piece


@dataclass
class _Shipment:
    """A bucket that this rank has packed."""

    collective: Callable[..., Any]
    """It starts the sending, and gives what to wait for, if anything."""
    unpack: Callable[[], None]
    packed: list[tuple[Move, Memory]] = field(default_factory=list)
    """Each move that was read, with where it was put."""


class Mover:
    def __init__(self, group: RankGroup, progress: Progress, model_tensors: Iterable[torch.Tensor] = ()) -> None:
        self.group, self.progress = group, progress
        self.everyone = Placement(group.ranks)
        self.bytes_read = 0
        self._staging = staging.Staging([])
        self._reader = Reader(self._staging.devices, group.heartbeat, group.size)
        self._wires: dict[str, torch.Tensor] = {}
        self.watch(model_tensors)
        # Not a source's: `torch.load` may have put that on the first GPU of every rank.
        self._own_devices = list(self._staging.devices)

    def watch(self, tensors: Iterable[torch.Tensor]) -> None:
        """Wait for the work that is pending where these tensors live, and from now on fence those devices."""
        device.synchronize(self._note_devices(tensors))

    def synchronize(self) -> None:
        device.synchronize(self._staging.devices)

    def move(self, moves: Sequence[Move]) -> None:
        """Collective. On return this rank's part of every target is complete."""
        local, to_all, to_some = [], [], []
        for move in in_parts(moves):
            if plan.is_local(move, self.group.ranks):
                local.append(move)
            elif move.target.placement == self.everyone:
                to_all.append(move)
            else:
                to_some.append(move)
        with self._reader.running():
            self._move_locally(local)
            self._ship(plan.whole_buckets(to_all), self._pack_for_all)
            self._ship(plan.slice_buckets(to_some), self._pack_slices)
        self._staging.drain()

    def shared_out(self, source: Source) -> Placement:
        """A placement that has each element on just one rank that can read it: replicas share out the work."""
        if source.placement == self.everyone or not source.placement.ranks:
            return Placement.even(self.group.ranks, source.whole.length)
        return source.placement

    def _move_locally(self, moves: list[Move]) -> None:
        for move in moves:
            _, source, target, _ = move
            mine = target.placement.held_by(self.group.rank, move.run)
            if not mine.length:
                self.progress.advance(move.nbytes)
                continue
            # A smaller team may have a twin that reads the same bytes.
            once = self.group.is_world and len(target.placement.ranks) == (
                self.group.size if target.placement.share else 1
            )
            if _reads_ahead(source) and (memory := target.sole_landing(mine, source.dtype)) is not None:
                itemsize = dtypes.ITEMSIZE[source.dtype]
                for chunk in mine.chunks(plan.READ_BYTES // itemsize):
                    into = memory[(chunk.offset - mine.offset) * itemsize : (chunk.stop - mine.offset) * itemsize]
                    advance = partial(self.progress.advance, len(into) * move.run.length / mine.length)
                    self._reader.read_into(source.stored, chunk.offset, into, once, advance)
                self.bytes_read += len(memory)
            else:
                self._queue(move.part(mine), move.nbytes, once)

    def _queue(self, move: Move, bar_bytes: int = 0, once: bool = True, may_land: bool = True) -> None:
        """Copy in turn. Unless it `may_land`, the target is not touched before all that was queued earlier is done."""
        _, source, target, run = move
        if not _reads_ahead(source):
            return self._reader.after(partial(self._copy, move, bar_bytes))
        dtype = dtypes.to_torch(source.dtype)
        for chunk in _chunks(move):
            put = partial(self._put, target, chunk, bar_bytes * chunk.length / run.length)
            if may_land and (landing := target.landing(chunk, dtype)) is not None:
                into = device.host_bytes(landing)
                self._reader.read_into(source.stored, chunk.offset, into, once, partial(put, landing))
            else:
                self._reader.read(source.stored, chunk, once, put)
        self.bytes_read += move.nbytes

    def _copy(self, move: Move, bar_bytes: int = 0) -> None:
        _, source, target, run = move
        dtype = dtypes.to_torch(source.dtype)

        def space(chunk: Run) -> torch.Tensor:
            landing = target.landing(chunk, dtype)
            return self._staging.take(chunk.length, dtype) if landing is None else landing

        for chunk in _chunks(move):
            self._put(target, chunk, bar_bytes * chunk.length / run.length, source.get(chunk, partial(space, chunk)))
        if isinstance(source, Stored):
            self.bytes_read += move.nbytes

    def _put(self, target: Target, chunk: Run, bar_bytes: float, values: torch.Tensor) -> None:
        target.put(chunk, values, self._staging)
        self.group.heartbeat()
        self.progress.advance(bar_bytes)

    def _ship(self, buckets: Iterable[list[Move]], pack: Callable[[list[Move], int], _Shipment]) -> None:
        travelling: list[Any] = []
        arrived: list[_Shipment] = []

        def wait() -> None:
            if travelling and (work := travelling.pop()):
                work.wait()

        def send(bucket: list[Move], shipment: _Shipment) -> None:
            wait()
            self._staging.drain()
            for move, parcel in shipment.packed:
                move.target.overflowed = move.target.overflowed or parcel.overflowed
            # With the size, so that ranks whose plans differ get an error, and never each other's wrong bytes.
            self.group.rendezvous(f"sending {bucket[0].name} ({sum(move.wire_bytes for move in bucket):,} bytes)")
            travelling.append(shipment.collective(group=self.group.process_group, async_op=True))
            if arrived:
                arrived.pop().unpack()
            arrived.append(shipment)
            self.progress.advance(sum(move.nbytes for move in bucket))

        try:
            for turn, bucket in enumerate(buckets):
                self._reader.after(partial(send, bucket, pack(bucket, turn % 2)))
                self._reader.cut()
            self._reader.finish()
        finally:
            if travelling:  # After an error too: all ranks have entered it, and the next call needs the group.
                wait()
                self.synchronize()
        if arrived:
            arrived.pop().unpack()

    def _pack_slices(self, bucket: list[Move], side: int) -> _Shipment:
        if not device.is_host(self._wire(f"out {side}", 0)):
            return self._pack_for_summing(bucket, side)
        rank, size = self.group.rank, self.group.size
        sends, receives = plan.route(bucket, rank, size, sending=True), plan.route(bucket, rank, size, sending=False)
        outgoing, incoming = self._wire(f"out {side}", sum(sends.sizes)), self._wire(f"in {side}", sum(receives.sizes))

        def unpack() -> None:
            for move, parcels in receives.parcels:
                if move.is_thin and len(parcels) > 1:
                    joined = self._wire("joined", move.wire_bytes)
                    for in_wire, in_joined in _pairs(move, parcels, incoming, joined):
                        device.start_copy(in_joined, in_wire)
                    self._copy(move._replace(source=_laid(move, joined)))
                else:
                    for run, start in parcels:
                        self._copy(move._replace(source=_laid(move.part(run), incoming, start), run=run))

        shipment = _Shipment(partial(dist.all_to_all_single, incoming, outgoing, receives.sizes, sends.sizes), unpack)
        for move, parcels in sends.parcels:
            if move.is_thin and len(parcels) > 1:
                joined = self._wire("joined", move.wire_bytes)
                self._pack(shipment, move, _laid(move, joined))
                self._reader.after(partial(_spread, _pairs(move, parcels, outgoing, joined)))
            else:
                for run, start in parcels:
                    self._pack(shipment, move.part(run), _laid(move.part(run), outgoing, start))
        for move in plan.kept(bucket, rank):
            self._queue(move)
        return shipment

    def _pack_for_summing(self, bucket: list[Move], side: int) -> _Shipment:
        (sends, sent), (receives, received) = (summing.lay_out(bucket, self.group.rank, out) for out in (True, False))
        outgoing, incoming = self._wire(f"out {side}", sent), self._wire(f"in {side}", received)
        window = self._wire("window", plan.BUCKET_BYTES)

        def trade(group: dist.ProcessGroup, async_op: bool) -> None:
            summing.trade(bucket, sends, outgoing, receives, incoming, window, partial(dist.all_reduce, group=group))

        def unpack() -> None:
            for move, start in receives:
                if move.run.length:
                    self._copy(move._replace(source=_laid(move, incoming, start)))

        shipment = _Shipment(trade, unpack)
        for move, start in sends:
            if move.run.length:
                self._pack(shipment, move, _laid(move, outgoing, start))
        return shipment

    def _pack_for_all(self, bucket: list[Move], side: int) -> _Shipment:
        self._reader.after(self._staging.drain)  # The bucket before last may still be on its way out of this buffer.
        starts = [0, *itertools.accumulate(plan.aligned(move.wire_bytes) for move in bucket)]
        wire = self._wire(f"in {side}", starts[-1])
        parcels = [(move, _laid(move, wire, start)) for move, start in zip(bucket, starts, strict=False)]

        def unpack() -> None:
            for move, parcel in parcels:
                self._copy(move._replace(source=parcel))

        senders = bucket[0].source.placement.ranks
        if len(senders) == 1 and all(move.source.placement.ranks == senders for move in bucket):
            shipment = _Shipment(partial(dist.broadcast, wire, group_src=senders[0]), unpack)
        else:
            # Each byte has one sender, so the sum is exact, and no rank needs to know who holds what.
            self._reader.after(wire.zero_)
            shipment = _Shipment(partial(dist.all_reduce, wire), unpack)
        for move, parcel in parcels:
            self._pack(shipment, move.part(move.source.placement.held_by(self.group.rank, move.run)), parcel)
        return shipment

    def _pack(self, shipment: _Shipment, move: Move, parcel: Memory) -> None:
        self._queue(move._replace(target=parcel), may_land=False)
        shipment.packed.append((move, parcel))

    def _wire(self, name: str, nbytes: int) -> torch.Tensor:
        if name not in self._wires or len(self._wires[name]) < nbytes:
            size = max(nbytes, staging.CHUNK_BYTES if name == "joined" else plan.BUCKET_BYTES)
            self._wires[name] = self._new_wire(size)
            self._note_devices([self._wires[name]])
        return self._wires[name][:nbytes]

    def _new_wire(self, nbytes: int) -> torch.Tensor:
        return device.wire_buffer(nbytes, self.group.process_group, self._own_devices)

    def _note_devices(self, tensors: Iterable[torch.Tensor]) -> list[torch.device]:
        devices = device.accelerators(tensors)
        self._staging.devices += [new for new in devices if new not in self._staging.devices]
        return devices


def _reads_ahead(source: Source) -> TypeGuard[Stored]:
    return isinstance(source, Stored) and source.stored.reads_ahead


def _chunks(move: Move) -> Iterator[Run]:
    return move.run.chunks(staging.CHUNK_BYTES // max(dtypes.ITEMSIZE[move.source.dtype], move.target.itemsize))


def _spread(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for in_wire, in_joined in pairs:
        device.start_copy(in_wire, in_joined)


def _laid(move: Move, wire: torch.Tensor, start: int = 0) -> Memory:
    """The move's run, as it lies in a buffer."""
    values = wire[start : start + move.wire_bytes].view(dtypes.to_torch(move.wire_dtype))
    return Memory(move.source.shape, [Piece(move.source.placement, move.run, values)])


def _pairs(
    move: Move, parcels: list[plan.Parcel], wire: torch.Tensor, joined: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each parcel's bytes in the wire, with its bytes in the whole run."""
    itemsize = dtypes.ITEMSIZE[move.wire_dtype]
    in_joined = joined.split([run.length * itemsize for run, _ in parcels])
    return ((wire[parcel.start :][: len(part)], part) for parcel, part in zip(parcels, in_joined, strict=True))
