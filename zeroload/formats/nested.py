"""From a tree of mappings to named tensors: which dict to take, how to name its leaves, and what is extra state.

One walk, with a budget, so that a tree whose branches are shared can't blow up.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from zeroload.core import limits
from zeroload.core.catalog import Catalog
from zeroload.core.errors import CheckpointError, UnsupportedError, shorten
from zeroload.formats import plain
from zeroload.formats.plain import as_array
from zeroload.storage.base import SourceError

# Where trainers keep the weights in a checkpoint that holds more.
USUAL_KEYS = ("state_dict", "model_state_dict", "model", "module")
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
# Roughly what it costs to pass over a child, and to keep a name beyond its characters.
_CHILD_BYTES = 32
_NAME_BYTES = 64


def catalog_of(label: str, tree: object, key: str | None, as_stored: plain.AsStored) -> Catalog:
    """Name the tensors of `tree`, or of the dict in it that `key` picks."""
    if key is not None:
        return flatten(label, _pick(label, tree, key), as_stored)
    if not isinstance(tree, Mapping):
        return flatten(label, tree, as_stored)
    usual = {name: flatten(label, tree[name], as_stored) for name in USUAL_KEYS if isinstance(tree.get(name), Mapping)}
    usual = {name: catalog for name, catalog in usual.items() if catalog.tensors or catalog.unreadable}
    if len(usual) != 1:
        catalog = flatten(label, tree, as_stored)
        if usual:
            catalog.notes.append(f"{label} holds several state dicts ({shorten(usual)}); key= picks one.")
        return catalog
    ((name, catalog),) = usual.items()
    if others := [other for other in _names(tree) if other != name and type(tree[other]) not in _SCALARS]:
        catalog.notes.append(f"Took {name!r} from {label}, and not {shorten(map(repr, others))}; key= picks another.")
    return catalog


def flatten(label: str, tree: object, as_stored: plain.AsStored) -> Catalog:
    """Name every tensor in `tree` by its dotted path. A bare tensor is named `tensor`."""
    walk = _Walk(label, as_stored)
    walk.visit(None, tree)
    return walk.catalog


class _Walk:
    def __init__(self, label: str, as_stored: plain.AsStored) -> None:
        self.catalog, self._as_stored = Catalog(label), as_stored
        too_many = f"{label} is over the limit on the number of its values. Pass key= to pick one dict."
        self._naming = limits.Budget(limits.NAMING_BYTES, lambda: CheckpointError(too_many))
        self._extra_budget = plain.new_budget()
        self._ancestors: set[int] = set()

    def visit(self, path: str | None, value: object) -> None:
        catalog, name = self.catalog, "tensor" if path is None else path
        self._naming.spend(_NAME_BYTES + len(name))
        try:
            is_plain = type(value) in _SCALARS or (is_extra_state(name) and as_array(value))
            stored = None if is_plain else self._as_stored(value)
            if stored is not None:
                self._keep(catalog.tensors, name, stored)
            elif is_extra_state(name):
                self._keep(catalog.extra_state, name, plain.freeze(value, self._as_stored, self._extra_budget))
            elif isinstance(value, Mapping):
                self._descend(path, value, value.items())
            elif isinstance(value, (list, tuple)):
                self._descend(path, value, enumerate(value))
        except UnsupportedError as error:
            self._keep(catalog.unreadable, name, str(error))
        except plain.NotPlain as error:
            self._keep(catalog.unreadable, name, f"it is extra state that is not plain data: it {error}")

    def _keep(self, table: dict[str, Any], name: str, value: object) -> None:
        catalog = self.catalog
        if name in catalog.tensors or name in catalog.extra_state or name in catalog.unreadable:
            raise CheckpointError(f"{catalog.label} has two values named {name!r}. Pass key= to pick one dict.")
        table[name] = value

    def _descend(self, path: str | None, parent: Any, children: Iterable[tuple[object, object]]) -> None:
        if id(parent) in self._ancestors:
            return  # Everything in it gets a name where it first appears.
        if len(self._ancestors) >= limits.DEPTH:
            raise CheckpointError(
                f"{self.catalog.label} is over the limit of {limits.DEPTH} on nesting. Pass key= to pick one dict."
            )
        self._naming.spend(_CHILD_BYTES * len(parent))
        self._ancestors.add(id(parent))
        if isinstance(metadata := getattr(parent, "_metadata", None), dict):
            self._naming.spend((_NAME_BYTES + len(path or "")) * len(metadata))
            for module, about in metadata.items():
                if type(module) is str and isinstance(about, dict) and limits.is_count(about.get("version")):
                    self.catalog.versions[".".join(filter(None, (path, module)))] = about["version"]
        for step, child in children:
            if type(child) not in _SCALARS or (isinstance(step, str) and is_extra_state(step)):
                self.visit(f"{step}" if path is None else f"{path}.{step}", child)
        self._ancestors.remove(id(parent))


def is_extra_state(name: str) -> bool:
    return name == "_extra_state" or name.endswith("._extra_state")


def _pick(label: str, tree: object, key: str) -> object:
    """Follow `key` down the tree. It is one key, or several joined by dots."""
    rest = key
    while isinstance(tree, Mapping):
        if rest in tree:
            return tree[rest]
        step, dot, below = rest.partition(".")
        if not dot or step not in tree:
            break
        tree, rest = tree[step], below
    choices = shorten(map(repr, _names(tree))) if isinstance(tree, Mapping) else ""
    raise SourceError(f"{label} has no key {key!r}. " + (f"It has {choices}." if choices else "Leave key= out."))


def _names(tree: Mapping[Any, Any]) -> list[str]:
    return [name for name in tree if isinstance(name, str)]
