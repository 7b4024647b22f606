"""The files in a tag's folder: which is which by its name, and their pickles, with each value checked as it is taken.

The rules that only checkpoints from before DeepSpeed 0.7 need are at the end.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from zeroload.core import limits
from zeroload.core.catalog import Location, StoredTensor
from zeroload.core.errors import CheckpointError, UnsupportedError, shorten
from zeroload.core.names import without_inner_wrappers
from zeroload.formats.base import head_of, refuse_impostor
from zeroload.formats.deepspeed.flat import FlatGroup, Partition, Shapes
from zeroload.formats.torch import torch_file
from zeroload.formats.unpickling import Opaque
from zeroload.formats.views import View, span
from zeroload.storage.base import File

K = TypeVar("K")

_SHARD = r"mp_rank_(?P<shard>\d{1,7})"
# The first number is the data-parallel rank, despite "pp". The oldest releases have no underscore before "optim".
_MODEL = re.compile(rf"(?:zero_pp_rank_(?P<rank>\d{{1,7}})_)?{_SHARD}_model_states\.pt", re.ASCII)
_OPTIMIZER = re.compile(rf"(?:bf16_)?zero_pp_rank_(?P<rank>\d{{1,7}})_{_SHARD}_?optim_states\.pt", re.ASCII)
_EXPERT = re.compile(r"layer_(\d{1,7})_expert_(\d{1,7})_mp_rank_00_model_states\.pt", re.ASCII)
_EXPERT_OPTIMIZER = re.compile(r"expp_rank_(\d{1,7})_mp_rank_00_optim_states\.pt", re.ASCII)
_LAYER = re.compile(r"layer_(\d{1,7})(?:-model_00)?-model_states\.pt", re.ASCII)
SLICED_PIPELINE = "a pipeline with tensor parallelism, which records no split"
SLICED_EXPERTS = "a MoE model with tensor or pipeline parallelism"
_REFUSED = {
    re.compile(r"expert_\d+_mp_rank_\d+_model_states\.pt"): "a MoE model from before DeepSpeed 0.6",
    re.compile(r"layer_\d+-model_(?!00-)\d+-model_states\.pt"): SLICED_PIPELINE,
    re.compile(r".*_states\.pt-\d+\.\d+"): "a run whose files were split by the fast checkpoint writer",
}
SWAP_FOLDER = "offloaded_tensors"
# Until 0.5.8, stage 1 could deal each group out in rounds, so that a rank has several parts of it.
ROUNDS_KEY = "local_sub_partitions_of_fp32_groups"
_MASTERS_KEYS = (
    "fp32_flat_groups",  # Stage 3.
    "single_partition_of_fp32_groups",  # Stages 1 and 2, and BF16_Optimizer.
    ROUNDS_KEY,
    "fp32_groups_flat",  # Stage 0, fused.
    "fp32_groups",  # Stage 0, unfused: each parameter is a group of its own.
)
_INNER_KEYS = ("optimizer_state_dict", "base_optimizer_state")
# More than any job has, and few enough to list the missing ones.
RANKS = 1_000_000
T = TypeVar("T")


@dataclass
class ShardFiles:
    """One model-parallel rank's files: a pipeline's stage, a tensor-parallel slice, or mostly the whole model."""

    folder: Location
    models: dict[int, Location] = field(default_factory=dict)
    """By data-parallel rank. Below stage 3 there is just one."""
    optimizers: dict[int, Location] = field(default_factory=dict)
    is_stage3: bool = False
    is_universal: bool = False


@dataclass
class TagFiles:
    folder: Location
    shards: dict[int, ShardFiles] = field(default_factory=dict)
    layers: dict[int, Location] = field(default_factory=dict)
    experts: dict[tuple[int, int], Location] = field(default_factory=dict)
    """By MoE layer and expert."""
    expert_optimizers: dict[int, Location] = field(default_factory=dict)
    """By expert-parallel rank. Only stage 0 needs them."""
    has_swap_files: bool = False

    def shard(self, number: int) -> ShardFiles:
        """Raises if it lacks its first model file."""
        shard = self.shards.get(number)
        if shard is None or 0 not in shard.models:
            name = f"mp_rank_{number:02}_model_states.pt"
            is_stage3 = any(other.is_stage3 for other in self.shards.values())
            unsure = "" if number else f" (at stage 3, zero_pp_rank_0_{name})"
            raise missing(self.folder, [f"zero_pp_rank_0_{name}" if is_stage3 else name + unsure])
        return shard

    def as_one_shard(self) -> ShardFiles:
        """Up to 0.19.5, sequence-parallel ranks name their files as if they held shards."""
        whole = ShardFiles(self.folder, {}, {}, self.shard(0).is_stage3, self.shard(0).is_universal)
        for _, shard in sorted(self.shards.items()):
            for own, paths in ((shard.models, whole.models), (shard.optimizers, whole.optimizers)):
                for rank, path in own.items():
                    _keep(paths, rank, path)
        return whole


def is_model_file(name: str) -> bool:
    return bool(_MODEL.fullmatch(name))


def is_optimizer_file(name: str) -> bool:
    return bool(_OPTIMIZER.fullmatch(name))


def is_tag(names: Iterable[str]) -> bool:
    """Whether a folder with these names is one that `save_checkpoint` wrote."""
    patterns = (_MODEL, _OPTIMIZER, _EXPERT, _EXPERT_OPTIMIZER, _LAYER, *_REFUSED)
    return any(pattern.fullmatch(name) for name in names for pattern in patterns)


def classify(folder: Location, names: set[str]) -> TagFiles:
    for pattern, layout in _REFUSED.items():
        if any(map(pattern.fullmatch, names)):
            raise unsupported(folder, layout)
    tag = TagFiles(folder, has_swap_files=SWAP_FOLDER in names)
    for name in sorted(names):
        if match := _MODEL.fullmatch(name) or _OPTIMIZER.fullmatch(name):
            shard = tag.shards.setdefault(int(match["shard"]), ShardFiles(folder))
            _keep(shard.models if match.re is _MODEL else shard.optimizers, int(match["rank"] or 0), folder / name)
        elif match := _EXPERT.fullmatch(name):
            _keep(tag.experts, (int(match[1]), int(match[2])), folder / name)
        elif match := _EXPERT_OPTIMIZER.fullmatch(name):
            _keep(tag.expert_optimizers, int(match[1]), folder / name)
        elif match := _LAYER.fullmatch(name):
            _keep(tag.layers, int(match[1]), folder / name)
    for shard in tag.shards.values():
        shard.is_stage3 = any(path.name.startswith("zero_pp_rank_") for path in shard.models.values())
        shard.is_universal = "zero" in names and not shard.optimizers
    tag.shard(0)
    return tag


def _keep(paths: dict[K, Location], key: K, path: Location) -> None:
    other = paths.setdefault(key, path).name
    if other != path.name:
        raise CheckpointError(
            f"{path.parent} holds both {other} and {path.name}, so two runs saved there. Remove the older files."
        )


def require_optimizers_alike(shards: Sequence[ShardFiles]) -> None:
    """Optimizer files may all have been deleted, but not just one shard's."""
    example = next((path for shard in shards for path in shard.optimizers.values()), None)
    if example and (bare := [number for number, shard in enumerate(shards) if not shard.optimizers]):
        raise missing(example.parent, [re.sub(_SHARD, f"mp_rank_{number:02}", example.name) for number in bare])


