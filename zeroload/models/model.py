"""A module, an engine or a part of one, described as live tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from zeroload.core.errors import UnsupportedError, shorten
from zeroload.core.runs import Placement, Run
from zeroload.models import joining
from zeroload.models.deepspeed import engines, layouts, optimizers, partitions, releases
from zeroload.models.deepspeed.groups import Groups
from zeroload.models.deepspeed.refusals import refuse_unsupported
from zeroload.ranks.group import RankGroup, digest
from zeroload.transfer.tensors import LiveTensor, Piece, Shard

T = TypeVar("T")

EXTRA_STATE = "_extra_state"


class LiveModel:
    """Names are those of the unsplit module's `state_dict`, before any hook. Describing it changes no value.

    Until `join`, it has only what this rank holds.
    """

    def __init__(
        self, model: nn.Module, group: dist.ProcessGroup | None, engine: Any = None, need_masters: bool = True
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch module or a DeepSpeed engine, not {type(model).__name__}")
        if engine is not None and not engines.is_engine(engine):
            raise TypeError(f"engine must be what deepspeed.initialize returns first, not {type(engine).__name__}")
        self._groups, self._joined = Groups(group), False
        self.module, found = engines.unwrap(model)
        with releases.reading_internals():
            self._unsplit = layouts.describe(self.module)
        self.modules = self._unsplit.modules
        """This rank's, by the prefix of their tensors' names."""
        held = [(prefix + key, one) for prefix, module in self.modules.items() for key, one in own_tensors(module)]
        parameters: list[torch.Tensor] = [tensor for _, tensor in held if isinstance(tensor, nn.Parameter)]

        # A module that was initialized twice has both engines' hooks: the one that was passed counts, else the newer.
        found = (
            engines.find_engines([self.module, *self.modules.values()])
            + found
            + ([engine] if engine is not None else [])
        )
        self.engines = list({id(engine.module): engine for engine in found}.values())
        self._optimizers = engines.find_optimizers(self.engines, self.modules.values(), parameters)
        outer = [module for engine in self.engines for module in engine.module.modules()]
        in_engine = {id(tensor) for module in outer for tensor in module._parameters.values()}
        if engine is not None and parameters and not any(id(parameter) in in_engine for parameter in parameters):
            raise ValueError("engine= is the engine of another model: it holds none of this model's parameters")
        self.unreachable: UnsupportedError | None = None
        """Why there may be copies of the weights that we can't find. What forward sees can still be read."""
        with releases.reading_internals():
            refuse_unsupported([*self.modules.values(), *outer], held, self.engines + self._optimizers, self._unsplit)
            self._describe(held, in_engine)
        loose = [p for p in parameters if id(p) not in in_engine and not partitions.is_partitioned(p)]
        if need_masters and engines.belongs_to_unseen_engine(loose):
            raise ValueError(
                "This module is part of a DeepSpeed engine of stage 0, 1 or 2, whose optimizer keeps its own copy of "
                "the weights. Pass that engine as engine=."
            )

    def _describe(self, named: list[tuple[str, torch.Tensor]], in_engine: set[int]) -> None:
        self.buffers: list[optimizers.Buffer] = []
        for optimizer in self._optimizers:
            partitions.repoint_offloaded(optimizer)
            self.unreachable = self.unreachable or optimizers.unknown(optimizer)
            buffers = [] if self.unreachable else optimizers.buffers(optimizer, self._groups)
            releases.check_layout(optimizer, buffers)
            self.buffers += buffers
        updated = {id(parameter): piece for buffer in self.buffers for parameter, piece in buffer.pieces}
        self._of_held: dict[int, LiveTensor] = {}
        by_name: dict[str, LiveTensor] = {}
        for own_name, held in named:
            names = self._unsplit.names.get(id(held)) or [own_name]
            if not (tensor := self._of_held.get(id(held))):
                shape, shard = self._shard(names[0], held, updated.get(id(held)))
                synchronized = id(held) in in_engine or shard.weight.partition_of is not None
                # Two parameters may be parts of one tensor.
                tensor = self._of_held[id(held)] = by_name.get(names[0]) or LiveTensor(
                    [], shape, [], held, synchronized
                )
                tensor.shards.append(shard)
            for name in names:
                if name not in by_name:
                    by_name[name] = tensor
                    tensor.names.append(name)
        self.by_name, self.tensors = by_name, list(dict.fromkeys(by_name.values()))
        if self._unsplit.layouts:
            self._groups.require_world()
        self.is_split = bool(self._unsplit.layouts) or self._groups.has_subgroups
        """Whether ranks differ in more than their runs of each tensor."""

    def _shard(self, name: str, held: torch.Tensor, updated: Piece | None) -> tuple[tuple[int, ...], Shard]:
        shape = partitions.full_shape(held)
        if partitions.is_partitioned(held):
            weight = partitions.partition(name, held, self._groups)
        else:
            weight = Piece(Placement(self._groups.ranks), Run(0, held.numel()), held)
        has_master = updated is not None and updated.memory is not held
        shard = Shard(held, math.prod(shape), None, weight, updated, has_master)
        if not (split := self._unsplit.splits.get(id(held))):
            return shape, shard
        if any(part.own.rows > 1 for part in split.parts) and any(
            piece.file or not piece.memory.is_contiguous() for piece in shard.pieces
        ):
            raise UnsupportedError(f"{name} is several fused blocks of columns, and is on NVMe or not contiguous.")
        return split.shape, shard._replace(parts=split.parts)

    def join(self, group: RankGroup, **options: object) -> None:
        """Collective. Learn what the other ranks hold, and agree with them on the model and on `options`."""
        if self._joined:
            return
        self._joined = True
        if not self.is_split:
            layout = [(t.names, t.shape, t.dtype, t.synchronized, t.shards[0].has_master) for t in self.tensors]
            partitioned = [t.shards[0].weight.partition_of is None for t in self.tensors]
            return group.agree(model=f"{len(layout)} tensors, {digest((layout, partitioned))}", **options)
        group.agree(model=f"split by {shorten(sorted(self._unsplit.layouts)) or 'subgroups'}", **options)
        where = self.tensors[0].tensor.device if self.tensors else torch.device("cpu")
        self.tensors = joining.join(group, self.tensors, lambda name: bool(self._layout_at(name)), where)
        self.by_name = {name: tensor for tensor in self.tensors for name in tensor.names}
        self._of_held = {key: self.by_name[tensor.names[0]] for key, tensor in self._of_held.items()}

    def of_all_ranks(self, group: RankGroup, step: str, value: T) -> list[T]:
        """Collective. The distinct values of something that follows from what a rank holds."""
        return [one for _, one in joining.variants(group, step, value)] if self.is_split else [value]

    def updated_in(self, buffer: optimizers.Buffer) -> list[tuple[LiveTensor, Piece]]:
        """The model's tensors among the buffer's, each with its piece of it."""
        return [(self._of_held[id(one)], piece) for one, piece in buffer.pieces if id(one) in self._of_held]

    def held(self, tensors: Iterable[LiveTensor] | None = None) -> Iterator[tuple[LiveTensor, Shard]]:
        """This rank's shards."""
        for tensor in self.tensors if tensors is None else tensors:
            yield from ((tensor, shard) for shard in tensor.shards if id(shard.tensor) in self._of_held)

    def require_masters(self) -> None:
        if self.unreachable:
            raise self.unreachable

    def require_alike(self, prefixes: Iterable[str], has: str) -> None:
        """A module's own code runs on all ranks together, and knows its tensors by this rank's names."""
        for prefix in prefixes if self._unsplit.own else ():
            if layout := self._layout_at(prefix):
                raise UnsupportedError(
                    f"{prefix[:-1] or 'The model'} is under {layout}, where zeroload can't serve a module that has "
                    f"{has} or lies in one. Nothing was changed. Use DeepSpeed's save_checkpoint and load_checkpoint."
                )

    def _layout_at(self, name: str) -> str | None:
        return next((layout for prefix, layout in self._unsplit.own.items() if name.startswith(prefix)), None)

    def with_extra_state(self, method: str) -> dict[str, nn.Module]:
        """The modules that define `get_extra_state` or `set_extra_state`, by the name of that state."""
        default = getattr(nn.Module, method)
        found = {p: module for p, module in self.modules.items() if getattr(type(module), method) is not default}
        self.require_alike(found, "extra state")
        return {prefix + EXTRA_STATE: module for prefix, module in found.items()}

    def traced_names(self) -> dict[str, str]:
        """Our name for each that PyTorch gives a tensor or extra state inside a wrapper."""
        return {
            traced + key: prefix + key
            for prefix, traced in self._unsplit.traced.items()
            if traced != prefix and not self._layout_at(prefix)
            for key in (*(key for key, _ in own_tensors(self.modules[prefix])), EXTRA_STATE)
        }

    def memories(self) -> Iterable[torch.Tensor]:
        for _, shard in self.held():
            yield shard.tensor
            yield from (piece.memory for piece in shard.pieces)

    def release_gathered(self) -> None:
        partitioned = [shard.tensor for _, shard in self.held() if shard.weight.partition_of is not None]
        partitions.release(self._optimizers, partitioned)

    def relink_state(self) -> None:
        """Below stage 3, `safe_get_full_optimizer_state` goes through views that DeepSpeed makes after a step."""
        for optimizer in self._optimizers:
            if hasattr(optimizer, "_hp_optimizer_states_linked"):
                optimizer._hp_optimizer_states_linked = False
                has_state = all(buffer.optimizer.state.get(buffer.memory) for buffer in self.buffers)
                if has_state and not getattr(optimizer, "offloaded_states", None):
                    optimizer._lazy_init_hp_params_optimizer_state()


def own_tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """The module's parameters and persistent buffers, without its children's."""
    found = [*module._parameters.items(), *module._buffers.items()]
    return [(name, t) for name, t in found if t is not None and name not in module._non_persistent_buffers_set]
