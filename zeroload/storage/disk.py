"""Disks, with NFS and Lustre.

After every read we check that the descriptor still shows the version that was opened. A draft is a hidden folder, and
each change to the destination is a rename into or out of it. Only files are renamed: some mounts can't rename a folder.
"""

from __future__ import annotations

import contextlib
import difflib
import errno
import os
import shutil
import stat
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from zeroload.core.errors import CheckpointError
from zeroload.storage.base import Description, File, Kind, SourceError, cannot_read
from zeroload.storage.drafts import Output, Transaction, Writable, cannot_write, prefix
from zeroload.storage.positioned import drop_from_cache, read_at, start_write_back, write_at

T = TypeVar("T")

# This many files keep their descriptor; any more are opened for each read. The usual limit for a process is 1,024.
# A list of permits and not a semaphore, whose lock could be held when the garbage collector gives one back.
_PERMITS = [None] * 128
# Enough for the disk to get large requests.
_WRITE_BACK_BYTES = 4 << 20
# A range is mostly on the disk by the time that so many more write-backs have started.
_WRITE_BACKS_CACHED = 16
# Writers go through the shards in order, so few are in use at once.
_OPEN_FILES = 32
_JOURNAL_NAME = ".journal"


class Disk(Writable[Path]):
    def open(self, path: Path) -> File:
        absolute = os.path.abspath(path) if ".." not in path.parts else os.path.realpath(path)
        descriptor = _open(absolute)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise SourceError(f"{path} is not a regular file. Pass a file that can be read by position.")
        except BaseException:
            os.close(descriptor)
            raise
        return DiskFile(Description(path, _version(status), absolute), descriptor)

    def reopen(self, description: Description) -> File:
        return DiskFile(description)

    def kind(self, path: Path) -> Kind | None:
        try:
            mode = _afresh(os.lstat, path).st_mode
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                return None
            raise
        with contextlib.suppress(OSError):  # A broken link is something, and reading it says what is wrong.
            mode = os.stat(path).st_mode if stat.S_ISLNK(mode) else mode
        return "folder" if stat.S_ISDIR(mode) else "file" if stat.S_ISREG(mode) else "other"

    def list(self, folder: Path) -> set[str]:
        return set(_afresh(os.listdir, folder))

    def begin(self, folder: Path, name: str, is_ours: Callable[[str], bool]) -> Transaction[Path]:
        return _DiskTransaction(folder.absolute(), name, is_ours)

    def output(self, folder: Path, ticket: Path, heartbeat: Callable[[], None]) -> Output:
        return _DiskOutput(folder, ticket, heartbeat)


class DiskFile(File):
    def __init__(self, description: Description, descriptor: int | None = None) -> None:
        super().__init__(description)
        self._kept: int | None = None
        self._may_keep = [True]  # Taken once, by whichever thread is first.
        if descriptor is not None:
            self._keep_or_close(descriptor)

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
            descriptor = _open(self.description.absolute)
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

    def require_current(self) -> None:
        try:
            if _version(os.stat(self.description.absolute)) == self.version:
                return
        except OSError:
            pass
        raise self._changed()

    def close(self) -> None:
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

    def _fill(self, descriptor: int, position: int, into: memoryview) -> None:
        if not read_at(descriptor, position, into) or _version(os.fstat(descriptor)) != self.version:
            raise self._changed()


