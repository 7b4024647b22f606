"""`zeroload doctor`: what a bug report needs to say about a job and its disk."""

from __future__ import annotations

import os
import platform
import socket
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from zeroload.core.reports import format_bytes
from zeroload.ops.launch import init_distributed
from zeroload.ranks.group import RankGroup, name_ranks, ranks_by_value
from zeroload.storage import positioned

_PACKAGES = ("zeroload", "torch", "deepspeed", "transformers", "accelerate", "peft", "trl", "lightning")
# For each rank. Enough to get past a disk's own cache, and over in a second or two.
_BLOCK_BYTES, _BLOCKS = 4 << 20, 32
_TIMEOUT_SECONDS = 600


def examine(folder: Path | None) -> list[str]:
    """Collective. The report's lines on rank 0, and none elsewhere."""
    import deepspeed
    import torch.distributed as dist

    init_distributed()
    group, accelerator = RankGroup("doctor", None, _TIMEOUT_SECONDS), deepspeed.get_accelerator()
    installed = {one.name.lower(): one.version for one in metadata.distributions() if one.name}
    versions = [f"{name} {installed[name]}" for name in _PACKAGES if name in installed]
    facts = {
        "versions": ", ".join([f"Python {platform.python_version()}", *versions]),
        "host": socket.gethostname(),
        "device": _device(accelerator.device_name(), accelerator.current_device_name()),
    }
    with group.assembled():
        lines = [f"ranks: {group.size}, over {dist.get_backend()}"]
        for what, value in facts.items():
            groups = group.rendezvous(f"comparing each {what}", value, ranks_by_value)
            lines += [f"{what}: {one} ({name_ranks(ranks)})" for one, ranks in groups.items()]
        if folder and False in (found := group.rendezvous("finding the folder", folder.is_dir(), ranks_by_value)):
            lines.append(f"folder: {folder} is not there on {name_ranks(found[False])}")
        elif folder:
            lines += _try_folder(group, folder)
    dist.destroy_process_group()
    return lines if group.rank == 0 else []


def _device(kind: str, name: str) -> str:
    import torch

    return f"{name}, {torch.cuda.get_device_name()}" if kind == "cuda" else kind


def _try_folder(group: RankGroup, folder: Path) -> list[str]:
    """Each rank writes a file of its own, reads it back past the cache, and removes it."""
    prefix = f".zeroload-doctor-{group.share('naming the files', os.urandom(8).hex())}-"
    path, block = folder / f"{prefix}{group.rank}", os.urandom(_BLOCK_BYTES)

    def rate(step: str, work: Callable[[int], object], then: Callable[[], object] = lambda: None) -> str:
        group.rendezvous(f"starting to {step}")
        started = time.perf_counter()
        for index in range(_BLOCKS):
            work(index * _BLOCK_BYTES)
            group.heartbeat()
        then()
        seconds = group.rendezvous(f"timing the {step}", time.perf_counter() - started, max)
        return f"{step}: {format_bytes(round(group.size * _BLOCKS * _BLOCK_BYTES / seconds))}/s, all ranks together"

    with group.together(), open(path, "xb+") as file:
        try:
            descriptor, into = file.fileno(), memoryview(bytearray(_BLOCK_BYTES))
            rates = [rate("write", lambda at: positioned.write_at(descriptor, at, block), lambda: os.fsync(descriptor))]
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            rates.append(rate("read", lambda at: positioned.read_at(descriptor, at, into)))
            sees = group.rendezvous("looking for rank 0's file", (folder / f"{prefix}0").exists(), ranks_by_value)
        finally:
            path.unlink()
    shared = (
        f"not shared: {name_ranks(sees[False])} can't see rank 0's files" if False in sees else "shared by all ranks"
    )
    return [f"folder: {folder} is {shared}", *rates]
