"""Optimizers other than Adam resume exactly in the same set-up, and in another where their state can be divided."""

import bitsandbytes
import pytest
import schedulefree
import torch
import torch.distributed as dist
import transformers
from torch import nn

import zeroload
from tests.support import engines
from tests.support.engines import all_raise, assert_same, step
from tests.support.models import Stack, weights
from tests.support.training import assert_close, progress
from zeroload import UnsupportedError


class Counting(torch.optim.Optimizer):
    """It has state in every place where an optimizer can, and each rank's is its own."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        seen = self.state["all"]["seen"] = self.state["all"].get("seen", 0) + 1
        for group in self.param_groups:
            group["turns"] = group.get("turns", 0) + 1
            for one in (one for one in group["params"] if one.grad is not None):
                norms = self.state[one].setdefault("history", {"norms": []})["norms"]
                norms.append(one.grad.norm())
                one.sub_(one.grad / (1 + sum(norms)) * group["lr"] / (self.calls + group["turns"] + seen))


class Normalizing(torch.optim.Optimizer):
    """Its one number looks like a step count, but differs between ranks."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for one in (one for one in group["params"] if one.grad is not None):
                total = self.state[one]["total"] = self.state[one].get("total", 1.0) + one.grad.norm().item()
                one.sub_(one.grad * group["lr"] / total)


class Waiting(torch.optim.Optimizer):
    """As D-Adaptation does, it counts in its groups, and only the steps that have a gradient."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "k": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for one in (one for one in group["params"] if one.grad is not None and one.grad.any()):
                group["k"] += 1
                one.sub_(one.grad * group["lr"] / group["k"])


OPTIMIZERS = {
    "adafactor": lambda groups: transformers.Adafactor(groups, 0.01, relative_step=False),
    "torch's adafactor": lambda groups: torch.optim.Adafactor(groups, 0.01),
    "8-bit": lambda groups: bitsandbytes.optim.AdamW8bit(groups, 0.01),
    "schedule-free": lambda groups: schedulefree.AdamWScheduleFree(groups, 0.01, eps=1e-3, warmup_steps=4),
    "counting": lambda groups: Counting(groups, 0.1),
    "waiting": lambda groups: Waiting(groups, 0.1),
    "normalizing": lambda groups: Normalizing(groups, 0.1),
}


def wide():
    """A rank's share is large enough for 8-bit state."""
    return Stack(up=nn.Linear(7, 1301), down=nn.Linear(1301, 7))


def start(name, setup, seed=0, frozen=False):
    model = engines.build(setup, wide)
    zeroload.load(model, {key: value / 20 for key, value in weights(wide, seed).items()})
    model.embed.requires_grad_(not frozen)
    trained = [one for one in model.parameters() if one.requires_grad]
    optimizer = OPTIMIZERS[name]([{"params": trained[:-1]}, {"params": trained[-1:]}])
    engine = engines.initialize(
        model,
        setup,
        arguments={"optimizer": optimizer, "lr_scheduler": torch.optim.lr_scheduler.LinearLR},
        zero_allow_untested_optimizer=True,
    )
    getattr(optimizer, "train", lambda: None)()
    return engine


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize(
    "setup", ["3-bf16", pytest.param("2-fp32", marks=pytest.mark.slow), pytest.param("0-fp32", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_goes_on_bit_for_bit(name, setup, tmp_path):
    old, new = start(name, setup), start(name, setup, seed=1)
    step(old, 3)
    zeroload.save(old, tmp_path, resumable=True)
    assert zeroload.resume(new, tmp_path).fresh_keys == []
    for engine in (old, new):
        step(engine, 3)
    assert_same(progress(new), progress(old))


@pytest.mark.ranks(3)
def test_through_a_background_save_and_a_conversion(tmp_path, hardware):
    old, new = start("8-bit", "3-bf16"), start("8-bit", "3-bf16", seed=1)
    step(old, 2)
    save = zeroload.save if hardware == "stand-ins" else lambda *a, **k: zeroload.save_async(*a, **k).result()
    save(old, tmp_path / "saved", resumable=True)
    zeroload.resume(new, tmp_path / "saved")
    for engine in (old, new):
        step(engine)
    assert_same(progress(new), progress(old))
    if hardware == "cpu":
        with engines.on_first_rank() as first:
            if first:
                zeroload.convert(tmp_path / "saved", tmp_path / "copy", resumable=True)
        zeroload.resume(new := start("8-bit", "3-bf16", seed=2), tmp_path / "copy")
        step(new)
        assert_same(progress(new), progress(old))


def three_steps_and_two_more(name, setup, folder):
    engine = start(name, setup)
    step(engine, 3)
    zeroload.save(engine, folder, resumable=True)
    step(engine, 2)
    return engines.masters(engine)


def two_more(name, setup, folder):
    engine = start(name, setup, seed=1)
    zeroload.resume(engine, folder)
    step(engine, 2)
    return engines.masters(engine)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("name", "old", "new"), [("schedule-free", "1-fp32", "2-fp32"), ("adafactor", "0-fp32", "0-fp32")]
)
def test_state_that_can_be_divided_or_is_whole_on_each_rank_goes_on_on_others(name, old, new, on_ranks, tmp_path):
    expected = on_ranks(3, three_steps_and_two_more, name=name, setup=old, folder=tmp_path)[0]
    assert_close(on_ranks(2, two_more, name=name, setup=new, folder=tmp_path)[0], expected)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("name", ["8-bit", "normalizing"])
def test_other_state_is_refused_in_another_set_up_before_anything_changes(name, tmp_path):
    old = start(name, "3-bf16")
    step(old, 2)
    with all_raise(UnsupportedError, "no trained parameter may be left out.*up.weight"):
        zeroload.save(old, tmp_path, resumable=True, exclude="up")
    zeroload.save(old, tmp_path, resumable=True)
    for new in (start(name, "2-bf16", seed=1), start(name, "3-bf16", seed=1, frozen=True)):
        before = engines.snapshot(new)
        with all_raise(UnsupportedError, f"same ranks.*world_size {dist.get_world_size()}, zero_stage 3"):
            zeroload.resume(new, tmp_path)
        assert_same(engines.snapshot(new), before)
        assert zeroload.resume(new, tmp_path, reset_optimizer=True).global_steps == 2


@pytest.mark.ranks(2, hardware="cpu")
def test_a_parameter_that_starts_training_under_a_schedule_free_optimizer_starts_from_its_weights(tmp_path):
    old = start("schedule-free", "2-fp32", frozen=True)
    step(old, 3)
    zeroload.save(old, tmp_path, resumable=True)
    new = start("schedule-free", "2-fp32", seed=1)
    assert zeroload.resume(new, tmp_path).fresh_keys == ["embed.weight"]
    before = engines.masters(new)["embed.weight"]
    step(new, 2)
    assert [group["k"] for group in new.optimizer.param_groups] == [5, 5]
    assert torch.equal(engines.masters(new)["embed.weight"][0], before[0])  # No sample has this token.

    new.optimizer.optimizer.eval()
    with all_raise(UnsupportedError, "eval mode"):
        zeroload.save(new, tmp_path, resumable=True)
