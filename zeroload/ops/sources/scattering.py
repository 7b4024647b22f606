"""A DeepSpeed checkpoint whose files are spread over the hosts' own disks, read as if they were in one folder.

Each file gets an owner among the ranks that have it: the rank that wrote it, if that one still can. One rank describes
the checkpoint with the usual code. The owners send it the few kilobytes that parsing a file reads, and answer its
requests for samples. It then tells all ranks in which files each tensor's bytes lie, and each owner reads its own. So
a job that resumes on the hosts that saved sends no weights at stage 3.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from zeroload.core import dtypes
from zeroload.core.catalog import Catalog, Concatenated, Extent, Location, Readable, StoredTensor
from zeroload.core.checksums import Checked
from zeroload.core.errors import RankError, UnsupportedError, shorten
from zeroload.core.runs import Placement, Ranks, Run, as_ranks
from zeroload.formats import tags
from zeroload.formats.deepspeed import checkpoint, states
from zeroload.formats.deepspeed import states as zero_files
from zeroload.formats.rounding import MaybeHooked, Refined
from zeroload.formats.views import Assembled, Storage, View
from zeroload.ranks.group import RankGroup, name_ranks, ranks_by_value
from zeroload.storage import fs
from zeroload.storage.base import Description, File
from zeroload.storage.disk import DiskFile
from zeroload.storage.fs import Files, list_folder
from zeroload.transfer.buffers import refine
from zeroload.transfer.tensors import Derived, Elsewhere, Region, Tensor


class _Shares(NamedTuple):
    """Bytes at the same position in each of some files, one file after another. At stage 3, that is a whole tensor."""

    files: range
    position: int
    share_bytes: int
    nbytes: int
    """Of all. The last file may have less than a share."""


class _Located(Concatenated):
    """A tensor by where its bytes lie. A rank can read those that are in its `own` files."""

    def __init__(self, stored: StoredTensor, extents: list[_Shares]) -> None:
        super().__init__(stored.shape, stored.dtype)
        self.own: Mapping[int, Readable] = {}
        self._extents = extents

    def by_file(self) -> Iterator[tuple[Placement, Run, int]]:
        """Each run that one rule spreads over files: that rule, with files for ranks, and the position in each file."""
        itemsize, done = dtypes.ITEMSIZE[self.dtype], 0
        for files, position, share_bytes, nbytes in self._extents:
            yield Placement(files, share_bytes // itemsize, -done), Run(done, nbytes // itemsize), position
            done += nbytes // itemsize

    def spans(self, run: Run) -> Iterator[tuple[StoredTensor, Run]]:
        for files, held, position in self.by_file():
            for index, part in files.holders(held.overlap(run)):
                share = files.held_by(index, held)
                storage = Storage(self.own[index], position, share.length * dtypes.ITEMSIZE[self.dtype])
                yield View(storage, (share.length,), self.dtype), Run(part.offset - share.offset, part.length)


class _OnDescriber(Elsewhere):
    """A tensor that is strided or compressed, so that its bytes are not plain runs of files."""


class MaybeHookedPair(Derived):
    """`MaybeHooked`, where the master and the weight, its inputs, lie on different hosts."""


class ScatteredTag:
    def __init__(self, group: RankGroup, folder: Path, owners: dict[str, int], files: Files) -> None:
        """`owners` has each file's name and rank, and begins with the first model file. Collective."""
        self._group, self._folder = group, folder
        self._names, self._owners = list(owners), list(owners.values())
        self.describer = self._owners[0]
        self._own = {
            index: files.add(_Recording(fs.open(folder / name).description))
            for index, (name, owner) in enumerate(owners.items())
            if owner == group.rank
        }
        parsed: dict[int, tuple[int, dict[tuple[int, int], bytes]]] = {}
        self._checked: dict[int, Readable] = {}
        for index, file in self._own.items():
            self._checked[index], reads = file.parse()
            parsed |= {index: (file.size, reads)} if group.rank != self.describer else {}
            group.heartbeat()
        self._parsed = {i: one for some in group.gather("parsing", parsed, self.describer) for i, one in some.items()}
        self._answering = True
        self._rules: dict[Ranks, tuple[Ranks, int] | None] = {}
        self._kept: dict[StoredTensor, StoredTensor] = {}

    @staticmethod
    def find(group: RankGroup, path: Location | None, tag: str | None, files: Files) -> ScatteredTag | None:
        """Collective. None unless `path` leads to a tag of DeepSpeed's of which the ranks see different files."""
        if not isinstance(path, Path) or not os.path.isdir(path):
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
        catalog = checkpoint.read(_Proxies(self), self._folder, set(self._names), key)
        if any(isinstance(tensor, Assembled) and tensor.is_strided for tensor in catalog.tensors.values()):
            raise _refused(self._folder, "a tensor-parallel run")
        return catalog

    def locate(self, stored: StoredTensor) -> StoredTensor:
        """On the describer: the tensor in a form that any rank can be sent."""
        if isinstance(stored, Refined):
            return type(stored)(self.locate(stored.weight), self.locate(stored.master))
        if (extents := stored.extents(Run(0, stored.numel))) is not None:
            return _Located(stored, _as_shares(extents))
        answering, self._answering = self._answering, False
        for offset in (0, stored.numel - 1) if stored.numel else ():  # It raises if these are on another host.
            stored.bytes_of(offset, 1)
        self._answering = answering
        self._kept[described := _OnDescriber(stored.shape, stored.dtype)] = stored
        return described

    def answer(self) -> None:
        """Collective. The describer calls it when it has no more requests; the others serve it until then."""
        request: tuple[int, int, int] | None
        while request := self._group.share("asking for a sample", None, self.describer):
            self._serve(*request)
        self._answering = False

    def readable(self, stored: StoredTensor) -> Tensor:
        """On every rank: what reads a tensor that the describer has located."""
        if isinstance(stored, Refined):
            # Both are made whole on each rank. That is only below stage 3, where a rank held the whole model.
            pair = MaybeHookedPair if isinstance(stored, MaybeHooked) else Derived
            inputs = [self.readable(stored.master), self.readable(stored.weight)]
            return Tensor.of(stored.shape, pair(stored.dtype, refine, inputs), Placement(self._group.ranks))
        if not isinstance(stored, _Located):
            return Tensor.of(stored.shape, self._kept.get(stored, stored), Placement.on(self.describer))
        stored.own, regions = self._checked, []
        for files, run, _ in stored.by_file():
            if files.share and (rule := self._owned_evenly(files.ranks)):
                regions.append(Region(stored, Placement(rule[0], files.share * rule[1], files.start), run))
            else:
                regions += [Region(stored, Placement.on(self._owners[at]), held) for at, held in files.holders(run)]
        return Tensor(stored.shape, stored.dtype, regions)

    def _owned_evenly(self, files: Ranks) -> tuple[Ranks, int] | None:
        """If rising ranks each own the same number of these files in turn: those ranks, and that number."""
        if files not in self._rules:
            turns = [(rank, len(list(own))) for rank, own in itertools.groupby(self._owners[at] for at in files)]
            ranks, count = [rank for rank, _ in turns], turns[0][1]
            is_even = all(more == count for _, more in turns[:-1]) and turns[-1][1] <= count
            self._rules[files] = (
                (as_ranks(ranks), count) if len(ranks) > 1 and is_even and ranks == sorted(set(ranks)) else None
            )
        return self._rules[files]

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


