"""Checks that read values: moves whose targets only look."""

from __future__ import annotations

from collections.abc import Callable

import torch

from zeroload.core import dtypes
from zeroload.core.runs import Placement, Run
from zeroload.transfer import derived, device
from zeroload.transfer.ends import Memory, Source, Target
from zeroload.transfer.mover import Mover
from zeroload.transfer.plan import Move
from zeroload.transfer.shards import target_of
from zeroload.transfer.sink import Sink
from zeroload.transfer.staging import Staging
from zeroload.transfer.tensors import LiveTensor


class _Range(Target):
    """Keeps nothing, and notes whether a cast would overflow."""

    def __init__(self, dtype: str, placement: Placement) -> None:
        self.placement, self.itemsize, self._dtype = placement, dtypes.ITEMSIZE[dtype], dtypes.to_torch(dtype)

    def put(self, run: Run, values: torch.Tensor, staging: Staging) -> None:
        self._check_cast(values, self._dtype, staging)


class Checks:
    """Collects checks, to run them as one pass over the sources."""

    def __init__(self, mover: Mover) -> None:
        self._mover = mover
        self._moves: list[Move] = []
        self._failed: set[str] = set()

    def equal(self, name: str, source: Source, run: Run, reference: Source, where: Placement) -> None:
        """That a run of the source equals the reference. The ranks in `where` compare what they hold."""
        self._moves.append(Move(name, source, self._comparing(name, reference, source.dtype, where), run))

    def is_held(self, name: str, source: Source, run: Run, tensor: LiveTensor) -> None:
        """That every copy of a live tensor equals a run of the source, rounded. Of a buffer, the first counts."""

        def comparing(held: Memory) -> Sink:
            where = held.placement if tensor.is_parameter else Placement.on(held.placement.ranks[0])
            return self._comparing(name, held, tensor.dtype, where)

        self._moves.append(Move(name, source, target_of(tensor, lambda shard: [shard.weight], comparing), run))

    def survives_cast(self, name: str, source: Source, dtype: str) -> None:
        def exact(_: Run, values: torch.Tensor) -> bool:
            cast = values.to(dtypes.to_torch(dtype))
            # A round trip alone would miss a change of sign.
            wide = torch.complex128
            return same_values(cast.to(values.dtype), values) and same_values(cast.to(wide), values.to(wide))

        target = self._looking(name, source.dtype, self._mover.shared_out(source), exact)
        self._moves.append(Move(name, source, target, source.whole))

    def stays_finite(self, name: str, source: Source, run: Run, dtype: str) -> None:
        self._moves.append(Move(name, source, _Range(dtype, self._mover.shared_out(source)), run))

    def failed(self) -> set[str]:
        """Collective. The names whose check failed on any rank."""
        if not self._moves:
            return set()
        derived.carry_out(self._mover, self._moves, self._mover.move)
        overflowed = {move.name for move in self._moves if move.target.overflowed}
        return self._mover.group.union("checking values", self._failed | overflowed)

    def _comparing(self, name: str, reference: Source, dtype: str, where: Placement) -> Sink:
        def equals_reference(chunk: Run, values: torch.Tensor) -> bool:
            return same_values(values, values_of(reference, chunk).to(device.CPU).to(values.dtype))

        return self._looking(name, dtype, where, equals_reference)

    def _looking(self, name: str, dtype: str, where: Placement, ok: Callable[[Run, torch.Tensor], bool]) -> Sink:
        def look(chunk: Run, values: torch.Tensor) -> None:
            if not ok(chunk, values):
                self._failed.add(name)

        return Sink(dtype, where, look)


def values_of(source: Source, run: Run) -> torch.Tensor:
    """Outside a move, so without staging: a view of memory, or else a new host buffer."""

    def space() -> torch.Tensor:
        nbytes = run.length * dtypes.ITEMSIZE[source.dtype]
        return device.host_buffer(nbytes, pinned=False).view(dtypes.to_torch(source.dtype))

    return source.get(run, space)


def same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Equality of two tensors of one type, where NaN equals NaN."""
    if a.shape != b.shape:
        return False
    if not a.numel() or torch.equal(*(t.reshape(-1).contiguous().view(torch.uint8) for t in (a, b))):
        return True
    if dtypes.from_torch(a.dtype) in dtypes.FLOAT8:
        a, b = a.float(), b.float()
    elif dtypes.from_torch(a.dtype) not in dtypes.FLOATS | {"complex64", "complex128"}:
        return False
    return bool(((a == b) | (a.isnan() & b.isnan())).all())
