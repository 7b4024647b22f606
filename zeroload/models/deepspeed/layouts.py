"""Layouts in which a rank's module is not the whole model. Each says what the unsplit model has in its place."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from zeroload.core.errors import UnsupportedError
from zeroload.core.runs import Run, Strided
from zeroload.formats.deepspeed.autotp import map_piece
from zeroload.formats.deepspeed.experts import FAMILIES, original_name, stacks
from zeroload.models import wrappers
from zeroload.models.deepspeed.partitions import full_shape
from zeroload.models.tensors import Part

PIPELINE = "pipeline parallelism (PipelineModule)"
_MOE = "expert parallelism (deepspeed.moe)"
_AUTO_EP = "expert parallelism (AutoEP)"
_RECORD = "ds_autotp_universal_checkpoint_meta"
_AUTO_TP = "tensor parallelism (AutoTP)"
# These cut or transpose their weights in their own way, and then inherit the map of a class that doesn't.
_MISDESCRIBED = ("conv_LinearLayer", "Conv_LinearALlreduce")


class Split(NamedTuple):
    """A parameter that is some parts of a larger tensor."""

    shape: tuple[int, ...]
    parts: tuple[Part, ...]


@dataclass
class Unsplit:
    modules: dict[str, nn.Module] = field(default_factory=dict)
    """This rank's, by the prefix of their tensors' names."""
    traced: dict[str, str] = field(default_factory=dict)
    """Each of those prefixes as PyTorch has it, with the names of wrappers."""
    children: dict[int, list[tuple[str, nn.Module]]] = field(default_factory=dict)
    """By a module's id, where they have other names in the unsplit model."""
    names: dict[int, list[str]] = field(default_factory=dict)
    """By a tensor's id, where they don't follow from its module's."""
    splits: dict[int, Split] = field(default_factory=dict)
    """By a tensor's id."""
    own: dict[str, str] = field(default_factory=dict)
    """The prefixes under which ranks have different modules, or renamed ones, each with the layout's name."""
    layouts: set[str] = field(default_factory=set)
    explained: set[int] = field(default_factory=set)
    """The ids of tensors whose marks of a split a layout has accounted for."""


def class_names(kind: type) -> list[str]:
    """By name, so that no model pays for importing what it doesn't use."""
    return [f"{base.__module__}.{base.__name__}" for base in kind.__mro__]


def describe(root: nn.Module) -> Unsplit:
    found = Unsplit()
    _walk(root, "", "", found, {})
    return found


def _walk(module: nn.Module, prefix: str, traced: str, found: Unsplit, known: dict[type, Any]) -> None:
    module, through = wrappers.inside(module)
    found.modules[prefix], found.traced[prefix] = module, traced + through
    if (kind := type(module)) not in known:
        known[kind] = next(filter(None, map(_LAYOUTS.get, class_names(kind))), None)
    if known[kind]:
        known[kind](module, prefix, found)
    for name, child in found.children.get(id(module)) or module._modules.items():
        if child is not None:
            _walk(child, f"{prefix}{name}.", f"{traced}{through}{name}.", found, known)


def _pipeline(pipeline: Any, prefix: str, found: Unsplit) -> None:
    """`PipelineModule`: a stage has only its own layers. The unsplit model is an `nn.Sequential` of all of them.

    A tied module goes by the number of each layer that calls it. A layer with its own `forward_fn` is a function of
    the module, and names it only where no other does.
    """
    children = {name: child for name, child in pipeline._modules.items() if name.isdecimal()}
    others = {name: child for name, child in pipeline._modules.items() if name not in (*children, "tied_modules")}
    # Every stage has the loss, and only the last trains it.
    if list(others.pop("loss_fn", nn.Identity()).parameters()) and pipeline.stage_id == pipeline.num_stages - 1:
        children["loss_fn"] = pipeline.loss_fn
    strays = [
        *pipeline._parameters,
        *(name for name, child in others.items() if child is not None and list(child.parameters())),
    ]
    if strays:
        raise UnsupportedError(
            f"{prefix}{strays[0]} is in a PipelineModule but not among its layers, so zeroload can't tell which stage "
            "trains it. Nothing was changed. Make it part of a layer."
        )
    for key, module in pipeline.tied_modules.items():
        uses = {at: spec for at, spec in enumerate(pipeline._layer_specs) if _tie_of(spec) == key}
        own = {at: spec for at, spec in uses.items() if pipeline._local_start <= at < pipeline._local_stop}
        children.update(dict.fromkeys(map(str, _naming(own)), module))
        # Only these are kept equal between stages. The module's other tensors are each stage's own.
        shared = pipeline.tied_weight_attrs[key]
        for name in [shared] if isinstance(shared, str) else shared:
            found.names[id(module.get_parameter(name))] = [f"{prefix}{at}.{name}" for at in _naming(uses)]
    found.children[id(pipeline)] = sorted(children.items(), key=lambda child: (len(child[0]), child[0]))
    found.own[prefix] = PIPELINE
    found.layouts.add(PIPELINE)


