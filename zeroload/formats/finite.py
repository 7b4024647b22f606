"""Noticing NaN and inf in weights as their bytes pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from zeroload.core import dtypes
from zeroload.core.catalog import StoredTensor
from zeroload.core.runs import Run
from zeroload.formats.frame import Entry
from zeroload.storage.ownership import Flaw

# The bits of inf. Those of every NaN are greater, and those of every finite value are less, but for the sign.
_INF_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80 << 16, "float64": 0x7FF0 << 48}
_CHUNK_ELEMENTS = 1 << 18


def flaw_in(data: memoryview | bytearray, dtype: str) -> Flaw:
    if dtype not in _INF_BITS or not len(data):
        return Flaw.NONE
    import numpy

    size, largest = dtypes.ITEMSIZE[dtype], 0
    values = numpy.frombuffer(data, f"u{size}")
    for start in range(0, len(values), _CHUNK_ELEMENTS):  # The second pass finds it in the CPU's cache.
        chunk = values[start : start + _CHUNK_ELEMENTS]
        largest = max(largest, int(chunk.view(f"i{size}").max()), int(chunk.max()) - (1 << 8 * size - 1))
    return Flaw.NAN if largest > _INF_BITS[dtype] else Flaw.INF if largest == _INF_BITS[dtype] else Flaw.NONE


def flaw_of(tensor: StoredTensor) -> Flaw:
    worst = Flaw.NONE
    for run in Run(0, tensor.numel).chunks(_CHUNK_ELEMENTS):
        if (worst := max(worst, flaw_in(tensor.bytes_of(*run), tensor.dtype))) is Flaw.NAN:
            break
    return worst


class Watch:
    """Looks at the weights that one process writes. Later entries are training state. Threads may share it."""

    def __init__(self, weights: Sequence[Entry]) -> None:
        self._weights = weights
        self._found: set[tuple[Flaw, str]] = set()

    def look(self, entry_index: int, data: memoryview) -> None:
        if entry_index < len(self._weights):
            entry = self._weights[entry_index]
            flaw = flaw_in(data, entry.dtype)
            if flaw is Flaw.NAN or (flaw and not entry.is_buffer):  # A mask holds inf, and so may a best loss.
                self._found.add((flaw, entry.names[0]))

    def worst(self) -> dict[str, Flaw]:
        return worst_of([{name: flaw for flaw, name in sorted(self._found)}])


def worst_of(found: Sequence[Mapping[str, Flaw]]) -> dict[str, Flaw]:
    """Each name with its worst flaw, worst first."""
    worst = {name: flaw for flaw, name in sorted((flaw, name) for some in found for name, flaw in some.items())}
    return dict(sorted(worst.items(), key=lambda one: (-one[1], one[0])))
