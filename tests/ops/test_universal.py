"""`convert(to="deepspeed")`: DeepSpeed and the stock Trainer go on with our saves."""

import argparse
import functools
import os
from pathlib import Path

import peft
import pytest
import torch

import zeroload
from tests.hf.test_trainer import assert_close, train
from tests.support import engines, training
from tests.support import transformers_models as hf
from tests.support.engines import step
from tests.support.models import Net, weights
from zeroload import cli

pytestmark = pytest.mark.cpu_only
UNIVERSAL = {"checkpoint": {"load_universal": True}}
CLIENT_STATE = {"epoch": 3, "options": argparse.Namespace(out=Path("run"))}


def start(setup, schedule, **changes):
    if schedule == "torch":
        made = functools.partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=5)
        changes |= {"scheduler": None, "arguments": {"lr_scheduler": made}}
    return training.start(setup, **changes)


def two_steps_and_two_more(folder, setup, schedule, writer):
    step(engine := start(setup, schedule), 2)
    engine.module.gain.shift += 1
    training.save(engine, folder, writer, client_state=CLIENT_STATE)
    step(engine, 2)
    return training.progress(engine)


def two_more(folder, setup, schedule):
    engine, ours = start(setup, schedule, **UNIVERSAL), start(setup, schedule, seed=1)
    client_state = engine.load_checkpoint(folder)[1]
    assert {key: client_state[key] for key in CLIENT_STATE} == CLIENT_STATE
    zeroload.resume(ours, folder)
    for one in (engine, ours):
        step(one, 2)
    return training.progress(engine), training.progress(ours)


@pytest.mark.parametrize(
    ("saved", "resumed", "ranks", "schedule", "writer"),
    [
        ("3-fp32", "3-fp32", 3, "deepspeed", "zeroload"),
        ("3-fp32", "2-fp32", 3, "torch", "zeroload"),
        ("2-fp32", "3-fp32", 3, "torch", "deepspeed"),
        ("3-bf16", "3-bf16", 2, "deepspeed", "zeroload"),
    ],
)
def test_deepspeed_goes_on_with_it(saved, resumed, ranks, schedule, writer, on_ranks, tmp_path):
    expected = on_ranks(
        2, two_steps_and_two_more, folder=tmp_path / "run", setup=saved, schedule=schedule, writer=writer
    )[0]
    assert cli.main(["convert", str(tmp_path / "run"), str(tmp_path / "out"), "--to", "deepspeed"]) == 0
    for actual in on_ranks(ranks, two_more, folder=tmp_path / "out", setup=resumed, schedule=schedule)[0]:
        training.assert_close(actual | {"samples": 0}, expected | {"samples": 0})


@pytest.mark.parametrize(
    ("kind", "adapter"),
    [
        ("mixtral", None),
        pytest.param("tied", None, marks=pytest.mark.slow),
        ("llama", peft.LoraConfig(r=3, target_modules=["q_proj"], modules_to_save=["lm_head"])),
    ],
)
def test_the_stock_trainer_goes_on_with_it(kind, adapter, on_ranks, tmp_path):
    hf.tiny(kind, num_hidden_layers=1, intermediate_size=16).save_pretrained(tmp_path / "base")
    unbroken = on_ranks(2, train, folder=tmp_path, adapter=adapter)[0]
    zeroload.convert(tmp_path / "run/checkpoint-2", tmp_path / "theirs", to="deepspeed")
    options = {"resume": tmp_path / "theirs", "out": "stock", "config": UNIVERSAL, "save_strategy": "no"}
    assert_close(on_ranks(3, train, folder=tmp_path, adapter=adapter, ours=False, **options)[0], unbroken)


def test_a_subclass_keeps_its_buffers(tmp_path):
    model = hf.tiny("llama")
    model.register_buffer("center", torch.tensor(5.0))
    zeroload.save(model, tmp_path / "run", resumable=True, optimizer=torch.optim.Adam(model.parameters()))
    zeroload.convert(tmp_path / "run", tmp_path / "out", to="deepspeed", tag="start")
    assert torch.load(tmp_path / "out/start/mp_rank_00_model_states.pt")["module"] == {"center": 5}


def save_with_sgd(folder):
    model = engines.build("3-fp32")
    optimizer = torch.optim.SGD(model.body.parameters(), lr=0.1, momentum=0.9)
    step(
        engine := engines.initialize(
            model, "3-fp32", arguments={"optimizer": optimizer}, zero_allow_untested_optimizer=True
        )
    )
    zeroload.save(engine, folder, resumable=True)


def test_refusals_leave_nothing_behind(on_ranks, tmp_path):
    on_ranks(2, save_with_sgd, folder=tmp_path / "sgd")
    with pytest.raises(zeroload.UnsupportedError, match=r"two moments of Adam.*SGD"):
        zeroload.convert(tmp_path / "sgd", tmp_path / "out", to="deepspeed")
    with pytest.raises(zeroload.CheckpointError, match="holds only weights"):
        zeroload.convert(weights(Net), tmp_path / "out", to="deepspeed")
    with pytest.raises(zeroload.CheckpointError, match="needs a new or empty folder"):
        zeroload.convert(tmp_path / "sgd", tmp_path / "sgd", to="deepspeed")
    for name, value in {"dtype": "bf16", "include": [], "exclude": []}.items():
        with pytest.raises(ValueError, match=f"leave {name} out"):
            zeroload.convert(tmp_path / "sgd", tmp_path / "out", to="deepspeed", **{name: value})
    assert os.listdir(tmp_path) == ["sgd"]
