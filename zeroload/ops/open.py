"""`open`: any source at rest as a lazy mapping, with no DeepSpeed and no process group."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

from zeroload.core.catalog import Catalog, Facts, StoredTensor
from zeroload.core.checksums import Ledger
from zeroload.core.errors import shorten
from zeroload.core.names import Rename, new_names
from zeroload.core.training import Training
from zeroload.formats import detect, hub, nested, plain
from zeroload.storage import fs
from zeroload.storage.urls import Url, locate

_PARTLY_CHECKED = "Some checksums cover many large tensors. Each is checked once you have read half of what it covers."


class Checkpoint(Mapping[str, Any]):
    """A checkpoint's state dict. Each lookup reads one tensor into new CPU memory, and checks it."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._ledger = Ledger()

    @property
    def unreadable(self) -> Mapping[str, str]:
        """The names that the checkpoint lists but can't give, each with the reason. They are not among the keys."""
        return MappingProxyType(self._catalog.unreadable)

    @property
    def notes(self) -> list[str]:
        """What you should know about how it was read."""
        return list(self._catalog.notes)

    def __getitem__(self, name: str) -> Any:
        catalog = self._catalog
        if name not in self:
            raise KeyError(f"{name}: {catalog.unreadable[name]}" if name in catalog.unreadable else name)
        from zeroload.transfer.memory import as_tensor

        stored = catalog.tensors[name] if name in catalog.tensors else catalog.extra_state[name]
        with self._ledger.alone(name) as notes:
            value = plain.thaw(stored, as_tensor)
        if notes and _PARTLY_CHECKED not in catalog.notes:
            catalog.notes.append(_PARTLY_CHECKED)
        return value

    def __contains__(self, name: object) -> bool:
        return name in self._catalog.tensors or name in self._catalog.extra_state

    def __iter__(self) -> Iterator[str]:
        yield from self._catalog.tensors
        yield from self._catalog.extra_state

    def __len__(self) -> int:
        return len(self._catalog.tensors) + len(self._catalog.extra_state)

    # A mapping's own equality would read every tensor of both.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        catalog = self._catalog
        lines = [f"Checkpoint of {len(catalog.tensors):,} tensors in {catalog.label}", *catalog.notes]
        if catalog.unreadable:
            lines.append(f"unreadable ({len(catalog.unreadable):,}): {shorten(catalog.unreadable)}")
        return "\n  ".join(lines)

    def close(self) -> None:
        """Release its open files."""
        self._catalog.close()

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open(
    source: Any,
    *,
    tag: str | None = None,
    key: str | None = None,
    variant: str | None = None,
    rename: Rename = None,
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Open a file, an index, a folder, a DeepSpeed checkpoint, a URL, a Hub id, a mapping, or a list of these.

    In a list, later ones win.
    `tag` picks one save of a run, `key` one dict of a nested pickle, and `revision` a branch or commit on the Hub.
    `variant="fp16"` picks files such as model.fp16.safetensors.
    `storage_options` go to fsspec's filesystem for each URL.
    Only headers are read, and nothing from the checkpoint runs.
    """
    parts = list(source) if isinstance(source, (list, tuple)) else [source]
    if not parts:
        raise ValueError("source is an empty list")
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
    if storage_options and not any(isinstance(p, str | os.PathLike) and isinstance(locate(p), Url) for p in parts):
        raise ValueError("storage_options are for URLs, and the source has none.")
    opened = [_open_one(part, tag, key, variant, revision, storage_options) for part in parts]
    catalog = opened[0] if len(opened) == 1 else _merged(opened)

    def training() -> Training[StoredTensor]:
        assert catalog.training
        state = catalog.training()
        return state.renamed(new_names(state.parameter_names(), rename))

    renamed = catalog.renamed(new_names(catalog.names, rename))
    return Checkpoint(dataclasses.replace(renamed, training=training if catalog.training else None))


def _open_one(
    source: Any,
    tag: str | None,
    key: str | None,
    variant: str | None,
    revision: str | None,
    options: Mapping[str, Any] | None,
) -> Catalog:
    if isinstance(source, (str, os.PathLike)):
        path = fs.find(source, options)
        if path is None and not isinstance(source, str):
            raise fs.not_found(source)
        if path is not None and revision is not None:
            raise ValueError(
                f"revision is for Hub ids, and {path} is {'a URL' if isinstance(path, Url) else 'a local path'}"
            )
        return detect.read(
            path or hub.download(os.fspath(source), revision, variant), key=key, tag=tag, variant=variant
        )
    if not isinstance(source, Mapping):
        raise TypeError(
            f"source must be a path, a Hub id, a mapping of tensors or a list of these, not {type(source).__name__}. "
            "For a model, use zeroload.save or zeroload.state_dict."
        )
    if (tag, variant, revision) != (None,) * 3 or (key is not None and isinstance(source, Checkpoint)):
        raise ValueError(
            "tag, key, variant and revision are for sources that are not open yet. Give each its own open()."
        )
    if isinstance(source, Checkpoint):
        return dataclasses.replace(source._catalog, close=lambda: None)  # It is its owner's to close.
    from zeroload.transfer.memory import as_stored

    return nested.catalog_of("the mapping", source, key, as_stored)


def _merged(parts: list[Catalog]) -> Catalog:
    def close() -> None:
        for part in parts:
            part.close()

    merged = Catalog(" + ".join(part.label for part in parts), close=close, incomplete=parts[0].incomplete)
    if any(adapters := [part.is_adapter() for part in parts]):
        merged.facts = Facts(adapter=True if all(adapters) else "beside its base")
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
        merged.read_from |= part.read_from
        merged.checks += part.checks
        merged.config_dirs += part.config_dirs
        merged.unhooked = merged.unhooked.difference(part.tensors) | part.unhooked
        merged.versions |= part.versions
        merged.metadata |= part.metadata
        merged.training = part.training
        merged.facts = merged.facts._replace(updates=part.facts.updates or merged.facts.updates)
    return merged
