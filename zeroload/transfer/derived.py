"""Sources that are made from other sources, and how a move of one becomes moves of those.

A rearranged tensor is a list of runs of others, so it costs no memory: each run is moved where it belongs. A calculated
one is made whole on every rank when its turn comes, and dropped before the next: memory is one result and its inputs.
"""

from __future__ import annotations

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from zeroload.core import dtypes
from zeroload.core.runs import Placement, Run
from zeroload.transfer import device
from zeroload.transfer.ends import Memory, Source
from zeroload.transfer.parts import Shifted
from zeroload.transfer.plan import Move
from zeroload.transfer.shards import relay

if TYPE_CHECKING:
    from zeroload.transfer.mover import Mover


class Span(NamedTuple):
    source: Source
    run: Run


class Rearranged(Source):
    """Its flat elements are the spans', end to end. None of their sources is itself rearranged."""

    def __init__(self, shape: tuple[int, ...], dtype: str, spans: Sequence[Span], everyone: Placement) -> None:
        # A slice lies where its source does, so the ranks that hold it can write it without sending anything.
        placement = spans[0].source.placement.shifted(spans[0].run.offset)
        placement = placement if len(spans) == 1 and placement.ranks else everyone
        super().__init__(shape, dtype, placement)
        self.spans = spans
        self.starts = [0, *itertools.accumulate(span.run.length for span in spans)]


class Deferred(Source, ABC):
    """It can be read only after work that all ranks do together, and whose result is too large to keep."""

    inputs: Sequence[Source] = ()

    @abstractmethod
    def resolve(self, mover: Mover) -> Source:
        """Collective."""


class Calculated(Deferred):
    """`function` of whole copies of `inputs`, which it may overwrite. Every rank must get the same result."""

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: str,
        everyone: Placement,
        function: Callable[..., torch.Tensor],
        inputs: Sequence[Source],
        where: torch.device = device.CPU,
    ) -> None:
        super().__init__(shape, dtype, everyone)
        self._function, self.inputs, self._where = function, inputs, where

    def calculate(self, mover: Mover) -> torch.Tensor:
        with torch.no_grad():
            given = [whole(mover, "an input", source, self._where) for source in self.inputs]
            return self._function(*given).contiguous()

    def resolve(self, mover: Mover) -> Source:
        return Memory.of(self.calculate(mover), self.placement)


def spans_of(source: Source, run: Run) -> Iterator[Span]:
    """Where the elements of a run come from, in order."""
    if not isinstance(source, Rearranged):
        yield Span(source, run)
        return
    for index in range(bisect.bisect_right(source.starts, run.offset) - 1, bisect.bisect_left(source.starts, run.stop)):
        span, start = source.spans[index], source.starts[index]
        part = run.overlap(Run(start, span.run.length))
        yield Span(span.source, Run(span.run.offset + part.offset - start, part.length))


def origins(source: Source) -> set[Source]:
    """The sources that are read in the end."""
    if isinstance(source, Rearranged):
        return set().union(*map(origins, {span.source for span in source.spans}))
    return set().union(*map(origins, source.inputs)) if isinstance(source, Deferred) else {source}


def carry_out(mover: Mover, moves: Iterable[Move], move: Callable[[list[Move]], None]) -> None:
    """Collective. Hand `move` the same moves in order, with only sources that can be read as they are."""
    for deferred, group in itertools.groupby((part for each in moves for part in _parts(each)), _deferred):
        relay(mover, _resolved(mover, deferred, list(group)), move)


def _resolved(mover: Mover, deferred: Deferred | None, moves: list[Move]) -> list[Move]:
    if deferred is None:
        return moves
    source = deferred.resolve(mover)
    return [part for move in moves for part in _parts(move._replace(source=source))]


def whole(mover: Mover, name: str, source: Source, where: torch.device) -> torch.Tensor:
    """Collective. A new copy of the whole tensor, on every rank."""
    if isinstance(source, Calculated):
        return source.calculate(mover).to(where)
    tensor = torch.empty(source.shape, dtype=dtypes.to_torch(source.dtype), device=where)
    carry_out(mover, [Move(name, source, Memory.of(tensor, mover.everyone), source.whole)], mover.move)
    return tensor


def _deferred(move: Move) -> Deferred | None:
    return move.source if isinstance(move.source, Deferred) else None


def _parts(move: Move) -> list[Move]:
    if not isinstance(move.source, Rearranged):
        return [move]
    # The spans of one deferred source go together, so that it is resolved once.
    groups: dict[Deferred | None, list[Move]] = {}
    at = move.run.offset
    for source, run in spans_of(move.source, move.run):
        part = Move(move.name, source, Shifted(move.target, at - run.offset), run)
        groups.setdefault(_deferred(part), []).append(part)
        at += run.length
    return [part for group in groups.values() for part in group]
