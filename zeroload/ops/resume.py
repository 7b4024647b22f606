"""`resume`: `load`, and then the optimizer's state and the engine's progress, matched by parameter name."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from zeroload.core.catalog import Catalog
from zeroload.core.errors import CheckpointError, CheckpointNotFoundError, MismatchError, UnsupportedError, shorten
from zeroload.core.names import Patterns, Rename, Selection, new_names, resolve_prefixes
from zeroload.core.reports import ResumeReport, list_changes
from zeroload.core.training import VERBATIM, Record, Training
from zeroload.formats import plain
from zeroload.models.training import LiveTraining
from zeroload.models.transformers import models as hf
from zeroload.models.transformers.adapters import has_adapters
from zeroload.models.unwritten import check_buffers
from zeroload.ops.call import Call, collective
from zeroload.ops.load import load_into
from zeroload.ops.matching import Pair
from zeroload.ops.recovery import Recovery
from zeroload.ops.sources.opening import open_sources
from zeroload.ops.sources.state import LoadOptions, OnMismatch
from zeroload.ops.training import optimizer as by_parameter
from zeroload.ops.training import rank_state, verbatim
from zeroload.ops.training.bases import StateOnBase
from zeroload.ops.training.optimizer import USE_LOAD, Cohorts
from zeroload.ranks.group import RankGroup
from zeroload.transfer.memory import as_tensor
from zeroload.transfer.tensors import Move, Tensor

_log = logging.getLogger("zeroload")
CLIENT_STATE = "client_state."
"""In `exclude`, the prefix of its keys."""


def resume(
    engine: nn.Module,
    source: Any,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    scheduler: Any = None,
    missing_ok: bool = False,
    fallback: bool = False,
    strict: bool = True,
    rename: Rename = None,
    include: Patterns = None,
    exclude: Patterns = None,
    on_mismatch: OnMismatch = "error",
    reset_optimizer: bool = False,
    tag: str | None = None,
    adapter: str | None = None,
    method: str = "auto",
    group: dist.ProcessGroup | None = None,
    timeout: float = 600,
    progress: bool | None = None,
) -> ResumeReport | None:
    """Continue a run from our own files, DeepSpeed's or FSDP's, under this job's settings. Call it on every rank.

    The number of ranks, the ZeRO stage, the precision and the trainable layers may all differ from the saved run's.
    The arguments that are not listed here are those of [`load`][zeroload.load].

    Args:
        engine: What `deepspeed.initialize` returned, between two optimizer steps. With `optimizer`, it is a model.
        source: A run's folder or one tag of it. In a list, the last has the training state, and the others fill in
            the weights that it lacks.
        optimizer: That of a model that has no engine, as under FSDP2.
        scheduler: That optimizer's learning-rate scheduler, if it has one.
        missing_ok: Whether a source that doesn't exist yet means a fresh start, and is no error.
        fallback: Whether to pass over tags that are damaged, and take the newest whole one.
        exclude: As for `load`. "client_state.KEY" leaves out a key of the saved `client_state`.
        reset_optimizer: Whether to take the weights and the progress, but start the optimizer afresh.

    Returns:
        The step, the saved `client_state` and the settings that have changed. None if `missing_ok` found nothing.

    Raises:
        CheckpointError: The source is damaged, or holds only weights.
        MismatchError: It doesn't fit the model, or was trained on other frozen weights.
        UnsupportedError: The run would not be the same one, as with another kind of optimizer.
    """
    options = LoadOptions(strict, rename, include, exclude, on_mismatch, reset_optimizer, adapter)
    shared = {"missing_ok": missing_ok, "fallback": fallback, **options.shared()}
    started, written = time.perf_counter(), dict[str, int]()

    def attempt(one: str | None) -> ResumeReport | None:
        with collective("resume", engine, None, method, group, timeout, progress, optimizer, True, **shared) as call:
            return resume_into(
                call, source, options, one, missing_ok and one == tag, written=written, scheduler=scheduler
            )

    new_group = partial(RankGroup, "resume", group, timeout)
    recovery = Recovery(_split(source)[1], new_group)
    if (report := (recovery.or_go_back if fallback else recovery.or_refuse)(attempt, tag)) is None:
        return None
    report.seconds = time.perf_counter() - started
    if report.changed and new_group().rank == 0:
        _log.warning(
            "Resuming at step %d under this job's settings: %s", report.global_steps, list_changes(report.changed)
        )
    return report


def resume_into(
    call: Call,
    source: Any,
    options: LoadOptions,
    tag: str | None = None,
    missing_ok: bool = False,
    saved_hyperparameters: bool = False,
    written: dict[str, int] | None = None,
    scheduler: Any = None,
) -> ResumeReport | None:
    """With `saved_hyperparameters`, the optimizer's come from the checkpoint and not from the running job.

    `written` has how many elements of each tensor failed attempts have written, and gets this one's too.
    """
    call.model.require_own_weights("A resume")
    live = LiveTraining(call.model, call.group.size, scheduler)
    sources = _open(call, source, tag, missing_ok)
    if sources is None:
        return None
    training, label = _by_model_names(call, sources[-1], options.rename), sources[-1].label
    record, cohorts = training.record, by_parameter.by_name(training.record)
    exclude, unwanted = _split_exclude(options.exclude)
    _require_client_state(record, unwanted, label)
    # A load takes a base alone, and a run that never had the adapter would pass for one.
    if options.strict and has_adapters(call.model.module) and cohorts and call.model.by_name.keys().isdisjoint(cohorts):
        raise MismatchError(
            f"The model trains an adapter, and {label} is a run that trained other parameters: {shorten(cohorts)}. "
            "The model is unchanged. To train an adapter on its weights, load them as the base, and start a new run."
        )
    if not options.reset_optimizer:
        by_parameter.check(call, live, training, cohorts, label)
    elif live.why_verbatim and any(flat.optimizer.state.get(flat.memory) for flat in live.flats):
        raise live.why_verbatim
    pairs = _group_pairs(call, live, record, cohorts)
    saved_groups = [
        next((record.groups[old] for new, old in pairs if new == at), None) for at in range(len(live.groups()))
    ]
    restore_progress = live.prepare_restore(record, saved_groups)

    report = ResumeReport(global_steps=record.global_steps)
    incoming = StateOnBase(call, sources, replace(options, exclude=exclude, reset_optimizer=False), training, report)
    restore_verbatim = None
    if VERBATIM in record.helpers and not options.reset_optimizer:
        as_they_are = {name for name in cohorts if name in incoming.selection and options.rename is None}
        restore_verbatim = verbatim.prepare_restore(call, live, training, as_they_are, label)
    call.warn(report, *check_buffers(call.model, bool(call.unfilled)))
    written = {} if written is None else written
    loaded = load_into(call, incoming, report, partial(_noting, written))
    _require_overwritten(written, loaded, label)
    if restore_verbatim:
        restore_verbatim()
    else:
        by_parameter.restore(
            call, live, training, cohorts, [] if options.reset_optimizer else loaded, saved_groups, report
        )
    rank_state.restore(
        call, live.progress.device, training, incoming.selection, {pair.tensor for pair in loaded}, report
    )
    report.notes += [note for note in call.executor.finish_checks() if note not in report.notes]
    report.notes += restore_progress()  # After the last read, since a scheduler can't go back to an older tag.
    if saved_hyperparameters:
        live.take_hyperparameters(saved_groups)

    report.changed = _changed(live, record, pairs)
    wanted = Selection(exclude=unwanted)
    report.client_states = [
        {key: plain.thaw(value, as_tensor) for key, value in state.items() if str(key) in wanted}
        for state in record.client_states
    ]
    report.skipped_keys, report.bytes_read = list(record.lost_client_state), call.executor.bytes_read
    return report


def _noting(written: dict[str, int], pairs: list[Pair], moves: list[Move]) -> list[list[Move]]:
    written |= {p.tensor.names[0]: max(p.run.length, written.get(p.tensor.names[0], 0)) for p in pairs}
    return [moves]


def _require_overwritten(written: dict[str, int], loaded: list[Pair], label: str) -> None:
    now = {pair.tensor.names[0]: pair.run.length for pair in loaded}
    if left := [name for name, length in written.items() if now.get(name, 0) < length]:
        raise CheckpointError(f"{label} lacks {shorten(left)}, which a damaged tag has been loaded into.")


def _split_exclude(exclude: Any) -> tuple[Patterns, list[str]]:
    """The patterns for the model's names, and those for the keys of `client_state`."""
    if exclude is None:
        return None, []
    patterns = list(exclude) if isinstance(exclude, Iterable) and not isinstance(exclude, str) else [exclude]
    keys = [one for one in patterns if isinstance(one, str) and one.startswith(CLIENT_STATE)]
    return [one for one in patterns if one not in keys], [one.removeprefix(CLIENT_STATE) for one in keys]


