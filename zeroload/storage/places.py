"""The small changes to a run that need no draft of weights, on a disk and in a store."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from zeroload.storage import drafts, local, uploads
from zeroload.storage.folder import STATE_PREFIX
from zeroload.storage.publish import JOURNAL_NAME, Draft, journal_in, remove_empty_state, write_synced
from zeroload.storage.urls import Url, as_url

# As deep as `run/exports/best/model.safetensors`. A run's folder may hold a whole data set too.
_LINK_DEPTH = 3


class _OneFile(NamedTuple):
    destination: Path
    sizes: dict[str, int]
    is_folder: bool = False


class Disk:
    def put(self, path: Path, data: bytes) -> None:
        with Draft(_OneFile(path, {path.name: len(data)})) as draft:
            write_synced(draft.folder / path.name, data, "r+b")
            draft.publish({})

    def remove(self, folder: Path, names: Iterable[str]) -> None:
        for name in names:
            (folder / name).unlink(missing_ok=True)

    def start_draft(self, folder: Path, name: str, journal: bytes) -> None:
        os.mkdir(folder / name)
        write_synced(folder / name / JOURNAL_NAME, journal)

    def journal(self, folder: Path, name: str) -> bytes:
        return journal_in(folder / name)

    def end_draft(self, folder: Path, name: str) -> None:
        remove_empty_state(folder)
        # NFS keeps a removed file that is open as .nfsXXXX. The draft stays for as long, so a later save tries again.
        if not [*folder.glob(".nfs*"), *folder.glob(f"{STATE_PREFIX}*/.nfs*")]:
            shutil.rmtree(folder / name, ignore_errors=True)
        with contextlib.suppress(OSError):
            folder.rmdir()

    def silent_seconds(self, draft: Path) -> float:
        try:
            return time.time() - max(path.lstat().st_mtime for path in (draft, *draft.rglob("*")))
        except OSError:  # It is changing just now.
            return 0

    def link_targets(self, run: Path) -> set[Path]:
        """Where the links in a run lead, but for those that stay in their own folder."""
        targets, level = set(), [run]
        for _ in range(_LINK_DEPTH):
            entries: list[os.DirEntry[str]] = []
            for folder in level:
                with contextlib.suppress(OSError):
                    entries += os.scandir(folder)
            for link in (Path(entry.path) for entry in entries if entry.is_symlink()):
                target = Path(os.path.realpath(link))
                if link.parent == run or target.parent != Path(os.path.realpath(link.parent)):
                    targets.add(target)
            level = [Path(entry.path) for entry in entries if entry.is_dir(follow_symlinks=False)]
        return targets


class Store:
    def put(self, path: Url, data: bytes) -> None:
        uploads.put(path, data)

    def remove(self, folder: Url, names: Iterable[str]) -> None:
        local.for_each(folder, lambda name: uploads.delete(folder / name), names)

    def start_draft(self, folder: Url, name: str, journal: bytes) -> None:
        uploads.put(folder / name, journal)

    def journal(self, folder: Url, name: str) -> bytes:
        return uploads.journal_in(folder / name)

    def end_draft(self, folder: Url, name: str) -> None:
        uploads.end_drafts(folder, [name])

    def silent_seconds(self, draft: Url) -> float:
        return time.time() - uploads.call("head_object", draft)["LastModified"].timestamp()

    def link_targets(self, run: Url) -> set[Path]:
        return set()


def place_of(path: Path) -> Disk:
    """A `Url` passes for a `Path`, and so a `Store` for a `Disk`."""
    return Store() if as_url(path) else Disk()  # type: ignore[return-value]


def abandoned_drafts(folder: Path, names: Iterable[str]) -> list[str]:
    """None while a living save is at work in the folder, since that clears up after the dead ones itself."""
    found = [name for name in names if drafts.is_draft(name)]
    dead = [name for name in found if drafts.is_abandoned(name, place_of(folder).silent_seconds(folder / name))]
    return [] if any(name.startswith(drafts.prefix()) for name in set(found) - set(dead)) else dead
