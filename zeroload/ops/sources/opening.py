"""A user's `source`, opened on the ranks that can, and described to those that can't.

One rank parses each copy of it. Where there are several, they are compared, since two hosts may hold different files
under one name. If all ranks have it, each reads its own slices. If some don't, or the slices would be too small, a few
ranks read a stretch each, for all.
"""

from __future__ import annotations

import functools
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from zeroload.core.catalog import Catalog, Facts, Location, StoredTensor
from zeroload.core.errors import CheckpointError
from zeroload.core.patching import without_collections
from zeroload.core.runs import Placement
from zeroload.core.training import Training
from zeroload.formats import detect, hub, nested, plain
from zeroload.formats.folder import ALL_POINTS, TRAINER_STATE_NAME
from zeroload.formats.quantized import schemes
from zeroload.models.deepspeed import engines
from zeroload.models.shadow import Shadow, describe
from zeroload.models.state import ModelState, StateOptions
from zeroload.models.transformers import adapters
from zeroload.models.transformers.adapter_configs import settings_of
from zeroload.ops.call import Call
from zeroload.ops.open import Checkpoint
from zeroload.ops.sources import fingerprints, headers
from zeroload.ops.sources.headers import ABSENT, CONTENTS, FAILED, UNREAD, Finding
from zeroload.ops.sources.scattering import ScatteredTag
from zeroload.ranks import background
from zeroload.ranks.group import RankGroup, name_ranks, ranks_by_value
from zeroload.storage import fs
from zeroload.storage.urls import shown
from zeroload.transfer import buckets
from zeroload.transfer.memory import MemoryTensor, as_stored, as_tensor
from zeroload.transfer.tensors import Tensor

# More kinds of finding. A name is a path that is absent, and may be a Hub id.
_MODEL, _NONE, _EMPTY, _NAME = "model", "none", "empty", "name"


class _Wanted(NamedTuple):
    key: str | None
    tag: str | None
    variant: str | None
    training: bool
    step: str
    """How messages and meetings name this source."""


def open_sources(
    call: Call,
    source: object,
    key: str | None = None,
    tag: str | None = None,
    variant: str | None = None,
    training: bool = False,
) -> list[Catalog[Tensor]]:
    """Collective. Each is alike on every rank, and has its extra state as the model takes it."""
    parts = list(source) if isinstance(source, list | tuple) else [source]
    if not parts:
        raise ValueError("source is an empty list")
    return [
        _open(call, part, _Wanted(key, tag, variant, training, f"source {at + 1} of {len(parts)}"))
        for at, part in enumerate(parts)
    ]


def _open(call: Call, source: Any, wanted: _Wanted) -> Catalog[Tensor]:
    group, step = call.group, wanted.step
    if isinstance(source, str | os.PathLike):
        background.wait_for_pending_save(shown(source))
    mine, path = _look(call, source, wanted)
    mine, outcome = headers.survey(group, step, mine, path, wanted, functools.partial(_read, call, path, wanted))
    found, note, catalog, training, problem = outcome.ranks, mine.kind, mine.catalog, mine.training, mine.problem
    call.executor.has_checksums |= outcome.has_checksums
    if catalog and path:
        call.cleanup.callback(catalog.close)

    # With `save_on_each_node`, the other hosts have a Trainer's checkpoint without its weights.
    if FAILED in found and not (
        CONTENTS in found and group.rendezvous("comparing", note != FAILED or _is_bare(path), all)
    ):
        files = call.cleanup.enter_context(closing(fs.Files()))
        scattered = ScatteredTag.find(group, path, wanted.tag, files)
        if not scattered:
            if problem and note == FAILED:
                raise problem
            group.rendezvous(f"failing to open {step}")
        # A weights file wins over the checkpoint beside it, here as anywhere.
        elif not group.rendezvous("choosing", catalog is not None and catalog.facts.writer != "DeepSpeed", any):
            return _open_scattered(call, scattered, wanted)
    if _MODEL in found:
        if len(found[_MODEL]) == group.size:
            return _open_model(call, source)
        if isinstance(source, Shadow):
            raise ValueError("Each rank holds a share of an Average, so every rank must pass it as the source.")
        return _open(call, engines.unwrap(source)[0].state_dict() if note == _MODEL else source, wanted)
    if CONTENTS not in found:
        if _NAME in found:
            return _open(call, _download(group, source if note == _NAME else None, wanted.variant) or source, wanted)
        if ABSENT in found:
            raise group.share(f"missing {step}", problem, found[ABSENT][0])
        if _EMPTY in found:
            return Catalog("the mapping")
        raise ValueError("source is None on every rank; at least one must have the weights")

    if not outcome.is_one:
        fingerprints.require_alike(group, catalog, training, step)
        call.executor.note_copies()
    having = set(found[CONTENTS])
    without = [rank for rank in group.ranks if rank not in having]
    if not without and call.method != "exchange" and not outcome.advice:
        assert catalog
        return _placed(call, catalog, training, lambda _: call.executor.everyone)
    if problem and call.method == "direct":
        raise CheckpointError(f"{problem} method='direct' needs it on every rank; 'auto' has others send it.")
    readers = buckets.workers([rank for rank in ranks if rank in having] for ranks in group.hosts())
    own = None
    if catalog and (group.rank in readers or not without):
        own = _placed(call, catalog, training, _share_out(catalog, training, readers).__getitem__)
    if own and not without:
        call.note_exchange(outcome.advice or "as asked")
        return own
    outline = None
    if own and group.rank == readers[0]:
        outline = replace(own.mapped(Tensor.outline, own.training and own.training()), config_dirs=[])
    outline = group.share(f"describing {step}", outline, readers[0])
    call.note_exchange(f"{name_ranks(without)} did not have {outline.label}")
    return own or outline


