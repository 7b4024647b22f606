"""Whole tensors: `state_dict` and `stream`; and `verify`."""

import contextlib
import itertools
import weakref

import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from torch import nn

import zeroload
from tests.support import engines, internals
from tests.support.engines import MAIN_SETUPS, all_raise, assert_same, seen, step
from tests.support.models import Net, Stack, weights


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
def test_a_stream_holds_a_few_tensors_at_a_time_and_can_be_left(method):
    engine = engines.engine("3-bf16")
    expected, alive = seen(engine), []
    for name, tensor in zeroload.stream(engine, method=method, bucket_size=64):
        assert torch.equal(tensor.cpu(), expected[name])
        assert tensor.untyped_storage().nbytes() <= tensor.nbytes + tensor.itemsize
        alive.append(weakref.ref(tensor))
        assert len({id(ref()) for ref in alive if ref() is not None}) <= 3
    assert len(alive) == len(expected)
    next(zeroload.stream(engine, method=method, bucket_size=64))
    step(engine)
    assert zeroload.verify(engine, expected).ok


def odd_types():
    model = Net()
    model.frozen.register_buffer("flags", torch.tensor([True, False, True]))
    model.frozen.register_buffer("nothing", torch.zeros(0, 3, dtype=torch.int64))
    return model


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("thin_bytes", "bucket_size"), [(0, 100), (40, "1KB"), (1000, 100)])
@pytest.mark.parametrize(("setup", "dtype"), [("3-bf16", None), ("2-bf16", torch.float32), ("3-fp32", torch.float16)])
def test_tensors_and_buckets_are_what_the_metadata_says(setup, dtype, thin_bytes, bucket_size, monkeypatch):
    internals.shrink(monkeypatch, thin_bytes=thin_bytes)
    engine, state = engines.engine(setup, odd_types), weights() | {"frozen.flags": torch.tensor([False, True, True])}
    zeroload.load(engine, state, strict=False)
    held = seen(engine) | (engines.masters(engine) if dtype == torch.float32 else {})
    held["head.weight"] = held["embed.weight"]
    expected = {name: value.to(dtype) if dtype and value.is_floating_point() else value for name, value in held.items()}

    tensors = zeroload.stream(engine, dtype=dtype, bucket_size=bucket_size)
    found = list(tensors)
    assert tensors.metadata == [(name, one.shape, one.dtype) for name, one in found]
    assert_same(dict(found), expected)

    buckets = list(zeroload.stream(engine, dtype=dtype, bucket_size=bucket_size, rank=1).buckets())
    assert [entry for entries, _ in buckets for entry in entries] == tensors.metadata * (dist.get_rank() == 1)
    for entries, flat in buckets:
        assert len(entries) == 1 or len(flat) <= (100 if bucket_size == 100 else 1000)
        parts = flat.split([shape.numel() * kind.itemsize for _, shape, kind in entries])
        for (name, shape, kind), part in zip(entries, parts, strict=True):
            assert torch.equal(part.view(kind).view(shape).cpu(), expected[name])


@pytest.mark.cpu_only
@pytest.mark.ranks(2, hardware="stand-ins")
def test_on_a_device_it_takes_all_gathers_and_starts_the_next_before_it_hands_one_over(monkeypatch):
    internals.shrink(monkeypatch, thin_bytes=0)
    engine = engines.engine("3-bf16", lambda: Stack(**{f"l{at}": nn.Linear(7, 7, bias=False) for at in range(3)}))
    started = internals.note_collectives(monkeypatch)
    counts = [len(started) for _ in zeroload.stream(engine, bucket_size=100)]
    assert (counts, set(started)) == ([2, 3, 4, 4], {"all_gather_into_tensor"})


@pytest.mark.ranks(3)
def test_a_stream_that_is_left_halfway_stops_on_every_rank():
    def stream(**options):
        return zeroload.stream(engine, bucket_size=64, timeout=20, **options)

    engine, rank = engines.engine("3-bf16", lr=0.1), dist.get_rank()
    for _ in stream(rank=1).buckets():
        break
    with pytest.raises(KeyError) if rank == 2 else contextlib.nullcontext(), stream(rank=2) as tensors:
        for _ in tensors:
            raise KeyError
    stream().close()
    kept = stream()
    next(kept)

    tensors = stream()
    next(tensors)
    if rank == 1:
        tensors.close()
    else:
        with pytest.raises(zeroload.RankError, match="Rank 1 stopped iterating"):
            list(tensors)

    tensors = stream()  # The last tensor ends the call, even if one rank never asks for more.
    assert len(list(itertools.islice(tensors, len(tensors.metadata) if rank else None))) == len(weights())

    step(engine)
    with all_raise(zeroload.ZeroloadError, "has taken a step"):
        list(kept)
    tensors = stream()
    if rank:
        assert_same(dict(tensors), zeroload.state_dict(engine, rank=None))
    else:
        assert sum(len(entries) for entries, _ in tensors.buckets()) == len(zeroload.state_dict(engine, rank=None))


@pytest.mark.ranks(2, hardware="cpu")
def test_a_stream_never_mixes_two_sets_of_weights():
    def started(model):
        next(tensors := zeroload.stream(model, bucket_size=64))
        return tensors

    engine = engines.engine("3-bf16", lambda: Net().requires_grad_())
    average = zeroload.Average(engine)
    with average.applied():
        streams = [started(engine)]
    streams += [started(average), started(engine)]
    average.update()
    zeroload.blend(engine, weights(), 0.5)
    for tensors in streams:
        with all_raise(zeroload.ZeroloadError, "has written to .* since stream"):
            list(tensors)

    expected, tensors = seen(engine), zeroload.stream(engine)
    engine.offload_states(include=[OffloadStateTypeEnum.lp_params])
    assert_same(dict(tensors), expected)


@pytest.mark.ranks(2, hardware="cpu")
def test_wrong_uses_of_a_stream():
    engine = engines.engine("3-fp32")
    for options, match in [
        ({"names": "hf"}, "names must be"),
        ({"rank": 2}, "0 to 1"),
        ({"bucket_size": 0}, "bucket_"),
    ]:
        with all_raise(ValueError, match):
            zeroload.stream(engine, **options)
    with zeroload.stream(engine) as tensors, all_raise(ValueError, "either tensors or buckets"):
        next(tensors)
        next(tensors.buckets())
    zeroload.load(engine, {"frozen.bias": torch.full((7,), 1e6)}, strict=False)
    with all_raise(zeroload.CheckpointError, "inf in: frozen.bias"):
        list(zeroload.stream(engine, dtype=torch.float16, bucket_size=64))
    assert dict(zeroload.stream(engine, bucket_size=64))["frozen.bias"].tolist() == [1e6] * 7


@pytest.mark.ranks(2)
def test_two_streams_and_loads_go_on_side_by_side():
    student, average = engines.engine("3-fp32", lr=0.1), engines.engine("3-fp32", seed=1, optimizer=None)
    expected = seen(average)
    for _ in range(3):
        step(student)
        streams = (zeroload.stream(model, bucket_size=64) for model in (student, average))
        for (name, new), (_, old) in zip(*streams, strict=True):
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
