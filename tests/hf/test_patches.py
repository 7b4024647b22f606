"""Unchanged scripts, under `enable`."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DeepSpeedPlugin
from transformers import AutoModelForCausalLM

import zeroload.hf
from tests.support import engines
from tests.support import transformers_models as hf
from tests.support.frameworks import accelerate_on_cpu, arguments, enabled, samples


def test_disable_restores_everything():
    def methods():
        owners = (transformers.PreTrainedModel, transformers.Trainer, Accelerator, peft.PeftModel)
        return [dict(vars(owner)) for owner in owners]

    before = methods()
    assert zeroload.hf.Trainer and zeroload.hf.from_pretrained and methods() == before
    zeroload.hf.enable()
    zeroload.hf.enable()
    changed = [now != old for now, old in zip(methods(), before, strict=True)]
    zeroload.hf.disable()
    assert all(changed) and methods() == before


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("module", ["transformers", "zeroload"])
def test_a_trainer_script(module, tmp_path):
    source = hf.saved(hf.tiny("llama"), tmp_path / "base")
    with enabled(zeroload.hf), accelerate_on_cpu():
        args = arguments(tmp_path / "run", max_steps=2)
        model, info = AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=1, output_loading_info=True)
        assert len(info["unexpected_keys"]) == 9  # transformers' own ZeRO-3 path never reports any.
        cls = transformers.Trainer if module == "transformers" else zeroload.hf.Trainer
        trainer = cls(model, args, train_dataset=samples())
        trainer.train()
        trainer.save_model(tmp_path / "out")
    for folder in ("out", "run/checkpoint-2"):
        engines.assert_same(hf.gathered(hf.plain(AutoModelForCausalLM, tmp_path / folder)), hf.gathered(model))


@pytest.mark.ranks(2, hardware="cpu")
def test_an_accelerate_script(tmp_path):
    truth = hf.tiny("mixtral")
    source = hf.saved(truth, tmp_path / "base")
    config = engines.config("3-fp32", optimizer=None, gradient_accumulation_steps=1)
    with enabled(zeroload.hf), accelerate_on_cpu():
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=True))
        model = AutoModelForCausalLM.from_pretrained(source, experts_implementation="eager")
        engine, _ = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0))
        hf.step(engine)
        accelerator.save_model(engine, tmp_path / "bare")
        state = accelerator.get_state_dict(engine)
        assert (state is None) == (dist.get_rank() == 1)
        model.save_pretrained(tmp_path / "whole", state_dict=state)
        accelerator.wait_for_everyone()
    engines.assert_same(hf.files_of(tmp_path / "bare"), truth.state_dict())
    engines.assert_same(hf.files_of(tmp_path / "whole"), hf.files_of(source))


@pytest.mark.ranks(2, hardware="cpu")
def test_save_pretrained_works_on_every_rank_and_is_an_error_on_one(tmp_path, monkeypatch):
    monkeypatch.setattr("zeroload.hf.save_pretrained.ALONE_SECONDS", 1)
    source = hf.saved(hf.tiny("llama"), tmp_path / "base")
    model = hf.partitioned(AutoModelForCausalLM, source, "3-fp32")
    with enabled(zeroload.hf), accelerate_on_cpu():
        with engines.all_raise(zeroload.CheckpointError, r"without their data.*zeroload\.save"):
            model.save_pretrained(tmp_path / "out", state_dict=model.state_dict())
        with engines.on_first_rank() as first:
            if first:
                with pytest.raises(zeroload.CheckpointError, match=r"without their data.*Call it on every rank"):
                    model.save_pretrained(tmp_path / "out")
        monkeypatch.undo()
        model.save_pretrained(tmp_path / "all", is_main_process=dist.get_rank() == 0)
        model.save_pretrained(tmp_path / "variant", variant="x")
        for folder in ("all", "variant"):
            engines.assert_same(hf.files_of(tmp_path / folder), hf.files_of(source))
        assert (tmp_path / "variant/model.x.safetensors").exists()
        with engines.deepspeed.zero.GatheredParameters(list(model.parameters())):
            hf.saved(model, tmp_path / "gathered")
        engines.assert_same(hf.files_of(tmp_path / "gathered"), hf.files_of(source))

        torch.manual_seed(0)
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=["q_proj"]))
        hf.saved(adapted, tmp_path / "not yet partitioned")
        engines.initialize(adapted, "3-fp32")
        adapted.save_pretrained(tmp_path / "adapter")
        engines.assert_same(hf.files_of(tmp_path / "adapter"), hf.files_of(tmp_path / "not yet partitioned"))
    assert not (tmp_path / "out").exists()


@pytest.mark.ranks(2, hardware="cpu")
def test_from_pretrained_of_an_adapters_folder(tmp_path):
    base = hf.plain(AutoModelForCausalLM, hf.saved(hf.tiny("llama"), tmp_path / "base"))
    hf.saved(
        peft.get_peft_model(base, peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False)),
        tmp_path / "adapter",
    )
    model = hf.partitioned(transformers.LlamaForCausalLM, tmp_path / "adapter", "3-fp32")
    engines.assert_same(hf.gathered(model), hf.gathered(hf.plain(transformers.LlamaForCausalLM, tmp_path / "adapter")))