def _require_client_state(record: Record, unwanted: list[str], label: str) -> None:
    wanted = Selection(exclude=unwanted)
    if lost := {key: why for key, why in record.lost_client_state.items() if key in wanted}:
        raise UnsupportedError(
            f"Only its own code could rebuild this part of the client_state in {label}, and zeroload runs none: "
            f"{shorten((f'{key!r} ({why})' for key, why in lost.items()), '; ')}. Nothing was changed. To go on "
            f"without it, pass exclude={[CLIENT_STATE + key for key in lost]}. If you trust the checkpoint, "
            "torch.load(..., weights_only=False) reads it from DeepSpeed's *_model_states.pt."
        )


def _split(source: Any) -> tuple[list[Any], Any]:
    """The bases, and the run."""
    *bases, last = source if isinstance(source, list | tuple) and source else [source]
    return bases, last


def _open(call: Call, source: Any, tag: str | None, missing_ok: bool) -> list[Catalog[Tensor]] | None:
    bases, last = _split(source)
    if isinstance(last, str) and not last:
        raise ValueError("source is an empty string, as from a variable that is not set. The current folder is '.'.")
    if isinstance(last, str) and "://" not in last:
        last = Path(last)  # Never a Hub id: a run that has yet to start must not find a stranger's.
    try:
        (run,) = open_sources(call, last, tag=tag, training=True)
    except CheckpointNotFoundError:
        if missing_ok:
            return None
        raise
    if run.training is None:
        raise CheckpointError(
            f"{run.label} holds only weights, or training state in a form that resume doesn't read. {USE_LOAD} "
            "To be able to resume, save with resumable=True." + (" In a list, the run goes last." if bases else "")
        )
    return [*(open_sources(call, bases) if bases else []), run]


