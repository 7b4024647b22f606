"""Run folders: a subfolder for each tag, and a text file `latest` that names one."""

from __future__ import annotations

import codecs
import contextlib
import hashlib
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from zeroload.core.errors import CheckpointError, shorten
from zeroload.formats.deepspeed.files import is_model_file, is_tag
from zeroload.storage import folder as folders
from zeroload.storage.folder import stays_inside
from zeroload.storage.local import File, SourceError, for_each, is_folder, list_folder, stamp
from zeroload.storage.ownership import Flaw
from zeroload.storage.urls import as_url

# `ds_to_universal` writes the second.
POINTERS = ("latest", "latest_universal")
_POINTER_BYTES = 4096
# Accelerate saves each of its models under such a tag, so `latest` names the last model and not the last step.
_ONE_OF_SEVERAL_MODELS = re.compile(r"pytorch_model(_\d+)?")
_SIGNS = (*folders.ALL_POINTS, *POINTERS, ".metadata")
# These show that a run has got this far, though the weights are gone.
TRACES = (folders.TAG_MARKER, folders.TRAINER_STATE_NAME, folders.STATE_PREFIX)


class Marker(NamedTuple):
    """Version 1 has only the serial number."""

    serial: int
    tag: str | None = None
    run: str | None = None
    flaws: Mapping[str, Flaw] = {}
    stamps: dict[str, list[object]] | None = None


def read_marker(folder: Path) -> Marker | None:
    try:
        with contextlib.closing(File(folder / folders.TAG_MARKER)) as file:
            values = folders.read_json(file)
    except CheckpointError:
        return None
    match values:
        case int(serial):
            return Marker(serial)
        case {"version": 2, "serial": int(serial), "tag": str(tag), "run": str(run), "flaws": {}, "stamps": {}}:
            with contextlib.suppress(TypeError, ValueError):
                flaws = {name: Flaw(flaw) for name, flaw in values["flaws"].items()}
                return Marker(serial, tag, run, flaws, {name: list(one) for name, one in values["stamps"].items()})
    return None


def latest(folder: Path, names: set[str]) -> str | None:
    """The tag that the folder points to, if it points to one. That tag may be gone."""
    tags = [name if is_folder(folder / name) else _read_pointer(folder / name) for name in POINTERS if name in names]
    return next((tag for tag in tags if is_folder(folder / tag)), tags[0] if tags else None)


def require_one_model(folder: Path, tag: str, names: set[str]) -> None:
    models = sorted(name for name in names if _ONE_OF_SEVERAL_MODELS.fullmatch(name))
    if tag in models and len(models) > 1:
        raise SourceError(
            f"{folder} holds several models, as Accelerate saves them: {shorten(models)}. Pick one with tag=."
        )


def stamps_of_rival(folder: Path, names: set[str]) -> list[str]:
    """Of the checkpoint that a folder stands for besides its own weights. They change whenever that is saved again.

    The last goes by its files' times. A tag of ours has one before that, which goes by its marker and survives a copy.
    """
    try:
        tag = "" if is_tag(names) else latest(folder, names)
        if tag is None:
            return []
        inside = sorted(list_folder(folder / tag) if tag else names)
        entries = [name for name in inside if tag and name in folders.ALL_POINTS]
        stamps = {name: stamp(folder / tag / name) for name in entries + [*filter(is_model_file, inside)][:1]}
        signs: list[object] = [list(stamps.items())]
        marker = read_marker(folder / tag) if tag else None
        if marker and marker.stamps:
            rewritten = [
                (name, size) for name, (size, _) in stamps.items() if [size] != marker.stamps.get(name, [])[:1]
            ]
            with contextlib.closing(File(folder / tag / folders.TAG_MARKER)) as file:
                signs.insert(0, (file.read(0, file.size), rewritten))
    except CheckpointError:
        return []
    return [hashlib.sha256(repr((tag, sign)).encode()).hexdigest()[:16] for sign in signs]


def list_tags(folder: Path) -> list[str]:
    """The subfolders that look like checkpoints, highest number first."""

    def looks_like_one(name: str) -> bool:
        try:
            inside = list_folder(folder / name) if is_folder(folder / name) else set()
        except CheckpointError:
            if as_url(folder):  # A store that fails must not make a run look empty.
                raise
            return False
        if is_tag(inside) or not inside.isdisjoint(_SIGNS):
            return True
        is_unfinished = any(name.startswith(folders.DRAFT_PREFIX) for name in inside)
        return not is_unfinished and any(name.startswith(TRACES) for name in inside)

    names = [name for name in list_folder(folder) if not name.startswith(".")]
    tags = itertools.compress(names, for_each(folder, looks_like_one, names))
    return sorted(tags, key=lambda tag: re.sub(r"\d+", lambda digits: digits[0].zfill(20), tag), reverse=True)


def _read_pointer(path: Path) -> str:
    file = File(path)
    data = file.read(0, min(file.size, _POINTER_BYTES))
    file.close()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    tag = (data.decode("utf-16", "replace") if is_utf16 else data.decode("utf-8-sig", "replace")).strip()
    if not stays_inside(tag):
        raise CheckpointError(
            f"{path} should name one of the folders beside it, and says {tag[:100]!r}. Correct it, or pass tag=."
        )
    return tag
