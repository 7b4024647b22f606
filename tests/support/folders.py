"""Looking at what saves leave in a folder, and killing one without a process of its own."""

import itertools
import json
import os
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from zeroload.storage import drafts

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version-1"
RESUMABLE = VERSION_1 / "tagged" / "step2"
_CHANGES = ("mkdir", "ftruncate", "fsync", "link", "rename", "replace", "unlink", "rmdir")


class Killed(BaseException):
    pass


def catalog_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tags_in(run):
    return {path.name for path in run.iterdir() if path.is_dir()}


def save_shards(state, folder):
    folder.mkdir()
    names = {name: f"part{at % 3}.safetensors" for at, name in enumerate(state)}
    for shard in set(names.values()):
        save_file({name: state[name].clone() for name in state if names[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": names}))


def in_shards(folder):
    paths = [path for path in Path(folder).glob("*model*") if path.suffix in (".safetensors", ".bin")]
    shards = [load_file(path) if path.suffix == ".safetensors" else torch.load(path) for path in paths]
    return {name: value for shard in shards for name, value in shard.items()}


def killed_before(moment, save):
    """From that operation on, none takes effect, so nothing is cleaned up. Returns whether the save got so far."""
    calls, dead = itertools.count(), threading.Event()

    def watched(real):
        def operation(*arguments, **options):
            if dead.is_set() or next(calls) == moment:
                dead.set()
                raise Killed
            return real(*arguments, **options)

        return operation

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drafts, "in_use", set())
        for name in _CHANGES:
            patch.setattr(os, name, watched(getattr(os, name)))
        try:
            save()
        except Killed:
            return True
    return False
