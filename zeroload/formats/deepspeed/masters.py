"""The optimizer's side of a checkpoint: its masters and moments, by parameter name.

Every rank's file is parsed at once, since a truncated or foreign one must be found before anything is loaded. That
reads a few kilobytes of each.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zeroload.core import limits
from zeroload.core.catalog import Location, StoredTensor
from zeroload.core.dtypes import ITEMSIZE
from zeroload.core.errors import CheckpointError, shorten
from zeroload.core.names import without_inner_wrappers
from zeroload.core.runs import Run
from zeroload.formats import rounding
from zeroload.formats.deepspeed import experts, flat, states
from zeroload.formats.deepspeed.flat import FlatGroup, Place, Shapes
from zeroload.formats.deepspeed.states import OptimizerState, Sharers, lookup
from zeroload.formats.torch.torch_file import Labelled, TorchFile
from zeroload.formats.views import Storage, View
from zeroload.storage.base import File, stays_inside
from zeroload.storage.fs import exists, list_folder

Open = Callable[[Location], TorchFile]
_ROUNDED_ONLY = ' For the weights in the model file alone, without the masters, pass key="module".'
# Enough to pair the unnamed masters of 30,000 parameters.
_PAIRING_WORK = 20_000_000
# A file is padded to 1 KiB for each thread that writes it.
_PADDING_BYTES = 256 << 10


class FlatMasters:
    """Masters in flat groups: in a file for each rank, or at stage 0 in the model file."""

    def __init__(
        self,
        tag: states.ShardFiles,
        open: Open,
        model: TorchFile,
        module: Mapping[str, StoredTensor],
        moe: experts.Experts | None,
        open_swapped: Callable[[Location], File] | None,
    ) -> None:
        self._tag, self._model, self._moe = tag, model, moe
        self.notes: list[str] = []
        self.ranks: list[OptimizerState] = []
        if tag.optimizers:
            self._open_ranks(open)
        elif moe:
            self._open_expert_ranks(open, moe.optimizers)
        elif isinstance(state := model.tree.get("optimizer"), dict):
            self.ranks.append(OptimizerState(model, state))
        self.holders: list[Sharers] = []
        """Of each buffer that a place's `group` counts."""
        self.places: dict[str, Place] = {}
        """By the names in the model's state dict, where those are known."""
        self.parameter_places: dict[str, Place] = {}
        """By the parameters' own names, where those were saved. The two differ under state-dict hooks."""
        self.tensors: dict[str, StoredTensor] = {}
        self.shapeless: list[str] = []
        """Names whose masters are there, but only flat."""
        self._swapped = self._swap_files(open_swapped)
        if self.ranks and self.ranks[0].masters_key:
            *guesses, last = experts.orders(self.ranks) if moe else [False]
            if not any(self._fits(module, order) for order in guesses):
                self._place(module, last)
        self.unhooked = {name for name, place in self.parameter_places.items() if self.places.get(name) == place}

    def moments(self, key: str) -> dict[str, StoredTensor]:
        """One of the optimizer's per-element tensors, such as `exp_avg`, for each name that has a master."""
        if not self.places:
            return {}
        groups = self._join(lambda rank: rank.moments(key))
        for group, masters in zip(groups, self._groups, strict=True):
            # A moment keeps the padding that its master may have lost.
            if group.numel < masters.numel or len(group.parts) != len(masters.parts):
                raise states.malformed(self.ranks[0].file, f"its {key} doesn't have an element for each weight")
        return flat.named(self.parameter_places or self.places, groups)

    def _fits(self, module: Mapping[str, StoredTensor], consecutive: bool) -> bool:
        try:
            self._place(module, consecutive)
        except CheckpointError:
            return False
        return bool(self._tag.optimizers) or not self.notes

    def _place(self, module: Mapping[str, StoredTensor], consecutive: bool) -> None:
        everyone = [Sharers(group, range(len(self.ranks))) for group in range(len(self.ranks[0].masters()))]
        self.holders = experts.sharers(self.ranks, consecutive) if self._moe else everyone
        self.notes = []
        groups = self._groups = self._join(OptimizerState.masters)
        if self._tag.is_stage3:
            self.places = self.parameter_places = self._with_experts(self._place_shares(groups[: len(everyone)]))
        else:
            self.places = self._place_in_joined(groups, module)
        self.tensors = flat.named(self.places, groups)

    def _join(self, pick: Callable[[OptimizerState], list[Any]]) -> list[FlatGroup]:
        picked = list(map(pick, self.ranks))
        if swapped := self._swapped:
            picked = [swapped.filled(rank, self.ranks[rank].file, own) for rank, own in enumerate(picked)]
        return states.join(self.ranks, picked, self.holders)

    def _with_experts(self, places: dict[str, Place]) -> dict[str, Place]:
        """From the places in the first rank's groups, those in every buffer, with experts numbered globally."""
        if not self._moe:
            return places
        buffers = defaultdict(list)
        for index, holder in enumerate(self.holders):
            buffers[holder.group].append(index)
            if self._groups[index].starts != self._groups[holder.group].starts:
                raise self._mismatch("the ranks' experts differ in size")
        return {
            number: own
            for name, place in places.items()
            for index in buffers[place.group]
            for number, own in self._moe.renumbered(name, place._replace(group=index), self.holders[index])
        }

    def _swap_files(self, open: Callable[[Location], File] | None) -> SwapFiles | None:
        if not self._tag.is_stage3 or not any(type(one) is Labelled for r in self.ranks for one in r.masters()):
            return None
        if not open or self._moe:
            raise states.unsupported(self._tag.folder, "a model-parallel run with its optimizer on NVMe")
        shapes = states.shapes_of(self._model.file, self._model.tree.get("param_shapes"))
        return SwapFiles(self._tag.folder, open, shapes, len(self.ranks))

    def _open_ranks(self, open: Open) -> None:
        tag = self._tag
        for _, path in sorted(tag.optimizers.items()):
            saved = open(path)
            self.ranks.append(OptimizerState(saved, lookup(saved.tree, "optimizer_state_dict")))
        states.require_one_save([rank.file for rank in self.ranks], [rank.signs() for rank in self.ranks])
        count, counts = self.ranks[0].rank_count(), self.ranks[0].state["partition_count"]
        if self._moe and limits.is_count(world := self._model.tree["dp_world_size"]):
            count = max(count, min(world, states.RANKS))  # Perhaps only experts were trained.
        elif isinstance(counts, list) and min(counts) != count:
            raise states.malformed(
                self.ranks[0].file, "its groups have different numbers of ranks, as only experts' do"
            )
        if absent := states.absent_names(tag.optimizers, count):
            raise states.missing(tag.folder, absent, "" if tag.is_stage3 else _ROUNDED_ONLY)
        if extra := [path.name for rank, path in sorted(tag.optimizers.items()) if rank >= count]:
            raise CheckpointError(f"{count} ranks saved {tag.folder}, so {shorten(extra)} can't belong. Remove them.")
        if tag.is_stage3 != (self.ranks[0].masters_key == "fp32_flat_groups"):
            raise self._mismatch("they are from different ZeRO stages")

    def _open_expert_ranks(self, open: Open, paths: Mapping[int, Location]) -> None:
        """At stage 0, one rank for each set of experts saves its whole optimizer."""
        saved = [open(path) for _, path in sorted(paths.items())]
        if all(isinstance(lookup(one.tree, "optimizer"), dict) for one in saved):
            self.ranks = [OptimizerState(one, one.tree["optimizer"]) for one in saved]
        sizes = experts.stated_sizes(self.ranks[0]) if self.ranks and self.ranks[0].masters_key else {}
        if sizes and (absent := states.absent_names(paths, max(sizes.values()))):
            raise states.missing(self._tag.folder, absent, _ROUNDED_ONLY)

    def _place_shares(self, groups: list[FlatGroup]) -> dict[str, Place]:
        shapes = states.param_shapes(self._model.tree, self.ranks[0].tree)
        places = flat.place_shares(states.shapes_of(self._model.file, shapes), groups) if shapes else None
        if shapes and states.shapes_follow_the_optimizer(shapes, self._model.tree.get("ds_version")):
            if places is None and not all(group.numel for group in groups):
                raise states.unsupported(self._tag.folder, "a run with its optimizer on NVMe, from before 0.13")
            if places is None and self._model.tree["mp_world_size"] != 1:
                layout = "stage 3 with tensor parallelism on a model built under zero.Init, or files of several runs"
                raise states.unsupported(self._tag.folder, layout)
            if places is None:
                raise self._mismatch("the parameters' sizes don't add up to the masters'")
            return places
        if places is None or len(groups) > 1:
            self.notes.append("This release of DeepSpeed did not record which master belongs to which parameter.")
            return {}
        self.notes.append(
            "This release of DeepSpeed did not record the order of the masters. They were read in the model's order, "
            "which is right if the optimizer was given model.parameters()."
        )
        return places

    def _place_in_joined(self, groups: list[FlatGroup], module: Mapping[str, StoredTensor]) -> dict[str, Place]:
        shapes = states.param_shapes(self._model.tree, self.ranks[0].tree)
        places: dict[str, Place] = {}
        is_cloned = self._moe or self._model.tree["module"] is None  # So its storages say nothing of the groups.
        if is_cloned and self._tag.optimizers and not shapes:
            shapes = experts.shapes_by_fragments(self.ranks, self.holders, module)
            self.shapeless = [name for group in shapes for name in group if self._moe and name not in module]
        if self._tag.optimizers and states.shapes_give_offsets(shapes):
            own = groups[: len(self.ranks[0].masters())]
            places = self._with_experts(self._place_by_shapes(states.shapes_of(self._model.file, shapes), own))
            self.parameter_places = places
            if odd := [name for name in places if name in module and module[name].shape != places[name].shape]:
                raise states.malformed(self._model.file, f"it gives two shapes for {shorten(odd)}")
        if not places or not (is_cloned or all(name in module for name in places)):
            # No names were saved, or a state-dict hook gave the module's tensors other names than the parameters'.
            work = limits.Budget(_PAIRING_WORK, lambda: states.malformed(self._model.file, "it has too many groups"))
            found = flat.place_by_storage(module, groups, work, ties_are_cloned=bool(self._moe))
            starts = {place[:2] for place in found.values()}
            places = found | {
                name: place for name, place in places.items() if name in module or place[:2] not in starts
            }

        placed = {place.group for place in places.values()}
        unplaced = sum(group.numel for index, group in enumerate(groups) if index not in placed)
        if not self._tag.optimizers:
            if unplaced:
                self.notes.append(
                    f"{unplaced:,} master values were saved without names, and match no one tensor. "
                    "The tensors that they belong to are as the model held them, in its training dtype."
                )
            return places
        foreign = flat.foreign_ranks(module, places, groups)
        if moe := self._moe:  # On their own too, or the other weights would outvote them.
            of_experts = {name: place for name, place in places.items() if moe.is_expert(name)}
            foreign = sorted({*foreign, *flat.foreign_ranks(module, of_experts, groups)})
        if unplaced or len(foreign) == len(self.ranks):
            raise self._mismatch("the masters don't round to its weights")
        if foreign:
            raise CheckpointError(
                f"{self._tag.folder} mixes files from different steps or runs: the masters in "
                f"{shorten(self.ranks[rank].file.path.name for rank in foreign)} don't round to the weights in "
                f"{self._model.file.path.name}. Keep one save's files there, or use another tag.{_ROUNDED_ONLY}"
            )
        return places

    def _place_by_shapes(self, shapes: list[flat.Shapes], groups: list[FlatGroup]) -> dict[str, Place]:
        saved = self.ranks[0].state.get("param_alignment_paddings")
        gaps = [lookup(saved, index) if saved else [0] * len(names) for index, names in enumerate(shapes)]
        for own, names in zip(gaps, shapes, strict=True):
            if not isinstance(own, list) or len(own) != len(names) or not all(map(limits.is_count, own)):
                raise self._mismatch("they have different numbers of parameters")
        places = flat.place_consecutively(shapes, gaps, groups)
        if places is None:
            raise self._mismatch("the parameters' sizes don't add up to the masters'")
        return places

    def _mismatch(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"{self._model.file.path} doesn't fit {shorten(rank.file.path.name for rank in self.ranks)}: {cause}. "
            "Some are from another step or run, or weights were set without their masters. Use another tag."
            + ("" if self._tag.is_stage3 else _ROUNDED_ONLY)
        )


