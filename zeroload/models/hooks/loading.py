"""Run load hooks, and learn what they would put into each tensor, without writing any."""

from __future__ import annotations

from collections import OrderedDict
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from zeroload.core import casting
from zeroload.core.errors import MismatchError
from zeroload.models.hooks.standins import StandIn, overrides, source_of, standing_in
from zeroload.models.model import EXTRA_STATE, LiveModel
from zeroload.transfer import derived, device, shards
from zeroload.transfer.ends import Source
from zeroload.transfer.mover import Mover
from zeroload.transfer.tensors import LiveTensor

_BATCH_NORM_HOOK = nn.BatchNorm1d._load_from_state_dict


def has_load_hooks(prefix: str, module: nn.Module) -> bool:
    if module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks:
        return True
    if not prefix and overrides(module, "load_state_dict"):  # PyTorch calls it only on the root.
        return True
    # All that batch norm's does is forgive a missing counter: see `optional_names`.
    return overrides(module, "_load_from_state_dict") and type(module)._load_from_state_dict is not _BATCH_NORM_HOOK


def optional_names(model: LiveModel) -> set[str]:
    batch_norms = (p for p, module in model.modules.items() if type(module)._load_from_state_dict is _BATCH_NORM_HOOK)
    return {f"{prefix}num_batches_tracked" for prefix in batch_norms}


@dataclass
class Outcome:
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
    mover: Mover,
    prefixes: list[str],
    given: dict[str, Any],
    pending: dict[str, Any],
    versions: dict[str, int],
) -> Outcome:
    """Collective. Load `given` into one hooked subtree. `pending` is what the rest of the model is about to get."""
    before: dict[LiveTensor, Source] = {}
    reached: dict[str, Any] = {}
    model_names: dict[str, str] = {}

    def make(tensor: LiveTensor) -> StandIn:
        # In the master's type, so that what a hook copies in from an fp32 source is not rounded on the way.
        current = shards.reading(tensor, exact=True)
        through_tie = (pending.get(name) for name in tensor.names)
        before[tensor] = next((s for s in through_tie if isinstance(s, Source) and s.shape == tensor.shape), current)
        return StandIn(tensor.names[0], before[tensor], current.dtype, tensor.tensor.device, mover)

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
        (name, StandIn(name, value, value.dtype, device.CPU, mover) if isinstance(value, Source) else value)
        for name, value in given.items()
    )
    state._metadata = {module: {"version": version} for module, version in versions.items()}
    outcome = Outcome()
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
                outcome.new_buffers[name] = derived.whole(mover, name, source, tensor.tensor.device)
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
    may_overflow = held._value is not None and casting.overflow_limit(value.dtype, held.dtype)
    if may_overflow and casting.overflows(value.cpu().reshape(-1), held.dtype):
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
