"""`save_pretrained` of transformers, PEFT and diffusers on a partitioned model. A script may have any one of them.

Under `enable` it works if every rank calls it. A script often calls it on rank 0 alone, and then it raises.
"""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch

from zeroload.core.errors import CheckpointError, RankError, shorten
from zeroload.core.patching import replaced, wrapped
from zeroload.formats.table import format_of
from zeroload.hf.accelerator import may_overwrite
from zeroload.models.deepspeed import partitions
from zeroload.models.transformers import adapters
from zeroload.ops.fallback import TIMEOUT_SECONDS, is_supported, offering
from zeroload.ops.save import save
from zeroload.ops.stream import state_dict
from zeroload.ranks.group import RankGroup
from zeroload.storage.urls import locate

# Rank 0 can't tell ranks that are late from ranks that will never call.
ALONE_SECONDS = 60
# Only diffusers' method comes here with a `state_dict`, and ignores it.
_UNDERSTOOD = {
    "state_dict",
    "save_directory",
    "is_main_process",
    "save_function",
    "safe_serialization",
    "max_shard_size",
}


def diffusers_hooked() -> AbstractContextManager[None]:
    from diffusers.models.modeling_utils import ModelMixin

    def save_pretrained(model: Any, original: Any, *args: Any, **kwargs: Any) -> None:
        if hollow := [
            name for name, one in model.named_parameters() if partitions.needs_gathering(one) and not one.numel()
        ]:
            together(model, original, arguments(original, args, kwargs), hollow)
        else:
            original(*args, **kwargs)

    return wrapped(ModelMixin, "save_pretrained", save_pretrained)


def arguments(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(method).parameters, args, strict=False)) | kwargs


def hollow_error(hollow: list[str], advice: str = "") -> CheckpointError:
    return CheckpointError(
        f"save_pretrained would write {len(hollow):,} tensors without their data, because the model is partitioned "
        f"by ZeRO-3: {shorten(hollow)}. Nothing was written. "
        + (advice or "Call zeroload.save(model, folder) on every rank.")
    )


def together(model: Any, original: Any, given: dict[str, Any], hollow: list[str]) -> None:
    """Collective, if the script has made it so. What `save` has no option for, rank 0 does with the whole weights."""
    if not is_supported(model, "save_pretrained", as_adapter=True):
        raise hollow_error(hollow, "Call it inside deepspeed.zero.GatheredParameters.")
    group, folder = RankGroup("save_pretrained", None, TIMEOUT_SECONDS), locate(given["save_directory"])
    defaults = {name: one.default for name, one in inspect.signature(original).parameters.items()}
    is_usual = all(key in _UNDERSTOOD or value is defaults.get(key) for key, value in given.items())
    is_usual = is_usual and given.get("safe_serialization", True) and not format_of(folder)
    calling = RankGroup("save_pretrained", None, TIMEOUT_SECONDS if group.rank else ALONE_SECONDS)
    try:
        with calling.assembled():
            is_usual = calling.share("choosing the way", is_usual)
    except RankError as error:
        raise hollow_error(hollow, "Call it on every rank, and not under `if rank == 0:`.") from error
    if is_usual and not adapters.has_adapters(model):
        size, overwrite = given.get("max_shard_size", "5GB"), may_overwrite(group, model, folder)
        with offering():
            save(model, given["save_directory"], max_shard_size=size, overwrite=overwrite, timeout=TIMEOUT_SECONDS)
        return
    state = state_dict(model, rename=without(frozen_base(model)), timeout=TIMEOUT_SECONDS)
    with group.assembled():
        if group.rank == 0:
            with group.working(), as_plain(model, state):
                original(**given)


def without(names: set[str] | None) -> Callable[[str], str | None] | None:
    return (lambda name: None if name in names else name) if names else None


def frozen_base(module: Any) -> set[str]:
    """The names of a PEFT model that no adapter's file has."""
    if not (names := adapters.configs(module)):
        return set()
    embeddings = []
    with suppress(AttributeError, NotImplementedError):
        embeddings = [module.get_input_embeddings(), module.get_output_embeddings()]
    kept = {one for layer in embeddings if layer is not None for one in layer.parameters()}
    return {
        name
        for name, one in module.named_parameters(remove_duplicate=False)
        if not one.requires_grad and one not in kept and names.keys().isdisjoint(name.split("."))
    }


@contextmanager
def as_plain(module: Any, state: dict[str, Any]) -> Iterator[None]:
    """For the moment it is an ordinary model on the host, since many a `_save` asks the model itself, or runs it."""
    with ExitStack() as stack:
        for name, one in module.state_dict(keep_vars=True).items():
            if (
                isinstance(one, torch.nn.Parameter)
                and name in state
                and state[name].shape == partitions.full_shape(one)
            ):
                stack.callback(setattr, one, "data", one.data)
                one.data = state[name]
        for part in module.modules():
            buffers = {name: one if one is None else one.cpu() for name, one in part._buffers.items()}
            stack.enter_context(replaced(part, "_buffers", buffers))
            for kind in ("_forward_pre_hooks", "_forward_hooks"):  # DeepSpeed's would wait for the other ranks.
                hooks = getattr(part, kind).items()
                kept = {key: hook for key, hook in hooks if not getattr(hook, "__module__", "").startswith("deepspeed")}
                stack.enter_context(replaced(part, kind, OrderedDict(kept)))
        yield
