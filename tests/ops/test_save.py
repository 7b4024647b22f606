"""Stock readers get back what the engine holds."""

import errno
import os
import socket
import time
import zipfile

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import zeroload
from tests.support import engines
from tests.support.engines import MAIN_SETUPS, SETUPS, all_raise, assert_same, masters, on_first_rank, seen, step
from tests.support.models import Net, Stack, weights


def trained(setup):
    engine = engines.engine(setup, lr=0.01)
    step(engine, 2)
    return engine


def exact_state(engine):
    state = seen(engine) | masters(engine)
    state["head.weight"] = state["embed.weight"]
    return {name: value.float() if value.is_floating_point() else value for name, value in state.items()}


def read_folder(folder):
    state = {}
    for path in folder.glob("*.safetensors"):
        state |= load_file(path)
    for path in folder.glob("*.bin"):
        assert zipfile.ZipFile(path).testzip() is None
        state |= torch.load(path, weights_only=True)
    return state


@pytest.mark.ranks(3)
@pytest.mark.parametrize("setup", SETUPS)
def test_every_method_writes_the_weights_and_the_masters(setup, tmp_path):
    engine = trained(setup)
    expected = {None: seen(engine), torch.float32: exact_state(engine)}
    for dtype, state in expected.items():
        for method in ("direct", "gather", "exchange"):
            path = tmp_path / f"{method}-{dtype}.bin"
            assert zeroload.save(engine, path, dtype=dtype, method=method).method == method
            assert_same(torch.load(path, weights_only=True), state)
            assert zipfile.ZipFile(path).testzip() is None
        assert_same(zeroload.state_dict(engine, dtype=dtype, rank=None), state)
        assert_same(dict(zeroload.stream(engine, dtype=dtype)), state)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("method", ["direct", "gather"])
def test_saving_does_not_disturb_training(method, tmp_path):
    saved, alone = trained("3-bf16"), trained("3-bf16")
    seen(saved)
    zeroload.save(saved, tmp_path / "out", method=method)
    for engine in (saved, alone):
        step(engine, 2)
    assert_same(engines.snapshot(saved), engines.snapshot(alone))


@pytest.mark.ranks(2)
def test_neither_the_engine_nor_its_module_saves_hollow(tmp_path):
    engine = trained("3-fp32")
    for name, model in {"engine.pt": engine, "module.pt": engine.module}.items():
        zeroload.save(model, tmp_path / name)
        plain = Net()
        plain.load_state_dict(torch.load(tmp_path / name, weights_only=True))
        assert plain.to(engine.device)(Net.batch()).item() == engine(Net.batch()).item()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("size", ["5GB", 100])
@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_folders_and_ties(format, size, tmp_path):
    engine = trained("3-bf16")
    report = zeroload.save(engine, tmp_path / "out", format=format, max_shard_size=size)
    assert sorted(report.files) == sorted((tmp_path / "out").iterdir())
    assert (len(report.files) == 1) == (size == "5GB")
    expected, stored = seen(engine), read_folder(tmp_path / "out")
    if format == "torch":
        assert stored["head.weight"].data_ptr() == stored["embed.weight"].data_ptr()
    else:
        del expected["head.weight"]
    assert_same(stored, expected)
    untied = Net(tied=False)
    zeroload.load(untied, tmp_path / "out")
    assert torch.equal(untied.head.weight, expected["embed.weight"].float())


@pytest.mark.ranks(2)
def test_a_leftover_file_never_hides_a_new_save(tmp_path):
    engine, folder = trained("3-fp32"), tmp_path / "out"
    with on_first_rank() as first:
        if first:
            folder.mkdir()
            (folder / "tokenizer.json").write_text("{}")
    for options in ({}, {"max_shard_size": 100}, {"max_shard_size": 300}, {"format": "torch"}, {}):
        step(engine)
        report = zeroload.save(engine, folder, **options)
        assert set(folder.iterdir()) == {*report.files, folder / "tokenizer.json"}
        assert torch.equal(read_folder(folder)["body.0.weight"], seen(engine)["body.0.weight"])
    assert (folder / "tokenizer.json").read_text() == "{}"


@pytest.mark.ranks(2)
def test_names_can_be_chosen_and_changed(tmp_path):
    engine, path = trained("3-bf16"), tmp_path / "out.bin"
    state = seen(engine)
    zeroload.save(engine, path, include=["body.*", "head.*"], exclude="*.bias", rename={"body.": "trunk."})
    expected = {"trunk.0.weight": state["body.0.weight"], "trunk.2.weight": state["body.2.weight"]}
    assert_same(torch.load(path), expected | {"head.weight": state["head.weight"]})
    zeroload.save(engine, path, trainable_only=True, overwrite=True)
    assert_same(torch.load(path), {name: value for name, value in state.items() if not name.startswith("frozen.")})
    with all_raise(ValueError, "leave out every name"):
        zeroload.save(engine, path, include="body.*", exclude="body")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", MAIN_SETUPS)
def test_where_ranks_may_differ_the_first_ones_values_are_saved(setup, tmp_path):
    engine = engines.engine(setup)
    engine.module.gain.shift.fill_(dist.get_rank() + 1)
    zeroload.save(engine, tmp_path / "engine.pt")
    assert torch.load(tmp_path / "engine.pt")["gain.shift"].tolist() == [1] * 7
    assert zeroload.verify(engine, tmp_path / "engine.pt").ok
    plain = Net()
    plain.load_state_dict(weights(seed=dist.get_rank()))
    zeroload.save(plain, tmp_path / "plain.pt")
    assert_same(torch.load(tmp_path / "plain.pt"), weights(seed=0))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("method", ["direct", "gather", "exchange"])
