"""The way to any path or URL. Only this module asks which of the two it has. Reading raises `CheckpointError`."""

from __future__ import annotations

import contextlib
import os
import pkgutil
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from zeroload.core.catalog import Location
from zeroload.core.errors import CheckpointNotFoundError, UnsupportedError
from zeroload.storage import drafts
from zeroload.storage.base import Description, File, FileSystem, Kind, cannot_read
from zeroload.storage.disk import Disk, similar
from zeroload.storage.drafts import Transaction, Writable
from zeroload.storage.urls import SCHEMES, Url, locate, shown

T = TypeVar("T")
U = TypeVar("U")
F = TypeVar("F", bound=File)

_DISK = Disk()
# As deep as `run/exports/best/model.safetensors`. A run's folder may hold a whole data set too.
_LINK_DEPTH = 3


def filesystem(path: Location) -> FileSystem[Any]:
    if not isinstance(path, Url):
        return _DISK
    access, scheme = path.access, SCHEMES[path.scheme]
    if access.is_withheld:
        raise UnsupportedError(f"{path} was opened with secrets, which stay in their process. Open it here too.")
    if os.getpid() not in access.connections:
        try:
            access.connections[os.getpid()] = pkgutil.resolve_name(scheme.filesystem).connect(access.options)
        except ImportError as error:
            advice = f"Run `pip install 'zeroload[{scheme.extra}]'`."
            raise UnsupportedError(f"{path.scheme}:// needs a package that is missing ({error}). {advice}") from error
    return access.connections[os.getpid()]


def find(source: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> Path | Url | None:
    """The path or URL that `source` names, or None if no path is there. A URL can be nothing else, so it is kept."""
    path = locate(source, storage_options)
    return path if isinstance(path, Url) or (os.fspath(source) and exists(path)) else None


def not_found(source: str | os.PathLike[str]) -> CheckpointNotFoundError:
    path, advice = locate(source), "Check the path."
    if isinstance(path, Path) and (meant := similar(path)):
        advice = f"Did you mean {meant}?"
    elif isinstance(path, Path) and not path.is_absolute():
        advice = f"Check the path, which is relative to {os.getcwd()}."
    return CheckpointNotFoundError(f"There is no file or folder at {shown(source)}. {advice}")


def kind(path: Location) -> Kind | None:
    return _reading(filesystem(path).kind, path)


def exists(path: Location) -> bool:
    return kind(path) is not None


def is_folder(path: Location) -> bool:
    return kind(path) == "folder"


def is_file(path: Location) -> bool:
    return kind(path) == "file"


def list_folder(folder: Location) -> set[str]:
    return _reading(filesystem(folder).list, folder)


def open(path: Location) -> File:
    return _reading(filesystem(path).open, path)


def reopened(description: Description) -> File:
    return filesystem(description.path).reopen(description)


def read_bytes(path: Location, most: int | None = None) -> bytes:
    with open(path) as file:
        return file.read(0, file.size if most is None else min(most, file.size))


def stamp(path: Location) -> list[Any]:
    """A file's size, and its time or its ETag. Whatever writes to the file changes it, and moving it doesn't."""
    with open(path) as file:
        return list(file.version[1:])


def identity(path: Location) -> Hashable:
    """Equal for two processes only if they mean the very same file or folder. It may hold a secret."""
    if isinstance(path, Url):
        return str(path), path.access.query
    with contextlib.suppress(OSError):
        return str(Path(path).absolute()), os.stat(path).st_ino
    return os.urandom(8)


def is_link(path: Location) -> bool:
    return isinstance(path, Path) and os.path.islink(path)


def resolved(path: Location) -> Location:
    return Path(os.path.realpath(path)) if isinstance(path, Path) else path


def link_targets(folder: Location) -> set[Location]:
    """Where the links below a folder lead, and all that lies above those places. Not links within one subfolder."""
    targets: set[Location] = set()
    level = [folder] if isinstance(folder, Path) else []
    for _ in range(_LINK_DEPTH):
        entries: list[os.DirEntry[str]] = []
        for one in level:
            with contextlib.suppress(OSError):
                entries += os.scandir(one)
        for link in (Path(entry.path) for entry in entries if entry.is_symlink()):
            target = Path(os.path.realpath(link))
            if link.parent == folder or target.parent != resolved(link.parent):
                targets.update([target, *target.parents])
        level = [Path(entry.path) for entry in entries if entry.is_dir(follow_symlinks=False)]
    return targets


def for_each(place: Location, function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """The results in order. They are made several at once if `place` is in a store."""
    if (threads := filesystem(place).threads) == 1:
        return list(map(function, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def require_writable(path: Location) -> None:
    """It connects to nothing."""
    if isinstance(path, Url) and not SCHEMES[path.scheme].is_writable:
        raise UnsupportedError(
            f"zeroload only reads from {path.scheme}://, so it can't save to {path}. Use s3:// or a disk."
        )


def writable(path: Location) -> Writable[Any]:
    found = filesystem(path)
    assert isinstance(found, Writable)
    return found


def begin(folder: Location, file_name: str | None, is_ours: Callable[[str], bool]) -> Transaction[Any]:
    """A new transaction, for a whole folder or for one file in it."""
    return writable(folder).begin(folder, drafts.new_name(file_name), is_ours)


def put(path: Location, data: bytes) -> None:
    """Replace a small file at once."""
    with begin(path.parent, path.name, path.name.__eq__) as transaction:
        transaction.put(path.name, data)


def abandoned(folder: Location, is_ours: Callable[[str], bool]) -> list[Transaction[Any]]:
    """None while a living save is at work in the folder, since that clears up after the dead ones itself."""
    found = [writable(folder).begin(folder, name, is_ours) for name in filter(drafts.is_draft, list_folder(folder))]
    dead = [one for one in found if drafts.is_abandoned(one.name, one.silent_seconds())]
    return [] if any(one.name.startswith(drafts.prefix()) and one not in dead for one in found) else dead


class Files:
    """The files of one checkpoint, to be closed together."""

    def __init__(self) -> None:
        self._opened: list[File] = []

    def open(self, path: Location) -> File:
        return self.add(open(path))

    def add(self, file: F) -> F:
        self._opened.append(file)
        return file

    @property
    def is_remote(self) -> bool:
        return any(file.is_remote for file in self._opened)

    def versions(self) -> list[tuple[Any, ...]]:
        """The same on every host that opened the very same files."""
        return [file.version for file in self._opened]

    def require_current(self) -> None:
        for file in self._opened:
            file.require_current()

    def close(self) -> None:
        for file in self._opened:
            file.close()


def _reading(call: Callable[[Location], T], path: Location) -> T:
    try:
        return call(path)
    except OSError as error:
        raise cannot_read(path, error) from error
