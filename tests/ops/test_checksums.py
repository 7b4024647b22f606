"""Every save has checksums, every read checks them, and a file that another tool rewrote is a new file."""

import json
import shutil
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import zeroload
from tests.formats.helpers import bytes_read, raw
from tests.support import damage, engines, internals, training
from tests.support.engines import all_raise, from_all_ranks, on_first_rank, written
from tests.support.hosts import spread
from tests.support.models import Net, untied, weights
from zeroload import CheckpointError, RankError, cli

NAME = "body.2.weight"


def flip(path, name=NAME, offset=0):
    with on_first_rank() as first:
        if first:
            damage.flip(path, name, offset)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("method", ["direct", "exchange", "gather"])
def test_the_checksums_are_those_of_the_tensors_whoever_wrote_them(method, tmp_path, monkeypatch):
    internals.shrink(monkeypatch, chunk_bytes=32, bucket_bytes=200)
    zeroload.save(engines.engine(), tmp_path / "w.safetensors", method=method)
    with safe_open(tmp_path / "w.safetensors", "pt") as file:
        stated = json.loads(file.metadata()["zeroload"])["tensor_crc32"]
    data = (tmp_path / "w.safetensors").read_bytes()
    names = [*json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])][1:]
    tensors = load_file(tmp_path / "w.safetensors")
    assert stated == "".join(f"{zlib.crc32(raw(tensors[name])):08x}" for name in names)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("method", "setup"), [("direct", "3-bf16"), ("exchange", "2-bf16"), ("gather", "3-fp32")])
def test_a_load_names_the_file_and_the_tensor_on_every_rank(method, setup, tmp_path):
    engine, plain = engines.engine(setup), Net()
    plain.load_state_dict(weights())
    zeroload.save(plain, tmp_path / "w.safetensors")
    for path in (tmp_path / "w.safetensors", written(tmp_path / "stock.bin", torch.save, weights())):
        flip(path, offset=100)
        with all_raise(CheckpointError, rf"{path.name} is damaged: .* in {NAME}\. .*The model has been changed"):
            zeroload.load(engine, path, method=method)
        zeroload.load(engine, path, method=method, exclude=NAME)
        flip(path, offset=100)
        zeroload.load(engine, path, method=method)
        engines.assert_holds(engine, weights())


@pytest.mark.ranks(2, hardware="cpu")
def test_verify_blend_and_a_resize_check_too(tmp_path):
    engine, path = engines.engine(), tmp_path / "w.safetensors"
    zeroload.save(engine, path)
    flip(path, "embed.weight", offset=2 * 7 * 10)
    with all_raise(CheckpointError, "embed.weight.*The model is unchanged"):
        zeroload.verify(engine, path)
    with all_raise(CheckpointError, "embed.weight.*has been changed"):
        zeroload.blend(engine, path, 0.5)
    with all_raise(CheckpointError, "embed.weight"):  # It needs none of the damaged row, but can't tell which that is.
        zeroload.load(engines.engine(make=lambda: Net(10)), path, on_mismatch="resize")


@pytest.mark.ranks(3, hardware="cpu")
def test_checking_reads_no_byte_twice(tmp_path, monkeypatch):
    engine = engines.engine("3-fp32", make=lambda: nn.Linear(301, 299))
    zeroload.save(engine, tmp_path / "w.safetensors")
    counts = bytes_read(monkeypatch)
    zeroload.load(engine, tmp_path / "w.safetensors")
    assert sum(from_all_ranks(sum(counts))) < 1.05 * (tmp_path / "w.safetensors").stat().st_size


@pytest.mark.ranks(2)
@pytest.mark.parametrize("role", ["masters", "optimizer.exp_avg_sq", "random"])
def test_a_resume_checks_the_training_state(role, tmp_path):
    engine = training.start("3-bf16")
    engines.step(engine)
    zeroload.save(engine, tmp_path, resumable=True)
    flip(path := damage.state_file(tmp_path, role), "torch.cpu" if role == "random" else NAME)
    with all_raise(CheckpointError, f"{path.name} is damaged"):
        zeroload.resume(engine, tmp_path)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("setup", ["3-bf16", "2-bf16"])
