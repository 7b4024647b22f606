"""The weights are the truth: a master counts only for the elements that it still rounds to."""

import shutil

import deepspeed
import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import zeroload
from tests.support import engines
from tests.support.engines import assert_same, on_first_rank
from tests.support.models import weights


def trained(setup):
    engine = engines.engine(setup, lr=0.01)
    zeroload.load(engine, weights())
    engines.step(engine, 2)
    return engine


def edit(tensor):
    """The last row, and one element by the least that its type can show."""
    tensor[-1] = 3.0
    tensor[1, 2] = tensor[1, 2] * (1 + torch.finfo(tensor.dtype).eps)


def edited_by_hand(engine):
    """Returns each parameter as it should be read, with the masters' precision."""
    expected, weight = engines.masters(engine), engine.module.embed.weight
    with deepspeed.zero.GatheredParameters(weight, modifier_rank=0), torch.no_grad():
        before = weight.detach().to("cpu", copy=True)
        edit(weight)
        after = weight.detach().to("cpu", copy=True)
    assert (before != after).sum() == 8
    expected["embed.weight"][before != after] = after[before != after].float()
    return expected


def parameters_of(values, like):
    return {name: values[name] for name in like}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", ["0-fp16", "2-bf16", "3-bf16", "3-fp16-offload", "3-fp32"])
def test_weights_set_by_hand_are_what_is_written(setup, tmp_path):
    engine = trained(setup)
    expected = edited_by_hand(engine)
    zeroload.save(engine, tmp_path / "exact.safetensors", dtype=torch.float32)
    zeroload.save_async(engine, tmp_path / "run", resumable=True).result()
    for found in (
        load_file(tmp_path / "exact.safetensors"),
        zeroload.state_dict(engine, dtype=torch.float32, rank=None),
        dict(zeroload.stream(engine, dtype=torch.float32, method="gather")),
    ):
        assert_same(parameters_of(found, expected), expected)
    other = engines.engine(setup, seed=5)
    zeroload.resume(other, tmp_path / "run")
    assert_same(engines.masters(other), expected)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("setup", ["0-fp16", "1-bf16-fp32grads", "2-bf16", "2-bf16-roundrobin", "3-bf16-subgroups"])
def test_weights_set_by_hand_are_not_blamed_on_a_newer_release(setup, monkeypatch):
    engine = trained(setup)
    expected = edited_by_hand(engine)
    monkeypatch.setattr(deepspeed, "__version__", "0.99.0")
    assert_same(parameters_of(zeroload.state_dict(engine, dtype=torch.float32, rank=None), expected), expected)
    zeroload.load(engine, weights())
    assert_same(engines.masters(engine), parameters_of(weights(), expected))


def rewrite(path, change):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata)
    return tensors


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("setup", ["3-bf16", "2-fp16"])
def test_an_edited_weights_file_wins_over_its_masters(setup, tmp_path):
    engine, run = trained(setup), tmp_path / "run"
    expected = engines.masters(engine)
    zeroload.save(engine, run, resumable=True)
    before = load_file(run / "model.safetensors")["embed.weight"].clone()
    with on_first_rank() as first:
        if first:
            rewrite(run / "model.safetensors", lambda tensors: edit(tensors["embed.weight"]))
            zeroload.convert(run, tmp_path / "converted", resumable=True, dtype=before.dtype)
    after = load_file(run / "model.safetensors")["embed.weight"]
    expected["embed.weight"][before != after] = after[before != after].float()
    for verb, source in [(zeroload.load, run), (zeroload.resume, run), (zeroload.resume, tmp_path / "converted")]:
        other = engines.engine(setup, seed=5)
        verb(other, source)
        assert_same(engines.masters(other), expected)

    def rebuild(tensors):
        tensors["embed.weight"] = torch.ones(13, 7, dtype=before.dtype)
        tensors["body.0.weight"] = tensors["body.0.weight"].float()
        del tensors["body.2.bias"]

    if dist.get_rank() == 0:
        zeroload.convert(run, tmp_path / "again", resumable=True, dtype=before.dtype)
        stored = rewrite(tmp_path / "again/model.safetensors", rebuild)
        with zeroload.open(tmp_path / "again") as opened:
            assert "body.2.bias" not in opened
            expected = {
                "body.0.bias": expected["body.0.bias"],
                **parameters_of(stored, ["embed.weight", "body.0.weight"]),
            }
            assert_same(parameters_of(opened, expected), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_stored_masters_round_as_torch_rounds(dtype):
    from zeroload.formats.rounding import refined
    from zeroload.transfer.memory import as_stored, as_tensor

    bits = torch.randint(-(2**31), 2**31, (70_001,), generator=torch.Generator().manual_seed(0)).int()
    bits[::7] = bits[::7] & ~0xFFFF | 0x8000  # Halfway between two bfloat16 values.
    bits[:2] = torch.tensor([0x7FFFFFFF, -1])  # NaNs whose rounding wraps round to zero.
    masters = bits.view(torch.float32)
    stored = masters.to(dtype).float()
    stored[:2], stored[5::11] = 0.0, 0.5
    expected = torch.where(masters.to(dtype).float() == stored, masters, stored)
    assert_same({"": as_tensor(refined(as_stored(stored.to(dtype)), as_stored(masters)))}, {"": expected})


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("setup", ["1-fp32", "2-bf16", "2-fp16"])
def test_weights_set_by_hand_win_in_a_deepspeed_checkpoint(setup, tmp_path, monkeypatch):
    engine = trained(setup)
    expected = edited_by_hand(engine)
    engine.save_checkpoint(str(tmp_path / "run"))
    with zeroload.open(tmp_path / "run") as opened:
        assert_same(parameters_of(opened, expected), expected)
    own = tmp_path / f"host{dist.get_rank()}"
    others = [f"*rank_{1 - dist.get_rank()}_*", *["*model_states.pt"] * dist.get_rank()]
    shutil.copytree(tmp_path / "run", own / "run", ignore=shutil.ignore_patterns(*others))
    for folder in (tmp_path, own):  # The second has each host's own files only.
        monkeypatch.chdir(folder)
        other = engines.engine(setup, seed=5)
        zeroload.resume(other, "run")
        assert_same(engines.masters(other), expected)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("by_trainer", [True, False])
def test_an_edited_export_beside_its_deepspeed_checkpoint(by_trainer, tmp_path):
    engine = trained("3-bf16")
    expected, state = engines.masters(engine), engines.seen(engine)
    engine.save_checkpoint(str(tmp_path))
    before = state["embed.weight"].clone()
    edit(state["embed.weight"])
    del state["head.weight"]
    engines.written(tmp_path / "model.safetensors", save_file, state)
    if by_trainer:  # It writes both at once, so they are one save.
        (tmp_path / "trainer_state.json").touch()
        expected["embed.weight"] = torch.where(
            before == state["embed.weight"], expected["embed.weight"], state["embed.weight"]
        )
        for verb in (zeroload.load, zeroload.resume):
            other = engines.engine("3-bf16", seed=5)
            verb(other, tmp_path)
            assert_same(engines.masters(other), expected)
    else:
        with engines.all_raise(zeroload.CheckpointError, "holds two saves"):
            zeroload.load(engine, tmp_path)
