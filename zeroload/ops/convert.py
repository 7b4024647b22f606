"""`convert`: stored → files, in one process. A few threads each copy one chunk at a time, so memory is fixed.

Only a cast imports torch.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from zeroload.core import casting, dtypes
from zeroload.core.catalog import Catalog, StoredTensor
from zeroload.core.errors import CheckpointError, UnsupportedError, shorten
from zeroload.core.names import Patterns, Rename, Selection
from zeroload.core.progress import Progress
from zeroload.core.reports import SaveReport
from zeroload.core.runs import Run
from zeroload.core.training import MASTERS, Training, masters_of
from zeroload.formats import finite, side_files, survey
from zeroload.formats import layout as layouts
from zeroload.formats.destination import Destination
from zeroload.formats.uploading import Uploader
from zeroload.formats.writing import Writer, seal
from zeroload.ops import open
from zeroload.storage import folder as folders
from zeroload.storage.local import REMOTE_THREADS, exists
from zeroload.storage.publish import Draft
from zeroload.storage.uploads import StoreDraft

if TYPE_CHECKING:
    import torch

# Enough to keep reading, checksums and writing going at once, also from a network disk.
_THREADS = 4
# A transposed tensor costs a read for each column of each chunk, so smaller chunks are slower.
_CHUNK_BYTES = 8 << 20


def convert(
    source: Any,
    destination: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    format: str | None = None,
    max_shard_size: int | str = "5GB",
    rename: Rename = None,
    include: Patterns = None,
    exclude: Patterns = None,
    resumable: bool = False,
    tag: str | None = None,
    keep: int | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> SaveReport:
    """Write anything that `open` takes as an ordinary checkpoint, as `save` would. It is not collective.

    A folder also gets the source's config and tokenizer files. For a tag or a key, pass `open(...)` as the source.
    """
    started = time.monotonic()
    wanted, selection = casting.parse_dtype(dtype), Selection(include, exclude)
    target = Destination(destination, tag, keep, overwrite, is_live=False)
    with open.open(source, rename=rename) as opened:
        catalog, chosen = opened._catalog, include is not None or exclude is not None
        selection.require_matches([*opened, *catalog.unreadable])
        selected = set(selection.of([*opened, *catalog.unreadable]))
        _require_whole(catalog, selected, chosen)
        ties = {tensor: tuple(name for name in names if name in selected) for tensor, names in catalog.ties().items()}
        tensors = [tensor for tensor, names in ties.items() if names]
        entries = [layouts.Entry(ties[t], t.shape, casting.saved_dtype(t.dtype, wanted)) for t in tensors]
        casts = [
            (name, t.dtype, entry.dtype) for t, entry in zip(tensors, entries, strict=True) for name in entry.names
        ]
        casting.refuse_scaled_float8(casts, catalog.tensors)
        extra_state = {name: value for name, value in catalog.extra_state.items() if name in selected}
        if not entries and not extra_state:
            raise CheckpointError(f"There is nothing to write: {catalog.label} has no tensors, or rename drops them.")
        state = _training(catalog, selection, entries, chosen) if resumable else None
        extras, is_adapter = (
            layouts.Extras(extra_state, catalog.versions, metadata=catalog.metadata),
            "adapter" in catalog.facts,
        )
        layout = layouts.plan(
            target.path, entries, extras, format, max_shard_size, target.new_identity(), state, is_adapter
        )
        lost = survey.metadata_in_words(catalog.metadata, catalog.tensors)
        if layout.format == "torch" and not chosen and lost:
            raise UnsupportedError(
                f"{catalog.label} holds {shorten(lost)}, and a torch file has no place for that. "
                "Convert to safetensors, or pass include='*' to write just the tensors."
            )
        carried = {}
        if layout.is_folder:
            carried = side_files.collect(catalog.config_dirs, layouts.main_dtype(entries), is_adapter, resumable)
        target.check(layout, carried)
        tensors += [tensor for *_, tensor in state.distinct()] if state else []

        threads = REMOTE_THREADS if catalog.files and catalog.files.is_remote else _THREADS
        watch = finite.Watch(layout.weights)
        with target.draft(layout) as draft:
            with (
                _writer(layout, draft) as writer,
                closing(Progress("zeroload.convert", progress)) as bar,
                bar.counting(),
            ):
                bar.expect(sum(tensor.nbytes for tensor in tensors))
                if overflowed := _copy(tensors, layout.entries, writer, watch, bar, threads):
                    raise casting.overflow_error([entries[index].names[0] for index in sorted(overflowed)], wanted)
            target.publish(draft, layout, carried, watch.worst())

    report = SaveReport(layout.paths, reason="one process", notes=opened.notes + target.notes)
    report.tensors, report.bytes_written, report.seconds = len(entries), layout.nbytes, time.monotonic() - started
    report.skipped_keys += state.record.lost_client_state if state else []
    config = folders.ADAPTER_CONFIG_NAME if is_adapter else folders.CONFIG_NAME
    if layout.is_folder and config not in carried and not exists(target.path / config):
        report.notes.append(f"The source has no {config}. Copy the model's into {target.path}, for from_pretrained.")
    return report


@contextmanager
def _writer(layout: layouts.Layout, draft: Draft) -> Iterator[Writer | Uploader]:
    """The draft is complete unless the block fails."""
    if isinstance(draft, StoreDraft):
        with Uploader(layout, draft.uploads) as uploader:
            yield uploader
            draft.etags = uploader.finish()
    else:
        with Writer(layout, draft.folder) as writer:
            yield writer
            seal(layout, draft.folder, writer.finish())


def _training(
    catalog: Catalog, selection: Selection, entries: list[layouts.Entry], chosen: bool
) -> Training[StoredTensor]:
    if catalog.training is None:
        raise CheckpointError(f"{catalog.label} holds only weights, so nothing resumable can be made of it.")
    state = catalog.training()
    if state.record.lost_client_state and not chosen:
        raise UnsupportedError(
            f"The client_state of {catalog.label} holds {shorten(map(repr, state.record.lost_client_state))}, "
            "which only their own code could rebuild. Pass include='*' to convert the rest."
        )
    state = state.renamed({name: name for name in state.parameter_names() if name in selection})
    written = {name: entry.dtype for entry in entries for name in entry.names}
    state.tensors[MASTERS] = masters_of(catalog.tensors, written)
    return state


def _require_whole(catalog: Catalog, selected: set[str], chosen: bool) -> None:
    """`chosen` says that the user has thought about which names to write."""
    if hollow := [name for name in catalog.hollow() if name in selected]:
        raise CheckpointError(
            f"{catalog.label} is hollow: {len(hollow):,} tensors were saved without their data, as a ZeRO-3 model's "
            f"state_dict() gives them: {shorten(hollow)}. Convert the run's DeepSpeed checkpoint instead, or leave "
            "these out with exclude=."
        )
    if catalog.facts.get("adapter") == "beside its base":
        raise UnsupportedError(
            f"{catalog.label} is a base and an adapter, and readers of one folder with both would see only the base. "
            "Convert each by itself, or load them into a PEFT model and save that with merge_lora=True."
        )
    fill = "from a base checkpoint, with [base, this one] as the source"
    if lost := [f"{n} ({why})" for n, why in catalog.unreadable.items() if n in selected]:
        raise CheckpointError(
            f"{catalog.label} can't give {len(lost):,} of its names: {shorten(lost, '; ')}. "
            f"Leave them out with exclude=, or take them {fill}."
        )
    if catalog.incomplete and not chosen:
        raise CheckpointError(
            f"{catalog.label} is not the whole model: {catalog.incomplete}. "
            f"Take the rest {fill}, or pass include='*' to write just what is there."
        )


def _copy(
    tensors: list[StoredTensor],
    entries: Sequence[layouts.Entry],
    writer: Writer | Uploader,
    watch: finite.Watch,
    bar: Progress,
    threads: int,
) -> set[int]:
    """Returns the indexes of the tensors that a cast took out of range."""
    chunks = (
        (index, run)
        for index, tensor in enumerate(tensors)
        for run in Run(0, tensor.numel).chunks(_CHUNK_BYTES // dtypes.ITEMSIZE[tensor.dtype])
    )
    lock, stopped = threading.Lock(), threading.Event()
    overflowed: set[int] = set()

    def work() -> None:
        buffer = memoryview(bytearray(_CHUNK_BYTES))
        data = buffer[:0]
        while not stopped.is_set():
            with lock:
                bar.advance(len(data))
                chunk = next(chunks, None)
            if chunk is None:
                return
            index, run = chunk
            tensor, dtype = tensors[index], entries[index].dtype
            data = buffer[: run.length * dtypes.ITEMSIZE[tensor.dtype]]
            tensor.read(run.offset, data)
            written = data if dtype == tensor.dtype else _cast(data, tensor.dtype, dtype)
            if written is None:
                overflowed.add(index)
            elif not overflowed:  # After that, we read on only to name them all.
                watch.look(index, written)
                writer.write(index, run.offset, written)

    with ThreadPoolExecutor(threads) as pool:
        try:
            workers = [pool.submit(work) for _ in range(threads)]
            wait(workers, return_when=FIRST_EXCEPTION)
        finally:
            stopped.set()
    for worker in workers:
        worker.result()
    return overflowed


def _cast(data: memoryview, source: str, target: str) -> memoryview | None:
    """None if a finite value doesn't fit."""
    import torch

    values, dtype = torch.frombuffer(data, dtype=dtypes.to_torch(source)), dtypes.to_torch(target)
    return None if casting.overflows(values, dtype) else values.to(dtype).view(torch.uint8).numpy().data
