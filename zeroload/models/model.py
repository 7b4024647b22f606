"""A module, an engine or a part of one, described as live tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from zeroload.core import dtypes
from zeroload.core.errors import UnsupportedError, ZeroloadError, shorten
from zeroload.core.patching import without_collections
from zeroload.models import dtensor, joining, wrappers
from zeroload.models.backend import Backend
from zeroload.models.deepspeed import engines, layouts, optimizers, refusals
from zeroload.models.deepspeed.backend import DeepSpeed
from zeroload.models.tensors import LiveTensor, Shard, Watch
from zeroload.ranks.group import RankGroup, digest
from zeroload.transfer.buffers import Piece
from zeroload.transfer.memory import local

T = TypeVar("T")

EXTRA_STATE = "_extra_state"
_OF_CODES = ("weight_scale", "_scale_inv", "qweight", "weight_packed")
_holding_an_average: set[int] = set()
"""The ids of the tensors that are inside `Average.applied`."""


class LiveModel:
    """Names are those of the unsplit module's `state_dict`, before any hook. Describing it changes no value.

    Until `join`, it has only what this rank holds.
    """

    is_shadow = False
    """Whether the tensors are an `Average`'s. Then it has `updates`, and the `borrowed` ones are its model's."""
    updates: int | None = None
    borrowed: Collection[LiveTensor] = ()

    @without_collections()
    def __init__(
        self,
        model: nn.Module,
        group: dist.ProcessGroup | None,
        engine: Any = None,
        need_masters: bool = True,
        optimizer: Any = None,
    ) -> None:
        """`optimizer` is that of a model without an engine."""
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch module or a DeepSpeed engine, not {type(model).__name__}")
        if engine is not None and not engines.is_engine(engine):
            raise TypeError(f"engine must be what deepspeed.initialize returns first, not {type(engine).__name__}")
        self.module, around = engines.unwrap(model)
        self._joined = False
        with refusals.reading_internals():
            self._unsplit = layouts.describe(self.module)
            self.modules = self._unsplit.modules
            """This rank's, by the prefix of their tensors' names."""
            dtensor.reshard(dtensor.fully_sharded(self.modules.values()))
            held = [(prefix + key, one) for prefix, module in self.modules.items() for key, one in own_tensors(module)]
            around += [engine] if engine is not None else []
            self.deepspeed = DeepSpeed(self.module, self._unsplit, held, around, group)
            dtensors = dtensor.DTensors(self.modules.values(), self.deepspeed.groups)
            self.backends = [self.deepspeed, dtensors, Backend(self.deepspeed.groups.ranks)]
            """The first that describes a tensor has it."""
            self._describe(held)
        self.deepspeed.require_engine(engine, need_masters)
        if self._unsplit.layouts:
            self.deepspeed.groups.require_world()
        self.is_split = bool(self._unsplit.layouts) or self.deepspeed.groups.has_subgroups or dtensors.is_split
        """Whether ranks differ in more than their runs of each tensor."""
        self.optimizer = wrappers.without_accelerate(optimizer, "optimizer")
        self.flat_groups = self.deepspeed.flat_groups if optimizer is None else self._updated_by(self.optimizer)

    def _updated_by(self, optimizer: Any) -> list[optimizers.FlatGroup]:
        """Such an optimizer updates the weights themselves."""
        if self.deepspeed.engines or self.deepspeed.flat_groups:
            raise ValueError("optimizer= is for a model without a DeepSpeed engine. Pass the engine alone.")
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be one torch optimizer, not {type(optimizer).__name__}")
        numbered = enumerate(group["params"] for group in optimizer.param_groups)
        # One that is frozen just now keeps its state.
        trained = [(at, one) for at, some in numbered for one in some if one.requires_grad or optimizer.state.get(one)]
        if (outside := sum(id(one) not in self._of_held for _, one in trained)) or not trained:
            raise ValueError(
                f"{outside} of the {len(trained)} parameters that the optimizer trains are not the model's. Make the "
                "optimizer after fully_shard, from the parameters of the model that you pass."
            )
        flats = []
        for number, parameter in trained:
            shards = self._of_held[id(parameter)].shards
            shards[0] = shards[0]._replace(updated=shards[0].weight)
            flats.append(optimizers.FlatGroup(optimizer, number, parameter, [(parameter, shards[0].weight)]))
        return flats

    @property
    def is_quantized(self) -> bool:
        """Whether it keeps codes or scales, as a quantized checkpoint does."""
        return any(
            one.is_opaque or (one.is_parameter and one.dtype in dtypes.CODES) or one.names[0].endswith(_OF_CODES)
            for one in self.tensors
        )

    def _describe(self, named: list[tuple[str, torch.Tensor]]) -> None:
        self._of_held: dict[int, LiveTensor] = {}
        by_name: dict[str, LiveTensor] = {}
        for own_name, held in named:
            names = self._unsplit.names.get(id(held)) or [own_name]
            if not (tensor := self._of_held.get(id(held))):
                for backend in self.backends:
                    if described := backend.describe(names[0], held):
                        break
                assert described
                shape, shard, synchronized = described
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

    def join(self, group: RankGroup, **options: object) -> None:
        """Collective. Learn what the other ranks hold, and agree with them on the model and on `options`."""
        if self._joined:
            return
        self._joined = True
        if not self.is_split:
            return group.agree(model=f"{len(self.tensors)} tensors, {self._digest()}", **options)
        group.agree(model=f"split by {shorten(sorted(self._unsplit.layouts)) or 'subgroups'}", **options)
        where = self.tensors[0].tensor.device if self.tensors else torch.device("cpu")
        self.tensors = joining.join(group, self.tensors, lambda name: bool(self._layout_at(name)), where)
        self.by_name = {name: tensor for tensor in self.tensors for name in tensor.names}
        self._of_held = {key: self.by_name[tensor.names[0]] for key, tensor in self._of_held.items()}

    @without_collections()
    def _digest(self) -> str:
        kinds: dict[object, int] = {}  # There are few, and spelling out each tensor's would take most of the time.
        numbers: list[int | str] = []
        for one in self.tensors:
            shard = one.shards[0]
            kind = one.shape, one.dtype, one.synchronized, shard.has_master, shard.weight.partition_of is None
            numbers += [kinds.setdefault(kind, len(kinds)), *one.names]
        return digest((numbers, kinds))

    def require_writable(self) -> None:
        if not self.is_shadow:
            self.require_own_weights("A load or a blend")
        for backend in self.backends:
            backend.require_writable()

    def before_write(self) -> None:
        for backend in self.backends:
            backend.before_write()

    def after_write(self, group: RankGroup, written: list[LiveTensor]) -> None:
        """Collective."""
        Watch.note(written)
        for backend in self.backends:
            backend.after_write(group, written)

    def require_own_weights(self, what: str) -> None:
        """That its tensors are the ones that the optimizer trains."""
        if self.is_shadow:
            raise ValueError(f"{what} needs an optimizer, and an Average has none. save and load carry all of it.")
        if _holding_an_average and not _holding_an_average.isdisjoint(self._of_held):
            raise ZeroloadError(f"{what} can't be made inside Average.applied(). Leave the block first.")

    @contextmanager
    def holding_an_average(self) -> Iterator[None]:
        """In the block, whatever would train the model or take it for the run's raises."""

        def refuse(*_: object, **__: object) -> None:
            self.require_own_weights("A step or a checkpoint")

        def before_a_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
            if any(id(one) in self._of_held for group in optimizer.param_groups for one in group["params"]):
                refuse()

        with self.deepspeed.instead_of_training(refuse), register_optimizer_step_pre_hook(before_a_step):
            _holding_an_average.update(self._of_held)
            try:
                yield
            finally:
                _holding_an_average.difference_update(self._of_held)

    def of_all_ranks(self, group: RankGroup, step: str, value: T) -> list[T]:
        """Collective. The distinct values of something that follows from what a rank holds."""
        return [one for _, one in joining.variants(group, step, value)] if self.is_split else [value]

    def updated_in(self, flat: optimizers.FlatGroup) -> list[tuple[LiveTensor, Piece]]:
        """The model's tensors among the flat group's, each with its piece of it."""
        return [(self._of_held[id(one)], piece) for one, piece in flat.pieces if id(one) in self._of_held]

    def held(self, tensors: Iterable[LiveTensor] | None = None) -> Iterator[tuple[LiveTensor, Shard]]:
        """This rank's shards."""
        for tensor in self.tensors if tensors is None else tensors:
            for shard in tensor.shards:
                if id(shard.tensor) in self._of_held:
                    yield tensor, shard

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
            yield local(shard.tensor)
            for piece in shard.pieces:
                yield piece.memory


def own_tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """The module's parameters and persistent buffers, without its children's."""
    found = [*module._parameters.items(), *module._buffers.items()]
    return [(name, t) for name, t in found if t is not None and name not in module._non_persistent_buffers_set]
