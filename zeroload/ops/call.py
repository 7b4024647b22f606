"""What every collective verb starts with: the ranks describe the model, assemble, and agree that it is the same."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from zeroload.core.checksums import Damage
from zeroload.core.errors import CheckpointError
from zeroload.core.reports import LoadReport, Progress
from zeroload.models import meta
from zeroload.models.deepspeed.backend import move_gathered
from zeroload.models.model import LiveModel
from zeroload.models.shadow import Model, describe
from zeroload.models.tensors import LiveTensor
from zeroload.ranks.group import RankGroup
from zeroload.transfer.execute import Executor
from zeroload.transfer.tensors import Move, Tensor

METHODS = ("auto", "direct", "exchange", "gather")
_CHANGED = "The model has been changed, and is not fit for use until it is loaded again."


@dataclass
class Call:
    group: RankGroup
    executor: Executor
    model: LiveModel
    method: str
    """As the user asked."""
    cleanup: ExitStack
    started: float
    unfilled: set[int]
    """The ids of the tensors that have just been given memory, until a load has filled them."""
    exchanged_because: str | None = None
    """The first reason that came up for sending bytes between ranks."""
    warnings: list[str] = field(default_factory=list)
    """They are issued when the call has ended, since they may be set to raise."""
    live_sources: dict[Tensor, LiveTensor] = field(default_factory=dict)
    """The sources that are simply another model's tensors."""
    has_written: bool = False
    _released: bool = False

    def warn(self, report: LoadReport, *messages: str) -> None:
        report.notes += messages
        self.warnings += messages

    def note_exchange(self, reason: str | None) -> None:
        self.exchanged_because = self.exchanged_because or reason

    def move(self, moves: Sequence[Move], writing: bool = False) -> set[str]:
        """Collective. Move into the model if `writing`, else out of it. Returns the names whose cast overflowed."""
        self.has_written |= writing
        if (writing or self._gathers) and not self._released:
            self._released = True
            self.model.before_write()
            self.executor.synchronize()
        if self._gathers:
            return move_gathered(self.executor, moves, writing)
        return self.executor.move(moves, counted=True)

    def method_used(self, hooked: int, direct_because: str) -> tuple[str, str]:
        """The method to report, and the reason."""
        if self.method == "gather":
            return "gather", "as asked"
        if self._gathers:
            return "gather", "zeroload doesn't know the engine's optimizer"
        if hooked:
            return "gather", f"{hooked} modules have their own hooks; only what those compute on was made whole"
        return ("exchange", self.exchanged_because) if self.exchanged_because else ("direct", direct_because)

    @property
    def _gathers(self) -> bool:
        return self.method == "gather" or self.model.deepspeed.unreachable is not None

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started


@contextmanager
def collective(
    verb: str,
    model: Model,
    engine: Any,
    method: str,
    process_group: dist.ProcessGroup | None,
    timeout: float,
    progress: bool | None,
    optimizer: Any = None,
    fills: bool = False,
    **options: Any,
) -> Iterator[Call]:
    """`options` are those that all ranks must share; the rest are compared through the plans that they give.

    A call that `fills` the model gives it memory, if it is on the meta device.
    """
    started = time.perf_counter()
    group = RankGroup(verb, process_group, timeout)
    bar = Progress(f"zeroload.{verb}", progress if group.rank == 0 else False)
    call = None
    try:
        with ExitStack() as outer, group.assembled(wait=False), closing(bar), ExitStack() as cleanup:
            if method not in METHODS:
                raise ValueError(f"method must be one of {', '.join(map(repr, METHODS))}, not {method!r}")
            unfilled = outer.enter_context(meta.given_memory(model if fills else None))
            live = describe(model, group.process_group, engine, optimizer=optimizer)
            live.join(group, method=method, **options)
            executor = Executor(group, bar, live.memories())
            cleanup.callback(executor.synchronize)
            call = Call(group, executor, live, method, cleanup, started, unfilled)
            yield call
            executor.finish_checks()
    except CheckpointError as error:
        if call and call.has_written:
            error.args = (f"{error} {_CHANGED}",)
        elif isinstance(error, Damage):
            error.args = (f"{error} The model is unchanged.",)
        raise
    for message in call.warnings:
        warnings.warn(message, stacklevel=4)
