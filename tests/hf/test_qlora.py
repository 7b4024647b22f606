"""The adapter of a base that bitsandbytes has quantized."""

import warnings

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import zeroload
import zeroload.hf
from tests.support import engines, quantized
from tests.support import transformers_models as hf
from tests.support.engines import all_raise, assert_same
from tests.support.frameworks import accelerate_on_cpu, arguments, samples
from zeroload import MismatchError, UnsupportedError

pytestmark = pytest.mark.cpu_only
# ZeRO-3 can partition only codes that are stored as floating-point numbers.
FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_compute_dtype": torch.bfloat16, "bnb_4bit_quant_storage": torch.bfloat16}


def base(folder, seed=1):
    return hf.saved(quantized.tiny("llama", seed=seed), folder / f"base{seed}")


def qlora(source, seed=0, settings=FOUR_BITS):
    asked = transformers.BitsAndBytesConfig(**settings)
    model = zeroload.hf.from_pretrained(AutoModelForCausalLM, source, quantization_config=asked, dtype=torch.bfloat16)
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def start(source, setup, **options):
    with hf.without_deepspeed():
        return engines.initialize(qlora(source, **options), setup, lr=0.01)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize(
    ("setup", "settings"),
    [
        ("3-bf16", FOUR_BITS),
        pytest.param("2-bf16", FOUR_BITS, marks=pytest.mark.slow),
        ("2-bf16", {"load_in_4bit": True}),
        pytest.param("2-bf16", {"load_in_8bit": True}, marks=pytest.mark.slow),
    ],
)
def test_it_saves_loads_and_resumes(setup, settings, tmp_path):
    source = base(tmp_path)
    old, resumed, loaded = (start(source, setup, seed=seed, settings=settings) for seed in range(3))
    hf.step(old)
    zeroload.save(old, tmp_path / "adapter", dtype=torch.float32)
    zeroload.save(old, tmp_path / "run", resumable=True)
    masters = engines.masters(old)
    assert_same(hf.files_of(tmp_path / "adapter"), {k.replace(".default", ""): v for k, v in masters.items()})
    zeroload.load(loaded, tmp_path / "adapter")
    assert_same(engines.masters(loaded), masters)
    zeroload.resume(resumed, tmp_path / "run")
    for engine in (old, resumed):
        hf.step(engine)
    assert_same(engines.masters(resumed), engines.masters(old))
    zeroload.load(loaded, old, include="*lora_*")
    assert zeroload.verify(loaded, zeroload.Average(old), include="*lora_*")

    with all_raise(MismatchError, "other frozen weights"):
        zeroload.resume(start(base(tmp_path, 2), setup, settings=settings), tmp_path / "run")


@pytest.mark.ranks(2, hardware="cpu")
def test_a_call_that_touches_the_quantized_weights_is_refused(tmp_path):
    engine = start(source := base(tmp_path), "3-bf16")
    for call in (
        lambda: zeroload.load(engine, source),
        lambda: zeroload.save(engine, tmp_path / "out", merge_lora=True),
        lambda: zeroload.state_dict(engine),
    ):
        with all_raise(UnsupportedError, r"bitsandbytes has quantized \S*layers.0.self_attn.q_proj"):
            call()
    assert zeroload.load(engine, source, include="*embed_tokens*").tensors == 1
    assert all("lora_" in name for name in zeroload.state_dict(engine, trainable_only=True))


def train(folder, out, stage, resume=None):
    with accelerate_on_cpu(), warnings.catch_warnings():
        warnings.filterwarnings("error", "zeroload leaves")
        args = arguments(folder / out, stage, {"bf16": {"enabled": True}}, bf16=True, use_cpu=True)
        trainer = zeroload.hf.Trainer(qlora(folder / "base1"), args, train_dataset=samples())
        trainer.train(resume and str(resume))
        return engines.masters(trainer.model_wrapped)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("stage", [3, pytest.param(2, marks=pytest.mark.slow)])
def test_under_the_trainer(stage, tmp_path):
    source = base(tmp_path)
    unbroken = train(tmp_path, "unbroken", stage)
    assert_same(train(tmp_path, "resumed", stage, tmp_path / "unbroken/checkpoint-2"), unbroken)
    reloaded = peft.PeftModel.from_pretrained(hf.plain(AutoModelForCausalLM, source), tmp_path / "resumed/checkpoint-4")
    values = {name: value.bfloat16() for name, value in reloaded.named_parameters() if name in unbroken}
    assert_same(values, {name: value.bfloat16() for name, value in unbroken.items()})
