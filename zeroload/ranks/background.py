"""Work that all ranks do on a second thread while training goes on: one job at a time in a process.

Nothing of it goes through the training group, since NCCL is not safe from a second thread. Its ranks meet under their
own keys in the store, and trade bytes over a gloo group that torch doesn't know of. So making that group involves no
rank outside it, and `destroy_process_group` leaves it running.
"""

from __future__ import annotations

import ctypes
import datetime
import importlib
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from zeroload.core.errors import RankError, ZeroloadError
from zeroload.ranks.group import RankGroup
from zeroload.ranks.rendezvous import Mailbox, store_of

T = TypeVar("T")

# torch's own default. Ranks enter a collective only when all are ready, so this covers just the transfer.
_GLOO_SECONDS = 1800


@dataclass
class _Line:
    """What the jobs of one training group reuse."""

    store: Any
    group: dist.ProcessGroup | None = None
    timeout: float = 0


_lines: weakref.WeakKeyDictionary[dist.ProcessGroup, _Line] = weakref.WeakKeyDictionary()


class BackgroundGroup(RankGroup):
    """The ranks of `group`, for another thread. It takes collectives only after `connect`."""

    is_on_host = True

    def __init__(self, group: RankGroup) -> None:
        super().__init__(group.verb, group.process_group, group.timeout)
        self._is_connected = False
        if group.process_group is None or group.size == 1:
            return
        # On rank 0 this may be the server, which lives as long as it is held.
        self._store = store_of(group.process_group)
        if group.process_group not in _lines:
            # A connection of its own: a thread that waits for a key blocks all others that use the same one.
            _lines[group.process_group] = _Line(self._store.clone() if hasattr(self._store, "clone") else self._store)
        self._line, self._training = _lines[group.process_group], group.process_group
        self.process_group = dist.ProcessGroup(self._line.store, self.rank, self.size)

    def connect(self) -> None:
        """Collective. Only when bytes must be sent, since gloo joins every rank to every other."""
        if self._is_connected or self.size == 1:
            return
        line = self._line
        kept, line.group = line.group if line.timeout == self.timeout else None, None
        token = self.rendezvous(
            "connecting", kept is not None, lambda notes: None if all(notes) else os.urandom(8).hex()
        )
        self.process_group, self._is_connected = self._new_group(token) if token else kept, True

    def keep_connection(self) -> None:
        """After a job that went well. One that failed may have left its group broken."""
        if self._is_connected:
            self._line.group, self._line.timeout = self.process_group, self.timeout

    def _new_group(self, token: str) -> dist.ProcessGroup:
        store, kind = PrefixStore(f"zeroload/gloo/{token}", self._line.store), dist.ProcessGroup.BackendType.GLOO
        timeout = datetime.timedelta(seconds=min(self.timeout, _GLOO_SECONDS))
        try:
            with self.busy():  # It has its own timeout.
                backend = dist.ProcessGroupGloo(store, self.rank, self.size, timeout)
        except RuntimeError as error:
            raise RankError(
                f"{self.verb}() sends its bytes over gloo, which can't connect the ranks: {error}. "
                "Set GLOO_SOCKET_IFNAME to the interface between the hosts, or use save()."
            ) from error
        group: Any = dist.ProcessGroup(store, self.rank, self.size)
        group._set_default_backend(kind)
        group._register_backend(torch.device("cpu"), kind, backend)
        return group

    def _open_mailbox(self) -> Mailbox:
        return Mailbox(self._training, self._line.store, self.timeout, background=True)


class _Job(Future[Any]):
    """A future that knows whether anyone has seen its outcome."""

    def __init__(self, title: str, place: str, work: Callable[[], Any]) -> None:
        super().__init__()
        self.title, self.place, self.seen = title, _real(place), False
        self.set_running_or_notify_cancel()  # The other ranks count on this one.
        self.thread = threading.Thread(target=self._run, args=(work,), name="zeroload-save", daemon=False)

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error

    def unseen_failure(self) -> BaseException | None:
        """Wait for the end, and for the callbacks, which may look."""
        if self.thread is not threading.current_thread():
            self.thread.join()
        return None if self.seen else self.exception()

    def _run(self, work: Callable[[], Any]) -> None:
        try:
            result = work()
        except BaseException as error:
            self.set_exception(error)
        else:
            self.set_result(result)


_jobs: list[_Job] = []
"""The last one, until something has waited for it."""


def start(title: str, place: str, work: Callable[[], T]) -> Future[T]:
    """Run `work`, which writes to `place`. Call `wait_for_pending_save` before preparing it."""
    job = _Job(title, place, work)
    job.thread.start()
    _jobs.append(job)
    if not threading.main_thread().is_alive():  # Called from an exit handler, so nothing else will wait.
        _at_exit()
    return job


def wait_for_pending_save(place: str | os.PathLike[str] | None = None) -> None:
    """Wait for the running job, and raise its failure unless that was seen. With `place`, only if it writes there."""
    for job in list(_jobs):
        if place is None or _overlap(_real(place), job.place):
            error = job.unseen_failure()
            _jobs.remove(job)
            if error:
                kind = type(error) if isinstance(error, ZeroloadError) else ZeroloadError
                raise kind(
                    f"An earlier {job.title} failed, and its future was not looked at, so this call did nothing. "
                    f"The failure: {error}"
                ) from error


def _real(place: str | os.PathLike[str]) -> str:
    text = os.fspath(place)
    return (text.partition("?")[0] if "://" in text else os.path.realpath(os.path.expanduser(text))).rstrip("/") + "/"


def _overlap(first: str, second: str) -> bool:
    return first.startswith(second) or second.startswith(first)


def _at_exit() -> None:
    while _jobs:
        job = _jobs.pop()
        if error := job.unseen_failure():
            print(f"zeroload: {job.title} failed, and its future was not looked at.", file=sys.stderr)
            traceback.print_exception(error)
            # A job that lost its checkpoint must not end as a success. Python has settled on its status by now, so
            # the C library changes it, once Python has run every other handler and closed its files.
            with suppress(AttributeError, OSError):
                libc = ctypes.CDLL(None)
                libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


os.register_at_fork(after_in_child=_jobs.clear)  # A data loader's workers have no such thread.
with suppress(RuntimeError):  # Raised if Python is exiting already.
    # Unlike `atexit`, this runs while threads can start. The last goes first, so thread pools are still open too.
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
