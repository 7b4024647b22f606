"""From a path to what it holds. Only headers are read, and everything that they claim is checked against the files."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from zeroload.errors import CheckpointError, CheckpointNotFoundError, ZeroloadError, shorten
from zeroload.formats import attaching, distributed, rounding, safetensors_file, tags, torch_file
from zeroload.formats.sniffing import kind_of
from zeroload.formats.stored import Contents, StoredTensor
from zeroload.formats.training import Training
from zeroload.formats.zero import checkpoint as zero
from zeroload.formats.zero import files as zero_files
from zeroload.formats.zero.states import is_model_state
from zeroload.formats.zero.training import training_of
from zeroload.runs import Run
from zeroload.storage import folder as folders
from zeroload.storage.local import File, Files, SourceError, exists, for_each, is_folder, list_folder, not_found
from zeroload.storage.publish import DRAFT_PREFIX, SHARD

# To offer in place of a damaged tag. Each has to be opened.
_TAGS_OFFERED = 3
# Trainer's folder holds checkpoint-N, which holds global_stepN. Links could make it endless.
_TAG_DEPTH = 2


def read(path: Path, *, key: str | None = None, tag: str | None = None) -> Contents:
    """Describe a file, an index or a folder. `key` picks a dict in a pickle, and `tag` one save of a run."""
    if key is not None and not isinstance(key, str):
        raise TypeError(f"key must be a string, not {key!r}.")
    if not exists(path):
        raise not_found(path)
    files = Files()
    try:
        if tag is not None:
            contents = _read_tag(files, path, str(tag), key)
        else:
            contents = _read_folder(files, path, key) if is_folder(path) else _read_file(files, path, key)
    except BaseException:
        files.close()
        raise
    contents.files, contents.close = files, files.close
    return contents


def read_deepspeed(files: Files, folder: Path, names: set[str], key: str | None) -> Contents:
    """Describe a tag of DeepSpeed's that holds `names`, whose files are opened through `files`."""
    return _read_zero(zero.ZeroCheckpoint(files, zero_files.classify(folder, names)), key)


def read_run(path: Path, tag: str | None = None) -> tuple[Contents, Training[StoredTensor] | None]:
    """Describe a checkpoint to resume from, with its training state if it has any."""
    is_run = is_folder(path)
    names = list_folder(path) if is_run and tag is None else set()
    newest = tags.latest(path, names)  # Before any weights beside it, since a run may keep its export there.
    if newest and any(name.startswith(folders.STATE_PREFIX) for name in names):
        raise SourceError(
            f"{path} holds a resumable save, and also tags, of which `latest` names {newest!r}. Remove `latest` to "
            f"resume from the save, or its {folders.STATE_PREFIX}* folder to resume from the tags."
        )
    contents = None
    try:
        contents = read(path, tag=tag or newest)
        if newest and not contents.training:
            raise CheckpointError("It holds only weights, which zeroload.load takes.")
        return contents, contents.training() if contents.training else None
    except CheckpointError as error:
        if contents:
            contents.close()
        started = newest or (is_run and tag is not None and tags.list_tags(path))
        if not started:
            raise
        raise _damaged_tag(path, str(tag or newest), error, resumable=True) from error


