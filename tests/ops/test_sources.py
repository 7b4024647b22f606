"""Every kind of source, into a partitioned engine."""

import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import zeroload
from tests.support import engines, internals
from tests.support.engines import all_raise, assert_holds, assert_same, on_first_rank, seen, step, written
from tests.support.folders import save_shards
from tests.support.models import Net, Stack, untied, weights
from zeroload.core import dtypes


def strided(state):
    def view(tensor):
        return tensor.t().contiguous().t() if tensor.dim() == 2 else torch.stack([tensor, tensor], -1)[..., 1]

    return {name: view(tensor) for name, tensor in state.items()}


WRITERS = {
    "safetensors": lambda state, path: save_file(untied(state), path),
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "strided": lambda state, path: torch.save(strided(state), path, pickle_protocol=5),
    "nested": lambda state, path: torch.save({"epoch": 3, "state_dict": state}, path),
    "prefixed": lambda state, path: torch.save({f"module._orig_mod.{name}": t for name, t in state.items()}, path),
    "shards": save_shards,
}


@pytest.mark.ranks(3)
def test_files(tmp_path):
    engine = engines.engine("3-bf16")
    for seed, (name, save) in enumerate(WRITERS.items()):
        zeroload.load(engine, written(tmp_path / name, save, weights(seed=seed)))
        assert_holds(engine, weights(seed=seed))
    zeroload.load(
        engine, written(tmp_path / "two", torch.save, {"model": weights(), "ema": weights(seed=9)}), key="ema"
    )
    assert_holds(engine, weights(seed=9))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("method", ["auto", "gather"])
@pytest.mark.parametrize("setup", ["2-bf16", "3-bf16"])
def test_mappings_on_all_ranks_or_on_one(setup, method, monkeypatch):
    internals.shrink(monkeypatch, bucket_bytes=96)
    engine, rank = engines.engine(setup), dist.get_rank()
    kinds = [
        lambda state: strided(state),
        lambda state: {name: value.numpy() for name, value in state.items()},
        lambda state: state if rank == 0 else None,
        lambda state: untied(state) if rank == 2 else {},
    ]
    for seed, kind in enumerate(kinds):
        report = zeroload.load(engine, kind(weights(seed=seed)), method=method)
        assert report.method == ("gather" if method == "gather" else "direct" if seed < 2 else "exchange")
        assert_holds(engine, weights(seed=seed))


@pytest.mark.ranks(2)
def test_a_file_that_only_one_rank_has(tmp_path, monkeypatch):
    os.makedirs(own := tmp_path / str(dist.get_rank()))
    monkeypatch.chdir(own)
    if dist.get_rank() == 1:
        torch.save(weights(), "w.bin")
    engine = engines.engine("3-bf16")
    with all_raise(zeroload.CheckpointError, "method='direct'"):
        zeroload.load(engine, "w.bin", method="direct")
    report = zeroload.load(engine, "w.bin")
    assert (report.method, report.reason) == ("exchange", "rank 0 did not have w.bin")
    assert_holds(engine, weights())
    if dist.get_rank() == 0:
        torch.save(weights(seed=2), "w.bin")
    with all_raise(zeroload.RankError, "different weights"):
        zeroload.load(engine, "w.bin")


@pytest.mark.ranks(2, hardware="cpu")
def test_mappings_that_differ_are_not_mixed():
    with all_raise(zeroload.RankError, "rank 0 against rank 1"):
        zeroload.load(engines.engine("3-bf16"), weights(seed=dist.get_rank()))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("given", "taken"), [("3-bf16", "3-bf16"), ("3-fp32", "2-bf16"), ("2-bf16", "3-fp32")])
def test_another_engine(given, taken):
    source, engine = engines.engine(given, seed=1, lr=0.1), engines.engine(taken)
    step(source)
    assert not zeroload.verify(engine, source).ok
    zeroload.load(engine, source)
    assert_holds(engine, seen(source))
    assert zeroload.verify(engine, source.module).ok


@pytest.mark.ranks(2)
def test_a_plain_model_on_one_rank_or_different_on_each():
    engine, plain = engines.engine("3-bf16"), Net()
    plain.load_state_dict(weights(seed=dist.get_rank()))
    zeroload.load(engine, plain)
    assert_holds(engine, weights(seed=0))
    zeroload.load(engine, plain if dist.get_rank() == 1 else None)
    assert_holds(engine, weights(seed=1))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", ["2-fp32", "3-fp32"])
def test_layers_can_swap_places_within_one_model(setup):
    engine = engines.engine(setup, lambda: Stack(a=nn.Linear(7, 7), b=nn.Linear(7, 7)))
    old = seen(engine)
    zeroload.load(engine, engine, rename={"a.": "b.", "b.": "a."})
    assert_holds(engine, old | {f"{x}.{end}": old[f"{y}.{end}"] for x, y in ("ab", "ba") for end in ("weight", "bias")})


@pytest.mark.ranks(2)
def test_later_sources_override_earlier_ones_and_their_ties(tmp_path):
    base, tuned = weights(seed=1), weights(seed=2)
    later = {"module.head.weight": tuned["head.weight"], "module.body.0.bias": tuned["body.0.bias"]}
    engine = engines.engine("3-bf16")
    zeroload.load(engine, [written(tmp_path / "base.bin", torch.save, base), later if dist.get_rank() else None])
    assert_holds(engine, base | {name: tuned[name] for name in ("embed.weight", "head.weight", "body.0.bias")})


@pytest.mark.ranks(3)
def test_every_dtype(tmp_path):
    def make(seed=0):
        module, generator = nn.Module(), torch.Generator().manual_seed(seed)
        for name, size in dtypes.ITEMSIZE.items():
            data = torch.randint(2 if name == "bool" else 256, (5 * size,), dtype=torch.uint8, generator=generator)
            module.register_buffer(f"as_{name}", data.view(getattr(torch, name)))
        return module

    def as_bytes(state):
        return {name: (value.dtype, value.view(torch.uint8).tolist()) for name, value in state.items()}

    state = make(1).state_dict()
    for source in (written(tmp_path / "in.bin", torch.save, state), None if dist.get_rank() else state):
        model = make()
        zeroload.load(model, source)
        assert as_bytes(model.state_dict()) == as_bytes(state)
        assert zeroload.verify(model, source).ok
    zeroload.save(model, tmp_path / "out.bin")
    assert as_bytes(torch.load(tmp_path / "out.bin")) == as_bytes(state)


@pytest.mark.ranks(3, hardware="cpu")
def test_a_group_of_some_ranks(tmp_path):
    pair = dist.new_group([1, 2])
    if dist.get_rank():
        model = Net()
        zeroload.load(model, weights() if dist.get_rank() == 2 else None, group=pair)
        assert_same(model.state_dict(), weights())
        zeroload.save(model, tmp_path / "out.bin", group=pair)
    with on_first_rank():
        assert_same(torch.load(tmp_path / "out.bin"), weights())