class _DiskTransaction(Transaction[Path]):
    _made: Sequence[Path] = ()
    _like: Sequence[str] = ()
    _has_begun = False

    @property
    def _draft(self) -> Path:
        return self.folder / self.name

    def open(self, journal: bytes = b"") -> None:
        self._made = [path for path in (self.folder, *self.folder.parents) if not os.path.lexists(path)]
        os.makedirs(self._draft)
        # On a mount that can't do all that a save needs, this fails before any time is spent.
        (self._draft / "probe").touch()
        os.close(os.open(self._draft / "probe", os.O_WRONLY))
        os.rename(self._draft / "probe", self._draft / _JOURNAL_NAME)
        if journal:
            self._write(_JOURNAL_NAME, journal)

    def create(self, sizes: Mapping[str, int], interim: Mapping[str, str], like: Sequence[str]) -> Path:
        self.sizes, self.interim, self._like = sizes, interim, like
        for name, size in sizes.items():
            if (self.folder / name).is_dir() and not (self.folder / name).is_symlink():
                raise CheckpointError(f"Can't save a file at {self.folder / name}: a folder is there. Move it away.")
            if os.path.dirname(name):
                os.makedirs((self._draft / name).parent, exist_ok=True)
            with open(self._draft / name, "xb") as file:
                self._copy_mode(name, name, stat.S_IRUSR | stat.S_IWUSR)
                os.ftruncate(file.fileno(), size)
        return self._draft

    def prepare(self, receipts: Mapping[str, Any], small_files: Mapping[str, bytes], journal: bytes) -> None:
        for name, data in small_files.items():
            self._write(name, data)
        for name in (*self.sizes, *small_files):
            self._copy_mode(name, name)
        if journal:
            self._write(_JOURNAL_NAME, journal)
        for path in self._made:
            sync(path.parent)

    def publish(self, names: Sequence[str]) -> None:
        self._has_begun = self._has_begun or (bool(names) and self.name.startswith(prefix()))
        for subfolder in {os.path.dirname(name) for name in names} - {""}:
            (self.folder / subfolder).mkdir(exist_ok=True)
        self._move([(self._draft / name, self.folder / name) for name in names])

    def publish_interim(self) -> None:
        for name, other in self.interim.items():
            try:
                os.link(self._draft / name, self._draft / other)
            except OSError:  # Some filesystems have no hard links.
                shutil.copy(self._draft / name, self._draft / other)
                sync(self._draft / other)
            self.heartbeat()
        self.publish([*self.interim.values()])

    def put(self, name: str, data: bytes) -> None:
        self._write(f"put-{name}", data)
        self._copy_mode(name, f"put-{name}")
        self._move([(self._draft / f"put-{name}", self.folder / name)])

    def remove(self, names: Sequence[str]) -> None:
        moves = [(self.folder / name, self._draft / f"old-{name.replace('/', '-')}") for name in names]
        self._move(moves)
        for _, removed in moves:
            with contextlib.suppress(OSError):  # It goes with the draft, then.
                os.unlink(removed)
            self.heartbeat()

    def journal(self) -> bytes:
        return _journal_in(self._draft)

    def silent_seconds(self) -> float:
        try:
            return time.time() - max(path.lstat().st_mtime for path in (self._draft, *self._draft.rglob("*")))
        except OSError:  # It is changing just now.
            return 0

    def clear(self) -> None:
        self._made = [self.folder]
        self._close(has_failed=False)

    def _end_others(self) -> list[bytes]:
        others, journals = [self.folder / name for name in self._rivals(os.listdir(self.folder))], []
        if any(carried := [*map(_journal_in, others)]):
            self._write(_JOURNAL_NAME, b"\n".join(carried))
        for other in others:
            with contextlib.suppress(OSError):
                other = other.rename(self._draft / other.name)  # At once, in case its owner is alive.
            journals.append(_journal_in(other))
            shutil.rmtree(other, ignore_errors=True)
        return journals

    def _close(self, has_failed: bool) -> None:
        """Only empty folders go. NFS keeps a removed file that is open, and so the draft, for a later save to clear."""
        if has_failed and self._has_begun:  # As after a kill, the journal tells readers and the next save.
            for path in [*self._draft.rglob("*")]:
                with contextlib.suppress(OSError):
                    if path.name != _JOURNAL_NAME:
                        os.unlink(path)
            return
        if os.path.exists(self._draft):  # Else another save has the folder now.
            _remove_if_empty([path for path in self.folder.glob("*") if self._is_ours(f"{path.name}/")])
        shutil.rmtree(self._draft, ignore_errors=True)
        _remove_if_empty(self._made)

    def _write(self, name: str, data: bytes) -> None:
        if os.path.dirname(name):
            (self._draft / name).parent.mkdir(exist_ok=True)
        with open(self._draft / name, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def _copy_mode(self, name: str, drafted: str, also: int = 0) -> None:
        olds = (self.folder / one for one in (name, *(self._like if name in self.sizes else ())))
        if old := next(filter(os.path.isfile, olds), None):
            with contextlib.suppress(OSError):  # Only a member of the group may give a file to it.
                os.chown(self._draft / drafted, -1, os.stat(old).st_gid)
            with contextlib.suppress(OSError):  # Some filesystems have no modes.
                os.chmod(self._draft / drafted, os.stat(old).st_mode & 0o777 | also)

    def _move(self, moves: list[tuple[Path, Path]]) -> None:
        for source, target in moves:
            os.replace(source, target)
            self.heartbeat()
        # So that a power cut can't keep a later step and lose this one.
        changed = {path.parent for move in moves for path in move if not path.is_relative_to(self._draft)}
        for folder in sorted(changed | {self.folder}, reverse=True) if moves else ():
            sync(folder)


class _DiskOutput(Output):
    """It keeps no buffer, and has the kernel start writing back early, so that the disk works while we do.

    What is on the disk leaves the cache, so that the next writes reuse its pages and push nothing else out.
    """

    is_shareable = True

    def __init__(self, folder: Path, draft: Path, heartbeat: Callable[[], None]) -> None:
        self._folder, self._draft, self._heartbeat = folder, draft, heartbeat
        self._descriptors: dict[str, int] = {}
        self._dirty: dict[str, tuple[int, int, int]] = {}
        """Where the bytes start and stop that each file has taken since its last write-back, and their number."""
        self._cached: deque[tuple[str, int, int]] = deque()

    def is_reachable(self) -> bool:
        with contextlib.suppress(OSError):
            return Disk().kind(self._draft) == "folder" and os.access(self._draft, os.W_OK)
        return False

    def write(self, name: str, position: int, data: bytes | memoryview) -> None:
        if name not in self._descriptors and len(self._descriptors) == _OPEN_FILES:
            self._finish(next(iter(self._descriptors)))
        try:
            if name not in self._descriptors:
                self._descriptors[name] = os.open(self._draft / name, os.O_WRONLY | os.O_NOFOLLOW)
            write_at(self._descriptors[name], position, data)
        except OSError as error:
            raise cannot_write(self._folder / name, error) from error
        start, stop, nbytes = self._dirty.pop(name, (position, position, 0))
        start, stop, nbytes = min(start, position), max(stop, position + len(data)), nbytes + len(data)
        if nbytes < _WRITE_BACK_BYTES:
            self._dirty[name] = start, stop, nbytes
        else:
            self._write_back(name, start, stop - start)

    def flush(self) -> dict[str, Any]:
        for name in [*self._descriptors]:
            self._finish(name)
        return {}

    def close(self) -> None:
        while self._descriptors:  # Only after a failure, which is the error to report.
            with contextlib.suppress(OSError):
                os.close(self._descriptors.popitem()[1])

    def _write_back(self, name: str, position: int, nbytes: int) -> None:
        start_write_back(self._descriptors[name], position, nbytes)
        self._cached.append((name, position, nbytes))
        if len(self._cached) > _WRITE_BACKS_CACHED:
            name, position, nbytes = self._cached.popleft()
            if name in self._descriptors:
                drop_from_cache(self._descriptors[name], position, nbytes)

    def _finish(self, name: str) -> None:
        descriptor = self._descriptors.pop(name)
        try:
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:  # On NFS and Lustre, a full quota shows only here.
            raise cannot_write(self._folder / name, error) from error
        self._heartbeat()


def similar(path: Path) -> Path | None:
    """One that exists, and differs from `path` by what look like typing errors."""
    found = Path()
    with contextlib.suppress(OSError, IndexError, ValueError):
        for part in path.parts:
            is_there = os.path.exists(found / part)
            found /= part if is_there else difflib.get_close_matches(part, os.listdir(found), 1, 0.8)[0]
        return None if found == path else found
    return None


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some filesystems can't sync a folder.
            raise
    finally:
        os.close(descriptor)


def _journal_in(draft: Path) -> bytes:
    try:
        return (draft / _JOURNAL_NAME).read_bytes()
    except OSError:
        return b""


def _remove_if_empty(folders: Sequence[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def _open(absolute: str) -> int:
    return _afresh(lambda path: os.open(path, os.O_RDONLY | os.O_NONBLOCK), absolute)  # Or a pipe would wait for ever.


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
