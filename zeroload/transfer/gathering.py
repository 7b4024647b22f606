"""Whole tensors on every rank, gathered in place: each rank puts its own runs there, and the ranks spread them.

The bytes travel between `start` and `wait`, while the caller does other work. Memory is the tensors themselves.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from zeroload.core import dtypes
from zeroload.core.runs import Placement
from zeroload.transfer import device, spreading
from zeroload.transfer.execute import Executor
from zeroload.transfer.tensors import Move, Tensor


class Wanted(NamedTuple):
    name: str
    source: Tensor
    dtype: str

    @property
    def nbytes(self) -> int:
        return self.source.whole.length * dtypes.ITEMSIZE[self.dtype]


class Gathering:
    def __init__(self, executor: Executor, groups: Sequence[Sequence[Wanted]]) -> None:
        """Each group lies end to end in a new buffer. Each tensor must start at a multiple of its element's size."""
        self._executor = executor
        self.buffers: list[torch.Tensor] = []
        self.tensors: list[list[torch.Tensor]] = []
        """Views of each buffer."""
        self.moves: list[Move] = []
        """They put this rank's runs in place, and must be run before `start`."""
        self._steps: list[tuple[torch.Tensor, list[spreading.Step]]] = []
        self._travelling: list[Any] = []
        for group in groups:
            self._lay_out(group)

    def start(self) -> None:
        """Collective, once all ranks are ready."""
        for buffer, steps in self._steps:
            self._travelling += spreading.start(buffer, steps, self._executor.group.process_group)

    def wait(self) -> None:
        while self._travelling:
            self._travelling.pop(0).wait()
        self._executor.drain()

    def _lay_out(self, group: Sequence[Wanted]) -> None:
        world = self._executor.group.size
        *starts, nbytes = itertools.accumulate((one.nbytes for one in group), initial=0)
        # An all-gather takes the same from each rank, so the last tensor gets room for ZeRO's padding.
        padding = -group[-1].source.whole.length % world * dtypes.ITEMSIZE[group[-1].dtype]
        buffer, laid, views = self._executor.new_buffer(nbytes + padding), [], []
        for one, start, stop in zip(group, starts, [*starts[1:], len(buffer)], strict=True):
            views.append(buffer[start : start + one.nbytes].view(dtypes.to_torch(one.dtype)).view(one.source.shape))
            holders = _holders(one.source) if world > 1 else None
            target = Tensor.in_memory(views[-1], holders or self._executor.everyone)
            self.moves.append(Move(one.name, one.source, target, target.whole))
            if holders:
                laid.append(spreading.Laid(holders, target.whole, dtypes.ITEMSIZE[one.dtype], start, stop))
        steps = spreading.steps(laid, world, device.is_host(buffer))
        spreading.clear(buffer, steps)
        self._steps.append((buffer, steps))
        self.buffers.append(buffer[:nbytes])
        self.tensors.append(views)


def _holders(source: Tensor) -> Placement | None:
    """The rule that gives each element its one holder. Without one, the move itself makes the tensor whole."""
    if len(source.regions) != 1 or source.has_columns:
        return None
    placement = source.regions[0].placement
    is_replicated = placement.share is None and len(placement.ranks) > 1
    return None if is_replicated or placement.through else placement.shifted(-source.regions[0].at)
