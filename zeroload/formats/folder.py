"""The Hugging Face folder layout: which file a reader starts from, and the index, configs and tokenizer beside it."""

from __future__ import annotations

import fnmatch
import json
import re
from collections.abc import Collection, Container
from typing import Any

from zeroload.core.catalog import Location
from zeroload.core.dtypes import FLOATS
from zeroload.core.errors import CheckpointError, shorten
from zeroload.formats.base import read_json
from zeroload.formats.table import FORMATS
from zeroload.storage import fs
from zeroload.storage.base import File, SourceError, likely_names, stays_inside
from zeroload.storage.fs import is_file, list_folder

INDEX_SUFFIX = ".index.json"
ADAPTER_STEM, DIFFUSERS_STEM = "adapter_model", "diffusion_pytorch_model"
# In the order in which transformers looks, and then diffusers: the first that exists hides the others.
ENTRY_POINTS = (
    *(one.stem + one.suffixes[0] + index for one in FORMATS.values() for index in ("", INDEX_SUFFIX)),
    *(DIFFUSERS_STEM + one.suffixes[0] + index for one in FORMATS.values() for index in (INDEX_SUFFIX, "")),
)
# PEFT's, in its order. An adapter is never sharded.
ADAPTER_NAME = {name: ADAPTER_STEM + one.suffixes[0] for name, one in FORMATS.items()}
ADAPTER_POINTS = tuple(ADAPTER_NAME.values())
ALL_POINTS = ENTRY_POINTS + ADAPTER_POINTS
WEIGHTS_SUFFIXES = (*(suffix for one in FORMATS.values() for suffix in one.suffixes), ".ckpt")
CONFIG_NAME = "config.json"
ADAPTER_CONFIG_NAME = "adapter_config.json"
TRAINER_STATE_NAME = "trainer_state.json"
STATE_PREFIX = "training-state-"
TAG_MARKER = ".zeroload-tag"
_SHARDS = (rf"({one.stem}|{DIFFUSERS_STEM})-\d{{5,}}-of-\d{{5,}}\{one.suffixes[0]}" for one in FORMATS.values())
SHARD = re.compile(f"(interim-[0-9a-f]+-)?({'|'.join(_SHARDS)})")
_STATE = re.compile(STATE_PREFIX + "[0-9a-f]{12}(/.*)?")
QUANTIZATION_KEY = "quantization_config"
DTYPE_KEYS = ("dtype", "torch_dtype")  # The second, before transformers 4.56.
# What goes along with a model's weights, as glob patterns.
SIDE_FILES = (
    CONFIG_NAME,
    ADAPTER_CONFIG_NAME,
    "generation_config.json",
    "*processor_config.json",
    "tokenizer*.json",
    "tokenizer.model*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "spm.model",
    "sentencepiece*.model",
    "*.tiktoken",
    "chat_template.*",
)
_ANY_SHARD = re.compile(r"-\d+-of-\d+\.")
_ANY_INDEX = re.compile(r"\.index(\.[^.]+)?\.json$")
_TEMPLATES = "additional_chat_templates"
_DIFFUSERS_KEY = "_diffusers_version"
# What transformers' Trainer keeps beside the weights.
_NOT_WEIGHTS = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.(bin|pt|pth)")
# What a Trainer needs to go on, besides the weights and the optimizer's state.
_TRAINER_FILES = (
    TRAINER_STATE_NAME,
    "data_position.json",
    "training_args.bin",
    "scheduler.pt",
    "scaler.pt",
    "rng_state*.pth",
)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "chat_template.jinja")
likely_names[:] = [
    (*ALL_POINTS, "latest", "state.json"),
    (*(name for name in SIDE_FILES if "*" not in name), *_TOKENIZER_FILES, "preprocessor_config.json"),
]


def is_weights_or_state(name: str) -> bool:
    """Whether it is one of the names that a save of a folder gives to its tensors' files and their index."""
    return name in ALL_POINTS or bool(_STATE.fullmatch(name) or SHARD.fullmatch(name))


def are_diffusers(names: Collection[str]) -> bool:
    return any(name.startswith(DIFFUSERS_STEM) for name in names)


def index_that_hides(name: str) -> str | None:
    """diffusers prefers an index to the file of the same variant."""
    match = re.fullmatch(rf"{DIFFUSERS_STEM}(\.[^.]+)?(\.[^.]+)", name)
    return match and f"{DIFFUSERS_STEM}{match[2]}.index{match[1] or ''}.json"


def entry_point(folder: Location, names: Container[str]) -> str | None:
    """The file that transformers would start from, in a folder that holds `names`."""
    usual = (name for name in ALL_POINTS if name in names)
    return named_by_config(folder, names) or next(usual, None)


def only_checkpoint(label: str, names: Collection[str]) -> str | None:
    """In a folder with no usual entry point, its one index or else its one weights file. None if it has neither."""
    names = sorted(name for name in names if not name.startswith(".") and not _NOT_WEIGHTS.fullmatch(name))
    weights = [name for name in names if name.endswith(WEIGHTS_SUFFIXES)]
    found = [*filter(_ANY_INDEX.search, names)]
    if not found and (shards := [name for name in weights if _ANY_SHARD.search(name)]):
        raise CheckpointError(f"{label} holds shards ({shorten(shards)}) but not their index. Copy or download it too.")
    found = found or weights
    if len(found) > 1:
        raise SourceError(f"{label} holds several checkpoints: {shorten(found)}. Pass the path of one.")
    return found[0] if found else None


