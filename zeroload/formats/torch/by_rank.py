"""Folders in which each rank has saved its blocks of the tensors, with no file that lists them all.

verl saves each rank's state dict of DTensors with `torch.save`. `HuggingFaceStorageWriter(save_distributed=True)`
writes safetensors files, whose metadata says where each block starts.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from zeroload.core import limits, meshes
from zeroload.core.catalog import Catalog, Facts, Location, StoredTensor
from zeroload.core.errors import CheckpointError, UnsupportedError, shorten
from zeroload.core.meshes import Cut
from zeroload.formats import nested, safetensors_file
from zeroload.formats.base import FolderFormat, parse_json
from zeroload.formats.torch import torch_file
from zeroload.formats.torch.torch_file import RankPart
from zeroload.formats.unpickling import Opaque
from zeroload.formats.views import Assembled, Block, Shape, tiles
from zeroload.storage import fs
from zeroload.storage.base import SourceError

_VERL = re.compile(r"model_world_size_(\d{1,7})_rank_(\d{1,7})\.pt")
_WRITERS = re.compile(r"shard-(\d{1,7})-model-\d+-of-\d+\.safetensors")
_ONE_FOLDER = "If each host saved to its own disk, copy all the files into one folder."


def _recognises(names: Collection[str]) -> bool:
    return any(_VERL.fullmatch(name) or _WRITERS.fullmatch(name) for name in names)


def _read(files: fs.Files, folder: Location, names: set[str], key: str | None) -> Catalog:
    if key is not None:
        raise SourceError(f"{folder} holds one state dict, in a file for each rank. Leave key={key!r} out.")
    if sizes := {int(match[1]) for match in map(_VERL.fullmatch, names) if match}:
        return _read_verl(files, folder, names, sizes)
    return _read_writers(files, folder, sorted(filter(_WRITERS.fullmatch, names)))


def _read_verl(files: fs.Files, folder: Location, names: set[str], sizes: set[int]) -> Catalog:
    if len(sizes) > 1:
        raise CheckpointError(f"{folder} mixes saves by {shorten(sorted(sizes), ' and ')} ranks. Remove the older one.")
    (size,) = sizes
    wanted = [f"model_world_size_{size}_rank_{rank}.pt" for rank in range(min(size, len(names) + 1))]
    if missing := [name for name in wanted if name not in names]:
        raise CheckpointError(f"{folder} lacks {shorten(missing)}. {_ONE_FOLDER}")
    parts = _each(files, folder, wanted, torch_file.parse)
    trees = [part.tree for part in parts]
    if not trees or not all(isinstance(tree, dict) and tree.keys() == trees[0].keys() for tree in trees):
        raise CheckpointError(f"The files of {folder} don't hold state dicts with the same names. Copy them again.")
    whole = {
        name: _joined(folder, str(name), [tree[name] for tree in trees]) if type(first) is RankPart else first
        for name, first in trees[0].items()
    }
    catalog = nested.flatten(str(folder), whole, torch_file.as_stored)
    catalog.facts, catalog.checks = Facts("DTensors", shards=size), [one for part in parts for one in part.checks]
    catalog.config_dirs = [folder / "huggingface" if "huggingface" in names else folder]
    return catalog


def _joined(folder: Location, name: str, parts: list[Any]) -> StoredTensor:
    """The files' coordinates show how large the mesh is, which each release of torch pickles in its own way."""
    try:
        specs = [_attributes(part.spec) for part in parts]
        places = [[*_attributes(spec["mesh"])["_coordinate_on_dim"]] for spec in specs]
        sizes, blocks = [max(along) + 1 for along in zip(*places, strict=True)], []
        for part, spec, place in zip(parts, specs, places, strict=True):
            cuts = [_cut(axis, how, sizes[axis], place[axis]) for axis, how in enumerate(spec["placements"])]
            block = meshes.block_of(part.shape, meshes.in_order([cut for cut in cuts if cut]))  # type: ignore[arg-type]
            if part.values.shape != tuple(run.length for run in block) or part.shape != parts[0].shape:
                raise ValueError
            blocks.append(Block(tuple(run.offset for run in block), part.values.shape, part.values))
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError):
        raise UnsupportedError(
            f"zeroload can't tell how {name} is spread over the files of {folder}. If they are all of one save, load "
            "them on as many ranks, and save with zeroload.save."
        ) from None
    return _assembled(folder, name, parts[0].shape, blocks)


def _attributes(value: Opaque) -> Any:
    return value.state[1] if type(value.state) is tuple else value.state


def _cut(axis: int, how: Opaque, size: int, index: int) -> Cut | None:
    kind = how.pickled_class.rpartition(".")[2]
    if kind == "Replicate":
        return None
    state = how.state if isinstance(how.state, dict) else {"dim": how.state}
    if kind not in ("Shard", "_StridedShard"):
        raise ValueError
    if type(state["dim"]) is tuple:
        state = dict(zip(("dim", "split_factor"), state["dim"], strict=False))
    return Cut(axis, state["dim"], size, index, state.get("split_factor", 1))


def _read_writers(files: fs.Files, folder: Location, names: list[str]) -> Catalog:
    catalog = Catalog(str(folder), facts=Facts("torch.distributed.checkpoint (safetensors)", shards=len(names)))
    blocks: dict[str, list[Block]] = {}
    for part in _each(files, folder, names, safetensors_file.read):
        catalog.unreadable |= part.unreadable
        for name, origin in origins_in(part).items():
            blocks.setdefault(name, []).append(Block(origin, part.tensors[name].shape, part.tensors[name]))
    for name, some in blocks.items():
        ends = ([*map(sum, zip(one.origin, one.sizes, strict=True))] for one in some)
        catalog.tensors[name] = _assembled(folder, name, tuple(map(max, zip(*ends, strict=False))), some)
    catalog.notes.append(
        f"The files of {folder} don't say how many ranks saved, so be sure that the last one's are there."
    )
    catalog.config_dirs = [folder]
    return catalog


def origins_in(part: Catalog) -> dict[str, Shape]:
    """Where each tensor of a safetensors file that torch.distributed.checkpoint wrote starts in the whole."""
    try:
        stated = parse_json(part.metadata["DCP_SHARDING_INFO"].encode())
        origins = {name: tuple(stated[name]["saved_offsets"]) for name in part.tensors}
        if all(limits.is_shape(one) and len(one) == len(part.tensors[name].shape) for name, one in origins.items()):
            return origins
    except (LookupError, TypeError, ValueError):
        pass
    raise CheckpointError(f"{part.label} doesn't say where its blocks of the tensors belong. Copy or save it again.")


def _each(files: fs.Files, folder: Location, names: list[str], parse: Callable[[Any], Any]) -> list[Any]:
    opened = [files.add(file) for file in fs.for_each(folder, lambda name: fs.open(folder / name), names)]
    return [*fs.for_each(folder, parse, opened)]


def _assembled(folder: Location, name: str, shape: Shape, blocks: Iterable[Block]) -> StoredTensor:
    """Of replicas, the first counts."""
    distinct = {(one.origin, one.sizes): one for one in reversed([*blocks])}
    dtypes = {one.tensor.dtype for one in distinct.values()}
    if len(dtypes) > 1 or not tiles(shape, [*distinct]):
        raise CheckpointError(
            f"The blocks of {name} in {folder} leave gaps in it, or don't fit together. {_ONE_FOLDER}"
        )
    return Assembled(shape, dtypes.pop(), distinct.values())


FORMAT = FolderFormat(_recognises, _read)
