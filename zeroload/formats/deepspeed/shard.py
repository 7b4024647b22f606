"""What one model-parallel rank saved, as a state dict. Mostly there is just one, with the whole model.

A name takes its master if it has one, then its frozen fragments, then its twin's value if it is tied, and last what the
model file holds, unless that is a stage-3 placeholder. Nothing is read but the pickles and a few samples.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from zeroload.core.catalog import Catalog, Facts, Location, StoredTensor
from zeroload.core.dtypes import FLOATS, ITEMSIZE
from zeroload.core.errors import CheckpointError, shorten
from zeroload.formats import nested
from zeroload.formats.deepspeed import states
from zeroload.formats.deepspeed.experts import Experts
from zeroload.formats.deepspeed.flat import FlatGroup, Partition, Place
from zeroload.formats.deepspeed.masters import FlatMasters, Open, UniversalMasters
from zeroload.formats.deepspeed.states import lookup, scalar
from zeroload.formats.torch import torch_file
from zeroload.storage.base import File

# At stage 3 every rank has a model file, and only frozen parameters need more than the first. We always parse this
# many, to have the first vouched for; thousands would take a minute.
_MODEL_FILES_COMPARED = 8
SIGNS = ("dp_world_size", "ds_version", "global_steps")


class ModelShard:
    def __init__(
        self,
        own: states.ShardFiles,
        open: Open,
        open_raw: Callable[[Location], File],
        module: Catalog,
        experts: Experts | None,
        is_whole: bool,
    ) -> None:
        """`module` is the state dict that the model held: from the model file, and the experts' or layers' files."""
        self.files = own
        self.module = module
        self._open, self.open_raw, self._experts, self._is_whole = open, open_raw, experts, is_whole
        self._models: dict[int, torch_file.TorchFile] = {}
        self.model = self._model(0)
        """Its first rank's model file."""
        self._compare_models(sorted(own.models)[:_MODEL_FILES_COMPARED])

    @functools.cached_property
    def masters(self) -> FlatMasters | UniversalMasters:
        if self.files.is_universal:
            return UniversalMasters(self.files, self._open, self.model, self.module.tensors)
        # Swap files go by global rank, which a shard doesn't record.
        open_swapped = self.open_raw if self._is_whole else None
        return FlatMasters(self.files, self._open, self.model, self.module.tensors, self._experts, open_swapped)

    def catalog(self) -> Catalog:
        self._refuse_renamed_stage3()
        module = self.module
        label = self.files.folder if states.is_model_file(self.model.file.path.name) else self.model.file.path
        catalog = Catalog(str(label), extra_state=module.extra_state, facts=self._facts())
        catalog.versions = module.versions
        frozen, lost = self._frozen()
        whole = self.with_ties(frozen | self.masters.tensors)
        unhooked = {whole[name] for name in (*frozen, *self.masters.unhooked)}
        catalog.unhooked = {name for name, tensor in whole.items() if tensor in unhooked}
        placeholders = self._placeholders()
        for name, tensor in (module.tensors | whole).items():
            if name in whole or name not in placeholders:
                catalog.tensors[name] = tensor
            else:
                catalog.unreadable[name] = lost.get(name) or self._why_lost()
        for name in self.masters.shapeless:
            del catalog.tensors[name]
            catalog.unreadable[name] = "this release of DeepSpeed took it for an expert, and did not save its shape"
        for alias, name in self._shared().items():  # `exclude_frozen_parameters` removes only a tie's first name.
            if name not in module.tensors and name not in whole and alias in module.tensors:
                if alias in catalog.tensors:
                    catalog.tensors[name] = catalog.tensors[alias]
                else:
                    catalog.unreadable[name] = catalog.unreadable[alias]
        catalog.unreadable |= {name: why for name, why in module.unreadable.items() if name not in catalog.tensors}
        if clash := [name for name in catalog.extra_state if name in catalog.tensors or name in catalog.unreadable]:
            raise states.malformed(self.model.file, f"{shorten(clash)} is both a parameter and extra state")
        catalog.notes = self._notes()
        if self._excludes_frozen():
            catalog.incomplete = "it was saved with exclude_frozen_parameters=True, which drops even their names"
            catalog.notes.append(f"{label} has no frozen parameters: {catalog.incomplete}.")
        catalog.checks = [lambda: self._compare_models(sorted(self.files.models))]
        return catalog

    @property
    def model_files(self) -> int:
        return len(self.files.models)

    def model_trees(self) -> Iterator[dict[Any, Any]]:
        """What each rank's model file holds. Below stage 3, only rank 0 writes one."""
        return (self._model(rank).tree for rank in sorted(self.files.models))

    def recorded(self, key: str) -> Any:
        """From the model file. Before 0.19.3, a MoE model's release and config are only in the optimizer's."""
        if key in self.model.tree or not self._experts or not self.masters.ranks:
            return self.model.tree.get(key)
        return lookup(self.masters.ranks[0].tree, key)

    def with_ties(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Add the other names of each tensor. Neither sign of a tie is always there, so both are used."""
        module = self.module.tensors
        result = dict(tensors)
        for alias, name in self._shared().items():
            # Below stage 3 these are found by address, which empty tensors and views of another shape share too.
            if (
                alias in module
                and name in tensors
                and (self.files.is_stage3 or module[alias].shape == tensors[name].shape)
            ):
                result.setdefault(alias, tensors[name])
        for names in self.module.ties().values():  # The same view of the same storage, even for placeholders.
            known = {result[name] for name in names if name in result}
            if len(known) == 1:
                result.update(dict.fromkeys(names, known.pop()))
        return result

    def _model(self, rank: int) -> torch_file.TorchFile:
        if rank not in self._models:
            saved = self._models[rank] = self._open(self.files.models[rank])
            if not states.is_model_state(saved.tree):
                raise states.malformed(saved.file, "it has no module")
            if rank:  # There may be thousands, each with a placeholder for every parameter.
                for key in ("module", "param_shapes", "frozen_param_shapes", "buffer_names", "ds_config"):
                    saved.tree.pop(key, None)
        return self._models[rank]

    def _compare_models(self, ranks: list[int]) -> None:
        models = [self._model(rank) for rank in ranks]
        signs = [{key: saved.tree.get(key) for key in SIGNS} for saved in models]
        states.require_one_save([saved.file for saved in models], signs)

    def _refuse_renamed_stage3(self) -> None:
        tree, tensors = self.model.tree, self.module.tensors
        if self.files.is_stage3 or self.files.optimizers:
            return
        stage = scalar(lookup(tree, "ds_config", "zero_optimization", "stage"))
        trained = [
            name for group in states.shapes_of(self.model.file, tree.get("param_shapes") or {}) for name in group
        ]
        telling = [tensors[name] for name in trained if name in tensors] or tensors.values()
        if stage == 3 or (stage is None and states.is_mostly_placeholders(tree, telling)):
            raise CheckpointError(
                f"{self.model.file.path} is one rank's model file from ZeRO stage 3, which holds no trained weights. "
                "Pass the folder that save_checkpoint wrote, with every file under its own name."
            )

    def _shared(self) -> dict[str, str]:
        shared = self.model.tree.get("shared_params")
        pairs = shared.items() if isinstance(shared, dict) else ()
        return {alias: name for alias, name in pairs if isinstance(alias, str) and isinstance(name, str)}

    def _placeholders(self) -> set[str]:
        if not self.files.is_stage3:
            return set()
        module, listed = self.module.tensors, self.model.tree.get("buffer_names")
        names = listed if isinstance(listed, list) else ()
        buffers = {module[name] for name in names if isinstance(name, str) and name in module}
        rest = {
            name: tensor for name, tensor in module.items() if tensor not in buffers and not nested.is_extra_state(name)
        }
        shapes = states.placeholder_shapes(rest.values())
        return {name for name, tensor in rest.items() if tensor.shape in shapes}

    def _frozen(self) -> tuple[dict[str, StoredTensor], dict[str, str]]:
        """At stage 3, the frozen parameters joined from the ranks' fragments; and why any can't be."""
        saved = self.model.tree.get("frozen_param_shapes")
        if not self.files.is_stage3 or not saved:
            return {}, {}
        self._compare_models(sorted(self.files.models))
        tensors, lost = {}, {}
        for shapes in states.shapes_of(self.model.file, saved):
            for name, shape in shapes.items():
                if name in self.masters.tensors:
                    continue
                first = self._fragment(0, name)
                held = self.module.tensors.get(name, first).dtype
                if held in FLOATS and first.dtype not in FLOATS:
                    lost[name] = "it was saved as quantized codes without their scales"
                    continue
                offloaded = scalar(lookup(self.model.tree, "ds_config", "zero_optimization", "offload_param", "device"))
                if offloaded == "nvme" and first.numel * len(self.files.optimizers) < math.prod(shape):
                    lost[name] = "it is frozen and was on NVMe, from where DeepSpeed doesn't save it"
                    continue
                count = -(-math.prod(shape) // max(first.numel, 1)) or 1
                if count > len(self.files.models) or any(rank not in self.files.models for rank in range(count)):
                    # A damaged shape could ask for any number of files.
                    raise states.missing(
                        self.files.folder, states.absent_names(self.files.models, min(count, states.RANKS))
                    )
                parts = [Partition(rank, self._fragment(rank, name, first)) for rank in range(count)]
                if count * first.numel < math.prod(shape):
                    raise states.malformed(self.model.file, f"its fragment of {name} is empty")
                tensors[name] = FlatGroup(parts).tensor(Place(0, 0, shape))
        return tensors, lost

    def _fragment(self, rank: int, name: str, like: StoredTensor | None = None) -> StoredTensor:
        saved = self._model(rank)
        fragment = lookup(saved.tree, "frozen_param_fragments", name)
        if not isinstance(fragment, StoredTensor):
            raise states.malformed(saved.file, f"it has no fragment of the frozen parameter {name}")
        if like and (fragment.numel, fragment.dtype) != (like.numel, like.dtype):
            raise states.malformed(saved.file, f"its fragment of {name} is not like rank 0's")
        return fragment

    def _why_lost(self) -> str:
        if not self.files.optimizers and not self.files.is_universal:
            return "at stage 3 only the optimizer files hold it, and they are missing"
        if not self.masters.tensors:
            return "this release of DeepSpeed did not record which master is which"
        if strangers := [name for name in self.masters.tensors if name not in self.module.tensors]:
            return f"the model's state_dict() renames it, and the masters have other names, such as {strangers[0]}"
        if self._excludes_frozen():
            return "it is frozen, and was left out by exclude_frozen_parameters=True"
        if "frozen_param_shapes" not in self.model.tree:
            return "it was not trained, and before 0.9.1 DeepSpeed's stage 3 did not save such parameters"
        return "it was neither frozen nor given to the optimizer, and stage 3 doesn't save such parameters"

    def _excludes_frozen(self) -> bool:
        return self.model.tree.get("frozen_param_shapes", ()) is None and self._stage() in (2, 3)

    def _stage(self) -> int | str:
        if self.files.is_stage3:
            return 3
        tree, ranks = self.model.tree, self.masters.ranks
        stated = scalar(lookup(tree, "ds_config", "zero_optimization", "stage"))
        if stated in (0, 1, 2):
            return int(stated)
        if ranks and (stated := scalar(ranks[0].state.get("zero_stage"))) in (1, 2):
            return states.stage(int(stated), tree.get("ds_version"))
        is_default = stated is None and isinstance(tree.get("ds_config"), dict) and bool(ranks)
        return 0 if is_default or (ranks and not self.files.optimizers) else "0, 1 or 2"

    def _facts(self) -> Facts:
        return Facts(
            format="DeepSpeed (universal)" if self.files.is_universal else "DeepSpeed",
            writer="DeepSpeed",
            release=scalar(self.recorded("ds_version")) or "not recorded",
            stage=self._stage(),
            ranks=scalar(self.model.tree["dp_world_size"]),
            step=scalar(self.model.tree.get("global_steps")),
            masters=len(set(self.masters.tensors.values())),
        )

    def _notes(self) -> list[str]:
        tag, notes = self.files, list(self.masters.notes)
        rounded = {tensor.dtype for tensor in self.module.tensors.values() if tensor.dtype in FLOATS}
        rounded = {dtype for dtype in rounded if ITEMSIZE[dtype] == 2}
        if not self.masters.tensors and not notes and not tag.is_stage3 and rounded:
            notes.append(
                f"There are no optimizer files or masters with {self.model.file.path}, "
                f"so these are the 16-bit ({shorten(sorted(rounded))}) weights."
            )
        if tag.is_stage3 and (absent := states.absent_names(tag.models, len(tag.optimizers))):
            notes.append(f"{tag.folder} lacks {shorten(absent)}. No weight needs them, but DeepSpeed would.")
        return notes
