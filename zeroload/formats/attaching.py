"""Joining the weights of a resumable save with the training state that they name."""

from __future__ import annotations

import functools
from pathlib import Path

from zeroload.errors import CheckpointError
from zeroload.formats import safetensors_file
from zeroload.formats.refined import refined
from zeroload.formats.stored import Contents, StoredTensor
from zeroload.formats.training import MASTERS, RECORD_NAME, VERSION, Training, decode
from zeroload.storage.local import Files, exists, is_folder


def attach(files: Files, folder: Path, contents: Contents) -> None:
    """Give the weights of a resumable save their masters, and the way to the rest of their state."""
    if not is_folder(folder):
        contents.notes.append(f"{folder} is gone, so {contents.label} has no masters and can't be resumed.")
        return
    record, listed = decode(files.open(folder / RECORD_NAME))

    def read(role: str) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for name in listed.get(role, ()):
            if not exists(folder / name):
                raise CheckpointError(
                    f"{folder / name} is missing. Copy it again, or use another tag. For the weights alone, "
                    f"use zeroload.load{f' after removing {folder}' if role == MASTERS else ''}."
                )
            tensors |= safetensors_file.read(files.open(folder / name)).tensors
        return tensors

    once = functools.cache(refined)  # Ties stay ties.
    masters = read(MASTERS)
    contents.tensors |= {name: once(t, masters[name]) for name, t in contents.tensors.items() if name in masters}
    contents.facts |= {"resumable": f"version {VERSION}", "step": record.global_steps}
    contents.training = lambda: Training(record, {role: read(role) for role in listed if role != MASTERS})
