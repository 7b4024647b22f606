"""`blend`: a load whose targets mix what arrives with what they hold.

The most exact copy of each weight is mixed, and where that is a master, the weight is then rounded from it.
"""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable
from dataclasses import fields
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from zeroload.core import dtypes
from zeroload.core.reports import LoadReport
from zeroload.models.shadow import Model
from zeroload.ops.call import Call, collective
from zeroload.ops.load import load_into
from zeroload.ops.matching import Pair
from zeroload.ops.sources.opening import open_sources
from zeroload.ops.sources.state import LoadOptions, SourceState
from zeroload.transfer.blending import Blended, can_blend
from zeroload.transfer.buffers import Buffer
from zeroload.transfer.tensors import Move, Region


def blend(
    model: Model,
    source: Any,
    alpha: float,
    *,
    tag: str | None = None,
    key: str | None = None,
    variant: str | None = None,
    engine: Any = None,
    method: str = "auto",
    group: dist.ProcessGroup | None = None,
    timeout: float = 600,
    progress: bool | None = None,
    **load_options: Any,
) -> LoadReport:
    """Set a model to `(1 - alpha) * model + alpha * source`. Call it on every rank.

    It computes in fp32, on the model's masters if it has any, and rounds once. Integer and boolean tensors, and extra
    state, take the source's values. The other arguments, the report and the errors are those of
    [`load`][zeroload.load].

    Args:
        model: As for `load`.
        source: As for `load`.
        alpha: The source's part in the result, from 0 to 1.
    """
    if unknown := sorted(load_options.keys() - {field.name for field in fields(LoadOptions)}):
        raise TypeError(f"blend() got an unexpected keyword argument {unknown[0]!r}")
    options = LoadOptions(**load_options)
    with collective("blend", model, engine, method, group, timeout, progress, alpha=alpha, **options.shared()) as call:
        alpha = fraction("alpha", alpha)
        report, incoming = LoadReport(), SourceState(call, open_sources(call, source, key, tag, variant), options)
        incoming.becomes_the_models &= alpha == 1
        load_into(call, incoming, report, partial(_rounds, call, alpha))
    report.seconds = call.seconds
    return report


def fraction(name: str, value: Any) -> float:
    value = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number from 0 to 1, not {value!r}")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value!r}")
    return float(value)


def _rounds(call: Call, alpha: float, pairs: list[Pair], moves: list[Move]) -> list[list[Move]]:
    """`moves` are those of a load."""
    if alpha == 1:
        return [moves]
    trained = {
        name
        for name, source, tensor, _ in pairs
        if tensor.tensor.requires_grad or call.live_sources.get(source, tensor).tensor.requires_grad
    }
    held = (shard.weight.memory for pair in pairs for shard in pair.tensor.shards if not shard.has_master)
    before = {id(memory): memory.detach().clone() for memory in _overlapping(held)}

    def mixing(name: str, region: Region) -> Region:
        assert isinstance(region.data, Buffer)
        weight, *masters = region.data.pieces
        piece = masters[0]._replace(weight=weight) if masters else weight
        old = piece._replace(memory=before[id(piece.memory)]) if id(piece.memory) in before else None
        return region._replace(data=Blended(piece, alpha, name not in trained, old), placement=piece.placement)

    mixed = [
        move._replace(target=move.target.mapped(partial(mixing, move.name))) if can_blend(move.target.dtype) else move
        for move in moves
    ]
    rounded = [
        Move(name, master, weight, run if tensor.sole_shard else weight.whole)
        for name, _, tensor, run in pairs
        for shard in tensor.shards
        if shard.master and tensor.dtype in dtypes.FLOATS
        for master, weight in [(shard.flat([shard.master]), shard.flat([shard.weight]))]
    ]
    return [mixed, rounded]


def _overlapping(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those that may share elements with another, which would then be mixed twice."""

    def end(one: torch.Tensor) -> int:
        if one.is_contiguous():
            return one.data_ptr() + one.nbytes
        last = sum((size - 1) * stride for size, stride in zip(one.shape, one.stride(), strict=True))
        return one.data_ptr() + (last + 1) * one.itemsize

    ordered = sorted(filter(torch.numel, tensors), key=torch.Tensor.data_ptr)
    reaches = itertools.accumulate(map(end, ordered), max)
    found = {at for at, (reach, one) in enumerate(zip(reaches, ordered[1:], strict=False)) if one.data_ptr() < reach}
    return [one for at, one in enumerate(ordered) if at in found or at - 1 in found]
