"""Run state-dict hooks, and learn where each value that they give is to be read."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from zeroload.models.hooks.loading import has_load_hooks
from zeroload.models.hooks.standins import StandIn, hooked_roots, overrides, source_of, standing_in
from zeroload.models.model import LiveModel
from zeroload.transfer import shards
from zeroload.transfer.ends import Source
from zeroload.transfer.mover import Mover
from zeroload.transfer.tensors import LiveTensor


def has_save_hooks(_prefix: str, module: nn.Module) -> bool:
    hooks = module._state_dict_hooks or module._state_dict_pre_hooks
    return bool(hooks) or overrides(module, "state_dict") or overrides(module, "_save_to_state_dict")


def run_save_hooks(
    model: LiveModel, mover: Mover, prefixes: list[str], reading: Callable[[LiveTensor], Source]
) -> dict[str, Any]:
    """Collective. The state dict of one hooked subtree, with a source in place of each tensor."""

    def make(tensor: LiveTensor) -> StandIn:
        source = reading(tensor)
        return StandIn(tensor.names[0], source, source.dtype, tensor.tensor.device, mover)

    root = prefixes[0]
    with standing_in(model, prefixes, make):
        module = model.modules[root]
        state = module.state_dict(prefix=root) if root else module.state_dict()
        sources = {id(value): source_of(value) for value in state.values() if isinstance(value, torch.Tensor)}
        return {name: sources.get(id(value), value) for name, value in state.items()}


def saved_names(model: LiveModel, mover: Mover) -> dict[str, str]:
    """Collective. Our name for each other one that the model's `state_dict()` has, where no load hook undoes it."""
    found = {name: own for name, own in model.traced_names().items() if name not in model.by_name}
    if model.is_split:
        return found
    reading = functools.cache(shards.reading)
    with_extra_state = model.with_extra_state("get_extra_state")
    loading = [prefix for prefix, module in model.modules.items() if has_load_hooks(prefix, module)]
    for root, prefixes in hooked_roots(model, has_save_hooks).items():
        if any(root.startswith(prefix) for prefix in loading):
            continue
        state = run_save_hooks(model, mover, prefixes, reading)
        tensors = {id(reading(tensor)): tensor for name, tensor in model.by_name.items() if name.startswith(root)}
        extra = [name for name in with_extra_state if name.startswith(root) and name not in state]
        for name, value in state.items():
            names = tensors[id(value)].names if id(value) in tensors else [own for own in extra if own.endswith(name)]
            if names and name not in model.by_name and not name.startswith(tuple(loading)):
                found[name] = next((own for own in names if own.endswith(name)), names[0])
    return found
