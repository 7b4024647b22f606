"""Plain data: values that every format can hold and that no code is needed to rebuild.

These are None, bool, int, float, str, bytes, list, tuple, set, dict, tensors, and NumPy's arrays and scalars. In frozen
form, tensors are `BytesTensor`s and NumPy's values are `Array`s. Size and depth are limited, which also ends cycles and
values that share their parts many times over.
"""

from __future__ import annotations

import binascii
import json
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from zeroload.core import limits
from zeroload.core.catalog import BytesTensor, StoredTensor
from zeroload.core.dtypes import ITEMSIZE
from zeroload.core.errors import UnsupportedError
from zeroload.formats.torch.objects import Array, Instance, as_array, as_instance
from zeroload.formats.torch.unpickling import StandIn

AsStored = Callable[[object], StoredTensor | None]
"""Gives a tensor's description, and None for any other value. Raises `UnsupportedError` for a tensor that has none."""

# The longest integer that `torch.load(weights_only=True)` reads has 255 bytes.
_INTEGER_BITS = 255 * 8 - 1
# Roughly what one value costs in memory.
_VALUE_BYTES = 64


class NotPlain(ValueError):
    """A value is not plain data. The message completes the sentence "It ..."."""


def new_budget() -> limits.Budget:
    return limits.Budget(
        limits.EXTRA_STATE_BYTES, lambda: NotPlain(f"is over the limit of {limits.EXTRA_STATE_BYTES // limits.MIB} MiB")
    )


def freeze(value: object, as_stored: AsStored, budget: limits.Budget | None = None, instances: bool = False) -> Any:
    """Copy plain data, reading its tensors into memory. Calls that share a `budget` share the limit on size.

    `instances` also lets in a few classes of the standard library, which `torch.load(weights_only=True)` would refuse.
    """
    spend = (budget or new_budget()).spend

    def key_of(key: Any, depth: int, count: int) -> Any:
        frozen = copy(key.value if type(key) is StandIn else key, depth + 1)
        # NumPy's scalars are equal to Python's, and hash alike.
        return _key(frozen.rebuilt().item() if type(frozen) is Array and frozen.is_scalar else frozen, count)

    def copy(value: Any, depth: int) -> Any:
        kind = type(value)
        spend(_VALUE_BYTES + (len(value) if kind in (str, bytes) else 0))
        if depth > limits.DEPTH:
            raise NotPlain(f"contains itself, or is nested more than {limits.DEPTH} deep")
        if kind is int and value.bit_length() > _INTEGER_BITS:
            raise NotPlain(f"holds an integer of more than {_INTEGER_BITS} bits")
        if value is None or kind in (bool, int, float, str, bytes):
            return value
        if kind in (list, tuple):
            return kind(copy(item, depth + 1) for item in value)
        if (kind.__module__, kind.__name__) == ("torch", "Size"):
            return tuple(value)
        if kind is set:
            return {key_of(item, depth, len(value) - 1) for item in value}
        if kind in (dict, OrderedDict):
            return {key_of(key, depth, len(value) - 1): copy(item, depth + 1) for key, item in value.items()}
        if array := as_array(value):
            spend(len(array.data))
            return array
        if instances and (instance := as_instance(value)) and instance.is_sound():
            return Instance(instance.kind, copy(instance.value, depth + 1))
        try:
            stored = value if kind is BytesTensor else as_stored(value)
        except UnsupportedError as error:
            raise NotPlain(f"holds a tensor that can't be read: {error}") from error
        if stored is None:
            raise NotPlain(f"holds an object of class {getattr(value, 'pickled_class', kind.__qualname__)}")
        spend(stored.nbytes)
        return BytesTensor(stored.shape, stored.dtype, bytes(stored.bytes_of(0, stored.numel)))

    return copy(value, 0)


