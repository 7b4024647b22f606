"""How the ranks write a checkpoint: rank 0 makes a draft, the ranks fill it, and rank 0 publishes it.

On one host, every rank writes its own runs. NFS doesn't keep the writes of different hosts to one file apart, so there
each file has one writer, which is sent the runs. Only ranks that see the draft write, so without a shared disk the
whole checkpoint lands on rank 0's host. In an object store, too, each file has one writer.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from zeroload.core.errors import CheckpointError, UnsupportedError
from zeroload.core.runs import Placement, Run
from zeroload.formats import finite
from zeroload.formats.destination import Destination
from zeroload.formats.layout import Layout
from zeroload.formats.uploading import Uploader, rounds
from zeroload.formats.writing import Writer, merge_checksums, seal
from zeroload.models.state import Exported, ModelState
from zeroload.ops.call import Call
from zeroload.ranks.group import name_ranks
from zeroload.storage import local
from zeroload.storage.publish import Draft
from zeroload.storage.uploads import StoreDraft
from zeroload.storage.urls import as_url
from zeroload.transfer import device, plan
from zeroload.transfer.sink import Sink


@dataclass
class Prepared:
    """A save that has been checked and laid out. Only `export` and `tensors` still look at the model."""

    export: ModelState
    tensors: list[Exported]
    """The layout's entries."""
    layout: Layout
    side_files: dict[str, bytes]
    destination: Destination


def write_and_publish(call: Call, save: Prepared) -> str | None:
    """Collective. Returns the reason if the tensors had to go between ranks."""
    group, watch = call.group, finite.Watch(save.layout.weights)
    call.mover.progress.expect(sum(tensor.source.nbytes for tensor in save.tensors))
    fill = _to_store if as_url(save.layout.destination) else _to_disk
    drafting = save.destination.draft(save.layout, group.heartbeat) if group.rank == 0 else nullcontext()
    with drafting as draft, group.together():
        exchanged = fill(call, save, draft, watch)
        flaws = group.rendezvous("finishing the draft", watch.worst(), finite.worst_of)
        if draft:
            with group.working():
                save.destination.publish(draft, save.layout, save.side_files, flaws)
    return exchanged


def _to_disk(call: Call, save: Prepared, draft: Draft | None, watch: finite.Watch) -> str | None:
    group, layout = call.group, save.layout
    folder = group.share("making the draft", draft.folder if draft else None)
    writers, exchanged = _choose_writers(call, folder)
    owners, owner_of = _share_out(layout, writers)
    with Writer(layout, folder) as writer:
        places = {
            index: Placement.on(owner_of[index]) if exchanged else call.mover.shared_out(tensor.source)
            for index, tensor in enumerate(save.tensors)
        }
        _fill(call, save, places, writer, watch)
        mine = writer.finish()
    checksums = group.rendezvous("writing", mine, merge_checksums)
    for file, owner in zip(layout.files, owners, strict=True):
        if owner == group.rank:
            seal(replace(layout, files=(file,)), folder, checksums)
            group.heartbeat()
    return exchanged


def _to_store(call: Call, save: Prepared, draft: Draft | None, watch: finite.Watch) -> str | None:
    assert isinstance(draft, StoreDraft | None)
    group, layout = call.group, save.layout
    reason = "an object has one writer" if group.size > 1 else "as asked" if call.method == "exchange" else None
    if reason and call.method == "direct":
        raise UnsupportedError(f"method='direct' can't save to {layout.destination}: {reason}. Leave method at 'auto'.")
    uploads = group.share("making the draft", draft.uploads if draft else None)
    owners, owner_of = _share_out(layout, plan.workers(group.hosts()))
    mine = {f.name: uploads[f.name] for f, owner in zip(layout.files, owners, strict=True) if owner == group.rank}
    with Uploader(layout, mine, group.heartbeat) as uploader:
        for indexes in rounds(layout, owner_of):
            _fill(call, save, {index: Placement.on(owner_of[index]) for index in indexes}, uploader, watch)
        etags = uploader.finish()
    gathered = group.gather("uploading", etags, 0)
    if draft:
        draft.etags = {name: some for etags in gathered for name, some in etags.items()}
    return reason


def _share_out(layout: Layout, writers: list[int]) -> tuple[list[int], dict[int, int]]:
    """The rank that each file belongs to, and each entry."""
    owners = plan.share_out([file.frame.size for file in layout.files], writers)
    return owners, {index: owner for file, owner in zip(layout.files, owners, strict=True) for index in file.entries}


def _fill(
    call: Call, save: Prepared, places: Mapping[int, Placement], writer: Writer | Uploader, watch: finite.Watch
) -> None:
    """Collective. Write the entries that `places` lists, each from the ranks that it gives."""

    def write(index: int, run: Run, values: torch.Tensor) -> None:
        data = device.host_bytes(values)
        watch.look(index, data)
        writer.write(index, run.offset, data)
        call.group.heartbeat()  # From a GPU, a whole slot of small tensors is written at once.

    tensors = save.tensors
    targets = [(tensors[at], Sink(tensors[at].dtype, where, partial(write, at))) for at, where in places.items()]
    save.export.move(targets, partial(call.move, writing=False))


def _choose_writers(call: Call, folder: Path) -> tuple[list[int], str | None]:
    """The ranks among which the files are shared out, and the reason if no other may write to them."""
    group, hosts, can_write = call.group, call.group.hosts(), False
    with suppress(CheckpointError):
        can_write = local.exists(folder) and os.access(folder, os.W_OK)
    blind = group.rendezvous(
        "finding the draft", can_write, lambda notes: {r for r, can in enumerate(notes) if r and not can}
    )
    away = sorted(blind.union(*hosts[1:]))
    if not away and call.method != "exchange":
        return [0], None
    reason = f"{name_ranks(away)} can't share a file with rank 0" if away else "as asked"
    if call.method == "direct":
        raise UnsupportedError(f"method='direct' is not safe here: {reason}. Leave method at 'auto'.")
    return plan.workers([rank for rank in ranks if rank not in blind] for ranks in hosts), reason
