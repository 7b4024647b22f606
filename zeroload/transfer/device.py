"""All the code that depends on where a tensor lives. On a CPU the same calls run, and find nothing to wait for."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from zeroload.core import dtypes
from zeroload.core.errors import UnsupportedError

if TYPE_CHECKING:
    import torch
    import torch.distributed as dist

# Each holds a chunk of the device's memory until it has been cast.
_UPLOADS_AHEAD = 3
# From here on a host buffer has pages of its own. The allocator would keep several times what a stream has in use.
_MAPPED_BYTES = 1 << 20


class _Memory(ctypes.Array[ctypes.c_char]):
    """The bytes from an address on. It spans the address space, since a type for each length is slow to make."""

    _type_, _length_ = ctypes.c_char, 1 << 47
    owner: torch.UntypedStorage


def is_host(tensor: torch.Tensor) -> bool:
    """Whether a system call can read and write the tensor's memory."""
    return tensor.is_cpu


def current(kind: str) -> torch.device:
    """This rank's device of a type such as "cuda"."""
    import torch

    return torch.device(kind) if kind == "cpu" else torch.device(kind, torch.get_device_module(kind).current_device())


def are_together(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.device == other.device and is_host(one) == is_host(other)


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether its storage has shrunk under it, as offloading does by `resize_(0)`."""
    least = tensor.numel() if tensor.is_contiguous() else 1
    return least > 0 and tensor.untyped_storage().nbytes() < (tensor.storage_offset() + least) * tensor.itemsize


def host_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous host tensor. Not by `numpy()`, after which the tensor could never be resized."""
    if is_freed(tensor):
        raise UnsupportedError("A tensor's storage has been freed. Undo the offloading that did so, and call again.")
    memory = _Memory.from_address(tensor.data_ptr())
    memory.owner = tensor.untyped_storage()
    return memoryview(memory).cast("B")[: tensor.nbytes]


def same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Of two contiguous tensors in host memory. `torch.equal` takes ten times as long."""
    addresses = ctypes.c_void_p(one.data_ptr()), ctypes.c_void_p(other.data_ptr())
    return one.nbytes == other.nbytes and not _libc().memcmp(*addresses, ctypes.c_size_t(one.nbytes))


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def host_tensor(memory: memoryview) -> torch.Tensor:
    import torch

    return torch.frombuffer(memory, dtype=torch.uint8)


def host_buffer(nbytes: int, pinned: bool) -> torch.Tensor:
    import torch

    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=pinned)


def host_values(length: int, dtype: torch.dtype) -> torch.Tensor:
    return host_buffer(length * dtype.itemsize, pinned=False).view(dtype)


def comm_buffer(nbytes: int, group: dist.ProcessGroup | None, devices: Iterable[torch.device]) -> torch.Tensor:
    """Memory that the group's collectives accept: NCCL takes only the rank's own device."""
    import torch
    import torch.distributed as dist

    where = torch.device("cpu") if group is not None else next(iter(devices), torch.device("cpu"))
    if (
        group is not None
        and str(dist.get_backend(group)) not in ("gloo", "cpu:gloo")
        and torch.accelerator.is_available()
    ):
        # The model's device comes first, since the current one is per thread and a new thread starts on 0.
        current = torch.device(str(torch.accelerator.current_accelerator()), torch.accelerator.current_device_index())
        where = next(iter(devices), current)
    if where.type == "cpu" and nbytes >= _MAPPED_BYTES:
        memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=torch.uint8)
    return torch.empty(nbytes, dtype=torch.uint8, device=where)


def accelerators(tensors: Iterable[torch.Tensor]) -> list[torch.device]:
    return list(dict.fromkeys([tensor.device for tensor in tensors if not tensor.is_cpu]))


def start_copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy, with a cast if the types differ. It is complete only after a later `fence` has been waited for."""
    target.copy_(source, non_blocking=True)


def start_zeroing(target: torch.Tensor) -> None:
    """In order with the copies."""
    target.zero_()


def start_work(work: Callable[[], object]) -> None:
    """Arithmetic on a device's tensors, in order with the copies. It must not make the host wait."""
    work()


def start_upload(values: torch.Tensor, where: torch.device) -> torch.Tensor:
    """Host values on a device. They travel on a side stream, while the device casts those that came before."""
    import torch

    if where.type == "cpu":
        return values
    (side, ahead), main = _uploading(where), torch.accelerator.current_stream(where)
    ahead.append(main.record_event())
    if len(ahead) > _UPLOADS_AHEAD:
        ahead.popleft().synchronize()
    with torch.get_device_module(where).stream(side):
        uploaded = values.to(where, non_blocking=True)
    main.wait_stream(side)
    uploaded.record_stream(main)  # Or the next upload could reuse its memory while it is being cast.
    return uploaded


@functools.cache
def _uploading(where: torch.device) -> tuple[torch.Stream, deque[torch.Event]]:
    import torch

    return torch.get_device_module(where).Stream(where), deque()


def start_peak(values: torch.Tensor) -> torch.Tensor:
    """The largest finite magnitude, as one element where the values are. The host doesn't wait for it."""
    return dtypes.peak(values)


def fence(devices: Iterable[torch.device]) -> Callable[[], None]:
    """A function that waits for the copies and collectives that were started before this call."""
    events = [_record_event(device) for device in devices]

    def wait() -> None:
        for event in events:
            event.synchronize()

    return wait


def _record_event(where: torch.device) -> torch.Event:
    import torch

    return torch.accelerator.current_stream(where).record_event()


def synchronize(devices: Iterable[torch.device]) -> None:
    """Wait for every stream: DeepSpeed leaves copies pending on its own."""
    import torch

    for device in devices:
        torch.accelerator.synchronize(device)
