"""What `convert` can do only with the model: merge an adapter, and give stored weights the model's own names.

The model is a skeleton. The sources go through the same matching as in a load, and take the place of its weights.
"""

from __future__ import annotations

import importlib.util
import math
import re
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from zeroload.core.catalog import Catalog
from zeroload.core.errors import MismatchError, UnsupportedError, shorten
from zeroload.core.reports import LoadReport, ResumeReport
from zeroload.formats import folder as folders
from zeroload.models.model import LiveModel
from zeroload.models.transformers import adapter_configs, adapters, skeleton
from zeroload.models.transformers.views import OutgoingView
from zeroload.ops.call import Call
from zeroload.ops.matching import check_batch, match_batch
from zeroload.ops.sources.state import LoadOptions, SourceState
from zeroload.ops.training.bases import StateOnBase
from zeroload.transfer.execute import Executor
from zeroload.transfer.tensors import Tensor

_WITH_PEFT = "Load the base and the adapter into a PEFT model, and save that with zeroload.save(merge_lora=True)."


def merged(parts: list[Catalog[Tensor]], executor: Executor, dtype: str | None) -> tuple[Catalog[Tensor], OutgoingView]:
    """The last of `parts` is an adapter, and the others make its base."""
    *bases, adapter = parts
    config, settings = _configs(bases, adapter)
    # What the config said about starting is dealt with, and the skeleton is built from all the rest.
    parts, sizes = [*bases, replace(adapter, config_dirs=[])], dict[str, int]()
    call = _call(skeleton.build(config, settings), executor)
    for name, shape in _incoming(call, parts, ResumeReport()).shapes().items():
        if (own := call.model.by_name.get(name)) and own.shape != shape and own.shape[1:] == shape[1:]:
            base = adapters.base_of(call.model.module).config
            if own.shape[0] == getattr(base.get_text_config(), "vocab_size", None):
                sizes["vocab_size"] = shape[0]
            elif own.shape[0] == base.num_labels:
                sizes["num_labels"] = shape[0]
    call = _call(skeleton.build(config, settings, **sizes), executor) if sizes else call
    try:
        state, report = _state(call, parts)
    except MismatchError as error:
        raise MismatchError(
            f"{adapter.label} was not trained on {bases[-1].label}: they disagree on "
            f"{shorten(error.report.mismatched_keys if error.report else ())}. Name the base that it was trained on."
        ) from error
    # A new head has only its trained copy.
    missing = [name for name in report.missing_keys if ".original_module." not in name]
    stray = [name for name in report.unexpected_keys if name.startswith(adapters.FILE_PREFIX)]
    if missing or stray:
        what = f"they lack {shorten(missing)}" if missing else f"it has no {shorten(stray)}"
        raise MismatchError(
            f"{adapter.label} and its base don't make a {type(adapters.base_of(call.model.module)).__name__}: {what}. "
            f"Check that it is the base which the adapter was trained on. If it is: {_WITH_PEFT}"
        )
    view = OutgoingView(call.model, executor, None, True, "folder")
    notes = [f"Left out, since the model has no place for them: {shorten(report.unexpected_keys)}"]
    result = Catalog(" + ".join(part.label for part in parts), view.stored(view.state(state, dtype)))
    result.notes = [note for part in parts for note in part.notes] + notes * bool(report.unexpected_keys)
    result.config_dirs = [home for part in (*bases, adapter) for home in part.config_dirs]
    result.read_from = frozenset().union(*(part.read_from for part in parts))
    return result, view


