import copy
import json

import peft
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import zeroload
from tests.support import engines, internals
from tests.support import transformers_models as hf


def lora(**options):
    return LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "down_proj"]} | options)


def adapted(config, kind="llama", seed=1, **options):
    """Every weight is random, the adapter's too, so that it has an effect."""
    return hf.randomized(get_peft_model(hf.tiny(kind), copy.deepcopy(config), **options), seed)


ADAPTERS = {
    "modules_to_save": lora(modules_to_save=["lm_head"], task_type="CAUSAL_LM"),
    "dora and embedding": lora(use_dora=True, target_modules=["embed_tokens", "v_proj"]),
    "ia3": peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_saved_as_peft_saves_it_and_loads_into_an_engine(name, tmp_path):
    truth = adapted(ADAPTERS[name])
    engines.written(tmp_path / "theirs", truth.save_pretrained)
    engine = engines.initialize(copy.deepcopy(truth), "3-fp32")
    hf.step(engine)
    zeroload.save(engine, tmp_path / "ours")
    hf.step(engine)
    engines.assert_same(hf.files_of(tmp_path / "ours"), hf.files_of(tmp_path / "theirs"))
    ours, theirs = (peft.PeftConfig.from_pretrained(tmp_path / folder) for folder in ("ours", "theirs"))
    assert ours == theirs
    reloaded = PeftModel.from_pretrained(hf.tiny("llama"), tmp_path / "ours")
    engines.assert_same(peft.get_peft_model_state_dict(reloaded), hf.files_of(tmp_path / "theirs"))

    other = copy.deepcopy(truth)
    for parameter in other.parameters():
        parameter.data *= not parameter.requires_grad
    engine = engines.initialize(other, "3-fp32")
    zeroload.load(engine, tmp_path / "theirs")
    hf.step(engine)
    assert torch.equal(hf.logits(engine), hf.logits(truth))


@pytest.mark.ranks(3)
def test_a_base_and_an_adapter_load_under_their_own_names(tmp_path):
    config = lora(modules_to_save=["lm_head"], target_modules=["q_proj"])
    base = hf.tiny("mixtral", seed=3)
    hf.saved(base, tmp_path / "base")
    engines.written(tmp_path / "adapter", adapted(config, "mixtral", seed=4).save_pretrained)
    truth = PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "adapter")
    engine = engines.initialize(adapted(config, "mixtral"), "3-bf16")

    zeroload.load(engine, tmp_path / "base")
    assert torch.equal(
        engines.masters(engine)["base_model.model.lm_head.modules_to_save.default.weight"], base.lm_head.weight
    )
    zeroload.load(engine, [tmp_path / "base", tmp_path / "adapter"])
    hf.step(engine)
    actual, expected = hf.gathered(engine.module), truth.state_dict()
    engines.assert_same({n: actual[n] for n in expected}, {n: v.to(actual[n].dtype) for n, v in expected.items()})

    for folder, lost in (("base", "norm"), ("adapter", "layers.1")):
        partial = {name: value for name, value in hf.files_of(tmp_path / folder).items() if lost not in name}
        with engines.all_raise(zeroload.MismatchError, f"Missing from the source.*{lost}"):
            zeroload.load(engine, partial)


@pytest.mark.ranks(2, hardware="cpu")
def test_one_of_several_adapters(tmp_path):
    model = adapted(lora())
    model.add_adapter("second", lora(lora_alpha=7))
    truth = copy.deepcopy(hf.randomized(model))
    engine = engines.initialize(model, "3-fp32")
    zeroload.save(engine, tmp_path / "second", adapter="second")
    zeroload.save(engine, tmp_path / "default")
    for name in ("default", "second"):
        engines.assert_same(hf.files_of(tmp_path / name), peft.get_peft_model_state_dict(truth, adapter_name=name))

    with engines.all_raise(zeroload.MismatchError, "lora_alpha=7"):
        zeroload.load(engine, tmp_path / "second")
    with engines.all_raise(ValueError, "no adapter 'third'"):
        zeroload.load(engine, tmp_path / "second", adapter="third")
    zeroload.load(engine, hf.files_of(tmp_path / "default"), adapter="second")
    hf.step(engine)
    state = hf.gathered(model)
    assert all(torch.equal(state[name], state[name.replace("second", "default")]) for name in state)


@pytest.mark.ranks(2, hardware="cpu")
def test_an_adapter_inside_a_transformers_model(tmp_path):
    truth = hf.tiny("llama")
    truth.add_adapter(lora())
    hf.saved(hf.randomized(truth), tmp_path / "theirs")
    engine = engines.initialize(hf.randomized(copy.deepcopy(truth), seed=2), "3-fp32")
    zeroload.load(engine, [hf.tiny("llama"), tmp_path / "theirs"])
    hf.step(engine)
    zeroload.save(engine, tmp_path / "ours")
    engines.assert_same(hf.files_of(tmp_path / "ours"), hf.files_of(tmp_path / "theirs"))
    assert torch.equal(hf.gathered(engine.module)["lm_head.weight"], hf.tiny("llama").lm_head.weight)


