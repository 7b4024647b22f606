"""Wrappers that only change how a module runs. They are looked through, so that they leave no trace in any name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

_INNER = {
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
}


def inside(module: nn.Module) -> tuple[nn.Module, str]:
    """What lies in such wrappers, and the prefix that they add. One with the user's state or hooks stays."""
    prefix = ""
    while (child := _child_of(type(module))) and _is_bare(vars(module), child):
        module, prefix = vars(module)["_modules"][child], f"{prefix}{child}."
    return module, prefix


@contextmanager
def removed(parents: Iterable[nn.Module]) -> Iterator[None]:
    """Take the wrappers off their children, for code that walks the modules and is to arrive at our names."""
    tables: list[dict[str, Any]] = [parent._modules for parent in parents]
    wrapped = [(table, key, child) for table in tables for key, child in table.items() if inside(child)[1]]
    try:
        for table, key, child in wrapped:
            table[key] = inside(child)[0]
        yield
    finally:
        for table, key, child in wrapped:
            table[key] = child


def without_accelerate(value: Any, attribute: str) -> Any:
    """The optimizer or the scheduler that `accelerator.prepare` has wrapped."""
    return getattr(value, attribute) if type(value).__module__.startswith("accelerate.") else value


def own_class(module: object) -> type:
    """`fully_shard` gives a module a new class, which derives from FSDP's and from its own."""
    bases = type(module).__bases__
    return bases[1] if len(bases) == 2 and bases[0].__name__ == "FSDPModule" else type(module)


def _child_of(kind: type) -> str | None:
    for base in kind.__mro__:
        if base.__name__ in _INNER and base.__module__.startswith("torch."):
            return _INNER[base.__name__]
    return None


def _is_bare(own: dict[str, dict[str, object]], child: str) -> bool:
    tables = ("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
    hooks = (hook for table in tables for hook in own[table].values())
    has_state = list(own["_modules"]) != [child] or own["_parameters"] or own["_buffers"]
    return not has_state and all(str(hook.__module__).startswith("torch.") for hook in hooks)
