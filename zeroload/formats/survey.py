"""What a destination holds, for `ownership` to judge. Each file is read alone, so damage hides no other."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from zeroload.core.catalog import Catalog
from zeroload.core.errors import CheckpointError, UnsupportedError, shorten
from zeroload.formats import finite, nested, safetensors_file, training
from zeroload.formats.sniffing import kind_of
from zeroload.formats.torch import torch_file
from zeroload.storage import folder as folders
from zeroload.storage import local
from zeroload.storage.drafts import Journal
from zeroload.storage.local import File, SourceError
from zeroload.storage.ownership import Flaw, Save


class Found(NamedTuple):
    save: Save
    identity: str
    """Empty if its files state none."""
    is_damaged: bool
    is_by_zeroload: bool


class _Weights(NamedTuple):
    catalog: Catalog
    besides: tuple[str, ...] = ()
    is_damaged: bool = False


def saves_in(folder: Path, names: Collection[str], watched: Mapping[str, Flaw] = {}) -> list[Found]:
    """One for each entry point, in a reader's order. Flaws are looked for in the `watched` tensors."""
    entries = [name for name in folders.ALL_POINTS if name in names and not local.is_folder(folder / name)]
    return [save_at(folder / entry, names, watched) for entry in entries]


def save_at(entry: Path, names: Collection[str], watched: Mapping[str, Flaw] = {}) -> Found:
    """A weights file or an index, with what belongs to it among the `names` beside it."""
    folder, shards, is_damaged = entry.parent, [], False
    is_index = entry.name.endswith(folders.INDEX_SUFFIX)
    if is_index:
        try:
            with contextlib.closing(File(entry)) as index:
                listed = sorted(set(folders.read_index(index).values()))
        except CheckpointError:  # A damaged index must not stop its own replacement.
            listed = sorted(filter(folders.SHARD.fullmatch, names))
            is_damaged = True
        shards = [
            n for n in listed if n in names and n.endswith(folders.WEIGHTS_SUFFIXES) and local.is_file(folder / n)
        ]
        is_damaged = is_damaged or shards != listed
    parts = local.for_each(folder, lambda name: _weights(folder / name), shards if is_index else [entry.name])

    def fact(key: str) -> str:
        return next((part.catalog.facts[key] for part in parts if key in part.catalog.facts), "")

    state, step = _state(folder, fact("training state"), names)
    save = Save(
        str(entry),
        (entry.name, *shards, *state),
        {ties: shape for part in parts for ties, shape in _shapes(part.catalog)},
        tuple(dict.fromkeys(what for part in parts for what in part.besides)),
        step,
        {name: flaw for part in parts for name, flaw in _flaws(part.catalog, watched) if flaw},
    )
    is_damaged = is_damaged or any(part.is_damaged for part in parts)
    is_by_zeroload = all(part.catalog.facts.get("writer") == "zeroload" for part in parts)
    return Found(save, fact("save") or fact("training state"), is_damaged, is_by_zeroload)


def identity_of(found: list[Found]) -> str | None:
    """Of the weights that a reader of the folder finds, as a journal has it."""
    return found[0].identity if found else None


def left_over(folder: Path, journals: Iterable[Journal]) -> list[Save]:
    """What the saves that wrote these journals added and never published, or replaced and never removed."""
    if not (journals := [journal for journal in journals if journal.files]):
        return []
    found = saves_in(folder, local.list_folder(folder))
    if any(one.is_damaged for one in found):  # There is no telling what it uses.
        return []
    in_use = {name for one in found for name in one.save.files}

    def is_left(name: str, size: int | None) -> bool:
        if name in in_use or not local.is_file(folder / name):
            return False
        return size is None or (not found and local.stamp(folder / name)[0] == size)

    files = {name: size for one in journals if identity_of(found) in one.saves for name, size in one.files.items()}
    return [Save(str(folder), tuple(name for name, size in files.items() if is_left(name, size)), is_ours=True)]


def metadata_in_words(metadata: Mapping[str, str], tensors: Collection[str]) -> tuple[str, ...]:
    """The entries that are worth keeping. One that names a tensor is a tie, as safetensors' `save_model` notes it."""
    return tuple(f"the metadata {key!r}" for key, value in metadata.items() if key != "format" and value not in tensors)


def _weights(path: Path) -> _Weights:
    nothing = Catalog(str(path))
    is_named_as_weights = path.name in folders.ALL_POINTS or folders.SHARD.fullmatch(path.name)
    try:
        with contextlib.closing(File(path)) as file:
            try:
                kind = kind_of(file)
            except CheckpointError:
                kind = None
            if kind == "safetensors":
                catalog = safetensors_file.read(file)
                return _Weights(catalog, metadata_in_words(catalog.metadata, catalog.tensors))
            if kind == "torch":
                return _pickled(torch_file.parse(file))
            if file.size and not is_named_as_weights and path.suffix != ".safetensors":
                return _Weights(nothing, ("something other than weights",))
    except (SourceError, UnsupportedError) as error:
        return _Weights(nothing, (f"what zeroload can't read ({str(error).removesuffix('.')})",), True)
    except CheckpointError:
        pass
    return _Weights(nothing, is_damaged=True)


def _pickled(saved: torch_file.TorchFile) -> _Weights:
    """All of the pickle counts, and not just the dict that a load would pick."""
    catalog = replace(nested.flatten(str(saved.file.path), saved.tree, torch_file.as_stored), facts=saved.facts)
    names = {*catalog.tensors, *catalog.extra_state, *catalog.unreadable}
    if not isinstance(saved.tree, dict) or not saved.tree:
        return _Weights(catalog, () if names or type(saved.tree) is dict else ("an object other than weights",))
    roots = {name.partition(".")[0] for name in names}
    others = [repr(key) for key in saved.tree if key not in names and str(key).partition(".")[0] not in roots]
    return _Weights(catalog, (f"values other than weights ({shorten(others)})",) if others else ())


def _shapes(catalog: Catalog) -> Iterable[tuple[tuple[str, ...], tuple[int, ...] | None]]:
    yield from ((tuple(names), tensor.shape) for tensor, names in catalog.ties().items() if tensor.numel)
    yield from (((name,), None) for name in (*catalog.extra_state, *catalog.unreadable))


def _flaws(catalog: Catalog, watched: Mapping[str, Flaw]) -> Iterable[tuple[str, Flaw]]:
    """One tensor that is better than its `watched` twin settles the verdict, so the rest are not read."""
    is_better = False
    for name, theirs in watched.items():
        if name in catalog.tensors:
            flaw = theirs if is_better else finite.flaw_of(catalog.tensors[name])
            is_better = is_better or flaw < theirs
            yield name, flaw


def _state(folder: Path, name: str, names: Collection[str]) -> tuple[list[str], int | None]:
    """The files of the training state that some weights name, and its step."""
    if name not in names or not name.startswith(folders.STATE_PREFIX) or not local.is_folder(folder / name):
        return [], None
    present = local.list_folder(folder / name)
    try:
        with contextlib.closing(File(folder / name / training.RECORD_NAME)) as file:
            record, listed = training.decode(file)
        own, step = [one for some in listed.values() for one in some], record.global_steps
    except (CheckpointError, UnsupportedError):
        own, step = [one for one in present if one.endswith(".safetensors")], 0
    if os.path.islink(folder / name):  # What it leads to is another save's.
        return [name], step
    own = [f"{name}/{one}" for one in (*own, training.RECORD_NAME) if one in present]
    return own, step if own else None
