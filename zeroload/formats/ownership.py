"""What a folder holds, and what of that a save, `keep=` or a clean-up may remove. Nothing here changes a file.

There is one rule, which is `decide`. A save goes only if one that stays holds its like, and then only if it is in the
new one's way, or provably ours. Each file is read alone, so that damage hides no other.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from zeroload.core import dtypes
from zeroload.core.catalog import Catalog, Location
from zeroload.core.checksums import Damage
from zeroload.core.errors import CheckpointError, UnsupportedError, shorten
from zeroload.core.names import resolve_prefixes
from zeroload.formats import folder as folders
from zeroload.formats import table, training
from zeroload.storage import fs
from zeroload.storage.base import Description, File, SourceError, stays_inside

# A script that is being tried out is started afresh into the same folder. A longer run that is, forgot to resume.
_TRIAL_STEPS = 100
# The bits of inf. Those of every NaN are greater, and those of every finite value are less, but for the sign.
_INF_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80 << 16, "float64": 0x7FF0 << 48}
_CHUNK_ELEMENTS = 1 << 18
# Up to here, Python is quicker than a call of NumPy.
_FEW_ELEMENTS = 128
_INTEGER_CODES: dict[int, Any] = {2: "h", 4: "i", 8: "q"}


class Flaw(IntEnum):
    """The worst value in a tensor. A mask holds inf on purpose, so there are two grades."""

    NONE = 0
    INF = 1
    NAN = 2


@dataclass(frozen=True)
class Save:
    """Files that belong together, and what they hold."""

    label: str
    files: tuple[str, ...] = ()
    shapes: Mapping[tuple[str, ...], tuple[int, ...] | None] = field(default_factory=dict)
    """By all the names of each value. Extra state has no shape."""
    besides: tuple[str, ...] = ()
    """What else it holds, in words."""
    step: int | None = None
    """None unless it has training state."""
    flaws: Mapping[str, Flaw] = field(default_factory=dict)
    """Every tensor that is not finite."""
    is_in_the_way: bool = False
    """Whether the new save can't be published unless it goes."""
    is_ours: bool = False
    """Whether we wrote it under this name, and nobody has changed it or points to it."""
    identity: str = ""
    """Empty if its files state none."""
    is_damaged: bool = False


class Journal(NamedTuple):
    """Written before a folder changes. While that shows one of `saves`, the `files` not in use are left over."""

    saves: list[str | None]
    """The identity of the folder's weights before the change, and after it. None stands for no weights."""
    files: dict[str, int | None]
    """Those that are added and removed, with a size where the name alone doesn't show that it is ours."""

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @staticmethod
    def decode(text: bytes) -> Journal:
        """An empty one if the save was killed before it had written this, and so before it changed anything."""
        try:
            saves, files = json.loads(text).values()
            return Journal(list(saves), {name: size for name, size in files.items() if stays_inside(name)})
        except (AttributeError, TypeError, ValueError):
            return Journal([], {})


class Verdict(NamedTuple):
    removed: list[Save]
    refusals: list[str]
    """If there are any, nothing may be changed."""


def decide(
    candidates: Sequence[Save],
    staying: Sequence[Save],
    overwrite: bool = False,
    is_sound: Callable[[Save], bool] = lambda save: True,
) -> Verdict:
    """Of the `candidates`, newest first, those that may go. `overwrite` gives up whatever is in the way.

    `is_sound` is asked only of a save on whose account another would go.
    """
    staying, verdict = list(staying), Verdict([], [])
    for old in candidates:
        lost = min((_lost(old, new) for new in staying), key=len)
        if old.is_in_the_way and lost and not overwrite:
            verdict.refusals.append(f"{old.label} holds {', and '.join(lost)}")
        elif old.is_in_the_way or (old.is_ours and any(not _lost(old, new) and is_sound(new) for new in staying)):
            verdict.removed.append(old)
        elif old.is_ours:
            staying.append(old)
    return verdict


def _lost(old: Save, new: Save) -> list[str]:
    """What `old` holds that `new` has no like of."""
    lost = [what for what in old.besides if what not in new.besides]
    if old.step is not None and (new.step is None or new.is_damaged):  # Part of a state is no stand-in for one.
        lost.append("training state, which only a save with resumable=True replaces")
    elif old.step is not None and new.step is not None and old.step > new.step + _TRIAL_STEPS * old.is_in_the_way:
        lost.append(f"step {old.step:,} of a run, and this job is at step {new.step:,} (did it resume?)")
    if old.shapes != new.shapes:
        lost += _lost_tensors(old, new)
    if old.shapes and (worse := [name for name, flaw in new.flaws.items() if old.flaws.get(name, Flaw.NONE) < flaw]):
        value = "NaN" if new.flaws[worse[0]] is Flaw.NAN else "inf"
        lost.append(f"weights without {value}, which the new ones have in {shorten(worse)}")
    return lost


