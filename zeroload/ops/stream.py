"""`state_dict` and `stream`: live → whole tensors."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from zeroload.core import dtypes
from zeroload.core.names import Patterns, Rename
from zeroload.core.runs import Placement
from zeroload.formats import plain
from zeroload.formats.layout import parse_size
from zeroload.models.shadow import Model
from zeroload.models.state import ModelState, StateOptions
from zeroload.ops.call import Call, collective
from zeroload.ops.streaming import Entry, Streaming, entries
from zeroload.ranks.group import Withdrawal
from zeroload.transfer.memory import as_tensor
from zeroload.transfer.tensors import Move, Tensor


def state_dict(
    model: Model,
    *,
    dtype: torch.dtype | None = None,
    rank: int | None = 0,
    names: str = "model",
    rename: Rename = None,
    include: Patterns = None,
    exclude: Patterns = None,
    trainable_only: bool = False,
    adapter: str | None = None,
    merge_lora: bool = False,
    engine: Any = None,
    method: str = "auto",
    group: dist.ProcessGroup | None = None,
    timeout: float = 600,
    progress: bool | None = None,
) -> dict[str, Any]:
    """A model's state dict, as whole copies in CPU memory. Call it on every rank.

    The other arguments are those of [`save`][zeroload.save].

    Args:
        rank: The rank that gets the copies, or None for all.
        names: As for [`stream`][zeroload.stream].

    Returns:
        The state dict, or `{}` on the ranks that get none.
    """
    options = StateOptions(dtype, rename, include, exclude, trainable_only, adapter, merge_lora)
    shared: dict[str, Any] = {
        "dtype": dtype,
        "rank": rank,
        "names": names,
        "adapter": adapter,
        "merge_lora": merge_lora,
    }
    with collective("state_dict", model, engine, method, group, timeout, progress, **shared) as call:
        state = _described(call, options, names, rank)
        where = call.executor.everyone if rank is None else Placement.on(rank)
        home = "cpu" if call.group.rank in where.ranks else "meta"
        copies = [torch.empty(one.source.shape, dtype=dtypes.to_torch(one.dtype), device=home) for one in state.tensors]
        pairs = list(zip(state.tensors, copies, strict=True))
        moves = [Move(one.names[0], one.source, Tensor.in_memory(copy, where), one.source.whole) for one, copy in pairs]
        if overflowed := call.move(moves):
            raise dtypes.overflow_error(sorted(overflowed), state.dtype)
    if home == "meta":
        return {}
    values = {name: copy for one, copy in pairs for name in one.names}
    values |= {name: plain.thaw(value, as_tensor) for name, value in state.extra_state.items()} | state.not_plain
    return {name: values[name] for name in state.names if name in values}


def stream(
    model: Model,
    *,
    dtype: torch.dtype | None = None,
    names: str = "model",
    rank: int | None = None,
    bucket_size: int | str = "32MB",
    rename: Rename = None,
    include: Patterns = None,
    exclude: Patterns = None,
    trainable_only: bool = False,
    adapter: str | None = None,
    merge_lora: bool = False,
    engine: Any = None,
    method: str = "auto",
    group: dist.ProcessGroup | None = None,
    timeout: float = 600,
    progress: bool | None = None,
) -> Stream:
    """A model's tensors, whole and a few at a time. Call it and iterate on every rank, and don't train meanwhile.

    The other arguments are those of [`save`][zeroload.save].
    With `merge_lora`, a PEFT model gives its base model's names and weights, with the adapter added to them.

    Args:
        names: "model" for those of the model's state dict. "checkpoint" for the names and shapes that `save` writes
            to a folder, which inference engines expect. `rename` applies to either.
        rank: The one rank that gets the tensors, or None for all. On the others, the stream yields nothing.
        bucket_size: How much is gathered at a time, in bytes or as in "32MB".

    Returns:
        An iterator of each name with a copy of its tensor, on the model's device.
    """
    options = StateOptions(dtype, rename, include, exclude, trainable_only, adapter, merge_lora)
    shared: dict[str, Any] = {
        "dtype": dtype,
        "rank": rank,
        "names": names,
        "adapter": adapter,
        "merge_lora": merge_lora,
    }
    shared["bucket_size"] = bucket_size

    def running() -> Generator[Any, Any, None]:
        """It yields the metadata, is sent whether buckets are wanted, and then yields those or the tensors."""
        try:
            with collective("stream", model, engine, method, group, timeout, progress, **shared) as call:
                bucket_bytes, state = parse_size(bucket_size, "bucket_size"), _described(call, options, names, rank)
                streaming = Streaming(call, state, bucket_bytes, receives=rank in (None, call.group.rank))
                last = yield from streaming.all_but_the_last((yield entries(state.tensors)))
        except Withdrawal as withdrawal:
            if withdrawal.rank != rank:  # Else nobody is left to send to.
                raise
        else:
            for item in last:  # noqa: UP028 - it is sent values
                yield item

    return Stream(running())


class Stream(Iterator[tuple[str, torch.Tensor]]):
    """What [`stream`][zeroload.stream] returns: an iterator of `(name, tensor)`, which can be gone through once.

    To stop early, drop it, call `close`, or leave its `with` block.

    Attributes:
        metadata: The `(name, shape, dtype)` of every tensor, in order. All ranks have it before any weight moves.
    """

    def __init__(self, running: Generator[Any, bool | None, None]) -> None:
        self.metadata: list[Entry] = next(running)
        self._running = running
        self._in_buckets: bool | None = None

    def __next__(self) -> tuple[str, torch.Tensor]:
        return self._following(in_buckets=False)

    def buckets(self) -> Iterator[tuple[list[Entry], torch.Tensor]]:
        """Yield the same tensors in buckets, each ready for one broadcast.

        A bucket is some entries of `metadata`, and a new `uint8` tensor with their bytes end to end, on the device
        that the process group uses. It has at most `bucket_size` bytes, or else just one tensor.
        """
        with self, suppress(StopIteration):
            while True:
                yield self._following(in_buckets=True)

    def close(self) -> None:
        """Stop early. It waits for no other rank."""
        self._running.close()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _following(self, in_buckets: bool) -> Any:
        if self._in_buckets not in (None, in_buckets):
            raise ValueError("A stream gives either tensors or buckets, and only once. Call zeroload.stream again.")
        self._in_buckets = in_buckets
        return self._running.send(in_buckets)


def _described(call: Call, options: StateOptions, names: str, rank: int | None) -> ModelState:
    if rank is not None and (isinstance(rank, bool) or rank not in call.group.ranks):
        raise ValueError(f"rank must be None or from 0 to {call.group.size - 1}, not {rank!r}")
    if names not in ("model", "checkpoint"):
        raise ValueError(f"names must be 'model' or 'checkpoint', not {names!r}")
    if options.adapter is not None and not options.merge_lora and names == "model":
        raise ValueError("adapter= picks the adapter for merge_lora=True. Without it, include= picks tensors by name.")
    state = ModelState(call.model, call.executor, options, "model" if names == "model" else "checkpoint")
    if names == "checkpoint" and state.view.untied:
        call.warnings.append(
            "The adapter changes only one side of a tie, so the merged model has two weights there. Whatever receives "
            "them needs tie_word_embeddings=False in its config, or it will ignore one."
        )
    call.executor.progress.expect(sum(tensor.source.nbytes for tensor in state.tensors))
    return state
