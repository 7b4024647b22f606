"""Tensors that have their true shape, and get their values only when a hook computes with them.

A hook that only moves tensors from name to name therefore costs no memory, and they are still read by slices.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from zeroload.core import dtypes
from zeroload.core.runs import Placement
from zeroload.models import wrappers
from zeroload.models.model import LiveModel
from zeroload.transfer import derived
from zeroload.transfer.comparing import same_values
from zeroload.transfer.ends import Memory, Source
from zeroload.transfer.mover import Mover
from zeroload.transfer.tensors import LiveTensor

# What hooks computed is kept up to this size, so that everything is checked before anything is written. Past it,
# a load writes what it has, and a save computes it again when its turn comes.
KEPT_BYTES = 32 << 20

_DESCRIBING = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "dtype", "element_size", "is_floating_point"}
    | {"device", "is_meta", "is_cuda", "is_cpu", "layout", "is_sparse"}
)
_ABOUT_THE_OBJECT = frozenset({"requires_grad", "grad_fn", "is_leaf", "__hash__"})


class Computed(Memory):
    """What a hook made. It ran on every rank, and may have drawn random numbers: rank 0's result counts."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tuple(tensor.shape), Memory.of(tensor.detach(), Placement.on(0)).pieces)


class StandIn(torch.Tensor):
    _label: str
    _source: Source
    _mover: Mover
    _value: torch.Tensor | None
    _value_as_read: torch.Tensor

    @staticmethod
    def __new__(cls, label: str, source: Source, dtype: str, where: torch.device, mover: Mover) -> StandIn:
        shape, torch_dtype = source.shape, dtypes.to_torch(dtype)
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch_dtype, device=where)
        self._label, self._source, self._mover, self._value = label, source, mover, None
        return self

    def __init__(self, *_: object) -> None:
        pass

    def whole(self) -> torch.Tensor:
        """Collective the first time."""
        if self._value is None:
            self._value = derived.whole(self._mover, self._label, self._source, self.device).to(self.dtype)
            self._value_as_read = self._value.clone()
        return self._value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        accessor = getattr(func, "__name__", "")
        name = func.__self__.__name__ if accessor in ("__get__", "__set__") else accessor
        if args and isinstance(self := args[0], StandIn):
            assigning = name == "copy_" or (name, accessor) == ("data", "__set__")
            if name in ("data", "detach") and not assigning:
                return self
            if name in _ABOUT_THE_OBJECT or (name in _DESCRIBING and self._value is None):
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs or {})
            if assigning and self._value is None and len(args) > 1 and args[1].shape == self.shape:
                self._source = source_of(args[1])
                return self if name == "copy_" else None
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(StandIn, StandIn.whole, (args, kwargs or {}))
        return func(*args, **kwargs)


def source_of(tensor: torch.Tensor) -> Source:
    """Where the values of a stand-in, or of a real tensor, are to be read now."""
    if not isinstance(tensor, StandIn):
        return Computed(tensor.detach().clone())  # The hook may go on to change it.
    value = tensor._value
    if value is not None and not (
        value.dtype == tensor._value_as_read.dtype and same_values(value, tensor._value_as_read)
    ):
        tensor._source, tensor._value_as_read = Computed(value.detach().clone()), value.detach().clone()
    return tensor._source


def hooked_roots(model: LiveModel, has_hooks: Callable[[str, nn.Module], bool]) -> dict[str, list[str]]:
    """The prefix of each outermost module with hooks, and the prefixes of all modules from there down."""
    roots: dict[str, list[str]] = {}
    root = None
    for prefix, module in model.modules.items():
        if root is None or not prefix.startswith(root):
            root = prefix if has_hooks(prefix, module) else None
        if root is not None:
            roots.setdefault(root, []).append(prefix)
    model.require_alike((prefix for prefixes in roots.values() for prefix in prefixes), "load or state-dict hooks")
    return roots


def overrides(module: nn.Module, method: str) -> bool:
    return method in vars(module) or getattr(type(module), method) is not getattr(nn.Module, method)


@contextmanager
def standing_in(
    model: LiveModel, prefixes: list[str], make: Callable[[LiveTensor], StandIn | None]
) -> Iterator[dict[str, tuple[dict[str, Any], str]]]:
    """Put what `make` gives in place of the modules' tensors. Gives each name's place: its module's dict and key."""
    places: dict[str, tuple[dict[str, Any], str]] = {}
    made: dict[LiveTensor, StandIn] = {}
    for prefix in prefixes:
        module = model.modules[prefix]
        held: dict[str, Any]
        for held in (module._parameters, module._buffers):
            for key in held:
                tensor = model.by_name.get(prefix + key)
                if tensor and tensor not in made and (stand_in := make(tensor)) is not None:
                    stand_in._is_param, stand_in.requires_grad = tensor.is_parameter, tensor.tensor.requires_grad
                    made[tensor] = stand_in
                if tensor in made:
                    places[prefix + key] = held, key
    try:
        for name, (held, key) in places.items():
            held[key] = made[model.by_name[name]]
        with torch.no_grad(), wrappers.removed(model.modules[prefix] for prefix in prefixes):
            yield places
    finally:
        for name, (held, key) in places.items():
            held[key] = model.by_name[name].tensor
        originals = {id(stand_in): tensor.tensor for tensor, stand_in in made.items()}
        for prefix in prefixes:
            attributes = vars(model.modules[prefix])
            kept = {key: value for key, value in attributes.items() if isinstance(value, StandIn)}
            attributes.update({key: originals[id(value)] for key, value in kept.items() if id(value) in originals})
