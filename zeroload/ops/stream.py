"""`state_dict` and `stream`: live → whole tensors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from zeroload.core import dtypes
from zeroload.core.names import Patterns, Rename
from zeroload.core.runs import Placement, batches
from zeroload.formats import plain
from zeroload.models.state import Exported, ModelState, StateOptions
from zeroload.ops.call import Call, collective
from zeroload.transfer import plan
from zeroload.transfer.memory import as_tensor
from zeroload.transfer.tensors import Move, Tensor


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
    """A model's state dict, as whole copies in CPU memory. Call it on every rank.

    The other arguments are those of [`save`][zeroload.save]. Names are the model's own.

    Args:
        rank: The rank that gets the copies, or None for all.

    Returns:
        The state dict, or `{}` on the ranks that get none.
    """
    options = StateOptions(dtype, rename, include, exclude, trainable_only, adapter, merge_lora)
    with collective("state_dict", model, engine, method, group, timeout, progress, dtype=dtype, rank=rank) as call:
        if rank is not None and (isinstance(rank, bool) or rank not in call.group.ranks):
            raise ValueError(f"rank must be None or from 0 to {call.group.size - 1}, not {rank!r}")
        state = _described(call, options)
        where = call.executor.everyone if rank is None else Placement.on(rank)
        tensors = dict(_whole(call, state, state.tensors, where, on_cpu=True))
    if call.group.rank not in where.ranks:
        return {}
    values = (
        tensors | {name: plain.thaw(value, as_tensor) for name, value in state.extra_state.items()} | state.not_plain
    )
    return {name: values[name] for name in state.names}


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

    It holds only a few tensors at a time. All ranks must iterate equally far, and not train until they have finished.
    The arguments are those of [`save`][zeroload.save].
    With `merge_lora`, a PEFT model gives its base model's names and weights, with the adapter added to them.
    """
    options = StateOptions(dtype, rename, include, exclude, trainable_only, adapter, merge_lora)
    with collective("stream", model, engine, method, group, timeout, progress, dtype=dtype) as call:
        state = _described(call, options)
        for batch in batches(state.tensors, lambda tensor: tensor.nbytes, plan.BATCH_BYTES):
            call.executor.synchronize()
            for named in _whole(call, state, batch, call.executor.everyone, on_cpu=False):
                yield named
                call.group.heartbeat()


def _described(call: Call, options: StateOptions) -> ModelState:
    if options.adapter is not None and not options.merge_lora:
        raise ValueError("adapter= picks the adapter for merge_lora=True. Without it, include= picks tensors by name.")
    call.group.agree(adapter=options.adapter, merge_lora=options.merge_lora)
    state = ModelState(call.model, call.executor, options)
    call.executor.progress.expect(sum(tensor.source.nbytes for tensor in state.tensors))
    return state


def _whole(
    call: Call, state: ModelState, tensors: list[Exported], where: Placement, on_cpu: bool
) -> list[tuple[str, torch.Tensor]]:
    def allocate(tensor: Exported) -> torch.Tensor:
        home = "meta" if call.group.rank not in where.ranks else "cpu" if on_cpu else tensor.home
        return torch.empty(tensor.source.shape, dtype=dtypes.to_torch(tensor.dtype), device=home)

    copies = [(tensor, allocate(tensor)) for tensor in tensors]
    moves = [Move(one.names[0], one.source, Tensor.in_memory(copy, where), one.source.whole) for one, copy in copies]
    if overflowed := call.move(moves):
        raise dtypes.overflow_error(sorted(overflowed), state.dtype)
    return [(name, copy) for tensor, copy in copies for name in tensor.names]
