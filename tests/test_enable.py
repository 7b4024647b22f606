"""`zeroload.enable()` and `zeroload.run`: the stock calls on a partitioned model, and on everything else."""

import copy
import re
import subprocess
import sys
from argparse import Namespace

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn

import zeroload
from tests.support import engines, training
from tests.support.cluster import environment, run_together
from tests.support.engines import all_raise, assert_same, step
from tests.support.frameworks import enabled
from tests.support.models import Net, weights
from zeroload.ops.launch import reserve_port


class Halving(Net):
    def load_state_dict(self, state, **options):
        return super().load_state_dict(state | {"body.0.bias": state["body.0.bias"] / 2}, **options)


@pytest.mark.ranks(3)
def test_load_state_dict_sticks_and_has_its_strict_and_its_result():
    engine, state = engines.engine(), weights()
    step(engine)
    odd = {name: value for name, value in state.items() if name != "body.0.bias"} | {"other": torch.ones(1)}
    with enabled():
        with all_raise(RuntimeError, r"Missing from the source \(1\): body.0.bias"):
            engine.module.load_state_dict(odd)
        assert engine.module.load_state_dict(odd, strict=False) == Net().load_state_dict(odd, strict=False)
        engine.load_state_dict({f"module.{name}": value for name, value in state.items()})
        engines.assert_holds(engine, state)

        small = {name: weights(seed=2)[f"gain.{name}"] for name in engine.module.gain.state_dict()}
        engine.module.gain.load_state_dict(small)  # These stay gathered, so the stock method would seem to work.
        engines.assert_holds(engine, state | {f"gain.{name}": value for name, value in small.items()})

        (halving := engines.engine(make=Halving)).module.load_state_dict(state)
        engines.assert_holds(halving, state | {"body.0.bias": state["body.0.bias"] / 2})


@pytest.mark.ranks(2)
def test_one_partitioned_models_state_dict_loads_into_another():
    online, target = engines.engine(seed=1, lr=0.1), engines.engine(seed=2)
    step(online)
    with enabled():
        with all_raise(zeroload.CheckpointError, "is hollow") as caught:
            target.module.load_state_dict(copy.deepcopy(online.module.state_dict()))
        assert "=" not in str(caught.value)
        for source, edit in ((online, torch.Tensor.zero_), (target, lambda value: value.data.zero_())):
            edit((edited := source.module.state_dict())["embed.weight"])
            with all_raise(zeroload.CheckpointError, "is hollow"):
                target.module.load_state_dict(edited)
        target.module.load_state_dict(online.module.state_dict())
        engines.assert_holds(target, before := engines.seen(online))

        with deepspeed.zero.GatheredParameters(list(online.module.parameters())):
            snapshot = online.module.state_dict()
        step(online, 2)
        target.module.load_state_dict(snapshot)
        assert_same(engines.seen(target), before)


@pytest.mark.ranks(2, hardware="cpu")
def test_errors_advise_only_what_the_caller_can_pass():
    with enabled(), all_raise(zeroload.MismatchError, r"embed.weight is \[12, 7\]") as caught:
        engines.engine().module.load_state_dict(weights(lambda: Net(vocabulary=12)) | {"other": torch.ones(1)})
    assert re.findall(r"\w+=", str(caught.value)) == ["strict="]


@pytest.mark.ranks(2, hardware="cpu")
def test_what_worked_before_runs_the_stock_code_and_disable_restores_it(tmp_path, monkeypatch):
    owners = nn.Module, deepspeed.DeepSpeedEngine, torch
    before = [{key: value for key, value in vars(one).items() if "save" in key or "load" in key} for one in owners]
    finders, model = [*sys.meta_path], engines.build()
    monkeypatch.setattr("zeroload.stock.load", None)
    monkeypatch.setattr("zeroload.stock.resume_into", None)
    with enabled():
        with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
            if dist.get_rank() == 0:
                model.load_state_dict(weights())
                torch.save(model.state_dict(), tmp_path / "gathered.bin")
        step(engine := engines.initialize(model))
        engine.save_checkpoint(tmp_path, client_state={"epoch": 3})
        assert engine.load_checkpoint(tmp_path)[1]["epoch"] == 3
        assert engine.load_checkpoint(tmp_path / "none") == (None, None)
        torch.save(Net().state_dict() | {"marker": torch.empty(0)}, tmp_path / f"plain{dist.get_rank()}.bin")
    assert [{key: vars(one)[key] for key in some} for one, some in zip(owners, before, strict=True)] == before
    assert sys.meta_path == finders


@pytest.mark.ranks(2)
def test_torch_save_writes_no_hollow_file_and_save_16bit_model_a_whole_one(tmp_path):
    engine = engines.engine()
    with enabled():
        state = engine.module.state_dict()
        for hollow in (state, {"model": copy.deepcopy(state), "epoch": 1}, Namespace(state=state), engine.module):
            with pytest.raises(zeroload.CheckpointError, match=r"embed.weight.*zeroload.save\(model, path\)"):
                torch.save(hollow, tmp_path / "hollow.bin")
        assert engine.save_16bit_model(tmp_path) and engine.save_16bit_model(tmp_path, "trained", True)
    dist.barrier()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["pytorch_model.bin", "trained"]
    assert_same(torch.load(tmp_path / "pytorch_model.bin"), seen := engines.seen(engine))
    assert_same(torch.load(tmp_path / "trained"), {k: v for k, v in seen.items() if not k.startswith("frozen")})


