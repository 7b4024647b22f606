"""What every collective verb starts with: the ranks assemble, describe the model, and agree that it is the same."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import nn

from zeroload.core.progress import Progress
from zeroload.core.reports import LoadReport, SaveReport
from zeroload.models.deepspeed.gather import move_gathered
from zeroload.models.model import LiveModel
from zeroload.ranks.group import RankGroup
from zeroload.transfer.mover import Mover
from zeroload.transfer.plan import Move

METHODS = ("auto", "direct", "exchange", "gather")


@dataclass
class Call:
    group: RankGroup
    mover: Mover
    model: LiveModel
    method: str
    """As the user asked."""
    cleanup: ExitStack
    started: float
    warnings: list[str] = field(default_factory=list)
    _released: bool = False

    def warn(self, report: LoadReport | SaveReport, *messages: str) -> None:
        """Warnings are issued when the call has ended, since they may be set to raise."""
        report.notes += messages
        self.warnings += messages

    def move(self, moves: Sequence[Move], writing: bool) -> None:
        """Move into the model if `writing`, else out of it."""
        if (writing or self._gathers) and not self._released:
            self._released = True
            self.model.release_gathered()
            self.mover.synchronize()
        with self.mover.progress.counting():
            if self._gathers:
                move_gathered(self.mover, moves, writing)
            else:
                self.mover.move(moves)

    def method_used(self, hooked: int, exchanged_because: str | None, direct_because: str) -> tuple[str, str]:
        """The method to report, and the reason."""
        if self.method == "gather":
            return "gather", "as asked"
        if self._gathers:
            return "gather", "zeroload doesn't know the engine's optimizer"
        if hooked:
            return "gather", f"{hooked} modules have their own hooks; only what those compute on was made whole"
        if exchanged_because:
            return "exchange", exchanged_because
        return "direct", direct_because

    @property
    def _gathers(self) -> bool:
        return self.method == "gather" or self.model.unreachable is not None

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started


@contextmanager
def collective(
    verb: str,
    model: nn.Module,
    engine: Any,
    method: str,
    process_group: dist.ProcessGroup | None,
    timeout: float,
    progress: bool | None,
    **options: object,
) -> Iterator[Call]:
    """`options` are those that all ranks must share; the rest are compared through the plans that they give."""
    started = time.perf_counter()
    group = RankGroup(verb, process_group, timeout)
    bar = Progress(f"zeroload.{verb}", progress if group.rank == 0 else False)
    with group.assembled(), closing(bar), ExitStack() as cleanup:
        if method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(map(repr, METHODS))}, not {method!r}")
        live = LiveModel(model, group.process_group, engine)
        live.join(group, method=method, **options)
        mover = Mover(group, bar, live.memories())
        cleanup.callback(mover.synchronize)
        call = Call(group, mover, live, method, cleanup, started)
        yield call
    for message in call.warnings:
        warnings.warn(message, stacklevel=4)
