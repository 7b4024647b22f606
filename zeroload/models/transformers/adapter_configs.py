"""What an adapter's config says about its weights: what they mean, and which base they go with."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from zeroload.core.catalog import Location
from zeroload.core.errors import CheckpointError, MismatchError
from zeroload.formats.base import read_json
from zeroload.formats.folder import ADAPTER_CONFIG_NAME
from zeroload.ranks.group import RankGroup
from zeroload.storage import fs
from zeroload.storage.fs import is_file

Settings = Mapping[str, Any]

# Every other setting counts, so that one which a later PEFT adds is compared too.
_NO_MEANING = re.compile(
    # Where it came from, and how it is run.
    "task_type|auto_mapping|peft_version|base_model_name_or_path|revision|inference_mode|runtime_.*|progressbar"
    "|megatron_.*|tokenizer_.*|fan_in_fan_out"
    # Which tensors there are. Their names show that.
    "|target_modules|target_parameters|exclude_modules|modules_to_save|layers_to_transform|layers_pattern|bias"
    # How it was started and trained.
    "|init_.*|d_initial|prompt_tuning_init.*|(loftq|eva|corda|astra|lora_ga|velora)_config|.*dropout.*"
    "|tinit|tfinal|deltaT|beta[12]|total_step|orth_reg_weight|final_warmup|mask_interval|auxiliary_loss_weight"
)
# LoRA's ways to start that take something out of the base's weights. The first kind always takes the same.
_REPEATABLE = ("pissa", "olora", "loftq", "kasa")
_BY_CHANCE_OR_DATA = ("pissa_niter", "corda", "astra", "lora_ga")
# MiSS names its variants in `init_weights`.
_VARIANTS = ("bat", "mini")


def settings_of(config: Any) -> dict[str, Any]:
    """As its file would have them."""
    return json.loads(json.dumps(config.to_dict(), default=lambda one: sorted(one) if type(one) is set else str(one)))


def read(group: RankGroup, config_dirs: Sequence[Location]) -> dict[str, Settings]:
    """Collective. The configs in these folders, by path. One of the ranks that have the source reads them."""
    reader = group.rendezvous("finding the adapter's config", bool(config_dirs), lambda has: has.index(max(has)))
    paths = [home / ADAPTER_CONFIG_NAME for home in config_dirs] if group.rank == reader else []
    found = {str(path): read_json(fs.open(path), unique=False) for path in paths if is_file(path)}
    if damaged := [path for path, settings in found.items() if not isinstance(settings, dict)]:
        raise CheckpointError(f"{damaged[0]} is not an adapter's config. Copy or download it again.")
    return group.share("reading the adapter's config", found, reader)


def base_change(settings: Settings) -> str | None:
    """The way of starting by which this adapter changed the base's weights, if it did."""
    way = "kasa" if settings.get("kasa_config") else str(settings.get("init_lora_weights")).lower()
    return way if way.startswith(_REPEATABLE + _BY_CHANCE_OR_DATA) else None


def is_repeatable(way: str | None) -> bool:
    """Whether PEFT makes the same change again when it builds the adapter from its config."""
    return way is None or way in _REPEATABLE


def require_same_meaning(saved: Settings, where: str, config: Any, adapter: str, brings_base: bool) -> None:
    """`brings_base` says whether the source has the base weights that the adapter lies on."""
    live = settings_of(config)
    # A file from before a setting existed means its default.
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    defaults = {key: None if value is dataclasses.MISSING else value for key, value in defaults.items()}
    saved = defaults | {"peft_type": live["peft_type"]} | dict(saved)

    def meaning(key: str, value: Any) -> Any:
        if key == "init_weights":
            return value if value in _VARIANTS else None
        if key == "feedforward_modules" and isinstance(value, list):  # A set, written in any order.
            return sorted(map(str, value))
        return None if _NO_MEANING.fullmatch(key) else value or None

    keys = [key for key in live if key in defaults and meaning(key, saved[key]) != meaning(key, live[key])]
    # PEFT never writes null there, so with it the user vouches for the base.
    checks_base = not brings_base and saved.get("init_lora_weights") is not None and "init_lora_weights" in live
    if checks_base and base_change(saved) != base_change(live):
        keys.append("init_lora_weights")
    if keys:
        keys = ["peft_type"] if "peft_type" in keys else keys
        theirs, ours = (", ".join(f"{key}={settings[key]!r}" for key in keys) for settings in (saved, live))
        raise MismatchError(
            f"{where} has {theirs}, and the model's adapter {adapter!r} has {ours}, so the same weights would give "
            "another model. Build the adapter from that config. The model is unchanged."
        )
    if checks_base and not is_repeatable(way := base_change(saved)):
        raise MismatchError(
            f"{where} has init_lora_weights={way!r}, which changes the base differently each time, and the adapter's "
            "file lacks the changed weights. If this model was built with the same seed and data, use a "
            "copy of that folder, with init_lora_weights set to null. The model is unchanged."
        )
