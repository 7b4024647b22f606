"""Give a new engine's masters the bits that `from_pretrained` had nowhere to put.

An element is taken from the checkpoint only if it rounds to what the model holds now. So forward sees no change, and
whatever was done to the model since it was loaded stays done. Each rank reads its own runs, within the staging budget.
"""

from __future__ import annotations

import glob
import warnings
from functools import partial
from typing import Any

import torch

from zeroload.core import dtypes
from zeroload.core.errors import CheckpointError, MismatchError, UnsupportedError
from zeroload.core.runs import Run
from zeroload.hf.pretrained import FILES, open_shards, version_of
from zeroload.models.tensors import Shard
from zeroload.models.transformers import adapters
from zeroload.ops.call import collective
from zeroload.ops.fallback import TIMEOUT_SECONDS
from zeroload.ops.matching import match
from zeroload.ops.sources.state import LoadOptions, SourceState
from zeroload.transfer.buffers import Buffer, Piece
from zeroload.transfer.tensors import Move, Region, Sink


def make_exact(engine: Any) -> None:
    """Collective. Do so for every pretrained model in the engine, once."""
    for module in engine.module.modules():
        if (files := vars(module).pop(FILES, None)) is not None:
            try:
                _from_files(module, engine, files)
            except (CheckpointError, MismatchError, UnsupportedError) as error:
                warnings.warn(f"The masters start from rounded weights. {error}", stacklevel=2)


def _from_files(module: Any, engine: Any, files: dict[str, object]) -> None:
    with collective("train", module, engine, "auto", None, TIMEOUT_SECONDS, False) as call:
        if not any(map(_finer_master, (shard for tensor in call.model.tensors for shard in tensor.shards))):
            return
        if changed := call.group.union("checking the files", (f for f, old in files.items() if version_of(f) != old)):
            raise CheckpointError(f"{min(changed)} has changed since from_pretrained read it.")
        unchanged = LoadOptions(exclude=[*map(glob.escape, adapters.changed_base(call.model))] or None)
        incoming = SourceState(call, [open_shards(call, list(files))], unchanged)
        for batch in incoming.batches():
            moves = []
            for name, source, tensor, run in match(batch.wanted, batch.values, "resize").pairs:
                if any(map(_finer_master, tensor.shards)) and dtypes.rounds(source.dtype, tensor.dtype):
                    target = tensor.target(_finer_master).mapped(partial(_refining, dtypes.to_torch(tensor.dtype)))
                    moves.append(Move(name, source, target, run))
            call.executor.move(moves)


def _finer_master(shard: Shard) -> list[Piece]:
    return [piece for piece in shard.pieces if piece.memory.dtype != shard.weight.memory.dtype]


def _refining(rounded: torch.dtype, region: Region) -> Region:
    assert isinstance(region.data, Buffer)
    master = region.data.pieces[0]

    def refine(run: Run, data: memoryview) -> None:
        held = master.read(run)
        exact = torch.frombuffer(data, dtype=held.dtype).to(held.device)
        master.write(run, torch.where(exact.to(rounded) == held.to(rounded), exact, held))

    return region._replace(data=Sink(region.data.dtype, refine))
