"""Where each kind of optimizer keeps a parameter's master and state.

DeepSpeed hands the inner torch optimizer its masters as if they were the parameters, mostly flattened into a few
buffers. The optimizer's per-element state lies like the master, so one description serves both.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from zeroload.core.errors import UnsupportedError
from zeroload.core.runs import Placement, Run, as_ranks
from zeroload.models.deepspeed import nvme
from zeroload.models.deepspeed.partitions import Groups, is_partitioned, offloaded_states
from zeroload.transfer.buffers import Piece
from zeroload.transfer.memory import local


@dataclass(eq=False)
class FlatGroup:
    """One tensor that the inner optimizer updates, and each parameter's piece of it."""

    optimizer: Any
    group: int
    """Its place in the optimizer's `param_groups`."""
    memory: torch.Tensor
    pieces: list[tuple[torch.Tensor, Piece]]
    swapped: nvme.SwappedGroup | None = None
    offloaded: set[str] = field(default_factory=set)
    """What `offload_states` has moved to the host."""
    wrapper: Any = None
    """DeepSpeed's optimizer around the inner one."""
    covered: dict[int, Run] | None = None
    """Set if a moment holds all of each parameter that this rank has any of: where each lies, by its piece's start."""

    @property
    def moment_shape(self) -> tuple[int, ...]:
        return self.memory.shape if self.covered is None else (sum(run.length for run in self.covered.values()),)

    def moment(self, piece: Piece, memory: torch.Tensor, numel: int, writing: bool) -> Piece:
        """The piece of one of the optimizer's per-element tensors, for a parameter of `numel` elements."""
        piece = piece._replace(memory=local(memory), file=self.swapped.file_of(memory) if self.swapped else None)
        if self.covered is None or not numel:
            return piece
        own = self.covered[piece.start] if piece.run.length else Run(0, 0)
        if not writing:
            return piece._replace(start=own.offset + piece.run.offset)
        holders = as_ranks([rank for rank, _ in piece.placement.holders(Run(0, numel))])
        return Piece(Placement(holders), Run(0, own.length), memory, own.offset)

    def cover_whole_parameters(self) -> None:
        """As DeepSpeed's Muon does at stages 1 and 2."""
        self.covered, done = {}, 0
        for parameter, piece in self.pieces:
            if piece.run.length:
                self.covered[piece.start], done = Run(done, parameter.numel()), done + parameter.numel()


def unknown(optimizer: Any) -> UnsupportedError | None:
    """Exact classes count: the subclasses keep further copies, or update in the background."""
    kind, is_zenflow = type(optimizer), getattr(optimizer, "zenflow", False)
    if _is_plain(optimizer) or (_is_known_wrapper(optimizer) and not is_zenflow):
        return None
    return UnsupportedError(
        f"The engine's optimizer is {'ZenFlow' if is_zenflow else kind.__name__}, and zeroload can't tell where that "
        "keeps its copies of the weights, so it can only read what forward sees. Nothing was changed. Load before "
        "deepspeed.initialize, save without dtype=torch.float32 or resumable, and resume with engine.load_checkpoint."
    )


def flat_groups(optimizer: Any, groups: Groups) -> list[FlatGroup]:
    if _is_plain(optimizer):
        numbered = enumerate(group["params"] for group in optimizer.param_groups)
        return [_whole(optimizer, group, one, one, groups) for group, parameters in numbered for one in parameters]
    found, offloaded = list(_KINDS[type(optimizer).__name__](optimizer, groups)), offloaded_states(optimizer)
    for flat in found:
        flat.offloaded, flat.wrapper = offloaded, optimizer
    return found


def _is_known_wrapper(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("deepspeed.") and type(optimizer).__name__ in _KINDS


def _is_plain(optimizer: Any) -> bool:
    wraps = hasattr(optimizer, "optimizer") or _is_known_wrapper(optimizer)
    return isinstance(optimizer, torch.optim.Optimizer) and not wraps


def _whole(optimizer: Any, group: int, parameter: torch.Tensor, memory: torch.Tensor, groups: Groups) -> FlatGroup:
    piece = Piece(Placement(groups.ranks), Run(0, memory.numel()), memory)
    return FlatGroup(optimizer, group, memory, [(parameter, piece)])


def _unfused(optimizer: Any, groups: Groups) -> Iterator[FlatGroup]:
    for group, (parameters, masters) in enumerate(zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True)):
        for parameter, master in zip(parameters, masters, strict=True):
            yield _whole(optimizer.optimizer, group, parameter, master, groups)


