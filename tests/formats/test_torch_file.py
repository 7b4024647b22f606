"""What torch.save wrote reads as torch.load reads it."""

import argparse
import collections
import os
import pickle
import random
import zipfile

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.formats.helpers import (
    ALL_DTYPES,
    assert_same,
    bytes_read,
    loaded,
    noise,
    raw,
    read,
    rezip,
    saved,
    values,
    weights,
)
from zeroload import CheckpointError, UnsupportedError
from zeroload.formats import views
from zeroload.formats.torch import archive

BOTH_FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


class Marked(torch.Tensor):
    pass


class Attributes(dict):
    pass


def run_of(stored, offset, length):
    data = bytearray(length * (stored.nbytes // stored.numel))
    stored.read(offset, memoryview(data))
    return bytes(data)


@BOTH_FORMATS
@pytest.mark.parametrize("protocol", range(1, pickle.HIGHEST_PROTOCOL + 1))
def test_views_and_parameters_in_every_protocol(tmp_path, zipped, protocol):
    base, complex_ = noise((6, 5, 4)), torch.randn(3, 2, dtype=torch.complex64)
    tagged = torch.nn.Parameter(torch.ones(2))
    tagged.note = "has an attribute"
    state = {
        "base": base,
        "permuted": base.permute(2, 0, 1),
        "slice": base[1:5:2, 2:, 1],
        "row": base[3],
        "expanded": base[0, :, :1].expand(3, 5, 7),
        "windows": base.view(-1).unfold(0, 7, 3),
        "scalar": base[2, 2, 2],
        "empty": base[:0],
        "conjugate": complex_.conj(),
        "negative": complex_.clone().conj().imag,
        "both": torch._neg_view(complex_.conj()).t(),
        "negative integers": torch._neg_view(torch.arange(-2, 3)),
        "parameter": torch.nn.Parameter(torch.randn(3)),
        "tagged": tagged,
        "subclass": torch.randn(3).as_subclass(Marked),
        "caf\N{LATIN SMALL LETTER E WITH ACUTE} \n": torch.tensor(True),
    }
    path = saved(tmp_path / "w", state, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_same(loaded(path), state)


@BOTH_FORMATS
def test_every_dtype(tmp_path, zipped):
    state = {str(dtype): noise((3, 2), dtype) for dtype in ALL_DTYPES}
    assert_same(loaded(saved(tmp_path / "w", state, _use_new_zipfile_serialization=zipped)), state)


def test_only_equal_views_are_tied(tmp_path):
    base = noise((4, 4))
    tensors = read(saved(tmp_path / "w", {"a": base, "b": base.detach(), "t": base.t(), "c": base.clone()})).tensors
    assert tensors["a"] is tensors["b"]
    assert len(set(tensors.values())) == 3


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.data())
def test_any_run_of_any_strided_view(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=4))
    strides = [data.draw(st.sampled_from([0, 1, 2, 5, 37, 300])) for _ in shape]
    dtype = data.draw(st.sampled_from([torch.uint8, torch.bfloat16, torch.complex128]))
    view = noise((6100,), dtype).as_strided(shape, strides, data.draw(st.integers(0, 9)))
    offset = data.draw(st.integers(0, view.numel()))
    length = data.draw(st.integers(0, view.numel() - offset))
    stored = read(saved(tmp_path_factory.getbasetemp() / "strided", view)).tensors["tensor"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(views, "_SPAN_BYTES", data.draw(st.sampled_from([16, 200, 1 << 20])))
        patch.setattr(views, "_GAP_BYTES", data.draw(st.sampled_from([0, 64, 4096])))
        assert run_of(stored, offset, length) == raw(view.reshape(-1)[offset : offset + length])


def test_a_transposed_tensor_read_by_slices_is_read_once(tmp_path, monkeypatch):
    view = noise((300, 8000)).t()
    stored = read(saved(tmp_path / "w", view)).tensors["tensor"]
    counts = bytes_read(monkeypatch)
    step = view.numel() // 20
    assert b"".join(run_of(stored, offset, step) for offset in range(0, view.numel(), step)) == raw(view)
    assert sum(counts) == view.nbytes


def test_a_deflated_archive_reads_in_any_order_and_goes_on_where_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_CHUNK_BYTES", 10_000)
    monkeypatch.setattr(archive, "_STATE_EVERY_BYTES", 50_000)
    state = {"noise": noise((200_000,)), "zeros": torch.zeros(300_000), "t": noise((30, 20)).t(), "none": torch.ones(0)}
    path = rezip(saved(tmp_path / "w", state))
    assert_same(loaded(path), state)
    stored, offsets = read(path).tensors["noise"], list(range(0, 200_000, 5_000))
    counts = bytes_read(monkeypatch)
    assert b"".join(run_of(stored, offset, 5_000) for offset in offsets) == raw(state["noise"])
    assert sum(counts) < 1.1 * state["noise"].nbytes
    assert not stored.reads_ahead  # Each thread would inflate it from its start.
    random.Random(0).shuffle(offsets)
    for offset in offsets:
        assert run_of(stored, offset + 3, 99) == raw(state["noise"][offset + 3 : offset + 102])


@pytest.mark.parametrize("root", ["", "another name/", "deep/er/"])
def test_an_archive_zipped_again_from_another_folder(tmp_path, root):
    path = rezip(saved(tmp_path / "w", weights()), lambda name, data: (root + name.partition("/")[2], data))
    with zipfile.ZipFile(path, "a") as zipped:
        zipped.writestr("__MACOSX/._data.pkl", b"junk")
        zipped.writestr(root + "data/", b"")
    assert_same(loaded(path), weights())


def test_a_legacy_pickle_longer_than_the_first_read(tmp_path):
    state = {f"name{index}": torch.tensor(index) for index in range(3000)}
    assert_same(loaded(saved(tmp_path / "w", state, _use_new_zipfile_serialization=False)), state)


@BOTH_FORMATS
@pytest.mark.filterwarnings("ignore")
def test_tensors_that_are_not_dense_are_named(tmp_path, zipped):
    state = {
        "good": torch.ones(2),
        "sparse": torch.eye(2).to_sparse(),
        "quantized": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
        "meta": torch.empty(2, device="meta"),
        "whole module": torch.nn.Linear(1, 1),
        "Namespace": argparse.Namespace(weights={"a": torch.ones(1)}),
    }
    catalog = read(saved(tmp_path / "w", state, _use_new_zipfile_serialization=zipped))
    assert_same(values(catalog), {"good": state.pop("good")})
    assert list(catalog.unreadable) == list(state)
    assert all(name in reason for name, reason in catalog.unreadable.items())


def test_a_tensor_whose_storage_was_freed_is_named(tmp_path):
    tensor = torch.ones(3)
    tensor.untyped_storage().resize_(0)
    assert "without its data" in read(saved(tmp_path / "w", {"a": tensor})).unreadable["a"]


@pytest.mark.parametrize("protocol", range(1, pickle.HIGHEST_PROTOCOL + 1))
def test_nothing_in_a_file_runs_and_other_values_are_ignored(tmp_path, protocol):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    others = {
        "trap": Trap(),
        "args": argparse.Namespace(path=tmp_path, size=torch.Size([2])),
        "array": numpy.arange(3),
        "deque": collections.deque([1]),
        "misc": [frozenset([1]), bytearray(b"x"), 1 << 3000, 2j, range(3), {frozenset(): 1}],
        "epoch": 3,
    }
    nested = {"a": Attributes(b=torch.ones(1)), "c": collections.defaultdict(list, d=[torch.zeros(1)])}
    path = saved(tmp_path / "w", others | nested, pickle_protocol=protocol)
    assert_same(loaded(path), {"a.b": torch.ones(1), "c.d.0": torch.zeros(1)})
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
def test_what_is_not_a_state_dict_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"whole object of class .*Linear.*state_dict"):
        read(saved(tmp_path / "module", torch.nn.Linear(2, 2)))
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(tmp_path / "script")
    with pytest.raises(UnsupportedError, match="TorchScript"):
        read(tmp_path / "script")
    numpy.savez(tmp_path / "arrays.npz", a=numpy.ones(2))
    with pytest.raises(CheckpointError, match=r"not one that torch\.save wrote"):
        read(tmp_path / "arrays.npz")


def test_big_endian_is_refused(tmp_path):
    path = rezip(saved(tmp_path / "w", weights()), lambda name, data: (name, b"big" if "byteorder" in name else data))
    with pytest.raises(UnsupportedError, match="big-endian"):
        read(path)


@pytest.mark.parametrize(
    ("change", "method", "message"),
    [
        (lambda name, data: None if name.endswith("/1") else (name, data), zipfile.ZIP_STORED, "data/1' is missing"),
        (lambda name, data: (name, data[:-4] if name.endswith("/1") else data), zipfile.ZIP_STORED, "136 bytes"),
        (lambda name, data: (name, data), zipfile.ZIP_BZIP2, "other than deflate"),
    ],
)
def test_damaged_members(tmp_path, change, method, message):
    with pytest.raises(CheckpointError, match=message):
        read(rezip(saved(tmp_path / "w", weights()), change, method))


def test_checksums(tmp_path):
    path = saved(tmp_path / "w", weights())
    data = path.read_bytes()
    path.write_bytes(data.replace(b"layer2", b"layer9"))
    with pytest.raises(CheckpointError, match=r"checksum.*data\.pkl"):
        read(path)
    path.write_bytes(data.replace(raw(weights()["layer2.weight"]), bytes(140)))
    (check,) = read(path).checks
    with pytest.raises(CheckpointError, match="checksum doesn't match"):
        check()


def test_a_file_saved_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        catalog = read(saved(tmp_path / "w", weights()))
    finally:
        torch.serialization.set_crc32_options(True)
    assert not catalog.checks
    assert_same(values(catalog), weights())
