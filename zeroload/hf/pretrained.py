"""`from_pretrained`: transformers' own, with two of its steps replaced.

Building skips the broadcast of each new parameter, and loading has each rank read its slices. transformers still finds
the files, initialises what is missing, ties and reports. Beyond the partitions, memory is the staging budget, the
largest parameter while it is built, and the missing parameters, which transformers gathers to initialise them.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel, modeling_utils
from transformers import __version__ as transformers_version
from transformers.integrations import deepspeed as integration

from zeroload.core.catalog import Catalog
from zeroload.core.errors import CheckpointError, CheckpointNotFoundError, UnsupportedError, shorten
from zeroload.core.patching import replaced
from zeroload.core.reports import LoadReport
from zeroload.formats.folder import QUANTIZATION_KEY, read_index
from zeroload.formats.quantized import schemes
from zeroload.hf import guards, one_host
from zeroload.models.deepspeed import building
from zeroload.models.deepspeed.partitions import is_partitioned
from zeroload.models.hooks import StandIn, standing_in
from zeroload.models.tensors import LiveTensor
from zeroload.models.transformers import conversions, models
from zeroload.ops.call import Call, collective
from zeroload.ops.fallback import TIMEOUT_SECONDS, fall_back, offering
from zeroload.ops.load import load_into
from zeroload.ops.matching import Checks
from zeroload.ops.sources.opening import open_sources
from zeroload.ops.sources.state import LoadOptions, SourceState
from zeroload.storage import fs
from zeroload.storage.disk import similar
from zeroload.transfer.tensors import Tensor

_HOOKED = {
    "get_init_context": "dtype",
    "_load_pretrained_model": "load_config",
    "mark_tied_weights_as_initialized": "loading_info",
    "_initialize_missing_keys": "is_quantized",
}
_INITIALIZED = "_is_hf_initialized"
FILES = "_zeroload_files"
"""The attribute in which a model remembers its checkpoint, until an engine has taken exact masters from it."""


def from_pretrained(cls: Any, name_or_path: Any, *args: Any, deepspeed: Any = None, **kwargs: Any) -> Any:
    """Call `cls.from_pretrained`, with each rank reading only its own slices. Call it on every rank.

    Args:
        cls: A transformers model class, or an auto class such as `AutoModelForCausalLM`.
        name_or_path: A Hub id, or a folder. At stage 3, it is enough that one host has it.
        *args: Passed on to `cls.from_pretrained`.
        deepspeed: A DeepSpeed config, or the path of one. If you leave it out, a config must be active already,
            as it is after `TrainingArguments(deepspeed=...)`.
        **kwargs: Passed on to `cls.from_pretrained`.

    Returns:
        What `cls.from_pretrained` returns. At stage 3, the model is partitioned.

    Raises:
        ValueError: No config is active, or `deepspeed` leaves a batch size or the precision at `"auto"`.
    """
    with ExitStack() as stack:
        if deepspeed is not None:
            active = stack.enter_context(_activated(deepspeed))
        elif integration.deepspeed_config() is None and kwargs.get("quantization_config") is None:
            raise ValueError(
                "No DeepSpeed config is active, so every rank would get the whole model. Pass deepspeed=, or create "
                "TrainingArguments(deepspeed=...) first and keep it."
            )
        stack.enter_context(hooked())
        is_partitioning = integration.is_deepspeed_zero3_enabled()
        seen = stack.enter_context(one_host.visible(name_or_path, kwargs)) if is_partitioning else name_or_path
        try:
            result = cls.from_pretrained(seen, *args, **kwargs)
        except OSError as error:  # transformers takes a mistyped folder for a Hub id.
            if seen is not None and not os.path.exists(seen) and (meant := similar(Path(seen))):
                raise CheckpointNotFoundError(f"There is no folder at {seen}. Did you mean {meant}?") from error
            raise
        model = result[0] if isinstance(result, tuple) else result
        if seen is not name_or_path:
            one_host.rename(model, str(seen), str(name_or_path))
        _guard(model)  # Also where the release of transformers lacks the hooks.
        if deepspeed is not None:
            # transformers holds it weakly, and needs it later too, to resize embeddings or to generate.
            model._zeroload_deepspeed_config = active
        return result


def _guard(model: Any) -> None:
    if integration.is_deepspeed_zero3_enabled() or any(map(is_partitioned, model.parameters())):
        guards.install("a partitioned model")


@contextmanager
def _activated(config: Any) -> Iterator[Any]:
    """Make a config the active one. Another that was active comes back afterwards."""
    reference = integration._hf_deepspeed_config_weak_ref
    before = reference and reference()
    try:
        active = integration.HfDeepSpeedConfig(os.fspath(config) if isinstance(config, os.PathLike) else config)
        needed = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        if unset := [key for key in (*needed, "bf16.enabled", "fp16.enabled") if active.get_value(key) == "auto"]:
            raise ValueError(
                f'The DeepSpeed config leaves {", ".join(unset)} at "auto", which only TrainingArguments can fill in. '
                "Create TrainingArguments(deepspeed=...) first, and leave deepspeed= out here."
            )
        yield active
    except BaseException:
        integration.unset_hf_deepspeed_config()
        raise
    finally:
        if before is not None:
            integration.set_hf_deepspeed_config(before)


def lacking(names: object) -> str:
    return f"transformers {transformers_version} lacks {names}, which zeroload hooks."


@contextmanager
def hooked() -> Iterator[None]:
    """Inside the block, every `from_pretrained` under ZeRO-3 takes our path."""
    load = PreTrainedModel._load_pretrained_model
    if getattr(load, "__module__", None) == __name__:
        yield
        return
    if absent := [f"{method}({argument})" for method, argument in _HOOKED.items() if not _takes(method, argument)]:
        fall_back("from_pretrained", lacking(", ".join(absent)))
        yield
        return
    contexts = vars(PreTrainedModel)["get_init_context"].__func__
    quantizer, is_dequantizing = modeling_utils.get_hf_quantizer, False

    def get_init_context(*args: Any, **kwargs: Any) -> list[Any]:
        return _building(contexts(*args, **kwargs), [*args, *kwargs.values()])

    def get_hf_quantizer(config: Any, quantization_config: Any, device_map: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_dequantizing
        plain = _without_quantization(config, quantization_config)
        if is_dequantizing := plain is not None:
            return None, plain, device_map
        return quantizer(config, quantization_config, device_map, *args, **kwargs)

    def load_pretrained_model(*args: Any, **kwargs: Any) -> Any:
        return _load(None if is_dequantizing else load, *args, **kwargs)

    with (
        replaced(modeling_utils, "get_hf_quantizer", get_hf_quantizer),
        replaced(PreTrainedModel, "get_init_context", classmethod(get_init_context)),
        replaced(PreTrainedModel, "_load_pretrained_model", staticmethod(load_pretrained_model)),
    ):
        yield


def _takes(method: str, argument: str) -> bool:
    return (
        hasattr(PreTrainedModel, method) and argument in inspect.signature(getattr(PreTrainedModel, method)).parameters
    )


def _building(contexts: list[Any], arguments: list[Any]) -> list[Any]:
    """DeepSpeed's dtype wins for parameters, so the whole model is built as transformers builds it in that dtype."""
    init = next(filter(building.is_zero_init, contexts), None)
    if init is None:
        return contexts
    for config in arguments:
        for part in models.configs(config) if isinstance(config, PretrainedConfig) else ():
            part.dtype = part.dtype and init.dtype
    return [building.without_broadcast(init), *contexts, modeling_utils.local_torch_dtype(init.dtype)]