def test_a_cast_that_overflows_fails_and_keeps_the_old_file(method, tmp_path):
    engine, state, path = engines.engine("3-bf16"), weights(), tmp_path / "out.safetensors"
    zeroload.save(engine, path, dtype=torch.float16)
    with safe_open(path, "pt") as file:
        assert (file.get_tensor("gain.count").dtype, file.get_tensor("gain.shift").dtype) == (
            torch.int64,
            torch.float16,
        )
    old = path.read_bytes()
    state["body.0.weight"][-1, -1] = 1e6
    zeroload.load(engine, state)
    with all_raise(zeroload.CheckpointError, r"inf in: body\.0\.weight"):
        zeroload.save(engine, path, dtype=torch.float16, method=method)
    with all_raise(zeroload.CheckpointError, r"inf in: body\.0\.weight"):
        zeroload.state_dict(engine, dtype=torch.float16, method=method)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (old, [path])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("call", ["pwrite", "fsync"])
def test_a_full_disk_on_one_rank_leaves_the_old_checkpoint(call, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    engine, folder = trained("3-bf16"), tmp_path / "out"
    zeroload.save(engine, folder, max_shard_size=200)
    old = {path: path.read_bytes() for path in folder.iterdir()}
    step(engine)
    with monkeypatch.context() as patch, all_raise(zeroload.CheckpointError, "On rank 1: .*No space left"):
        if dist.get_rank() == 1:
            patch.setattr(os, call, full)
        zeroload.save(engine, folder, max_shard_size=200)
    assert {path: path.read_bytes() for path in folder.iterdir()} == old
    dist.barrier()
    zeroload.save(engine, folder)
    assert torch.equal(read_folder(folder)["body.0.weight"], seen(engine)["body.0.weight"])


@pytest.mark.ranks(2)
def test_a_slow_disk_that_advances_outlasts_the_timeout(tmp_path, monkeypatch):
    def slowly(*arguments, write=os.pwrite):
        time.sleep(0.3)
        return write(*arguments)

    engine = engines.engine("3-bf16", lambda: Stack(**{f"layer{n}": nn.Linear(7, 7) for n in range(7)}))
    if dist.get_rank() == 1:
        monkeypatch.setattr(os, "pwrite", slowly)
    assert zeroload.save(engine, tmp_path / "out.safetensors", timeout=2).seconds > 4
    assert_same(load_file(tmp_path / "out.safetensors"), seen(engine))
    step(engine)


@pytest.mark.ranks(3, hardware="cpu")
def test_dropping_pages_that_ranks_share_from_the_cache_loses_nothing(tmp_path, monkeypatch):
    dropped = []
    monkeypatch.setattr("zeroload.storage.disk._WRITE_BACK_BYTES", 1)
    monkeypatch.setattr("zeroload.storage.positioned._is_block_device", lambda number: True)
    monkeypatch.setattr(os, "posix_fadvise", lambda *given, real=os.posix_fadvise: dropped.append(real(*given)))
    engine = engines.engine("3-bf16", lambda: Stack(**{f"layer{n}": nn.Linear(7, 7) for n in range(150)}))
    zeroload.save(engine, tmp_path / "out.safetensors")
    assert dropped
    assert_same(load_file(tmp_path / "out.safetensors"), seen(engine))


@pytest.mark.ranks(3)
def test_ranks_on_other_hosts_never_write_to_the_file(tmp_path, monkeypatch):
    engine = trained("3-bf16")
    if dist.get_rank() == 2:
        monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
        monkeypatch.delattr(os, "pwrite")
    report = zeroload.save(engine, tmp_path / "out.bin")
    assert (report.method, report.reason[:6]) == ("exchange", "rank 2")
    assert_same(torch.load(tmp_path / "out.bin"), seen(engine))
    with all_raise(zeroload.UnsupportedError, "method='direct'"):
        zeroload.save(engine, tmp_path / "out.bin", method="direct")


@pytest.mark.ranks(2, hardware="cpu")
def test_wrong_arguments_write_nothing(tmp_path):
    engine = engines.engine("3-bf16")
    wrong = [
        {"dtype": torch.int8},
        {"format": "onnx"},
        {"max_shard_size": "big"},
        {"method": "fast"},
        {"rename": lambda _: "one"},
    ]
    for options in wrong:
        with all_raise(ValueError):
            zeroload.save(engine, tmp_path / "out", **options)
    with all_raise(zeroload.RankError, "destination"):
        zeroload.save(engine, tmp_path / f"out{dist.get_rank()}")
    assert not list(tmp_path.iterdir())


def test_float8_is_never_cast_away_from_its_scales(tmp_path):
    def layer(dtype):
        module = nn.Module()
        module.register_buffer("weight", torch.full((3,), 1.5).to(dtype))
        module.register_buffer("weight_scale_inv", torch.ones(()))
        return module

    quantized = layer(torch.float8_e4m3fn)
    with pytest.raises(zeroload.UnsupportedError, match="scale"):
        zeroload.save(quantized, tmp_path / "out.safetensors", dtype=torch.bfloat16)
    zeroload.save(quantized, tmp_path / "out.safetensors")
    with pytest.raises(zeroload.UnsupportedError, match="scale"):
        zeroload.load(layer(torch.bfloat16), tmp_path / "out.safetensors", exclude="*scale*")
    assert zeroload.verify(quantized, tmp_path / "out.safetensors").ok
