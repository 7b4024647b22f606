"""Building a model under `zero.Init` when its weights are about to be loaded."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from zeroload.core.patching import replaced
from zeroload.models.deepspeed.partitions import is_partitioned

_BLANK = "_zeroload_blank"
"""On a storage that `torch.empty` made. Until something is written there, no slice of it is worth keeping."""
# Below this a copy costs nothing.
_BLANK_ELEMENTS = 1 << 18


def is_zero_init(context: object) -> bool:
    import deepspeed

    return isinstance(context, deepspeed.zero.Init)


def skip_shared_memory_op() -> None:
    """Building it takes a compiler and a minute, and only tensor-parallel inference would use it."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


@contextmanager
def without_broadcast(init: Any) -> Iterator[None]:
    """Enter it before `init`. Each rank keeps its slice of its own new parameter, so building sends nothing.

    Tensors that are not parameters also keep the dtype that their constructor gives them without DeepSpeed. Small
    vectors stay whole until the end, since constructors read them: DETR's copies its batch norms into frozen ones.
    """
    from deepspeed.runtime.zero import partition_parameters

    wrap = partition_parameters.zero_wrapper_for_fp_tensor_constructor
    is_ordinary = init.remote_device == init.local_device and not init.quantized_nontrainable_weights
    broadcast_and_partition = init._zero_init_param

    def wrap_device_only(constructor: Any, target_fp_dtype: Any, target_device: Any) -> Any:
        wrapped = wrap(constructor, target_fp_dtype=None, target_device=target_device)
        return partial(_marked, wrapped) if constructor is partition_parameters._orig_torch_empty else wrapped

    known_layer, convert_module = False, init._post_init_method

    def convert(module: Any) -> None:
        # Anyone else's constructor may have filled its parameters through `.data`, which leaves no trace.
        nonlocal known_layer
        known_layer = type(module).__module__.startswith(("torch.nn.", "transformers."))
        convert_module(module)

    def partition(parameter: Any) -> None:
        if init.zero_param_process_group is not None:  # hpZ cuts a second partition, which must match the first.
            return broadcast_and_partition(parameter)
        is_blank = known_layer and not parameter._version and hasattr(parameter.untyped_storage(), _BLANK)
        init._convert_to_deepspeed_param(parameter)
        if is_blank and is_ordinary:  # Given a partition, DeepSpeed copies nothing into it.
            share = -(-parameter.ds_numel // parameter.ds_process_group.size())
            own = parameter.ds_tensor = parameter.detach().new_empty(share)
            own.ds_numel, own.final_location = share, None
            own.status = partition_parameters.PartitionedParamStatus.AVAILABLE
            parameter.ds_numel_aligned = share * parameter.ds_process_group.size()
        parameter.partition()
        vars(parameter).pop("_ds_zero_init_dtype", None)

    vectors: list[Any] = []

    def partition_or_wait(parameter: Any) -> None:
        (vectors.append if parameter.ndim <= 1 and parameter.numel() < _BLANK_ELEMENTS else partition)(parameter)

    with (
        torch.no_grad(),
        replaced(init, "_post_init_method", convert),
        replaced(init, "_zero_init_param", partition_or_wait),
        replaced(partition_parameters, "zero_wrapper_for_fp_tensor_constructor", wrap_device_only),
    ):
        yield
        for parameter in vectors:
            if not is_partitioned(parameter):  # Two modules may share it.
                partition(parameter)


def _marked(empty: Any, *args: Any, **kwargs: Any) -> Any:
    tensor = empty(*args, **kwargs)
    if tensor.numel() >= _BLANK_ELEMENTS:
        setattr(tensor.untyped_storage(), _BLANK, True)
    return tensor
