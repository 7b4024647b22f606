"""The host memory that a call reuses: between storage and a device, and around a cast.

It is lent in slots of one chunk. A slot that comes back is fenced, and is lent again only once the device's copies
from and to it are done. Meanwhile others fill, so those copies overlap with I/O. Slots are made as they are needed.
"""

from __future__ import annotations

import mmap
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from zeroload.core.runs import aligned
from zeroload.transfer import device

if TYPE_CHECKING:
    import torch

# Large enough that a system call or a copy runs at full speed, small enough to stay in cache for a cast.
CHUNK_BYTES = 4 << 20
# On a device, so many slots that came back are left alone: one is being copied, and one is to spare.
_RESTING = 2


class Slot:
    def __init__(self, pinned: bool) -> None:
        self._tensor = device.host_buffer(CHUNK_BYTES, pinned=True) if pinned else None
        self.bytes = _new_pages() if self._tensor is None else device.host_bytes(self._tensor)
        self.pending: list[Callable[[], None]] = []
        """What must be done, in order, before it is lent again."""

    def values(self, start: int, length: int, dtype: torch.dtype) -> torch.Tensor:
        if self._tensor is None:
            self._tensor = device.host_tensor(self.bytes)
        return self._tensor[start : start + length * dtype.itemsize].view(dtype)


class Pool:
    def __init__(self) -> None:
        self.devices: list[torch.device] = []
        """Those that copies may be pending on."""
        self._returned: deque[Slot] = deque()
        self._open: Slot | None = None
        self._open_bytes = 0
        self._for_casts: Slot | None = None

    def watch(self, tensors: Iterable[torch.Tensor]) -> list[torch.device]:
        """Fence these tensors' devices too from now on, and list them."""
        devices = device.accelerators(tensors)
        self.devices += [new for new in devices if new not in self.devices]
        return devices

    def lend(self) -> Slot:
        if len(self._returned) <= (_RESTING if self.devices else 0):
            return Slot(pinned=bool(self.devices))
        return _finished(self._returned.popleft())

    def give_back(self, slot: Slot) -> None:
        """Once every copy from it or to it has been started."""
        slot.pending.insert(0, device.fence(self.devices))
        self._returned.append(slot)

    def take(self, length: int, dtype: torch.dtype) -> torch.Tensor:
        """Memory for at most a chunk, beside the last. Start every copy from it or to it before taking more."""
        nbytes = length * dtype.itemsize
        if self._open and self._open_bytes + nbytes > CHUNK_BYTES:
            self._close()
        self._open = self._open or self.lend()
        start, self._open_bytes = self._open_bytes, self._open_bytes + aligned(nbytes)
        return self._open.values(start, length, dtype)

    def on_host(self, values: torch.Tensor, use: Callable[[torch.Tensor], None]) -> None:
        """Call `use` with the values in host memory: now if they are there, else by the next `drain`."""
        if device.is_host(values):
            return use(values)
        copy = self.take(values.numel(), values.dtype)
        device.start_copy(copy, values)
        assert self._open
        self._open.pending.append(lambda: use(copy))

    def cast(self, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Host values in another type, valid until the next cast."""
        if values.dtype == dtype:
            return values
        self._for_casts = self._for_casts or Slot(pinned=False)
        return self._for_casts.values(0, values.numel(), dtype).copy_(values)

    def drain(self) -> None:
        """Complete every copy that was started."""
        self._close()
        device.fence(self.devices)()
        for slot in self._returned:
            _finished(slot)

    def _close(self) -> None:
        if self._open:
            self.give_back(self._open)
        self._open, self._open_bytes = None, 0


def _finished(slot: Slot) -> Slot:
    pending, slot.pending = slot.pending, []
    for action in pending:
        action()
    return slot


def _new_pages() -> memoryview:
    return memoryview(mmap.mmap(-1, CHUNK_BYTES, flags=mmap.MAP_PRIVATE))
