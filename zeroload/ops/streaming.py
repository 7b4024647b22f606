"""How a stream gathers: a bucket at a time, and the next one while its caller uses this one.

A tensor that is larger than a bucket waits for its turn. So beyond what the caller keeps, memory is two buckets and
the largest tensor.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from zeroload.core import dtypes
from zeroload.core.errors import ZeroloadError
from zeroload.core.runs import batches
from zeroload.models.state import Exported, ModelState
from zeroload.models.tensors import Watch
from zeroload.ops.call import Call
from zeroload.transfer import buckets
from zeroload.transfer.gathering import Gathering, Wanted

Batch = list[Exported]


class Entry(NamedTuple):
    name: str
    shape: torch.Size
    dtype: torch.dtype


def entries(tensors: Iterable[Exported]) -> list[Entry]:
    return [
        Entry(name, torch.Size(one.source.shape), dtypes.to_torch(one.dtype)) for one in tensors for name in one.names
    ]


class Streaming:
    def __init__(self, call: Call, state: ModelState, bucket_bytes: int, receives: bool) -> None:
        self._call, self._state, self._bucket_bytes, self._receives = call, state, bucket_bytes, receives
        self._steps, self._watch = call.model.deepspeed.steps_taken(), Watch(call.model.tensors)
        self._is_flat = False
        """Whether each batch lies in one buffer."""

    def all_but_the_last(self, in_buckets: bool) -> Generator[Any, Any, Iterator[Any]]:
        """Collective. Yield buckets or named tensors. The last batch's need no other rank, and are returned."""
        self._is_flat = self._call.group.rendezvous("choosing buckets", in_buckets, any)
        cut, started = self._cut(), deque[Gathering]()
        try:
            for batch, following in itertools.zip_longest(cut, cut[1:]):
                if not started:
                    started.append(self._start(batch))
                if following and sum(one.nbytes for one in following) <= self._bucket_bytes:
                    started.append(self._start(following))
                started[0].wait()
                items = self._items(batch, started.popleft(), in_buckets)
                if not following:
                    return items
                for item in items:
                    yield item
                    del item
                    self._call.group.heartbeat()
        finally:
            for gathering in started:  # All ranks have entered it, and the next call needs the group.
                gathering.wait()
        return iter(())

    def _cut(self) -> list[Batch]:
        tensors = self._state.tensors
        if self._is_flat:  # Each name of a tie gets its own bytes.
            tensors = [replace(one, names=[name]) for one in tensors for name in one.names]
        cut = batches(tensors, lambda one: one.nbytes, self._bucket_bytes)
        return [some for batch in cut for some in (_aligned(batch) if self._is_flat else [batch])]

    def _start(self, batch: Batch) -> Gathering:
        call = self._call
        if self._watch.has_stepped or call.model.deepspeed.steps_taken() != self._steps:
            raise ZeroloadError("The model has taken a step since stream() was called. Call it again.")
        if changed := [one.names[0] for one in batch if self._watch.has_changed(one.source)]:
            raise ZeroloadError(f"zeroload has written to {changed[0]} since stream() was called. Call it again.")
        call.model.deepspeed.find_partitions()
        call.executor.synchronize()
        groups = [batch] if self._is_flat else _sharing_buffers(batch)
        gathering = Gathering(call.executor, [[Wanted(t.names[0], t.source, t.dtype) for t in some] for some in groups])
        if overflowed := call.move(gathering.moves):
            raise dtypes.overflow_error(sorted(overflowed), self._state.dtype)
        call.group.rendezvous(f"gathering {batch[0].names[0]}")
        gathering.start()
        return gathering

    def _items(self, batch: Batch, gathering: Gathering, in_buckets: bool) -> Iterator[Any]:
        if self._receives and in_buckets:
            yield entries(batch), gathering.buffers[0]
        elif self._receives:
            views = ((view, len(some) > 1) for some in gathering.tensors for view in some)
            for one, (view, is_shared) in zip(batch, views, strict=True):
                copy = view.to(one.home, copy=is_shared)  # So that a tensor which is kept holds no other's memory.
                yield from ((name, copy) for name in one.names)


def _sharing_buffers(batch: Batch) -> Iterator[Batch]:
    """Small tensors do, so that they travel together."""
    for is_small, alike in itertools.groupby(batch, lambda one: one.nbytes < buckets.THIN_BYTES):
        tensors = list(alike)
        yield from _aligned(tensors) if is_small else ([one] for one in tensors)


def _aligned(tensors: Iterable[Exported]) -> Iterator[Batch]:
    """Cut before each tensor that could not be viewed in its type where it would lie."""
    group: Batch = []
    nbytes = 0
    for one in tensors:
        if nbytes % dtypes.ITEMSIZE[one.dtype]:
            yield group
            group, nbytes = [], 0
        group.append(one)
        nbytes += one.nbytes
    yield group
