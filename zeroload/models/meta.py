"""Giving memory to an FSDP2 model that was built on the meta device, for the load that is to fill it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from zeroload.core.errors import UnsupportedError, shorten
from zeroload.models import dtensor, unwritten
from zeroload.transfer import device
from zeroload.transfer.memory import is_dtensor


@contextmanager
def given_memory(model: object) -> Iterator[set[int]]:
    """Gives the ids of the tensors that now hold garbage. Unless the block clears those, it takes the memory back."""
    sharded = dtensor.fully_sharded(model.modules()) if isinstance(model, nn.Module) else []
    if not (isinstance(model, nn.Module) and sharded and any(one.is_meta for one in _tensors(model))):
        yield set()
        return
    mesh = next((one.device_mesh for one in _tensors(model) if is_dtensor(one)), None)
    where, on_host = device.current(mesh.device_type if mesh else "cpu"), dtensor.offloaded(sharded)
    computed, made = _computed_buffers(model), dict[int, tuple[torch.Tensor, torch.Tensor]]()

    def fill(old: torch.Tensor) -> torch.Tensor:
        if not old.is_meta:
            return old
        if id(old) not in made:
            new = torch.empty_like(old, device="cpu" if id(old) in on_host else where)
            made[id(old)] = old, new.copy_(computed[id(old)]) if id(old) in computed else new
        return made[id(old)][1]

    _apply(model, fill)
    # A parameter is still the same object, and a buffer is a new one.
    fresh = {id(old if isinstance(old, nn.Parameter) else new) for old, new in made.values()}
    made.clear()
    try:
        yield fresh
    finally:
        if fresh:
            _apply(model, lambda one: torch.empty_like(one, device="meta") if id(one) in fresh else one)


def _tensors(model: nn.Module) -> list[Any]:
    return [*model.parameters(), *model.buffers()]


def _apply(model: nn.Module, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Parameters stay the same objects, so ties and an optimizer still hold."""
    before = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        with torch.no_grad():
            model._apply(function)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(before)


def _computed_buffers(model: nn.Module) -> dict[int, torch.Tensor]:
    """By their ids, the values of those that no checkpoint has."""
    modules = {name and f"{name}.": module for name, module in model.named_modules()}
    values, unknown = {}, []
    for prefix, module in modules.items():
        for key in sorted(module._non_persistent_buffers_set):
            if (buffer := module._buffers.get(key)) is not None and buffer.is_meta:
                owner = unwritten.owner_of(modules, prefix)
                if owner is not None and (value := unwritten.computed(owner, module, key)) is not None:
                    values[id(buffer)] = value
                else:
                    unknown.append(prefix + key)
    if unknown:
        raise UnsupportedError(
            f"These buffers are on the meta device, and no checkpoint has them: {shorten(unknown)}. Nothing was "
            "changed. Assign each its values before the load, or build it with a device of its own."
        )
    return values
