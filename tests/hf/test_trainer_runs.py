"""What a Trainer's checkpoints and uploads hold, and that a resumed run is the same run."""

import fnmatch
import os
import re
import shutil
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM

import zeroload.hf
from tests.hf.test_trainer import LORA, StopAt, assert_close, checkpoints, trainer_for
from tests.support import engines, internals
from tests.support import transformers_models as hf
from tests.support.frameworks import accelerate_on_cpu, arguments, samples

pytestmark = pytest.mark.ranks(2, hardware="cpu")


class OnStep(transformers.TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == self.step:
            with engines.deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0), torch.no_grad():
                self.action(dict(model.named_parameters()))


def run(folder, make, resume=None, stop=None, cls=zeroload.hf.Trainer, callbacks=(), out="run", **options):
    with accelerate_on_cpu():
        args = arguments(folder / out, **options)
        torch.manual_seed(0)
        model = make(zeroload.hf.from_pretrained(AutoModelForCausalLM, folder / "base", num_hidden_layers=1))
        trainer = cls(model, args, train_dataset=samples(), callbacks=[StopAt(stop), *callbacks])
        trainer.train(resume and str(folder / "run" / f"checkpoint-{resume}"))
        return hf.gathered(model)


def test_a_frozen_adapter_that_changed_is_resumed(folder):
    def copy(parameters):
        for name in (name for name in parameters if ".ref." in name):
            parameters[name].copy_(parameters[name.replace(".ref.", ".default.")])

    unbroken = run(folder, with_two_adapters, callbacks=[OnStep(1, copy)], max_steps=3)
    engines.assert_same(run(folder, with_two_adapters, resume=2, max_steps=3), unbroken)
    assert not any(".ref." in name for name in hf.files_of(folder / "run" / "checkpoint-2"))


def test_save_model_replaces_another_model_but_neither_a_run_nor_finite_weights(folder):
    out = hf.saved(hf.tiny("gpt2"), folder / "out")
    with accelerate_on_cpu():
        trainer = trainer_for(folder, max_steps=2, save_steps=1)
        trainer.train()
        trainer.save_model(out)
        good = hf.gathered(trainer.model)
        trainer.save_model(folder / "run" / "checkpoint-2")
        with engines.all_raise(zeroload.CheckpointError, "training state"):
            trainer.save_model(folder / "run" / "checkpoint-1")
        assert zeroload.resume(trainer.model_wrapped, folder / "run" / "checkpoint-2").global_steps == 2
        with engines.deepspeed.zero.GatheredParameters(trainer.model.lm_head.weight, modifier_rank=0):
            trainer.model.lm_head.weight.data[-1] = torch.nan
        with engines.all_raise(zeroload.CheckpointError, "NaN"):
            trainer.save_model(out)
    engines.assert_same(hf.gathered(hf.plain(AutoModelForCausalLM, out)), good)


def test_below_stage_3_rank_0_alone_saves_what_trained_beside_the_adapter(folder):
    with accelerate_on_cpu():
        trainer = trainer_for(folder, stage=2, adapter=LORA, max_steps=1, save_strategy="no")
        trainer.model.get_input_embeddings().requires_grad_(True)
        trainer.train()
        engines.written(folder / "out", trainer.save_model)
    read = peft.PeftModel.from_pretrained(hf.tiny("tied"), folder / "out")
    engines.assert_same(read.state_dict(), trainer.model.state_dict())


def test_p_tuning_saves_and_resumes(folder):
    def make(model):
        config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=5)
        return peft.get_peft_model(model, config)

    with pytest.warns(UserWarning, match="output of its encoder"):
        unbroken = run(folder, make, max_steps=3)
        truth = make(hf.tiny("tied", num_hidden_layers=1))
        truth.load_state_dict(unbroken, strict=False)
        saved = hf.files_of(folder / "run" / "checkpoint-3")
        assert_close(saved, peft.get_peft_model_state_dict(truth))
        assert_close(run(folder, make, resume=2, max_steps=3), unbroken)


