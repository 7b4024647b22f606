"""How the ranks write a checkpoint: rank 0 makes a draft, the ranks fill it, and rank 0 publishes it.

On one host, every rank writes its own runs. NFS doesn't keep the writes of different hosts to one file apart, so there
each file has one writer, which is sent the runs. Only ranks that see the draft write, so without a shared disk the
whole checkpoint lands on rank 0's host. In an object store, too, each file has one writer.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from zeroload.core import casting
from zeroload.core.errors import CheckpointError, UnsupportedError
from zeroload.core.reports import SaveReport
from zeroload.core.runs import Placement, Run
from zeroload.formats import finite
from zeroload.formats.destination import Destination
from zeroload.formats.layout import Layout
from zeroload.formats.uploading import Uploader, rounds
from zeroload.formats.writing import Writer, merge_checksums, seal
from zeroload.ranks.group import name_ranks
from zeroload.storage import local
from zeroload.storage.publish import Draft
from zeroload.storage.uploads import StoreDraft
from zeroload.storage.urls import as_url
from zeroload.transfer import buckets
from zeroload.transfer.execute import Executor
from zeroload.transfer.tensors import Move, Sink, Tensor


@dataclass
class Prepared:
    """A save that has been laid out, and checked against what is at its destination."""

    tensors: list[Tensor]
    """The sources of the layout's entries."""
    layout: Layout
    side_files: dict[str, bytes]
    destination: Destination

    def fill(self, move: Callable[[Sequence[Move]], set[str]], targets: Mapping[int, Tensor]) -> None:
        """Collective. Move the entries with these numbers. A cast that overflows is an error on every rank."""
        entries, tensors = self.layout.entries, self.tensors
        moves = [Move(entries[at].names[0], tensors[at], into, tensors[at].whole) for at, into in targets.items()]
        if overflowed := move(moves):
            dtype = next(one.target.dtype for one in moves if one.name in overflowed)
            raise casting.overflow_error(sorted(overflowed), dtype)

    def report(self) -> SaveReport:
        layout, notes = self.layout, list(self.destination.notes)
        return SaveReport(layout.paths, notes=notes, tensors=len(layout.weights), bytes_written=layout.nbytes)


def write_and_publish(
    executor: Executor, save: Prepared, method: str = "auto", move: Callable[[Sequence[Move]], set[str]] | None = None
) -> str | None:
    """Collective. `move` is for sources that the executor can't just read. Returns why bytes were exchanged, if so."""
    group = executor.group
    writing = _Writing(
        executor, save, method, move or partial(executor.move, counted=True), finite.Watch(save.layout.weights)
    )
    executor.progress.expect(sum(tensor.nbytes for tensor in save.tensors))
    fill = _to_store if as_url(save.layout.destination) else _to_disk
    drafting = save.destination.draft(save.layout, group.heartbeat) if group.rank == 0 else nullcontext()
    with drafting as draft, group.together():
        exchanged = fill(writing, draft)
        flaws = group.rendezvous("finishing the draft", writing.watch.worst(), finite.worst_of)
        if draft:
            with group.working():
                save.destination.publish(draft, save.layout, save.side_files, flaws)
    return exchanged


@dataclass
class _Writing:
    executor: Executor
    save: Prepared
    method: str
    move: Callable[[Sequence[Move]], set[str]]
    watch: finite.Watch

    def fill(self, places: Mapping[int, Placement], writer: Writer | Uploader) -> None:
        """Collective. Write the entries that `places` lists, each from the ranks that it gives."""

        def write(index: int, run: Run, data: memoryview) -> None:
            self.watch.look(index, data)
            writer.write(index, run.offset, data)
            self.executor.group.heartbeat()  # From a GPU, a whole slot of small tensors is written at once.

        def target(index: int) -> Tensor:
            entry = self.save.layout.entries[index]
            return Tensor.of(entry.shape, Sink(entry.dtype, partial(write, index)), places[index])

        self.save.fill(self.move, {index: target(index) for index in places})


def _to_disk(writing: _Writing, draft: Draft | None) -> str | None:
    group, layout = writing.executor.group, writing.save.layout
    folder = group.share("making the draft", draft.folder if draft else None)
    writers, exchanged = _choose_writers(writing, folder)
    owners, owner_of = _share_out(layout, writers)
    with Writer(layout, folder) as writer:
        places = {
            index: Placement.on(owner_of[index]) if exchanged else tensor.shared_out(group.ranks)
            for index, tensor in enumerate(writing.save.tensors)
        }
        writing.fill(places, writer)
        mine = writer.finish()
    checksums = group.rendezvous("writing", mine, merge_checksums)
    for file, owner in zip(layout.files, owners, strict=True):
        if owner == group.rank:
            seal(replace(layout, files=(file,)), folder, checksums)
            group.heartbeat()
    return exchanged


def _to_store(writing: _Writing, draft: Draft | None) -> str | None:
    assert isinstance(draft, StoreDraft | None)
    group, layout = writing.executor.group, writing.save.layout
    reason = "an object has one writer" if group.size > 1 else "as asked" if writing.method == "exchange" else None
    if reason and writing.method == "direct":
        raise UnsupportedError(f"method='direct' can't save to {layout.destination}: {reason}. Leave method at 'auto'.")
    uploads = group.share("making the draft", draft.uploads if draft else None)
    owners, owner_of = _share_out(layout, buckets.workers(group.hosts()))
    mine = {f.name: uploads[f.name] for f, owner in zip(layout.files, owners, strict=True) if owner == group.rank}
    with Uploader(layout, mine, group.heartbeat) as uploader:
        for indexes in rounds(layout, owner_of):
            writing.fill({index: Placement.on(owner_of[index]) for index in indexes}, uploader)
        etags = uploader.finish()
    gathered = group.gather("uploading", etags, 0)
    if draft:
        draft.etags = {name: some for etags in gathered for name, some in etags.items()}
    return reason


def _share_out(layout: Layout, writers: list[int]) -> tuple[list[int], dict[int, int]]:
    """The rank that each file belongs to, and each entry."""
    owners = buckets.share_out([file.frame.size for file in layout.files], writers)
    return owners, {index: owner for file, owner in zip(layout.files, owners, strict=True) for index in file.entries}


def _choose_writers(writing: _Writing, folder: Path) -> tuple[list[int], str | None]:
    """The ranks among which the files are shared out, and the reason if no other may write to them."""
    group, hosts, can_write = writing.executor.group, writing.executor.group.hosts(), False
    with suppress(CheckpointError):
        can_write = local.exists(folder) and os.access(folder, os.W_OK)
    blind = group.rendezvous(
        "finding the draft", can_write, lambda notes: {r for r, can in enumerate(notes) if r and not can}
    )
    away = sorted(blind.union(*hosts[1:]))
    if not away and writing.method != "exchange":
        return [0], None
    reason = f"{name_ranks(away)} can't share a file with rank 0" if away else "as asked"
    if writing.method == "direct":
        raise UnsupportedError(f"method='direct' is not safe here: {reason}. Leave method at 'auto'.")
    return buckets.workers([rank for rank in ranks if rank not in blind] for ranks in hosts), reason
