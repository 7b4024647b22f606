"""`Average`, against one that is kept in plain PyTorch."""

import copy

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel

import zeroload
from tests.support import engines, internals
from tests.support.engines import all_raise, assert_same, seen, snapshot, step
from tests.support.models import Net, Stack, weights


def warming_up(updates):
    return min(0.95, (1 + updates) / (10 + updates))


def exact(engine):
    found = seen(engine) | engines.masters(engine)
    return {n: v.float() if v.is_floating_point() else v for n, v in found.items()} | {
        "head.weight": found["embed.weight"].float()
    }


def train(folder, setup, last_step):
    engine = engines.engine(setup, lr=0.01)
    report = zeroload.resume(engine, folder / "run", missing_ok=True)
    if not report:
        zeroload.load(engine, weights())
    average = zeroload.Average(engine, warming_up)
    if report:
        zeroload.load(average, folder / "average", tag=f"step{report.global_steps}")
    while engine.global_steps < last_step:
        step(engine)
        average.update()
    zeroload.save(average, folder / "average", tag=f"step{last_step}", max_shard_size=400)
    zeroload.save(engine, folder / "run", resumable=True, tag=f"step{last_step}")
    return average.updates


def test_fifty_steps_with_a_resume_on_other_ranks(on_ranks, tmp_path):
    assert on_ranks(3, train, folder=tmp_path, setup="3-fp32", last_step=23) == [23] * 3
    assert on_ranks(2, train, folder=tmp_path, setup="2-fp32", last_step=50) == [50] * 2

    plain = Net()
    plain.load_state_dict(weights())
    optimizer = torch.optim.Adam(plain.parameters(), lr=0.01)
    truth = AveragedModel(plain, avg_fn=lambda old, new, n: warming_up(n - 1) * old + (1 - warming_up(n - 1)) * new)
    truth.update_parameters(plain)
    for _ in range(50):
        optimizer.zero_grad()
        plain(Net.batch()).backward()
        optimizer.step()
        truth.update_parameters(plain)
    found = {n: v for path in (tmp_path / "average/step50").glob("*.safetensors") for n, v in load_file(path).items()}
    torch.testing.assert_close(found | {"head.weight": found["embed.weight"]}, dict(truth.module.state_dict()))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("setup", "device"), [("0-bf16", None), ("2-bf16", None), ("3-bf16", None), ("3-fp16-offload", "cpu")]
)
def test_it_follows_the_masters_and_is_applied_without_a_trace(setup, device, monkeypatch):
    internals.shrink(monkeypatch, chunk_bytes=64)
    engine, twin = engines.engine(setup, lr=0.05), engines.engine(setup, lr=0.05)
    average, expected = zeroload.Average(engine, 0.75, device), exact(engine)
    for _ in range(3):
        for one in (engine, twin):
            step(one)
            one.module.gain.shift += 0.5
            one.module.gain.count += 1
        average.update()
        expected = {n: expected[n].lerp(v, 0.25) if v.is_floating_point() else v for n, v in exact(engine).items()}
    assert_same(zeroload.state_dict(average, rank=None), expected)
    for one in (engine, twin):
        one.module.gain.shift += dist.get_rank()
    with pytest.raises(KeyError), average.applied():
        inside = seen(engine)
        raise KeyError
    assert_same(inside, {name: expected[name].to(value.dtype) for name, value in inside.items()})
    for _ in range(2):
        assert_same(snapshot(engine), snapshot(twin))
        step(engine)
        step(twin)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", ["2-bf16", "3-bf16"])
def test_it_serves_as_model_and_as_source_and_leaves_its_model_alone(setup, tmp_path):
    engine, other = engines.engine(setup), engines.engine("3-fp32", seed=1)
    average, second, before = zeroload.Average(engine), zeroload.Average(other), snapshot(engine)
    average.update()
    zeroload.load(average, weights())
    assert zeroload.verify(average, weights()) and not zeroload.verify(engine, average)
    assert_same(dict(zeroload.stream(average)), weights())
    zeroload.load(other, average)
    engines.assert_holds(other, weights())
    zeroload.load(second, average)
    assert second.updates == 1 and zeroload.verify(second, weights())

    zeroload.save_async(average, tmp_path / "one.bin").result()
    assert_same(torch.load(tmp_path / "one.bin"), weights())
    engines.written(tmp_path / "converted", lambda path: zeroload.convert(tmp_path / "one.bin", path))
    second.update()
    zeroload.load(second, tmp_path / "converted")
    assert second.updates == 1

    zeroload.blend(average, weights(seed=2), 0.5, include="body")
    halfway = weights()["body.0.bias"].lerp(weights(seed=2)["body.0.bias"], 0.5)
    assert torch.equal(zeroload.state_dict(average, rank=None)["body.0.bias"], halfway)
    assert_same(snapshot(engine), before)


