"""`from_pretrained` of a folder that only some hosts have.

transformers looks for the files on every rank. So a rank that lacks the folder gets a stand-in for it, with the configs
and the index, and with empty files in place of the weights. Those come from the other ranks.
"""

from __future__ import annotations

import fnmatch
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from zeroload.core.errors import UnsupportedError
from zeroload.formats.folder import WEIGHTS_SUFFIXES
from zeroload.ops.fallback import TIMEOUT_SECONDS
from zeroload.ranks.group import RankGroup, name_ranks

_READ = ("*config*.json", "*.index*.json", "*.py")
_lacking: ContextVar[str] = ContextVar("lacking", default="")
"""In words, the ranks that lack the folder, if any do."""
_stand_in: ContextVar[str | None] = ContextVar("stand_in", default=None)


@contextmanager
def visible(name: Any, options: dict[str, Any]) -> Iterator[Any]:
    """Collective. Gives what this rank is to pass as the folder, and adjusts the `options` to that."""
    if not dist.is_initialized():  # `zero.Init` is about to.
        import deepspeed

        deepspeed.init_distributed()
    group, inside = RankGroup("from_pretrained", None, TIMEOUT_SECONDS), options.get("subfolder") or ""
    with group.assembled():
        has_it = name is not None and os.path.isdir(name) and bool(os.listdir(name))  # It may be a bare mount point.
        without = group.rendezvous(
            "finding the folder", has_it, lambda has: [r for r, one in enumerate(has) if not one]
        )
        first = next((rank for rank in group.ranks if rank not in without), None)
        files = None
        if without and first is not None:
            files = group.share(
                "reading the configs", _outline(Path(name, inside)) if group.rank == first else None, first
            )
    if files is None:
        yield name
        return
    if (options.get("dtype") or options.get("torch_dtype")) in (None, "auto"):
        options["dtype"] = torch.float32  # Else it would look into the weights. DeepSpeed's precision wins anyway.
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, Path(name).name or "model")  # A model's own code is imported under that name.
        (folder / inside).mkdir(parents=True)
        for file, data in files.items():
            (folder / inside / file).write_bytes(data)
        before = _lacking.set(f"{name_ranks(without)} can't see {name}"), _stand_in.set(temporary)
        try:
            yield name if has_it else str(folder)
        finally:
            _lacking.reset(before[0])
            _stand_in.reset(before[1])


def _outline(folder: Path) -> dict[str, bytes]:
    paths = [path for path in folder.iterdir() if path.is_file()]
    read = {path.name: path.read_bytes() for path in paths if any(fnmatch.fnmatch(path.name, one) for one in _READ)}
    return read | {path.name: b"" for path in paths if path.name.endswith(WEIGHTS_SUFFIXES)}


def real(files: list[Any]) -> list[Any]:
    stand_in = _stand_in.get()
    return [file for file in files if not (stand_in and Path(file).is_relative_to(stand_in))]


def require_everywhere(why: object) -> None:
    """Before transformers' own code reads the weights."""
    if lacking := _lacking.get():
        raise UnsupportedError(f"{why} So transformers must load it, and {lacking}. Copy it to every host.")


def rename(model: Any, stand_in: str, name: str) -> None:
    """An adapter's config and a model card will say where the model came from."""
    for module in model.modules():
        for owner, key in ((module, "name_or_path"), (getattr(module, "config", None), "_name_or_path")):
            if getattr(owner, key, None) == stand_in:
                setattr(owner, key, name)
