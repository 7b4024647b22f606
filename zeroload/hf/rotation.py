"""`save_total_limit`, under which a run that has diverged never displaces the checkpoints from before that."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import trainer as stock

from zeroload.cluster.team import Team
from zeroload.errors import UnsupportedError
from zeroload.live.model import LiveModel
from zeroload.runs import Run
from zeroload.transfer import access

# The look takes a byte or two of memory for each.
_BLOCK_ELEMENTS = 1 << 22


class Rotation:
    """Follows one `train()`. Making one and `after_saving` are collective."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._diverged = trainer, list[Path]()
        # A mask may hold infinities on purpose.
        self._infinite = self._count()[1] if trainer.args.save_total_limit else 0

    def after_saving(self, team: Team, checkpoint: Path) -> None:
        args, best = self._trainer.args, self._trainer.state.best_model_checkpoint
        if not args.save_total_limit:
            return
        undefined, infinite = self._count()
        has_diverged = team.meet("looking for NaN", bool(undefined) or infinite > self._infinite, any)
        # Of the checkpoints that have diverged, only the newest stays, and it doesn't count.
        for old in self._diverged if args.should_save else ():
            if old not in (checkpoint, best and Path(best)):
                shutil.rmtree(old, ignore_errors=True)
        self._diverged = [checkpoint] * has_diverged
        if args.should_save and not has_diverged:
            stock.rotate_checkpoints(str(checkpoint.parent), args.save_total_limit, best, use_mtime=True)

    def _count(self) -> tuple[int, int]:
        """The NaNs and the infinities in this rank's share of what is trained."""
        counts: dict[torch.device, torch.Tensor] = {}
        for values in _trained_values(self._trainer.model_wrapped):
            found = torch.stack([values.isnan().sum(), values.isinf().sum()])
            counts[values.device] = found + counts.get(values.device, 0)
        return sum(int(one[0]) for one in counts.values()), sum(int(one[1]) for one in counts.values())


def _trained_values(engine: Any) -> Iterator[torch.Tensor]:
    try:
        model = LiveModel(engine, dist.group.WORLD)
    except UnsupportedError:
        yield from (getattr(one, "ds_tensor", one).detach() for one in engine.parameters() if one.requires_grad)
        return
    for piece in (shard.weight for _, shard in model.held() if shard.tensor.requires_grad):
        for start in range(piece.run.offset, piece.run.stop, _BLOCK_ELEMENTS):
            run = Run(start, min(_BLOCK_ELEMENTS, piece.run.stop - start))
            yield access.read(piece, run, partial(torch.empty, run.length, dtype=piece.memory.dtype, device="cpu"))
