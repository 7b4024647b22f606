"""TRL's two syncs through zeroload, and the reference model as a part of a Trainer's checkpoint.

TRL is never imported here: importing its vLLM module imports vLLM. Whichever of its modules are loaded get the hooks.
"""

from __future__ import annotations

import functools
import glob
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers.trainer import TRAINING_ARGS_NAME

from zeroload.core.errors import CheckpointError, UnsupportedError
from zeroload.core.patching import replaced, wrapped
from zeroload.formats.folder import ALL_POINTS
from zeroload.formats.torch import torch_file
from zeroload.hf.checkpoints import REFERENCE_FOLDER
from zeroload.hf.saving import on_rank_0
from zeroload.models.deepspeed import engines
from zeroload.models.deepspeed.partitions import full_shape, is_partitioned
from zeroload.models.model import LiveModel
from zeroload.models.tensors import is_opaque, refuse_opaque
from zeroload.models.transformers import adapters
from zeroload.ops.blend import blend
from zeroload.ops.fallback import TIMEOUT_SECONDS, fall_back, is_supported
from zeroload.ops.load import load
from zeroload.ops.save import save
from zeroload.ops.stream import stream
from zeroload.storage import fs

_hooked: set[type] = set()


@contextmanager
def hooked() -> Iterator[None]:
    """Inside the block, both syncs take our path. A release that lacks a hook keeps its own."""
    callback, generation = _callback_class(), _loaded("trl.generation.vllm_generation", "VLLMGeneration")
    with ExitStack() as stack:

        def is_due(owner: Any, name: str) -> bool:
            if owner in _hooked or not hasattr(owner, name):
                return False
            _hooked.add(owner)
            stack.callback(_hooked.remove, owner)
            return True

        if is_due(callback, "sync_target_model"):
            ours = staticmethod(functools.partial(_sync_target_model, callback.sync_target_model))
            stack.enter_context(replaced(callback, "sync_target_model", ours))
        if is_due(generation, "_iter_named_params"):
            stack.enter_context(wrapped(generation, "_iter_named_params", _iter_named_params))
        yield


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _callback_class() -> Any:
    return _loaded("trl.trainer.callbacks", "SyncRefModelCallback")


def _sync_target_model(original: Any, model: Any, target_model: Any, alpha: float) -> None:
    """As TRL's, it leaves buffers alone."""
    ours, theirs = (
        [(name, full_shape(one)) for name, one in engines.unwrap(module)[0].named_parameters()]
        for module in (model, target_model)
    )
    is_deepspeed = engines.is_engine(target_model) or any(map(is_partitioned, model.parameters()))
    if not is_deepspeed or not 0 <= alpha <= 1:
        return original(model, target_model, alpha)
    try:
        if ours != theirs:
            raise UnsupportedError("The two models' parameters have different names or shapes.")
        refuse_opaque([n for one in (model, target_model) for n, p in one.named_parameters() if is_opaque(p)], "")
        exclude = _all_but_parameters(target_model) + _all_but_parameters(model)
        blend(target_model, model, alpha, exclude=exclude or None, timeout=TIMEOUT_SECONDS)
    except UnsupportedError as error:
        fall_back("the sync of the reference model", error)
        original(model, target_model, alpha)


def _iter_named_params(generation: Any, original: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """As TRL's, it gives the model's own names, a tie once, and no buffers. Unless it is partitioned, TRL's is free."""
    model = generation.model
    if not any(map(is_partitioned, model.parameters())):
        yield from original()
        return
    merges, last = adapters.has_adapters(engines.unwrap(model)[0]), None
    try:
        exclude = _all_but_parameters(model, of_base=merges)
        tensors = stream(model, merge_lora=merges, exclude=exclude or None, timeout=TIMEOUT_SECONDS)
    except UnsupportedError as error:
        fall_back("the sync of vLLM", error)
        yield from original()
        return
    with tensors:
        for name, tensor in tensors:
            if tensor is not last:
                yield name, (last := tensor)


def _all_but_parameters(module: Any, of_base: bool = False) -> list[str]:
    """As patterns."""
    model = LiveModel(module, dist.group.WORLD, need_masters=False)
    own = [*model.by_name, *model.with_extra_state("get_extra_state")]
    names = adapters.base_names(model, []) if of_base else {name: [name] for name in own}
    parameters = {name for name, tensor in model.by_name.items() if tensor.is_parameter}
    return [glob.escape(name) for name, now in names.items() if now[0] not in parameters]


def _reference(trainer: Any) -> tuple[Any, bool]:
    """The reference model if there is one, and whether it follows the policy."""
    for callback in trainer.callback_handler.callbacks if _callback_class() else ():
        if isinstance(callback, _callback_class()) and callback.ref_model is not None:
            return callback.ref_model, True
    return getattr(trainer, "ref_model", None), False


def save_reference(trainer: Any, checkpoint: Path) -> None:
    """Collective. One that is as the script has built it needs no saving."""
    reference, is_synced = _reference(trainer)
    if (is_synced or vars(trainer).get("_zeroload_has_reference")) and is_supported(reference, "the reference model"):
        save(reference, checkpoint / REFERENCE_FOLDER, timeout=trainer.args.ddp_timeout)


def find_reference(trainer: Any, checkpoint: Path) -> Path | None:
    """Collective. The saved reference model, if this job has one to put it in. It raises if one is lacking."""
    folder = checkpoint / REFERENCE_FOLDER
    if _reference(trainer)[0] is None:
        return None
    if on_rank_0(trainer, "train", lambda: any((folder / name).exists() for name in ALL_POINTS)):
        return folder
    if on_rank_0(trainer, "train", lambda: _was_synced(trainer, checkpoint)):
        raise CheckpointError(
            f"The run of {checkpoint} had synced its reference model, and did not save it, so it can't go on as the "
            f"same run. To go on with other weights as the reference, put them there: `zeroload convert SOURCE "
            f"{folder}`. SOURCE may be that checkpoint, or the first reference, which TRL by itself would take."
        )
    return None


def load_reference(trainer: Any, folder: Path) -> None:
    load(_reference(trainer)[0], folder, timeout=trainer.args.ddp_timeout)
    trainer._zeroload_has_reference = True


def _was_synced(trainer: Any, checkpoint: Path) -> bool:
    """By the run's saved arguments, which are read as data. Without those, by this job's."""
    settings = vars(trainer.args)
    with suppress(CheckpointError), fs.open(checkpoint / TRAINING_ARGS_NAME) as file:
        saved = getattr(torch_file.parse(file).tree, "state", None)
        settings = saved if isinstance(saved, dict) else settings
    every = settings.get("ref_model_sync_steps")
    return settings.get("sync_ref_model") is True and type(every) is int and trainer.state.global_step >= every