def _tie_of(spec: Any) -> str | None:
    return spec.key if hasattr(spec, "tied_weight_attr") else None


def _naming(uses: dict[int, Any]) -> list[int]:
    return [at for at, spec in uses.items() if spec.forward_fn is None] or list(uses)


def _moe(layer: Any, prefix: str, found: Unsplit) -> None:
    """`deepspeed.moe`: every rank numbers its own experts from 0. The unsplit model has all of them, in rank order."""
    experts = layer.experts.deepspeed_experts
    found.explained.update(map(id, experts.parameters()))
    if layer.ep_size == 1:
        return
    if layer.ep_group is None:
        raise UnsupportedError(
            f"{prefix[:-1]} has ep_size={layer.ep_size}, and deepspeed.initialize has yet to say which of its experts "
            "are this rank's. Call zeroload after deepspeed.initialize."
        )
    first = layer.ep_group.rank() * len(experts)
    found.children[id(experts)] = [(str(first + at), expert) for at, expert in enumerate(experts)]
    found.own[f"{prefix}experts.deepspeed_experts."] = _MOE
    found.layouts.add(_MOE)


def _auto_ep(layer: Any, prefix: str, found: Unsplit) -> None:
    """AutoEP: it replaces a block of experts with one that has this rank's, stacked, under names of its own.

    It keeps no record of the block that it replaced. We know that of transformers' own models. Any other keeps
    AutoEP's names, with all of the experts.
    """
    experts, family = layer.experts, _family(found.modules.get(prefix[: prefix.rfind(".", 0, -1) + 1]))
    # Not the router's second name, which is only there for transformers to find its outputs.
    children = dict(layer.named_children())
    if family:
        shared = FAMILIES[family][1]
        for name, tensor in (*layer.router.named_parameters(), *layer.router.named_buffers()):
            found.names[id(tensor)] = [prefix + original_name(f"router.{name}", shared)]
        children = {original_name(name, shared): one for name, one in children.items()}
    places = {own: (name, at, len(some)) for name, some in stacks(bool(family)).items() for at, own in enumerate(some)}
    found.children[id(layer)] = list(children.items())
    for own_name, (name, slot, slots) in places.items():
        weight = getattr(experts, own_name)
        count, rows, *rest = full_shape(weight)
        size, first = math.prod([rows, *rest]), layer.ep_rank * count
        runs = ((Run(((first + at) * slots + slot) * size, size), Run(at * size, size)) for at in range(count))
        parts = tuple(Part(Strided.of(whole), Strided.of(own)) for whole, own in runs)
        found.splits[id(weight)] = Split((layer.num_experts, rows * slots, *rest), parts)
        found.names[id(weight)] = [f"{prefix}experts.{name}"]
        found.explained.add(id(weight))
    found.own[prefix] = _AUTO_EP
    found.layouts.add(_AUTO_EP)


def _family(parent: object) -> str | None:
    package, _, rest = type(parent).__module__.partition(".models.")
    family = rest.partition(".")[0]
    is_known = package == "transformers" and family in FAMILIES
    return family if is_known and int(sys.modules[package].__version__.partition(".")[0]) >= 5 else None


def _auto_tp(layer: Any, prefix: str, found: Unsplit) -> None:
    """AutoTP: a parameter is some rows or columns of the original, as the affine map on it says."""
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


def _embedding(embedding: Any, prefix: str, found: Unsplit) -> None:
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
    found.layouts.add(_AUTO_TP)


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
        f"zeroload can't tell how {_AUTO_TP} has split {name}: {why}. Nothing was changed. "
        "Load before the model is split, and save with DeepSpeed's own save_16bit_model."
    )


_LAYOUTS = {
    "deepspeed.runtime.pipe.module.PipelineModule": _pipeline,
    "deepspeed.moe.sharded_moe.MOELayer": _moe,
    "deepspeed.module_inject.auto_ep_layer.AutoEPMoELayer": _auto_ep,
    "deepspeed.module_inject.layers.TensorParallel_Layer": _auto_tp,
    "torch.nn.modules.sparse.Embedding": _embedding,
}
