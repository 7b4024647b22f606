"""A DeepSpeed checkpoint whose files are spread over the hosts' own disks, read as if they were in one folder.

Each file gets an owner among the ranks that have it: the rank that wrote it, if that one still can. One rank describes
the checkpoint with the usual code. The owners send it the few kilobytes that parsing a file reads, and answer its
requests for samples. It then tells all ranks in which files each tensor's bytes lie, and each owner reads its own. So
a job that resumes on the hosts that saved sends no weights at stage 3.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from zeroload.core import dtypes
from zeroload.core.catalog import Catalog, StoredTensor
from zeroload.core.errors import RankError, UnsupportedError, shorten
from zeroload.core.runs import Placement, Run
from zeroload.formats import detect, tags
from zeroload.formats.blocks import Assembled
from zeroload.formats.deepspeed import files as zero_files
from zeroload.formats.deepspeed import states
from zeroload.formats.refined import MaybeHooked, Refined
from zeroload.formats.views import Storage, View
from zeroload.ranks.group import RankGroup, name_ranks, ranks_by_value
from zeroload.storage.local import File, Files, list_folder
from zeroload.transfer.access import refine
from zeroload.transfer.derived import Calculated
from zeroload.transfer.ends import Source, Stored
from zeroload.transfer.parts import Scattered


class _Extent(NamedTuple):
    """The same bytes of each of some files, one file after another. At stage 3, that is all of a tensor's shares."""

    files: range
    position: int
    nbytes: int


class _Located(Source):
    """A tensor as the describer sends it."""

    def __init__(self, stored: StoredTensor, extents: list[_Extent]) -> None:
        super().__init__(stored.shape, stored.dtype, Placement(range(0)))
        self.extents = extents

    def outline(self) -> Source:
        return self


class _LocatedPair(Source):
    """A weight and its master, which lie on different hosts."""

    def __init__(self, stored: Refined, weight: Source, master: Source) -> None:
        super().__init__(stored.shape, stored.dtype, Placement(range(0)))
        self.weight, self.master, self.may_be_hooked = weight, master, isinstance(stored, MaybeHooked)

    def outline(self) -> Source:
        pair = copy.copy(self)
        pair.weight, pair.master = self.weight.outline(), self.master.outline()
        return pair


class ScatteredPair(Calculated):
    """Both are made whole on each rank. That is only below stage 3, where a rank held the whole model."""

    def __init__(self, pair: _LocatedPair, weight: Source, master: Source, everyone: Placement) -> None:
        super().__init__(pair.shape, pair.dtype, everyone, refine, [master, weight])
        self.master, self.may_be_hooked = master, pair.may_be_hooked