@pytest.mark.ranks(2, hardware="cpu")
def test_resuming_an_adapter_and_what_else_trains(tmp_path):
    def start():
        model = adapted(lora(modules_to_save=["lm_head"]))
        model.get_base_model().model.norm.requires_grad_(True)
        return engines.initialize(model, "3-bf16", lr=0.01)

    engine, resumed = start(), start()
    for tag in "abc":
        hf.step(engine)
        zeroload.save(engine, tmp_path, resumable=True, tag=tag, keep=2)
    assert sorted(path.parent.name for path in tmp_path.glob("*/adapter_model.safetensors")) == ["b", "c"]
    assert zeroload.resume(resumed, tmp_path).fresh_keys == []
    hf.step(engine)
    hf.step(resumed)
    engines.assert_same(engines.masters(resumed), engines.masters(engine))


@pytest.mark.slow
@pytest.mark.ranks(2, hardware="cpu")
def test_merging_holds_one_weight_at_a_time(tmp_path):
    base = hf.tiny("llama", hidden_size=512, intermediate_size=8192, num_hidden_layers=6)  # 18 weights of 16 MiB.
    engine = engines.initialize(get_peft_model(base, lora(target_modules="all-linear")), "3-fp32")
    assert hf.peak_mib(zeroload.save, engine, tmp_path, merge_lora=True) < 128


MERGES = {
    "plain": ("mixtral", lora(target_modules=["q_proj"], modules_to_save=["lm_head"])),
    "rslora and patterns": ("llama", lora(use_rslora=True, rank_pattern={"q_proj": 2}, alpha_pattern={"down_proj": 9})),
    "dora": ("llama", lora(use_dora=True, target_modules=["embed_tokens", "down_proj"])),
    "conv1d with bias": ("gpt2", lora(target_modules=["c_attn"], fan_in_fan_out=True, lora_bias=True)),
    "conv1d dora": ("gpt2", lora(target_modules=["c_fc"], fan_in_fan_out=True, use_dora=True)),
    "one side of a tie": ("tied", lora(target_modules=["lm_head"])),
}


@pytest.mark.ranks(3, hardware="cpu")
@pytest.mark.parametrize("name", MERGES)
def test_a_merged_model_gives_the_adapted_logits(name, tmp_path, monkeypatch):
    internals.shrink(monkeypatch, merge_elements=100)
    kind, config = MERGES[name]
    engine = engines.initialize(adapted(config, kind), "3-fp32", lr=0.01)
    hf.step(engine)
    before, expected = hf.gathered(engine.module), hf.logits(engine)
    zeroload.save(engine, tmp_path, merge_lora=True)
    streamed = dict(zeroload.stream(engine, merge_lora=True))
    engines.assert_same(hf.gathered(engine.module), before)

    options = {"experts_implementation": "eager", "output_loading_info": True}
    merged, info = hf.plain(AutoModelForCausalLM, tmp_path, **options)
    assert not any(info.values())
    torch.testing.assert_close(hf.logits(merged), expected, rtol=1e-5, atol=1e-5)
    engines.assert_same(streamed, merged.state_dict())
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] == (kind == "gpt2")
    hf.step(engine)
    assert not torch.equal(hf.logits(engine), expected)


@pytest.mark.ranks(2)
def test_a_merge_is_rounded_once():
    engine = engines.initialize(adapted(lora()), "3-bf16")
    state, prefix = hf.gathered(engine.module), "base_model.model.model.layers.1.mlp.down_proj."
    w, a, b = (state[f"{prefix}{part}.weight"].float() for part in ("base_layer", "lora_A.default", "lora_B.default"))
    for dtype in (None, torch.float16):
        merged = zeroload.state_dict(engine, merge_lora=True, dtype=dtype, rank=None)
        expected = (w + 5 / 3 * (b @ a)).to(dtype or torch.bfloat16)
        engines.assert_same({"weight": merged["model.layers.1.mlp.down_proj.weight"]}, {"weight": expected})


@pytest.mark.ranks(2, hardware="cpu")
def test_what_is_refused(tmp_path):
    def refused(model, message, error=zeroload.UnsupportedError, **options):
        with engines.all_raise(error, message):
            zeroload.save(engines.initialize(model, "3-fp32"), tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()

    refused(adapted(ADAPTERS["ia3"]), "can't merge a IA3 adapter", merge_lora=True)
    activated = lora(task_type="CAUSAL_LM", alora_invocation_tokens=[4])
    refused(adapted(activated), "can't merge ALoraLinearVariant", merge_lora=True)
    refused(adapted(lora(target_modules=["lm_head"]), "t5"), "one side of the tie", merge_lora=True)
    refused(hf.tiny("llama"), "is for PEFT models", ValueError, merge_lora=True)
    encoder = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=5)
    refused(adapted(encoder), "output of its encoder")

    engine = engines.initialize(adapted(lora()), "3-fp32")
    zeroload.save(engine, tmp_path)
    with engines.all_raise(zeroload.CheckpointError, "would still apply .*adapter_config"):
        zeroload.save(engine, tmp_path, merge_lora=True)


@pytest.mark.ranks(3, hardware="cpu")
@pytest.mark.parametrize("transposed", [False, True])
def test_lora_on_fused_experts_merges(transposed, tmp_path):
    config = lora(target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"], target_modules=["q_proj"])
    base = hf.tiny("mixtral")
    if transposed:
        sizes = {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 8}
        base = hf.randomized(transformers.GptOssForCausalLM(transformers.GptOssConfig(**hf.DECODER | sizes)))
    truth = hf.randomized(get_peft_model(base, config))
    zeroload.save(engines.initialize(copy.deepcopy(truth), "3-fp32"), tmp_path, merge_lora=True)
    merged = hf.plain(AutoModelForCausalLM, tmp_path)
    torch.testing.assert_close(merged.state_dict(), truth.merge_and_unload().state_dict())
