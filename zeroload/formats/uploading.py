"""Filling in a layout's files as multipart uploads, each by one process, with nothing put on a disk.

Runs are copied into the parts that they belong to, and a part is sent as soon as it is full, in whatever order. So
memory is the parts that are being sent, and those that the runs so far have left partly filled. A zip member's header
needs the member's checksum, so its part waits for the member's last run.
"""

from __future__ import annotations

import asyncio
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from itertools import zip_longest
from typing import Any, cast

from zeroload.core.errors import CheckpointError
from zeroload.formats.layout import Layout, PlannedFile
from zeroload.formats.writing import shift_crc
from zeroload.storage import uploads
from zeroload.storage.publish import cannot_write
from zeroload.storage.uploads import Upload
from zeroload.storage.urls import Url

# One connection to S3 carries a small part of what a host can send.
_PARTS_IN_FLIGHT = 12
# The tensors that a writer is given at once. Their runs may come in any order, so it may have to hold them all.
ROUND_BYTES = 64 << 20


class Uploader:
    """One process's files, which `drafts` names. Threads may share it."""

    def __init__(
        self, layout: Layout, drafts: Mapping[str, Upload], heartbeat: Callable[[], None] = lambda: None
    ) -> None:
        self._layout, self._heartbeat = layout, heartbeat
        self._bucket = cast(Url, layout.destination)
        self._files = {
            file.name: _Filling(file, layout, drafts[file.name]) for file in layout.files if file.name in drafts
        }
        self._lock = threading.Lock()
        self._sending: deque[tuple[_Filling, int, Future[Any]]] = deque()

    def __enter__(self) -> Uploader:
        return self

    def __exit__(self, *exception: object) -> None:
        wait([future for *_, future in self._sending])  # A part that lands after the abort would be kept, and billed.

    def write(self, entry_index: int, offset: int, data: memoryview) -> None:
        """Write an entry's elements from `offset` on."""
        if not data.nbytes:
            return
        data = data.cast("B")
        before, after = self._layout.entries[entry_index].around(offset, len(data))
        file = self._files[self._layout.places[entry_index][0]]
        crc = shift_crc(zlib.crc32(data), after) if file.frame.before else 0
        with self._lock:
            self._send(file, file.add(entry_index, before, data, crc))

    def finish(self) -> dict[str, list[str]]:
        """Wait until the store has everything. Returns the ETags of each file's parts."""
        with self._lock:
            for file in self._files.values():
                self._send(file, file.open())
            while self._sending:
                self._wait_for_one()
        for name, file in self._files.items():
            if not all(file.etags):
                raise CheckpointError(
                    f"Parts of {self._layout.path(name)} were never written. This is a bug in zeroload. "
                    "The old checkpoint is untouched."
                )
        return {name: file.etags for name, file in self._files.items()}

    def _send(self, file: _Filling, parts: Iterable[tuple[int, bytearray]]) -> None:
        for number, data in parts:
            while len(self._sending) >= _PARTS_IN_FLIGHT:
                self._wait_for_one()
            loop = self._bucket.store.loop
            future = asyncio.run_coroutine_threadsafe(file.upload.send(self._bucket, number, data), loop)
            self._sending.append((file, number, future))

    def _wait_for_one(self) -> None:
        file, number, future = self._sending[0]
        try:
            file.etags[number] = future.result()["ETag"]
        except OSError as error:
            raise cannot_write(self._layout.path(file.name), error) from error
        self._sending.popleft()
        self._heartbeat()


def rounds(layout: Layout, owners: Mapping[int, int]) -> list[list[int]]:
    """The entries, in groups that take each owner a bounded stretch further through its files."""
    stretches: dict[int, list[list[int]]] = {}
    room: dict[int, int] = {}
    for file in layout.files:
        for index in sorted(file.entries, key=lambda index: layout.places[index][1]):
            owner, nbytes = owners[index], layout.entries[index].nbytes
            if owner not in room or nbytes > room[owner]:
                stretches.setdefault(owner, []).append([])
                room[owner] = ROUND_BYTES
            stretches[owner][-1].append(index)
            room[owner] -= nbytes
    return [sorted(index for some in turn for index in some or ()) for turn in zip_longest(*stretches.values())]


class _Filling:
    """One file. Its methods give the parts that they have filled, with their numbers."""

    def __init__(self, file: PlannedFile, layout: Layout, upload: Upload) -> None:
        self.name, self.frame, self.upload = file.name, file.frame, upload
        self._first = file.entries.start
        self._part_bytes = uploads.part_bytes(file.frame.size, uploads.PART_BYTES)
        self.etags = [""] * -(-file.frame.size // self._part_bytes)
        self._lacking = [layout.entries[index].nbytes for index in file.entries]
        self._unfinished = len(self._lacking)
        self._crcs = [0] * len(self._lacking)
        self._parts: dict[int, tuple[bytearray, int]] = {}
        self._is_open = False

    def open(self) -> Iterator[tuple[int, bytearray]]:
        if not self._is_open:
            self._is_open = True
            yield from self._put(0, self.frame.opening)
            yield from self._frame([at for at, nbytes in enumerate(self._lacking) if not nbytes])

    def add(self, entry_index: int, before: int, data: memoryview, crc: int) -> Iterator[tuple[int, bytearray]]:
        yield from self.open()
        at = entry_index - self._first
        self._crcs[at] ^= crc
        self._lacking[at] -= len(data)
        yield from self._put(self.frame.starts[at] + before, data)
        if not self._lacking[at]:
            yield from self._frame([at])

    def _frame(self, finished: list[int]) -> Iterator[tuple[int, bytearray]]:
        """What could not be known until these entries were."""
        frame = self.frame
        self._unfinished -= len(finished)
        for at in finished:
            header = frame.before(at, self._crcs[at]) if frame.before else b""
            yield from self._put(frame.starts[at] - len(header), header)
        if frame.closing and not self._unfinished:
            end = frame.closing(self._crcs)
            yield from self._put(frame.size - len(end), end)

    def _put(self, position: int, data: bytes | memoryview) -> Iterator[tuple[int, bytearray]]:
        rest = memoryview(data)
        while rest:
            number, start = divmod(position, self._part_bytes)
            size = min(self._part_bytes, self.frame.size - number * self._part_bytes)
            part, filled = self._parts.pop(number) if number in self._parts else (bytearray(size), 0)
            count = min(len(rest), size - start)
            memoryview(part)[start : start + count] = rest[:count]
            if filled + count == size:
                yield number, part
            else:
                self._parts[number] = part, filled + count
            position, rest = position + count, rest[count:]
