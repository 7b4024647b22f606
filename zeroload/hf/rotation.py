"""`save_total_limit`, under which a run that has diverged never displaces the checkpoints from before that."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from transformers import trainer as stock

from zeroload.hf.replacing import count_not_finite
from zeroload.ranks.group import RankGroup


class Rotation:
    """Follows one `train()`. Making one and `after_saving` are collective."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._diverged = trainer, list[Path]()
        # A mask may hold infinities on purpose.
        self._infinite = count_not_finite(trainer.model_wrapped)[1] if trainer.args.save_total_limit else 0

    def after_saving(self, group: RankGroup, checkpoint: Path) -> None:
        args, best = self._trainer.args, self._trainer.state.best_model_checkpoint
        if not args.save_total_limit:
            return
        undefined, infinite = count_not_finite(self._trainer.model_wrapped)
        has_diverged = group.rendezvous("looking for NaN", bool(undefined) or infinite > self._infinite, any)
        # Of the checkpoints that have diverged, only the newest stays, and it doesn't count.
        for old in self._diverged if args.should_save else ():
            if old not in (checkpoint, best and Path(best)):
                shutil.rmtree(old, ignore_errors=True)
        self._diverged = [checkpoint] * has_diverged
        if args.should_save and not has_diverged:
            stock.rotate_checkpoints(str(checkpoint.parent), args.save_total_limit, best, use_mtime=True)
