"""`convert`: from files to files, as a save by one rank. Only a cast and what needs the model import torch."""

from __future__ import annotations

import os
import time
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, NamedTuple

from zeroload.core import dtypes
from zeroload.core.catalog import Catalog, StoredTensor
from zeroload.core.errors import CheckpointError, UnsupportedError, shorten
from zeroload.core.names import Patterns, Rename, Selection, new_names
from zeroload.core.reports import Progress, SaveReport
from zeroload.core.runs import Placement
from zeroload.core.training import MASTERS, Training, masters_of
from zeroload.formats import folder as folders
from zeroload.formats import layout as layouts
from zeroload.formats import ownership, tags
from zeroload.formats.destination import Destination
from zeroload.formats.quantized import schemes
from zeroload.formats.universal import NewFolder, Universal
from zeroload.ops import open
from zeroload.ops.drafting import Prepared, write_and_publish
from zeroload.storage import fs
from zeroload.storage.fs import exists
from zeroload.transfer.execute import Executor, lone_executor
from zeroload.transfer.tensors import Tensor

if TYPE_CHECKING:
    import torch

    from zeroload.models.transformers.views import OutgoingView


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
    variant: str | None = None,
    merge_lora: bool = False,
    resumable: bool = False,
    to: str | None = None,
    tag: str | None = None,
    keep: int | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> SaveReport:
    """Write anything that `open` takes as an ordinary checkpoint, as `save` would. It is not collective.

    A folder also gets the source's config and tokenizer files. Memory stays small, whatever the checkpoint's size.

    Args:
        source: Anything that [`open`][zeroload.open] takes. For a tag or a key of it, pass `open(...)` itself.
        destination: As for [`save`][zeroload.save].
        dtype: As for `save`. "fp32", "bf16" and "fp16" serve too. With one of these, a quantized source is dequantized.
        format: As for `save`.
        max_shard_size: As for `save`.
        rename: As for `save`, from the source's names.
        include: As for `save`, by the new names.
        exclude: As for `save`, by the new names.
        variant: As for [`load`][zeroload.load]. In a merge, it is the base's.
        merge_lora: Whether to add an adapter to its base's weights. The source is then `[base, adapter]`.
        resumable: Whether to carry the source's training state too, for [`resume`][zeroload.resume].
        to: "deepspeed" writes a run as a universal checkpoint, in a new folder, for DeepSpeed itself to resume.
        tag: As for `save`. It is the destination's.
        keep: As for `save`.
        overwrite: As for `save`.
        progress: As for [`load`][zeroload.load].

    Returns:
        The files that were written.

    Raises:
        CheckpointError: The source is damaged or incomplete, or the destination can't take it.
        UnsupportedError: The new files could not hold all that the source does.
    """
    started, wanted = time.monotonic(), dtypes.parse_dtype(dtype)
    if to not in (None, "deepspeed"):
        raise ValueError(f"to must be 'deepspeed' or None, not {to!r}.")
    others = {
        "dtype": dtype,
        "format": format,
        "include": include is not None,
        "exclude": exclude is not None,
        "keep": keep,
        "merge_lora": merge_lora,
        "overwrite": overwrite,
    }
    if to and (given := [name for name, value in others.items() if value]):
        raise ValueError(f"A universal checkpoint is the whole run as it is, in a new folder, so leave {given[0]} out.")
    if resumable and merge_lora:
        raise ValueError("Training can't go on from merged weights, so a merge can't be resumable.")
    target = NewFolder(destination, tag) if to else Destination(destination, tag, keep, overwrite, is_live=False)
    with ExitStack() as stack:
        parts, is_dequantized = _open(stack, source, variant, wanted, merge_lora)
        catalog: Catalog[Any] = open.open(parts, rename=None if merge_lora else rename)._catalog
        _refuse_another_tag(source, tag, catalog)
        bar = stack.enter_context(closing(Progress("zeroload.convert", progress)))
        executor, view = lone_executor("convert", catalog, bar), None
        if merge_lora:
            from zeroload.ops.as_a_model import merged

            catalog, view = merged([_with_samples(part._catalog) for part in parts], executor, wanted)
            catalog = catalog.renamed(new_names(catalog.names, rename))
        if isinstance(target, NewFolder):
            prepared = _universal(catalog, target, tag, executor)
        else:
            chosen = include is not None or exclude is not None
            options = _Options(wanted, format, max_shard_size, Selection(include, exclude), chosen, resumable)
            prepared = _ordinary(catalog, target, options, is_dequantized, view)
        write_and_publish(executor, prepared)
    report = prepared.report()
    report.reason, report.notes, report.seconds = (
        "one process",
        catalog.notes + report.notes,
        time.monotonic() - started,
    )
    return report


