"""`Average`: a moving average of a model's weights, of which each rank holds its own share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from zeroload.core import dtypes
from zeroload.core.errors import MismatchError, shorten
from zeroload.core.reports import Progress
from zeroload.models.model import LiveModel
from zeroload.models.shadow import Shadow
from zeroload.models.tensors import Part, Shard, Watch, weight_alone
from zeroload.models.transformers.adapters import has_adapters
from zeroload.ops.blend import fraction
from zeroload.ops.call import Call, collective
from zeroload.ranks.group import RankGroup
from zeroload.transfer.blending import Blended, can_blend
from zeroload.transfer.buffers import Buffer, Piece
from zeroload.transfer.execute import Executor
from zeroload.transfer.tensors import Move, Region

_Kept = dict[tuple[str, tuple[Part, ...] | None], torch.Tensor]
"""This rank's run of each shard, by its tensor's name and its parts."""


class Average(Shadow):
    """An exponential moving average of a model's weights, in fp32. Make it and call its methods on every rank.

    It starts from the model's weights as they are now. It serves as the `model` and as the `source` of `load`, `blend`,
    `save`, `verify`, `state_dict` and `stream`, under the model's names.

    Args:
        model: A DeepSpeed engine, or any module.
        decay: The part of the average that each update keeps, or a function of `updates` that gives it.
        device: Where the average is kept, such as "cpu". By default it lies beside the masters, or else the weights.
        engine: As for [`load`][zeroload.load].
        group: As for `load`.
        timeout: As for `load`.

    Attributes:
        updates: How many updates it has had. A save and a load carry this number.
    """

    def __init__(
        self,
        model: nn.Module,
        decay: float | Callable[[int], float] = 0.999,
        device: torch.device | str | None = None,
        *,
        engine: Any = None,
        group: dist.ProcessGroup | None = None,
        timeout: float = 600,
    ) -> None:
        if isinstance(model, Shadow):
            raise TypeError("model must be a torch module or a DeepSpeed engine, not an Average")
        super().__init__(model, engine)
        self.decay, self._group, self._timeout = decay, group, timeout
        with self._calling("Average") as call:
            call.model.require_own_weights("An Average")
            if not callable(decay):
                fraction("decay", decay)
            for tensor in call.model.tensors:
                if tensor.is_opaque or (has_adapters(call.model.module) and tensor.is_frozen):
                    self._borrowed.add(tensor.names[0])
                else:
                    shards = [_with_new_memory(shard, device) for shard in tensor.shards]
                    self._copies[tensor.names[0]] = replace(tensor, shards=shards)
            self._take(call, 1.0)

    def update(self) -> None:
        """Set the average to `decay * average + (1 - decay) * model`. Call it after an optimizer step."""
        with self._calling("Average.update") as call:
            call.model.require_own_weights("An update")
            decay = fraction("decay", self.decay(self.updates) if callable(self.decay) else self.decay)
            self._take(call, 1 - decay)
        self.updates += 1

    @contextmanager
    def applied(self) -> Iterator[None]:
        """In the block, the model computes with the average. Afterwards it has every bit of its own weights again.

        Meanwhile those wait in host memory, and the model can't take a step or be loaded into.
        """
        with ExitStack() as undo:
            with self._calling("Average.applied") as call:
                model, pairs = call.model, self._paired(call.model)
                model.require_own_weights("Another such block")
                model.require_writable()
                call.executor.watch(self._memories())
                moves = [
                    move for one, copy in pairs for move in copy.moves_to(one, one.names[0], weight_alone, weight_alone)
                ]
                written = [tensor for tensor, _ in pairs]
                kept = {
                    (tensor.names[0], shard.parts): shard.weight.read(shard.weight.run).to("cpu", copy=True)
                    for tensor, shard in model.held(written)
                    if shard.weight.run.length
                }
                call.group.rendezvous("keeping the model's weights")
                undo.callback(self._restore, kept)
                if overflowed := call.move(moves, writing=True):
                    raise MismatchError(f"The average is too large for the model's type in {shorten(overflowed)}.")
                model.after_write(call.group, written)
            undo.enter_context(model.holding_an_average())
            yield

    def __reduce__(self) -> NoReturn:
        raise TypeError("A copy of an Average would not follow the model. Use zeroload.save and zeroload.load.")

    def __repr__(self) -> str:
        return f"Average of {len(self._copies):,} tensors after {self.updates:,} updates"

    def _calling(self, verb: str) -> AbstractContextManager[Call]:
        return collective(
            verb, self._model, self._engine, "auto", self._group, self._timeout, False, updates=self.updates
        )

    def _take(self, call: Call, alpha: float) -> None:
        def mixing(has_masks: bool, region: Region) -> Region:
            assert isinstance(region.data, Buffer)
            return region._replace(data=Blended(region.data.pieces[0], alpha, has_masks))

        moves: list[Move] = []
        for tensor, copy in self._paired(call.model):
            for move in tensor.moves_to(copy, copy.names[0], tensor.exact_pieces(), weight_alone):
                if alpha < 1 and can_blend(copy.dtype):
                    move = move._replace(target=move.target.mapped(partial(mixing, not tensor.tensor.requires_grad)))
                moves.append(move)
        call.executor.watch(self._memories())
        call.group.agree(decay=1 - alpha)
        call.executor.move(moves)
        Watch.note(self._copies.values())

    def _restore(self, kept: _Kept) -> None:
        """It needs no other rank, so that an error on one leaves the block at once. Only hpZ's second copies do."""
        group = RankGroup("Average.applied", self._group, self._timeout)
        model = LiveModel(self._model, group.process_group, self._engine)  # A forward pass may have moved tensors.
        executor = Executor(group, Progress("", False), model.memories())
        model.before_write()
        executor.synchronize()
        resized = []
        for tensor, shard in model.held():
            if (own := kept.get((tensor.names[0], shard.parts))) is not None:
                if len(own) == shard.weight.run.length:
                    shard.weight.write(shard.weight.run, own)
                else:
                    resized.append(tensor.names[0])
        model.after_write(group, [tensor for tensor in model.tensors if tensor.names[0] in self._copies])
        if resized:
            raise MismatchError(f"Inside Average.applied(), {shorten(resized)} changed size. All else is restored.")


def _with_new_memory(shard: Shard, device: torch.device | str | None) -> Shard:
    like = shard.updated or shard.weight
    dtype = like.memory.dtype
    dtype = torch.float32 if dtypes.from_torch(dtype) in dtypes.FLOATS and dtype.itemsize < 4 else dtype
    with torch.inference_mode(False):  # Or no update outside that mode could write to it.
        memory = torch.empty(like.run.length, dtype=dtype, device=like.memory.device if device is None else device)
    return shard._replace(weight=Piece(like.placement, like.run, memory), updated=None, has_master=False)
