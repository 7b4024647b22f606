"""Schedules that follow a metric or lie outside the engine, and what else DeepSpeed keeps progress in."""

import pytest
import torch
from deepspeed.runtime.lr_schedules import WarmupLR
from torch.optim import lr_scheduler

import zeroload
from tests.support import engines
from tests.support.engines import step
from tests.support.models import Net
from tests.support.training import rates, save

WRITERS = ["zeroload", "deepspeed"]
SCHEDULES = {
    "exponential": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5),
    "steps": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 4]),
    "cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1),
    "warmup": lambda optimizer: WarmupLR(optimizer, warmup_max_lr=0.01, warmup_num_steps=8),
}


def start(lr=0.01, inside=None):
    model = Net()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW([{"params": trained[:2]}, {"params": trained[2:]}], lr=lr)
    return engines.initialize(model, "1-fp32", arguments={"optimizer": optimizer, "lr_scheduler": inside})


def train(engine, scheduler, steps):
    """Gives the settings that each step ran under."""
    used = []
    for _ in range(steps):
        used += [value for group in engine.optimizer.param_groups for value in (group["lr"], *group["betas"])]
        engine.backward(engine(Net.batch()))
        engine.step({"metrics": 1.0})
        if scheduler:
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    return used


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_scheduler_outside_the_engine_goes_on_at_its_rate(kind, tmp_path):
    old = start()
    scheduler = SCHEDULES[kind](old.basic_optimizer)
    train(old, scheduler, 4)
    state = scheduler.state_dict()
    save(old, tmp_path / "deepspeed", "deepspeed", client_state={"schedule": state})
    save(old, tmp_path / "zeroload", "zeroload", client_state={"schedule": state})
    save(old, tmp_path / "no state", "zeroload")
    expected = train(old, scheduler, 3)
    # PyTorch's recipe makes the scheduler first, but the exponential one can also be made afterwards.
    for folder, is_late in [("deepspeed", False), ("zeroload", kind == "exponential"), ("no state", False)]:
        new = start()
        scheduler = None if is_late else SCHEDULES[kind](new.basic_optimizer)
        report = zeroload.resume(new, tmp_path / folder)
        scheduler = scheduler or SCHEDULES[kind](new.basic_optimizer)
        scheduler.load_state_dict(report.client_state.get("schedule", state))
        assert (train(new, scheduler, 3), report.changed) == (expected, {})
        assert "don't step it up to the saved step" in " ".join(report.notes)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("with_state", [False, True])
def test_a_job_without_the_saved_runs_scheduler_trains_at_its_own_rate(with_state, tmp_path):
    old, new = start(), start()
    scheduler = lr_scheduler.LambdaLR(old.basic_optimizer, lambda steps: 1 - steps / 3)
    train(old, scheduler, 3)
    zeroload.save(
        old, tmp_path, resumable=True, client_state={"schedule": scheduler.state_dict()} if with_state else {}
    )
    for _ in range(2):  # The second time, as in rolling back.
        report = zeroload.resume(new, tmp_path)
        assert "own rates apply" in report.notes[0]
        assert with_state or report.changed == {"lr": (0, 0.01)}
        train(new, None, 1)
        assert rates(new) == [0.01] * 2
        assert not torch.equal(new.module.embed.weight, old.module.embed.weight)


@pytest.mark.ranks(2, hardware="cpu")
def test_a_scheduler_that_is_made_afterwards_at_the_saved_step(tmp_path):
    old, new = start(), start()
    scheduler = lr_scheduler.LambdaLR(old.basic_optimizer, lambda steps: 1 - steps / 8)
    train(old, scheduler, 3)
    zeroload.save(old, tmp_path, resumable=True)
    steps = zeroload.resume(new, tmp_path).global_steps
    later = lr_scheduler.LambdaLR(new.basic_optimizer, scheduler.lr_lambdas, last_epoch=steps - 1)
    assert train(new, later, 2) == train(old, scheduler, 2)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize(("kind", "factor"), [("exponential", 1 / 8), ("plateau", 1 / 2)])
