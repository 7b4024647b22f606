"""Starting ranks, measuring time and memory on them, and the model that every section uses."""

import contextlib
import ctypes
import gc
import json
import logging
import math
import multiprocessing
import os
import pickle
import subprocess
import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.multiprocessing
from safetensors import safe_open
from safetensors.torch import load_file
from torch.utils import serialization

from zeroload.ops.launch import reserve_port

# A Llama's hidden size, intermediate size and layers, or one tensor's rows and columns.
MODELS = {"500M model": (1280, 3456, 21), "5B model": (3840, 10240, 27), "4 GB tensor": (50_000, 40_000)}
_TINY_MODELS = {"500M model": (160, 200, 1), "5B model": (160, 200, 10), "4 GB tensor": (1001, 2000)}
_NOISE_LENGTH = 1 << 24


class Row(NamedTuple):
    name: str
    seconds: list
    """One for each repeat: the slowest rank's."""
    extra_bytes: int | None
    """The most that any rank's resident memory, with its GPU's, rose."""
    nbytes: int = 0
    """What all ranks moved. Rows that state it are compared by their time per byte."""
    absent: str = ""


class Absent(str):
    """Why a contender can't run. It stands in the contender's place, or is what that returns."""


class Seconds(float):
    """What a contender returns that has timed itself."""


@dataclass
class Bench:
    folder: Path
    repeats: int
    tiny: bool
    gpu: bool = False
    only: str = ""
    model: str = "500M model"

    @property
    def ranks(self):
        """How many the main tables use."""
        return min(2, torch.cuda.device_count()) if self.gpu else 2

    @property
    def where(self):
        return f"{self.ranks} {'GPU ' if self.gpu else ''}rank{'s' * (self.ranks > 1)}"

    def machine(self):
        gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, " if self.gpu else ""
        return f"{gpus}{os.cpu_count()} cores, torch {torch.__version__}"

    def module(self):
        """The model, not initialised."""
        from transformers import LlamaConfig, LlamaForCausalLM
        from transformers.initialization import no_init_weights

        sizes = (_TINY_MODELS if self.tiny else MODELS)[self.model]
        with no_init_weights():
            if len(sizes) == 2:
                return torch.nn.Embedding(*sizes)
            named = dict(zip(("hidden_size", "intermediate_size", "num_hidden_layers"), sizes, strict=True))
            vocabulary = 1001 if self.tiny else 32000
            return LlamaForCausalLM(
                LlamaConfig(**named, vocab_size=vocabulary, num_attention_heads=10, dtype="bfloat16")
            )

    def checkpoint(self, name="model.safetensors", dtype=torch.bfloat16):
        """The model's random weights, in a folder with its config. The name's suffix picks the format."""
        path = self.folder / f"{self.model}-{dtype}{Path(name).suffix}".replace(" ", "-") / name
        if not path.exists():
            path.parent.mkdir()
            with torch.device("meta"):
                module = self.module()
            if hasattr(module, "config"):
                module.config.save_pretrained(path.parent)
            if path.suffix == ".safetensors":
                _write_noise(path, {key: value.shape for key, value in module.state_dict().items()}, dtype)
            else:
                with serialization.config.patch("save.compute_crc32", False):  # No peer checks them.
                    torch.save({key: value.clone() for key, value in load_file(self.checkpoint()).items()}, path)
            os.sync()
        return path

    def partitioned_model(self):
        """On a rank: the model under `zero.Init`, not initialised."""
        import deepspeed

        from zeroload.models.deepspeed.building import without_broadcast

        init = deepspeed.zero.Init(config_dict_or_path=zero3_config())
        with without_broadcast(init), init:
            return self.module()

    def on_ranks(self, size, function, *arguments):
        """Run `function(bench, *arguments)` on new DeepSpeed ranks, and return rank 0's result."""
        # Ranks fork from a server that has done the slow imports, but for those that would start CUDA.
        slow = [] if self.gpu else ["deepspeed", "transformers.models.llama.modeling_llama"]
        multiprocessing.set_forkserver_preload(["torch._dynamo", *slow])
        given = (size, reserve_port(), self, function, arguments, dict(os.environ))
        torch.multiprocessing.start_processes(_rank, given, size, start_method="forkserver")
        return pickle.loads((self.folder / "result").read_bytes())

    def race(self, contenders, prepare=None, check=None, repeats=None, nbytes=0):
        """On every rank: run each of `{name: function}` in turn, `repeats` times over, and check each result."""
        rows = {name: Row(name, [], 0, nbytes) for name in contenders}
        for _ in range(repeats or self.repeats):
            for name, function in contenders.items():
                if prepare and callable(function):
                    prepare(name)
                took, rose = _measure(function, self.gpu) if callable(function) else (function, 0)
                row = rows[name]
                if isinstance(took, Absent):
                    rows[name] = row._replace(absent=str(took))
                    continue
                extra = None if rose is None else max(row.extra_bytes, rose)
                rows[name] = row._replace(seconds=[*row.seconds, round(took, 6)], extra_bytes=extra)
                if check:
                    check(name)
                    dist.barrier()  # The next round may remove what a rank is still checking.
        return list(rows.values())


def zero3_config(**zero):
    # The default buckets alone would take gigabytes on each rank.
    buckets = {"reduce_bucket_size": 10_000_000, "stage3_prefetch_bucket_size": 10_000_000}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, **buckets, **zero},
    }


def zero3_engine(model, **zero):
    import deepspeed

    config = zero3_config(**zero) | {"optimizer": {"type": "Adam", "params": {"torch_adam": True}}}
    return deepspeed.initialize(model=model, config=config, model_parameters=model.parameters())[0]


