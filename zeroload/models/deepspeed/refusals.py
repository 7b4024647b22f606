"""Where we can't tell which elements a rank holds: in a layout, or a release of DeepSpeed, that we don't know."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from zeroload.core.errors import UnsupportedError, shorten
from zeroload.models.deepspeed.layouts import PIPELINE, Unsplit, class_names
from zeroload.models.deepspeed.optimizers import FlatGroup
from zeroload.models.deepspeed.partitions import is_partitioned
from zeroload.transfer.buffers import Piece
from zeroload.transfer.device import is_freed
from zeroload.transfer.memory import local, why_not_dense

_SPLIT_MODULES = {
    "deepspeed.inference.engine.InferenceEngine": "DeepSpeed's inference engine",
    "deepspeed.module_inject.layers.TensorParallelConv2d": "AutoTP's split convolutions",
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel": "FSDP before fully_shard",
}
_OTHER_SPLIT = "tensor parallelism other than AutoTP's"


def refuse_unsupported(
    modules: Iterable[nn.Module], tensors: Iterable[tuple[str, torch.Tensor]], owners: list[Any], unsplit: Unsplit
) -> None:
    """`owners` are the model's engines and optimizers."""

    def layouts() -> Iterator[str | None]:
        for kind in {type(module) for module in modules}:
            yield from map(_SPLIT_MODULES.get, class_names(kind))
        yield from (_OTHER_SPLIT for owner in owners if _splits_tensors(getattr(owner, "mpu", None)))
        for name, tensor in tensors:
            if layout := _tensor_layout(tensor, unsplit):
                yield f"{layout} (seen at {name})"
        if PIPELINE not in unsplit.layouts and any(_has_stages(getattr(owner, "mpu", None)) for owner in owners):
            yield "pipeline parallelism other than PipelineModule's"

    tensors = [(name, tensor if owners else local(tensor)) for name, tensor in tensors]
    if meta := [name for name, tensor in tensors if tensor.is_meta]:
        raise UnsupportedError(
            f"These tensors are on the meta device and have no data: {shorten(meta)}. Nothing was changed. Build the "
            "model under deepspeed.zero.Init or with zeroload.hf.from_pretrained, so that no rank holds all of it. "
            "After fully_shard, load and resume give it memory."
        )
    if hollow := [name for name, tensor in tensors if _is_placeholder(name, tensor)]:
        raise UnsupportedError(
            f"These weights are empty, as in a copy of a ZeRO-3 model, which has none of its data: {shorten(hollow)}. "
            "Nothing was changed. To copy one, build the model again and call zeroload.load(new, old)."
        )
    if layout := next(filter(None, layouts()), None):
        raise UnsupportedError(
            f"zeroload does not support {layout}, and has changed nothing. "
            "Use DeepSpeed's own save_checkpoint and load_checkpoint for this model."
        )
    if freed := [name for name, tensor in tensors if not is_partitioned(tensor) and is_freed(tensor)]:
        raise UnsupportedError(
            f"The storage has been freed of {shorten(freed)}. Nothing was changed. Undo the offloading that freed it."
        )


def _is_placeholder(name: str, tensor: torch.Tensor) -> bool:
    is_weight = isinstance(tensor, nn.Parameter) and name.rpartition(".")[2] == "weight"
    return is_weight and not nn.parameter.is_lazy(tensor) and not is_partitioned(tensor) and tensor.shape == (0,)


def _splits_tensors(mpu: Any) -> bool:
    # AutoTP's is DeepSpeed's own module of groups, and Ulysses gives its sequence groups as the model-parallel ones.
    if mpu is None or getattr(mpu, "__name__", None) == "deepspeed.utils.groups":
        return False
    from deepspeed.utils.bwc import bwc_tensor_model_parallel_world_size

    return not hasattr(mpu, "initialize_sequence_parallel") and bwc_tensor_model_parallel_world_size(mpu) > 1


def _has_stages(mpu: Any) -> bool:
    if mpu is None:
        return False
    from deepspeed.utils.bwc import bwc_pipeline_parallel_world_size

    return bwc_pipeline_parallel_world_size(mpu) > 1


def _tensor_layout(tensor: Any, unsplit: Unsplit) -> str | None:
    if nn.parameter.is_lazy(tensor):
        return "a lazy module before its first forward pass"
    if problem := why_not_dense(tensor):
        return f"a tensor that {problem}"
    marks = vars(tensor)
    if hasattr(marks.get("ds_tensor"), "ds_quant_scale"):
        return "quantized partitions"
    if "ds_pipe_replicated" in marks and PIPELINE not in unsplit.layouts:
        return "a pipeline's layers without their PipelineModule"
    if id(tensor) in unsplit.explained:
        return None
    if marks.get("allreduce") is False:
        return "experts without the DeepSpeed layer that numbers them"
    return _OTHER_SPLIT if marks.get("tensor_model_parallel") else None


_OLDEST, _FIRST_UNTESTED = (0, 16, 9), (0, 20, 5)


def _installed() -> str:
    return getattr(sys.modules.get("deepspeed"), "__version__", "")


def _is_untested() -> bool:
    release = tuple(map(int, re.findall(r"\d+", _installed())[:3]))
    return bool(release) and not _OLDEST <= release < _FIRST_UNTESTED


def _moved(what: object) -> UnsupportedError:
    oldest, newest = ".".join(map(str, _OLDEST)), ".".join(map(str, (*_FIRST_UNTESTED[:2], _FIRST_UNTESTED[2] - 1)))
    return UnsupportedError(
        f"DeepSpeed {_installed()} doesn't keep this model's weights where zeroload looks for them ({what}). Nothing "
        f"was changed. zeroload is tested with DeepSpeed {oldest} to {newest}: install one, or a newer zeroload."
    )


def check_layout(optimizer: Any, flats: list[FlatGroup]) -> None:
    """On an untested release, DeepSpeed's own views must lie where we think. Values prove nothing: users set them."""
    for index, flat in enumerate(flats) if _is_untested() else ():
        for parameter, piece in flat.pieces if not flat.swapped and not flat.offloaded else ():
            if piece.run.length and _own_start(optimizer, index, parameter, piece) not in (None, piece.start):
                raise _moved("a parameter's place in its master has changed")


def _own_start(optimizer: Any, index: int, parameter: Any, piece: Piece) -> int | None:
    if is_partitioned(parameter):  # A step copies the master over this buffer, of which the partitions are views.
        view, flat = parameter.ds_tensor, optimizer.fp16_partitioned_groups_flat[index]
    elif hasattr(parameter, "_hp_mapping") and not getattr(optimizer, "round_robin_gradients", False):
        view, flat = parameter._hp_mapping.get_hp_fragment(), piece.memory
    else:
        return None
    return None if flat is None or not view.numel() else (view.data_ptr() - flat.data_ptr()) // flat.element_size()


@contextmanager
def reading_internals() -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, ImportError, TypeError, ValueError) as error:
        if not _installed():
            raise
        raise _moved(f"{type(error).__name__}: {error}") from error
