"""All the code that depends on where a tensor lives. On a CPU the same calls run, and find nothing to wait for."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist

CPU = torch.device("cpu")
# Each holds a chunk of the device's memory until it has been cast.
_UPLOADS_AHEAD = 3


def is_host(tensor: torch.Tensor) -> bool:
    """Whether a system call can read and write the tensor's memory."""
    return tensor.is_cpu


def host_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous host tensor."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def host_buffer(nbytes: int, pinned: bool) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=CPU, pin_memory=pinned)


def wire_buffer(nbytes: int, group: dist.ProcessGroup | None, devices: Iterable[torch.device]) -> torch.Tensor:
    """Memory that the group's collectives accept: NCCL takes only the rank's own device."""
    device = CPU
    if str(dist.get_backend(group)) not in ("gloo", "cpu:gloo") and torch.accelerator.is_available():
        # The model's device comes first, since the current one is per thread and a new thread starts on 0.
        current = torch.device(str(torch.accelerator.current_accelerator()), torch.accelerator.current_device_index())
        device = next(iter(devices), current)
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def accelerators(tensors: Iterable[torch.Tensor]) -> list[torch.device]:
    return [device for device in dict.fromkeys(tensor.device for tensor in tensors) if device.type != "cpu"]


def start_copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy, with a cast if the types differ. It is complete only after a later `fence` has been waited for."""
    target.copy_(source, non_blocking=True)


def start_zeroing(target: torch.Tensor) -> None:
    """In order with the copies."""
    target.zero_()


def start_upload(values: torch.Tensor, where: torch.device) -> torch.Tensor:
    """Host values on a device. They travel on a side stream, while the device casts those that came before."""
    if where == CPU:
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
    return torch.get_device_module(where).Stream(where), deque()


def start_peak(values: torch.Tensor) -> torch.Tensor:
    """The largest finite magnitude, as one element where the values are. The host doesn't wait for it."""
    values = values.float() if values.element_size() == 1 else values  # float8 has no reductions.
    return values.nan_to_num(0.0, 0.0, 0.0).abs_().amax().view(1)


def fence(devices: Iterable[torch.device]) -> Callable[[], None]:
    """A function that waits for the copies and collectives that were started before this call."""
    events = [torch.accelerator.current_stream(device).record_event() for device in devices]

    def wait() -> None:
        for event in events:
            event.synchronize()

    return wait


def synchronize(devices: Iterable[torch.device]) -> None:
    """Wait for every stream: DeepSpeed leaves copies pending on its own."""
    for device in devices:
        torch.accelerator.synchronize(device)