def absent_names(paths: Mapping[int, Location], count: int) -> list[str]:
    """The names of the files that ranks below `count` should have written, and that are not there."""
    example = next(iter(paths.values())).name
    before, after = re.split(r"(?<=pp_rank_)\d+", example)
    return [f"{before}{rank}{after}" for rank in range(count) if rank not in paths]


def missing(folder: Location, names: list[str], advice: str = "") -> CheckpointError:
    return CheckpointError(
        f"{folder} lacks {shorten(names)}. If each host saved to its own disk, copy all the files into one folder."
        + advice
    )


def unsupported(label: Location, layout: str) -> UnsupportedError:
    return UnsupportedError(
        f"{label} is a checkpoint of {layout}, which zeroload can't read. "
        "Load it in the job that wrote it, and export the weights from there."
    )


def parse(file: File) -> torch_file.TorchFile:
    if not torch_file.is_torch_file(head := head_of(file)):
        refuse_impostor(file, head)
        raise malformed(file, "torch.save did not write it")
    return without_wrappers(torch_file.parse(file))


def without_wrappers(saved: torch_file.TorchFile) -> torch_file.TorchFile:
    """A checkpoint wrapper hides its name from the state dict, but not from the lists that DeepSpeed makes."""

    def bare(name: Any) -> Any:
        return without_inner_wrappers(name) if type(name) is str else name

    tree = saved.tree
    if not is_model_state(tree):
        return saved
    shapes = tree.get("param_shapes")
    tables = [tree.get(key) for key in ("module", "frozen_param_shapes", "frozen_param_fragments", "shared_params")]
    for table in tables + (shapes if isinstance(shapes, list) else [shapes]):
        if isinstance(table, dict) and any(bare(name) != name for name in table):
            pairs = {bare(name): value for name, value in table.items()}
            if len(pairs) < len(table):
                raise malformed(saved.file, "two of its names differ only by a wrapper's")
            table.clear()  # In place, since a state dict carries its modules' versions.
            table.update(pairs)
    if isinstance(shared := tree.get("shared_params"), dict):
        shared.update({alias: bare(name) for alias, name in shared.items()})
    if isinstance(tree.get("buffer_names"), list):
        tree["buffer_names"] = list(map(bare, tree["buffer_names"]))
    return saved


