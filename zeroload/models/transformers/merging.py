"""A PEFT model's base weights with its LoRA adapters added, as sources. The model itself is left as it is.

Each weight is merged when its turn comes, on the model's device, in fp32 and a block of rows at a time. Memory is that
one weight with its adapter, and a block.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from zeroload.core import dtypes
from zeroload.core.errors import UnsupportedError, shorten
from zeroload.core.runs import Placement
from zeroload.models.model import LiveModel
from zeroload.models.tensors import is_opaque, refuse_opaque
from zeroload.models.transformers import adapters as peft_models
from zeroload.models.wrappers import own_class
from zeroload.transfer.tensors import Derived, Tensor

_BLOCK_ELEMENTS = 1 << 20
_ON_FLOATS = "To merge the adapter, save it, and load it onto the base in floating point."
_WAY_OUT = "Save the adapter without merge_lora, and merge it with PEFT in a process that has the whole model."


def merged_state(
    model: LiveModel, state: Mapping[str, Any], adapters: list[str], dtype: str | None, everyone: Placement
) -> dict[str, Any]:
    """The base model's state dict. `state` is the PEFT model's, and `dtype` what the result will be cast to."""
    if not adapters:
        raise ValueError(f"merge_lora=True is for PEFT models, and this is a {type(model.module).__name__}")
    from peft.tuners.tuners_utils import BaseTunerLayer

    for adapter in adapters:
        config = peft_models.configs(model.module)[adapter]
        if config.peft_type.value != "LORA" or config.layer_replication:
            what = "layer_replication" if config.peft_type.value == "LORA" else f"a {config.peft_type.value} adapter"
            raise UnsupportedError(f"zeroload can't merge {what}. {_WAY_OUT}")
    names = {name: now[-1] for name, now in peft_models.base_names(model, adapters).items()}
    if hooked := [name for name in names.values() if name not in state]:
        raise UnsupportedError(f"A state-dict hook renames {shorten(hooked)}, so zeroload can't merge. {_WAY_OUT}")
    state = dict(state)
    for prefix, layer in model.modules.items():
        if isinstance(layer, BaseTunerLayer):
            held = layer._all_available_adapter_names()
            if due := [adapter for adapter in adapters if adapter in held and adapter not in layer.merged_adapters]:
                _refuse_variants(prefix, layer, due)
                weight = _weight_name(prefix, layer)
                calculated = partial(_calculated, dtype, everyone, model.by_name[weight].tensor.device)
                for adapter in due:
                    _merge(state, prefix, weight, layer, adapter, calculated)
    return {name: state[now] for name, now in names.items()}


def _weight_name(prefix: str, layer: Any) -> str:
    """Under `target_parameters`, a module has a wrapper for each of them, one inside the other."""
    leaf, base = getattr(layer, "parameter_name", "weight"), layer.get_base_layer()
    while layer is not base:
        prefix, layer = f"{prefix}base_layer.", layer.base_layer
    return prefix + leaf


def _refuse_variants(prefix: str, layer: Any, adapters: list[str]) -> None:
    from peft.tuners import lora

    problem = None
    kind = own_class(layer)
    refuse_opaque([f"{prefix}weight"] * is_opaque(getattr(layer.get_base_layer(), "weight", None)), _ON_FLOATS)
    is_simple = kind in (lora.Linear, lora.Embedding) and layer.base_layer is layer.get_base_layer()
    if not is_simple and kind is not lora.ParamWrapper:
        problem = f"a {kind.__name__} layer"
    elif variants := {type(layer.lora_variant[name]).__name__ for name in adapters if name in layer.lora_variant}:
        if not variants <= {"DoraLinearVariant", "DoraEmbeddingVariant"}:
            problem = shorten(sorted(variants))
        elif len(adapters) > 1 or layer.merged_adapters:
            problem = "DoRA together with another adapter"
    if not problem and any(map(layer.lora_bias.get, adapters)) and getattr(layer.base_layer, "bias", None) is None:
        problem = "lora_bias into a layer that has no bias"
    if problem:
        raise UnsupportedError(f"zeroload can't merge {problem}, at {prefix[:-1]}. {_WAY_OUT}")


def _merge(state: dict[str, Any], prefix: str, weight: str, layer: Any, adapter: str, calculated: Any) -> None:
    is_embedding = adapter in layer.lora_embedding_A
    pattern = "{}lora_embedding_{}.{}" if is_embedding else "{}lora_{}.{}.weight"
    parts = [state[pattern.format(prefix, part, adapter)] for part in "AB"]
    if adapter in layer.lora_variant:
        parts.append(state[f"{prefix}lora_magnitude_vector.{adapter}.weight"])
    bias, scale = f"{prefix}base_layer.bias", layer.scaling[adapter]
    if len(state[weight].shape) == 3 and hasattr(layer, "parameter_name"):
        function = partial(_experts, scale, not layer._did_swap_in_out_features)
    else:
        function = partial(_weight, scale, is_embedding or layer.fan_in_fan_out)
    state[weight] = calculated(function, state[weight], *parts)
    if layer.lora_bias.get(adapter):
        state[bias] = calculated(partial(_bias, scale), state[bias], state[f"{prefix}lora_B.{adapter}.bias"])


def _calculated(
    dtype: str | None, everyone: Placement, where: torch.device, function: Any, base: Tensor, *parts: Tensor
) -> Tensor:
    # For another type it stays in full precision, and is rounded only once, as it is written.
    result = base.dtype if dtype in (None, base.dtype) or base.dtype == "float64" else "float32"

    def calculate(values: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
        exact = torch.promote_types(values.dtype, torch.float32)
        with torch.autocast(where.type, enabled=False):
            return function(values.to(dtypes.to_torch(result)), *(part.to(exact) for part in rest))

    return Tensor.of(base.shape, Derived(result, calculate, [base, *parts], where), everyone)


def _weight(
    scale: float,
    transposed: bool,
    weight: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    magnitude: torch.Tensor | None = None,
) -> torch.Tensor:
    by_output = weight.T if transposed else weight
    step = max(1, _BLOCK_ELEMENTS // by_output.shape[1])
    for start in range(0, len(by_output), step):
        rows = slice(start, start + step)
        block = (b[rows] @ a).mul_(scale).add_(by_output[rows])
        if magnitude is not None:  # DoRA gives each output feature a length of its own.
            block *= (magnitude[rows] / torch.linalg.vector_norm(block, dim=1))[:, None]
        by_output[rows] = block
    return weight


def _experts(scale: float, transposed: bool, weights: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """An expert's rows of A lie together, and its columns of B lie apart."""
    for expert, rows in enumerate(a.chunk(len(weights))):
        _weight(scale, transposed, weights[expert], rows, b[:, expert :: len(weights)])
    return weights


def _bias(scale: float, bias: torch.Tensor, added: torch.Tensor) -> torch.Tensor:
    return bias.copy_(added * scale + bias)
