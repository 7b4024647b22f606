"""The files that `convert` carries along with the weights: configs, tokenizers, and a Trainer's own."""

from __future__ import annotations

import fnmatch
import json
from pathlib import Path
from typing import Any

from zeroload.core.errors import UnsupportedError, shorten
from zeroload.formats import tags
from zeroload.storage import folder as folders
from zeroload.storage.local import File, is_file, list_folder

# What a Trainer needs to go on, besides the weights and the optimizer's state.
_TRAINER_FILES = (
    folders.TRAINER_STATE_NAME,
    "data_position.json",
    "training_args.bin",
    "scheduler.pt",
    "scaler.pt",
    "rng_state*.pth",
)


def collect(config_dirs: list[Path], dtype: str | None, is_adapter: bool, resumable: bool) -> dict[str, bytes]:
    """From the source's folders, of which later ones win. The config states `dtype`."""
    paths = {name: home / name for home in config_dirs for name in sorted(list_folder(home)) if is_file(home / name)}
    # With the other's config, readers would look for the other's weights too.
    paths.pop(folders.CONFIG_NAME if is_adapter else folders.ADAPTER_CONFIG_NAME, None)
    patterns, found = list(folders.SIDE_FILES), {}
    if resumable and folders.TRAINER_STATE_NAME in paths:
        _require_one_model(paths[folders.TRAINER_STATE_NAME].parent)
        patterns += _TRAINER_FILES
    if folders.CONFIG_NAME in paths:
        config = folders.read_json(File(paths[folders.CONFIG_NAME]), unique=False)
        if isinstance(config, dict):
            found[folders.CONFIG_NAME] = _restated(config, dtype)
            if "auto_map" in config:  # The model's own code, which is copied and never run.
                patterns.append("*.py")
    for name, path in paths.items():
        if name not in found and name != "zero_to_fp32.py" and any(fnmatch.fnmatchcase(name, p) for p in patterns):
            file = File(path)
            found[name] = file.read(0, file.size)
    return found


def _require_one_model(folder: Path) -> None:
    if others := set(tags.list_tags(folder)) - {tags.latest(folder, list_folder(folder))}:
        raise UnsupportedError(
            f"The Trainer needs the weights in {shorten(sorted(others))} too, to resume from {folder}, and convert "
            "writes one set. Resume from that folder itself, or convert without resumable."
        )


def _restated(config: dict[str, Any], dtype: str | None) -> bytes:
    config.pop("transformers_weights", None)  # It names the source's file.
    if dtype:
        config = folders.with_dtype(config, dtype)
        if not any(config.get(key) == dtype for key in folders.DTYPE_KEYS):
            config["dtype"] = dtype
    return json.dumps(config, indent=2).encode() + b"\n"
