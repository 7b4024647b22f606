"""Live tensors: what the ranks hold of each of a model's weights, and where."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from zeroload.core import dtypes
from zeroload.core.runs import Placement, Run, Strided


class Piece(NamedTuple):
    """One copy of a tensor: how it is spread over the ranks, and this rank's run of it."""

    placement: Placement
    run: Run
    memory: torch.Tensor
    """The object that the model or optimizer holds. DeepSpeed rebinds its storage, so no view of it is kept."""
    start: int = 0
    """Where the run begins in `memory`, flattened."""
    partition_of: torch.Tensor | None = None
    """The ZeRO-3 parameter, if this is its partition."""
    file: str | None = None
    """The swap file that has the elements in place of `memory`, which then gives only their type."""
    columns: Strided | None = None
    """Where the elements lie in `memory`, if not side by side."""
    weight: Piece | None = None
    """Set on a master that is to be read. Where the master no longer rounds to this weight, the weight is read."""

    def locate(self, run: Run) -> Run:
        """Where a part of the run lies in `memory`."""
        return Run(self.start + run.offset - self.run.offset, run.length)

    def picked(self, elements: Strided, at: int = 0) -> Piece:
        """The piece of a tensor that consists of these elements. One run of them may be put `at` another place."""
        held = elements.inside(self.run)
        first = self.start + elements.offset - self.run.offset
        weight = self.weight and self.weight.picked(elements, at)
        if elements.rows > 1:
            placement = self.placement._replace(through=elements) if self.placement.share else self.placement
            return Piece(placement, held, self.memory, columns=elements._replace(offset=first), weight=weight)
        placement = self.placement.shifted(elements.offset - at)
        run = Run(at + held.offset, held.length)
        return Piece(placement, run, self.memory, first + held.offset, file=self.file, weight=weight)


class Part(NamedTuple):
    """The same elements in the unsplit tensor, and in a shard of it."""

    whole: Strided
    own: Strided

    @property
    def has_columns(self) -> bool:
        return self.whole.rows > 1 or self.own.rows > 1


class Shard(NamedTuple):
    """A parameter or buffer, as the ranks that share it hold it. On other ranks its tensors are empty."""

    tensor: torch.Tensor
    numel: int
    parts: tuple[Part, ...] | None
    """None if it is the whole of the unsplit tensor."""
    weight: Piece
    """What forward computes with."""
    updated: Piece | None
    """Its piece of what the optimizer updates. Each moment lies in the same way."""
    has_master: bool
    """Whether that is a copy, which is written over the weight at every step."""

    @property
    def master(self) -> Piece | None:
        return self.updated if self.has_master else None

    @property
    def pieces(self) -> list[Piece]:
        return [self.weight, self.updated] if self.has_master and self.updated else [self.weight]


@dataclass(eq=False, slots=True)
class LiveTensor:
    """A tensor of the unsplit model."""

    names: list[str]
    """Several if it is tied."""
    shape: tuple[int, ...]
    shards: list[Shard]
    """One, unless ranks differ in what they hold of it, or in whom they share it with. Alike on every rank."""
    tensor: torch.Tensor
    """This rank's parameter or buffer, or an empty one like it."""
    synchronized: bool
    """Whether DeepSpeed keeps the ranks consistent. If not, as for buffers, the first rank's values count."""
    is_everywhere: bool = True
    """Whether it is one shard, which all ranks share."""

    @property
    def dtype(self) -> str:
        return dtypes.from_torch(self.shards[0].weight.memory.dtype)

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, torch.nn.Parameter)

    @property
    def sole_shard(self) -> Shard | None:
        return self.shards[0] if len(self.shards) == 1 and self.shards[0].parts is None else None

    def parts_of(self, shard: Shard) -> tuple[Part, ...]:
        if shard.parts is not None:
            return shard.parts
        whole = Strided.of(Run(0, math.prod(self.shape)))
        return (Part(whole, whole),) if whole.length else ()