def _lost_tensors(old: Save, new: Save) -> list[str]:
    shapes = {name: shape for names, shape in new.shapes.items() for name in names}
    unwrapped = resolve_prefixes([name for names in old.shapes for name in names], shapes)
    absent, changed = [], {}
    for names, shape in old.shapes.items():
        found = [shapes[now] for name in names if (now := unwrapped.get(name, name)) in shapes]
        if not found:
            absent.append(names[0])
        elif shape and found[0] and shape != found[0]:
            changed[names[0]] = shape, found[0]
    if absent:
        return [f"{len(absent):,} tensors that the new save lacks ({shorten(absent)})"]
    is_other = 2 * len(changed) > len(old.shapes) and not _is_grown_vocabulary(changed.values())
    return [f"a model of other shapes ({shorten(changed)})"] if is_other else []


def _is_grown_vocabulary(changes: Collection[tuple[tuple[int, ...], tuple[int, ...]]]) -> bool:
    """Some tables have more rows, and their biases more elements. In a wider model, the columns change too."""
    only_rows = all(old[1:] == new[1:] and old[0] < new[0] for old, new in changes)
    return only_rows and any(len(old) > 1 for old, _ in changes)


class _Weights(NamedTuple):
    catalog: Catalog
    besides: tuple[str, ...] = ()
    is_damaged: bool = False


Parsed = dict[Description, _Weights]
"""Spares a second look the parsing of files that are still the same."""


def saves_in(
    folder: Location, names: Collection[str], watched: Mapping[str, Flaw] = {}, parsed: Parsed | None = None
) -> list[Save]:
    """One for each entry point, in a reader's order. Flaws are looked for in the `watched` tensors."""
    entries = [name for name in folders.ALL_POINTS if name in names and not fs.is_folder(folder / name)]
    return [save_at(folder / entry, names, watched, parsed) for entry in entries]


def save_at(
    entry: Location, names: Collection[str], watched: Mapping[str, Flaw] = {}, parsed: Parsed | None = None
) -> Save:
    """A weights file or an index, with what belongs to it among the `names` beside it. It is ours if we wrote it."""
    folder, shards, is_damaged = entry.parent, [], False
    is_index = entry.name.endswith(folders.INDEX_SUFFIX)
    if is_index:
        try:
            with fs.open(entry) as index:
                listed = sorted(set(folders.read_index(index).values()))
        except CheckpointError:  # A damaged index must not stop its own replacement.
            listed = sorted(filter(folders.SHARD.fullmatch, names))
            is_damaged = True
        shards = [n for n in listed if n in names and n.endswith(folders.WEIGHTS_SUFFIXES) and fs.is_file(folder / n)]
        is_damaged = is_damaged or shards != listed
    known = {} if parsed is None else parsed
    parts = fs.for_each(folder, lambda name: _weights(folder / name, known), shards if is_index else [entry.name])

    facts = [part.catalog.facts for part in parts]
    state_folder = next((one.state_folder for one in facts if one.state_folder), "")
    state, step = _state(folder, state_folder, names)
    return Save(
        str(entry),
        (entry.name, *shards, *state),
        {ties: shape for part in parts for ties, shape in _shapes(part.catalog)},
        tuple(dict.fromkeys(what for part in parts for what in part.besides)),
        step,
        {name: flaw for part in parts for name, flaw in _flaws(part.catalog, watched) if flaw},
        is_ours=all(one.writer == "zeroload" for one in facts),
        identity=next((one.save for one in facts if one.save), state_folder),
        is_damaged=is_damaged or any(part.is_damaged for part in parts),
    )


def are_sound(folder: Location, files: Iterable[str]) -> bool:
    """Whether the safetensors and torch files among these match their checksums. It reads them whole."""
    try:
        for name in filter(folders.is_weights_or_state, files):
            with fs.open(folder / name) as file:
                if file.path.name == training.RECORD_NAME:
                    training.decode(file)
                elif format := table.recognise(file):
                    for check in format.read(file).checks:
                        check()
    except CheckpointError:
        return False
    return True


def left_over(folder: Location, texts: Iterable[bytes]) -> list[str]:
    """What the saves that wrote these journals added and never published, or replaced and never removed."""
    lines = (line for text in texts for line in text.splitlines())
    if not (journals := [journal for journal in map(Journal.decode, lines) if journal.files]):
        return []
    found = saves_in(folder, fs.list_folder(folder))
    if any(one.is_damaged for one in found):  # There is no telling what it uses.
        return []
    in_use = {name for one in found for name in one.files}

    def is_left(name: str, size: int | None) -> bool:
        if name in in_use or not fs.is_file(folder / name):
            return False
        return size is None or (not found and fs.stamp(folder / name)[0] == size)

    identity = found[0].identity if found else None
    files = {name: size for one in journals if identity in one.saves for name, size in one.files.items()}
    return [name for name, size in files.items() if is_left(name, size)]