def test_the_checksums_of_a_deepspeed_checkpoint_are_checked(setup, tmp_path):
    engine = training.start(setup)
    engines.step(engine)
    engine.save_checkpoint(tmp_path)
    moment = raw(next(iter(engine.optimizer.state.values()))["exp_avg"].cpu())[:16]
    if dist.get_rank() == 1:
        (path,) = tmp_path.glob("*/*rank_1_mp*optim_states.pt")
        assert moment in path.read_bytes()
        damage.rewrite(path, path.read_bytes().replace(moment, bytes([moment[0] ^ 1]) + moment[1:]))
    dist.barrier()
    with all_raise(CheckpointError, "rank_1_mp_rank_00_optim_states.pt is damaged"):
        zeroload.resume(engine, tmp_path)


@pytest.mark.parametrize("name", ["w.safetensors", "w.bin"])
def test_open_and_convert(name, tmp_path):
    zeroload.convert(untied(weights()), tmp_path / name)
    damage.flip(tmp_path / name, NAME)
    with zeroload.open(tmp_path / name) as checkpoint:
        assert torch.equal(checkpoint["body.0.bias"], weights()["body.0.bias"])
        with pytest.raises(CheckpointError, match=f"{name} is damaged.*{NAME}"):
            checkpoint[NAME]
    for options in ({}, {"dtype": "bf16"}):
        with pytest.raises(CheckpointError, match=f"{name} is damaged.*{NAME}"):
            zeroload.convert(tmp_path / name, tmp_path / "out.safetensors", **options)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_file_that_another_tool_rewrote_is_a_new_file(tmp_path):
    zeroload.convert(untied(weights()), path := tmp_path / "w.safetensors")
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file(untied(weights(seed=2)), path, metadata)
    engines.assert_same(dict(zeroload.open(path)), weights(seed=2))


def test_an_edited_header_is_damage(tmp_path):
    zeroload.convert({"a": torch.ones(2, 3)}, path := tmp_path / "w.safetensors")
    damage.rewrite(path, path.read_bytes().replace(b"[2,3]", b"[3,2]"))
    with pytest.raises(CheckpointError, match="the checksum of its JSON text"):
        zeroload.open(path)


@pytest.mark.ranks(2, hardware="cpu")
def test_copies_on_several_hosts_are_compared_by_their_checksums(tmp_path, monkeypatch):
    engine = engines.engine("3-fp32", make=lambda: nn.Linear(301, 299, bias=False))
    zeroload.save(engine, original := tmp_path / "w.safetensors")
    host = spread(monkeypatch, "ab", tmp_path)
    shutil.copy(original, "w.safetensors")
    counts = bytes_read(monkeypatch)
    zeroload.load(engine, "w.safetensors")
    assert sum(counts) < 0.55 * original.stat().st_size

    if host == "b":
        damage.flip("w.safetensors", "weight", offset=4 * 301 * 298)
    with all_raise(CheckpointError, "damaged"):
        zeroload.load(engine, "w.safetensors")

    if host == "b":
        state = load_file(original)
        state["weight"][0, 77] += 1  # In the part that the other host reads.
        Path("w.safetensors").unlink()
        zeroload.convert(state, "w.safetensors")
    with all_raise(RankError, "different weights"):
        zeroload.load(engine, "w.safetensors")


def test_a_storage_with_many_gaps_is_checked(tmp_path):
    flat = torch.rand(100, 20_001)
    torch.save({str(at): row[:-1] for at, row in enumerate(flat)}, path := tmp_path / "w.bin")
    damage.flip(path, "0")
    with pytest.raises(CheckpointError, match="damaged"):
        zeroload.load(nn.ParameterList(torch.zeros(20_000) for _ in flat), path)


@pytest.mark.ranks(2, hardware="cpu")
def test_one_hosts_copy_does_not_vouch_for_anothers(tmp_path, monkeypatch):
    state = dict(zip(map(str, range(200)), torch.arange(2000.0).view(200, 10), strict=True))
    host = spread(monkeypatch, "ab", tmp_path)
    torch.save(state, "w.bin")
    if host == "b":
        damage.flip("w.bin", "0", offset=36)
    with all_raise(CheckpointError, "damaged"):
        zeroload.load(engines.engine("3-fp32", lambda: nn.ParameterList(torch.zeros(10) for _ in state)), "w.bin")


def test_diff_blames_the_damaged_side(tmp_path, capsys):
    zeroload.convert({"a": torch.ones(1 << 19)}, tmp_path / "good.safetensors")
    damage.flip(shutil.copy(tmp_path / "good.safetensors", (tmp_path / "bad").mkdir() or tmp_path / "bad"))
    assert cli.main(["diff", str(tmp_path / "good.safetensors"), str(tmp_path / "bad")]) == 2
    assert "bad/good.safetensors is damaged" in capsys.readouterr().err
