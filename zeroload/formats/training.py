"""Our own format for training state (docs/formats.md).

It is a folder beside the weights: a JSON record, and safetensors files of whole, named tensors. The weights' header
names the folder, so whichever weights a reader finds, it finds the state that belongs to them.
What differs between ranks is one tensor with a row for each, so that a rank reads only its own.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, NoReturn

from zeroload.core import limits
from zeroload.core.catalog import Catalog, Facts, Location, StoredTensor
from zeroload.core.checksums import crc32
from zeroload.core.errors import CheckpointError, UnsupportedError, shorten
from zeroload.core.training import MASTERS, Record, StateGroup, Training, with_fused_counts
from zeroload.formats import plain, safetensors_file
from zeroload.formats.base import read_json, signed
from zeroload.formats.rounding import refined
from zeroload.formats.unpickling import as_key
from zeroload.storage.base import File, RequestError, SourceError, stays_inside
from zeroload.storage.fs import Files, exists, is_folder

VERSION = 2
RECORD_NAME = "state.json"
_OPENING = b'"crc32": "'
_SINCE_VERSION_2 = {"default_lr", "helpers", "sampled", "save"}


def encode(record: Record, files: Mapping[str, list[str]]) -> bytes:
    """The record's file. `files` lists each role's."""
    states = [json.dumps(plain.to_json(state)) for state in record.client_states]
    distinct = {state: index for index, state in enumerate(dict.fromkeys(states))}
    values = {"version": VERSION, **{one.name: getattr(record, one.name) for one in fields(Record)}, "files": files}
    values["cohorts"] = [cohort._asdict() for cohort in record.cohorts]
    values["helpers"] = plain.to_json(record.helpers)
    values["client_states"] = {"values": [*map(json.loads, distinct)], "by_rank": [distinct[s] for s in states]}
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
    return signed(_OPENING, ('",\n' + ",\n".join(lines) + "\n}\n").encode())


def decode(file: File) -> tuple[Record, dict[str, list[str]]]:
    """The record, and each role's files."""
    values = read_json(file, opening=_OPENING)
    version = values.get("version") if isinstance(values, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise UnsupportedError(
            f"{file.path} is training state of version {version}, and this release reads up to {VERSION}. "
            "Upgrade zeroload."
        )
    try:
        absent = _SINCE_VERSION_2 - values.keys() if version == 1 else ()
        record = Record(**{one.name: values[one.name] for one in fields(Record) if one.name not in absent})
        record.cohorts = [StateGroup(**cohort) for cohort in values["cohorts"]]
        if "helpers" not in absent:
            record.helpers = plain.from_json(record.helpers, as_key)
        if version == 1 and record.settings.get("optimizer") == "FusedAdam":
            record.cohorts = with_fused_counts(record.cohorts)
        states = [plain.from_json(state, as_key) for state in values["client_states"]["values"]]
        record.client_states = [states[index] for index in values["client_states"]["by_rank"]]
        listed = {role: list(names) for role, names in values["files"].items()}
        sound = version in (1, VERSION) and _is_sound(record)
        if sound and all(stays_inside(name) for names in listed.values() for name in names):
            return record, listed
    except (AttributeError, LookupError, TypeError, ValueError):
        pass
    raise CheckpointError(f"{file.path} is not as zeroload writes it. Copy it again, or use another tag.")


def _is_sound(record: Record) -> bool:
    counts = (record.global_steps, record.global_samples, record.skipped_steps, record.scheduler_steps or 0)
    tables = (record.settings, record.lost_client_state, record.helpers, *record.groups, *record.client_states)
    numbers = [*record.loss_scale.values(), *(value for c in record.cohorts for value in c.scalars.values())]
    return (
        all(map(limits.is_count, counts))
        and all(isinstance(table, dict) for table in tables)
        and all(type(number) in (int, float) for number in numbers)
        and (record.default_lr is None or type(record.default_lr) in (int, float))
        and isinstance(record.save, str | None)
        and all(map(limits.is_shape, record.sampled.values()))
        and all(limits.is_count(c.start) for c in record.cohorts)
        and all(limits.is_count(c.group) and all(type(name) is str for name in c.names) for c in record.cohorts)
    )


def require_one_save(label: Location, parts: Iterable[tuple[str, Facts]]) -> None:
    """A file that another tool wrote has no identity: it is taken for an edit. Nor has one of version 1."""
    saves = {facts.save: file for file, facts in parts if facts.save or facts.writer}
    if len(saves) > 1:
        raise CheckpointError(
            f"{label} mixes the files of different saves: {shorten(saves.values(), ' and ')}. "
            "Copy one save's files again, or use another tag."
        )


def _fail(error: Exception) -> NoReturn:
    raise error


def attach(files: Files, folder: Location, catalog: Catalog) -> None:
    """Give the weights of a resumable save their masters, and the way to the rest of their state."""
    try:
        if not exists(folder / RECORD_NAME) and not is_folder(folder):
            catalog.notes.append(f"{folder} is gone, so {catalog.label} has no masters and can't be resumed.")
            return
        record, listed = decode(files.open(folder / RECORD_NAME))
    except SourceError as error:
        if not (isinstance(error.__cause__, RequestError) and error.__cause__.is_denial):
            raise
        catalog.notes.append(f"{catalog.label} comes without its masters, as from a link signed for it alone: {error}")
        catalog.training = functools.partial(_fail, error)
        return

    weights = catalog.label, catalog.facts  # Not the catalog, which would be in a cycle with `parts`.
    require_one_save(folder.parent, [weights, (str(folder / RECORD_NAME), Facts(writer="zeroload", save=record.save))])

    @functools.cache
    def parts(role: str) -> list[Catalog]:
        found = []
        for name in listed.get(role, ()):
            if not exists(folder / name):
                raise CheckpointError(
                    f"{folder / name} is missing. Copy it again, or use another tag. For the weights alone, "
                    f"use zeroload.load{f' after removing {folder}' if role == MASTERS else ''}."
                )
            found.append(part := safetensors_file.read(files.open(folder / name)))
            require_one_save(folder.parent, [weights, (part.label, part.facts)])
        return found

    def read(role: str) -> dict[str, StoredTensor]:
        return {name: tensor for part in parts(role) for name, tensor in part.tensors.items()}

    def check(role: str) -> None:
        for one in (one for part in parts(role) for one in part.checks):
            one()

    once = functools.cache(refined)  # Ties stay ties.
    masters = read(MASTERS)
    catalog.tensors |= {name: once(t, masters[name]) for name, t in catalog.tensors.items() if name in masters}
    catalog.facts = catalog.facts._replace(state_folder=None, resumable=True, step=record.global_steps)
    catalog.checks += [functools.partial(check, role) for role in listed]
    catalog.training = lambda: Training(record, {role: read(role) for role in listed if role != MASTERS})


def checksum(tensor: StoredTensor) -> int:
    return functools.reduce(lambda crc, data: crc32(data, crc), tensor.chunks(), 0)


def encode_row(frozen: Any) -> bytes:
    """Extra state as JSON, which spaces may pad to the length of the longest row."""
    return json.dumps(plain.to_json(frozen)).encode()


def decode_row(row: bytes) -> Any:
    return plain.from_json(json.loads(row), as_key)