def _is_bare(path: Location | None) -> bool:
    names = fs.list_folder(path) if path and fs.is_folder(path) else set()
    has_weights = any(name in (*ALL_POINTS, "latest") or name.startswith("global_step") for name in names)
    return TRAINER_STATE_NAME in names and not has_weights


def _open_scattered(call: Call, tag: ScatteredTag, wanted: _Wanted) -> Catalog[Tensor]:
    own, call.executor.has_checksums = None, True
    if call.group.rank == tag.describer:
        catalog = tag.read(wanted.key)
        if call.method == "direct":
            raise CheckpointError(
                f"{catalog.label} is spread over hosts, so method='direct' can't read it. Use 'auto'."
            )
        training = catalog.training() if wanted.training and catalog.training else None
        own = catalog.mapped(tag.locate, training)
    tag.answer()
    located = call.group.share(f"describing {wanted.step}", own and replace(own, config_dirs=[]), tag.describer)
    located = own or located
    call.note_exchange(f"the files of {located.label} are spread over hosts")
    return _thawed(located.mapped(tag.readable, located.training and located.training()))


def _look(call: Call, source: object, wanted: _Wanted) -> tuple[Finding, Location | None]:
    """All that can be told without reading a header, and the path if there is one to read."""
    if source is None or isinstance(source, nn.Module | Shadow):
        return Finding(_NONE if source is None else _MODEL), None
    is_open = isinstance(source, Checkpoint)
    if isinstance(source, Mapping) and (wanted.tag, wanted.variant, wanted.key if is_open else None) != (None,) * 3:
        raise ValueError("tag, key and variant are for sources that are yet to be opened. Give them to zeroload.open.")
    try:
        if isinstance(source, Checkpoint):
            catalog = source._catalog
            return _found(call, catalog, catalog.training() if wanted.training and catalog.training else None), None
        if isinstance(source, Mapping):
            if not source:  # `state_dict(rank=0)` gives {} on the other ranks.
                return Finding(_EMPTY), None
            return Finding(CONTENTS, nested.catalog_of("the mapping", source, wanted.key, as_stored)), None
        if not isinstance(source, str | os.PathLike):
            raise TypeError(
                "source must be a path, a URL, a Hub id, a mapping of tensors, a model, a Checkpoint or a list of "
                f"these, not {type(source).__name__}"
            )
        if path := fs.find(source):
            return Finding(UNREAD), path
        return Finding(_NAME if isinstance(source, str) else ABSENT, problem=fs.not_found(source)), None
    except CheckpointError as error:
        return Finding(FAILED, problem=error), None


def _read(call: Call, path: Location | None, wanted: _Wanted) -> Finding:
    assert path
    if wanted.training:
        return _found(call, *detect.read_run(path, wanted.tag))
    return _found(call, detect.read(path, key=wanted.key, tag=wanted.tag, variant=wanted.variant), None)


def _found(call: Call, catalog: Catalog, training: Training[StoredTensor] | None) -> Finding:
    advice = None
    if catalog.quantization and not call.model.is_quantized:
        catalog = schemes.dequantized(catalog)
    if catalog.files and call.method == "auto":
        advice = buckets.why_exchange(
            call.group.size,
            len(catalog.tensors),
            (stored.nbytes for stored in catalog.tensors.values()),
            partitioned=any(tensor.shards[0].weight.placement.share for tensor in call.model.tensors),
            remote=catalog.files.is_remote,
            saved_in_slices=(catalog.facts.format, catalog.facts.stage) == ("DeepSpeed", 3),
        )
    return Finding(CONTENTS, catalog, training, advice=advice)


