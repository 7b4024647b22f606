"""A training engine's progress: its counters, loss scale and schedule, and the settings that it runs under."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from zeroload.core.errors import UnsupportedError
from zeroload.core.training import Record, StateGroup
from zeroload.formats import plain
from zeroload.formats.deepspeed import training
from zeroload.models.deepspeed import engines, optimizer_state, schedules
from zeroload.models.deepspeed.backend import DeepSpeed
from zeroload.models.deepspeed.optimizer_state import hyperparameters
from zeroload.models.deepspeed.schedules import Group
from zeroload.transfer.memory import as_stored, as_tensor


class LiveTraining:
    def __init__(self, backend: DeepSpeed, world_size: int) -> None:
        backend.require_masters()
        whole = [engine for engine in backend.engines if engines.unwrap(engine)[0] is backend.module]
        if len(whole) != 1 or not backend.flat_groups:
            raise ValueError(
                "Training state belongs to a DeepSpeed engine with an optimizer: pass what deepspeed.initialize "
                "returned. For the weights alone, use load, and save without resumable=True."
            )
        self.engine, self._world_size = whole[0], world_size
        if self._is_accumulating():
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
        self.schemas = optimizer_state.schemas_of(backend.flat_groups)
        self.kind = self.schemas[backend.flat_groups[0]].kind
        self._inner = getattr(self.engine.optimizer, "optimizer", self.engine.optimizer)

    def groups(self) -> list[dict[str, Any]]:
        return [hyperparameters(group) for group in self._inner.param_groups]

    def setting_names(self) -> set[str]:
        return set(hyperparameters(self._inner.defaults))

    def settings(self) -> dict[str, Any]:
        scheduler = self.engine.lr_scheduler
        found = training.settings_of(self.engine._config._param_dict, self._world_size, schedules.state_of(scheduler))
        # These may have been set since the config was read.
        for key in ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"):
            found[key] = getattr(self.engine, key)()
        return found | {
            "optimizer": type(self._inner).__name__,
            "scheduler": None if scheduler is None else type(scheduler).__name__,
        }

    def record(self, cohorts: list[StateGroup], client_states: list[dict[Any, Any]]) -> Record:
        engine = self.engine
        return Record(
            global_steps=engine.global_steps,
            global_samples=engine.global_samples,
            skipped_steps=engine.skipped_steps,
            scheduler_steps=training.scheduler_steps(schedules.state_of(engine.lr_scheduler)),
            loss_scale=training.loss_scale(vars(self._scaler())),
            optimizer=self.kind,
            groups=self.groups(),
            cohorts=cohorts,
            settings=self.settings(),
            client_states=client_states,
            default_lr=self._default_lr(),
            helpers={key: _frozen_state(helper) for key, helper in self._helpers().items()},
        )

    def prepare_restore(self, record: Record, saved_groups: Sequence[Group | None]) -> Callable[[], list[str]]:
        """Raise if the progress can't be restored, changing nothing. Returns the function that restores it.

        That gives notes for the report. `saved_groups` has, for each of the optimizer's groups, the one that its
        parameters were in.
        """
        engine, helpers = self.engine, self._helpers()
        states = {key: plain.thaw(record.helpers.get(key), as_tensor) for key in helpers}
        if "lr_scheduler" in helpers:
            states["lr_scheduler"] = schedules.progress_of(engine.lr_scheduler, states["lr_scheduler"])
        for key, why in ((key, state) for key, state in states.items() if type(state) is str):
            raise UnsupportedError(
                f"The state of the engine's {key} can't be restored: {why}. Nothing was changed. Restore it once with "
                "DeepSpeed's load_checkpoint, and save with zeroload.save(..., resumable=True)."
            )
        steps = record.scheduler_steps
        steps = max(0, record.global_steps - record.skipped_steps) if steps is None else steps
        taken = engine.global_steps - engine.skipped_steps
        move_schedule = schedules.prepare_move(engine.lr_scheduler, self._inner.param_groups, taken, steps)

        def restore() -> list[str]:
            move_schedule()
            notes = []
            if record.groups and (engine.lr_scheduler is None or "lr_scheduler" in helpers):
                notes = schedules.restore_rates(engine, self._inner, saved_groups, record, self._default_lr())
            for key in (key for key, state in states.items() if state):
                helpers[key].load_state_dict(states[key])
            engine.global_steps, engine.skipped_steps = record.global_steps, record.skipped_steps
            engine.global_samples = record.global_samples
            engine.micro_steps = record.global_steps * engine.gradient_accumulation_steps()
            scaler = vars(self._scaler())
            dynamic = training.loss_scale(scaler)  # A fixed scale is a setting, and stays.
            scaler.update({key: value for key, value in record.loss_scale.items() if key in dynamic})
            return notes

        return restore

    def take_hyperparameters(self, saved_groups: Sequence[Group | None]) -> None:
        """The numbers, and not the switches, which choose what state the optimizer has."""
        for group, saved in zip(self._inner.param_groups, saved_groups, strict=True):
            numbers = {key: value for key, value in (saved or {}).items() if type(value) in (int, float, list)}
            schedules.assign(group, {key: numbers[key] for key in numbers.keys() & hyperparameters(group).keys()})

    def _default_lr(self) -> float | None:
        rate = hyperparameters(self._inner.defaults).get("lr")
        return rate if type(rate) in (int, float) else None

    def _helpers(self) -> dict[str, Any]:
        """What else has progress of its own, under the keys that DeepSpeed saves it by."""
        engine = self.engine
        has_curriculum = engine.training_dataloader is not None and engine.curriculum_learning_enabled()
        found = {
            "lr_scheduler": engine.lr_scheduler if schedules.inputs_of(engine.lr_scheduler) else None,
            "data_sampler": engine.training_dataloader.data_sampler if has_curriculum else None,
            "random_ltd": engine.random_ltd_scheduler if engine.random_ltd_enabled() else None,
            "grad_scaler": getattr(engine.optimizer, "torch_autocast_gradscaler", None)
            or getattr(engine, "torch_autocast_z0_gradscaler", None),
        }
        return {key: helper for key, helper in found.items() if helper is not None}

    def _scaler(self) -> Any:
        optimizer = self.engine.optimizer
        return getattr(optimizer, "loss_scaler", None) or getattr(optimizer, "loss_scale_config", optimizer)

    def _awaits_step(self) -> bool:
        """Whether a backward pass has run since the last step. Each stage shows that in its own way."""
        optimizer, stage = self.engine.optimizer, self.engine.zero_optimization_stage()
        if stage == 3:
            return bool(getattr(optimizer, "_epilogue_ran_this_backward", False) or optimizer.micro_step_id)
        return getattr(optimizer, "micro_step_id", -1) >= 0

    def _is_accumulating(self) -> bool:
        engine = self.engine
        if getattr(engine, "_unmanaged_backward_count", 0) or self._awaits_step():
            return True
        told = engine._is_gradient_accumulation_boundary  # Accelerate counts for itself, and tells the engine.
        if told is not None:
            return not told
        managed = getattr(engine, "managed_gradient_accumulation", lambda: True)()
        return managed and engine.micro_steps % engine.gradient_accumulation_steps() != 0


def _frozen_state(helper: Any) -> Any:
    try:
        return plain.freeze(helper.state_dict() if hasattr(helper, "state_dict") else None, as_stored, instances=True)
    except plain.NotPlain as error:
        raise UnsupportedError(
            f"The state of the engine's {type(helper).__name__} can't be saved: it {error}. Have its state_dict() "
            "return numbers, text, lists, dicts, arrays and tensors."
        ) from None
