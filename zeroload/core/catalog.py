"""A checkpoint, described without reading its weights: stored tensors, and the catalog that names them."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, NamedTuple, Protocol

from typing_extensions import TypeVar

from zeroload.core.dtypes import ITEMSIZE
from zeroload.core.names import rekeyed
from zeroload.core.runs import Run
from zeroload.core.training import Training


class Location(Protocol):
    """A `Path` or a `Url`. It only names a place: `storage.fs` looks at what is there."""

    @property
    def name(self) -> str: ...

    @property
    def suffix(self) -> str: ...

    @property
    def parent(self) -> Location: ...

    def __truediv__(self, name: str) -> Location: ...

    def __fspath__(self) -> str: ...


class Readable(Protocol):
    def read_into(self, position: int, into: memoryview) -> None:
        """Fill `into` with the bytes from `position` on, or raise `CheckpointError`."""


class Extent(NamedTuple):
    file: Readable
    position: int
    nbytes: int


class OpenFiles(Protocol):
    """The files that a checkpoint is read from."""

    @property
    def is_remote(self) -> bool: ...

    def versions(self) -> list[tuple[Any, ...]]:
        """Equal for two processes only if they have opened the very same files."""

    def require_current(self) -> None:
        """Raise `CheckpointError` if a file has been replaced since it was opened."""

    def close(self) -> None: ...


class StoredTensor(ABC):
    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self.shape = shape
        self.dtype = dtype
        self.numel = math.prod(shape)

    @property
    def nbytes(self) -> int:
        return self.numel * ITEMSIZE[self.dtype]

    @property
    def reads_ahead(self) -> bool:
        """Whether it gains from being read by several threads at once."""
        return True

    @abstractmethod
    def read(self, offset: int, into: memoryview) -> None:
        """Fill the bytes of `into` with the row-major elements from `offset` on, or raise `CheckpointError`."""

    def bytes_of(self, offset: int, length: int) -> bytearray:
        data = bytearray(length * ITEMSIZE[self.dtype])
        self.read(offset, memoryview(data))
        return data

    def chunks(self) -> Iterator[bytearray]:
        """All its bytes, in pieces that stay in the CPU's cache. Tensors of one size are cut at the same elements."""
        return (self.bytes_of(*run) for run in Run(0, self.numel).chunks(1 << 18))

    def extents(self, run: Run) -> list[Extent] | None:
        """Where the bytes of a run lie, in order. None if they are strided, compressed or computed."""
        return None

    def components(self) -> tuple[StoredTensor, ...]:
        """The tensors of the same shape whose bytes it is made from."""
        return (self,)