def _by_model_names(call: Call, run: Catalog[Tensor], rename: Rename) -> Training[Tensor]:
    assert run.training
    training = run.training()
    traced = {name: own for name, own in call.model.traced_names().items() if name not in call.model.by_name}
    names = {old: traced.get(name, name) for old, name in new_names(training.parameter_names(), rename).items()}
    model_names = {*call.model.by_name, *call.model.with_extra_state("set_extra_state")}
    resolved = resolve_prefixes(set(names.values()), model_names, hf.base_prefix(call.model.module))
    return training.renamed({old: resolved.get(name, name) for old, name in names.items()})


def _group_pairs(call: Call, live: LiveTraining, record: Record, cohorts: Cohorts) -> list[tuple[int, int]]:
    """Each group of the running optimizer, with each saved group that some of its parameters were in."""
    pairs = {
        (flat.group, cohorts[name][0].group)
        for flat in live.flats
        for tensor, _ in call.model.updated_in(flat)
        for name in tensor.names
        if name in cohorts and cohorts[name][0].group < len(record.groups)
    }
    return sorted(pairs)


def _changed(live: LiveTraining, record: Record, pairs: list[tuple[int, int]]) -> dict[str, tuple[Any, Any]]:
    """With the schedule at the saved step, even `lr` should be as it was."""
    now = live.settings()
    changed = {key: (old, now[key]) for key, old in record.settings.items() if key in now and _differ(old, now[key])}
    groups = live.groups()
    for key in dict.fromkeys(key for group in groups for key in group):
        both = [(new, old) for new, old in pairs if key in groups[new] and key in record.groups[old]]
        values = {pair: (record.groups[pair[1]][key], groups[pair[0]][key]) for pair in both}
        different = {pair: value for pair, value in values.items() if _differ(*value)}
        for (new, old), value in different.items():
            alike = all(other == value for other in values.values())
            changed[key if alike else f"{key} (group {new}{'' if new == old else f', was {old}'})"] = value
    return changed


def _differ(old: Any, new: Any) -> bool:
    if type(old) is float and type(new) is float:
        return not math.isclose(old, new, rel_tol=1e-9)
    return bool(old != new)
