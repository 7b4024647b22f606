"""Whether the ranks that opened a source have the same weights.

All compare what the headers say. Ranks that opened the very same files need no more. Nor do copies that state the
same checksums, since reads check those. Otherwise every value goes into a checksum here: the ranks that share a copy
each read a part of it, a chunk at a time.
"""

from __future__ import annotations

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from zeroload.core import dtypes
from zeroload.core.catalog import Catalog, StoredTensor
from zeroload.core.checksums import Checked
from zeroload.core.errors import RankError, shorten
from zeroload.core.runs import Run
from zeroload.core.training import Training
from zeroload.ranks.group import RankGroup, digest, name_ranks, ranks_by_value
from zeroload.transfer.buffers import flat_values
from zeroload.transfer.memory import MemoryTensor

_CHUNK_BYTES = 4 << 20
_ROW_BYTES = 8 << 10
_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 32, 16


def require_alike(
    group: RankGroup, catalog: Catalog | None, training: Training[StoredTensor] | None, step: str
) -> None:
    """Collective. Raise `RankError` unless all ranks that have `catalog` have the same."""
    if group.size == 1:
        return
    note, stated = None, {}
    if catalog:
        stated = {stored: _stated_checksums(stored) for _, stored in _named(catalog, training)}
        picked = (
            _samples([stored for stored in catalog.tensors.values() if not stated[stored]]) if catalog.files else ()
        )
        checksums = digest([*stated.values()])
        identity = digest((catalog.files.versions(), checksums, picked)) if catalog.files else f"rank {group.rank}"
        note = identity, digest(_headers(catalog, training)), checksums

    def compare(notes: list[tuple[str, str, str] | None]) -> tuple[list[list[int]], bool]:
        _require_one(ranks_by_value(note and note[1] for note in notes), step)
        copies = [ranks for identity, ranks in ranks_by_value(note and note[0] for note in notes).items() if identity]
        return copies, len({note[2] for note in notes if note}) == 1

    # The same values can have other checksums, or none, as in a copy that another tool wrote.
    copies, state_the_same = group.rendezvous(f"comparing {step}", note, compare)
    if len(copies) == 1:
        return
    part = 0
    if catalog:
        if catalog.files:  # Then two versions of one file, opened before and after a save, never pass as copies.
            catalog.files.require_current()
        sharing = next(ranks for ranks in copies if group.rank in ranks)
        tensors = [stored for stored, checksums in stated.items() if not (state_the_same and checksums)]
        part = _checksum(group, tensors, sharing.index(group.rank), len(sharing))

    def compare_copies(parts: list[int]) -> None:
        groups: dict[str, list[int]] = defaultdict(list)
        for ranks in copies:
            groups[str(sum(parts[rank] for rank in ranks))] += ranks
        _require_one({total: sorted(ranks) for total, ranks in groups.items()}, step)

    group.rendezvous(f"comparing the copies of {step}", part, compare_copies)


def _require_one(groups: dict[Any, list[int]], step: str) -> None:
    found = [ranks for fingerprint, ranks in groups.items() if fingerprint]
    if len(found) > 1:
        raise RankError(
            f"The ranks have different weights as {step} ({shorten(map(name_ranks, found), ' against ')}). "
            "Give every rank the same file or mapping, or pass it on one rank and None on the others."
        )


def _named(catalog: Catalog, training: Training[StoredTensor] | None) -> Iterator[tuple[str, StoredTensor]]:
    for named in (catalog.tensors, *(training.tensors.values() if training else ())):
        yield from named.items()


def _headers(catalog: Catalog, training: Training[StoredTensor] | None) -> object:
    first_names: dict[StoredTensor, str] = {}
    tensors = [
        (name, stored.shape, stored.dtype, first_names.setdefault(stored, name))
        for name, stored in _named(catalog, training)
    ]
    # Equal weights are equal whoever saved them, but two saves' records may differ in anything.
    progress = training and (catalog.facts.save, training.record.global_steps, training.record.cohorts)
    return tensors, list(catalog.extra_state), list(catalog.unreadable), progress


def _stated_checksums(stored: StoredTensor) -> str | None:
    """A digest of the blocks that hold it, and of its place in them. None unless they all have checksums."""
    places = []
    for part in stored.components():
        if not part.numel or (extents := part.extents(Run(0, part.numel))) is None:
            return None
        for file, position, nbytes in (extent for extent in extents if extent.nbytes):
            if not (isinstance(file, Checked) and (block := file.block_at(position))):
                return None
            places.append((part.dtype, block.crc, block.nbytes, position - block.start, nbytes))
    return digest(places)


def _samples(tensors: list[StoredTensor]) -> list[bytearray]:
    """They tell apart the dicts of one file, such as a model's weights and their average."""
    tensors = [stored for stored in tensors if stored.numel]
    picked = tensors[:: -max(1, len(tensors) // _SAMPLED_TENSORS)]
    return [stored.bytes_of(0, min(stored.numel, _SAMPLED_ELEMENTS)) for stored in picked]


def _checksum(group: RankGroup, tensors: Iterable[StoredTensor], turn: int, turns: int) -> int:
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
        group.heartbeat()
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
