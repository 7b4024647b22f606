"""A run as it is now: its optimizer, its schedule and its counters, with a DeepSpeed engine or without."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from zeroload.core.errors import UnsupportedError
from zeroload.core.training import Record, StateGroup, scheduler_steps
from zeroload.formats import plain
from zeroload.formats.deepspeed import training
from zeroload.models.deepspeed import optimizer_state, schedules
from zeroload.models.deepspeed.optimizer_state import MUON, NotSplittable, hyperparameters
from zeroload.models.deepspeed.schedules import Group
from zeroload.models.deepspeed.training import Counts, EngineProgress
from zeroload.models.model import LiveModel
from zeroload.models.wrappers import without_accelerate
from zeroload.transfer import device
from zeroload.transfer.memory import as_stored, as_tensor, is_dtensor

_COUNTED_BEFORE = "_zeroload_counts"


class OptimizerProgress:
    """A run without an engine, whose steps only the optimizer and the scheduler count."""

    def __init__(self, model: LiveModel, scheduler: Any) -> None:
        self.optimizer = self.inner = model.optimizer
        self.lr_scheduler = without_accelerate(scheduler, "scheduler")
        if scheduler is not None and not hasattr(self.lr_scheduler, "step"):
            raise TypeError(f"scheduler must be a learning-rate scheduler, not {type(scheduler).__name__}")
        first: Any = model.flat_groups[0].memory
        self.device = device.current(first.device_mesh.device_type) if is_dtensor(first) else first.device

    def counts(self) -> Counts:
        before = vars(self.inner).get(_COUNTED_BEFORE, Counts(0, 0, 0))
        return before._replace(steps=before.steps + self._own_steps())

    def settings(self, world_size: int) -> dict[str, Any]:
        return training.settings_of(None, world_size, schedules.state_of(self.lr_scheduler))

    def helpers(self) -> dict[str, Any]:
        return {}

    def loss_scale(self) -> dict[str, int | float]:
        return {}

    def restore(self, record: Record) -> None:
        vars(self.inner)[_COUNTED_BEFORE] = Counts(record.global_steps - self._own_steps(), 0, record.skipped_steps)

    def _own_steps(self) -> int:
        tables = [*self.inner.param_groups, *(one for one in self.inner.state.values() if isinstance(one, dict))]
        counts = [one.get("step", one.get("k")) for one in tables]  # The second is a schedule-free optimizer's.
        found = [int(one) for one in counts if isinstance(one, int | float) or (torch.is_tensor(one) and not one.ndim)]
        return max(found) if found else scheduler_steps(schedules.state_of(self.lr_scheduler)) or 0


class LiveTraining:
    def __init__(self, model: LiveModel, world_size: int, scheduler: Any = None) -> None:
        if model.optimizer is None and scheduler is not None:
            raise ValueError("scheduler= goes with optimizer=. Give an engine's scheduler to deepspeed.initialize.")
        self.progress = OptimizerProgress(model, scheduler) if model.optimizer else EngineProgress(model.deepspeed)
        self.flats, self._world_size, self._inner = model.flat_groups, world_size, self.progress.inner
        _require_own_state(self._inner)
        self.why_verbatim: NotSplittable | None = None
        """Why the optimizer's state can't be divided by parameter. Then there are no `schemas`."""
        try:
            self.schemas = optimizer_state.schemas_of(self.flats)
        except NotSplittable as error:
            self.schemas, self.why_verbatim = {}, NotSplittable(*error.args)  # Its traceback would keep the call.
        self.kind = next((schema.kind for schema in self.schemas.values()), type(self._inner).__name__)

    @property
    def param_groups(self) -> list[Group]:
        return self._inner.param_groups

    def groups(self) -> list[dict[str, Any]]:
        return [hyperparameters(group) for group in self.param_groups]

    def setting_names(self) -> set[str]:
        return set(hyperparameters(self._inner.defaults))

    def settings(self) -> dict[str, Any]:
        scheduler = self.progress.lr_scheduler
        return self.progress.settings(self._world_size) | {
            "optimizer": type(self._inner).__name__,
            "scheduler": None if scheduler is None else type(scheduler).__name__,
        }

    def record(self, cohorts: list[StateGroup], client_states: list[dict[Any, Any]]) -> Record:
        return Record(
            *self.progress.counts(),
            scheduler_steps=scheduler_steps(schedules.state_of(self.progress.lr_scheduler)),
            loss_scale=self.progress.loss_scale(),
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
        progress, helpers, scheduler = self.progress, self._helpers(), self.progress.lr_scheduler
        states = {key: plain.thaw(record.helpers.get(key), as_tensor) for key in helpers}
        if "lr_scheduler" in helpers:
            states["lr_scheduler"] = schedules.progress_of(scheduler, states["lr_scheduler"])
        for key, why in ((key, state) for key, state in states.items() if type(state) is str):
            raise UnsupportedError(
                f"The state of the engine's {key} can't be restored: {why}. Nothing was changed. Restore it once with "
                "DeepSpeed's load_checkpoint, and save with zeroload.save(..., resumable=True)."
            )
        steps, now = record.scheduler_steps, progress.counts()
        steps = max(0, record.global_steps - record.skipped_steps) if steps is None else steps
        move_schedule = schedules.prepare_move(scheduler, self.param_groups, now.steps - now.skipped, steps)

        def restore() -> list[str]:
            move_schedule()
            notes = []
            if record.groups and (scheduler is None or "lr_scheduler" in helpers):
                notes = schedules.restore_rates(progress, self._inner, saved_groups, record, self._default_lr())
            for key in (key for key, state in states.items() if state):
                helpers[key].load_state_dict(states[key])
            progress.restore(record)
            return notes

        return restore

    def take_hyperparameters(self, saved_groups: Sequence[Group | None]) -> None:
        """The numbers, and not the switches, which choose what state the optimizer has."""
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            numbers = {key: value for key, value in (saved or {}).items() if type(value) in (int, float, list)}
            schedules.assign(group, {key: numbers[key] for key in numbers.keys() & hyperparameters(group).keys()})

    def _default_lr(self) -> float | None:
        rate = hyperparameters(self._inner.defaults).get("lr")
        return rate if type(rate) in (int, float) else None

    def _helpers(self) -> dict[str, Any]:
        """What else has progress of its own, under the keys that DeepSpeed saves it by."""
        scheduler = self.progress.lr_scheduler
        return ({"lr_scheduler": scheduler} if schedules.inputs_of(scheduler) else {}) | self.progress.helpers()


def _require_own_state(optimizer: Any) -> None:
    held = (item for value in vars(optimizer).values() for item in (value if type(value) in (list, tuple) else [value]))
    # DeepSpeed's Muon shares its state with the Adam inside it.
    if type(optimizer).__name__ != MUON and any(isinstance(one, torch.optim.Optimizer) for one in held):
        raise UnsupportedError(
            f"The optimizer {type(optimizer).__name__} wraps another, so it may keep state that zeroload can't find. "
            "Nothing was changed. Keep its state_dict() yourself, and use save and load for the weights."
        )


def _frozen_state(helper: Any) -> Any:
    try:
        return plain.freeze(helper.state_dict() if hasattr(helper, "state_dict") else None, as_stored, instances=True)
    except plain.NotPlain as error:
        raise UnsupportedError(
            f"The state of the run's {type(helper).__name__} can't be saved: it {error}. Have its state_dict() "
            "return numbers, text, lists, dicts, arrays and tensors."
        ) from None
