"""Modules' own load and state-dict hooks, run to learn what they would do, with nothing written.

They get stand-ins: tensors that have their true shape, and get their values only when a hook computes with them. A hook
that only moves tensors from name to name therefore costs no memory, and they are still read by slices.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from zeroload.core import dtypes
from zeroload.core.errors import MismatchError
from zeroload.core.runs import Placement, Run
from zeroload.models import dtensor, wrappers
from zeroload.models.model import EXTRA_STATE, LiveModel
from zeroload.models.tensors import LiveTensor, is_opaque
from zeroload.transfer.buffers import Buffer, Piece
from zeroload.transfer.execute import Executor
from zeroload.transfer.memory import same_values, why_not_dense
from zeroload.transfer.tensors import Tensor

# What hooks computed is kept up to this size, so that everything is checked before anything is written. Past it,
# a load writes what it has, and a save computes it again when its turn comes.
KEPT_BYTES = 32 << 20

_DESCRIBING = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "dtype", "element_size", "is_floating_point"}
    | {"device", "is_meta", "is_cuda", "is_cpu", "layout", "is_sparse"}
)
_ABOUT_THE_OBJECT = frozenset({"requires_grad", "grad_fn", "is_leaf", "__hash__"})


class Computed(Buffer):
    """What a hook made. It ran on every rank, and may have drawn random numbers: rank 0's result counts."""


def computed(values: torch.Tensor) -> Tensor:
    first = Placement.on(0)
    return Tensor.of(tuple(values.shape), Computed([Piece(first, Run(0, values.numel()), values.detach())]), first)


def is_computed(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and any(isinstance(region.data, Computed) for region in value.regions)


class StandIn(torch.Tensor):
    _label: str
    _source: Tensor
    _executor: Executor
    _value: torch.Tensor | None
    _value_as_read: torch.Tensor

    @staticmethod
    def __new__(cls, label: str, source: Tensor, dtype: str, where: torch.device, executor: Executor) -> StandIn:
        shape, torch_dtype = source.shape, dtypes.to_torch(dtype)
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch_dtype, device=where)
        self._label, self._source, self._executor, self._value = label, source, executor, None
        return self

    def __init__(self, *_: object) -> None:
        pass

    def whole(self) -> torch.Tensor:
        """Collective the first time."""
        if self._value is None:
            self._value = self._executor.whole(self._label, self._source, self.device).to(self.dtype)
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


def source_of(tensor: torch.Tensor) -> Tensor:
    """Where the values of a stand-in, or of a real tensor, are to be read now."""
    if not isinstance(tensor, StandIn):
        return computed(tensor.detach().clone())  # The hook may go on to change it.
    value = tensor._value
    if value is not None and not (
        value.dtype == tensor._value_as_read.dtype and same_values(value, tensor._value_as_read)
    ):
        tensor._source, tensor._value_as_read = computed(value.detach().clone()), value.detach().clone()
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
        modules = [model.modules[prefix] for prefix in prefixes]
        with torch.no_grad(), wrappers.removed(modules), dtensor.without_fsdps_hooks(modules):
            yield places
    finally:
        for name, (held, key) in places.items():
            held[key] = model.by_name[name].tensor
        originals = {id(stand_in): tensor.tensor for tensor, stand_in in made.items()}
        for prefix in prefixes:
            attributes = vars(model.modules[prefix])
            kept = {key: value for key, value in attributes.items() if isinstance(value, StandIn)}
            attributes.update({key: originals[id(value)] for key, value in kept.items() if id(value) in originals})


@contextmanager
def unchanged(modules: list[nn.Module]) -> Iterator[None]:
    """Undo what hooks keep for themselves, in attributes and in buffers that no state dict has."""
    tables = [(table, dict(table)) for module in modules for table in (vars(module), module._buffers)]
    unsaved = (
        value
        for module in modules
        for value in (*vars(module).values(), *map(module._buffers.get, module._non_persistent_buffers_set))
    )
    tensors = [(one, one.detach().clone()) for one in unsaved if type(one) is torch.Tensor and not why_not_dense(one)]
    try:
        yield
    finally:
        for table, before in tables:
            table.clear()
            table.update(before)
        for tensor, values in tensors:
            if not same_values(tensor.detach(), values):
                tensor.data = values


_BATCH_NORM_HOOK = nn.BatchNorm1d._load_from_state_dict


