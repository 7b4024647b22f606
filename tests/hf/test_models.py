"""`load` and `save` with a transformers model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from transformers import conversion_mapping
from transformers import core_model_loading as core
from transformers.integrations import HfDeepSpeedConfig

import zeroload
from tests.support import engines
from tests.support import transformers_models as hf


def assert_holds(engine, truth):
    hf.step(engine)
    engines.assert_same(engines.masters(engine), dict(truth.named_parameters()))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("setup", "method"), [("3-bf16", "auto"), ("3-bf16", "gather"), ("2-bf16", "exchange")])
def test_fused_experts_go_in_and_out_of_an_engine(setup, method, tmp_path):
    truth, engine = hf.tiny("mixtral"), engines.initialize(hf.tiny("mixtral", seed=2), setup)
    source = hf.saved(truth, tmp_path / "in")
    assert "model.layers.0.mlp.experts.down_proj" in zeroload.verify(engine, source).different
    zeroload.load(engine, source, method=method)
    assert zeroload.verify(engine, source)
    assert_holds(engine, truth)
    zeroload.save(engine, tmp_path / "out", dtype=torch.float32, method=method, max_shard_size="20KB")
    engines.assert_same(hf.files_of(tmp_path / "out"), hf.files_of(source))
    assert json.loads((tmp_path / "out" / "config.json").read_text())["dtype"] == "float32"


@pytest.mark.ranks(2, hardware="cpu")
def test_sources_in_either_layout(tmp_path):
    truth = hf.tiny("mixtral")
    stored = hf.files_of(hf.saved(truth, tmp_path / "in"))
    engine = engines.initialize(hf.tiny("mixtral", seed=2))
    for source in (
        stored if dist.get_rank() == 1 else None,
        {f"module.{name}": value for name, value in stored.items()},
        truth,
    ):
        zeroload.load(engine, hf.tiny("mixtral", seed=2).state_dict())
        zeroload.load(engine, source)
        assert_holds(engine, truth)

    zeroload.save(engine, tmp_path / "own.safetensors", dtype=torch.float32)
    engines.assert_same(load_file(tmp_path / "own.safetensors"), truth.state_dict())
    engines.assert_same(zeroload.state_dict(engine, dtype=torch.float32, rank=None), truth.state_dict())


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("lost", ["experts.3.w2", "experts.10.w1", "w3"])
def test_a_missing_expert_never_shifts_the_others(lost, tmp_path):
    stored = hf.files_of(hf.saved(hf.tiny("mixtral"), tmp_path))
    partial = {name: value for name, value in stored.items() if lost not in name}
    engine = engines.initialize(hf.tiny("mixtral", seed=2), "3-fp32")
    with engines.all_raise(zeroload.MismatchError, r"layers\.0\.mlp\.experts\.\w+ can't be made from"):
        zeroload.load(engine, partial, on_mismatch="resize")
    assert_holds(engine, hf.tiny("mixtral", seed=2))
    assert zeroload.load(engine, partial, exclude="*.experts.*").tensors == 17


def with_rules(monkeypatch, *rules):
    conversion_mapping.get_checkpoint_conversion_mapping("llama")
    monkeypatch.setitem(conversion_mapping._checkpoint_conversion_mapping_cache, "LlamaForCausalLM", list(rules))


@pytest.mark.ranks(3)
def test_every_kind_of_rule(tmp_path, monkeypatch):
    with_rules(
        monkeypatch,
        core.GroupWeightRename(["a_norm", "input_layernorm"], ["input_layernorm", "post_attention_layernorm"]),
        core.WeightConverter("qkv", ["q_proj", "k_proj", "v_proj"], [core.Split(0)]),
        core.WeightConverter("gate_up", ["gate_proj", "up_proj"], [core.Interleave(0), core.Chunk(0)]),
        core.WeightConverter(["left", "right"], "o_proj", [core.Concatenate(1)]),
        core.WeightConverter("down_proj.weight", "down_proj.weight", [core.Transpose(0, 1)]),
    )
    truth = hf.tiny("llama")
    monkeypatch.setattr(core.GroupWeightRename, "reverse_transform", swap_back)
    source = hf.saved(truth, tmp_path / "in")
    model, _ = hf.assert_round_trip(type(truth), source, tmp_path)
    engine = engines.initialize(model)
    for again in (source, truth.state_dict()):
        zeroload.load(engine, again)
        assert_holds(engine, truth)


def swap_back(rule):
    return core.GroupWeightRename(["input_layernorm", "post_attention_layernorm"], ["a_norm", "input_layernorm"])


@pytest.mark.ranks(2, hardware="cpu")
def test_a_rule_that_computes_in_place_is_refused(monkeypatch):
    model = hf.tiny("llama")
    parts = ["codes", "scale", "amax", "denominator"]
    with_rules(monkeypatch, core.WeightConverter(parts, "lm_head.weight", [core.Inkling2LoopDequantizeExperts()]))
    state = {"codes": torch.ones(2, 3, 32), "scale": torch.ones(2, 3, 1)}
    with engines.all_raise(zeroload.UnsupportedError, r"lm_head\.weight can't be made .* in place"):
        zeroload.load(engines.initialize(model), state)


@pytest.mark.ranks(2, hardware="cpu")
def test_rules_that_transformers_own_zero3_load_did_not_use_are_not_reversed(tmp_path):
    source = hf.saved(hf.tiny("bert"), tmp_path / "in")
    with hf.without_deepspeed():
        _active = HfDeepSpeedConfig(engines.config("3-fp32"))
        model = transformers.BertForMaskedLM.from_pretrained(source)
    zeroload.save(model, tmp_path / "out")
    engines.assert_same(hf.files_of(tmp_path / "out"), hf.files_of(source))


@pytest.mark.ranks(2, hardware="cpu")
def test_a_vocabulary_that_grew(tmp_path):
    old, grown = hf.tiny("llama"), hf.tiny("llama", seed=2, vocab_size=38)
    expected = {name: value.clone() for name, value in grown.state_dict().items()}
    for name, value in old.state_dict().items():
        expected[name][: len(value)] = value
    engine = engines.initialize(grown, "3-fp32")
    zeroload.load(engine, hf.saved(old, tmp_path / "in"), on_mismatch="resize")
    hf.step(engine)
    zeroload.save(engine, tmp_path / "out")
    engines.assert_same(hf.plain(type(old), tmp_path / "out").state_dict(), expected)


@pytest.mark.ranks(2, hardware="cpu")
def test_a_resumable_save_of_fused_experts(tmp_path):
    engine, resumed = (engines.initialize(hf.tiny("mixtral", seed), lr=0.01) for seed in (1, 2))
    hf.step(engine)
    zeroload.save(engine, tmp_path, resumable=True)
    engines.assert_same(hf.gathered(hf.plain(type(engine.module), tmp_path)), hf.gathered(engine.module))
    assert zeroload.resume(resumed, tmp_path).fresh_keys == []
    hf.step(engine)
    hf.step(resumed)
    engines.assert_same(engines.masters(resumed), engines.masters(engine))


@pytest.mark.slow
@pytest.mark.ranks(2, hardware="cpu")
def test_fused_experts_are_never_whole(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 1}  # 176 MiB are fused into one.
    source = hf.saved(hf.tiny("mixtral", **sizes), tmp_path / "in")
    model = hf.partitioned(transformers.MixtralForCausalLM, source, "3-fp32")
    assert hf.peak_mib(zeroload.load, model, source) < 64  # Any read that waits may start threads, which fill the pool.
    assert hf.peak_mib(zeroload.save, model, tmp_path / "out") < 32


def test_plain_use_imports_neither_transformers_nor_peft(tmp_path):
    script = f"""
import sys, torch, zeroload, zeroload.hf
model = torch.nn.Linear(2, 3)
zeroload.save(model, {str(tmp_path)!r})
zeroload.load(model, {str(tmp_path)!r})
assert not {{"transformers", "peft", "accelerate", "lightning"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_transformers_4(tmp_path):
    # Without dependencies, so that torch is left alone.
    pins = ["transformers==4.57.6", "huggingface_hub==0.36.0", "tokenizers==0.22.1", "datasets==4.0.0"]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", tmp_path / "site"]
    subprocess.run([*install, "--no-deps", *pins], check=True)
    subprocess.run([*install, "requests"], check=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path / "site", Path(__file__).parents[2]]))}
    subprocess.run([sys.executable, "-m", "tests.hf.on_transformers_4", tmp_path], env=environment, check=True)
