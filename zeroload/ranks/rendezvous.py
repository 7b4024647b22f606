"""Meetings of all ranks, held in the process group's key-value store.

A collective can't serve here: under NCCL one that times out aborts the process, and it can't say who is absent.

Each rank appends a note and counts itself in. The last to arrive reads the notes and posts the verdict, unless a rank
that ran out of patience posted one first. All ranks take whichever verdict came first, so they always agree. The last
waits for three answers from the store, and the others for one and their polls. They poll since a blocking wait would
hold the store's connection, which NCCL's threads share, and would ignore Ctrl-C.

Calls are numbered in the store and not by each rank, so a call that only some ranks made leaves none out of step.
"""

from __future__ import annotations

import pickle
import struct
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from zeroload.ranks.roster import PULSE_SECONDS, Roster, Vigil, peek

T = TypeVar("T")

# The store refuses a value over 8 MiB.
_PART_BYTES = 4 << 20
# A part's rank, and the bytes left of its value. So no two parts are equal, of which FileStore would drop one.
_FRAME = struct.Struct("<II")
# Polls slow down as the wait grows: they add at most a tenth to it, and leave the processor to ranks that work.
# The floor spares the store of a large job.
_POLL_FRACTION, _POLL_SECONDS_PER_RANK, _LONGEST_POLL_SECONDS = 0.1, 50e-6, 0.1
_LEAVING_SECONDS = 10
QUIET_SECONDS = 20
"""How long a rank waits, with no progress anywhere, before it says for whom."""


@dataclass
class _Keys:
    """Of the meetings that this process has attended in one group."""

    in_use: list[str] = field(default_factory=list)
    spent: list[str] = field(default_factory=list)
    """All ranks have come to a later meeting. The first to come to the next has time to delete them."""


class Absence(Protocol):
    """What to do about ranks that don't come."""

    def mention(self, ranks: list[int]) -> None: ...

    def verdict(self, ranks: list[int], have_died: bool) -> object: ...


_groups: weakref.WeakKeyDictionary[Any, tuple[Roster, dict[bool, _Keys]]] = weakref.WeakKeyDictionary()


def store_of(process_group: Any) -> Any:
    from torch.distributed.distributed_c10d import _get_process_group_store

    return _get_process_group_store(process_group)


def _under(prefix: str, store: Any) -> Any:
    from torch._C._distributed_c10d import PrefixStore

    return PrefixStore(prefix, store)


def _pulse(roster: Roster, store: Any, ended: threading.Event) -> None:
    from torch.distributed import DistError

    with suppress(DistError):  # The next meeting raises it.
        while not ended.wait(PULSE_SECONDS):
            roster.pulse(store)


