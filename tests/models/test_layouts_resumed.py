"""A run goes on in any layout from any other, since its state is saved under the unsplit model's names."""

import pytest
import torch
from safetensors.torch import load_file

import zeroload
from tests.support import engines
from tests.support.engines import assert_same
from tests.support.layouts import TOKENS, Case, loss_of

RATE = 0.01


def adam_in_plain_pytorch(case, steps):
    model = case.plain()
    model.load_state_dict(case.weights())
    optimizer = torch.optim.Adam(model.parameters(), RATE, eps=1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model(TOKENS)).backward()
        optimizer.step()
    return model.state_dict()


def engine_of(case):
    return case.engine(optimizer={"params": {"lr": RATE, "eps": 1e-3}})


def saved_state(engine, folder):
    zeroload.save(engine, folder, resumable=True, dtype=torch.float32)
    files = [folder / "model.safetensors", *folder.glob("training-state-*/optimizer*")]
    return {f"{file.stem} {name}": value for file in files for name, value in load_file(file).items()}


def goes_on(before, after, folder, theirs):
    engine = engine_of(before)
    zeroload.load(engine, before.weights())
    before.step(engine, 2)
    state = saved_state(engine, folder / "ours")
    assert sum("exp_avg_sq" in name and bool(value.any()) for name, value in state.items()) > 10
    run = before.save_checkpoint(engine, folder) if theirs else folder / "ours"
    before.step(engine)
    unbroken = zeroload.state_dict(engine, dtype=torch.float32, rank=None)
    engines.destroy_all()

    engine = engine_of(after)
    report = zeroload.resume(engine, run)
    assert (report.global_steps, report.fresh_keys) == (2, [])
    if before.layout in ("pipeline", "autotp"):
        assert "world_size" not in report.changed
    if before.layout == after.layout == "autotp":
        assert "train_batch_size" not in report.changed
    assert_same(saved_state(engine, folder / "again"), state)
    after.step(engine)
    resumed = zeroload.state_dict(engine, dtype=torch.float32, rank=None)
    if before == after:
        assert_same(resumed, unbroken)
    if before.layout not in ("moe", "autoep", "sequence"):  # These scale gradients by the size of their groups.
        torch.testing.assert_close(resumed, adam_in_plain_pytorch(before, 3), rtol=0, atol=2e-5)


@pytest.mark.ranks(2)
def test_from_a_pipeline_to_tensor_parallelism(tmp_path):
    goes_on(Case("pipeline", "1-fp32"), Case("autotp", "2-fp32"), tmp_path, theirs=False)


@pytest.mark.slow
@pytest.mark.ranks(4, hardware="cpu")
@pytest.mark.parametrize("theirs", [False, True], ids=["resumable", "save_checkpoint"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (Case("pipeline", "1-fp32"), Case("pipeline", "0-fp32", ways=4)),
        (Case("autotp", "3-fp32"), Case("autotp", "1-fp32", ways=4)),
        (Case("autotp", "2-fp32"), Case("hpz", "3-fp32")),
        (Case("sequence", "3-fp32"), Case("subgroups", "3-fp32")),
        (Case("moe", "2-bf16"), Case("moe", "2-bf16")),
        (Case("moe", "2-fp32"), Case("moe", "0-fp32", ways=4)),
        (Case("autoep", "3-bf16"), Case("autoep", "3-bf16")),
        (Case("autoep", "3-fp32"), Case("autoep", "2-fp32", ways=4)),
    ],
    ids=str,
)
def test_on_four_ranks(before, after, theirs, tmp_path):
    goes_on(before, after, tmp_path, theirs)
