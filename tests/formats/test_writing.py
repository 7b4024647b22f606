"""What we write, the stock readers read."""

import errno
import json
import os
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file

from tests.formats.drafts import drafted, shuffled_runs
from tests.formats.helpers import ALL_DTYPES, assert_same, loaded, noise, raw, read, weights, write
from zeroload import CheckpointError, UnsupportedError
from zeroload.formats import layout, table

TORCH_ONLY = ("torch.bits", "torch.complex32", "torch.complex128")
IN_BOTH = [dtype for dtype in ALL_DTYPES if not str(dtype).startswith(TORCH_ONLY)]
BOTH_FILES = pytest.mark.parametrize("name", ["w.safetensors", "w.bin"])

names = st.text(max_size=6).filter(lambda name: name not in ("__metadata__", "model", "module"))
shapes = st.lists(st.integers(0, 4), min_size=1, max_size=3)
tensors = st.builds(noise, shapes, st.sampled_from(IN_BOTH), st.integers(0, 99))
keys = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text(max_size=4) | st.binary(max_size=4)
plain_data = st.recursive(
    keys | st.integers() | st.floats() | tensors | st.sets(keys, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(keys | st.tuples(keys), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(
    state=st.dictionaries(names, tensors, max_size=5),
    extra=st.lists(plain_data, max_size=3),
    format=st.sampled_from(["safetensors", "torch"]),
    shard_size=st.integers(1, 400),
)
def test_random_state_dicts_round_trip(tmp_path_factory, state, extra, format, shard_size):
    folder = tmp_path_factory.getbasetemp() / "round trip"  # Shared, so each save also replaces another.
    stored = dict(state)
    state = state | {f"alias of {name}": state[name] for name in list(state)[:1]} | {"a._extra_state": extra}
    paths = write(folder, state, format, shard_size, overwrite=True)
    assert sorted(folder.iterdir()) == sorted(paths)
    assert_same(loaded(folder), state)
    stock = {}
    for path in paths:
        if path.suffix == ".bin":
            assert zipfile.ZipFile(path).testzip() is None
            stock |= torch.load(path, weights_only=True)
        elif path.suffix == ".safetensors":
            stock |= load_file(path)
    assert_same(stock, state if format == "torch" else stored)
    if len(paths) > 1:
        assert json.loads(paths[-1].read_text())["weight_map"].keys() == stock.keys()


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_reads_every_dtype_and_keeps_ties(tmp_path, mmap):
    state = {str(dtype): noise((3, 2), dtype) for dtype in ALL_DTYPES} | {"scalar": torch.tensor(2.0)}
    state["tied"] = state["torch.float32"]
    write(tmp_path / "w.pt", state)
    stock = torch.load(tmp_path / "w.pt", weights_only=True, mmap=mmap)
    assert_same(stock, state)
    assert stock["tied"].data_ptr() == stock["torch.float32"].data_ptr()
    assert all(tensor.data_ptr() % 64 == 0 for tensor in stock.values())


def test_safetensors_stores_a_tie_once_under_its_first_name(tmp_path):
    state = {str(dtype): noise((3, 2), dtype) for dtype in IN_BOTH}
    write(tmp_path / "w.safetensors", state | {"alias": state["torch.float32"]})
    assert_same(load_file(tmp_path / "w.safetensors"), state)
    with safe_open(tmp_path / "w.safetensors", "pt") as file:
        metadata = file.metadata()
    assert metadata.pop("format") == "pt"
    ours = {key: value for key, value in json.loads(metadata.pop("zeroload")).items() if "crc32" not in key}
    assert ours == {"version": 1, "ties": {"alias": "torch.float32"}, "extra_state": {}}
    assert not metadata


@BOTH_FILES
@pytest.mark.parametrize("seed", range(20))
def test_several_writers_with_runs_in_any_order_give_the_bytes_of_one(tmp_path, name, seed):
    state = weights() | {"none": torch.empty(0), "bytes": noise((11,), torch.int8)}
    with drafted(tmp_path / "many" / name, state, writers=3) as writers:
        for number, run in enumerate(shuffled_runs(state, seed)):
            writers[number % 3].write(*run)
    assert (tmp_path / "many" / name).read_bytes() == write(tmp_path / name, state)[0].read_bytes()


def test_zip64_sizes_and_offsets(tmp_path):
    """The large tensor is all zeros, so it can stay a hole in the file."""
    huge, last = (1 << 32) + 64, torch.arange(5.0)
    state = {"huge": torch.empty(huge, dtype=torch.uint8, device="meta"), "last": last}
    with drafted(tmp_path / "w.bin", state, unwritten_bytes=huge) as (one,):
        one.write(1, 0, memoryview(raw(last)))
    stock = torch.load(tmp_path / "w.bin", weights_only=True, mmap=True)
    assert stock["huge"].shape == read(tmp_path / "w.bin").tensors["huge"].shape == (huge,)
    assert torch.equal(stock["last"], last)
    assert zipfile.ZipFile(tmp_path / "w.bin").read("archive/data/1") == raw(last)


@pytest.mark.slow
@BOTH_FILES
def test_more_tensors_than_a_plain_zip_has_room_for(tmp_path, name):
    state = {f"w{number}": tensor for number, tensor in enumerate(torch.arange(70_000).split(1))}
    write(tmp_path / name, state)
    assert_same(load_file(tmp_path / name) if "safe" in name else torch.load(tmp_path / name), state)
    assert_same(loaded(tmp_path / name), state)


@pytest.mark.parametrize("what", ["identity", "ties", "versions", "extra_state"])
@pytest.mark.parametrize("format", table.FORMATS)
def test_every_format_gives_back_what_it_is_given_or_refuses(format, what, tmp_path):
    given = {"identity": {"save": "a", "after": "b"}, "versions": {"m": 2}, "extra_state": {"m._extra_state": [1]}}
    entry = layout.Entry(("m.a", "m.b") if what == "ties" else ("m.a",), (2,), "float32")
    extras = layout.Extras(**{what: given[what]} if what in given else {})
    try:
        frame = table.FORMATS[format].frame([entry], extras)
    except UnsupportedError:
        assert what != "identity"  # Every save may have one.
        return
    data, values = bytearray(frame.size), raw(torch.ones(2))
    header = frame.before(0, zlib.crc32(values)) if frame.before else b""
    for at, some in [
        (0, frame.opening),
        (frame.starts[0] - len(header), header + values),
        frame.sealing([zlib.crc32(values)]),
    ]:
        data[at : at + len(some)] = some
    (tmp_path / "w").write_bytes(data)
    found = read(tmp_path / "w")
    assert list(found.ties().values()) == [list(entry.names)]
    assert_same({"m.a": loaded(tmp_path / "w")["m.a"]}, {"m.a": torch.ones(2)})
    assert (found.versions, found.extra_state) == (extras.versions, extras.extra_state)
    assert (found.facts.writer, found.facts.save, found.facts.after) == (
        "zeroload",
        *map(extras.identity.get, given["identity"]),
    )


def test_a_file_does_not_depend_on_the_process(tmp_path):
    code = f"""if True:
        import zeroload
        for name in ("w.bin", "w.safetensors"):
            (path,) = zeroload.convert("{tmp_path}/source.pt", "{tmp_path}/" + name, progress=False).files
            print(path.read_bytes())
    """
    torch.save({"_extra_state": {"a", "b", "c", "d", ("e",)}}, tmp_path / "source.pt")
    environments = [os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(sys.path)} for seed in "123"]
    assert len({subprocess.check_output([sys.executable, "-c", code], env=env) for env in environments}) == 1


def test_shards_fill_in_order(tmp_path):
    state = {name: torch.zeros(size, dtype=torch.uint8) for name, size in zip("abcde", [6, 4, 1, 30, 2], strict=True)}
    *_, last, index = write(tmp_path / "a", state, max_shard_size=10)
    shards = json.loads(index.read_text())["weight_map"].values()
    assert [name[6:11] for name in shards] == ["00001", "00001", "00002", "00003", "00004"]
    assert (last.name, index.name) == ("model-00004-of-00004.safetensors", "model.safetensors.index.json")
    assert write(tmp_path / "w.pth", state, max_shard_size=10) == [tmp_path / "w.pth"]
    assert write(tmp_path / "b", state, "torch") == [tmp_path / "b/pytorch_model.bin"]


@pytest.mark.parametrize(
    ("text", "size"), [("5GB", 5 * 10**9), ("1.5 kb", 1500), ("2MiB", 2 << 20), ("77", 77), (9, 9)]
)
def test_sizes(text, size):
    assert layout.parse_size(text) == size


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("out", {"max_shard_size": "big"}, ValueError, "max_shard_size"),
        ("out", {"max_shard_size": 0}, ValueError, "max_shard_size"),
        ("out", {"max_shard_size": None}, TypeError, "max_shard_size"),
        ("out", {"format": "gguf"}, ValueError, "format must be"),
        ("w.safetensors", {"format": "torch"}, ValueError, "contradicts"),
        ("w.safetensors", {}, UnsupportedError, 'complex128. Use format="torch"'),
    ],
)
def test_wrong_arguments(tmp_path, name, options, error, message):
    with pytest.raises(error, match=message):
        write(tmp_path / name, {"a": torch.ones(1, dtype=torch.complex128)}, **options)


