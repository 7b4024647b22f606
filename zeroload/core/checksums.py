"""Checking a file's CRC-32s from the reads that a call makes anyway, however the ranks divide them.

A checksum covers a block: a tensor, or a storage of a torch file. A CRC is linear. Shift each piece's by the bytes that
follow it in the block, and the XOR of pieces that lie end to end is the block's. So each rank notes the pieces that it
reads in a `Ledger`, and the ranks add theirs up when they meet. What none of them has read of a block is read last.

Memory is a few numbers for each piece.
"""

from __future__ import annotations

import bisect
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

from zeroload.core.catalog import Location, Readable
from zeroload.core.errors import CheckpointError, shorten
from zeroload.core.reports import format_bytes

__all__ = ["Block", "Checked", "Damage", "Ledger", "crc32", "shift"]

# It is still in the CPU's last cache when the read returns. Smaller ones are checked no faster, and slow a disk down.
_CHUNK_BYTES = 8 << 20
# To complete a block, a call reads as much again as it needed of it. On top of that it spends this, a second or less.
SPARE_BYTES = 256 << 20
# A strided read has more pieces than are worth sending. Past so many, and one for so many bytes, it is read again.
_FEW_PIECES, _PIECE_BYTES = 64, 64 << 10
_GAP = ""
"""In place of a tensor's name, for what is read only to be checked."""

Meet = Callable[[Any, Callable[[list[Any]], Any]], Any]
"""Given this rank's note and a function of all ranks' notes, it returns what that function does."""
_Key = tuple[str, int, int, int]
"""A file's name and a `Block`, which are the same in every host's copy."""
_Piece = tuple[int, int, int]
"""Where it starts and stops in its block, and its shifted CRC."""
_Notes = list[dict[_Key, tuple[int, list[_Piece]]]]
"""Each rank's bytes and pieces."""


class Damage(CheckpointError):
    """Bytes don't match their checksum."""


class Block(NamedTuple):
    start: int
    nbytes: int
    crc: int


def shift(crc: int, nbytes: int) -> int:
    """What a piece with this CRC adds to that of a block in which `nbytes` follow it."""
    return crc32_combine(crc, 0, nbytes) if nbytes else crc


class _Now(threading.local):
    ledger: Ledger | None = None
    name = ""


_now = _Now()


class Checked:
    """The bytes of `source`, with checksums. Outside a ledger, only a read of a whole block is checked."""

    def __init__(self, source: Readable, path: Location, blocks: Iterable[Block]) -> None:
        self.source, self.path = source, path
        self.is_remote, self.in_order = getattr(source, "is_remote", False), getattr(source, "in_order", False)
        ordered = sorted(block for block in blocks if block.nbytes)
        # Lists of numbers, which are quick to pickle.
        self._starts, self._sizes, self._crcs = ([block[at] for block in ordered] for at in range(3))
        self.sound: set[Block] = set()
        """Those that have matched their checksums."""

    def block_at(self, position: int) -> Block | None:
        at = bisect.bisect_right(self._starts, position) - 1
        if at < 0 or position >= self._starts[at] + self._sizes[at]:
            return None
        return Block(self._starts[at], self._sizes[at], self._crcs[at])

    def read_into(self, position: int, into: memoryview) -> None:
        while into and (block := self.block_at(position)):
            nbytes, crc = min(len(into), block.start + block.nbytes - position), 0
            step = nbytes if self.is_remote else _CHUNK_BYTES
            for done in range(0, nbytes, step):
                self.source.read_into(position + done, chunk := into[done : min(done + step, nbytes)])
                crc = crc32(chunk, crc)
            self._note(block, position, nbytes, crc)
            position, into = position + nbytes, into[nbytes:]
        if into:
            self.source.read_into(position, into)

    def note(self, position: int, data: memoryview) -> None:
        """Take note of one tensor's bytes, which were read from `source` directly."""
        if block := self.block_at(position):
            self._note(block, position, len(data), crc32(data))

    def check(self) -> None:
        """Read the blocks that are not known to be sound, and raise `Damage` if any is not."""
        ledger = Ledger()
        for block in map(Block, self._starts, self._sizes, self._crcs):
            if block not in self.sound:
                ledger.read_through(self, block.start, block.start + block.nbytes)
        ledger.settle()

    def _note(self, block: Block, position: int, nbytes: int, crc: int) -> None:
        if nbytes == block.nbytes and crc == block.crc:
            self.sound.add(block)
        elif ledger := _now.ledger:
            ledger.add(self, block, position - block.start, nbytes, crc)
        elif nbytes == block.nbytes:
            raise _damage([[(str(self.path), _Account(self, block).what())]])


