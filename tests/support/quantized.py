"""Small quantized checkpoints, made by each scheme's own library where it can on a CPU."""

import json

import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

from tests.support import transformers_models as hf

SIZES = {"hidden_size": 32, "intermediate_size": 48}
COMPRESSED = {
    "fp8 by tensor": ("float-quantized", {"type": "float", "num_bits": 8, "strategy": "tensor"}),
    "fp8 by channel": ("float-quantized", {"type": "float", "num_bits": 8, "strategy": "channel"}),
    "fp8 by ragged blocks": ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [10, 7]}),
    "int8": ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
    "int8 with zero points": ("int-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
    "packed int8": ("pack-quantized", {"num_bits": 8, "strategy": "group", "group_size": 16, "symmetric": False}),
    "int4": ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 16}),
    "int4 with zero points": (
        "pack-quantized",
        {"num_bits": 4, "strategy": "group", "group_size": 8, "symmetric": False},
    ),
}


def tiny(kind, **changes):
    model = hf.tiny(kind, **SIZES | changes)
    for parameter in model.parameters():
        parameter.data -= 0.1
    return model.bfloat16()


def rewrite(folder, state, config):
    save_file(
        {name: value.contiguous() for name, value in state.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))
    return folder


def save_plain(model, folder):
    """`save_pretrained` would wait for the other ranks."""
    from transformers.core_model_loading import revert_weight_conversion

    model.config.architectures, model.config.dtype = [type(model).__name__], model.dtype
    model.config.save_pretrained(folder)
    return revert_weight_conversion(model, model.state_dict())


def compressed(name, folder):
    (format, weights), model = COMPRESSED[name], tiny("llama")
    group = {"targets": ["Linear"], "weights": weights, "format": format}
    config = QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"], format=format)
    save_plain(model, folder)
    apply_quantization_config(model, config)
    generator = torch.Generator().manual_seed(0)
    for module in (one for one in model.modules() if hasattr(one, "weight_scale")):
        low, high = (sign * (0.2 + torch.rand(module.weight_scale.shape, generator=generator) / 4) for sign in (-1, 1))
        scale, zero_point = calculate_qparams(low, high, module.quantization_scheme.weights)
        module.weight_scale.data.copy_(scale)
        module.weight_zero_point.data.copy_(zero_point)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.compress_model(model)
    stated = json.loads(compressor.quantization_config.model_dump_json()) | {"quantization_status": "compressed"}
    return rewrite(folder, model.state_dict(), stated)


def block_fp8(kind, folder):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config = transformers.FineGrainedFP8Config(weight_block_size=(16, 8))
    quantize, state = Fp8Quantize(FineGrainedFP8HfQuantizer(config)), save_plain(tiny(kind), folder)
    for name in [name for name in state if name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        state |= quantize.convert({name: [state[name]]})
    return rewrite(folder, state, config.to_dict())


def mxfp4(folder):
    """Its quantizer needs a GPU, but any bytes are valid codes."""
    sizes = {"intermediate_size": 64, "num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 8}
    config = transformers.GptOssConfig(**hf.DECODER | SIZES | sizes)
    with hf.without_deepspeed():
        state = save_plain(hf.randomized(transformers.GptOssForCausalLM(config)).bfloat16(), folder)
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in state if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = state.pop(name).shape
        shape, options = (experts, outputs, inputs // 32), {"dtype": torch.uint8, "generator": generator}
        state[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **options)
        state[f"{name}_scales"] = torch.randint(115, 126, shape, **options)
    return rewrite(folder, state, {"quant_method": "mxfp4"})


def make(scheme, folder):
    if scheme in COMPRESSED:
        return compressed(scheme, folder)
    return mxfp4(folder) if scheme == "mxfp4" else block_fp8(scheme.split()[-1], folder)


def dequantized_by_its_library(folder, dtype):
    method = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]
    kind = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config", "compressed-tensors": "CompressedTensorsConfig"}
    asked = getattr(transformers, kind[method])(dequantize=True)
    return hf.plain(transformers.AutoModelForCausalLM, folder, dtype=dtype, quantization_config=asked)


def edit(folder, change):
    state = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    change(state, config)
    return rewrite(folder, state, config)
