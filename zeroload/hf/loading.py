"""How a Trainer's checkpoint, ours or the stock Trainer's, gets back into its engine."""

from __future__ import annotations

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import trainer as stock
from transformers.trainer_utils import get_last_checkpoint

from zeroload.core.errors import CheckpointError, CheckpointNotFoundError
from zeroload.formats.folder import ALL_POINTS, STATE_PREFIX
from zeroload.hf.checkpoints import RUN_FOLDER
from zeroload.hf.saving import adapter_folders, follows_a_metric, group_of, on_rank_0, schedule_in_engine
from zeroload.models.transformers import adapters
from zeroload.ops.fallback import is_supported, offering
from zeroload.ops.load import load
from zeroload.ops.open import open as open_checkpoint
from zeroload.ops.resume import resume as resume_engine
from zeroload.ops.training.positional import with_optimizer
from zeroload.storage.fs import not_found


def _find(trainer: Any, checkpoint: Path) -> tuple[Path, list[str], list[tuple[str | None, Path]]]:
    """The folder that has the whole model, the names in it, and those of the model's adapters that it has."""
    is_inside = any((checkpoint / RUN_FOLDER / name).exists() for name in ALL_POINTS)
    folder = checkpoint / RUN_FOLDER if is_inside else checkpoint
    return folder, os.listdir(folder), [one for one in adapter_folders(trainer.model, folder) if one[1].is_dir()]


def require_checkpoint(folder: Path) -> None:
    """The Trainer is about to open its state there, on every rank."""
    if not folder.exists():
        raise not_found(folder)
    if not (folder / stock.TRAINER_STATE_NAME).exists():
        inside = get_last_checkpoint(folder) if folder.is_dir() else None
        advice = (
            f"Pass a checkpoint in it, such as {inside}" if inside else "To start from weights, use from_pretrained"
        )
        raise CheckpointNotFoundError(
            f"{folder} has no {stock.TRAINER_STATE_NAME}, so it is no run to resume. {advice}."
        )


@offering()
def load_weights(trainer: Any, checkpoint: Path) -> None:
    _load_each(trainer, on_rank_0(trainer, "train", lambda: _find(trainer, checkpoint)[2]))


@offering()
def resume(trainer: Any, checkpoint: Path) -> None:
    engine = trainer.model_wrapped
    folder, names, places = on_rank_0(trainer, "train", lambda: _find(trainer, checkpoint))
    source: Any = folder
    is_plain = not any(name == "latest" or name.startswith(("global_step", STATE_PREFIX)) for name in names)
    if is_plain and stock.OPTIMIZER_NAME not in names:
        raise CheckpointError(
            f"{checkpoint} holds no optimizer state, as with save_only_model, so the run can't go on from it. To start "
            "a new run from its weights, load them with from_pretrained and leave out resume_from_checkpoint."
        )
    if is_plain:
        with group_of(trainer, "train").assembled():
            saved = torch.load(folder / stock.OPTIMIZER_NAME, "cpu", mmap=True, weights_only=True)
            steps = trainer.state.global_step
            source = with_optimizer(open_checkpoint(folder), engine, _stock_groups(trainer), saved, steps)
    with schedule_in_engine(trainer), source if is_plain else nullcontext():
        # The other adapters first, since the masters of those that train come with the run.
        _load_each(trainer, [place for place in places if place[0] != places[0][0]])
        resume_engine(engine, source, adapter=places[0][0], timeout=trainer.args.ddp_timeout)
    if follows_a_metric(trainer) and on_rank_0(trainer, "train", (checkpoint / stock.SCHEDULER_NAME).exists):
        trainer._load_optimizer_and_scheduler(checkpoint)
        for group, rate in zip(trainer.optimizer.param_groups, trainer.lr_scheduler.get_last_lr(), strict=False):
            group["lr"] = rate


def is_deepspeeds(trainer: Any, checkpoint: Path) -> bool:
    """Collective."""
    return on_rank_0(trainer, "train", lambda: any(checkpoint.glob("global_step*")))


def resume_by_deepspeed(trainer: Any, checkpoint: Path) -> None:
    engine, is_peft = trainer.model_wrapped, adapters.has_adapters(trainer.model)
    if len(adapters.configs(trainer.model)) > 1 and is_supported(engine, "the frozen adapters", as_adapter=True):
        load_weights(trainer, checkpoint)
    stock.deepspeed_load_checkpoint(engine, str(checkpoint), load_module_strict=not is_peft)
    trainer._load_optimizer_and_scheduler(str(checkpoint))


def _load_each(trainer: Any, places: list[tuple[str | None, Path]]) -> None:
    for adapter, folder in places:
        load(trainer.model_wrapped, folder, adapter=adapter, timeout=trainer.args.ddp_timeout)


def _stock_groups(trainer: Any) -> list[list[Any]]:
    """The parameters in the order of the optimizer that a Trainer makes without DeepSpeed."""
    decaying = set(trainer.get_decay_parameter_names(trainer.model))
    trainable = [(name, parameter) for name, parameter in trainer.model.named_parameters() if parameter.requires_grad]
    return [[parameter for name, parameter in trainable if (name in decaying) is decays] for decays in (True, False)]
