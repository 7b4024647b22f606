"""Where every byte of a save goes. A pure function of names, shapes and dtypes, so every rank gets the same answer."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from zeroload.core import limits
from zeroload.core.catalog import Location
from zeroload.core.dtypes import FLOAT8, FLOATS, ITEMSIZE
from zeroload.core.errors import UnsupportedError, shorten
from zeroload.core.patching import without_collections
from zeroload.core.training import Training
from zeroload.formats import plain, safetensors_file, training
from zeroload.formats.base import Entry, Extras, Format, Frame
from zeroload.formats.folder import ADAPTER_STEM, INDEX_SUFFIX, STATE_PREFIX
from zeroload.formats.table import FORMATS, format_of

__all__ = ["Entry", "Extras", "Identity", "Layout", "plan"]

_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?)\s*(?:([KMGT])(I?))?B?\s*", re.IGNORECASE)


class Identity(NamedTuple):
    """What tells one save's files from another's. A lone file gets none, so equal weights give equal files."""

    save: str
    after: str | None = None
    """The stamp of the other checkpoint that the same folder stands for, to show that this save is the newer."""
    updates: int | None = None
    """Of a moving average."""


class PlannedFile(NamedTuple):
    name: str
    entries: range
    frame: Frame


@dataclass(frozen=True)
class Layout:
    destination: Location
    is_folder: bool
    format: Format
    entries: tuple[Entry, ...]
    files: tuple[PlannedFile, ...]
    """Any files of training state, the weight files, and then the index if there is one."""
    places: tuple[tuple[str, int], ...]
    """For each entry, its file's name and the position of its first byte."""
    nbytes: int
    """Of all the entries."""
    weights: tuple[Entry, ...]
    """The first entries, before the training state's."""
    extras: Extras
    step: int | None
    """That of the training state, if there is any."""

    @property
    def identity(self) -> str:
        return self.extras.identity.get("save", "")

    @property
    def sizes(self) -> dict[str, int]:
        return {file.name: file.frame.size for file in self.files}

    @property
    def folder(self) -> Location:
        return self.destination if self.is_folder else self.destination.parent

    @property
    def paths(self) -> list[Any]:
        """Where the files end up: `Location`s, or in a store `Url`s."""
        return [self.folder / file.name for file in self.files]


@without_collections()
def plan(
    destination: Location,
    entries: Sequence[Entry],
    extras: Extras,
    format: str | None,
    max_shard_size: int | str,
    identity: Identity,
    state: Training[Any] | None = None,
    stem: str | None = None,
) -> Layout:
    """Lay out `entries`, in order, and then the distinct tensors of `state`. One file is never sharded.

    `stem` starts the names of a folder's files, where the model's library doesn't use transformers' names.
    """
    shard_bytes = parse_size(max_shard_size)
    implied = format_of(destination)
    if format is not None and format not in FORMATS:
        raise ValueError(f"format must be {' or '.join(map(json.dumps, FORMATS))}, not {format!r}.")
    if format and implied and format != implied.name:
        raise ValueError(f"format={format!r} contradicts the suffix of {destination}. Change one of them.")
    chosen = implied or FORMATS[format or "safetensors"]
    entries = weights = tuple(entries)
    _check(entries, extras.extra_state)

    groups = [range(len(entries))] if implied or stem == ADAPTER_STEM else _split(entries, shard_bytes)
    stem, suffix = stem or chosen.stem, chosen.suffixes[0]
    if len(groups) == 1:
        names = [destination.name if implied else stem + suffix]
    else:
        names = [f"{stem}-{at + 1:05d}-of-{len(groups):05d}{suffix}" for at in range(len(groups))]
    known = {"save": identity.save if state or len(groups) > 1 else None, "after": identity.after}
    texts = {key: str(value) for key, value in (known | {"updates": identity.updates}).items() if value is not None}
    in_all = Extras(identity=texts, metadata=extras.metadata)
    extras = extras._replace(identity=in_all.identity, state_folder=STATE_PREFIX + identity.save if state else None)
    files = [
        PlannedFile(name, group, chosen.frame(entries[group.start : group.stop], in_all if group.start else extras))
        for name, group in zip(names, groups, strict=True)
    ]
    if len(files) > 1:
        files.append(text_file(stem + suffix + INDEX_SUFFIX, _index(chosen, entries, extras.extra_state, files)))
    if state:
        if implied or chosen.name != "safetensors":
            raise ValueError(
                f"A resumable save is a folder of safetensors files, and {destination} would be "
                f"{'one file' if implied else f'a folder of {chosen.name} files'}. Name a folder, and leave format out."
            )
        entries, state_files = _state_files(identity.save, state, entries, shard_bytes)
        files = state_files + files
    in_order = sorted(files, key=lambda file: file.entries.start)
    places = tuple((file.name, start) for file in in_order for start in file.frame.starts)
    nbytes, step = sum(entry.nbytes for entry in entries), state.record.global_steps if state else None
    return Layout(destination, not implied, chosen, entries, tuple(files), places, nbytes, weights, extras, step)


