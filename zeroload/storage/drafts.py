"""Changing a folder in steps that a kill can't tear. New files wait in a hidden draft, and each goes live at once.

No lock is needed. A new transaction ends every other for its destination, dead or alive, and one that was overtaken
can change nothing more, and fails. A draft's name says whose it is, and it keeps a journal for whoever ends it.
"""

from __future__ import annotations

import errno
import os
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic

from zeroload.core import processes
from zeroload.core.catalog import Location
from zeroload.core.errors import CheckpointError
from zeroload.storage.base import FileSystem, L, RequestError, is_absence

DRAFT_PREFIX = ".zeroload-draft-"
UNTOUCHED = "The old checkpoint is untouched."
# What a mounted bucket answers when a file is opened again, cut to size or renamed.
_NOT_A_DISK = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)
_NAME = re.compile(re.escape(DRAFT_PREFIX) + r"[0-9a-f]{8}-[0-9a-f]{16}-(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})")
# The Trainer's drafts may hold the only copy of a checkpoint, and it clears them itself.
TRAINER_PREFIX = f"{DRAFT_PREFIX}trainer-"
# Twice the time after which ranks give up on a save that makes no progress.
_SILENT_SECONDS = 1200

in_use: set[str] = set()
"""The names of this process's drafts."""


def prefix(file_name: str | None = None) -> str:
    """Of the drafts for a folder, or for one file in it. Saves of different files leave each other's alone."""
    return f"{DRAFT_PREFIX}{zlib.crc32(os.fsencode(file_name or '')):08x}-"


def new_name(file_name: str | None = None) -> str:
    return f"{prefix(file_name)}{os.urandom(8).hex()}-{processes.host()}-{os.getpid()}"


def is_draft(name: str) -> bool:
    return name.startswith(DRAFT_PREFIX) and not name.startswith(TRAINER_PREFIX)


def is_abandoned(name: str, silent_seconds: float) -> bool:
    """Whether its writer is surely gone. Of a process on another host, only its silence tells."""
    owner = _NAME.fullmatch(name)
    if not owner or (silent_seconds > _SILENT_SECONDS and name not in in_use):
        return True
    if owner["host"] != processes.host():
        return False
    if int(owner["pid"]) == os.getpid():
        return name not in in_use
    return processes.is_gone(int(owner["pid"]))


class Output(ABC):
    """One process's writes to the files of a draft."""

    is_shareable = False
    """Whether several processes of one host may write to one file."""
    round_bytes: int | None = None
    """If it holds what comes out of order in memory, how much it may be given in any order."""

    def is_reachable(self) -> bool:
        """Whether this process can write to the draft."""
        return True

    @abstractmethod
    def write(self, name: str, position: int, data: bytes | memoryview) -> None: ...

    @abstractmethod
    def flush(self) -> dict[str, Any]:
        """Make what it can durable. Returns what `Transaction.prepare` needs to know of each file."""

    @abstractmethod
    def close(self) -> None:
        """Stop, after a failure too."""


class Transaction(ABC, Generic[L]):
    """Making one touches nothing. Its steps raise `OSError`, and each is durable before the next starts."""

    def __init__(self, folder: L, name: str, is_ours: Callable[[str], bool] = lambda name: False) -> None:
        """`name` is its draft's. `is_ours` knows what any of its kind may leave unfinished: a file, or a "folder/"."""
        self.folder, self.name, self._is_ours = folder, name, is_ours
        self.heartbeat: Callable[[], None] = lambda: None
        """Called as it gets on."""
        self.inherited: list[bytes] = []
        """The journals of the transactions that this one has ended."""
        self.sizes: Mapping[str, int] = {}
        self.interim: Mapping[str, str] = {}

    def __enter__(self) -> Transaction[L]:
        in_use.add(self.name)
        try:
            self.open()
            self.inherited = self._end_others()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, error_type: object, *rest: object) -> None:
        in_use.discard(self.name)
        self._close(has_failed=error_type is not None)

    @abstractmethod
    def open(self, journal: bytes = b"") -> None:
        """Make the draft. Entering does that, and ends the others."""

    @abstractmethod
    def create(self, sizes: Mapping[str, int], interim: Mapping[str, str], like: Sequence[str]) -> Any:
        """Start these files. Returns a ticket, with which any process can get an `Output` to fill them.

        Those in `interim` will first go live under that other name. One that replaces none is to be as open to
        readers as the first of `like` that exists.
        """

    @abstractmethod
    def prepare(self, receipts: Mapping[str, Any], small_files: Mapping[str, bytes], journal: bytes) -> None:
        """Take what the outputs' `flush` gave, and more files. Whatever can fail without harm fails here."""

    @abstractmethod
    def publish(self, names: Sequence[str]) -> None:
        """Each file replaces any of its name."""

    @abstractmethod
    def publish_interim(self) -> None:
        """The files can still be published under their own names afterwards."""

    @abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """Publish these bytes, whatever waits in the draft."""

    @abstractmethod
    def remove(self, names: Sequence[str]) -> None: ...

    @abstractmethod
    def journal(self) -> bytes:
        """Empty if there is none."""

    @abstractmethod
    def silent_seconds(self) -> float:
        """Since the draft last changed."""

    @abstractmethod
    def clear(self) -> None:
        """Remove the draft, whoever made it, and the folder if that leaves it empty."""

    @abstractmethod
    def _end_others(self) -> list[bytes]:
        """Their journals first become the lines of this one's, in case it too is killed before it has cleared up."""

    @abstractmethod
    def _close(self, has_failed: bool) -> None: ...

    def _rivals(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name.startswith(self.name[: len(prefix())]) and name != self.name]


class Writable(FileSystem[L]):
    @abstractmethod
    def begin(self, folder: L, name: str, is_ours: Callable[[str], bool]) -> Transaction[L]: ...

    @abstractmethod
    def output(self, folder: L, ticket: Any, heartbeat: Callable[[], None]) -> Output: ...


def cannot_write(path: Location, error: OSError, outcome: str = UNTOUCHED) -> CheckpointError:
    if is_absence(error):
        cause = (
            "its draft is gone, as happens when another job saves to the same place. "
            "Give each job its own, and call convert on one rank only"
        )
    elif isinstance(error, RequestError):
        cause = str(error)
    elif error.errno in _NOT_A_DISK:
        cause = (
            f"{error.strerror}. A save must reopen and rename its files, which a bucket that is mounted as a folder, "
            "as by mountpoint-s3, may not allow. Save to the bucket's s3:// URL, or to a disk"
        )
    else:
        cause = f"{error.strerror or error}. Check the free space, quota and permissions there, or save elsewhere"
    return CheckpointError(f"Can't write {path}: {cause}. {outcome}")
