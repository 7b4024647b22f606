"""The sources of a load as one state dict under the model's names: renames, prefixes, filters and load hooks."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from zeroload.core.catalog import Catalog, renamed_modules
from zeroload.core.names import Patterns, Rename, Selection, new_names, prefix_changes, rekeyed, resolve_prefixes
from zeroload.core.patching import without_collections
from zeroload.formats.rounding import MaybeHooked
from zeroload.models.hooks import (
    KEPT_BYTES,
    has_load_hooks,
    has_save_hooks,
    hooked_roots,
    is_computed,
    optional_names,
    run_load_hooks,
    run_save_hooks,
    saved_names,
    unchanged,
)
from zeroload.models.tensors import LiveTensor
from zeroload.models.transformers import models as hf
from zeroload.models.transformers.views import IncomingView
from zeroload.ops.call import Call
from zeroload.ops.sources.scattering import MaybeHookedPair
from zeroload.transfer.execute import Executor
from zeroload.transfer.tensors import Tensor

OnMismatch = str | Mapping[str, str]


@dataclass
class LoadOptions:
    """Those that `load`, `verify` and `resume` share."""

    strict: bool = True
    rename: Rename = None
    include: Patterns = None
    exclude: Patterns = None
    on_mismatch: OnMismatch = "error"
    reset_optimizer: bool = False
    adapter: str | None = None

    def shared(self) -> dict[str, Any]:
        """Those that ranks compare as they are. The others show in the names that they leave."""
        return {"strict": self.strict, "on_mismatch": self.on_mismatch, "reset_optimizer": self.reset_optimizer}


@dataclass
class Batch:
    """What is checked and then written in one go: the whole load, unless hooks compute too much to keep."""

    wanted: dict[LiveTensor, list[str]] = field(default_factory=dict)
    """Tensors, with their selected names."""
    wanted_extra_state: list[str] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    """What is lacking besides tensors: extra state, and names that hooks asked for."""
    unexpected: dict[str, Any] = field(default_factory=dict)
    new_buffers: dict[str, torch.Tensor] = field(default_factory=dict)
    computed_bytes: int = 0

    def extra_state(self, executor: Executor) -> dict[str, Any]:
        """Collective. The values for `set_extra_state`, with tensors made whole."""
        given = {name: self.values[name] for name in self.wanted_extra_state if name in self.values}
        return {name: executor.whole(name, v) if isinstance(v, Tensor) else v for name, v in given.items()}


class SourceState:
    def __init__(
        self, call: Call, sources: list[Catalog[Tensor]], options: LoadOptions, rules: list[Any] | None = None
    ) -> None:
        """Collective. `rules` are those of a running `from_pretrained`."""
        for policy in (
            options.on_mismatch.values() if isinstance(options.on_mismatch, Mapping) else [options.on_mismatch]
        ):
            if policy not in ("error", "skip", "resize"):
                raise ValueError(
                    f"on_mismatch must be 'error', 'skip', 'resize' or {{glob: one of these}}, not {policy!r}"
                )
        self._call, self.options = call, options
        selection = self.selection = Selection(options.include, options.exclude)
        view = self.view = IncomingView(call.model, call.executor, options.adapter, rules)
        model, self.sources = call.model, sources
        self.label = " + ".join(source.label for source in sources)
        self.hooked = hooked_roots(model, has_load_hooks)
        self.extra_state_owners = model.with_extra_state("set_extra_state")
        self._model_names = dict.fromkeys([*model.by_name, *self.extra_state_owners])
        self._selected = dict.fromkeys(selection.of(self._model_names))
        self.optional = optional_names(model)
        """Names that may be missing."""
        self.becomes_the_models = not model.is_shadow
        """Whether the modules will hold these very values, so that what their hooks derive from them is right."""
        self.notes: list[str] = []
        self.unreadable: dict[str, str] = {}
        self.source_names: list[str] = []
        """All of them, filtered out or not."""
        self._values: dict[str, Any] = {}
        self._versions: dict[str, int] = {}
        self._unhooked: set[Tensor] = set()
        for source in sources:
            self._add(source, options.rename)
        selection.require_matches([*self._model_names, *self.source_names])
        view.check(selection)
        for name in view.idle(self._selected):
            del self._selected[name]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the tensors on offer, until `batches` hands them over."""
        return {name: value.shape for name, value in self._values.items() if isinstance(value, Tensor)}

    def _add(self, source: Catalog[Tensor], rename: Rename) -> None:
        self._unhooked.update(
            source.tensors[name] for name in source.unhooked if self.hooked and name in source.tensors
        )
        source = source.renamed(new_names(source.names, rename)) if rename is not None else source
        values = self.view.apply(source.tensors | source.extra_state, source, self.selection)
        names = {name: name for name in (*values, *source.unreadable)}
        resolved = resolve_prefixes(names, self._model_names, hf.base_prefix(self._call.model.module))
        changes = prefix_changes(resolved.items())
        self.notes += source.notes
        self.notes += [
            f"Read the prefix {old!r} as {new!r} in {count:,} names." for (old, new), count in changes.items()
        ]
        names = {old: resolved.get(name, name) for old, name in names.items()}
        if not (given := set(names.values())) <= self._model_names.keys():  # The model's state_dict() may have them.
            own = saved_names(self._call.model, self._call.executor)
            names = {old: own.get(name, name) for old, name in names.items() if own.get(name) not in given}
        self.source_names += names.values()
        names = {old: name for old, name in names.items() if name in self.selection}
        if self.hooked and source.versions:
            self._versions.update(renamed_modules(source.versions, names))

        values = rekeyed(values, names)
        for name in values if self._values else ():  # A later source overrides a tie under all of its names.
            for twin in tensor.names if (tensor := self._call.model.by_name.get(name)) else ():
                self._values.pop(twin, None)
        self._values.update(values)
        for name, reason in rekeyed(source.unreadable, names).items():
            self.unreadable[name] = reason
            if name in self._values:
                self.notes.append(f"{name} comes from an earlier source: {reason}")

    def batches(self) -> Iterator[Batch]:
        """Collective. Runs the load hooks, which write nothing yet."""
        given = self._take_hooked_values()
        names_under: dict[str | None, list[str]] = defaultdict(list)
        for name in self._selected:
            names_under[self._root_of(name)].append(name)
        waiting = {name for root in self.hooked for name in names_under[root]}
        batch = Batch()
        for root in self.hooked:
            if given[root] or names_under[root]:
                self._run_hooks(root, given.pop(root), batch)
            waiting.difference_update(names_under[root])
            if batch.computed_bytes > KEPT_BYTES and waiting:
                yield self._fill(batch, waiting)
                batch = Batch()
        yield self._fill(batch, waiting)

    def _run_hooks(self, root: str, given: dict[str, Any], batch: Batch) -> None:
        call, selection = self._call, self.selection
        versions = {p[:-1]: self._versions[p[:-1]] for p in self.hooked[root] if p[:-1] in self._versions}
        own = self._as_hooks_would_save(root, given)
        modules = [call.model.modules[prefix] for prefix in self.hooked[root]]
        with unchanged([] if self.becomes_the_models else modules):
            outcome = run_load_hooks(call.model, call.executor, self.hooked[root], given, self._values, versions)
        outcome.values |= own
        self._values.update({name: value for name, value in outcome.values.items() if name in selection})
        self.optional |= outcome.optional
        batch.missing += [name for name in outcome.missing if name in selection]
        batch.new_buffers.update({name: buffer for name, buffer in outcome.new_buffers.items() if name in selection})
        batch.computed_bytes += sum(value.nbytes for value in outcome.values.values() if is_computed(value))

    def _as_hooks_would_save(self, root: str, given: dict[str, Any]) -> dict[str, Tensor]:
        """DeepSpeed's masters never went through the state-dict hooks, so the load hooks must not undo those.

        Returns such values, which the parameters get as they are, and puts into `given` what the load hooks expect.
        """
        model, prefixes = self._call.model, self.hooked[root]
        own = {n: v for n, v in given.items() if n in model.by_name and isinstance(v, Tensor) and v in self._unhooked}
        if not own or not any(has_save_hooks(prefix, model.modules[prefix]) for prefix in prefixes):
            return {}
        once = functools.cache(_parameters_own)  # Ties stay ties.
        own = {name: once(value) for name, value in own.items()}

        def reading(tensor: LiveTensor) -> Tensor:
            fitting = (own[name] for name in tensor.names if name in own and own[name].shape == tensor.shape)
            return next(fitting, None) or tensor.reading()

        saved = run_save_hooks(model, self._call.executor, prefixes, reading)
        for name in own:
            del given[name]
        given.update({name: value for name, value in saved.items() if name in own or name in self.unreadable})
        return own

    @without_collections()
    def _fill(self, batch: Batch, waiting: set[str]) -> Batch:
        """Hand over every name that is not waiting for a hook, with its value."""
        for name in list(self._selected):
            tensor = self._call.model.by_name.get(name)
            if waiting.isdisjoint(tensor.names if tensor else [name]):
                del self._selected[name]
                (batch.wanted.setdefault(tensor, []) if tensor else batch.wanted_extra_state).append(name)
                if name in self._values:
                    batch.values[name] = self._values.pop(name)
                elif not tensor:
                    batch.missing.append(name)
        for name in [name for name in self._values if name not in self._model_names]:
            batch.unexpected[name] = self._values.pop(name)
        return batch

    def _take_hooked_values(self) -> dict[str, dict[str, Any]]:
        given: dict[str, dict[str, Any]] = {root: {} for root in self.hooked}
        for name in list(self._values) if self.hooked else ():
            if (root := self._root_of(name)) is not None:
                given[root][name] = self._values.pop(name)
        return given

    def _root_of(self, name: str) -> str | None:
        if not self.hooked:
            return None
        prefixes = ("", *(name[: at + 1] for at, character in enumerate(name) if character == "."))
        return next((prefix for prefix in prefixes if prefix in self.hooked), None)


def _parameters_own(source: Tensor) -> Tensor:
    data = source.regions[0].data if source.regions else None
    if isinstance(data, MaybeHooked):
        return source.mapped(lambda region: region._replace(data=data.master))
    return data.inputs[0] if isinstance(data, MaybeHookedPair) else source
