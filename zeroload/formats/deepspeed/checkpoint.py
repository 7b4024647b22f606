"""One tag of a DeepSpeed checkpoint as the state dict of the unsplit model.

Each model-parallel rank saved a shard, which is read like a checkpoint of its own. The layout's plan then joins them.
"""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

from zeroload.core import limits
from zeroload.core.catalog import Catalog, Location, StoredTensor
from zeroload.core.dtypes import FLOATS
from zeroload.formats import nested
from zeroload.formats.base import FolderFormat
from zeroload.formats.deepspeed import autotp, experts, flat, joining, pipeline, states
from zeroload.formats.deepspeed.experts import Experts, has_experts
from zeroload.formats.deepspeed.joining import Recipes
from zeroload.formats.deepspeed.shard import SIGNS, ModelShard
from zeroload.formats.deepspeed.states import lookup, scalar
from zeroload.formats.deepspeed.training import training_of
from zeroload.formats.rounding import refined
from zeroload.formats.torch import torch_file
from zeroload.formats.torch.torch_file import TorchFile
from zeroload.formats.views import View
from zeroload.storage.base import File, SourceError
from zeroload.storage.fs import Files, list_folder


class ZeroCheckpoint:
    def __init__(self, opened: Files, tag: states.TagFiles, parsed: TorchFile | None = None) -> None:
        """`parsed` is one of the tag's files, if the caller has it already."""
        self._opened, self._tag = opened, tag
        self._parsed = {parsed.file.path: states.without_wrappers(parsed)} if parsed else {}
        first = self._model(tag.shard(0))
        count = first.tree["mp_world_size"]
        if not limits.is_count(count) or not count:
            raise states.malformed(first.file, "it doesn't say how many model-parallel ranks there were")
        self._is_pipeline = first.tree["module"] is None
        self.layout = self._layout(first, count)
        """None for ZeRO alone."""
        shards = [tag.as_one_shard()] if count == 1 else [tag.shard(number) for number in range(count)]
        states.require_optimizers_alike(shards)
        models = [self._model(shard) for shard in shards]
        signs = [{key: model.tree.get(key) for key in (*SIGNS, "mp_world_size")} for model in models]
        states.require_one_save([model.file for model in models], signs)

        self._experts = Experts(tag, self._open, first) if has_experts(first.tree) else None
        layers = self._flatten(first, pipeline.read_layers(tag, self._open)) if self._is_pipeline else None
        self.shards = [
            ModelShard(
                shard, self._open, opened.open, layers or self._module(model), self._experts, is_whole=count == 1
            )
            for shard, model in zip(shards, models, strict=True)
        ]
        self.model = first
        """The first model file. Its `tree` has the counters, the scheduler and `client_state` at the top level."""
        self._notes: list[str] = []

    def _layout(self, model: TorchFile, shards: int) -> str | None:
        """Its name. Raises if we can't read it."""
        tree, folder = model.tree, self._tag.folder
        if (has_experts(tree) or self._tag.experts) and (shards > 1 or self._is_pipeline):
            raise states.unsupported(folder, states.SLICED_EXPERTS)
        layout = None
        if has_experts(tree):
            layout = "AutoEP" if tree.get("ds_autoep_layers") else "deepspeed.moe"
        elif self._is_pipeline:
            if scalar(lookup(tree, "checkpoint_parallel_dimensions", "tp_degree")) not in (None, 1):
                raise states.unsupported(folder, states.SLICED_PIPELINE)
            layout = "pipeline"
        elif shards > 1:
            autotp.require_record(model)
            layout = "AutoTP"
        if layout and self._tag.shard(0).is_universal:
            raise states.unsupported(folder, f"the {layout} layout in the universal format")
        return layout

    @functools.cached_property
    def _held(self) -> list[Catalog]:
        return [shard.catalog() for shard in self.shards]

    @functools.cached_property
    def _pipeline(self) -> pipeline.Pipeline:
        return pipeline.Pipeline(self._tag, self.shards)

    @functools.cached_property
    def plan(self) -> Recipes:
        if self._is_pipeline:
            return self._pipeline.plan(self._notes)
        plan, first = self._plan(self._held), self.shards[0]
        if not self._experts:
            optimizers = [shard.masters.ranks[0] for shard in self.shards if shard.files.optimizers]
            if optimizers:
                signs = [{"step": optimizer.signs()["step"]} for optimizer in optimizers]
                states.require_one_save([optimizer.file for optimizer in optimizers], signs)
        elif first.model.tree.get("shared_params") is None:
            copies = flat.copies(first.module.tensors, first.with_ties(first.masters.tensors))
            plan |= {alias: plan[name] for alias, name in copies.items() if alias in plan and name in plan}
        return plan

    def _plan(self, held: Sequence[Catalog]) -> Recipes:
        if self._experts and self._experts.stacked_layers:
            return experts.plan(self.model, self._experts.stacked_layers, held[0], self._notes)
        return autotp.plan(self.model, held) if self.layout == "AutoTP" else joining.as_they_are(held[0])

    def catalog(self, key: str | None) -> Catalog:
        if key is None:
            catalog = self._whole()
            catalog.training = lambda: training_of(self.shards, self.plan if self.layout else None)
        elif key == "module" and self.layout:  # The model file's own is only a part of the model.
            catalog = dataclasses.replace(self._rounded(), facts=self.model.facts)
        else:
            catalog = self.model.catalog(key)
        if states.is_model_file((path := self.model.file.path).name):
            catalog.config_dirs = [path.parent / os.pardir, path.parent]
        return catalog

    def _whole(self) -> Catalog:
        catalog = self._held[0]
        if self.layout:
            catalog = joining.catalog(self.plan, self._held, [shard.module.tensors for shard in self.shards])
            catalog.notes += self._notes
            masters = joining.tensors(self.plan, [shard.masters.tensors for shard in self.shards])
            ranks = catalog.facts.ranks
            ranks = ranks * len(self.shards) if type(ranks) is int else ranks
            catalog.facts = catalog.facts._replace(layout=self.layout, ranks=ranks, masters=len(set(masters.values())))
        if self._is_pipeline:
            self._pipeline.check_unnamed(catalog)
        return dataclasses.replace(catalog, tensors=self._refined(catalog), checks=[*catalog.checks, self._check])

    def _refined(self, catalog: Catalog) -> dict[str, StoredTensor]:
        """Below stage 3 the model file has the weights, which may have been set without their masters."""
        if self.shards[0].files.is_stage3:
            return catalog.tensors
        modules = [shard.module.tensors for shard in self.shards]
        weights = joining.tensors(self.plan, modules) if self.layout else modules[0]
        tensors: dict[str, StoredTensor] = {}
        for master, names in catalog.ties().items():
            weight = next((weights[name] for name in names if name in weights), master)
            is_pair = weight is not master and weight.shape == master.shape and {weight.dtype, master.dtype} <= FLOATS
            # An own storage may hold what a state-dict hook made, where the master is the parameter's own value.
            is_view = isinstance(weight, View) and weight.storage.nbytes > weight.nbytes and not weight.strides
            may_be_hooked = not is_view and master.dtype in ("float32", "float64") and names[0] in catalog.unhooked
            tensors |= dict.fromkeys(names, refined(weight, master, may_be_hooked) if is_pair else master)
        return {name: tensors[name] for name in catalog.tensors}

    def _rounded(self) -> Catalog:
        """The weights that the model held, without the masters."""
        modules = [shard.module for shard in self.shards]
        if self.shards[0].files.is_stage3:
            return modules[0]
        catalog = joining.catalog(self._plan(modules), modules, ())
        if self._is_pipeline:
            self._pipeline  # noqa: B018  # It finds missing layers.
        catalog.notes += self._notes
        catalog.checks.append(self._check)
        return catalog

    def _open(self, path: Location) -> TorchFile:
        if path not in self._parsed:
            self._parsed[path] = states.parse(self._opened.open(path))
        return self._parsed[path]

    def _model(self, shard: states.ShardFiles) -> TorchFile:
        saved = self._open(shard.models[0])
        if not states.is_model_state(saved.tree):
            raise states.malformed(saved.file, "it has no module")
        return saved

    def _module(self, model: TorchFile) -> Catalog:
        state = model.tree["module"]
        if not isinstance(state, dict):
            raise states.malformed(model.file, "its module is not a state dict")
        module = self._flatten(model, state | self._experts.state if self._experts else state)
        if self._experts:
            module.versions = self._flatten(model, state).versions
        return module

    @staticmethod
    def _flatten(model: TorchFile, state: dict[Any, Any]) -> Catalog:
        return nested.flatten(str(model.file.path), state, torch_file.as_stored)

    def _check(self) -> None:
        for check in [check for saved in self._parsed.values() for check in saved.checks]:
            check()


def read(opened: Files, folder: Location, names: set[str], key: str | None) -> Catalog:
    return ZeroCheckpoint(opened, states.classify(folder, names)).catalog(key)


def read_file(opened: Files, file: File) -> Catalog:
    """Any `torch.save` file. A model file of DeepSpeed's stands for its whole tag, unless it was renamed."""
    saved, path = torch_file.parse(file), file.path
    if not states.is_model_state(saved.tree):
        if states.is_optimizer_file(path.name):
            raise SourceError(f"{path} holds only one rank's part of the optimizer. Pass its folder.")
        return saved.catalog()
    if states.is_model_file(path.name):
        tag = states.classify(path.parent, list_folder(path.parent))
    else:
        tag = states.TagFiles(path.parent, {0: states.ShardFiles(path.parent, {0: path})})
    return ZeroCheckpoint(opened, tag, saved).catalog(None)


FORMAT = FolderFormat(states.is_tag, read)