def variant_point(label: str, names: Collection[str], variant: str) -> str:
    """The entry point of a variant, such as model.fp16.safetensors or model.safetensors.index.fp16.json."""
    found: dict[str, str] = {}
    for stem, suffix in (point.rsplit(".", 1) for point in ALL_POINTS):
        for match in filter(None, (re.fullmatch(rf"{re.escape(stem)}\.([^.]+)\.{suffix}", name) for name in names)):
            if not _ANY_SHARD.search(match[0]):
                found.setdefault(match[1], match[0])
    if variant not in found:
        has = f"It has {shorten(sorted(found))}" if found else "Leave variant= out"
        raise SourceError(f"{label} has no variant {variant!r}. {has}.")
    return found[variant]


def config_in(config_dirs: list[Location]) -> dict[str, Any]:
    """That of the last folder which has one."""
    return next((read_config(home) for home in reversed(config_dirs) if is_file(home / CONFIG_NAME)), {})


def stem_for(config_dirs: list[Location]) -> str | None:
    """That of the library which wrote the config, if it has one of its own."""
    return DIFFUSERS_STEM if _DIFFUSERS_KEY in config_in(config_dirs) else None


def named_by_config(folder: Location, names: Container[str]) -> str | None:
    """The weights file that the config names, if it does. That one hides every other."""
    name = read_config(folder).get("transformers_weights") if CONFIG_NAME in names else None
    return name if stays_inside(name) else None


def stated_dtype(config: dict[str, Any]) -> object:
    return next((config[key] for key in DTYPE_KEYS if config.get(key)), None)


def read_config(folder: Location) -> dict[str, Any]:
    return _read_if_usable(folder / CONFIG_NAME)


def read_adapter_config(folder: Location) -> dict[str, Any]:
    return _read_if_usable(folder / ADAPTER_CONFIG_NAME)


def read_trainer_state(folder: Location) -> dict[str, Any]:
    return _read_if_usable(folder / TRAINER_STATE_NAME)


def _read_if_usable(path: Location) -> dict[str, Any]:
    """Else nothing: the weights don't depend on it."""
    try:
        config = read_json(fs.open(path), unique=False)
    except CheckpointError:
        return {}
    return config if isinstance(config, dict) else {}


def with_dtype(config: Any, dtype: str | None) -> Any:
    """The config with every dtype that it and its sub-configs state changed to `dtype`, or with None, left out."""
    if not isinstance(config, dict):
        return config
    result = {key: value if key == QUANTIZATION_KEY else with_dtype(value, dtype) for key, value in config.items()}
    for key in DTYPE_KEYS:
        if isinstance(result.get(key), str) and result[key] in FLOATS:
            result[key] = dtype
            if dtype is None:
                del result[key]
    return result


def read_index(file: File) -> dict[str, str]:
    """The shard that holds each tensor, as a path that stays inside the index's folder."""
    index = read_json(file)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise SourceError(
            f"{file.path} is JSON, but not an index: it has no weight_map of names and files. "
            "Pass a weights file, an index or their folder."
        )
    for shard in set(weight_map.values()):
        if not stays_inside(shard.strip()):
            raise CheckpointError(
                f"{file.path} names the shard {shard!r}, which is not a file inside its folder. "
                "Put the shards beside the index, and list them by name."
            )
    return {name: shard.strip() for name, shard in weight_map.items()}


def side_files(
    config_dirs: list[Location], dtype: str | None, is_adapter: bool, resumable: bool, is_dequantized: bool
) -> dict[str, bytes]:
    """What `convert` carries along from the source's folders, of which later ones win. The config states `dtype`."""
    paths = {name: home / name for home in config_dirs for name in sorted(list_folder(home)) if is_file(home / name)}
    for home in (home / _TEMPLATES for home in config_dirs if fs.is_folder(home / _TEMPLATES)):
        paths |= {f"{_TEMPLATES}/{name}": home / name for name in sorted(list_folder(home))}
    # With the other's config, readers would look for the other's weights too.
    paths.pop(CONFIG_NAME if is_adapter else ADAPTER_CONFIG_NAME, None)
    patterns, found = [*SIDE_FILES, f"{_TEMPLATES}/*.jinja"], {}
    if resumable and TRAINER_STATE_NAME in paths:
        patterns += _TRAINER_FILES
    if CONFIG_NAME in paths:
        config = read_json(fs.open(paths[CONFIG_NAME]), unique=False)
        if isinstance(config, dict):
            for part in (config, *config.values()) if is_dequantized else ():
                if isinstance(part, dict):
                    part.pop(QUANTIZATION_KEY, None)
            found[CONFIG_NAME] = _restated(config, dtype)
            if "auto_map" in config:  # The model's own code, which is copied and never run.
                patterns.append("*.py")
    for name, path in paths.items():
        if name not in found and name != "zero_to_fp32.py" and any(fnmatch.fnmatchcase(name, p) for p in patterns):
            found[name] = fs.read_bytes(path)
    return found


def _restated(config: dict[str, Any], dtype: str | None) -> bytes:
    config.pop("transformers_weights", None)  # It names the source's file.
    if dtype and _DIFFUSERS_KEY not in config:
        config = with_dtype(config, dtype)
        if not any(config.get(key) == dtype for key in DTYPE_KEYS):
            config["dtype"] = dtype
    return json.dumps(config, indent=2).encode() + b"\n"