def has_load_hooks(prefix: str, module: nn.Module) -> bool:
    if is_opaque(module._parameters.get("weight")):  # Its hooks are about that weight, which no call touches.
        return False
    if _has_any(module._load_state_dict_pre_hooks) or _has_any(module._load_state_dict_post_hooks):
        return True
    if not prefix and overrides(module, "load_state_dict"):  # PyTorch calls it only on the root.
        return True
    # All that batch norm's does is forgive a missing counter: see `optional_names`.
    return overrides(module, "_load_from_state_dict") and type(module)._load_from_state_dict is not _BATCH_NORM_HOOK


def _has_any(hooks: dict[int, Any]) -> bool:
    return bool(hooks) and not all(map(dtensor.is_fsdps, hooks.values()))


def optional_names(model: LiveModel) -> set[str]:
    batch_norms = (p for p, module in model.modules.items() if type(module)._load_from_state_dict is _BATCH_NORM_HOOK)
    return {f"{prefix}num_batches_tracked" for prefix in batch_norms}


@dataclass
class HookResult:
    values: dict[str, Any] = field(default_factory=dict)
    """By name: sources for the model's tensors, extra state, and whatever the hooks left unused."""
    optional: set[str] = field(default_factory=set)
    """Names that the hooks don't mind missing."""
    missing: list[str] = field(default_factory=list)
    """Names of the hooks' own that they asked for in vain."""
    new_buffers: dict[str, torch.Tensor] = field(default_factory=dict)
    """Buffers to which a hook gave another shape."""


