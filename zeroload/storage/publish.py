"""Publishing a save, so that a reader finds the whole old weights or the whole new ones, whenever we are killed.

Files are written in a hidden draft folder, on the destination's filesystem. The switch is then one rename: of the new
entry point (the weights file or the index), or of the last old entry point that hides it. If the old shards have the
names that the new ones need, the new checkpoint first goes live under interim names.

No lock is needed. A new save removes every other draft for its destination, dead or alive, and each change to the
destination is a rename into or out of the draft. So a save that was overtaken can change nothing more, and fails.
Which old files go is for `ownership` to say. Only files are renamed, since some mounts can't rename a folder.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from zeroload.core.errors import CheckpointError, UnsupportedError
from zeroload.storage import drafts
from zeroload.storage import folder as folders
from zeroload.storage.local import is_folder
from zeroload.storage.urls import as_url

D = TypeVar("D", bound="Draft")

JOURNAL_NAME = ".journal"
# What a mounted bucket answers when a file is opened again, cut to size or renamed.
_NOT_A_DISK = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)


class Target(Protocol):
    """What publishing needs to know of a layout."""

    @property
    def destination(self) -> Path: ...

    @property
    def is_folder(self) -> bool: ...

    @property
    def sizes(self) -> Mapping[str, int]:
        """Every file's name and size. The last is the entry point, and the others are its shards, or lie in
        a new subfolder that the weights refer to."""


def cannot_write(path: Path, error: OSError, outcome: str = "The old checkpoint is untouched.") -> CheckpointError:
    if isinstance(error, FileNotFoundError) or getattr(error, "is_absence", False):
        cause = (
            "its draft is gone, as happens when another job saves to the same place. "
            "Give each job its own, and call convert on one rank only"
        )
    elif as_url(path):
        cause = str(error)
    elif error.errno in _NOT_A_DISK:
        cause = (
            f"{error.strerror}. A save must reopen and rename its files, which a bucket that is mounted as a folder, "
            "as by mountpoint-s3, may not allow. Save to the bucket's s3:// URL, or to a disk"
        )
    else:
        cause = f"{error.strerror or error}. Check the free space, quota and permissions there, or save elsewhere"
    return CheckpointError(f"Can't write {path}: {cause}. {outcome}")


class Draft:
    """The order of publishing is the same in a store, where `uploads.StoreDraft` has other ways to take each step."""

    _made: Sequence[Path] = ()

    def __init__(self, layout: Target, heartbeat: Callable[[], None] = lambda: None) -> None:
        """`heartbeat` is called as publishing gets on."""
        self._layout, self.heartbeat = layout, heartbeat
        destination = layout.destination if as_url(layout.destination) else layout.destination.absolute()
        self._home = destination if layout.is_folder else destination.parent
        self._prefix = drafts.prefix(None if layout.is_folder else destination.name)
        self.folder = self._home / drafts.new_name(None if layout.is_folder else destination.name)
        self._token = os.urandom(8).hex()
        self.inherited: list[bytes] = []
        """The journals of the saves that this one has ended."""
        self.interim: dict[str, str] = {}
        """The names under which the shards first go live, if the old ones have their own."""

    def __enter__(self: D) -> D:
        drafts.in_use.add(self.folder.name)
        try:
            self._check_destination()
            self._make_files()
            self._choose_interim_names()
        except BaseException as error:
            self.__exit__()
            if isinstance(error, OSError):
                raise cannot_write(self._layout.destination, error) from error
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        drafts.in_use.discard(self.folder.name)
        self._remove_draft()

    def discard(self, names: Sequence[str]) -> None:
        """Remove files that no checkpoint uses."""
        try:
            self._move_out(names)
            self._free(names)
        except OSError as error:
            raise cannot_write(self._layout.destination, error) from error

    def publish(self, side_files: Mapping[str, bytes], removed: Sequence[str] = (), journal: bytes = b"") -> None:
        """Make the sealed draft the checkpoint. Only a folder can have `side_files`, such as its config.

        `removed` are the old checkpoint's files. A later save gets `journal` if this one is killed.
        """
        for name in side_files:
            if not self._layout.is_folder or name != os.path.basename(name) or name in self._layout.sizes:
                raise ValueError(f"{name!r} can't be a side file of {self._layout.destination}.")
        outcome = "The old checkpoint is untouched."
        try:
            self._prepare(side_files, journal)
            outcome = "It holds the whole old weights or the whole new ones."
            if self._layout.is_folder:
                self._publish_folder(side_files, removed)
            else:
                self._move_in(self._layout.sizes)
                self._move_out([name for name in removed if name not in self._layout.sizes])
            for path in self._made:
                sync(path.parent)
        except OSError as error:
            raise cannot_write(self._layout.destination, error, outcome) from error

    def _make_files(self) -> None:
        self._made = [path for path in (self._home, *self._home.parents) if not os.path.lexists(path)]
        os.makedirs(self.folder)
        # On a mount that can't do all that a save needs, this fails before any time is spent.
        (self.folder / "probe").touch()
        os.close(os.open(self.folder / "probe", os.O_WRONLY))
        os.rename(self.folder / "probe", self.folder / JOURNAL_NAME)
        self._clear_other_drafts()
        for name, size in self._layout.sizes.items():
            if os.path.dirname(name):
                os.makedirs((self.folder / name).parent, exist_ok=True)
            with open(self.folder / name, "xb") as file:
                self._copy_mode(name, stat.S_IRUSR | stat.S_IWUSR)
                os.ftruncate(file.fileno(), size)

    def _remove_draft(self) -> None:
        if self._layout.is_folder and self.folder.exists():  # Else another save has the folder now.
            remove_empty_state(self._home)
        shutil.rmtree(self.folder, ignore_errors=True)
        for path in self._made:
            with contextlib.suppress(OSError):
                os.rmdir(path)  # Only if it is empty, so only if nothing was published.

    def _copy_mode(self, name: str, also: int = 0) -> None:
        """A new file is open to those who could read the one that it replaces, or else the old weights."""
        like = folders.ALL_POINTS if self._layout.is_folder and name in self._layout.sizes else ()
        if old := next((self._home / one for one in (name, *like) if os.path.isfile(self._home / one)), None):
            with contextlib.suppress(OSError):  # Only a member of the group may give a file to it.
                os.chown(self.folder / name, -1, os.stat(old).st_gid)
            with contextlib.suppress(OSError):  # Some filesystems have no modes.
                os.chmod(self.folder / name, os.stat(old).st_mode & 0o777 | also)

    def _prepare(self, side_files: Mapping[str, bytes], journal: bytes) -> None:
        for name, data in side_files.items():
            write_synced(self.folder / name, data)
        for name in (*self._layout.sizes, *side_files):
            self._copy_mode(name)
        if self._layout.is_folder:
            write_synced(self.folder / JOURNAL_NAME, journal, "wb")

    def _check_destination(self) -> None:
        destination = self._layout.destination
        if self._layout.is_folder and os.path.lexists(destination) and not destination.is_dir():
            raise CheckpointError(f"Can't save a folder at {destination}: a file is there. Choose another name.")
        for name in self._layout.sizes:
            if (self._home / name).is_dir() and not (self._home / name).is_symlink():
                raise CheckpointError(f"Can't save a file at {self._home / name}: a folder is there. Move it away.")
        self._check_config()

    def _check_config(self) -> None:
        destination = self._layout.destination
        named = folders.named_by_config(self._home, [folders.CONFIG_NAME]) if self._layout.is_folder else None
        if named and named != list(self._layout.sizes)[-1]:
            raise UnsupportedError(
                f"The config in {destination} sets transformers_weights to {named!r}, which would hide the new "
                "weights. Remove that setting, or save to another folder."
            )

    def _clear_other_drafts(self) -> None:
        for name in os.listdir(self._home):
            if name.startswith(self._prefix) and name != self.folder.name:
                other = self._home / name
                with contextlib.suppress(OSError):
                    other = other.rename(self.folder / name)  # At once, in case its owner is alive.
                self.inherited.append(journal_in(other))
                shutil.rmtree(other, ignore_errors=True)

    def _choose_interim_names(self) -> None:
        shards = [name for name in list(self._layout.sizes)[:-1] if not os.path.dirname(name)]
        present = self._present() if shards else set()
        if present.intersection(folders.ALL_POINTS) and present.intersection(shards):
            self.interim = {name: f"interim-{self._token}-{name}" for name in shards}

    def _publish_folder(self, side_files: Mapping[str, bytes], removed: Sequence[str]) -> None:
        *shards, entry = (name for name in self._layout.sizes if not os.path.dirname(name))
        old_entries = [name for name in folders.ALL_POINTS if name in removed]
        if not old_entries:
            self._move_in(side_files)  # So that no weights lack their config.
        elif folders.CONFIG_NAME in side_files:
            self._drop_config_dtype(side_files[folders.CONFIG_NAME])
        self._move_in([name for name in self._layout.sizes if os.path.dirname(name)])  # Nothing refers to these yet.

        # From the last in a reader's order to the first, so that none that was hidden ever shows.
        other_entries = [name for name in reversed(old_entries) if name != entry]
        if self.interim:
            self._publish_interim(entry)
            self._move_out(other_entries)
            other_entries = []
        self._move_in(shards)
        self._move_in([entry])
        self._move_out(other_entries)
        if old_entries:
            self._move_in(side_files)
        kept = {*self._layout.sizes, *old_entries, *side_files}
        self._move_out([name for name in (*removed, *self.interim.values()) if name not in kept])

    def _present(self) -> set[str]:
        return {name for name in os.listdir(self._home) if not is_folder(self._home / name)}

    def _drop_config_dtype(self, new_config: bytes) -> None:
        """transformers casts weights to their config's dtype, and the two can't change in one step."""
        old = folders.read_config(self._home)
        silent = folders.with_dtype(old, None)
        if silent != old and _stated_dtype(json.loads(new_config)) != _stated_dtype(old):
            self._put(folders.CONFIG_NAME, json.dumps(silent, indent=2).encode())

    def _publish_interim(self, entry: str) -> None:
        for name, other in self.interim.items():
            try:
                os.link(self.folder / name, self.folder / other)
            except OSError:  # Some filesystems have no hard links.
                shutil.copy(self.folder / name, self.folder / other)
                sync(self.folder / other)
            self.heartbeat()
        self._move_in(self.interim.values())
        self._put(entry, self._interim_index((self.folder / entry).read_bytes()))

    def _interim_index(self, text: bytes) -> bytes:
        index = json.loads(text)
        index["weight_map"] = {name: self.interim[shard] for name, shard in index["weight_map"].items()}
        return json.dumps(index).encode()

    def _put(self, name: str, data: bytes) -> None:
        """Publish a stopgap for a file whose final version waits in the draft."""
        write_synced(self.folder / f"stopgap-{name}", data)
        with contextlib.suppress(OSError):
            shutil.copymode(self.folder / name, self.folder / f"stopgap-{name}")
        self._move([(self.folder / f"stopgap-{name}", self._home / name)])

    def _move_in(self, names: Iterable[str]) -> None:
        names = list(names)
        for subfolder in {os.path.dirname(name) for name in names} - {""}:
            os.mkdir(self._home / subfolder)
        self._move([(self.folder / name, self._home / name) for name in names])

    def _move_out(self, names: Iterable[str]) -> None:
        self._move([(self._home / name, self._removed(name)) for name in names])

    def _free(self, names: Iterable[str]) -> None:
        for name in names:
            os.unlink(self._removed(name))

    def _removed(self, name: str) -> Path:
        return self.folder / f"old-{name.replace('/', '-')}"

    def _move(self, moves: list[tuple[Path, Path]]) -> None:
        for source, target in moves:
            os.replace(source, target)
            self.heartbeat()
        # So that a power cut can't keep a later step and lose this one.
        changed = {path.parent for move in moves for path in move if not path.is_relative_to(self.folder)}
        for folder in sorted(changed | {self._home}, reverse=True) if moves else ():
            sync(folder)


def journal_in(draft: Path) -> bytes:
    try:
        return (draft / JOURNAL_NAME).read_bytes()
    except OSError:
        return b""


def write_synced(path: Path, data: bytes, mode: str = "xb") -> None:
    with open(path, mode) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def remove_empty_state(home: Path) -> None:
    """The folder stays if a user has put something in it."""
    for subfolder in home.glob(folders.STATE_PREFIX + "[0-9a-f]" * 12):
        with contextlib.suppress(OSError):
            os.rmdir(subfolder)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some filesystems can't sync a folder.
            raise
    finally:
        os.close(descriptor)


def _stated_dtype(config: dict[str, Any]) -> object:
    return next((config[key] for key in folders.DTYPE_KEYS if config.get(key)), None)
