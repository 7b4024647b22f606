"""A PEFT model under three sets of names: its own, its base model's, and those of an adapter's file."""

from __future__ import annotations

import copy
import functools
import sys
import tempfile
import warnings
from collections.abc import Collection, Mapping
from typing import Any, Literal

from zeroload.core.errors import UnsupportedError
from zeroload.core.patching import replaced
from zeroload.core.runs import Placement
from zeroload.models import wrappers
from zeroload.models.deepspeed.partitions import is_partitioned
from zeroload.models.hooks import computed
from zeroload.models.model import LiveModel
from zeroload.models.transformers import adapter_configs
from zeroload.models.transformers.models import is_transformers, read_files
from zeroload.models.transformers.tracing import Traced
from zeroload.transfer.execute import Executor
from zeroload.transfer.tensors import Elsewhere, Tensor

FILE_PREFIX = "base_model.model."
# A key in a config's `auto_mapping`, the one place where PEFT keeps what it doesn't know. So a model that PEFT has
# loaded still tells which of its frozen weights came with the adapter.
_BEYOND = "base_weights"
FROM_ADAPTER = "_zeroload_from_adapter"
"""Marks a base weight, or a `modules_to_save` copy, whose values came from an adapter's file."""


def has_adapters(module: Any) -> bool:
    """Whether it is a `PeftModel`, or a transformers model with adapters of its own."""
    peft = sys.modules.get("peft")
    if peft is None:
        return False
    return isinstance(module, peft.PeftModel) or (is_transformers(module) and bool(vars(module).get("peft_config")))


def configs(module: Any) -> dict[str, Any]:
    """Each adapter's config, by name."""
    return module.peft_config if has_adapters(module) else {}


def base_of(module: Any) -> Any:
    return module.get_base_model() if has_adapters(module) and not is_transformers(module) else module


def active_adapters(module: Any) -> list[str]:
    return list(module.active_adapters() if callable(module.active_adapters) else module.active_adapters)


def chosen(module: Any, adapter: str | None) -> list[str]:
    """The adapters that a call is about: `adapter`, or the active ones. An ordinary model has none."""
    if not has_adapters(module):
        if adapter is not None:
            raise ValueError(f"adapter={adapter!r} is for PEFT models, and this is a {type(module).__name__}")
        return []
    if adapter is None:
        # The transformers model inside a PeftModel has its configs, but doesn't know which are active.
        knows = not is_transformers(module) or getattr(module, "_hf_peft_config_loaded", False)
        return active_adapters(module) if knows else list(module.peft_config)
    if adapter not in module.peft_config:
        raise ValueError(f"The model has no adapter {adapter!r}. It has {', '.join(map(repr, module.peft_config))}.")
    return [adapter]


def only(adapters: list[str]) -> str:
    if len(adapters) != 1:
        raise ValueError(f"A file holds one adapter, and the model has {adapters} active. Pick one with adapter=.")
    return adapters[0]


