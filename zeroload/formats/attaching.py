"""Joining the files of one save, and never of two: its shards, and the training state that its weights name."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from zeroload.core.catalog import Catalog, StoredTensor
from zeroload.core.errors import CheckpointError, shorten
from zeroload.core.training import MASTERS, Training
from zeroload.formats import safetensors_file
from zeroload.formats.refined import refined
from zeroload.formats.training import RECORD_NAME, decode
from zeroload.storage.local import Files, SourceError, exists, is_folder


def require_one_save(label: Path, parts: Sequence[Catalog]) -> None:
    """A file that another tool wrote has no identity: it is taken for an edit. Nor has one of version 1."""
    saves = {part.facts.get("save"): part.label for part in parts if "save" in part.facts or "writer" in part.facts}
    if len(saves) > 1:
        raise CheckpointError(
            f"{label} mixes the files of different saves: {shorten(saves.values(), ' and ')}. "
            "Copy one save's files again, or use another tag."
        )


def _fail(error: Exception) -> NoReturn:
    raise error


def attach(files: Files, folder: Path, catalog: Catalog) -> None:
    """Give the weights of a resumable save their masters, and the way to the rest of their state."""
    try:
        if not exists(folder / RECORD_NAME) and not is_folder(folder):
            catalog.notes.append(f"{folder} is gone, so {catalog.label} has no masters and can't be resumed.")
            return
        record, listed = decode(files.open(folder / RECORD_NAME))
    except SourceError as error:
        if not getattr(error.__cause__, "is_denial", False):
            raise
        catalog.notes.append(f"{catalog.label} comes without its masters, as from a link signed for it alone: {error}")
        catalog.training = functools.partial(_fail, error)
        return

    recorded = {"save": record.save} if record.save else {"writer": "zeroload"}
    require_one_save(folder.parent, [catalog, Catalog(str(folder / RECORD_NAME), facts=recorded)])

    def read(role: str) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for name in listed.get(role, ()):
            if not exists(folder / name):
                raise CheckpointError(
                    f"{folder / name} is missing. Copy it again, or use another tag. For the weights alone, "
                    f"use zeroload.load{f' after removing {folder}' if role == MASTERS else ''}."
                )
            part = safetensors_file.read(files.open(folder / name))
            require_one_save(folder.parent, [catalog, part])
            tensors |= part.tensors
        return tensors

    once = functools.cache(refined)  # Ties stay ties.
    masters = read(MASTERS)
    catalog.tensors |= {name: once(t, masters[name]) for name, t in catalog.tensors.items() if name in masters}
    catalog.facts |= {"resumable": True, "step": record.global_steps}
    catalog.training = lambda: Training(record, {role: read(role) for role in listed if role != MASTERS})