class _Options(NamedTuple):
    dtype: str | None
    format: str | None
    max_shard_size: int | str
    selection: Selection
    chosen: bool
    """Whether the user has thought about which names to write."""
    resumable: bool


def _ordinary(
    catalog: Catalog[Any], target: Destination, options: _Options, is_dequantized: bool, merged: OutgoingView | None
) -> Prepared:
    dtype, format, max_shard_size, selection, chosen, resumable = options
    stored, entries, extras = _described(catalog, selection, dtype, chosen)
    is_rounded = any(dtypes.rounds(t.dtype, entry.dtype) for t, entry in zip(stored, entries, strict=True))
    if merged or (is_rounded and not resumable):
        target.rounded_files = catalog.read_from
    state = _training(catalog, selection, entries, chosen) if resumable else None
    is_adapter = bool(catalog.facts.adapter)
    stem = folders.ADAPTER_STEM if is_adapter else folders.stem_for(catalog.config_dirs)
    identity = target.new_identity()._replace(updates=catalog.facts.updates)
    layout = layouts.plan(target.path, entries, extras, format, max_shard_size, identity, state, stem)
    if not layout.format.has_metadata and not chosen:
        _refuse_metadata(catalog, layout.format.name)
    carried, notes, main_dtype = {}, [], layouts.main_dtype(entries)
    if layout.is_folder:
        carried = _carried(catalog, main_dtype, resumable, is_dequantized)
        carried |= {folders.CONFIG_NAME: merged.side_files(main_dtype)[folders.CONFIG_NAME]} if merged else {}
        config = folders.ADAPTER_CONFIG_NAME if is_adapter else folders.CONFIG_NAME
        if config not in carried and not exists(target.path / config):
            notes.append(f"The source has no {config}. Copy the model's into {target.path}, for from_pretrained.")
    target.check(layout, carried)
    stored += [tensor for *_, tensor in state.distinct()] if state else []
    skipped = [*state.record.lost_client_state] if state else []
    return Prepared([*map(_placed, stored)], layout, carried, target, notes, skipped=skipped)


def _universal(catalog: Catalog, target: NewFolder, tag: str | None, executor: Executor) -> Prepared:
    from zeroload.ops.as_a_model import under_own_names

    _require_whole(catalog, set(catalog.names), chosen=True)
    state = _training(catalog, Selection(), [], chosen=True)
    trained = [name for cohort in state.record.cohorts for name in cohort.names]
    weights = under_own_names(catalog.mapped(_placed, None), trained, executor)
    files = Universal(weights, state.mapped(_placed), None if tag is None else str(tag))
    layout = files.layout(target.path, _carried(catalog, None, resumable=True, is_dequantized=False))
    return Prepared(files.sources, layout, {}, target, files.notes, skipped=[*state.record.lost_client_state])


def _with_samples(part: Catalog) -> Catalog[Tensor]:
    is_run = part.facts.adapter and part.facts.writer == "zeroload"
    return part.mapped(_placed, part.training() if is_run and part.training else None)


def _placed(tensor: StoredTensor | Tensor) -> Tensor:
    return tensor if isinstance(tensor, Tensor) else Tensor.of(tensor.shape, tensor, Placement.on(0))


