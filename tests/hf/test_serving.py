"""Folders that are ready to serve: the Trainer's `export_model`, and `convert` with `merge_lora`."""

import json
import os

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import zeroload
from tests.hf.test_trainer import train, trainer_for
from tests.support import engines, frameworks
from tests.support import transformers_models as hf
from tests.support.frameworks import accelerate_on_cpu
from zeroload import cli

TEMPLATES = {"default": "{{ messages[0].content }}", "tool_use": "{{ messages[0].content }} two"}


def lora(**settings):
    return peft.LoraConfig(**{"r": 3, "target_modules": "all-linear", "init_lora_weights": False} | settings)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("stage", [3, pytest.param(2, marks=pytest.mark.slow)])
def test_export_model_gives_what_a_pipeline_runs(stage, folder):
    with accelerate_on_cpu():
        trainer = trainer_for(folder, adapter=lora(target_modules=["q_proj"]), max_steps=2, stage=stage)
        trainer.processing_class = frameworks.tokenizer()
        trainer.processing_class.chat_template = TEMPLATES
        trainer.train()
        trainer.export_model(folder / "served")
        assert "# served" in (folder / "served/README.md").read_text()
        engines.written(folder / "served/README.md", lambda path: path.write_text("Mine."))
        trainer.export_model(folder / "served")
        assert (folder / "served/README.md").read_text() == "Mine."
    with engines.on_first_rank() as first:
        if first:
            zeroload.convert([folder / "base", folder / "run/checkpoint-2"], folder / "later", merge_lora=True)
            hf.tiny("tied", seed=2).save_pretrained(folder / "other")
            with pytest.raises(zeroload.MismatchError, match=r"was not trained on .*other.*embed_tokens"):
                zeroload.convert([folder / "other", folder / "run/checkpoint-2"], folder / "no", merge_lora=True)
    expected = peft.PeftModel.from_pretrained(
        hf.plain(AutoModelForCausalLM, folder / "base"), folder / "run/checkpoint-2"
    )
    for name in ("served", "later"):
        served = transformers.pipeline("text-generation", str(folder / name), device="cpu")
        assert served.tokenizer.chat_template == TEMPLATES
        assert len(served([{"role": "user", "content": "one"}], max_new_tokens=2)[0]["generated_text"]) == 2
        torch.testing.assert_close(hf.logits(served.model), hf.logits(expected))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 5}}),
        ("tied", {"use_dora": True, "task_type": "CAUSAL_LM", "modules_to_save": ["lm_head"]}),
        ("tied", {"target_modules": ["embed_tokens"]}),
        ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_convert_merges_as_peft_computes(kind, settings, tmp_path):
    (base := hf.tiny(kind, intermediate_size=16)).save_pretrained(tmp_path / "base", max_shard_size="20KB")
    adapted = peft.get_peft_model(base, lora(**settings))
    for parameter in filter(lambda one: one.requires_grad, adapted.parameters()):
        parameter.data += torch.rand_like(parameter) / 10
    adapted.save_pretrained(tmp_path / "adapter")
    command = ["convert", tmp_path / "adapter", tmp_path / "out", "--merge-lora", "--base", tmp_path / "base"]
    assert cli.main([*map(str, command)]) == 0
    merged, info = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values()) and "adapter_config.json" not in os.listdir(tmp_path / "out")
    torch.testing.assert_close(hf.logits(merged), hf.logits(adapted), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_new_head_and_new_tokens_come_with_the_adapter(tmp_path):
    hf.tiny("llama").bfloat16().save_pretrained(tmp_path / "base")
    base = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=1, dtype=torch.float32)
    base.resize_token_embeddings(41)
    (adapted := peft.get_peft_model(base, lora(task_type="SEQ_CLS"))).save_pretrained(tmp_path / "adapter")
    report = zeroload.convert(
        [tmp_path / "base", tmp_path / "adapter"], tmp_path / "out", merge_lora=True, dtype="fp32"
    )
    assert "lm_head.weight" in repr(report)
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(hf.logits(merged), hf.logits(adapted))


def test_what_cannot_be_merged_is_refused(tmp_path):
    for name, model in {"base": hf.tiny("llama"), "short": hf.tiny("llama", num_hidden_layers=1)}.items():
        model.save_pretrained(tmp_path / name)
    peft.get_peft_model(hf.plain(AutoModelForCausalLM, tmp_path / "base"), lora()).save_pretrained(tmp_path / "adapter")

    def merge(*names):
        zeroload.convert([tmp_path / name for name in names], tmp_path / "out", merge_lora=True)

    with pytest.raises(ValueError, match=r"only an adapter.*Its config names '.*base'"):
        merge("adapter")
    with pytest.raises(ValueError, match="needs an adapter's folder"):
        merge("base")
    with pytest.raises(ValueError, match="is an adapter, and was given as the base"):
        merge("adapter", "base")
    with pytest.raises(zeroload.MismatchError, match=r"has no .*layers\.1.*the base which the adapter was trained on"):
        merge("short", "adapter")
    with pytest.raises(zeroload.CheckpointError, match="the source itself"):
        zeroload.convert([tmp_path / "base", tmp_path / "adapter"], tmp_path / "base", merge_lora=True)
    config = tmp_path / "short/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"auto_map": {}, "architectures": ["Mine"]}))
    with pytest.raises(zeroload.UnsupportedError, match="has its own code"):
        merge("short", "adapter")
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": "pissa"}))
    with pytest.raises(zeroload.UnsupportedError, match="pissa, which changed its base"):
        merge("base", "adapter")
    assert not (tmp_path / "out").exists()


@pytest.mark.ranks(2, hardware="cpu")
def test_the_trainer_names_a_checkpoint_that_is_not_this_runs(folder):
    train(folder, max_steps=2)
    with engines.all_raise(zeroload.MismatchError, "The model trains an adapter, and .* is a run that trained other"):
        train(folder, folder / "run/checkpoint-2", adapter=lora())
    for path, words in {
        "run/checkpoint2": "Did you mean",
        "run": "such as .*checkpoint-2",
        "base": "from_pretrained",
    }.items():
        with engines.all_raise(zeroload.CheckpointNotFoundError, words):
            train(folder, folder / path)


def test_errors_name_the_adapter_as_the_cause(tmp_path):
    (saved := peft.get_peft_model(hf.tiny("llama"), lora())).save_pretrained(tmp_path)
    for options in ({}, {"strict": False}):
        with pytest.raises(zeroload.MismatchError, match="holds a LoRA adapter, and the model has none") as caught:
            zeroload.load(hf.tiny("llama"), tmp_path, **options)
        assert "rename=" not in str(caught.value)
    other = peft.get_peft_model(hf.tiny("llama"), lora(r=5))
    with pytest.raises(zeroload.MismatchError, match="has r=3, and the model's adapter 'default' has r=5"):
        zeroload.load(other, tmp_path)
    with pytest.raises(zeroload.MismatchError, match="LoRA has rank 3, and the model's has rank 5") as caught:
        zeroload.load(other, saved.state_dict())
    assert "on_mismatch" not in str(caught.value)
