"""A model as its library's checkpoints show it, going in and going out. An ordinary module is shown as it is."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any, Literal

from zeroload.core.catalog import Catalog
from zeroload.core.errors import MismatchError, UnsupportedError, shorten
from zeroload.core.names import Selection, rekeyed, resolve_prefixes
from zeroload.formats.folder import ADAPTER_STEM, DIFFUSERS_STEM
from zeroload.formats.nested import is_extra_state
from zeroload.models.model import LiveModel
from zeroload.models.transformers import adapter_configs, conversions, diffusers, merging, models
from zeroload.models.transformers import adapters as peft_models
from zeroload.transfer.execute import Executor
from zeroload.transfer.tensors import Tensor

Form = Literal["model", "file", "folder", "checkpoint"]
"""Whose names an export has: the model's own, or those that its library would save in one file or in a folder.
"checkpoint" is what other readers find in that folder."""


class IncomingView:
    """Gives the sources of one load the model's names. `rules` are those of a running `from_pretrained`."""

    def __init__(
        self, model: LiveModel, executor: Executor, adapter: str | None = None, rules: list[Any] | None = None
    ):
        self._model, self._group = model, executor.group
        self._adapters = peft_models.chosen(model.module, adapter) if rules is None else []
        self.base = peft_models.base_of(model.module)
        self._base_names = peft_models.base_names(model, self._adapters) if self._adapters else {}
        originals = {name: model.by_name[now[0]] for name, now in self._base_names.items() if now[0] in model.by_name}
        self._conversions = conversions.Conversions(self.base, originals or model.by_name, executor.everyone, rules)
        self._given: set[str] = set()
        # The base's weights and their copies, by the kind of source that gives them last.
        self._from_base: set[str] = set()
        self._from_adapter: set[str] = set()
        self._has_adapter = self._has_base = False

    def apply(self, values: dict[str, Any], source: Catalog[Tensor], selection: Selection) -> dict[str, Any]:
        """Collective. `values` are the source's, and come back as they are if the library has no other names."""
        if diffusers.is_diffusers(self.base):
            values = diffusers.with_todays_names(self.base, values)
        if not self._adapters and not models.is_transformers(self.base):
            return values
        bare = _resolved(values, self._model.by_name, "")
        if self._adapters:
            return self._into_peft(bare, source, selection)
        converted = self._conversions.apply(bare, source.label, selection)
        return values if converted is bare else converted

    def idle(self, names: Collection[str]) -> set[str]:
        """The model's names that this load is not about: a PEFT model takes its base, an adapter, or both."""
        if not self._adapters:
            return set()
        never_saved = models.never_saved(self.base)
        base = {now[0] for name, now in self._base_names.items() if name not in never_saved}
        wanted = self._given | (base if self._has_base else set())
        if self._has_adapter or not self._given:
            wanted |= set(self._file_names(with_embeddings=False).values()) - base
        return set(names) - wanted

    def check(self, selection: Selection) -> None:
        """Refuse what is wrong with all the sources together."""
        changed = peft_models.changed_base(self._model) if self._from_base else set()
        if undone := sorted(name for name in changed & self._from_base if name in selection):
            raise MismatchError(
                f"The adapter's init_lora_weights changed {shorten(undone)}, so with the base's own weights there it "
                "would give another model. Load the base before the adapter is added, and now only the adapter. "
                "The model is unchanged."
            )

    def remember(self, selection: Selection) -> None:
        """After a load, note which weights are now an adapter's, for the next save and the next load of a base."""
        for name in self._from_base | self._from_adapter:
            if name in selection and (tensor := self._model.by_name.get(name)):
                vars(tensor.tensor).pop(peft_models.FROM_ADAPTER, None)
                if not self._from_adapter.isdisjoint(tensor.names):
                    vars(tensor.tensor)[peft_models.FROM_ADAPTER] = True

    def _into_peft(self, values: dict[str, Any], source: Catalog[Tensor], selection: Selection) -> dict[str, Any]:
        model, base_names = self._model, self._base_names
        originals = {now[0] for now in base_names.values()}
        in_file = {peft_models.name_in_file(model, name, self._adapters[0]): name for name in originals}
        in_file |= self._file_names(with_embeddings=True)
        direct = {name: in_file.get(name, name) for name in values if name in in_file or name in model.by_name}
        if computed := [name for name, own in direct.items() if not own]:
            raise UnsupportedError(
                f"PEFT computes {shorten(computed)} of {source.label} from this adapter's parameters, and zeroload "
                "can't undo that. Load it with PeftModel.from_pretrained, before deepspeed.initialize."
            )
        rest = {name: value for name, value in values.items() if name not in direct or name in base_names}
        rest = self._conversions.apply(rest, source.label, selection)
        rest = _resolved(rest, base_names, models.base_prefix(self.base))
        direct = {name: own for name, own in direct.items() if name not in rest}
        result = {now: value for name, value in rest.items() for now in self._places(name)}
        self._from_base = (self._from_base | result.keys()) - set(direct.values())
        self._from_adapter -= result.keys()
        result.update(rekeyed(values, direct))

        # A checkpoint without frozen weights still has a few of the base's own names: buffers, biases, ties.
        mostly_there = 2 * len(originals.intersection([*result, *source.unreadable])) > len(originals)
        self._has_base |= mostly_there or any(name in base_names and name not in in_file for name in rest)
        self._given.update(name for name in result if name in model.by_name or is_extra_state(name))
        if of_adapter := set(direct.values()).intersection(in_file.values()) - originals:
            self._has_adapter = True
            is_file = any(name != own for name, own in direct.items() if own in of_adapter)
            self._check_configs(source, is_file)
            copies = {one for now in base_names.values() for one in now[1:]}
            self._from_adapter |= (copies | originals if is_file else copies).intersection(direct.values())
        return result

    def _places(self, name: str) -> list[str]:
        """A base weight also goes into its `modules_to_save` copy, unless that holds what an adapter has learned."""
        original, *copies = self._base_names.get(name, [name])
        configs = peft_models.configs(self._model.module)

        def is_learned(own: str) -> bool:
            tensor = self._model.by_name.get(own)
            is_marked = tensor is not None and peft_models.FROM_ADAPTER in vars(tensor.tensor)
            was_loaded = any(configs[one].inference_mode and one in own.split(".") for one in self._adapters)
            return is_marked or was_loaded or own in self._from_adapter

        return [original, *(own for own in copies if not is_learned(own))]

    def _check_configs(self, source: Catalog[Tensor], is_file: bool) -> None:
        """Collective. Under the model's own names, a folder's config is the default adapter's, as PEFT saves it."""
        model, live = self._model, peft_models.configs(self._model.module)
        beside = peft_models.only(self._adapters) if is_file else "default" if len(live) > 1 else next(iter(live))
        saved = [(beside, *one) for one in adapter_configs.read(self._group, source.config_dirs).items()]
        saved += [(name, source.label, settings) for name, settings in source.adapter_configs.items()]
        for adapter, where, settings in saved:
            if adapter in live:
                brings_base = peft_models.weights_under(model, [adapter]) <= self._given - self._from_base
                adapter_configs.require_same_meaning(settings, where, live[adapter], adapter, brings_base)

    def _file_names(self, with_embeddings: bool) -> dict[str, str]:
        names: dict[str, str] = {}
        for adapter in self._adapters:
            names |= peft_models.file_names(self._model, adapter, with_embeddings)
        return names


