"""The files in a tag's folder, by name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from zeroload.core.errors import CheckpointError, UnsupportedError, shorten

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


@dataclass
class ShardFiles:
    """One model-parallel rank's files: a pipeline's stage, a tensor-parallel slice, or mostly the whole model."""

    folder: Path
    models: dict[int, Path] = field(default_factory=dict)
    """By data-parallel rank. Below stage 3 there is just one."""
    optimizers: dict[int, Path] = field(default_factory=dict)
    is_stage3: bool = False
    is_universal: bool = False


@dataclass
class TagFiles:
    folder: Path
    shards: dict[int, ShardFiles] = field(default_factory=dict)
    layers: dict[int, Path] = field(default_factory=dict)
    experts: dict[tuple[int, int], Path] = field(default_factory=dict)
    """By MoE layer and expert."""
    expert_optimizers: dict[int, Path] = field(default_factory=dict)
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


def classify(folder: Path, names: set[str]) -> TagFiles:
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


def _keep(paths: dict[K, Path], key: K, path: Path) -> None:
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


def absent_names(paths: Mapping[int, Path], count: int) -> list[str]:
    """The names of the files that ranks below `count` should have written, and that are not there."""
    example = next(iter(paths.values())).name
    before, after = re.split(r"(?<=pp_rank_)\d+", example)
    return [f"{before}{rank}{after}" for rank in range(count) if rank not in paths]


def missing(folder: Path, names: list[str], advice: str = "") -> CheckpointError:
    return CheckpointError(
        f"{folder} lacks {shorten(names)}. If each host saved to its own disk, copy all the files into one folder."
        + advice
    )


def unsupported(label: Path, layout: str) -> UnsupportedError:
    return UnsupportedError(
        f"{label} is a checkpoint of {layout}, which zeroload can't read. "
        "Load it in the job that wrote it, and export the weights from there."
    )
