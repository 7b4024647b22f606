"""PyTorch's and DeepSpeed's own methods, as `enable` replaces them.

Each is the method that it replaces, unless that would fail or write a hollow file.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import os
import re
import sys
import weakref
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys
from torch.utils.weak import WeakIdKeyDictionary

from zeroload.core.errors import CheckpointError, ZeroloadError, shorten
from zeroload.core.patching import replaced, wrapped
from zeroload.formats import tags
from zeroload.formats.folder import ALL_POINTS
from zeroload.formats.table import FORMATS
from zeroload.models.deepspeed import engines, partitions
from zeroload.ops.call import collective
from zeroload.ops.fallback import TIMEOUT_SECONDS, is_supported, offering
from zeroload.ops.load import load
from zeroload.ops.resume import CLIENT_STATE, resume_into
from zeroload.ops.save import save
from zeroload.ops.sources.state import LoadOptions
from zeroload.ops.stream import state_dict
from zeroload.ranks.group import RankGroup

# Inside another module, a model has its bare state dict: none of its library's conversions, nor its own override.
_INNER = "inner."
_OPTIMIZER_FILE = re.compile(r".*zero_pp_rank_(\d+)_mp_rank_\d+_optim_states\.pt")
# What `load_checkpoint` doesn't return as `client_state`.
_RESTORED = {"module", "optimizer", "lr_scheduler", "data_sampler", "random_ltd", "skipped_steps", "global_steps"}
_RESTORED |= {"dp_world_size", "mp_world_size"}
_DEPTH_SEARCHED = 4
_is_deepspeeds_own = ContextVar("is_deepspeeds_own", default=False)
_stands_for = WeakIdKeyDictionary()
"""The partitioned parameter behind each tensor of a state dict, and that tensor's version."""


@contextmanager
def torch_hooked() -> Iterator[None]:
    guarded = _guarded(torch.save)
    with (
        wrapped(nn.Module, "load_state_dict", _load_state_dict),
        wrapped(nn.Module, "_save_to_state_dict", _noting_placeholders),
        replaced(torch, "save", guarded),
        replaced(torch.serialization, "save", guarded),
    ):
        yield


@contextmanager
def deepspeed_hooked() -> Iterator[None]:
    from deepspeed import DeepSpeedEngine

    with (
        wrapped(DeepSpeedEngine, "load_module_state_dict", _as_it_is),
        wrapped(DeepSpeedEngine, "save_16bit_model", _save_16bit_model),
        wrapped(DeepSpeedEngine, "load_checkpoint", _load_checkpoint),
    ):
        yield


