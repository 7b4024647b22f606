"""Resuming a ZeRO-3 run with Adam from DeepSpeed's checkpoint, and from a resumable save, with a warm cache."""

import math
import os
import shutil
import sys
import zlib
from functools import partial

import torch
import torch.distributed as dist

import zeroload
from bench.harness import Row, own_slices, run_command, warm, zero3_config

_MOMENTS = ("exp_avg", "exp_avg_sq")
# Both 1 and 2 ranks can checksum these parts of a tensor without gathering it.
_PARTS = 2


def run(bench):
    folder, ours = deepspeed_checkpoint(bench), bench.folder / "resumable"
    zeroload.convert(folder, ours, resumable=True, dtype=torch.bfloat16, progress=False)
    yield "Resume on the same 2 ranks", bench.on_ranks(2, _race, folder, ours, None)
    shutil.rmtree(ours)

    # Where libaio is installed, the first conversion would spend minutes compiling an op.
    run_command([sys.executable, "-c", "from deepspeed.checkpoint import aio_io; aio_io.available()"])
    universal = folder / "universal"
    convert = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
    seconds, peak_bytes = run_command([*convert, "--input_folder", folder / "step", "--output_folder", universal])
    os.sync()
    *rows, peer = bench.on_ranks(1, _race, folder, None, universal.name)
    both = Row(
        "ds_to_universal, then its load", [seconds + one for one in peer.seconds], max(peak_bytes, peer.extra_bytes)
    )
    yield "Resume from 2 ranks on 1", [*rows, both]
    shutil.rmtree(universal)


def deepspeed_checkpoint(bench):
    folder = bench.folder / "deepspeed"
    if not folder.exists():
        bench.on_ranks(2, _train_and_save, bench.checkpoint(), folder)
        os.sync()
    return folder


def _engine(bench, **changes):
    import deepspeed

    model = bench.partitioned_model()
    config = zero3_config() | changes
    config["optimizer"] = {"type": "Adam", "params": {"lr": 1e-4, "torch_adam": True}}
    return deepspeed.initialize(model=model, config=config, model_parameters=model.parameters())[0]


def _train_and_save(bench, weights, folder):
    engine = _engine(bench)
    zeroload.load(engine, weights, progress=False)
    tokens = torch.tensor([[1, 4, 9, 2]])
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    engine.save_checkpoint(folder, "step")
    torch.save(_checksums(engine), folder / f"checksums{dist.get_rank()}")


def _state(engine):
    from deepspeed.utils import safe_get_local_fp32_param, safe_get_local_optimizer_state

    parameters = dict(engine.module.named_parameters())
    for name, start, weight in own_slices(engine.module):
        parameter = parameters[name]
        moments = (safe_get_local_optimizer_state(parameter, key) for key in _MOMENTS)
        yield name, start, parameter.ds_numel, [weight, safe_get_local_fp32_param(parameter).detach(), *moments]


def _checksums(engine):
    found = {}
    for name, start, numel, tensors in _state(engine):
        share = math.ceil(numel / _PARTS)
        for at in range(0, len(tensors[0]), share):
            length = min(share, len(tensors[0]) - at)
            found[name, start + at] = [zlib.crc32(t[at : at + length].view(torch.uint8).numpy()) for t in tensors]
    return found


def _race(bench, folder, ours, universal_tag):
    engine = _engine(bench, **({"checkpoint": {"load_universal": True}} if universal_tag else {}))
    truth = torch.load(folder / "checksums0") | torch.load(folder / "checksums1")

    def prepare(name):
        """As in a new engine, with no moments yet."""
        warm(files[name])
        engine.basic_optimizer.state.clear()
        engine.global_steps = 0
        for memory in (*engine.optimizer.fp32_partitioned_groups_flat, *engine.optimizer.fp16_partitioned_groups_flat):
            memory.detach().zero_()

    def check(name):
        if engine.global_steps != 1 or any(truth[key] != sums for key, sums in _checksums(engine).items()):
            raise SystemExit(f"wrong result: {name}")

    contenders, files = {}, {}

    def enter(name, reads, function):
        contenders[name], files[name] = function, reads

    resume = partial(zeroload.resume, engine, progress=False)
    enter("zeroload.resume", folder / "step", partial(resume, folder))
    if ours:
        enter("zeroload.resume, from a resumable save", ours, partial(resume, ours))
    enter("load_checkpoint", folder / (universal_tag or "step"), partial(engine.load_checkpoint, folder, universal_tag))
    rows = bench.race(contenders, prepare, check)
    moments_bytes = sum(master.nbytes for master in engine.optimizer.fp32_partitioned_groups_flat) * len(_MOMENTS)
    return [row._replace(extra_bytes=max(0, row.extra_bytes - moments_bytes)) for row in rows]
