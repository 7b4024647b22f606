"""Completing a buffer on every rank, in place, when each has put its own runs there.

A tensor that is split evenly takes an all-gather, and one that few ranks hold takes a broadcast from each. The rest is
summed over zeros. That sends twice the bytes, but neighbours go together, so it suits small tensors best.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

from zeroload.core.runs import Placement, Run
from zeroload.transfer import buckets, device

# Past this, one collective that sends twice the bytes is quicker.
_MOST_BROADCASTS = 8


class Laid(NamedTuple):
    """A run of a tensor in the buffer. Each element has one holder."""

    holders: Placement
    run: Run
    itemsize: int
    start: int
    stop: int
    """Of its bytes, with any padding after them."""


class Step(NamedTuple):
    kind: Literal["all-gather", "broadcast", "sum"]
    sender: int
    """Of a broadcast."""
    start: int
    stop: int


def steps(laid: Iterable[Laid], world: int, on_host: bool) -> list[Step]:
    found: list[Step] = []
    for one in laid:
        for step in _steps_of(one, world, on_host) if one.run.length else ():
            last = found[-1] if found else None
            if last and step.kind != "all-gather" and (last.kind, last.sender, last.stop) == step[:3]:
                step = step._replace(start=found.pop().start)
            found.append(step)
    return found


def _steps_of(laid: Laid, world: int, on_host: bool) -> list[Step]:
    holders, run, itemsize, start, stop = laid
    if run.length * itemsize < buckets.THIN_BYTES:
        return [Step("sum", 0, start, stop)]
    even = Placement.even(range(world), run.length).shifted(-run.offset)
    end = start + world * (even.share or 0) * itemsize
    if holders == even and end <= stop and not on_host:  # gloo's goes through a second buffer, at half the speed.
        return [Step("all-gather", 0, start, end)]
    if buckets.holder_count(holders, run) > _MOST_BROADCASTS:
        return [Step("sum", 0, start, stop)]
    firsts = {rank: start + (held.offset - run.offset) * itemsize for rank, held in holders.holders(run)}
    stops = [*firsts.values(), stop][1:]
    return [Step("broadcast", *first, end) for first, end in zip(firsts.items(), stops, strict=True)]


def clear(buffer: torch.Tensor, planned: list[Step]) -> None:
    """Before the ranks put their runs there."""
    for step in planned:
        if step.kind == "sum":
            device.start_zeroing(buffer[step.start : step.stop])


def start(buffer: torch.Tensor, planned: list[Step], group: Any) -> list[Any]:
    """Collective, once all ranks are ready. Returns what to wait for."""

    def begun(step: Step) -> Any:
        part = buffer[step.start : step.stop]
        if step.kind == "all-gather":
            return dist.all_gather_into_tensor(part, part.chunk(group.size())[group.rank()], group=group, async_op=True)
        if step.kind == "broadcast":
            return dist.broadcast(part, group_src=step.sender, group=group, async_op=True)
        return dist.all_reduce(part, group=group, async_op=True)

    return [begun(step) for step in planned]