def _open_model(call: Call, source: Any) -> Catalog[Tensor]:
    model = describe(source, call.group.process_group, need_masters=False)
    call.executor.watch(model.memories())
    state = ModelState(model, call.executor, StateOptions(), keep_computed=True)
    call.live_sources |= {source: tensor for tensor, source in state.readings.items()}
    catalog = Catalog(
        f"the source model ({type(model.module).__name__})",
        {name: tensor.source for tensor in state.tensors for name in tensor.names if name not in state.opaque},
        state.extra_state,
        dict.fromkeys(state.opaque, "bitsandbytes has quantized it"),
        facts=Facts(updates=model.updates),
        versions=state.versions,
        adapter_configs={name: settings_of(config) for name, config in adapters.configs(model.module).items()},
    )
    return replace(catalog, extra_state=_thawed(catalog).extra_state | state.not_plain)


def _share_out(
    catalog: Catalog, training: Training[StoredTensor] | None, readers: Sequence[int]
) -> dict[StoredTensor, Placement]:
    """Each reader gets a stretch of the weights, and one of each role of the training state."""
    places: dict[StoredTensor, Placement] = {}
    for named in (catalog.tensors, *(training.tensors.values() if training else ())):
        tensors = list(dict.fromkeys(named.values()))
        ranks = buckets.share_out([stored.nbytes for stored in tensors], readers)
        places.update(zip(tensors, map(Placement.on, ranks), strict=True))
    return places


@without_collections()
def _placed(
    call: Call, catalog: Catalog, training: Training[StoredTensor] | None, place: Callable[[StoredTensor], Placement]
) -> Catalog[Tensor]:
    """`place` says which ranks are to read each tensor."""

    def placed(stored: StoredTensor) -> Tensor:
        if isinstance(stored, MemoryTensor):
            return Tensor.in_memory(stored.tensor, place(stored))
        return Tensor.of(stored.shape, stored, place(stored))

    call.executor.watch(stored.tensor for stored in catalog.tensors.values() if isinstance(stored, MemoryTensor))
    return _thawed(catalog.mapped(placed, training))


def _thawed(catalog: Catalog[Tensor]) -> Catalog[Tensor]:
    return replace(catalog, extra_state={name: plain.thaw(one, as_tensor) for name, one in catalog.extra_state.items()})


_MARK_PREFIX = ".zeroload-probe-"


def _download(group: RankGroup, name: str | None, variant: str | None) -> Path | None:
    """Collective. The local folder of a Hub id, on the ranks that give it. It is downloaded once for each cache."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE).resolve()
    host = next(at for at, ranks in enumerate(group.hosts()) if group.rank in ranks)
    alike = group.rendezvous(
        "finding the Hub's cache", (name, host, cache), lambda notes: [*ranks_by_value(notes).values()]
    )
    downloader = next(ranks[0] for ranks in alike if group.rank in ranks)
    if len(alike) > 1:
        earlier = _earlier_with_the_same_cache(group, cache, name if group.rank == downloader else None)
        while downloader in earlier:  # NFS can show one host a mark that it still hides from another.
            downloader = earlier[downloader]
    inside = None
    if name and group.rank == downloader:
        with group.busy():  # The Hub's client has timeouts of its own.
            inside = os.path.relpath(hub.download(name, variant=variant).resolve(), cache)
    found = group.rendezvous(
        "downloading", inside, lambda notes: {rank: note for rank, note in enumerate(notes) if note}
    )
    return cache / found[downloader] if name else None


def _earlier_with_the_same_cache(group: RankGroup, cache: Path, name: str | None) -> dict[int, int]:
    """Collective. Each rank that gives a name leaves a mark in its cache, and looks for those of earlier ranks."""
    token = group.share("naming the marks", os.urandom(8).hex())
    prefix = f"{_MARK_PREFIX}{token}-{zlib.crc32(os.fsencode(name or '')):08x}-"
    mark, seen = cache / f"{prefix}{group.rank}", [group.rank]
    with ExitStack() as cleanup:
        if name:
            with suppress(OSError):  # A cache that can't be written may still have the model.
                mark.mkdir(parents=True)
                cleanup.callback(mark.rmdir)
        group.rendezvous("marking the Hub's cache")
        if name:
            with suppress(OSError):
                seen += [int(other.removeprefix(prefix)) for other in os.listdir(cache) if other.startswith(prefix)]
        return group.rendezvous(
            "reading the marks", min(seen), lambda notes: {r: n for r, n in enumerate(notes) if n != r}
        )
