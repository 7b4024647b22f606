"""Three steps, a save, a resume and three more steps equal six steps."""

import logging
import random
import shutil
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import zeroload
from tests.support import engines, training
from tests.support.engines import all_raise, assert_same, masters, on_first_rank, step
from tests.support.models import Net, Stack, weights
from tests.support.training import Dropping, assert_close, moments, progress, rates, save, start

WRITERS = ["zeroload", "deepspeed"]
ONE_GROUP = {"model_parameters": "one group"}
DYNAMIC = {"loss_scale": 0, "initial_scale_power": 1, "loss_scale_window": 2, "hysteresis": 1}


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "setup",
    ["0-fp32", "0-bf16", "0-fp16-fused", "1-bf16-fp32grads", "2-bf16-roundrobin", "3-fp32", "3-bf16-offload-subgroups"],
)
def test_the_same_set_up_goes_on_bit_for_bit_with_dropout(setup, tmp_path):
    def draws():
        return random.gauss(0, 1), numpy.random.randn(), torch.rand(()).item()

    unbroken = start(setup, Dropping)
    torch.manual_seed(dist.get_rank())
    step(unbroken, 3)
    draws()
    zeroload.save(unbroken, tmp_path, resumable=True, max_shard_size=300)
    step(unbroken, 3)
    expected = progress(unbroken), draws()

    resumed = start(setup, Dropping, seed=1)
    report = zeroload.resume(resumed, tmp_path)
    assert (report.global_steps, report.changed, report.fresh_keys) == (3, {}, [])
    step(resumed, 3)
    assert_same(progress(resumed), expected[0])
    assert draws() == expected[1]


@pytest.mark.ranks(2, hardware="stand-ins")
@pytest.mark.parametrize("setup", ["0-bf16", "0-fp16-fused", "1-bf16-fp32grads", "2-bf16-aligned", "3-bf16-subgroups"])
def test_deepspeeds_own_checkpoint_goes_on_bit_for_bit(setup, tmp_path):
    unbroken = start(setup)
    step(unbroken, 3)
    unbroken.save_checkpoint(str(tmp_path))
    step(unbroken, 3)
    zeroload.convert(tmp_path, tmp_path / f"converted{dist.get_rank()}", resumable=True, dtype=torch.bfloat16)
    dist.barrier()
    for source in (tmp_path, tmp_path / "converted0"):
        resumed = start(setup, seed=1)
        assert zeroload.resume(resumed, source).changed == {}
        step(resumed, 3)
        assert_same(progress(resumed), progress(unbroken))


def three_steps_and_three_more(setup, folder):
    engine = start(setup, arguments=ONE_GROUP)
    step(engine, 3)
    for writer in WRITERS:
        save(engine, folder / writer, writer)
    saved = masters(engine) | moments(engine)
    step(engine, 3)
    return saved, masters(engine), rates(engine)


def resume_and_take_three_steps(setup, folder):
    engine = start(setup, seed=1, arguments=ONE_GROUP)
    changed = zeroload.resume(engine, folder).changed
    restored = masters(engine) | moments(engine)
    step(engine, 3)
    return restored, masters(engine), rates(engine), changed


@pytest.mark.parametrize(
    ("old", "new"),
    [((3, 3), (2, 3)), ((2, 2), (4, 2)), ((2, 3), (4, 3)), ((2, 2), (2, 3)), ((3, 3), (3, 2)), ((2, 3), (3, 1))],
)
def test_other_ranks_and_stages(old, new, on_ranks, tmp_path):
    """Each pair is ranks and stage. Every rank sees the same batch."""
    saved, final, final_rates = on_ranks(old[0], three_steps_and_three_more, setup=f"{old[1]}-fp32", folder=tmp_path)[0]
    for writer in WRITERS:
        outcome = on_ranks(new[0], resume_and_take_three_steps, setup=f"{new[1]}-fp32", folder=tmp_path / writer)[-1]
        assert_same(outcome[0], saved)
        assert_close(outcome[1], final)
        assert outcome[2] == final_rates
        settings = {
            "world_size": (old[0], new[0]),
            "train_batch_size": (old[0], new[0]),
            "zero_stage": (old[1], new[1]),
        }
        assert outcome[3] == {key: pair for key, pair in settings.items() if pair[0] != pair[1]}


