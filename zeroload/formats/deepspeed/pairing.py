"""What the model file's own weights tell us about the masters. Below stage 3, they are the masters, rounded.

They are views of one storage for each flat group, laid out like that group. So they can name masters that were saved
without names, and they show when a rank's file belongs to another save.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from zeroload.core import limits
from zeroload.core.catalog import StoredTensor
from zeroload.core.dtypes import ITEMSIZE
from zeroload.core.runs import Run
from zeroload.formats import rounding
from zeroload.formats.deepspeed.flat import Group, Place
from zeroload.formats.views import Storage, View, span

# Per rank. A trainer may change a weight or two behind the optimizer's back, so they vote.
_WITNESSES = 9
# A sample takes about as long as this many comparisons of lengths.
_SAMPLE_COST = 200


def place_by_storage(
    module: Mapping[str, StoredTensor], groups: Sequence[Group], work: limits.Budget, ties_are_cloned: bool
) -> dict[str, Place]:
    """Place the tensors of each storage that holds one group's values, where no other storage or group does."""
    views: dict[tuple[Storage, str], dict[str, View]] = defaultdict(dict)
    for name, tensor in module.items():
        if isinstance(tensor, View) and tensor.numel and tensor.dtype in rounding.DTYPES:
            views[tensor.storage, tensor.dtype][name] = tensor
    usable = {index: group for index, group in enumerate(groups) if group.numel and group.dtype in rounding.DTYPES}
    lengths = {group.numel for group in usable.values()}

    def signature(storage: Storage, dtype: str, length: int, rounded_to: str) -> tuple[int, str, tuple[object, ...]]:
        work.spend(_SAMPLE_COST)
        return length, rounded_to, rounding.sample(View(storage, (length,), dtype), Run(0, length), rounded_to)

    storages = defaultdict(list)
    for (storage, dtype), members in views.items():
        work.spend(len(lengths))
        reach = max(view.offset + span(view.shape, view.strides) for view in members.values())
        for length in lengths:
            if reach <= length <= storage.nbytes // ITEMSIZE[dtype]:  # Masters may have lost some padding.
                storages[signature(storage, dtype, length, dtype)].append((storage, dtype))
    fitting = defaultdict(list)
    for dtype in {dtype for _, dtype in views}:
        for index, group in usable.items():
            own = signature(group.storage, group.dtype, group.numel, dtype)
            matches = storages.get(own, [])
            work.spend(len(matches))
            is_one = len(matches) == 1 or (ties_are_cloned and len(set(own[2])) > 1)
            for match in matches:
                fitting[match].append(index if is_one else None)
    return {
        name: Place(index, view.offset, view.shape, strides=view.strides)
        for match, (index, *rivals) in fitting.items()
        if index is not None and not rivals
        for name, view in views[match].items()
    }


def copies(module: Mapping[str, StoredTensor], trained: Collection[str]) -> dict[str, str]:
    """The names without a master that hold just one trained tensor's values, each with that tensor's name.

    Some layouts clone what they save and record no ties, and then this is all that shows one.
    """
    usable = {name: t for name, t in module.items() if t.dtype in rounding.DTYPES and t.numel}
    shapes = {tensor.shape for name, tensor in usable.items() if name not in trained}
    shapes &= {tensor.shape for name, tensor in usable.items() if name in trained}
    lookalikes = defaultdict(list)
    for name, tensor in usable.items():
        if (
            tensor.shape in shapes
            and len(set(sample := rounding.sample(tensor, Run(0, tensor.numel), tensor.dtype))) > 1
        ):
            lookalikes[tensor.shape, sample].append(name)
    found = {}
    for names in lookalikes.values():
        twins = [name for name in names if name in trained]
        for name in names if len(twins) == 1 else ():
            if name not in trained and rounding.are_alike(module[name], module[twins[0]]):
                found[name] = twins[0]
    return found


def foreign_ranks(
    module: Mapping[str, StoredTensor], places: Mapping[str, Place], groups: Sequence[Group]
) -> list[int]:
    """The ranks whose masters mostly don't round to the model file's weights."""
    held: dict[int, list[tuple[str, Run]]] = defaultdict(list)
    for name, place in {place: (name, place) for name, place in places.items() if name in module}.values():
        group, whole = groups[place.group], Run(place.start, math.prod(place.shape))
        if (
            module[name].shape != place.shape
            or place.strides
            or not {module[name].dtype, group.dtype} <= rounding.DTYPES
        ):
            continue
        for index in range(
            bisect.bisect_right(group.starts, whole.offset) - 1, bisect.bisect_left(group.starts, whole.stop)
        ):
            run = whole.overlap(Run(group.starts[index], group.parts[index].tensor.numel))
            if run.length:
                held[group.parts[index].rank].append((name, Run(run.offset - whole.offset, run.length)))
    foreign = []
    for rank, runs in sorted(held.items()):
        witnesses = sorted(runs, key=lambda item: -item[1].length)[:_WITNESSES]
        votes = [
            rounding.agree(groups[places[name].group].tensor(places[name]), module[name], run)
            for name, run in witnesses
        ]
        if 2 * sum(votes) < len(votes):
            foreign.append(rank)
    return foreign
