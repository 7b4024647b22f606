"""The optimizer's per-element state as live pieces, which all ranks list alike though each has only its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch

from zeroload.models.deepspeed.optimizers import Buffer
from zeroload.ops.call import Call
from zeroload.transfer.tensors import LiveTensor, Piece, Shard


class Moments:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._dtypes: dict[tuple[str, str], torch.dtype] = {}
        self._own: dict[tuple[int, str], tuple[Buffer, torch.Tensor]] = {}

    def add(self, name: str, buffer: Buffer, piece: Piece, state: Mapping[str, torch.Tensor]) -> None:
        """This rank's `piece` of a buffer belongs to the model's `name`, and has these moments."""
        for key, memory in state.items():
            self._dtypes[name, key] = memory.dtype
            self._own[id(piece.memory), key] = buffer, memory

    def of_all_ranks(self) -> Iterator[tuple[str, str, LiveTensor, Callable[[Shard], list[Piece]]]]:
        """Collective. Each name and key, with the tensor, and what gives a shard's piece of that moment."""
        call = self._call
        call.mover.watch(memory for _, memory in self._own.values())
        found = call.model.of_all_ranks(call.group, "the optimizer's state", self._dtypes)
        for (name, key), dtype in {moment: dtype for some in found for moment, dtype in some.items()}.items():
            yield name, key, call.model.by_name[name], partial(self._pieces, key, dtype)

    def _pieces(self, key: str, dtype: torch.dtype, shard: Shard) -> list[Piece]:
        if not (piece := shard.updated):
            return []
        if own := self._own.get((id(piece.memory), key)):
            return [own[0].moment(piece, own[1])]
        if piece.run.length:
            raise LookupError(f"the ranks that share a parameter disagree on whether it has {key}")
        return [piece._replace(memory=piece.memory.new_empty(0, dtype=dtype), file=None)]
