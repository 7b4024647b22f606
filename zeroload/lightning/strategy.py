"""Lightning's DeepSpeed strategy, saving and resuming through zeroload."""

from __future__ import annotations

import glob
import os
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import strategies
from lightning.pytorch.trainer.states import TrainerFn

from zeroload.core.errors import CheckpointError
from zeroload.formats import plain, tags
from zeroload.formats.table import format_of
from zeroload.lightning.folders import TAG, own_state
from zeroload.models.deepspeed.training import is_accumulating
from zeroload.ops.call import collective
from zeroload.ops.fallback import TIMEOUT_SECONDS, fall_back, is_supported, offering
from zeroload.ops.load import load
from zeroload.ops.open import open as open_checkpoint
from zeroload.ops.resume import CLIENT_STATE, resume_into
from zeroload.ops.save import save
from zeroload.ops.sources.state import LoadOptions
from zeroload.ops.stream import state_dict
from zeroload.ops.training.positional import with_optimizer
from zeroload.ranks.group import RankGroup
from zeroload.storage.fs import list_folder
from zeroload.transfer.memory import as_stored


class DeepSpeedStrategy(strategies.DeepSpeedStrategy):
    """Lightning's DeepSpeed strategy, with a `ckpt_path` that may be an ordinary `.ckpt` or come from other ranks.

    A checkpoint is a folder with a resumable save. One of the weights alone is an ordinary `.ckpt` file.

    Args:
        *args: Passed on to Lightning's `DeepSpeedStrategy`.
        weights_only: `False` lets a checkpoint rebuild objects of any class, so use it only for one that you trust.
            Lightning doesn't pass the Trainer's own `weights_only` on to this strategy.
        **kwargs: Passed on to Lightning's `DeepSpeedStrategy`.
    """

    _is_ours = True
    _folder: Path | None = None
    """Where the checkpoint that is being restored has its weights, unless they are in it."""
    _groups: list[list[Any]]
    _lost: list[str]

    def __init__(self, *args: Any, weights_only: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._weights_only = weights_only

    def _setup_model_and_optimizer(self, model: Any, optimizer: Any, lr_scheduler: Any = None) -> Any:
        # DeepSpeed is about to flatten these, and an ordinary checkpoint's optimizer state is in their order.
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._groups = [list(group["params"]) for group in optimizer.param_groups] if optimizer else [trainable]
        return super()._setup_model_and_optimizer(model, optimizer, lr_scheduler)

    @property
    def _is_fitting(self) -> bool:
        assert self.lightning_module
        return self.lightning_module.trainer.state.fn == TrainerFn.FITTING

    @property
    def lightning_restore_optimizer(self) -> bool:
        return False if self._is_ours else super().lightning_restore_optimizer

    @offering()
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        engine, path = self.deepspeed_engine, Path(self.broadcast(filepath))
        own = {key: value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states")}
        is_run = "optimizer_states" in checkpoint and bool(getattr(engine.optimizer, "param_groups", None))
        options: dict[str, Any] = {"trainable_only": self.exclude_frozen_parameters, "timeout": TIMEOUT_SECONDS}
        if storage_options is not None or not self._can_save(path, own, is_run):
            super().save_checkpoint(checkpoint, filepath, storage_options)
        elif is_run:
            save(engine, path, tag=TAG, resumable=True, client_state=own, overwrite=True, **options)
        else:
            weights = state_dict(engine, dtype=torch.float32, **options)
            if self.is_global_zero:
                self.checkpoint_io.save_checkpoint(own | {"state_dict": weights}, filepath)

    def _can_save(self, path: Path, own: dict[str, Any], is_run: bool) -> bool:
        """Collective."""
        why = None
        if is_run and format_of(path):
            why = f"{path} is named as a weights file is, and would be a folder."
        elif is_run and is_accumulating(self.deepspeed_engine):
            why = "Its gradients so far are lost. Save after a number of batches that accumulate_grad_batches divides."
        elif is_run:
            try:
                plain.freeze(own, as_stored, instances=True)
            except plain.NotPlain as error:
                why = f"Lightning's own state {error}."
        elif self.is_global_zero and path.is_dir():
            why = f"{path} is a folder already."
        group = RankGroup("save_checkpoint", None, TIMEOUT_SECONDS)
        with group.assembled():
            if is_run and self.is_global_zero and path.is_file():
                raise CheckpointError(
                    f"{path} is a file, and a checkpoint with an optimizer is a folder. Use another name."
                )
            reasons = group.union("looking at the checkpoint", filter(None, [why]))
        if reasons:
            fall_back("save_checkpoint", min(reasons))
        return not reasons and is_supported(self.deepspeed_engine, "save_checkpoint", training=is_run)

    @offering()
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        """Lightning's own state. The weights move later, after the module's `on_load_checkpoint`."""
        path = Path(checkpoint_path)
        is_our_save = self.broadcast(path.is_dir() and tags.latest(path, list_folder(path)) == TAG)
        self._is_ours = is_supported(self.deepspeed_engine, "ckpt_path", self._is_fitting, not is_our_save)
        if not self._is_ours:
            return super().load_checkpoint(checkpoint_path, weights_only)
        weights_only = self._weights_only if weights_only is None else weights_only
        group = RankGroup("load_checkpoint", None, TIMEOUT_SECONDS)
        with group.assembled():
            if group.share("finding the checkpoint", os.path.isdir(checkpoint_path)):
                self._folder = path
                own = own_state(self._folder, weights_only) if group.rank == 0 else None
                state = group.share("reading it", own)
                self._lost = group.share(
                    "listing what it lacks", _unreadable(self._folder) if group.rank == 0 else None
                )
                return state
            self._folder = None
            if zipfile.is_zipfile(checkpoint_path):  # Mapped, so that each rank reads only its slices.
                return torch.load(checkpoint_path, "cpu", mmap=True, weights_only=weights_only)
            return self.checkpoint_io.load_checkpoint(checkpoint_path, weights_only=weights_only)

    @offering()
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if not self._is_ours:
            super().load_model_state_dict(checkpoint, strict)
            return
        engine, source = self.deepspeed_engine, self._folder or checkpoint["state_dict"]
        # With strict_loading off, what `exclude_frozen_parameters` left out may be missing, as it may for Lightning.
        lost = [glob.escape(name) for name in self._lost] if self._folder and not strict else None
        if not self._is_fitting or not (self._folder or checkpoint.get("optimizer_states")):
            load(engine, source, strict=strict, exclude=lost, timeout=TIMEOUT_SECONDS)
            return
        if not self._folder:
            saved, steps = checkpoint["optimizer_states"][0], checkpoint["global_step"]
            source = with_optimizer(open_checkpoint(source), engine, self._groups, saved, steps)
        # As everywhere in Lightning, the saved settings win. What DeepSpeed kept for it was read by `load_checkpoint`.
        exclude = [*(lost or ()), f"{CLIENT_STATE}*"]
        with collective("resume", engine, None, "auto", None, TIMEOUT_SECONDS, None, strict=strict) as call:
            resume_into(call, source, LoadOptions(strict, exclude=exclude), saved_hyperparameters=True)


def _unreadable(folder: Path) -> list[str]:
    """If it can't be opened here, the load will say why, or will find its files on other hosts."""
    with suppress(CheckpointError), open_checkpoint(folder) as opened:
        return list(opened.unreadable)
    return []
