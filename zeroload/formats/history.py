"""A run's history: a folder for each tag, `latest` naming the newest, and the removal of older ones.

Each tag that we save gets a marker, which is the proof that `ownership` asks for. It names the tag and the run, so it
proves nothing about a copy. It has each file's stamp, so it proves nothing about a file that was changed.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from zeroload.core.errors import CheckpointError, shorten
from zeroload.formats import survey, tags
from zeroload.formats.tags import Marker
from zeroload.storage import drafts, local, ownership, places
from zeroload.storage import folder as folders
from zeroload.storage.drafts import Journal
from zeroload.storage.ownership import Save
from zeroload.storage.urls import as_url

_VERSION = 2
# What a save of version 1 wrote beside the weights.
_UNSTAMPED_SIDE_FILES = (folders.CONFIG_NAME, "generation_config.json", folders.ADAPTER_CONFIG_NAME)
# It wrote its marker just after the weights. A checkout or a small copy may write them in another order.
_UNSTAMPED_SECONDS = 60


class History:
    def __init__(self, run: Path, tag: str, keep: int | None) -> None:
        self._run, self._tag, self._keep = run, tag, keep
        self._place = places.place_of(run)
        self._here = hashlib.sha256(os.fsencode(as_url(run) or os.path.realpath(run))).hexdigest()[:16]

    def clear_up(self) -> None:
        """Remove what killed saves of other tags left, so that this one has their room."""
        if not local.is_folder(self._run):
            return
        others = [self._run / name for name in self._folders() if name != self._tag]
        local.for_each(self._run, self._clear_up, [self._run, *others])

    def record(self, new: Save, heartbeat: Callable[[], None]) -> list[str]:
        """Once the tag is published. Returns notes on the tags that stay in spite of `keep`."""
        folder, markers = self._run / self._tag, self._markers()
        run = self._here
        with contextlib.suppress(CheckpointError):  # A run that was moved goes on under its first place's name.
            if before := markers.get(tags.latest(self._run, local.list_folder(self._run)) or ""):
                run = before.run or run
        stamps = dict(zip(new.files, local.for_each(folder, lambda n: local.stamp(folder / n), new.files), strict=True))
        serial = 1 + max((marker.serial for marker in markers.values()), default=0)
        marker = {"version": _VERSION, **Marker(serial, self._tag, run, new.flaws, stamps)._asdict()}
        self._place.put(folder / folders.TAG_MARKER, json.dumps(marker).encode() + b"\n")
        self._place.put(self._run / "latest", self._tag.encode())
        markers.pop(self._tag, None)
        if self._keep is None or len(markers) < self._keep:
            return []
        return self._prune(markers, run, new, self._keep - 1, heartbeat)

    def _prune(
        self, markers: dict[str, Marker], run: str, new: Save, room: int, heartbeat: Callable[[], None]
    ) -> list[str]:
        targets = self._place.link_targets(self._run)
        named = [tag for tag, marker in markers.items() if self._is_named_by(marker, tag, run)]
        serials = Counter(markers[tag].serial for tag in named)
        named = [tag for tag in named if markers[tag].tag or serials[markers[tag].serial] == 1]
        named.sort(key=lambda tag: -markers[tag].serial)
        found: dict[str, survey.Found] = {}
        for tag in named:
            if one := self._unchanged(tag, markers[tag]):
                real = Path(os.path.realpath(self._run / tag))
                is_linked = any(target.is_relative_to(real) for target in targets)
                found[tag] = one._replace(save=replace(one.save, label=tag, is_ours=not is_linked))
            heartbeat()
        saves = [one.save for one in found.values()]
        removed = ownership.decide(saves[room:], [new, *saves[:room]]).removed
        for save in removed:
            self._remove(self._run / save.label, save.files, found[save.label].identity)
            heartbeat()
        spared = markers.keys() - {save.label for save in (*saves[:room], *removed)}
        why = "they were copied, changed or linked to, or hold what the newer ones lack"
        return [f"keep= left these tags, since {why}: {shorten(sorted(spared))}"] if spared else []

    def _is_named_by(self, marker: Marker, tag: str, run: str) -> bool:
        if marker.tag is not None:
            return marker.tag == tag and marker.run in (run, self._here)
        # Only this loop's own way of numbering tells such a tag from a copy of it.
        return re.sub(r"\d+", "0", tag) == re.sub(r"\d+", "0", self._tag)

    def _unchanged(self, tag: str, marker: Marker) -> survey.Found | None:
        """The tag with the files that are as we wrote them. None if any of its weights or training state is not."""
        folder = self._run / tag
        try:
            names = local.list_folder(folder)
            found = survey.saves_in(folder, names)
            if not found or found[0].is_damaged or not found[0].is_by_zeroload:
                return None
            save = found[0].save
            sides = [n for n in marker.stamps or _UNSTAMPED_SIDE_FILES if n in names and n not in save.files]
            sides = sides if len(found) == 1 else []  # The user's weights need the config too.
            same = [name for name in (*save.files, *sides) if self._is_as_written(folder, name, marker)]
        except CheckpointError:
            return None
        if same[: len(save.files)] != list(save.files):
            return None
        # What has lost part of its training state is no stand-in for a tag that can be resumed.
        is_whole = all(name in same for name in marker.stamps or () if "/" in name)
        save = replace(save, files=(*same, folders.TAG_MARKER), step=save.step if is_whole else None)
        return found[0]._replace(save=replace(save, flaws=marker.flaws))

    def _is_as_written(self, folder: Path, name: str, marker: Marker) -> bool:
        if os.path.islink(folder / name) or not local.is_file(folder / name):
            return False
        if marker.stamps is not None:
            return local.stamp(folder / name) == marker.stamps.get(name)
        if as_url(folder):
            return True
        return os.path.getmtime(folder / name) < os.path.getmtime(folder / folders.TAG_MARKER) + _UNSTAMPED_SECONDS

    def _remove(self, folder: Path, files: tuple[str, ...], identity: str) -> None:
        """Its entry point goes first, so that no reader takes what a kill leaves. The journal has the rest cleared."""
        draft = drafts.new_name()
        sizes = {name: None if folders.is_weights_or_state(name) else local.stamp(folder / name)[0] for name in files}
        self._place.start_draft(folder, draft, Journal([identity, None], sizes).encode())
        self._place.remove(folder, files[:1])
        self._place.remove(folder, files[1:])
        if any(name.endswith(folders.WEIGHTS_SUFFIXES) for name in local.list_folder(folder)):
            # Or readers would take the user's own file for this tag.
            self._place.put(folder / folders.TAG_MARKER, json.dumps({"version": _VERSION, "removed": True}).encode())
        self._place.end_draft(folder, draft)

    def _clear_up(self, folder: Path) -> None:
        with contextlib.suppress(CheckpointError, OSError):  # It may be another user's, and this save doesn't need it.
            dead = places.abandoned_drafts(folder, local.list_folder(folder))
            journals = [Journal.decode(self._place.journal(folder, name)) for name in dead]
            for save in ownership.decide(survey.left_over(folder, journals), []).removed:
                self._place.remove(folder, save.files)
            for name in dead:
                self._place.end_draft(folder, name)

    def _markers(self) -> dict[str, Marker]:
        names = self._folders()
        markers = local.for_each(self._run, lambda tag: tags.read_marker(self._run / tag), names)
        return {tag: marker for tag, marker in zip(names, markers, strict=True) if marker}

    def _folders(self) -> list[str]:
        """A link, such as `best`, is the user's."""
        names: Iterable[str] = (name for name in local.list_folder(self._run) if not name.startswith("."))
        return [name for name in names if local.is_folder(self._run / name) and not os.path.islink(self._run / name)]
