"""Filling in a layout's files from many processes at once, with no buffer of our own.

Each writer puts its runs straight at their positions, and asks the kernel to start writing them back, so that the
disk works while we do. A zip member's CRC-32 is linear in its parts: shift each part's CRC by the bytes that follow
it, and the XOR of all of them, from any writers in any order, is the CRC of the whole.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import struct
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from zeroload.core.errors import CheckpointError
from zeroload.formats.layout import Layout
from zeroload.storage.positioned import write_at
from zeroload.storage.publish import cannot_write

# Small enough to stay in the CPU's cache between its checksum and its write.
_CHUNK_BYTES = 1 << 20
# Enough for the disk to get large requests.
_WRITE_BACK_BYTES = 4 << 20
# Writers go through the shards in order, so few are in use at once.
_OPEN_FILES = 32
_SYNC_FILE_RANGE_WRITE = 2
_CRC_POLYNOMIAL = 0xEDB88320


class Writer:
    """One process's writes to the draft in `folder`. Threads may share it."""

    def __init__(self, layout: Layout, folder: Path) -> None:
        self._layout = layout
        self._folder = folder
        self._lock = threading.Lock()
        self._open: dict[str, _Output] = {}
        self._written_bytes = 0
        self._crcs = [0] * len(layout.entries) if layout.format == "torch" else []

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            while self._open:  # Only after a failure, which is the error to report.
                with contextlib.suppress(OSError):
                    os.close(self._open.popitem()[1].descriptor)

    def write(self, entry_index: int, offset: int, data: memoryview) -> None:
        """Write an entry's elements from `offset` on."""
        if not data.nbytes:
            return
        data = data.cast("B")
        name, start = self._layout.places[entry_index]
        before, after = self._layout.entries[entry_index].around(offset, len(data))
        crc = 0
        for done in range(0, len(data), _CHUNK_BYTES):
            chunk = data[done : done + _CHUNK_BYTES]
            if self._crcs:
                crc = zlib.crc32(chunk, crc)
            with self._lock:
                output = self._output(name)
                with _writing(output.final_path):
                    output.write(start + before + done, chunk)
        crc = shift_crc(crc, after)
        with self._lock:
            self._written_bytes += len(data)
            if self._crcs:
                self._crcs[entry_index] ^= crc

    def finish(self) -> bytes:
        """Put everything on disk. Returns this writer's share of the checksums, and of the count of bytes."""
        with self._lock:
            while self._open:
                self._open.popitem()[1].finish()
            return struct.pack(f"<Q{len(self._crcs)}I", self._written_bytes, *self._crcs)

    def _output(self, name: str) -> _Output:
        if name not in self._open:
            if len(self._open) == _OPEN_FILES:
                self._open.pop(next(iter(self._open))).finish()
            self._open[name] = _Output(self._folder / name, self._layout.path(name))
        return self._open[name]


def merge_checksums(parts: Sequence[bytes]) -> bytes:
    """Join what writers' `finish` returned, or earlier merges of it. A process that had no writer may give b""."""
    written_bytes, crcs = 0, 0
    for part in parts:
        written_bytes += int.from_bytes(part[:8], "little")
        crcs ^= int.from_bytes(part[8:], "little")
    return written_bytes.to_bytes(8, "little") + crcs.to_bytes(max([8, *map(len, parts)]) - 8, "little")


def seal(layout: Layout, folder: Path, checksums: bytes) -> None:
    """Once every writer has finished, write the headers, directories and index."""
    written_bytes, *crcs = struct.unpack(f"<Q{len(checksums) // 4 - 2}I", checksums)
    if written_bytes != layout.nbytes:
        raise CheckpointError(
            f"{written_bytes:,} bytes were written for {layout.destination}, whose tensors have {layout.nbytes:,}. "
            "This is a bug in zeroload. The old checkpoint is untouched."
        )
    for file in layout.files:
        output = _Output(folder / file.name, layout.path(file.name))
        try:
            with _writing(output.final_path):
                for position, data in file.frame.parts(crcs[file.entries.start : file.entries.stop]):
                    write_at(output.descriptor, position, data)
        finally:
            output.finish()


def shift_crc(crc: int, nbytes: int) -> int:
    """What a part with this CRC-32 adds to the CRC of a whole in which `nbytes` follow it."""
    return _multiply(crc, _power(8 * nbytes)) if crc and nbytes else crc


def _multiply(left: int, right: int) -> int:
    """The product of two polynomials modulo CRC-32's. As in a CRC, the top bit is the constant term."""
    product = 0
    for bit in range(31, -1, -1):
        if left >> bit & 1:
            product ^= right
        right = right >> 1 ^ (_CRC_POLYNOMIAL if right & 1 else 0)
    return product


@functools.lru_cache(maxsize=4096)
def _power(exponent: int) -> int:
    """The polynomial x to this power."""
    if exponent < 32:
        return 1 << 31 - exponent
    return _multiply(_power(exponent // 2), _power(exponent - exponent // 2))


class _Output:
    def __init__(self, path: Path, final_path: Path) -> None:
        self.final_path = final_path
        self._pending_bytes = 0
        self._low = self._high = 0
        with _writing(final_path):
            self.descriptor = os.open(path, os.O_WRONLY | os.O_NOFOLLOW)

    def write(self, position: int, data: memoryview) -> None:
        write_at(self.descriptor, position, data)
        low, high = (self._low, self._high) if self._pending_bytes else (position, position)
        self._low, self._high = min(low, position), max(high, position + len(data))
        self._pending_bytes += len(data)
        if self._pending_bytes >= _WRITE_BACK_BYTES and (start_write_back := _sync_file_range()):
            # Only a hint: whatever goes wrong in it, fsync reports.
            start_write_back(self.descriptor, self._low, self._high - self._low, _SYNC_FILE_RANGE_WRITE)
            self._pending_bytes = 0

    def finish(self) -> None:
        with _writing(self.final_path):  # On NFS and Lustre, a full quota shows only here.
            try:
                os.fsync(self.descriptor)
            finally:
                os.close(self.descriptor)


@functools.cache
def _sync_file_range() -> Callable[[int, int, int, int], int] | None:
    """Linux's call to start write-back without waiting for it. Python doesn't wrap it."""
    function = getattr(ctypes.CDLL(None), "sync_file_range", None)
    if function is not None:
        function.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    return function


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_write(path, error) from error
