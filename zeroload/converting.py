"""`convert`: stored → files, in one process. A few threads each copy one chunk at a time, so memory is fixed.

Only a cast imports torch.
"""

from __future__ import annotations

import fnmatch
import json
import os
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeroload import checkpoint, dtypes
from zeroload.errors import CheckpointError, shorten
from zeroload.formats import layout as layouts
from zeroload.formats import training
from zeroload.formats.nested import is_extra_state
from zeroload.formats.stored import Contents, StoredTensor
from zeroload.formats.training import Training
from zeroload.formats.uploading import Uploader
from zeroload.formats.writing import Writer, seal
from zeroload.mapping import Patterns, Rename, Selection
from zeroload.reports import SaveReport
from zeroload.runs import Run
from zeroload.storage import folder as folders
from zeroload.storage.history import History
from zeroload.storage.local import REMOTE_THREADS, File, is_file, list_folder
from zeroload.storage.publish import Draft
from zeroload.storage.uploads import StoreDraft
from zeroload.storage.urls import as_url
from zeroload.transfer import casting
from zeroload.transfer.progress import Progress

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
    progress: bool | None = None,
) -> SaveReport:
    """Write anything that `open` takes as an ordinary checkpoint, as `save` would. It is not collective.

    A folder also gets the source's config and tokenizer files. For a tag or a key, pass `open(...)` as the source.
    """
    started = time.monotonic()
    wanted, selection = casting.parse_dtype(dtype), Selection(include, exclude)
    history = History(destination, tag, keep)
    with checkpoint.open(source, rename=rename) as opened:
        contents = opened._contents
        selected = set(selection.of([*opened, *contents.unreadable]))
        selection.require_matches([*opened, *contents.unreadable])
        _require_whole(contents, selected, chosen=include is not None or exclude is not None)
        ties = {tensor: tuple(name for name in names if name in selected) for tensor, names in contents.ties().items()}
        tensors = [tensor for tensor, names in ties.items() if names]
        entries = [layouts.Entry(ties[t], t.shape, casting.saved_dtype(t.dtype, wanted)) for t in tensors]
        casts = [
            (name, t.dtype, entry.dtype) for t, entry in zip(tensors, entries, strict=True) for name in entry.names
        ]
        casting.refuse_scaled_float8(casts, contents.tensors)
        extra_state = {name: value for name, value in contents.extra_state.items() if name in selected}
        if not entries and not extra_state:
            raise CheckpointError(f"There is nothing to write: {contents.label} has no tensors, or rename drops them.")
        state = _training(contents, selection, entries) if resumable else None
        new_state = (training.new_folder_name(), state) if state else None
        layout = layouts.plan(
            history.destination, entries, extra_state, format, max_shard_size, contents.versions, new_state
        )
        side_files = _side_files(contents.homes, layouts.main_dtype(entries)) if layout.is_folder else {}
        tensors += [tensor for *_, tensor in state.distinct()] if state else []

        threads = REMOTE_THREADS if contents.files and contents.files.is_remote else _THREADS
        with _drafted(layout, side_files | history.side_files()) as writer:
            with closing(Progress("zeroload.convert", progress)) as bar, bar.counting():
                bar.expect(sum(tensor.nbytes for tensor in tensors))
                overflowed = _copy(tensors, layout.entries, writer, bar, threads)
            if overflowed:
                raise casting.overflow_error([entries[index].names[0] for index in sorted(overflowed)], wanted)
        history.record()

    report = SaveReport(layout.paths, [name for name in contents.unreadable if name in selected])
    report.reason, report.notes = "one process", opened.notes
    report.tensors, report.bytes_written, report.seconds = len(entries), layout.nbytes, time.monotonic() - started
    report.skipped_keys += state.record.lost_client_state if state else []
    if report.skipped_keys:
        warnings.warn(f"Not saved, because it is not plain data: {shorten(report.skipped_keys)}", stacklevel=2)
    return report


@contextmanager
def _drafted(layout: layouts.Layout, side_files: dict[str, bytes]) -> Iterator[Writer | Uploader]:
    """What is written is published, unless the block fails."""
    if as_url(layout.destination):
        with StoreDraft(layout, layout.files[-1].frame.opening) as stored, Uploader(layout, stored.uploads) as uploader:
            yield uploader
            stored.etags = uploader.finish()
            stored.publish(side_files)
    else:
        with Draft(layout) as draft, Writer(layout, draft.folder) as writer:
            yield writer
            seal(layout, draft.folder, writer.finish())
            draft.publish(side_files)


def _training(contents: Contents, selection: Selection, entries: list[layouts.Entry]) -> Training[StoredTensor]:
    if contents.training is None:
        raise CheckpointError(f"{contents.label} holds only weights, so nothing resumable can be made of it.")
    state = contents.training()
    state = state.renamed({name: name for name in state.parameter_names() if name in selection})
    written = {name: entry.dtype for entry in entries for name in entry.names}
    state.tensors[training.MASTERS] = training.masters_of(contents.tensors, written)
    return state


def _require_whole(contents: Contents, selected: set[str], chosen: bool) -> None:
    """`chosen` says that the user has thought about which names to write."""
    if hollow := [name for name in contents.hollow() if name in selected]:
        raise CheckpointError(
            f"{contents.label} is hollow: {len(hollow):,} tensors were saved without their data, as a ZeRO-3 model's "
            f"state_dict() gives them: {shorten(hollow)}. Convert the run's DeepSpeed checkpoint instead, or leave "
            "these out with exclude=."
        )
    fill = "from a base checkpoint, with [base, this one] as the source"
    if lost := [f"{n} ({why})" for n, why in contents.unreadable.items() if n in selected and not is_extra_state(n)]:
        raise CheckpointError(
            f"{contents.label} can't give {len(lost):,} of its names: {shorten(lost, '; ')}. "
            f"Leave them out with exclude=, or take them {fill}."
        )
    if contents.incomplete and not chosen:
        raise CheckpointError(
            f"{contents.label} is not the whole model: {contents.incomplete}. "
            f"Take the rest {fill}, or pass include='*' to write just what is there."
        )


def _copy(
    tensors: list[StoredTensor],
    entries: Sequence[layouts.Entry],
    writer: Writer | Uploader,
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


def _side_files(homes: list[Path], dtype: str | None) -> dict[str, bytes]:
    paths = {name: home / name for home in homes for name in sorted(list_folder(home)) if is_file(home / name)}
    patterns = list(folders.SIDE_FILES)
    found = {}
    if folders.CONFIG_NAME in paths:
        config = folders.read_json(File(paths[folders.CONFIG_NAME]), unique=False)
        if isinstance(config, dict):
            found[folders.CONFIG_NAME] = _restated(config, dtype)
            if "auto_map" in config:  # The model's own code, which is copied and never run.
                patterns.append("*.py")
    for name, path in paths.items():
        if name not in found and name != "zero_to_fp32.py" and any(fnmatch.fnmatchcase(name, p) for p in patterns):
            file = File(path)
            found[name] = file.read(0, file.size)
    return found


def _restated(config: dict[str, Any], dtype: str | None) -> bytes:
    config.pop("transformers_weights", None)  # It names the source's file.
    if dtype:
        config = folders.with_dtype(config, dtype)
        if not any(config.get(key) == dtype for key in folders.DTYPE_KEYS):
            config["dtype"] = dtype
    return json.dumps(config, indent=2).encode() + b"\n"