def own_slices(model):
    """Each parameter's name, the offset of this rank's elements, and their memory."""
    for name, parameter in model.named_parameters():
        start = dist.get_rank() * parameter.ds_tensor.numel()
        yield name, start, parameter.ds_tensor.detach()[: max(0, parameter.ds_numel - start)]


def own_ranges(model, path):
    """This rank's memory for each tensor, and its position in the file."""
    if path.suffix == ".safetensors":
        with open(path, "rb") as file:
            header = json.loads(file.read(length := int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__")
        starts = {name: 8 + length + entry["data_offsets"][0] for name, entry in header.items()}
        itemsize = 4 if next(iter(header.values()))["dtype"] == "F32" else 2
    else:
        state, itemsize = torch.load(path, map_location="meta"), 2
        starts = {name: value.untyped_storage()._checkpoint_offset for name, value in state.items()}
    return [(values, starts[name] + itemsize * start) for name, start, values in own_slices(model)]


def clear_partitions(model):
    for _, _, values in own_slices(model):
        values.zero_()


def check_partitions(model, safetensors_path):
    with safe_open(safetensors_path, "pt") as file:
        for name, start, values in own_slices(model):
            truth = file.get_tensor(name).view(-1)[start : start + len(values)].to(values)
            if not torch.equal(values.view(torch.int16), truth.view(torch.int16)):
                raise SystemExit(f"wrong result: {name} on rank {dist.get_rank()}")


def run_command(command, synced=None):
    """Its seconds, with the files of the folder `synced` on the disk, and the peak memory of its largest process."""
    # Through a small process: a child's peak starts at its parent's size.
    report = (
        "import resource, subprocess, sys, time; t = time.perf_counter(); subprocess.run(sys.argv[1:], check=True);"
    )
    report += "print('\\n', time.perf_counter() - t, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    done = subprocess.run([sys.executable, "-c", report, *command], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    seconds, peak_kib = done.stdout.split()[-2:]
    started = time.perf_counter()
    if synced:
        sync_folder(synced)
    return float(seconds) + time.perf_counter() - started, int(peak_kib) * 1024


def warm(path):
    """On every rank: read a file or a folder into the cache, from which a virtual machine may drop it at any time."""
    buffer = bytearray(8 << 20)
    for one in _own_files(path):
        with open(one, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(path):
    """On every rank: drop a file or a folder from the cache."""
    gc.collect()  # Pages that are still mapped would stay.
    dist.barrier()
    for one in _own_files(path):
        with open(one, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sync_folder(folder):
    for path in folder.iterdir():
        with open(path, "rb") as file:
            os.fsync(file.fileno())


def _own_files(path):
    return sorted(filter(Path.is_file, [path, *path.rglob("*")]))[dist.get_rank() :: dist.get_world_size()]


def _write_noise(path, shapes, dtype):
    """A safetensors file of any size, in little memory. Each stretch of it starts elsewhere in the noise."""
    noise = (torch.randn(2 * _NOISE_LENGTH, generator=torch.manual_seed(0)) / 50).to(dtype)
    header, size = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in sorted(shapes.items()):
        ends = [size, size := size + math.prod(shape) * dtype.itemsize]
        header[name] = {"dtype": "F32" if dtype == torch.float32 else "BF16", "shape": shape, "data_offsets": ends}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for index, done in enumerate(range(0, size // dtype.itemsize, _NOISE_LENGTH)):
            file.write(noise[index:][: min(_NOISE_LENGTH, size // dtype.itemsize - done)].view(torch.uint8).numpy())


def _rank(rank, size, port, bench, function, arguments, environment):
    os.environ.update(environment)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), HF_HUB_DISABLE_PROGRESS_BARS="1")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # DeepSpeed's log would break the tables.
    warnings.simplefilter("ignore", FutureWarning)
    warnings.filterwarnings("ignore", module="torch.distributed")
    torch.set_num_threads(max(1, os.cpu_count() // size))
    import deepspeed
    from torch import _dynamo  # noqa: F401  It fails if first imported inside zero.Init.

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It needs a compiler.
    deepspeed.utils.logger.setLevel(logging.ERROR)
    if bench.gpu:
        os.environ["LOCAL_RANK"] = str(rank % torch.cuda.device_count())
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if size > torch.cuda.device_count():  # NCCL lets ranks share a GPU only if it takes them for different hosts.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    deepspeed.init_distributed("nccl" if bench.gpu else "gloo", verbose=False)
    gc.freeze()  # Else each collection between contenders walks all that was imported.
    result = function(bench, *arguments)
    if rank == 0:
        (bench.folder / "result").write_bytes(pickle.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def _measure(function, gpu):
    """The slowest rank's seconds or an `Absent`, and the rise in memory."""
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # Else one contender reuses what another has freed.
    with contextlib.suppress(OSError):  # Some sandboxes lack it, and then the figure is too high.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _memory_bytes("VmRSS")
    dist.barrier()
    if gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before += torch.cuda.memory_allocated()
    started = time.perf_counter()
    result = function()
    if gpu:
        torch.cuda.synchronize()
    took = time.perf_counter() - started
    rose = _memory_bytes("VmHWM") + (torch.cuda.max_memory_allocated() if gpu else 0) - before
    figures = [None] * dist.get_world_size()
    dist.all_gather_object(figures, (result, None) if isinstance(result, Seconds | Absent) else (took, rose))
    seconds, rises = zip(*figures, strict=True)
    absent = [one for one in seconds if isinstance(one, Absent)]
    return absent[0] if absent else float(max(seconds)), None if None in rises else max(rises)


def _memory_bytes(field):
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status.get(field, status["VmRSS"]).split()[0]) * 1024
