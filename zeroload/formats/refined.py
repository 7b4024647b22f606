"""Stored weights with their masters' precision. The weights are the truth: a master only adds the bits below them."""

from __future__ import annotations

from zeroload.core import dtypes
from zeroload.core.catalog import StoredTensor
from zeroload.core.errors import CheckpointError
from zeroload.core.runs import Run
from zeroload.formats import numbers

# The passes over a block stay in the CPU's cache.
_BLOCK_ELEMENTS = 1 << 16


class Refined(StoredTensor):
    """Each element is the master's where that rounds to the weight, and else the weight's."""

    def __init__(self, weight: StoredTensor, master: StoredTensor, objection: str | None = None) -> None:
        """With an `objection`, an element that differs raises it."""
        super().__init__(weight.shape, "float64" if master.dtype == "float64" else "float32")
        self.weight, self.master, self._objection = weight, master, objection

    @property
    def reads_ahead(self) -> bool:
        return self.weight.reads_ahead and self.master.reads_ahead

    def read(self, offset: int, into: memoryview) -> None:
        import numpy

        values = numpy.frombuffer(into, self.dtype)
        if self.master.dtype == self.dtype:
            self.master.read(offset, into)
        else:
            values[:] = numbers.values_of(self.master.bytes_of(offset, len(values)), self.master.dtype)
        dtype, itemsize = self.weight.dtype, dtypes.ITEMSIZE[self.weight.dtype]
        data = memoryview(self.weight.bytes_of(offset, len(values)))
        for block in Run(0, len(values)).chunks(_BLOCK_ELEMENTS):
            masters = values[block.offset : block.stop]
            weights = numbers.values_of(data[block.offset * itemsize : block.stop * itemsize], dtype)
            assert weights is not None
            stale = (numbers.rounded(masters, dtype) != weights) | numpy.isnan(masters)
            if stale.any():
                if self._objection and not numpy.isnan(weights[stale]).all():
                    raise CheckpointError(self._objection)
                numpy.copyto(masters, weights, where=stale)


class MaybeHooked(Refined):
    """Its weight may be what a state-dict hook made of the parameter. A model with such a hook takes the master."""


def refined(weight: StoredTensor, master: StoredTensor, may_be_hooked: bool = False) -> StoredTensor:
    """The weight alone, if the master has nothing to add: another tool may have cast or resized it."""
    if weight.shape != master.shape or not {weight.dtype, master.dtype} <= dtypes.FLOATS:
        return weight
    if may_be_hooked:
        return MaybeHooked(weight, master)
    return Refined(weight, master) if dtypes.rounds(master.dtype, weight.dtype) else weight
