"""What each rank has for itself: random generators, buffers and extra state.

The weights hold rank 0's buffers and extra state. Those that differ between ranks, and the buffers that an adapter's
file has no place for, go into the training state with a row for each rank.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Collection, Container, Mapping
from typing import Any

import torch

from zeroload import dtypes
from zeroload.call import Call
from zeroload.errors import UnsupportedError, shorten
from zeroload.formats import plain, rows
from zeroload.formats.memory import MemoryTensor, as_stored, as_tensor
from zeroload.formats.training import BUFFERS, BY_RANK, RANDOM, Training
from zeroload.live import randomness
from zeroload.live.tensors import LiveTensor, Piece
from zeroload.mapping import Selection
from zeroload.reports import ResumeReport
from zeroload.runs import Placement, Ranks, Run
from zeroload.transfer import derived, device, plan
from zeroload.transfer.comparing import same_values
from zeroload.transfer.ends import Memory, Source
from zeroload.transfer.plan import Move


def describe(
    call: Call, where: torch.device, names: Mapping[str, str], left_out: Container[LiveTensor]
) -> dict[str, dict[str, Source]]:
    """Collective. The tensors by role. `names` maps the model's names that are saved to those that are written."""
    team, model = call.team, call.model
    buffers = [tensor for tensor in _buffers(call) if any(name in names for name in tensor.names)]
    owners = model.with_extra_state("get_extra_state")
    extra = {name: _encoded(name, module.get_extra_state()) for name, module in owners.items() if name in names}
    signs = {name: (len(row), zlib.crc32(row)) for name, row in extra.items()}
    signs |= {t.names[0]: (0, rows.checksum(MemoryTensor(shard.tensor))) for t, shard in model.held(buffers)}
    differing = team.meet("comparing the ranks' buffers", signs, _differing) if buffers or extra else {}

    generators = randomness.generators(where)
    roles: dict[str, dict[str, Source]] = {BY_RANK: {}, BUFFERS: {}}
    roles[RANDOM] = {name: _rows(call, team.ranks, state.shape, state) for name, state in generators.items()}
    for tensor in buffers:
        if tensor.names[0] in differing or tensor in left_out:
            holders = _holders(tensor)[: None if tensor.names[0] in differing else 1]
            source = _rows(call, holders, tensor.shape, tensor.tensor)
            written = (names[name] for name in tensor.names if name in names)
            roles[BUFFERS if tensor in left_out else BY_RANK] |= dict.fromkeys(written, source)
    for name in (name for name in extra if name in differing):
        row = torch.frombuffer(bytearray(extra[name].ljust(differing[name])), dtype=torch.uint8)
        roles[BY_RANK][names[name]] = _rows(call, team.ranks, row.shape, row)
    return roles


def restore(
    call: Call,
    where: torch.device,
    training: Training[Source],
    selection: Selection,
    loaded: Collection[LiveTensor],
    report: ResumeReport,
) -> None:
    """Collective, after the weights are loaded."""
    by_rank, left_out = (
        {name: source for name, source in training.tensors.get(role, {}).items() if name in selection}
        for role in (BY_RANK, BUFFERS)
    )
    same_ranks = training.record.settings.get("world_size") == call.team.size
    wanted, shared = [], []
    for tensor in _buffers(call) if by_rank or left_out else ():
        name = next((name for name in tensor.names if name in left_out or (name in by_rank and tensor in loaded)), None)
        if name is None:
            continue
        source = left_out.get(name) or by_rank[name]
        has_own = same_ranks and source.shape[:1] == (len(_holders(tensor)),)
        shared += [name] if not has_own and source.shape[:1] != (1,) else []
        if has_own or name in left_out:
            wanted.append((name, tensor, source, has_own))
    for batch in plan.batches(wanted, lambda one: one[2].nbytes // one[2].shape[0], plan.BATCH_BYTES):
        _restore_buffers(call, batch, left_out)

    owners = {
        name: module for name, module in call.model.with_extra_state("set_extra_state").items() if name in by_rank
    }
    own = {name: by_rank[name] for name in owners if same_ranks and by_rank[name].shape[:1] == (call.team.size,)}
    for name, row in _own_rows(call, own).items():
        owners[name].set_extra_state(plain.thaw(rows.decode(row.numpy().tobytes()), as_tensor))
    if shared := shared + [name for name in owners if name not in own]:
        report.notes.append(f"The number of ranks has changed, so all have rank 0's {shorten(shared)}.")

    saved = training.tensors.get(RANDOM, {})
    fitting = {
        name: saved[name]
        for name, state in randomness.generators(where).items()
        if name in saved
        and (saved[name].shape, saved[name].dtype) == ((call.team.size, len(state)), dtypes.from_torch(state.dtype))
    }
    randomness.restore(_own_rows(call, fitting), where)
    if not fitting:
        why = "the number of ranks has changed" if saved else "the checkpoint has none"
        report.notes.append(f"The random state was not restored: {why}.")


def _restore_buffers(call: Call, batch: list[tuple[str, LiveTensor, Source, bool]], left_out: Container[str]) -> None:
    moves, read = [], []
    for name, tensor, source, has_own in batch:
        first, holders = _new_row(source), _holders(tensor)
        own = _new_row(source) if has_own else first
        run = Run(0, first.numel())
        piece = Piece(Placement(holders), run if call.team.rank in holders else Run(0, 0), first)
        moves.append(Move(name, source, Memory(source.shape, [piece]), run))
        moves += [Move(name, source, _rows(call, holders, own.shape, own), source.whole)] if has_own else []
        read += [(name, first, own)] if call.team.rank in holders else []
    derived.carry_out(call.mover, moves, call.mover.move)
    call.mover.synchronize()
    for name, first, own in read:
        key = name.rpartition(".")[2]
        buffer = call.model.modules[name.removesuffix(key)].get_buffer(key)  # A load hook may have replaced it.
        # A buffer that was edited in the weights' file is no longer rank 0's, and then it wins.
        if buffer.shape == own.shape and (name in left_out or same_values(buffer.cpu(), first.to(buffer.dtype))):
            buffer.detach().copy_(own)


def _buffers(call: Call) -> list[LiveTensor]:
    return [t for t in call.model.tensors if not t.is_parameter and t.sole_shard and math.prod(t.shape)]


def _holders(buffer: LiveTensor) -> Ranks:
    return buffer.shards[0].weight.placement.ranks


def _rows(call: Call, ranks: Ranks, shape: tuple[int, ...], own: torch.Tensor) -> Memory:
    """The tensor that has a row of this shape for each of `ranks`."""
    placement, numel = Placement(ranks, math.prod(shape)), len(ranks) * math.prod(shape)
    return Memory((len(ranks), *shape), [Piece(placement, placement.held_by(call.team.rank, Run(0, numel)), own)])


def _new_row(source: Source) -> torch.Tensor:
    return torch.empty(source.shape[1:], dtype=dtypes.to_torch(source.dtype), device=device.CPU)


def _own_rows(call: Call, sources: Mapping[str, Source]) -> dict[str, torch.Tensor]:
    own = {name: _new_row(source) for name, source in sources.items()}
    targets = {name: _rows(call, call.team.ranks, row.shape, row) for name, row in own.items()}
    call.mover.move([Move(name, source, targets[name], source.whole) for name, source in sources.items()])
    return own


def _encoded(name: str, value: Any) -> bytes:
    try:
        return rows.encode(plain.freeze(value, as_stored))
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
