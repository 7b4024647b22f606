import contextlib
import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.trainer_utils import get_last_checkpoint

import zeroload.hf
from tests.support import engines, internals
from tests.support import transformers_models as hf
from tests.support.folders import Killed
from tests.support.frameworks import accelerate_on_cpu, arguments, samples
from tests.support.hosts import spread
from zeroload import cli


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step in (self.step, state.max_steps)


def trainer_for(folder, out="run", cls=None, adapter=None, stop=None, best=None, **options):
    """With `best`, evaluation says that this step is the best."""
    if best:
        options |= {"eval_strategy": "steps", "eval_steps": options.get("save_steps", 2)}
        options |= {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    args = arguments(folder / out, **options)
    model = zeroload.hf.from_pretrained(AutoModelForCausalLM, folder / "base")
    if adapter:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, adapter)
    trainer = (cls or zeroload.hf.Trainer)(
        model,
        args,
        train_dataset=samples(),
        eval_dataset=samples()[:6],
        compute_metrics=lambda _: {"score": -abs(trainer.state.global_step - best)},
        callbacks=[StopAt(stop)],
    )
    return trainer


def train(folder, resume=None, ours=True, **options):
    """The weights at the end."""
    with accelerate_on_cpu():
        trainer = trainer_for(folder, cls=None if ours else transformers.Trainer, **options)
        trainer.train(resume and str(resume))
        return {name: value.numpy() for name, value in hf.gathered(trainer.model).items()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def checkpoints(run):
    return sorted(name for name in os.listdir(run) if (run / name).is_dir())


def test_a_run_stopped_on_three_ranks_ends_on_two_with_its_best_model(on_ranks, folder):
    options = {"folder": folder, "max_steps": 6, "best": 4, "save_total_limit": 2}
    unbroken, _ = on_ranks(2, train, out="unbroken", **options)
    on_ranks(3, train, stop=2, **options)
    resumed, _ = on_ranks(2, train, resume=folder / "run" / "checkpoint-2", **options)
    assert_close(resumed, unbroken)
    assert checkpoints(folder / "run") == ["checkpoint-4", "checkpoint-6"]
    best, last = (AutoModelForCausalLM.from_pretrained(folder / "run" / f"checkpoint-{step}") for step in (4, 6))
    assert all((resumed[name] == value.numpy()).all() for name, value in best.state_dict().items())
    assert not torch.equal(best.lm_head.weight, last.lm_head.weight)
    state = json.loads((folder / "run" / "checkpoint-4" / "trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == str(folder / "run" / "checkpoint-4")


def test_the_output_folder_is_a_run_that_can_be_listed_and_pruned(on_ranks, folder, capsys):
    on_ranks(2, train, folder=folder, max_steps=4, save_steps=1, best=2)
    assert cli.main(["inspect", str(folder / "run"), "--json", "--check"]) == 0
    tags = json.loads(capsys.readouterr().out)["tags"]
    assert [(one["step"], one["status"], one["resumable"]) for one in tags] == [
        (n, "whole", True) for n in (4, 3, 2, 1)
    ]
    zeroload.convert(folder / "run/checkpoint-4", folder / "run", resumable=True, tag="own", keep=1)
    assert len(checkpoints(folder / "run")) == 5  # They are not for keep= to remove.
    (folder / "run/latest").unlink()
    shutil.rmtree(folder / "run/own")
    assert cli.main(["prune", str(folder / "run"), "--keep", "1"]) == 0
    assert checkpoints(folder / "run") == ["checkpoint-2", "checkpoint-4"]


@pytest.mark.slow
@pytest.mark.parametrize("optim", ["schedule_free_adamw", "adamw_bnb_8bit"])
def test_other_optimizers_resume_also_from_a_save_after_an_evaluation(on_ranks, folder, optim):
    options = {
        "folder": folder,
        "stage": 2,
        "optim": optim,
        "best": 4,
        "config": {"zero_allow_untested_optimizer": True},
    }
    unbroken, _ = on_ranks(2, train, out="unbroken", **options)
    resumed, _ = on_ranks(2, train, resume=folder / "unbroken/checkpoint-2", **options)
    assert_close(resumed, unbroken)


LORA = peft.LoraConfig(r=3, target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
OWN_SCHEDULE = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 4}},
}


@pytest.mark.slow
@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"adapter": LORA}, {"stage": 2}, {"config": OWN_SCHEDULE, "warmup_steps": 4}],
    ids=["whole", "lora", "stage 2", "DeepSpeed's schedule"],
)
def test_resuming_our_checkpoints_and_the_stock_trainers(on_ranks, folder, ours, options):
    unbroken, *_ = on_ranks(3, train, folder=folder, out="unbroken", ours=ours, **options)
    resumed, _ = on_ranks(2, train, folder=folder, resume=folder / "unbroken" / "checkpoint-2", **options)
    assert_close(resumed, unbroken)


