"""The ranks of one collective call: they go on together, or all raise the same error."""

from __future__ import annotations

import hashlib
import itertools
import logging
import pickle
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from zeroload.core.errors import RankError, ZeroloadError, shorten
from zeroload.ranks.rendezvous import QUIET_SECONDS, Mailbox, store_of

if TYPE_CHECKING:
    import torch.distributed as dist

T = TypeVar("T")
_START = "starting"
_log = logging.getLogger("zeroload")


class _Failure(NamedTuple):
    error: Exception


class Withdrawal(RankError):
    """A rank has left a call that it makes step by step."""

    rank: int


class RankGroup:
    """Those of `process_group`, or else of the world. If there is neither, or if it is `alone`, it has one rank."""

    is_on_host = False
    """Whether its collectives take host memory, whatever the model's device."""

    def __init__(self, verb: str, process_group: dist.ProcessGroup | None, timeout: float, alone: bool = False) -> None:
        if isinstance(timeout, bool) or not isinstance(timeout, int | float):
            raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
        if not timeout > 0:
            raise ValueError(f"timeout must be above 0, not {timeout}")
        process_group, self.is_world = (None, True) if alone else _resolved(process_group)
        self.verb, self.process_group, self.timeout = verb, process_group, timeout
        self.rank, self.size = (process_group.rank(), process_group.size()) if process_group is not None else (0, 1)
        self.ranks = range(self.size)
        self._mailbox: Mailbox | None = None
        self._failure: Exception | None = None
        self._last_beat = 0.0
        self._hosts: list[list[int]] = []

    @contextmanager
    def assembled(self, wait: bool = True) -> Iterator[None]:
        """The span of the call: all ranks enter it, and all leave it the same way.

        Without `wait`, the block's first rendezvous is the start, and nothing that ranks share may be touched before.
        """
        try:
            if wait:
                self.rendezvous(_START)
            with self.together():
                yield
            self.rendezvous("finishing")
        except GeneratorExit:
            self._withdraw()
            raise
        finally:
            self._failure = self._failure or ZeroloadError(f"this call of {self.verb}() has ended")
            if self._mailbox:
                with suppress(RankError), self._using_store():
                    self._mailbox.leave()

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error in the block leaves it only when every rank has stopped work and knows of it."""
        try:
            yield
        except Exception as error:
            if self._failure or self.size == 1:
                raise
            try:
                self.rendezvous("failing", _Failure(_portable(error)))
            except Exception as agreed:
                if _signature(agreed) != _signature(error):
                    raise agreed from error
            raise

    def rendezvous(
        self, step: str, note: Any = None, decide: Callable[[list[Any]], T] | None = None, payload: object = None
    ) -> T:
        """Wait for all ranks. One of them runs `decide` on all the notes, and every rank gets the result.

        A `payload` goes only to the ranks that ask for it before the next meeting.
        """
        if self._failure:
            raise self._failure

        def judge(notes: list[tuple[str, Any]]) -> Any:
            try:
                _check(notes)
                return decide([note for _, note in notes]) if decide else None
            except Exception as error:
                return _Failure(_portable(error))

        if self.size == 1:
            return decide([note]) if decide else None  # type: ignore[return-value]
        with self._using_store():
            absence = _Absence(self.rank, self.verb, step if self._mailbox else _START, self.timeout)
            self._mailbox = self._mailbox or self._open_mailbox()
            verdict = self._mailbox.rendezvous((f"{self.verb}(), {step}", note), judge, absence, payload)
        if isinstance(verdict, _Failure):
            self._failure = verdict.error
            raise verdict.error
        return verdict

    def agree(self, **values: object) -> None:
        """Raise `RankError` unless every rank has the same values. Each keyword says what its value is."""

        def compare(notes: list[dict[str, str]]) -> None:
            for what in notes[0]:
                groups = ranks_by_value(note[what] for note in notes)
                if len(groups) > 1:
                    found = shorten((f"{name_ranks(ranks)}: {value}" for value, ranks in groups.items()), "; ")
                    raise RankError(
                        f"The ranks disagree on the {what.replace('_', ' ')} ({found}). "
                        f"Every rank must call {self.verb}() with the same model and arguments."
                    )

        self.rendezvous(f"comparing {', '.join(values)}", {what: str(value) for what, value in values.items()}, compare)

    def share(self, step: str, value: T | None, source: int = 0) -> T:
        """Give every rank the value of rank `source`."""
        return self.rendezvous(step, value if self.rank == source else None, lambda notes: notes[source])

    def gather(self, step: str, value: T, to: int) -> list[T]:
        """Every rank's value on rank `to`, and [] elsewhere, so that only one rank pays for their size."""
        self.rendezvous(step, value)
        if self._mailbox is None:
            return [value]
        with self._using_store():
            return [note for _, note in self._mailbox.last_notes()] if self.rank == to else []

    def payload(self, rank: int) -> Any:
        """The one that another rank brought to the last meeting."""
        assert self._mailbox
        with self._using_store():
            return self._mailbox.payload(rank)

    def hosts(self) -> list[list[int]]:
        """The ranks on each host. The first use is collective."""
        self._hosts = self._hosts or self.rendezvous(
            "finding hosts", host_id(), lambda ids: [*ranks_by_value(ids).values()]
        )
        return self._hosts

    def union(self, step: str, names: Iterable[str]) -> set[str]:
        return self.rendezvous(step, set(names), lambda notes: set().union(*notes))

    def connect(self) -> None:
        """Collective, before `process_group` carries any bytes. One that trains is connected already."""

    def heartbeat(self) -> None:
        """Note progress, so that the ranks that wait for this one don't time out."""
        now = time.monotonic()
        if self._mailbox and now - self._last_beat > min(1.0, self.timeout / 10):
            self._last_beat = now
            with self._using_store():
                self._mailbox.beat()

    @contextmanager
    def busy(self, gauge: Callable[[], float] = time.monotonic) -> Iterator[None]:
        """Count the block as progress, for as long as `gauge` moves.

        The clock is a gauge only for work that ends by itself when it stalls, such as a download.
        """
        done = threading.Event()

        def beat() -> None:
            last = gauge()
            with suppress(RankError):  # The next meeting raises it.
                while not done.wait(min(1.0, self.timeout / 10)):
                    if last != (last := gauge()):
                        self.heartbeat()

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def working(self) -> AbstractContextManager[None]:
        """`busy`, for code that can't report its progress: a thread that is stuck on its storage gets no CPU time."""
        if self.size == 1:
            return nullcontext()
        if not hasattr(time, "pthread_getcpuclockid"):
            return self.busy()
        return self.busy(partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident())))

    @contextmanager
    def _using_store(self) -> Iterator[None]:
        from torch.distributed import DistError

        try:
            yield
        except DistError as error:
            cause = str(error).partition("\n")[0]
            self._failure = RankError(
                f"The process group's store no longer answers, so its host (mostly rank 0) has died: {cause}"
            )
            raise self._failure from error

    def _withdraw(self) -> None:
        """It doesn't wait, since the garbage collector may do it, at a moment when the others wait for this rank."""
        error = Withdrawal(
            f"Rank {self.rank} stopped iterating over {self.verb}() before this one. Every rank must go equally far, "
            "also those that get nothing."
        )
        error.rank = self.rank
        if self._mailbox and not self._failure:
            with suppress(RankError), self._using_store():
                self._mailbox.withdraw(_Failure(error))

    def _open_mailbox(self) -> Mailbox:
        assert self.process_group is not None
        return Mailbox(self.process_group, store_of(self.process_group), self.timeout)


