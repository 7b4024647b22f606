"""What a model gives to `save`, `state_dict` and `stream`, or as a source: its state dict, described but not read."""

from __future__ import annotations

import functools
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from zeroload.core import dtypes
from zeroload.core.catalog import StoredTensor, renamed_modules
from zeroload.core.errors import UnsupportedError, shorten
from zeroload.core.names import Patterns, Rename, Selection, new_names
from zeroload.core.patching import without_collections
from zeroload.formats import plain
from zeroload.formats.nested import is_extra_state
from zeroload.models.hooks import (
    KEPT_BYTES,
    has_load_hooks,
    has_save_hooks,
    hooked_roots,
    is_computed,
    run_save_hooks,
)
from zeroload.models.model import EXTRA_STATE, LiveModel, own_tensors
from zeroload.models.tensors import refuse_opaque
from zeroload.models.transformers.views import Form, OutgoingView
from zeroload.ranks.group import digest
from zeroload.transfer.execute import Executor
from zeroload.transfer.memory import as_stored
from zeroload.transfer.tensors import Derived, Tensor

_WITHOUT_OPAQUE = (
    "Take only the adapter, or pass trainable_only=True or exclude=. To merge an adapter, load it onto the base in "
    "floating point."
)


@dataclass
class StateOptions:
    """Those that `save`, `state_dict` and `stream` share."""

    dtype: torch.dtype | None = None
    rename: Rename = None
    include: Patterns = None
    exclude: Patterns = None
    trainable_only: bool = False
    adapter: str | None = None
    merge_lora: bool = False


@dataclass
class Exported:
    names: list[str]
    source: Tensor
    dtype: str
    """As it is written."""
    home: torch.device
    """Where the model computes with it."""
    is_buffer: bool = False

    @property
    def nbytes(self) -> int:
        return self.source.whole.length * dtypes.ITEMSIZE[self.dtype]


