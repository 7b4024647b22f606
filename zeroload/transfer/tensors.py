"""Both ends of every move, in one form: a shape, a type, and regions that say who has which elements, and where.

A file's tensor, a partitioned parameter, a tensor-parallel weight, a cut or a join of other tensors, and the file
that is being written all differ only in their regions. Every rank has the same regions, whether it holds any or not.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from zeroload.core import dtypes
from zeroload.core.catalog import StoredTensor
from zeroload.core.runs import Placement, Ranks, Run, Strided
from zeroload.transfer.buffers import Buffer, Piece

if TYPE_CHECKING:
    import torch


class Sink:
    """Hands each run to a function, as bytes in host memory that are cast to `dtype`: to write it, or to look at it."""

    def __init__(self, dtype: str, take: Callable[[Run, memoryview], None] | None) -> None:
        """Without `take`, it only lets the executor see whether the cast would overflow."""
        self.dtype, self.itemsize, self.take = dtype, dtypes.ITEMSIZE[dtype], take


class Derived:
    """`compute` of whole copies of `inputs`, which it may overwrite.

    Every rank makes it when its turn comes, and drops it before the next. So memory is one result and its inputs.
    """

    def __init__(
        self,
        dtype: str,
        compute: Callable[..., torch.Tensor],
        inputs: Sequence[Tensor] = (),
        where: torch.device | str = "cpu",
    ) -> None:
        self.dtype, self.compute, self.inputs, self.where = dtype, compute, inputs, where


class Elsewhere(StoredTensor):
    """Stands in for data that only other ranks have."""

    def read(self, offset: int, into: memoryview) -> None:
        raise LookupError("this rank was asked for a tensor that only others have")


Data = StoredTensor | Buffer | Sink | Derived


class Region(NamedTuple):
    """Some elements of a tensor. `placement` and `run` count as `data` does, which need not be as the tensor does."""

    data: Data
    placement: Placement
    run: Run
    at: int = 0
    """Element `i` of the data is element `at + i` of the tensor."""
    columns: Strided | None = None
    """If it is given, element `i` of the data is element `at + columns.position(i)` of the tensor."""

    @property
    def span(self) -> Run:
        """In the tensor, from its first element to its last."""
        if not self.columns:
            return Run(self.at + self.run.offset, self.run.length) if self.at else self.run
        first, last = self.columns.position(self.run.offset), self.columns.position(self.run.stop - 1)
        return Run(self.at + first, last + 1 - first)

    def within(self, run: Run) -> Region:
        """Its part of a run of the tensor."""
        if self.at:
            run = Run(run.offset - self.at, run.length)
        run = self.run.overlap(self.columns.inside(run) if self.columns else run)
        return self if run is self.run else Region(self.data, self.placement, run, self.at, self.columns)

    def shared_out(self, ranks: Ranks) -> Placement:
        """A placement that has each element on just one rank that holds it, so that replicas share out the work."""
        if self.placement.share is not None or self.placement.ranks != ranks or len(ranks) == 1:
            return self.placement
        return Placement.even(ranks, self.run.length).shifted(-self.run.offset)


class Tensor:
    """A source's regions hold each element once. A target's may repeat them, since every copy is written.

    Names that are tied have the very same object.
    """

    def __init__(self, shape: tuple[int, ...], dtype: str, regions: Sequence[Region], whole: Run | None = None) -> None:
        self.shape, self.dtype, self.whole = shape, dtype, whole or Run(0, math.prod(shape))
        self.regions = regions if len(regions) < 2 else sorted(regions, key=lambda region: region.span.offset)
        self.has_columns = self.has_derived = False
        self.is_stored = True
        """Whether none of it is in a model's memory, or computed from that."""
        for region in regions:
            self.has_columns |= region.columns is not None
            self.has_derived |= isinstance(region.data, Derived)
            self.is_stored &= not isinstance(region.data, (Buffer, Derived))

    @staticmethod
    def of(shape: tuple[int, ...], data: Data, placement: Placement) -> Tensor:
        whole = Run(0, math.prod(shape))
        return Tensor(shape, data.dtype, (Region(data, placement, whole),), whole)

    @staticmethod
    def in_memory(values: torch.Tensor, placement: Placement) -> Tensor:
        return Tensor.of(tuple(values.shape), Buffer([Piece(placement, Run(0, values.numel()), values)]), placement)

    @staticmethod
    def joined(shape: tuple[int, ...], dtype: str, spans: Iterable[tuple[Tensor, Run]]) -> Tensor:
        """Runs of other tensors, end to end. It costs no memory: each run is moved from where it lies."""
        regions: list[Region] = []
        done = 0
        for tensor, run in spans:
            for region in tensor.within(run):
                region = region._replace(at=region.at + done - run.offset)
                last = regions[-1] if regions else None
                if last and last.run.stop == region.run.offset and last._replace(run=region.run) == region:
                    region = regions.pop()._replace(run=Run(last.run.offset, last.run.length + region.run.length))
                regions.append(region)
            done += run.length
        return Tensor(shape, dtype, regions)

    @property
    def nbytes(self) -> int:
        return self.whole.length * dtypes.ITEMSIZE[self.dtype]

    def within(self, run: Run) -> list[Region]:
        """The regions' parts of a run."""
        regions = self.regions
        if run == self.whole:
            return [region for region in regions if region.run.length]
        if len(regions) > 1:
            starts, reaches = self._bounds
            regions = regions[bisect.bisect_right(reaches, run.offset) : bisect.bisect_left(starts, run.stop)]
        return [part for region in regions if (part := region.within(run)).run.length]

    def shared_out(self, ranks: Ranks) -> Placement:
        """A placement that has each element on just one rank: where it already lies, if one rule says that."""
        if len(self.regions) != 1 or (region := self.regions[0]).columns:
            return Placement.even(ranks, self.whole.length)
        return region.shared_out(ranks).shifted(-region.at) if region.at else region.shared_out(ranks)

    def mapped(self, function: Callable[[Region], Region]) -> Tensor:
        """The same elements, somewhere else or in another type."""
        regions = [function(region) for region in self.regions]
        return Tensor(self.shape, regions[0].data.dtype if regions else self.dtype, regions)

    def origins(self) -> set[Data]:
        """What is read in the end."""
        found = {region.data for region in self.regions}
        for derived in (
            [data for data in found if isinstance(data, Derived) and data.inputs] if self.has_derived else ()
        ):
            found.remove(derived)
            found.update(*(tensor.origins() for tensor in derived.inputs))
        return found

    def outline(self) -> Tensor:
        """Its description alone, which pickles and holds no memory."""
        data = Elsewhere(self.shape, self.dtype)
        return self.mapped(lambda region: Region(data, *region[1:]))

    @functools.cached_property
    def _bounds(self) -> tuple[list[int], list[int]]:
        """Where each region starts, and how far those up to it reach."""
        spans = [region.span for region in self.regions]
        return [span.offset for span in spans], list(itertools.accumulate((span.stop for span in spans), max))


class Move(NamedTuple):
    """A run of a source, to be put at the same place in a target."""

    name: str
    source: Tensor
    target: Tensor
    run: Run

    @property
    def has_columns(self) -> bool:
        return self.source.has_columns or self.target.has_columns

    @property
    def nbytes(self) -> int:
        return self.run.length * dtypes.ITEMSIZE[self.source.dtype]
