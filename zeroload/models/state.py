"""What a model gives to `save`, `state_dict` and `stream`, or as a source: its state dict, described but not read."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from zeroload.core import casting, dtypes
from zeroload.core.catalog import StoredTensor, renamed_modules
from zeroload.core.errors import UnsupportedError, shorten
from zeroload.core.names import Rename, Selection, new_names
from zeroload.formats import plain
from zeroload.formats.nested import is_extra_state
from zeroload.models.hooks.loading import has_load_hooks
from zeroload.models.hooks.saving import has_save_hooks, run_save_hooks
from zeroload.models.hooks.standins import KEPT_BYTES, Computed, hooked_roots
from zeroload.models.model import EXTRA_STATE, LiveModel, own_tensors
from zeroload.models.transformers.views import Outbound
from zeroload.ranks.group import digest
from zeroload.transfer import derived, device, shards
from zeroload.transfer.ends import Source, Stored, Target
from zeroload.transfer.memory import as_stored
from zeroload.transfer.mover import Mover
from zeroload.transfer.plan import Move


@dataclass
class Exported:
    names: list[str]
    source: Source
    dtype: str
    """As it is written."""
    home: torch.device
    """Where the model computes with it."""
    is_buffer: bool = False

    @property
    def nbytes(self) -> int:
        return self.source.whole.length * dtypes.ITEMSIZE[self.dtype]


class _Dropped(derived.Deferred):
    """A hook's result that was too large to keep: its hooks run again when it is needed."""

    def __init__(self, computed: Source, run_hooks: Callable[[], dict[str, Any]], name: str) -> None:
        super().__init__(computed.shape, computed.dtype, computed.placement)
        self._run_hooks, self._name = run_hooks, name

    def resolve(self, mover: Mover) -> Source:
        return self._run_hooks()[self._name]


class ModelState:
    """Making one is collective."""

    def __init__(
        self,
        model: LiveModel,
        mover: Mover,
        dtype: object = None,
        rename: Rename = None,
        selection: Selection | None = None,
        trainable_only: bool = False,
        keep_computed: bool = False,
        view: Outbound | None = None,
    ) -> None:
        self.dtype = casting.parse_dtype(dtype)
        self._mover = mover
        model.join(mover.group)
        self.hooked = hooked_roots(model, has_save_hooks)
        exact = self.dtype in ("float32", "float64")
        if exact:
            model.require_masters()
        reading = functools.cache(functools.partial(shards.reading, exact=exact))
        self._run_hooks = functools.lru_cache(1)(lambda root: run_save_hooks(model, mover, self.hooked[root], reading))

        state = self._state(model, reading, math.inf if keep_computed else KEPT_BYTES)
        state = view.state(state, self.dtype) if view else state
        live = {id(reading(tensor)): tensor for tensor in model.tensors}
        selection = selection or Selection()
        selected = selection.of(state)
        selection.require_matches([*state, *model.by_name])
        if trainable_only:
            frozen = {id(reading(t)) for t in model.tensors if t.is_parameter and not t.tensor.requires_grad}
            selected = [name for name in selected if id(state[name]) not in frozen]
        unfiltered, state = state, {name: state[name] for name in selected}
        state = view.stored(state) if view else state
        names = new_names(state, rename)
        self.names = list(names.values())
        mover.group.agree(names_to_write=f"{len(names)} names, {digest(names)}")

        # Load hooks may ask which version of their module wrote a file.
        versioned = {p[:-1]: m._version for p, m in model.modules.items() if m._version != 1 or has_load_hooks(p, m)}
        of_all = model.of_all_ranks(mover.group, "the modules' versions", versioned)
        versioned = {module: version for some in of_all for module, version in some.items()}
        self.versions = renamed_modules(versioned, names)
        self.extra_state: dict[str, Any] = {}
        """Rank 0's, frozen as plain data."""
        self.not_plain: dict[str, Any] = {}
        """This rank's extra state that no file can hold."""
        others = {names[name]: state[name] for name in names if not isinstance(state[name], Source)}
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
                value = Stored(frozen_others[name], mover.everyone)
            written = value.dtype if is_extra_state(old) else casting.saved_dtype(value.dtype, self.dtype)
            home = next((live[id(s)].tensor.device for s in derived.origins(value) if id(s) in live), device.CPU)
            is_buffer = id(value) in live and not live[id(value)].is_parameter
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

    def move(self, pairs: Sequence[tuple[Exported, Target]], carry_out: Callable[[list[Move]], None]) -> None:
        """Collective. Fill each target; a cast that overflows is an error on every rank."""
        moves = (Move(tensor.names[0], tensor.source, target, tensor.source.whole) for tensor, target in pairs)
        derived.carry_out(self._mover, moves, carry_out)
        if any(tensor.dtype != tensor.source.dtype for tensor, _ in pairs):
            mine = (tensor.names[0] for tensor, target in pairs if target.overflowed)
            if overflowed := self._mover.group.union("checking casts", mine):
                raise casting.overflow_error(sorted(overflowed), self.dtype)

    def _state(self, model: LiveModel, reading: Callable[[Any], Source], kept_bytes: float) -> dict[str, Any]:
        state: dict[str, Any] = {}
        under_hooks = {prefix for prefixes in self.hooked.values() for prefix in prefixes}
        with_extra_state = model.with_extra_state("get_extra_state")
        for prefix, module in model.modules.items():
            if prefix in self.hooked:
                for name, value in self._run_hooks(prefix).items():
                    if isinstance(value, Computed):
                        kept_bytes -= value.nbytes
                    dropped = isinstance(value, Computed) and kept_bytes < 0
                    state[name] = (
                        _Dropped(value, functools.partial(self._run_hooks, prefix), name) if dropped else value
                    )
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

    def _freeze(self, values: dict[str, Any]) -> dict[str, Any]:
        frozen = {}
        for name, value in values.items() if self._mover.group.rank == 0 else ():
            if is_extra_state(name):
                with suppress(plain.NotPlain):
                    frozen[name] = plain.freeze(value, as_stored)
        return self._mover.group.share("sharing extra state", frozen) if values else {}
