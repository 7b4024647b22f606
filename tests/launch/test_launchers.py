"""`init_distributed` on one host: what it makes of each launcher's variables, and under the launchers themselves."""

import json
import os
import re
import socket
import subprocess
import sys
import types

import pytest
import torch.distributed as dist

import zeroload
from tests.support.cluster import ROOT, environment, run_together
from zeroload import RankError
from zeroload.ops.launch import _ask_mpi, device_index, discover, first_host, reserve_port

HELLO = ROOT / "tests/launch/hello.py"
ONLY_LOOPBACK = "--mca oob_tcp_if_include lo --mca btl self,vader"
BATCH = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=4 SLURM_JOB_NODELIST=n[00-02]"
SRUN = (
    f"{BATCH} SLURM_STEP_ID=1 SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=5 SLURM_LOCALID=1 SLURM_NODEID=1 "
    "SLURM_STEP_TASKS_PER_NODE=2(x2),1 SLURM_STEP_NODELIST=n[01-03]"
)
FIVE = "RANK=6 WORLD_SIZE=10 LOCAL_RANK=2 MASTER_ADDR=given MASTER_PORT=5"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=7 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=3 OMPI_COMM_WORLD_LOCAL_SIZE=4"


def variables(text):
    return dict(pair.split("=") for pair in text.split())


def found(text):
    result = discover(variables(text), lambda rank, size: ("mpi", 9))
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE", "MASTER_ADDR", "MASTER_PORT")
    return " ".join(result.get(name, "-") for name in names)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", "0 1 0 1 127.0.0.1 0"),
        ("RANK= MASTER_PORT=5", "0 1 0 1 127.0.0.1 5"),
        (BATCH, "0 1 0 1 127.0.0.1 0"),
        (SRUN, "3 5 1 2 n01 15113"),
        (f"{SRUN} SLURM_NODEID=2 SLURM_PROCID=4 SLURM_LOCALID=0", "4 5 0 1 n01 15113"),
        (f"{SRUN} PMI_RANK=3 PMI_SIZE=5", "3 5 1 2 n01 15113"),
        (f"{SRUN} MASTER_ADDR=given WORLD_SIZE=5", "3 5 1 2 given 15113"),
        (f"{SRUN} MASTER_PORT=5", "3 5 1 2 n01 5"),
        (f"{SRUN} {FIVE}", "6 10 2 - given 5"),
        (f"{SRUN} {FIVE} TORCHELASTIC_RUN_ID=x LOCAL_WORLD_SIZE=4", "6 10 2 4 given 5"),
        (f"{SRUN} {FIVE} TORCHELASTIC_RUN_ID=x RANK=0 WORLD_SIZE=1 LOCAL_RANK=0", "0 1 0 1 given 5"),
        (f"{SRUN} {FIVE} CROSS_RANK=1 LOCAL_SIZE=4", "6 10 2 4 given 5"),
        (f"{SRUN} {OPEN_MPI} PMIX_RANK=7", "7 8 3 4 mpi 9"),
        (f"{OPEN_MPI} MASTER_ADDR=given", "7 8 3 4 given 29500"),
        (f"{OPEN_MPI} MASTER_PORT=5", "7 8 3 4 mpi 5"),
        (f"{SRUN} PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", "1 2 1 2 127.0.0.1 9"),
    ],
)
def test_discovery(given, expected):
    assert found(given) == expected


@pytest.mark.parametrize(
    ("given", "text"),
    [
        (f"{SRUN} RANK=0 WORLD_SIZE=1", "srun started 5 tasks, but WORLD_SIZE is set to 1"),
        (f"{SRUN} WORLD_SIZE=8", "srun started 5 tasks, but WORLD_SIZE is set to 8"),
        (f"{SRUN} RANK=0 LOCAL_RANK=0", "but RANK is set to 0"),
        ("RANK=1", "gives its WORLD_SIZE and LOCAL_RANK"),
        ("WORLD_SIZE=2 LOCAL_RANK=0", "gives its RANK"),
        ("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1", "gives its MASTER_ADDR"),
        ("PMIX_RANK=0", "gives its WORLD_SIZE"),
        ("PMI_RANK=0 PMI_SIZE=4", "gives its LOCAL_RANK"),
        (f"{FIVE} RANK=10", "must be below WORLD_SIZE"),
        (f"{FIVE} RANK=-1", "RANK must be a whole number"),
    ],
)
def test_a_job_of_several_is_never_taken_for_a_job_of_one(given, text):
    with pytest.raises(RankError, match=text):
        found(given)