class ModelState:
    """Making one is collective."""

    def __init__(
        self,
        model: LiveModel,
        executor: Executor,
        options: StateOptions,
        form: Form = "model",
        resumable: bool = False,
        keep_computed: bool = False,
    ) -> None:
        self.dtype, self.selection = dtypes.parse_dtype(options.dtype), Selection(options.include, options.exclude)
        renamed = options.rename is not None
        self.view = OutgoingView(model, executor, options.adapter, options.merge_lora, form, renamed, resumable)
        self._model, self._executor = model, executor
        model.join(executor.group)
        self.hooked = hooked = hooked_roots(model, has_save_hooks)
        exact = self.dtype in ("float32", "float64")
        if exact:
            model.deepspeed.require_masters()
        with without_collections():
            self.readings = readings = {tensor: tensor.reading(exact) for tensor in model.tensors}
        self._run_hooks = functools.lru_cache(1)(
            lambda root: run_save_hooks(model, executor, hooked[root], readings.__getitem__)
        )
        self.extra_state: dict[str, Any] = {}
        """Rank 0's, frozen as plain data."""
        self.not_plain: dict[str, Any] = {}
        """This rank's extra state that no file can hold."""

        unfiltered = self.view.state(self._state(math.inf if keep_computed else KEPT_BYTES), self.dtype)
        state = self.view.stored(self._selected(unfiltered, options.trainable_only))
        names = new_names(state, options.rename)
        self.names = list(names.values())
        executor.group.agree(names_to_write=f"{len(names)} names, {digest(names)}")
        self.versions = renamed_modules(self._versions(), names)
        exported = self._exported(state, names)
        self.tensors = list(exported.values())
        codes = {data for one, source in self.readings.items() if one.is_opaque for data in source.origins()}
        self.opaque = [name for one in self.tensors if codes and codes & one.source.origins() for name in one.names]
        """Only a model that is a source may have any, since the load may not need them."""
        refuse_opaque(() if keep_computed else self.opaque, _WITHOUT_OPAQUE)
        casts = ((n, value.dtype, exported[value].dtype) for n in names if isinstance(value := state[n], Tensor))
        dtypes.refuse_scaled_float8(casts, [*unfiltered, *state])

    def require_plain(self) -> None:
        if self.not_plain:
            raise UnsupportedError(
                f"No file can hold {shorten(self.not_plain)}, and a model that loads the rest would not be this one. "
                "Have get_extra_state return numbers, text, lists, dicts and arrays, or leave it out with exclude=."
            )

    def _state(self, kept_bytes: float) -> dict[str, Any]:
        """As `state_dict()` would give it, with a source in place of each tensor."""
        model, reading = self._model, self.readings.__getitem__
        state: dict[str, Any] = {}
        under_hooks = {prefix for prefixes in self.hooked.values() for prefix in prefixes}
        with_extra_state = model.with_extra_state("get_extra_state")
        for prefix, module in model.modules.items():
            if prefix in self.hooked:
                for name, value in self._run_hooks(prefix).items():
                    kept_bytes -= value.nbytes if is_computed(value) else 0
                    state[name] = self._dropped(prefix, name, value) if is_computed(value) and kept_bytes < 0 else value
            elif prefix not in under_hooks:
                own = (prefix + key for key, _ in own_tensors(module))
                state.update({name: reading(model.by_name[name]) for name in own if name in model.by_name})
                if prefix + EXTRA_STATE in with_extra_state:
                    state[prefix + EXTRA_STATE] = module.get_extra_state()
        if not model.is_split:
            return state
        # Other ranks have other modules, so only the model's own order is the same for all.
        unhooked = (name for name in model.by_name if not name.startswith(tuple(self.hooked)))
        return {name: reading(model.by_name[name]) for name in unhooked} | state

    def _dropped(self, root: str, name: str, value: Tensor) -> Tensor:
        """A hook's result that is too large to keep: its hooks run again when it is needed."""
        run_hooks = self._run_hooks

        def again() -> torch.Tensor:
            return run_hooks(root)[name].regions[0].data.pieces[0].memory

        return Tensor.of(value.shape, Derived(value.dtype, again), value.regions[0].placement)

    def _selected(self, state: dict[str, Any], trainable_only: bool) -> dict[str, Any]:
        selected = self.selection.of(state)
        self.selection.require_matches([*state, *self._model.by_name])
        parameters = (
            (tensor, source) for tensor, source in self.readings.items() if trainable_only and tensor.is_parameter
        )
        frozen = {id(source) for tensor, source in parameters if not tensor.tensor.requires_grad}
        return {name: state[name] for name in selected if id(state[name]) not in frozen}

    def _versions(self) -> dict[str, int]:
        """Load hooks may ask which version of their module wrote a file."""
        own = {p[:-1]: m._version for p, m in self._model.modules.items() if m._version != 1 or has_load_hooks(p, m)}
        of_all = self._model.of_all_ranks(self._executor.group, "the modules' versions", own)
        return {module: version for some in of_all for module, version in some.items()}

    @without_collections()
    def _exported(self, state: dict[str, Any], names: dict[str, str]) -> dict[Tensor, Exported]:
        """Each distinct tensor. The other values go to `extra_state` or `not_plain`."""
        frozen = self._freeze({name: state[old] for old, name in names.items() if not isinstance(state[old], Tensor)})
        live = {region.data: tensor for tensor, source in self.readings.items() for region in source.regions}
        found: dict[Tensor, Exported] = {}
        for old, name in names.items():
            value = state[old]
            if isinstance(stored := frozen.get(name), StoredTensor):
                value = Tensor.of(stored.shape, stored, self._executor.everyone)
            if not isinstance(value, Tensor):
                (self.extra_state if name in frozen else self.not_plain)[name] = frozen.get(name, value)
                continue
            if value not in found:
                dtype = value.dtype if is_extra_state(old) else dtypes.saved_dtype(value.dtype, self.dtype)
                read = next((live[data] for data in value.origins() if data in live), None)
                is_buffer = read is not None and not read.is_parameter and value is self.readings[read]
                found[value] = Exported(
                    [], value, dtype, read.tensor.device if read else torch.device("cpu"), is_buffer
                )
            found[value].names.append(name)
        return found

    def _freeze(self, values: dict[str, Any]) -> dict[str, Any]:
        frozen = {}
        for name, value in values.items() if self._executor.group.rank == 0 else ():
            if is_extra_state(name):
                with suppress(plain.NotPlain):
                    frozen[name] = plain.freeze(value, as_stored)
        return self._executor.group.share("sharing extra state", frozen) if values else {}
