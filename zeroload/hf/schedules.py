"""Accelerate steps a scheduler once for each rank. On another number of ranks, a resumed schedule would go astray."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from zeroload.core.patching import wrapped
from zeroload.models.deepspeed import engines

_PACE = "_zeroload_ranks"
"""On a scheduler, and so in its state dict: the number of ranks that its position counts by, if not the job's."""


def hooked() -> AbstractContextManager[None]:
    from accelerate import Accelerator  # type: ignore[import-untyped,unused-ignore]

    return wrapped(Accelerator, "load_state", _load_state)


def _load_state(accelerator: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    for wrapper in accelerator._schedulers:
        inner = [getattr(optimizer, "optimizer", None) for optimizer in wrapper.optimizers]
        engine: Any = next(
            (one for one in accelerator._models if engines.is_engine(one) and one.optimizer in inner), None
        )
        is_outside = engine is not None and engine.lr_scheduler is not wrapper.scheduler
        if is_outside and wrapper.step_with_optimizer and not wrapper.split_batches:
            before = vars(wrapper.scheduler).pop(_PACE, None) or engine.loaded_checkpoint_dp_world_size
            if before and before != engine.dp_world_size:
                _follow(wrapper, before, engine)
    return result


def _follow(wrapper: Any, before: int, engine: Any) -> None:
    """Scripts mostly scale their schedule by the ranks. Where it is a function, the saved rates show whether so."""
    scheduler = wrapper.scheduler

    def gives_the_saved_rates(position: int) -> bool:
        rates = (
            base * function(position) for base, function in zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
        )
        return all(map(math.isclose, rates, scheduler.get_last_lr()))

    if isinstance(scheduler, LambdaLR):
        scaled = scheduler.last_epoch * engine.dp_world_size // before
        if gives_the_saved_rates(scaled) or not gives_the_saved_rates(scheduler.last_epoch):
            scheduler.last_epoch = scaled
            return
    # With another batch size, the job's own pace keeps the schedule in step with the data.
    if engine.global_samples == engine.global_steps * engine.train_batch_size():
        once, wrapper.split_batches = wrapper.step, True

        def step(*args: Any, **kwargs: Any) -> None:
            for _ in range(before):
                once(*args, **kwargs)

        wrapper.step, vars(scheduler)[_PACE] = step, before
