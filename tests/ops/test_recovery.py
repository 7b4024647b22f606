"""A damaged newest tag is an error that names the whole ones, and `fallback=True` goes back to them."""

import shutil

import pytest
import torch

import zeroload
from tests.support import damage, engines, training
from tests.support.engines import all_raise, on_first_rank, step
from tests.support.folders import tags_in
from zeroload import CheckpointError

HARM = {
    "a moment": lambda tag: damage.flip(damage.state_file(tag)),
    "the weights": lambda tag: damage.flip(tag / "model.safetensors"),
    "the record": lambda tag: damage.flip(next(tag.glob("*/state.json"))),
    "a lost file": lambda tag: damage.state_file(tag).unlink(),
    "a lost tag": shutil.rmtree,
}


def train(engine, run, steps, **options):
    for _ in range(steps):
        step(engine)
        zeroload.save(engine, run, resumable=True, tag=f"step{engine.global_steps}", **options)
    return engine


def harm(run, *tags, how="a moment"):
    with on_first_rank() as first:
        for tag in tags if first else ():
            HARM[how](run / tag)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("how", HARM)
def test_it_goes_on_from_the_newest_whole_tag_as_the_unbroken_run_did(how, tmp_path):
    unbroken = train(training.start("3-bf16"), tmp_path, 4)
    harm(tmp_path, "step4", how=how)
    harm(tmp_path, "step3")
    with all_raise(CheckpointError, r"These tags are whole, and tag= picks one: step2, step1\."):
        zeroload.resume(training.start("3-bf16"), tmp_path, missing_ok=True)
    engine = training.start("3-bf16", seed=3)
    report = zeroload.resume(engine, tmp_path, fallback=True)
    assert (report.global_steps, list(report.passed_over)) == (2, ["step4", "step3"])
    assert "optimizer.exp_avg.safetensors is damaged" in report.passed_over["step3"]
    assert "step4" in repr(report)
    step(engine, 2)
    engines.assert_same(training.progress(engine), training.progress(unbroken))


@pytest.mark.ranks(3)
def test_a_run_with_no_whole_tag_is_never_a_fresh_start(tmp_path):
    engine = training.start("2-bf16")
    assert zeroload.resume(engine, tmp_path / "run", fallback=True, missing_ok=True) is None
    train(engine, tmp_path / "run", 2)
    assert zeroload.resume(engine, tmp_path / "run", fallback=True).passed_over == {}
    harm(tmp_path / "run", "step1", "step2")
    with all_raise(CheckpointError, r"(?s)No tag of the run can be resumed.*step2: .*step1: "):
        zeroload.resume(engine, tmp_path / "run", fallback=True, missing_ok=True)


@pytest.mark.ranks(2, hardware="cpu")
def test_a_model_that_does_not_fit_is_no_reason_to_go_back(tmp_path):
    train(training.start("3-bf16"), tmp_path, 2)
    with all_raise(zeroload.MismatchError):
        zeroload.resume(training.start("3-bf16", make=lambda: engines.Net(13)), tmp_path, fallback=True)


@pytest.mark.ranks(2, hardware="cpu")
def test_deepspeeds_own_tags(tmp_path):
    engine = training.start("3-bf16")
    for _ in range(2):
        step(engine)
        engine.save_checkpoint(tmp_path)
    with on_first_rank() as first:
        if first:
            next(tmp_path.glob("global_step2/*optim_states.pt")).write_bytes(b"")
    report = zeroload.resume(training.start("3-bf16"), tmp_path, fallback=True)
    assert (report.global_steps, list(report.passed_over)) == (1, ["global_step2"])


@pytest.mark.ranks(2, hardware="cpu")
def test_a_damaged_tag_does_not_count_for_keep_and_is_replaced_when_its_step_comes(tmp_path):
    train(training.start("3-bf16"), tmp_path, 4)
    harm(tmp_path, "step3", "step4")
    zeroload.resume(engine := training.start("3-bf16"), tmp_path, fallback=True)
    train(engine, tmp_path, 1, keep=2)
    assert tags_in(tmp_path) >= {"step2", "step3"}
    train(engine, tmp_path, 1, keep=2)
    assert tags_in(tmp_path) == {"step3", "step4"}
    for tag in tags_in(tmp_path):
        assert zeroload.resume(training.start("3-bf16"), tmp_path, tag=tag).global_steps == int(tag[-1])


@pytest.mark.ranks(2, hardware="cpu")
def test_keep_never_removes_the_last_whole_state_on_account_of_a_damaged_one(tmp_path):
    engine = train(training.start("3-bf16"), tmp_path, 2)
    harm(tmp_path, "step2")
    zeroload.save(engine, tmp_path, tag="weights", keep=2)
    assert zeroload.resume(training.start("3-bf16"), tmp_path, fallback=True).global_steps == 1


@pytest.mark.ranks(2, hardware="cpu")
def test_damage_in_the_last_file_that_is_read_leaves_the_schedule_able_to_go_back(tmp_path):
    def start():
        schedule = {"lr_scheduler": lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)}
        return training.start("3-bf16", scheduler=None, arguments=schedule)

    train(start(), tmp_path, 2)
    with on_first_rank() as first:
        if first:
            damage.flip(damage.state_file(tmp_path / "step2", "random"))
    assert zeroload.resume(start(), tmp_path, fallback=True).global_steps == 1
    with all_raise(CheckpointError, "has no tag 'step0'"):
        zeroload.resume(start(), tmp_path, tag="step0", fallback=True)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("how", ["a moment", "the record"])
def test_a_tag_that_was_passed_over_never_takes_a_whole_ones_place(how, tmp_path):
    train(training.start("3-bf16"), tmp_path, 2)
    harm(tmp_path, "step2", how=how)
    zeroload.resume(engine := training.start("3-bf16"), tmp_path, fallback=True)
    step(engine)
    train(engine, tmp_path, 1, keep=2)
    assert tags_in(tmp_path) == {"step1", "step2", "step3"}
