"""`state_dict` and `stream`: live → whole tensors."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from zeroload.core import dtypes
from zeroload.core.names import Patterns, Rename, Selection
from zeroload.core.runs import Placement
from zeroload.formats import plain
from zeroload.models.state import Exported, ModelState
from zeroload.models.transformers.views import Outbound
from zeroload.ops.call import Call, collective
from zeroload.transfer import device, plan
from zeroload.transfer.ends import Memory
from zeroload.transfer.memory import as_tensor


def state_dict(
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    rank: int | None = 0,
    rename: Rename = None,
    include: Patterns = None,
    exclude: Patterns = None,
    trainable_only: bool = False,
    adapter: str | None = None,
    merge_lora: bool = False,
    engine: Any = None,
    method: str = "auto",
    group: dist.ProcessGroup | None = None,
    timeout: float = 600,
    progress: bool | None = None,
) -> dict[str, Any]:
    """Whole CPU copies of the tensors on `rank` ({} elsewhere), or on all if it is None. Call it on every rank."""
    with collective("state_dict", model, engine, method, group, timeout, progress, dtype=dtype, rank=rank) as call:
        if rank is not None and (isinstance(rank, bool) or rank not in call.group.ranks):
            raise ValueError(f"rank must be None or from 0 to {call.group.size - 1}, not {rank!r}")
        export = _export(call, dtype, rename, Selection(include, exclude), trainable_only, adapter, merge_lora)
        where = call.mover.everyone if rank is None else Placement.on(rank)
        tensors = dict(_whole(call, export, export.tensors, where, on_cpu=True))
    if call.group.rank not in where.ranks:
        return {}
    values = (
        tensors | {name: plain.thaw(value, as_tensor) for name, value in export.extra_state.items()} | export.not_plain
    )
    return {name: values[name] for name in export.names}


def stream(
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    rename: Rename = None,
    include: Patterns = None,
    exclude: Patterns = None,
    trainable_only: bool = False,
    adapter: str | None = None,
    merge_lora: bool = False,
    engine: Any = None,
    method: str = "auto",
    group: dist.ProcessGroup | None = None,
    timeout: float = 600,
    progress: bool | None = None,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each name with a whole copy of its tensor, on the model's device. Iterate on every rank.

    With `merge_lora`, a PEFT model gives its base model's names and weights, with the adapter added to them.
    """
    with collective("stream", model, engine, method, group, timeout, progress, dtype=dtype) as call:
        export = _export(call, dtype, rename, Selection(include, exclude), trainable_only, adapter, merge_lora)
        for batch in plan.batches(export.tensors, lambda tensor: tensor.nbytes, plan.BATCH_BYTES):
            call.mover.synchronize()
            for named in _whole(call, export, batch, call.mover.everyone, on_cpu=False):
                yield named
                call.group.heartbeat()


def _export(
    call: Call,
    dtype: torch.dtype | None,
    rename: Rename,
    selection: Selection,
    trainable_only: bool,
    adapter: str | None,
    merge_lora: bool,
) -> ModelState:
    if adapter is not None and not merge_lora:
        raise ValueError("adapter= picks the adapter for merge_lora=True. Without it, include= picks tensors by name.")
    call.group.agree(adapter=adapter, merge_lora=merge_lora)
    view = Outbound(call.model, call.mover, adapter, merge_lora)
    export = ModelState(call.model, call.mover, dtype, rename, selection, trainable_only, view=view)
    call.mover.progress.expect(sum(tensor.source.nbytes for tensor in export.tensors))
    return export


def _whole(
    call: Call, export: ModelState, tensors: list[Exported], where: Placement, on_cpu: bool
) -> list[tuple[str, torch.Tensor]]:
    def allocate(tensor: Exported) -> torch.Tensor:
        home = "meta" if call.group.rank not in where.ranks else device.CPU if on_cpu else tensor.home
        return torch.empty(tensor.source.shape, dtype=dtypes.to_torch(tensor.dtype), device=home)

    copies = [(tensor, allocate(tensor)) for tensor in tensors]
    export.move([(tensor, Memory.of(copy, where)) for tensor, copy in copies], partial(call.move, writing=False))
    return [(name, copy) for tensor, copy in copies for name in tensor.names]
