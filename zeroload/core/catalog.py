"""Stored tensors: a shape, a dtype, and a way to fill any run of elements into a buffer."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeroload.core.dtypes import ITEMSIZE

if TYPE_CHECKING:
    from zeroload.formats.training import Training
    from zeroload.storage.local import Files, Readable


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

    def remote_place(self, offset: int) -> tuple[Readable, int] | None:
        """The object and the position of an element, if it and those after it lie in an object store as they are."""
        return None


class BytesTensor(StoredTensor):
    """A small tensor held in memory. It pickles, so it can go from rank to rank."""

    reads_ahead = False

    def __init__(self, shape: tuple[int, ...], dtype: str, data: bytes) -> None:
        super().__init__(shape, dtype)
        self.data = data

    def read(self, offset: int, into: memoryview) -> None:
        start = offset * ITEMSIZE[self.dtype]
        into[:] = memoryview(self.data)[start : start + len(into)]


@dataclass
class Catalog:
    """What one source holds, described without reading its weights."""

    label: str
    """How messages name the source: its path, mostly."""
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    """In the source's order. Names that the source ties share one object."""
    extra_state: dict[str, Any] = field(default_factory=dict)
    """Modules' `_extra_state` entries that are plain data but not a bare tensor. Tensors inside are `BytesTensor`s."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """Names that the source lists but can't give, each with the reason."""
    notes: list[str] = field(default_factory=list)
    """What the user should know about how it was read."""
    close: Callable[[], None] = lambda: None
    files: Files | None = None
    """Those that it is read from, if any."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What `inspect` says of it: its format, and what wrote it."""
    checks: list[Callable[[], None]] = field(default_factory=list)
    """Each reads a whole file, and raises `CheckpointError` if its checksums don't match."""
    incomplete: str | None = None
    """Why it may lack tensors that it doesn't even list."""
    versions: dict[str, int] = field(default_factory=dict)
    """By module name, as in a state dict's `_metadata`."""
    unhooked: set[str] = field(default_factory=set)
    """Names whose values are the parameters' own, and not what the modules' state-dict hooks make of them."""
    training: Callable[[], Training[StoredTensor]] | None = None
    """Describes the optimizer's state and the run's progress, if there are any."""
    metadata: dict[str, str] = field(default_factory=dict)
    """Other tools' entries in a safetensors header."""
    config_dirs: list[Path] = field(default_factory=list)
    """The folders whose config and tokenizer files belong to these weights. Later ones win."""

    def ties(self) -> dict[StoredTensor, list[str]]:
        """Each distinct tensor, with all its names."""
        names: dict[StoredTensor, list[str]] = {}
        for name, tensor in self.tensors.items():
            names.setdefault(tensor, []).append(name)
        return names

    def is_adapter(self) -> bool:
        """Whether it holds a PEFT adapter's tensors, alone or with others."""
        return "adapter" in self.facts or any(".lora_A." in name for name in self.tensors)

    def hollow(self) -> list[str]:
        """The names that look like ZeRO-3's placeholders. Only a model could say for sure: some tensors are empty."""
        if self.facts.get("writer") in ("zeroload", "DeepSpeed"):  # These say which of their tensors are real.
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