def _resolved(values: dict[str, Any], model_names: Collection[str], base_prefix: str) -> dict[str, Any]:
    resolved = resolve_prefixes(values, model_names, base_prefix)
    return {resolved.get(name, name): value for name, value in values.items()}


def _written_out(state: dict[str, Any], tied_again: set[str]) -> dict[str, Any]:
    """The libraries read no aliases, so each name of a tie that they won't make again gets the data."""
    firsts: dict[int, str] = {}
    for name in state:
        if name not in tied_again:
            firsts.setdefault(id(state[name]), name)
    repeated = {name for name in state.keys() - tied_again if firsts[id(state[name])] != name}
    return {name: copy.copy(value) if name in repeated else value for name, value in state.items()}


class OutgoingView:
    """What an export shows of a model: a PEFT model's adapter or merged weights, and for a file, the stored names."""

    def __init__(
        self,
        model: LiveModel,
        executor: Executor,
        adapter: str | None,
        merge_lora: bool,
        form: Form = "model",
        renamed: bool = False,
        resumable: bool = False,
    ) -> None:
        if resumable and merge_lora:
            raise ValueError("Training can't go on from merged weights: leave out merge_lora or resumable.")
        self._model, self._executor, self._merge_lora, self._resumable = model, executor, merge_lora, resumable
        self._adapters = peft_models.chosen(model.module, adapter)
        self._base = peft_models.base_of(model.module)
        self._to_file = form != "model"
        self._is_folder, self._drops_aliases = form in ("folder", "checkpoint"), form == "checkpoint"
        # One file is for `load_state_dict`, and a save's `rename` is written in terms of the model's names.
        self._as_stored, self.untied = form == "checkpoint" or (form == "folder" and not renamed), False
        self._beyond: set[str] = set()
        self.adapter = peft_models.only(self._adapters) if self._to_file and self._adapters and not merge_lora else None
        """The adapter, if nothing else is shown."""
        self.stem = ADAPTER_STEM if self.adapter else DIFFUSERS_STEM if diffusers.is_diffusers(self._base) else None
        """Of the files in a folder, unless it is the format's own."""

    def state(self, state: dict[str, Any], dtype: str | None) -> dict[str, Any]:
        """Collective. From the model's state dict of sources, the one that filters apply to."""
        if self.adapter:
            return self._with_the_rest(self.adapter, state)
        if self._merge_lora:
            state = merging.merged_state(self._model, state, self._adapters, dtype, self._executor.everyone)
            self.untied = self._breaks_ties(state)
        return state

    def stored(self, state: dict[str, Any]) -> dict[str, Any]:
        """What the filters left, as it is written. Of a tie's names, the one that transformers keeps is first."""
        if self.adapter:
            self._beyond &= state.keys()
        if not self._to_file or self.adapter:
            return state
        never_saved, aliases = models.never_saved(self._base), models.tie_aliases(self._base, state)
        own = {name: value for name, value in state.items() if name not in never_saved}
        if self._is_folder and (models.is_transformers(self._base) or diffusers.is_diffusers(self._base)):
            tied_again = models.tied_again(self._base, own)
            own = _written_out(own, tied_again)
            own = {name: value for name, value in own.items() if not (self._drops_aliases and name in tied_again)}
        parts = [{name: own[name] for name in own if (name in aliases) is tied} for tied in (False, True)]
        if self._as_stored:
            parts = [part and conversions.revert(self._base, part, self._executor.everyone) for part in parts]
        return parts[0] | parts[1]

    def side_files(self, dtype: str | None) -> dict[str, bytes]:
        if self.adapter:
            return peft_models.side_files(self._model, self.adapter, self._beyond)
        return models.side_files(self._base, dtype, self.untied, self._model.is_quantized)

    def _with_the_rest(self, adapter: str, state: dict[str, Any]) -> dict[str, Any]:
        picked = peft_models.adapter_state(self._model, self._executor, state, adapter)
        written = set(map(id, picked.values()))
        rest = peft_models.beyond_adapter(self._model, adapter, self._resumable)
        beyond = {new: state[name] for name, new in rest.items() if name in state and id(state[name]) not in written}
        self._beyond = set(beyond)
        return beyond | picked

    def _breaks_ties(self, state: dict[str, Any]) -> bool:
        """An adapter on one side of a tie leaves two weights, which a config that ties them would make one again."""
        aliases = [name for name in models.tie_aliases(self._base, state) if isinstance(state.get(name), Tensor)]
        apart = [name for name in aliases if sum(value is state[name] for value in state.values()) == 1]
        if self._to_file and apart and (len(apart) < len(aliases) or self._base.config.is_encoder_decoder):
            raise UnsupportedError(
                f"The adapter changes only one side of the tie of {shorten(apart)}, and this model's "
                "config has no way to say so. Save the adapter without merge_lora."
            )
        return bool(apart)