def _as_it_is(_: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    before = _is_deepspeeds_own.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        _is_deepspeeds_own.reset(before)


def _bare(module: nn.Module) -> nn.Module:
    return nn.ModuleDict({_INNER[:-1]: module})


def _load_state_dict(
    module: nn.Module, original: Any, state_dict: Any, strict: bool = True, *args: Any, **kwargs: Any
) -> Any:
    """A script that has gathered the parameters itself may be calling on one rank."""
    given = []
    if partitions.exist() and isinstance(state_dict, Mapping) and not _is_deepspeeds_own.get():
        if engines.is_engine(module) and not any(str(name).startswith("module.") for name in state_dict):
            module = module.get_submodule("module")  # Fabric's `load_raw` gives an engine its module's names.
        given = [one for name, one in module.named_parameters(remove_duplicate=False) if name in state_dict]
        if not given and any(one._load_state_dict_pre_hooks for one in module.modules()):  # They may rename.
            given = [*module.parameters()]
    if any(map(partitions.is_being_gathered, given)) or not any(map(partitions.needs_gathering, given)):
        return original(state_dict, strict, *args, **kwargs)
    try:
        with offering("strict"):
            sources = _with_live_weights(state_dict, {*module.parameters()})
            report = load(_bare(module), sources, strict=strict, rename=_INNER.__add__, timeout=TIMEOUT_SECONDS)
    except ZeroloadError as error:
        error.args = (re.sub(rf"(?<![\w.]){re.escape(_INNER)}", "", str(error)),)
        raise
    return _IncompatibleKeys(*([name.removeprefix(_INNER) for name in some] for some in report))


def _noting_placeholders(
    module: nn.Module, original: Any, destination: Any, prefix: str, *args: Any, **kwargs: Any
) -> None:
    original(destination, prefix, *args, **kwargs)
    for key, parameter in module._parameters.items():
        is_lacking = partitions.needs_gathering(parameter) and not partitions.is_being_gathered(parameter)
        if is_lacking and isinstance(given := destination.get(prefix + key), torch.Tensor) and not given.is_inference():
            _stands_for[given] = weakref.ref(parameter), given._version


def _with_live_weights(state: Mapping[str, Any], own: set[nn.Parameter]) -> list[Any]:
    """A state dict shares its model's memory, so in `a.load_state_dict(b.state_dict())`, b's weights are meant.

    What a script has computed on placeholders is lost, so those stay hollow. It may do that through `.data`, which
    leaves no sign, but then the state dict goes back into its `own` model.
    """
    holder, rest = nn.Module(), copy.copy(state) if isinstance(state, dict) else dict(state)
    for name, value in state.items():
        noted = _stands_for.get(value) if isinstance(value, torch.Tensor) else None
        if noted and noted[1] == value._version and (parameter := noted[0]()) is not None and parameter not in own:
            *path, key = name.split(".")
            owner: Any = holder
            for part in path:
                owner = owner._modules.setdefault(part, nn.Module())
            owner._parameters[key] = parameter
            del rest[name]
    return [rest, holder] if len(rest) < len(state) else [state]


def _guarded(original: Any) -> Any:
    @functools.wraps(original)
    def save(obj: Any, *args: Any, **kwargs: Any) -> Any:
        # DeepSpeed's own checkpoints hold the placeholders beside the partitions.
        is_own = sys._getframe(1).f_globals.get("__name__", "").startswith("deepspeed.")
        if not is_own and partitions.exist() and (hollow := [*itertools.islice(_placeholders(obj, ""), 1000)]):
            raise CheckpointError(
                f"torch.save would write tensors without their data, because the model is partitioned by ZeRO-3: "
                f"{shorten(hollow)}. Nothing was written. On every rank, and not under `if rank == 0:`, call "
                "zeroload.save(model, path) or engine.save_16bit_model(folder)."
            )
        return original(obj, *args, **kwargs)

    return save


def _placeholders(value: Any, name: str, depth: int = 0) -> Iterator[str]:
    """A state dict's tensors have lost DeepSpeed's marks, so only their names and shapes tell."""
    if isinstance(value, torch.Tensor):
        is_parameter = partitions.is_partitioned(value) or name.endswith(("weight", "bias"))
        yield from [name] * (is_parameter and not value.is_nested and value.shape == (0,))
    elif depth < _DEPTH_SEARCHED:
        for key, item in _children(value):
            yield from _placeholders(item, f"{name}.{key}".removeprefix("."), depth + 1)


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, nn.Module):
        return value.named_parameters()
    if isinstance(value, list | tuple):
        return enumerate(value)
    is_record = isinstance(value, Namespace | SimpleNamespace) or dataclasses.is_dataclass(type(value))
    return (value if isinstance(value, dict) else getattr(value, "__dict__", {}) if is_record else {}).items()


@offering()
def _save_16bit_model(
    engine: Any,
    original: Any,
    save_dir: Any,
    save_filename: str = "pytorch_model.bin",
    exclude_frozen_parameters: bool = False,
) -> bool:
    if not engine.zero_optimization_partition_weights() or not is_supported(engine, "save_16bit_model"):
        return original(save_dir, save_filename, exclude_frozen_parameters)
    path, model = Path(save_dir, save_filename), _bare(engine.module)
    options: dict[str, Any] = {"rename": {_INNER: ""}, "trainable_only": exclude_frozen_parameters}
    if path.suffix in FORMATS["torch"].suffixes:
        save(model, path, overwrite=True, timeout=TIMEOUT_SECONDS, **options)
        return True
    # It is a torch file under any name.
    state, group = state_dict(model, timeout=TIMEOUT_SECONDS, **options), RankGroup("save", None, TIMEOUT_SECONDS)
    with group.assembled(), group.working():
        if group.rank == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(state, draft := path.with_name(f".{path.name}.partial"))
            draft.replace(path)
    return True


