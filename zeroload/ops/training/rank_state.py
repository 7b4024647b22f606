"""What each rank has for itself: random generators, buffers and extra state.

The weights hold rank 0's buffers and extra state. Those that differ between ranks also go into the training state, with
a row for each rank.
"""

from __future__ import annotations

import math
import random
import zlib
from collections.abc import Collection, Container, Mapping
from typing import Any

import numpy
import torch

from zeroload.core import dtypes
from zeroload.core.errors import UnsupportedError, shorten
from zeroload.core.names import Selection
from zeroload.core.reports import ResumeReport
from zeroload.core.runs import Placement, Ranks, Run, batches
from zeroload.core.training import BY_RANK, RANDOM, Training
from zeroload.formats import plain
from zeroload.formats import training as rows
from zeroload.models.tensors import LiveTensor
from zeroload.ops.call import Call
from zeroload.transfer import plan
from zeroload.transfer.buffers import Buffer, Piece
from zeroload.transfer.memory import MemoryTensor, as_stored, as_tensor, is_dtensor, same_values
from zeroload.transfer.tensors import Move, Tensor


def describe(
    call: Call, where: torch.device, names: Mapping[str, str], left_out: Container[LiveTensor]
) -> dict[str, dict[str, Tensor]]:
    """Collective. The tensors by role. `names` maps the model's names that are saved to those that are written."""
    group, model = call.group, call.model
    buffers = [tensor for tensor in _buffers(call) if tensor not in left_out and names.keys() & tensor.names]
    owners = model.with_extra_state("get_extra_state")
    extra = {name: _encoded(name, module.get_extra_state()) for name, module in owners.items() if name in names}
    signs = {name: (len(row), zlib.crc32(row)) for name, row in extra.items()}
    signs |= {t.names[0]: (0, rows.checksum(MemoryTensor(shard.tensor))) for t, shard in model.held(buffers)}
    differing = group.rendezvous("comparing the ranks' buffers", signs, _differing) if buffers or extra else {}

    generators = _generators(where)
    states: dict[str, Tensor] = {name: _rows(call, group.ranks, one.shape, one) for name, one in generators.items()}
    by_rank: dict[str, Tensor] = {}
    for tensor in (tensor for tensor in buffers if tensor.names[0] in differing):
        written = (names[name] for name in tensor.names if name in names)
        by_rank |= dict.fromkeys(written, _rows(call, _holders(tensor), tensor.shape, tensor.tensor))
    for name in (name for name in extra if name in differing):
        row = torch.frombuffer(bytearray(extra[name].ljust(differing[name])), dtype=torch.uint8)
        by_rank[names[name]] = _rows(call, group.ranks, row.shape, row)
    return {BY_RANK: by_rank, RANDOM: states}


