"""An FSDP2 model, from and to ordinary safetensors, against torch.distributed.checkpoint's reader and writer."""

import os
import shutil
from functools import partial

import torch
import torch.distributed as dist
from safetensors import safe_open

import zeroload
from bench.harness import evict, sync_folder, warm

ON_GPU = True


def run(bench):
    yield from bench.on_ranks(bench.ranks, _tables, bench.checkpoint())


def _tables(bench, path):
    from torch.distributed import checkpoint
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model, out = bench.module().bfloat16(), bench.folder / "out"
    for module in (*model.model.layers, model):
        fully_shard(module)
    zeroload.load(model, path, progress=False)
    race = partial(bench.race, nbytes=path.stat().st_size)

    def check(name, against=path):
        with safe_open(against, "pt") as file:
            for key, one in model.named_parameters():
                if not torch.equal(one.to_local().cpu(), file.get_tensor(key).chunk(bench.ranks)[dist.get_rank()]):
                    raise SystemExit(f"wrong result: {name}")
        dist.barrier()

    def loads(cache):
        def prepare(_):
            for one in model.parameters():
                one.detach().zero_()
            cache(path)

        def theirs():
            checkpoint.load(model.state_dict(), storage_reader=checkpoint.HuggingFaceStorageReader(str(path.parent)))

        ours = partial(zeroload.load, model, path, progress=False)
        return race({"zeroload.load": ours, "HuggingFaceStorageReader": theirs}, prepare, check)

    def clear(_):
        if dist.get_rank() == 0:
            shutil.rmtree(out, ignore_errors=True)
            os.sync()

    def their_save():
        writer = checkpoint.HuggingFaceStorageWriter(str(out), save_distributed=True, enable_consolidation=True)
        checkpoint.save(model.state_dict(), storage_writer=writer)
        if dist.get_rank() == 0:
            shutil.rmtree(out / "sharded")
            sync_folder(out)

    saves = {"zeroload.save": partial(zeroload.save, model, out, progress=False)}
    saves["HuggingFaceStorageWriter, with its merge"] = their_save
    tables = {
        "Load, warm cache": loads(warm),
        "Load, cold cache": loads(evict),
        "Save, synced": race(saves, clear, lambda name: check(name, next(out.glob("*.safetensors")))),
    }
    return [(f"{title}, {bench.where}", rows) for title, rows in tables.items()]
