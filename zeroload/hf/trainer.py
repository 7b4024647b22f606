"""transformers' Trainer, saving and resuming through zeroload.

Each override is a function of the trainer and of the method that it replaces, so that one body serves both the mixin
and `enable`. Without DeepSpeed, each is the method that it replaces.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import trainer as stock

from zeroload.core.errors import UnsupportedError
from zeroload.core.patching import replaced, wrapped
from zeroload.core.reports import SaveReport
from zeroload.hf import accelerator, loading, masters, saving, trl
from zeroload.hf.checkpoints import RUN_FOLDER, CheckpointDraft, Rotation, require_own_folder, uploading
from zeroload.hf.data_position import DataPosition
from zeroload.hf.pretrained import lacking
from zeroload.hf.saving import group_of
from zeroload.models.deepspeed import engines
from zeroload.models.deepspeed.partitions import is_partitioned
from zeroload.models.transformers import adapters
from zeroload.ops.fallback import fall_back, is_supported

Original = Callable[..., Any]
_OVERRIDES: dict[str, Callable[..., Any]] = {}


def _override(function: Callable[..., Any]) -> Callable[..., Any]:
    _OVERRIDES[function.__name__] = function
    return function


def overrides() -> dict[str, Callable[..., Any]]:
    """By the name of the method. They depend on each other, so a release that lacks one gets none."""
    needed = [*((transformers.Trainer, name) for name in _OVERRIDES), (stock, "rotate_checkpoints")]
    if absent := [name for owner, name in needed if not hasattr(owner, name)]:
        fall_back("Trainer", lacking(", ".join(absent)))
        return {}
    return _OVERRIDES


def _is_ours(self: Any, what: str, training: bool = False, from_deepspeed: bool = False) -> bool:
    if not self.is_deepspeed_enabled:
        return False
    if saving.encodes_prompt(self.model):
        fall_back(what, "The adapter's file holds the output of its encoder.")
        return False
    return is_supported(self.model_wrapped, what, training, from_deepspeed, as_adapter=True)


@_override
def create_accelerator_and_postprocess(self: Any, original: Original) -> None:
    # The stock Trainer can't load its best model from weights alone, and so refuses save_only_model.
    uses_deepspeed = self.args.deepspeed_plugin is not None
    with replaced(self.args, "save_only_model", self.args.save_only_model and not uses_deepspeed):
        original()


@_override
def save_model(self: Any, original: Original, output_dir: str | None = None, _internal_call: bool = False) -> None:
    folder = Path(self.args.output_dir if output_dir is None else output_dir)
    draft = vars(self).get("_zeroload_draft")
    # A subclass may have put a part of the model in its place, or have its own idea of what to write.
    is_all = engines.unwrap(self.model)[0] is engines.unwrap(self.model_wrapped)[0] and not saving.has_own_save(self)
    is_checkpoint = draft is not None and draft.folder == folder and is_all
    partitioned = any(map(is_partitioned, self.model.parameters()))
    is_encoded = self.is_deepspeed_enabled and partitioned and saving.encodes_prompt(self.model)
    # Below stage 3 the stock method has the weights, and scripts call it on rank 0 alone.
    is_stock = engines.is_engine(self.model_wrapped) and not partitioned and not is_checkpoint
    if is_stock and is_all and self.is_deepspeed_enabled:
        original(output_dir, True)
        saving.complete_adapters(self, folder)
    elif is_stock or not (is_encoded or _is_ours(self, "save_model")):
        original(output_dir, _internal_call)
        return
    elif saving.has_own_save(self) and not is_encoded:
        saving.save_by_subclass(self, folder)
    else:
        if is_encoded:
            saving.save_encoded_prompt(self, folder)
        elif is_checkpoint:
            _save_run(self, folder)
        else:
            resumable = is_all and saving.is_this_steps_checkpoint(self, folder)
            saving.save_weights(self, self.model_wrapped if is_all else self.model, folder, resumable)
        saving.save_side_files(self, folder)
    if self.args.push_to_hub and not _internal_call:
        self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)


def _save_run(self: Any, folder: Path) -> None:
    """The whole model, with the training state if the checkpoint is to have it."""
    draft = self._zeroload_draft
    draft.flaws = saving.save_weights(self, self.model_wrapped, folder, resumable=draft.with_state)
    draft.has_run = True


@_override
def _save_optimizer_and_scheduler(self: Any, original: Original, output_dir: str) -> None:
    draft = vars(self).get("_zeroload_draft")
    if draft is None or not draft.with_state:
        original(output_dir)
        return
    if not draft.has_run:
        _save_run(self, Path(output_dir, RUN_FOLDER))
    if self.args.should_save and self.model_wrapped.lr_scheduler is None:
        torch.save(self.lr_scheduler.state_dict(), Path(output_dir, stock.SCHEDULER_NAME))


@_override
def _save_checkpoint(self: Any, original: Original, model: Any, trial: Any) -> None:
    if not self.is_deepspeed_enabled:
        original(model, trial)
        return
    args, state, run = self.args, self.state, Path(self._get_output_dir(trial))
    with_state = not args.save_only_model and _is_ours(self, "the optimizer's state", training=True)
    destination = run / f"{stock.PREFIX_CHECKPOINT_DIR}-{state.global_step}"
    draft = CheckpointDraft(group_of(self, "_save_checkpoint"), destination, with_state)
    with (
        replaced(self, "_zeroload_draft", draft),
        replaced(self, "_get_output_dir", lambda trial: str(draft.folder.parent)),
        replaced(self, "_push_from_checkpoint", lambda folder: None),
    ):
        original(model, trial)
        if args.load_best_model_at_end and not draft.has_run and _is_ours(self, "load_best_model_at_end"):
            _save_run(self, draft.folder / RUN_FOLDER)
    if not args.save_only_model:
        trl.save_reference(self, draft.folder)

    # The Trainer has looked for the best checkpoint among the drafts.
    best = os.path.join(self._get_output_dir(trial), f"{stock.PREFIX_CHECKPOINT_DIR}-{state.best_global_step}")
    group = group_of(self, "_save_checkpoint")
    with group.assembled():
        if group.share("finding the best", state.best_global_step == state.global_step or os.path.isdir(best)):
            state.best_model_checkpoint = best
        if args.should_save:
            state.save_to_json(draft.folder / stock.TRAINER_STATE_NAME)
            if data := vars(self).get("_zeroload_data"):
                data.write(draft.folder)
        draft.publish(group)
        if args.push_to_hub:
            self._push_from_checkpoint(str(draft.destination))
        if "_zeroload_rotation" not in vars(self):  # A subclass has its own training loop.
            self._zeroload_rotation = Rotation(self)
        self._zeroload_rotation.after_saving(group, draft.destination)


def _uploading(self: Any, checkpoint: Path | None = None) -> AbstractContextManager[None]:
    return uploading(Path(self.args.output_dir), checkpoint) if self.is_deepspeed_enabled else nullcontext()


@_override
def _push_from_checkpoint(self: Any, original: Original, checkpoint_folder: str) -> None:
    with _uploading(self, Path(checkpoint_folder)):
        original(checkpoint_folder)


@_override
def push_to_hub(self: Any, original: Original, *args: Any, **kwargs: Any) -> Any:
    with _uploading(self):
        return original(*args, **kwargs)


@_override
def _load_best_model(self: Any, original: Original) -> None:
    if _is_ours(self, "load_best_model_at_end"):
        loading.load_weights(self, Path(self.state.best_model_checkpoint))
    else:
        original()


@_override
def train(self: Any, original: Original, *args: Any, **kwargs: Any) -> Any:
    checkpoint = args[0] if args else kwargs.get("resume_from_checkpoint")
    if self.is_deepspeed_enabled and isinstance(checkpoint, str | os.PathLike):
        loading.require_checkpoint(Path(checkpoint))
    return original(*args, **kwargs)


@_override
def _inner_training_loop(self: Any, original: Original, *args: Any, **kwargs: Any) -> Any:
    data = DataPosition(self, kwargs.get("resume_from_checkpoint")) if self.is_deepspeed_enabled else None
    with replaced(self, "_zeroload_data", data), trl.hooked():
        return original(*args, **kwargs)


@_override
def evaluation_loop(self: Any, original: Original, *args: Any, **kwargs: Any) -> Any:
    with trl.hooked():
        return original(*args, **kwargs)


@_override
def set_initial_training_values(self: Any, original: Original, args: Any, dataloader: Any, *rest: Any) -> Any:
    values, data = original(args, dataloader, *rest), vars(self).get("_zeroload_data")
    return data.plan(group_of(self, "train"), dataloader, values) if data else values


@_override
def _init_training_state(self: Any, original: Original, max_steps: int, *args: Any, **kwargs: Any) -> Any:
    position, data = original(max_steps, *args, **kwargs), vars(self).get("_zeroload_data")
    if self.is_deepspeed_enabled:  # A resumed state brings back the old intervals for saving, logging and evaluating.
        self.state.compute_steps(self.args, max_steps)
        self.state.train_batch_size = self._train_batch_size
    return (data.first.number, data.first.skipped_batches) if data and data.first else position


@_override
def _run_epoch(self: Any, original: Original, *args: Any, **kwargs: Any) -> Any:
    if not (data := vars(self).get("_zeroload_data")):
        return original(*args, **kwargs)
    options = dict(zip(inspect.signature(original).parameters, args, strict=False)) | kwargs
    lengths = ("steps_in_epoch", "num_update_steps_per_epoch")
    with data.running(options["epoch"], *map(options.get, lengths)) as actual:
        return original(**options | dict(zip(lengths, actual, strict=True)))


@_override
def _prepare_for_training(
    self: Any, original: Original, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any
) -> Any:
    if not self.is_deepspeed_enabled:
        return original(max_steps, train_dataloader, resume_from_checkpoint)
    prepared = original(max_steps, train_dataloader, None)
    engine, args = self.model_wrapped, self.args
    if args.save_only_model and args.load_best_model_at_end and not _is_ours(self, "load_best_model_at_end"):
        raise UnsupportedError(
            "DeepSpeed will have to load this model's best checkpoint, and can't from weights alone. "
            "Turn off save_only_model or load_best_model_at_end."
        )
    if args.push_to_hub:
        require_own_folder(group_of(self, "train"), Path(args.output_dir), adapters.has_adapters(self.model))
    reference = trl.find_reference(self, Path(resume_from_checkpoint)) if resume_from_checkpoint else None
    if resume_from_checkpoint is None:
        if is_supported(engine, "the masters' first values", as_adapter=True):
            masters.make_exact(engine)
    elif _is_ours(self, "resume_from_checkpoint", True, loading.is_deepspeeds(self, Path(resume_from_checkpoint))):
        loading.resume(self, Path(resume_from_checkpoint))
    else:
        loading.resume_by_deepspeed(self, Path(resume_from_checkpoint))
    if reference:
        trl.load_reference(self, reference)
    self._zeroload_rotation = Rotation(self)
    return prepared


class TrainerMixin:
    """Gives a subclass of `transformers.Trainer` the behaviour of `zeroload.hf.Trainer`.

    Put it first among the bases, as in `class MyTrainer(TrainerMixin, SFTTrainer)`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if transformers.Trainer in order and order.index(transformers.Trainer) < order.index(TrainerMixin):
            raise TypeError(f"TrainerMixin must come before the Trainer among the bases of {cls.__name__}.")

    def export_model(self, folder: str | os.PathLike[str], **save_options: Any) -> SaveReport:
        """Write a folder that `pipeline()` runs as it is. Call it on every rank.

        It gets the whole model with any LoRA adapter merged, the tokenizer with its chat template, and a model card.
        It takes the options of [`save`][zeroload.save].
        """
        return saving.export(self, folder, save_options)


def _mix_in(name: str, override: Callable[..., Any]) -> None:
    @functools.wraps(getattr(transformers.Trainer, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return override(self, getattr(super(TrainerMixin, self), name), *args, **kwargs)

    setattr(TrainerMixin, name, _beneath_subclasses if name == "save_model" else method)


def _beneath_subclasses(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Save the model. A subclass's `save_model` runs first, and ours stands in where it calls the stock one."""
    gather = functools.partial(accelerator.get_state_dict, self.accelerator, self.accelerator.get_state_dict)
    with wrapped(transformers.Trainer, "save_model", save_model), replaced(self.accelerator, "get_state_dict", gather):
        return super(TrainerMixin, self).save_model(*args, **kwargs)


for _name, _function in overrides().items():
    _mix_in(_name, _function)


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, whose checkpoints under DeepSpeed are ordinary folders that resume on any world size."""
