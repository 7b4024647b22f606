"""Refusing the calls of transformers and PEFT that would take a partitioned model's empty placeholders for weights.

They are guarded on their classes, which covers a model's parts, its copies and what is wrapped around it later.
A guard changes nothing about a call that has the weights.
"""

from __future__ import annotations

import importlib.util
import os
import warnings
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist
import transformers

from zeroload.core.errors import CheckpointError, UnsupportedError
from zeroload.core.patching import wrapped
from zeroload.formats.folder import ENTRY_POINTS
from zeroload.hf.save_pretrained import arguments, hollow_error, together
from zeroload.models.deepspeed import engines
from zeroload.models.deepspeed.partitions import full_shape, is_partitioned
from zeroload.models.transformers import adapters
from zeroload.ranks.group import RankGroup

_guards = ExitStack()
_reasons: set[str] = set()


def install(reason: str) -> None:
    """They stay for as long as any reason does."""
    if not _reasons:
        _guards.enter_context(wrapped(transformers.PreTrainedModel, "save_pretrained", _save_pretrained))
        _guards.enter_context(wrapped(transformers.Trainer, "save_model", _save_model))
        if importlib.util.find_spec("peft"):
            from peft import PeftModel
            from peft.tuners.tuners_utils import BaseTuner

            _guards.enter_context(wrapped(PeftModel, "save_pretrained", _save_pretrained))
            for name in ("merge_and_unload", "merge_adapter"):
                _guards.enter_context(wrapped(BaseTuner, name, _merge))
    _reasons.add(reason)


def remove(reason: str) -> None:
    _reasons.discard(reason)
    if not _reasons:
        _guards.close()


def _save_pretrained(model: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    # A deep copy has the placeholders, and has lost DeepSpeed's marks.
    if not any(
        is_partitioned(one) or (_is_placeholder(one) and name.endswith("weight"))
        for name, one in model.named_parameters()
    ):
        return original(*args, **kwargs)
    given = arguments(original, args, kwargs)
    if "enable" in _reasons and "state_dict" not in given and any(map(is_partitioned, model.parameters())):
        return together(model, original, given, hollow) if (hollow := _hollow(model, given)) else original(**given)
    # What gathers a state dict gives None on the other ranks, and those write nothing.
    is_bystander = given.get("state_dict", {}) is None and dist.is_initialized() and dist.get_rank() > 0
    if given.get("is_main_process", True) and (hollow := _hollow(model, given)):
        if is_bystander:
            return None
        raise hollow_error(hollow)
    return original(*args, **kwargs)


def _hollow(model: Any, given: dict[str, Any]) -> list[str]:
    """The tensors that `save_pretrained` would write empty, given these arguments."""
    state = model.state_dict() if given.get("state_dict") is None else given["state_dict"]
    with_data = {name for name, one in model.named_parameters(remove_duplicate=False) if full_shape(one) != (0,)}
    hollow = {
        name: one
        for name, one in state.items()
        if _is_placeholder(one) and (name in with_data or name.endswith("weight"))
    }
    is_transformers = isinstance(model, transformers.PreTrainedModel)
    if is_transformers and not model._hf_peft_config_loaded:
        return list(hollow)
    from peft import get_peft_model_state_dict

    found, placeholders = [], set(map(id, hollow.values()))
    active = adapters.active_adapters(model) if is_transformers else model.peft_config
    for adapter in given.get("selected_adapters") or active:
        if adapter in model.peft_config and model.peft_config[adapter].is_prompt_learning:
            # PEFT runs the encoder itself, whatever it is given, and a rank that does so alone would wait for ever.
            own = model.prompt_encoder[adapter].named_parameters(f"prompt_encoder.{adapter}")
            found += [name for name, one in own if is_partitioned(one) and _is_placeholder(one)]
            found += [name for name in hollow if f".modules_to_save.{adapter}." in name]
        elif adapter in model.peft_config and hollow:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The save itself gives them.
                embeddings = given.get("save_embedding_layers", "auto")
                picked = get_peft_model_state_dict(model, state, adapter, save_embedding_layers=embeddings)
            found += [name for name, one in picked.items() if id(one) in placeholders]
    return found


def _is_placeholder(value: Any) -> bool:
    return getattr(value, "shape", None) == (0,)


def _save_model(trainer: Any, original: Any, output_dir: Any = None, _internal_call: bool = False) -> None:
    """Without the gather flag, the stock Trainer deletes a folder's weights and leaves DeepSpeed's partitions there."""
    engine, is_checkpoint = trainer.model_wrapped, _internal_call and output_dir is not None
    if (
        engines.is_engine(engine)
        and engine.zero_optimization_partition_weights()
        and not (engine.zero_gather_16bit_weights_on_model_save() or adapters.has_adapters(trainer.model))
        and not is_checkpoint
    ):
        folder = trainer.args.output_dir if output_dir is None else output_dir
        group = RankGroup("save_model", None, trainer.args.ddp_timeout)
        with group.assembled():
            there = (name for name in ENTRY_POINTS if os.path.exists(os.path.join(folder, name)))
            if found := group.union("looking at the folder", there):
                raise CheckpointError(
                    f"This Trainer would delete {min(found)} in {folder} and write only DeepSpeed's partitions. "
                    "Nothing was written. Use zeroload.hf.Trainer, set stage3_gather_16bit_weights_on_model_save, "
                    "or save to another folder."
                )
    original(output_dir, _internal_call)


def _merge(tuner: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers: dict[str, Any] = {name: one for name, one in tuner.model.named_modules() if isinstance(one, BaseTunerLayer)}
    for name, layer in layers.items():
        if any(is_partitioned(one) and _is_placeholder(one) for one in layer.parameters()):
            raise UnsupportedError(
                f"PEFT can't merge into {name}, which is partitioned by ZeRO-3. The model is unchanged. "
                "Call zeroload.save(model, folder, merge_lora=True) on every rank."
            )
    return original(*args, **kwargs)
