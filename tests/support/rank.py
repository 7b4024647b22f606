"""One rank of a pool. What this module does on import is done once, in the server that the ranks fork from."""

import gc
import importlib
import inspect
import logging
import os
import traceback
import warnings

import deepspeed
import pytest
import torch
import torch._dynamo  # It fails if first imported inside zero.Init.
from _pytest.config import get_config

import zeroload
from tests.support import engines, hardware
from tests.support.pool import check_descriptor

os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
get_config([]).parse(["--noconftest"])  # So that asserts show their values here too.
for public in zeroload.__all__:  # Each is imported at its first use, which would be in each rank.
    getattr(zeroload, public)


def wait_for_every_gather():
    """Older releases wait only for the last of a step's gathers. NCCL keeps them in order, and gloo doesn't."""
    gather = deepspeed.zero.Init._allgather_params_coalesced

    def gather_and_wait(init, parameters, *arguments, **options):
        result = gather(init, parameters, *arguments, **options)
        if parameters:
            torch.distributed.barrier(parameters[0].ds_process_group)
        return result

    deepspeed.zero.Init._allgather_params_coalesced = gather_and_wait


def serve(rank, size, port, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # With more ranks than cores, gloo's threads keep interrupting each other.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It needs a compiler.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # Else it depends on the processor.
    deepspeed.utils.logger.setLevel(logging.ERROR)
    if deepspeed.get_accelerator().device_name() == "cuda":
        # NCCL lets ranks share a GPU only if it takes them for different hosts, which then talk over loopback.
        os.environ.update(LOCAL_RANK=str(rank % torch.cuda.device_count()), NCCL_HOSTID=f"rank{rank}")
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if (deepspeed.__version_major__, deepspeed.__version_minor__) < (0, 20):
        wait_for_every_gather()
    deepspeed.init_distributed(verbose=False)
    os.fsync = check_descriptor
    while True:
        module, name, arguments, kind = pipe.recv()
        try:
            function = getattr(importlib.import_module(module), name)
            gc.freeze()  # DeepSpeed collects often, and the imports make that slow.
            with pytest.MonkeyPatch.context() as monkeypatch:
                if kind == "stand-ins":
                    hardware.install(monkeypatch)
                if "monkeypatch" in inspect.signature(function).parameters:
                    arguments["monkeypatch"] = monkeypatch
                outcome = True, function(**arguments)
            engines.destroy_all()
            engines.forget_groups()
            gc.collect()
        except BaseException:
            outcome = False, traceback.format_exc()
        pipe.send(outcome)