class _Absence(NamedTuple):
    rank: int
    verb: str
    step: str
    timeout: float

    def mention(self, ranks: list[int]) -> None:
        what = "to call it, as every rank must" if self.step == _START else f"({self.step})"
        _log.warning(
            f"Rank {self.rank} has waited {QUIET_SECONDS} s in zeroload.{self.verb}() for {_who(ranks)} {what}. "
            f"It gives up after {self.timeout:g} s."
        )

    def verdict(self, ranks: list[int], have_died: bool) -> _Failure:
        who, verb = _who(ranks), self.verb
        if have_died and self.step == _START:
            message = (
                f"{who} ended or died without calling {verb}(). Every rank must call it: don't put it under "
                "`if rank == 0:`. Otherwise, see the log there."
            )
        elif have_died:
            message = (
                f"{who} died, or lost the network, while the others were in {verb}() ({self.step}). See the log there, "
                "and the system's for a kill for lack of memory. The job must be started again."
            )
        elif self.step == _START:
            message = (
                f"{who} did not call {verb}() within {self.timeout:g} s. Every rank must call it: "
                "don't put it under `if rank == 0:`. If they are only slow, raise timeout=."
            )
        else:
            message = (
                f"{who} made no progress in {verb}() for {self.timeout:g} s ({self.step}), and may have "
                "stalled on its storage. See that rank's log; if it is only slow, raise timeout=."
            )
        return _Failure(RankError(message))


