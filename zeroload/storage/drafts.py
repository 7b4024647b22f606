"""A draft's name, which says whose it is, and its journal, which says what a kill may have left in the destination."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import socket
import zlib
from pathlib import Path
from typing import NamedTuple

import psutil

from zeroload.storage.folder import DRAFT_PREFIX, stays_inside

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
    return f"{prefix(file_name)}{os.urandom(8).hex()}-{_host()}-{os.getpid()}"


def is_draft(name: str) -> bool:
    return name.startswith(DRAFT_PREFIX) and not name.startswith(TRAINER_PREFIX)


def is_abandoned(name: str, silent_seconds: float) -> bool:
    """Whether its writer is surely gone. Of a process on another host, only its silence tells."""
    owner = _NAME.fullmatch(name)
    if not owner or (silent_seconds > _SILENT_SECONDS and name not in in_use):
        return True
    if owner["host"] != _host():
        return False
    if int(owner["pid"]) == os.getpid():
        return name not in in_use
    try:
        return bool(psutil.Process(int(owner["pid"])).status() == psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


@functools.cache
def _host() -> str:
    """The same for just those processes that see each other's ids."""
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return f"{zlib.crc32(repr(facts).encode()):08x}"


class Journal(NamedTuple):
    """Written before a folder changes. While that shows one of `saves`, the `files` not in use are left over."""

    saves: list[str | None]
    """The identity of the folder's weights before the change, and after it. None stands for no weights."""
    files: dict[str, int | None]
    """Those that are added and removed, with a size where the name alone doesn't show that it is ours."""

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @staticmethod
    def decode(text: bytes) -> Journal:
        """An empty one if the save was killed before it had written this, and so before it changed anything."""
        try:
            saves, files = json.loads(text).values()
            return Journal(list(saves), {name: size for name, size in files.items() if stays_inside(name)})
        except (AttributeError, TypeError, ValueError):
            return Journal([], {})
