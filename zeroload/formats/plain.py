"""Plain data: values that every format can hold and that no code is needed to rebuild.

These are None, bool, int, float, str, bytes, list, tuple, set, dict, tensors, and NumPy's arrays and scalars. In frozen
form, tensors are `BytesTensor`s and NumPy's values are `Array`s. Size and depth are limited, which also ends cycles and
values that share their parts many times over.

The few classes that are only data are known both as live objects and as the `Opaque` that our unpickler makes of them.
"""

from __future__ import annotations

import argparse
import binascii
import json
import math
import re
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from zeroload.core import limits
from zeroload.core.catalog import BytesTensor, StoredTensor
from zeroload.core.dtypes import ITEMSIZE
from zeroload.core.errors import UnsupportedError
from zeroload.formats.unpickling import Opaque, UnsafeKey
from zeroload.formats.views import View

AsStored = Callable[[object], StoredTensor | None]
"""Gives a tensor's description, and None for any other value. Raises `UnsupportedError` for a tensor that has none."""

# The longest integer that `torch.load(weights_only=True)` reads has 255 bytes.
_INTEGER_BITS = 255 * 8 - 1
# Roughly what one value costs in memory.
_VALUE_BYTES = 64
# Booleans, numbers and fixed-width text. Any other kind holds pointers, or needs more than this to describe.
_DTYPE = re.compile(r"[<>|](b1|[iu][1248]|f(?:2|4|8|16)|c(?:8|16|32)|[SU]\d{1,8})")
_BUILDERS: dict[str, Any] = {
    "Namespace": lambda items: argparse.Namespace(**items),
    "SimpleNamespace": lambda items: SimpleNamespace(**items),
    "Counter": Counter,
    "Path": Path,
}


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
        frozen = copy(key.value if type(key) is UnsafeKey else key, depth + 1)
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


@dataclass
class Array:
    """A NumPy array or scalar."""

    shape: tuple[int, ...]
    dtype: str
    """As NumPy's `dtype.str`."""
    data: bytes
    is_scalar: bool

    def is_sound(self) -> bool:
        if not (_DTYPE.fullmatch(self.dtype) and limits.is_shape(self.shape)) or (self.is_scalar and self.shape):
            return False
        itemsize = int(self.dtype[2:]) * (4 if self.dtype[1] == "U" else 1)
        return len(self.data) == itemsize * math.prod(self.shape) and (itemsize > 0 or self.is_scalar)

    def as_tensor(self) -> tuple[tuple[int, ...], str]:
        """The shape and dtype of a tensor with its bytes. Where torch has no such type, those are all that it has."""
        kind = {"i": "int", "u": "uint", "f": "float", "c": "complex"}.get(self.dtype[1])
        name = "bool" if self.dtype[1] == "b" else f"{kind}{8 * int(self.dtype[2:])}"
        return (self.shape, name) if name in ITEMSIZE and self.dtype[0] != ">" else ((len(self.data),), "uint8")

    def rebuilt(self) -> Any:
        import numpy

        array = numpy.frombuffer(self.data, self.dtype).copy() if self.data else numpy.zeros(self.shape, self.dtype)
        return array.reshape(self.shape)[()] if self.is_scalar else array.reshape(self.shape)


class Marked(View):
    """A tensor in one of our torch files that stands for a NumPy value, with that one's dtype and shape."""

    def __init__(self, view: View, was: object) -> None:
        super().__init__(view.storage, view.shape, view.dtype)
        self.was = was

    def array(self) -> Array | None:
        match self.was:
            case [str(dtype), None | list() as shape] if self.nbytes <= limits.EXTRA_STATE_BYTES:
                return Array(tuple(shape or ()), dtype, bytes(self.bytes_of(0, self.numel)), is_scalar=shape is None)
        return None


@dataclass
class Instance:
    """An object of one of the standard library's classes, by what its constructor takes."""

    kind: str
    value: Any

    def is_sound(self) -> bool:
        if self.kind == "Path":
            return type(self.value) is str
        is_table = self.kind in _BUILDERS and type(self.value) is dict
        return is_table and (self.kind == "Counter" or all(type(key) is str for key in self.value))

    def rebuilt(self, value: Any) -> Any:
        return _BUILDERS[self.kind](value)


def as_array(value: Any) -> Array | None:
    numpy = sys.modules.get("numpy")
    if type(value) is Array:
        array: Array | None = value
    elif type(value) is Marked:
        array = value.array()
    elif type(value) is Opaque:
        array = _unpickled_array(value)
    elif numpy and (type(value) is numpy.ndarray or isinstance(value, numpy.generic)):
        data = value.tobytes() if value.dtype.itemsize else b""
        array = Array(value.shape, value.dtype.str, data, isinstance(value, numpy.generic))
    else:
        return None
    return array if array and array.is_sound() else None


def _unpickled_array(value: Opaque) -> Array | None:
    match value.pickled_class.replace("._core.", ".core."), value.args, value.state:
        case "numpy.core.multiarray.scalar", (dtype, bytes(data)), None:
            return Array((), _unpickled_dtype(dtype), data, is_scalar=True)
        case "numpy.core.multiarray._reconstruct", (kind, *_), (1, tuple(shape), dtype, by_columns, bytes(data)):
            array = Array(shape, _unpickled_dtype(dtype), data, is_scalar=False)
            if getattr(kind, "pickled_class", None) != "numpy.ndarray" or not array.is_sound():
                return None
            if by_columns:
                array.data = Array(shape[::-1], array.dtype, data, is_scalar=False).rebuilt().T.tobytes()
            return array
    return None


def _unpickled_dtype(dtype: object) -> str:
    match dtype:
        case Opaque(pickled_class="numpy.dtype", args=(str(code), *_), state=(_, str(order), None, None, *_)):
            return order[:1] + code[:16]
    return ""


def as_instance(value: Any) -> Instance | None:
    """Its `value` is not yet frozen."""
    match value:
        case Instance():
            return value
        case Path():
            return Instance("Path", str(value))
        case Opaque(pickled_class="argparse.Namespace" | "types.SimpleNamespace" as name, state=None | dict()):
            return Instance(name.partition(".")[2], value.state or {})
        case Opaque(pickled_class="collections.Counter", args=(dict(counts),)):
            return Instance("Counter", counts)
        case Opaque(pickled_class="pathlib.PosixPath" | "pathlib._local.PosixPath", args=parts):
            is_text = all(type(part) is str for part in parts)
            is_short = is_text and sum(map(len, parts)) <= limits.KEY_LENGTH
            return Instance("Path", str(Path(*parts))) if is_short else None
    if type(value) in (argparse.Namespace, SimpleNamespace, Counter):
        return Instance(type(value).__name__, dict(value) if type(value) is Counter else vars(value))
    return None
