"""launch/train.py, printing for each rank what its node's interface carried during the load, and what it holds."""

import json
import runpy
import socket
from pathlib import Path

import torch.distributed as dist

import zeroload

load = zeroload.load


def carried():
    dist.barrier()
    nbytes = sum(int(Path(f"/sys/class/net/eth0/statistics/{way}_bytes").read_text()) for way in ("rx", "tx"))
    dist.barrier()
    return nbytes


def counted_load(engine, source):
    before = carried()
    report = load(engine, source)
    nbytes = carried() - before
    held = sum(4 * parameter.ds_tensor.numel() for parameter in engine.parameters())  # As fp32 masters.
    counts = [None] * dist.get_world_size()
    dist.all_gather_object(counts, {"node": socket.gethostname(), "carried": nbytes, "held": held})
    return f"{report}\ncounts: {json.dumps(counts)}"


zeroload.load = counted_load
runpy.run_path(str(Path(__file__).parents[2] / "launch/train.py"), run_name="__main__")
