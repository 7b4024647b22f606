"""Expert parallelism, by `deepspeed.moe` or AutoEP: each expert under its global number.

Below stage 3 each expert has a file, which numbers it globally. But the optimizer knows only a rank's own experts,
from 0, and a flat group of them is shared by only the ranks that hold those experts. AutoEP stacks a rank's experts in
one parameter, which we cut into one name for each, as its own files do.

AutoEP replaces each MoE block with one that has `router` and `experts.w1`, `w2` and `w3`, and saves nothing of the
block that was there. But its presets all describe one layout, that of transformers 5, and the config names the preset.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from zeroload.core import limits
from zeroload.core.catalog import Catalog, Location, StoredTensor
from zeroload.formats.deepspeed import joining, states
from zeroload.formats.deepspeed.flat import Place, Shapes
from zeroload.formats.deepspeed.joining import Recipe, Recipes, Tile
from zeroload.formats.deepspeed.states import OptimizerState, Sharers, lookup, scalar
from zeroload.formats.torch.torch_file import TorchFile

_NUMBERED = re.compile(r"((?:.*\.)?deepspeed_moe\.experts\.deepspeed_experts)\.(\d{1,7})(\..*)", re.ASCII | re.DOTALL)
STACKED = ("w1", "w2", "w3")
# transformers' families that fuse their experts so, each with AutoEP's preset and its name for its shared experts.
FAMILIES = {
    "mixtral": ("mixtral", ""),
    "qwen2_moe": ("qwen3_moe", "shared_expert"),
    "qwen3_moe": ("qwen3_moe", ""),
    "qwen3_5_moe": ("qwen3_5_moe", "shared_expert"),
    "deepseek_v2": ("deepseek_v2", "shared_experts"),
    "deepseek_v3": ("deepseek_v3", "shared_experts"),
    "minimax_m3_vl": ("minimax_m3", "shared_experts"),
}
# Each of these options describes a block that no preset does.
_OVERRIDES = (
    *("router_pattern", "expert_pattern", "expert_w1", "expert_w2", "expert_w3"),
    *("shared_experts_pattern", "shared_experts_gate_pattern"),
)
_OWN_CHILDREN = ("router", "experts", "shared_experts", "shared_experts_gate")


def has_experts(model: Mapping[str, Any]) -> bool:
    """By the model file alone, since the other files may not have been copied."""
    names = model["module"] if isinstance(model["module"], dict) else ()
    return bool(model.get("ds_autoep_layers")) or any("deepspeed_moe.gate." in n for n in names if type(n) is str)


class Experts:
    def __init__(self, tag: states.TagFiles, open: Callable[[Location], TorchFile], model: TorchFile) -> None:
        self._model = model
        self.optimizers = tag.expert_optimizers
        self.stacked_layers = _autoep_layers(model)
        """AutoEP's, each with its number of experts."""
        self._stacked = {
            f"{layer}experts.{name}": count for layer, count in self.stacked_layers.items() for name in STACKED
        }
        self._counts: dict[str, int] = {}
        self.state: dict[str, Any] = {}
        """What the experts' files hold."""
        if not tag.shard(0).is_stage3:
            self._read(tag, open)

    def _read(self, tag: states.TagFiles, open: Callable[[Location], TorchFile]) -> None:
        counts = self._model.tree.get("num_experts")
        if type(counts) is not list or not all(map(limits.is_count, counts)) or sum(counts) > limits.TENSORS:
            raise states.malformed(self._model.file, "it doesn't say how many experts there are")
        wanted = [(layer, number) for layer, count in enumerate(counts) for number in range(count)]
        if absent := [key for key in wanted if key not in tag.experts]:
            names = [f"layer_{layer}_expert_{number}_mp_rank_00_model_states.pt" for layer, number in absent]
            raise states.missing(tag.folder, names)
        for layer, number in wanted:
            saved = open(tag.experts[layer, number])
            if not isinstance(saved.tree, dict) or not saved.tree:
                raise states.malformed(saved.file, "it is not a state dict")
            for key, value in saved.tree.items():
                name = str(key).removeprefix(".")  # If the layer is the whole model.
                if match := _NUMBERED.fullmatch(name):
                    self._counts[match[1]] = counts[layer]
                if (match[2] if match else name.rpartition(".")[2]) != str(number) or name in self.state:
                    raise states.malformed(saved.file, f"{name} is not of expert {number} of MoE layer {layer}")
                self.state[name] = value

    def is_expert(self, name: str) -> bool:
        """For a name under a global number."""
        return name in self.state or name.rpartition(".")[0] in self._stacked

    def renumbered(self, name: str, place: Place, holder: Sharers) -> Iterator[tuple[str, Place]]:
        """The global names of what `holder` calls `name`."""
        if (match := _NUMBERED.fullmatch(name)) and match[1] in self._counts:
            each, rest = divmod(self._counts[match[1]], holder.expert_ranks)
            if not rest and int(match[2]) < each:
                yield f"{match[1]}.{holder.expert_rank * each + int(match[2])}{match[3]}", place
                return
        elif name in self._stacked:
            if len(place.shape) == 3 and place.shape[0] * holder.expert_ranks == self._stacked[name]:
                each, shape = place.shape[0], place.shape[1:]
                for local in range(each):
                    own = place.narrowed(local * math.prod(shape), shape)
                    yield f"{name}.{holder.expert_rank * each + local}", own
                return
        elif holder.expert_ranks == 1:
            yield name, place
            return
        raise states.malformed(self._model.file, f"{name} can't be spread over {holder.expert_ranks} ranks of experts")


