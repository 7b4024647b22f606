"""A run's folder: a subfolder for each tag, a text file `latest` that names one, and the removal of older ones.

Each tag that we save gets a marker, which is the proof that `ownership` asks for. It names the tag and the run, so it
proves nothing about a copy. It has each file's stamp, so it proves nothing about a file that was changed.
"""

from __future__ import annotations

import codecs
import contextlib
import hashlib
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from zeroload.core.catalog import Location
from zeroload.core.errors import CheckpointError, UnsupportedError, shorten
from zeroload.formats import folder as folders
from zeroload.formats import ownership
from zeroload.formats.base import read_json
from zeroload.formats.deepspeed.states import is_model_file, is_tag
from zeroload.formats.ownership import Flaw, Journal, Save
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
_VERSION = 2
# What a save of version 1 wrote beside the weights.
_UNSTAMPED_SIDE_FILES = (folders.CONFIG_NAME, "generation_config.json", folders.ADAPTER_CONFIG_NAME)
# It wrote its marker just after the weights. A checkout or a small copy may write them in another order.
_UNSTAMPED_SECONDS = 60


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


def _read_pointer(path: Location) -> str:
    data = fs.read_bytes(path, _POINTER_BYTES)
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    tag = (data.decode("utf-16", "replace") if is_utf16 else data.decode("utf-8-sig", "replace")).strip()
    if not stays_inside(tag):
        raise CheckpointError(
            f"{path} should name one of the folders beside it, and says {tag[:100]!r}. Correct it, or pass tag=."
        )
    return tag


