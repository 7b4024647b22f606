"""The pickles that DeepSpeed saves, parsed, with every value that we rely on checked as it is taken."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from zeroload.core import limits
from zeroload.core.catalog import StoredTensor
from zeroload.core.errors import CheckpointError, shorten
from zeroload.core.names import without_inner_wrappers
from zeroload.formats.deepspeed import old_releases
from zeroload.formats.deepspeed.flat import Group, Part, Shapes
from zeroload.formats.sniffing import kind_of
from zeroload.formats.torch import torch_file
from zeroload.formats.torch.unpickling import Opaque
from zeroload.formats.views import View, span
from zeroload.storage.local import File

_MASTERS_KEYS = (
    "fp32_flat_groups",  # Stage 3.
    "single_partition_of_fp32_groups",  # Stages 1 and 2, and BF16_Optimizer.
    old_releases.ROUNDS_KEY,
    "fp32_groups_flat",  # Stage 0, fused.
    "fp32_groups",  # Stage 0, unfused: each parameter is a group of its own.
)
_INNER_KEYS = ("optimizer_state_dict", "base_optimizer_state")
# More than any job has, and few enough to list the missing ones.
RANKS = 1_000_000


def parse(file: File) -> torch_file.TorchFile:
    if kind_of(file) != "torch":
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


def join(ranks: Sequence[OptimizerState], picked: Sequence[list[Any]], holders: Sequence[Sharers]) -> list[Group]:
    """For each of `holders`, the buffer made of what was `picked` from its ranks."""
    budget = limits.Budget(16 * limits.TENSORS, lambda: malformed(ranks[0].file, "it is over the limit on parts"))
    groups = []
    for holder in holders:
        found = {rank: lookup(picked[rank], holder.group) for rank in holder.ranks}
        lists = {rank: one if isinstance(one, list) else [one] for rank, one in found.items()}
        budget.spend(sum(map(len, lists.values())))
        parts = [[Part(rank, _flat(ranks[rank].file, part)) for part in one] for rank, one in lists.items()]
        for rank, own in zip(lists, parts, strict=True):
            if not own or (len(own) > 1 and ranks[rank].masters_key != old_releases.ROUNDS_KEY):
                raise malformed(ranks[rank].file, "a flat group is not one tensor")
            if any(part.tensor.dtype != parts[0][0].tensor.dtype for part in own):
                raise malformed(ranks[rank].file, f"its dtypes are not those of {ranks[0].file.path.name}")
        groups.append(Group(old_releases.in_rounds(parts)))
    return groups


def _flat(file: File, tensor: object) -> StoredTensor:
    if not isinstance(tensor, View):
        raise malformed(file, "a flat group is missing, or is not a tensor")
    if tensor.strides is None or span(tensor.shape, tensor.strides) != tensor.numel:
        return tensor
    # In the order of its storage, as for a channels-last weight: that is how places count.
    return View(tensor.storage, (tensor.numel,), tensor.dtype, tensor.offset)