class WithValue(torch.nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.policy, self.value = policy, torch.nn.Linear(37, 1)

    def forward(self, input_ids, labels):
        output = self.policy(input_ids=input_ids, labels=labels)
        return {"loss": output.loss + self.value(output.logits).square().mean()}


class FiltersTheState(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        state = {name.removeprefix("policy."): value for name, value in state_dict.items() if "policy." in name}
        self.model.policy.save_pretrained(output_dir, state_dict=state)


class AsksTheModel(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        hf.logits(self.model.policy)  # As sentence-transformers does, for its model card.
        self.model.policy.save_pretrained(output_dir)


class SwapsTheModel(transformers.Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        whole, self.model = self.model, self.model.policy
        super().save_model(output_dir, _internal_call)
        self.model = whole


@pytest.mark.parametrize("subclass", [FiltersTheState, AsksTheModel, SwapsTheModel])
def test_a_subclass_decides_what_is_saved_and_its_checkpoints_resume(folder, subclass):
    options = {"cls": type("Mixed", (zeroload.hf.TrainerMixin, subclass), {}), "max_steps": 2, "save_steps": 1}
    unbroken = run(folder, WithValue, **options)
    policy, info = hf.plain(AutoModelForCausalLM, folder / "run" / "checkpoint-2", output_loading_info=True)
    assert not any(info.values())
    engines.assert_same(policy.state_dict(), {name: unbroken[f"policy.{name}"] for name in policy.state_dict()})
    engines.assert_same(run(folder, WithValue, resume=1, **options), unbroken)


def with_two_adapters(model):
    model = peft.get_peft_model(model, LORA)
    model.add_adapter("ref", LORA)
    return model


def test_a_checkpoint_that_is_written_again_has_the_users_files_and_nothing_of_the_older_run(folder):
    def files(path):
        found = (str(one.relative_to(path)) for one in path.rglob("*") if one.is_file())
        return {re.sub("training-state-[^/]*", "state", name) for name in found} - {"README.md", "ref/README.md"}

    def whole(model):
        return model

    own_save = {"cls": type("Mixed", (zeroload.hf.TrainerMixin, FiltersTheState), {})}
    runs = [(WithValue, own_save), (whole, {}), (with_two_adapters, {}), (whole, {"save_only_model": True})]
    checkpoint, mine = folder / "run" / "checkpoint-1", {"notes.txt", "global_step_state/notes.txt", "ema.safetensors"}
    run(folder, whole, cls=transformers.Trainer, max_steps=1, save_steps=1)
    for name in mine:
        engines.written(checkpoint / name, Path.touch)
    for number, (make, options) in enumerate(runs):
        options |= {"max_steps": 1, "save_steps": 1, "learning_rate": 0.01 * (number + 2)}
        newest = run(folder, make, **options)
        run(folder, make, out=f"alone{number}", **options)
        assert files(checkpoint) == files(folder / f"alone{number}" / "checkpoint-1") | mine
        if "save_only_model" not in options:
            engines.assert_same(run(folder, make, resume=1, **options), newest)


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"number": torch.tensor(number)} for number in range(100))


class Noting(torch.nn.Linear):
    def forward(self, number):
        self.seen += [one for some in engines.from_all_ranks(number.tolist()) for one in some]
        return {"loss": self.weight.square().sum()}


def seen(folder, batch, resume=None, stop=None, data=None, **options):
    """The samples of a run, on all ranks together."""
    model = Noting(3, 5, bias=False)
    model.seen = []
    options = {"max_steps": -1, "num_train_epochs": 2, "train_sampling_strategy": "random", "save_steps": 1} | options
    with accelerate_on_cpu():
        args = arguments(folder / "run", per_device_train_batch_size=batch, **options)
        data = data or [{"number": torch.tensor(number)} for number in range(24)]
        trainer = zeroload.hf.Trainer(model, args, train_dataset=data, callbacks=[StopAt(stop)])
        trainer.train(resume and str(folder / "run" / f"checkpoint-{resume}"))
    return model.seen


def test_the_data_goes_on_where_it_stopped(tmp_path):
    order = seen(tmp_path, 3)
    assert sorted(order[:24]) == sorted(order[24:]) == list(range(24)) and order[:24] != order[24:]
    once = {"save_strategy": "no"}
    assert seen(tmp_path, 3, resume=5, **once) == order[30:]
    assert seen(tmp_path, 3, resume=2, gradient_accumulation_steps=2, **once) == order[12:]
    assert seen(tmp_path, 6, resume=2, max_steps=6, **once)[:36] == order[12:]
    with engines.on_first_rank() as first:  # As in the stock Trainer's checkpoints.
        if first:
            (tmp_path / "run" / "checkpoint-5" / "data_position.json").unlink()
    assert seen(tmp_path, 1, resume=5, **once) == order[30:]
    # Neither 6 nor 14 samples are a whole number of the next run's steps.
    assert seen(tmp_path, 2, resume=1, stop=3) == order[6:14]
    assert seen(tmp_path, 1, resume=3, gradient_accumulation_steps=3, **once) == order[14:]


def test_a_stream_goes_on_by_whole_steps_or_is_refused(tmp_path):
    options = {"data": Numbers(), "max_steps": 6, "save_steps": 2}
    assert seen(tmp_path, 3, stop=2, **options) == list(range(12))
    assert seen(tmp_path, 1, resume=2, **options | {"save_strategy": "no"}) == list(range(12, 20))
    with engines.all_raise(zeroload.UnsupportedError, "divides the 12 samples"):
        seen(tmp_path, 4, resume=2, **options)


@pytest.mark.parametrize("spoiled", [True, False], ids=["NaN", "a mask"])
def test_a_diverged_run_does_not_displace_the_last_good_checkpoint(tmp_path, spoiled):
    model = Noting(3, 5)
    model.seen = []
    torch.nn.init.constant_(model.bias, -torch.inf)
    spoil = OnStep(3, lambda parameters: parameters["weight"][-1].fill_(torch.nan if spoiled else 1))
    with accelerate_on_cpu():
        args = arguments(tmp_path, save_steps=1, save_total_limit=1)
        data = [{"number": torch.tensor(number)} for number in range(24)]
        zeroload.hf.Trainer(model, args, train_dataset=data, callbacks=[spoil]).train()
    assert checkpoints(tmp_path) == ["checkpoint-2"] * spoiled + ["checkpoint-4"]


def use_folder_as_hub(repository, monkeypatch):
    """The Hub's own client picks the files, and only the commit goes to a folder."""

    def commit(self, operations, **_):
        for operation in operations:
            path = repository / operation.path_in_repo
            if isinstance(operation, huggingface_hub.CommitOperationDelete):
                path.unlink()
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(operation.path_or_fileobj, path)

    def files(*_, **__):
        return [str(path.relative_to(repository)) for path in repository.rglob("*") if path.is_file()]

    api = huggingface_hub.HfApi
    monkeypatch.setattr(api, "create_repo", lambda *_, **__: huggingface_hub.RepoUrl("someone/model"))
    monkeypatch.setattr(api, "create_commit", commit)
    monkeypatch.setattr(api, "list_repo_files", files)
    monkeypatch.setattr(api, "_validate_yaml", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return files


@pytest.mark.parametrize("sharded", [True, False])
def test_a_push_has_the_new_weights_and_no_training_state(folder, sharded, monkeypatch):
    hub, out = folder / "hub", folder / "run"
    files = use_folder_as_hub(hub, monkeypatch)
    if sharded:
        internals.shard_the_trainers_saves(monkeypatch, "10KB")
    for old in (hub, out):
        hf.saved(hf.tiny("tied", seed=2), old, max_shard_size="5GB" if sharded else "10KB")
    for stray in ("export/.zeroload-draft-1/x", "run-0/checkpoint-1/training-state-1/x", "training-state-notes.txt"):
        engines.written(out / stray, Path.touch)
    with accelerate_on_cpu():
        trainer = trainer_for(folder, push_to_hub=True, max_steps=2)
        trainer.train()
        dist.barrier()
        for place in (hub, out):
            engines.assert_same(hf.gathered(hf.plain(AutoModelForCausalLM, place)), hf.gathered(trainer.model))
        assert zeroload.verify(trainer.model, hub)
        engines.written(out / ".zeroload-draft-trainer-1/checkpoint-4/training-state-1/x", Path.touch)
        trainer.push_to_hub()
        dist.barrier()
        assert fnmatch.filter(files(), "*/*") == [] and "training-state-notes.txt" in files()
        assert {*fnmatch.filter(files(), "model*")} == {*fnmatch.filter(os.listdir(out / "checkpoint-2"), "model*")}
    with accelerate_on_cpu(), engines.all_raise(zeroload.CheckpointError, "belongs to another save"):
        trainer_for(folder, push_to_hub=True, adapter=LORA).train()
