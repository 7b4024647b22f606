"""Feeding a second model: streaming whole tensors, blending, a moving average, and a copy."""

import ctypes
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from safetensors import safe_open

import zeroload
from bench import limits
from bench.harness import check_partitions, clear_partitions, own_slices, zero3_engine

ON_GPU = True
_BUCKET_BYTES, _ALPHA = 32 * 10**6, 0.25


def run(bench):
    yield from bench.on_ranks(2, _tables, bench.checkpoint())


def _tables(bench, path):
    policy, reference = bench.partitioned_model(), bench.partitioned_model()
    zeroload.load(policy, path, progress=False)
    engine = zero3_engine(policy)
    tables = {
        "Stream to every rank": partial(_stream, bench, engine, path),
        "Copy a live model": partial(_copy, bench, engine, reference, path),
        "Blend a live model into one without masters": partial(_blend, bench, engine, reference),
        "Update a moving average from the masters": partial(_average, bench, engine),
    }
    return [(f"{title}, 2 ranks", table()) for title, table in tables.items() if bench.only in title]


def _partitions(model):
    return [values for _, _, values in own_slices(model)]


def _stream(bench, engine, path):
    import deepspeed

    seen, nbytes = {}, sum(2 * parameter.ds_numel for parameter in engine.parameters())
    whole = torch.zeros(min(nbytes, _BUCKET_BYTES) // 2 * 2, dtype=torch.uint8, device=engine.device)
    share = whole[: len(whole) // 2].clone()

    def look(name, tensor):
        seen[name] = tensor.view(-1)[:: tensor.numel() // 5 + 1].clone()

    def tensors():
        for name, tensor in zeroload.stream(engine, progress=False):
            look(name, tensor)

    def buckets():
        for entries, flat in zeroload.stream(engine, progress=False).buckets():
            sizes = [entry.shape.numel() for entry in entries]
            for entry, tensor in zip(entries, flat.view(torch.bfloat16).split(sizes), strict=True):
                look(entry.name, tensor)

    def gathered():
        for name, parameter in engine.module.named_parameters():
            with deepspeed.zero.GatheredParameters(parameter):
                look(name, parameter.detach())

    def all_gather():
        for done in range(0, nbytes, len(whole)):
            length = min(len(whole), nbytes - done) // 2
            dist.all_gather_into_tensor(whole[: 2 * length], share[:length])

    def check(contender):
        with safe_open(path, "pt") as file:
            for name in file.keys() if not contender.startswith("limit") else ():
                found = seen.pop(name).cpu()
                look(name, file.get_tensor(name))
                if not torch.equal(found, seen.pop(name)):
                    raise SystemExit(f"wrong result: {contender}")

    contenders = {
        "zeroload.stream": tensors,
        "zeroload.stream, buckets()": buckets,
        "limit: all-gather, 32 MB at a time into one buffer": all_gather,
        "GatheredParameters per parameter": gathered,
    }
    return bench.race(contenders, check=check, nbytes=nbytes)


def _copy(bench, engine, reference, path):
    pairs = list(zip(_partitions(reference), _partitions(engine.module), strict=True))
    contenders = {
        "zeroload.load": partial(zeroload.load, reference, engine, progress=False),
        "limit: copy_ of each partition": limits.copies(*zip(*pairs, strict=True)),
    }
    if not bench.gpu:
        contenders["limit: memcpy of each partition"] = lambda: [
            ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes) for target, source in pairs
        ]
    check = partial(check_partitions, reference, path)
    return bench.race(contenders, lambda _: clear_partitions(reference), lambda _: check(), nbytes=path.stat().st_size)


def _blend(bench, engine, reference):
    from trl.trainer import callbacks

    def pairs():
        return zip(_partitions(reference), _partitions(engine.module), strict=True)

    def check(name):
        if not all(torch.equal(target, source * _ALPHA) for target, source in pairs()):
            raise SystemExit(f"wrong result: {name}")

    def stock():
        with mock.patch.object(callbacks, "AcceleratorState") as state:  # All that it asks of Accelerate.
            state().deepspeed_plugin.zero_stage = 3
            callbacks.SyncRefModelCallback.sync_target_model(engine.module, reference, _ALPHA)

    held = list(pairs())
    contenders = {
        "zeroload.blend": partial(zeroload.blend, reference, engine, _ALPHA, progress=False),
        "limit: lerp_ of each partition": lambda: [target.lerp_(source, _ALPHA) for target, source in held],
        "TRL's sync_target_model": stock,
    }
    return bench.race(contenders, lambda _: clear_partitions(reference), check)


def _average(bench, engine):
    average = zeroload.Average(engine, 1 - _ALPHA)
    masters = [flat.detach() for flat in engine.optimizer.fp32_partitioned_groups_flat]
    plain = [master.clone() for master in masters]
    for flat in (*masters, *engine.optimizer.fp16_partitioned_groups_flat):
        flat.detach().mul_(2)
    contenders = {
        "Average.update": average.update,
        "limit: lerp_ of the masters": lambda: [a.lerp_(b, _ALPHA) for a, b in zip(plain, masters, strict=True)],
    }
    rows = bench.race(contenders)
    with average.applied():
        if not torch.equal(torch.cat(_partitions(engine.module)), plain[0].bfloat16()):
            raise SystemExit("wrong result: Average.update")
    return rows
