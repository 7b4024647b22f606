"""What a format needs to lay out one file, and what it answers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from zeroload.core.dtypes import ITEMSIZE


class Entry(NamedTuple):
    """A tensor to write. It has several names if they are tied, and safetensors stores it under the first."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    is_buffer: bool = False
    """Only a live model knows."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]

    def around(self, offset: int, nbytes: int) -> tuple[int, int]:
        """How many of its bytes lie before and after the `nbytes` from element `offset` on."""
        before = offset * ITEMSIZE[self.dtype]
        after = self.nbytes - before - nbytes
        if before < 0 or after < 0:
            raise ValueError(f"{nbytes:,} bytes from element {offset:,} don't fit in {self.names[0]}.")
        return before, after


class Extras(NamedTuple):
    """What a checkpoint's first file holds besides tensors."""

    extra_state: Mapping[str, Any] = {}
    versions: Mapping[str, int] = {}
    state_folder: str | None = None
    """Where the training state that belongs to these weights is."""
    identity: Mapping[str, str] = {}
    """What `layout.Identity` gives. Every file of a save has this, and the metadata."""
    metadata: Mapping[str, str] = {}
    """Other tools' entries in a safetensors header."""


def identity_in(values: object) -> dict[str, str]:
    """From the JSON of a file that we wrote."""
    pairs = values.items() if isinstance(values, dict) else ()
    return {key: value for key, value in pairs if key in ("save", "after") and isinstance(value, str)}


class Frame(NamedTuple):
    """Everything in a file but its entries' bytes."""

    size: int
    starts: Sequence[int]
    """Where each entry's bytes go."""
    opening: bytes
    before: Callable[[int, int], bytes] | None = None
    """Given an entry's index and CRC-32, the bytes just before it."""
    closing: Callable[[Sequence[int]], bytes] | None = None
    """Given each entry's CRC-32, the last bytes."""

    def parts(self, crcs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        """All of it, as positions and bytes."""
        yield 0, self.opening
        if self.before:
            for index, (start, crc) in enumerate(zip(self.starts, crcs, strict=True)):
                header = self.before(index, crc)
                yield start - len(header), header
        if self.closing:
            end = self.closing(crcs)
            yield self.size - len(end), end
