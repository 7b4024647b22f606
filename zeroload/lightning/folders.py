"""Lightning's own state in a checkpoint's folder, where it is the `client_state` of DeepSpeed's save or of ours."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from zeroload.core.errors import CheckpointNotFoundError, UnsupportedError, shorten
from zeroload.formats import plain, tags
from zeroload.formats.deepspeed.training import ENGINE_KEYS
from zeroload.formats.torch import torch_file
from zeroload.ops.open import open as open_checkpoint
from zeroload.storage.fs import Files, list_folder
from zeroload.transfer.memory import as_tensor

TAG = "zeroload"
"""Lightning's own is "checkpoint". A folder may come to hold both, and then `latest` names the newer."""
# The constructors' arguments. A Trainer doesn't read them, since its module has been built.
_HYPERPARAMETERS = {"hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type"}


def own_state(folder: Path, weights_only: bool, needs_hyperparameters: bool = False) -> dict[str, Any]:
    tag = tags.latest(folder, list_folder(folder)) or ""
    if tag == TAG:
        with open_checkpoint(folder) as opened:
            if training := opened._catalog.training:
                return plain.thaw(training().record.client_states[0], as_tensor)
    path = min((folder / tag).glob("*model_states.pt"), default=None)
    if path is None:
        raise CheckpointNotFoundError(f"{folder} is not a checkpoint of Lightning's DeepSpeedStrategy.")
    if not weights_only:
        tree = torch.load(path, "cpu", mmap=True, weights_only=False)
        return {key: value for key, value in tree.items() if key not in ENGINE_KEYS}
    state, lost, files = {}, [], Files()
    try:
        for key, value in torch_file.parse(files.open(path)).tree.items():
            try:
                if key not in ENGINE_KEYS:
                    state[key] = plain.thaw(plain.freeze(value, torch_file.as_stored, instances=True), as_tensor)
            except plain.NotPlain as error:
                lost += [f"{key!r} {error}"] if needs_hyperparameters or key not in _HYPERPARAMETERS else []
    finally:
        files.close()
    if lost:
        where = "load_from_checkpoint" if needs_hyperparameters else "the strategy"
        raise UnsupportedError(
            f"In {path}, {shorten(lost, '; ')}. If you trust the checkpoint, pass weights_only=False to {where}."
        )
    return state
