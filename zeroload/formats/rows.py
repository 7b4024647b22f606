"""What differs between ranks is stored as one tensor with a row for each, so that a rank reads only its own."""

from __future__ import annotations

import json
import zlib
from typing import Any

from zeroload.dtypes import ITEMSIZE
from zeroload.formats import limits, plain
from zeroload.formats.stored import StoredTensor
from zeroload.formats.unpickling import as_key
from zeroload.runs import Run

_CHUNK_BYTES = 4 * limits.MIB


def checksum(tensor: StoredTensor) -> int:
    crc = 0
    for run in Run(0, tensor.numel).chunks(_CHUNK_BYTES // ITEMSIZE[tensor.dtype]):
        crc = zlib.crc32(tensor.bytes_of(*run), crc)
    return crc


def encode(frozen: Any) -> bytes:
    """Extra state as JSON, which spaces may pad to the length of the longest row."""
    return json.dumps(plain.to_json(frozen)).encode()


def decode(row: bytes) -> Any:
    return plain.from_json(json.loads(row), as_key)
