"""AutoTP: whole tensors from each rank's shards, by the record of the split in the model file.

Releases after 0.19.5 record each shard's blocks. From 0.18.9 until then they list only which parameters are
replicated, split by rows, or fused, and the rest are split by columns. A tensor that is said to be on every rank must
look it, which also shows a shard from another run.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from zeroload.core import limits
from zeroload.core.catalog import Catalog, StoredTensor
from zeroload.core.errors import CheckpointError, UnsupportedError
from zeroload.formats import rounding, views
from zeroload.formats.deepspeed import joining, states
from zeroload.formats.deepspeed.joining import Recipe, Recipes, Tile
from zeroload.formats.deepspeed.states import lookup
from zeroload.formats.torch.torch_file import TorchFile
from zeroload.formats.views import Shape, is_row_major, span

_REPLICATED, _ROWS = "tp_replicated_parameter_patterns", "parameter_with_row_parallelism_patterns"
# AutoTP interleaves layers with these names in a way of their model's own, and the older record calls that a plain
# split.
_INTERLEAVED = re.compile(r"qkv_proj|query_key_value|Wqkv|W_pack|c_attn|gate_up_proj|dense_h_to_4h")


class MapPiece(NamedTuple):
    """A block of a parameter in DeepSpeed's affine map: where it lies in the whole, and in a rank's shard."""

    shape: Shape
    offset: int
    strides: Shape
    own_offset: int
    own_strides: Shape
    is_scaled: bool


def map_piece(record: Any) -> MapPiece | None:
    """From a checkpoint or a live parameter. None if it is not sound."""
    match record:
        case {"shape": shape, "source": [offset, [*strides]], "dest": [own_offset, [*own_strides]]}:
            if limits.is_shape(shape) and all(map(limits.is_count, (offset, own_offset, *strides, *own_strides))):
                is_scaled = record.get("scale") not in (None, 1)
                return MapPiece(tuple(shape), offset, tuple(strides), own_offset, tuple(own_strides), is_scaled)
    return None


def require_record(model: TorchFile) -> None:
    # Megatron has a record of the same name, with other keys, which leaves some of its splits out.
    record, config = _record(model), model.tree.get("ds_config")
    is_autotp = "affine_map" in record or not isinstance(config, dict) or config.get("tensor_parallel")
    if not is_autotp or not {_REPLICATED, _ROWS, "parameter_with_sub_params"} <= record.keys():
        layout = "a tensor-parallel run that did not record its split (Megatron, or AutoTP before 0.18.9)"
        raise states.unsupported(model.file.path.parent, layout)


def plan(model: TorchFile, shards: Sequence[Catalog]) -> Recipes:
    result = joining.as_they_are(shards[0])
    record = _AffineMap(model) if "affine_map" in _record(model) else _Lists(model)
    for names in shards[0].ties().values():
        held = [shard.tensors[names[0]] for shard in shards if names[0] in shard.tensors]
        if len(held) < len(shards):
            raise _mixed(model, f"only some ranks have {names[0]}")
        recipe = record.recipe(names, held)
        if recipe is None:
            recipe = joining.whole(0, names[0])
            if not all(rounding.are_close(held[0], other) for other in held[1:]):
                raise _mixed(model, f"{names[0]} should be the same on every rank, and is not")
        result |= dict.fromkeys(names, recipe)
    return result


class _AffineMap:
    def __init__(self, model: TorchFile) -> None:
        self._model = model
        self._rows = set(_texts(_record(model).get(_ROWS)))
        self._maps = lookup(_record(model), "affine_map", "params")
        if lookup(_record(model), "affine_map", "version") != 1:
            raise states.unsupported(model.file.path.parent, "AutoTP with a newer record of its split")

    def recipe(self, names: Sequence[str], held: Sequence[StoredTensor]) -> Recipe | None:
        """None for a tensor that every rank has whole."""
        name = names[0]
        if any(lookup(_record(self._model), "autotp_unsupported_parameter_patterns", _pattern(n)) for n in names):
            raise _unknown(self._model, name)
        entry = next(filter(None, (lookup(self._maps, _pattern(name)) for name in names)), None)
        if entry is None:  # A sliced embedding is only listed.
            is_sliced = name.endswith("weight") and len(held[0].shape) == 2 and _pattern(name) in self._rows
            return _Lists(self._model).recipe(names, held) if is_sliced else None
        grid, pieces = self._shape(lookup(entry, "logical_shape")), []
        if math.prod(grid) == held[0].numel and all(tensor.shape == held[0].shape for tensor in held):
            if lookup(entry, "ranks", 0, "pieces", 0, "scale") not in (None, 1):
                raise _unknown(self._model, name)
            return None
        for rank, tensor in enumerate(held):
            listed = lookup(entry, "ranks", rank, "pieces")
            stated = self._shape(lookup(entry, "ranks", rank, "shard_shape"))
            # A fused weight may be recorded with more dimensions than it has.
            is_folded = len(stated) > len(tensor.shape) and math.prod(stated) == tensor.numel
            if not isinstance(listed, list) or not (stated == tensor.shape or is_folded):
                raise _unknown(self._model, name)
            for one in listed:
                holders = self._shape(lookup(one, "locations"), is_shape=False)
                piece = self._piece(rank, name, one, grid, tensor)
                if rank == min(holders, default=rank) and all(piece.sizes):
                    pieces.append(piece)
        if not pieces or not views.tiles(grid, [(piece.origin, piece.sizes) for piece in pieces]):
            raise _unknown(self._model, name)
        kept = len(held[0].shape) - 1
        folded = (math.prod(grid[: len(grid) - kept]), *grid[len(grid) - kept :])
        return Recipe(tuple(pieces), grid, folded)

    def _piece(self, rank: int, name: str, saved: object, grid: Shape, tensor: StoredTensor) -> Tile:
        if not (piece := map_piece(saved)):
            raise self._unsound()
        sizes, start, outer, offset, inner, is_scaled = piece
        if not all(sizes):
            return Tile(rank, name, sizes=sizes)
        is_plain = not is_scaled and outer == views.row_major(grid) and all(outer) and len(inner) == len(sizes)
        if not is_plain or offset + span(sizes, inner) > tensor.numel:
            raise _unknown(self._model, name)
        origin = []
        for stride in outer:
            index, start = divmod(start, stride)
            origin.append(index)
        return Tile(rank, name, tuple(origin), sizes, offset, None if is_row_major(sizes, inner) else inner)

    def _shape(self, value: Any, is_shape: bool = True) -> Shape:
        if not (limits.is_shape(value) if is_shape else type(value) is list and all(map(limits.is_count, value))):
            raise self._unsound()
        return tuple(value)

    def _unsound(self) -> CheckpointError:
        return states.malformed(self._model.file, "its record of the tensor-parallel split is not sound")


class _Lists:
    def __init__(self, model: TorchFile) -> None:
        record, self._model = _record(model), model
        self._replicated = {*_texts(record[_REPLICATED]), *map(_pattern, _texts(model.tree.get("buffer_names")))}
        self._rows = set(_texts(record.get(_ROWS)))
        listed = record.get("parameter_with_sub_params")
        entries = listed if isinstance(listed, list) else []
        self._fused = {pattern: entry for entry in entries for pattern in _texts(lookup(entry, "patterns"))}

    def recipe(self, names: Sequence[str], held: Sequence[StoredTensor]) -> Recipe | None:
        """None for a tensor that every rank has whole."""
        name, patterns = names[0], set(map(_pattern, names))
        if "lf_gate" in name:  # The mark of Yuan, whose attention heads are dealt out of order.
            raise _unknown(self._model, name)
        if patterns & self._replicated or not name.endswith(("weight", "bias")):
            return None
        # A fused layer's bias is split like its weight.
        fused = self._fused.get(_pattern(re.sub(r"bias$", "weight", name)))
        axis = lookup(fused, "partition_dim") if fused else int(bool(patterns & self._rows))
        if (not fused and _INTERLEAVED.search(name)) or type(axis) is not int or not 0 <= axis < len(held[0].shape):
            raise _unknown(self._model, name)
        if len({(*t.shape[:axis], *t.shape[axis + 1 :], len(t.shape)) for t in held}) > 1:
            raise _mixed(self._model, f"the shards of {name} don't fit together")
        widths = [[tensor.shape[axis] for tensor in held]]
        if fused:
            widths = [[width] * len(held) for width in self._sections(name, fused, axis, widths[0])]
        pieces, grid, taken = [], list(held[0].shape), [0] * len(held)
        grid[axis] = 0
        for rank, width in itertools.chain.from_iterable(map(enumerate, widths)):
            shape, strides = held[rank].shape, views.row_major(held[rank].shape)
            origin = tuple(grid[axis] if other == axis else 0 for other in range(len(shape)))
            sizes = (*shape[:axis], width, *shape[axis + 1 :])
            pieces.append(Tile(rank, name, origin, sizes, taken[rank] * strides[axis], strides))
            grid[axis] += width
            taken[rank] += width
        return Recipe(tuple(pieces), tuple(grid))

    def _sections(self, name: str, fused: object, axis: int, widths: list[int]) -> list[int]:
        """How much of a shard each of the fused layers takes. The record has their sizes, or their number."""
        shape, ranks = lookup(fused, "shape"), len(widths)
        stated = lookup(shape, axis) if type(shape) is list and len(shape) == 2 else None
        sections = []
        if type(stated) is int and -1 <= stated <= widths[0] and stated:
            sections = [widths[0] // abs(stated)] * abs(stated)
        elif limits.is_shape(stated) and not any(size % ranks for size in stated):
            sections = [size // ranks for size in stated]
        if not sections or set(widths) != {sum(sections)}:
            raise _unknown(self._model, name)
        return sections


def _record(model: TorchFile) -> dict[str, Any]:
    record = model.tree.get("universal_checkpoint_info")
    return record if isinstance(record, dict) else {}


def _pattern(name: str) -> str:
    """The record's patterns each spell out one name, so none has to be run."""
    return f"^{re.escape(name)}$"


def _texts(value: object) -> list[str]:
    return [item for item in value if type(item) is str] if isinstance(value, list) else []


def _unknown(model: TorchFile, name: str) -> UnsupportedError:
    return states.unsupported(
        model.file.path.parent, f"a tensor-parallel run with no true record of how {name} is split"
    )


def _mixed(model: TorchFile, cause: str) -> CheckpointError:
    return CheckpointError(
        f"The tensor-parallel shards in {model.file.path.parent} don't belong together: {cause}. Some files are from "
        "another run, or the split was not recorded. Use another tag, or export the weights from the job."
    )
