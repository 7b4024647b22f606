"""From a module to the DeepSpeed engines and optimizers that hold copies of its weights."""

from __future__ import annotations

import gc
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from zeroload.models.deepspeed.partitions import is_partitioned

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def _engine_class() -> Any:
    # No engine can exist before DeepSpeed is imported, so plain models never pay for that import.
    return getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)


def is_engine(value: object) -> bool:
    engine_class = _engine_class()
    return engine_class is not None and isinstance(value, engine_class)


def unwrap(model: Any) -> tuple[nn.Module, list[Any]]:
    """The user's module inside engines, DDP and torch.compile, and the engines on the way."""
    engines = []
    while True:
        if is_engine(model):
            engines.append(model)
            model = model.module
        elif isinstance(model, _WRAPPERS):
            model = model.module
        elif type(model).__name__ == "OptimizedModule":
            model = model._orig_mod
        else:
            return model, engines


def find_engines(modules: Iterable[nn.Module]) -> list[Any]:
    """The engines among the modules or around any, oldest first: `initialize` hooks its module with a closure."""
    found = []
    if _engine_class() is not None:
        for module in modules:
            if is_engine(module):
                found.append(module)
            found += filter(is_engine, _hooks_closure(module, "_module_forward_pre_hook"))
    return found


def find_optimizers(engines: list[Any], modules: Iterable[nn.Module], parameters: list[torch.Tensor]) -> list[Any]:
    found = [engine.optimizer for engine in engines]
    found += [getattr(parameter, "_z3_optimizer", None) for parameter in parameters]
    if not any(found) and any(map(is_partitioned, parameters)):
        # A stage-3 engine without an optimizer marks no parameter, but it hooks every module.
        for module in modules:
            owners = _hooks_closure(module, "_pre_forward_module_hook")
            found += [owner for owner in owners if hasattr(owner, "empty_partition_cache")]
    return list({id(optimizer): optimizer for optimizer in found if optimizer is not None}.values())


def belongs_to_unseen_engine(parameters: list[torch.Tensor]) -> bool:
    """Whether an engine of stage 0 to 2 keeps masters of these parameters, none of which a known engine holds."""
    engine_class = _engine_class()
    if engine_class is None:
        return False
    if any(getattr(parameter, "_hp_mapping", None) is not None for parameter in parameters):
        return True
    # Stage 0 leaves no mark on parameters, and keeps masters only of 16-bit ones. Instances refer to their class.
    low_precision = {id(parameter) for parameter in parameters if parameter.element_size() == 2}
    return bool(low_precision) and any(
        id(parameter) in low_precision
        for engine in gc.get_referrers(engine_class, *engine_class.__subclasses__())
        if issubclass(type(engine), engine_class) and not vars(engine).get("_destroyed")
        for group in getattr(vars(engine).get("optimizer"), "fp16_groups", ())
        for parameter in group
    )


def _hooks_closure(module: nn.Module, hook_name: str) -> Iterator[Any]:
    for hook in module._forward_pre_hooks.values():
        if getattr(hook, "__name__", None) == hook_name:
            for cell in getattr(inspect.unwrap(hook), "__closure__", None) or ():
                with suppress(ValueError):  # an empty cell
                    yield cell.cell_contents