def restore(
    call: Call,
    where: torch.device,
    training: Training[Tensor],
    selection: Selection,
    loaded: Collection[LiveTensor],
    report: ResumeReport,
) -> None:
    """Collective, after the weights are loaded."""
    by_rank = {name: source for name, source in training.tensors.get(BY_RANK, {}).items() if name in selection}
    buffers = {name: t for t in _buffers(call) if t in loaded for name in t.names if name in by_rank}
    owners = {name: one for name, one in call.model.with_extra_state("set_extra_state").items() if name in by_rank}
    counts = {name: len(_holders(tensor)) for name, tensor in buffers.items()} | dict.fromkeys(owners, call.group.size)
    same_ranks = training.record.settings.get("world_size") == call.group.size
    own = {name: by_rank[name] for name, count in counts.items() if same_ranks and by_rank[name].shape[:1] == (count,)}
    wanted = [(name, tensor, own[name]) for name, tensor in buffers.items() if name in own]
    for batch in batches(wanted, lambda one: one[2].nbytes // one[2].shape[0], plan.BATCH_BYTES):
        _restore_buffers(call, batch)
    for name, row in _own_rows(call, {name: own[name] for name in owners if name in own}).items():
        owners[name].set_extra_state(plain.thaw(rows.decode_row(row.numpy().tobytes()), as_tensor))
    if shared := [name for name in counts if name not in own]:
        report.notes.append(f"The number of ranks has changed, so all have rank 0's {shorten(shared)}.")

    saved = training.tensors.get(RANDOM, {})
    fitting = {
        name: saved[name]
        for name, state in _generators(where).items()
        if name in saved
        and (saved[name].shape, saved[name].dtype) == ((call.group.size, len(state)), dtypes.from_torch(state.dtype))
    }
    _set_generators(_own_rows(call, fitting), where)
    if not fitting:
        why = "the number of ranks has changed" if saved else "the checkpoint has none"
        report.notes.append(f"The random state was not restored: {why}.")


def _restore_buffers(call: Call, batch: list[tuple[str, LiveTensor, Tensor]]) -> None:
    moves, read = [], []
    for name, tensor, source in batch:
        first, own, holders = _new_row(source), _new_row(source), _holders(tensor)
        run = Run(0, first.numel())
        piece = Piece(Placement(holders), run if call.group.rank in holders else Run(0, 0), first)
        moves.append(Move(name, source, Tensor.of(source.shape, Buffer([piece]), piece.placement), run))
        moves.append(Move(name, source, _rows(call, holders, own.shape, own), source.whole))
        read += [(name, first, own)] if call.group.rank in holders else []
    call.executor.move(moves)
    call.executor.synchronize()
    for name, first, own in read:
        key = name.rpartition(".")[2]
        buffer = call.model.modules[name.removesuffix(key)].get_buffer(key)  # A load hook may have replaced it.
        # A buffer that was edited in the weights' file is no longer rank 0's, and then it wins.
        if buffer.shape == own.shape and same_values(buffer.cpu(), first.to(buffer.dtype)):
            buffer.detach().copy_(own)


def _buffers(call: Call) -> list[LiveTensor]:
    return [
        t
        for t in call.model.tensors
        if not (t.is_parameter or is_dtensor(t.tensor)) and t.sole_shard and math.prod(t.shape)
    ]


def _holders(buffer: LiveTensor) -> Ranks:
    return buffer.shards[0].weight.placement.ranks


def _rows(call: Call, ranks: Ranks, shape: tuple[int, ...], own: torch.Tensor) -> Tensor:
    """The tensor that has a row of this shape for each of `ranks`."""
    placement, numel = Placement(ranks, math.prod(shape)), len(ranks) * math.prod(shape)
    return Tensor.of(
        (len(ranks), *shape),
        Buffer([Piece(placement, placement.held_by(call.group.rank, Run(0, numel)), own)]),
        placement,
    )


def _new_row(source: Tensor) -> torch.Tensor:
    return torch.empty(source.shape[1:], dtype=dtypes.to_torch(source.dtype), device="cpu")


def _own_rows(call: Call, sources: Mapping[str, Tensor]) -> dict[str, torch.Tensor]:
    own = {name: _new_row(source) for name, source in sources.items()}
    targets = {name: _rows(call, call.group.ranks, row.shape, row) for name, row in own.items()}
    call.executor.move([Move(name, source, targets[name], source.whole) for name, source in sources.items()])
    return own


def _encoded(name: str, value: Any) -> bytes:
    try:
        return rows.encode_row(plain.freeze(value, as_stored))
    except plain.NotPlain as error:
        raise UnsupportedError(
            f"{name} can't be saved: it {error}. Have get_extra_state return numbers, text, lists, dicts, arrays and "
            "tensors, or leave it out with exclude=."
        ) from None


def _differing(notes: list[dict[str, tuple[int, int]]]) -> dict[str, int]:
    """The names that have several values, each with the length of the longest."""
    signs: dict[str, set[tuple[int, int]]] = {}
    for note in notes:
        for name, sign in note.items():
            signs.setdefault(name, set()).add(sign)
    return {name: max(found)[0] for name, found in signs.items() if len(found) > 1}


def _generators(device: torch.device) -> dict[str, torch.Tensor]:
    """This rank's, each as one vector of numbers."""
    _, words, gauss = random.getstate()
    legacy: Any = numpy.random.get_state()
    vectors = {"python": [*words, math.nan if gauss is None else gauss]}
    if isinstance(legacy, tuple):  # Else the user has replaced NumPy's global generator.
        vectors["numpy"] = [*legacy[1].tolist(), *legacy[2:]]
    states = {name: torch.tensor(vector, dtype=torch.float64, device="cpu") for name, vector in vectors.items()}
    states["torch.cpu"] = torch.get_rng_state()
    if device.type != "cpu":
        states[f"torch.{device.type}"] = torch.get_device_module(device).get_rng_state(device)
    return states


def _set_generators(states: Mapping[str, torch.Tensor], device: torch.device) -> None:
    for name, state in states.items():
        if name == "python":
            *words, gauss = state.tolist()
            random.setstate((3, tuple(map(int, words)), None if math.isnan(gauss) else gauss))
        elif name == "numpy":
            *words, position, has_gauss, gauss = state.tolist()
            numpy.random.set_state(("MT19937", numpy.array(words, numpy.uint32), int(position), int(has_gauss), gauss))
        elif name == "torch.cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