def _read_folder(files: Files, folder: Path, key: str | None, depth: int = 0) -> Contents:
    # A listing made while a save switches the entry point can show neither the old one nor the new.
    for _ in range(2):
        names = list_folder(folder)
        # Lightning and DeepSpeed's converter give such names to folders.
        names -= {name for name in names if name.endswith(folders.WEIGHTS_SUFFIXES) and is_folder(folder / name)}
        if name := folders.entry_point(folder, names):
            contents = _read_file(files, folder / name, key)
            contents.homes = [folder]
            if zero_files.is_tag(names) and contents.training:
                raise SourceError(f"{folder} holds both a resumable save and a DeepSpeed checkpoint. Remove the older.")
            if zero_files.is_tag(names):
                contents.notes.append(f"Took {name}, and not DeepSpeed's checkpoint, which its model_states.pt picks.")
            return (
                _with_masters(files, folder, names, contents, depth) if "latest" in names and key is None else contents
            )
        if zero_files.is_tag(names):
            return read_deepspeed(files, folder, names, key)
        if distributed.METADATA_NAME in names:
            return distributed.read(files, folder, key)
        if tag := tags.latest(folder, names):
            return _read_latest(files, folder, tag, key, depth)
        weights = {name for name in names if name.endswith(folders.WEIGHTS_SUFFIXES)}
        if any(name.startswith(DRAFT_PREFIX) for name in names) and all(map(SHARD.fullmatch, weights)):
            names -= weights  # A first save, whose index has yet to come.
        if name := folders.only_checkpoint(str(folder), names):
            contents = _read_file(files, folder / name, key)
            contents.homes = [folder]
            return contents
    found = [] if depth else tags.list_tags(folder)
    if len(found) > 1:
        raise SourceError(f"{folder} has several tags and no `latest`: {shorten(found)}. Pick one with tag=.")
    if found:
        return _read_tag(files, folder, found[0], key)
    held = sorted(name for name in names if not name.startswith(DRAFT_PREFIX))
    # With a draft, it is a first save that was killed.
    if len(held) == len(names) and any(name.startswith(folders.STATE_PREFIX) for name in names):
        raise CheckpointError(f"{folder} has training state, but its weights are gone. Copy them again, or remove it.")
    raise CheckpointNotFoundError(f"There is no checkpoint in {folder}: it holds {shorten(held) or 'nothing'}.")


def _read_tag(files: Files, run: Path, tag: str, key: str | None, depth: int = 0) -> Contents:
    if not folders.stays_inside(tag):
        raise ValueError(f"tag must be the name of a folder in {run}, not {tag!r}.")
    if not is_folder(run):
        raise SourceError(f"{run} is a file, and only a run's folder has tags. Leave tag={tag!r} out.")
    if not is_folder(run / tag):
        raise CheckpointNotFoundError(f"{run} has no tag {tag!r}. It has {shorten(tags.list_tags(run)) or 'none'}.")
    if depth == _TAG_DEPTH:
        raise SourceError(f"{run / tag} is a tag within a tag within a tag. Pass the checkpoint's own folder.")
    contents = _read_folder(files, run / tag, key, depth + 1)
    contents.facts.setdefault("tag", tag)
    return contents


def _read_latest(files: Files, run: Path, tag: str, key: str | None, depth: int) -> Contents:
    try:
        return _read_tag(files, run, tag, key, depth)
    except SourceError:
        raise
    except CheckpointError as error:
        raise _damaged_tag(run, tag, error, offer=not depth) from error


def _damaged_tag(run: Path, tag: str, error: Exception, offer: bool = True, resumable: bool = False) -> CheckpointError:
    whole = list(itertools.islice(_whole_tags(run, tag, resumable), _TAGS_OFFERED)) if offer else []
    advice = f" These tags are whole, and tag= picks one: {shorten(whole)}." if whole else ""
    # Never "not found": a run that has lost its newest save must not be taken for one that has yet to start.
    return CheckpointError(f"The tag {tag!r} of {run} can't be read. {error}{advice}")


def _whole_tags(run: Path, but: str, resumable: bool) -> Iterator[str]:
    for tag in tags.list_tags(run):
        if tag != but:
            with contextlib.suppress(ZeroloadError, ValueError), contextlib.closing(read(run, tag=tag)) as contents:
                if (contents.training and contents.training()) if resumable else not contents.unreadable:
                    yield tag


def _with_masters(files: Files, folder: Path, names: set[str], plain: Contents, depth: int) -> Contents:
    """A folder can hold a weights file and a DeepSpeed checkpoint. The file wins, as it does for transformers.

    But Trainer writes both at once, and its file is then only a rounded or hollow copy, so we take the masters.
    """
    try:
        tag = tags.latest(folder, names) or ""
        if "trainer_state.json" in names and plain.facts.get("writer") != "zeroload":
            precise = _read_tag(files, folder, tag, None, depth)
            if not precise.unreadable and all(
                _is_copy(plain.tensors[n], precise.tensors.get(n)) for n in plain.tensors
            ):
                precise.notes.append(f"Took the masters in {precise.label}, of which {plain.label} is a copy.")
                return precise
        plain.notes.append(f"Took {plain.label}, and not the checkpoint beside it, which tag={tag!r} picks.")
    except ZeroloadError as error:
        plain.notes.append(f"Took {plain.label}. The checkpoint beside it can't be read: {error}")
    return plain