def test_a_file_with_a_hole_is_never_sealed(tmp_path):
    with pytest.raises(CheckpointError, match="140 bytes were written"), drafted(tmp_path, weights()) as (one,):
        with pytest.raises(ValueError, match=r"don't fit in layer0\.weight"):
            one.write(0, 1, memoryview(bytes(140)))
        one.write(0, 0, memoryview(bytes(140)))


@BOTH_FILES
def test_short_writes(tmp_path, monkeypatch, name):
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, position: pwrite(descriptor, data[:7], position))
    write(tmp_path / name, weights())
    assert_same(load_file(tmp_path / name) if "safe" in name else torch.load(tmp_path / name), weights())


@BOTH_FILES
@pytest.mark.parametrize(
    ("call", "number"), [("pwrite", errno.ENOSPC), ("fsync", errno.EDQUOT), ("close", errno.EDQUOT)]
)
def test_a_full_disk_leaves_the_old_checkpoint(tmp_path, monkeypatch, name, call, number):
    write(tmp_path / name, weights(1))
    real = getattr(os, call)

    def full(descriptor, *arguments):
        is_weights = Path(os.readlink(f"/proc/self/fd/{descriptor}")).match(f".zeroload-draft-*/{name}")
        result = real(descriptor, *arguments)
        if is_weights:
            raise OSError(number, os.strerror(number))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(os, call, full)
        with pytest.raises(CheckpointError, match=f"{tmp_path / name}: {os.strerror(number)}.*untouched"):
            write(tmp_path / name, weights(2))
    assert os.listdir(tmp_path) == [name]
    assert_same(loaded(tmp_path / name), weights(1))
