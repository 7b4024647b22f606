"""Stand-ins for what passes on a CPU and breaks on a cluster.

The device: every tensor is on it, except zeroload's own host buffers. A system call can't reach its memory, and its
copies happen at the last moment that a GPU's could: when someone waits for them.

The group: it takes only bytes on the device, only from the main thread, and only when all ranks are entering. A
collective reads its input only once it has been waited for, and is then queued behind the copies, since `wait()`
doesn't block the host. It has no all-to-all, for which NCCL would connect every pair of ranks.
"""

import datetime
import threading
import types
from collections import deque

import torch
import torch.distributed as dist

from zeroload.transfer import device, exchange, spreading

_THE_DEVICE = torch.device("meta", 0)
_COLLECTIVES = ("all_gather_into_tensor", "all_reduce", "broadcast")
_READY = datetime.timedelta(seconds=20)


class LateDevice:
    def __init__(self):
        self.queue = deque()
        self.done = 0

    def is_host(self, tensor):
        return hasattr(tensor.untyped_storage(), "pinned")

    def host_bytes(self, tensor):
        assert self.is_host(tensor), "a system call was given the device's memory"
        return tensor.view(-1).view(torch.uint8).numpy().data

    def host_tensor(self, memory):
        tensor = torch.frombuffer(memory, dtype=torch.uint8)
        tensor.untyped_storage().pinned = False
        return tensor

    def host_buffer(self, nbytes, pinned):
        buffer = torch.full((nbytes,), 0xA5, dtype=torch.uint8)
        buffer.untyped_storage().pinned = pinned
        return buffer

    def comm_buffer(self, nbytes, group, devices):
        buffer = torch.full((nbytes,), 0x5A, dtype=torch.uint8)
        buffer.untyped_storage().wire = True
        return buffer

    def accelerators(self, tensors):
        return [_THE_DEVICE] if any(not self.is_host(tensor) for tensor in tensors if not tensor.is_meta) else []

    def start_copy(self, target, source):
        for end in (target, source):
            assert not self.is_host(end) or end.untyped_storage().pinned, "a copy through unpinned memory would block"
        self.queue.append(lambda: target.copy_(source))

    def start_zeroing(self, target):
        self.queue.append(target.zero_)

    def start_work(self, work):
        self.queue.append(work)

    def start_upload(self, values, where):
        uploaded = torch.full((values.nbytes,), 0x5A, dtype=torch.uint8).view(values.dtype)
        self.start_copy(uploaded, values)
        return uploaded

    def start_peak(self, values, peak_of=device.start_peak):
        if self.is_host(values):
            return peak_of(values)
        peak = torch.zeros_like(peak_of(values))
        self.queue.append(lambda: peak.copy_(peak_of(values)))
        return peak

    def fence(self, devices):
        position = self.done + len(self.queue) if devices else 0

        def wait():
            while self.done < position:
                self.done += 1
                self.queue.popleft()()

        return wait

    def synchronize(self, devices):
        self.fence(devices)()


def _strict(collective, late):
    def call(*arguments, group, async_op=False, **options):
        assert threading.current_thread() is threading.main_thread(), "NCCL is not safe from a second thread"
        for tensor in filter(torch.is_tensor, arguments):
            assert tensor.dtype == torch.uint8
            assert hasattr(tensor.untyped_storage(), "wire"), "NCCL takes only tensors on the rank's device"
        dist.monitored_barrier(group, _READY)  # NCCL would abort the process.

        def wait():
            late.queue.append(lambda: collective(*arguments, group=group, **options))

        return types.SimpleNamespace(wait=wait) if async_op else wait()

    return call


def install(monkeypatch):
    late = LateDevice()
    for name in vars(LateDevice):
        if not name.startswith("_"):
            monkeypatch.setattr(device, name, getattr(late, name))
    collectives = {name: _strict(getattr(dist, name), late) for name in _COLLECTIVES}
    for module in (exchange, spreading):
        monkeypatch.setattr(module, "dist", types.SimpleNamespace(**collectives))
    return late
