"""Files made to hurt, and files damaged at random: each gives a result or a refusal."""

import contextlib
import os
import random
import subprocess
import sys
import zipfile

import pytest
import torch

from tests.formats.helpers import noise, read, rezip, saved, values, with_pickle, write
from zeroload import CheckpointError, UnsupportedError
from zeroload.core import limits

TENSOR = (
    b"ctorch._utils\n_rebuild_tensor_v2\n((X\7\0\0\0storagectorch\nFloatStorage\nX\1\0\0\0000X\3\0\0\0cpuK\4tQ"
    b"K\0%s%s\x89NtR"
)
SMALL = TENSOR % (b"K\4\x85", b"K\1\x85")
EXTRA = b"\x8c\x0c_extra_state"
DOUBLING = b"2\x86"  # x becomes (x, x).


def colliding_integers(count):
    return b"".join(b"\x8a\x0c" + (number * (2**61 - 1)).to_bytes(12, "little") + b"N" for number in range(count))


# A pickle, and a word from the outcome.
ATTACKS = {
    "a key that takes years to hash": (b"})" + DOUBLING * 60 + b"Ns.", "0 tensors"),
    "a key deep enough to crash hash": (b"})" + b"\x85" * 300_000 + b"Ns.", "0 tensors"),
    "the same in a set": (b"c__builtin__\nset\n])" + DOUBLING * 60 + b"a\x85R.", "0 tensors"),
    "keys with equal hashes": (b"}(" + colliding_integers(100_000) + b"u.", "0 tensors"),
    "a huge memo index": (b"}r\xff\xff\xff\xff.", "0 tensors"),
    "a string longer than its file": (b"\x8d" + b"\xff" * 7 + b"\x7f.", "truncated"),
    "endless objects": (b"\x8f" * 2_500_000 + b".", "limit"),
    "one string copied over and over": (
        b"c_codecs\nencode\nq\0X\0\0\x40\0" + b"x" * (4 << 20) + b"\x8c\6latin1\x86q\1" + b"h\0h\1R0" * 9999 + b".",
        "limit",
    ),
    "deep nesting": (SMALL + b"\x85" * 100_000 + b".", "limit"),
    "shared branches": (SMALL + DOUBLING * 60 + b".", "limit"),
    "shared branches in extra state": (b"}" + EXTRA + b"N" + DOUBLING * 60 + b"s.", "limit"),
    "a tensor expanded to an exabyte": (
        TENSOR % (b"\x8a\x08" + (1 << 58).to_bytes(8, "little") + b"\x85", b"K\0\x85") + b".",
        "limit",
    ),
    "a view past its storage": (TENSOR % (b"K\4\x85", b"K\2\x85") + b".", "without its data"),
}
# Reads a file in a process that can't use much memory, nor loop for ever unnoticed.
CAPPED = """
import pathlib, resource, sys, zeroload
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
try:
    contents = zeroload.open(pathlib.Path(sys.argv[1]))
    print(len(contents), "tensors", dict(contents.unreadable))
except zeroload.CheckpointError as error:
    print(str(error).replace(sys.argv[1], ""))
"""


def outcome(path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.check_output([sys.executable, "-c", CAPPED, path], env=environment, text=True)


def test_the_handmade_pickle_is_a_real_one(tmp_path):
    assert torch.equal(torch.load(with_pickle(tmp_path / "w", SMALL + b"."), weights_only=False), torch.arange(4.0))


@pytest.mark.parametrize(
    "attack", [pytest.param(name, marks=[pytest.mark.slow] * (name == "endless objects")) for name in ATTACKS]
)
def test_hostile_pickles(tmp_path, attack):
    pickled, expected = ATTACKS[attack]
    assert expected in outcome(with_pickle(tmp_path / "w", pickled))


@pytest.mark.parametrize(
    ("header", "length", "expected"),
    [
        (b"{}", limits.HEADER_BYTES + 1, "limit"),
        (b"{}", limits.HEADER_BYTES, "truncated"),
        (b'{"a":' + b"[" * 500_000, None, "nested too deeply"),
        (b'{"a":[' + b"{}," * 6_000_000 + b"0]}", None, "limit"),
    ],
    ids=["too long", "longer than its file", "deep", "endless values"],
)
def test_hostile_headers(tmp_path, header, length, expected):
    (tmp_path / "w").write_bytes((length or len(header)).to_bytes(8, "little") + header)
    assert expected in outcome(tmp_path / "w")


def test_a_pickle_over_the_limit_is_not_decompressed(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PICKLE_BYTES", 200_000)
    with pytest.raises(CheckpointError, match="over the limit of 200,000"):
        read(with_pickle(tmp_path / "w", b"N" * 200_001))
    with pytest.raises(CheckpointError, match="over the limit of 200,000"):
        read(saved(tmp_path / "w", "x" * 200_001, _use_new_zipfile_serialization=False))


@pytest.mark.parametrize("kind", ["safetensors", "bin", "legacy", "deflated", "index"])
def test_mutated_files(tmp_path, kind):
    base = noise((3, 4))
    state = {"a": base, "tied": base, "b": noise((2,), torch.int16), "_extra_state": {"k": [1.5, b"x", {2}, base]}}
    path = write(tmp_path / ("w" if kind == "index" else f"w.{kind}"), state, max_shard_size=1)[-1]
    if kind in ("legacy", "deflated"):
        path = saved(tmp_path / "file", state | {"t": base.t()}, _use_new_zipfile_serialization=kind != "legacy")
    if kind == "deflated":
        rezip(path, method=zipfile.ZIP_DEFLATED)
    original, chance, results = path.read_bytes(), random.Random(0), 0
    for _ in range(600):
        data = bytearray(original)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(data))
            data[at : at + chance.choice([1, 1, 1, 0, 4])] = chance.choice([chance.randbytes(1), b"\xff", b"9", b""])
        path.unlink()  # Truncating would wait for the disk.
        path.write_bytes(data)
        with contextlib.suppress(CheckpointError, UnsupportedError):
            catalog = read(path)
            if sum(tensor.nbytes for tensor in catalog.tensors.values()) < 1 << 20:
                values(catalog)
            results += 1
    assert 0 < results < 600
