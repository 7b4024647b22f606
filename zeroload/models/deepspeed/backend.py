"""DeepSpeed as a backend: the engines around a module, and the partitions and masters that they keep of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from zeroload.core import dtypes
from zeroload.core.errors import UnsupportedError
from zeroload.core.patching import replaced
from zeroload.core.runs import Run, batches
from zeroload.models.backend import Backend, Described
from zeroload.models.deepspeed import engines, optimizers, partitions, refusals
from zeroload.models.deepspeed.layouts import Unsplit
from zeroload.models.tensors import LiveTensor, Shard
from zeroload.ranks.group import RankGroup
from zeroload.transfer import plan
from zeroload.transfer.buffers import Buffer, Piece
from zeroload.transfer.execute import Executor
from zeroload.transfer.tensors import Move, Region


class DeepSpeed(Backend):
    def __init__(
        self,
        module: nn.Module,
        unsplit: Unsplit,
        held: list[tuple[str, torch.Tensor]],
        around: list[Any],
        group: dist.ProcessGroup | None,
    ) -> None:
        """`held` are the module's tensors, and `around` the engines that the user has passed."""
        self.module, self.groups, self._unsplit = module, partitions.Groups(group), unsplit
        super().__init__(self.groups.ranks)
        modules = list(unsplit.modules.values())
        self._parameters: list[torch.Tensor] = [tensor for _, tensor in held if isinstance(tensor, nn.Parameter)]
        # A module that was initialized twice has both engines' hooks: the one that was passed counts, else the newer.
        found = engines.find_engines([module, *modules]) + around
        self.engines = list({id(engine.module): engine for engine in found}.values())
        self._optimizers = engines.find_optimizers(self.engines, modules, self._parameters)
        outer = [module for engine in self.engines for module in engine.module.modules()]
        self._in_engine = {id(tensor) for module in outer for tensor in module._parameters.values()}
        refusals.refuse_unsupported([*modules, *outer], held, self.engines + self._optimizers, unsplit)
        self.unreachable: UnsupportedError | None = None
        """Why there may be copies of the weights that we can't find. What forward sees can still be read."""
        self.flat_groups: list[optimizers.FlatGroup] = []
        for optimizer in self._optimizers:
            partitions.repoint_offloaded(optimizer)
            self.unreachable = self.unreachable or optimizers.unknown(optimizer)
            flats = [] if self.unreachable else optimizers.flat_groups(optimizer, self.groups)
            refusals.check_layout(optimizer, flats)
            self.flat_groups += flats
        self._updated = {id(parameter): piece for flat in self.flat_groups for parameter, piece in flat.pieces}

    def describe(self, name: str, held: torch.Tensor) -> Described | None:
        updated, split = self._updated.get(id(held)), self._unsplit.splits.get(id(held))
        is_partitioned, in_engine = partitions.is_partitioned(held), id(held) in self._in_engine
        if not (is_partitioned or in_engine or updated or split):
            return None
        shape = partitions.full_shape(held)
        if is_partitioned:
            weight = partitions.partition(name, held, self.groups)
        else:
            weight = Piece(self._everyone, Run(0, held.numel()), held)
        has_master = updated is not None and updated.memory is not held
        shard = Shard(held, math.prod(shape), split and split.parts, weight, updated, has_master)
        has_columns = split and any(part.own.rows > 1 for part in split.parts)
        if has_columns and any(piece.file or not piece.memory.is_contiguous() for piece in shard.pieces):
            raise UnsupportedError(f"{name} is several fused blocks of columns, and is on NVMe or not contiguous.")
        return Described(split.shape if split else shape, shard, is_partitioned or in_engine)

    def require_engine(self, given: Any, need_masters: bool) -> None:
        """`given` is the user's `engine=`, without which some engines can't be found."""
        outside = [parameter for parameter in self._parameters if id(parameter) not in self._in_engine]
        if given is not None and outside and len(outside) == len(self._parameters):
            raise ValueError("engine= is the engine of another model: it holds none of this model's parameters")
        if need_masters and engines.belongs_to_unseen_engine([p for p in outside if not partitions.is_partitioned(p)]):
            raise ValueError(
                "This module is part of a DeepSpeed engine of stage 0, 1 or 2, whose optimizer keeps its own copy of "
                "the weights. Pass that engine as engine=."
            )

    def require_masters(self) -> None:
        if self.unreachable:
            raise self.unreachable

    def steps_taken(self) -> int:
        return sum(engine.global_steps for engine in self.engines)

    def find_partitions(self) -> None:
        """Again, if the description is older than an `offload_states`."""
        for optimizer in self._optimizers:
            partitions.repoint_offloaded(optimizer)

    @contextmanager
    def instead_of_training(self, function: Callable[..., None]) -> Iterator[None]:
        with ExitStack() as stack:
            for engine in self.engines:
                for method in ("step", "train_batch", "_take_model_step", "save_checkpoint", "load_checkpoint"):
                    if hasattr(type(engine), method):
                        stack.enter_context(replaced(engine, method, function))
            yield

    def require_writable(self) -> None:
        self.require_masters()
        partitions.require_releasable(self.engines)

    def before_write(self) -> None:
        partitions.release(self._optimizers, filter(partitions.is_partitioned, self._parameters))

    def after_write(self, group: RankGroup, written: list[LiveTensor]) -> None:
        own = set(map(id, self._parameters))

        def held(tensors: list[LiveTensor]) -> list[Shard]:
            return [shard for tensor in tensors for shard in tensor.shards if id(shard.tensor) in own]

        for shard in held(written):
            partitions.zero_padding(shard)
        stale = [tensor for tensor in written if partitions.has_secondary(tensor.tensor)]
        for batch in batches(stale, lambda one: math.prod(one.shape) * dtypes.ITEMSIZE[one.dtype], plan.BATCH_BYTES):
            group.rendezvous(f"renewing the secondary partition of {batch[0].names[0]}")
            for shard in held(batch):
                partitions.renew_secondary(shard.tensor)

    def relink_state(self) -> None:
        """Below stage 3, `safe_get_full_optimizer_state` goes through views that DeepSpeed makes after a step."""
        for optimizer in self._optimizers:
            if hasattr(optimizer, "_hp_optimizer_states_linked"):
                optimizer._hp_optimizer_states_linked = False
                has_state = all(flat.optimizer.state.get(flat.memory) for flat in self.flat_groups)
                if has_state and not getattr(optimizer, "offloaded_states", None):
                    optimizer._lazy_init_hp_params_optimizer_state()