def _autoep_layers(model: TorchFile) -> dict[str, int]:
    listed, layers = model.tree.get("ds_autoep_layers") or [], {}
    for layer in listed if isinstance(listed, list) else [None]:
        path, count = lookup(layer, "module_path"), lookup(layer, "num_experts")
        if type(path) is not str or not limits.is_count(count) or not 0 < count * len(listed) <= limits.TENSORS:
            raise states.malformed(model.file, "its record of AutoEP's layers is not sound")
        holders = lookup(layer, "expert_placement", "ranks")
        lists = [lookup(holder, "experts") for holder in holders] if isinstance(holders, list) else []
        numbers = [number for own in lists for number in (own if isinstance(own, list) else [None])]
        if lists and numbers != list(range(count)):
            raise states.unsupported(model.file.path.parent, "AutoEP with experts that are not placed in order")
        layers[f"{path}." if path else ""] = count
    return layers


def orders(ranks: Sequence[OptimizerState]) -> list[bool]:
    """Whether consecutive ranks hold the same experts. If only the config's path was saved, it may be either."""
    config = lookup(ranks[0].tree, "ds_config")
    return [bool(config.get("use_data_before_expert_parallelism"))] if isinstance(config, dict) else [False, True]


def sharers(ranks: Sequence[OptimizerState], consecutive: bool) -> list[Sharers]:
    """Who shares each flat group, with the groups of the first rank first."""
    first, world, found = ranks[0], len(ranks), []
    for group, count in enumerate(_sharing(first, world)):
        if not limits.is_count(count) or not count or world % count:
            raise states.malformed(first.file, f"its group {group} can't be shared by {world} ranks")
        size = world // count
        for position in range(size):
            own = range(position * count, (position + 1) * count) if consecutive else range(position, world, size)
            stated = lookup(ranks[own[0]].state, "ds_zero_partition_groups", group, "partition_ranks")
            if stated is not None and stated != list(own):
                raise states.malformed(first.file, f"the ranks that share its group {group} are in no known order")
            # At stage 0 nothing is partitioned, and each file has its groups whole.
            found.append(Sharers(group, own if "partition_count" in first.state else own[:1], position, size))
    return sorted(found, key=lambda one: one.expert_rank > 0)


