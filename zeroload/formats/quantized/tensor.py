"""One quantized weight: `(code - zero point) * scale`, with a scale for each block of a matrix.

A channel, a group and a whole tensor are blocks too. A run is computed a slab of rows at a time, so memory is a few MiB
for each read in flight.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal

from zeroload.core import dtypes
from zeroload.core.catalog import StoredTensor
from zeroload.core.runs import Run, boxes

if TYPE_CHECKING:
    import torch

Packing = Literal["none", "float4", "int4", "int8"]
"""Packed codes fill each byte from its low bits up. Packed integers are offset so that none is negative."""

# A slab's values stay in the CPU's cache, and its codes are still one efficient read.
_SLAB_ELEMENTS, _SLAB_BYTES = 1 << 19, 1 << 20
_FLOAT4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Dequantized(StoredTensor):
    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: str,
        codes: StoredTensor,
        packing: Packing,
        scales: StoredTensor,
        block: tuple[int, int],
        zero_points: StoredTensor | None = None,
        transposed: bool = False,
    ) -> None:
        """`shape` is that of the matrices as they are stored, and of any dimensions that stack them."""
        super().__init__((*shape[:-2], shape[-1], shape[-2]) if transposed else shape, dtype)
        self._codes, self._packing, self._scales, self._zero_points = codes, packing, scales, zero_points
        self._block, self._transposed = block, transposed
        self._count, (self._rows, self._columns) = math.prod(shape[:-2]), shape[-2:]
        self._grid = -(-self._rows // block[0]), -(-self._columns // block[1])
        self._row_bytes = codes.nbytes // (self._count * self._rows)

    @property
    def reads_ahead(self) -> bool:
        return self._codes.reads_ahead

    def read(self, offset: int, into: memoryview) -> None:
        if not len(into):
            return
        rest = _viewed(into, self.dtype)
        for matrices, *edges in boxes((self._count, *self.shape[-2:]), Run(offset, len(rest))):
            runs = [Run(edge.start, edge.stop - edge.start) for edge in edges]
            rows, columns = runs[::-1] if self._transposed else runs
            step = max(1, min(_SLAB_ELEMENTS // columns.length, _SLAB_BYTES // self._row_bytes))
            for matrix in range(matrices.start, matrices.stop):
                out, rest = rest.tensor_split([rows.length * columns.length])
                out = out.view(-1, rows.length).T if self._transposed else out.view(rows.length, -1)
                for slab, part in zip(rows.chunks(step), out.split(step), strict=True):
                    self._fill(part, matrix, slab, columns)

    def _fill(self, out: torch.Tensor, matrix: int, rows: Run, columns: Run) -> None:
        import torch

        # Whole blocks, which start at a whole byte. An odd width takes two of them.
        (height, width), unit = self._block, math.lcm(self._block[1], 2)
        start, stop = columns.offset // unit * unit, min(self._columns, -(-columns.stop // unit) * unit)
        codes = _rows_of(self._codes, self._row_bytes, Run(matrix * self._rows + rows.offset, rows.length))
        is_direct = out.dtype == torch.float32 and out.is_contiguous() and stop - start == columns.length
        values = _decoded(codes, self._codes.dtype, self._packing, start, stop, out if is_direct else None)

        first = rows.offset // height
        grid_rows = Run(first, (rows.stop - 1) // height + 1 - first)
        own_rows = torch.arange(rows.offset, rows.stop, device="cpu") // height - first
        own_columns = slice(start // width, -(-stop // width))
        steps = [(torch.Tensor.sub_, self._zeros(matrix, grid_rows))] if self._zero_points else []
        for apply, grid in [*steps, (torch.Tensor.mul_, self._factors(self._scales, matrix, grid_rows))]:
            grid = grid[own_rows, own_columns]
            if (stop - start) % width:
                apply(values, grid.repeat_interleave(width, 1)[:, : stop - start])
            else:
                apply(values.view(rows.length, -1, width), grid[..., None])
        if not is_direct:
            out.copy_(values[:, columns.offset - start : columns.stop - start])

    def _factors(self, stored: StoredTensor, matrix: int, rows: Run) -> torch.Tensor:
        first = 0 if stored.numel == 1 else matrix * self._grid[0] + rows.offset
        data = _rows_of(stored, self._grid[1] * dtypes.ITEMSIZE[stored.dtype], Run(first, rows.length))
        if stored.dtype in ("uint8", "float8_e8m0fnu"):  # Only an exponent.
            return (data.float() - 127).exp2()
        return data.view(dtypes.to_torch(stored.dtype)).float()

    def _zeros(self, matrix: int, rows: Run) -> torch.Tensor:
        """Those of packed codes are packed too, down the columns."""
        import torch

        stored = self._zero_points
        assert stored
        if stored.dtype != "int32":
            return self._factors(stored, matrix, rows)
        in_a_word = 8 if self._packing == "int4" else 4
        first = rows.offset // in_a_word
        words = Run(matrix * stored.shape[-2] + first, -(-rows.stop // in_a_word) - first)
        by_column = _rows_of(stored, 4 * self._grid[1], words).view(torch.int32).T.flatten().contiguous()
        start = rows.offset - first * in_a_word
        data = by_column.view(torch.uint8).view(self._grid[1], -1)
        return _decoded(data, "", self._packing, 0, start + rows.length)[:, start:].T


def _viewed(data: memoryview | bytearray, dtype: str) -> torch.Tensor:
    import torch

    return torch.frombuffer(data, dtype=dtypes.to_torch(dtype))


def _rows_of(stored: StoredTensor, row_bytes: int, rows: Run) -> torch.Tensor:
    """As a matrix of bytes."""
    length = row_bytes // dtypes.ITEMSIZE[stored.dtype]
    return _viewed(stored.bytes_of(rows.offset * length, rows.length * length), "uint8").view(rows.length, -1)


def _has_nan(float8: torch.Tensor) -> bool:
    codes = float8.numpy()
    return bool(codes.max() == 0xFF or codes.view("i1").max() == 0x7F)


def _decoded(
    data: torch.Tensor, dtype: str, packing: Packing, start: int, stop: int, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Some columns of codes, as float32."""
    import torch

    if out is None:
        out = data.new_empty((len(data), stop - start), dtype=torch.float32)
    if packing == "none" and dtype == "float8_e4m3fn" and not _has_nan(codes := data[:, start:stop]):
        # Ten times as fast as torch's cast. Moved into a float16, the bits mean a number that is 256 times as small.
        halves = codes.view(torch.int8).to(torch.int16).mul_(1 << 7).bitwise_and_(~(1 << 14))
        return out.copy_(halves.view(torch.float16)).mul_(256)
    if packing == "none":
        return out.copy_(data[:, start:stop].view(dtypes.to_torch(dtype)))
    if packing == "int8":
        return out.copy_(data[:, start:stop]).sub_(128)
    data = data[:, start // 2 : -(-stop // 2)]
    nibbles = torch.stack((data & 15, data >> 4), 2).flatten(1)[:, : stop - start]
    if packing == "int4":
        return out.copy_(nibbles).sub_(8)
    table = out.new_tensor([*_FLOAT4_MAGNITUDES, *(-value for value in _FLOAT4_MAGNITUDES)])
    torch.index_select(table, 0, nibbles.flatten().int(), out=out.view(-1))
    return out
