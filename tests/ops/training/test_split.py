"""The same holds where ranks have different parts of the model."""

import dataclasses

import pytest
import torch
import torch.distributed as dist

import zeroload
from tests.models.test_layouts_resumed import RATE, engine_of
from tests.support import engines
from tests.support.engines import all_raise, assert_same
from tests.support.layouts import TOKENS, Case, loss_of


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("case", [Case("pipeline", "1-fp32"), Case("autotp", "2-fp32")], ids=str)
def test_a_split_model_unfreezes_a_layer_on_its_own_base(case, tmp_path):
    plain, before = case.plain(), dataclasses.replace(case, frozen=("3",))
    plain.load_state_dict(case.weights())
    optimizer = torch.optim.Adam(plain.parameters(), RATE, eps=1e-3)
    for at in range(4):
        plain[3].requires_grad_(at >= 2)
        optimizer.zero_grad()
        loss_of(plain(TOKENS)).backward()
        optimizer.step()

    engine = engine_of(before)
    zeroload.load(engine, case.weights())
    before.step(engine, 2)
    zeroload.save(engine, tmp_path, resumable=True, trainable_only=True)
    engine = engine_of(case)
    with all_raise(zeroload.MismatchError, "other frozen weights.*9 differ"):
        zeroload.resume(engine, [case.weights(seed=2), tmp_path])
    zeroload.resume(engine, [case.weights(), tmp_path])
    case.step(engine, 2)
    torch.testing.assert_close(zeroload.state_dict(engine, rank=None), plain.state_dict(), rtol=0, atol=2e-5)


@pytest.mark.ranks(4, hardware="cpu")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "theirs"), [(Case("pipeline", "1-fp32"), False), (Case("autotp", "3-fp32"), True)], ids=str
)
def test_each_copy_of_a_split_model_gets_its_own_buffers(case, theirs, tmp_path):
    engine = engine_of(case)
    case.step(engine)
    expected = {name: buffer.fill_(dist.get_rank() // (1 + theirs)).clone() for name, buffer in engine.named_buffers()}
    run = case.save_checkpoint(engine, tmp_path) if theirs else tmp_path
    if not theirs:
        zeroload.save(engine, run, resumable=True)
    engines.destroy_all()
    engine = engine_of(case)
    zeroload.resume(engine, run)
    assert_same(dict(engine.named_buffers()), expected)
