"""Reading and writing a run of one piece, whether it lies flat, in columns, in another order, or in a swap file."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch

from zeroload.core.runs import Run, boxes
from zeroload.models.deepspeed import nvme
from zeroload.transfer import device
from zeroload.transfer.memory import flat_values
from zeroload.transfer.tensors import Piece

if TYPE_CHECKING:
    from zeroload.transfer.staging import Staging


def is_landing(piece: Piece) -> bool:
    """Whether a system call can fill any of its runs."""
    return not piece.file and not piece.columns and device.is_host(piece.memory) and _is_flat(piece.memory)


def read(piece: Piece, run: Run, space: Callable[[], torch.Tensor]) -> torch.Tensor:
    """As a contiguous 1-D tensor: a view, a copy, or the host memory that `space` gives."""
    if piece.weight:
        dtype = piece.weight.memory.dtype
        weights = read(piece.weight, run, lambda: device.host_buffer(run.length * dtype.itemsize, False).view(dtype))
        return refine(read(piece._replace(weight=None), run, space), weights)
    if piece.file:
        values = space()
        nvme.read(piece.file, piece.locate(run).offset * values.element_size(), device.host_bytes(values))
        return values
    if piece.columns:
        return torch.cat([view.reshape(-1) for view in _views(piece, run)])
    return flat_values(piece.memory.detach(), piece.locate(run))


def write(piece: Piece, run: Run, values: torch.Tensor, staging: Staging) -> None:
    """Complete by the next `staging.drain`."""
    if piece.file:
        staging.on_host(values, partial(write_now, piece, run))
    else:
        _fill(piece, run, values, device.start_copy)


def write_now(piece: Piece, run: Run, values: torch.Tensor) -> None:
    if not piece.file:
        return _fill(piece, run, values, torch.Tensor.copy_)
    dtype = piece.memory.dtype
    if values.dtype != dtype or not device.is_host(values):
        values = device.host_buffer(run.length * dtype.itemsize, pinned=False).view(dtype).copy_(values)
    nvme.write(piece.file, piece.locate(run).offset * dtype.itemsize, device.host_bytes(values))


def refine(masters: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The masters, but the weights where those no longer round to them."""
    weights, rounded = weights.to(masters.device), masters.to(weights.dtype)
    # The usual case, by the fastest test. On a device it would make the host wait.
    if device.is_host(masters) and torch.equal(*(one.view(-1).view(torch.uint8) for one in (rounded, weights))):
        return masters
    return torch.where(rounded == weights, masters, weights)


def _fill(piece: Piece, run: Run, values: torch.Tensor, copy: Callable[[torch.Tensor, torch.Tensor], object]) -> None:
    if not piece.columns and _is_flat(piece.memory):
        view = flat_values(piece.memory.detach(), piece.locate(run))
        if view.data_ptr() != values.data_ptr() or view.device != values.device:  # else it was read straight in
            copy(view, values)
        return
    done = 0
    for view in _views(piece, run):
        copy(view, values[done : done + view.numel()].view(view.shape))
        done += view.numel()


def _is_flat(memory: torch.Tensor) -> bool:
    return memory.is_contiguous() and not memory.is_conj() and not memory.is_neg()


def _views(piece: Piece, run: Run) -> Iterator[torch.Tensor]:
    memory = piece.memory.detach()
    if not piece.columns:
        yield from (memory[box] for box in boxes(memory.shape, piece.locate(run)))
        return
    for offset, length, stride, rows in piece.columns.blocks(run):
        yield memory.as_strided((rows, length), (stride, 1), int(memory.storage_offset()) + offset)
