"""What transformers computes for the buffers that its checkpoints leave out, such as a rotary embedding's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from zeroload.models.transformers.models import is_transformers


def owner(modules: Mapping[str, nn.Module], prefix: str) -> Any:
    """The innermost transformers model around the module at `prefix`, or None."""
    outer = [prefix[: at + 1] for at, character in enumerate(prefix) if character == "."]
    return next(filter(is_transformers, map(modules.get, reversed(["", *outer]))), None)


def is_initialized(module: nn.Module) -> bool:
    """transformers doesn't initialize what is built on the meta device."""
    return bool(vars(module).get("_is_hf_initialized"))


def is_right(model: Any, module: nn.Module, key: str) -> bool | None:
    """Whether the module's buffer has what `from_pretrained` would put there. None if that is nothing, or is random."""
    held, usual = module.get_buffer(key).cpu().to(torch.complex128), torch.get_default_dtype()
    try:
        for dtype in (torch.float32, torch.bfloat16, torch.float16):  # Some are computed in the model's first type.
            torch.set_default_dtype(dtype)
            right = _computed(model, module, key)
            if right is None:
                return None if dtype == torch.float32 else False
            if torch.allclose(held, right.to(torch.complex128), 2**-7, 2**-23):  # It may have been cast to 16 bits.
                return True
        return False
    finally:
        torch.set_default_dtype(usual)


def _computed(model: Any, module: nn.Module, key: str) -> torch.Tensor | None:
    results = []
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for filling in (0, 1):
            twin: Any = _on_meta(module)
            twin._buffers[key] = torch.full_like(twin._buffers[key], filling, device="cpu")
            try:
                model._init_weights(twin)
            except Exception:  # A model's own code, which may need its parameters' values.
                return None
            results.append(twin._buffers[key])
    is_known = not results[0].is_meta and results[0].shape == module.get_buffer(key).shape and torch.equal(*results)
    return results[0] if is_known else None


def _on_meta(module: nn.Module) -> nn.Module:
    """A copy that shares no tensor with the module."""

    def emptied(tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: None if t is None else torch.empty(getattr(t, "ds_shape", t.shape), dtype=t.dtype, device="meta")
            for key, t in tensors.items()
        }

    twin = object.__new__(type(module))
    children = {key: None if child is None else _on_meta(child) for key, child in module._modules.items()}
    vars(twin).update(vars(module), _modules=children)
    vars(twin).update(_parameters=emptied(module._parameters), _buffers=emptied(module._buffers))
    return twin
