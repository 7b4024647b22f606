"""A checkpoint's model without any weights, so that its library can say what the stored names mean.

Only classes of transformers and PEFT are built. Nothing that a config names is imported or downloaded.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from huggingface_hub import constants

from zeroload.core.errors import UnsupportedError
from zeroload.core.patching import replaced

# The heads that a PEFT task puts on a base model.
_HEADS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_OTHERWISE = {"CAUSAL_LM": "AutoModelForCausalLM", "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM"}
_LEFT_OUT = ("quantization_config", "transformers_weights")


def is_known(config: Mapping[str, Any]) -> bool:
    import transformers

    return isinstance(kind := config.get("model_type"), str) and kind in transformers.CONFIG_MAPPING


def has_classes(config: Mapping[str, Any]) -> bool:
    import transformers

    return all(hasattr(transformers, str(name)) for name in config.get("architectures") or ())


@replaced(constants, "HF_HUB_OFFLINE", True)  # Some configs name a repository for a backbone.
def build(config: Mapping[str, Any], adapter: Mapping[str, Any] | None = None, **sizes: int) -> Any:
    """Each tensor is one element, repeated. `sizes` are a `vocab_size` and `num_labels` of the adapter's own."""
    import transformers
    from transformers.integrations import deepspeed

    settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(
        {key: value for key, value in config.items() if key not in _LEFT_OUT}
    )
    settings._attn_implementation = "eager"
    for key, size in sizes.items():
        setattr(settings.get_text_config() if key == "vocab_size" else settings, key, size)
    kind = _class_of(config, adapter or {})
    with torch.device("meta"), replaced(deepspeed, "_hf_deepspeed_config_weak_ref", None), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about training it.
        model = kind.from_config(settings, trust_remote_code=False) if hasattr(kind, "from_config") else kind(settings)
        model = model if adapter is None else _with_adapter(model, adapter)
    stand_in = functools.cache(_stand_in)  # Ties stay ties.
    for module in model.modules():
        for held in (module._parameters, module._buffers):
            held.update({key: stand_in(one) for key, one in held.items() if one is not None})
    return model


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """Any weight fits float32."""
    repeated = torch.zeros((), dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype).expand(tensor.shape)
    return torch.nn.Parameter(repeated, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else repeated


def _with_adapter(model: Any, adapter: Mapping[str, Any]) -> Any:
    import peft

    fields = peft.LoraConfig.__dataclass_fields__
    if unknown := [key for key, value in adapter.items() if value and key not in fields]:
        raise UnsupportedError(f"This release of PEFT doesn't know the adapter's {unknown[0]}. Upgrade it.")
    known = {key: value for key, value in adapter.items() if key in fields and fields[key].init}
    # The first would import a module by its name.
    known |= {"megatron_config": None, "init_lora_weights": False, "base_model_name_or_path": None}
    return peft.get_peft_model(model, peft.LoraConfig(**known))


def _class_of(config: Mapping[str, Any], adapter: Mapping[str, Any]) -> Any:
    import transformers

    task, stated = str(adapter.get("task_type")), (adapter.get("auto_mapping") or {}).get("base_model_class")
    names = [_HEADS.get(task), stated, *(config.get("architectures") or ()), _OTHERWISE.get(task, "AutoModel")]
    for name in filter(None, names):
        kind = getattr(transformers, str(name), None)
        if isinstance(kind, type) and (name.startswith("AutoModel") or issubclass(kind, transformers.PreTrainedModel)):
            return kind
    raise UnsupportedError(f"transformers has none of the classes {names}.")
