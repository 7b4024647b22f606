"""What a transformers model says about its own checkpoints. For any other module, each answer is empty."""

from __future__ import annotations

import copy
import re
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from zeroload.core.names import resolve_prefixes
from zeroload.formats.folder import QUANTIZATION_KEY
from zeroload.models.transformers import diffusers
from zeroload.models.wrappers import own_class

# Buffers that old checkpoints store and today's models compute.
_COMPUTED_BUFFERS = ("rotary_emb.inv_freq", "position_ids")
_LEGACY_NORM = {"gamma": "weight", "beta": "bias"}


def is_transformers(model: Any) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def _names(model: Any, attribute: str) -> list[str]:
    is_known = is_transformers(model) or diffusers.is_diffusers(model)
    return list(getattr(model, attribute, None) or ()) if is_known else []


def base_prefix(model: Any) -> str:
    return f"{model.base_model_prefix}." if is_transformers(model) and model.base_model_prefix else ""


def may_be_missing(model: Any, names: Iterable[str]) -> set[str]:
    return _searched(_names(model, "_keys_to_ignore_on_load_missing"), names) | never_saved(model)


def may_be_unexpected(model: Any, names: list[str]) -> set[str]:
    patterns = _names(model, "_keys_to_ignore_on_load_unexpected")
    if names and is_transformers(model):
        buffers = [name for name, _ in model.named_buffers()]
        patterns += [rf"(^|\.){re.escape(end)}$" for end in _COMPUTED_BUFFERS if any(b.endswith(end) for b in buffers)]
    return _searched(patterns, names)


def dispensable(model: Any, old_names: list[str], new_names: Collection[str]) -> set[str]:
    """Of an old checkpoint's names, those that `from_pretrained` ignores, or reads as one of the new ones."""
    if not is_transformers(model):
        today = diffusers.with_todays_names(model, {n: n for n in old_names}) if diffusers.is_diffusers(model) else {}
        return {old for name, old in today.items() if name != old and name in new_names}
    absent = [name for name in old_names if name not in new_names]
    modern = {re.sub(r"(LayerNorm\.)(gamma|beta)$", lambda m: m[1] + _LEGACY_NORM[m[2]], name): name for name in absent}
    resolved = resolve_prefixes(modern, new_names, base_prefix(model))
    renamed = {old for name, old in modern.items() if resolved.get(name, name) in new_names}
    return renamed | may_be_unexpected(model, absent) | never_saved(model)


def _searched(patterns: list[str], names: Iterable[str]) -> set[str]:
    return {name for name in names if any(re.search(pattern, name) for pattern in patterns)}


def never_saved(model: Any) -> set[str]:
    return set(_names(model, "_keys_to_ignore_on_save"))


def tie_aliases(model: Any, names: Iterable[str]) -> set[str]:
    """The names that transformers ties to others, and so leaves out of a file."""
    if not is_transformers(model) or hasattr(model, "all_tied_weights_keys"):
        return set(_names(model, "all_tied_weights_keys")).intersection(names)
    from transformers.modeling_utils import _get_tied_weight_keys

    return _searched(_get_tied_weight_keys(model), names)  # Before 5.0 they were patterns.


def tied_again(model: Any, state: Mapping[str, Any]) -> set[str]:
    """The names to which `from_pretrained`, going by the config as it is now, gives the value that they have."""
    if not hasattr(model, "get_expanded_tied_weights_keys"):
        return tie_aliases(model, state)
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    return {alias for alias in tie_aliases(model, state) if state.get(ties.get(alias)) is state[alias]}


def without_quantization(config: Any) -> Any:
    config = copy.deepcopy(config)
    for part in configs(config):
        vars(part).pop(QUANTIZATION_KEY, None)
    return config


def side_files(model: Any, dtype: str | None, untied: bool, is_quantized: bool) -> dict[str, bytes]:
    """The files that `save_pretrained` puts beside the weights, stating the dtype that is written."""
    if not is_transformers(model):
        return diffusers.side_files(model) if diffusers.is_diffusers(model) else {}
    # A model that was built from a quantized checkpoint's config still has its claim.
    is_quantized = is_quantized or getattr(model, "is_quantized", False)
    config = copy.deepcopy(model.config) if is_quantized else without_quantization(model.config)
    config.architectures = [own_class(model).__name__]
    for part in configs(config):
        key = "dtype" if hasattr(part, "dtype") else "torch_dtype"  # The second, before 4.56.
        if dtype and (part is config or getattr(part, key)):
            setattr(part, key, dtype)
        if untied and getattr(part, "tie_word_embeddings", False):
            part.tie_word_embeddings = False
    with tempfile.TemporaryDirectory() as folder:
        if getattr(model, "_auto_class", None):
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate() and getattr(model, "generation_config", None) is not None:
            model.generation_config.save_pretrained(folder)
        return read_files(folder)


def files_of(processor: Any) -> dict[str, bytes]:
    if not hasattr(processor, "save_pretrained"):
        raise TypeError(f"processor must be a tokenizer or a processor of transformers, not {type(processor).__name__}")
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        return read_files(folder)


def read_files(folder: str) -> dict[str, bytes]:
    paths = sorted(filter(Path.is_file, Path(folder).rglob("*")))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def configs(config: Any) -> Iterator[Any]:
    yield config
    for name in getattr(config, "sub_configs", ()):
        if (part := getattr(config, name, None)) is not None:
            yield from configs(part)