class Settings:
    epoch = 3


def two_steps_and_two_more(folder, setup, writer):
    step(engine := training.start(setup), 2)
    client_state = {"position": 5} | ({"settings": Settings()} if writer == "deepspeed" else {})
    training.save(engine, folder, writer, client_state=client_state)
    step(engine, 2)
    return engines.masters(engine)


def two_more(folder, setup, writer):
    engine, weights_only = training.start(setup, seed=1), training.start(setup, seed=2)
    with enabled():
        path, client_state = engine.load_checkpoint(folder)
        weights_only.load_checkpoint(folder, load_module_only=True)
    assert (bool(path), client_state["position"], engine.global_steps, weights_only.global_steps) == (True, 5, 2, 0)
    assert writer != "deepspeed" or client_state["settings"].epoch == 3
    assert_same(engines.masters(weights_only), engines.masters(engine))
    step(engine, 2)
    return engines.masters(engine)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("ranks", "setup", "writer"), [(3, "3-fp32", "deepspeed"), (2, "2-fp32", "deepspeed"), (3, "1-fp32", "zeroload")]
)
def test_load_checkpoint_from_other_ranks_or_another_stage(ranks, setup, writer, on_ranks, tmp_path):
    expected = on_ranks(2, two_steps_and_two_more, folder=tmp_path, setup="3-fp32", writer=writer)[0]
    training.assert_close(on_ranks(ranks, two_more, folder=tmp_path, setup=setup, writer=writer)[0], expected)


@pytest.mark.parametrize(
    "script",
    [
        "import sys, __main__; print(__name__, __main__.__file__, sys.argv, sys.path[0], 'torch' in sys.modules)",
        "raise SystemExit(7)",
        pytest.param(
            "import accelerate, sys; print({'transformers', 'deepspeed'} & {*sys.modules})", marks=pytest.mark.slow
        ),
        pytest.param("from torch import save; import pickle; print(pickle.dumps(save))", marks=pytest.mark.slow),
        "def fail():\n    1 / 0\nfail()",
        "import os; os.kill(os.getpid(), 15)",
        "raise KeyboardInterrupt",
        "def (",
    ],
)
def test_a_script_runs_as_it_does_by_itself(script, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/train.py").write_text(script)

    def outcome(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments, "-x", "1"], cwd=tmp_path, env=environment(), capture_output=True
        )
        return done.returncode, done.stdout, done.stderr

    assert outcome("-m", "zeroload.run", "--local_rank=0", "job/train.py") == outcome("job/train.py", "--local_rank=0")
    assert outcome("-m", "zeroload.run", "absent.py")[0] == 2


LAUNCHERS = {
    "accelerate": "accelerate launch --use_deepspeed --num_processes {ranks} --main_process_port {port} -m",
    "deepspeed": "deepspeed --num_gpus {ranks} --master_port {port} --module",
}


def launch(launcher, ranks, *arguments):
    command = LAUNCHERS[launcher].format(ranks=ranks, port=reserve_port()).split()
    return run_together(([*command, "zeroload.run", *arguments], environment(GLOO_SOCKET_IFNAME="lo")))[0]


@pytest.mark.slow
@pytest.mark.xdist_group("jobs")
@pytest.mark.parametrize(("script", "launcher"), [("deepspeed", "deepspeed"), ("accelerate", "accelerate")])
def test_a_usual_script_trains_on_two_ranks_and_resumes_on_three(script, launcher, tmp_path):
    torch.manual_seed(0)
    plain, data = nn.Sequential(nn.Linear(8, 3), nn.Tanh(), nn.Linear(3, 8)), torch.randn(4, 6, 8)
    torch.save({"model": plain.state_dict(), "data": data}, tmp_path / "start.pt")
    launch(launcher, 2, f"tests/launch/usual_{script}.py", tmp_path, "2")
    assert "resumed at 2" in launch(launcher, 3, f"tests/launch/usual_{script}.py", tmp_path, "4")
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.01)
    for batch in data:
        optimizer.zero_grad()
        nn.functional.mse_loss(plain(batch), batch).backward()
        optimizer.step()
    torch.testing.assert_close(torch.load(tmp_path / "pytorch_model.bin"), dict(plain.state_dict()))


@pytest.mark.slow
@pytest.mark.xdist_group("jobs")
def test_doctor(tmp_path):
    command = f"deepspeed --num_gpus 2 --master_port {reserve_port()} --module zeroload doctor {tmp_path}"
    (output,) = run_together((command.split(), environment(GLOO_SOCKET_IFNAME="lo")))
    for line in ("ranks: 2, over gloo", f"torch {torch.__version__}", "is shared by all ranks", "write: ", "read: "):
        assert output.count(line) == 1
    assert not [*tmp_path.iterdir()]
