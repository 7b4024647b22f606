"""Seeded single faults in every file of saves by 3 ranks, read back on 2. Each is found, or changes no value."""

import os
import random
from collections import Counter

import peft
import pytest
import torch

import zeroload
from tests.support import damage, engines, training
from tests.support import transformers_models as hf

SHARDS = {"max_shard_size": 300}
KINDS = {
    "sharded": SHARDS,
    "sharded torch": SHARDS | {"format": "torch"},
    "resumable": SHARDS | {"resumable": True, "tag": "step2", "client_state": {"position": 12345}},
    "adapter": {"resumable": True},
}


def start(kind, seed=0):
    if kind != "adapter":
        return training.start("3-bf16", seed=seed, arguments={"model_parameters": "one group"})
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj"])
    return engines.initialize(hf.randomized(peft.get_peft_model(hf.tiny("llama"), config)), "3-fp32", lr=0.01)


def save_twice(folder):
    for kind, options in KINDS.items():
        engine = start(kind)
        for which in ("other", "own"):
            hf.step(engine) if kind == "adapter" else engines.step(engine)
            zeroload.save(engine, folder / kind / which, **options)


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def own_memory(engine):
    """Every tensor that a load or a resume writes on this rank."""
    zero = engine.optimizer
    moments = [value for state in zero.state.values() for value in state.values() if torch.is_tensor(value)]
    parts = [parameter.ds_tensor for parameter in engine.parameters() if parameter.requires_grad]
    return [tensor.detach() for tensor in (*parts, *zero.fp32_partitioned_groups_flat, *moments, *engine.buffers())]


def read_back(engine, kind, folder):
    """All that the call gives. What it doesn't write shows as zeros."""
    if kind != "adapter":
        for tensor in own_memory(engine):
            tensor.zero_()
    said = ()
    if KINDS[kind].get("resumable"):
        report = zeroload.resume(engine, folder)
        said = report.client_state, engine.global_steps, engine.global_samples, training.rates(engine)
    else:
        zeroload.load(engine, folder)
    return said, [tensor.tolist() for tensor in own_memory(engine)]


def campaign(folder, count):
    jobs = {kind: start(kind, seed=5) for kind in KINDS}
    truths = {kind: read_back(engine, kind, folder / kind / "own") for kind, engine in jobs.items()}
    targets = [
        (kind, path, other, fault)
        for kind in KINDS
        for path, other in zip(files_in(folder / kind / "own"), files_in(folder / kind / "other"), strict=True)
        for fault in damage.FAULTS
    ]
    random.Random(0).shuffle(targets)
    outcomes = Counter()
    for seed in range(count):
        kind, path, other, fault = targets[seed % len(targets)]
        with engines.on_first_rank() as first:
            if first:
                sound = path.read_bytes()
                damage.rewrite(path, damage.FAULTS[fault](bytearray(sound), random.Random(seed), other.read_bytes()))
        try:
            assert read_back(jobs[kind], kind, folder / kind / "own") == truths[kind], (seed, fault, path)
            outcomes["harmless"] += 1
        except zeroload.ZeroloadError:
            outcomes["found"] += 1
        with engines.on_first_rank() as first:
            if first:
                damage.rewrite(path, sound)
    assert all(read_back(engine, kind, folder / kind / "own") == truths[kind] for kind, engine in jobs.items())
    return outcomes, len(targets) // len(damage.FAULTS)


@pytest.mark.cpu_only
@pytest.mark.parametrize("count", [30, pytest.param(int(os.environ.get("FAULTS", "200")), marks=pytest.mark.slow)])
def test_no_single_fault_gives_a_wrong_value(count, on_ranks, tmp_path):
    on_ranks(3, save_twice, folder=tmp_path)
    (outcomes, files), theirs = on_ranks(2, campaign, folder=tmp_path, count=count)
    print(f"{dict(outcomes)} over {files} files")
    assert theirs == (outcomes, files)
    assert outcomes["found"] > count / 2
