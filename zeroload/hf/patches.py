"""`hf.enable` and `hf.disable`: the patches for transformers, TRL and Accelerate."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import transformers

from zeroload.core.patching import replaced, wrapped
from zeroload.hf import accelerator, guards, pretrained, trainer, trl

_enabled: list[ExitStack] = []


def enable() -> None:
    """Patch transformers and Accelerate, so that a script uses zeroload without calling it.

    This covers `from_pretrained`, `Trainer`, TRL's syncs, and Accelerate's `get_state_dict` and `save_model`.
    `save_pretrained` of a partitioned model then works if every rank calls it, and raises otherwise.
    """
    if _enabled:
        return
    with ExitStack() as stack:
        guards.install("enable")  # First, since they may stay when the rest is undone.
        stack.callback(guards.remove, "enable")
        stack.enter_context(pretrained.hooked())
        stack.enter_context(trl.hooked())
        for name, override in trainer.overrides().items():
            stack.enter_context(wrapped(transformers.Trainer, name, functools.partial(_unless_mixed_in, override)))
        stack.enter_context(replaced(transformers.Trainer, "export_model", trainer.TrainerMixin.export_model))
        stack.enter_context(accelerator.hooked())
        _enabled.append(stack.pop_all())


def is_enabled() -> bool:
    return bool(_enabled)


def disable() -> None:
    """Undo `enable`. Once a partitioned model has been loaded, `save_pretrained` goes on refusing to write it empty."""
    while _enabled:
        _enabled.pop().close()


def _unless_mixed_in(override: Callable[..., Any], self: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(self, trainer.TrainerMixin):
        return original(*args, **kwargs)
    return override(self, original, *args, **kwargs)
