"""A training engine's progress: its counters and loss scale, and the settings that it runs under."""

from __future__ import annotations

from typing import Any, NamedTuple

from zeroload.core.errors import UnsupportedError
from zeroload.core.training import Record
from zeroload.formats.deepspeed import training
from zeroload.models.deepspeed import engines, schedules
from zeroload.models.deepspeed.backend import DeepSpeed


class Counts(NamedTuple):
    steps: int
    samples: int
    """0 if nobody counts them."""
    skipped: int


class EngineProgress:
    def __init__(self, backend: DeepSpeed) -> None:
        backend.require_masters()
        whole = [engine for engine in backend.engines if engines.unwrap(engine)[0] is backend.module]
        if len(whole) != 1 or not backend.flat_groups:
            raise ValueError(
                "Training state belongs to a DeepSpeed engine with an optimizer: pass what deepspeed.initialize "
                "returned, or without DeepSpeed, pass optimizer=. For the weights alone, use load, and save without "
                "resumable=True."
            )
        self.engine = whole[0]
        if is_accumulating(self.engine):
            raise UnsupportedError(
                "The engine is in the middle of gradient accumulation, and its gradients so far can't be carried. "
                "Call this straight after the engine.step() that advances engine.global_steps."
            )
        inside = set(map(id, backend.module.parameters()))
        if outside := sum(id(parameter) not in inside for flat in backend.flat_groups for parameter, _ in flat.pieces):
            raise UnsupportedError(
                f"The optimizer has {outside} parameters that are not in the engine's module, so they have no names. "
                "Make them part of the module."
            )
        self.optimizer, self.lr_scheduler, self.device = whole[0].optimizer, whole[0].lr_scheduler, whole[0].device
        self.inner = getattr(self.optimizer, "optimizer", self.optimizer)

    def counts(self) -> Counts:
        return Counts(self.engine.global_steps, self.engine.global_samples, self.engine.skipped_steps)

    def settings(self, world_size: int) -> dict[str, Any]:
        found = training.settings_of(self.engine._config._param_dict, world_size, schedules.state_of(self.lr_scheduler))
        # These may have been set since the config was read.
        sizes = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        return found | {key: getattr(self.engine, key)() for key in sizes}

    def helpers(self) -> dict[str, Any]:
        engine = self.engine
        has_curriculum = engine.training_dataloader is not None and engine.curriculum_learning_enabled()
        found = {
            "data_sampler": engine.training_dataloader.data_sampler if has_curriculum else None,
            "random_ltd": engine.random_ltd_scheduler if engine.random_ltd_enabled() else None,
            "grad_scaler": getattr(engine.optimizer, "torch_autocast_gradscaler", None)
            or getattr(engine, "torch_autocast_z0_gradscaler", None),
        }
        return {key: helper for key, helper in found.items() if helper is not None}

    def loss_scale(self) -> dict[str, int | float]:
        """Empty if it is fixed. Then it is a setting, and stays."""
        return training.loss_scale(vars(self._scaler()))

    def restore(self, record: Record) -> None:
        engine, dynamic = self.engine, self.loss_scale()
        engine.global_steps, engine.skipped_steps = record.global_steps, record.skipped_steps
        engine.global_samples = record.global_samples or record.global_steps * engine.train_batch_size()
        engine.micro_steps = record.global_steps * engine.gradient_accumulation_steps()
        vars(self._scaler()).update({key: value for key, value in record.loss_scale.items() if key in dynamic})

    def _scaler(self) -> Any:
        optimizer = self.engine.optimizer
        return getattr(optimizer, "loss_scaler", None) or getattr(optimizer, "loss_scale_config", optimizer)


def _awaits_step(engine: Any) -> bool:
    """Whether a backward pass has run since the last step. Each stage shows that in its own way."""
    optimizer, stage = engine.optimizer, engine.zero_optimization_stage()
    if stage == 3:
        return bool(getattr(optimizer, "_epilogue_ran_this_backward", False) or optimizer.micro_step_id)
    return getattr(optimizer, "micro_step_id", -1) >= 0


def is_accumulating(engine: Any) -> bool:
    if getattr(engine, "_unmanaged_backward_count", 0) or _awaits_step(engine):
        return True
    told = engine._is_gradient_accumulation_boundary  # Accelerate counts for itself, and tells the engine.
    if told is not None:
        return not told
    managed = getattr(engine, "managed_gradient_accumulation", lambda: True)()
    return managed and engine.micro_steps % engine.gradient_accumulation_steps() != 0
