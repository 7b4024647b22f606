"""State besides the weights: NumPy's values, `client_state`, and what differs between ranks."""

import argparse
import collections
from fractions import Fraction
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import zeroload
from tests.support import engines
from tests.support.engines import all_raise, assert_same, step
from tests.support.models import Stack
from tests.support.training import progress, save, start

WRITERS = ["zeroload", "deepspeed"]
VALUES = {
    "best": numpy.float64(0.1),
    "scalars": [numpy.float32(0.1), numpy.int64(2**40), numpy.bool_(True), numpy.str_("é"), numpy.str_("")],
    "generator": numpy.random.RandomState(0).get_state(),
    "columns": numpy.asfortranarray(numpy.arange(6, dtype=">i2").reshape(2, 3)),
    "odd": (numpy.array(["a", "bc"]), numpy.zeros((0, 2)), numpy.array(1j), numpy.arange(9)[::3]),
    "by class": {numpy.int64(3): 1},
}


def assert_alike(actual, expected):
    """Types included."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = ([one[key] for key in expected] for one in (actual, expected))
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    else:
        numpy.testing.assert_array_equal(actual, expected, strict=True)


class Keeping(nn.Identity):
    state = None

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.parametrize("state", [VALUES, numpy.arange(3.0), numpy.float32(2)], ids=["nested", "array", "scalar"])
@pytest.mark.parametrize("name", ["ours.safetensors", "ours.bin", "torch.pt"])
def test_numpys_values_in_extra_state_come_back_as_they_were(name, state, tmp_path):
    old, new = Stack(keeping=Keeping()), Stack(keeping=Keeping())
    old.keeping.state = state
    torch.save(old.state_dict(), tmp_path / name) if name == "torch.pt" else zeroload.save(old, tmp_path / name)
    zeroload.load(new, tmp_path / name)
    assert_alike(new.keeping.state, state)
    assert zeroload.verify(new, tmp_path / name)
    new.keeping.state = numpy.zeros(3)
    assert not zeroload.verify(new, tmp_path / name)


def test_torch_reads_numpys_values_from_our_file_as_tensors_without_running_code(tmp_path):
    model = Stack(keeping=Keeping())
    model.keeping.state = VALUES
    zeroload.save(model, tmp_path / "ours.bin")
    state = torch.load(tmp_path / "ours.bin", weights_only=True)["keeping._extra_state"]
    assert (state["best"].item(), state["generator"][1].tolist()) == (0.1, VALUES["generator"][1].tolist())


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("writer", WRITERS)
def test_client_state_carries_numpys_values_and_the_usual_classes(writer, tmp_path):
    engine = start("2-bf16")
    state = VALUES | {"args": argparse.Namespace(out=Path("a/b"), lr=0.1), "seen": collections.Counter("aab")}
    save(engine, tmp_path, writer, client_state=state)
    assert_alike(zeroload.resume(engine, tmp_path).client_state, state)


@pytest.mark.ranks(2, hardware="cpu")
def test_client_state_that_needs_its_code_is_refused_unless_it_is_excluded(tmp_path):
    old, new = start("2-bf16"), start("2-bf16", seed=1)
    step(old)
    old.save_checkpoint(str(tmp_path), client_state={"share": Fraction(1, 3), "epoch": 2})
    before = progress(new)
    with all_raise(zeroload.UnsupportedError, r"fractions.Fraction.*exclude=\['client_state.share'\]"):
        zeroload.resume(new, tmp_path)
    with all_raise(ValueError, "empty string"):
        zeroload.resume(new, "", missing_ok=True)
    assert_same(progress(new), before)
    report = zeroload.resume(new, tmp_path, exclude="client_state.share")
    assert (report.client_state, report.skipped_keys) == ({"epoch": 2}, ["share"])
    assert_same(progress(new), progress(old))


def with_own_state():
    return Stack(norm=nn.BatchNorm1d(7), keeping=Keeping())


def own_state(engine):
    return dict(engine.module.named_buffers()) | {"extra": engine.module.keeping.state}


def diverged(setup):
    engine, rank = start(setup, with_own_state), dist.get_rank()
    engine.backward(engine(torch.tensor([[1, 2 + rank, 5]])))
    engine.step()
    engine.module.keeping.state = {"seen": ["x"] * rank}
    return engine


@pytest.mark.ranks(3, hardware="stand-ins")
@pytest.mark.parametrize(("setup", "writer"), [("3-fp32", "zeroload"), ("0-fp32", "async"), ("3-fp32", "deepspeed")])
def test_each_rank_gets_its_own_buffers_and_extra_state(setup, writer, tmp_path):
    old = diverged(setup)
    if writer == "async":
        zeroload.save_async(old, tmp_path / "run", resumable=True).result()
    else:
        save(old, tmp_path / "run", writer)
    engines.written(tmp_path / "converted", lambda path: zeroload.convert(tmp_path / "run", path, resumable=True))
    for folder in ("run", "converted"):
        new = start(setup, with_own_state, seed=1)
        zeroload.resume(new, tmp_path / folder)
        assert_same(own_state(new), own_state(old))
    assert len({str(state) for state in engines.from_all_ranks(new.module.norm.running_mean.tolist())}) == 3


def save_diverged(folder):
    engine = diverged("3-fp32")
    zeroload.save(engine, folder, resumable=True)
    return own_state(engine)


def resumed(folder):
    engine = start("3-fp32", with_own_state, seed=1)
    zeroload.resume(engine, folder)
    return own_state(engine)


def test_other_ranks_get_rank_0s_and_an_edited_buffer_wins(on_ranks, tmp_path):
    saved = on_ranks(2, save_diverged, folder=tmp_path)
    for state in on_ranks(3, resumed, folder=tmp_path):
        assert_same(state, saved[0])
    path, edit = tmp_path / "model.safetensors", {"norm.running_var": torch.full((7,), 3.0)}
    with safe_open(path, "pt") as file:
        save_file({name: t.clone() for name, t in load_file(path).items()} | edit, path, file.metadata())
    for state, own in zip(on_ranks(2, resumed, folder=tmp_path), saved, strict=True):
        assert_same(state, own | edit)
