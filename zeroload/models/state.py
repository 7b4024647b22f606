"""What a model gives to `save`, `state_dict` and `stream`, or as a source: its state dict, described but not read."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from zeroload.core import casting, dtypes
from zeroload.core.catalog import Location, StoredTensor, renamed_modules
from zeroload.core.errors import UnsupportedError, shorten
from zeroload.core.names import Patterns, Rename, Selection, new_names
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
from zeroload.models.tensors import LiveTensor
from zeroload.models.transformers.views import OutgoingView
from zeroload.ranks.group import digest
from zeroload.transfer.execute import Executor
from zeroload.transfer.memory import as_stored
from zeroload.transfer.tensors import Derived, Tensor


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
        destination: Location | None = None,
        resumable: bool = False,
        keep_computed: bool = False,
    ) -> None:
        """With a `destination`, it has the names and shapes that the model's library would save there."""
        self.dtype, self.selection = casting.parse_dtype(options.dtype), Selection(options.include, options.exclude)
        rename, selection = options.rename, self.selection
        view = OutgoingView(
            model, executor, options.adapter, options.merge_lora, destination, rename is not None, resumable
        )
        self.view = view
        self._executor = executor
        model.join(executor.group)
        self.hooked = hooked_roots(model, has_save_hooks)
        exact = self.dtype in ("float32", "float64")
        if exact:
            model.deepspeed.require_masters()
        reading = functools.cache(functools.partial(LiveTensor.reading, exact=exact))
        self._run_hooks = functools.lru_cache(1)(
            lambda root: run_save_hooks(model, executor, self.hooked[root], reading)
        )

        state = self._state(model, reading, math.inf if keep_computed else KEPT_BYTES)
        state = view.state(state, self.dtype)
        live = {region.data: tensor for tensor in model.tensors for region in reading(tensor).regions}
        selected = selection.of(state)
        selection.require_matches([*state, *model.by_name])
        if options.trainable_only:
            frozen = {id(reading(t)) for t in model.tensors if t.is_parameter and not t.tensor.requires_grad}
            selected = [name for name in selected if id(state[name]) not in frozen]
        unfiltered, state = state, {name: state[name] for name in selected}
        state = view.stored(state)
        names = new_names(state, rename)
        self.names = list(names.values())
        executor.group.agree(names_to_write=f"{len(names)} names, {digest(names)}")

        # Load hooks may ask which version of their module wrote a file.
        versioned = {p[:-1]: m._version for p, m in model.modules.items() if m._version != 1 or has_load_hooks(p, m)}
        of_all = model.of_all_ranks(executor.group, "the modules' versions", versioned)
        versioned = {module: version for some in of_all for module, version in some.items()}
        self.versions = renamed_modules(versioned, names)
        self.extra_state: dict[str, Any] = {}
        """Rank 0's, frozen as plain data."""
        self.not_plain: dict[str, Any] = {}
        """This rank's extra state that no file can hold."""
        others = {names[name]: state[name] for name in names if not isinstance(state[name], Tensor)}
        frozen_others = self._freeze(others)
        by_source: dict[int, Exported] = {}
        for old, name in names.items():
            value = state[old]
            if name in others:
                if name not in frozen_others:
                    self.not_plain[name] = value
                    continue
                if not isinstance(frozen_others[name], StoredTensor):
                    self.extra_state[name] = frozen_others[name]
                    continue
                value = Tensor.of(frozen_others[name].shape, frozen_others[name], executor.everyone)
            written = value.dtype if is_extra_state(old) else casting.saved_dtype(value.dtype, self.dtype)
            read = [live[data] for data in value.origins() if data in live]
            home = read[0].tensor.device if read else torch.device("cpu")
            is_buffer = any(value is reading(tensor) and not tensor.is_parameter for tensor in read)
            by_source.setdefault(id(value), Exported([], value, written, home, is_buffer)).names.append(name)
        self.tensors = list(by_source.values())
        casts = (
            (name, state[name].dtype, by_source[id(state[name])].dtype)
            for name in names
            if id(state[name]) in by_source
        )
        casting.refuse_scaled_float8(casts, [*unfiltered, *state])

    def require_plain(self) -> None:
        if self.not_plain:
            raise UnsupportedError(
                f"No file can hold {shorten(self.not_plain)}, and a model that loads the rest would not be this one. "
                "Have get_extra_state return numbers, text, lists, dicts and arrays, or leave it out with exclude=."
            )

    def _state(self, model: LiveModel, reading: Callable[[Any], Tensor], kept_bytes: float) -> dict[str, Any]:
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

        def again() -> torch.Tensor:
            return self._run_hooks(root)[name].regions[0].data.pieces[0].memory

        return Tensor.of(value.shape, Derived(value.dtype, again), value.regions[0].placement)

    def _freeze(self, values: dict[str, Any]) -> dict[str, Any]:
        frozen = {}
        for name, value in values.items() if self._executor.group.rank == 0 else ():
            if is_extra_state(name):
                with suppress(plain.NotPlain):
                    frozen[name] = plain.freeze(value, as_stored)
        return self._executor.group.share("sharing extra state", frozen) if values else {}