def is_model_state(tree: object) -> bool:
    return isinstance(tree, dict) and all(key in tree for key in ("module", "dp_world_size", "mp_world_size"))


def malformed(file: File, cause: str) -> CheckpointError:
    return CheckpointError(f"{file.path} is not as DeepSpeed writes it: {cause}. Copy it again, or use another tag.")


def lookup(tree: object, *path: str | int) -> Any:
    """The value at `path` in nested dicts, lists and objects, or None."""
    for step in path:
        if type(tree) is Opaque and not tree:
            tree = tree.state
        if isinstance(tree, dict):
            tree = tree.get(step)
        else:
            tree = tree[step] if isinstance(tree, list) and isinstance(step, int) and step < len(tree) else None
    return tree


def scalar(value: object) -> Any:
    """A number, or short text, in a form that compares and prints. Anything else gives None."""
    if type(value) is Opaque and len(value.args) == 1 and type(value.args[0]) is int:  # An enum.
        return value.args[0]
    if isinstance(value, StoredTensor) and value.numel == 1 and value.dtype in ("float32", "int64"):
        data = memoryview(bytearray(value.nbytes))
        value.read(0, data)
        value = data.cast("f")[0] if value.dtype == "float32" else data.cast("q")[0]
    if isinstance(value, str):
        return value[:100]
    return value if isinstance(value, (int, float)) and value == value else None


def shapes_of(file: File, value: object) -> list[Shapes]:
    """One `{name: shape}` for each group."""
    result: list[Shapes] = []
    seen: set[str] = set()
    for group in value if isinstance(value, list) else [value]:
        if not isinstance(group, dict) or not all(type(name) is str and limits.is_shape(group[name]) for name in group):
            raise malformed(file, "its parameters' shapes are not names and shapes")
        if not seen.isdisjoint(group):
            raise malformed(file, f"it lists {shorten(seen.intersection(group))} in two groups")
        seen.update(group)
        result.append({name: tuple(shape) for name, shape in group.items()})
    return result