def _who(ranks: list[int]) -> str:
    return name_ranks(ranks) if ranks else "a rank"


def digest(value: object) -> str:
    """A short stand-in for a long description, for `RankGroup.agree`."""
    return "digest " + hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:16]


def ranks_by_value(values: Iterable[T]) -> dict[T, list[int]]:
    """The ranks that have each distinct value."""
    groups = defaultdict(list)
    for rank, value in enumerate(values):
        groups[value].append(rank)
    return dict(groups)


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 3', or 'ranks 0-5, 7'."""
    ranks = list(ranks)
    spans = [[rank for _, rank in span] for _, span in itertools.groupby(enumerate(ranks), lambda at: at[1] - at[0])]
    text = shorten(f"{span[0]}-{span[-1]}" if len(span) > 1 else span[0] for span in spans)
    return f"rank {text}" if len(ranks) == 1 else f"ranks {text}"


def host_id() -> tuple[str, bytes]:
    """Containers on different machines can have one name, and those on one machine have one boot id."""
    try:
        return socket.gethostname(), Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        return socket.gethostname(), b""


def _check(notes: list[tuple[str, Any]]) -> None:
    errors = {rank: note.error for rank, (_, note) in enumerate(notes) if isinstance(note, _Failure)}
    if errors:
        first = next(iter(errors.values()))
        alike = [rank for rank, error in errors.items() if _signature(error) == _signature(first)]
        if len(alike) < len(notes) and len(first.args) == 1 and isinstance(first.args[0], str):
            first.args = (f"On {name_ranks(alike)}: {first.args[0]}",)
        raise first
    steps = ranks_by_value(step for step, _ in notes)
    if len(steps) > 1:
        verbs = ranks_by_value(step.partition(",")[0] for step, _ in notes)
        steps = verbs if len(verbs) > 1 else steps
        found = shorten((f"{name_ranks(ranks)} in {step}" for step, ranks in steps.items()), "; ")
        raise RankError(f"The ranks are not in the same call: {found}. All must make the same calls in the same order.")


def _signature(error: Exception) -> tuple[type, str]:
    return type(error), str(error)


def _portable(error: Exception) -> Exception:
    """The error as other ranks will get it."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return ZeroloadError(f"{type(error).__name__}: {error}")


def _resolved(process_group: object) -> tuple[dist.ProcessGroup | None, bool]:
    """The process group to use, and whether it is the whole world."""
    import torch.distributed as dist

    if process_group is None and dist.is_available() and dist.is_initialized():
        process_group = dist.group.WORLD
    if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that this rank belongs to, not {process_group!r}")
    return process_group, process_group is None or process_group.size() == dist.get_world_size()
