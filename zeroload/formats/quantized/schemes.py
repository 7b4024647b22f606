"""Which tensors of a checkpoint make up each quantized weight, by the scheme that its config states.

A weight that can't be dequantized becomes unreadable, with the reason. So only a call that needs it is refused.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from zeroload.core import dtypes, limits
from zeroload.core.catalog import Catalog, StoredTensor
from zeroload.core.errors import shorten
from zeroload.formats.folder import QUANTIZATION_KEY, read_config
from zeroload.formats.quantized.tensor import Dequantized, Packing

Config = Mapping[str, Any]
_Take = Callable[[str], StoredTensor | None]
"""Gives the tensor of a name, if there is one, and notes that it is used up."""

_PACKED = re.compile(r"(.*)_(?:packed|blocks)|(.*\.|)qweight")
_OF_ACTIVATIONS = re.compile(
    r"(.*)(?:\.(?:(?:input|output|q|k|v|kv)_scale(?:_ub)?|(?:input|output)_zero_point)|[._]activation_scale)"
)
_COMPRESSED_FORMATS = {"float-quantized", "int-quantized", "naive-quantized", "pack-quantized"}
_MX_BLOCK = 32


class _Unknown(Exception):
    """The message completes the sentence "It is quantized with ..."."""


def stated(catalog: Catalog) -> dict[str, Any] | None:
    """The quantization config of a checkpoint that may need one."""
    if not catalog.config_dirs or not any(map(_is_codes, catalog.tensors.values())):
        return None
    config = read_config(catalog.config_dirs[-1])
    found = (one.get(QUANTIZATION_KEY) for one in (config, config.get("text_config")) if isinstance(one, dict))
    return next((one for one in found if isinstance(one, dict)), None)


def why_unknown(config: Config) -> str | None:
    """The scheme's name, if zeroload can't dequantize it."""
    method = config.get("quant_method")
    if not isinstance(method, str) or method not in _SCHEMES:
        return repr(method)
    if method != "compressed-tensors":
        return None
    if config.get("transform_config"):
        return "compressed-tensors' transforms"
    if isinstance(sparse := config.get("sparsity_config"), dict) and sparse.get("format", "dense") != "dense":
        return f"compressed-tensors' {sparse['format']}"
    formats = {str(group.get("format") or config.get("format")) for group in _groups(config)}
    return f"compressed-tensors' {shorten(sorted(others))}" if (others := formats - _COMPRESSED_FORMATS) else None


def dequantized(catalog: Catalog) -> Catalog:
    """With floating-point weights in place of codes and scales. It has the same files."""
    if not (config := catalog.quantization):
        return catalog
    unknown, stored, used = why_unknown(config), catalog.tensors, set[str]()

    def take(name: str) -> StoredTensor | None:
        used.add(name)
        return stored.get(name)

    made: dict[str, tuple[str, StoredTensor]] = {}
    unreadable = dict(catalog.unreadable)
    for name, codes in stored.items():
        packed = _PACKED.fullmatch(name)
        is_weight = (
            packed or name.rpartition(".")[2] == "weight" or (codes.dtype in dtypes.FLOAT8 and "scale" not in name)
        )
        if not (is_weight and _is_codes(codes)):
            continue
        weight = name if not packed else packed[1] or f"{packed[2]}weight"
        used.add(name)
        try:
            if unknown:
                raise _Unknown(unknown)
            made[name] = weight, _SCHEMES[config["quant_method"]](config, weight, codes, take)
        except _Unknown as error:
            unreadable[weight] = f"it is quantized with {error}, which zeroload can't dequantize"
    # An activation's scale lies beside a quantized weight, or one module further up.
    owners = {weight.rsplit(".", up)[0] for weight, _ in made.values() for up in (0, 1, 2)}
    idle = [name for name in stored if name not in used and (of := _OF_ACTIVATIONS.fullmatch(name)) and of[1] in owners]
    used.update(idle)
    tensors = dict(made.get(name, (name, one)) for name, one in stored.items() if name in made or name not in used)
    notes = [f"Dequantized {len(made):,} weights from {config['quant_method']}."] if made else []
    notes += [f"Left out the scales of activations, which weights don't need: {shorten(idle)}"] if idle else []
    if lost := [name for name in unreadable if name not in catalog.unreadable]:
        notes.append(f"{len(lost):,} weights can't be read, such as {lost[0]}: {unreadable[lost[0]]}.")
    return replace(catalog, tensors=tensors, unreadable=unreadable, notes=catalog.notes + notes, quantization=None)


def _is_codes(tensor: StoredTensor) -> bool:
    return tensor.dtype in dtypes.CODES and len(tensor.shape) > 1 and tensor.numel > 0


def _fp8(config: Config, weight: str, codes: StoredTensor, take: _Take) -> StoredTensor:
    """Despite its name, `scale_inv` is a factor. Some models have their experts in 4 bits beside these."""
    module = weight.removesuffix("weight")
    names = (f"{weight}_scale_inv", f"{weight}_scale", f"{module}scale", f"{module}qscale_weight")
    scales, shape, packing = next(filter(None, map(take, names)), None), codes.shape, "none"
    if codes.dtype in ("int8", "float4_e2m1fn_x2"):
        shape, packing = (*shape[:-1], 2 * shape[-1]), "float4"
    elif codes.dtype not in dtypes.FLOAT8:
        raise _Unknown(f"fp8, but is {codes.dtype}")
    return _weight(shape, "float32", codes, packing, scales, [config.get("weight_block_size"), (1, _MX_BLOCK)])


def _mxfp4(_: Config, weight: str, codes: StoredTensor, take: _Take) -> StoredTensor:
    """gpt-oss's experts, whose matrices the model has transposed."""
    scales = take(f"{weight}_scales")
    fits = scales and (scales.dtype, codes.dtype, codes.shape) == ("uint8", "uint8", (*scales.shape, _MX_BLOCK // 2))
    if not (scales and fits and len(scales.shape) == 3):
        raise _Unknown("mxfp4, but not as the blocks and scales of experts")
    shape = (*scales.shape[:-1], scales.shape[-1] * _MX_BLOCK)
    return Dequantized(shape, "bfloat16", codes, "float4", scales, (1, _MX_BLOCK), transposed=True)


def _compressed(config: Config, weight: str, codes: StoredTensor, take: _Take) -> StoredTensor:
    """The groups' targets are classes of modules, so a weight's own shapes must say which group it is in."""
    kinds = [group["weights"] for group in _groups(config) if isinstance(group.get("weights"), dict)]
    scales, zero_points = take(f"{weight}_scale"), take(f"{weight}_zero_point")
    if take(f"{weight}_g_idx"):
        raise _Unknown("groups in the order of their activations")
    if codes.dtype == "uint8" or (scales and dtypes.ITEMSIZE[scales.dtype] == 1):
        raise _Unknown("compressed-tensors, but has scales or codes of an unknown type")
    shape, packing = codes.shape, "none"
    if codes.dtype == "int32":
        shape, packing = _unpacked(codes, take(f"{weight}_shape"), scales, kinds)
    if not zero_points and kinds and all(kind.get("symmetric") is False for kind in kinds):
        raise _Unknown("zero points that the checkpoint lacks")
    blocks = [kind.get("block_structure") or (1, kind.get("group_size")) for kind in kinds]
    return _weight(shape, scales.dtype if scales else "", codes, packing, scales, blocks, zero_points)


def _groups(config: Config) -> Iterator[Config]:
    groups = config.get("config_groups")
    return (group for group in (groups.values() if isinstance(groups, dict) else ()) if isinstance(group, dict))


def _unpacked(
    codes: StoredTensor, stated: StoredTensor | None, scales: StoredTensor | None, kinds: list[Config]
) -> tuple[tuple[int, ...], str]:
    """Groups tell a weight's columns without a read, of which a model may need a hundred thousand."""
    widths = [(kind.get("num_bits"), kind.get("group_size")) for kind in kinds]
    if scales and scales.shape and all(limits.is_count(group) and group for _, group in widths):
        options = {(bits, scales.shape[-1] * group) for bits, group in widths if type(bits) is int}  # type: ignore[operator]
    elif stated and stated.shape == (len(codes.shape),) and stated.dtype in ("int32", "int64"):
        columns = int.from_bytes(stated.bytes_of(stated.numel - 1, 1), "little")
        options = {(bits, columns) for bits, _ in widths if type(bits) is int}
    else:
        raise _Unknown("packed integers, but has no shape beside it")
    fitting = [(bits, columns) for bits, columns in options if -(-columns * bits // 32) == codes.shape[-1]]
    if len(fitting) != 1 or fitting[0][0] not in (4, 8):
        raise _Unknown(
            f"integers of {shorten(sorted(one for one, _ in fitting), ' or ') or 'an unknown number of'} bits"
        )
    return (*codes.shape[:-1], fitting[0][1]), f"int{fitting[0][0]}"


def _weight(
    shape: tuple[int, ...],
    dtype: str,
    codes: StoredTensor,
    packing: Any,
    scales: StoredTensor | None,
    blocks: list[Any],
    zero_points: StoredTensor | None = None,
) -> StoredTensor:
    """`blocks` are the sizes that the config states. Only those can leave a smaller block at the edge."""
    if not scales or scales.dtype not in dtypes.FLOATS | {"uint8"}:
        raise _Unknown("scales that the checkpoint lacks")
    *stack, rows, columns = shape
    if scales.numel == 1 or scales.shape == tuple(stack):
        grid = (1, 1)
    elif scales.shape == (*stack, rows):
        grid = (rows, 1)
    elif len(scales.shape) == len(shape) and scales.shape[:-2] == tuple(stack) and scales.numel:
        grid = (scales.shape[-2], scales.shape[-1])
    else:
        grid = (0, 0)
    sizes = [tuple(one) for one in blocks if limits.is_shape(one) and len(one) == 2 and all(one)]
    sizes += [(rows // grid[0], columns // grid[1])] if all(grid) and not (rows % grid[0] or columns % grid[1]) else []
    block = next((one for one in sizes if (-(-rows // one[0]), -(-columns // one[1])) == grid), None)
    if not block or (zero_points and zero_points.numel != _zero_count(zero_points, scales, packing, stack, grid)):
        raise _Unknown(f"scales of shape {list(scales.shape)} for its {list(shape)}")
    return Dequantized(shape, dtype, codes, packing, scales, (min(block[0], rows), min(block[1], columns)), zero_points)


def _zero_count(
    zero_points: StoredTensor, scales: StoredTensor, packing: Packing, stack: list[int], grid: tuple[int, int]
) -> int | None:
    if zero_points.dtype != "int32":
        return scales.numel if zero_points.dtype in dtypes.FLOATS | {"int8"} else None
    in_a_word = {"int4": 8, "int8": 4}.get(packing)
    return in_a_word and len(zero_points.shape) > 1 and math.prod(stack) * -(-grid[0] // in_a_word) * grid[1]


_SCHEMES = {"fp8": _fp8, "fbgemm_fp8": _fp8, "mxfp4": _mxfp4, "compressed-tensors": _compressed}