def base_names(model: LiveModel, adapters: list[str]) -> dict[str, list[str]]:
    """Each name of the base model, with what it is called now. The adapters' `modules_to_save` copies come last."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    base = base_of(model.module)
    root = next(prefix for prefix, module in model.modules.items() if module is base)
    # Each module's prefix in the base model, and whether it is in a copy. Parents come before their children.
    prefixes = {root: ("", False)}
    for prefix in model.modules:
        above, _, child = prefix[:-1].rpartition(".")
        above = above and f"{above}."
        if prefix == root or above not in prefixes:
            continue
        plain, in_copy = prefixes[above]
        if not isinstance(model.modules[above], BaseTunerLayer | AuxiliaryTrainingWrapper):
            prefixes[prefix] = (f"{plain}{child}.", in_copy)
        elif child in ("base_layer", "original_module", "token_adapter"):
            prefixes[prefix] = (plain, in_copy)
        elif child == "modules_to_save":
            prefixes.update({f"{prefix}{adapter}.": (plain, True) for adapter in adapters})
    names: dict[str, list[str]] = {}
    for copies in (False, True):
        for name in [*model.by_name, *model.with_extra_state("get_extra_state")]:
            leaf = name.rpartition(".")[2]
            if (found := prefixes.get(name.removesuffix(leaf))) and found[1] is copies:
                names.setdefault(found[0] + leaf, []).append(name)
    return names


def base_change(module: Any, adapter: str) -> str | None:
    return adapter_configs.base_change(vars(module.peft_config[adapter]))


def changed_base(model: LiveModel) -> set[str]:
    """The base weights that an adapter, active or not, changed when it was made."""
    return weights_under(model, [name for name in configs(model.module) if base_change(model.module, name)])


def weights_under(model: LiveModel, adapters: list[str]) -> set[str]:
    """The weights of the linear layers that have one of these LoRA adapters."""
    layers = (p for p, layer in model.modules.items() if any(a in getattr(layer, "lora_A", ()) for a in adapters))
    return {f"{prefix}base_layer.weight" for prefix in layers}.intersection(model.by_name)


def name_in_file(model: LiveModel, name: str, adapter: str) -> str:
    """What a tensor of the base is called in a `PeftModel` that has only this adapter."""
    kept, prefix = [], ""
    for part in name.split("."):
        above: Any = model.modules.get(prefix)
        if part == "base_layer" and hasattr(above, "_all_available_adapter_names"):
            is_there = adapter in above._all_available_adapter_names()
        else:
            is_there = part != "original_module" or adapter in getattr(above, "modules_to_save", [adapter])
        kept += [part] * is_there
        prefix += f"{part}."
    return FILE_PREFIX * is_transformers(model.module) + ".".join(kept)


def beyond_adapter(model: LiveModel, adapter: str, resumable: bool) -> dict[str, str]:
    """What else sets the model apart from its base, each with its name in the adapter's file, where PEFT finds it."""
    all_adapters, base = configs(model.module), base_of(model.module)
    originals = {now[0] for now in base_names(model, []).values()}
    # PEFT repeats only this adapter's own change.
    unrepeated = [
        name
        for name in all_adapters
        if (way := base_change(model.module, name)) and not (name == adapter and adapter_configs.is_repeatable(way))
    ]
    listed = set((all_adapters[adapter].auto_mapping or {}).get(_BEYOND, ()))
    changed = weights_under(model, unrepeated)
    changed.update(name for name in (originals if listed else ()) if name_in_file(model, name, adapter) in listed)

    def may_differ(name: str) -> bool:
        tensor = model.by_name.get(name)
        if tensor is None:
            return resumable
        if tensor.is_parameter:
            return not tensor.is_frozen or name in changed or FROM_ADAPTER in vars(tensor.tensor)
        owner = model.modules.get(name.removesuffix(name.rpartition(".")[2]))
        if getattr(base, "is_quantized", False):  # Some quantizers keep all the weights in buffers.
            return getattr(owner, "track_running_stats", False)
        # Those of transformers' own modules are constants, and inference engines refuse an adapter that has them.
        return resumable or not wrappers.own_class(owner).__module__.startswith("transformers.")

    found = {}
    for name in [*model.by_name, *model.with_extra_state("get_extra_state")]:
        owners = set() if name in originals else all_adapters.keys() & name.split(".")
        if not owners and may_differ(name):
            found[name] = name_in_file(model, name, adapter) if name in originals else name
        # A run has its other adapters too. Even a frozen one may have changed, as a reference that follows the policy.
        elif owners and resumable and (adapter not in owners or may_differ(name)):
            found[name] = name
    return found