class Mailbox:
    """The meetings of one call. Calls in the `background` have their own keys, and so their own numbers."""

    def __init__(self, process_group: Any, store: Any, timeout: float, background: bool = False) -> None:
        self._rank, self._size, self._timeout = process_group.rank(), process_group.size(), timeout
        if process_group not in _groups:
            _groups[process_group] = Roster(self._rank, self._size), defaultdict(_Keys)
        self._roster, keys = _groups[process_group]
        self._keys, self._is_background = keys[background], background
        self._store = self._root = _under(f"zeroload/{self._size}", store)  # A restart may have another size.
        self._listeners: list[Any] = []
        self._call = self._meetings = 0
        self._all_came = False
        self._payload_key: str | None = None
        self._stop_pulse: Callable[[], object] = lambda: None

    def rendezvous(
        self, note: object, decide: Callable[[list[Any]], object], absence: Absence, payload: object = None
    ) -> Any:
        """The verdict: `decide(notes)` if all ranks come, else that of `absence`. Just one rank's counts."""
        if not self._listeners and not self._enter(absence):
            return absence.verdict(self._roster.absent(self._root), False)
        key = f"{self._call}/{self._meetings}"
        self._meetings += 1
        old_payload, self._payload_key = self._payload_key, None if payload is None else f"{key}/payload{self._rank}"
        if self._payload_key:
            self._append(self._payload_key, payload)
        self._append(f"{key}/notes", note)
        count = self._store.add(f"{key}/count", 1)
        for spent in self._keys.spent if count == 1 else ():
            self._store.delete_key(spent)
        if count == self._size:
            posted = self._post(key, True, decide(self._unpickled(self._frames(f"{key}/notes"))))
        else:
            posted = self._wait_for_verdict(key, absence)
        (author, length), data = _FRAME.unpack_from(posted), posted[_FRAME.size :]
        rest = [f"{key}/rest{author}"] if len(data) < length else []
        self._all_came, verdict = pickle.loads(data + self._frames(*rest)[author] if rest else data)
        self._keys.spent = self._keys.in_use if self._all_came else []
        self._keys.in_use = [f"{key}/notes", f"{key}/count", f"{key}/verdict", *rest]
        if old_payload and self._all_came:
            self._store.delete_key(old_payload)
        return verdict

    def _enter(self, absence: Absence) -> bool:
        """Find this call's keys. Only a process's first call has to wait for that."""
        roster, root = self._roster, self._root

        def mention() -> None:
            if self._is_first_to_mention(f"{roster.epoch}/assembling"):
                absence.mention(roster.absent(root))

        if not self._wait(lambda: roster.assemble(root), self._timeout, mention):
            return False
        foreground = _under(str(roster.epoch), root)
        self._store = _under("background", foreground) if self._is_background else foreground
        # A call in the foreground may be waiting for this one.
        self._listeners = [self._store, foreground] if self._is_background else [foreground]
        self._call = self._store.add("calls", 0)
        if roster.has_other_hosts:
            ended = threading.Event()
            self._stop_pulse = weakref.finalize(self, ended.set)
            threading.Thread(target=_pulse, args=(roster, root, ended), name="zeroload-pulse", daemon=True).start()
        return True

    def _wait_for_verdict(self, key: str, absence: Absence) -> bytes:
        # Beside a call in the background, the user's own code may keep a host's pulse from running.
        vigil, dead = Vigil(self._roster, self._root, self._meetings > 1 and not self._is_background), list[int]()

        def absent() -> list[int]:
            came = self._frames(f"{key}/notes")
            return [rank for rank in range(self._size) if rank not in came]

        def mention() -> None:
            if self._is_first_to_mention(key):
                absence.mention(absent())

        def is_hopeless() -> bool:
            dead.extend(vigil.dead())
            return bool(dead)

        posted = self._wait(lambda: peek(self._store, f"{key}/verdict"), self._timeout, mention, is_hopeless)
        return posted or self._post(key, False, absence.verdict(dead or absent(), bool(dead)))

    def _is_first_to_mention(self, key: str) -> bool:
        return bool(self._store.add(f"{key}/mentioned", 1) == 1)

    def withdraw(self, verdict: object) -> None:
        """Stay away from the next meeting, and settle its verdict at once."""
        self._all_came, self._meetings = False, self._meetings + 1
        self._post(f"{self._call}/{self._meetings - 1}", False, verdict)

    def payload(self, rank: int) -> Any:
        """What that rank brought to the last meeting."""
        return pickle.loads(self._frames(f"{self._call}/{self._meetings - 1}/payload{rank}")[rank])

    def last_notes(self) -> list[Any]:
        """Those of the last meeting, to which all came. They stay until all have come to the next."""
        return self._unpickled(self._frames(f"{self._call}/{self._meetings - 1}/notes"))

    def _unpickled(self, notes: dict[int, bytearray]) -> list[Any]:
        return [pickle.loads(notes[rank]) for rank in range(self._size)]

    def beat(self) -> None:
        """Show the ranks that wait that work is advancing."""
        for store in self._listeners:
            store.add("beats", 1)

    def leave(self) -> None:
        """Rank 0 may host the store, so it stays until the others have read the last verdict."""
        self._stop_pulse()
        if self._all_came:
            key = f"{self._call}/{self._meetings - 1}/left"
            self._keys.in_use.append(key)
            if self._store.add(key, 1) < self._size and self._rank == 0:
                self._wait(lambda: self._store.add(key, 0) >= self._size, _LEAVING_SECONDS)

    def _post(self, key: str, all_came: bool, verdict: object) -> bytes:
        """Returns the verdict that counts, or as much of it as one value holds."""
        if self._meetings == 1:
            self._store.compare_set("calls", str(self._call), str(self._call + 1))
        data = pickle.dumps((all_came, verdict))
        self._append_bytes(f"{key}/rest{self._rank}", data[_PART_BYTES:])
        return self._store.compare_set(f"{key}/verdict", "", _FRAME.pack(self._rank, len(data)) + data[:_PART_BYTES])

    def _wait(
        self,
        look: Callable[[], T],
        patience: float,
        mention: Callable[[], None] | None = None,
        is_hopeless: Callable[[], bool] = lambda: False,
    ) -> T:
        """What `look` gives, once that is true, or once no rank has made progress for so many seconds."""
        started = heartbeat = looked = time.monotonic()
        beats = None
        while not (found := look()):
            now = time.monotonic()
            if now - looked > min(1.0, patience / 20):
                looked, seen, beats = now, beats, self._store.add("beats", 0)
                if seen is not None and beats != seen:
                    heartbeat = now
                if is_hopeless() or now - heartbeat > patience:
                    break
                if mention and now - heartbeat > QUIET_SECONDS:
                    mention()
                    mention = None
            pause = max((now - started) * _POLL_FRACTION, self._size * _POLL_SECONDS_PER_RANK)
            time.sleep(min(pause, _LONGEST_POLL_SECONDS))
        return found

    def _append(self, key: str, value: object) -> None:
        self._append_bytes(key, pickle.dumps(value))

    def _append_bytes(self, key: str, data: bytes) -> None:
        for start in range(0, len(data), _PART_BYTES):
            self._store.append(key, _FRAME.pack(self._rank, len(data) - start) + data[start : start + _PART_BYTES])

    def _frames(self, key: str) -> dict[int, bytearray]:
        data, at = memoryview(peek(self._store, key)), 0
        by_rank: dict[int, bytearray] = {}
        while at < len(data):
            rank, left = _FRAME.unpack_from(data, at)
            length = min(left, _PART_BYTES)
            at += _FRAME.size + length
            by_rank.setdefault(rank, bytearray()).extend(data[at - length : at])
        return by_rank
