import contextlib
import os
from fractions import Fraction
from functools import partial
from unittest import mock

import deepspeed
import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import strategies
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.utils.data import DataLoader

import zeroload
from tests.support import engines
from tests.support.frameworks import enabled
from tests.support.models import Net, weights
from zeroload.lightning import DeepSpeedStrategy


class OnCpu(strategies.DeepSpeedStrategy):
    """Lightning's strategy insists on CUDA, and on making the process group."""

    setup_environment = strategies.DDPStrategy.setup_environment

    def setup_distributed(self):
        self.set_world_ranks()


class Ours(DeepSpeedStrategy, OnCpu):
    pass


class Module(lightning.LightningModule):
    def __init__(self, seed):
        super().__init__()
        self.save_hyperparameters()
        self.seed, self.net = seed, None

    def configure_model(self):
        if self.net is None:
            torch.manual_seed(self.seed)
            self.net = Net()

    def training_step(self, batch):
        return self.net(batch)

    def validation_step(self, batch):
        self.log("loss", self.net(batch))

    def configure_optimizers(self):
        groups = [{"params": self.net.body.parameters()}, {"params": self.net.embed.parameters(), "lr": 0.02}]
        optimizer = torch.optim.Adam([*groups, {"params": self.net.gain.parameters()}], lr=0.01)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seed"] = self.seed

    def on_load_checkpoint(self, checkpoint):
        self.restored = dict(checkpoint)


@contextlib.contextmanager
def without_a_gpu():
    """Lightning names one in `args`. It also leaves variables in the environment."""
    initialize = deepspeed.initialize
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(deepspeed, "initialize", lambda args, **rest: initialize(**rest)),
    ):
        yield