@pytest.mark.slow
def test_resuming_a_run_that_had_no_deepspeed(on_ranks, folder):
    model = AutoModelForCausalLM.from_pretrained(folder / "base")
    with hf.without_deepspeed():
        transformers.Trainer(model, arguments(folder / "plain", stage=None), train_dataset=samples()).train()
    checkpoint = folder / "plain" / "checkpoint-2"
    sharded = AutoModelForCausalLM.from_pretrained(checkpoint)
    sharded.save_pretrained(checkpoint, max_shard_size="10KB")
    (checkpoint / "model.safetensors").unlink()
    resumed, _ = on_ranks(2, train, folder=folder, resume=checkpoint)
    assert_close(resumed, {name: hf.gathered(model)[name].numpy() for name in resumed})


@pytest.mark.ranks(2, hardware="cpu")
def test_new_arguments_win(folder):
    train(folder, stop=2)
    with accelerate_on_cpu():
        options = {"max_steps": 10, "learning_rate": 0.5, "save_steps": 3, "logging_steps": 1}
        trainer = trainer_for(folder, stop=4, **options)
        trainer.train(resume_from_checkpoint=True)
    rates = [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]
    assert rates == pytest.approx([0.4, 0.35])
    assert checkpoints(folder / "run") == ["checkpoint-2", "checkpoint-3"]


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("adapter", [None, pytest.param(LORA, marks=pytest.mark.slow)], ids=["whole", "lora"])
def test_the_best_model_at_the_end_from_weights_alone(folder, adapter):
    with accelerate_on_cpu():
        trainer = trainer_for(folder, best=2, save_only_model=True, adapter=adapter)
        trainer.train()
        trainer.save_model(folder / "out")
    first, last = (hf.files_of(folder / "run" / f"checkpoint-{step}") for step in (2, 4))
    engines.assert_same(hf.files_of(folder / "out"), first)
    assert any(not torch.equal(first[name], last[name]) for name in first)
    assert not checkpoints(folder / "run" / "checkpoint-2")
    with engines.all_raise(zeroload.CheckpointError, "holds no optimizer state"):
        train(folder, resume=folder / "run" / "checkpoint-2", adapter=adapter, out="again")


class Subclass(transformers.Trainer):
    """As TRL's do, it writes a file of its own with each checkpoint."""

    def _save_checkpoint(self, model, trial):
        if self.args.should_save:
            own = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            own.mkdir(parents=True)
            (own / "README.md").touch()
        super()._save_checkpoint(model, trial)


@pytest.mark.ranks(2, hardware="cpu")
def test_a_killed_save_leaves_no_checkpoint(folder, monkeypatch):
    def die_at_four(self, _):
        if self.state.global_step == 4:
            torch.distributed.barrier()
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(transformers.Trainer, "_save_scaler", die_at_four)
        train(folder)
    assert get_last_checkpoint(folder / "run").endswith("checkpoint-2")

    class Mixed(zeroload.hf.TrainerMixin, Subclass):
        pass

    with accelerate_on_cpu():
        trainer_for(folder, cls=Mixed).train(resume_from_checkpoint=True)
    assert checkpoints(folder / "run") == ["checkpoint-2", "checkpoint-4"]
    assert {"README.md", "model.safetensors", "rng_state_1.pth"} < set(os.listdir(folder / "run" / "checkpoint-4"))
    with pytest.raises(TypeError, match="must come before"):
        type("Backwards", (Subclass, zeroload.hf.TrainerMixin), {})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_masters_start_from_the_files_exact_values(folder, stage, monkeypatch):
    # The Trainer allows bf16 on a CPU only without DeepSpeed.
    monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
    with accelerate_on_cpu():
        options = {"bf16": True, "config": {"bf16": {"enabled": True}}, "learning_rate": 0.0, "max_steps": 1}
        trainer = trainer_for(folder, stage=stage, save_strategy="no", **options)
        trainer.model.resize_token_embeddings(39, mean_resizing=False)
        with engines.deepspeed.zero.GatheredParameters(trainer.model.model.norm.weight, modifier_rank=0):
            trainer.model.model.norm.weight.data.fill_(2)
        trainer.train()
    masters = engines.masters(trainer.model_wrapped)
    masters["model.embed_tokens.weight"] = masters["model.embed_tokens.weight"][:37]
    engines.assert_same(masters, hf.files_of(folder / "base") | {"model.norm.weight": torch.full((24,), 2.0)})


