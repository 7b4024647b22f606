"""Which processes make up a group just now, and which of them have died.

torchrun's store outlives a restart, with the dead ranks' notes in it, and its nodes count restarts differently. So the
processes that start together agree on an epoch, under which they keep all their keys. One that finds its place taken
starts the next epoch. One that doesn't may still be among the dead, so it goes on only when all have seen everyone.

A rank sees by process ids that another on its host has died. A whole host is taken for dead when its pulse stops. Each
host watches only the next, so the cost for a rank doesn't grow with the world.
"""

from __future__ import annotations

import os
import time
from typing import Any

from zeroload.core import processes

PULSE_SECONDS = 1.0
# Long enough for a host that is swapping, or a network that drops out for a moment.
SILENT_SECONDS = 15.0
_NOTHING = b"?"


def peek(store: Any, key: str) -> bytes:
    """Empty if it is absent. Unlike `get`, this never blocks, and takes one request."""
    value = store.compare_set(key, _NOTHING, _NOTHING)
    return b"" if value == _NOTHING else value


class Roster:
    """It lasts as long as its process group, and holds no store, which would keep that alive."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self.epoch = -1
        self.is_complete = False
        self.has_other_hosts = False
        self._has_confirmed = False
        self._host = processes.host(digits=32)
        self._pids: dict[str, dict[int, int]] = {}
        self._next_host = ""

    def assemble(self, store: Any) -> bool:
        """Take the steps that can be taken now. True once all ranks have taken theirs."""
        while not self.is_complete and (epoch := store.add("epoch", 0)) != self.epoch:
            if store.add(f"{epoch}/rank{self._rank}", 1) > 1:
                store.compare_set("epoch", str(epoch), str(epoch + 1))
                continue
            self.epoch, self._has_confirmed = epoch, False
            store.append(f"{epoch}/host{self._host}", f"{self._rank}:{os.getpid()} ")
            if store.add(f"{epoch}/host{self._host}/count", 1) == 1:
                store.append(f"{epoch}/hosts", f"{self._host} ")
            self._sign(store, "joined")
        if not self._has_confirmed and self._have_all(store, "joined"):
            self._has_confirmed = True
            self._sign(store, "confirmed")
        if not self.is_complete and self._has_confirmed and self._have_all(store, "confirmed"):
            self.is_complete = True
            self.has_other_hosts = store.add(f"{self.epoch}/host{self._host}/count", 0) < self._size
        return self.is_complete

    def absent(self, store: Any) -> list[int]:
        """The ranks that `assemble` waits for."""
        signed = peek(store, f"{self.epoch}/{'confirmed' if self._has_confirmed else 'joined'}")
        return sorted(set(range(self._size)).difference(map(int, signed.split())))

    def dead_here(self, store: Any) -> list[int]:
        return [rank for rank, pid in self._processes(store, self._host).items() if processes.is_gone(pid)]

    def pulse(self, store: Any) -> None:
        store.add(f"{self.epoch}/host{self._host}/pulse", 1)

    def next_host(self, store: Any) -> tuple[list[int], int]:
        """Its ranks, and its pulses so far."""
        if not self._next_host:
            hosts = peek(store, f"{self.epoch}/hosts").decode().split()
            self._next_host = hosts[(hosts.index(self._host) + 1) % len(hosts)]
        return [*self._processes(store, self._next_host)], store.add(f"{self.epoch}/host{self._next_host}/pulse", 0)

    def _processes(self, store: Any, host: str) -> dict[int, int]:
        if host not in self._pids:
            pairs = (pair.split(b":") for pair in peek(store, f"{self.epoch}/host{host}").split())
            self._pids[host] = dict(sorted((int(rank), int(pid)) for rank, pid in pairs))
        return self._pids[host]

    def _sign(self, store: Any, stage: str) -> None:
        store.append(f"{self.epoch}/{stage}", f"{self._rank} ")
        store.add(f"{self.epoch}/{stage}/count", 1)

    def _have_all(self, store: Any, stage: str) -> bool:
        return bool(store.add(f"{self.epoch}/{stage}/count", 0) >= self._size)


class Vigil:
    """One rank's watch for deaths, while it waits at one meeting."""

    def __init__(self, roster: Roster, store: Any, hosts_are_in_the_call: bool) -> None:
        """Hosts have a pulse only during a call."""
        self._roster, self._store = roster, store
        self._watches_a_host = hosts_are_in_the_call and roster.has_other_hosts
        self._pulses, self._silent_seconds, self._last_look = -1, 0.0, time.monotonic()

    def dead(self) -> list[int]:
        if (dead := self._roster.dead_here(self._store)) or not self._watches_a_host:
            return dead
        (ranks, pulses), now = self._roster.next_host(self._store), time.monotonic()
        # A long pause of this rank's own, as when the job was suspended, says nothing of that host.
        passed, self._last_look = min(now - self._last_look, 2 * PULSE_SECONDS), now
        self._pulses, self._silent_seconds = pulses, self._silent_seconds + passed if pulses == self._pulses else 0.0
        return ranks if self._silent_seconds > SILENT_SECONDS else []
