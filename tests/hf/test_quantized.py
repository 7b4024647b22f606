"""Quantized checkpoints load to the bits that their own library gives."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import zeroload
from tests.formats.helpers import raw
from tests.support import engines, internals, quantized
from tests.support import transformers_models as hf
from tests.support.engines import all_raise, assert_same, written
from zeroload import CheckpointError, UnsupportedError, cli
from zeroload.formats.quantized import schemes

SCHEMES = ["fp8 llama", "fp8 mixtral", "mxfp4", *quantized.COMPRESSED]
DOWN = "model.layers.0.mlp.down_proj.weight"


def claims_quantization(folder):
    return "quantization_config" in json.loads((folder / "config.json").read_text())


@pytest.fixture(params=["fp8 mixtral", "mxfp4", "int4 with zero points"])
def source(request, tmp_path):
    return quantized.make(request.param, tmp_path / "source")


@pytest.mark.ranks(3, hardware="cpu")
def test_from_pretrained_gives_a_partitioned_model_in_floating_point(source, tmp_path):
    model = hf.partitioned(AutoModelForCausalLM, source)
    assert all(hasattr(parameter, "ds_id") for parameter in model.parameters())
    truth = quantized.dequantized_by_its_library(source, torch.bfloat16)
    assert_same(hf.gathered(model), hf.gathered(truth))
    zeroload.save(model, tmp_path / "out")
    assert not claims_quantization(tmp_path / "out")
    assert_same(hf.plain(AutoModelForCausalLM, tmp_path / "out").state_dict(), truth.state_dict())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("method", ["direct", "exchange"])
def test_a_load_gives_the_masters_every_bit(method, tmp_path, monkeypatch):
    internals.shrink(monkeypatch, chunk_bytes=400, bucket_bytes=1000)
    source = written(tmp_path / "source", quantized.make, "fp8 llama")
    with hf.without_deepspeed():
        engine = engines.initialize(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source)))
    assert "Dequantized 14 weights from fp8." in zeroload.load(engine, source, method=method).notes
    assert_same(engines.masters(engine), quantized.dequantized_by_its_library(source, torch.float32).state_dict())
    assert zeroload.verify(engine, source)
    zeroload.save(engine, tmp_path / "out")
    assert not claims_quantization(tmp_path / "out")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_convert_diff_and_any_run(scheme, tmp_path, monkeypatch):
    source = quantized.make(scheme, tmp_path / "source")
    zeroload.convert(source, tmp_path / "out", dtype="fp32")
    assert not claims_quantization(tmp_path / "out")
    truth = quantized.dequantized_by_its_library(source, torch.float32)
    assert_same(hf.plain(AutoModelForCausalLM, tmp_path / "out").state_dict(), truth.state_dict())
    assert cli.main(["diff", str(source), str(tmp_path / "out")]) == 0

    monkeypatch.setattr("zeroload.formats.quantized.tensor._SLAB_ELEMENTS", 100)
    chance, whole = random.Random(0), load_file(tmp_path / "out/model.safetensors")
    for name, stored in schemes.dequantized(zeroload.open(source)._catalog).tensors.items():
        start, stop = sorted(chance.sample(range(stored.numel + 1), 2))
        assert stored.bytes_of(start, stop - start) == raw(
            whole[name].flatten()[start:stop].to(getattr(torch, stored.dtype))
        )


def test_without_a_dtype_codes_and_scales_stay_as_they_are(tmp_path):
    source = quantized.make("fp8 llama", tmp_path / "source")
    zeroload.convert(source, tmp_path / "copy")
    assert claims_quantization(tmp_path / "copy")
    assert {k: raw(v) for k, v in hf.files_of(tmp_path / "copy").items()} == {
        k: raw(v) for k, v in hf.files_of(source).items()
    }

    holder = torch.nn.Module()
    holder.weight = torch.nn.Parameter(torch.zeros(32, 48, dtype=torch.float8_e4m3fn))
    holder.weight_scale_inv = torch.nn.Parameter(torch.zeros(2, 6))
    zeroload.load(holder, source, rename={DOWN: "weight"}, strict=False)
    assert raw(holder.weight) == raw(hf.files_of(source)[DOWN])


@pytest.mark.parametrize("nan", [None, 0x7F, 0xFF])
def test_every_float8_code_and_scales_for_a_tensor_or_a_channel(nan, tmp_path):
    codes = [code if code & 0x7F != 0x7F or code == nan else 0 for code in range(256)]
    codes = torch.tensor(codes, dtype=torch.uint8).view(torch.float8_e4m3fn).view(16, 16)
    scales = {"a": torch.tensor(0.3), "b": torch.rand(16), "c": torch.rand(16, 1)}
    state = (
        {f"{name}.weight": codes.clone() for name in scales}
        | {"a.input_scale": torch.ones(1)}
        | (trained := {"a.correct_output_scale": torch.ones(1)})
    )
    (tmp_path / "config.json").write_text("{}")
    quantized.rewrite(tmp_path, state | {f"{n}.weight_scale": s for n, s in scales.items()}, {"quant_method": "fp8"})
    assert "a.input_scale" in " ".join(zeroload.convert(tmp_path, tmp_path / "out.safetensors", dtype="fp32").notes)
    expected = {f"{name}.weight": codes.float() * scale.view(-1, 1) for name, scale in scales.items()}
    assert_same(load_file(tmp_path / "out.safetensors"), expected | trained)


@pytest.mark.parametrize(
    ("scheme", "change", "named"),
    [
        ("fp8 llama", lambda state, config: config.update(quant_method="gptq"), "'gptq'"),
        ("fp8 llama", lambda state, config: state.pop(f"{DOWN}_scale_inv"), "scales that the checkpoint lacks"),
        ("fp8 llama", lambda state, config: state.update({f"{DOWN}_scale_inv": torch.ones(5, 5)}), r"shape \[5, 5\]"),
        (
            "int4",
            lambda state, config: config["config_groups"]["group_0"].update(format="nvfp4-pack-quantized"),
            "nvfp4",
        ),
        ("int4", lambda state, config: state.update({f"{DOWN}_g_idx": torch.arange(48)}), "order of their activations"),
        ("int4 with zero points", lambda state, config: state.pop(f"{DOWN}_zero_point"), "zero points"),
    ],
)
def test_what_cannot_be_dequantized_is_refused_by_name(scheme, change, named, tmp_path):
    source, model = quantized.edit(quantized.make(scheme, tmp_path / "source"), change), quantized.tiny("llama")
    with pytest.raises(CheckpointError, match=f"{named}.*unchanged"):
        zeroload.load(model, source, strict=False)
    with pytest.raises(CheckpointError, match=named):
        zeroload.convert(source, tmp_path / "out", dtype="bf16")
    assert zeroload.load(model, source, include="model.embed_tokens").tensors == 1


@pytest.mark.ranks(2, hardware="cpu")
def test_from_pretrained_never_starts_an_expert_at_random(tmp_path):
    def make(folder):
        expert = "model.layers.0.block_sparse_moe.experts.10.w2.weight_scale_inv"
        quantized.edit(quantized.make("fp8 mixtral", folder), lambda state, _: state.pop(expert))

    asked = transformers.FineGrainedFP8Config(dequantize=True)
    with all_raise(UnsupportedError, "experts.10.w2.weight: it is quantized with scales that the checkpoint lacks"):
        hf.partitioned(AutoModelForCausalLM, written(tmp_path / "source", make), quantization_config=asked)


@pytest.fixture
def variant(tmp_path):
    (quantized.make("int4", tmp_path) / "model.safetensors").rename(tmp_path / "model.w4.safetensors")
    return tmp_path


@pytest.mark.ranks(2, hardware="cpu")
def test_nor_a_weight_whose_codes_it_did_not_recognise(variant):
    with all_raise(UnsupportedError, "can't dequantize model.layers.0"):
        hf.partitioned(AutoModelForCausalLM, variant, variant="w4")