def run_load_hooks(
    model: LiveModel,
    executor: Executor,
    prefixes: list[str],
    given: dict[str, Any],
    pending: dict[str, Any],
    versions: dict[str, int],
) -> HookResult:
    """Collective. Load `given` into one hooked subtree. `pending` is what the rest of the model is about to get."""
    before: dict[LiveTensor, Tensor] = {}
    reached: dict[str, Any] = {}
    model_names: dict[str, str] = {}

    def make(tensor: LiveTensor) -> StandIn:
        # In the master's type, so that what a hook copies in from an fp32 source is not rounded on the way.
        current = tensor.reading(exact=True)
        through_tie = (pending.get(name) for name in tensor.names)
        before[tensor] = next((s for s in through_tie if isinstance(s, Tensor) and s.shape == tensor.shape), current)
        return StandIn(tensor.names[0], before[tensor], current.dtype, tensor.tensor.device, executor)

    def last_hook(first_prefix: str, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        """Runs just before PyTorch copies. What has come this far is for `match` to judge, shapes included."""
        # A root's own load_state_dict may hand a child the names without their prefix.
        own = prefix if model.modules.get(prefix) is module else first_prefix
        vars(module)["set_extra_state"] = partial(set_extra_state, own + EXTRA_STATE)
        model_names[prefix + EXTRA_STATE] = own + EXTRA_STATE
        for key, held in (*module._parameters.items(), *module._buffers.items()):
            model_names[prefix + key] = own + key
            tensor, value = model.by_name.get(own + key), state.get(prefix + key)
            if tensor and isinstance(held, StandIn) and isinstance(value, torch.Tensor) and held.shape == tensor.shape:
                if value.shape == held.shape:
                    _require_range(own + key, held, value)
                    held.copy_(value)
                reached[own + key] = source_of(held if value.shape == held.shape else value)
                state[prefix + key] = held

    def set_extra_state(name: str, value: Any) -> None:
        reached[name] = source_of(value) if isinstance(value, torch.Tensor) else value

    state: Any = OrderedDict(
        (name, StandIn(name, value, value.dtype, torch.device("cpu"), executor) if isinstance(value, Tensor) else value)
        for name, value in given.items()
    )
    state._metadata = {module: {"version": version} for module, version in versions.items()}
    outcome = HookResult()
    with standing_in(model, prefixes, make) as places, ExitStack() as undo:
        for prefix in prefixes:
            module = model.modules[prefix]
            if "set_extra_state" not in vars(module):  # else it is a second name of the same module
                undo.enter_context(module.register_load_state_dict_pre_hook(partial(last_hook, prefix)))
                vars(module)["set_extra_state"] = partial(set_extra_state, prefix + EXTRA_STATE)
                undo.callback(vars(module).pop, "set_extra_state")
        result = _load_state_dict(model.modules[prefixes[0]], prefixes[0], state)

        for name, (held, key) in places.items():
            tensor, now = model.by_name[name], held.get(key)
            if now is None:
                continue
            source = source_of(now)
            if source.shape != tensor.shape and not tensor.is_parameter:
                outcome.new_buffers[name] = executor.whole(name, source, tensor.tensor.device)
                outcome.optional.add(name)
            elif source is not before[tensor] and not any(source is reached.get(twin) for twin in tensor.names):
                reached.update(dict.fromkeys(tensor.names, source))

    for prefix in prefixes:  # What a hook kept for itself must outlive the source.
        module = model.modules[prefix]
        for held in (vars(module), module._buffers):
            held.update({key: value.whole() for key, value in held.items() if isinstance(value, StandIn)})

    outcome.values = reached
    if result is not None:
        missing = [model_names.get(name, name) for name in result[0]]
        names = {*places, *(prefix + EXTRA_STATE for prefix in prefixes)}
        outcome.values.update({name: given.get(name) for name in result[1] if name not in reached})
        outcome.missing = [name for name in missing if name not in names]
        outcome.optional |= names - set(missing)
    return outcome


def _require_range(name: str, held: StandIn, value: torch.Tensor) -> None:
    """Once a hook has computed with a stand-in, a copy into it casts at once, where the load's own check can't see."""
    may_overflow = held._value is not None and dtypes.overflow_limit(value.dtype, held.dtype)
    if may_overflow and dtypes.overflows(value.cpu().reshape(-1), held.dtype):
        raise MismatchError(
            f"Finite values of {name} are too large for {held.dtype}. Give the model a type with a wider range, or "
            "load another checkpoint."
        )


def _load_state_dict(module: nn.Module, prefix: str, state: dict[str, Any]) -> Any:
    for part in reversed(prefix.split(".")[:-1]):  # Empty parents, so that the hooks see their true prefix.
        parent = nn.Module()
        parent._modules[part] = module
        module = parent
    try:
        return module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        if str(error).startswith("Error(s) in loading state_dict"):
            problems = str(error).partition("\n")[2]
            raise MismatchError(
                f"A load hook of {prefix[:-1] or 'the model'} refused the source:\n{problems}"
            ) from None
        raise


def has_save_hooks(_prefix: str, module: nn.Module) -> bool:
    if is_opaque(module._parameters.get("weight")):
        return False
    hooks = module._state_dict_hooks or _has_any(module._state_dict_pre_hooks)
    return bool(hooks) or overrides(module, "state_dict") or overrides(module, "_save_to_state_dict")


def run_save_hooks(
    model: LiveModel, executor: Executor, prefixes: list[str], reading: Callable[[LiveTensor], Tensor]
) -> dict[str, Any]:
    """Collective. The state dict of one hooked subtree, with a source in place of each tensor."""

    def make(tensor: LiveTensor) -> StandIn:
        source = reading(tensor)
        return StandIn(tensor.names[0], source, source.dtype, tensor.tensor.device, executor)

    root = prefixes[0]
    with standing_in(model, prefixes, make):
        module = model.modules[root]
        state = module.state_dict(prefix=root) if root else module.state_dict()
        sources = {id(value): source_of(value) for value in state.values() if isinstance(value, torch.Tensor)}
        return {name: sources.get(id(value), value) for name, value in state.items()}


def saved_names(model: LiveModel, executor: Executor) -> dict[str, str]:
    """Collective. Our name for each other one that the model's `state_dict()` has, where no load hook undoes it."""
    found = {name: own for name, own in model.traced_names().items() if name not in model.by_name}
    if model.is_split:
        return found
    reading = functools.cache(LiveTensor.reading)
    with_extra_state = model.with_extra_state("get_extra_state")
    loading = [prefix for prefix, module in model.modules.items() if has_load_hooks(prefix, module)]
    for root, prefixes in hooked_roots(model, has_save_hooks).items():
        if any(root.startswith(prefix) for prefix in loading):
            continue
        state = run_save_hooks(model, executor, prefixes, reading)
        tensors = {id(reading(tensor)): tensor for name, tensor in model.by_name.items() if name.startswith(root)}
        extra = [name for name in with_extra_state if name.startswith(root) and name not in state]
        for name, value in state.items():
            names = tensors[id(value)].names if id(value) in tensors else [own for own in extra if own.endswith(name)]
            if names and name not in model.by_name and not name.startswith(tuple(loading)):
                found[name] = next((own for own in names if own.endswith(name)), names[0])
    return found
