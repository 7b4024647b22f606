"""A target that mixes the values that arrive with those that it holds, where it holds them."""

from __future__ import annotations

from functools import partial

import torch

from zeroload.core import dtypes
from zeroload.core.runs import Run
from zeroload.transfer import device
from zeroload.transfer.buffers import Buffer, Piece
from zeroload.transfer.pool import Pool


def can_blend(dtype: str) -> bool:
    return dtype in dtypes.FLOATS or dtype.startswith("complex")


class Blended(Buffer):
    """`(1 - alpha) * piece + alpha * values`, computed in fp32 or wider, and rounded once."""

    def __init__(self, piece: Piece, alpha: float, has_masks: bool, old: Piece | None = None) -> None:
        """With `has_masks`, infinities are meant. `old` has the piece's values, if its memory may change meanwhile."""
        super().__init__([piece])
        self.itemsize = max(self.itemsize, 4)  # So that nothing is rounded on its way here.
        self._alpha, self._has_masks, self._old = alpha, has_masks, old

    def host_bytes(self, run: Run, dtype: str) -> None:
        """Nothing may be read straight in."""

    def direct_piece(self, run: Run, dtype: str) -> None:
        """Nothing may be read straight in."""

    def takes_whole(self, source: Piece) -> bool:
        return self._mixes_in_place(source.memory.dtype) and super().takes_whole(source)

    def write(self, run: Run, values: torch.Tensor, pool: Pool) -> torch.Tensor:
        memory = self.pieces[0].memory
        if device.is_host(memory):
            pool.on_host(values, partial(self._mix, run))
            return values
        values = device.start_upload(values, memory.device) if device.is_host(values) else values
        device.start_work(partial(self._mix, run, values))
        return values

    def _mixes_in_place(self, given: torch.dtype) -> bool:
        """torch's own `lerp` computes 16-bit types in fp32."""
        held = self.pieces[0].memory.dtype
        is_exact = held == _exact(held, given) or (held == given and held.itemsize == 2)
        return is_exact and not (self._has_masks or self._old)

    def _mix(self, run: Run, values: torch.Tensor) -> None:
        piece = self.pieces[0]
        held = (self._old or piece).read(run)
        if self._mixes_in_place(values.dtype):
            held.lerp_(values.to(held), self._alpha)
            return None if piece.is_flat and not piece.weight else piece.write(run, held)
        held = held.to(_exact(held.dtype, values.dtype))
        values = values.to(held)
        mixed = held.lerp(values, self._alpha)
        # `lerp` subtracts one infinity from the other. On a device, looking first would make the host wait.
        if self._has_masks and not (device.is_host(piece.memory) and mixed.sum().isfinite()):
            mixed = torch.where(held.isinf() | values.isinf(), held + values if self._alpha else held, mixed)
        piece.write(run, mixed)


def _exact(*types: torch.dtype) -> torch.dtype:
    return torch.promote_types(*(torch.float32 if one.itemsize < 4 else one for one in types))
