"""Building a transformers model from a block-FP8 checkpoint, in bf16."""

import json
import shutil

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file

import zeroload.hf
from bench.harness import check_partitions, warm, zero3_config


def run(bench):
    folder, block = bench.folder / "fp8", 8 if bench.tiny else 128
    _quantize(bench.checkpoint(), folder, block)
    yield (
        "from_pretrained of FP8, warm cache, 2 ranks (memory is beyond the partition)",
        bench.on_ranks(2, _race, folder),
    )
    shutil.rmtree(folder)


def _quantize(path, folder, block):
    """Also writes the values that it stands for, to check against."""
    state, truth = {}, {}
    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            state[name] = truth[name] = value = file.get_tensor(name)
            if name.endswith("_proj.weight"):
                blocks = value.float().view(len(value) // block, block, -1, block)
                scales = blocks.abs().amax((1, 3), keepdim=True) / 448
                codes = (blocks / scales).to(torch.float8_e4m3fn)
                state |= {name: codes.view(value.shape), f"{name}_scale_inv": scales.squeeze((1, 3))}
                truth[name] = (codes.float() * scales).view(value.shape).bfloat16()
    (folder / "model").mkdir(parents=True)
    save_file(state, folder / "model" / path.name, {"format": "pt"})
    save_file(truth, folder / "truth.safetensors")
    scheme = {"quant_method": "fp8", "weight_block_size": [block, block]}
    config = json.loads((path.parent / "config.json").read_text()) | {"quantization_config": scheme}
    (folder / "model" / "config.json").write_text(json.dumps(config))


def _race(bench, folder):
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config
    from transformers.integrations import HfDeepSpeedConfig

    _active, models, partition_bytes = HfDeepSpeedConfig(zero3_config()), [], []

    def check(name):
        model = models.pop()
        if name.startswith("zeroload"):
            check_partitions(model, folder / "truth.safetensors")
            partition_bytes.append(sum(parameter.ds_tensor.nbytes for parameter in model.parameters()))
        else:
            with safe_open(folder / "truth.safetensors", "pt") as file:
                if not all(torch.equal(one, file.get_tensor(key)) for key, one in model.named_parameters()):
                    raise SystemExit(f"wrong result: {name}")
        dist.barrier()

    def ours():
        models.append(zeroload.hf.from_pretrained(AutoModelForCausalLM, folder / "model"))

    def theirs():
        asked = FineGrainedFP8Config(dequantize=True)
        models.append(AutoModelForCausalLM.from_pretrained(folder / "model", quantization_config=asked))

    contenders = {"zeroload.hf.from_pretrained": ours, "transformers, dequantize=True": theirs}
    bench.race(contenders, check=check, repeats=1)  # The first call of each pays for imports.
    rows = bench.race(contenders, lambda _: warm(folder / "model"), check)
    return [row._replace(extra_bytes=max(0, row.extra_bytes - partition_bytes[0])) for row in rows]
