"""A resumable save that leaves out frozen weights keeps samples of them, and `resume` refuses a base that has others.

Samples lie at places that follow from a tensor's shape alone, so the ranks and the stage don't matter. Unlike a hash,
they can be compared across precisions, and cost the same for a base of any size.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping

import torch

from zeroload.core import dtypes
from zeroload.core.catalog import Catalog
from zeroload.core.errors import MismatchError, shorten
from zeroload.core.names import Rename, Selection, new_names
from zeroload.core.reports import ResumeReport
from zeroload.core.runs import Placement, Run
from zeroload.core.training import SAMPLES, Training
from zeroload.models.hooks import Computed
from zeroload.models.state import ModelState
from zeroload.models.tensors import LiveTensor
from zeroload.ops.call import Call
from zeroload.ops.sources.state import Batch, LoadOptions, SourceState
from zeroload.transfer.buffers import Buffer
from zeroload.transfer.tensors import Derived, Move, Tensor

# The last run is at the very end, where new tokens get their rows.
_RUNS, _RUN_LENGTH = 4, 64
# Below its normal range, fp16 has values this far apart.
_FP16_SPACING = 2**-24


def left_out(call: Call, state: ModelState, selection: Selection) -> set[LiveTensor]:
    """Collective. The frozen parameters and the buffers that the state doesn't read."""
    model = call.model
    origins = {origin for tensor in state.tensors for origin in tensor.source.origins()}
    pieces = (origin.pieces[0] for origin in origins if isinstance(origin, Buffer))
    read = {id((piece.weight or piece).memory) for piece in pieces}
    # What a hook computed may have been made from any tensor under it.
    computes = any(isinstance(origin, Computed | Derived) for origin in origins)
    hooked = tuple(state.hooked)
    own = [
        tensor.names[0]
        for tensor, shard in model.held()
        if not (shard.updated and shard.tensor.requires_grad)
        and id(shard.weight.memory) not in read
        and not (computes and any(name.startswith(hooked) and name in selection for name in tensor.names))
    ]
    return {model.by_name[name] for names in model.of_all_ranks(call.group, "what is left out", own) for name in names}


def describe(
    call: Call, absent: Container[LiveTensor], rename: Rename
) -> tuple[dict[str, Tensor], dict[str, list[int]]]:
    """The samples of the frozen parameters among `absent`, and the parameters' shapes."""
    frozen = [
        tensor for tensor in call.model.tensors if tensor in absent and (tensor.is_parameter or _is_packed(tensor))
    ]
    by_name = {tensor.names[0]: tensor for tensor in frozen if math.prod(tensor.shape) and not _is_idle(call, tensor)}
    names = new_names(by_name, rename)
    samples = {new: _samples(by_name[old].reading(), by_name[old].shape) for old, new in names.items()}
    return samples, {new: list(by_name[old].shape) for old, new in names.items()}


def _is_packed(buffer: LiveTensor) -> bool:
    """Some quantizers keep the weights in buffers. Other buffers may change as the model trains."""
    return len(buffer.shape) > 1 and buffer.dtype in ("int8", "uint8", "int32")


def _is_idle(call: Call, tensor: LiveTensor) -> bool:
    """PEFT keeps modules that it has replaced, and adapters that are not active. They often start at random."""
    module = call.model.module
    adapters = getattr(module, "peft_config", None) or {}
    idle = {"original_module", *adapters} - set(_active(module)) if adapters else set()
    return all(idle.intersection(name.split(".")) for name in tensor.names)


def _active(module: torch.nn.Module) -> list[str]:
    active = getattr(module, "active_adapters", [])
    return active() if callable(active) else active


def _samples(source: Tensor, shape: tuple[int, ...] | list[int]) -> Tensor:
    numel = math.prod(shape)
    runs = [Run(at * (numel - _RUN_LENGTH) // (_RUNS - 1), _RUN_LENGTH) for at in range(_RUNS)]
    runs = runs if numel > _RUNS * _RUN_LENGTH else [Run(0, numel)]
    return Tensor.joined((sum(run.length for run in runs),), source.dtype, ((source, run) for run in runs))


class StateOnBase(SourceState):
    """Before each batch is written, it compares the samples with what the model will then hold."""

    def __init__(
        self,
        call: Call,
        sources: list[Catalog[Tensor]],
        options: LoadOptions,
        training: Training[Tensor],
        report: ResumeReport,
    ) -> None:
        super().__init__(call, sources, options)
        self._report, self._shapes = report, training.record.sampled
        by_glob = options.on_mismatch.items() if isinstance(options.on_mismatch, Mapping) else ()
        checked = Selection(exclude=[glob for glob, policy in by_glob if policy == "skip"])
        self._samples = {
            name: source
            for name, source in training.tensors.get(SAMPLES, {}).items()
            if name in call.model.by_name and name in self._shapes and name in checked
        }

    def batches(self) -> Iterator[Batch]:
        model, hooked = self._call.model, tuple(self.hooked)
        for batch in super().batches():
            # Under load hooks, a later batch may bring the value.
            due = [name for name in self._samples if model.by_name[name] in batch.wanted or not name.startswith(hooked)]
            self._compare(due, batch.values)
            yield batch
        self._compare(list(self._samples), {})

    def _compare(self, names: list[str], values: Mapping[str, object]) -> None:
        call, moves, pairs = self._call, [], {}
        for name in names:
            saved, shape, tensor = self._samples.pop(name), self._shapes[name], call.model.by_name[name]
            given = (value for twin in tensor.names if isinstance(value := values.get(twin), Tensor))
            source = next(given, None) or tensor.reading()
            if list(source.shape[1:]) != shape[1:] or source.whole.length < math.prod(shape):
                continue  # It is packed or cut now, so the places are others.
            both = saved, _samples(source, shape)
            pairs[name] = [torch.empty(one.shape, dtype=dtypes.to_torch(one.dtype), device="cpu") for one in both]
            for one, into in zip(both, pairs[name], strict=True):
                moves.append(Move(name, one, Tensor.in_memory(into, Placement.on(0)), one.whole))
        if not moves:
            return
        call.executor.move(moves)
        found = [name for name, pair in pairs.items() if not _same_but_rounded(*pair)] if call.group.rank == 0 else None
        if others := call.group.share("comparing the frozen weights", found):
            call.executor.finish_checks()  # Damage would be the real cause.
            self._report.mismatched_keys += others
            raise MismatchError(
                f"{self.sources[-1].label} was trained on other frozen weights than this model would have: "
                f"{len(others):,} differ, such as {shorten(others)}. Start from the base that it was trained on. "
                "You can put that first in a list, [base, run]. To go on with other values all the same, name them in "
                f"on_mismatch={{{others[0]!r}: 'skip'}}, which takes glob patterns.",
                self._report,
            )


def _same_but_rounded(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.shape != b.shape:
        return False
    if not (a.is_floating_point() and b.is_floating_point()):
        return a.dtype != b.dtype or torch.equal(a, b)  # Quantized codes say nothing about the values.
    spacing = max(_spacing(a), _spacing(b))
    return torch.allclose(a.double(), b.double(), rtol=spacing, atol=_FP16_SPACING, equal_nan=True)


def _spacing(values: torch.Tensor) -> float:
    """Relative, of the narrowest type that the values may have passed through on their way here."""
    wide = values.double().nan_to_num(0, 0, 0)
    narrow = (
        dtype for dtype in (torch.bfloat16, torch.float16, torch.float32) if torch.equal(wide.to(dtype).double(), wide)
    )
    return max(torch.finfo(dtype).eps for dtype in (values.dtype, *narrow))
