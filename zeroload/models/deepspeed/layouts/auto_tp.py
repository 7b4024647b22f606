"""AutoTP: a parameter is some rows or columns of the original, as the affine map that DeepSpeed leaves on it says."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from zeroload.core.errors import UnsupportedError
from zeroload.core.runs import Strided
from zeroload.formats.deepspeed.autotp import map_piece
from zeroload.models.deepspeed.layouts.unsplit import Split, Unsplit
from zeroload.models.deepspeed.partitions import full_shape
from zeroload.models.tensors import Part

_RECORD = "ds_autotp_universal_checkpoint_meta"
_NAME = "tensor parallelism (AutoTP)"
# These cut or transpose their weights in their own way, and then inherit the map of a class that doesn't.
_MISDESCRIBED = ("conv_LinearLayer", "Conv_LinearALlreduce")


def describe(layer: Any, prefix: str, found: Unsplit) -> None:
    kind = type(layer)
    for name, parameter in layer.named_parameters(recurse=False):
        record = getattr(parameter, _RECORD, {}).get("conversion", {})
        if kind.__name__ in _MISDESCRIBED or not kind.__module__.startswith("deepspeed."):
            raise _unknown(prefix + name, f"DeepSpeed's record of it is wrong for a {kind.__name__}")
        if "affine_map" not in record:
            why = record.get("unsupported_reason") or "DeepSpeed records that in full only from 0.20 on"
            raise _unknown(prefix + name, why)
        pieces = [map_piece(one) for one in record["affine_map"]["ranks"][layer.tp_index]["pieces"]]
        if not all(piece and not piece.is_scaled for piece in pieces):
            raise _unknown(prefix + name, "its shards are scaled, or recorded in a new way")
        parts = [part for piece in filter(None, pieces) for part in _parts(*piece[:5])]
        _add(found, prefix + name, parameter, record["original_shape"], parts)


def describe_embedding(embedding: Any, prefix: str, found: Unsplit) -> None:
    """AutoTP leaves a sliced embedding an `nn.Embedding`, with a record that has the widths and no map."""
    name, weight = f"{prefix}weight", embedding._parameters.get("weight")
    if not (record := getattr(weight, _RECORD, None)):
        return
    from deepspeed.utils import groups

    widths, shape = record.get("partition_sizes"), record["original_shape"]
    if not widths or len(shape) != 2 or record["partition_dim"] != 1:
        raise _unknown(name, "it is an embedding that is not cut into recorded blocks of columns")
    at = groups.get_tensor_model_parallel_rank()
    parts = _parts((shape[0], widths[at]), sum(widths[:at]), (shape[1], 1), 0, (widths[at], 1))
    _add(found, name, weight, shape, list(parts))


def _add(found: Unsplit, name: str, parameter: Any, shape: Sequence[int], parts: list[Part]) -> None:
    if sum(part.own.numel for part in parts) != math.prod(full_shape(parameter)):
        raise _unknown(name, f"its shard of shape {list(full_shape(parameter))} is not the one that DeepSpeed recorded")
    is_whole = [(part.whole.offset, part.whole.length) for part in parts] == [(0, math.prod(shape))]
    if not is_whole or tuple(shape) != full_shape(parameter):
        found.splits[id(parameter)] = Split(tuple(shape), tuple(parts))
    found.explained.add(id(parameter))
    found.layouts.add(_NAME)


def _parts(
    shape: Sequence[int], offset: int, strides: Sequence[int], own_offset: int, own_strides: Sequence[int]
) -> Iterator[Part]:
    """A block of any number of dimensions, as blocks of two."""
    if 0 in shape:
        return
    axes = [axis for axis in zip(shape, strides, own_strides, strict=True) if axis[0] > 1]
    length = 1
    while axes and axes[-1][1:] == (length, length):
        length *= axes.pop()[0]
    rows, stride, own_stride = axes.pop() if axes else (1, length, length)
    while axes and axes[-1][1:] == (rows * stride, rows * own_stride):
        rows *= axes.pop()[0]
    for index in itertools.product(*(range(size) for size, _, _ in axes)):
        first, own_first = (sum(i * axis[side] for i, axis in zip(index, axes, strict=True)) for side in (1, 2))
        yield Part(
            _strided(offset + first, length, stride, rows), _strided(own_offset + own_first, length, own_stride, rows)
        )


def _strided(offset: int, length: int, stride: int, rows: int) -> Strided:
    return (
        Strided(offset, length * rows, length * rows, 1) if stride == length else Strided(offset, length, stride, rows)
    )


def _unknown(name: str, why: str) -> UnsupportedError:
    return UnsupportedError(
        f"zeroload can't tell how {_NAME} has split {name}: {why}. Nothing was changed. "
        "Load before the model is split, and save with DeepSpeed's own save_16bit_model."
    )
