"""The safetensors format: an 8-byte length, a JSON header of that length, and the tensors' bytes with no gaps.

The format has no ties and no values but tensors. We keep both in one metadata entry, with the checksums
(docs/formats.md).
"""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from typing import Any

from zeroload.core import limits
from zeroload.core.catalog import Catalog
from zeroload.core.checksums import Block, Checked
from zeroload.core.dtypes import ITEMSIZE
from zeroload.core.errors import UnsupportedError
from zeroload.formats import plain
from zeroload.formats.base import Entry, Extras, Format, Frame, damaged, is_signed, our_facts, parse_json, signed
from zeroload.formats.unpickling import as_key
from zeroload.formats.views import Storage, View
from zeroload.storage.base import File, stays_inside

_VERSION = 1
_METADATA = "__metadata__"
# Our headers start with their own checksum, and then those of the tensors.
_OPENING, _BETWEEN = rb'"__metadata__":{"zeroload":"{\"crc32\":\"', rb"\",\"tensor_crc32\":\""
# torch counts pairs of 4-bit floats in the last dimension, and safetensors counts single ones.
_FLOAT4 = "float4_e2m1fn_x2"
_DTYPES = {
    "BOOL": "bool",
    "F4": _FLOAT4,
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def is_safetensors(head: bytes) -> bool:
    # No header is 4 GiB long, and no text has zero bytes there.
    return head[4:8] == bytes(4) and head[8:].lstrip()[:1] == b"{"


def read(file: File) -> Catalog:
    length = int.from_bytes(file.read(0, 8), "little")
    if length > limits.HEADER_BYTES:
        raise damaged(file, f"its header claims {length:,} bytes, over the limit of {limits.HEADER_BYTES:,}")
    text = file.read(8, length)
    has_checksums = is_signed(file, text, _OPENING)
    try:
        header = parse_json(text)
    except ValueError as error:
        raise damaged(file, f"its header is not valid JSON ({error})") from error
    if not isinstance(header, dict) or len(header) > limits.TENSORS:
        raise damaged(file, f"its header is not a table of tensors within the limit of {limits.TENSORS:,}")
    metadata = header.pop(_METADATA, None)
    catalog = Catalog(str(file.path))
    extents, storages = [], []
    for name, entry in header.items():
        try:
            code, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
            dtype = _DTYPES.get(code)
        except (KeyError, TypeError, ValueError):
            raise damaged(file, f"the entry for {name!r} is malformed") from None
        if not (limits.is_shape(shape) and limits.is_count(begin) and limits.is_count(end) and begin <= end):
            raise damaged(file, f"the entry for {name!r} is malformed")
        extents.append((begin, end))
        if dtype == _FLOAT4 and shape and shape[-1] % 2 == 0:
            shape = [*shape[:-1], shape[-1] // 2]
        elif dtype is None or dtype == _FLOAT4:
            catalog.unreadable[name] = f"torch has no tensor of dtype {code} and shape {shape}"
            continue
        storages.append(Storage(file, 8 + length + begin, end - begin))
        view = catalog.tensors[name] = View(storages[-1], tuple(shape), dtype)
        if view.nbytes != end - begin:
            raise damaged(file, f"{name!r} has {end - begin:,} bytes, and its shape needs {view.nbytes:,}")
    _check_extents(file, extents, 8 + length)
    if has_checksums:
        _add_checksums(file, catalog, storages, text.partition(_BETWEEN)[2][: 8 * len(storages)])
    if isinstance(metadata, dict):
        if "zeroload" in metadata:
            _add_metadata(file, catalog, metadata.pop("zeroload"))
        catalog.metadata = {key: value for key, value in metadata.items() if isinstance(value, str)}
    return catalog


def frame(entries: Sequence[Entry], extras: Extras) -> Frame:
    starts, size = [0] * len(entries), 0
    # Widest elements first, so that every tensor is aligned although there are no gaps.
    for index in sorted(range(len(entries)), key=lambda index: -ITEMSIZE[entries[index].dtype]):
        starts[index] = size
        size += entries[index].nbytes
    header: dict[str, Any] = {_METADATA: _metadata(entries, extras)}
    for entry, start in zip(entries, starts, strict=True):
        name, shape = entry.names[0], entry.shape
        if entry.dtype not in _CODES or name == _METADATA or (entry.dtype == _FLOAT4 and not shape):
            raise UnsupportedError(f'safetensors can\'t hold {name!r}, of dtype {entry.dtype}. Use format="torch".')
        if entry.dtype == _FLOAT4:
            shape = (*shape[:-1], shape[-1] * 2)
        header[name] = {"dtype": _CODES[entry.dtype], "shape": shape, "data_offsets": (start, start + entry.nbytes)}
    try:
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise UnsupportedError(
            'safetensors can\'t hold a name that is not valid Unicode. Use format="torch".'
        ) from error
    rest = text.partition(_BETWEEN)[2]

    def with_checksums(crcs: Sequence[int]) -> bytes:
        text = signed(_OPENING, _BETWEEN + struct.pack(f">{len(crcs)}I", *crcs).hex().encode() + rest)
        return text + b" " * (-len(text) % 8)

    length = len(with_checksums([0] * len(entries)))
    if length > limits.HEADER_BYTES:
        raise UnsupportedError(
            f"The header would have {length:,} bytes, and safetensors reads at most {limits.HEADER_BYTES:,}. "
            'Use a smaller max_shard_size, or format="torch".'
        )
    starts = [8 + length + start for start in starts]
    return Frame(
        8 + length + size, starts, b"", None, lambda crcs: (0, length.to_bytes(8, "little") + with_checksums(crcs))
    )


def _metadata(entries: Sequence[Entry], extras: Extras) -> dict[str, str]:
    ties = {alias: entry.names[0] for entry in entries for alias in entry.names[1:]}
    extra = {name: plain.to_json(value) for name, value in extras.extra_state.items()}
    ours = {"crc32": "", "tensor_crc32": "", "version": _VERSION, "ties": ties, "extra_state": extra}
    optional = {"module_versions": extras.versions, "training_state": extras.state_folder, **extras.identity}
    ours |= {key: value for key, value in optional.items() if value}
    return {"zeroload": json.dumps(ours, separators=(",", ":")), "format": "pt", **extras.metadata}


def _add_checksums(file: File, catalog: Catalog, storages: list[Storage], digits: bytes) -> None:
    try:
        crcs = struct.unpack(f">{len(storages)}I", bytes.fromhex(digits.decode()))
    except (ValueError, struct.error):
        raise damaged(file, "its checksums are malformed") from None
    blocks = (Block(storage.start, storage.nbytes, crc) for storage, crc in zip(storages, crcs, strict=True))
    checked = Checked(file, file.path, blocks)
    for storage in storages:
        storage.source = checked
    catalog.checks.append(checked.check)


def _add_metadata(file: File, catalog: Catalog, text: object) -> None:
    try:
        ours = parse_json(text.encode()) if isinstance(text, str) else None
    except ValueError:
        ours = None
    match ours:
        case {"version": int(version)} if version > _VERSION:
            raise UnsupportedError(
                f"{file.path} has zeroload metadata of version {version}, and this release reads up to {_VERSION}. "
                "Upgrade zeroload."
            )
        case {"version": 1, "ties": dict(ties), "extra_state": dict(extra), **optional} if len(ties) <= limits.TENSORS:
            versions, state = optional.get("module_versions", {}), optional.get("training_state")
        case _:
            raise damaged(file, "its zeroload metadata is malformed")
    if not isinstance(versions, dict) or not all(map(limits.is_count, versions.values())):
        raise damaged(file, "its modules' versions are malformed")
    catalog.versions = versions
    if state is not None and not stays_inside(state):
        raise damaged(file, "it names training state outside its folder")
    catalog.facts = our_facts(optional)._replace(state_folder=state)
    # Other tools copy metadata along as they add and drop tensors, so a tensor that is really there wins.
    stored = {*catalog.tensors, *catalog.unreadable}
    for alias, name in ties.items():
        if alias in stored:
            continue
        if isinstance(name, str) and name in catalog.tensors:
            catalog.tensors[alias] = catalog.tensors[name]
        else:
            catalog.unreadable[alias] = "it is tied to a tensor that the file doesn't hold"
    for name, value in extra.items():
        if name not in stored and name not in ties:
            try:
                catalog.extra_state[name] = plain.freeze(plain.from_json(value, as_key), lambda value: None)
            except ValueError as error:
                catalog.unreadable[name] = f"it is extra state that can't be decoded: {error}"


def _check_extents(file: File, extents: list[tuple[int, int]], start: int) -> None:
    position = 0
    for begin, end in sorted(extents):
        if begin != position:
            raise damaged(file, f"its tensors overlap or leave a gap at byte {start + position:,}")
        position = end
    file.require(start + position)
    if start + position < file.size:
        raise damaged(file, f"it has {file.size:,} bytes, and its header describes {start + position:,}")


FORMAT = Format("safetensors", (".safetensors",), is_safetensors, read, frame, has_metadata=True)
