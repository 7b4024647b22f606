"""`open`: any source at rest as a lazy mapping, with no DeepSpeed and no process group."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

from zeroload.errors import shorten
from zeroload.formats import nested, plain, reading
from zeroload.formats.stored import Contents, StoredTensor, renamed_modules
from zeroload.formats.training import Training
from zeroload.mapping import Rename, new_names, rekeyed
from zeroload.storage import hub, local
from zeroload.storage.urls import as_url, locate


class Checkpoint(Mapping[str, Any]):
    """A checkpoint's state dict. Each lookup reads one tensor, into new CPU memory."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    @property
    def unreadable(self) -> Mapping[str, str]:
        """The names that the checkpoint lists but can't give, each with the reason. They are not among the keys."""
        return MappingProxyType(self._contents.unreadable)

    @property
    def notes(self) -> list[str]:
        """What you should know about how it was read."""
        return list(self._contents.notes)

    def __getitem__(self, name: str) -> Any:
        contents = self._contents
        if name not in self:
            raise KeyError(f"{name}: {contents.unreadable[name]}" if name in contents.unreadable else name)
        from zeroload.formats.memory import as_tensor

        return plain.thaw(contents.tensors[name] if name in contents.tensors else contents.extra_state[name], as_tensor)

    def __contains__(self, name: object) -> bool:
        return name in self._contents.tensors or name in self._contents.extra_state

    def __iter__(self) -> Iterator[str]:
        yield from self._contents.tensors
        yield from self._contents.extra_state

    def __len__(self) -> int:
        return len(self._contents.tensors) + len(self._contents.extra_state)

    # A mapping's own equality would read every tensor of both.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        contents = self._contents
        lines = [f"Checkpoint of {len(contents.tensors):,} tensors in {contents.label}", *contents.notes]
        if contents.unreadable:
            lines.append(f"unreadable ({len(contents.unreadable):,}): {shorten(contents.unreadable)}")
        return "\n  ".join(lines)

    def close(self) -> None:
        """Release its open files."""
        self._contents.close()

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open(
    source: Any,
    *,
    tag: str | None = None,
    key: str | None = None,
    rename: Rename = None,
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Open a file, an index, a folder, a DeepSpeed checkpoint, a URL, a Hub id, a mapping, or a list of these.

    In a list, later ones win.
    `tag` picks one save of a run, `key` one dict of a nested pickle, and `revision` a branch or commit on the Hub.
    `storage_options` go to fsspec's filesystem for each URL.
    Only headers are read, and nothing from the checkpoint runs.
    """
    parts = list(source) if isinstance(source, (list, tuple)) else [source]
    if not parts:
        raise ValueError("source is an empty list")
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
    if storage_options and not any(isinstance(p, str | os.PathLike) and as_url(locate(p)) for p in parts):
        raise ValueError("storage_options are for URLs, and the source has none.")
    opened = [_open_one(part, tag, key, revision, storage_options) for part in parts]
    contents = opened[0] if len(opened) == 1 else _merged(opened)
    names = new_names([*contents.tensors, *contents.extra_state, *contents.unreadable], rename)

    def training() -> Training[StoredTensor]:
        assert contents.training
        state = contents.training()
        return state.renamed(new_names(state.parameter_names(), rename))

    return Checkpoint(
        dataclasses.replace(
            contents,
            tensors=rekeyed(contents.tensors, names),
            extra_state=rekeyed(contents.extra_state, names),
            unreadable=rekeyed(contents.unreadable, names),
            unhooked={names[name] for name in contents.unhooked if name in names},
            versions=renamed_modules(contents.versions, names),
            training=training if contents.training else None,
        )
    )


def _open_one(
    source: Any, tag: str | None, key: str | None, revision: str | None, options: Mapping[str, Any] | None
) -> Contents:
    if isinstance(source, (str, os.PathLike)):
        path = local.find(source, options)
        if path is None and not isinstance(source, str):
            raise local.not_found(source)
        if path is not None and revision is not None:
            raise ValueError(f"revision is for Hub ids, and {path} is {'a URL' if as_url(path) else 'a local path'}")
        return reading.read(path or hub.download(os.fspath(source), revision), key=key, tag=tag)
    if not isinstance(source, Mapping):
        raise TypeError(
            f"source must be a path, a Hub id, a mapping of tensors or a list of these, not {type(source).__name__}. "
            "For a model, use zeroload.save or zeroload.state_dict."
        )
    if tag is not None or revision is not None or (key is not None and isinstance(source, Checkpoint)):
        raise ValueError("tag, key and revision are for sources that are yet to be opened. Give each its own open().")
    if isinstance(source, Checkpoint):
        return dataclasses.replace(source._contents, close=lambda: None)  # It is its owner's to close.
    from zeroload.formats.memory import as_stored

    return nested.contents_of("the mapping", source, key, as_stored)


def _merged(parts: list[Contents]) -> Contents:
    def close() -> None:
        for part in parts:
            part.close()

    merged = Contents(" + ".join(part.label for part in parts), close=close, incomplete=parts[0].incomplete)
    if any(adapters := [part.is_adapter() for part in parts]):
        merged.facts["adapter"] = True if all(adapters) else "beside its base"
    for part in parts:
        ties = merged.ties()
        for name in (*part.tensors, *part.extra_state):
            if name not in part.tensors:
                merged.tensors.pop(name, None)
            merged.extra_state.pop(name, None)
            merged.unreadable.pop(name, None)
        merged.tensors |= part.tensors
        merged.extra_state |= part.extra_state
        filled = dict.fromkeys(name for name in part.unreadable if name in merged.tensors or name in merged.extra_state)
        merged.unreadable |= {name: reason for name, reason in part.unreadable.items() if name not in filled}
        merged.notes += part.notes
        if filled:
            merged.notes.append(
                f"{part.label} can't give these, so they come from an earlier source: {shorten(filled)}"
            )
        for names in ties.values():
            if 0 < sum(name in part.tensors for name in names) < len(names):
                merged.notes.append(
                    f"{part.label} overrides only some of {shorten(names)}, so they are tied no longer."
                )
        merged.checks += part.checks
        merged.homes += part.homes
        merged.unhooked = merged.unhooked.difference(part.tensors) | part.unhooked
        merged.versions |= part.versions
        merged.metadata |= part.metadata
        merged.training = part.training
    return merged
