"""Buffers that `to_empty` left as garbage, and that no load would fill because no checkpoint has them.

PyTorch keeps no record of `to_empty`. A transformers model can say what its buffers should hold. Of any other we know
only how memory looks that was never written. If both its weights and the buffer look that way, the load is refused.
The buffer alone may be meant so, as a cache of zeros or a mask is, and gets a warning.
"""

from __future__ import annotations

import torch
from torch.utils.weak import WeakIdKeyDictionary

from zeroload.core.errors import UnsupportedError, shorten
from zeroload.models.model import LiveModel
from zeroload.models.transformers import buffers as hf
from zeroload.transfer.memory import why_not_dense

_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 64, 4096
# Pointers, counts and text mostly read as numbers outside this range, and trained weights don't.
_LEAST, _MOST = 1e-30, 1e15
# By a model's first tensor, which `to_empty` replaces. What is done to its buffers afterwards is meant.
_checked = WeakIdKeyDictionary()


def check_buffers(model: LiveModel) -> list[str]:
    """Raise if some are garbage. Returns a warning if some may be."""
    buffers = [
        (prefix, module, key, buffer)
        for prefix, module in model.modules.items()
        for key in sorted(module._non_persistent_buffers_set)
        if (buffer := module._buffers.get(key)) is not None and buffer.numel() and not why_not_dense(buffer)
    ]
    first = next((shard.tensor for _, shard in model.held()), None)
    if not buffers or first is None or first in _checked:
        return []
    is_empty, garbage, doubtful = _has_unwritten_weights(model), list[str](), list[str]()
    for prefix, module, key, buffer in buffers:
        is_untouched, owner = _is_untouched(buffer), hf.owner(model.modules, prefix)
        looks_unwritten = ((is_empty or is_untouched) and _is_wild(buffer)) or (is_untouched and not buffer.any())
        is_suspect = owner is not None and (is_empty or looks_unwritten or not hf.is_initialized(module))
        is_right = hf.is_right(owner, module, key) if is_suspect else None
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
