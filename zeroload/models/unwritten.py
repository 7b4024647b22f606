"""Buffers that `to_empty` left as garbage, and that no load would fill because no checkpoint has them.

PyTorch keeps no record of `to_empty`. A transformers model can say what its buffers should hold. Of any other we know
only how memory looks that was never written. If both its weights and the buffer look that way, the load is refused.
The buffer alone may be meant so, as a cache of zeros or a mask is, and gets a warning.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from zeroload.core.errors import UnsupportedError, shorten
from zeroload.models.model import LiveModel
from zeroload.models.transformers.models import is_transformers
from zeroload.transfer.memory import local, why_not_dense

_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 64, 4096
# Pointers, counts and text mostly read as numbers outside this range, and trained weights don't.
_LEAST, _MOST = 1e-30, 1e15
# By a model's first tensor, which `to_empty` replaces. What is done to its buffers afterwards is meant.
_checked = WeakIdKeyDictionary()


def check_buffers(model: LiveModel, are_known: bool = False) -> list[str]:
    """Raise if some are garbage. Returns a warning if some may be. They `are_known` if zeroload gave it its memory."""
    buffers = [
        (prefix, module, key, buffer)
        for prefix, module in model.modules.items()
        for key in sorted(module._non_persistent_buffers_set)
        if (buffer := module._buffers.get(key)) is not None and buffer.numel() and not why_not_dense(buffer)
    ]
    first = next((local(shard.tensor) for _, shard in model.held()), None)
    if not buffers or first is None or first in _checked:
        return []
    if are_known:
        _checked[first] = True
        return []
    is_empty, garbage, doubtful = _has_unwritten_weights(model), list[str](), list[str]()
    for prefix, module, key, buffer in buffers:
        is_untouched, owner = _is_untouched(buffer), owner_of(model.modules, prefix)
        looks_unwritten = ((is_empty or is_untouched) and _is_wild(buffer)) or (is_untouched and not buffer.any())
        # transformers doesn't initialize what is built on the meta device.
        is_suspect = owner is not None and (is_empty or looks_unwritten or not vars(module).get("_is_hf_initialized"))
        is_right = _is_right(owner, module, key) if is_suspect else None
        if is_right is False or (is_right is None and looks_unwritten and is_empty):
            garbage.append(prefix + key)
        elif is_right is None and looks_unwritten and buffer.numel() > 1:  # One value is mostly a counter.
            doubtful.append(prefix + key)
    if garbage:
        raise UnsupportedError(
            f"These buffers don't hold what the model computes for them, as after to_empty(), and no checkpoint has "
            f"them: {shorten(garbage)}. The model is unchanged. Build it under deepspeed.zero.Init and not on the meta "
            "device, or fill them in place before the load. To give one other values, do so after the load."
        )
    _checked[first] = True
    warning = (
        f"These buffers look as if they were never written, and no checkpoint has them: {shorten(doubtful)}. If the "
        "model went through to_empty(), compute them again: reset_parameters() mostly doesn't. If they are meant so, "
        "an operation in place, such as buffer.copy_(buffer.clone()), ends this warning."
    )
    return [warning] if doubtful else []


def _has_unwritten_weights(model: LiveModel) -> bool:
    """Constructors fill their matrices in place, which PyTorch counts. Copies aren't counted, but have sane values."""
    pieces = [
        shard.weight
        for tensor, shard in model.held()
        if tensor.is_parameter and len(tensor.shape) > 1 and _is_untouched(shard.tensor)
    ]
    pieces = [piece for piece in pieces if piece.run.length and not piece.file][:_SAMPLED_TENSORS]
    samples = [piece.memory.detach().reshape(-1)[: min(piece.run.length, _SAMPLED_ELEMENTS)] for piece in pieces]
    zeros = sum(not sample.view(torch.uint8).any() for sample in samples)
    return 2 * zeros > len(samples) or any(map(_is_wild, samples))


def _is_untouched(tensor: torch.Tensor) -> bool:
    return not tensor.is_inference() and not tensor._version


def _is_wild(values: torch.Tensor) -> bool:
    if values.dtype == torch.bool:
        return bool((values.view(torch.uint8) > 1).any())
    sizes = (values if values.is_complex() else values.double()).abs()
    if not (values.is_floating_point() or values.is_complex()):
        return bool((sizes >= 2**40).any())
    # A mask has infinities, or the largest number of its type.
    is_huge = (sizes > _MOST) & (sizes < torch.finfo(values.dtype).max / 2)
    return bool((sizes.isnan() | is_huge | ((sizes > 0) & (sizes < _LEAST))).any())


def owner_of(modules: Mapping[str, nn.Module], prefix: str) -> Any:
    """The innermost transformers model around the module at `prefix`, or None."""
    outer = [prefix[: at + 1] for at, character in enumerate(prefix) if character == "."]
    return next(filter(is_transformers, map(modules.get, reversed(["", *outer]))), None)


def _is_right(model: Any, module: nn.Module, key: str) -> bool | None:
    """Whether the module's buffer has what `from_pretrained` would put there. None if that is nothing, or is random."""
    held, usual = module.get_buffer(key).cpu().to(torch.complex128), torch.get_default_dtype()
    try:
        for dtype in (torch.float32, torch.bfloat16, torch.float16):  # Some are computed in the model's first type.
            torch.set_default_dtype(dtype)
            right = computed(model, module, key)
            if right is None:
                return None if dtype == torch.float32 else False
            if torch.allclose(held, right.to(torch.complex128), 2**-7, 2**-23):  # It may have been cast to 16 bits.
                return True
        return False
    finally:
        torch.set_default_dtype(usual)


def computed(model: Any, module: nn.Module, key: str) -> torch.Tensor | None:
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