def run(path=None, steps=4, save=None, stage=3, ours=True, seed=0, validate=False, weights_alone=False, **options):
    """Every rank sees the same batch. Gives the weights at the end, and what the module was told on loading."""
    settings = {"max_epochs": steps, "logger": False, "enable_checkpointing": False, "use_distributed_sampler": False}
    settings |= {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    if dist.is_initialized():
        config = engines.config(f"{stage}-fp32", optimizer=None, zero_allow_untested_optimizer=True)
        strategy = (Ours if ours else OnCpu)(config=config, cluster_environment=TorchElasticEnvironment(), **options)
        settings |= {"strategy": strategy, "devices": dist.get_world_size(), "limit_val_batches": int(validate)}
    with without_a_gpu():
        module, trainer, data = Module(seed), lightning.Trainer(**settings), DataLoader(Net.batch())
        (trainer.validate if validate else trainer.fit)(module, data, ckpt_path=path)
        if save:
            trainer.save_checkpoint(save, weights_only=weights_alone)
    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        state = {name: value.numpy().copy() for name, value in module.state_dict().items()}
    return state, {key: value for key, value in getattr(module, "restored", {}).items() if key in ("seed", "extra")}


def run_the_stock_strategy_under_enable(**options):
    with enabled():
        return run(ours=False, **options)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_an_ordinary_ckpt_resumes_with_its_optimizer(on_ranks, tmp_path):
    unbroken, _ = run()
    halfway, _ = run(steps=2, save=tmp_path / "plain.ckpt")
    for state, restored in on_ranks(3, run, path=tmp_path / "plain.ckpt", seed=1):
        assert_close(state, unbroken)
        assert restored == {"seed": 0}
    for state, _ in on_ranks(2, run, path=tmp_path / "plain.ckpt", seed=1, validate=True):
        torch.testing.assert_close(state, halfway, rtol=0, atol=0)


@pytest.mark.parametrize("stage", [3, pytest.param(2, marks=pytest.mark.slow)])
def test_lightnings_folder_resumes_on_another_world_size(on_ranks, tmp_path, stage):
    unbroken, _ = run()
    (halfway, _), *_ = on_ranks(3, run, steps=2, save=tmp_path / "x.ckpt", stage=stage, ours=False)
    for state, restored in on_ranks(2, run, path=tmp_path / "x.ckpt", seed=1):
        assert_close(state, unbroken)
        assert restored == {"seed": 0}
    for state, restored in on_ranks(2, run_the_stock_strategy_under_enable, path=tmp_path / "x.ckpt", seed=1):
        assert_close(state, unbroken)
        assert restored == {"seed": 0}
    for state, _ in on_ranks(2, run, path=tmp_path / "x.ckpt", seed=1, validate=True):
        torch.testing.assert_close(state, halfway, rtol=0, atol=0)


@pytest.mark.ranks(2, hardware="cpu")
def test_a_ckpt_that_does_not_fit_is_an_error(tmp_path):
    state = {f"net.{name}": value for name, value in weights(lambda: Net(vocabulary=12)).items()}
    saved = {"state_dict": state, "pytorch-lightning_version": lightning.__version__}
    with engines.all_raise(zeroload.MismatchError, r"net.embed.weight is \[12, 7\] in the source and \[11, 7\]"):
        run(engines.written(tmp_path / "x.ckpt", torch.save, saved), validate=True)


@pytest.mark.ranks(2, hardware="cpu")
def test_classes_in_a_folder_are_rebuilt_only_when_asked(tmp_path, monkeypatch):
    extra = Fraction(1, 7)
    monkeypatch.setattr(Module, "on_save_checkpoint", lambda _, checkpoint: checkpoint.update(extra=extra))
    with pytest.warns(UserWarning, match="leaves save_checkpoint to the library's own code.*Fraction"):
        run(steps=1, save=tmp_path / "x.ckpt")
    with engines.all_raise(zeroload.UnsupportedError, "'extra' holds an object of class fractions.*weights_only=False"):
        run(tmp_path / "x.ckpt", validate=True)
    assert run(tmp_path / "x.ckpt", validate=True, weights_only=False)[1] == {"extra": extra}


def test_a_checkpoint_with_wrapper_prefixes_loads_into_a_plain_module(on_ranks, tmp_path):
    (trained, _), _ = on_ranks(2, run, steps=1, save=tmp_path / "x.ckpt", stage=1, ours=False)
    for prefix in ("", "module.", "_forward_module."):
        module = Module(seed=1)
        module.configure_model()
        with zeroload.open(tmp_path / "x.ckpt", rename={"": prefix}) as checkpoint:
            report = zeroload.load(module, checkpoint)
        assert (f"Read the prefix {prefix!r}" in repr(report)) == bool(prefix)
        torch.testing.assert_close(
            {name: value.numpy() for name, value in module.state_dict().items()}, trained, rtol=0, atol=0
        )


@pytest.mark.ranks(2, hardware="cpu")
def test_frozen_parameters_that_were_left_out_may_be_missing_without_strict_loading(tmp_path, monkeypatch):
    def with_a_frozen_tie(self, configure=Module.configure_model):
        configure(self)
        self.net.embed.requires_grad_(False)
        self.net.gain.requires_grad_(False)
        self.strict_loading = False

    monkeypatch.setattr(Module, "configure_model", with_a_frozen_tie)
    monkeypatch.setattr(Module, "configure_optimizers", lambda self: torch.optim.Adam(self.net.body.parameters()))
    unbroken, _ = run()
    run(steps=2, save=tmp_path / "x.ckpt", exclude_frozen_parameters=True)
    assert_close(run(path=tmp_path / "x.ckpt")[0], unbroken)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("scheduled", [False, True])
def test_the_saved_settings_all_win_as_in_lightnings_own_strategy(scheduled, tmp_path, monkeypatch):
    def configure_with(**settings):
        def configure(self):
            optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], **settings)
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)] * scheduled

        monkeypatch.setattr(Module, "configure_optimizers", configure)

    configure_with(lr=0.01, weight_decay=0.1)
    run(steps=2, save=tmp_path / "x.ckpt", ours=False)
    configure_with(lr=0.05, weight_decay=0.9, betas=(0.5, 0.9))
    assert_close(run(tmp_path / "x.ckpt")[0], run(tmp_path / "x.ckpt", ours=False)[0])


