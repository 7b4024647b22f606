"""From a path to what it holds. Only headers are read, and everything that they claim is checked against the files."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from dataclasses import replace

from zeroload.core.catalog import Catalog, Facts, Location, StoredTensor
from zeroload.core.errors import CheckpointError, CheckpointNotFoundError, ZeroloadError, shorten
from zeroload.core.patching import without_collections
from zeroload.core.runs import Run
from zeroload.core.training import Training
from zeroload.formats import folder as folders
from zeroload.formats import ownership, rounding, table, tags, training
from zeroload.formats.deepspeed import checkpoint as zero
from zeroload.formats.deepspeed import states as zero_files
from zeroload.formats.folder import SHARD
from zeroload.formats.quantized import schemes
from zeroload.formats.rounding import Refined, refined
from zeroload.formats.torch import distributed, torch_file
from zeroload.storage import fs
from zeroload.storage.base import File, SourceError, stays_inside
from zeroload.storage.drafts import DRAFT_PREFIX
from zeroload.storage.fs import Files, exists, for_each, is_folder, list_folder, not_found

# To offer in place of a damaged tag. Each has to be opened.
_TAGS_OFFERED = 3
# An error can wait a second or so for a tag to be read whole.
_CHECKED_BYTES = 1 << 30
OFFER = " These tags are whole, and tag= picks one"
# Trainer's folder holds checkpoint-N, which holds global_stepN. Links could make it endless.
_TAG_DEPTH = 2


@without_collections()
def read(
    path: Location,
    *,
    key: str | None = None,
    tag: str | None = None,
    variant: str | None = None,
    resuming: bool = False,
) -> Catalog:
    """Describe a file, an index or a folder. The options are those of `zeroload.open`."""
    if key is not None and not isinstance(key, str):
        raise TypeError(f"key must be a string, not {key!r}.")
    if not exists(path):
        raise not_found(path)
    files = Files()
    try:
        if variant is not None:
            catalog = _read_variant(files, path, tag, key, variant)
        elif tag is not None:
            catalog = _read_tag(files, path, str(tag), key, resuming=resuming)
        elif is_folder(path):
            catalog = _read_folder(files, path, key, resuming=resuming)
        else:
            catalog = _read_file(files, path, key)
        catalog.quantization = schemes.stated(catalog)
    except BaseException:
        files.close()
        raise
    catalog.files, catalog.close, catalog.read_from = files, files.close, frozenset(files.versions())
    return catalog


def read_run(path: Location, tag: str | None = None) -> tuple[Catalog, Training[StoredTensor] | None]:
    """Describe a checkpoint to resume from, with its training state if it has any."""
    is_run = is_folder(path)
    newest = tags.latest(path, list_folder(path)) if is_run and tag is None else None
    catalog = None
    try:
        catalog = read(path, tag=tag, resuming=True)
        if not catalog.training and (state := _unused_state(catalog)):
            raise SourceError(
                f"{catalog.label} doesn't name the training state in {state}, as after it was renamed, or written "
                "again without its metadata. Give it that back, or take the weights alone with zeroload.load."
            )
        if newest and not catalog.training:
            what = f"The newest save, {catalog.label}, holds only weights, which zeroload.load takes."
            raise CheckpointError(" ".join([what, *catalog.notes]))
        return catalog, catalog.training() if catalog.training else None
    except CheckpointError as error:
        if catalog:
            catalog.close()
        if catalog and newest and not catalog.facts.tag:  # The folder's own weights.
            raise CheckpointError(f"{error}{offer_tags(path, None, resumable=True)}") from error
        started = newest or (is_run and tag is not None and tags.list_tags(path))
        if not started or isinstance(error, SourceError):
            raise
        raise _damaged_tag(path, str(tag or newest), error, resumable=True) from error


def _unused_state(catalog: Catalog) -> Location | None:
    """If weights of ours name no state, they were saved without."""
    if catalog.facts.writer and os.path.basename(catalog.label) in folders.ALL_POINTS:
        return None
    found = (home / name for home in catalog.config_dirs for name in sorted(list_folder(home)))
    return next((one for one in found if one.name.startswith(folders.STATE_PREFIX) and is_folder(one)), None)


def _read_folder(files: Files, folder: Location, key: str | None, depth: int = 0, resuming: bool = False) -> Catalog:
    # A listing made while a save switches the entry point can show neither the old one nor the new.
    for _ in range(2):
        names = list_folder(folder)
        # Lightning and DeepSpeed's converter give such names to folders.
        names -= {name for name in names if name.endswith(folders.WEIGHTS_SUFFIXES) and is_folder(folder / name)}
        if name := folders.entry_point(folder, names):
            catalog = _read_file(files, folder / name, key)
            catalog.config_dirs = [folder]
            _require_none_hidden(folder, name, names, catalog)
            has_rival = key is None and (zero_files.is_tag(names) or not names.isdisjoint(tags.POINTERS))
            return _own_or_tag(files, folder, names, catalog, depth, resuming) if has_rival else catalog
        if format := next((one for one in table.FOLDER_FORMATS if one.recognises(names)), None):
            return format.read(files, folder, names, key)
        if tag := tags.latest(folder, names):
            tags.require_one_model(folder, tag, names)
            return _read_latest(files, folder, tag, key, depth, resuming)
        weights = {name for name in names if name.endswith(folders.WEIGHTS_SUFFIXES)}
        if any(name.startswith(DRAFT_PREFIX) for name in names) and all(map(SHARD.fullmatch, weights)):
            names -= weights  # A first save, whose index has yet to come.
        # In what was a tag, another weights file is the user's, and not the save that the tag stands for.
        if folders.TAG_MARKER not in names and (name := folders.only_checkpoint(str(folder), names)):
            catalog = _read_file(files, folder / name, key)
            catalog.config_dirs = [folder]
            return catalog
    found = [] if depth else tags.list_tags(folder)
    if found and "model_index.json" in names:
        raise SourceError(
            f"{folder} is a pipeline of diffusers. Pass the folder of one of its models: {shorten(found)}."
        )
    if len(found) > 1:
        raise tags.SeveralTags(f"{folder} has several tags and no `latest`: {shorten(found)}. Pick one with tag=.")
    if found:
        return _read_tag(files, folder, found[0], key, resuming=resuming)
    held = sorted(name for name in names if not name.startswith(DRAFT_PREFIX))
    # With a draft, it is a first save that was killed.
    if len(held) == len(names) and any(name.startswith(tags.TRACES) for name in names):
        raise CheckpointError(
            f"{folder} was a checkpoint, but its weights are gone or renamed. Put them back, or pass a file's own path."
        )
    raise CheckpointNotFoundError(f"There is no checkpoint in {folder}: it holds {shorten(held) or 'nothing'}.")


def _read_variant(files: Files, folder: Location, tag: str | None, key: str | None, variant: str) -> Catalog:
    if tag is not None:
        raise ValueError("With variant=, pass the tag's own folder as the source, and leave tag= out.")
    if not is_folder(folder):
        raise SourceError(f"{folder} is a file, and only a folder has variants. Leave variant= out.")
    name = folders.variant_point(str(folder), list_folder(folder), variant)
    catalog = _read_file(files, folder / name, key)
    catalog.config_dirs = [folder]
    return catalog


def _require_none_hidden(folder: Location, entry: str, names: set[str], seen: Catalog) -> None:
    """A save to a folder removes its other weights. A copy that deletes nothing, or a save of one file, leaves both."""
    if any(name.startswith(DRAFT_PREFIX) for name in names):
        return
    for name in (name for name in folders.ENTRY_POINTS if name in names and name != entry):
        if name == entry + folders.INDEX_SUFFIX:
            hidden = ownership.save_at(folder / name, names)
            is_rival = hidden.is_ours and not hidden.is_damaged
        else:
            is_rival = seen.facts.writer == "zeroload" and _is_later_save(folder / name, folder / entry, seen)
        if is_rival:
            raise SourceError(f"{folder} holds two saves, {entry} and {name}. Remove the older, or pass one's path.")


def _is_later_save(path: Location, entry: Location, seen: Catalog) -> bool:
    """Whether it is ours, has other weights, and may be the newer. An ETag tells no time."""
    with contextlib.suppress(ZeroloadError):
        time, entry_time = fs.stamp(path)[1], fs.stamp(entry)[1]
        if isinstance(time, str) or time >= entry_time:
            with contextlib.closing(read(path)) as hidden:
                return hidden.facts.writer == "zeroload" and 1 not in (_likeness(seen, hidden), _likeness(hidden, seen))
    return False


def _read_tag(
    files: Files, run: Location, tag: str, key: str | None, depth: int = 0, resuming: bool = False
) -> Catalog:
    if not stays_inside(tag):
        raise ValueError(f"tag must be the name of a folder in {run}, not {tag!r}.")
    if not is_folder(run):
        raise SourceError(f"{run} is a file, and only a run's folder has tags. Leave tag={tag!r} out.")
    if not is_folder(run / tag):
        raise CheckpointNotFoundError(f"{run} has no tag {tag!r}. It has {shorten(tags.list_tags(run)) or 'none'}.")
    if depth == _TAG_DEPTH:
        raise SourceError(f"{run / tag} is a tag within a tag within a tag. Pass the checkpoint's own folder.")
    catalog = _read_folder(files, run / tag, key, depth + 1, resuming)
    catalog.facts = catalog.facts._replace(tag=catalog.facts.tag or tag)
    return catalog


def _read_latest(files: Files, run: Location, tag: str, key: str | None, depth: int, resuming: bool) -> Catalog:
    try:
        return _read_tag(files, run, tag, key, depth, resuming)
    except CheckpointError as error:
        if isinstance(error, SourceError) or (resuming and not depth):  # `read_run` offers the tags that resume.
            raise
        raise _damaged_tag(run, tag, error, offer=not depth) from error


def _damaged_tag(
    run: Location, tag: str, error: Exception, offer: bool = True, resumable: bool = False
) -> CheckpointError:
    # Never "not found": a run that has lost its newest save must not be taken for one that has yet to start.
    advice = offer_tags(run, tag, resumable) if offer else ""
    return CheckpointError(f"The tag {tag!r} of {run} can't be read. {error}{advice}")


def offer_tags(run: Location, but: str | None, resumable: bool) -> str:
    whole = list(itertools.islice(_whole_tags(run, but, resumable), _TAGS_OFFERED))
    return f"{OFFER}: {shorten(whole)}." if whole else ""


def _whole_tags(run: Location, but: str | None, resumable: bool) -> Iterator[str]:
    for tag in tags.newest_first(run):
        if tag != but:
            with (
                contextlib.suppress(ZeroloadError, ValueError),
                contextlib.closing(read(run, tag=tag, resuming=resumable)) as catalog,
            ):
                if (catalog.training and catalog.training()) if resumable else not catalog.unreadable:
                    assert catalog.files
                    is_small = sum(file[1] for file in catalog.files.versions()) <= _CHECKED_BYTES
                    for check in catalog.checks if is_small else ():
                        check()
                    yield tag if is_small else f"{tag} (by its headers)"


def _own_or_tag(files: Files, folder: Location, names: set[str], own: Catalog, depth: int, resuming: bool) -> Catalog:
    """A folder has weights of its own, and `latest` or DeepSpeed's files too.

    The weights count if they say that they are the newer, and both count if they are one save. Otherwise a reader of
    weights must choose. `resume` need not, if only the tag can be resumed.
    """
    is_newer = own.facts.after in tags.stamps_of_rival(folder, names)
    if is_newer and (own.training or not resuming):
        return own
    # The Trainer writes both at once.
    is_trainers = folders.TRAINER_STATE_NAME in names and own.facts.writer != "zeroload"
    tag = None
    try:
        if zero_files.is_tag(names):
            other, way = zero.read(files, folder, names, None), "a *_model_states.pt"
        else:
            tag = tags.latest(folder, names) or ""
            tags.require_one_model(folder, tag, names)
            other, way = _read_tag(files, folder, tag, None, depth, resuming), f"tag={tag!r}"
    except ZeroloadError as error:
        if resuming and not own.training:
            raise
        if tag and exists(folder / tag / folders.TAG_MARKER):
            raise _damaged_tag(folder, tag, error, offer=not depth) from error
        own.notes.append(f"Took {own.label}. The checkpoint beside it can't be read: {error}")
        return own
    if is_newer and other.training:
        other.notes.append(f"Resumed {other.label}. {own.label} was saved after it, but holds only weights.")
        return other
    choose = f"Pass {own.label} for the first, or {way} for the second."
    likeness = _likeness(own, other)
    if is_trainers and not other.unreadable and (likeness > 0.5 or (resuming and _fits(own, other))):
        return _joined(own, other, whole=True)
    if not own.training and likeness == 1:
        return _joined(own, other, resuming, f"{own.label} and {other.label} differ in some weights. {choose}")
    if resuming and not own.training and not is_newer:
        return other
    is_stripped = not other.unreadable.keys().isdisjoint(own.tensors)  # As when its optimizer's files were deleted.
    if is_newer or is_trainers or is_stripped:
        own.notes.append(f"Took {own.label}, and not the checkpoint beside it, which {way} picks.")
        return own
    raise SourceError(f"{folder} holds two saves: weights of its own, and a checkpoint that may be newer. {choose}")


def _read_file(files: Files, path: Location, key: str | None) -> Catalog:
    if fs.is_link(path) and zero_files.is_model_file(fs.resolved(path).name):
        path = fs.resolved(path)  # The other ranks' files are beside its target.
    if path.name == distributed.METADATA_NAME or path.suffix == ".distcp":
        raise SourceError(f"{path} is only a part of a torch.distributed.checkpoint. Pass its folder.")
    file = files.open(path)
    format = table.recognise(file)
    if format is torch_file.FORMAT and key is None:
        catalog = zero.read_file(files, file)
    else:
        catalog = _read_weights(file, key) if format else _read_index(files, file, key)
    if not format or path.name in folders.ALL_POINTS:
        catalog.config_dirs = [path.parent]
        if path.name in folders.ADAPTER_POINTS:
            catalog.facts = catalog.facts._replace(adapter=True)
        if state := catalog.facts.state_folder:
            training.attach(files, path.parent / state, catalog)
    return catalog


def _read_weights(file: File, key: str | None) -> Catalog:
    if not (format := table.recognise(file)):
        raise CheckpointError(f"{file.path} is JSON, and not weights. Copy or download it again.")
    if key is None:
        catalog = format.read(file)
    elif format.read_key:
        catalog = format.read_key(file, key)
    else:
        raise SourceError(f"{file.path} is {format.name}, which has no nested dicts. Leave key={key!r} out.")
    catalog.facts = catalog.facts._replace(format=catalog.facts.format or format.name)
    return catalog


def _read_index(files: Files, index: File, key: str | None) -> Catalog:
    weight_map = folders.read_index(index)
    folder = index.path.parent
    names = sorted(set(weight_map.values()))
    try:
        paths = [folder / name for name in names]
        if missing := [name for name, found in zip(names, for_each(folder, exists, paths), strict=True) if not found]:
            raise CheckpointError(
                f"{index.path} lists {len(names):,} shards, and these are missing: {shorten(missing)}. "
                "Copy or download them again."
            )
        opened = [files.add(file) for file in for_each(folder, fs.open, paths)]
        shards = dict(zip(names, for_each(folder, lambda file: _read_weights(file, key), opened), strict=True))
    finally:
        index.require_current()  # A save switches the index before it touches a shard.

    training.require_one_save(index.path, ((part.label, part.facts) for part in shards.values()))
    # transformers loads what the index doesn't list too, and our own aliases and extra state are of that kind.
    holders = dict(weight_map)
    for shard, part in shards.items():
        for name in part.names:
            if name not in weight_map and holders.setdefault(name, shard) != shard:
                raise CheckpointError(
                    f"{name!r} is in both {holders[name]} and {shard}, and {index.path} doesn't say which counts. "
                    "Add it to the index."
                )
    catalog = Catalog(str(index.path))
    for name, shard in holders.items():
        part = shards[shard]
        if name in part.tensors:
            catalog.tensors[name] = part.tensors[name]
        elif name in part.extra_state:
            catalog.extra_state[name] = part.extra_state[name]
        elif name in part.unreadable:
            catalog.unreadable[name] = part.unreadable[name]
        else:
            raise CheckpointError(
                f"{index.path} says that {name!r} is in {shard}, which doesn't hold it. "
                "They may be from different saves: copy or download both again."
            )
    for part in shards.values():
        catalog.notes += part.notes
        catalog.checks += part.checks
        catalog.versions |= part.versions
        catalog.metadata |= part.metadata
    facts = [part.facts for part in shards.values()]
    catalog.facts = Facts(
        format=" and ".join(sorted({str(one.format) for one in facts})),
        shards=len(shards),
        writer="zeroload" if facts and all(one.writer for one in facts) else None,
        save=next((one.save for one in facts if one.save), None),
        after=next((one.after for one in facts if one.after), None),
        updates=next((one.updates for one in facts if one.updates is not None), None),
        state_folder=next((one.state_folder for one in facts if one.state_folder), None),
    )
    return catalog


def _fits(export: Catalog, tag: Catalog) -> bool:
    """Whether the tag has every tensor of the export, which may be hollow."""
    return all(name in tag.tensors and t.shape in (tag.tensors[name].shape, (0,)) for name, t in export.tensors.items())


def _likeness(export: Catalog, tag: Catalog) -> float:
    """The share of the export's tensors that look like the tag's, rounded. It goes by samples, so it proves nothing."""

    def agrees(copy: StoredTensor, original: StoredTensor) -> bool:
        if not {copy.dtype, original.dtype} <= rounding.DTYPES:
            return not copy.numel or rounding.are_alike(copy, original)
        return rounding.agree(original, copy, Run(0, copy.numel))

    alike = (agrees(copy, tag.tensors[name]) for name, copy in export.tensors.items())
    return sum(alike) / max(1, len(export.tensors)) if _fits(export, tag) else 0


def _joined(export: Catalog, tag: Catalog, whole: bool, objection: str | None = None) -> Catalog:
    """The export's weights with the tag's masters. If `whole`, also with all else that the tag has.

    The export wins where they differ. With an `objection`, reading such an element raises that instead.
    """

    @functools.cache
    def join(copy: StoredTensor, original: StoredTensor) -> StoredTensor:
        if copy.shape != original.shape:
            return original
        if objection and {copy.dtype, original.dtype} <= rounding.DTYPES:
            return Refined(copy, original, objection)
        return refined(copy, original)

    own = {name: join(copy, tag.tensors[name]) for name, copy in export.tensors.items()}
    notes = [f"Took the masters in {tag.label}, of which {export.label} is a copy."]
    checks = tag.checks + export.checks
    if not whole:
        return replace(export, tensors=own, notes=export.notes + notes, training=tag.training, checks=checks)
    twins = {tag.tensors[name]: tensor for name, tensor in own.items()}
    tensors = {name: own.get(name) or twins.get(tensor, tensor) for name, tensor in tag.tensors.items()}
    return replace(tag, tensors=tensors, notes=tag.notes + notes, checks=checks)