@pytest.mark.ranks(2, hardware="cpu")
def test_what_would_mix_it_up_with_the_run_is_refused(tmp_path):
    engine = engines.engine("3-bf16", lr=0.1)
    average = zeroload.Average(engine)
    step(engine)
    zeroload.save(engine, tmp_path / "run", resumable=True)
    before = snapshot(engine)
    for call in (
        lambda: zeroload.save(average, tmp_path / "out", resumable=True),
        lambda: zeroload.resume(average, tmp_path / "run"),
        lambda: zeroload.load(average, weights(), reset_optimizer=True),
    ):
        with all_raise(ValueError, "an Average has none"):
            call()
    with all_raise(ValueError, "every rank must pass it"):
        zeroload.load(engine, None if dist.get_rank() else average)
    with average.applied():
        for call in (
            engine.step,
            average.update,
            average.applied().__enter__,
            lambda: engine.save_checkpoint(tmp_path / "theirs"),
            lambda: zeroload.load(engine, weights()),
            lambda: zeroload.resume(engine, tmp_path / "run"),
            lambda: zeroload.save(engine, tmp_path / "run", resumable=True),
        ):
            with all_raise(zeroload.ZeroloadError, "inside Average.applied"):
                call()
    average.decay = lambda updates: 1.01
    with all_raise(ValueError, "decay must be from 0 to 1"):
        average.update()
    assert average.updates == 0
    assert_same(snapshot(engine), before)
    step(engine)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("setup", ["2-fp32", "3-fp32-noinit"])
def test_one_that_was_made_before_the_engine_follows_it(setup):
    model = engines.build(setup)
    average, first = zeroload.Average(model, 0.5), {name: one.clone() for name, one in model.state_dict().items()}
    engine = engines.initialize(model, setup, lr=0.1)
    step(engine)
    average.update()
    expected = {n: first[n].to(v).lerp(v, 0.5) if v.is_floating_point() else v for n, v in seen(engine).items()}
    with average.applied():
        assert_same(seen(engine), expected)


def test_no_plain_optimizer_steps_while_it_is_applied_and_it_is_not_copied():
    model = Net()
    average, optimizer = zeroload.Average(model), torch.optim.SGD(model.parameters())
    with average.applied(), pytest.raises(zeroload.ZeroloadError, match=r"inside Average\.applied"):
        optimizer.step()
    optimizer.step()
    with pytest.raises(TypeError, match="would not follow the model"):
        copy.deepcopy(average)


@pytest.mark.parametrize("in_place", [False, True])
def test_only_a_load_into_the_model_changes_what_its_hooks_derive(in_place):
    def derive(module, _):
        peak = module.weight.abs().max()
        module.peak = module.peak.copy_(peak) if in_place else peak
        module.was_loaded = True

    model, source = nn.Linear(3, 2, bias=False), {"weight": torch.full((2, 3), 9.0)}
    model.register_buffer("peak", torch.tensor(1.0), persistent=False)
    model.register_load_state_dict_post_hook(derive)
    zeroload.load(zeroload.Average(model), source)
    zeroload.blend(model, source, 0.1)
    zeroload.verify(model, source)
    assert (model.peak, hasattr(model, "was_loaded")) == (1, False)
    zeroload.load(model, source)
    assert (model.peak, model.was_loaded) == (9, True)


def test_it_notices_that_its_model_has_changed():
    model = Stack(last=nn.Linear(7, 7))
    average = zeroload.Average(model, 0.5)
    expected = model.last.bias.detach().lerp(torch.ones(7), 0.5)
    model.last.bias = nn.Parameter(torch.ones(7))  # The same name and shape, in other memory.
    average.update()
    assert torch.equal(zeroload.state_dict(average)["last.bias"], expected)
    model.embed = nn.Embedding(13, 7)
    for call in (average.update, average.applied().__enter__, lambda: zeroload.state_dict(average)):
        with pytest.raises(zeroload.MismatchError, match=r"resized.* embed\.weight"):
            call()
