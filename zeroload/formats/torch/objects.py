"""The few classes that are only data, and that we can rebuild without running anything from a file.

Each is known both as a live object and as the `Opaque` that our unpickler makes of it. NumPy is imported only to
rebuild a value.
"""

from __future__ import annotations

import argparse
import math
import re
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from zeroload.core import limits
from zeroload.core.dtypes import ITEMSIZE
from zeroload.formats.torch.unpickling import Opaque
from zeroload.formats.views import View

# Booleans, numbers and fixed-width text. Any other kind holds pointers, or needs more than this to describe.
_DTYPE = re.compile(r"[<>|](b1|[iu][1248]|f(?:2|4|8|16)|c(?:8|16|32)|[SU]\d{1,8})")
_BUILDERS: dict[str, Any] = {
    "Namespace": lambda items: argparse.Namespace(**items),
    "SimpleNamespace": lambda items: SimpleNamespace(**items),
    "Counter": Counter,
    "Path": Path,
}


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
