"""Where a save goes, and all that happens there besides the writing of tensors. `save` and `convert` share it.

What is there is judged twice: before the work starts, and again when the draft is complete, since only then do we know
whether the new weights are finite, and since the folder may have changed.

Whenever we are killed, a reader finds the whole old weights or the whole new ones. The switch is one step: the new
entry point (the weights file or the index) comes, or the last old one that hides it goes. If the old shards have the
names that the new ones need, the new checkpoint first goes live under interim names.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from zeroload.core.catalog import Location
from zeroload.core.errors import CheckpointError, UnsupportedError
from zeroload.core.patching import without_collections
from zeroload.formats import folder as folders
from zeroload.formats import ownership, tags
from zeroload.formats.base import parse_json
from zeroload.formats.deepspeed import states as zero_files
from zeroload.formats.history import History
from zeroload.formats.layout import Identity, Layout
from zeroload.formats.ownership import Flaw, Journal, Save
from zeroload.formats.table import format_of
from zeroload.storage import fs
from zeroload.storage.base import stays_inside
from zeroload.storage.drafts import UNTOUCHED, Transaction, cannot_write
from zeroload.storage.urls import locate

Flaws = Mapping[str, Flaw]
# What a config of transformers, diffusers or PEFT says that it is for.
_KIND_KEYS = ("model_type", "_class_name", "peft_type")


class Draft(NamedTuple):
    transaction: Transaction[Any]
    ticket: Any
    """With this, any process can make a `Writer`."""


class Destination:
    """Making one looks at no file. Its methods are for the one process that publishes."""

    def __init__(
        self,
        place: str | os.PathLike[str],
        tag: str | int | None = None,
        keep: int | None = None,
        overwrite: bool = False,
        is_live: bool = True,
    ) -> None:
        """`is_live` says that the side files describe a running model, and are not copies from another folder."""
        if not os.fspath(place).strip():
            raise ValueError("destination is empty, as from a variable that is not set. For this folder, pass '.'.")
        run = locate(place)
        fs.require_writable(run)
        if keep is not None and (tag is None or type(keep) is not int or keep < 1):
            raise ValueError(f"keep is how many tags stay, so it needs tag= and must be 1 or more, not {keep!r}.")
        if type(overwrite) is not bool:
            raise TypeError(f"overwrite must be True or False, not {overwrite!r}.")
        self._overwrite, self._run, self._is_live = overwrite, run, is_live
        self._history = None if tag is None else History(run, _checked_tag(run, tag), keep)
        self.path = run if tag is None else run / str(tag)
        self._is_folder = format_of(self.path) is None
        self._home = self.path if self._is_folder else self.path.parent
        self._is_read_first = self._is_folder or self.path.name in folders.ALL_POINTS
        self._parsed: ownership.Parsed = {}
        self.notes: list[str] = []
        self.dispensable: Callable[[list[str], Collection[str]], Collection[str]] = lambda old, new: ()
        """Of an old checkpoint's names, those that the model's library ignores, or reads as one of the new names."""
        self.rounded_files: Collection[tuple[Any, ...]] = ()
        """The versions of the files of which the save is a rounded or merged copy."""

    def new_identity(self) -> Identity:
        stamps = tags.stamps_of_rival(self._home, self._names()) if self._is_read_first else []
        return Identity(os.urandom(6).hex(), stamps[0] if stamps else None)

    def check(self, layout: Layout, side_files: Mapping[str, bytes]) -> None:
        """Raise if the save would be wrong there, or would destroy something."""
        self._judge(layout, side_files, {})

    @contextlib.contextmanager
    def draft(self, layout: Layout, heartbeat: Callable[[], None] = lambda: None) -> Iterator[Draft]:
        """It ends any other save to this place. `heartbeat` is called as publishing gets on."""
        self._require_room(layout.files[-1].name)
        if self._history:
            self._history.clear_up()
        file_name = None if self._is_folder else self.path.name
        transaction = fs.begin(self._home, file_name, file_name.__eq__ if file_name else folders.is_weights_or_state)
        transaction.heartbeat = heartbeat
        with contextlib.ExitStack() as stack:
            with self._writing(UNTOUCHED):
                stack.enter_context(transaction)
                transaction.remove(ownership.left_over(self._home, transaction.inherited))
                like = folders.ALL_POINTS if self._is_folder else ()
                ticket = transaction.create(layout.sizes, self._interim_names(layout), like)
            yield Draft(transaction, ticket)

    def publish(
        self, draft: Draft, layout: Layout, side_files: Mapping[str, bytes], flaws: Flaws, receipts: Mapping[str, Any]
    ) -> None:
        """Make the draft the checkpoint. `flaws` and `receipts` are what all its writers gave."""
        transaction = draft.transaction
        for name in side_files:
            if not self._is_folder or name.count("/") > 1 or not stays_inside(name) or name in layout.sizes:
                raise ValueError(f"{name!r} can't be a side file of {self.path}.")
        new, before, removed = self._judge(layout, side_files, flaws)
        names = self._names()
        files: dict[str, int | None] = dict.fromkeys([*removed, *layout.sizes, *transaction.interim.values()])
        if before is None:
            files |= {name: len(data) for name, data in side_files.items() if name not in names}
        with self._writing(UNTOUCHED):
            journal = Journal([before, layout.identity], files).encode() if self._is_folder else b""
            transaction.prepare(receipts, side_files, journal)
            is_over_a_tag = self._is_read_first and not self._history and folders.TAG_MARKER in names
            if is_over_a_tag and (marker := tags.read_marker(self._home)) and marker.stamps:
                # An export in the run's folder shows by this tag's marker that it is the newer. From now on it isn't.
                transaction.put(folders.TAG_MARKER, fs.read_bytes(self._home / folders.TAG_MARKER) + b"\n")
        with self._writing("It holds the whole old weights or the whole new ones."):
            self._switch(transaction, layout, side_files, removed)
        try:
            spared = () if self._overwrite else [list(version[1:]) for version in self.rounded_files]
            self.notes = self._history.record(new, spared, transaction.heartbeat) if self._history else []
        except (OSError, CheckpointError) as error:
            raise CheckpointError(f"{self.path} is saved, but updating {self._run} failed: {error}") from error

    def _switch(
        self, transaction: Transaction[Any], layout: Layout, side_files: Mapping[str, bytes], removed: list[str]
    ) -> None:
        """The one order of publishing, for a disk and for a store."""
        *shards, entry = (name for name in layout.sizes if "/" not in name)
        old_entries = [name for name in folders.ALL_POINTS if name in removed]
        if not old_entries:
            transaction.publish([*side_files])  # So that no weights lack their config.
        elif folders.CONFIG_NAME in side_files:
            # transformers casts weights to their config's dtype, and the two can't change in one step.
            old, new = folders.read_config(self._home), json.loads(side_files[folders.CONFIG_NAME])
            silent = folders.with_dtype(old, None)
            if silent != old and folders.stated_dtype(new) != folders.stated_dtype(old):
                transaction.put(folders.CONFIG_NAME, json.dumps(silent, indent=2).encode())
        transaction.publish([name for name in layout.sizes if "/" in name])  # Nothing refers to these yet.
        if transaction.interim:
            transaction.publish_interim()
            index = json.loads(layout.files[-1].frame.opening)
            index["weight_map"] = {name: transaction.interim[shard] for name, shard in index["weight_map"].items()}
            transaction.put(entry, json.dumps(index).encode())
        else:
            transaction.publish(shards)
            transaction.publish([entry])
        for name in reversed(old_entries):  # From the last in a reader's order, so that none that was hidden shows.
            if name != entry:
                transaction.remove([name])
        if transaction.interim:
            transaction.publish(shards)
            transaction.publish([entry])
        if old_entries:
            transaction.publish([*side_files])
        kept = {*layout.sizes, *old_entries, *side_files}
        transaction.remove([name for name in (*removed, *transaction.interim.values()) if name not in kept])

    def _interim_names(self, layout: Layout) -> dict[str, str]:
        shards, token = [name for name in [*layout.sizes][:-1] if "/" not in name], os.urandom(8).hex()
        names = self._names() if shards else set()
        if names.isdisjoint(folders.ALL_POINTS) or names.isdisjoint(shards):
            return {}
        return {name: f"interim-{token}-{name}" for name in shards}

    def _require_room(self, entry: str) -> None:
        if self._is_folder and fs.kind(self.path) not in (None, "folder"):
            raise CheckpointError(f"Can't save a folder at {self.path}: a file is there. Choose another name.")
        named = folders.named_by_config(self.path, [folders.CONFIG_NAME]) if self._is_folder else None
        if named and named != entry:
            raise UnsupportedError(
                f"The config in {self.path} sets transformers_weights to {named!r}, which would hide the new "
                "weights. Remove that setting, or save to another folder."
            )

    @contextlib.contextmanager
    def _writing(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise cannot_write(self.path, error, outcome) from error

    @without_collections()
    def _judge(
        self, layout: Layout, side_files: Mapping[str, bytes], flaws: Flaws
    ) -> tuple[Save, str | None, list[str]]:
        """The new save, the identity of the weights that are there, and the files that go."""
        names, entry = self._names(), layout.files[-1].name
        self._refuse_rivals(entry, names)
        shapes: dict[tuple[str, ...], tuple[int, ...] | None] = {entry.names: entry.shape for entry in layout.weights}
        shapes |= dict.fromkeys((name,) for name in layout.extras.extra_state)
        besides = ownership.metadata_in_words(layout.extras.metadata, ())
        new = Save("the new save", (*layout.sizes, *side_files), shapes, besides, layout.step, flaws)
        found = self._weights_there(layout, names, flaws)
        old = [self._candidate(one, new, is_visible=one is found[0]) for one in found]
        old += (replace(save, is_in_the_way=True) for save in self._others_in_the_way(names, side_files, bool(found)))
        at_risk = {self._home / name for save in old if save.is_in_the_way or save.is_ours for name in save.files}
        if sources := [
            str(one.path) for one in self._parsed if one.version in self.rounded_files and one.path in at_risk
        ]:
            rounded = ("the source itself, whose exact values the new files lack",)
            old += [Save(sources[0], besides=rounded, is_in_the_way=True)]
        verdict = ownership.decide(old, [new], self._overwrite)
        before = found[0].identity if found and found[0].files[0] in folders.ALL_POINTS else None
        if verdict.refusals:
            raise CheckpointError(
                f"Saving to {self.path} would destroy what it doesn't replace: {'; '.join(verdict.refusals)}. "
                "Nothing was changed. Save to another place, or pass overwrite=True to give that up."
            )
        return new, before, list(dict.fromkeys(name for save in verdict.removed for name in save.files))

    def _weights_there(self, layout: Layout, names: set[str], flaws: Flaws) -> list[Save]:
        """In a reader's order, and then any stray files that have the new ones' names."""
        found = ownership.saves_in(self._home, names, flaws, self._parsed) if self._is_folder else []
        strays = names.intersection(layout.sizes) if self._is_folder else {self.path.name}
        strays = strays.difference(*(one.files for one in found))
        paths = filter(fs.is_file, (self._home / name for name in sorted(strays)))
        return found + [ownership.save_at(path, names, flaws, self._parsed) for path in paths]

    def _candidate(self, save: Save, new: Save, is_visible: bool) -> Save:
        """Another tool's weights that readers pass over, before and after this save, are not in its way."""
        if self._is_folder and folders.are_diffusers(save.files) and not folders.are_diffusers(new.files):
            return replace(save, is_ours=False)  # diffusers goes on reading them, and no other reader does.
        entries = [name for name in folders.ALL_POINTS if name in (save.files[0], *new.files)]
        is_hidden = not is_visible and entries[1:] == [save.files[0]]
        if save.shapes == new.shapes:
            return replace(save, is_in_the_way=not is_hidden)
        old_names, new_names = ([name for names in one.shapes for name in names] for one in (save, new))
        dispensable = set(self.dispensable(old_names, set(new_names)))
        shapes = {names: shape for names, shape in save.shapes.items() if dispensable.isdisjoint(names)}
        return replace(save, shapes=shapes, is_in_the_way=not is_hidden)

    def _others_in_the_way(self, names: set[str], side_files: Mapping[str, bytes], has_weights: bool) -> Iterator[Save]:
        """What the save would spoil besides the weights that it replaces."""
        home, real = self._home, fs.resolved(self._home)
        is_checkpoint = {folders.TAG_MARKER, folders.TRAINER_STATE_NAME} & names or zero_files.is_tag(names)
        is_sibling = real.parent == fs.resolved(home.parent)  # A link to another disk is no such thing.
        if (is_checkpoint or is_sibling) and fs.is_link(home) and real.name != home.name and has_weights:
            yield Save(f"the link {home}", besides=(f"the checkpoint {real} (remove the link to save under its name)",))
        if not self._is_folder and has_weights:
            is_shard = folders.SHARD.fullmatch(self.path.name) and any(n.endswith(folders.INDEX_SUFFIX) for n in names)
            if is_shard or home.name.startswith(folders.STATE_PREFIX):
                yield Save(str(self.path), besides=("a part of a checkpoint of several files",))
        for name in sorted(() if has_weights else names.intersection(side_files)):
            if fs.is_file(home / name) and not self._is_like(name, fs.read_bytes(home / name), side_files[name]):
                yield Save(str(home / name), besides=("other text than the model's file of that name",))
        if folders.CONFIG_NAME in side_files and has_weights:
            config, new = folders.read_config(home), json.loads(side_files[folders.CONFIG_NAME])
            if config and _is_models(new) and not _is_models(config):
                yield Save(str(home / folders.CONFIG_NAME), besides=("settings that are not a model's config",))

    def _is_like(self, name: str, old: bytes, new: bytes) -> bool:
        """Whether a side file that was there before any weights is only an earlier form of the new one."""
        try:
            before, now = (folders.with_dtype(parse_json(text, unique=False), None) for text in (old, new))
        except ValueError:
            return old == new
        if not (isinstance(before, dict) and isinstance(now, dict)):
            return bool(before == now)
        if self._is_live and name == "generation_config.json":
            return "transformers_version" in before
        # A script saves its config, trains, and saves the model, whose config has moved on meanwhile.
        is_same_kind = any(key in before and before[key] == now.get(key) for key in _KIND_KEYS)
        return before == now or (self._is_live and is_same_kind)

    def _refuse_rivals(self, entry: str, names: set[str]) -> None:
        """A whole model hides an adapter from `load`, and transformers adds a folder's adapter to the model in it."""
        if not self._is_folder and (index := folders.index_that_hides(entry)) in names:
            raise CheckpointError(
                f"diffusers would read the shards of {self._home / str(index)} in place of the new file. Nothing was "
                "changed. Remove that index, or save to another folder."
            )
        is_adapter = entry in folders.ADAPTER_POINTS
        rivals = folders.ENTRY_POINTS if is_adapter else (folders.ADAPTER_CONFIG_NAME, *folders.ADAPTER_POINTS)
        is_read_first = self._is_folder or entry in folders.ENTRY_POINTS
        if is_read_first and (found := [name for name in rivals if name in names and fs.is_file(self._home / name)]):
            raise CheckpointError(
                f"Readers would still apply {self._home / found[0]}: an adapter needs a folder of its own. "
                "Nothing was changed. Save to another folder."
            )

    def _names(self) -> set[str]:
        return fs.list_folder(self._home) if fs.is_folder(self._home) else set()


def _checked_tag(run: Location, given: str | int) -> str:
    tag = str(given)
    reserved = tag.startswith((".", folders.STATE_PREFIX)) or tag == "latest" or tag != tag.strip()
    if reserved or not stays_inside(tag) or os.path.basename(tag) != tag:
        raise ValueError(f"tag must be a folder's name, such as 'step100', not {given!r}.")
    if format_of(run) or format_of(run / tag):
        raise ValueError(f"With tag=, the destination is a folder of folders, but {run / tag} names a file.")
    return tag


def _is_models(config: object) -> bool:
    """As transformers and diffusers write one."""
    return isinstance(config, dict) and not config.keys().isdisjoint({"model_type", "architectures", "_class_name"})
