"""The Hugging Face folder layout: which file a reader starts from, and what an index or a config says."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Container
from pathlib import Path, PurePosixPath
from typing import Any

from zeroload.core.dtypes import FLOATS
from zeroload.core.errors import CheckpointError, shorten
from zeroload.storage.local import File, SourceError

INDEX_SUFFIX = ".index.json"
WEIGHTS_NAME = {"safetensors": "model.safetensors", "torch": "pytorch_model.bin"}
# In the order in which transformers looks: the first that exists hides the others.
ENTRY_POINTS = tuple(name + suffix for name in WEIGHTS_NAME.values() for suffix in ("", INDEX_SUFFIX))
# PEFT's, in its order. An adapter is never sharded.
ADAPTER_NAME = {"safetensors": "adapter_model.safetensors", "torch": "adapter_model.bin"}
ADAPTER_POINTS = tuple(ADAPTER_NAME.values())
ALL_POINTS = ENTRY_POINTS + ADAPTER_POINTS
WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_SUFFIX_FORMATS = {".safetensors": "safetensors", ".bin": "torch", ".pt": "torch", ".pth": "torch"}
CONFIG_NAME = "config.json"
ADAPTER_CONFIG_NAME = "adapter_config.json"
TRAINER_STATE_NAME = "trainer_state.json"
STATE_PREFIX = "training-state-"
DRAFT_PREFIX = ".zeroload-draft-"
TAG_MARKER = ".zeroload-tag"
SHARD = re.compile(r"(interim-[0-9a-f]+-)?(model-\d{5,}-of-\d{5,}\.safetensors|pytorch_model-\d{5,}-of-\d{5,}\.bin)")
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
# A million names of 64 characters, with their shards.
_JSON_BYTES = 128 << 20
# A value takes up to 80 bytes in memory and as few as 3 in the text. A tensor's entry in a header has about 10.
_JSON_VALUES = 10_000_000
_ANY_SHARD = re.compile(r"-\d+-of-\d+\.")
# What transformers' Trainer keeps beside the weights.
_NOT_WEIGHTS = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.(bin|pt|pth)")
_CONTROL = re.compile("[\x00-\x1f\ud800-\udfff]")


def format_of(destination: Path) -> str | None:
    """The format of a destination that is one file. Any other is a folder."""
    return _SUFFIX_FORMATS.get(destination.suffix.lower())


def shard_name(format: str, number: int, count: int) -> str:
    stem, suffix = WEIGHTS_NAME[format].split(".")
    return f"{stem}-{number:05d}-of-{count:05d}.{suffix}"


def is_weights_or_state(name: str) -> bool:
    """Whether it is one of the names that a save of a folder gives to its tensors' files and their index."""
    return name in ALL_POINTS or name.startswith(STATE_PREFIX) or bool(SHARD.fullmatch(name))


def entry_point(folder: Path, names: Container[str]) -> str | None:
    """The file that transformers would start from, in a folder that holds `names`."""
    usual = (name for name in ALL_POINTS if name in names)
    return named_by_config(folder, names) or next(usual, None)


def only_checkpoint(label: str, names: Collection[str]) -> str | None:
    """In a folder with no usual entry point, its one index or else its one weights file. None if it has neither."""
    names = sorted(name for name in names if not name.startswith(".") and not _NOT_WEIGHTS.fullmatch(name))
    weights = [name for name in names if name.endswith(WEIGHTS_SUFFIXES)]
    found = [name for name in names if name.endswith(INDEX_SUFFIX)]
    if not found and (shards := [name for name in weights if _ANY_SHARD.search(name)]):
        raise CheckpointError(f"{label} holds shards ({shorten(shards)}) but not their index. Copy or download it too.")
    found = found or weights
    if len(found) > 1:
        raise SourceError(f"{label} holds several checkpoints: {shorten(found)}. Pass the path of one.")
    return found[0] if found else None


def named_by_config(folder: Path, names: Container[str]) -> str | None:
    """The weights file that the config names, if it does. That one hides every other."""
    name = read_config(folder).get("transformers_weights") if CONFIG_NAME in names else None
    return name if stays_inside(name) else None


def read_config(folder: Path) -> dict[str, Any]:
    """A folder's config, or nothing if it has no usable one: the weights don't depend on it."""
    try:
        config = read_json(File(folder / CONFIG_NAME), unique=False)
    except CheckpointError:
        return {}
    return config if isinstance(config, dict) else {}


def with_dtype(config: Any, dtype: str | None) -> Any:
    """The config with every dtype that it and its sub-configs state changed to `dtype`, or with None, left out."""
    if not isinstance(config, dict):
        return config
    result = {key: value if key == "quantization_config" else with_dtype(value, dtype) for key, value in config.items()}
    for key in DTYPE_KEYS:
        if isinstance(result.get(key), str) and result[key] in FLOATS:
            result[key] = dtype
            if dtype is None:
                del result[key]
    return result


def read_json(file: File, unique: bool = True) -> Any:
    if file.size > _JSON_BYTES:
        raise CheckpointError(f"{file.path} has {file.size:,} bytes, over the limit of {_JSON_BYTES:,} for JSON.")
    try:
        return parse_json(file.read(0, file.size), unique)
    except ValueError as error:
        raise CheckpointError(f"{file.path} is not valid JSON ({error}). Copy or download it again.") from error


def parse_json(text: bytes, unique: bool = True) -> Any:
    """Parse JSON in any Unicode encoding, in bounded memory. With `unique`, a repeated key is a `ValueError` too."""
    if len(text) > _JSON_VALUES and sum(map(text.count, (b",", b"[", b"{"))) > _JSON_VALUES:
        raise ValueError(f"it is over the limit of {_JSON_VALUES:,} values")
    try:
        return json.loads(text, object_pairs_hook=_unique if unique else None)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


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


def stays_inside(name: object) -> bool:
    """Whether a name from a file is a path below its folder. Links are followed later, as the Hub cache needs."""
    if not isinstance(name, str) or _CONTROL.search(name):
        return False
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError("a name appears twice")
    return result
