"""What a checkpoint is, and what tags a run has: the facts behind `zeroload inspect`.

Values are read a chunk at a time. NumPy is imported only to look at them, and torch only for float8.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

from zeroload.core.catalog import Catalog, Facts, Location, StoredTensor
from zeroload.core.checksums import Damage
from zeroload.core.errors import CheckpointError, ZeroloadError, shorten
from zeroload.core.reports import Progress
from zeroload.core.runs import Placement, Run
from zeroload.core.training import MOMENT, VERBATIM, Training
from zeroload.formats import detect, ownership, rounding, tags
from zeroload.formats.folder import read_trainer_state
from zeroload.formats.nested import is_extra_state
from zeroload.storage import fs
from zeroload.transfer.execute import lone_executor
from zeroload.transfer.tensors import Move, Sink, Tensor


def describe(catalog: Catalog, check: bool) -> dict[str, Any]:
    """Everything that `inspect` says, as JSON values. `check` also reads every byte."""
    ties = catalog.ties()
    lost = [name for name in catalog.unreadable if not is_extra_state(name)]
    problems = {}
    if damage := _damage(catalog, check):
        problems["damaged"] = damage
    if hollow := catalog.hollow() or (lost if catalog.facts.writer == "DeepSpeed" else []):
        problems["hollow"] = [f"{len(hollow):,} tensors were saved without their data: {shorten(hollow)}"]
    elif lost:
        problems["incomplete"] = [f"{len(lost):,} names can't be read: {shorten(lost)}"]
    elif catalog.incomplete:
        problems["incomplete"] = [catalog.incomplete]
    elements: Counter[str] = Counter()
    for tensor in ties:
        elements[tensor.dtype] += tensor.numel
    return {
        "source": catalog.label,
        "status": next(iter(problems), "whole"),
        "problems": [problem for some in problems.values() for problem in some],
        **_stated(catalog.facts),
        "checked": check,
        "elements": sum(elements.values()),
        "bytes": sum(tensor.nbytes for tensor in ties),
        "dtypes": dict(elements.most_common()),
        "tensors": {
            name: {"dtype": tensor.dtype, "shape": list(tensor.shape), "bytes": tensor.nbytes}
            | ({"tied_to": ties[tensor][0]} if ties[tensor][0] != name else {})
            for name, tensor in catalog.tensors.items()
        },
        "extra_state": list(catalog.extra_state),
        "unreadable": catalog.unreadable,
        "notes": catalog.notes,
    }


def _stated(facts: Facts) -> dict[str, Any]:
    always = ("ranks", "step") if facts.writer == "DeepSpeed" else ()
    stated = {key: value for key, value in facts._asdict().items() if value is not None or key in always}
    return {"training state" if key == "state_folder" else key: value for key, value in stated.items()}


def describe_tags(run: Location, check: bool, known: dict[str, Any]) -> list[dict[str, Any]]:
    """Newest first. `known` is what `describe` has said of the run itself, which spares reading that tag again."""
    return [_describe_tag(run, tag, check, known) for tag in tags.newest_first(run)]


def _describe_tag(run: Location, tag: str, check: bool, known: dict[str, Any]) -> dict[str, Any]:
    stamps = [fs.stamp(path) for path in _files_in(run / tag)]
    times = [changed for _, changed in stamps if isinstance(changed, int)]  # An ETag tells no time.
    row: dict[str, Any] = {
        "tag": tag,
        "step": read_trainer_state(run / tag).get("global_step"),
        "bytes": sum(size for size, _ in stamps),
        "age_seconds": max(0, round(time.time() - max(times) / 1e9)) if times else None,
    }
    try:
        with closing(detect.read(run, tag=tag)) as catalog:
            facts = known if known.get("source") == catalog.label else describe(catalog, check)
            state = None if facts["status"] == "damaged" else training_if_any(catalog)
            row["step"] = row["step"] if catalog.facts.step is None else catalog.facts.step
    except ZeroloadError as error:
        return row | {"status": "damaged", "resumable": False, "problems": [str(error)]}
    is_trainers = facts["status"] == "whole" and fs.is_file(run / tag / "optimizer.pt")
    return row | {"status": facts["status"], "resumable": bool(state) or is_trainers, "problems": facts["problems"]}


def _files_in(folder: Location) -> Iterator[Location]:
    for path in (folder / name for name in fs.list_folder(folder)):
        if fs.is_file(path):
            yield path
        elif fs.is_folder(path) and not fs.is_link(path):
            yield from _files_in(path)


def training_if_any(catalog: Catalog) -> Training[StoredTensor] | None:
    """It raises only for a resumable save. DeepSpeed's checkpoints often lack some state, and are still of use."""
    if catalog.training:
        with suppress(*[ZeroloadError] * (not catalog.facts.resumable)):
            return catalog.training()
    return None


def moments_by_name(state: Training[StoredTensor]) -> dict[str, StoredTensor]:
    by_key = state.moments | {VERBATIM: state.tensors.get(VERBATIM, {})}
    return {f"{name} ({key})": tensor for key, named in by_key.items() for name, tensor in named.items()}


def _damage(catalog: Catalog, check: bool) -> list[str]:
    problems: list[str] = []
    not_finite: dict[str, None] = {}
    steps: list[Callable[[], object]] = [partial(training_if_any, catalog)]
    steps += [partial(_read_all, catalog, not_finite), *catalog.checks] if check else []
    for step in steps:
        try:
            step()
        except CheckpointError as error:
            # The last steps look at bytes that no tensor has, and would list the others' damage again.
            if not (problems and isinstance(error, Damage)):
                problems.append(str(error))
    if not_finite:
        problems.append(f"{len(not_finite):,} tensors hold NaN or inf: {shorten(not_finite)}")
    return list(dict.fromkeys(problems))


def _read_all(catalog: Catalog, not_finite: dict[str, None]) -> None:
    def look(name: str, dtype: str, _: Run, data: memoryview) -> None:
        if not _is_finite(data, dtype):
            not_finite[name] = None

    def move(name: str, stored: StoredTensor, must_be_finite: bool = True) -> Move:
        sink = Sink(stored.dtype, partial(look, name, stored.dtype) if must_be_finite else None)
        source, target = (Tensor.of(stored.shape, data, Placement.on(0)) for data in (stored, sink))
        return Move(name, source, target, source.whole)

    moves = [
        move(names[0] + " (master)" * bool(at), part)
        for tensor, names in catalog.ties().items()
        for at, part in enumerate(tensor.components())
    ]
    with suppress(CheckpointError):  # The step before has said why.
        state = training_if_any(catalog)
        for role, names, tensor in state.distinct() if state else ():
            moves.append(move(f"{names[0]} ({role.removeprefix(MOMENT)})", tensor, role.startswith((MOMENT, VERBATIM))))
    with closing(Progress("zeroload inspect", None)) as bar:
        bar.expect(sum(one.nbytes for one in moves))
        executor = lone_executor("inspect", catalog, bar)
        executor.move(moves, counted=True)
        executor.finish_checks(math.inf)


def _is_finite(data: memoryview, dtype: str) -> bool:
    if not dtype.startswith(("complex", "float8")):
        return not ownership.flaw_in(data, dtype)
    import numpy

    values = rounding.values_of(data, dtype)
    return values is None or bool(numpy.isfinite(values).all())
