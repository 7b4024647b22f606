"""Live tensors: what the ranks hold of each of a model's weights, and where."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from zeroload.core import dtypes
from zeroload.core.errors import UnsupportedError, shorten
from zeroload.core.runs import Placement, Run, Strided
from zeroload.transfer.buffers import Buffer, Piece
from zeroload.transfer.tensors import Move, Region, Tensor


class Part(NamedTuple):
    """The same elements in the unsplit tensor, and in a shard of it."""

    whole: Strided
    own: Strided

    def region(self, buffer: Buffer) -> Region:
        """`buffer` is the whole shard's."""
        picked = buffer.picked(self.own)
        region = Region(picked, picked.pieces[0].placement, Run(0, self.whole.numel))
        has_columns = self.whole.rows > 1 or self.own.rows > 1
        return region._replace(columns=self.whole) if has_columns else region._replace(at=self.whole.offset)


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

    def flat(self, pieces: list[Piece]) -> Tensor:
        """Some of its pieces, as a tensor of the shard's own elements."""
        return Tensor.of((self.numel,), Buffer(pieces), pieces[0].placement)


Pieces = Callable[[Shard], list[Piece]]


def all_copies(shard: Shard) -> list[Piece]:
    return shard.pieces


def weight_alone(shard: Shard) -> list[Piece]:
    return [shard.weight]


def _refined_master(shard: Shard) -> list[Piece]:
    return [shard.master._replace(weight=shard.weight) if shard.master else shard.weight]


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
    def is_opaque(self) -> bool:
        return is_opaque(self.tensor)

    @property
    def is_frozen(self) -> bool:
        return self.is_parameter and not (self.tensor.requires_grad or any(shard.updated for shard in self.shards))

    @property
    def sole_shard(self) -> Shard | None:
        return self.shards[0] if len(self.shards) == 1 and self.shards[0].parts is None else None

    def parts_of(self, shard: Shard) -> tuple[Part, ...]:
        if shard.parts is not None:
            return shard.parts
        whole = Strided.of(Run(0, math.prod(self.shape)))
        return (Part(whole, whole),) if whole.length else ()

    def target(self, pieces: Pieces = all_copies) -> Tensor:
        """These pieces of every shard, replicas included. By default that is every copy of the weight."""
        if whole := self.sole_shard:
            return Tensor.of(self.shape, buffer := Buffer(pieces(whole)), buffer.pieces[0].placement)
        held = [(shard, Buffer(found)) for shard in self.shards if (found := pieces(shard))]
        regions = [part.region(buffer) for shard, buffer in held for part in self.parts_of(shard)]
        return Tensor(self.shape, held[0][1].dtype, regions)

    def source(self, pieces: Pieces) -> Tensor:
        """The last of these pieces, of as many shards as make one whole tensor."""
        regions: dict[Strided, Region] = {}
        for shard, piece in ((shard, found[-1]) for shard in self.shards if (found := pieces(shard))):
            if not self.synchronized:
                piece = piece._replace(placement=Placement.on(piece.placement.ranks[0]))
            elif piece.placement.share is None and not self.is_everywhere:  # Replicas share out the sending.
                piece = piece._replace(placement=Placement.even(piece.placement.ranks, shard.numel))
            buffer = Buffer([piece])
            if shard.parts is None:
                return Tensor.of(self.shape, buffer, piece.placement)
            regions |= {part.whole: part.region(buffer) for part in shard.parts if part.whole not in regions}
        return Tensor(self.shape, buffer.dtype, list(regions.values()))

    def reading(self, exact: bool = False) -> Tensor:
        """What forward sees, and if `exact`, with the bits that a master adds to it."""
        return self.source(self.exact_pieces() if exact else weight_alone)

    def exact_pieces(self) -> Pieces:
        masters = (shard.master for shard in self.shards if shard.numel)
        are_finer = all(one and dtypes.rounds(dtypes.from_torch(one.memory.dtype), self.dtype) for one in masters)
        return _refined_master if are_finer else weight_alone

    def is_split_like(self, other: LiveTensor) -> bool:
        """Whether the same ranks have the same shards of both."""
        mine, theirs = ([(s.parts, s.numel, s.weight.placement.ranks) for s in one.shards] for one in (self, other))
        return mine == theirs

    def moves_to(self, other: LiveTensor, name: str, out_of: Pieces, into: Pieces) -> list[Move]:
        """Into a tensor of the same shape. If the two are split alike, each shard goes to its own counterpart."""
        if not self.is_split_like(other):
            source = self.source(out_of)
            return [Move(name, source, other.target(into), source.whole)]
        shards = zip(self.shards, other.shards, strict=True)
        return [Move(name, a.flat(out_of(a)), b.flat(into(b)), Run(0, a.numel)) for a, b in shards]


def is_opaque(tensor: object) -> bool:
    """Whether it holds bitsandbytes' codes, which mean nothing without state that only bitsandbytes can move."""
    marks = getattr(tensor, "__dict__", ())
    return "quant_state" in marks or "SCB" in marks


def refuse_opaque(names: Collection[str], way_out: str) -> None:
    if names:
        raise UnsupportedError(
            f"bitsandbytes has quantized {shorten(names)}, and zeroload can't read or write such weights. Nothing was "
            f"changed. {way_out}"
        )


class Watch:
    """Notes which weights zeroload writes, and whether an optimizer steps some tensors, for as long as it lives."""

    _all: ClassVar[weakref.WeakSet[Watch]] = weakref.WeakSet()

    def __init__(self, tensors: Iterable[LiveTensor]) -> None:
        self._written: set[str | int] = set()
        self._all.add(self)
        self.has_stepped, ids, watch = False, {id(one.tensor) for one in tensors}, weakref.ref(self)

        def after_a_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
            if (alive := watch()) and any(
                id(one) in ids for group in optimizer.param_groups for one in group["params"]
            ):
                alive.has_stepped = True

        weakref.finalize(self, register_optimizer_step_post_hook(after_a_step).remove)

    @classmethod
    def note(cls, written: Iterable[LiveTensor]) -> None:
        if watches := list(cls._all):
            homes = {_home(shard.weight) for tensor in written for shard in tensor.shards}
            for watch in watches:
                watch._written |= homes

    def has_changed(self, source: Tensor) -> bool:
        pieces = (data.pieces[0] for data in source.origins() if isinstance(data, Buffer)) if self._written else ()
        return any(_home(piece.weight or piece) in self._written for piece in pieces)


def _home(piece: Piece) -> str | int:
    return piece.file or id(piece.memory)
