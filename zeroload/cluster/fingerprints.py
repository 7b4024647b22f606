"""Whether the ranks that opened a source have the same weights.

All compare what the headers say. Ranks that opened the very same files need no more. Of copies, and of mappings, every
value goes into a checksum: the ranks that share a copy each read a part of it, a chunk at a time.
"""

from __future__ import annotations

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from zeroload import dtypes
from zeroload.cluster.team import Team, digest, group_ranks, name_ranks
from zeroload.errors import RankError, shorten
from zeroload.formats.memory import MemoryTensor, flat_values
from zeroload.formats.stored import Contents, StoredTensor
from zeroload.formats.training import Training
from zeroload.runs import Run

_CHUNK_BYTES = 4 << 20
_ROW_BYTES = 8 << 10
_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 32, 16


def require_alike(team: Team, contents: Contents | None, training: Training[StoredTensor] | None, step: str) -> None:
    """Collective. Raise `RankError` unless all ranks that have `contents` have the same."""
    if team.size == 1:
        return
    note = None
    if contents:
        identity = digest((contents.files.versions(), _samples(contents))) if contents.files else f"rank {team.rank}"
        note = identity, digest(_headers(contents, training))

    def compare(notes: list[tuple[str, str] | None]) -> list[list[int]]:
        _require_one(group_ranks(note and note[1] for note in notes), step)
        return [ranks for identity, ranks in group_ranks(note and note[0] for note in notes).items() if identity]

    copies = team.meet(f"comparing {step}", note, compare)
    if len(copies) == 1:
        return
    part = 0
    if contents:
        if contents.files:  # Then two versions of one file, opened before and after a save, never pass as copies.
            contents.files.require_current()
        sharing = next(ranks for ranks in copies if team.rank in ranks)
        tensors = dict.fromkeys(stored for _, stored in _named(contents, training))
        part = _checksum(team, tensors, sharing.index(team.rank), len(sharing))

    def compare_copies(parts: list[int]) -> None:
        groups: dict[str, list[int]] = defaultdict(list)
        for ranks in copies:
            groups[str(sum(parts[rank] for rank in ranks))] += ranks
        _require_one({total: sorted(ranks) for total, ranks in groups.items()}, step)

    team.meet(f"comparing the copies of {step}", part, compare_copies)


def _require_one(groups: dict[Any, list[int]], step: str) -> None:
    found = [ranks for fingerprint, ranks in groups.items() if fingerprint]
    if len(found) > 1:
        raise RankError(
            f"The ranks have different weights as {step} ({shorten(map(name_ranks, found), ' against ')}). "
            "Give every rank the same file or mapping, or pass it on one rank and None on the others."
        )


def _named(contents: Contents, training: Training[StoredTensor] | None) -> Iterator[tuple[str, StoredTensor]]:
    for named in (contents.tensors, *(training.tensors.values() if training else ())):
        yield from named.items()


def _headers(contents: Contents, training: Training[StoredTensor] | None) -> object:
    first_names: dict[StoredTensor, str] = {}
    tensors = [
        (name, stored.shape, stored.dtype, first_names.setdefault(stored, name))
        for name, stored in _named(contents, training)
    ]
    # Equal weights are equal whoever saved them, but two saves' records may differ in anything.
    progress = training and (contents.facts.get("save"), training.record.global_steps, training.record.cohorts)
    return tensors, list(contents.extra_state), list(contents.unreadable), progress


def _samples(contents: Contents) -> list[bytearray]:
    """They tell apart the dicts of one file, such as a model's weights and their average."""
    tensors = [stored for stored in contents.tensors.values() if stored.numel]
    picked = tensors[:: -max(1, len(tensors) // _SAMPLED_TENSORS)]
    return [stored.bytes_of(0, min(stored.numel, _SAMPLED_ELEMENTS)) for stored in picked]


def _checksum(team: Team, tensors: Iterable[StoredTensor], turn: int, turns: int) -> int:
    """Of every `turns`-th chunk. Those of all turns add up to the same, however many turns there are."""
    chunks = (
        (stored, run)
        for stored in tensors
        for run in Run(0, stored.numel).chunks(_CHUNK_BYTES // dtypes.ITEMSIZE[stored.dtype])
    )
    total = 0
    for number, (stored, run) in itertools.islice(enumerate(chunks), turn, None, turns):
        if isinstance(stored, MemoryTensor):
            data = flat_values(stored.tensor, run).view(torch.uint8)
        else:
            data = torch.frombuffer(stored.bytes_of(*run), dtype=torch.uint8)
        total += int.from_bytes(hashlib.sha256(b"%d %b" % (number, _folded(data))).digest()[:8], "little")
        team.advanced()
    return total


def _folded(data: torch.Tensor) -> bytes:
    """The sums of its rows and columns, which show a changed or moved value, and are made where the bytes are."""
    whole = len(data) - len(data) % _ROW_BYTES
    parts = [data[whole:]]
    if whole:
        aligned = data[:whole].clone() if data.storage_offset() % 8 else data[:whole]
        rows = aligned.view(torch.int64).view(-1, _ROW_BYTES // 8)
        parts += [rows.sum(dimension).view(torch.uint8) for dimension in (0, 1)]
    return torch.cat(parts).cpu().numpy().tobytes()
