"""Laying out a `torch.save` file before its tensors are known, so that many processes can fill it in.

It is a zip64 archive of stored members: the pickle, then one storage for each entry, each starting on a multiple of
64 bytes, as `torch.load(mmap=True)` likes. The pickle uses only what `torch.load(weights_only=True)` accepts.
"""

from __future__ import annotations

import json
import math
import pickle
import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from zeroload.core.catalog import BytesTensor
from zeroload.core.dtypes import ITEMSIZE
from zeroload.formats.frame import Entry, Extras, Frame
from zeroload.formats.torch.objects import Array
from zeroload.formats.torch.torch_file import OUR_MARK, STORAGE_CLASSES

_ALIGNMENT = 64
_ZIP64 = 45  # The version of the zip format that has 64-bit sizes.
_ELSEWHERE = 0xFFFFFFFF  # In a 32-bit field: "see the zip64 field".
_DATE = 0x21  # 1 January 1980, so that equal weights give equal files.
_PADDING_FIELD = 0x4246
_LOCAL = struct.Struct("<4s5H3I2H")
_LOCAL_EXTRA = struct.Struct("<2H2Q2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_CENTRAL_EXTRA = struct.Struct("<2H3Q")
_END = struct.Struct("<4sQ2H2I4Q" + "4sIQI" + "4s4H2IH")


class _Member(NamedTuple):
    name: bytes
    header: int
    start: int
    nbytes: int
    data: bytes | None
    """None for an entry, whose bytes others write."""


def frame(entries: Sequence[Entry], extras: Extras) -> Frame:
    pickler = _Pickler(len(entries))
    members: list[_Member] = []

    def add(name: str, nbytes: int, data: bytes | None = None) -> None:
        path = f"archive/{name}".encode()
        header = members[-1].start + members[-1].nbytes if members else 0
        start = header + _LOCAL.size + len(path) + _LOCAL_EXTRA.size
        members.append(_Member(path, header, start + -start % _ALIGNMENT, nbytes, data))

    small = {"data.pkl": pickler.state_dict(entries, extras), "byteorder": b"little", "version": b"3\n"}
    mark = json.dumps(extras.identity).encode() if extras.identity else b""
    for name, data in (small | {OUR_MARK: mark} | pickler.storages).items():
        add(name, len(data), data)
    for index, entry in enumerate(entries):
        add(f"data/{index}", entry.nbytes)
    directory_start = members[-1].start + members[-1].nbytes
    directory_bytes = sum(_CENTRAL.size + len(member.name) + _CENTRAL_EXTRA.size for member in members)

    known = [(member, member.data) for member in members if member.data is not None]
    known_crcs, filled = [zlib.crc32(data) for _, data in known], members[len(known) :]

    def closing(crcs: Sequence[int]) -> bytes:
        directory = map(_central_header, members, [*known_crcs, *crcs])
        return b"".join(directory) + _end(len(members), directory_start, directory_bytes)

    return Frame(
        directory_start + directory_bytes + _END.size,
        [member.start for member in filled],
        b"".join(_local_header(member, crc) + data for (member, data), crc in zip(known, known_crcs, strict=True)),
        lambda index, crc: _local_header(filled[index], crc),
        closing,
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


class _Pickler:
    """Protocol 2, written by hand: the standard pickler would need torch's classes to name them."""

    def __init__(self, first_key: int) -> None:
        self.storages: dict[str, bytes] = {}
        """The members that hold the tensors of extra state."""
        self._first_key = first_key
        self._memo: dict[str, int] = {}

    def state_dict(self, entries: Sequence[Entry], extras: Extras) -> bytes:
        parts = [pickle.PROTO, b"\2", self._ordered_dict(), pickle.MARK]
        for key, entry in enumerate(entries):
            parts += (_string(name) + self._tensor(key, entry.shape, entry.dtype) for name in entry.names)
        parts += (_string(name) + self._value(value) for name, value in extras.extra_state.items())
        metadata = self._value({"_metadata": {name: {"version": version} for name, version in extras.versions.items()}})
        return b"".join([*parts, pickle.SETITEMS, metadata, pickle.BUILD, pickle.STOP])

    def _ordered_dict(self) -> bytes:
        return self._global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE

    def _tensor(self, key: int, shape: Sequence[int], dtype: str, attributes: object = None) -> bytes:
        typed = dtype in STORAGE_CLASSES
        function = self._global("torch._utils", "_rebuild_tensor_v2" if typed else "_rebuild_tensor_v3")
        kind = (
            self._global("torch", STORAGE_CLASSES[dtype]) if typed else self._global("torch.storage", "UntypedStorage")
        )
        count = math.prod(shape) * (1 if typed else ITEMSIZE[dtype])
        storage = _tuple(_string("storage"), kind, _string(str(key)), _string("cpu"), _integer(count))
        strides = [math.prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape))]
        view = (_integer(0), _tuple(*map(_integer, shape)), _tuple(*map(_integer, strides)))
        hooks = self._ordered_dict()
        last = b"" if typed else self._global("torch", dtype)
        arguments = _tuple(storage + pickle.BINPERSID, *view, pickle.NEWFALSE, hooks, last)
        if attributes is None:
            return function + arguments + pickle.REDUCE
        arguments = _tuple(function, self._global("torch", "Tensor"), arguments, self._value(attributes))
        return self._global("torch._tensor", "_rebuild_from_type_v2") + arguments + pickle.REDUCE

    def _value(self, value: Any) -> bytes:
        match value:
            case None:
                return pickle.NONE
            case bool():
                return pickle.NEWTRUE if value else pickle.NEWFALSE
            case int():
                return _integer(value)
            case float():
                return pickle.BINFLOAT + struct.pack(">d", value)
            case str():
                return _string(value)
            case bytes():
                arguments = _tuple(_string(value.decode("latin1")), _string("latin1"))
                return self._global("_codecs", "encode") + arguments + pickle.REDUCE
            case tuple():
                return _tuple(*map(self._value, value))
            case list():
                return b"".join([pickle.EMPTY_LIST, pickle.MARK, *map(self._value, value), pickle.APPENDS])
            case set():  # Sorted, since each process orders a set in its own way.
                function = self._global("builtins", "set")
                return function + _tuple(self._value(sorted(value, key=repr))) + pickle.REDUCE
            case dict():
                items = (self._value(key) + self._value(item) for key, item in value.items())
                return b"".join([pickle.EMPTY_DICT, pickle.MARK, *items, pickle.SETITEMS])
            case Array():  # `weights_only` refuses NumPy's own pickles, so it is a tensor that says what it was.
                key = self._first_key + len(self.storages)
                self.storages[f"data/{key}"] = value.data
                was = [value.dtype, None if value.is_scalar else list(value.shape)]
                return self._tensor(key, *value.as_tensor(), {"numpy": was})
            case BytesTensor():
                key = self._first_key + len(self.storages)
                self.storages[f"data/{key}"] = value.data
                return self._tensor(key, value.shape, value.dtype)
        raise TypeError(f"Extra state must be frozen plain data, and holds a {type(value).__name__}.")

    def _global(self, module: str, name: str) -> bytes:
        """Spelled out the first time, so calls must come in the order of the pickle."""
        text = f"{module}\n{name}\n"
        if text in self._memo:
            return pickle.BINGET + bytes([self._memo[text]])
        self._memo[text] = len(self._memo)
        return pickle.GLOBAL + text.encode() + pickle.BINPUT + bytes([self._memo[text]])


def _string(text: str) -> bytes:
    raw = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + len(raw).to_bytes(4, "little") + raw


def _integer(value: int) -> bytes:
    if 0 <= value < 256:
        return pickle.BININT1 + bytes([value])
    if -(1 << 31) <= value < 1 << 31:
        return pickle.BININT + value.to_bytes(4, "little", signed=True)
    length = value.bit_length() // 8 + 1
    return pickle.LONG1 + bytes([length]) + value.to_bytes(length, "little", signed=True)


def _tuple(*items: bytes) -> bytes:
    return b"".join([pickle.MARK, *items, pickle.TUPLE])
