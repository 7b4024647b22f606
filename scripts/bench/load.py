"""Loading: from a warm cache and a cold one, with a cast, into an engine with masters, and what any call costs."""

import os
import shutil
from functools import partial

import torch
from safetensors import safe_open

import zeroload
from bench import limits, peers
from bench.harness import check_partitions, clear_partitions, evict, own_ranges, own_slices, warm, zero3_engine

ON_GPU = True


def run(bench):
    files = bench.checkpoint(), bench.checkpoint("pytorch_model.bin"), bench.checkpoint(dtype=torch.float32)
    for title, rows in bench.on_ranks(bench.ranks, _tables, *files):
        if title.startswith("Warm cache"):
            firsts = [bench.on_ranks(bench.ranks, _first_call, files[0]) for _ in range(bench.repeats)]
            largest = max(firsts, key=lambda first: first.extra_bytes)
            rows.insert(1, largest._replace(seconds=[first.seconds[0] for first in firsts]))
        yield title, rows
    for path in files[1:]:
        shutil.rmtree(path.parent)
    shutil.rmtree(bench.folder / "dcp", ignore_errors=True)


def _tables(bench, path, pickled, wide):
    model = bench.partitioned_model()
    tables = {
        "Warm cache": partial(_against_peers, bench, model, path, warm),
        "Cold cache": partial(_against_peers, bench, model, path, evict),
        "From a torch file, warm cache": partial(_from_pickle, bench, model, pickled, path),
        "From fp32 with a cast, warm cache": partial(_with_cast, bench, model, wide, warm),
        "From fp32 with a cast, cold cache": partial(_with_cast, bench, model, wide, evict),
        "One small tensor of the model": partial(_one_tensor, bench, model, path),
        "Into an engine with fp32 masters, warm cache": partial(_with_masters, bench, model, path),
    }
    return [(f"{title}, {bench.where}", table()) for title, table in tables.items() if bench.only in title]


def race(bench, model, path, contenders, cache=warm, truth=None, repeats=None):
    """`cache` puts the files in the cache or takes them out."""

    def prepare(name):
        clear_partitions(model)
        cache(bench.folder / "dcp" if name == "torch.distributed.checkpoint" else path)

    def check(name):
        if not name.startswith("limit"):
            check_partitions(model, truth or path)

    return bench.race(contenders, prepare, check, repeats, nbytes=path.stat().st_size)


def ours(model, path):
    return {"zeroload.load": partial(zeroload.load, model, path, progress=False)}


def floors(bench, model, path):
    ranges = own_ranges(model, path)
    if not bench.gpu:
        return {"limit: pread": limits.pread(path, ranges)}
    partitions, positions = zip(*ranges, strict=True)
    pinned = limits.pinned_twins(partitions)
    return {
        "limit: pinned copy to the GPU": limits.copies(partitions, pinned),
        "limit: pread into pinned memory, one thread": limits.pread(path, zip(pinned, positions, strict=True)),
    }


def _against_peers(bench, model, path, cache):
    zeroload.load(model, path, progress=False)
    contenders = ours(model, path)
    if cache is warm:
        contenders |= floors(bench, model, path)
    else:
        contenders["limit: fio"] = limits.fio(path, "read", path.stat().st_size)
    contenders |= {
        "safetensors get_slice": peers.get_slice(model, path),
        "torch.distributed.checkpoint": peers.dcp(model, bench.folder / "dcp"),
        "fastsafetensors": peers.fastsafetensors(model, path),
        "Run:ai Model Streamer": peers.model_streamer(model, path),
        "GatheredParameters per module": peers.gathered_recipe(model, path),
    }
    return race(bench, model, path, contenders, cache)


def _first_call(bench, path):
    model = bench.partitioned_model()
    (row,) = race(bench, model, path, ours(model, path), repeats=1)
    return row._replace(name="zeroload.load, a process's first call")


def _one_tensor(bench, model, path):
    name = "model.norm.weight"
    (start, values), *_ = ((start, values) for own, start, values in own_slices(model) if own == name)
    with safe_open(path, "pt") as file:
        state = {name: file.get_tensor(name)}

    def check(contender):
        if not torch.equal(values.cpu(), state[name][start : start + len(values)]):
            raise SystemExit(f"wrong result: {contender}")

    load = partial(zeroload.load, model, include=name, progress=False)
    contenders = {"zeroload.load from the file": partial(load, path), "zeroload.load from a dict": partial(load, state)}
    return bench.race(contenders, lambda _: values.zero_(), check)


def _from_pickle(bench, model, path, truth):
    contenders = ours(model, path) | floors(bench, model, path)
    contenders["GatheredParameters per module"] = peers.gathered_recipe(model, path)
    return race(bench, model, path, contenders, truth=truth)


def _with_cast(bench, model, path, cache):
    contenders = ours(model, path) | {"safetensors get_slice": peers.get_slice(model, path)}
    ranges, buffer = own_ranges(model, path), torch.zeros(1 << 20, pin_memory=bench.gpu)

    def read_and_cast():
        with open(path, "rb") as file:
            for values, position in ranges:
                for index, part in enumerate(values.split(len(buffer))):
                    os.preadv(file.fileno(), [limits.as_bytes(buffer[: len(part)])], position + index * buffer.nbytes)
                    part.copy_(buffer[: len(part)].to(part.device))

    return race(bench, model, path, contenders | {"pread and cast, 4 MiB at a time": read_and_cast}, cache)


def _with_masters(bench, model, path):
    engine = zero3_engine(model)
    masters = [flat.detach() for flat in engine.optimizer.fp32_partitioned_groups_flat]
    weights = [flat.detach() for flat in engine.optimizer.fp16_partitioned_groups_flat]
    (name, read), *_ = floors(bench, model, path).items()
    cast = limits.copies(masters, weights)

    def prepare(_):
        for flat in (*masters, *weights):
            flat.zero_()
        warm(path)

    def check(name):
        if not name.startswith("limit"):
            check_partitions(model, path)
            if not all(torch.equal(master, weight.float()) for master, weight in zip(masters, weights, strict=True)):
                raise SystemExit(f"wrong masters: {name}")

    contenders = ours(engine, path) | {f"{name}, then one cast": lambda: (read(), cast())}
    return bench.race(contenders, prepare, check, nbytes=path.stat().st_size)