@dataclass(slots=True)
class _Account:
    """What one rank has read of one block."""

    file: Checked
    block: Block
    names: dict[str, None] = field(default_factory=dict)
    nbytes: int = 0
    pieces: list[_Piece] = field(default_factory=list)
    is_strided: bool = False

    def what(self) -> list[str]:
        return [*filter(None, self.names)] or [f"the tensor at byte {self.block.start:,}"]

    def joined(self) -> list[_Piece]:
        """Its pieces, with neighbours made one."""
        if len(self.pieces) > 1:
            by_stop: dict[int, list[tuple[int, int]]] = {}
            for start, stop, crc in sorted(self.pieces):
                first, before = by_stop[start].pop() if by_stop.get(start) else (start, 0)
                by_stop.setdefault(stop, []).append((first, before ^ crc))
            self.pieces = [(start, stop, crc) for stop, some in by_stop.items() for start, crc in some]
        return self.pieces


class _Reading:
    """Not a generator, since each small tensor pays for one."""

    def __init__(self, ledger: Ledger, name: str) -> None:
        self._other: tuple[Ledger | None, str] = ledger, name

    def __enter__(self) -> None:
        self._other, (_now.ledger, _now.name) = (_now.ledger, _now.name), self._other

    def __exit__(self, *exception: object) -> None:
        self.__enter__()


