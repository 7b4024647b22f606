"""PyTorch's DTensors as a backend: FSDP2, HSDP and tensor parallelism.

The last cut of a tensor's rows gives each rank one run, as ZeRO-3 does. Any other cuts make the shard a part of the
tensor, as AutoTP's do.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from zeroload.core import meshes
from zeroload.core.errors import UnsupportedError
from zeroload.core.meshes import Cut
from zeroload.core.runs import Placement, Ranks, Run, Strided
from zeroload.models.backend import Backend, Described
from zeroload.models.deepspeed.partitions import Groups
from zeroload.models.tensors import Part, Shard
from zeroload.transfer.buffers import Piece
from zeroload.transfer.memory import is_dtensor, local

_HOOK_TABLES = ("_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


class DTensors(Backend):
    def __init__(self, modules: Iterable[nn.Module], groups: Groups) -> None:
        super().__init__(groups.ranks)
        self._groups, self._sharded = groups, fully_sharded(modules)
        self._along: dict[tuple[int, int], Ranks] = {}
        self.is_split = False
        """Whether ranks differ in more than their runs of each tensor."""

    def describe(self, name: str, held: Any) -> Described | None:
        if not is_dtensor(held):
            return None
        shape, cuts = tuple(held.shape), _cuts(name, held)
        if tuple(run.length for run in meshes.block_of(shape, cuts)) != local(held).shape:
            raise _unknown(name, held)
        of_rows = next((cut for cut in reversed(cuts) if cut.dim == 0), None)
        others = [cut for cut in cuts if cut is not of_rows]
        block = meshes.block_of(shape, others)
        numel, placement, parts = math.prod(run.length for run in block), self._everyone, None
        if of_rows:
            share = of_rows.chunk(block[0].length) * math.prod(run.length for run in block[1:])
            placement = Placement(self._ranks_along(held.device_mesh, of_rows.axis), max(1, share))
        if others:
            if len(inner := {cut.dim for cut in others} - {0}) > 1:
                raise _unknown(name, held)
            whole = meshes.elements_of(shape, block, min(inner, default=None))
            parts = (Part(whole, Strided.of(Run(0, numel))),) if numel else ()
        self.is_split |= bool(others) or placement.ranks != self._groups.ranks
        weight = Piece(placement, placement.held_by(self._groups.rank, Run(0, numel)), local(held))
        return Described(shape, Shard(held, numel, parts, weight, None, False), True)

    def before_write(self) -> None:
        reshard(self._sharded)

    def _ranks_along(self, mesh: Any, axis: int) -> Ranks:
        if (id(mesh), axis) not in self._along:
            line = tuple(slice(None) if at == axis else index for at, index in enumerate(mesh.get_coordinate()))
            self._along[id(mesh), axis] = self._groups.numbered(mesh.mesh[line].tolist())
        return self._along[id(mesh), axis]


def _cuts(name: str, tensor: Any) -> list[Cut]:
    mesh, found = tensor.device_mesh, []
    if (coordinate := mesh.get_coordinate()) is None:
        raise _unknown(name, tensor)
    for axis, how in enumerate(tensor.placements):
        if type(how).__name__ in ("Shard", "_StridedShard"):
            found.append(Cut(axis, how.dim, mesh.size(axis), coordinate[axis], getattr(how, "split_factor", 1)))
        elif not how.is_replicate():
            raise _unknown(name, tensor)
    if (ordered := meshes.in_order(found)) is None:
        raise _unknown(name, tensor)
    return ordered


def _unknown(name: str, tensor: Any) -> UnsupportedError:
    return UnsupportedError(
        f"{name} is a DTensor of shape {list(tensor.shape)} with the placements {list(tensor.placements)}. zeroload "
        "doesn't know which of its elements this rank has. Nothing was changed. Use torch.distributed.checkpoint."
    )


def fully_sharded(modules: Iterable[nn.Module]) -> list[Any]:
    """Those that `fully_shard` was applied to. There can be none before it is imported."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return [module for module in modules if isinstance(module, kind)] if kind else []


def reshard(sharded: Iterable[Any]) -> None:
    """After a forward pass, a module may still have gathered copies in place of its parameters. It sends nothing."""
    for module in sharded:
        module.reshard()


def offloaded(sharded: Iterable[Any]) -> set[int]:
    """The ids of the parameters that FSDP keeps on the host."""
    states = [module._get_fsdp_state() for module in sharded]
    groups = (group for one in states for group in getattr(one, "_fsdp_param_groups", None) or [one._fsdp_param_group])
    return {id(one.sharded_param) for group in groups if group for one in group.fsdp_params if one.offload_to_cpu}


def is_fsdps(hook: Any) -> bool:
    """Its hooks only reshard, and follow a parameter that a load has replaced."""
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp._fully_shard")


@contextmanager
def without_fsdps_hooks(modules: Iterable[nn.Module]) -> Iterator[None]:
    """They would take a stand-in for the parameter."""
    tables = [getattr(module, name) for module in modules for name in _HOOK_TABLES]
    hooks = [(table, key, hook) for table in tables for key, hook in table.items() if is_fsdps(hook)]
    try:
        for table, key, _ in hooks:
            table[key] = lambda *_: None
        yield
    finally:
        for table, key, hook in hooks:
            table[key] = hook
