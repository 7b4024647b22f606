"""What checksums cost: the same work with them and without."""

import contextlib
import io
import os
import shutil
import time
from functools import partial
from unittest import mock

import torch.distributed as dist

import zeroload
import zeroload.cli
from bench import limits
from bench.harness import Seconds, check_partitions, clear_partitions, evict, warm
from zeroload.formats import safetensors_file, writer

ON_GPU = True
# The differences are small beside the machine's noise.
_MORE_REPEATS = 3


def run(bench):
    yield from bench.on_ranks(bench.ranks, _tables, bench.checkpoint())
    yield "inspect --check, cold cache, one process", bench.on_ranks(1, _inspect, bench.folder / "checked.safetensors")
    (bench.folder / "checked.safetensors").unlink()


def _tables(bench, stock):
    model, checked, out = bench.partitioned_model(), bench.folder / "checked.safetensors", bench.folder / "out"
    zeroload.load(model, stock, progress=False)
    zeroload.save(model, checked, progress=False)
    race = partial(bench.race, repeats=_MORE_REPEATS * bench.repeats, nbytes=stock.stat().st_size)

    def both(work):
        def without():  # No option turns them off.
            with (
                mock.patch.object(writer, "crc32", lambda data: 0),
                mock.patch.object(safetensors_file, "is_signed", lambda *_: False),
            ):
                return work()

        return {"without checksums": without, "with checksums": work}

    def loads(cache):
        contenders = both(partial(zeroload.load, model, checked, progress=False))
        return race(
            contenders, lambda _: (clear_partitions(model), cache(checked)), lambda _: check_partitions(model, stock)
        )

    def saves(save):
        def prepare(_):
            if dist.get_rank() == 0:
                shutil.rmtree(out, ignore_errors=True)
                os.sync()

        return race(both(save), prepare, lambda _: check_partitions(model, out / stock.name))

    def blocking():
        started = time.perf_counter()
        future = zeroload.save_async(model, out, progress=False)
        took = time.perf_counter() - started
        future.result()
        return Seconds(took)

    tables = {
        "Load, warm cache": partial(loads, warm),
        "Load, cold cache": partial(loads, evict),
        "Save, synced": partial(saves, partial(zeroload.save, model, out, progress=False)),
        "Time that save_async blocks": partial(saves, blocking),
    }
    return [(f"{title}, {bench.where}", table()) for title, table in tables.items() if bench.only in title]


def _inspect(bench, path):
    def inspect():
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            if zeroload.cli.main(["inspect", "--check", str(path)]):
                raise SystemExit("wrong result: inspect")

    nbytes = path.stat().st_size
    contenders = {"zeroload inspect --check": inspect, "limit: fio": limits.fio(path, "read", nbytes)}
    return bench.race(contenders, lambda _: evict(path), nbytes=nbytes)
