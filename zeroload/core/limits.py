"""How much a file may ask of us before its weights are read. Each limit is far above real use (docs/formats.md)."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeGuard

MIB = 1 << 20

# The safetensors library's own limit, so whatever we write, it reads.
HEADER_BYTES = 100_000_000
# A tensor takes about 150 bytes of pickle and 70 of zip directory; the rest is room for arrays pickled inline.
PICKLE_BYTES = 256 * MIB
DIRECTORY_BYTES = 64 * MIB
# What a pickle's objects may take in memory, by estimate: enough for about 300,000 tensors in one file.
PICKLE_MEMORY_BYTES = 512 * MIB
# The largest public models have about 200,000.
TENSORS = 1_000_000
# What naming the leaves of a tree may cost: a million names of 64 characters.
NAMING_BYTES = 160 * MIB
# Extra state travels in headers and between ranks, so it must be small.
EXTRA_STATE_BYTES = 64 * MIB
# Real trees are under ten deep, and this leaves Python's stack most of its room.
DEPTH = 64
# NumPy 1 has no more, and real tensors stop at about six.
DIMENSIONS = 32
# An expanded tensor can claim any size at no cost to its file. Real ones are masks and position tables.
EXPANDED_BYTES = 4096 * MIB
# Keys are hashed and compared again and again.
KEY_LENGTH = 4096
# Tuples with equal hashes are easy to make, and each is compared with all before it.
TUPLE_KEYS = 256
_TUPLE_KEY_ITEMS = 8


class Budget:
    """A running count that raises once it is used up."""

    def __init__(self, amount: int, error: Callable[[], Exception]) -> None:
        self._left = amount
        self._error = error

    def spend(self, amount: int) -> None:
        self._left -= amount
        if self._left < 0:
            raise self._error()


def is_key(key: object, count: int) -> bool:
    """Whether `key` is sure to be quick to add to a dict or a set of `count` items."""
    if type(key) is str or type(key) is bytes:
        return len(key) <= KEY_LENGTH
    if type(key) is tuple:
        is_short = count < TUPLE_KEYS and len(key) <= _TUPLE_KEY_ITEMS
        return is_short and all(is_key(item, TUPLE_KEYS) for item in key)
    return key is None or type(key) in (bool, float) or (type(key) is int and key.bit_length() <= 64)


def is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 1 << 63


def is_shape(value: object) -> TypeGuard[tuple[int, ...] | list[int]]:
    """Whether torch could make a tensor of this shape. It overflows on huge sizes even if another size is 0."""
    if not isinstance(value, (tuple, list)) or len(value) > DIMENSIONS:
        return False
    product = 1
    for size in value:
        if type(size) is not int or size < 0:
            return False
        product *= size or 1
    return product < 1 << 59
