"""TRL's own trainers, with and without zeroload."""

import os
import shutil
import types
from unittest import mock

import datasets
import peft
import pytest
import torch
import trl
from accelerate import Accelerator, DeepSpeedPlugin
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.generation import vllm_generation
from trl.trainer.callbacks import SyncRefModelCallback

import zeroload.hf
from tests.hf.test_peft import adapted, lora
from tests.hf.test_trainer import StopAt
from tests.support import engines, frameworks
from tests.support import transformers_models as hf
from tests.support.frameworks import WORDS, accelerate_on_cpu, arguments, enabled

pytestmark = pytest.mark.ranks(2, hardware="cpu")


def never_gathering_for_a_sync():
    return mock.patch.object(SyncRefModelCallback, "_sync_target_model", side_effect=AssertionError("TRL's own ran"))


@pytest.fixture
def tiny(tmp_path):
    hf.tiny("tied", num_hidden_layers=1).save_pretrained(tmp_path / "base")
    frameworks.tokenizer().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def run(kind, base, out, mixin=False, stop=None, resume=None, stage=3, **options):
    """The policy's and the reference's weights after four steps, with a sync after each."""
    rows = [{"prompt": f"{a} {b}", "chosen": f" {b} {b}", "rejected": f" {a}"} for a in WORDS[:5] for b in WORDS[5:]]
    options = {"sync_ref_model": True, "ref_model_sync_steps": 1, "beta": 0.5, "bf16": False} | options
    options |= {"gradient_checkpointing": False, "per_device_train_batch_size": 2, "learning_rate": 1e-3}
    if kind == "GRPO":
        options |= {"num_generations": 2, "max_completion_length": 3}
        more = {"reward_funcs": lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids]}
    else:
        more = {}
    cls = getattr(trl, f"{kind}Trainer")
    with accelerate_on_cpu():
        args = arguments(out, stage, kind=getattr(trl, f"{kind}Config"), **options)
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        trainer = (type("Ours", (zeroload.hf.TrainerMixin, cls), {}) if mixin else cls)(
            str(base),
            args=args,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            callbacks=[StopAt(stop)],
            **more,
        )
        try:
            trainer.train(resume and str(out / f"checkpoint-{resume}"))
            return {"policy": hf.gathered(trainer.model), "reference": hf.gathered(trainer.ref_model.module)}
        finally:
            for engine in (trainer.model_wrapped, trainer.ref_model):
                engine.destroy()


def ends_as_stock_trl_does(kind, base, folder):
    stock = run(kind, base, folder / "stock", save_strategy="no")
    with never_gathering_for_a_sync():
        with enabled(zeroload.hf):
            ours = run(kind, base, folder / "ours", save_strategy="no")
            run(kind, base, folder / "stopped", stop=2)
        resumed = run(kind, base, folder / "stopped", mixin=True, resume=2, save_strategy="no")
    first = hf.plain(AutoModelForCausalLM, base).state_dict()
    assert max((first[name] - stock["reference"][name]).abs().max() for name in first) > 1e-4
    torch.testing.assert_close(ours, stock, rtol=1e-6, atol=2e-6)
    torch.testing.assert_close(resumed, ours, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_a_run_ends_as_stock_trls_does_also_if_it_is_resumed(kind, tiny, tmp_path):
    ends_as_stock_trl_does(kind, tiny, tmp_path)


@pytest.mark.slow
@pytest.mark.xdist_group("jobs")
def test_so_does_one_of_a_model_from_the_hub(tmp_path):
    ends_as_stock_trl_does("GRPO", "distilbert/distilgpt2", tmp_path)


def test_a_reference_is_never_lost_in_silence(tiny, tmp_path):
    def dpo(**options):
        return run("DPO", tiny, tmp_path / "run", mixin=True, stage=2, **options)

    synced, checkpoint = dpo(stop=2), tmp_path / "run" / "checkpoint-2"
    engines.assert_same(hf.gathered(hf.plain(AutoModelForCausalLM, checkpoint)), synced["policy"])
    assert zeroload.verify(hf.plain(AutoModelForCausalLM, checkpoint), checkpoint)
    engines.assert_same(dpo(resume=2, sync_ref_model=False)["reference"], synced["reference"])
    assert "global_step_reference" in os.listdir(tmp_path / "run" / "checkpoint-4")

    engines.written(checkpoint / "global_step_reference", shutil.rmtree)
    with engines.all_raise(zeroload.CheckpointError, "had synced its reference.*zeroload convert"):
        dpo(resume=2, sync_ref_model=False)
    engines.written(checkpoint / "global_step_reference", lambda path: zeroload.convert(checkpoint, path))
    engines.assert_same(dpo(resume=2, sync_ref_model=False)["reference"], synced["policy"])

    dpo(stop=2, sync_ref_model=False)  # A run that starts to sync only when it is resumed has lost nothing.
    assert not hf.files_of(checkpoint / "global_step_reference")
    dpo(resume=2, stop=3)


def test_the_sync_leaves_buffers_alone():
    policy, reference = (engines.engine("3-fp32", seed=seed) for seed in (0, 1))
    policy.module.gain.shift += 1
    old, new = engines.seen(reference), engines.seen(policy)
    with enabled(zeroload.hf):
        SyncRefModelCallback.sync_target_model(policy.module, reference, 0.5)
    expected = {name: old[name].lerp(new[name], 0.5) for name in old if name not in ("gain.shift", "gain.count")}
    engines.assert_same(engines.seen(reference), old | expected)


def sent_to_vllm(model):
    """What TRL's own `sync_weights` hands to a vLLM in the same process."""
    sent, generation = [], object.__new__(vllm_generation.VLLMGeneration)
    with accelerate_on_cpu():
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=engines.config("3-fp32")))
        settings = {"mode": "colocate", "enable_sleep_mode": False, "llm": mock.Mock(), "accelerator": accelerator}
        vars(generation).update(settings, model=model, _dist=vllm_generation.DistributedBackend(accelerator))
        receiver = types.SimpleNamespace(load_weights=lambda named: sent.extend((n, t.clone()) for n, t in named))
        generation.llm.llm_engine.model_executor.driver_worker.model_runner.model = receiver
        generation.sync_weights()
    assert len(dict(sent)) == len(sent)
    return dict(sent)


@pytest.mark.parametrize("kind", ["tied", "mixtral", "lora"])
def test_vllm_gets_what_trl_sends_it(kind):
    model = adapted(lora(modules_to_save=["lm_head"])) if kind == "lora" else hf.tiny(kind)
    model.get_input_embeddings().register_buffer("counter", torch.ones(3))
    engines.initialize(model, "3-fp32")
    stock = sent_to_vllm(model)
    with (
        enabled(zeroload.hf),
        mock.patch("deepspeed.zero.GatheredParameters", side_effect=AssertionError("TRL's own ran")),
    ):
        ours = sent_to_vllm(model)
    assert list(ours) == list(stock)
    torch.testing.assert_close(ours, stock, rtol=1e-6, atol=0)


def test_what_we_cant_serve_is_left_to_trl(monkeypatch):
    model = adapted(peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]))
    engines.initialize(model, "3-fp32")
    stock, methods = sent_to_vllm(model), dict(vars(vllm_generation.VLLMGeneration))
    monkeypatch.delattr(SyncRefModelCallback, "sync_target_model")
    with enabled(zeroload.hf), pytest.warns(UserWarning, match="leaves the sync of vLLM to the library"):
        engines.assert_same(sent_to_vllm(model), stock)
    assert vars(vllm_generation.VLLMGeneration) == methods
