"""`save` and `save_async`: live → files. Both prepare and write alike; the second puts a snapshot in between."""

from __future__ import annotations

import os
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import nn

from zeroload.core.names import Patterns, Rename, Selection
from zeroload.core.progress import Progress
from zeroload.core.reports import SaveReport
from zeroload.formats import layout as layouts
from zeroload.formats.destination import Destination
from zeroload.models.state import Exported, ModelState
from zeroload.models.transformers import adapters, models
from zeroload.models.transformers.views import Outbound
from zeroload.ops.call import Call, collective
from zeroload.ops.drafting import Prepared, write_and_publish
from zeroload.ops.snapshot import HostMover, Snapshot
from zeroload.ops.training.resumable import training_state
from zeroload.ranks import background
from zeroload.transfer import device


class _Options(NamedTuple):
    """Those of `save` that other collective calls don't have, in its order."""

    destination: str | os.PathLike[str]
    dtype: torch.dtype | None = None
    format: str | None = None
    max_shard_size: int | str = "5GB"
    rename: Rename = None
    include: Patterns = None
    exclude: Patterns = None
    trainable_only: bool = False
    adapter: str | None = None
    merge_lora: bool = False
    resumable: bool = False
    client_state: Mapping[Any, Any] | None = None
    tag: str | None = None
    keep: int | None = None
    overwrite: bool = False

    def shared(self) -> dict[str, object]:
        """Those that ranks compare as they are. The others show in the names that they leave."""
        names = (
            "destination",
            "dtype",
            "format",
            "max_shard_size",
            "resumable",
            "tag",
            "keep",
            "overwrite",
            "adapter",
            "merge_lora",
        )
        return {name: getattr(self, name) for name in names}


def save(
    model: nn.Module,
    destination: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    format: str | None = None,
    max_shard_size: int | str = "5GB",
    rename: Rename = None,
    include: Patterns = None,
    exclude: Patterns = None,
    trainable_only: bool = False,
    adapter: str | None = None,
    merge_lora: bool = False,
    resumable: bool = False,
    client_state: Mapping[Any, Any] | None = None,
    tag: str | None = None,
    keep: int | None = None,
    overwrite: bool = False,
    engine: Any = None,
    method: str = "auto",
    group: dist.ProcessGroup | None = None,
    timeout: float = 600,
    progress: bool | None = None,
) -> SaveReport:
    """Write a module or a DeepSpeed engine as an ordinary checkpoint. Call it on every rank.

    A `destination` that ends in .safetensors, .bin, .pt or .pth is one file; anything else is a folder in the Hugging
    Face layout. `dtype=torch.float32` takes the optimizer's masters. What was there is replaced whole or not at all.
    `resumable` adds all that `resume` needs. With `tag`, it goes to `destination/tag`, and `keep` tags stay.
    A PEFT model gives its active adapter (or `adapter`), or with `merge_lora` the whole merged model.
    A save that would destroy something that it doesn't replace with its like is refused, unless `overwrite`.
    """
    given = locals()
    options = _Options._make(given[name] for name in _Options._fields)
    with collective("save", model, engine, method, group, timeout, progress, **options.shared()) as call:
        report = _write(call, call, *_prepare(call, options))
    report.seconds = call.seconds
    return report


def save_async(
    model: nn.Module,
    destination: str | os.PathLike[str],
    *,
    engine: Any = None,
    method: str = "auto",
    group: dist.ProcessGroup | None = None,
    timeout: float = 600,
    progress: bool | None = None,
    **save_options: Any,
) -> Future[SaveReport]:
    """`save`, except that it returns once this rank's share is copied to host memory. Call it on every rank.

    Training can go on: the checkpoint holds the model as it was at the call. A failure comes out of the future, or
    else out of the next save, or at exit. The next save, a load of the same place, and exit all wait for it.
    """
    if unknown := sorted(save_options.keys() - _Options._fields):
        raise TypeError(f"save_async() got an unexpected keyword argument {unknown[0]!r}")
    options = _Options(destination, **save_options)
    with collective("save_async", model, engine, method, group, timeout, progress, **options.shared()) as call:
        if str(destination).strip() and "://" not in str(destination):  # The working directory may change meanwhile.
            options = options._replace(destination=Path(destination).expanduser().absolute())
        prepared, report, hooked = _prepare(call, options)
        snapshot = Snapshot(call, prepared.export, prepared.tensors)
    prepared = replace(prepared, export=cast(ModelState, snapshot), tensors=snapshot.tensors)

    def write() -> SaveReport:
        writers = snapshot.group
        bar = Progress("zeroload.save_async, writing", bool(progress) and writers.rank == 0)
        with writers.assembled(), closing(bar), ExitStack() as cleanup:
            how = "auto" if method == "gather" else method  # The snapshot has done the gathering.
            later = replace(call, group=writers, mover=HostMover(writers, bar), method=how, cleanup=cleanup)
            _write(call, later, prepared, report, hooked)
        writers.keep_connection()
        report.seconds = call.seconds
        return report

    return background.start(f"save_async to {prepared.destination.path}", str(options.destination), write)


def _prepare(call: Call, options: _Options) -> tuple[Prepared, SaveReport, int]:
    """The save, its report so far, and how many modules have hooks."""
    background.wait_for_pending_save()  # Saves land in the order of their calls.
    group, view = call.group, Outbound(call.model, call.mover, options.adapter, options.merge_lora)
    destination = Destination(options.destination, options.tag, options.keep, options.overwrite)
    destination.dispensable = partial(models.dispensable, adapters.base_of(call.model.module))
    rename, selection = options.rename, Selection(options.include, options.exclude)
    if options.client_state is not None and not options.resumable:
        raise ValueError("client_state is part of a resumable save: add resumable=True.")
    view.to_file(destination.path, renamed=rename is not None, resumable=options.resumable)

    def export_as(dtype: torch.dtype | None) -> ModelState:
        return ModelState(call.model, call.mover, dtype, rename, selection, options.trainable_only, view=view)

    export = export_as(options.dtype)
    export.require_plain()
    tensors = list(export.tensors)
    entries = [layouts.Entry(tuple(one.names), one.source.shape, one.dtype, one.is_buffer) for one in tensors]
    if not entries and not export.extra_state:
        raise ValueError("There is nothing to save: the model has no tensors, or the options leave none.")
    state = None
    if options.resumable:
        state = training_state(call, tensors, export_as(torch.float32), rename, selection, options.client_state)
        tensors += [Exported([*names], one, one.dtype, device.CPU) for _, names, one in state.distinct()]
    identity = group.share("naming the save", destination.new_identity() if group.rank == 0 else None)
    extras, is_adapter = layouts.Extras(export.extra_state, export.versions), bool(view.adapter)
    layout = layouts.plan(
        destination.path, entries, extras, options.format, options.max_shard_size, identity, state, is_adapter
    )
    side_files = {}
    if group.rank == 0:
        side_files = view.side_files(layouts.main_dtype(entries)) if layout.is_folder else {}
        with group.working():
            destination.check(layout, side_files)
    report = SaveReport(layout.paths, tensors=len(entries), bytes_written=layout.nbytes)
    return Prepared(export, tensors, layout, side_files, destination), report, len(export.hooked)


def _write(call: Call, writing: Call, prepared: Prepared, report: SaveReport, hooked: int) -> SaveReport:
    """`call` is the user's, and `writing` is the same or its sequel in the background."""
    exchanged = write_and_publish(writing, prepared)
    report.notes += prepared.destination.notes
    report.method, report.reason = call.method_used(hooked, exchanged, "all ranks are on one host")
    return report