class Concatenated(StoredTensor):
    """Runs of other tensors, end to end."""

    @abstractmethod
    def spans(self, run: Run) -> Iterator[tuple[StoredTensor, Run]]:
        """Where the elements of a run come from, in order."""

    def read(self, offset: int, into: memoryview) -> None:
        itemsize = ITEMSIZE[self.dtype]
        for tensor, run in self.spans(Run(offset, len(into) // itemsize)):
            tensor.read(run.offset, into[: run.length * itemsize])
            into = into[run.length * itemsize :]

    def extents(self, run: Run) -> list[Extent] | None:
        found: list[Extent] = []
        for tensor, span in self.spans(run):
            if (extents := tensor.extents(span)) is None:
                return None
            found += extents
        return found


class BytesTensor(StoredTensor):
    """A small tensor held in memory. It pickles, so it can go from rank to rank."""

    reads_ahead = False

    def __init__(self, shape: tuple[int, ...], dtype: str, data: bytes) -> None:
        super().__init__(shape, dtype)
        self.data = data

    def read(self, offset: int, into: memoryview) -> None:
        start = offset * ITEMSIZE[self.dtype]
        into[:] = memoryview(self.data)[start : start + len(into)]


class Facts(NamedTuple):
    """What a checkpoint says of itself. Whatever it doesn't say is None. `inspect` shows the rest by these names."""

    format: str | None = None
    shards: int | None = None
    writer: Literal["zeroload", "DeepSpeed"] | None = None
    save: str | None = None
    """The identity that all the files of one save share."""
    after: str | None = None
    """The stamp of the other checkpoint that the same folder stood for when this one was saved."""
    state_folder: str | None = None
    """Where its training state is, beside the weights."""
    resumable: bool | None = None
    adapter: bool | Literal["beside its base"] | None = None
    tag: str | None = None
    step: int | None = None
    updates: int | None = None
    """How many a moving average has had."""
    release: str | None = None
    """From here on, of a DeepSpeed run."""
    stage: int | str | None = None
    ranks: int | None = None
    masters: int | None = None
    layout: str | None = None


T = TypeVar("T", default=StoredTensor)
U = TypeVar("U")


# Unlike lambdas, these two pickle.
def _nothing() -> None:
    pass


def _itself(value: U) -> U:
    return value


@dataclass
class Catalog(Generic[T]):
    """What one source holds, by name. Its tensors are stored ones, until a call says which ranks read them."""

    label: str
    """How messages name the source: its path, mostly."""
    tensors: dict[str, T] = field(default_factory=dict)
    """In the source's order. Names that the source ties share one object."""
    extra_state: dict[str, Any] = field(default_factory=dict)
    """Modules' `_extra_state` entries that are plain data but not a bare tensor. Tensors inside are `BytesTensor`s."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """Names that the source lists but can't give, each with the reason."""
    notes: list[str] = field(default_factory=list)
    """What the user should know about how it was read."""
    close: Callable[[], None] = _nothing
    files: OpenFiles | None = None
    """Those that it is read from, if any."""
    read_from: frozenset[tuple[Any, ...]] = frozenset()
    """The versions of those files, also where it joins several sources."""
    facts: Facts = field(default_factory=Facts)
    checks: list[Callable[[], None]] = field(default_factory=list)
    """Each reads all that is left to check of a file, and raises `CheckpointError`. It has none without checksums."""
    incomplete: str | None = None
    """Why it may lack tensors that it doesn't even list."""
    versions: dict[str, int] = field(default_factory=dict)
    """By module name, as in a state dict's `_metadata`."""
    unhooked: set[str] = field(default_factory=set)
    """Names whose values are the parameters' own, and not what the modules' state-dict hooks make of them."""
    training: Callable[[], Training[T]] | None = None
    """Describes the optimizer's state and the run's progress, if there are any."""
    metadata: dict[str, str] = field(default_factory=dict)
    """Other tools' entries in a safetensors header."""
    config_dirs: list[Location] = field(default_factory=list)
    """The folders whose config and tokenizer files belong to these weights. Later ones win."""
    quantization: dict[str, Any] | None = None
    """The scheme that its config states, as long as its weights are codes and scales."""
    adapter_configs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By the adapter's name, if the source is a live PEFT model."""

    @property
    def names(self) -> list[str]:
        """All that it lists, readable or not."""
        return [*self.tensors, *self.extra_state, *self.unreadable]

    def renamed(self, names: Mapping[str, str]) -> Catalog[T]:
        """What has no new name is dropped. The training state keeps its names."""
        return replace(
            self,
            tensors=rekeyed(self.tensors, names),
            extra_state=rekeyed(self.extra_state, names),
            unreadable=rekeyed(self.unreadable, names),
            unhooked={names[name] for name in self.unhooked if name in names},
            versions=renamed_modules(self.versions, names),
        )

    def mapped(self, function: Callable[[T], U], training: Training[T] | None) -> Catalog[U]:
        """With each tensor replaced, and with this training state. Ties stay ties, and the files stay this one's."""
        once = functools.cache(function)
        result: Any = replace(self, close=_nothing, files=None, checks=[], training=None)
        result.tensors = {name: once(tensor) for name, tensor in self.tensors.items()}
        if training:
            result.training = functools.partial(_itself, training.mapped(once))
        return result

    def ties(self) -> dict[T, list[str]]:
        """Each distinct tensor, with all its names."""
        names: dict[T, list[str]] = {}
        for name, tensor in self.tensors.items():
            names.setdefault(tensor, []).append(name)
        return names

    def is_adapter(self) -> bool:
        """Whether it holds a PEFT adapter's tensors, alone or with others."""
        return bool(self.facts.adapter) or any(".lora_A." in name for name in self.tensors)

    def hollow(self: Catalog[StoredTensor]) -> list[str]:
        """The names that look like ZeRO-3's placeholders. Only a model could say for sure: some tensors are empty."""
        if self.facts.writer:  # These say which of their tensors are real.
            return []
        empty = [name for name, t in self.tensors.items() if t.shape == (0,) and not name.endswith("_extra_state")]
        if len(empty) > max(1, len(self.tensors) // 2):
            return empty
        return [name for name in empty if name.endswith(("weight", "bias"))]


def renamed_modules(versions: Mapping[str, int], names: Mapping[str, str]) -> dict[str, int]:
    """Follow the modules that hold each tensor through its change of name."""
    renamed = {}
    for old, new in names.items() if versions else ():
        while old and new:
            old, new = old.rpartition(".")[0], new.rpartition(".")[0]
            if old in versions:
                renamed[new] = versions[old]
    return renamed