def _is_copy(copy: StoredTensor, original: StoredTensor | None) -> bool:
    if original is None or copy.shape not in (original.shape, (0,)):
        return False
    return not {copy.dtype, original.dtype} <= rounding.DTYPES or rounding.agree(original, copy, Run(0, copy.numel))


def _read_zero(checkpoint: zero.ZeroCheckpoint, key: str | None) -> Contents:
    contents = checkpoint.contents() if key is None else checkpoint.model.contents(key)
    if key is None:
        contents.training = lambda: training_of(checkpoint)
    folder = checkpoint.model.file.path.parent
    if zero_files.is_model_file(checkpoint.model.file.path.name):
        contents.homes = [folder / os.pardir, folder]
    return contents


def _read_file(files: Files, path: Path, key: str | None) -> Contents:
    if os.path.islink(path) and zero_files.is_model_file(os.path.basename(os.path.realpath(path))):
        path = Path(os.path.realpath(path))  # The other ranks' files are beside its target.
    if path.name == distributed.METADATA_NAME or path.suffix == ".distcp":
        raise SourceError(f"{path} is only a part of a torch.distributed.checkpoint. Pass its folder.")
    file = files.open(path)
    kind = kind_of(file)
    if kind == "torch" and key is None:
        saved = torch_file.parse(file)
        if is_model_state(saved.tree):
            return _read_zero(zero.ZeroCheckpoint(files, zero.tag_of(saved), saved), None)
        if zero_files.is_optimizer_file(path.name):
            raise SourceError(f"{path} holds only one rank's part of the optimizer. Pass its folder.")
        contents = saved.contents(None)
    else:
        contents = _read_index(files, file, key) if kind == "json" else _read_weights(file, key)
    if kind == "json" or path.name in folders.ALL_POINTS:
        contents.homes = [path.parent]
        if state := contents.facts.pop("training state", None):
            attaching.attach(files, path.parent / state, contents)
    return contents


def _read_weights(file: File, key: str | None) -> Contents:
    kind = kind_of(file)
    if kind == "torch":
        return torch_file.parse(file).contents(key)
    if kind == "json":
        raise CheckpointError(f"{file.path} is JSON, and not weights. Copy or download it again.")
    if key is not None:
        raise SourceError(f"{file.path} is safetensors, which has no nested dicts. Leave key={key!r} out.")
    return safetensors_file.read(file)


def _read_index(files: Files, index: File, key: str | None) -> Contents:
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
        opened = [files.add(file) for file in for_each(folder, File, paths)]
        shards = dict(zip(names, for_each(folder, lambda file: _read_weights(file, key), opened), strict=True))
    finally:
        index.require_current()  # A save switches the index before it touches a shard.

    # transformers loads what the index doesn't list too, and our own aliases and extra state are of that kind.
    holders = dict(weight_map)
    for shard, part in shards.items():
        for name in (*part.tensors, *part.extra_state, *part.unreadable):
            if name not in weight_map and holders.setdefault(name, shard) != shard:
                raise CheckpointError(
                    f"{name!r} is in both {holders[name]} and {shard}, and {index.path} doesn't say which counts. "
                    "Add it to the index."
                )
    contents = Contents(str(index.path))
    for name, shard in holders.items():
        part = shards[shard]
        if name in part.tensors:
            contents.tensors[name] = part.tensors[name]
        elif name in part.extra_state:
            contents.extra_state[name] = part.extra_state[name]
        elif name in part.unreadable:
            contents.unreadable[name] = part.unreadable[name]
        else:
            raise CheckpointError(
                f"{index.path} says that {name!r} is in {shard}, which doesn't hold it. "
                "They may be from different saves: copy or download both again."
            )
    for part in shards.values():
        contents.notes += part.notes
        contents.checks += part.checks
        contents.versions |= part.versions
    formats = sorted({part.facts["format"] for part in shards.values()})
    contents.facts = {"format": " and ".join(formats), "shards": len(shards)}
    contents.facts |= {
        key: part.facts[key] for part in shards.values() for key in ["training state"] if key in part.facts
    }
    if shards and all("writer" in part.facts for part in shards.values()):
        contents.facts["writer"] = "zeroload"
    return contents
