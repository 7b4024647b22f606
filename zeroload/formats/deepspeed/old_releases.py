"""Every rule that only checkpoints from before DeepSpeed 0.7 need, but for one spelling of a file name."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from zeroload.core.catalog import StoredTensor

T = TypeVar("T")

# Until 0.5.8, stage 1 could deal each group out in rounds, so that a rank has several parts of it.
ROUNDS_KEY = "local_sub_partitions_of_fp32_groups"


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
