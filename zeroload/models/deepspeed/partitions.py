"""ZeRO-3 parameters: the ranks that share them, their partitions, and the gathered copies that hide those."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from zeroload.core.errors import UnsupportedError
from zeroload.core.runs import Placement, Ranks, Run, as_ranks
from zeroload.models.deepspeed import nvme
from zeroload.models.tensors import Shard
from zeroload.transfer.buffers import Piece


class Groups:
    def __init__(self, calling: dist.ProcessGroup | None) -> None:
        self.rank, self.ranks = (calling.rank(), range(calling.size())) if calling is not None else (0, range(1))
        self._numbers = {member: at for at, member in enumerate(_members(calling))}
        self._known: dict[Any, Ranks] = {}
        self._partitions: dict[tuple[Any, int], tuple[Placement, Run]] = {}

    @property
    def has_subgroups(self) -> bool:
        return any(ranks != self.ranks for ranks in self._known.values())

    def ranks_of(self, group: Any) -> Ranks:
        if group not in self._known:
            self._known[group] = self.numbered(_members(group))
        return self._known[group]

    def partition(self, parameter: Any) -> tuple[Placement, Run]:
        """How a ZeRO-3 parameter is spread, and this rank's run of it."""
        group, numel = alike = parameter.ds_process_group, parameter.ds_numel
        if alike not in self._partitions:
            placement = Placement.even(self.ranks_of(group), numel)
            self._partitions[alike] = placement, placement.held_by(self.rank, Run(0, numel))
        return self._partitions[alike]

    def require_world(self) -> None:
        self.numbered(_members(None))

    def numbered(self, members: list[int]) -> Ranks:
        if absent := sum(member not in self._numbers for member in members):
            raise UnsupportedError(
                f"The model is split over {len(members)} ranks, and {absent} of them are not among the "
                f"{len(self.ranks)} of this call. Leave group= out, and call on every rank."
            )
        return as_ranks([self._numbers[member] for member in members])


def _members(group: Any) -> list[int]:
    return dist.get_process_group_ranks(group or dist.group.WORLD) if dist.is_initialized() else [0]


def is_partitioned(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "ds_id")


def exist() -> bool:
    """Whether this process has partitioned any parameter."""
    return bool(getattr(getattr(sys.modules.get("deepspeed.runtime.zero"), "Init", None), "param_id", 0))


def is_being_gathered(parameter: Any) -> bool:
    """Whether it is inside a `GatheredParameters` block. The oldest releases leave no sign of that."""
    return bool(getattr(parameter, "_ds_z3_gathered_param_context_depth", 0))


def needs_gathering(parameter: Any) -> bool:
    """Whether a write to it would fail, or be undone by the next step."""
    if not is_partitioned(parameter):
        return False
    return parameter.shape != parameter.ds_shape or (
        parameter.ds_persist and sys.modules["deepspeed"].__version_minor__ >= 19
    )


def full_shape(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.ds_shape if is_partitioned(tensor) else tensor.shape)


def partition(name: str, parameter: Any, groups: Groups) -> Piece:
    if is_being_gathered(parameter):
        raise UnsupportedError(
            f"{name} is inside a GatheredParameters block, whose copy and the partition may differ. "
            "Call zeroload outside the block: it needs no gathering."
        )
    placement, run = groups.partition(parameter)
    file = nvme.partition_file(parameter)
    length = parameter.ds_tensor.ds_numel if file else parameter.ds_tensor.numel()
    if parameter.ds_numel and length != placement.share:
        raise UnsupportedError(
            f"{name} has {parameter.ds_numel} elements on {len(placement.ranks)} ranks, so its partition should have "
            f"{placement.share}, but it has {length}. zeroload doesn't know this layout."
        )
    if file:
        return Piece(placement, run, torch.empty(0, dtype=parameter.dtype, device="cpu"), 0, parameter, file)
    return Piece(placement, run, parameter.ds_tensor, 0, parameter)


def repoint_offloaded(optimizer: Any) -> None:
    """Do early what `reload_states` will, so that a gather finds each partition, and so do we.

    `offload_states` points them into its buffer in the module's order, though they lie there in the optimizer's.
    """
    if "lp_params" in offloaded_states(optimizer) and hasattr(optimizer, "lp_param_buffer"):
        partitions = [parameter.ds_tensor for group in optimizer.fp16_groups for parameter in group]
        starts = itertools.accumulate((partition.ds_numel for partition in partitions), initial=0)
        for partition, start in zip(partitions, starts, strict=False):
            partition.data = optimizer.lp_param_buffer.narrow(0, start, partition.ds_numel)


def offloaded_states(optimizer: Any) -> set[str]:
    return {state.name for state in getattr(optimizer, "offloaded_states", ())}


def zero_padding(shard: Shard) -> None:
    """Older releases leave garbage after the last element of a partition, and NaN there spoils a step."""
    weight = shard.weight
    if (
        weight.partition_of is not None
        and shard.numel
        and (length := (weight.placement.share or 0) - weight.run.length)
    ):
        for piece in shard.pieces:
            padding = Run(piece.start + piece.run.length, length)
            if piece.file:
                nvme.fill(piece.file, padding, piece.memory.new_zeros(()))
            else:
                piece.memory.detach()[padding.offset : padding.stop].zero_()


def has_secondary(parameter: torch.Tensor) -> bool:
    return getattr(parameter, "ds_secondary_tensor", None) is not None


def renew_secondary(parameter: Any) -> None:
    """Collective. Under hpZ, forward gathers from a second partition, which DeepSpeed cuts from a gathered copy.

    Dropping it is not enough: DeepSpeed gathers parameters in batches, and looks only at whether the first has one.
    """
    parameter.ds_secondary_tensor = None
    with gathered([parameter], writing=False):
        pass


def require_releasable(engines: Iterable[Any]) -> None:
    """DeepCompile keeps gathered copies in C++. Only a backward pass drops those that it has made persistent."""
    has_graphs = getattr(sys.modules.get("deepspeed.compile.backend"), "profiling_results", True)
    for engine in engines if has_graphs else ():
        is_compiled = "launch_compile_passes" in vars(engine) and vars(engine).get("_deepcompile_active", True)
        if is_compiled and engine.zero_optimization_stage() == 3:
            raise UnsupportedError(
                "This engine has run under DeepCompile, which would go on using its own copies of the old weights. "
                "The model is unchanged. Load or resume before the first forward pass, or into a new engine."
            )


def release(optimizers: Iterable[Any], parameters: Iterable[Any]) -> None:
    """Drop every gathered copy, so that the next forward reads the partitions. This sends nothing."""
    for optimizer in optimizers:
        if hasattr(optimizer, "empty_partition_cache"):
            optimizer.empty_partition_cache()
    for parameter in parameters:
        if parameter.ds_status.name != "NOT_AVAILABLE":
            parameter.partition()


@contextmanager
def gathered(parameters: list[torch.Tensor], writing: bool) -> Iterator[None]:
    """One by one: given several, older releases wait only for the last, which is not enough over gloo."""
    with ExitStack() as stack:
        blocks = [_gathering(parameter, writing) for parameter in parameters]
        for block in blocks:
            stack.enter_context(block)
        try:
            yield
        except BaseException:
            for block in blocks:
                block.src_rank = None  # Leaving would broadcast, and a rank may be gone.
            raise


def _gathering(parameter: torch.Tensor, writing: bool) -> Any:
    import deepspeed

    return deepspeed.zero.GatheredParameters(parameter, modifier_rank=0 if writing else None)
