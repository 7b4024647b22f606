"""A call's memory goes when it returns. Large jobs turn Python's collector off, so no cycle may hold any."""

import weakref

import pytest
import torch

import zeroload
from tests.models.test_hooks import hooked
from tests.support import engines, internals
from tests.support.models import Net, weights


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("setup", "make"), [("3-bf16", Net), ("2-bf16", hooked)])
def test_no_verb_leaves_its_buffers_behind(setup, make, tmp_path, monkeypatch):
    internals.shrink(monkeypatch, kept_bytes=0)
    engine, other = engines.engine(setup, make), engines.engine(setup, make)
    engines.step(engine)
    engine.save_checkpoint(tmp_path / "deepspeed")

    def save_in_the_background_and_verify():
        zeroload.save_async(engine, tmp_path / "w.bin")
        assert zeroload.verify(engine, tmp_path / "w.bin").ok

    def abandon_a_stream():
        with zeroload.stream(engine) as tensors:
            next(iter(tensors))

    def keep_an_average():
        average = zeroload.Average(engine)
        average.update()
        with average.applied():
            pass
        zeroload.save(average, tmp_path / "average")
        zeroload.load(average, tmp_path / "average")

    for call in (
        save_in_the_background_and_verify,
        lambda: zeroload.save(engine, tmp_path / "run", resumable=True, client_state={"epoch": 1}),
        lambda: zeroload.resume(other, tmp_path / "run"),
        lambda: zeroload.resume(other, tmp_path / "deepspeed"),
        lambda: zeroload.load(other, tmp_path / "w.bin", method="exchange"),
        lambda: zeroload.load(other, engine),
        lambda: zeroload.blend(other, engine, 0.5),
        lambda: zeroload.state_dict(engine),
        lambda: list(zeroload.stream(engine)),
        abandon_a_stream,
        keep_an_average,
    ):
        with internals.leaving_nothing():
            call()


def test_a_source_and_a_model_go_with_their_last_names(tmp_path):
    model, state = Net(), weights()
    tensors = [weakref.ref(tensor) for tensor in (*model.parameters(), *state.values())]
    with internals.leaving_nothing():
        zeroload.load(model, {"model": state})
        zeroload.save(model, tmp_path)
        del model, state
        assert not [tensor for tensor in tensors if tensor() is not None]


def test_so_does_an_optimizer_whose_state_is_saved_as_it_is(tmp_path):
    model = Net()
    optimizer = torch.optim.Adafactor(model.parameters())
    model(Net.batch()).backward()
    optimizer.step()
    tensors = [weakref.ref(tensor) for state in optimizer.state.values() for tensor in state.values()]
    with internals.leaving_nothing():
        zeroload.save(model, tmp_path, resumable=True, optimizer=optimizer)
        del optimizer
        assert tensors and not [tensor for tensor in tensors if tensor() is not None]
