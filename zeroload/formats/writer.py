"""Filling in a layout's files, on a disk or in a store, from any number of processes and in any order.

Each file has one owner, who writes what is not tensors. That holds each tensor's CRC-32, which the writers add up from
their pieces as `core.checksums` does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from zeroload.core.checksums import crc32, shift
from zeroload.core.dtypes import ITEMSIZE
from zeroload.core.errors import CheckpointError
from zeroload.formats.layout import Layout
from zeroload.formats.ownership import Flaw, flaw_in
from zeroload.storage import fs
from zeroload.storage.drafts import UNTOUCHED


class Tally(NamedTuple):
    """What some writers have written."""

    nbytes: int
    crcs: dict[int, int]
    """Their share of the CRC-32 of each entry that its owner did not write alone."""
    flaws: dict[str, Flaw]
    """The weights that are not finite, worst first."""


class Writer:
    """One process's writes to the draft that gave `ticket`."""

    def __init__(self, layout: Layout, ticket: Any, heartbeat: Callable[[], None] = lambda: None) -> None:
        self.output = fs.writable(layout.folder).output(layout.folder, ticket, heartbeat)
        self.owned = set(layout.sizes)
        """The names of its own files. Where there are several writers, set it before the first write."""
        self._layout, self._files = layout, {file.name: file for file in layout.files}
        self._sizes = [entry.nbytes for entry in layout.entries]
        self._lacking = list(self._sizes)
        self._crcs = [0] * len(layout.entries)
        self._nbytes = 0
        self._flaws: set[tuple[Flaw, str]] = set()
        self._unframed: dict[str, set[int]] = {}
        """For each file that it has opened as its owner, the entries whose CRC is still unknown."""

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.output.close()

    def write(self, index: int, offset: int, data: memoryview) -> None:
        """Write an entry's elements from `offset` on."""
        if not data.nbytes:
            return
        data, entry, (name, start) = data.cast("B"), self._layout.entries[index], self._layout.places[index]
        before, nbytes = offset * ITEMSIZE[entry.dtype], self._sizes[index]
        if not 0 <= before <= nbytes - len(data):
            raise ValueError(f"{len(data):,} bytes from element {offset:,} don't fit in {entry.names[0]}.")
        flaw = flaw_in(data, entry.dtype) if index < len(self._layout.weights) else Flaw.NONE
        if flaw is Flaw.NAN or (flaw and not entry.is_buffer):  # A mask holds inf, and so may a best loss.
            self._flaws.add((flaw, entry.names[0]))
        self._open(name)
        self._nbytes += len(data)
        self._crcs[index] ^= shift(crc32(data), nbytes - before - len(data))
        self.output.write(name, start + before, data)
        self._lacking[index] -= len(data)
        if not self._lacking[index] and name in self.owned:  # At once, since a store's part waits for it.
            self._frame(name, [index])

    def tally(self) -> Tally:
        places = self._layout.places
        shared = (
            at for at, crc in enumerate(self._crcs) if crc and (self._lacking[at] or places[at][0] not in self.owned)
        )
        return Tally(self._nbytes, {at: self._crcs[at] for at in shared}, _worst_first(self._flaws))

    def seal(self, tally: Tally) -> dict[str, Any]:
        """Given the tally of all writers, complete its own files and make all durable. Returns their receipts."""
        if tally.nbytes != self._layout.nbytes:
            raise CheckpointError(
                f"{tally.nbytes:,} bytes were written for {self._layout.destination}, whose tensors have "
                f"{self._layout.nbytes:,}. This is a bug in zeroload. {UNTOUCHED}"
            )
        for index, crc in tally.crcs.items():
            self._crcs[index] = crc
        for name in sorted(self.owned):
            self._open(name)
            if self._unframed[name]:
                self._frame(name, sorted(self._unframed[name]))
        return self.output.flush()

    def _open(self, name: str) -> None:
        if name in self.owned and name not in self._unframed:
            file = self._files[name]
            self._unframed[name] = set(file.entries)
            if file.frame.opening:
                self.output.write(name, 0, file.frame.opening)
            self._frame(name, [index for index in self._unframed[name] if not self._lacking[index]])

    def _frame(self, name: str, finished: Iterable[int]) -> None:
        """Write what could not be known until these entries were."""
        _, entries, frame = self._files[name]
        for index in finished:
            self._unframed[name].remove(index)
            if frame.before:
                header = frame.before(index - entries.start, self._crcs[index])
                self.output.write(name, frame.starts[index - entries.start] - len(header), header)
        if frame.sealing and not self._unframed[name]:
            self.output.write(name, *frame.sealing(self._crcs[entries.start : entries.stop]))


def merged(tallies: Sequence[Tally]) -> Tally:
    crcs: dict[int, int] = {}
    for tally in tallies:
        crcs |= {index: crcs.get(index, 0) ^ crc for index, crc in tally.crcs.items()}
    flaws = {(flaw, name) for tally in tallies for name, flaw in tally.flaws.items()}
    return Tally(sum(tally.nbytes for tally in tallies), crcs, _worst_first(flaws))


def _worst_first(found: set[tuple[Flaw, str]]) -> dict[str, Flaw]:
    worst = {name: flaw for flaw, name in sorted(found)}
    return dict(sorted(worst.items(), key=lambda one: (-one[1], one[0])))


def rounds(layout: Layout, owners: Mapping[int, int], round_bytes: int | None) -> list[list[int]]:
    """The entries, in groups that take each owner a bounded stretch further through its files."""
    if round_bytes is None:
        return [list(range(len(layout.entries)))]
    stretches: dict[int, list[list[int]]] = {}
    room: dict[int, int] = {}
    for file in layout.files:
        for index in sorted(file.entries, key=lambda index: layout.places[index][1]):
            owner, nbytes = owners[index], layout.entries[index].nbytes
            if owner not in room or nbytes > room[owner]:
                stretches.setdefault(owner, []).append([])
                room[owner] = round_bytes
            stretches[owner][-1].append(index)
            room[owner] -= nbytes
    return [sorted(index for some in turn for index in some or ()) for turn in zip_longest(*stretches.values())]