def test_node_lists():
    lists = ["localhost", "n[01-02,05],gpu7", "gpu7,n[01-02]", "r[1-2]c[08-09]", "a-b[007,9].x"]
    assert list(map(first_host, lists)) == ["localhost", "n01", "gpu7", "r1c08", "a-b007.x"]


def test_the_device():
    assert (device_index(3, 8), device_index(3, 1)) == (3, 0)
    with pytest.raises(RankError, match="shows 2 devices"):
        device_index(2, 2)


@pytest.mark.cpu_only
@pytest.mark.ranks(2, hardware="cpu")
def test_open_mpi_with_one_visible_device_for_each_rank(monkeypatch):
    import deepspeed

    from tests.support import engines

    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_RANK", os.environ["RANK"])
    for name in ("LOCAL_RANK", "LOCAL_SIZE"):
        monkeypatch.setenv(name, "")
    gpu = types.SimpleNamespace(
        device_name=lambda: "cuda", current_device=lambda: 0, device_count=lambda: 1, set_device=lambda index: None
    )
    with monkeypatch.context() as patch:
        patch.setattr(deepspeed, "get_accelerator", lambda: gpu)
        patch.setattr(deepspeed.comm, "is_initialized", lambda: False)
        zeroload.init_distributed()
    assert engines.engine("0-fp32").local_rank == 0


def places(output):
    (line,) = re.findall(r"places: (.*)", output)
    return [tuple(place) for place in json.loads(line)]


def test_a_reserved_port_is_taken_but_torchs_store_can_listen_on_it():
    port = reserve_port()
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(("127.0.0.1", port))
    assert dist.TCPStore("127.0.0.1", port, 1, is_master=True).add("key", 3) == 3


def local_ranks(*commands):
    return [local for _, local in places("".join(run_together(*commands)))]


@pytest.fixture
def bare(tmp_path):
    """An environment in which `hostname` and the compilers fail."""
    for name in ("hostname", "c++", "g++", "gcc"):
        (tmp_path / name).write_text("#!/bin/sh\nexit 1\n")
        (tmp_path / name).chmod(0o755)
    ours = {"TORCH_EXTENSIONS_DIR": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    return environment(PATH=f"{tmp_path}:{environment()['PATH']}", **ours)


@pytest.fixture
def no_mpi4py(bare, tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise ImportError('No module named mpi4py')")
    return bare | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}


@pytest.mark.slow
def test_only_the_variables_of_srun_without_mpi4py_or_a_compiler(no_mpi4py):
    step = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2 SLURM_STEP_NODELIST=localhost"
    job = reserve_port()  # Any number that tests which run side by side don't share.
    tasks = [variables(f"{step} SLURM_JOB_ID={job} SLURM_PROCID={n} SLURM_LOCALID={n}") for n in (0, 1)]
    assert local_ranks(*(([sys.executable, HELLO, "--step"], no_mpi4py | task) for task in tasks)) == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        ("python", 1),
        ("deepspeed --num_gpus 2 --master_port {port}", 2),
        ("torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}", 2),
        ("mpirun -n 2 python", 2),
        (
            f"mpirun.openmpi --allow-run-as-root --oversubscribe {ONLY_LOOPBACK} -n 2 python",
            2,
        ),
    ],
)
def test_under_each_launcher_where_hostname_fails(launcher, ranks, bare):
    assert local_ranks(([*launcher.format(port=reserve_port()).split(), HELLO], bare)) == list(range(ranks))


@pytest.mark.slow
def test_a_process_group_that_the_user_made(bare):
    shared = bare | variables(f"WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={reserve_port()}")
    command = [sys.executable, HELLO, "--own-group", "--step"]
    assert local_ranks(*((command, shared | {"RANK": rank}) for rank in "01")) == [0, 1]


@pytest.mark.slow
def test_under_mpirun_a_rank_that_fails_ends_the_job(bare):
    command = ["mpirun", "-n", "2", "python", HELLO, "--fail"]
    result = subprocess.run(command, env=bare, capture_output=True, text=True, timeout=200)
    assert result.returncode and "rank 1 fails" in result.stderr


def test_mpirun_without_mpi4py_says_what_to_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(RankError, match=r"zeroload\[mpi\].*MASTER_ADDR"):
        discover(variables(OPEN_MPI), _ask_mpi)
