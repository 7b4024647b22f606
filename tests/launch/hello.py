"""A job that only starts, and says where it is. `--own-group` makes the process group first; `--step` trains too."""

import json
import os
import socket
import sys

import torch
import torch.distributed as dist

import zeroload
from zeroload.ranks.group import RankGroup

if "--own-group" in sys.argv:
    dist.init_process_group("gloo")
zeroload.init_distributed()
group, variables = dist.group.WORLD, dict(os.environ)
zeroload.init_distributed()
assert (dist.group.WORLD, dict(os.environ)) == (group, variables)

if "--step" in sys.argv:
    from tests.support import engines

    engines.step(engines.engine("3-fp32"))
if "--fail" in sys.argv and dist.get_rank() == 1:
    raise RuntimeError("rank 1 fails")
total = torch.ones(1)
dist.all_reduce(total)
group = RankGroup("hello", None, 60)
with group.assembled():
    places = group.rendezvous("reporting", [socket.gethostname(), int(os.environ["LOCAL_RANK"])], list)
assert len(places) == total
if group.rank == 0:
    print("\nplaces:", json.dumps(places), flush=True)
