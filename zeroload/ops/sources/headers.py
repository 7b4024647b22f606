"""A checkpoint's headers, parsed by one rank and taken over by the others that see the very same files.

Rank 0 tries first. The ranks for which its description doesn't hold choose one on each host, and so for each copy.
On a shared disk this takes two meetings, and the files are parsed once however many ranks there are.
"""

from __future__ import annotations

import copyreg
import io
import itertools
import pickle
import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from zeroload.core.catalog import Catalog, Location, StoredTensor
from zeroload.core.errors import CheckpointError, CheckpointNotFoundError
from zeroload.core.patching import without_collections
from zeroload.core.training import Training
from zeroload.ranks.group import RankGroup, digest, host_id, ranks_by_value
from zeroload.storage import fs
from zeroload.storage.base import File
from zeroload.storage.urls import UrlUnpickler

CONTENTS, ABSENT, FAILED, UNREAD = "contents", "absent", "failed", "unread"

# Ranks open this many files between them to see that they have the same, and at least a few each. Up to there that is
# every file on every rank. Beyond it, one that differs on some host is found when it is read.
_FILES_CHECKED, _FILES_CHECKED_BY_EACH = 16_384, 4
# Functions, which only the rank that parsed could call.
_NOT_SHARED = ("close", "checks", "training")


@dataclass
class Finding:
    """What a rank has at its source. The caller may use more kinds than those above."""

    kind: str
    catalog: Catalog | None = None
    training: Training[StoredTensor] | None = None
    problem: CheckpointError | None = None
    advice: str | None = None
    """Why an exchange would read it better."""
    parsed_by: int | None = None
    """Another rank, if this one took its word."""


class Outcome(NamedTuple):
    """Alike on every rank."""

    ranks: dict[str, list[int]]
    """By the kind of their finding."""
    advice: str | None
    is_one: bool
    """Whether all that have contents have the same files, so that nothing is left to compare."""
    has_checksums: bool


class _Note(NamedTuple):
    kind: str
    origin: int
    advice: str | None
    has_checksums: bool
    has_parcel: bool
    view: Hashable
    """Only when ranks are to be grouped by it."""


def survey(
    group: RankGroup, step: str, own: Finding, path: Location | None, options: Hashable, read: Callable[[], Finding]
) -> tuple[Finding, Outcome]:
    """Collective. An UNREAD finding becomes what `read` would give for `path`, under `options`."""
    view = (_place(path), options) if path is not None and group.size > 1 else None
    parser, parcels = 0, set[int]()
    # 0: rank 0 parses. 1: the others take it over. 2: one on each host parses. 3: the rest take that, or parse.
    for turn in itertools.count():
        payload = None
        if own.kind == UNREAD and parser in parcels:
            own = _taken_over(group, parser, view, path) or own
        if own.kind == UNREAD and (group.rank == parser or turn == 3):
            with group.working():
                own = _attempt(read)
                payload = _packed(own, view) if group.size > 1 and turn < 3 else None
        origin = group.rank if own.parsed_by is None else own.parsed_by
        grouped_by = (host_id(), view) if own.kind == UNREAD and turn == 1 else None
        note = _Note(
            own.kind, origin, own.advice, bool(own.catalog and own.catalog.checks), payload is not None, grouped_by
        )
        outcome, parcels, groups = group.rendezvous(f"opening {step}", note, _judge, payload)
        if UNREAD not in outcome.ranks:
            break
        parser = next((ranks[0] for ranks in groups if group.rank in ranks), parser)
    return own, outcome


def _judge(notes: list[_Note]) -> tuple[Outcome, set[int], list[list[int]]]:
    origins = {note.origin for note in notes if note.kind == CONTENTS}
    advice = next((note.advice for note in notes if note.advice), None)
    has_checksums = any(note.has_checksums for note in notes)
    outcome = Outcome(ranks_by_value(note.kind for note in notes), advice, len(origins) == 1, has_checksums)
    groups = [ranks for view, ranks in ranks_by_value(note.view for note in notes).items() if view]
    return outcome, {rank for rank, note in enumerate(notes) if note.has_parcel}, groups


@without_collections()
def _attempt(read: Callable[[], Finding]) -> Finding:
    try:
        return read()
    except CheckpointError as error:
        return Finding(ABSENT if isinstance(error, CheckpointNotFoundError) else FAILED, problem=error)


def _place(path: Location) -> Hashable:
    """With its inode: hosts' own folders can have one name and links to shared tags, but differ in `latest`."""
    return digest(fs.identity(path))


class _Pickler(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO) -> None:
        files = self.files = list[File]()

        def describe(file: File) -> Any:
            files.append(file)
            return fs.reopened, (file.description,)

        self.dispatch_table = copyreg.dispatch_table | dict.fromkeys(_with_subclasses(File), describe)
        super().__init__(buffer, pickle.HIGHEST_PROTOCOL)


def _with_subclasses(kind: type) -> list[type]:
    return [kind, *itertools.chain.from_iterable(map(_with_subclasses, kind.__subclasses__()))]


def _packed(own: Finding, view: Hashable) -> tuple[Hashable, Hashable, bytes] | None:
    """None if it doesn't pickle, as with the state of a decompressor. Then each rank parses for itself."""
    buffer = io.BytesIO()
    pickler, values = _Pickler(buffer), None
    if own.catalog:
        values = {one.name: getattr(own.catalog, one.name) for one in fields(Catalog) if one.name not in _NOT_SHARED}
    try:
        with without_collections():
            pickler.dump((own.kind, own.problem, own.catalog and own.catalog.files, values, own.training))
            pickler.dump(tuple(pickler.files))
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError):
        return None
    return view, host_id(), zlib.compress(buffer.getbuffer(), 1)


def _taken_over(group: RankGroup, parser: int, view: Hashable, path: Location | None) -> Finding | None:
    theirs, host, data = group.payload(parser)
    if theirs != view:
        return None
    with without_collections():
        unpickler = UrlUnpickler(zlib.decompress(data), path)
        (kind, problem, _, values, training), files = unpickler.load(), unpickler.load()
    if values is None:  # Another host may have what this one lacks.
        return Finding(kind, problem=problem) if host == host_id() else None
    catalog = Catalog(**values)
    assert catalog.files
    catalog.close = catalog.files.close
    try:
        for file in checked_by(files[:1] if catalog.files.is_remote else files, group.rank, group.size):
            file.read(0, 0)  # From here on its descriptor keeps this version.
            file.require_current()
            group.heartbeat()
    except CheckpointError:
        catalog.close()
        return None
    return Finding(kind, catalog, training, parsed_by=parser)


def checked_by(files: Sequence[Any], rank: int, size: int) -> list[Any]:
    """The first file, which names or vouches for the rest, and this rank's share of those."""
    stride = max(1, -(-(len(files) - 1) // max(_FILES_CHECKED_BY_EACH, _FILES_CHECKED // size)))
    return [*files[:1], *files[1 + rank % stride :: stride]]
