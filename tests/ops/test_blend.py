"""`blend`, and `load` from a live model."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import zeroload
from tests.support import engines, internals
from tests.support.engines import all_raise, assert_holds, assert_same, seen, snapshot, written
from tests.support.models import Net, Stack, untied, weights


def on_a_grid(seed, make=Net):
    """Values of 12 bits. A blend by a quarter is exact in fp32 by any formula, and no 16-bit type holds it."""
    state = weights(make, seed)
    for value in state.values():
        if value.is_floating_point():
            value.mul_(4096).round_().div_(4096)
    return state


def mixed(old, new, alpha=0.25):
    return {
        name: (1 - alpha) * value.double() + alpha * new[name].double() if value.is_floating_point() else new[name]
        for name, value in old.items()
    }


def holding(setup, state, **changes):
    """The engine, and its most exact copy of each tensor."""
    engine = engines.engine(setup, **changes)
    zeroload.load(engine, state)
    exact = seen(engine) | (engines.masters(engine) if "optimizer" not in changes else {})
    return engine, exact | {"head.weight": exact["embed.weight"]}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("setup", [*engines.MAIN_SETUPS, "1-fp16", "3-fp32", "3-bf16-offload-offloadparam"])
def test_the_masters_are_blended_and_the_next_step_keeps_it(setup, tmp_path):
    engine, expected = holding(setup, on_a_grid(1))
    path = written(tmp_path / "other.safetensors", save_file, untied(on_a_grid(2)))
    zeroload.blend(engine, path, 0.25)
    assert_holds(engine, mixed(expected, on_a_grid(2)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["mapping", "one rank", "exchange", "gather", "2-fp32", "3-fp32", "3-bf16"])
@pytest.mark.parametrize("setup", ["2-bf16", "3-bf16"])
def test_from_any_source(setup, way, monkeypatch):
    internals.shrink(monkeypatch, chunk_bytes=64, bucket_bytes=256)
    engine, expected = holding(setup, on_a_grid(1))
    source = given = on_a_grid(2)
    if way[0].isdigit():
        source = holding(way, given)[0]
        given = seen(source)
    method = way if way in ("exchange", "gather") else "auto"
    zeroload.blend(engine, None if way == "one rank" and dist.get_rank() else source, 0.25, method=method)
    assert_holds(engine, mixed(expected, given))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("setup", ["3-bf16", "3-fp16", "0-bf16"])
def test_between_models_that_are_partitioned_alike_no_parameter_is_sent_and_it_is_rounded_once(setup):
    policy, _ = holding(setup, on_a_grid(2))
    reference, old = holding(setup, on_a_grid(1), optimizer=None)
    report = zeroload.blend(reference, policy, 0.3, exclude=["gain.shift", "gain.count"])
    exact = {name: old[name].float().lerp(new.float(), 0.3).to(new.dtype) for name, new in seen(policy).items()}
    assert_same(seen(reference), exact | {name: old[name] for name in ("gain.shift", "gain.count")})
    assert report.method == "direct"
    assert zeroload.load(reference, policy, exclude=["gain.shift", "gain.count"]).method == "direct"
    zeroload.load(reference, policy)
    assert_same(seen(reference), seen(policy))


@pytest.mark.ranks(2)
def test_a_weight_that_was_set_by_hand_wins_over_its_master():
    engine, expected = holding("2-bf16", on_a_grid(1))
    engine.module.body[0].weight.data[4, 6] = expected["body.0.weight"][4, 6] = 3
    zeroload.blend(engine, on_a_grid(2), 0.25)
    assert_holds(engine, mixed(expected, on_a_grid(2)))


@pytest.mark.ranks(2)
def test_what_does_not_fit_changes_nothing_and_the_next_call_works():
    engine, expected = holding("3-bf16", on_a_grid(1))
    before, other = snapshot(engine), on_a_grid(2)
    part = {"body.0.bias": other["body.0.bias"]}
    for kind, match, source, alpha in [
        (zeroload.MismatchError, "Missing from the source", part, 0.25),
        (zeroload.MismatchError, "Not in the model.*more", other | {"more": torch.ones(1)}, 0.25),
        (zeroload.MismatchError, r"\[6\] in the source and \[5\]", other | {"body.0.bias": torch.ones(6)}, 0.25),
        (ValueError, "alpha must be from 0 to 1", other, 1.5),
        (ValueError, "alpha must be from 0 to 1", other, float("nan")),
        (TypeError, "alpha must be a number", other, "0.5"),
        (zeroload.RankError, "disagree on the alpha", other, dist.get_rank() / 2),
    ]:
        with all_raise(kind, match):
            zeroload.blend(engine, source, alpha)
    zeroload.blend(engine, other, 0, exclude="gain.count")
    assert_same(snapshot(engine), before)
    zeroload.blend(engine, part, 0.25, strict=False)
    assert_holds(engine, expected | mixed({"body.0.bias": expected["body.0.bias"]}, part))
    zeroload.blend(engine, other, 1)
    assert_holds(engine, other)


@pytest.mark.ranks(2)
def test_a_vocabulary_that_has_grown_is_blended_in_its_first_rows():
    engine, expected = holding("2-bf16", on_a_grid(1))
    smaller = on_a_grid(2, lambda: Net(9))
    zeroload.blend(engine, smaller, 0.25, on_mismatch="resize")
    padded = torch.cat([smaller["embed.weight"], expected["embed.weight"][9:]])
    assert_holds(engine, mixed(expected, smaller | {"embed.weight": padded, "head.weight": padded}))


@pytest.mark.parametrize("as_parameter", [False, True])
def test_a_mask_keeps_its_infinities(as_parameter):
    model, old, new = (
        nn.Module(),
        torch.tensor([-torch.inf, -torch.inf, 1, 1]),
        torch.tensor([-torch.inf, 3, 3, torch.inf]),
    )
    model.mask = nn.Parameter(old.clone(), requires_grad=False) if as_parameter else nn.Buffer(old.clone())
    zeroload.blend(model, {"mask": new}, 0.25)
    assert torch.equal(model.mask, 0.75 * old + 0.25 * new)


def test_memory_that_two_parameters_share_is_blended_once():
    def make():
        model = Stack(encode=nn.Linear(7, 5), decode=nn.Linear(5, 7), row=nn.Linear(7, 1))
        model.decode.weight.data, model.row.weight.data = model.encode.weight.data.T, model.encode.weight.data[3:4]
        return model

    model, old, new = make(), on_a_grid(1, make), on_a_grid(2, make)
    model.load_state_dict(old)
    zeroload.blend(model, new, 0.25)
    assert_same(model.state_dict(), {name: value.float() for name, value in mixed(old, new).items()})


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float16, torch.float64, torch.complex64])
def test_other_types(dtype):
    model, old, new = nn.Module(), torch.tensor([1.0, 8, 48]), torch.tensor([5.0, 24, 112])
    model.weight = nn.Parameter(old.to(dtype))
    zeroload.blend(model, {"weight": new.to(dtype)}, 0.25)
    assert model.weight.to(torch.complex128).tolist() == [2, 12, 64]
