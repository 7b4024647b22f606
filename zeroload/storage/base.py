"""What a disk and every store have in common: a `FileSystem`, its `File`s, and the errors of both."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from pathlib import PurePosixPath
from typing import Any, Generic, Literal, NamedTuple, TypeGuard, TypeVar

from zeroload.core.catalog import Location
from zeroload.core.errors import CheckpointError

L = TypeVar("L", bound=Location)
Kind = Literal["file", "folder", "other"]

_CONTROL = re.compile("[\x00-\x1f\ud800-\udfff]")

likely_names: list[tuple[str, ...]] = []
"""What to ask for by name where a server can't list a folder, in rounds. If the first finds nothing, it is empty."""


class SourceError(CheckpointError):
    """The source, as it was given, doesn't lead to one checkpoint that we can reach. Nothing need be damaged."""


class RequestError(OSError):
    """A request to a store failed. The text is all ours, since the libraries' can hold a signed URL or a key."""

    def __init__(self, text: str, status: int = 0, code: str = "", may_pass: bool = False) -> None:
        super().__init__(text)
        self.status, self.code, self.may_pass = status, code, may_pass
        self.pause_seconds = 0.0
        """That the server asked for."""

    @property
    def is_absence(self) -> bool:
        """A bucket that doesn't exist is a mistake, and not a run that has yet to start."""
        return self.status in (404, 410) and self.code != "NoSuchBucket"

    @property
    def is_denial(self) -> bool:
        return self.status in (401, 403)


class Description(NamedTuple):
    """Enough for another process to read the same version of a file."""

    path: Location
    version: tuple[Any, int, Any]
    """What tells it from other files, its size, and its time or its ETag."""
    absolute: str = ""


class File(ABC):
    """One version of a path, read by position from any thread. A read gives that version's bytes or an error."""

    is_remote = False
    """Whether each read is a request to a store."""

    def __init__(self, description: Description) -> None:
        self.description = description
        self.path, self.version, self.size = description.path, description.version, description.version[1]

    @abstractmethod
    def read_into(self, position: int, into: memoryview) -> None:
        """Fill `into` with the bytes from `position` on, or raise `CheckpointError`."""

    def read(self, position: int, length: int) -> bytes:
        self.require(position + length)
        data = bytearray(length)
        self.read_into(position, memoryview(data))
        return bytes(data)

    def require(self, size: int) -> None:
        if size > self.size:
            raise CheckpointError(
                f"{self.path} is truncated: it has {self.size:,} bytes and needs at least {size:,}. "
                "Copy or download it again."
            )

    def require_current(self) -> None:  # noqa: B027
        """Raise unless the path still leads to this version."""

    def close(self) -> None:  # noqa: B027
        """Give up what it holds. Later reads still work, as long as the path leads to this version."""

    def __enter__(self) -> File:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _changed(self) -> CheckpointError:
        return CheckpointError(f"{self.path} changed while it was being read. Try again once it has been written.")


class FileSystem(ABC, Generic[L]):
    """Its methods raise `OSError`. One that can be written is a `drafts.Writable`."""

    threads = 1
    """How many calls it is worth making at once."""

    @abstractmethod
    def open(self, path: L) -> File: ...

    @abstractmethod
    def reopen(self, description: Description) -> File:
        """It touches nothing until it is read, and then insists on that version."""

    @abstractmethod
    def kind(self, path: L) -> Kind | None: ...

    @abstractmethod
    def list(self, folder: L) -> set[str]:
        """The names directly inside."""


def cannot_read(path: Location, error: OSError) -> CheckpointError:
    if is_absence(error):
        cause = "it is a link to a file that is gone" if os.path.islink(path) else "it is missing"
        return CheckpointError(f"Can't read {path}: {cause}. Copy or download it again.")
    if isinstance(error, RequestError):
        return SourceError(f"Can't read {path}: {error}.")
    return SourceError(f"Can't read {path}: {error.strerror or error}. Check its permissions and its disk.")


def is_absence(error: OSError) -> bool:
    return error.is_absence if isinstance(error, RequestError) else isinstance(error, FileNotFoundError)


def stays_inside(name: object) -> TypeGuard[str]:
    """Whether a name from a file is a path below its folder. Links are followed later, as the Hub cache needs."""
    if not isinstance(name, str) or _CONTROL.search(name):
        return False
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts
