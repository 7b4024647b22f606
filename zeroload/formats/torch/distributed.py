"""Folders that `torch.distributed.checkpoint` writes, as FSDP does.

`.metadata` is a pickle that lists each tensor's chunks, and where each lies in the ranks' `.distcp` files. A chunk is
a whole `torch.save` archive. There may be a million, so only each file's last is parsed before it is read.
"""

from __future__ import annotations

import functools
import importlib.util
import re
from collections.abc import Callable, Collection
from contextlib import closing
from typing import Any

from zeroload.core import limits
from zeroload.core.catalog import Catalog, Facts, Location, StoredTensor
from zeroload.core.dtypes import ITEMSIZE
from zeroload.core.errors import CheckpointError, UnsupportedError, shorten
from zeroload.core.training import Training
from zeroload.formats import nested, safetensors_file
from zeroload.formats.base import FolderFormat, damaged
from zeroload.formats.torch import archive, optimizer, torch_file
from zeroload.formats.unpickling import BadPickle, Global, Opaque, Unpickler, UnsafeKey
from zeroload.formats.views import Assembled, Block, Shape, tiles
from zeroload.storage.base import Description, File, stays_inside
from zeroload.storage.fs import Files, exists

METADATA_NAME = ".metadata"
# With `use_collectives=False`, each rank lists its own chunks.
_OWN_METADATA = re.compile(r"__\d+\.metadata")
_ZSTD = ["stream.zstd/1"]
# More than torch.save puts around one tensor.
_ARCHIVE_BYTES = 1 << 16
# A rank's slice mostly lies in one or two chunks of a tensor.
_CHUNKS_KEPT = 4
_Path = tuple[str | int, ...]


def _recognises(names: Collection[str]) -> bool:
    return METADATA_NAME in names or any(map(_OWN_METADATA.fullmatch, names))


def _read(files: Files, folder: Location, names: set[str], key: str | None) -> Catalog:
    listed = [METADATA_NAME] if METADATA_NAME in names else sorted(filter(_OWN_METADATA.fullmatch, names))
    index = files.open(folder / listed[0])
    entries: dict[Any, list[Any]] = {}
    paths, places = dict[Any, Any](), dict[Any, Any]()
    for metadata in (_parse(files.open(folder / name) if at else index) for at, name in enumerate(listed)):
        for name, entry in _field(index, metadata, "state_dict_metadata", dict).items():
            entries.setdefault(name, []).append(entry)
        paths |= stated if isinstance(stated := metadata.state.get("planner_data"), dict) else {}
        places |= _field(index, metadata, "storage_data", dict)
    windows = _windows(files, index, places)
    chunks: list[_Chunk] = []
    values: dict[_Path, Any] = {}
    for name, some in entries.items():
        path = paths.get(name, (name,))
        if type(path) is not tuple or not 0 < len(path) < limits.DEPTH or any(type(s) not in (str, int) for s in path):
            raise _malformed(index, "it has a key that is not a name")
        is_bytes = type(some[0]) is Opaque and some[0].pickled_class.endswith(".BytesStorageMetadata")
        if path in values:
            raise _malformed(index, f"it has two values named {name}")
        values[path] = _window(index, windows, name, None) if is_bytes else _tensor(index, name, some, windows, chunks)
    for last in {chunk.window.path: chunk for chunk in sorted(chunks, key=lambda chunk: chunk.window.start)}.values():
        last.parsed  # noqa: B018
    catalog = _catalog(str(folder), functools.partial(_tree, index, values), key)
    catalog.facts = Facts("torch.distributed.checkpoint", shards=len({w.path for w in windows.values()}))
    catalog.checks = [chunk.check for chunk in chunks]
    catalog.config_dirs = [folder]
    return catalog


def _tree(index: File, values: dict[_Path, Any], is_wanted: Callable[[_Path], bool]) -> Any:
    """Each value that is no tensor takes a read, so one that is not wanted is None."""
    tree: dict[Any, Any] = {}
    for path, value in values.items():
        _put(index, tree, path, (value.parse().tree if is_wanted(path) else None) if type(value) is _Window else value)
    return _with_lists(tree)


def _catalog(label: str, tree_with: Callable[[Callable[[_Path], bool]], Any], key: str | None) -> Catalog:
    """The model's tensors, and the way to the training state beside them."""
    tree, outer = tree_with(lambda path: any(nested.is_extra_state(str(step)) for step in path)), None
    if key is not None or not isinstance(tree, dict):
        return nested.catalog_of(label, tree, key, torch_file.as_stored)
    for name, inner in tree.items() if len(tree) == 1 else ():  # As in PyTorch's recipe, which has an AppState.
        if isinstance(inner, dict) and "model" in inner and len(inner) > 1:
            tree, outer = inner, name
    optimizers = [name for name, value in tree.items() if optimizer.is_optimizer(value)]
    model = next((name for name in nested.USUAL_KEYS if isinstance(tree.get(name), dict)), None)
    # torchtitan has the model's tensors at the top.
    on_top = {k: v for k, v in tree.items() if isinstance(v, StoredTensor) or nested.is_extra_state(str(k))}
    is_on_top = not model and any(optimizer.trains_any(tree[name], on_top) for name in optimizers)
    catalog = nested.catalog_of(label, on_top if is_on_top else tree, None, torch_file.as_stored)
    taken = {*optimizers, *(on_top if is_on_top else [model])}
    if len(optimizers) == 1 and (model or is_on_top):
        rest = {name: value for name, value in tree.items() if name not in taken}
        left = [name for name in rest if nested.flatten(label, rest[name], torch_file.as_stored).tensors]
        catalog.notes = [f"Took the model from {label}, and not {shorten(map(repr, left))}; key= picks another."]
        catalog.notes *= bool(left)

    def training() -> Training[StoredTensor]:
        whole = tree_with(lambda _: True)
        whole = whole if outer is None else whole[outer]
        others = {name: value for name, value in whole.items() if name not in taken}
        return optimizer.training_of(label, catalog.tensors, whole[optimizers[0]], others)

    catalog.training = training if len(optimizers) == 1 else None
    return catalog


class _Window(File):
    """Some bytes of a file, as a file."""

    def __init__(self, file: File, start: int, size: int, tails: dict[object, Catalog]) -> None:
        file.require(start + size)
        super().__init__(Description(file.path, (file.version, size, start)))
        self._file, self.start, self._tails = file, start, tails

    def tensor(self, name: str) -> torch_file.TorchFile:
        """In the safetensors serialization, all of a file's tensors point to one such file at its end."""
        place = self.path, self.start
        if place not in self._tails:
            tail = _Window(self._file, self.start, self._file.size - self.start, {})
            if not safetensors_file.is_safetensors(tail.read(0, min(16, tail.size))):
                return self.parse()
            self._tails[place] = safetensors_file.read(tail)
        return torch_file.TorchFile(self, self._tails[place].tensors.get(name), Facts())

    def read_into(self, position: int, into: memoryview) -> None:
        self.require(position + len(into))
        self._file.read_into(self.start + position, into)

    def parse(self) -> torch_file.TorchFile:
        if self.read(0, len(archive.MAGIC)) != archive.MAGIC:
            raise CheckpointError(
                f"{self.path} doesn't hold what {METADATA_NAME} says at byte {self.start:,}. It is damaged, or "
                "from another save. Copy or save it again."
            )
        return torch_file.parse(self)


class _Compressed(_Window):
    """One that torch's ZStandard extension wrote. It is decompressed whole, and the last few are kept."""

    most_bytes = limits.PICKLE_BYTES

    def __init__(self, file: File, start: int, size: int, cached: Callable[[_Compressed], bytes]) -> None:
        super().__init__(file, start, size, {})
        self.cached = cached

    def tensor(self, name: str) -> torch_file.TorchFile:
        return self.parse()

    def parse(self) -> torch_file.TorchFile:
        return _Window(inner := _Decompressed(self), 0, inner.size, {}).parse()

    def decompress(self) -> bytes:
        import zstandard

        try:
            stream = zstandard.ZstdDecompressor().stream_reader(self.read(0, self.size), read_across_frames=True)
            return stream.read(self.most_bytes)  # What is longer is no such archive, and fails as a truncated one.
        except zstandard.ZstdError as error:
            raise damaged(self, f"its chunk at byte {self.start:,} doesn't decompress") from error


class _Decompressed(File):
    def __init__(self, window: _Compressed) -> None:
        super().__init__(Description(window.path, (window.version, len(window.cached(window)), 0)))
        self._window = window

    def read_into(self, position: int, into: memoryview) -> None:
        into[:] = memoryview(self._window.cached(self._window))[position : position + len(into)]


_Windows = dict[tuple[str, Shape | None], _Window]
"""By an entry's name, and a chunk's origin."""


class _Chunk(StoredTensor):
    def __init__(self, name: str, shape: Shape, dtype: str, window: _Window) -> None:
        super().__init__(shape, dtype)
        self._name = name
        self.window = window
        if isinstance(window, _Compressed):
            window.most_bytes = self.nbytes + _ARCHIVE_BYTES

    @functools.cached_property
    def parsed(self) -> torch_file.TorchFile:
        tensor = (saved := self.window.tensor(self._name)).tree
        if not isinstance(tensor, StoredTensor) or (tensor.shape, tensor.dtype) != (self.shape, self.dtype):
            raise CheckpointError(
                f"{self.window.path} doesn't hold the chunk of {self._name} that {METADATA_NAME} describes. "
                "They may be from different saves: copy both again."
            )
        return saved

    def read(self, offset: int, into: memoryview) -> None:
        self.parsed.tree.read(offset, into)

    def check(self) -> None:
        for check in self.parsed.checks:
            check()