def _flat(lists: str, flats: str, masters: str, split: bool) -> Callable[[Any, Groups], Iterator[FlatGroup]]:
    """Stages 0 to 2: parameters are views of a flat buffer, of which the master is a copy, whole or one share."""

    def describe(optimizer: Any, groups: Groups) -> Iterator[FlatGroup]:
        by_group = zip(*(getattr(optimizer, name) for name in (lists, flats, masters)), strict=True)
        for group, (parameters, flat, master) in enumerate(by_group):
            share, ranks = (
                master.numel(),
                groups.ranks_of(optimizer.real_dp_process_group[group]) if split else groups.ranks,
            )
            if flat.numel() != share * (len(ranks) if split else 1):
                raise _misplaced(optimizer, f"a master of {share} elements serves {flat.numel()} on {len(ranks)} ranks")
            if not any(master is one for one in optimizer.optimizer.param_groups[group]["params"]):
                raise _misplaced(optimizer, f"the inner optimizer updates something other than its {masters}")
            first, pieces = ranks.index(groups.rank) * share if split else 0, []
            for parameter in filter(torch.numel, parameters):
                # Not `_hp_mapping`: under round_robin_gradients it describes another order.
                start = (parameter.data_ptr() - flat.data_ptr()) // flat.element_size()
                if not 0 <= start <= flat.numel() - parameter.numel() or not parameter.is_contiguous():
                    raise _misplaced(optimizer, "a parameter has been moved or cast since deepspeed.initialize")
                placement = Placement(ranks, share, start) if split else Placement(ranks)
                run = placement.held_by(groups.rank, Run(0, parameter.numel()))
                pieces.append(
                    (parameter, Piece(placement, run, master, start + run.offset - first if run.length else 0))
                )
            yield FlatGroup(optimizer.optimizer, group, master, pieces)

    return describe


def _stage3(optimizer: Any, groups: Groups) -> Iterator[FlatGroup]:
    """The master of a sub-group is its parameters' partitions end to end, padding included."""
    for index, master in enumerate(optimizer.fp32_partitioned_groups_flat):
        swapped, numel, pieces = None, master.numel(), []
        if optimizer._swappable_optimizer_subgroup(index):
            numel = optimizer.fp16_partitioned_groups_flat_numel[index]
            swapped = nvme.SwappedGroup(optimizer.optimizer_swapper, master, numel)
        for parameter in filter(is_partitioned, optimizer.fp16_groups[index]):
            group, start, length = optimizer.grad_position[optimizer.get_param_id(parameter)]
            if group != index or start + length > numel or length != parameter.ds_tensor.ds_numel:
                raise _misplaced(optimizer, f"a partition lies outside the master of sub-group {index}")
            piece = Piece(*groups.partition(parameter), master, start, file=swapped.master_file if swapped else None)
            pieces.append((parameter, piece))
        # With partial offload, a second optimizer updates the sub-groups that stay on the device.
        on_device = getattr(optimizer, "subgroup_to_device", {}).get(index, "cpu") != "cpu"
        inner = optimizer.backup_optimizer if on_device else optimizer.optimizer
        yield FlatGroup(inner, optimizer.sub_group_to_group_id[index], master, pieces, swapped)


def _misplaced(optimizer: Any, what: str) -> UnsupportedError:
    return UnsupportedError(f"zeroload can't find the masters of this {type(optimizer).__name__}: {what}.")


_KINDS: dict[str, Callable[[Any, Groups], Iterator[FlatGroup]]] = {
    "DeepSpeedZeroOptimizer_Stage3": _stage3,
    "DeepSpeedZeroOptimizer": _flat("bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups", True),
    "BF16_Optimizer": _flat("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition", True),
    "FP16_Optimizer": _flat("fp16_groups", "fp16_groups_flat", "fp32_groups_flat", False),
    "FP16_UnfusedOptimizer": _unfused,
    "DeepSpeedZeRoOffload": lambda *_: iter(()),
    "DummyOptim": lambda *_: iter(()),
}