class OptimizerState:
    """One rank's optimizer: DeepSpeed's wrapper (`state`), and in it the optimizer proper (`inner`)."""

    def __init__(self, saved: torch_file.TorchFile, state: object) -> None:
        if not isinstance(state, dict):
            raise malformed(saved.file, "it has no optimizer state")
        self.file = saved.file
        self.tree = saved.tree
        self.state: dict[Any, Any] = state
        self.masters_key = next((key for key in _MASTERS_KEYS if key in state), None)
        self.inner = next((state[key] for key in _INNER_KEYS if key in state), state)

    def masters(self) -> list[Any]:
        """For each flat group, this rank's part, or a list of parts."""
        groups = self.state.get(self.masters_key)
        if not isinstance(groups, list):
            raise malformed(self.file, "it has no master weights")
        if self.masters_key != "fp32_groups":
            return groups
        if not all(isinstance(group, list) for group in groups) or sum(map(len, groups)) > limits.TENSORS:
            raise malformed(self.file, "its master weights are not lists of tensors")
        return [master for group in groups for master in group]

    def moments(self, key: str) -> list[Any]:
        """The optimizer's own tensors, such as `exp_avg`, arranged like `masters`."""
        states = self.inner if isinstance(self.inner, list) else lookup(self.inner, "state")
        found = [lookup(states, index) for index in range(len(self.masters()))]
        return [[lookup(part, key) for part in one] if isinstance(one, list) else lookup(one, key) for one in found]

    def rank_count(self) -> int:
        """How many share its groups. Fewer share those of experts."""
        saved = self.state.get("partition_count")
        counts: list[Any] = saved if isinstance(saved, list) and saved else [saved]
        if not all(limits.is_count(count) and 0 < count <= RANKS for count in counts):
            raise malformed(self.file, "it doesn't say how many ranks there were")
        return max(counts)

    def signs(self) -> dict[str, Any]:
        """What the files of one save have in common."""
        signs = {
            "number of ranks": self.rank_count(),
            "kind of optimizer": self.masters_key,
            "number of groups": len(self.masters()),
            "DeepSpeed release": lookup(self.tree, "ds_version"),
            "ZeRO stage": self.state.get("zero_stage"),
            "step": lookup(self.inner, "state", 0, "step") or lookup(self.inner, "param_groups", 0, "step"),
            "loss scaler's step": lookup(self.state, "loss_scaler", "cur_iter"),
        }
        if self.masters_key == "fp32_flat_groups":  # No rounded weights vouch for these, so take every sign there is.
            signs["number of elements"] = sum(getattr(master, "numel", 0) for master in self.masters())
            for name in ("lr", "weight_decay", "eps"):
                signs[f"optimizer's {name}"] = lookup(self.inner, "param_groups", 0, name)
            for name in ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"):
                signs[name] = lookup(self.tree, "ds_config", name)
        return signs


def require_one_save(files: Sequence[File], signs: Sequence[dict[str, Any]]) -> None:
    """Name the files that differ from most of the others."""
    for sign in signs[0]:
        values = [scalar(each.get(sign)) for each in signs]
        ((usual, _),) = Counter(values).most_common(1)
        if odd := [index for index, value in enumerate(values) if value != usual]:
            raise CheckpointError(
                f"{files[0].path.parent} mixes files from different steps or runs: the {sign} is {values[odd[0]]} in "
                f"{shorten(files[index].path.name for index in odd)}, and {usual} in "
                f"{files[values.index(usual)].path.name}. Keep one save's files there, or use another tag."
            )


def group_numbers(groups: object) -> dict[int, int]:
    """The parameter group of each flat buffer: stage 3 may split a group into several."""
    members = [lookup(group, "params") for group in groups] if isinstance(groups, list) else []
    return {i: number for number, own in enumerate(members) if isinstance(own, list) for i in own if type(i) is int}


