"""Files and folders, on a disk or behind a `Url`. Files are read by position, from any thread.

A `File` is one version of a path. After every read we check that the descriptor still shows that version, so a file
that is rewritten or replaced gives the bytes that it had when it was opened, or an error, and never a mix.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from zeroload.core.errors import CheckpointError, CheckpointNotFoundError
from zeroload.storage.positioned import read_at
from zeroload.storage.urls import Url, as_url, locate, shown

T = TypeVar("T")
U = TypeVar("U")
F = TypeVar("F", bound="File")

# This many files keep their descriptor; any more are opened for each read. The usual limit for a process is 1,024.
# A list of permits and not a semaphore, whose lock could be held when the garbage collector gives one back.
_PERMITS = [None] * 128
# A store answers slowly, but many requests at once.
REMOTE_THREADS = 16


class SourceError(CheckpointError):
    """The source, as it was given, doesn't lead to one checkpoint that we can reach. Nothing need be damaged."""


def find(source: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> Path | None:
    """The path or URL that `source` names, or None if no path is there. A URL can be nothing else, so it is kept."""
    path = locate(source, storage_options)
    return path if as_url(path) or (os.fspath(source) and exists(path)) else None


def exists(path: str | Path) -> bool:
    if url := as_url(path):
        return _kind(url) is not None
    try:
        _afresh(os.lstat, path)  # A broken link is something, and reading it says what is wrong.
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise cannot_read(path, error) from error
    return True


def is_folder(path: Path) -> bool:
    return _kind(url) == "folder" if (url := as_url(path)) else os.path.isdir(path)


def is_file(path: Path) -> bool:
    return _kind(url) == "file" if (url := as_url(path)) else os.path.isfile(path)


def not_found(source: str | os.PathLike[str]) -> CheckpointNotFoundError:
    return CheckpointNotFoundError(f"There is no file or folder at {shown(source)}. Check the path.")


def list_folder(folder: Path) -> set[str]:
    try:
        return set(url.listing() if (url := as_url(folder)) else _afresh(os.listdir, folder))
    except OSError as error:
        raise cannot_read(folder, error) from error


def stamp(path: Path) -> list[Any]:
    """A file's size, and its time or its ETag. Whatever writes to the file changes it, and moving it doesn't."""
    with contextlib.closing(File(path)) as file:
        return list(file.version[1:])


def for_each(place: object, function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """The results in order. They are made several at once if `place` is in a store."""
    if not as_url(place):
        return list(map(function, items))
    with ThreadPoolExecutor(REMOTE_THREADS) as pool:
        return list(pool.map(function, items))


def cannot_read(path: object, error: OSError) -> CheckpointError:
    if isinstance(error, FileNotFoundError) or getattr(error, "is_absence", False):
        cause = "it is a link to a file that is gone" if os.path.islink(str(path)) else "it is missing"
        return CheckpointError(f"Can't read {path}: {cause}. Copy or download it again.")
    if as_url(path):
        return SourceError(f"Can't read {path}: {error}.")
    return SourceError(f"Can't read {path}: {error.strerror or error}. Check its permissions and its disk.")


def _kind(url: Url) -> str | None:
    try:
        return url.kind()
    except OSError as error:
        raise cannot_read(url, error) from error


class Description(NamedTuple):
    """Enough for another process to read the same version of a file."""

    path: Path
    absolute: str
    size: int
    version: tuple[Any, ...]


def reopened(description: Description) -> File:
    """The file that was described. It opens nothing until it is read, and then insists on that version."""
    if as_url(description.path):
        from zeroload.storage.remote import RemoteFile

        return RemoteFile.described(description)
    file = object.__new__(File)
    file.path, file._absolute, file.size, file.version = description
    file._kept, file._may_keep = None, [True]
    return file


class File:
    is_remote = False
    """Whether each read is a request to an object store."""
    version: tuple[Any, ...]

    def __new__(cls, path: object = None, *rest: object) -> File:
        if cls is File and as_url(path):
            from zeroload.storage.remote import RemoteFile

            return object.__new__(RemoteFile)
        return object.__new__(cls)

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute = os.path.abspath(path) if ".." not in path.parts else os.path.realpath(path)
        self._kept: int | None = None
        self._may_keep = [True]  # Taken once, by whichever thread is first.
        try:
            descriptor = self._open()
            try:
                status = os.fstat(descriptor)
                if not stat.S_ISREG(status.st_mode):
                    raise SourceError(f"{path} is not a regular file. Pass a file that can be read by position.")
            except BaseException:
                os.close(descriptor)
                raise
            self._keep_or_close(descriptor)
        except OSError as error:
            raise cannot_read(path, error) from error
        self.size = status.st_size
        self.version = _version(status)

    def description(self) -> Description:
        """Picklable, for `reopened`."""
        return Description(self.path, self._absolute, self.size, self.version)

    def read(self, position: int, length: int) -> bytes:
        self.require(position + length)
        data = bytearray(length)
        self.read_into(position, memoryview(data))
        return bytes(data)

    def read_into(self, position: int, into: memoryview) -> None:
        self.require(position + len(into))
        try:
            kept = self._kept
            if kept is not None:
                try:
                    return self._fill(kept, position, into)
                except OSError as error:
                    if error.errno != errno.ESTALE:  # NFS forgot the handle, but the path may still be good.
                        raise
            descriptor = self._open()
            try:
                self._fill(descriptor, position, into)
            except BaseException:
                os.close(descriptor)
                raise
            self._keep_or_close(descriptor)
        except FileNotFoundError as error:
            raise self._changed() from error
        except OSError as error:
            raise cannot_read(self.path, error) from error

    def require(self, size: int) -> None:
        if size > self.size:
            raise CheckpointError(
                f"{self.path} is truncated: it has {self.size:,} bytes and needs at least {size:,}. "
                "Copy or download it again."
            )

    def require_current(self) -> None:
        """Raise unless the path still leads to this version."""
        try:
            if _version(os.stat(self._absolute)) == self.version:
                return
        except OSError:
            pass
        raise self._changed()

    def close(self) -> None:
        """Give up the descriptor. Later reads still work, as long as the path leads to this version."""
        self._may_keep.clear()
        if self._kept is not None:
            self._kept = None
            self._release()

    def _keep_or_close(self, descriptor: int) -> None:
        try:
            self._may_keep.pop()
            _PERMITS.pop()
        except IndexError:
            os.close(descriptor)
        else:
            self._release = weakref.finalize(self, _release, descriptor)
            self._kept = descriptor

    def _open(self) -> int:
        # Opening a pipe would otherwise wait for ever.
        return _afresh(lambda path: os.open(path, os.O_RDONLY | os.O_NONBLOCK), self._absolute)

    def _fill(self, descriptor: int, position: int, into: memoryview) -> None:
        if not read_at(descriptor, position, into) or _version(os.fstat(descriptor)) != self.version:
            raise self._changed()

    def _changed(self) -> CheckpointError:
        return CheckpointError(f"{self.path} changed while it was being read. Try again once it has been written.")


class Files:
    """The files of one checkpoint, to be closed together."""

    def __init__(self) -> None:
        self._opened: list[File] = []

    def open(self, path: Path) -> File:
        return self.add(File(path))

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


def _afresh(call: Callable[[Any], T], path: str | Path) -> T:
    """NFS goes on saying "absent" or "stale" from its cache until the folder that holds the name is opened."""
    try:
        return call(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
    for folder in reversed(Path(path).parents):
        with contextlib.suppress(OSError):
            os.scandir(folder).close()
    return call(path)


def _version(status: os.stat_result) -> tuple[int, int, int]:
    # Not ctime: it also moves when a file is renamed or unlinked, which leaves its bytes alone.
    return status.st_ino, status.st_size, status.st_mtime_ns


def _release(descriptor: int) -> None:
    _PERMITS.append(None)
    os.close(descriptor)