def _sharing(rank: OptimizerState, world: int) -> list[Any]:
    """How many ranks hold the same parameters in each flat group."""
    groups, counts = range(len(rank.masters())), rank.state.get("partition_count")
    if "ds_zero_partition_groups" in rank.state:
        return [lookup(rank.state, "ds_zero_partition_groups", group, "partition_count") for group in groups]
    if counts is not None:
        return [lookup(counts, group) if isinstance(counts, list) else counts for group in groups]
    sizes = stated_sizes(rank)
    return [world // sizes.get(group, 1) for group in groups]


def stated_sizes(rank: OptimizerState) -> dict[int, int]:
    """The expert-parallel size of each flat group of experts, by the name of its parameter group."""
    groups = lookup(rank.inner, "param_groups")
    names = {flat: str(scalar(lookup(groups, own, "name"))) for flat, own in states.group_numbers(groups).items()}
    return {flat: int(match[1]) for flat, n in names.items() if (match := re.fullmatch(r"ep_size_([1-9]\d{0,6})", n))}


def shapes_by_fragments(
    ranks: Sequence[OptimizerState], holders: Sequence[Sharers], module: Mapping[str, StoredTensor]
) -> list[Shapes]:
    """Stage 0 saves no `param_shapes`, nor did a MoE model before 0.19.3. But each rank lists its parameters, in order.

    The first ranks' experts have the same numbers locally and globally. A name that `module` lacks comes out flat.
    """
    first, shapes = ranks[0], []
    if lookup(first.tree, "ds_config", "zero_optimization", "round_robin_gradients"):
        raise states.unsupported(first.file.path.parent, "a MoE model with round_robin_gradients from before 0.19.3")
    for holder in holders[: len(first.masters())]:
        numels: dict[str, int] = {}
        for rank in holder.ranks:
            fragments = lookup(ranks[rank].state, "param_slice_mappings", holder.group)
            if not isinstance(fragments, dict):
                raise states.unsupported(first.file.path.parent, "a MoE model or a bf16 pipeline from before 0.7.4")
            for name, fragment in fragments.items():
                if type(name) is not str or not limits.is_count(numel := lookup(fragment, "numel")):
                    raise states.malformed(ranks[rank].file, "its parameters' fragments are not names and sizes")
                numels[name] = numels.get(name, 0) + numel
        shapes.append({name: _shape_in(module, name, numel) for name, numel in numels.items()})
    return shapes


def _shape_in(module: Mapping[str, StoredTensor], name: str, numel: int) -> tuple[int, ...]:
    held = [module[name]] if name in module else []
    if name.startswith("tied_modules."):  # A pipeline saves these under the layers that use them.
        held = [tensor for other, tensor in module.items() if other.partition(".")[2] == name.split(".", 2)[-1]]
    shapes = {tensor.shape for tensor in held if tensor.numel == numel}
    return shapes.pop() if len(shapes) == 1 else (numel,)


def plan(model: TorchFile, layers: Mapping[str, int], held: Catalog, notes: list[str]) -> Recipes:
    """`layers` has each one's prefix and number of experts."""
    config = lookup(model.tree, "ds_config", "expert_parallel")
    preset = lookup(config, "preset_model")
    is_known = (
        isinstance(config, dict)
        and (preset in [own for own, _ in FAMILIES.values()] if preset else not config.get("moe_layer_pattern"))
        and not any(config.get(option) for option in _OVERRIDES)
    )
    if not is_known:
        notes.append(
            f"{held.label} doesn't show which blocks AutoEP replaced, so they have AutoEP's names: router.gate, and "
            "experts.w1 (gate), w3 (up) and w2 (down), each with all the experts."
        )
    elif preset in (None, "deepseek_v3"):
        notes.append(
            "The experts are fused, as transformers 5 has them. The checkpoint doesn't show whether the model's own "
            "code kept them otherwise."
        )
    result = joining.as_they_are(held)
    for layer, count in layers.items():
        own = {name.removeprefix(layer): result.pop(name) for name in list(result) if name.startswith(layer)}
        for name in [name for name in own if name.rpartition(".")[0] in (f"experts.{w}" for w in STACKED)]:
            del own[name]
        for name, stacked in stacks(is_known).items():
            own[f"experts.{name}"] = _stack(model, held, [f"{layer}experts.{w}" for w in stacked], count)
        # The router is registered a second time, under the name that the model's hooks look for.
        children = {name: name.partition(".") for name in own}
        aliases = {
            name: f"router.{rest}"
            for name, (child, _, rest) in children.items()
            if child not in _OWN_CHILDREN and f"router.{rest}" in own
        }
        if is_known:
            is_qwen = any(child == "shared_experts_gate" for child, _, _ in children.values())
            shared = "shared_expert" if is_qwen else "shared_experts"
            own = {original_name(name, shared): recipe for name, recipe in own.items() if name not in aliases}
        else:
            own |= {alias: own[name] for alias, name in aliases.items()}
        result |= {layer + name: recipe for name, recipe in own.items()}
    return result


def stacks(is_known: bool) -> dict[str, tuple[str, ...]]:
    """The model's tensors of experts, each with those of AutoEP's that it has one below the other."""
    return {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)} if is_known else {w: (w,) for w in STACKED}


def original_name(name: str, shared: str) -> str:
    """Of what AutoEP calls `name` in a block. `shared` is the model's name for its shared experts."""
    if name.startswith("router."):
        return "gate." + name.removeprefix("router.").removeprefix("gate.")
    return name.replace("shared_experts", shared, 1)


def _stack(model: TorchFile, held: Catalog, names: Sequence[str], count: int) -> Recipe:
    """Each expert's matrices of `names`, one below the other."""
    parts = [(f"{name}.{number}", number, index) for number in range(count) for index, name in enumerate(names)]
    if absent := [name for name, _, _ in parts if name not in held.tensors]:
        return joining.whole(0, absent[0])
    shape, *others = {held.tensors[name].shape for name, _, _ in parts}
    if others or len(shape) != 2:
        raise states.malformed(model.file, f"the experts of {names[0]} are not matrices of one shape")
    rows, columns = shape
    tiles = tuple(Tile(0, name, (number, index * rows, 0), (1, rows, columns)) for name, number, index in parts)
    return Recipe(tiles, (count, len(names) * rows, columns))
