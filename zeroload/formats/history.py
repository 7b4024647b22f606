"""Adding a tag to a run, and removing older ones by the rule of `ownership`, for `keep=` and `zeroload prune`.

A tag that was saved just now is whole. Any other is read for its checksums before a tag goes on its account.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from zeroload.core.catalog import Location
from zeroload.core.errors import CheckpointError, shorten
from zeroload.core.training import MASTERS
from zeroload.formats import folder as folders
from zeroload.formats import ownership, training
from zeroload.formats.ownership import Flaw, Journal, Save
from zeroload.formats.tags import MARKER_VERSION, Marker, latest, read_marker
from zeroload.storage import fs

# What a save of version 1 wrote beside the weights.
_UNSTAMPED_SIDE_FILES = (folders.CONFIG_NAME, "generation_config.json", folders.ADAPTER_CONFIG_NAME)
# It wrote its marker just after the weights. A checkout or a small copy may write them in another order.
_UNSTAMPED_SECONDS = 60

found_damaged: set[Location] = set()
"""The tags that this process has found damaged. `keep=` doesn't count them."""


class Pruning(NamedTuple):
    kept: list[str]
    damaged: list[str]
    """Newer than some of those, and so left as they are."""
    removed: list[Save]
    """With just the files that go."""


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
        markers = self._markers()
        run = self._name_of_run(markers)
        self.mark(self._run / self._tag, new.files, new.flaws, markers)
        fs.put(self._run / "latest", self._tag.encode())
        found_damaged.discard(fs.resolved(self._run / self._tag))
        markers.pop(self._tag, None)
        markers = {
            tag: one
            for tag, one in markers.items()
            # The Trainer removes its own, and knows which is its best.
            if not any(name == folders.TRAINER_STATE_NAME or s in spared for name, s in (one.stamps or {}).items())
        }
        if self._keep is None or len(markers) < self._keep:
            return []
        saves = self._provable(markers, run, (), heartbeat)
        kept, damaged, older = _divided(
            saves, self._keep - 1, lambda save: fs.resolved(self._run / save.label) not in found_damaged
        )
        is_sound = self._soundness()
        removed = ownership.decide(older, [new, *kept], is_sound=lambda save: save is new or is_sound(save)).removed
        for save in removed:
            self.remove(save)
            heartbeat()
        left = markers.keys() - {save.label for save in (*kept, *damaged, *removed)}
        why = "they were copied, changed or linked to, or hold what the newer ones lack"
        return [f"keep= left these tags, since {why}: {shorten(sorted(left))}"] if left else []

    def mark(
        self,
        folder: Location,
        files: Collection[str],
        flaws: Mapping[str, Flaw],
        markers: dict[str, Marker] | None = None,
    ) -> None:
        """Write the tag's marker into `folder`, which is the tag's or will be renamed to it."""
        markers = self._markers() if markers is None else markers
        stamps = dict(zip(files, fs.for_each(folder, lambda name: fs.stamp(folder / name), files), strict=True))
        serial = 1 + max((marker.serial for marker in markers.values()), default=0)
        marker = Marker(serial, self._tag, self._name_of_run(markers), flaws, stamps)
        fs.put(
            folder / folders.TAG_MARKER, json.dumps({"version": MARKER_VERSION, **marker._asdict()}).encode() + b"\n"
        )

    def plan(self, keep: int, spared: Collection[str], only_state: bool) -> Pruning:
        """What can go of the tags that are older than the newest `keep` whole ones. It changes nothing."""
        markers, is_sound = self._markers(), self._soundness()
        run = (markers[self._tag].run if self._tag in markers else None) or self._here

        def is_whole(save: Save) -> bool:
            return not (save.is_damaged and has_state(self._run / save.label)) and is_sound(save)

        kept, damaged, older = _divided(self._provable(markers, run, spared, lambda: None), keep, is_whole)
        removed = ownership.decide(older, kept, is_sound=is_sound).removed if kept else []
        if only_state:
            removed = [replace(save, files=state) for save in removed if (state := _state_files(save))]
        return Pruning([save.label for save in kept], [save.label for save in damaged], removed)

    def _name_of_run(self, markers: dict[str, Marker]) -> str:
        with contextlib.suppress(CheckpointError):  # A run that was moved goes on under its first place's name.
            if before := markers.get(latest(self._run, fs.list_folder(self._run)) or ""):
                return before.run or self._here
        return self._here

    def _soundness(self) -> Callable[[Save], bool]:
        """Whether a tag matches its checksums. Each is read once."""
        check = functools.cache(lambda tag, files: ownership.are_sound(self._run / tag, files))
        return lambda save: check(save.label, save.files)

    def _provable(
        self, markers: dict[str, Marker], run: str, spared: Collection[str], heartbeat: Callable[[], None]
    ) -> list[Save]:
        """The tags that are as we saved them, newest first. Those that must stay all the same are not `is_ours`."""
        targets = fs.link_targets(self._run)
        named = [tag for tag, marker in markers.items() if self._is_named_by(marker, tag, run)]
        serials = Counter(markers[tag].serial for tag in named)
        named = [tag for tag in named if markers[tag].tag or serials[markers[tag].serial] == 1]
        named.sort(key=lambda tag: -markers[tag].serial)
        saves = []
        for tag in named:
            if save := self._unchanged(tag, markers[tag]):
                may_go = tag not in spared and fs.resolved(self._run / tag) not in targets
                saves.append(replace(save, label=tag, is_ours=may_go))
            heartbeat()
        return saves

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
            stamped = marker.stamps or _UNSTAMPED_SIDE_FILES
            sides = [name for name in stamped if name.partition("/")[0] in names and name not in save.files]
            sides = sides if len(found) == 1 else []  # The user's weights need the config too.
            same = [name for name in (*save.files, *sides) if self._is_as_written(folder, name, marker)]
        except CheckpointError:
            return None
        if same[: len(save.files)] != list(save.files):
            return None
        is_whole = all(name in same for name in marker.stamps or () if name.startswith(folders.STATE_PREFIX))
        return replace(save, files=(*same, folders.TAG_MARKER), flaws=marker.flaws, is_damaged=not is_whole)

    def _is_as_written(self, folder: Location, name: str, marker: Marker) -> bool:
        if fs.is_link(folder / name) or not fs.is_file(folder / name):
            return False
        if marker.stamps is not None:
            return fs.stamp(folder / name) == marker.stamps.get(name)
        written, marked = (fs.stamp(folder / one)[1] for one in (name, folders.TAG_MARKER))
        return isinstance(written, str) or written < marked + _UNSTAMPED_SECONDS * 10**9  # An ETag tells no time.

    def remove(self, save: Save) -> None:
        """Its entry point goes first, so that no reader takes what a kill leaves. The journal has the rest cleared."""
        folder, files = self._run / save.label, save.files
        subfolders = {name.partition("/")[0] + "/" for name in files if "/" in name}
        sizes = {name: None if folders.is_weights_or_state(name) else fs.stamp(folder / name)[0] for name in files}
        transaction = fs.begin(folder, None, lambda name: folders.is_weights_or_state(name) or name in subfolders)
        transaction.open(Journal([save.identity, None], sizes).encode())
        transaction.remove(files[:1])
        transaction.remove(files[1:])
        if folders.TAG_MARKER in files and any(n.endswith(folders.WEIGHTS_SUFFIXES) for n in fs.list_folder(folder)):
            # Or readers would take the user's own file for this tag.
            transaction.put(folders.TAG_MARKER, json.dumps({"version": MARKER_VERSION, "removed": True}).encode())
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


def has_state(tag: Location) -> bool:
    return any(name.startswith(folders.STATE_PREFIX) for name in fs.list_folder(tag))


def _divided(saves: list[Save], count: int, is_whole: Callable[[Save], bool]) -> tuple[list[Save], ...]:
    """The first `count` that are whole, the others among them, and the rest."""
    whole: list[Save] = []
    others: list[Save] = []
    for save in saves:
        if len(whole) < count:
            (whole if is_whole(save) else others).append(save)
    return whole, others, saves[len(whole) + len(others) :]


def _state_files(save: Save) -> tuple[str, ...]:
    """Those that the weights can't be read without come last."""
    own = (name for name in save.files if name.startswith(folders.STATE_PREFIX))
    return tuple(sorted(own, key=lambda name: os.path.basename(name).startswith((MASTERS, training.RECORD_NAME))))