def main_dtype(entries: Sequence[Entry]) -> str | None:
    """The type that most of the weights are written in."""
    sizes: Counter[str] = Counter()
    for entry in entries:
        if entry.dtype in FLOATS - FLOAT8:
            sizes[entry.dtype] += math.prod(entry.shape)
    return max(sizes, key=sizes.__getitem__, default=None)


def _state_files(
    save: str, state: Training[Any], entries: tuple[Entry, ...], shard_bytes: int
) -> tuple[tuple[Entry, ...], list[PlannedFile]]:
    files, listed, folder = [], {}, STATE_PREFIX + save
    for role, found in itertools.groupby(state.distinct(), lambda one: one[0]):
        own = tuple(Entry(names, tensor.shape, tensor.dtype) for _, names, tensor in found)
        shards = _split(own, shard_bytes)
        listed[role] = [f"{role}{f'-{n + 1:05d}' * (len(shards) > 1)}.safetensors" for n in range(len(shards))]
        for name, shard in zip(listed[role], shards, strict=True):
            frame = safetensors_file.frame(own[shard.start : shard.stop], Extras(identity={"save": save}))
            indexes = range(len(entries) + shard.start, len(entries) + shard.stop)
            files.append(PlannedFile(f"{folder}/{name}", indexes, frame))
        entries += own
    return entries, [
        *files,
        text_file(f"{folder}/{training.RECORD_NAME}", training.encode(replace(state.record, save=save), listed)),
    ]


def text_file(name: str, text: bytes) -> PlannedFile:
    return PlannedFile(name, range(0), Frame(len(text), [], text))


def parse_size(size: int | str, option: str = "max_shard_size") -> int:
    """Bytes, from a number or from text such as "5GB" (powers of 1,000) or "2GiB"."""
    if isinstance(size, bool) or not isinstance(size, (int, str)):
        raise TypeError(f'{option} must be a number of bytes or text such as "5GB", not {size!r}.')
    nbytes = size if isinstance(size, int) else 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups(default="")
        nbytes = round(
            float(number) * (1024 if binary else 1000) ** ("KMGT".index(prefix.upper()) + 1 if prefix else 0)
        )
    if nbytes <= 0:
        raise ValueError(f'{option} must be a positive size such as "5GB", not {size!r}.')
    return nbytes


def _check(entries: Sequence[Entry], extra_state: Mapping[str, Any]) -> None:
    names = [*(name for entry in entries for name in entry.names), *extra_state]
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise TypeError(f"Names must be strings, unlike {shorten(map(repr, wrong))}.")
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise ValueError(f"Several tensors would be written as {shorten(repeated)}. Give each its own name.")
    if long := [name[:60] + "..." for name in names if len(name) > limits.KEY_LENGTH]:
        raise ValueError(f"Names can have at most {limits.KEY_LENGTH:,} characters, unlike {shorten(long)}.")
    try:  # A reader has one budget for all of it.
        budget = plain.new_budget()
        for value in extra_state.values():
            plain.freeze(value, lambda value: None, budget)
    except plain.NotPlain as error:
        raise UnsupportedError(f"The extra state can't be saved: it {error}. Leave some out with exclude=.") from error
    if unknown := [f"{entry.names[0]} ({entry.dtype})" for entry in entries if entry.dtype not in ITEMSIZE]:
        raise UnsupportedError(f"zeroload can't write the dtype of {shorten(unknown)}. Cast or exclude them.")


def _split(entries: Sequence[Entry], shard_bytes: int) -> list[range]:
    """Fill each shard in turn. A tensor over the size gets a shard to itself."""
    starts, used = [0], 0
    for index, entry in enumerate(entries):
        if used and used + entry.nbytes > shard_bytes:
            starts.append(index)
            used = 0
        used += entry.nbytes
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(entries)], strict=True)]


def _index(
    format: Format, entries: Sequence[Entry], extra_state: Mapping[str, Any], shards: list[PlannedFile]
) -> bytes:
    everything = format.shows_all_names
    weight_map = dict.fromkeys(extra_state if everything else (), shards[0].name)
    for shard in shards:
        for index in shard.entries:
            weight_map.update(dict.fromkeys(entries[index].names[: None if everything else 1], shard.name))
    metadata = {
        "total_parameters": sum(math.prod(entry.shape) for entry in entries),
        "total_size": sum(entry.nbytes for entry in entries),
    }
    return json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2).encode() + b"\n"