class Ledger:
    """One rank's pieces. All ranks of `meet` must settle and finish together."""

    def __init__(self, meet: Meet = lambda note, decide: decide([note]), rank: int = 0) -> None:
        self._meet, self._rank = meet, rank
        self.has_copies = False
        """Whether ranks read different copies of a file, so that none can read a block again for another."""
        self._fresh: dict[_Key, _Account] = {}
        self._open: dict[_Key, _Account] = {}
        """The blocks that the ranks have read only in part."""
        self._is_any_open = False
        self._adding, self._finishing = threading.Lock(), threading.Lock()

    def reading(self, name: str) -> _Reading:
        """In this block, the thread's reads go into the ledger, as those of the tensor `name`."""
        return _Reading(self, name)

    @contextmanager
    def alone(self, name: str) -> Iterator[list[str]]:
        """`reading`, `settle` and `finish`, for one process with any threads. The list gets the notes of `finish`."""
        own, notes = Ledger(), list[str]()
        with own.reading(name):
            yield notes
        own.settle()
        if own._open:
            with self._finishing:
                _merged(self._open, own._open)
                self._is_any_open = True
                notes += self.finish()

    def add(self, file: Checked, block: Block, start: int, nbytes: int, crc: int) -> None:
        key, stop = (file.path.name, *block), start + nbytes
        with self._adding:
            account = self._fresh.get(key) or self._fresh.setdefault(key, _Account(file, block))
            account.names[_now.name] = None
            account.nbytes += nbytes
            is_many = len(account.pieces) > max(_FEW_PIECES, account.nbytes // _PIECE_BYTES)
            account.is_strided |= is_many and _now.name != _GAP and not self.has_copies
            if account.is_strided:
                account.pieces.clear()
            else:
                account.pieces.append((start, stop, shift(crc, block.nbytes - stop)))

    def read_through(self, file: Checked, start: int, stop: int, heartbeat: Callable[[], None] = lambda: None) -> None:
        """Read these bytes just for their checksum."""
        buffer = memoryview(bytearray(min(stop - start, _CHUNK_BYTES)))
        with self.reading(_GAP):
            for position in range(start, stop, len(buffer)):
                file.read_into(position, buffer[: stop - position])
                heartbeat()

    def settle(self) -> None:
        """Raise `Damage` unless each block that has been read whole since the last time is sound."""
        fresh, self._fresh = self._fresh, {}
        self._judge(fresh)

    def finish(self, spare_bytes: float = SPARE_BYTES, heartbeat: Callable[[], None] = lambda: None) -> list[str]:
        """After `settle`, complete the blocks that were read in part. Returns a note if some are too large for that."""
        if not self._is_any_open:
            return []
        left = {key: one for key, one in self._open.items() if one.block not in one.file.sound}
        self._open, self._is_any_open = {}, False
        note = {key: (one.nbytes, one.joined()) for key, one in left.items()}
        gaps, unchecked_bytes, needed_bytes = self._meet(note, partial(_choose_gaps, spare_bytes))
        for key, start, stop in gaps.get(self._rank, ()):
            self.read_through(left[key].file, left[key].block.start + start, left[key].block.start + stop, heartbeat)
        fresh, self._fresh = self._fresh, {}
        self._judge(_merged(left, fresh))
        if not unchecked_bytes:
            return []
        return [
            f"{format_bytes(unchecked_bytes)} were not checked: their checksums also cover "
            f"{format_bytes(needed_bytes)} that this call had no use for. `zeroload inspect --check` reads it all."
        ]

    def _judge(self, accounts: dict[_Key, _Account]) -> None:
        note = {}
        for key, one in accounts.items():
            if one.nbytes >= one.block.nbytes and is_sound(one.block.nbytes, one.block.crc, one.pieces):
                one.file.sound.add(one.block)
            else:
                note[key] = one.nbytes, one.joined()
        damaged, incomplete = self._meet(note, _verdicts)
        if damaged:
            own = [(str(one.file.path), one.what()) for key, one in accounts.items() if key in damaged]
            raise self._meet(own, _damage)
        for key in note.keys() - incomplete:
            accounts[key].file.sound.add(accounts[key].block)
        _merged(self._open, {key: accounts[key] for key in note.keys() & incomplete})
        self._is_any_open |= bool(incomplete)


def _merged(accounts: dict[_Key, _Account], more: Mapping[_Key, _Account]) -> dict[_Key, _Account]:
    for key, one in more.items():
        if (account := accounts.setdefault(key, one)) is not one:
            account.names |= one.names
            account.nbytes += one.nbytes
            account.pieces += one.pieces
    return accounts


def _by_block(notes: _Notes) -> dict[_Key, list[_Piece]]:
    found: dict[_Key, list[_Piece]] = {}
    for note in notes:
        for key, (_, pieces) in note.items():
            found.setdefault(key, []).extend(pieces)
    return found


def _verdicts(notes: _Notes) -> tuple[set[_Key], set[_Key]]:
    """The blocks that are damaged, and those that lack pieces."""
    verdicts = {key: is_sound(key[2], key[3], pieces) for key, pieces in _by_block(notes).items()}
    return {key for key, one in verdicts.items() if one is False}, {key for key, one in verdicts.items() if one is None}


def is_sound(nbytes: int, crc: int, pieces: Iterable[_Piece]) -> bool | None:
    """None if no pieces lead from the block's start to its end. Where several do, as replicas read, all must agree."""
    reached = {0: 0}
    for start, stop, part in sorted(pieces):
        if start in reached and reached.setdefault(stop, total := reached[start] ^ part) != total:
            return False
    return reached[nbytes] == crc if nbytes in reached else None


def gaps_in(nbytes: int, pieces: Iterable[_Piece]) -> list[tuple[int, int]]:
    """What must be read too, for pieces to lead from a block's start to its end."""
    gaps, reached = [], 0
    for start, stop, _ in [*sorted(pieces, key=lambda piece: (piece[0], -piece[1])), (nbytes, nbytes, 0)]:
        if start >= reached:
            gaps += [(reached, start)] * (start > reached)
            reached = stop
    return gaps


def _choose_gaps(spare_bytes: float, notes: _Notes) -> tuple[dict[int, list[tuple[_Key, int, int]]], int, int]:
    """What each rank is to read; the bytes that stay unchecked; and how many more it would take to check those."""
    readers: dict[_Key, dict[int, int]] = {}
    for rank, note in enumerate(notes):
        for key, (nbytes, _) in note.items():
            readers.setdefault(key, {})[rank] = nbytes
    gaps = {key: gaps_in(key[2], pieces) for key, pieces in _by_block(notes).items()}
    costs = {key: sum(stop - start for start, stop in some) for key, some in gaps.items()}
    chosen: dict[int, list[tuple[_Key, int, int]]] = {}
    unchecked_bytes = needed_bytes = 0
    for turn, key in enumerate(sorted(costs, key=costs.__getitem__)):
        ranks, used_bytes = list(readers[key]), sum(readers[key].values())
        if costs[key] > max(used_bytes, spare_bytes):
            unchecked_bytes, needed_bytes = unchecked_bytes + used_bytes, needed_bytes + costs[key]
            continue
        spare_bytes -= costs[key] * (costs[key] > used_bytes)
        for at, gap in enumerate(gaps[key], turn):
            chosen.setdefault(ranks[at % len(ranks)], []).append((key, *gap))
    return chosen, unchecked_bytes, needed_bytes


def _damage(notes: list[list[tuple[str, list[str]]]]) -> Damage:
    """From each rank's files and tensors."""
    found: dict[str, dict[str, None]] = {}
    for path, names in (one for note in notes for one in note):
        found.setdefault(path, {}).update(dict.fromkeys(names))
    causes = (f"{path} is damaged: a checksum doesn't match in {shorten(names)}" for path, names in found.items())
    return Damage(
        f"{shorten(causes, '. ')}. Copy or download it again, or use another save. If it was changed in place on "
        "purpose, load it with safetensors or torch, and save it again with its metadata."
    )
