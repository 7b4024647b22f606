"""DeepSpeed's Muon, whose momentum the engine keeps."""

import pytest
import torch

import zeroload
from tests.support import engines
from tests.support.engines import all_raise, assert_same
from tests.support.models import weights
from tests.support.training import assert_close, progress


def step(engine, times=1):
    with torch.compiler.set_stance("force_eager"):  # Compiling Muon's update takes a minute.
        engines.step(engine, times)


def start(setup, seed=0, **changes):
    model = engines.build(setup)
    zeroload.load(model, weights(seed=seed))
    changes |= {"optimizer": {"type": "Muon"}, "zero_allow_untested_optimizer": True}
    changes = engines.merged({"zero_optimization": {"reduce_scatter": False}}, changes)
    return engines.initialize(model, setup, 0.01, {"model_parameters": "one group"}, **changes)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize(
    ("setup", "in_memory"),
    [
        ("3-bf16-subgroups", False),
        ("3-bf16-offload", True),
        *((setup, False) for setup in ("2-bf16", "2-bf16-roundrobin", "2-bf16-offload", "1-bf16-fp32grads", "0-fp32")),
    ],
)
def test_muon_goes_on_bit_for_bit(setup, in_memory, tmp_path):
    options = {"zero_optimization": {"save_muon_momentum_buffer_in_memory": in_memory}}
    old, new = start(setup, **options), start(setup, seed=1, **options)
    step(old, 3)
    zeroload.save(old, tmp_path / "ours", resumable=True)
    old.save_checkpoint(str(tmp_path / "theirs"))
    with all_raise(zeroload.UnsupportedError, "load_checkpoint"):
        zeroload.resume(new, tmp_path / "theirs")
    assert zeroload.resume(new, tmp_path / "ours").fresh_keys == []
    for engine in (old, new):
        step(engine, 3)
    assert_same(progress(new), progress(old))


def three_steps_and_two_more(folder, setup):
    engine = start(setup)
    step(engine, 3)
    zeroload.save(engine, folder, resumable=True)
    step(engine, 2)
    return engines.masters(engine)


def two_more(folder, setup):
    engine = start(setup, seed=1)
    zeroload.resume(engine, folder)
    step(engine, 2)
    return engines.masters(engine)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("old", "new"), [("2-fp32", "3-fp32"), ("3-fp32", "1-fp32")])
def test_muon_goes_on_on_other_ranks_and_at_another_stage(old, new, on_ranks, tmp_path):
    expected = on_ranks(3, three_steps_and_two_more, folder=tmp_path, setup=old)[0]
    assert_close(on_ranks(2, two_more, folder=tmp_path, setup=new)[0], expected)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("setup", ["3-fp32", "2-fp32"])
def test_a_reset_part_starts_as_under_a_new_muon(setup):
    used, new = start(setup), start(setup)
    step(used, 3)
    zeroload.load(new, used)
    zeroload.load(used, used, include="body.0", reset_optimizer=True)
    for engine in (used, new):
        step(engine)
    assert_close(*({k: v for k, v in engines.masters(one).items() if "body.0" in k} for one in (used, new)))