class ScatteredTag:
    def __init__(self, group: RankGroup, folder: Path, owners: dict[str, int], files: Files) -> None:
        """`owners` has each file's name and rank, and begins with the first model file. Collective."""
        self._group, self._folder = group, folder
        self._names, self._owners = list(owners), list(owners.values())
        self.describer = self._owners[0]
        self._own = {
            index: files.add(_Recording(folder / name))
            for index, (name, owner) in enumerate(owners.items())
            if owner == group.rank
        }
        parsed = {}
        for index, file in self._own.items() if group.rank != self.describer else ():
            parsed[index] = file.size, file.reads_of_parsing()
            group.heartbeat()
        self._parsed = {i: one for some in group.gather("parsing", parsed, self.describer) for i, one in some.items()}
        self._answering = True

    @staticmethod
    def find(group: RankGroup, path: Path | None, tag: str | None, files: Files) -> ScatteredTag | None:
        """Collective. None unless `path` leads to a tag of DeepSpeed's of which the ranks see different files."""
        if path is not None and not os.path.isdir(path):
            path = None
        names = list_folder(path) if path else set()
        if tag is None:
            note = (path and tags.latest(path, names), zero_files.is_tag(names), tags.list_tags(path) if path else [])
            tag = group.rendezvous("choosing a tag", note, partial(_choose_tag, path))
        folder = path / str(tag) if path and tag is not None else None
        listed = frozenset(list_folder(folder) if folder and os.path.isdir(folder) else ())
        found = group.rendezvous("listing the tag", (folder, listed), _choose_owners)
        return ScatteredTag(group, folder or found[0], found[1], files) if found else None

    def read(self, key: str | None) -> Catalog:
        """On the describer, while the other ranks `answer`."""
        catalog = detect.read_deepspeed(_Proxies(self), self._folder, set(self._names), key)
        if any(isinstance(tensor, Assembled) and tensor.is_strided for tensor in catalog.tensors.values()):
            raise _refused(self._folder, "a tensor-parallel run")
        return catalog

    def locate(self, stored: StoredTensor) -> Source:
        """On the describer: where a tensor's bytes are, found by reading it into a buffer that only takes notes."""
        if isinstance(stored, Refined):
            return _LocatedPair(stored, self.locate(stored.weight), self.locate(stored.master))
        tracer: Any = _Tracer(stored.nbytes)
        try:
            stored.read(0, tracer)
            return _Located(stored, tracer.extents)
        except TypeError:  # It is strided or compressed, so its bytes are not plain runs of files.
            answering, self._answering = self._answering, False
            for offset in (0, stored.numel - 1):
                stored.read(offset, memoryview(bytearray(dtypes.ITEMSIZE[stored.dtype])))
            self._answering = answering
            return Stored(stored, Placement.on(self.describer))

    def answer(self) -> None:
        """Collective. The describer calls it when it has no more requests; the others serve it until then."""
        request: tuple[int, int, int] | None
        while request := self._group.share("asking for a sample", None, self.describer):
            self._serve(*request)
        self._answering = False

    def readable(self, source: Source) -> Source:
        """On every rank: the source that reads what the describer has located."""
        if isinstance(source, _LocatedPair):
            weight, master = self.readable(source.weight), self.readable(source.master)
            return ScatteredPair(source, weight, master, Placement(self._group.ranks))
        if not isinstance(source, _Located):
            return source
        return Scattered(source.shape, source.dtype, partial(self._parts, source))

    def _parts(self, source: _Located) -> Iterator[tuple[Run, Source]]:
        itemsize, done = dtypes.ITEMSIZE[source.dtype], 0
        for indices, position, nbytes in source.extents:
            for index in indices:
                run, where = Run(done // itemsize, nbytes // itemsize), Placement.on(self._owners[index])
                if index in self._own:
                    storage = Storage(self._own[index], position - done, done + nbytes)
                    yield run, Stored(View(storage, source.shape, source.dtype), where)
                else:
                    yield run, Source(source.shape, source.dtype, where)
                done += nbytes

    def _size(self, index: int) -> int:
        return self._own[index].size if index in self._own else self._parsed[index][0]

    def _fetch(self, index: int, position: int, into: memoryview) -> None:
        if index in self._own:
            return self._own[index].read_into(position, into)
        data = self._parsed[index][1].get((position, len(into)))
        if data is None and not self._answering:
            raise UnsupportedError(
                f"{self._folder / self._names[index]} is on another host, and holds a strided or compressed tensor, "
                "which can't be read from there. Copy all the files into one folder."
            )
        if data is None:
            self._group.share("asking for a sample", (index, position, len(into)), self.describer)
            data = self._serve(index, position, len(into))
        into[:] = data

    def _serve(self, index: int, position: int, length: int) -> bytes:
        data = self._own[index].read(position, length) if index in self._own else None
        return self._group.share("sending a sample", data, self._owners[index])


def _choose_tag(path: Path | None, notes: list[tuple[str | None, bool, list[str]]]) -> str | None:
    """The subfolder that all ranks are to look in."""
    if any(is_tag for _, is_tag, _ in notes):
        return ""
    pointed = {tag: ranks for tag, ranks in ranks_by_value(latest for latest, _, _ in notes).items() if tag}
    if len(pointed) > 1:
        found = shorten((f"{tag!r} on {name_ranks(ranks)}" for tag, ranks in pointed.items()), "; ")
        raise RankError(f"The hosts disagree on the latest tag of {path or 'the run'}: {found}. Pick one with tag=.")
    candidates = set(pointed) or {tag for _, _, listed in notes for tag in listed}
    return candidates.pop() if len(candidates) == 1 else None


def _choose_owners(notes: list[tuple[Path | None, frozenset[str]]]) -> tuple[Path, dict[str, int]] | None:
    views = ranks_by_value(listed for _, listed in notes)
    everything = set().union(*views)
    if len([view for view in views if view]) < 2 or not zero_files.is_tag(everything):
        return None
    folder = next(folder for folder, listed in notes if folder and listed)
    tag = zero_files.classify(folder, everything)
    if tag.shard(0).is_universal:
        return None
    if tag.has_swap_files:
        raise _refused(folder, "an optimizer on NVMe")
    savers = [
        (rank, path)
        for _, shard in sorted(tag.shards.items())
        for rank, path in [*sorted(shard.models.items()), *sorted(shard.optimizers.items())]
    ]
    saved_ranks, owners = max(rank for rank, _ in savers) + 1, {}
    for paths in (tag.layers.values(), tag.experts.values(), tag.expert_optimizers.values()):
        savers += [(index % saved_ranks, path) for index, path in enumerate(paths)]
    for saver, path in savers:
        # The rank that will hold most of this file's elements, or else any that has the file.
        needs_it = saver * len(notes) // saved_ranks
        if path.name not in notes[needs_it][1]:
            holders = next(ranks for view, ranks in views.items() if path.name in view)
            needs_it = holders[saver % len(holders)]
        owners[path.name] = needs_it
    return folder, owners


def _refused(folder: Path, layout: str) -> UnsupportedError:
    return UnsupportedError(
        f"{folder} is a checkpoint of {layout}, which can't be read while its files are spread over several hosts. "
        "Copy all the files into one folder."
    )


class _Recording(File):
    _reads: dict[tuple[int, int], bytes] | None = None

    def reads_of_parsing(self) -> dict[tuple[int, int], bytes]:
        reads = self._reads = {}
        try:
            # The optimizer's step counts are tensors, and are compared between the files.
            wrapper = states.lookup(states.parse(self).tree, "optimizer_state_dict")
            for inner in ("optimizer_state_dict", "base_optimizer_state"):
                states.scalar(states.lookup(wrapper, inner, "state", 0, "step"))
        finally:
            self._reads = None
        return reads

    def read_into(self, position: int, into: memoryview) -> None:
        super().read_into(position, into)
        if self._reads is not None:
            self._reads[position, len(into)] = bytes(into)


class _Proxy(File):
    """A file as the describer sees it, on whichever host it is."""

    def __init__(self, tag: ScatteredTag, index: int) -> None:
        self._tag, self._index = tag, index
        self.path, self.size = tag._folder / tag._names[index], tag._size(index)

    def read_into(self, position: int, into: Any) -> None:
        self.require(position + len(into))
        if isinstance(into, _Tracer):
            into.note(self._index, position)
        else:
            self._tag._fetch(self._index, position, into)


class _Proxies(Files):
    def __init__(self, tag: ScatteredTag) -> None:
        super().__init__()
        self._by_name = {name: _Proxy(tag, index) for index, name in enumerate(tag._names)}

    def open(self, path: Path) -> File:
        return self._by_name[path.name]


@dataclass
class _Tracer:
    """Stands in for a buffer. Readers hand it, or its slices in order, down to the files."""

    nbytes: int
    extents: list[_Extent] = field(default_factory=list)

    def __len__(self) -> int:
        return self.nbytes

    def __getitem__(self, part: slice) -> _Tracer:
        return _Tracer(len(range(self.nbytes)[part]), self.extents)

    def note(self, file: int, position: int) -> None:
        first = file
        if self.extents and (self.extents[-1].files.stop, *self.extents[-1][1:]) == (file, position, self.nbytes):
            first = self.extents.pop().files.start
        self.extents.append(_Extent(range(first, file + 1), position, self.nbytes))
