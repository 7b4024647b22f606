"""The target of moves that end outside torch's memory."""

from __future__ import annotations

from collections.abc import Callable

import torch

from zeroload.core import dtypes
from zeroload.core.runs import Placement, Run
from zeroload.transfer import device
from zeroload.transfer.ends import Target
from zeroload.transfer.staging import Staging


class Sink(Target):
    """Hands each chunk to a function, in host memory and cast to `dtype`: to write it, or to look at it."""

    def __init__(self, dtype: str, placement: Placement, take: Callable[[Run, torch.Tensor], None]) -> None:
        self.placement, self.itemsize = placement, dtypes.ITEMSIZE[dtype]
        self._dtype, self._take = dtypes.to_torch(dtype), take

    def put(self, run: Run, values: torch.Tensor, staging: Staging) -> None:
        if values.dtype != self._dtype and not device.is_host(values):
            cast = torch.empty_like(values, dtype=self._dtype)
            device.start_copy(cast, values)
        else:
            cast = values
        self._check_cast(values, self._dtype, staging)
        staging.on_host(cast, lambda on_host: self._take(run, staging.cast(on_host, self._dtype)))
