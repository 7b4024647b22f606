"""A second copy of a model's tensors that has no module of its own, as a moving average is.

It is described through the model's modules, so names, hooks, adapters and configs all serve it as they are.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from zeroload.core.errors import MismatchError, shorten
from zeroload.models.model import LiveModel
from zeroload.models.tensors import LiveTensor
from zeroload.ranks.group import RankGroup


class Shadow:
    def __init__(self, model: nn.Module, engine: Any) -> None:
        self._model, self._engine = model, engine
        self._copies: dict[str, LiveTensor] = {}
        """By a tensor's first name."""
        self._borrowed: set[str] = set()
        """The first names of frozen tensors that have no copy, and are read from the model."""
        self.updates = 0

    def _memories(self) -> Iterable[torch.Tensor]:
        return (shard.weight.memory for copy in self._copies.values() for shard in copy.shards)

    def _paired(self, model: LiveModel) -> list[tuple[LiveTensor, LiveTensor]]:
        """Each of the model's tensors that has a copy, with it."""
        now = {one.names[0]: one for one in model.tensors}
        changed = {*now.keys() ^ {*self._copies, *self._borrowed}}
        changed |= {name for name in self._borrowed & now.keys() if not now[name].is_frozen}
        pairs = [(now[name], copy) for name, copy in self._copies.items() if name in now]
        changed |= {one.names[0] for one, copy in pairs if (one.names, one.shape) != (copy.names, copy.shape)}
        if changed:
            raise MismatchError(
                f"Since the Average was made, its model has gained, lost, resized, tied or unfrozen "
                f"{shorten(sorted(changed))}. Nothing was changed. Make a new Average."
            )
        return pairs


Model = nn.Module | Shadow


class ShadowModel(LiveModel):
    """The model, with the shadow's memory in place of its own from `join` on."""

    def __init__(self, shadow: Shadow, group: dist.ProcessGroup | None) -> None:
        super().__init__(shadow._model, group, shadow._engine, need_masters=False)
        self._shadow, self.is_shadow, self.updates = shadow, True, shadow.updates
        self.backends = []  # None of them has a copy of this memory.

    def join(self, group: RankGroup, **options: object) -> None:
        if self._joined:
            return
        super().join(group, **options)
        copies = {one: replace(copy, tensor=one.tensor) for one, copy in self._shadow._paired(self)}
        self.borrowed = {one for one in self.tensors if one not in copies}
        self.tensors = [copies.get(one, one) for one in self.tensors]
        self.by_name = {name: copies.get(one, one) for name, one in self.by_name.items()}

    def memories(self) -> Iterable[torch.Tensor]:
        yield from super().memories()
        yield from self._shadow._memories()


def describe(model: Model, group: dist.ProcessGroup | None, engine: Any = None, **options: Any) -> LiveModel:
    return ShadowModel(model, group) if isinstance(model, Shadow) else LiveModel(model, group, engine, **options)
