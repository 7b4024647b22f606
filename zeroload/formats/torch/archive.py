"""Zip archives, read and laid out by position. `zipfile` parses a directory; we need to know where each member lies.

A stored member is a range of the file. A deflated one can only be read forwards, so the archive keeps a bounded number
of decompressor states, and each read goes on from the nearest one before it.
"""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from zeroload.core import limits
from zeroload.core.catalog import Readable
from zeroload.core.checksums import Block, Checked, crc32
from zeroload.core.errors import CheckpointError
from zeroload.formats.base import Frame, damaged
from zeroload.formats.views import Storage
from zeroload.storage.base import File

MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_CHUNK_BYTES = 1 << 20
# A state is about 40 KiB and at most one piece of input.
_INPUT_BYTES = 64 << 10
_STATES = 128
_STATE_EVERY_BYTES = 16 << 20
# Deflate can't do better, so a member that claims more is lying.
_BEST_RATIO = 1032
# torch pads each member's header so that its bytes start on a multiple of this.
_ALIGNMENT = 64
# Beyond the name: the zip64 field, and the padding with its own heading.
_MOST_EXTRA_BYTES = 28 + 4 + _ALIGNMENT
_HAS_DESCRIPTOR = 8
_NO_CRC = 0  # What torch writes when it is told to skip checksums.
_ZIP64 = 45  # The version of the zip format that has 64-bit sizes.
_ELSEWHERE = 0xFFFFFFFF  # In a 32-bit field: "see the zip64 field".
_DATE = 0x21  # 1 January 1980, so that equal weights give equal files.
_PADDING_FIELD = 0x4246
_LOCAL = struct.Struct("<4s5H3I2H")
_LOCAL_EXTRA = struct.Struct("<2H2Q2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_CENTRAL_EXTRA = struct.Struct("<2H3Q")
_END = struct.Struct("<4sQ2H2I4Q" + "4sIQI" + "4s4H2IH")


class Archive:
    def __init__(self, file: File) -> None:
        self.file = file
        self.states: deque[_Inflater] = deque(maxlen=_STATES)
        try:
            with zipfile.ZipFile(_Stream(file)) as directory:
                self.members = {member.filename: member for member in directory.infolist()}
                # Each member's own header would cost a request.
                self._starts = _aligned_starts(directory.infolist(), directory.start_dir) if file.is_remote else {}
        except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
            raise CheckpointError(
                f"{file.path} is truncated or damaged: it starts as a zip archive, but has no usable directory at its "
                f"end ({error}). Copy or download it again."
            ) from error

    def locate(self, name: str) -> Storage:
        member = self.members.get(name)
        if member is None:
            raise self.damaged(f"its member {name!r} is missing")
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise CheckpointError(
                f"{self.file.path} is encrypted, or compressed by a method other than deflate. Zip it again plainly."
            )
        if member.header_offset < 0:
            raise self.damaged(f"its member {name!r} starts before the file does")
        if member.header_offset in self._starts:
            return Storage(self.file, self._starts[member.header_offset], member.file_size)
        magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(self.file.read(member.header_offset, _LOCAL_HEADER.size))
        start = member.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
        stored = member.compress_type == zipfile.ZIP_STORED
        if magic != MAGIC or member.file_size > member.compress_size * (1 if stored else _BEST_RATIO):
            raise self.damaged(f"the header of its member {name!r} is wrong")
        self.file.require(start + member.compress_size)
        if stored:
            return Storage(self.file, start, member.file_size)
        return Storage(_Deflated(self, member, start), 0, member.file_size)

    def read(self, name: str, limit_bytes: int) -> bytes:
        """A whole member, with its checksum checked."""
        storage = self.locate(name)
        if storage.nbytes > limit_bytes:
            raise CheckpointError(
                f"{name!r} in {self.file.path} has {storage.nbytes:,} bytes, over the limit of {limit_bytes:,}. "
                "Save the state dict on its own."
            )
        data = bytearray(storage.nbytes)
        storage.source.read_into(storage.start, memoryview(data))
        if self.members[name].CRC not in (crc32(data), _NO_CRC):
            raise self.damaged(f"the checksum of its member {name!r} doesn't match")
        return bytes(data)

    def with_checksums(self, storages: Mapping[str, Storage]) -> dict[Readable, Checked]:
        """Have these members, as `locate` gave them, checked as they are read. Returns what replaced each source."""
        blocks: dict[Readable, list[Block]] = {}
        for name, storage in storages.items():
            if (crc := self.members[name].CRC) != _NO_CRC:
                blocks.setdefault(storage.source, []).append(Block(storage.start, storage.nbytes, crc))
        checked = {source: Checked(source, self.file.path, some) for source, some in blocks.items()}
        for storage in storages.values():
            storage.source = checked.get(storage.source, storage.source)
        return checked

    def damaged(self, cause: str) -> CheckpointError:
        return damaged(self.file, cause)


def _aligned_starts(members: list[zipfile.ZipInfo], end: int) -> dict[int, int]:
    """Where the bytes after each header start, if the directory shows that all lie as torch lays them out.

    That is: stored, aligned, and with nothing between one and the next header but a descriptor of 16 or 24 bytes.
    """
    starts = {}
    for member in sorted(members, key=lambda member: -member.header_offset):
        descriptor_bytes = (end - member.file_size) % _ALIGNMENT
        start = end - member.file_size - descriptor_bytes
        extra_bytes = start - member.header_offset - _LOCAL_HEADER.size - len(member.filename.encode())
        if (
            (member.compress_type, member.compress_size) != (zipfile.ZIP_STORED, member.file_size)
            or descriptor_bytes not in ((16, 24) if member.flag_bits & _HAS_DESCRIPTOR else (0,))
            or not 0 <= extra_bytes < _MOST_EXTRA_BYTES
        ):
            return {}
        starts[member.header_offset], end = start, member.header_offset
    return starts


class _Inflater(NamedTuple):
    member: zipfile.ZipInfo
    produced: int
    consumed: int
    decompressor: Any


class _Deflated:
    in_order = True
    """It can only be read from its start, or from where an earlier read ended."""

    def __init__(self, archive: Archive, member: zipfile.ZipInfo, start: int) -> None:
        self._archive = archive
        self._member = member
        self._start = start

    def read_into(self, position: int, into: memoryview) -> None:
        archive, member = self._archive, self._member
        earlier = [state for state in archive.states.copy() if state.member is member and state.produced <= position]
        beginning = _Inflater(member, 0, 0, zlib.decompressobj(-zlib.MAX_WBITS))
        _, produced, consumed, decompressor = max(earlier, key=lambda state: state.produced, default=beginning)
        decompressor = decompressor.copy()  # Saved states never change, so threads can share them.
        stop, saved = position + len(into), produced
        while produced < stop:
            data = decompressor.unconsumed_tail
            if not data:
                data = archive.file.read(self._start + consumed, min(_INPUT_BYTES, member.compress_size - consumed))
                consumed += len(data)
            wanted = min(_CHUNK_BYTES, (position if produced < position else stop) - produced)
            try:
                chunk = decompressor.decompress(data, wanted)
            except zlib.error as error:
                raise archive.damaged(f"its member {member.filename!r} doesn't decompress") from error
            if not chunk and (not data or decompressor.eof):
                raise archive.damaged(f"its member {member.filename!r} ends early")
            if produced >= position:
                into[produced - position : produced - position + len(chunk)] = chunk
            produced += len(chunk)
            if produced < member.file_size and (produced == stop or produced - saved >= _STATE_EVERY_BYTES):
                archive.states.append(_Inflater(member, produced, consumed, decompressor.copy()))
                saved = produced


class _Stream(io.RawIOBase):
    """For `zipfile`, to read a directory."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._file.size)[whence]) < 0:
            raise OSError("before the start of the file")
        self._position = position
        return position

    def read(self, length: int = -1) -> bytes:
        left = max(0, self._file.size - self._position)
        length = left if length < 0 else min(length, left)
        if length > limits.DIRECTORY_BYTES:
            raise CheckpointError(
                f"The zip directory of {self._file.path} is over the limit of {limits.DIRECTORY_BYTES:,} bytes."
            )
        data = self._file.read(self._position, length)
        self._position += length
        return data


class _Member(NamedTuple):
    name: bytes
    header: int
    start: int
    nbytes: int


def frame(known: Mapping[str, bytes], sizes: Mapping[str, int]) -> Frame:
    """A zip64 archive of stored members: the `known` ones, and then those of `sizes`, which others fill in."""
    members, end = [], 0
    for name, nbytes in ({name: len(data) for name, data in known.items()} | dict(sizes)).items():
        path = f"archive/{name}".encode()
        start = end + _LOCAL.size + len(path) + _LOCAL_EXTRA.size
        members.append(_Member(path, end, start + -start % _ALIGNMENT, nbytes))
        end = members[-1].start + nbytes
    directory_bytes = sum(_CENTRAL.size + len(member.name) + _CENTRAL_EXTRA.size for member in members)
    known_crcs, filled = list(map(crc32, known.values())), members[len(known) :]

    def sealing(crcs: Sequence[int]) -> tuple[int, bytes]:
        directory = map(_central_header, members, [*known_crcs, *crcs])
        return end, b"".join(directory) + _end(len(members), end, directory_bytes)

    return Frame(
        end + directory_bytes + _END.size,
        [member.start for member in filled],
        b"".join(map(bytes.__add__, map(_local_header, members, known_crcs), known.values())),
        lambda index, crc: _local_header(filled[index], crc),
        sealing,
    )


def _local_header(member: _Member, crc: int) -> bytes:
    name, size = member.name, member.nbytes
    extra_bytes = member.start - member.header - _LOCAL.size - len(name)
    padding = extra_bytes - _LOCAL_EXTRA.size
    fixed = _LOCAL.pack(b"PK\3\4", _ZIP64, 0, 0, 0, _DATE, crc, _ELSEWHERE, _ELSEWHERE, len(name), extra_bytes)
    return fixed + name + _LOCAL_EXTRA.pack(1, 16, size, size, _PADDING_FIELD, padding) + bytes(padding)


def _central_header(member: _Member, crc: int) -> bytes:
    name, size = member.name, member.nbytes
    sizes = (_ELSEWHERE, _ELSEWHERE, len(name), _CENTRAL_EXTRA.size)
    fixed = _CENTRAL.pack(b"PK\1\2", _ZIP64, _ZIP64, 0, 0, 0, _DATE, crc, *sizes, 0, 0, 0, 0, _ELSEWHERE)
    return fixed + name + _CENTRAL_EXTRA.pack(1, 24, size, size, member.header)


def _end(count: int, start: int, nbytes: int) -> bytes:
    record = (b"PK\6\6", 44, _ZIP64, _ZIP64, 0, 0, count, count, nbytes, start)
    locator = (b"PK\6\7", 0, start + nbytes, 1)
    short = min(count, 0xFFFF)
    return _END.pack(
        *record, *locator, b"PK\5\6", 0, 0, short, short, min(nbytes, _ELSEWHERE), min(start, _ELSEWHERE), 0
    )
