"""Meetings of all ranks, held in the process group's key-value store.

A collective can't serve here: under NCCL one that times out aborts the process, and it can't say who is absent.

Each rank appends a note and counts itself in. The last to arrive reads the notes and posts the verdict, unless a rank
that ran out of patience posted one first. All ranks take whichever verdict came first, so they always agree. A rank
makes a fixed number of requests for each meeting, plus its polls.

Calls are numbered in the store and not by each rank, so a call that only some ranks made leaves none out of step.
"""

from __future__ import annotations

import os
import pickle
import struct
import time
from collections.abc import Callable
from typing import Any

# The store refuses a value over 8 MiB.
_PART_BYTES = 4 << 20
_FRAME = struct.Struct("<II")  # rank, length
# Polls slow down as the wait grows: they add at most a tenth to it, and leave the processor to ranks that work.
# The floor spares the store of a large job.
_POLL_FRACTION, _POLL_SECONDS_PER_RANK, _LONGEST_POLL_SECONDS = 0.1, 50e-6, 0.1
_LEAVING_SECONDS = 10

# Per group, the keys of the last meeting that this process attended, which the next full meeting deletes.
_spent_keys: dict[str, list[str]] = {}


def _prefix() -> str:
    """torchrun's store outlives a restart, and so do dead ranks' notes. Nodes may count restarts differently."""
    one_node = os.environ.get("GROUP_WORLD_SIZE") == "1"
    return "zeroload" + (os.environ.get("TORCHELASTIC_RESTART_COUNT", "") if one_node else "")


def store_of(process_group: Any) -> Any:
    from torch.distributed.distributed_c10d import _get_process_group_store

    return _get_process_group_store(process_group)


class Mailbox:
    """The meetings of one call. Calls in the `background` have their own keys, and so their own numbers."""

    def __init__(
        self, store: Any, group_name: str, rank: int, size: int, timeout: float, background: bool = False
    ) -> None:
        from torch._C._distributed_c10d import PrefixStore

        lane = "/background" * background
        self._store: Any = PrefixStore(_prefix() + lane, store)
        # A call in the foreground may be waiting for this one.
        self._listeners = [self._store, PrefixStore(_prefix(), store)] if background else [self._store]
        self._group_name, self._rank, self._size = group_name + lane, rank, size
        self._timeout = timeout
        self._call = self._store.add("calls", 0)
        self._meetings = 0
        self._all_came = False
        self._payload_key: str | None = None

    def rendezvous(
        self,
        note: object,
        decide: Callable[[list[Any]], object],
        give_up: Callable[[list[int]], object],
        payload: object = None,
    ) -> Any:
        """The verdict: `decide(notes)` if all ranks come, else `give_up(absent ranks)`. Just one rank's counts."""
        key = f"{self._call}/{self._meetings}"
        self._meetings += 1
        old_payload, self._payload_key = self._payload_key, None if payload is None else f"{key}/payload{self._rank}"
        if self._payload_key:
            self._append(self._payload_key, payload)
        self._append(f"{key}/notes", note)
        if self._store.add(f"{key}/count", 1) == self._size:
            notes = self._frames(f"{key}/notes")
            # A job that was killed here before a restart has counted some ranks twice.
            absent = [rank for rank in range(self._size) if rank not in notes]
            self._post(key, not absent, give_up(absent) if absent else decide(self._unpickled(notes)))
            for spent in _spent_keys.get(self._group_name, ()):
                self._store.delete_key(spent)
        elif not self._wait(lambda: self._store.check([f"{key}/author"]), self._timeout):
            came = self._frames(f"{key}/notes")
            self._post(key, False, give_up([rank for rank in range(self._size) if rank not in came]))
        author = int(self._store.get(f"{key}/author"))
        self._all_came, verdict = pickle.loads(self._frames(f"{key}/verdict{author}")[author])
        parts = ("notes", "count", "author", f"verdict{author}", "left")
        _spent_keys[self._group_name] = [f"{key}/{part}" for part in parts]
        if old_payload and self._all_came:
            self._store.delete_key(old_payload)
        return verdict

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
        if self._all_came:
            key = f"{self._call}/{self._meetings - 1}/left"
            if self._store.add(key, 1) < self._size and self._rank == 0:
                self._wait(lambda: self._store.add(key, 0) >= self._size, _LEAVING_SECONDS)

    def _post(self, key: str, all_came: bool, verdict: object) -> None:
        if self._meetings == 1:
            self._store.compare_set("calls", str(self._call), str(self._call + 1))
        self._append(f"{key}/verdict{self._rank}", (all_came, verdict))
        self._store.compare_set(f"{key}/author", "", str(self._rank))

    def _wait(self, done: Callable[[], bool], patience: float) -> bool:
        started = heartbeat = looked = time.monotonic()
        beats = None
        while not done():
            now = time.monotonic()
            if now - looked > min(1.0, patience / 20):
                looked, seen, beats = now, beats, self._store.add("beats", 0)
                if seen is not None and beats != seen:
                    heartbeat = now
                elif now - heartbeat > patience:
                    return False
            pause = max((now - started) * _POLL_FRACTION, self._size * _POLL_SECONDS_PER_RANK)
            time.sleep(min(pause, _LONGEST_POLL_SECONDS))
        return True

    def _append(self, key: str, value: object) -> None:
        data = pickle.dumps(value)
        for start in range(0, len(data), _PART_BYTES):
            part = data[start : start + _PART_BYTES]
            self._store.append(key, _FRAME.pack(self._rank, len(part)) + part)

    def _frames(self, key: str) -> dict[int, bytearray]:
        data, at = memoryview(self._store.get(key)), 0
        by_rank: dict[int, bytearray] = {}
        while at < len(data):
            rank, length = _FRAME.unpack_from(data, at)
            at += _FRAME.size + length
            by_rank.setdefault(rank, bytearray()).extend(data[at - length : at])
        return by_rank
