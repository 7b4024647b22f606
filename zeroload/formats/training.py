"""Our own format for training state (docs/formats.md).

It is a folder beside the weights: a JSON record, and safetensors files of whole, named tensors. The weights' header
names the folder, so whichever weights a reader finds, it finds the state that belongs to them.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import fields

from zeroload.core import limits
from zeroload.core.errors import CheckpointError, UnsupportedError
from zeroload.core.training import Record, StateGroup, with_fused_counts
from zeroload.formats import plain
from zeroload.formats.torch.unpickling import as_key
from zeroload.storage import folder as folders
from zeroload.storage.local import File

VERSION = 2
RECORD_NAME = "state.json"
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
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def decode(file: File) -> tuple[Record, dict[str, list[str]]]:
    """The record, and each role's files."""
    values = folders.read_json(file)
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
        if sound and all(folders.stays_inside(name) for names in listed.values() for name in names):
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
