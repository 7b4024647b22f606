"""Whole tensors: `state_dict` and `stream`; and `verify`."""

import weakref

import pytest
import torch
import torch.distributed as dist

import zeroload
from tests.support import engines, internals
from tests.support.engines import MAIN_SETUPS, all_raise, assert_same, seen, step
from tests.support.models import weights


@pytest.mark.ranks(3)
@pytest.mark.parametrize("method", ["direct", "gather"])
@pytest.mark.parametrize("setup", ["2-bf16", "3-bf16"])
def test_a_state_dict_is_a_copy_on_one_rank(setup, method):
    engine = engines.engine(setup, lr=0.1)
    expected = seen(engine)
    states = [zeroload.state_dict(engine, method=method), zeroload.state_dict(engine, rank=2, method=method)]
    step(engine)
    for rank, state in zip((0, 2), states, strict=True):
        assert_same(state, expected if dist.get_rank() == rank else {})
        if state:
            assert list(state) == list(weights())
            assert state["head.weight"] is state["embed.weight"]
    with all_raise(ValueError, "from 0 to 2"):
        zeroload.state_dict(engine, rank=3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("method", ["direct", "gather"])
def test_a_stream_holds_a_few_tensors_at_a_time_and_can_be_left(method, monkeypatch):
    internals.shrink(monkeypatch, batch_bytes=64)
    engine = engines.engine("3-bf16")
    expected, alive = seen(engine), []
    for name, tensor in zeroload.stream(engine, method=method):
        assert torch.equal(tensor.cpu(), expected[name])
        alive.append(weakref.ref(tensor))
        assert len({id(ref()) for ref in alive if ref() is not None}) <= 6
    assert len(alive) == len(expected)
    next(zeroload.stream(engine, method=method))
    step(engine)
    assert zeroload.verify(engine, expected).ok


@pytest.mark.ranks(2)
def test_a_moving_average_in_a_second_model(monkeypatch):
    internals.shrink(monkeypatch, batch_bytes=64)
    student, average = engines.engine("3-fp32", lr=0.1), engines.engine("3-fp32", seed=1, optimizer=None)
    expected = seen(average)
    for _ in range(3):
        step(student)
        for (name, new), (_, old) in zip(zeroload.stream(student), zeroload.stream(average), strict=True):
            if new.is_floating_point():
                zeroload.load(average, {name: 0.9 * old + 0.1 * new}, strict=False)
        expected |= {
            name: 0.9 * expected[name] + 0.1 * new for name, new in seen(student).items() if new.is_floating_point()
        }
    assert_same(seen(average), expected)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("on_one_rank", [False, True])
@pytest.mark.parametrize("setup", MAIN_SETUPS)
def test_verify_finds_one_wrong_element_anywhere(setup, on_one_rank):
    def verify(state, **options):
        return zeroload.verify(engine, None if on_one_rank and dist.get_rank() else state, **options)

    engine, state = engines.engine(setup), weights()
    state["gain.shift"][0] = float("nan")
    zeroload.load(engine, state)
    assert verify(state).ok
    for name in ("body.0.weight", "gain.scalar", "gain.count", "head.weight"):
        changed = state[name].clone()
        changed.view(-1)[-1] += 1
        diff = verify(state | {name: changed})
        assert (diff.ok, bool(diff), diff.different) == (False, False, [name])
    other = state | {"body.0.bias": torch.zeros(6), "extra": torch.zeros(1)}
    del other["frozen.bias"]
    diff = verify(other)
    assert (diff.different, diff.missing_keys, diff.unexpected_keys) == (["body.0.bias"], ["frozen.bias"], ["extra"])
    assert not verify(other, on_mismatch="skip").ok
    assert verify(other, on_mismatch="skip", strict=False).ok


@pytest.mark.ranks(2)
def test_verify_sees_a_replica_that_has_drifted():
    engine = engines.engine("2-bf16")
    zeroload.load(engine, weights())
    if dist.get_rank() == 1:
        engine.module.frozen.weight.data[0, 0] += 1
    assert zeroload.verify(engine, weights()).different == ["frozen.weight"]