def _without_quantization(config: Any, asked: Any) -> Any:
    """The config of the floating-point model, if we are to dequantize. transformers would build it whole."""
    if not integration.is_deepspeed_zero3_enabled():
        return None
    stated = next(filter(None, (getattr(part, QUANTIZATION_KEY, None) for part in models.configs(config))), None)
    wants_floats = asked is None or (asked if isinstance(asked, dict) else vars(asked)).get("dequantize")
    if not (stated and wants_floats) or schemes.why_unknown(stated if isinstance(stated, dict) else stated.to_dict()):
        return None
    return models.without_quantization(config)


@offering()
def _load(original: Any, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **options: Any) -> Any:
    """`original` is None if it would take a quantized checkpoint's codes for the weights."""
    is_adapter = options.get("expected_keys") is not None
    _guard(model)
    if load_config.is_quantized:
        one_host.require_everywhere("The model is quantized.")
        return original(model, state_dict, checkpoint_files, load_config, **options)
    if checkpoint_files and not is_adapter:
        vars(model)[FILES] = {os.path.abspath(file): version_of(file) for file in one_host.real(checkpoint_files)}
    if not integration.is_deepspeed_zero3_enabled():
        return original(model, state_dict, checkpoint_files, load_config, **options)

    rules = load_config.weight_mapping or []
    with ExitStack() as stack:
        try:
            call = stack.enter_context(collective("from_pretrained", model, None, "auto", None, TIMEOUT_SECONDS, None))
        except UnsupportedError as error:
            if not original:
                raise
            one_host.require_everywhere(error)
            fall_back("from_pretrained", error)
            return original(model, state_dict, checkpoint_files, load_config, **options)
        source = open_shards(call, one_host.real(checkpoint_files) if state_dict is None else [state_dict])
        if source.unreadable and not original:  # transformers would start those weights at random.
            raise UnsupportedError(f"{source.label} can't be dequantized. {' '.join(source.notes)}")
        incoming = SourceState(call, [source], LoadOptions(strict=False, on_mismatch="skip"), rules)
        shapes, report = incoming.shapes(), LoadReport()
        loaded = load_into(call, incoming, report)
        for pair in loaded:
            vars(pair.tensor.tensor)[_INITIALIZED] = True
        if not original:
            _require_dequantized(report, source.label)
        found = {name for pair in loaded for name in pair.tensor.names}
        outcome = _outcome(call, report, found, shapes)
        if not is_adapter:
            model._weight_conversions = conversions.used(rules)
            _keep_apart(call, found)
            _initialize_the_rest(call, outcome)
    return outcome, None


