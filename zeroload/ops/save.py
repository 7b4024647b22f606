"""`save` and `save_async`: live → files. Both prepare and write alike; the second puts a snapshot in between."""

from __future__ import annotations

import os
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from zeroload.core.names import Patterns, Rename
from zeroload.core.reports import Progress, SaveReport
from zeroload.formats import layout as layouts
from zeroload.formats.destination import Destination
from zeroload.formats.table import format_of
from zeroload.models.shadow import Model
from zeroload.models.state import ModelState, StateOptions
from zeroload.models.transformers import adapters, models
from zeroload.models.transformers.views import Form
from zeroload.ops.call import Call, collective
from zeroload.ops.drafting import Prepared, write_and_publish
from zeroload.ops.snapshot import take_snapshot
from zeroload.ops.training.resumable import training_state
from zeroload.ranks import background
from zeroload.storage.urls import shown
from zeroload.transfer.execute import Executor


@dataclass(kw_only=True)
class _Options(StateOptions):
    destination: str | os.PathLike[str]
    format: str | None = None
    max_shard_size: int | str = "5GB"
    resumable: bool = False
    client_state: Mapping[Any, Any] | None = None
    tag: str | None = None
    keep: int | None = None
    overwrite: bool = False
    optimizer: Any = None
    scheduler: Any = None
    processor: Any = None

    def shared(self) -> dict[str, Any]:
        """For `collective`: the optimizer, and those that ranks compare. The others show in the names."""
        in_names = ("rename", "include", "exclude", "trainable_only", "client_state", "scheduler", "processor")
        return {name: value for name, value in vars(self).items() if name not in in_names}


_OPTION_NAMES = {field.name for field in fields(_Options)}