def metadata_in_words(metadata: Mapping[str, str], tensors: Collection[str]) -> tuple[str, ...]:
    """The entries that are worth keeping. One that names a tensor is a tie, as safetensors' `save_model` notes it."""
    return tuple(f"the metadata {key!r}" for key, value in metadata.items() if key != "format" and value not in tensors)


def _weights(path: Location, parsed: Parsed) -> _Weights:
    try:
        with fs.open(path) as file:
            if file.description not in parsed:
                parsed[file.description] = _parse(file)
            return parsed[file.description]
    except (SourceError, UnsupportedError) as error:
        return _Weights(Catalog(str(path)), (f"what zeroload can't read ({str(error).removesuffix('.')})",), True)
    except CheckpointError:
        return _Weights(Catalog(str(path)), is_damaged=True)


def _parse(file: File) -> _Weights:
    path, format = file.path, None
    with contextlib.suppress(CheckpointError):
        format = table.recognise(file)
    if format and format.read_all:
        return _Weights(*format.read_all(file))
    if format:
        catalog = format.read(file)
        return _Weights(catalog, metadata_in_words(catalog.metadata, catalog.tensors))
    is_named_as_weights = folders.is_weights_or_state(path.name) or path.suffix == ".safetensors"
    is_other = file.size and not is_named_as_weights
    return _Weights(Catalog(str(path)), ("something other than weights",) if is_other else (), not is_other)


def _shapes(catalog: Catalog) -> Iterable[tuple[tuple[str, ...], tuple[int, ...] | None]]:
    yield from ((tuple(names), tensor.shape) for tensor, names in catalog.ties().items() if tensor.numel)
    yield from (((name,), None) for name in (*catalog.extra_state, *catalog.unreadable))


def _flaws(catalog: Catalog, watched: Mapping[str, Flaw]) -> Iterable[tuple[str, Flaw]]:
    """Those that are as bad as their `watched` twins. One that is better settles the verdict, and ends the reading."""
    is_better = False
    for name, theirs in watched.items():
        if name in catalog.tensors:
            tensor = catalog.tensors[name]
            found = (flaw_in(data, tensor.dtype) for data in tensor.chunks())
            flaw = theirs
            with contextlib.suppress(Damage):  # A damaged tensor is no better.
                flaw = theirs if is_better or any(one >= theirs for one in found) else Flaw.NONE
            is_better = is_better or flaw < theirs
            yield name, flaw


def _state(folder: Location, name: str, names: Collection[str]) -> tuple[list[str], int | None]:
    """The files of the training state that some weights name, and its step."""
    if name not in names or not name.startswith(folders.STATE_PREFIX) or not fs.is_folder(folder / name):
        return [], None
    present = fs.list_folder(folder / name)
    try:
        with fs.open(folder / name / training.RECORD_NAME) as file:
            record, listed = training.decode(file)
        own, step = [one for some in listed.values() for one in some], record.global_steps
    except (CheckpointError, UnsupportedError):
        own, step = [one for one in present if one.endswith(".safetensors")], 0
    if fs.is_link(folder / name):  # What it leads to is another save's.
        return [name], step
    own = [f"{name}/{one}" for one in (*own, training.RECORD_NAME) if one in present]
    return own, step if own else None


def flaw_in(data: memoryview | bytearray, dtype: str) -> Flaw:
    if dtype not in _INF_BITS or not len(data):
        return Flaw.NONE
    size = dtypes.ITEMSIZE[dtype]
    if len(data) <= _FEW_ELEMENTS * size:
        view, code = memoryview(data), _INTEGER_CODES[size]
        signed, unsigned = max(view.cast(code)), max(view.cast(code.upper()))
    else:
        import numpy

        values, signed, unsigned = numpy.frombuffer(data, f"u{size}"), 0, 0
        for start in range(0, len(values), _CHUNK_ELEMENTS):  # The second pass finds it in the CPU's cache.
            chunk = values[start : start + _CHUNK_ELEMENTS]
            signed, unsigned = max(signed, int(chunk.view(f"i{size}").max())), max(unsigned, int(chunk.max()))
    largest = max(signed, unsigned - (1 << 8 * size - 1))
    return Flaw.NAN if largest > _INF_BITS[dtype] else Flaw.INF if largest == _INF_BITS[dtype] else Flaw.NONE
