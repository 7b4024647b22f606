"""Buffers and extra state that differ between the model files of a DeepSpeed checkpoint. Stage 3 has one a rank."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from zeroload.core.catalog import BytesTensor, StoredTensor
from zeroload.core.errors import UnsupportedError
from zeroload.core.names import unwrapped
from zeroload.formats import plain, rows
from zeroload.formats.deepspeed import states
from zeroload.formats.deepspeed.flat import Group, Part, Place
from zeroload.formats.nested import is_extra_state
from zeroload.formats.torch import torch_file

if TYPE_CHECKING:
    from zeroload.formats.deepspeed.checkpoint import ZeroCheckpoint

# Parsing thousands of files takes a minute. What is equal in this many, spread over all, is taken for equal in all.
_FILES_COMPARED = 16


def by_rank(checkpoint: ZeroCheckpoint) -> dict[str, StoredTensor]:
    shards, tree = checkpoint.shards, checkpoint.model.tree
    listed = tree.get("buffer_names")
    buffers = {unwrapped(name) for name in listed if type(name) is str} if type(listed) is list else set()
    module = shards[0].module
    names = [
        name for name in (*module.tensors, *module.extra_state) if is_extra_state(name) or unwrapped(name) in buffers
    ]
    # In the order of the ranks, among which the shard changes fastest.
    of_shards = ([path for _, path in sorted(shard.files.models.items())] for shard in shards)
    paths = [path for row in zip(*of_shards, strict=False) for path in row]
    if not names or tree["module"] is None or not 1 < len(paths) == tree["dp_world_size"] * len(shards):
        return {}

    @functools.cache
    def held(rank: int) -> dict[str, Any]:
        # Anew, since a shard keeps only its first file's module.
        file = shards[0]._open_raw(paths[rank])
        state = states.lookup(states.parse(file).tree, "module")
        try:
            return {name: _value(name, state[name]) for name in names if name in tree["module"]}
        except (LookupError, TypeError):
            raise states.malformed(file, "its buffers are not those of the first rank") from None
        except plain.NotPlain as error:
            raise UnsupportedError(f"The extra state in {file.path} can't be restored: it {error}.") from None

    compared = {at * (len(paths) - 1) // (_FILES_COMPARED - 1) for at in range(_FILES_COMPARED)}
    found: dict[str, StoredTensor] = {}
    for name, first in held(0).items():
        if len({_sign(held(rank)[name]) for rank in compared}) == 1:
            continue
        values = [held(rank)[name] for rank in range(len(paths))]
        if type(first) is bytes:
            width = max(map(len, values))
            found[name] = BytesTensor((len(paths), width), "uint8", b"".join(row.ljust(width) for row in values))
        elif len({(value.shape, value.dtype) for value in values}) == 1:
            joined = Group([Part(rank, value) for rank, value in enumerate(values)])
            found[name] = joined.tensor(Place(0, 0, (len(paths), *first.shape)))
        else:
            raise UnsupportedError(
                f"The buffer {name} has different shapes in the model files beside {paths[0]}. Use DeepSpeed's "
                "load_checkpoint, or zeroload.load for the weights alone."
            )
    return found


def _value(name: str, value: object) -> StoredTensor | bytes:
    if is_extra_state(name):
        return rows.encode(plain.freeze(value, torch_file.as_stored))
    if not isinstance(value, StoredTensor):
        raise TypeError("not a tensor")
    return value


def _sign(value: StoredTensor | bytes) -> object:
    return value if isinstance(value, bytes) else rows.checksum(value)