@pytest.mark.ranks(2, hardware="cpu")
def test_saving_before_training(folder):
    with accelerate_on_cpu():
        trainer_for(folder).save_model()
    engines.assert_same(hf.files_of(folder / "run"), hf.files_of(folder / "base"))
    torch.distributed.barrier()
    assert (folder / "run" / "training_args.bin").exists()


@pytest.mark.slow
@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("refused", [False, True])
def test_hpz_is_saved_our_way_and_a_layout_that_we_refuse_the_stock_way(folder, refused, monkeypatch):
    config = {"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 2, "reduce_bucket_size": 10000}}
    if refused:
        internals.refuse_embeddings(monkeypatch)
    warned = pytest.warns(UserWarning, match="library's own code") if refused else contextlib.nullcontext()
    with warned, accelerate_on_cpu():
        trainer = trainer_for(folder, config=config, stop=2)
        trainer.train()
    assert ("global_step2" in os.listdir(folder / "run" / "checkpoint-2")) == refused


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("stage", [2, 3])
def test_an_adapter_trains_in_bf16_and_a_changed_file_gives_no_masters(folder, stage, monkeypatch):
    monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
    options = {"bf16": True, "config": {"bf16": {"enabled": True}}, "learning_rate": 0.0, "max_steps": 1}
    options |= {"stage": stage, "save_strategy": "no"}
    base = hf.files_of(folder / "base")
    with accelerate_on_cpu():
        trainer = trainer_for(
            folder, adapter=peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["model.norm"]), **options
        )
        trainer.train()
    (norm,) = (master for name, master in engines.masters(trainer.model_wrapped).items() if "modules_to_save" in name)
    assert torch.equal(norm.bfloat16(), base["model.norm.weight"].bfloat16())
    with accelerate_on_cpu():
        trainer = trainer_for(folder, **options)
        hf.saved(hf.tiny("tied", seed=2), folder / "base")
        with pytest.warns(UserWarning, match="has changed since"):
            trainer.train()
    engines.assert_same(engines.masters(trainer.model_wrapped), {k: v.bfloat16().float() for k, v in base.items()})


@pytest.mark.ranks(2, hardware="cpu")
def test_under_enable_a_subclass_keeps_its_files_and_rank_0_saves_alone_at_stage_2(folder):
    zeroload.hf.enable()
    try:
        with accelerate_on_cpu():
            trainer = trainer_for(folder, cls=Subclass, stage=2, stop=2)
            trainer.train()
            with engines.on_first_rank() as first:
                if first:
                    trainer.save_model(str(folder / "alone"))
    finally:
        zeroload.hf.disable()
    assert {"README.md", "model.safetensors"} < set(os.listdir(folder / "run" / "checkpoint-2"))
    saved = hf.files_of(folder / "run" / "checkpoint-2")
    engines.assert_same({name: hf.files_of(folder / "alone")[name] for name in saved}, saved)


@pytest.mark.ranks(2, hardware="cpu")
def test_hosts_with_their_own_disks_resume(folder, monkeypatch):
    spread(monkeypatch, "ab", folder)
    monkeypatch.setattr(transformers.TrainingArguments, "should_save", True)  # As save_on_each_node has it.
    os.symlink(folder / "base", "base")
    unbroken = train(Path(), out="unbroken", save_strategy="no")
    train(Path(), stop=2)
    assert os.listdir("run") == ["checkpoint-2"]
    assert_close(train(Path(), resume="run/checkpoint-2"), unbroken)