class UniversalMasters:
    """What `ds_to_universal` wrote: a file for each parameter's master, and for each of its moments."""

    def __init__(
        self, tag: states.ShardFiles, open: Open, model: TorchFile, module: Mapping[str, StoredTensor]
    ) -> None:
        if not model.tree.get("param_shapes"):
            raise states.unsupported(tag.folder, "a run that did not record its parameters' shapes")
        self.folder = tag.folder / "zero"
        self.open = open
        self._folders = {without_inner_wrappers(name): name for name in list_folder(self.folder)}
        # Only these: for the other names, the converter writes casts of the model file's tensors.
        self.groups = states.shapes_of(model.file, model.tree["param_shapes"])
        self._shapes = {name: shape for group in self.groups for name, shape in group.items()}
        if outside := [name for name in self._shapes if not stays_inside(name)]:
            raise states.malformed(model.file, f"{shorten(map(repr, outside))} can't be the name of a folder in it")
        self.notes: list[str] = []
        self.ranks: list[OptimizerState] = []
        self.tensors = self.moments("fp32")
        self.unhooked = set(self.tensors)
        self.shapeless: list[str] = []
        if not tag.is_stage3:
            votes = [
                rounding.agree(master, module[name], Run(0, master.numel))
                for name, master in self.tensors.items()
                if name in module and module[name].shape == master.shape
                if {master.dtype, module[name].dtype} <= rounding.DTYPES
            ]
            if 2 * sum(votes) < len(votes):
                raise states.malformed(model.file, f"the masters in {self.folder} don't round to its weights")

    def folder_of(self, name: str) -> Location:
        return self.folder / self._folders.get(name, name)

    def moments(self, key: str) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for name, shape in self._shapes.items():
            saved = self.open(self.folder_of(name) / f"{key}.pt")
            tensor = saved.tree.get("param") if isinstance(saved.tree, dict) else saved.tree
            if not isinstance(tensor, View) or tensor.shape not in (shape, (math.prod(shape),)):
                raise states.malformed(saved.file, f"it doesn't hold a tensor of shape {list(shape)}")
            tensors[name] = FlatGroup([flat.Partition(0, tensor)]).tensor(Place(0, 0, shape))
        return tensors


