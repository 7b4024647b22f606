"""The two ends of a move. Each has a placement, which says on which ranks it can be read or written."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from zeroload.core import casting, dtypes
from zeroload.core.catalog import StoredTensor
from zeroload.core.runs import Placement, Run
from zeroload.transfer import access, device
from zeroload.transfer.memory import flat_values
from zeroload.transfer.tensors import Piece

if TYPE_CHECKING:
    from zeroload.transfer.staging import Staging


class Source:
    """A tensor to read. The base class describes one that only other ranks can read."""

    def __init__(self, shape: tuple[int, ...], dtype: str, placement: Placement) -> None:
        self.shape, self.dtype, self.placement = shape, dtype, placement
        self.whole = Run(0, math.prod(shape))

    @property
    def nbytes(self) -> int:
        return self.whole.length * dtypes.ITEMSIZE[self.dtype]

    def outline(self) -> Source:
        """Its description alone, which pickles and holds no memory."""
        return Source(self.shape, self.dtype, self.placement)

    def get(self, run: Run, space: Callable[[], torch.Tensor]) -> torch.Tensor:
        """The run's values as a contiguous 1-D tensor: memory of its own, or the host memory that `space` gives."""
        raise LookupError(f"this rank was asked for {run}, but the tensor is at {self.placement}")


class Target(ABC):
    placement: Placement
    itemsize: int
    """Of the widest type that it casts to."""
    overflowed = False
    """Whether a cast on this rank has taken a finite value out of range."""

    def landing(self, run: Run, dtype: torch.dtype) -> torch.Tensor | None:
        """Host memory that the run can be read straight into."""
        return None

    def sole_landing(self, run: Run, dtype: str) -> memoryview | None:
        """The same, if filling it is all that there is to do."""
        return None

    @abstractmethod
    def put(self, run: Run, values: torch.Tensor, staging: Staging) -> None: ...

    def _check_cast(self, values: torch.Tensor, dtype: torch.dtype, staging: Staging) -> None:
        """`overflowed` is right by the next `staging.drain`. From a device, only one element comes to the host."""

        def check(on_host: torch.Tensor) -> None:
            self.overflowed = self.overflowed or casting.overflows(on_host, dtype)

        if dtype != values.dtype and casting.overflow_limit(values.dtype, dtype):
            staging.on_host(values if device.is_host(values) else device.start_peak(values), check)


class Stored(Source):
    def __init__(self, stored: StoredTensor, placement: Placement) -> None:
        super().__init__(stored.shape, stored.dtype, placement)
        self.stored = stored

    def get(self, run: Run, space: Callable[[], torch.Tensor]) -> torch.Tensor:
        values = space()
        self.stored.read(run.offset, device.host_bytes(values))
        return values


class Memory(Source, Target):
    """Pieces in torch's memory. The first is the one that is read, and it covers the others; all are written."""

    def __init__(self, shape: tuple[int, ...], pieces: Sequence[Piece], placement: Placement | None = None) -> None:
        super().__init__(shape, dtypes.from_torch(pieces[0].memory.dtype), placement or pieces[0].placement)
        self.pieces = pieces
        self.itemsize = max(piece.memory.element_size() for piece in pieces)

    @staticmethod
    def of(tensor: torch.Tensor, placement: Placement) -> Memory:
        return Memory(tuple(tensor.shape), [Piece(placement, Run(0, tensor.numel()), tensor)])

    def get(self, run: Run, space: Callable[[], torch.Tensor]) -> torch.Tensor:
        return access.read(self.pieces[0], run, space)

    def landing(self, run: Run, dtype: torch.dtype) -> torch.Tensor | None:
        for piece in self.pieces:
            if piece.memory.dtype == dtype and access.is_landing(piece) and piece.run.overlap(run) == run:
                return flat_values(piece.memory.detach(), piece.locate(run))
        return None

    def sole_landing(self, run: Run, dtype: str) -> memoryview | None:
        piece = self.pieces[0]
        if len(self.pieces) > 1 or dtype != self.dtype or not access.is_landing(piece):
            return None
        start = piece.locate(run).offset * self.itemsize
        return device.host_bytes(piece.memory)[start : start + run.length * self.itemsize]

    def put(self, run: Run, values: torch.Tensor, staging: Staging) -> None:
        nearest = self._nearest(values)
        for piece in self.pieces:
            part = piece.run.overlap(run)
            if part.length:
                given = values if nearest is values or device.is_host(piece.memory) else nearest
                given = given if part == run else given.narrow(0, part.offset - run.offset, part.length)
                access.write(piece, part, given, staging)
        self._check_cast(nearest, self.pieces[0].memory.dtype, staging)

    def _nearest(self, values: torch.Tensor) -> torch.Tensor:
        """Values that a device is to cast go there once, and as they are."""
        for piece in self.pieces:
            if piece.memory.dtype != values.dtype and device.is_host(values) and not device.is_host(piece.memory):
                return device.start_upload(values, piece.memory.device)
        return values