def _as_shares(extents: list[Extent]) -> list[_Shares]:
    found: list[_Shares] = []
    for file, position, nbytes in (extent for extent in extents if extent.nbytes):
        file = file.source if isinstance(file, Checked) else file
        assert isinstance(file, _Proxy)
        last = found[-1] if found else None
        is_full = last and last.nbytes == len(last.files) * last.share_bytes
        if (
            last
            and is_full
            and (last.files.stop, last.position) == (file.index, position)
            and nbytes <= last.share_bytes
        ):
            found[-1] = last._replace(files=range(last.files.start, file.index + 1), nbytes=last.nbytes + nbytes)
        else:
            found.append(_Shares(range(file.index, file.index + 1), position, nbytes, nbytes))
    return found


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


class _Recording(DiskFile):
    _reads: dict[tuple[int, int], bytes] | None = None

    def parse(self) -> tuple[Readable, dict[tuple[int, int], bytes]]:
        """The file with its checksums, and the bytes that parsing it reads."""
        reads = self._reads = {}
        try:
            # The optimizer's step counts are tensors, and are compared between the files.
            wrapper = states.lookup((saved := states.parse(self)).tree, "optimizer_state_dict")
            for inner in ("optimizer_state_dict", "base_optimizer_state"):
                states.scalar(states.lookup(wrapper, inner, "state", 0, "step"))
        finally:
            self._reads = None
        return saved.checked.get(self, self), reads

    def read_into(self, position: int, into: memoryview) -> None:
        super().read_into(position, into)
        if self._reads is not None:
            self._reads[position, len(into)] = bytes(into)


class _Proxy(File):
    """A file as the describer sees it, on whichever host it is."""

    def __init__(self, tag: ScatteredTag, index: int) -> None:
        self._tag, self.index = tag, index
        super().__init__(Description(tag._folder / tag._names[index], (index, tag._size(index), None)))

    def read_into(self, position: int, into: memoryview) -> None:
        self.require(position + len(into))
        self._tag._fetch(self.index, position, into)


class _Proxies(Files):
    def __init__(self, tag: ScatteredTag) -> None:
        super().__init__()
        self._by_name = {name: _Proxy(tag, index) for index, name in enumerate(tag._names)}

    def open(self, path: Location) -> File:
        return self._by_name[path.name]