def _require_dequantized(report: LoadReport, label: str) -> None:
    """A missing weight whose module has other tensors in the checkpoint is there, in codes that we did not read."""
    modules = tuple({name.rpartition(".")[0] + "." for name in report.missing_keys})
    if codes := [name for name in report.unexpected_keys if name.startswith(modules)]:
        raise UnsupportedError(
            f"zeroload can't dequantize {shorten(codes)} in {label}. It needs the files under their usual names, with "
            "their config.json beside them. Or pass the quantization_config with dequantize=False."
        )


def _outcome(call: Call, report: LoadReport, found: set[str], shapes: dict[str, tuple[int, ...]]) -> Any:
    tensors = call.model.by_name
    outcome = {
        "missing_keys": set(tensors) - found - set(report.mismatched_keys),
        "unexpected_keys": set(report.unexpected_keys),
        "mismatched_keys": {
            (name, torch.Size(shapes.get(name, ())), torch.Size(tensors[name].shape)) for name in report.mismatched_keys
        },
        "error_msgs": [],
        "conversion_errors": {},
    }
    # Later releases have more lists, for loads of other kinds.
    fields = inspect.signature(modeling_utils.LoadStateDictInfo).parameters
    return modeling_utils.LoadStateDictInfo(**{field: outcome.get(field, set()) for field in fields})


def _initialize_the_rest(call: Call, outcome: Any) -> None:
    """transformers' next step, done early. It looks at loaded parameters too, and many models fail on an empty one."""
    model: Any = call.model.module
    model.mark_tied_weights_as_initialized(outcome)

    def make(tensor: LiveTensor) -> StandIn | None:
        if not is_partitioned(tensor.tensor) or _INITIALIZED not in vars(tensor.tensor):
            return None
        stand_in = StandIn(tensor.names[0], tensor.reading(), tensor.dtype, tensor.tensor.device, call.executor)
        vars(stand_in)[_INITIALIZED] = True
        return stand_in

    call.executor.synchronize()
    with standing_in(call.model, list(call.model.modules), make):
        model._initialize_missing_keys(False)
    for tensor in call.model.tensors:
        vars(tensor.tensor)[_INITIALIZED] = True


def version_of(path: str) -> object:
    """What shows that a file has changed, or is gone."""
    with suppress(CheckpointError), fs.open(Path(path)) as file:
        return file.version
    return None


def open_shards(call: Call, shards: list[Any]) -> Catalog[Tensor]:
    """As one source, through their index: a save that replaces them switches that first, so versions can't mix.

    A rank that lacks the files gives none.
    """
    if len(shards) <= 1:
        return open_sources(call, shards or None)[0]
    folder, names = Path(shards[0]).parent, {Path(shard).name for shard in shards}
    for index in sorted(folder.glob("*.index*.json")):
        with suppress(CheckpointError), fs.open(index) as file:
            if {Path(name).name for name in read_index(file).values()} == names:
                break
    else:
        raise CheckpointError(
            f"No index in {folder} lists its shards any more, so a save has replaced them. Try again."
        )
    return open_sources(call, index)[0]


def _keep_apart(call: Call, loaded: set[str]) -> None:
    """transformers ties two loaded weights only if they are equal, but it would compare two empty placeholders."""
    ties, tensors = vars(call.model.module)["all_tied_weights_keys"], call.model.by_name
    checks, differing = Checks(call.executor), set()
    for alias, name in ties.items():
        if alias in loaded and name in loaded:
            one, other = tensors[alias].reading(), tensors[name].reading()
            if one.shape == other.shape:
                checks.equal(alias, one, one.whole, other)
            else:
                differing.add(alias)
    for alias in sorted(differing | checks.failed()):
        call.warnings.append(
            f"The config ties {alias} to {ties.pop(alias)}, but they differ in the checkpoint, so they stay apart. "
            "Set tie_word_embeddings=False in the config."
        )
