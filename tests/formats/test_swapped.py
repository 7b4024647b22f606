"""Checkpoints of an optimizer on NVMe. They need DeepSpeed's compiled asynchronous I/O."""

import os
import shutil

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_optimizer_state
from torch import nn

from tests.formats.helpers import assert_same, loaded, read, values
from tests.support import engines
from tests.support.models import Stack
from zeroload import CheckpointError
from zeroload.transfer.memory import as_tensor

pytestmark = [pytest.mark.slow, pytest.mark.cpu_only]


def large():
    """Only the large groups reach the disk."""
    frozen = nn.Linear(1023, 1101, bias=False).requires_grad_(False)
    return Stack(up=nn.Linear(7, 1101), wide=nn.Linear(1101, 1023), frozen=frozen, down=nn.Linear(1101, 7))


def train(folder, with_parameters):
    swap = {"device": "nvme", "nvme_path": str(folder.parent / "nvme")}
    options = {"offload_optimizer": swap, "reduce_bucket_size": 2_000_000, "sub_group_size": 500_000}
    if with_parameters:
        options["offload_param"] = swap | {"max_in_cpu": 0, "buffer_size": 1_200_000}
    optimizer = {"params": {"torch_adam": False}}
    engine = engines.engine("3-bf16", large, lr=0.01, zero_optimization=options, optimizer=optimizer)
    engines.step(engine, 2)
    engine.save_checkpoint(str(folder), "tag")
    masters = engines.masters(engine)
    moments = {
        name: safe_get_full_optimizer_state(engine.module.get_parameter(name), "exp_avg").cpu() for name in masters
    }
    state = engines.seen(engine) | masters
    if dist.get_rank() == 0:
        torch.save((state, moments), folder.with_suffix(".truth"))


@pytest.mark.parametrize("with_parameters", [False, True])
def test_masters_and_moments_come_from_the_swap_files(on_ranks, with_parameters, tmp_path):
    run = tmp_path / "run"
    on_ranks(2, train, folder=run, with_parameters=with_parameters)
    (state, moments), catalog = torch.load(run.with_suffix(".truth")), read(run)
    assert list(catalog.unreadable) == (["frozen.weight"] if with_parameters else [])
    assert_same(values(catalog), {name: value for name, value in state.items() if name not in catalog.unreadable})
    assert_same({name: as_tensor(one) for name, one in catalog.training().moments["exp_avg"].items()}, moments)

    second = run / "tag" / "offloaded_tensors" / "rank01"
    os.remove(next(second.glob("exp_avg-*")))
    assert_same(loaded(run), values(catalog))
    with pytest.raises(CheckpointError, match="lacks offloaded_tensors/rank01/exp_avg-"):
        read(run).training()
    os.truncate(next(second.glob("[0-9]*.swp")), 4096)
    with pytest.raises(CheckpointError, match="has 4,096 bytes"):
        read(run)
    shutil.rmtree(second.parent)
    with pytest.raises(CheckpointError, match="lacks offloaded_tensors/rank00"):
        read(run)
