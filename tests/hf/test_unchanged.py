"""Scripts in each framework's usual style, under `enable`: they train on two ranks and resume on three."""

import contextlib

import datasets
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate import Accelerator, DeepSpeedPlugin
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR

import zeroload.hf
from tests.hf.test_trainer import StopAt, assert_close
from tests.support import engines, frameworks
from tests.support import transformers_models as hf
from tests.support.frameworks import WORDS, accelerate_on_cpu, arguments, enabled

pytestmark = pytest.mark.cpu_only
PAIRS = [(a, b) for a in WORDS[:5] for b in WORDS[5:]]
ROWS = {
    "SFT": [{"text": f"{a} {b} {a}"} for a, b in PAIRS],
    "DPO": [{"prompt": f"{a} {b}", "chosen": f" {b} {b}", "rejected": f" {a}"} for a, b in PAIRS],
    "Reward": [{"chosen": f"{a} {b}", "rejected": f"{b} {b}"} for a, b in PAIRS],
}


def numbers(model):
    return {name: value.numpy() for name, value in hf.gathered(model).items()}


def a_trl_script(kind, folder, out, ours=True, resume=None):
    with enabled() if ours else contextlib.nullcontext(), accelerate_on_cpu():
        options = {"bf16": False, "gradient_checkpointing": False, "logging_steps": 1, "learning_rate": 1e-3}
        args = arguments(folder / out, kind=getattr(trl, f"{kind}Config"), **options)
        data = datasets.Dataset.from_list(ROWS[kind])
        trainer = getattr(trl, f"{kind}Trainer")(model=str(folder / "base"), args=args, train_dataset=data)
        trainer.train(resume)
        trainer.save_model()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], numbers(trainer.model)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ROWS)
def test_trl(kind, on_ranks, tmp_path):
    cls = transformers.LlamaForSequenceClassification if kind == "Reward" else transformers.LlamaForCausalLM
    hf.randomized(cls(hf.tiny("llama", num_hidden_layers=1, num_labels=1).config)).save_pretrained(tmp_path / "base")
    frameworks.tokenizer().save_pretrained(tmp_path / "base")
    losses, unbroken = on_ranks(2, a_trl_script, kind=kind, folder=tmp_path, out="stock", ours=False)[0]
    assert on_ranks(2, a_trl_script, kind=kind, folder=tmp_path, out="ours")[0][0] == losses
    on_ranks(3, a_trl_script, kind=kind, folder=tmp_path, out="resumed", resume=str(tmp_path / "ours/checkpoint-2"))
    assert_close(numbers(cls.from_pretrained(tmp_path / "resumed")), unbroken)


def a_sentence_transformers_script(folder, out, mixin=False, stop=None, resume=None, stage=3):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    cls = st.SentenceTransformerTrainer
    with (
        contextlib.nullcontext() if mixin or not stage else enabled(),
        accelerate_on_cpu() if stage else contextlib.nullcontext(),
    ):
        best = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
        best |= {"metric_for_best_model": "step", "greater_is_better": False}
        args = arguments(folder / out, stage, kind=st.SentenceTransformerTrainingArguments, **best)
        model = st.SentenceTransformer(str(folder / "base"), device="cpu")
        data = datasets.Dataset.from_list([{"a": f"{a} {b}", "b": f"{b} {b}", "score": 0.5} for a, b in PAIRS])
        trainer = (type("Ours", (zeroload.hf.TrainerMixin, cls), {}) if mixin else cls)(
            model,
            args,
            data,
            data.select(range(6)),
            losses.CosineSimilarityLoss(model),
            compute_metrics=None,
            callbacks=[StopAt(stop), ThirdIsBest()],
        )
        trainer.train(resume)
        trainer.save_model(str(folder / out / "final"))


class ThirdIsBest(transformers.TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **_):
        metrics["eval_step"] = abs(state.global_step - 3)