def test_our_saves_resume_on_other_ranks_and_give_a_plain_module(on_ranks, tmp_path):
    unbroken, _ = run()
    on_ranks(2, run, steps=1, save=tmp_path / "last.ckpt", ours=False)
    (halfway, _), _ = on_ranks(2, run, steps=2, save=tmp_path / "last.ckpt")
    for state, restored in on_ranks(3, run, path=tmp_path / "last.ckpt", seed=1):
        assert_close(state, unbroken)
        assert restored == {"seed": 0}
    on_ranks(2, run, steps=2, save=tmp_path / "weights.ckpt", weights_alone=True)
    on_ranks(2, run, steps=2, save=tmp_path / "stock.ckpt", ours=False)
    modules = [Module.load_from_checkpoint(tmp_path / "weights.ckpt")]
    with enabled():
        modules += [Module.load_from_checkpoint(tmp_path / name) for name in ("last.ckpt", "stock.ckpt")]
    for module in modules:
        torch.testing.assert_close({k: v.numpy() for k, v in module.state_dict().items()}, halfway, rtol=0, atol=0)


@pytest.mark.ranks(2, hardware="cpu")
def test_deepspeed_saves_in_the_middle_of_gradient_accumulation(tmp_path):
    accumulating = mock.patch.object(lightning, "Trainer", partial(lightning.Trainer, accumulate_grad_batches=2))
    with accumulating, pytest.warns(UserWarning, match="accumulate_grad_batches divides"):
        run(steps=1, save=tmp_path / "middle.ckpt")
    assert (tmp_path / "middle.ckpt" / "latest").read_text() == "checkpoint"


def test_under_enable_load_full_weights_outlasts_the_first_step(on_ranks, tmp_path):
    run(steps=2, save=tmp_path / "plain.ckpt")
    options = {"path": tmp_path / "plain.ckpt", "seed": 1, "steps": 3, "load_full_weights": True}
    (state, _), _ = on_ranks(2, run_the_stock_strategy_under_enable, **options)
    torch.testing.assert_close(
        state, run(steps=2)[0], rtol=0, atol=0.03
    )  # One step of Adam, at a rate of 0.02 at most.


class FabricOnCpu(lightning.fabric.strategies.DeepSpeedStrategy):
    def setup_environment(self):
        self._set_world_ranks()
        self._format_config()
        self._config_initialized = True


def a_fabric_script(folder, steps):
    config = engines.config("3-fp32", optimizer=None, zero_allow_untested_optimizer=True)
    strategy = FabricOnCpu(config=config, cluster_environment=TorchElasticEnvironment())
    with enabled(), without_a_gpu():
        fabric = lightning.Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy=strategy)
        fabric.launch()
        with fabric.init_module():
            model = Net()
        model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=0.01))
        state = {"model": model, "optimizer": optimizer, "step": 0}
        if (folder / "state").exists():
            fabric.load(folder / "state", state)
        else:
            fabric.load_raw(folder / "start.pt", model)
        for _ in range(state["step"], steps):
            fabric.backward(model(Net.batch()))
            optimizer.step()
        fabric.save(folder / "state", state | {"step": steps})
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: value.numpy().copy() for name, value in model.module.state_dict().items()}


def test_a_fabric_script_loads_plain_weights_and_resumes_on_other_ranks(on_ranks, tmp_path):
    (plain := Net()).load_state_dict(weights())
    torch.save(plain.state_dict(), tmp_path / "start.pt")
    optimizer = torch.optim.Adam(plain.parameters(), lr=0.01)
    for _ in range(4):
        optimizer.zero_grad()
        plain(Net.batch()).backward()
        optimizer.step()
    on_ranks(2, a_fabric_script, folder=tmp_path, steps=2)
    state = on_ranks(3, a_fabric_script, folder=tmp_path, steps=4)[0]
    assert_close(state, {name: value.numpy() for name, value in plain.state_dict().items()})