def _configs(bases: list[Catalog[Tensor]], adapter: Catalog[Tensor]) -> tuple[dict[str, Any], dict[str, Any]]:
    settings = folders.read_adapter_config(adapter.config_dirs[-1]) if adapter.config_dirs else {}
    if wrong := [base.label for base in bases if base.is_adapter()]:
        raise ValueError(f"{wrong[0]} is an adapter, and was given as the base. Name the whole model there.")
    if not (adapter.is_adapter() and settings):
        raise ValueError(f"Merging needs an adapter's folder with its config, and {adapter.label} is none.")
    if not bases:
        stated = settings.get("base_model_name_or_path")
        raise ValueError(
            f"{adapter.label} is only an adapter. Give its base too, with [base, this one] as the source."
            + (f" Its config names {stated!r}." if stated else "")
        )
    if settings.get("peft_type") != "LORA":
        raise UnsupportedError(f"zeroload can't merge a {settings.get('peft_type')} adapter. Merge it with PEFT.")
    if way := adapter_configs.base_change(settings):
        raise UnsupportedError(f"{adapter.label} was started with {way}, which changed its base. {_WITH_PEFT}")
    if not all(map(importlib.util.find_spec, ("transformers", "peft"))):
        raise UnsupportedError("Merging needs transformers and PEFT. Install zeroload[hf].")
    if not skeleton.is_known(config := folders.config_in([home for base in bases for home in base.config_dirs])):
        raise UnsupportedError(f"{bases[-1].label} has no config.json of a model in transformers. {_WITH_PEFT}")
    if "auto_map" in config and not skeleton.has_classes(config):
        raise UnsupportedError(f"{bases[-1].label} has its own code, which zeroload never runs. {_WITH_PEFT}")
    return config, settings


def under_own_names(weights: Catalog[Tensor], trained: Collection[str], executor: Executor) -> Catalog[Tensor]:
    """The weights of a resumable save have the names of their library's files, and its state has the model's."""
    if weights.facts.adapter:
        return replace(weights, tensors=_with_adapters_name(weights.tensors, trained))
    config = folders.config_in(weights.config_dirs) if weights.facts.writer == "zeroload" else {}
    if "model_type" not in config or not skeleton.is_known(config):
        return weights
    state, report = _state(_call(skeleton.build(config), executor), [weights], on_mismatch="skip")
    # A subclass of the user's own has names and shapes that the skeleton lacks.
    rest = {*trained, *report.unexpected_keys, *report.mismatched_keys}
    return replace(weights, tensors={name: one for name, one in weights.tensors.items() if name in rest} | state)


def _with_adapters_name(tensors: dict[str, Tensor], trained: Collection[str]) -> dict[str, Tensor]:
    """PEFT leaves it out of its file. That comes last, or just before "weight" or "bias"."""
    result = dict(tensors)
    for name in trained:
        copied = re.sub(r"\.modules_to_save\.[^.]+", "", name)
        short = (re.sub(r"\.[^.]+(?=\.(weight|bias)$)", "", name), re.sub(r"\.[^.]+(\.weight)?$", "", name))
        stored = (prefix + one for one in (name, copied, *short) for prefix in ("", adapters.FILE_PREFIX))
        if found := next((one for one in stored if one in tensors), None):
            result.pop(found, None)
            result[name] = tensors[found]
    return result


def _call(module: Any, executor: Executor) -> Call:
    return Call(executor.group, executor, LiveModel(module, None), "auto", ExitStack(), math.nan, set())


def _incoming(
    call: Call, parts: list[Catalog[Tensor]], report: ResumeReport, on_mismatch: str = "error"
) -> SourceState:
    """A resumable save of an adapter has samples of its base."""
    options, training = LoadOptions(strict=False, on_mismatch=on_mismatch), parts[-1].training
    return StateOnBase(call, parts, options, training(), report) if training else SourceState(call, parts, options)


def _state(
    call: Call, parts: list[Catalog[Tensor]], on_mismatch: str = "error"
) -> tuple[dict[str, Tensor], LoadReport]:
    """What a load would put into the model, as its state dict."""
    incoming, state = _incoming(call, parts, report := ResumeReport(), on_mismatch), dict[str, Tensor]()
    for batch in incoming.batches():
        matched = match_batch(incoming, batch, report)
        check_batch(call, incoming, batch, matched, report, written=0)
        state |= {name: pair.source for pair in matched.pairs for name in pair.tensor.names}
    return {name: state[name] for name in call.model.by_name if name in state}, report