class History:
    def __init__(self, run: Location, tag: str, keep: int | None) -> None:
        self._run, self._tag, self._keep = run, tag, keep
        self._here = hashlib.sha256(os.fsencode(fs.resolved(run))).hexdigest()[:16]

    def clear_up(self) -> None:
        """Remove what killed saves of other tags left, so that this one has their room."""
        if not fs.is_folder(self._run):
            return
        others = [self._run / name for name in self._folders() if name != self._tag]
        fs.for_each(self._run, self._clear_up, [self._run, *others])

    def record(self, new: Save, spared: Collection[object], heartbeat: Callable[[], None]) -> list[str]:
        """Once the tag is published. Returns notes on the tags that stay in spite of `keep`.

        So does a tag that has a file with one of the `spared` stamps.
        """
        folder, markers = self._run / self._tag, self._markers()
        run = self._here
        with contextlib.suppress(CheckpointError):  # A run that was moved goes on under its first place's name.
            if before := markers.get(latest(self._run, fs.list_folder(self._run)) or ""):
                run = before.run or run
        stamps = dict(zip(new.files, fs.for_each(folder, lambda n: fs.stamp(folder / n), new.files), strict=True))
        serial = 1 + max((marker.serial for marker in markers.values()), default=0)
        marker = {"version": _VERSION, **Marker(serial, self._tag, run, new.flaws, stamps)._asdict()}
        fs.put(folder / folders.TAG_MARKER, json.dumps(marker).encode() + b"\n")
        fs.put(self._run / "latest", self._tag.encode())
        markers.pop(self._tag, None)
        markers = {
            tag: one for tag, one in markers.items() if not any(s in spared for s in (one.stamps or {}).values())
        }
        if self._keep is None or len(markers) < self._keep:
            return []
        return self._prune(markers, run, new, self._keep - 1, heartbeat)

    def _prune(
        self, markers: dict[str, Marker], run: str, new: Save, room: int, heartbeat: Callable[[], None]
    ) -> list[str]:
        targets = fs.link_targets(self._run)
        named = [tag for tag, marker in markers.items() if self._is_named_by(marker, tag, run)]
        serials = Counter(markers[tag].serial for tag in named)
        named = [tag for tag in named if markers[tag].tag or serials[markers[tag].serial] == 1]
        named.sort(key=lambda tag: -markers[tag].serial)
        saves = []
        for tag in named:
            if save := self._unchanged(tag, markers[tag]):
                saves.append(replace(save, label=tag, is_ours=fs.resolved(self._run / tag) not in targets))
            heartbeat()
        removed = ownership.decide(saves[room:], [new, *saves[:room]]).removed
        for save in removed:
            self._remove(self._run / save.label, save.files, save.identity)
            heartbeat()
        spared = markers.keys() - {save.label for save in (*saves[:room], *removed)}
        why = "they were copied, changed or linked to, or hold what the newer ones lack"
        return [f"keep= left these tags, since {why}: {shorten(sorted(spared))}"] if spared else []

    def _is_named_by(self, marker: Marker, tag: str, run: str) -> bool:
        if marker.tag is not None:
            return marker.tag == tag and marker.run in (run, self._here)
        # Only this loop's own way of numbering tells such a tag from a copy of it.
        return re.sub(r"\d+", "0", tag) == re.sub(r"\d+", "0", self._tag)

    def _unchanged(self, tag: str, marker: Marker) -> Save | None:
        """The tag with the files that are as we wrote them. None if any of its weights or training state is not."""
        folder = self._run / tag
        try:
            names = fs.list_folder(folder)
            found = ownership.saves_in(folder, names)
            if not found or found[0].is_damaged or not found[0].is_ours:
                return None
            save = found[0]
            sides = [n for n in marker.stamps or _UNSTAMPED_SIDE_FILES if n in names and n not in save.files]
            sides = sides if len(found) == 1 else []  # The user's weights need the config too.
            same = [name for name in (*save.files, *sides) if self._is_as_written(folder, name, marker)]
        except CheckpointError:
            return None
        if same[: len(save.files)] != list(save.files):
            return None
        is_whole = all(name in same for name in marker.stamps or () if "/" in name)
        return replace(save, files=(*same, folders.TAG_MARKER), flaws=marker.flaws, is_damaged=not is_whole)

    def _is_as_written(self, folder: Location, name: str, marker: Marker) -> bool:
        if fs.is_link(folder / name) or not fs.is_file(folder / name):
            return False
        if marker.stamps is not None:
            return fs.stamp(folder / name) == marker.stamps.get(name)
        written, marked = (fs.stamp(folder / one)[1] for one in (name, folders.TAG_MARKER))
        return isinstance(written, str) or written < marked + _UNSTAMPED_SECONDS * 10**9  # An ETag tells no time.

    def _remove(self, folder: Location, files: tuple[str, ...], identity: str) -> None:
        """Its entry point goes first, so that no reader takes what a kill leaves. The journal has the rest cleared."""
        sizes = {name: None if folders.is_weights_or_state(name) else fs.stamp(folder / name)[0] for name in files}
        transaction = fs.begin(folder, None, folders.is_weights_or_state)
        transaction.open(Journal([identity, None], sizes).encode())
        transaction.remove(files[:1])
        transaction.remove(files[1:])
        if any(name.endswith(folders.WEIGHTS_SUFFIXES) for name in fs.list_folder(folder)):
            # Or readers would take the user's own file for this tag.
            transaction.put(folders.TAG_MARKER, json.dumps({"version": _VERSION, "removed": True}).encode())
        transaction.clear()

    def _clear_up(self, folder: Location) -> None:
        with contextlib.suppress(CheckpointError, OSError):  # It may be another user's, and this save doesn't need it.
            if dead := fs.abandoned(folder, folders.is_weights_or_state):
                dead[0].remove(ownership.left_over(folder, [one.journal() for one in dead]))
            for one in dead:
                one.clear()

    def _markers(self) -> dict[str, Marker]:
        names = self._folders()
        markers = fs.for_each(self._run, lambda tag: read_marker(self._run / tag), names)
        return {tag: marker for tag, marker in zip(names, markers, strict=True) if marker}

    def _folders(self) -> list[str]:
        """A link, such as `best`, is the user's."""
        names: Iterable[str] = (name for name in fs.list_folder(self._run) if not name.startswith("."))
        return [name for name in names if fs.is_folder(self._run / name) and not fs.is_link(self._run / name)]
