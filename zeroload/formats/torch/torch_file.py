"""Reading what `torch.save` wrote, without torch: a pickle whose tensors are views of storages kept beside it.

In the zip format, the pickle and each storage are members. The legacy format is five pickles in a row (magic number,
version, system, the object, the storages' keys), and then each storage's element count and bytes.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from zeroload.core import limits
from zeroload.core.catalog import Catalog, StoredTensor
from zeroload.core.dtypes import ITEMSIZE
from zeroload.core.errors import CheckpointError, UnsupportedError
from zeroload.formats import nested
from zeroload.formats.frame import identity_in
from zeroload.formats.torch import archive
from zeroload.formats.torch.objects import Marked
from zeroload.formats.torch.unpickling import BadPickle, Global, Opaque, ShortPickle, Unpickler
from zeroload.formats.views import Signed, Storage, View, is_row_major, span
from zeroload.storage.folder import parse_json
from zeroload.storage.local import File

STORAGE_CLASSES = {
    "float64": "DoubleStorage",
    "float32": "FloatStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "int64": "LongStorage",
    "int32": "IntStorage",
    "int16": "ShortStorage",
    "int8": "CharStorage",
    "uint8": "ByteStorage",
    "bool": "BoolStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}
_STORAGE_DTYPES = {name: dtype for dtype, name in STORAGE_CLASSES.items()} | {
    "UntypedStorage": "uint8",
    # Only for their sizes: quantized tensors are not read.
    **dict.fromkeys(["QInt8Storage", "QUInt8Storage", "QUInt4x2Storage", "QUInt2x4Storage"], "uint8"),
    "QInt32Storage": "int32",
}
# A member of the archives that we write, with the save's identity if it has one. torch ignores it.
OUR_MARK = ".data/zeroload"
_MARK_BYTES = 4096
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
# The legacy format doesn't say how long its pickles are, so we read this much, and more if they go on.
_FIRST_READ_BYTES = 128 << 10
_VALUES_SEARCHED = 32
_NOT_DENSE = {
    "sparse": "it is a sparse tensor; save its .to_dense()",
    "qtensor": "it is a quantized tensor; save its .dequantize()",
    "meta": "it is a meta tensor, which has no data",
}


def is_torch_file(head: bytes) -> bool:
    magics = (_LEGACY_MAGIC.to_bytes(10, "little"), b"L%d" % _LEGACY_MAGIC)
    return head.startswith(archive.MAGIC) or any(magic in head[:32] for magic in magics)


@dataclass
class TorchFile:
    file: File
    tree: Any
    """What was saved. Its tensors are `StoredTensor`s, one object for each distinct view."""
    facts: dict[str, Any]
    check: Callable[[], None] = lambda: None

    def catalog(self, key: str | None) -> Catalog:
        catalog = nested.catalog_of(str(self.file.path), self.tree, key, as_stored)
        if type(self.tree) is Opaque and not self.tree and "._rebuild" not in self.tree.pickled_class:
            raise CheckpointError(
                f"{self.file.path} holds a whole object of class {self.tree.pickled_class}, and only its code can "
                "rebuild that. Save its state_dict() instead."
            )
        catalog.facts = dict(self.facts)
        catalog.checks.append(self.check)
        return catalog


class Labelled(View):
    """An empty tensor that DeepSpeed saved in place of one on NVMe, with the name of its swap file."""

    def __init__(self, empty: View, label: str) -> None:
        super().__init__(empty.storage, empty.shape, empty.dtype)
        self.label = label


def parse(file: File) -> TorchFile:
    try:
        return _parse_zip(file) if file.read(0, 4) == archive.MAGIC else _parse_legacy(file)
    except BadPickle as error:
        state = "truncated" if isinstance(error, ShortPickle) else "damaged or too large"
        raise CheckpointError(
            f"{file.path} is {state}: its pickle {error}. Copy, download or save it again."
        ) from error


def as_stored(value: object) -> StoredTensor | None:
    if isinstance(value, StoredTensor):
        return value
    if type(value) is _Unreadable:
        raise UnsupportedError(value.reason)
    if type(value) is Opaque:
        name = value.pickled_class
        if name.startswith("torch.") and "._rebuild" in name:
            reasons = [reason for word, reason in _NOT_DENSE.items() if word in name]
            raise UnsupportedError(reasons[0] if reasons else f"it is a special tensor ({name}); save a plain one")
        if name.endswith(("Tensor", "Parameter")):
            raise UnsupportedError(f"it is a {name}; save a plain tensor")
        if isinstance(value.state, dict) and "_parameters" in value.state:
            raise UnsupportedError(f"it is a whole module of class {name}; save its state_dict()")
        if not value and _holds_a_tensor(value):  # Rather than drop it without a word.
            raise UnsupportedError(f"it is an object of class {name} with tensors inside; save them in a dict")
    return None


def _holds_a_tensor(value: Opaque) -> bool:
    """Looks only at the first few values inside."""
    queue = [value.state, value.args]
    for item in queue:
        if isinstance(item, (dict, list, tuple)):
            queue += itertools.islice(item.values() if isinstance(item, dict) else item, _VALUES_SEARCHED - len(queue))
    return any(isinstance(item, StoredTensor) for item in queue)


@dataclass(frozen=True)
class _Unreadable:
    reason: str


@dataclass(slots=True)
class _Typed:
    """A storage as a pickle refers to it. Very old files can refer to the part from `offset` on."""

    storage: Storage
    dtype: str
    offset: int = 0


class _Rebuilder:
    """Answers a pickle's calls of torch's functions with descriptions. A wrong argument is a `TypeError`."""

    def __init__(self, file: File, data: bytes) -> None:
        self.storages: dict[str, _Typed] = {}
        self._file = file
        self._views: dict[object, View] = {}
        functions: dict[str, Callable[..., Any]] = {
            "torch.Size": lambda sizes: tuple(sizes) if limits.is_shape(sizes) else Opaque("torch.Size"),
            "torch._utils._rebuild_tensor": self._tensor,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_tensor_v3": self._tensor_with_dtype,
            "torch._utils._rebuild_parameter": lambda data, *rest: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, *rest: data,
            "torch._tensor._rebuild_from_type": self._subclass,
            "torch._tensor._rebuild_from_type_v2": self._subclass,
        }
        self.unpickler = Unpickler(data, functions, self._storage)

    def _storage(self, reference: Any) -> _Typed | Opaque:
        if type(reference) is not tuple or len(reference) > 6:
            raise TypeError("not a storage")
        if reference[0] == "module":  # The legacy format keeps a module's source code beside its class.
            return reference[1]
        _, kind, key, _, count, *view = reference
        if type(kind) is not Global or type(key) is not str or len(key) > 255 or not limits.is_count(count):
            raise TypeError("not a storage")
        dtype = _STORAGE_DTYPES.get(kind.pickled_class.rpartition(".")[2])
        if dtype is None:
            raise BadPickle(f"has a storage of the unknown class {kind.pickled_class}")
        typed = self.storages.get(key)
        if typed is None:
            typed = self.storages[key] = _Typed(Storage(self._file, 0, count * ITEMSIZE[dtype]), dtype)
        elif typed.storage.nbytes != count * ITEMSIZE[dtype]:
            raise BadPickle(f"gives the storage {key!r} two sizes")
        offset = view[0][1] if view and view[0] is not None else 0
        if not limits.is_count(offset):
            raise TypeError("not an offset")
        return typed if dtype == typed.dtype and not offset else _Typed(typed.storage, dtype, offset)

    def _tensor(
        self, typed: Any, offset: Any, shape: Any, strides: Any, grad: Any = None, hooks: Any = None, bits: Any = None
    ) -> StoredTensor | _Unreadable:
        if type(typed) is not _Typed:
            return _Unreadable("its data is not a storage of this file; write it with torch.save")
        if not (limits.is_count(offset) and limits.is_shape(shape) and type(strides) in (tuple, list)):
            raise TypeError("not a view")
        if len(strides) != len(shape) or not all(map(limits.is_count, strides)):
            raise TypeError("not a view")
        shape, strides, offset, itemsize = tuple(shape), tuple(strides), offset + typed.offset, ITEMSIZE[typed.dtype]
        if is_row_major(shape, strides):
            strides = None
        else:
            strides = tuple(stride * (size > 1) for size, stride in zip(shape, strides, strict=True))
        view, reach = View(typed.storage, shape, typed.dtype, offset, strides), span(shape, strides)
        if reach and (offset + reach) * itemsize > typed.storage.nbytes:
            # FSDP, for one, frees a storage and keeps the tensor.
            return _Unreadable(f"it was saved without its data: its storage has only {typed.storage.nbytes:,} bytes")
        if view.nbytes > max(typed.storage.nbytes, limits.EXPANDED_BYTES):
            return _Unreadable(f"it expands to {view.nbytes:,} bytes, over the limit of {limits.EXPANDED_BYTES:,}")
        # Keyed by text, whose hashes a file can't make collide.
        view = self._views.setdefault(f"{id(view.storage)}{view.dtype}:{offset}{shape}{view.strides}", view)
        if type(bits) is dict and (bits.get("neg") or bits.get("conj")):
            return Signed(view, negative=bool(bits.get("neg")), conjugate=bool(bits.get("conj")))
        return view

    def _tensor_with_dtype(
        self, typed: Any, offset: Any, shape: Any, strides: Any, grad: Any, hooks: Any, dtype: Any, bits: Any = None
    ) -> StoredTensor | _Unreadable:
        if type(dtype) is not Global:
            raise TypeError("not a dtype")
        name = dtype.pickled_class.removeprefix("torch.")
        if name not in ITEMSIZE:
            return _Unreadable(f"its dtype, {name}, is unknown to zeroload")
        typed = _Typed(typed.storage, name) if type(typed) is _Typed else typed
        return self._tensor(typed, offset, shape, strides, grad, hooks, bits)

    def _subclass(self, function: Any, kind: Any, args: Any, state: Any) -> Any:
        if type(function) is Global and "_rebuild_from_type" in function.pickled_class:
            raise TypeError("a subclass of a subclass")
        tensor = self.unpickler.call(function, args)
        if type(state) is dict and "numpy" in state and type(tensor) is View and not (tensor.offset or tensor.strides):
            return Marked(tensor, state["numpy"])
        label = state.get("ds_id") if type(state) is dict else None
        return Labelled(tensor, label) if type(label) is str and type(tensor) is View and not tensor.numel else tensor


def _parse_zip(file: File) -> TorchFile:
    zipped = archive.Archive(file)
    pickles = [name for name in zipped.members if name == "data.pkl" or name.endswith("/data.pkl")]
    if len(pickles) != 1:
        raise CheckpointError(
            f"{file.path} is a zip archive, but not one that torch.save wrote. If a checkpoint is inside, unzip it."
        )
    root = pickles[0].removesuffix("data.pkl")
    if root + "constants.pkl" in zipped.members:
        raise UnsupportedError(f"{file.path} is a TorchScript program. Save torch.jit.load(...).state_dict() instead.")
    if root + "byteorder" in zipped.members and zipped.read(root + "byteorder", 16) != b"little":
        raise _big_endian(file)
    rebuilder = _Rebuilder(file, zipped.read(pickles[0], limits.PICKLE_BYTES))
    tree = rebuilder.unpickler.load()
    for key, typed in rebuilder.storages.items():
        found = zipped.locate(f"{root}data/{key}")
        if found.nbytes != typed.storage.nbytes:
            raise zipped.damaged(f"its storage {key!r} has {found.nbytes:,} bytes, and not {typed.storage.nbytes:,}")
        typed.storage.source, typed.storage.start = found.source, found.start
    facts = {"format": "torch"}
    if root + OUR_MARK in zipped.members:
        facts["writer"] = "zeroload"
        with contextlib.suppress(ValueError):
            facts |= identity_in(parse_json(zipped.read(root + OUR_MARK, _MARK_BYTES)))
    return TorchFile(file, tree, facts, lambda: archive.Archive(file).check())  # Keeping its directory costs memory.


def _parse_legacy(file: File) -> TorchFile:
    length = _FIRST_READ_BYTES
    while True:
        rebuilder = _Rebuilder(file, file.read(0, min(length, file.size)))
        try:
            _, _, system, tree, keys = [rebuilder.unpickler.load() for _ in range(5)]
            break
        except ShortPickle:
            if length >= file.size:
                raise
            if length >= limits.PICKLE_BYTES:
                raise BadPickle(f"is over the limit of {limits.PICKLE_BYTES:,} bytes") from None
            length = min(4 * length, limits.PICKLE_BYTES)
    if isinstance(system, dict) and system.get("little_endian") is False:
        raise _big_endian(file)
    storages = rebuilder.storages
    if type(keys) is not list or len(keys) != len(storages) or any(type(key) is not str for key in keys):
        raise BadPickle("doesn't list the storages that it uses")
    position = rebuilder.unpickler.position
    for key in keys:
        typed = storages.pop(key, None)
        if typed is None:
            raise BadPickle("doesn't list the storages that it uses")
        if int.from_bytes(file.read(position, 8), "little") * ITEMSIZE[typed.dtype] != typed.storage.nbytes:
            raise BadPickle(f"disagrees with the file about the size of the storage {key!r}")
        typed.storage.start = position + 8
        position += 8 + typed.storage.nbytes
    file.require(position)
    return TorchFile(file, tree, {"format": "torch (legacy)"})


def _big_endian(file: File) -> UnsupportedError:
    return UnsupportedError(f"{file.path} was written on a big-endian machine. Load it with torch and save it again.")