class SwapFiles:
    def __init__(
        self, folder: Location, open: Callable[[Location], File], shapes: Sequence[Shapes], ranks: int
    ) -> None:
        """`shapes` lists the parameters of each flat group."""
        self._folder, self._open = folder, open
        self._numels = [sum(-(-math.prod(shape) // ranks) for shape in group.values()) for group in shapes]

    def filled(self, rank: int, saved: File, groups: list[Any]) -> list[Any]:
        """`groups`, with each that was swapped out read from its file."""
        if len(groups) != len(self._numels):
            raise states.malformed(saved, "it doesn't have one flat group for each list of parameters")
        return [
            self._read(rank, saved, group, numel) if isinstance(group, Labelled) and numel else group
            for group, numel in zip(groups, self._numels, strict=True)
        ]

    def _read(self, rank: int, saved: File, empty: Labelled, numel: int) -> View:
        name = f"{states.SWAP_FOLDER}/rank{rank:02}/{empty.label}.tensor.swp"
        if not stays_inside(name):
            raise states.malformed(saved, f"{name!r} can't be the name of a file beside it")
        if not exists(self._folder / name):
            advice = " Releases that keep no folder there for each rank let the ranks overwrite each other's files."
            raise states.missing(self._folder, [name], advice)
        file, nbytes = self._open(self._folder / name), numel * ITEMSIZE[empty.dtype]
        if not nbytes <= file.size <= nbytes + _PADDING_BYTES:
            raise CheckpointError(
                f"{file.path} has {file.size:,} bytes, and should hold {numel:,} {empty.dtype} values. It is truncated "
                "or from another run: copy it again, or use another tag."
            )
        return View(Storage(file, 0, nbytes), (numel,), empty.dtype)
