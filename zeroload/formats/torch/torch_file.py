"""What `torch.save` writes, without torch: a pickle whose tensors are views of storages kept beside it.

In the zip format, the pickle and each storage are members. The legacy format is five pickles in a row (magic number,
version, system, the object, the storages' keys), and then each storage's element count and bytes.

We write the zip format, with a pickle that uses only what `torch.load(weights_only=True)` accepts.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import pickle
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from zeroload.core import limits
from zeroload.core.catalog import BytesTensor, Catalog, Facts, Readable, StoredTensor
from zeroload.core.checksums import Checked
from zeroload.core.dtypes import ITEMSIZE
from zeroload.core.errors import CheckpointError, UnsupportedError, shorten
from zeroload.formats import nested
from zeroload.formats.base import Entry, Extras, Format, Frame, our_facts, parse_json
from zeroload.formats.plain import Array, Instance, Marked
from zeroload.formats.torch import archive
from zeroload.formats.unpickling import BadPickle, Global, Opaque, ShortPickle, Unpickler
from zeroload.formats.views import Signed, Storage, View, is_row_major, span
from zeroload.storage.base import File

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
_CLASSES = {
    "Namespace": ("argparse", "Namespace"),
    "SimpleNamespace": ("types", "SimpleNamespace"),
    "Counter": ("collections", "Counter"),
    "Path": ("pathlib", "PosixPath"),
}


def is_torch_file(head: bytes) -> bool:
    magics = (_LEGACY_MAGIC.to_bytes(10, "little"), b"L%d" % _LEGACY_MAGIC)
    return head.startswith(archive.MAGIC) or any(magic in head[:32] for magic in magics)


@dataclass
class TorchFile:
    file: File
    tree: Any
    """What was saved. Its tensors are `StoredTensor`s, one object for each distinct view."""
    facts: Facts
    checked: Mapping[Readable, Checked] = field(default_factory=dict)
    """What reads `file`, or a compressed member of it, with its checksums."""

    @property
    def checks(self) -> list[Callable[[], None]]:
        return [one.check for one in self.checked.values()]

    def catalog(self, key: str | None = None) -> Catalog:
        catalog = nested.catalog_of(str(self.file.path), self.tree, key, as_stored)
        if type(self.tree) is Opaque and not self.tree and "._rebuild" not in self.tree.pickled_class:
            raise CheckpointError(
                f"{self.file.path} holds a whole object of class {self.tree.pickled_class}, and only its code can "
                "rebuild that. Save its state_dict() instead."
            )
        catalog.facts = self.facts
        catalog.checks += self.checks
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


def _read_all(file: File) -> tuple[Catalog, tuple[str, ...]]:
    saved = parse(file)
    catalog = replace(nested.flatten(str(file.path), saved.tree, as_stored), facts=saved.facts, checks=saved.checks)
    names = set(catalog.names)
    if not isinstance(saved.tree, dict) or not saved.tree:
        return catalog, () if names or type(saved.tree) is dict else ("an object other than weights",)
    roots = {name.partition(".")[0] for name in names}
    others = [repr(key) for key in saved.tree if key not in names and str(key).partition(".")[0] not in roots]
    return catalog, (f"values other than weights ({shorten(others)})",) if others else ()


def as_stored(value: object) -> StoredTensor | None:
    if isinstance(value, StoredTensor):
        return value
    if type(value) is _Unreadable:
        raise UnsupportedError(value.reason)
    if type(value) is RankPart:
        raise UnsupportedError("it is one rank's part of a DTensor; pass the folder that has every rank's file")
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


@dataclass(frozen=True, eq=False)
class RankPart:
    """A DTensor, as one rank has pickled it."""

    shape: tuple[int, ...]
    values: Any
    spec: Any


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
        match kind, args, state:
            case Global(pickled_class=name), (_, _, shape, *_), (_, {"_local_tensor": values, "_spec": spec}):
                if name.endswith(".DTensor") and limits.is_shape(shape):
                    return RankPart(tuple(shape), values, spec)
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
    with contextlib.closing(rebuilder.unpickler) as unpickler:
        tree = unpickler.load()
    for key, typed in rebuilder.storages.items():
        found = zipped.locate(f"{root}data/{key}")
        if found.nbytes != typed.storage.nbytes:
            raise zipped.damaged(f"its storage {key!r} has {found.nbytes:,} bytes, and not {typed.storage.nbytes:,}")
        typed.storage.source, typed.storage.start = found.source, found.start
    facts = Facts()
    if root + OUR_MARK in zipped.members:
        facts = our_facts(None)
        with contextlib.suppress(ValueError):
            facts = our_facts(parse_json(zipped.read(root + OUR_MARK, _MARK_BYTES)))
    checked = zipped.with_checksums({f"{root}data/{key}": typed.storage for key, typed in rebuilder.storages.items()})
    return TorchFile(file, tree, facts._replace(format="torch"), checked)


def _parse_legacy(file: File) -> TorchFile:
    length = _FIRST_READ_BYTES
    while True:
        rebuilder = _Rebuilder(file, file.read(0, min(length, file.size)))
        try:
            with contextlib.closing(rebuilder.unpickler) as unpickler:
                _, _, system, tree, keys = [unpickler.load() for _ in range(5)]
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
    position = unpickler.position
    for key in keys:
        typed = storages.pop(key, None)
        if typed is None:
            raise BadPickle("doesn't list the storages that it uses")
        if int.from_bytes(file.read(position, 8), "little") * ITEMSIZE[typed.dtype] != typed.storage.nbytes:
            raise BadPickle(f"disagrees with the file about the size of the storage {key!r}")
        typed.storage.start = position + 8
        position += 8 + typed.storage.nbytes
    file.require(position)
    return TorchFile(file, tree, Facts("torch (legacy)"))


def _big_endian(file: File) -> UnsupportedError:
    return UnsupportedError(f"{file.path} was written on a big-endian machine. Load it with torch and save it again.")


def _frame(entries: Sequence[Entry], extras: Extras) -> Frame:
    pickler, mark = _Pickler(entries), json.dumps(extras.identity).encode() if extras.identity else b""
    return pickler.frame(pickler.state_dict(extras), {OUR_MARK: mark})


def frame_of_tree(tree: object, entries: Sequence[Entry]) -> Frame:
    """Of a file that holds any frozen plain data, with these entries somewhere in it."""
    pickler = _Pickler(entries)
    return pickler.frame(pickler.value(tree), {})


class _Pickler:
    """Protocol 2, written by hand: the standard pickler would need torch's classes to name them."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._storages: dict[str, bytes] = {}
        """The members that hold the tensors of extra state."""
        self._entries, self._keys = entries, {id(entry): key for key, entry in enumerate(entries)}
        self._memo: dict[str, int] = {}

    def frame(self, pickled: bytes, members: Mapping[str, bytes]) -> Frame:
        known = {"data.pkl": pickle.PROTO + b"\2" + pickled + pickle.STOP, "byteorder": b"little", "version": b"3\n"}
        sizes = {f"data/{key}": entry.nbytes for key, entry in enumerate(self._entries)}
        return archive.frame({**known, **members, **self._storages}, sizes)

    def state_dict(self, extras: Extras) -> bytes:
        parts = [self._ordered_dict(), pickle.MARK]
        for key, entry in enumerate(self._entries):
            parts += (_string(name) + self._tensor(key, entry.shape, entry.dtype) for name in entry.names)
        parts += (_string(name) + self.value(value) for name, value in extras.extra_state.items())
        metadata = self.value({"_metadata": {name: {"version": version} for name, version in extras.versions.items()}})
        return b"".join([*parts, pickle.SETITEMS, metadata, pickle.BUILD])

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
        arguments = _tuple(function, self._global("torch", "Tensor"), arguments, self.value(attributes))
        return self._global("torch._tensor", "_rebuild_from_type_v2") + arguments + pickle.REDUCE

    def value(self, value: Any) -> bytes:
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
            case Entry():
                return self._tensor(self._keys[id(value)], value.shape, value.dtype)
            case Instance() if value.kind.endswith("Namespace"):
                made = self._global(*_CLASSES[value.kind]) + pickle.EMPTY_TUPLE + pickle.REDUCE
                return made + self.value(value.value) + pickle.BUILD
            case Instance():
                return self._global(*_CLASSES[value.kind]) + _tuple(self.value(value.value)) + pickle.REDUCE
            case tuple():
                return _tuple(*map(self.value, value))
            case list():
                return b"".join([pickle.EMPTY_LIST, pickle.MARK, *map(self.value, value), pickle.APPENDS])
            case set():  # Sorted, since each process orders a set in its own way.
                function = self._global("builtins", "set")
                return function + _tuple(self.value(sorted(value, key=repr))) + pickle.REDUCE
            case dict():
                items = (self.value(key) + self.value(item) for key, item in value.items())
                return b"".join([pickle.EMPTY_DICT, pickle.MARK, *items, pickle.SETITEMS])
            case Array():  # `weights_only` refuses NumPy's own pickles, so it is a tensor that says what it was.
                was = [value.dtype, None if value.is_scalar else list(value.shape)]
                return self._tensor(self._store(value.data), *value.as_tensor(), {"numpy": was})
            case BytesTensor():
                return self._tensor(self._store(value.data), value.shape, value.dtype)
        raise TypeError(f"Extra state must be frozen plain data, and holds a {type(value).__name__}.")

    def _store(self, data: bytes) -> int:
        key = len(self._entries) + len(self._storages)
        self._storages[f"data/{key}"] = data
        return key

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


FORMAT = Format(
    "torch",
    (".bin", ".pt", ".pth"),
    is_torch_file,
    lambda file: parse(file).catalog(),
    _frame,
    stem="pytorch_model",
    shows_all_names=True,
    read_key=lambda file, key: parse(file).catalog(key),
    read_all=_read_all,
)
