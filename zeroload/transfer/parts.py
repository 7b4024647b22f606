"""Ends that no one placement describes, and how a move between them becomes plain moves."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import torch

from zeroload.core.errors import UnsupportedError
from zeroload.core.runs import Placement, Run
from zeroload.transfer.ends import Source, Target
from zeroload.transfer.plan import Move
from zeroload.transfer.staging import Staging


class Scattered(Source):
    """A tensor of which no rank can read the whole. Its placement has no ranks: those of its `parts` count."""

    def __init__(self, shape: tuple[int, ...], dtype: str, parts: Callable[[], Iterable[tuple[Run, Source]]]) -> None:
        super().__init__(shape, dtype, Placement(range(0)))
        self.parts = parts

    def get(self, run: Run, space: Callable[[], torch.Tensor]) -> torch.Tensor:
        raise UnsupportedError(
            "The model ties two tensors that the checkpoint stores apart, and they can't be compared while its files "
            "are on several hosts. Exclude one of the names, or copy all the files into one folder."
        )


class Shifted(Target):
    """A target in the coordinates of a source whose element `i` belongs at `i + by`."""

    def __init__(self, target: Target, by: int) -> None:
        self.target, self.by = target, by
        self.placement, self.itemsize = target.placement.shifted(by), target.itemsize
        self.dtype = getattr(target, "dtype", None)

    @property
    def overflowed(self) -> bool:
        return self.target.overflowed

    @overflowed.setter
    def overflowed(self, value: bool) -> None:
        self.target.overflowed = value

    def landing(self, run: Run, dtype: torch.dtype) -> torch.Tensor | None:
        return self.target.landing(Run(run.offset + self.by, run.length), dtype)

    def sole_landing(self, run: Run, dtype: str) -> memoryview | None:
        return self.target.sole_landing(Run(run.offset + self.by, run.length), dtype)

    def put(self, run: Run, values: torch.Tensor, staging: Staging) -> None:
        self.target.put(Run(run.offset + self.by, run.length), values, staging)


def in_parts(moves: Iterable[Move]) -> Iterator[Move]:
    for move in moves:
        if isinstance(move.source, Scattered):
            parts = ((move.run.overlap(run), source) for run, source in move.source.parts())
            yield from (move._replace(source=source, run=run) for run, source in parts if run.length)
        else:
            yield move