def grouped(model, *groups):
    """Each group is a name's prefix with its settings. Parameters come in reverse order, to defeat any position."""
    named = [(name, p) for name, p in reversed(list(model.named_parameters())) if p.requires_grad]
    return [{"params": [p for name, p in named if name.startswith(prefix)], **settings} for prefix, settings in groups]


def start_grouped(setup, *groups, seed=0, frozen=("frozen",), optimizer=torch.optim.AdamW, **options):
    model = engines.build(setup, seed=seed)
    zeroload.load(model, weights(seed=seed))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    made = optimizer(grouped(model, *groups or [("", {})]), **{"lr": 0.01} | options)
    untested = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    return engines.initialize(model, setup, arguments={"optimizer": made}, **untested)


@pytest.mark.ranks(3, hardware="stand-ins")
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(("old", "new"), [("2-fp32", "3-fp32"), ("3-fp32", "2-fp32-offload"), ("3-fp32", "0-fp32")])
def test_each_parameter_keeps_its_moments_whatever_the_order_and_grouping(old, new, writer, tmp_path):
    body, rest = {"weight_decay": 0.5}, {"lr": 0.02}
    unbroken = start_grouped(old, ("body", body), (("embed", "gain"), rest))
    step(unbroken, 3)
    save(unbroken, tmp_path, writer)
    step(unbroken, 3)
    resumed = start_grouped(new, ("gain", rest), ("body.2", body), ("embed", rest), ("body.0", body), seed=1)
    assert set(zeroload.resume(resumed, tmp_path).changed) <= {"zero_stage", "offload_optimizer"}
    step(resumed, 3)
    assert_close(masters(resumed), masters(unbroken))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("writer", WRITERS)
def test_another_precision_gets_the_exact_masters_and_moments(writer, tmp_path):
    old = start("3-bf16")
    step(old, 3)
    save(old, tmp_path, writer)
    for setup in ("3-fp32", "3-fp16"):
        new = start(setup, seed=1)
        assert zeroload.resume(new, tmp_path).changed == {"precision": ("bf16", setup[2:])}
        assert_same(masters(new) | moments(new), masters(old) | moments(old))
        step(new)


@pytest.mark.ranks(2, hardware="stand-ins")
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("setup", ["2-fp32", "3-fp32"])
def test_a_changed_trainable_set_follows_plain_pytorch(setup, writer, tmp_path):
    plain = Net()
    plain.load_state_dict(weights(seed=0))
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.01)

    def plain_steps():
        for _ in range(3):
            optimizer.zero_grad()
            plain(Net.batch()).backward()
            optimizer.step()

    old = start_grouped(setup)
    step(old, 3)
    plain_steps()
    save(old, tmp_path, writer)
    new = start_grouped(setup, (("embed", "gain", "body"), {}), ("frozen", {}), seed=1, frozen="body.0")
    assert zeroload.resume(new, tmp_path).fresh_keys == ["frozen.weight", "frozen.bias"]
    plain.frozen.requires_grad_(True)
    plain.body[0].requires_grad_(False)
    step(new, 3)
    plain_steps()
    assert_close(engines.seen(new), plain.state_dict())


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("writer", WRITERS)
def test_the_running_jobs_settings_win_and_are_reported(writer, tmp_path, monkeypatch):
    old = start("3-fp32")
    step(old, 3)
    save(old, tmp_path, writer)
    longer = engines.merged(training.WARMUP, {"params": {"total_num_steps": 20, "warmup_max_lr": 0.04}})
    settings = {"scheduler": longer, "gradient_accumulation_steps": 2, "optimizer": {"params": {"betas": [0.8, 0.9]}}}
    new, reference = start("3-fp32", **settings), start("3-fp32", **settings)
    lines = []
    monkeypatch.setattr(logging.getLogger("zeroload"), "handle", lambda record: lines.append(record.getMessage()))
    report = zeroload.resume(new, tmp_path)
    step(reference, 6)
    assert report.changed == {
        "train_batch_size": (2, 4),
        "gradient_accumulation_steps": (1, 2),
        "scheduler.total_num_steps": (10, 20),
        "scheduler.warmup_max_lr": (0.02, 0.04),
        "betas": ([0.9, 0.999], [0.8, 0.9]),
        "lr": (rates(old)[0], rates(reference)[0]),
    }
    assert len(lines) == (dist.get_rank() == 0)
    assert all(setting in line for line in lines for setting in report.changed)
    for engine in (new, reference):
        step(engine, 4)
    assert (new.global_steps, new.global_samples, rates(new)) == (5, 14, rates(reference))
    assert tuple(new.optimizer.param_groups[0]["betas"]) == (0.8, 0.9)