def thaw(value: Any, as_tensor: Callable[[StoredTensor], Any]) -> Any:
    """A fresh copy of frozen data, with real tensors and arrays."""
    if isinstance(value, StoredTensor):
        return as_tensor(value)
    if isinstance(value, Array):
        return value.rebuilt()
    if isinstance(value, Instance):
        return value.rebuilt(thaw(value.value, as_tensor))
    if isinstance(value, dict):
        return {key: thaw(item, as_tensor) for key, item in value.items()}
    if isinstance(value, (list, tuple, set)):
        return type(value)(thaw(item, as_tensor) for item in value)
    return value


def comparable(frozen: Any) -> Any:
    """A copy that `==` compares by value, which it doesn't for tensors and arrays."""
    if isinstance(frozen, BytesTensor):
        return frozen.shape, frozen.dtype, frozen.data
    if isinstance(frozen, dict):
        return {key: comparable(item) for key, item in frozen.items()}
    return type(frozen)(map(comparable, frozen)) if isinstance(frozen, (list, tuple)) else frozen


def to_json(value: Any) -> Any:
    """Frozen data as JSON values. What JSON lacks becomes an object with one key, which names its type."""
    if isinstance(value, BytesTensor):
        return {"tensor": [value.dtype, list(value.shape), _base64(value.data)]}
    if isinstance(value, Array):
        return {"numpy": [value.dtype, None if value.is_scalar else list(value.shape), _base64(value.data)]}
    if isinstance(value, Instance):
        return {"object": [value.kind, to_json(value.value)]}
    if isinstance(value, dict):
        return {"dict": [[to_json(key), to_json(item)] for key, item in value.items()]}
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [to_json(item) for item in value]}
    if isinstance(value, set):  # Sorted, since each process orders a set in its own way.
        return {"set": sorted((to_json(item) for item in value), key=json.dumps)}
    if isinstance(value, bytes):
        return {"bytes": _base64(value)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    return value


def from_json(value: Any, as_key: Callable[[Any, int], Any], depth: int = 0) -> Any:
    """Undo `to_json`, or raise `ValueError`. `as_key` makes a key safe to add to a container of some length."""
    if depth > limits.DEPTH:
        raise NotPlain(f"is nested more than {limits.DEPTH} deep")

    def decode(item: Any) -> Any:
        return from_json(item, as_key, depth + 1)

    match value:
        case list():
            return [decode(item) for item in value]
        case {"tuple": list(items)}:
            return tuple(decode(item) for item in items)
        case {"set": list(items)}:
            return {as_key(decode(item), count) for count, item in enumerate(items)}
        case {"dict": list(pairs)} if all(isinstance(pair, list) for pair in pairs):
            return {as_key(decode(key), count): decode(item) for count, (key, item) in enumerate(pairs)}
        case {"bytes": str(text)}:
            return binascii.a2b_base64(text)
        case {"float": str(text)}:
            return float(text)
        case {"tensor": [str(dtype), shape, str(text)]} if dtype in ITEMSIZE and limits.is_shape(shape):
            tensor = BytesTensor(tuple(shape), dtype, binascii.a2b_base64(text))
            if len(tensor.data) != tensor.nbytes:
                raise NotPlain("holds a tensor whose bytes don't fit its shape")
            return tensor
        case {"numpy": [str(dtype), None | list() as shape, str(text)]}:
            return _sound(Array(tuple(shape or ()), dtype, binascii.a2b_base64(text), is_scalar=shape is None))
        case {"object": [str(kind), inside]}:
            return _sound(Instance(kind, decode(inside)))
        case dict():
            raise NotPlain("holds a value of no known type")
    return value


def _sound(value: Array | Instance) -> Array | Instance:
    if not value.is_sound():
        raise NotPlain("holds a value that doesn't fit its type")
    return value


def _key(key: Any, count: int) -> Any:
    """Only the keys that a reader will accept."""
    if not limits.is_key(key, count):
        raise NotPlain(f"has a key that is not a number, short text, or one of a few flat tuples: {type(key).__name__}")
    return key


def _base64(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()