def _parse(index: File) -> Any:
    def no_storages(reference: object) -> None:
        raise TypeError("not a part of the metadata")

    if index.size > limits.PICKLE_BYTES:
        raise _malformed(index, f"it is over the limit of {limits.PICKLE_BYTES:,} bytes")
    functions = {"torch.Size": lambda sizes: tuple(sizes) if limits.is_shape(sizes) else None}
    try:
        with closing(Unpickler(index.read(0, index.size), functions, no_storages)) as unpickler:
            return unpickler.load()
    except BadPickle as error:
        raise _malformed(index, f"its pickle {error}") from error


def _field(index: File, owner: object, name: str, kind: type) -> Any:
    state = owner.state if type(owner) is Opaque else None
    value = state.get(name) if isinstance(state, dict) else None
    is_sound = limits.is_count(value) if kind is int else limits.is_shape(value) if kind is tuple else True
    if not isinstance(value, kind) or not is_sound:
        raise _malformed(index, f"it has no sound {name}")
    return value


def _windows(files: Files, index: File, places: dict[Any, Any]) -> _Windows:
    folder = index.path.parent
    names = sorted({_field(index, place, "relative_path", str) for place in places.values()})
    if outside := [name for name in names if not stays_inside(name)]:
        raise _malformed(index, f"{shorten(map(repr, outside))} can't be the name of a file beside it")
    if missing := [name for name in names if not exists(folder / name)]:
        raise CheckpointError(
            f"{folder} lacks {shorten(missing)}. "
            "If each host saved to its own disk, copy all the files into one folder."
        )
    opened = {name: files.open(folder / name) for name in names}
    windows: _Windows = {}
    tails: dict[object, Catalog] = {}
    cached = functools.lru_cache(_CHUNKS_KEPT)(_Compressed.decompress)
    for key, place in places.items():
        if (transforms := place.state.get("transform_descriptors")) and transforms != _ZSTD:
            raise UnsupportedError(
                f"{folder} was transformed by an extension that zeroload can't undo. "
                "Load it with torch.distributed.checkpoint, and save it without."
            )
        if transforms and not importlib.util.find_spec("zstandard"):
            raise UnsupportedError(f"{folder} is compressed. Install the package zstandard.")
        about: Any = key.value if type(key) is UnsafeKey else None
        name = _field(index, about, "fqn", str)
        origin = None if about.state.get("offset") is None else _field(index, about, "offset", tuple)
        start, size = _field(index, place, "offset", int), _field(index, place, "length", int)
        where = opened[place.state["relative_path"]], start, size
        windows[name, origin] = _Compressed(*where, cached) if transforms else _Window(*where, tails)
    return windows


def _window(index: File, windows: _Windows, name: str, origin: Shape | None) -> _Window:
    if (name, origin) not in windows:
        raise _malformed(index, f"it doesn't say which file holds all of {name}")
    return windows[name, origin]


def _tensor(index: File, name: str, entries: list[Any], windows: _Windows, chunks: list[_Chunk]) -> StoredTensor:
    entry = entries[0]
    shape, properties = _field(index, entry, "size", tuple), _field(index, entry, "properties", Opaque).state
    kind = properties.get("dtype") if type(properties) is dict else type(properties) is tuple and (*properties, None)[0]
    dtype = kind.pickled_class.removeprefix("torch.") if type(kind) is Global else ""
    if dtype not in ITEMSIZE:
        raise _malformed(index, f"the dtype of {name} is unknown to zeroload")
    listed = [chunk for one in entries for chunk in _field(index, one, "chunks", list)]
    # Replicas may list one chunk twice.
    extents = sorted({(_field(index, one, "offsets", tuple), _field(index, one, "sizes", tuple)) for one in listed})
    if not tiles(shape, extents):
        raise CheckpointError(
            f"The chunks of {name} in {index.path} leave gaps in its shape {list(shape)}, or overlap. "
            "Some ranks took no part in the save: save again from all of them."
        )
    own = {o: _Chunk(name, sizes, dtype, _window(index, windows, name, o)) for o, sizes in extents if all(sizes)}
    chunks += own.values()
    return Assembled(shape, dtype, [Block(origin, chunk.shape, chunk) for origin, chunk in own.items()])


def _put(index: File, tree: dict[Any, Any], path: tuple[str | int, ...], value: object) -> None:
    for step in path[:-1]:
        tree = tree.setdefault(step, _Branch())
        if type(tree) is not _Branch:
            break
    if not isinstance(tree, dict) or path[-1] in tree:
        raise _malformed(index, f"it has two values named {'.'.join(map(str, path))}")
    tree[path[-1]] = value


class _Branch(dict[Any, Any]):
    """A container that the save flattened, as against a value that is itself a dict."""


def _with_lists(tree: dict[Any, Any]) -> Any:
    """The save turns a dict's keys into text, so numbers are positions in a list."""
    plain = {key: _with_lists(value) if type(value) is _Branch else value for key, value in tree.items()}
    is_list = plain and plain.keys() == set(range(len(plain)))
    return [plain[position] for position in range(len(plain))] if is_list else plain


def _malformed(index: File, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{index.path} is not as torch.distributed.checkpoint writes it: {cause}. Copy or save it again."
    )


FORMAT = FolderFormat(_recognises, _read)
