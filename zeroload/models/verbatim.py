"""An optimizer's state as one rank has it, for state that can't be divided by parameter.

It is a tree of plain data, in which each tensor is replaced by a description. Only a rank with the same share of the
same parameters can go on from it.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from zeroload.core import dtypes
from zeroload.core.errors import UnsupportedError
from zeroload.formats import plain
from zeroload.models.deepspeed import ages
from zeroload.models.deepspeed.optimizers import FlatGroup
from zeroload.models.model import LiveModel
from zeroload.ranks.group import digest
from zeroload.transfer.memory import is_dtensor, local, why_not_dense

_TENSOR = "zeroload.tensor"
# They are in a parameter group, and are not the optimizer's progress.
_LABELS_AND_RATES = {"params", "param_names", "name", "lr", "initial_lr", "max_lr", "min_lr"}


def is_replicated(model: LiveModel) -> bool:
    """Whether every rank has all of the state, so that one copy serves any number of them."""
    pieces = (piece for flat in model.flat_groups for _, piece in flat.pieces)
    return not model.is_split and not any(piece.placement.share for piece in pieces)


def set_up(model: LiveModel) -> str:
    """The same for two ranks only if one can take the other's state."""

    def pieces(flat: FlatGroup) -> list[object]:
        return [(one.names[0], one.shape, piece.run, piece.start) for one, piece in model.updated_in(flat)]

    return digest(
        [
            (flat.group, flat.memory.dtype, flat.memory.device.type, local(flat.memory).shape, pieces(flat))
            for flat in model.flat_groups
        ]
    )


def describe(flats: Sequence[FlatGroup]) -> tuple[list[Any], dict[str, torch.Tensor]]:
    """The tree, and its tensors by name."""
    _require_in_memory(flats)
    tensors: dict[str, torch.Tensor] = {}
    try:
        tree = [
            _encoded({key: table[key] for key in keys}, str(at), like, tensors)
            for at, (table, keys, like) in enumerate(_tables(flats))
        ]
        return plain.freeze(tree, lambda _: None), tensors
    except plain.NotPlain as error:
        raise UnsupportedError(
            f"The state of the optimizer {type(flats[0].optimizer).__name__} can't be saved: it {error}. For the "
            "weights alone, save without resumable=True."
        ) from None


def _encoded(value: Any, path: str, like: torch.Tensor, tensors: dict[str, torch.Tensor]) -> Any:
    """With a description in place of each tensor, which goes to `tensors`."""
    if isinstance(value, dict):
        return {key: _encoded(item, f"{path}.{key}", like, tensors) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_encoded(item, f"{path}.{at}", like, tensors) for at, item in enumerate(value))
    if not torch.is_tensor(value):
        return value
    if problem := why_not_dense(local(value)):
        raise plain.NotPlain(f"holds a tensor that {problem}")
    dtype = dtypes.from_torch(value.dtype)
    tensors[name := f"{path}.{dtype}"] = local(value)
    layout = ([*value.shape], [*map(repr, getattr(value, "placements", ()))]) if is_dtensor(value) else None
    if layout and not all(text in _placements(like, value.ndim) for text in layout[1]):
        raise plain.NotPlain(f"holds a DTensor with the placements {layout[1]}")
    return {_TENSOR: (name, dtype, [*local(value).shape], _is_apart(value, like), layout)}


def sizes_in(tree: Any) -> dict[str, int]:
    """The elements of each tensor."""
    sizes: dict[str, int] = {}
    _decoded(tree, lambda name, dtype, shape, *_: sizes.setdefault(name, math.prod(shape)))
    return sizes


def prepare_restore(flats: Sequence[FlatGroup], tree: list[Any]) -> Callable[[], dict[str, torch.Tensor]]:
    """Raise if the state has no place to go. Returns what puts it there, and gives its tensors, still to be filled."""
    _require_in_memory(flats)
    if len(tree) != len([*_tables(flats)]):
        raise UnsupportedError("The optimizer has other parameter groups than the one that was saved.")

    def restore() -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = {}

        def make(name: str, dtype: str, shape: list[int], is_on_host: bool, layout: Any) -> torch.Tensor:
            where = "cpu" if is_on_host else local(like).device
            kind = dtypes.to_torch(dtype)
            is_alike = local(like).shape == tuple(shape)  # Then it may need the same strides too.
            tensor = torch.empty_like(local(like), dtype=kind, device=where) if is_alike else None
            tensors[name] = torch.empty(shape, dtype=kind, device=where) if tensor is None else tensor
            return _distributed(tensors[name], like, *layout) if layout else tensors[name]

        for flat in flats:
            ages.forget(flat)
            flat.optimizer.state[flat.memory] = {}
        for (table, _, like), saved in zip(_tables(flats), tree, strict=True):  # noqa: B007
            table.update(_decoded(plain.thaw(saved, lambda _: None), make))
        return tensors

    return restore


def _tables(flats: Sequence[FlatGroup]) -> Iterator[tuple[Any, list[Any], torch.Tensor]]:
    """Each dict that holds progress, with the keys that do, and a tensor that lies where its tensors do."""
    for flat in flats:
        state = flat.optimizer.state.get(flat.memory, {})
        yield state, [*state], flat.memory
    for optimizer, like in {flat.optimizer: flat.memory for flat in flats}.items():
        settings = _LABELS_AND_RATES | inspect.signature(type(optimizer)).parameters.keys()
        yield optimizer.state, [key for key in optimizer.state if type(key) is str], like
        for group in optimizer.param_groups:
            yield group, [key for key in group if key not in settings], like
        own = vars(optimizer)
        is_progress = {key: type(value) in (int, float) or torch.is_tensor(value) for key, value in own.items()}
        yield own, [key for key in own if is_progress[key] and key not in settings], like


def _decoded(value: Any, make: Callable[..., Any]) -> Any:
    if isinstance(value, dict):
        return make(*value[_TENSOR]) if _TENSOR in value else {key: _decoded(one, make) for key, one in value.items()}
    return type(value)(_decoded(item, make) for item in value) if type(value) in (list, tuple) else value


def _is_apart(state: torch.Tensor, parameter: torch.Tensor) -> bool:
    """Whether it is kept on the host, as a step count is. bitsandbytes' paged memory only says so."""
    return state.device.type == "cpu" != parameter.device.type and not getattr(state, "is_paged", False)


def _placements(parameter: Any, dimensions: int) -> dict[str, Any]:
    """Those that the state of a DTensor may have, by their texts."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    usual = [Replicate(), Partial("sum"), Partial("avg"), *map(Shard, range(dimensions))]
    return {repr(one): one for one in (*usual, *parameter.placements)} if is_dtensor(parameter) else {}


def _distributed(values: torch.Tensor, parameter: Any, shape: list[int], texts: list[str]) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    placements = [_placements(parameter, len(shape))[text] for text in texts]
    strides = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(values, parameter.device_mesh, placements, shape=torch.Size(shape), stride=strides)


def _require_in_memory(flats: Sequence[FlatGroup]) -> None:
    if any(flat.swapped or flat.offloaded for flat in flats):
        raise UnsupportedError(
            f"zeroload can't carry the state of {type(flats[0].optimizer).__name__} on NVMe, or after offload_states. "
            "Nothing was changed. Call reload_states first, or use save_checkpoint and load_checkpoint."
        )