class Halving:
    """A scheduler of the user's own, which records nothing of its position."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self):
        for group in self.optimizer.param_groups:
            group["lr"] /= 2

    def state_dict(self):
        return {}


class Driving(Halving):
    def __init__(self, optimizer):
        self.optimizer, self.inner = optimizer, SCHEDULERS.LambdaLR(optimizer, lambda at: 1 / (1 + at))

    def step(self):
        self.inner.step()


SCHEDULERS = torch.optim.lr_scheduler
SCHEDULES = {
    "cosine": lambda o, length: SCHEDULERS.CosineAnnealingLR(o, length),
    "lambda": lambda o, length: SCHEDULERS.LambdaLR(o, lambda at: 1 - at / length),
    "one cycle": lambda o, length: SCHEDULERS.OneCycleLR(o, 0.1, total_steps=length),
    "restarts": lambda o, length: SCHEDULERS.CosineAnnealingWarmRestarts(o, length // 5, 2),
    "sequence": lambda o, length: SCHEDULERS.SequentialLR(
        o, [SCHEDULERS.LinearLR(o, total_iters=2), SCHEDULERS.CosineAnnealingLR(o, length)], [2]
    ),
    "own": lambda o, _: Halving(o),
    "own driving": lambda o, _: Driving(o),
}


def scheduled(kind, length):
    model = engines.build("3-fp32")
    optimizer = torch.optim.AdamW(grouped(model, ("", {})), lr=0.01)
    make = SCHEDULES.get(kind, lambda o, _: SCHEDULERS.ReduceLROnPlateau(o))
    scheduler = make(optimizer, length)
    given = (lambda _: scheduler) if kind.startswith("own") else scheduler
    return engines.initialize(model, "3-fp32", arguments={"optimizer": optimizer, "lr_scheduler": given})


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("kind", SCHEDULES)
def test_the_users_own_scheduler_moves_to_the_step_at_its_new_length(kind, tmp_path):
    def used_rates(engine, count):
        return [(rates(engine), step(engine))[0] for _ in range(count)]

    old = scheduled(kind, 10)
    step(old, 3)
    expected = used_rates(scheduled(kind, 20), 6)[3:]
    for writer in WRITERS:
        save(old, tmp_path / writer, writer)
        new = scheduled(kind, 20)
        with all_raise(zeroload.MismatchError):  # Which must leave the schedule where it was.
            zeroload.resume(new, tmp_path / writer, rename={"body.": "other."})
        assert bool(zeroload.resume(new, tmp_path / writer).changed) != kind.startswith("own")
        assert used_rates(new, 3) == expected


@pytest.mark.ranks(2, hardware="cpu")
def test_schedules_that_cannot_move_are_refused_by_name(tmp_path):
    old = scheduled("cosine", 10)
    step(old, 4)
    zeroload.save(old, tmp_path, resumable=True)
    step(old)
    for engine, words in [
        (scheduled("plateau", 0), "ReduceLROnPlateau steps with metrics"),
        (scheduled("one cycle", 2), "OneCycleLR can't move to step 4"),
        (old, "already at step 5"),
    ]:
        before = progress(engine)
        with all_raise(zeroload.UnsupportedError, words):
            zeroload.resume(engine, tmp_path)
        assert_same(progress(engine), before)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", ["2-bf16", "3-bf16"])
def test_an_engine_can_be_rolled_back(setup, tmp_path):
    engine = start(setup)
    zeroload.save(engine, tmp_path, resumable=True, tag="before")
    step(engine, 2)
    zeroload.save(engine, tmp_path, resumable=True, tag="between")
    step(engine, 2)
    expected = progress(engine)
    for tag, steps in (("between", 2), ("before", 4)):
        zeroload.resume(engine, tmp_path, tag=tag)
        step(engine, steps)
        assert_same(progress(engine), expected)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("setup", ["0-fp16", "3-fp16"])
def test_the_loss_scale_and_skipped_steps(setup, writer, tmp_path):
    def scaler(engine):
        optimizer = engine.optimizer
        return optimizer.loss_scaler if setup == "3-fp16" else getattr(optimizer, "loss_scale_config", optimizer)

    unbroken, scales = start(setup, fp16=DYNAMIC), {}
    step(unbroken, 6)
    unbroken.backward(unbroken(Net.batch()) * float("inf"))
    unbroken.step()
    step(unbroken)
    assert unbroken.skipped_steps == 1
    save(unbroken, tmp_path, writer)
    resumed = start(setup, seed=1, fp16=DYNAMIC)
    zeroload.resume(resumed, tmp_path)
    for engine in (unbroken, resumed):
        scales[engine] = [(step(engine), scaler(engine).cur_scale)[1] for _ in range(4)]
    assert scales[resumed] == scales[unbroken]
    assert len(set(scales[resumed])) > 1
    assert_same(progress(resumed), progress(unbroken))


@pytest.mark.ranks(2, hardware="stand-ins")
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9}),
        ("Adam", {"amsgrad": True}),
        ("NAdam", {}),
        ("Adagrad", {"initial_accumulator_value": 0.1}),
    ],
)
def test_other_optimizers_also_before_their_first_step(name, options, steps, tmp_path):
    def make(seed):
        return start_grouped("3-fp32", seed=seed, optimizer=getattr(torch.optim, name), **options)

    unbroken = make(0)
    step(unbroken, steps)
    for writer in WRITERS:
        save(unbroken, tmp_path / writer, writer)
    step(unbroken, 2)
    for writer in WRITERS:
        resumed = make(1)
        assert zeroload.resume(resumed, tmp_path / writer).fresh_keys == []
        step(resumed, 2)
        assert_same(progress(resumed), progress(unbroken))


class Counting(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["k"] = self.param_groups[0].get("k", 0) + 1
        super().step()


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("writer", WRITERS)
def test_another_kind_of_optimizer_or_state_is_refused(writer, tmp_path):
    for name in ("AdamW", "NAdam"):
        old = start_grouped("3-fp32", optimizer=getattr(torch.optim, name))
        step(old)
        save(old, tmp_path / name, writer)
    for saved, setup, optimizer, options in [
        ("AdamW", "3-fp32", torch.optim.SGD, {}),
        ("AdamW", "3-fp32", torch.optim.RAdam, {}),
        ("AdamW", "3-fp32", torch.optim.AdamW, {"amsgrad": True}),
        ("NAdam", "3-fp32", torch.optim.AdamW, {}),
        ("NAdam", "3-fp32", torch.optim.Adamax, {}),
        ("AdamW", "0-fp32", torch.optim.Adafactor, {}),
        ("AdamW", "3-fp32", Counting, {}),
    ]:
        engine = start_grouped(setup, seed=1, optimizer=optimizer, **options)
        before = progress(engine)
        with all_raise(zeroload.UnsupportedError, r"zeroload\.load"):
            zeroload.resume(engine, tmp_path / saved)
        assert_same(progress(engine), before)


@pytest.mark.ranks(2, hardware="cpu")
def test_bad_input_leaves_the_engine_untouched(tmp_path):
    old, engine = start("2-bf16"), start("2-bf16", seed=1, gradient_accumulation_steps=2)
    unnamed = start("0-fp32")
    step(old, 2)
    step(unnamed)
    zeroload.save(old, tmp_path / "weights")
    unnamed.save_checkpoint(str(tmp_path / "unnamed"))
    for folder in ("one missing", "all missing"):
        old.save_checkpoint(str(tmp_path / folder))
    for folder in ("ours", "whole"):
        zeroload.save(old, tmp_path / folder, resumable=True)
    with on_first_rank() as first:
        for pattern in ("one missing/*/*rank_1_*", "all missing/*/*optim*", "ours/*/*exp_avg_sq*") if first else ():
            for path in tmp_path.glob(pattern):
                path.unlink()
    before = progress(engine)
    for folder, kind, words in [
        ("weights", zeroload.CheckpointError, r"only weights.*zeroload\.load"),
        ("one missing", zeroload.CheckpointError, "zero_pp_rank_1_"),
        ("all missing", zeroload.CheckpointError, "no optimizer files"),
        ("ours", zeroload.CheckpointError, r"exp_avg_sq\.safetensors is missing"),
        ("unnamed", zeroload.UnsupportedError, "stage 0 in fp32"),
    ]:
        with all_raise(kind, words):
            zeroload.resume(engine, tmp_path / folder, missing_ok=True)
    with all_raise(zeroload.MismatchError, "embed.weight"):
        zeroload.resume(engine, tmp_path / "whole", rename={"embed.": "e.", "head.": "h."})
    with all_raise(ValueError, "engine with an optimizer"):
        zeroload.resume(Net(), tmp_path / "ours")
    assert_same(progress(engine), before)

    step(engine)
    with all_raise(zeroload.UnsupportedError, "middle of gradient accumulation"):
        zeroload.save(engine, tmp_path / "new", resumable=True)
    step(engine)
    with all_raise(TypeError, r"client_state\['when'\]"):
        zeroload.save(engine, tmp_path / "new", resumable=True, client_state={"when": range(3)})
    for options in ({"client_state": {}}, {"resumable": True, "format": "torch"}, {"keep": 2}, {"tag": "../up"}):
        with all_raise(ValueError):
            zeroload.save(engine, tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("writer", WRITERS)
def test_client_state_comes_back_for_every_rank(writer, tmp_path):
    engine, rank = start("3-bf16"), dist.get_rank()
    state = {"epoch": 2, "position": (rank, [b"x"]), "order": torch.arange(3) + rank}
    save(engine, tmp_path, writer, client_state=state)
    report = zeroload.resume(engine, tmp_path)
    assert_same(report.client_states[rank], state)
    assert report.client_state["position"][0] == 0


@pytest.mark.ranks(2)
def test_a_frozen_base_is_saved_once(tmp_path):
    def make():
        base = nn.Sequential(nn.Linear(7, 3001), nn.Linear(3001, 7)).requires_grad_(False)
        return Stack(base=base, top=nn.Linear(7, 7))

    unbroken = start("3-bf16", make)
    zeroload.save(unbroken, tmp_path / "base.safetensors")
    step(unbroken, 3)
    report = zeroload.save(unbroken, tmp_path / "run", resumable=True, trainable_only=True)
    assert sum(path.stat().st_size for path in report.files) < (tmp_path / "base.safetensors").stat().st_size / 2
    step(unbroken, 3)
    resumed = start("3-bf16", make, seed=1)
    with all_raise(zeroload.MismatchError, r"base\.0\.weight"):
        zeroload.resume(resumed, tmp_path / "run")
    with all_raise(zeroload.CheckpointNotFoundError):
        zeroload.resume(resumed, [tmp_path / "absent.safetensors", tmp_path / "run"], missing_ok=True)
    zeroload.resume(resumed, [tmp_path / "base.safetensors", tmp_path / "run"])
    step(resumed, 3)
    assert_same(progress(resumed), progress(unbroken))


@pytest.mark.ranks(3)
def test_a_grown_vocabulary_and_new_names_keep_the_moments_that_they_have(tmp_path):
    old = start("3-fp32")
    step(old, 2)
    zeroload.save(old, tmp_path, resumable=True, rename={"body.": "trunk."})
    new = start("3-fp32", lambda: Net(13), seed=1)
    step(new)
    report = zeroload.resume(new, tmp_path, rename={"trunk.": "body."}, on_mismatch="resize", exclude="gain.tiny")
    assert report.fresh_keys == ["gain.tiny"]
    expected = moments(old)
    for key in ("exp_avg", "exp_avg_sq"):
        expected[f"embed.weight.{key}"] = torch.cat([expected[f"embed.weight.{key}"], torch.zeros(2, 7)])
        expected[f"gain.tiny.{key}"] = torch.zeros(1)
    assert_same(moments(new), expected)
    step(new)


@pytest.mark.ranks(2, hardware="cpu")
def test_a_resumable_save_is_an_ordinary_folder_whose_source_is_the_masters(tmp_path):
    engine = start("3-bf16")
    step(engine, 2)
    zeroload.save(engine, tmp_path, resumable=True)
    (state,) = tmp_path.glob("training-state-*")
    assert_same(
        load_file(tmp_path / "model.safetensors"), {k: v for k, v in engines.seen(engine).items() if k != "head.weight"}
    )
    assert_same(load_file(state / "masters.safetensors"), masters(engine))
    stored = {f"{name}.exp_avg": value for name, value in load_file(state / "optimizer.exp_avg.safetensors").items()}
    assert_same(stored, moments(engine, ["exp_avg"]))
    with zeroload.open(tmp_path) as opened:
        assert torch.equal(opened["head.weight"], masters(engine)["embed.weight"])
    dist.barrier()
    zeroload.save(engine, tmp_path, resumable=True)
    assert [path.exists() for path in (state, *tmp_path.glob("training-state-*"))] == [False, True]
    dist.barrier()
    zeroload.save(engine, tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


@pytest.mark.ranks(2, hardware="cpu")
def test_one_script_starts_and_continues_a_run_with_a_history(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for steps in (0, 4, 8):
        engine = start("3-bf16", seed=steps)
        report = zeroload.resume(engine, "run", missing_ok=True)
        assert (report.global_steps if steps else report) == (steps or None)
        for _ in range(4):
            step(engine)
            zeroload.save(engine, "run", resumable=True, tag=f"step{engine.global_steps}", keep=2)
        if not steps:
            zeroload.save(engine, "run/best")
            zeroload.save(engine, "run")
    assert sorted(path.name for path in Path("run").iterdir()) == [
        "best",
        "latest",
        "model.safetensors",
        "step11",
        "step12",
    ]
    assert Path("run/latest").read_text() == "step12"
    unbroken = start("3-bf16")
    step(unbroken, 12)
    assert_same(progress(engine), progress(unbroken))
    with all_raise(zeroload.CheckpointError, "step11") as caught:
        zeroload.resume(engine, "run", tag="step1", missing_ok=True)
    assert not isinstance(caught.value, zeroload.CheckpointNotFoundError)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize(
    ("writer", "damaged"),
    [("deepspeed", "mp_rank_00_model_states.pt"), ("zeroload", "*/optimizer.exp_avg.*"), ("zeroload", ".")],
)
def test_a_damaged_newest_tag_names_the_whole_one(writer, damaged, tmp_path):
    old = start("2-bf16")
    for tag in ("older", "newer"):
        step(old)
        save(old, tmp_path, writer, tag=tag)
    path = tmp_path / "newer" if damaged == "." else next((tmp_path / "newer").glob(damaged))
    with on_first_rank() as first:
        if first and path.is_dir():
            shutil.rmtree(path)
        elif first:
            path.write_bytes(bytes(64) + path.read_bytes()[64:])
    engine = start("2-bf16", seed=1)
    before = progress(engine)
    with all_raise(zeroload.CheckpointError, f"{path.name}.*tag= picks one: older"):
        zeroload.resume(engine, tmp_path, missing_ok=True)
    assert_same(progress(engine), before)
    assert zeroload.resume(engine, tmp_path, tag="older").global_steps == 1


@pytest.mark.ranks(2, hardware="stand-ins")
@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {"momentum": 0.9, "weight_decay": 0.1}), ("Rprop", {}), ("Adagrad", {"initial_accumulator_value": 0.1})],
)
def test_fresh_state_starts_as_a_new_optimizers_does(name, options, tmp_path):
    def make():
        return start_grouped("3-fp32", optimizer=getattr(torch.optim, name), **options)

    used, new, resumed = make(), make(), make()
    step(used, 2)
    zeroload.save(used, tmp_path, resumable=True)
    zeroload.load(new, used)
    zeroload.load(resumed, used)
    assert zeroload.resume(resumed, tmp_path, exclude="body.0.bias").fresh_keys == ["body.0.bias"]
    zeroload.load(used, used, include="body.0.bias", reset_optimizer=True)
    for engine in (used, new, resumed):
        step(engine)
    assert torch.equal(masters(used)["body.0.bias"], masters(new)["body.0.bias"])
    assert_same(masters(resumed), masters(used))


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("setup", ["2-bf16", "3-bf16"])
def test_a_save_between_backward_and_step_is_refused(setup, tmp_path):
    engine = start(setup, gradient_accumulation_steps=2)
    engine.backward(engine(Net.batch()))
    with all_raise(zeroload.UnsupportedError, "middle of gradient accumulation"):
        zeroload.save(engine, tmp_path, resumable=True)


@pytest.mark.ranks(2, hardware="cpu")
def test_an_optimizer_with_parameters_outside_the_module_is_refused(tmp_path):
    model = Net()
    engine = engines.initialize(
        model, "0-fp32", arguments={"model_parameters": [*model.parameters(), nn.Parameter(torch.ones(1))]}
    )
    with all_raise(zeroload.UnsupportedError, "not in the engine's module"):
        zeroload.save(engine, tmp_path, resumable=True)


@pytest.mark.ranks(2, hardware="cpu")
def test_a_folder_never_resumes_from_an_older_save_than_it_holds(tmp_path):
    engine = start("3-bf16")
    engine.save_checkpoint(str(tmp_path / "beside"))
    zeroload.save(engine, tmp_path / "inside", resumable=True, tag="last")
    step(engine)
    zeroload.save(engine, tmp_path / "beside", resumable=True)
    assert zeroload.resume(start("3-bf16"), tmp_path / "beside").global_steps == 1
    engine.save_checkpoint(str(tmp_path / "beside"))
    engine.save_checkpoint(str(tmp_path / "inside"), "last")
    zeroload.save(engine, tmp_path / "exported", resumable=True, tag="step1", keep=1)
    with on_first_rank():
        (tmp_path / "exported" / "killed" / ".zeroload-draft-0").mkdir(parents=True, exist_ok=True)
    zeroload.save(engine, tmp_path / "exported", tag="best", keep=1)
    assert sorted(path.name for path in (tmp_path / "exported").iterdir()) == ["best", "latest", "step1"]
    zeroload.save(engine, tmp_path / "no weights", resumable=True)
    with on_first_rank() as first:
        if first:
            (tmp_path / "no weights" / "model.safetensors").unlink()
    for folder, words in [
        ("beside", "holds two saves"),
        ("inside", "holds two saves"),
        ("exported", "only weights.*picks one: step1"),
        ("no weights", "weights are gone"),
    ]:
        with all_raise(zeroload.CheckpointError, words):
            zeroload.resume(engine, tmp_path / folder, missing_ok=True)