def _carried(catalog: Catalog, dtype: str | None, resumable: bool, is_dequantized: bool) -> dict[str, bytes]:
    homes = catalog.config_dirs
    carried = folders.side_files(homes, dtype, bool(catalog.facts.adapter), resumable, is_dequantized)
    if folders.TRAINER_STATE_NAME in carried:
        tags.require_one_tag([home for home in homes if exists(home / folders.TRAINER_STATE_NAME)][-1])
    return carried


def _open(
    stack: ExitStack, source: Any, variant: str | None, dtype: str | None, merge_lora: bool
) -> tuple[list[open.Checkpoint], bool]:
    """With whether they are dequantized. Each part is by itself, so that no weight gets another's scales."""
    sources = source if isinstance(source, list | tuple) else [source]
    variants = [variant] * (len(sources) - merge_lora) + [None]  # An adapter has none.
    parts = [stack.enter_context(open.open(one, variant=variants[at])) for at, one in enumerate(sources)]
    quantized = [part._catalog.label for part in parts if part._catalog.quantization]
    if is_dequantized := bool(quantized) and dtype not in (None, *dtypes.FLOAT8):
        parts = [open.Checkpoint(schemes.dequantized(part._catalog)) for part in parts]
    elif quantized and merge_lora:
        raise ValueError(f"{quantized[0]} is quantized. Say what type the merged weights are to have, with dtype=.")
    return parts, is_dequantized


def _described(
    catalog: Catalog, selection: Selection, dtype: str | None, chosen: bool
) -> tuple[list[StoredTensor], list[layouts.Entry], layouts.Extras]:
    """The tensors that are to be written, their entries, and what goes with them."""
    selection.require_matches(catalog.names)
    selected = set(selection.of(catalog.names))
    _require_whole(catalog, selected, chosen)
    ties = {tensor: tuple(name for name in names if name in selected) for tensor, names in catalog.ties().items()}
    entries = {
        t: layouts.Entry(names, t.shape, dtypes.saved_dtype(t.dtype, dtype)) for t, names in ties.items() if names
    }
    casts = [(name, tensor.dtype, entry.dtype) for tensor, entry in entries.items() for name in entry.names]
    dtypes.refuse_scaled_float8(casts, catalog.tensors)
    extra_state = {name: value for name, value in catalog.extra_state.items() if name in selected}
    if not entries and not extra_state:
        raise CheckpointError(f"There is nothing to write: {catalog.label} has no tensors, or rename drops them.")
    return [*entries], [*entries.values()], layouts.Extras(extra_state, catalog.versions, metadata=catalog.metadata)


def _refuse_another_tag(source: Any, tag: str | None, catalog: Catalog) -> None:
    run = fs.find(source) if tag is not None and isinstance(source, str | os.PathLike) else None
    if run and str(tag) != catalog.facts.tag and fs.is_folder(run / str(tag)):
        raise ValueError(
            f"tag={tag!r} names the new save, and the weights would come from {catalog.label}. To convert the tag "
            f"of that name, pass zeroload.open(source, tag={tag!r}) as the source."
        )


def _refuse_metadata(catalog: Catalog, format: str) -> None:
    if lost := ownership.metadata_in_words(catalog.metadata, catalog.tensors):
        raise UnsupportedError(
            f"{catalog.label} holds {shorten(lost)}, and a {format} file has no place for that. "
            "Convert to safetensors, or pass include='*' to write just the tensors."
        )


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
    if hollow := [name for name in catalog.hollow() if name in selected]:
        raise CheckpointError(
            f"{catalog.label} is hollow: {len(hollow):,} tensors were saved without their data, as a ZeRO-3 model's "
            f"state_dict() gives them: {shorten(hollow)}. Convert the run's DeepSpeed checkpoint instead, or leave "
            "these out with exclude=."
        )
    if catalog.facts.adapter == "beside its base":
        raise UnsupportedError(
            f"{catalog.label} is a base and an adapter, and readers of one folder with both would see only the base. "
            "Convert each by itself, or pass merge_lora=True."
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
