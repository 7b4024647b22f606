"""The executor: it runs the schedules of every verb.

Where a rank can read what it must write, it copies chunk by chunk, and nothing is sent. The rest is exchanged in
buckets. Only reads have threads, and they run ahead of all this, across tensors and buckets.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from zeroload.core import dtypes
from zeroload.core.catalog import Catalog
from zeroload.core.checksums import SPARE_BYTES
from zeroload.core.reports import Progress
from zeroload.core.runs import Placement, Run
from zeroload.ranks.group import RankGroup
from zeroload.transfer import device, reader
from zeroload.transfer.buffers import Buffer, Piece
from zeroload.transfer.copying import Copier, Task
from zeroload.transfer.plan import Allocate, Derive, Free, Round, Schedule, plan
from zeroload.transfer.tensors import Data, Derived, Move, Tensor

if TYPE_CHECKING:
    import torch

    from zeroload.transfer.exchange import Exchange

# Enough to keep a disk busy, also over a network, in little memory. A store needs more.
_READS_FROM_A_DISK = 4


class Executor:
    def __init__(
        self,
        group: RankGroup,
        progress: Progress,
        model_tensors: Iterable[torch.Tensor] = (),
        in_flight: int = reader.IN_FLIGHT,
    ) -> None:
        self.group, self.progress, self.everyone = group, progress, Placement(group.ranks)
        self.has_exchanged = False
        """Whether a counted move has sent anything between ranks."""
        self.has_checksums = False
        """Whether a source has any. It must be set on all ranks alike, before that source is read."""
        self._copier = Copier(group, progress, in_flight)
        self.watch(model_tensors)
        self._model_devices = list(self._copier.pool.devices)

    @property
    def bytes_read(self) -> int:
        return self._copier.bytes_read

    def watch(self, tensors: Iterable[torch.Tensor]) -> None:
        """Wait for the work that is pending where these tensors live, and from now on fence those devices."""
        if devices := self._copier.pool.watch(tensors):
            device.synchronize(devices)

    def synchronize(self) -> None:
        device.synchronize(self._copier.pool.devices)

    def drain(self) -> None:
        """Complete the copies that were started, and the collectives that have been waited for."""
        self._copier.pool.drain()

    def new_buffer(self, nbytes: int) -> torch.Tensor:
        """Memory that the group's collectives accept."""
        return self._exchange.new_buffer(nbytes)

    def move(self, moves: Sequence[Move], counted: bool = False) -> set[str]:
        """Collective. Complete this rank's part of every target. Only `counted` moves show as progress.

        It raises `Damage` for a block that it has read whole. Returns, alike on all ranks, the names in which a cast
        has taken a finite value out of range.
        """
        overflowed = self.execute(*plan(moves, self.group.rank, self.group.size), counted)
        if self.has_checksums:
            self._copier.ledger.settle()
        casts = {(move.source.dtype, move.target.dtype) for move in moves}
        return self.group.union("checking casts", overflowed) if any(dtypes.may_overflow(*c) for c in casts) else set()

    def note_copies(self) -> None:
        """That the ranks read different copies of a source."""
        self._copier.ledger.has_copies = True

    def finish_checks(self, spare_bytes: float = SPARE_BYTES) -> list[str]:
        """Collective. Check the blocks that the moves have read only in part. Returns notes for the report."""
        return self._copier.ledger.finish(spare_bytes, self.group.heartbeat)

    def whole(self, name: str, source: Tensor, where: torch.device | str = "cpu") -> torch.Tensor:
        """Collective. A new copy of the whole tensor, on every rank."""
        return self._wholes(name, [source], where)[0]

    def _wholes(self, name: str, sources: Sequence[Tensor], where: torch.device | str) -> list[torch.Tensor]:
        import torch

        wholes, moves = [], []
        for source in sources:
            first = source.regions[0] if len(source.regions) == 1 else None
            if first and isinstance(first.data, Derived) and first.data.inputs and first.run == source.whole:
                wholes.append(
                    self._derive(name, first.data).view(-1)[: source.whole.length].view(source.shape).to(where)
                )
            else:
                wholes.append(torch.empty(source.shape, dtype=dtypes.to_torch(source.dtype), device=where))
                moves.append(Move(name, source, Tensor.in_memory(wholes[-1], self.everyone), source.whole))
        self.move(moves)
        return wholes

    def execute(self, schedule: Schedule, slots: dict[int, Data], counted: bool = False) -> set[str]:
        """Collective. Returns the names that have overflowed on this rank."""
        described, overflowed = dict(slots), set[str]()
        for step in schedule:
            match step:
                case Round():
                    overflowed |= self._run(step, slots, counted)
                case Derive(slot, name):
                    derived = described[slot]
                    assert isinstance(derived, Derived)
                    slots[slot] = self._buffer_of(self._derive(name, derived))
                case Allocate(slot, dtype, placement, run, views):
                    memory = self.new_buffer(run.length * dtypes.ITEMSIZE[dtype])
                    block = Buffer([Piece(placement, run, memory.view(dtypes.to_torch(dtype)))])
                    slots |= {slot: block} | {view: block.picked(columns) for view, columns in views}
                    del memory, block
                case Free(freed):
                    for slot in freed:
                        del slots[slot]
        return overflowed

    def _run(self, step: Round, slots: dict[int, Data], counted: bool) -> set[str]:
        copier, group = self._copier, self.group
        sent_bytes = sum(copy.nbytes for copy in (*step.to_all, *step.to_some))
        own_bytes = sum(copy.nbytes for copy in step.local)
        # Rank 0's bar stands for all ranks, and goes by the share of its own work that is done.
        total_bytes = step.nbytes if counted else 0
        scale = total_bytes / max(1, sent_bytes + own_bytes)
        with copier.reader.running():
            for copy in step.local:
                # A smaller group may have a twin that reads the same bytes.
                once = group.is_world and len(copy.receivers.ranks) == (group.size if copy.receivers.share else 1)
                weight = scale * dtypes.ITEMSIZE[copy.dtype]
                copier.queue(
                    Task(copy.name, slots[copy.source], slots[copy.target], copy.run, copy.shift, weight), once
                )
            if sent_bytes:
                self.has_exchanged |= counted
                self._exchange.run(step, slots, lambda nbytes: self.progress.advance(nbytes * scale))
        copier.pool.drain()
        if not sent_bytes + own_bytes:
            self.progress.advance(total_bytes)
        overflowed, copier.overflowed = copier.overflowed, set()
        return overflowed

    def _derive(self, name: str, derived: Derived) -> torch.Tensor:
        import torch

        with torch.no_grad():
            inputs = self._wholes(name, derived.inputs, derived.where)
            return derived.compute(*inputs).to(dtypes.to_torch(derived.dtype)).contiguous()

    def _buffer_of(self, values: torch.Tensor) -> Buffer:
        return Buffer([Piece(self.everyone, Run(0, values.numel()), values)])

    @functools.cached_property
    def _exchange(self) -> Exchange:
        from zeroload.transfer.exchange import Exchange

        return Exchange(self.group, self._copier, self._model_devices)


def lone_executor(verb: str, source: Catalog, progress: Progress) -> Executor:
    """For one process that reads a checkpoint, whatever process group it is in."""
    in_flight = reader.IN_FLIGHT if source.files and source.files.is_remote else _READS_FROM_A_DISK
    executor = Executor(RankGroup(verb, None, math.inf, alone=True), progress, in_flight=in_flight)
    executor.has_checksums = bool(source.checks)
    return executor