def adapter_state(model: LiveModel, executor: Executor, state: Mapping[str, Any], adapter: str) -> dict[str, Tensor]:
    """Collective. What PEFT would write for the adapter, from the model's state dict of sources."""
    pick = functools.partial(_picked, model, state, adapter, executor.everyone)
    # To see whether embeddings were resized, PEFT may ask the Hub, which one rank does for all.
    with_embeddings = executor.group.rank == 0 and len(pick("auto")) > len(pick(False))
    picked = pick(executor.group.share("choosing the adapter's tensors", with_embeddings))
    # PEFT's loader knows no aliases, so each name is written out.
    firsts = {id(source): name for name, source in picked.items()}
    return {name: source if firsts[id(source)] == name else copy.copy(source) for name, source in picked.items()}


def file_names(model: LiveModel, adapter: str, with_embeddings: bool) -> dict[str, str]:
    """The model's name for each name in the adapter's file. It is empty where the file holds something computed."""
    if encodes_prompt(configs(model.module)[adapter]):
        return {"prompt_embeddings": ""}
    state = {
        name: Tensor.of(t.shape, Elsewhere(t.shape, t.dtype), Placement.on(0)) for name, t in model.by_name.items()
    }
    names = {id(source): name for name, source in state.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about saving.
        picked = _picked(model, state, adapter, Placement.on(0), with_embeddings)
    return {stored: names.get(id(source), "") for stored, source in picked.items()}


def _picked(
    model: LiveModel, state: Mapping[str, Any], adapter: str, everyone: Placement, embeddings: bool | Literal["auto"]
) -> dict[str, Tensor]:
    from peft import get_peft_model_state_dict

    module, config = model.module, configs(model.module)[adapter]
    if encodes_prompt(config):
        raise UnsupportedError(
            f"The file of this {config.peft_type.value} adapter holds the output of its encoder, which zeroload can't "
            "compute. Call the model's own save_pretrained on every rank, inside deepspeed.zero.GatheredParameters."
        )
    traced = {name: Traced(value, everyone) for name, value in state.items() if isinstance(value, Tensor)}
    # In training mode PEFT would look up every row of a prompt's table, with a forward pass.
    inference = replaced(config, "inference_mode", config.inference_mode or config.is_prompt_learning)
    with inference, wrappers.removed(model.modules.values()):
        picked = get_peft_model_state_dict(module, traced, adapter, save_embedding_layers=embeddings)
    own = {id(model.by_name[name].tensor): value.source for name, value in traced.items() if name in model.by_name}

    def source(name: str, value: Any) -> Tensor:
        if isinstance(value, Traced):
            return value.source
        if id(value) not in own and (is_partitioned(value) or model.is_shadow):
            raise UnsupportedError(
                f"PEFT takes {name} from outside the model's state dict, where zeroload can't see it."
            )
        return own.get(id(value)) or computed(value)

    prefix = FILE_PREFIX if is_transformers(module) else ""
    return {prefix + name: source(name, value) for name, value in picked.items()}


def encodes_prompt(config: Any) -> bool:
    """Whether the adapter's file holds the output of a network, and not a table."""
    is_table = config.peft_type.value in ("PROMPT_TUNING", "PREFIX_TUNING")
    is_table = is_table and not getattr(config, "prefix_projection", False)
    return config.is_prompt_learning and not config.inference_mode and not is_table


def side_files(model: LiveModel, adapter: str, beyond: Collection[str]) -> dict[str, bytes]:
    """`beyond` are the names in the adapter's file that PEFT itself would not have put there."""
    config, base = copy.deepcopy(configs(model.module)[adapter]), base_of(model.module)
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    has_base = all(name_in_file(model, name, adapter) in beyond for name in weights_under(model, [adapter]))
    if has_base and not adapter_configs.is_repeatable(base_change(model.module, adapter)):
        config.init_lora_weights = True  # Else PEFT would want the data that it was started with.
    kind = wrappers.own_class(base)
    auto_mapping: dict[str, Any] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    auto_mapping = ({} if config.task_type else auto_mapping) | ({_BEYOND: sorted(beyond)} if beyond else {})
    config.auto_mapping = auto_mapping or None
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return read_files(folder)
