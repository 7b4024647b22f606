"""Run another library's tensor code on sources without reading them, and learn what it would give.

Reshapes, slices and concatenations become runs of their inputs. Any other operation is noted, to be computed on whole
tensors when its result is needed. Code that looks at values or changes them in place is refused.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from zeroload.core import dtypes
from zeroload.core.errors import UnsupportedError
from zeroload.core.runs import Placement, Run
from zeroload.transfer.tensors import Derived, Tensor

_SAME_ORDER = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "clone", "contiguous", "alias", "detach"}
_CUTS = {"split", "split_with_sizes", "chunk", "unbind", "slice", "select", "narrow"}
_JOINS = {"cat", "stack"}
# A cut or a join across an inner dimension makes a run for each outer index. This is more than any model has experts,
# and fewer than a large matrix has rows, which are better read whole.
_MOST_RUNS = 2048


class Traced(torch.Tensor):
    source: Tensor
    _everyone: Placement

    @staticmethod
    def __new__(cls, source: Tensor, everyone: Placement) -> Traced:
        self = torch.Tensor._make_wrapper_subclass(
            cls, source.shape, dtype=dtypes.to_torch(source.dtype), device=torch.device("cpu")
        )
        self.source, self._everyone = source, everyone
        return self

    def __init__(self, *_: object) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({list(self.shape)}, {self.dtype})"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func._schema.is_mutable or torch.Tag.data_dependent_output in func.tags:
            raise UnsupportedError(f"it calls {name}, which works on the values in place or looks at them")
        everyone = next(arg._everyone for arg in tree_flatten((args, kwargs))[0] if isinstance(arg, Traced))
        meta_args, meta_kwargs = tree_map_only((torch.Tensor, torch.device), _on_meta, (args, kwargs))
        results, structure = tree_flatten(func(*meta_args, **meta_kwargs))
        traced = []
        for index, result in enumerate(results):
            shape, dtype = tuple(result.shape), dtypes.from_torch(result.dtype)
            if (spans := _rearrange(name, args, kwargs, result)) is None:
                source = Tensor.of(shape, _derived(func, (args, kwargs), index, dtype), everyone)
            else:
                source, first = Tensor.joined(shape, dtype, spans), spans[0][0]
                source = (
                    first if (first.shape, *first.regions) == (shape, *source.regions) else source
                )  # Ties stay ties.
            traced.append(Traced(source, everyone))
        return tree_unflatten(traced, structure)


def _on_meta(value: Any) -> Any:
    meta = torch.device("meta")
    return torch.empty(value.shape, dtype=value.dtype, device=meta) if isinstance(value, torch.Tensor) else meta


def _rearrange(name: str, args: Any, kwargs: Any, result: torch.Tensor) -> list[tuple[Tensor, Run]] | None:
    """The runs that make up one result, or None if it takes more than that. `result` is on the meta device."""
    given = args[0] if name in _JOINS else args[:1]
    if not result.numel() or not all(isinstance(t, Traced) and t.dtype == result.dtype for t in given):
        return None
    if name in _SAME_ORDER:
        return [(given[0].source, given[0].source.whole)]
    if name in _CUTS:
        return _cut(given[0].source, result)
    if name in _JOINS:
        outer = math.prod(result.shape[: args[1] if len(args) > 1 else kwargs.get("dim", 0)])
        if outer <= _MOST_RUNS:
            blocks = [(t.source, t.numel() // outer) for t in given if t.numel()]
            return [(source, Run(at * size, size)) for at in range(outer) for source, size in blocks]
    return None


def _cut(source: Tensor, view: torch.Tensor) -> list[tuple[Tensor, Run]] | None:
    """A view's strides and offset say which runs of its base it shows."""
    length, dims = 1, [(size, stride) for size, stride in zip(view.shape, view.stride(), strict=True) if size > 1]
    while dims and dims[-1][1] == length:
        length *= dims.pop()[0]
    if view.numel() // length > _MOST_RUNS:
        return None
    offsets = [int(view.storage_offset())]
    for size, stride in dims:
        offsets = [offset + index * stride for offset in offsets for index in range(size)]
    return [(source, Run(offset, length)) for offset in offsets]


def _derived(func: Any, arguments: Any, index: int, dtype: str) -> Derived:
    leaves, structure = tree_flatten(arguments)

    def function(*tensors: torch.Tensor) -> torch.Tensor:
        given = iter(tensors)
        args, kwargs = tree_unflatten([next(given) if isinstance(leaf, Traced) else leaf for leaf in leaves], structure)
        return tree_flatten(func(*args, **kwargs))[0][index]

    return Derived(dtype, function, [leaf.source for leaf in leaves if isinstance(leaf, Traced)])