def test_a_changed_rate_wins(kind, factor, tmp_path):
    make = SCHEDULES[kind]
    old, new = start(), start(lr=0.04)
    schedulers = [make(engine.basic_optimizer) for engine in (old, new)]
    train(old, schedulers[0], 3)
    zeroload.save(old, tmp_path, resumable=True, client_state={"schedule": schedulers[0].state_dict()})
    unscheduled = start(lr=0.02)
    zeroload.resume(unscheduled, tmp_path)
    assert rates(unscheduled) == [0.02] * 2
    assert zeroload.resume(new, tmp_path).changed["lr"] == (0.01 * factor, 0.04 * factor)
    assert rates(new) == [0.04 * factor] * 2


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("writer", WRITERS)
def test_the_engines_plateau_scheduler_resumes_and_keeps_its_new_arguments(writer, tmp_path):
    old = start(inside=SCHEDULES["plateau"])
    train(old, None, 4)
    save(old, tmp_path, writer)
    new = start(inside=SCHEDULES["plateau"])
    assert zeroload.resume(new, tmp_path).changed == {}
    assert train(new, None, 4) == train(old, None, 4)
    steeper = start(inside=lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.25, patience=1))
    assert zeroload.resume(steeper, tmp_path).changed == {"scheduler.factor": (0.5, 0.25)}
    assert train(steeper, None, 2)[::6] == [0.005, 0.00125]


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("stage", [0, 2])
def test_the_loss_scale_of_autocast(stage, tmp_path):
    def scaler(engine):
        return engine.optimizer.torch_autocast_gradscaler if stage else engine.torch_autocast_z0_gradscaler

    old, new = (engines.engine(f"{stage}-fp32-autocast", torch_autocast={"dtype": "float16"}) for _ in range(2))
    scaler(old).load_state_dict(scaler(old).state_dict() | {"scale": 4.0})
    step(old, 2)
    zeroload.save(old, tmp_path, resumable=True)
    zeroload.resume(new, tmp_path)
    assert scaler(new).state_dict() == scaler(old).state_dict()


def with_curriculum(folder):
    schedule = {"max_difficulty": 8, "min_difficulty": 2, "schedule_type": "fixed_linear"}
    schedule |= {"schedule_config": {"total_curriculum_step": 10, "difficulty_step": 1}}
    metric = {"index_to_sample_path": "", "index_to_metric_path": "", "difficulty_type": "value"}
    metric |= {"clustering_type": "single_cluster", **schedule}
    curriculum = {"enabled": True, "data_cluster_path": str(folder), "curriculum_metrics": {"length": metric}}
    sampling = {"enabled": True, "num_workers": 0, "num_epochs": 3, "curriculum_learning": curriculum}
    dropping = {"min_value": 2, "max_value": 8, "schedule_type": "fixed_linear"}
    dropping |= {"schedule_config": {"require_steps": 1, "seq_per_step": 1}}
    layers = {"total_layer_num": 1, "random_ltd_layer_num": 0, "random_ltd_layer_id": [], "model_mask_name": None}
    layers |= {"enabled": True, "model_type": "decoder", "hidden_state_order": "batch_seq_dim"}
    routing = {"enabled": True, "random_ltd": layers | {"random_ltd_schedule": dropping}}
    efficiency = {"enabled": True, "data_sampling": sampling, "data_routing": routing}
    return engines.engine("1-fp32", arguments={"training_data": list(range(40))}, data_efficiency=efficiency)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("writer", WRITERS)
def test_the_curriculum_sampler_and_token_dropping(writer, tmp_path):
    def go_on(engine):
        samples = iter(engine.training_dataloader.data_sampler)
        return [(next(samples), step(engine), engine.random_ltd_scheduler.state_dict()) for _ in range(3)]

    old = with_curriculum(tmp_path)
    go_on(old)
    save(old, tmp_path / "run", writer)
    new = with_curriculum(tmp_path)
    zeroload.resume(new, tmp_path / "run")
    assert go_on(new) == go_on(old)