class Sharers(NamedTuple):
    """The ranks whose parts of a flat group make one buffer. For a group of experts there are several such sets."""

    group: int
    ranks: range
    expert_rank: int = 0
    expert_ranks: int = 1


def join(ranks: Sequence[OptimizerState], picked: Sequence[list[Any]], holders: Sequence[Sharers]) -> list[FlatGroup]:
    """For each of `holders`, the buffer made of what was `picked` from its ranks."""
    budget = limits.Budget(16 * limits.TENSORS, lambda: malformed(ranks[0].file, "it is over the limit on parts"))
    groups = []
    for holder in holders:
        found = {rank: lookup(picked[rank], holder.group) for rank in holder.ranks}
        lists = {rank: one if isinstance(one, list) else [one] for rank, one in found.items()}
        budget.spend(sum(map(len, lists.values())))
        parts = [[Partition(rank, _flat(ranks[rank].file, part)) for part in one] for rank, one in lists.items()]
        for rank, own in zip(lists, parts, strict=True):
            if not own or (len(own) > 1 and ranks[rank].masters_key != ROUNDS_KEY):
                raise malformed(ranks[rank].file, "a flat group is not one tensor")
            if any(part.tensor.dtype != parts[0][0].tensor.dtype for part in own):
                raise malformed(ranks[rank].file, f"its dtypes are not those of {ranks[0].file.path.name}")
        groups.append(FlatGroup(in_rounds(parts)))
    return groups


def _flat(file: File, tensor: object) -> StoredTensor:
    if not isinstance(tensor, View):
        raise malformed(file, "a flat group is missing, or is not a tensor")
    if tensor.strides is None or span(tensor.shape, tensor.strides) != tensor.numel:
        return tensor
    # In the order of its storage, as for a channels-last weight: that is how places count.
    return View(tensor.storage, (tensor.numel,), tensor.dtype, tensor.offset)


def in_rounds(parts_by_rank: Sequence[Sequence[T]]) -> list[T]:
    """Every rank's first part, then every rank's second, and so on."""
    return [part for parts in itertools.zip_longest(*parts_by_rank) for part in parts if part is not None]


def param_shapes(model: Mapping[str, Any], optimizer_file: Mapping[str, Any]) -> Any:
    """They were in no file before 0.3.14, and in the optimizer's until 0.6.0."""
    return model.get("param_shapes") or optimizer_file.get("param_shapes")


def shapes_give_offsets(shapes: object) -> bool:
    """Below stage 3, the one dict that was saved until 0.5.4 shows neither the groups' order nor their padding."""
    return isinstance(shapes, list)


def shapes_follow_the_optimizer(shapes: object, version: object) -> bool:
    """Until 0.4.3 they were in the module's order, which is the optimizer's only if that has one group of them all."""
    numbers = re.match(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})", version) if isinstance(version, str) else None
    return isinstance(shapes, list) or bool(numbers and tuple(map(int, numbers.groups())) >= (0, 4, 3))


def placeholder_shapes(parameters: Iterable[StoredTensor]) -> list[tuple[int, ...]]:
    """What a stage-3 model file has in place of a parameter: one element until 0.6.0, and none since."""
    counts = Counter(tensor.shape for tensor in parameters)
    return [(0,), (1,)] if counts[1,] > counts[0,] else [(0,)]


def is_mostly_placeholders(model: Mapping[str, Any], tensors: Collection[StoredTensor]) -> bool:
    """The sign of stage 3 in a model file that doesn't record its stage."""
    shapes = [(0,)] if "param_shapes" in model else placeholder_shapes(tensors)
    return 2 * sum(tensor.shape in shapes for tensor in tensors) > len(tensors)


def stage(optimizer_says: int, version: object) -> int | str:
    """Stage 1 called itself 2 from 0.4.0 until 0.7.0."""
    is_vague = optimizer_says == 2 and isinstance(version, str) and version.startswith(("0.4.", "0.5.", "0.6."))
    return "1 or 2" if is_vague else optimizer_says
