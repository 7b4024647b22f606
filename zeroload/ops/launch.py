"""Starting a job the same way under every launcher.

DeepSpeed needs five variables. If one is missing it asks MPI for all of them, which under srun makes every task a job
of its own. So we find the missing ones in what the launcher set, and keep those that are there.
"""

from __future__ import annotations

import atexit
import ipaddress
import os
import re
import socket
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from zeroload.core.errors import RankError
from zeroload.ranks.group import name_ranks
from zeroload.ranks.roster import Roster

_LOOPBACK = "127.0.0.1"
_USUAL_PORT = 29500
# Below the ports that Linux gives to outgoing connections, and below the usual one.
_SLURM_PORTS = range(15000, 29000)
# Jobs with neighbouring ids share nodes, so each gets this many ports for its steps.
_PORTS_PER_JOB = 16
_MEETING_SECONDS, _POLL_SECONDS = 600, 0.1


class _Launcher(NamedTuple):
    name: str
    sign: str
    """A variable that shows that it started this process."""
    variables: tuple[str, ...]
    """Its names for `_PLACE`."""


_PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE")
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
# Innermost first: launchers nest, and the outer one's variables stay set. A batch script's lone process has no step.
_LAUNCHERS = (
    _Launcher("torchrun", "TORCHELASTIC_RUN_ID", ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")),
    _Launcher("deepspeed", "CROSS_RANK", _PLACE),
    _Launcher("mpirun", "OMPI_COMM_WORLD_RANK", _OPEN_MPI),
    _Launcher("mpirun", "MPI_LOCALRANKID", ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")),
    _Launcher("srun", "SLURM_STEP_ID", ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")),
    _Launcher("mpirun", "PMI_RANK", ("PMI_RANK", "PMI_SIZE")),
    _Launcher("mpirun", "PMIX_RANK", ("PMIX_RANK",)),
)


def init_distributed() -> None:
    """Join the job that deepspeed, torchrun, mpirun or srun started, or be a job of one, and pick this rank's device.

    Variables that are already set are kept, and so is a process group that already exists. A second call does nothing.
    """
    import deepspeed
    import torch.distributed as dist

    if deepspeed.comm.is_initialized():
        return
    accelerator = deepspeed.get_accelerator()
    on_cpu = accelerator.device_name() == "cpu"
    found = _from_group() if dist.is_initialized() else discover(os.environ, _ask_mpi)
    if on_cpu:
        from zeroload.models.deepspeed.building import skip_shared_memory_op

        skip_shared_memory_op()
    elif not (dist.is_initialized() and accelerator.current_device()):  # Else the user has picked one.
        found["LOCAL_RANK"] = str(device_index(int(found["LOCAL_RANK"]), accelerator.device_count()))
        accelerator.set_device(int(found["LOCAL_RANK"]))
    elif "LOCAL_RANK" not in os.environ:
        found["LOCAL_RANK"] = str(accelerator.current_device())
    os.environ.update(found)
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:  # `deepspeed.initialize` fails unless the two are equal.
        os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = found["LOCAL_RANK"]
    if "MASTER_ADDR" in found and (interface := _interface_for_gloo(found["MASTER_ADDR"], found)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if restarts and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and not dist.is_initialized():
        _start_apart_from_the_dead(accelerator.communication_backend_name())
    deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)


def _start_apart_from_the_dead(backend: str) -> None:
    """torchrun keeps its store over a restart. A new process group would try the old ranks' addresses, and fail."""
    import torch.distributed as dist
    from deepspeed.constants import default_pg_timeout
    from torch._C._distributed_c10d import PrefixStore
    from torch.distributed.rendezvous import rendezvous

    store, rank, size = next(rendezvous("env://", timeout=default_pg_timeout))
    roster, own = Roster(rank, size), PrefixStore(f"zeroload/starts of {size}", store)
    deadline = time.monotonic() + default_pg_timeout.total_seconds()
    while not roster.assemble(own):
        if time.monotonic() > deadline:
            raise RankError(f"{name_ranks(roster.absent(own))} did not call init_distributed(). See the log there.")
        time.sleep(_POLL_SECONDS)
    fresh = PrefixStore(f"start {roster.epoch} of {size}", store)
    dist.init_process_group(backend, store=fresh, rank=rank, world_size=size, timeout=default_pg_timeout)


def discover(environment: Mapping[str, str], ask_mpi: Callable[[int, int], tuple[str, int]]) -> dict[str, str]:
    """The variables that DeepSpeed needs. `ask_mpi(rank, size)` gives rank 0's address and a free port there."""
    environment = {name: value for name, value in environment.items() if value}
    launcher, launched = _launched(environment)
    given = {name: environment[name] for name in (*_PLACE, "MASTER_ADDR", "MASTER_PORT") if name in environment}
    tasks, size = _number(launched, "WORLD_SIZE"), _number(given, "WORLD_SIZE")
    if tasks and size and (size < tasks or (size > tasks and "RANK" not in given)):
        raise RankError(
            f"{launcher} started {tasks} tasks, but WORLD_SIZE is set to {size}. Unset WORLD_SIZE and RANK to make "
            "them one job. For a job in each task, start each with `torchrun --standalone`."
        )
    if tasks and size and size > tasks:  # Something that we don't know runs inside the launcher's tasks.
        launcher, launched = None, {}
    if given.get("RANK") == "0" != launched.get("RANK", "0"):
        raise RankError(
            f"This is task {launched['RANK']} of {launcher}, but RANK is set to 0, as `export RANK=$SLURM_PROCID` in a "
            "batch script sets it for every task. Unset RANK and LOCAL_RANK."
        )
    found = launched | given
    if not launcher and found.get("RANK", "0") == "0":
        found.setdefault("WORLD_SIZE", "1")
    rank, size = _number(found, "RANK"), _number(found, "WORLD_SIZE")
    if size == 1:
        alone = {"RANK": "0", "LOCAL_RANK": "0", "LOCAL_SIZE": "1", "MASTER_ADDR": _LOOPBACK, "MASTER_PORT": "0"}
        found, rank = alone | found, rank or 0
    if rank is None or size is None or _number(found, "LOCAL_RANK") is None:
        raise _unset(found, _PLACE[:3])
    if rank >= size:
        raise RankError(f"RANK is {rank}, and must be below WORLD_SIZE, which is {size}. Correct or unset them.")

    if "MASTER_ADDR" not in found:
        if launcher == "mpirun":
            address, port = ask_mpi(rank, size)
            found.setdefault("MASTER_PORT", str(port))
        elif launcher == "srun" and "SLURM_STEP_NODELIST" in environment:
            address = first_host(environment["SLURM_STEP_NODELIST"])
        else:
            raise _unset(found, ("MASTER_ADDR",))
        found["MASTER_ADDR"] = _LOOPBACK if _on_one_host(found) else address
    found.setdefault("MASTER_PORT", str(_slurm_port(environment) if launcher == "srun" else _USUAL_PORT))
    return found


def first_host(node_list: str) -> str:
    """The first name in a SLURM list such as `r[1-2]c[08-09],gpu7`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def device_index(local_rank: int, devices: int) -> int:
    """DeepSpeed takes LOCAL_RANK for the device's index, and SLURM can show each task just its own device."""
    if devices == 1:
        return 0
    if local_rank >= devices:
        raise RankError(
            f"This is local rank {local_rank} on {socket.gethostname()}, which shows {devices} devices. "
            "Start no more tasks on a node than it has devices."
        )
    return local_rank


def _launched(environment: Mapping[str, str]) -> tuple[str | None, dict[str, str]]:
    launcher = next((launcher for launcher in _LAUNCHERS if launcher.sign in environment), None)
    if launcher is None:
        return None, {}
    names = zip(_PLACE, launcher.variables, strict=False)
    found = {ours: environment[theirs] for ours, theirs in names if theirs in environment}
    if launcher.name == "srun":
        spans = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
        counts = [count for count, nodes in spans for _ in range(int(nodes or 1))]
        if (node := _number(environment, "SLURM_NODEID") or 0) < len(counts):
            found["LOCAL_SIZE"] = counts[node]
    return launcher.name, found


def _number(variables: Mapping[str, str], name: str) -> int | None:
    if name not in variables:
        return None
    if not variables[name].isdecimal():
        raise RankError(f"{name} must be a whole number, not {variables[name]!r}. Correct or unset it.")
    return int(variables[name])


def _unset(found: Mapping[str, str], needed: tuple[str, ...]) -> RankError:
    known = ", ".join(f"{name}={value}" for name, value in found.items())
    return RankError(
        f"This process is one of several ({known}), but nothing gives its "
        f"{' and '.join(name for name in needed if name not in found)}. "
        "Set what is missing, or start the job with deepspeed, torchrun, srun or mpirun."
    )


def _on_one_host(found: Mapping[str, str]) -> bool:
    return found.get("LOCAL_SIZE") == found["WORLD_SIZE"]


def _slurm_port(environment: Mapping[str, str]) -> int:
    job, step = (_number(environment, name) or 0 for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return _SLURM_PORTS[(job * _PORTS_PER_JOB + step) % len(_SLURM_PORTS)]


def _from_group() -> dict[str, str]:
    """The user has made the process group, so the ranks can count those on their host."""
    from zeroload.ranks.group import RankGroup

    group = RankGroup("init_distributed", None, _MEETING_SECONDS)
    with group.assembled():
        (here,) = (ranks for ranks in group.hosts() if group.rank in ranks)
    place = (group.rank, group.size, here.index(group.rank), len(here))
    return {name: os.environ.get(name) or str(value) for name, value in zip(_PLACE, place, strict=True)}


def _ask_mpi(rank: int, size: int) -> tuple[str, int]:
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        # mpi4py's wheels take the first MPI that they find, and MPICH's library aborts under Open MPI's launcher.
        places = (os.path.join(sys.prefix, "lib"), "")
        libraries = (os.path.join(place, name) for name in ("libmpi.so.40", "libmpi.so") for place in places)
        os.environ.setdefault("MPI4PY_LIBMPI", os.pathsep.join(libraries))
    way_out = "Or set MASTER_ADDR to the name of rank 0's host."
    try:
        from mpi4py import MPI, run
    except (ImportError, RuntimeError) as error:
        raise RankError(
            f"Under mpirun the ranks find each other with mpi4py: pip install 'zeroload[mpi]'. {way_out} ({error})"
        ) from error
    world = MPI.COMM_WORLD
    if world.Get_size() != size:
        raise RankError(
            f"mpirun started {size} ranks, but mpi4py sees {world.Get_size()}, so it has loaded another MPI than "
            f"mpirun's. Set MPI4PY_LIBMPI to that one's library. {way_out}"
        )
    # After an uncaught error, MPI would wait at exit for the other ranks, which are waiting for this one.
    atexit.register(lambda: run.set_abort_status(int(hasattr(sys, "last_value"))))
    incoming = rank, (socket.gethostname(), reserve_port() if rank == 0 else 0)
    return world.allreduce(incoming, op=MPI.MIN)[1]


def reserve_port() -> int:
    """A port for a server that starts later. Linux gives it to no other socket while this process lives."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # A server that also sets this can listen on it.
    holder.bind(("", 0))
    atexit.register(holder.close)
    return holder.getsockname()[1]


def _interface_for_gloo(address: str, found: Mapping[str, str]) -> str | None:
    """gloo tells its peers the address of this host's name, which Debian and Ubuntu map to loopback."""
    import psutil

    def is_loopback(host: str) -> bool:
        try:
            return ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
        except OSError:  # gloo falls back to loopback.
            return True

    if _on_one_host(found) or address in (_LOOPBACK, "localhost") or not is_loopback(socket.gethostname()):
        return None
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    interfaces = {
        one.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for one in addresses
        if name in up and one.family == socket.AF_INET and not is_loopback(one.address)
    }
    towards_rank_0 = None
    with socket.socket(type=socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.connect((address, _USUAL_PORT))  # It only looks up the route, and sends nothing.
        towards_rank_0 = interfaces.get(probe.getsockname()[0])
    return towards_rank_0 or next(iter(interfaces.values()), None)