def move_gathered(executor: Executor, moves: Sequence[Move], writing: bool) -> set[str]:
    """Collective. The gather method: the same moves, with DeepSpeed's gathered copies in place of the partitions.

    The model is the moves' target if `writing`, else their source. Masters have no gathered copy, so they are read and
    written in place as ever. So are partitions on NVMe, of which DeepSpeed can gather only a few at once, those that
    only some of the ranks share, and those that are blended.
    """
    group, end, overflowed = executor.group, "target" if writing else "source", set()

    def parameter_of(region: Region) -> torch.Tensor | None:
        piece = region.data.pieces[0] if type(region.data) is Buffer and region.run.length else None
        return piece.partition_of if piece and piece.placement.ranks == group.ranks and not piece.file else None

    def parameters(batch: list[Move]) -> list[Any]:
        found = (parameter_of(region) for move in batch for region in getattr(move, end).regions)
        return list({id(parameter): parameter for parameter in found if parameter is not None}.values())

    def gathered(region: Region) -> Region:
        if (parameter := parameter_of(region)) is None or not isinstance(region.data, Buffer):
            return region
        whole = Piece(executor.everyone, Run(0, parameter.numel()), parameter)
        return region._replace(data=Buffer([whole, *region.data.pieces[1:]]), placement=executor.everyone)

    def nbytes(alike: list[Move]) -> int:
        return max(alike[0].nbytes, sum(one.ds_numel * one.element_size() for one in parameters(alike[:1])))

    # The slices of one fused parameter go together, so that it is gathered once.
    grouped = (
        list(alike) for _, alike in itertools.groupby(moves, lambda move: [*map(id, parameters([move]))] or id(move))
    )
    for groups in batches(grouped, nbytes, plan.BATCH_BYTES):
        batch = [move for alike in groups for move in alike]
        group.rendezvous(f"gathering {batch[0].name}")
        with partitions.gathered(parameters(batch), writing), group.together():
            executor.synchronize()
            whole = [move._replace(**{end: getattr(move, end).mapped(gathered)}) for move in batch]
            overflowed |= executor.move(whole, counted=True)
            group.rendezvous(f"releasing {batch[0].name}")
    return overflowed
