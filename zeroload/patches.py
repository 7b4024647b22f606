"""`enable` and `disable`: zeroload for scripts that don't call it.

A library is patched only once the script has imported it, since scripts set variables such as `CUDA_VISIBLE_DEVICES`
and `HF_HOME` before their imports.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from zeroload.core.patching import replaced

# Ours import these, so none of them may be half imported at that moment.
_WATCHED = ("deepspeed", "transformers", "accelerate", "peft", "torch", "diffusers", "lightning", "pytorch_lightning")
_enabled: list[ExitStack] = []


def enable() -> None:
    """Make the usual calls of PyTorch, DeepSpeed and the frameworks right on a partitioned model.

    These are `load_state_dict`, `save_16bit_model`, `load_checkpoint` from another number of ranks or stage, and all
    that [`zeroload.hf.enable`][zeroload.hf.enable] covers. `torch.save` raises where it would write a hollow file.
    """
    if not _enabled:
        _enabled.append(stack := ExitStack())
        watcher = _Watcher(stack)
        sys.meta_path.insert(0, watcher)
        stack.callback(sys.meta_path.remove, watcher)
        watcher.patch_what_is_imported()


def disable() -> None:
    """Undo `enable`."""
    while _enabled:
        _enabled.pop().close()


def _patch_torch(stack: ExitStack) -> None:
    from zeroload import stock

    stack.enter_context(stock.torch_hooked())


def _patch_deepspeed(stack: ExitStack) -> None:
    from zeroload import stock

    stack.enter_context(stock.deepspeed_hooked())


def _patch_accelerate(stack: ExitStack) -> None:
    from zeroload.hf import accelerator, schedules

    stack.enter_context(accelerator.hooked())
    stack.enter_context(schedules.hooked())


def _patch_transformers(stack: ExitStack) -> None:
    if importlib.util.find_spec("accelerate"):
        from zeroload.hf import patches

        if not patches.is_enabled():
            patches.enable()
            stack.callback(patches.disable)


def _patch_diffusers(stack: ExitStack) -> None:
    from zeroload.hf import save_pretrained

    stack.enter_context(save_pretrained.diffusers_hooked())


def _patch_lightning(package: str, stack: ExitStack) -> None:
    from zeroload.lightning import stock

    stack.enter_context(stock.hooked(package))


_PATCHES: dict[str, Callable[[ExitStack], None]] = {
    "torch": _patch_torch,
    "deepspeed": _patch_deepspeed,
    "accelerate": _patch_accelerate,
    "transformers": _patch_transformers,
    "diffusers": _patch_diffusers,
    "lightning": partial(_patch_lightning, "lightning.pytorch"),
    "pytorch_lightning": partial(_patch_lightning, "pytorch_lightning"),
}


class _Watcher:
    """An import finder that finds nothing itself, and patches a library when its import has ended."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._importing = stack, set[str]()
        self._due = dict(_PATCHES)

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in _WATCHED or name in self._importing:
            return None
        with replaced(self, "_importing", self._importing | {name}):
            spec = importlib.util.find_spec(name)
        if spec and (loader := spec.loader) and hasattr(loader, "__dict__"):
            original = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                del vars(loader)["exec_module"]
                with replaced(self, "_importing", self._importing | {name}):
                    original(module)
                self.patch_what_is_imported()

            vars(loader)["exec_module"] = exec_module
        return spec

    def patch_what_is_imported(self) -> None:
        while not self._importing and self in sys.meta_path:
            if not (name := next((one for one in self._due if one in sys.modules), None)):
                return
            with replaced(self, "_importing", {"zeroload"}):
                self._due.pop(name)(self._stack)
