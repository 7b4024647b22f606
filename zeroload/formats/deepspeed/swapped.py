"""An optimizer on NVMe: the flat groups that were on the disk when it was saved.

Each is an empty tensor in its rank's file, labelled with the name of a swap file that was copied beside it. That
holds the raw elements, and padding.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from zeroload.core.dtypes import ITEMSIZE
from zeroload.core.errors import CheckpointError
from zeroload.formats.deepspeed import files, states
from zeroload.formats.deepspeed.flat import Shapes
from zeroload.formats.torch.torch_file import Labelled
from zeroload.formats.views import Storage, View
from zeroload.storage.folder import stays_inside
from zeroload.storage.local import File, exists

# A file is padded to 1 KiB for each thread that writes it.
_PADDING_BYTES = 256 << 10


class SwapFiles:
    def __init__(self, folder: Path, open: Callable[[Path], File], shapes: Sequence[Shapes], ranks: int) -> None:
        """`shapes` lists the parameters of each flat group."""
        self._folder, self._open = folder, open
        self._numels = [sum(-(-math.prod(shape) // ranks) for shape in group.values()) for group in shapes]

    def filled(self, rank: int, saved: File, groups: list[Any]) -> list[Any]:
        """`groups`, with each that was swapped out read from its file."""
        if len(groups) != len(self._numels):
            raise states.malformed(saved, "it doesn't have one flat group for each list of parameters")
        return [
            self._read(rank, saved, group, numel) if isinstance(group, Labelled) and numel else group
            for group, numel in zip(groups, self._numels, strict=True)
        ]

    def _read(self, rank: int, saved: File, empty: Labelled, numel: int) -> View:
        name = f"{files.SWAP_FOLDER}/rank{rank:02}/{empty.label}.tensor.swp"
        if not stays_inside(name):
            raise states.malformed(saved, f"{name!r} can't be the name of a file beside it")
        if not exists(self._folder / name):
            advice = " Releases that keep no folder there for each rank let the ranks overwrite each other's files."
            raise files.missing(self._folder, [name], advice)
        file, nbytes = self._open(self._folder / name), numel * ITEMSIZE[empty.dtype]
        if not nbytes <= file.size <= nbytes + _PADDING_BYTES:
            raise CheckpointError(
                f"{file.path} has {file.size:,} bytes, and should hold {numel:,} {empty.dtype} values. It is truncated "
                "or from another run: copy it again, or use another tag."
            )
        return View(Storage(file, 0, nbytes), (numel,), empty.dtype)