@pytest.mark.slow
@pytest.mark.parametrize("mixin", [False, True])
def test_sentence_transformers(mixin, on_ranks, tmp_path):
    from sentence_transformers import SentenceTransformer

    def weights(name):
        assert (tmp_path / name / "modules.json").exists()
        return numbers(SentenceTransformer(str(tmp_path / name), device="cpu"))

    config = hf.tiny("bert", num_hidden_layers=1, hidden_dropout_prob=0, attention_probs_dropout_prob=0).config
    transformers.BertModel(config).save_pretrained(tmp_path / "base")
    frameworks.tokenizer().save_pretrained(tmp_path / "base")
    on_ranks(2, a_sentence_transformers_script, folder=tmp_path, out="run", mixin=mixin)
    engines.assert_same(
        *({k: torch.tensor(v) for k, v in weights(n).items()} for n in ("run/final", "run/checkpoint-3"))
    )
    resume = str(tmp_path / "run/checkpoint-2")
    on_ranks(3, a_sentence_transformers_script, folder=tmp_path, out="again", mixin=mixin, resume=resume)
    assert_close(weights("again/checkpoint-4"), weights("run/checkpoint-4"))


def two_models():
    torch.manual_seed(0)
    models = nn.Linear(5, 7), nn.Linear(7, 5)
    return [(model, torch.optim.AdamW(model.parameters(), lr=0.01)) for model in models], torch.rand(4, 6, 7)


def loss_of(model, batch):
    return model(batch[:, : getattr(model, "module", model).in_features]).square().mean()


def an_accelerate_script_with_two_models(folder, steps):
    config = engines.config("3-fp32", optimizer=None, gradient_accumulation_steps=1)
    pairs, data = two_models()
    with enabled(), accelerate_on_cpu():
        accelerator = Accelerator(deepspeed_plugins={name: DeepSpeedPlugin(hf_ds_config=config) for name in "ab"})
        models = []
        for name, pair in zip("ab", pairs, strict=True):
            accelerator.state.select_deepspeed_plugin(name)
            models.append(accelerator.prepare(*pair)[0])
        if (folder / "state").exists():
            accelerator.load_state(folder / "state")
        for model in models:
            for batch in data[model.global_steps : steps]:
                model.backward(loss_of(model, batch.chunk(dist.get_world_size())[dist.get_rank()]))
                model.step()
        accelerator.save_state(folder / "state")
        return [numbers(model.module) for model in models]


def test_accelerate_with_two_models(on_ranks, tmp_path):
    on_ranks(2, an_accelerate_script_with_two_models, folder=tmp_path, steps=2)
    resumed = on_ranks(3, an_accelerate_script_with_two_models, folder=tmp_path, steps=4)[0]
    pairs, data = two_models()
    for model, optimizer in pairs:
        for batch in data:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
    assert_close(resumed, [numbers(model) for model, _ in pairs])


SCHEDULES = {
    "scaled": lambda optimizer, ranks: transformers.get_linear_schedule_with_warmup(optimizer, ranks, 8 * ranks),
    "fixed": lambda optimizer, ranks: transformers.get_linear_schedule_with_warmup(optimizer, 2, 16),
    "with its length in its state": lambda optimizer, ranks: CosineAnnealingLR(optimizer, 8 * ranks),
}


def an_accelerate_script_with_a_schedule(folder, kind, steps):
    size = dist.get_world_size()
    config = engines.config(
        "3-fp32", optimizer=None, gradient_accumulation_steps=1, train_micro_batch_size_per_gpu=6 // size
    )
    ((model, optimizer), _), data = two_models()
    with enabled(), accelerate_on_cpu():
        accelerator, rates = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config)), []
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, SCHEDULES[kind](optimizer, size))
        if (folder / "scheduler.bin").exists():
            accelerator.load_state(folder)
        for _ in range(model.global_steps, steps):
            rates.append(optimizer.param_groups[0]["lr"])
            accelerator.backward(loss_of(model, data[0]))
            optimizer.step()
            scheduler.step()
        accelerator.save_state(folder)
        return rates


@pytest.mark.parametrize("kind", SCHEDULES)
def test_accelerates_schedule_goes_on_as_it_would_have(kind, on_ranks, tmp_path):
    def rates(ranks, name, steps):
        return on_ranks(ranks, an_accelerate_script_with_a_schedule, folder=tmp_path / name, kind=kind, steps=steps)[0]

    assert rates(2, "run", 2) + rates(3, "run", 4) + rates(3, "run", 6) == pytest.approx(rates(2, "unbroken", 6))
