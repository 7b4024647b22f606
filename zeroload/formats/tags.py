"""A run's folder: a subfolder for each tag, and a text file `latest` that names one.

Each tag that we save gets a marker, which is the proof that `ownership` asks for. It names the tag and the run, so it
proves nothing about a copy. It has each file's stamp, so it proves nothing about a file that was changed.
"""

from __future__ import annotations

import codecs
import contextlib
import hashlib
import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

from zeroload.core.catalog import Location
from zeroload.core.errors import CheckpointError, UnsupportedError, shorten
from zeroload.formats import folder as folders
from zeroload.formats.base import read_json
from zeroload.formats.deepspeed.states import is_model_file, is_tag
from zeroload.formats.ownership import Flaw
from zeroload.formats.table import FOLDER_FORMATS
from zeroload.storage import drafts, fs
from zeroload.storage.base import RequestError, SourceError, stays_inside
from zeroload.storage.fs import for_each, is_folder, list_folder, stamp

# `ds_to_universal` writes the second.
POINTERS = ("latest", "latest_universal")
_POINTER_BYTES = 4096
# Accelerate saves each of its models under such a tag, so `latest` names the last model and not the last step.
_ONE_OF_SEVERAL_MODELS = re.compile(r"pytorch_model(_\d+)?")
# These show that a run has got this far, though the weights are gone.
TRACES = (folders.TAG_MARKER, folders.TRAINER_STATE_NAME, folders.STATE_PREFIX)
MARKER_VERSION = 2


class SeveralTags(SourceError):
    """A run has no `latest` to choose among its tags, as a Trainer's has none."""


class Marker(NamedTuple):
    """Version 1 has only the serial number."""

    serial: int
    tag: str | None = None
    run: str | None = None
    flaws: Mapping[str, Flaw] = {}
    stamps: dict[str, list[object]] | None = None


def read_marker(folder: Location) -> Marker | None:
    try:
        with fs.open(folder / folders.TAG_MARKER) as file:
            values = read_json(file)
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


def latest(folder: Location, names: set[str]) -> str | None:
    """The tag that the folder points to, if it points to one. That tag may be gone."""
    tags = [name if is_folder(folder / name) else _read_pointer(folder / name) for name in POINTERS if name in names]
    return next((tag for tag in tags if is_folder(folder / tag)), tags[0] if tags else None)


def require_one_model(folder: Location, tag: str, names: set[str]) -> None:
    models = sorted(name for name in names if _ONE_OF_SEVERAL_MODELS.fullmatch(name))
    if tag in models and len(models) > 1:
        raise SourceError(
            f"{folder} holds several models, as Accelerate saves them: {shorten(models)}. Pick one with tag=."
        )


def require_one_tag(folder: Location) -> None:
    """Of a Trainer's checkpoint that is to be converted with its state."""
    if others := set(list_tags(folder)) - {latest(folder, list_folder(folder))}:
        raise UnsupportedError(
            f"The Trainer needs the weights in {shorten(sorted(others))} too, to resume from {folder}, and convert "
            "writes one set. Resume from that folder itself, or convert without resumable."
        )


def stamps_of_rival(folder: Location, names: set[str]) -> list[str]:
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
            signs.insert(0, (fs.read_bytes(folder / tag / folders.TAG_MARKER), rewritten))
    except CheckpointError:
        return []
    return [hashlib.sha256(repr((tag, sign)).encode()).hexdigest()[:16] for sign in signs]


def list_tags(folder: Location) -> list[str]:
    """The subfolders that look like checkpoints, highest number first."""

    def looks_like_one(name: str) -> bool:
        try:
            inside = list_folder(folder / name) if is_folder(folder / name) else set()
        except CheckpointError as error:
            if isinstance(error.__cause__, RequestError):  # A store that fails must not make a run look empty.
                raise
            return False
        if inside & {*folders.ALL_POINTS, *POINTERS} or any(one.recognises(inside) for one in FOLDER_FORMATS):
            return True
        is_unfinished = any(name.startswith(drafts.DRAFT_PREFIX) for name in inside)
        return not is_unfinished and any(name.startswith(TRACES) for name in inside)

    names = [name for name in list_folder(folder) if not name.startswith(".")]
    tags = itertools.compress(names, for_each(folder, looks_like_one, names))
    return sorted(tags, key=lambda tag: re.sub(r"\d+", lambda digits: digits[0].zfill(20), tag), reverse=True)


def newest_first(run: Location) -> list[str]:
    """Its tags, but not links to them. Markers give the order if all have one, and otherwise the names' numbers do."""
    tags = [tag for tag in list_tags(run) if not fs.is_link(run / tag)]
    markers = for_each(run, lambda tag: read_marker(run / tag), tags)
    serials = {tag: marker.serial for tag, marker in zip(tags, markers, strict=True) if marker}
    return sorted(tags, key=lambda tag: -serials[tag]) if len(serials) == len(tags) else tags


def _read_pointer(path: Location) -> str:
    data = fs.read_bytes(path, _POINTER_BYTES)
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    tag = (data.decode("utf-16", "replace") if is_utf16 else data.decode("utf-8-sig", "replace")).strip()
    if not stays_inside(tag):
        raise CheckpointError(
            f"{path} should name one of the folders beside it, and says {tag[:100]!r}. Correct it, or pass tag=."
        )
    return tag