@offering("tag")
def _load_checkpoint(
    engine: Any,
    original: Any,
    load_dir: Any,
    tag: Any = None,
    load_module_strict: bool = True,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    load_module_only: bool = False,
    custom_load_fn: Any = None,
) -> Any:
    group, found = RankGroup("load_checkpoint", None, TIMEOUT_SECONDS), None
    # An engine of only some ranks may be loaded on only those.
    if engine.seq_dp_world_size == group.size and not (custom_load_fn or engine.load_universal_checkpoint()):
        with group.assembled():
            found = group.share(
                "looking at the folder", _from_elsewhere(engine, load_dir, tag) if not group.rank else None
            )
    with_state = not load_module_only and hasattr(engine.optimizer, "step")
    if not found or not is_supported(engine, "load_checkpoint", with_state, from_deepspeed=bool(found[1])):
        flags = load_module_strict, load_optimizer_states, load_lr_scheduler_states, load_module_only
        return original(load_dir, tag, *flags, custom_load_fn)
    folder, first_file = found
    exclude = [f"{CLIENT_STATE}*"] if first_file else None
    options, client_state = (
        LoadOptions(load_module_strict, exclude=exclude, reset_optimizer=not load_optimizer_states),
        {},
    )
    if first_file:  # It may hold any object, and the script has asked DeepSpeed to rebuild those.
        saved = torch.load(first_file, "cpu", mmap=True, weights_only=False)
        engine.loaded_checkpoint_dp_world_size = saved.get("dp_world_size")
        client_state = {key: value for key, value in saved.items() if key not in _RESTORED}
    if not with_state:
        load(engine, folder, strict=load_module_strict, timeout=TIMEOUT_SECONDS)
        return str(first_file or folder), client_state
    with (
        nullcontext() if load_lr_scheduler_states else replaced(engine, "lr_scheduler", None),
        collective("load_checkpoint", engine, None, "auto", None, TIMEOUT_SECONDS, None, **options.shared()) as call,
    ):
        report = resume_into(call, folder, options, saved_hyperparameters=load_optimizer_states)
    assert report
    return str(first_file or folder), client_state or report.client_state


def _from_elsewhere(engine: Any, run: Any, tag: Any) -> tuple[Path, Path | None] | None:
    """The checkpoint's folder and its first model file, if DeepSpeed could not read it into this engine."""
    run = Path(run)
    tag = tags.latest(run, set(os.listdir(run))) if tag is None and run.is_dir() else tag
    folder = run if tag is None else run / str(tag)
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    if not (models := [name for name in names if name.endswith("model_states.pt") and "mp_rank" in name]):
        return (
            (folder, None) if any(name.startswith(tags.TRACES) for name in names) and {*names} & {*ALL_POINTS} else None
        )
    if tag is None or any(name.startswith(("layer_", "expp_")) for name in names):
        return None  # Its ranks' files differ in more than their shares.
    ranks = {match[1] for match in map(_OPTIMIZER_FILE.fullmatch, names) if match}
    stage, was_partitioned = engine.zero_optimization_stage(), models[0].startswith("zero_pp_rank")
    is_same = was_partitioned == (stage == 3) and len(ranks) in (engine.seq_dp_world_size, *[0] * (stage == 0))
    is_local = engine.use_node_local_storage() or not hasattr(engine.optimizer, "step")
    return None if is_same or (is_local and was_partitioned == (stage == 3)) else (folder, folder / models[0])
