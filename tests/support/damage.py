"""What disks and copies do to files."""

import json
import os
from pathlib import Path

import torch


def position_of(path, name):
    """Of a tensor's first byte, found without zeroload."""
    if Path(path).suffix != ".safetensors":
        return torch.load(path, map_location="meta")[name].untyped_storage()._checkpoint_offset
    data = Path(path).read_bytes()
    length = int.from_bytes(data[:8], "little")
    return 8 + length + json.loads(data[8 : 8 + length])[name]["data_offsets"][0]


def rewrite(path, data):
    """As a disk does it, which leaves the file's time as it was."""
    before = os.stat(path)
    Path(path).write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip(path, name=None, offset=0):
    """One bit of a tensor, or of the file's last byte but three. Doing it again mends it."""
    data = bytearray(Path(path).read_bytes())
    data[position_of(path, name) + offset if name else -4] ^= 1
    rewrite(path, data)


def state_file(tag, role="optimizer.exp_avg"):
    return next(Path(tag).glob(f"training-state-*/{role}[.-]*safetensors"))


def _flipped(data, rng, _):
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return data


def _zeroed(data, rng, _):
    size = rng.choice((16, 128, 512, 4096))
    start = rng.randrange(0, len(data), size)
    data[start : start + size] = bytes(len(data[start : start + size]))
    return data


def _swapped(data, rng, _):
    size = min(rng.choice((16, 128, 512)), len(data) // 2)
    a, b = (slice(at * size, (at + 1) * size) for at in rng.sample(range(len(data) // size), 2))
    data[a], data[b] = data[b], data[a]
    return data


FAULTS = {
    "a flipped bit": _flipped,
    "a zeroed block": _zeroed,
    "a cut": lambda data, rng, _: data[: rng.randrange(len(data))],
    "two blocks swapped": _swapped,
    "a file from another save": lambda data, rng, other: other,
}
"""Each takes a file's bytes, a random generator, and the bytes of that file in another save."""
