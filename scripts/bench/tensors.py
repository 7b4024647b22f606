"""How time grows with the number of tensors."""

from functools import partial

import torch
from torch import nn

import zeroload
from bench import peers
from bench.harness import check_partitions, clear_partitions, own_slices, zero3_config
from zeroload.models.deepspeed.building import without_broadcast


def run(bench):
    counts = (100, 1000) if bench.tiny else (10_000, 100_000)
    few, many = (bench.on_ranks(2, _race, count) for count in counts)
    yield "Tensors of 33 values, 2 ranks, one repeat", [row for pair in zip(few, many, strict=True) for row in pair]


def _race(bench, count):
    import deepspeed

    init = deepspeed.zero.Init(config_dict_or_path=zero3_config())
    with without_broadcast(init), init:  # One broadcast for each tensor would take minutes.
        model = nn.Sequential(*(_layer() for _ in range(count // 100)))
    truth = bench.folder / "many.safetensors"
    expected = {name: values.clone() for name, _, values in own_slices(model)}
    contenders = {}
    for path in (truth, truth.with_suffix(".bin")):
        contenders[f"save {count:,} to {path.suffix}"] = partial(zeroload.save, model, path, progress=False)
        contenders[f"load {count:,} from {path.suffix}"] = partial(zeroload.load, model, path, progress=False)
    contenders[f"load {count:,} by safetensors get_slice"] = peers.get_slice(model, truth)

    def check(name):
        check_partitions(model, truth)
        if not all(torch.equal(values, expected[key]) for key, _, values in own_slices(model)):
            raise SystemExit(f"wrong result: {name}")

    return bench.race(contenders, lambda name: name.startswith("load") and clear_partitions(model), check, repeats=1)


def _layer():
    return nn.ParameterList(nn.Parameter(torch.randn(3, 11)) for _ in range(100))
