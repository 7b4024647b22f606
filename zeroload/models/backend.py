"""A backend knows where one library keeps a parameter's elements, and what must happen around a write to them."""

from __future__ import annotations

from typing import NamedTuple

import torch

from zeroload.core.runs import Placement, Run
from zeroload.models.tensors import LiveTensor, Shard
from zeroload.ranks.group import RankGroup
from zeroload.transfer.buffers import Piece


class Described(NamedTuple):
    shape: tuple[int, ...]
    """Of the unsplit tensor."""
    shard: Shard
    synchronized: bool
    """Whether the library keeps the ranks' copies equal."""


class Backend:
    """Plain PyTorch, where each of `ranks` has a whole tensor of its own. Other backends override what differs."""

    def __init__(self, ranks: range) -> None:
        self._everyone = Placement(ranks)

    def describe(self, name: str, held: torch.Tensor) -> Described | None:
        """None leaves the parameter or buffer to the next backend. It must change no value."""
        weight = Piece(self._everyone, Run(0, held.numel()), held)
        return Described(tuple(held.shape), Shard(held, held.numel(), None, weight, None, False), False)

    def require_writable(self) -> None:
        """Raise `UnsupportedError` if a write would not stick."""

    def before_write(self) -> None:
        """Drop the copies that would hide what is written. It sends nothing."""

    def after_write(self, group: RankGroup, written: list[LiveTensor]) -> None:
        """Collective. `written` has other backends' tensors too."""
