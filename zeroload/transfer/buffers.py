"""Elements that a rank holds in torch's memory: flat, in columns, in another order, or in a swap file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from zeroload.core import dtypes
from zeroload.core.errors import ZeroloadError
from zeroload.core.runs import Placement, Run, Strided, boxes
from zeroload.storage.positioned import read_at, write_at
from zeroload.transfer import device
from zeroload.transfer.pool import Pool

if TYPE_CHECKING:
    import torch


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

    def picked(self, elements: Strided) -> Piece:
        """The piece of a tensor that consists of these elements."""
        placement, held = self.placement.picked(elements), elements.inside(self.run)
        first = self.start + elements.offset - self.run.offset
        weight = self.weight and self.weight.picked(elements)
        if elements.rows > 1:
            return Piece(placement, held, self.memory, columns=elements._replace(offset=first), weight=weight)
        return Piece(placement, held, self.memory, first + held.offset, file=self.file, weight=weight)

    def read(self, run: Run, pool: Pool | None = None) -> torch.Tensor:
        """As a contiguous 1-D tensor: a view, or a copy, for which a pool can lend the memory."""
        if self.weight:
            return refine(self._replace(weight=None).read(run, pool), self.weight.read(run))
        if self.file:
            dtype = self.memory.dtype
            values = pool.take(run.length, dtype) if pool else device.host_values(run.length, dtype)
            with swap_file(self.file, os.O_RDONLY) as descriptor:
                if not read_at(descriptor, self.locate(run).offset * dtype.itemsize, device.host_bytes(values)):
                    raise OSError("it is too short")
            return values
        if self.columns:
            return _joined(self._views(run))
        return flat_values(self.memory.detach(), self.locate(run))

    def write(self, run: Run, values: torch.Tensor, pool: Pool | None = None) -> None:
        """With a pool, it is complete only after the next `pool.drain`."""
        if self.file:
            return pool.on_host(values, partial(self._write_file, run)) if pool else self._write_file(run, values)
        copy: Callable[[torch.Tensor, torch.Tensor], object] = device.start_copy if pool else type(values).copy_
        if self.is_flat:
            view = flat_values(self.memory.detach(), self.locate(run))
            if view.data_ptr() != values.data_ptr() or view.device != values.device:  # Else it was read straight in.
                copy(view, values)
            return
        done = 0
        for view in self._views(run):
            copy(view, values[done : done + view.numel()].view(view.shape))
            done += view.numel()

    @property
    def is_flat(self) -> bool:
        memory = self.memory
        return not (self.file or self.columns or memory.is_conj() or memory.is_neg()) and memory.is_contiguous()

    def _write_file(self, run: Run, values: torch.Tensor) -> None:
        assert self.file
        dtype = self.memory.dtype
        if values.dtype != dtype or not device.is_host(values):
            values = device.host_values(run.length, dtype).copy_(values)
        with swap_file(self.file, os.O_WRONLY) as descriptor:
            write_at(descriptor, self.locate(run).offset * dtype.itemsize, device.host_bytes(values))

    def _views(self, run: Run) -> Iterator[torch.Tensor]:
        memory = self.memory.detach()
        if not self.columns:
            yield from (memory[box] for box in boxes(memory.shape, self.locate(run)))
            return
        for offset, length, stride, rows in self.columns.blocks(run):
            yield memory.as_strided((rows, length), (stride, 1), int(memory.storage_offset()) + offset)


class Buffer:
    """Copies of the same elements, such as a weight and its master. All are written.

    The first is the one that is read, and it covers the others.
    """

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces
        dtype = pieces[0].memory.dtype
        self.dtype = dtypes.from_torch(dtype)
        self.itemsize = max(piece.memory.itemsize for piece in pieces) if len(pieces) > 1 else dtype.itemsize
        """Of the most exact copy."""

    def picked(self, elements: Strided) -> Buffer:
        return Buffer([piece.picked(elements) for piece in self.pieces])

    def host_bytes(self, run: Run, dtype: str) -> memoryview | None:
        """A run's own memory, if that is its only copy, and a system call can take it as this type."""
        piece = self.pieces[0]
        if (
            len(self.pieces) > 1
            or dtype != self.dtype
            or piece.weight
            or not (piece.is_flat and device.is_host(piece.memory))
        ):
            return None
        start = (piece.start + run.offset - piece.run.offset) * self.itemsize
        return device.host_bytes(piece.memory)[start : start + run.length * self.itemsize]

    def direct_piece(self, run: Run, dtype: str) -> Piece | None:
        """One that a system call can fill with a run of this type."""
        for piece in self.pieces:
            fits = dtypes.from_torch(piece.memory.dtype) == dtype and piece.run.overlap(run) == run
            if fits and piece.is_flat and device.is_host(piece.memory):
                return piece
        return None

    def takes_whole(self, source: Piece) -> bool:
        """Whether a run of any length gets here from there in one operation, and with no memory between."""
        piece, there = self.pieces[0], source.memory
        is_simple = len(self.pieces) == 1 and piece.is_flat and source.is_flat and not (piece.weight or source.weight)
        return is_simple and piece.memory.dtype == there.dtype and device.are_together(piece.memory, there)

    def write(self, run: Run, values: torch.Tensor, pool: Pool) -> torch.Tensor:
        """Returns the values as they were before any cast, on the device if they went there."""
        nearest = values
        for piece in self.pieces if device.is_host(values) else ():
            if piece.memory.dtype != values.dtype and not device.is_host(piece.memory):
                nearest = device.start_upload(values, piece.memory.device)  # Once, and the device does the casts.
                break
        for piece in self.pieces:
            if (part := piece.run.overlap(run)).length:
                given = values if nearest is values or device.is_host(piece.memory) else nearest
                piece.write(
                    part, given if part == run else given.narrow(0, part.offset - run.offset, part.length), pool
                )
        return nearest


def flat_values(tensor: torch.Tensor, run: Run) -> torch.Tensor:
    """A run of a tensor as a contiguous 1-D tensor: a view where that is possible, else a copy of just the run."""
    if tensor.is_contiguous():
        values = tensor.as_strided((run.length,), (1,), int(tensor.storage_offset()) + run.offset)
    else:
        values = _joined(tensor[box] for box in boxes(tensor.shape, run))
    return values.resolve_conj().resolve_neg()


def refine(masters: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The masters, but the weights where those no longer round to them."""
    import torch

    weights, rounded = weights.to(masters.device), masters.to(weights.dtype)
    # The usual case, by the fastest test. On a device it would make the host wait.
    if device.is_host(masters) and device.same_bytes(rounded, weights):
        return masters
    return torch.where(rounded == weights, masters, weights)


def _joined(views: Iterator[torch.Tensor]) -> torch.Tensor:
    import torch

    return torch.cat([view.reshape(-1) for view in views])


@contextmanager
def swap_file(path: str, flags: int) -> Iterator[int]:
    """DeepSpeed uses direct I/O on these. The kernel writes our pages back before it serves that, and drops them."""
    try:
        descriptor = os.open(path, flags, 0o600)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
    except OSError as error:
        raise ZeroloadError(f"Can't use DeepSpeed's NVMe swap file {path}: {error}. Check that disk.") from error