def save(
    model: Model,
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
    processor: Any = None,
    resumable: bool = False,
    client_state: Mapping[Any, Any] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    scheduler: Any = None,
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

    What was at the destination is replaced whole or not at all, and is on the disk when the call returns.

    Args:
        model: A DeepSpeed engine, any module, or an `Average`. A PEFT model gives its active adapter.
        destination: A path or an `s3://` URL. One that ends in .safetensors, .bin, .pt or .pth is a single file.
            Anything else is a folder in the Hugging Face layout.
        dtype: The type to write floating-point tensors in. `torch.float32` takes the optimizer's masters.
        format: For a folder, "safetensors", which is the default, or "torch".
        max_shard_size: For a folder, the most that one file holds, in bytes or as in "5GB".
        rename: `{old_prefix: new_prefix}` or a function, from the model's names to the file's. None drops a name.
        include: Modules' names or glob patterns. Only the names that match are saved.
        exclude: The same, for names to leave out.
        trainable_only: Whether to leave out frozen parameters.
        adapter: The PEFT adapter to save, in place of the active one.
        merge_lora: Whether to write a PEFT model as its base model, with the adapter added to the weights.
        processor: A tokenizer or processor of transformers, which goes into the folder in the same step.
        resumable: Whether to add all that [`resume`][zeroload.resume] needs, such as the optimizer's state.
        client_state: Plain data of your own, which `resume` gives back. Each rank may pass its own.
        optimizer: For a resumable save of a model that has no engine, as under FSDP2.
        scheduler: That optimizer's learning-rate scheduler, if it has one.
        tag: Saves to `destination/tag`, and makes that the run's latest.
        keep: How many of the run's tags stay. Older ones are removed where that loses nothing.
        overwrite: Whether the save may destroy something that it doesn't replace with its like.
        engine: As for [`load`][zeroload.load].
        method: As for `load`.
        group: As for `load`.
        timeout: As for `load`.
        progress: As for `load`.

    Returns:
        The files, and how they were written.

    Raises:
        CheckpointError: The destination can't be written, or holds something that the save would destroy.
        RankError: The ranks disagree, or some did not call.
        UnsupportedError: zeroload can't be sure of the right result for this model.
    """
    options = _Options(**{name: value for name, value in locals().items() if name in _OPTION_NAMES})
    with collective("save", model, engine, method, group, timeout, progress, **options.shared()) as call:
        prepared, hooked = _prepare(call, options)
        call.note_exchange(write_and_publish(call.executor, prepared, method, call.move))
    return _report(call, prepared, hooked)


def save_async(
    model: Model,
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

    It takes the arguments of [`save`][zeroload.save]. Training can go on at once: the checkpoint holds the model as it
    was at the call. The next save, a load of the same place, and Python's exit all wait for it.

    Returns:
        A future of the report. A failure comes out of it, or else out of the next save, or at exit.
    """
    if unknown := sorted(save_options.keys() - _OPTION_NAMES):
        raise TypeError(f"save_async() got an unexpected keyword argument {unknown[0]!r}")
    options = _Options(destination=destination, **save_options)
    with collective("save_async", model, engine, method, group, timeout, progress, **options.shared()) as call:
        if str(destination).strip() and "://" not in str(destination):  # The working directory may change meanwhile.
            options.destination = Path(destination).expanduser().absolute()
        prepared, hooked = _prepare(call, options)
        prepared, writers = take_snapshot(call, prepared), background.BackgroundGroup(call.group)

    def write() -> SaveReport:
        bar = Progress("zeroload.save_async, writing", bool(progress) and writers.rank == 0)
        with writers.assembled(), closing(bar):
            call.note_exchange(write_and_publish(Executor(writers, bar), prepared, method))
        writers.keep_connection()
        return _report(call, prepared, hooked)

    return background.start(f"save_async to {prepared.destination.path}", shown(options.destination), write)


def _prepare(call: Call, options: _Options) -> tuple[Prepared, int]:
    """Describe the model as the files will show it, lay those out, and judge what they would replace.

    It also returns how many modules have hooks.
    """
    background.wait_for_pending_save()  # Saves land in the order of their calls.
    group, model = call.group, call.model
    destination = Destination(options.destination, options.tag, options.keep, options.overwrite)
    destination.dispensable = partial(models.dispensable, adapters.base_of(model.module))
    for name in ("client_state", "optimizer", "scheduler"):
        if getattr(options, name) is not None and not options.resumable:
            raise ValueError(f"{name} is part of a resumable save: add resumable=True.")
    if options.resumable:
        model.require_own_weights("A resumable save")
    form: Form = "file" if format_of(destination.path) else "folder"
    if options.processor is not None and form == "file":
        raise ValueError(f"A processor has files of its own, and {destination.path} is one file. Name a folder.")
    state = ModelState(model, call.executor, options, form, options.resumable)
    state.require_plain()
    tensors = [one.source for one in state.tensors]
    entries = [layouts.Entry(tuple(one.names), one.source.shape, one.dtype, one.is_buffer) for one in state.tensors]
    if not entries and not state.extra_state:
        raise ValueError("There is nothing to save: the model has no tensors, or the options leave none.")
    training = None
    if options.resumable:
        exact = ModelState(model, call.executor, replace(options, dtype=torch.float32), form, True)
        training = training_state(call, state.tensors, exact, options.rename, options.client_state, options.scheduler)
        tensors += [tensor for *_, tensor in training.distinct()]
    identity = group.share("naming the save", destination.new_identity() if group.rank == 0 else None)
    identity = identity._replace(updates=model.updates)
    extras = layouts.Extras(state.extra_state, state.versions)
    layout = layouts.plan(
        destination.path, entries, extras, options.format, options.max_shard_size, identity, training, state.view.stem
    )
    side_files = {}
    if group.rank == 0:
        side_files = state.view.side_files(layouts.main_dtype(entries)) if layout.is_folder else {}
        side_files |= {} if options.processor is None else models.files_of(options.processor)
        with group.working():
            destination.check(layout, side_files)
    return Prepared(tensors, layout, side_files, destination), len(state.hooked)


def _report(call: Call, prepared: Prepared, hooked: int) -> SaveReport:
    report = prepared.report()
    report.method, report.reason = call.method_used(hooked, "all ranks are on one host")
    report.seconds = call.seconds
    return report
