"""What differs between ranks is stored as one tensor with a row for each, so that a rank reads only its own."""

from __future__ import annotations

import json
import zlib
from typing import Any

from zeroload.core import limits
from zeroload.core.catalog import StoredTensor
from zeroload.core.dtypes import ITEMSIZE
from zeroload.core.runs import Run
from zeroload.formats import plain
from zeroload.formats.torch.unpickling import as_key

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
