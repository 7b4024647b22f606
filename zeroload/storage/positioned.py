"""The system calls that read and write a descriptor by position.

A large read that no other process will repeat gains nothing from the page cache. If it is not there already, and lies
on a block device, it goes past the cache (`O_DIRECT`) through a huge page, which the disk fills in one request.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import sys
import threading
from collections.abc import Callable

_HUGE_PAGE_BYTES = 2 << 20
# What `O_DIRECT` needs of positions and lengths, on nearly every disk. Any other is read through the cache.
_BLOCK_BYTES = 4096
# Smaller reads gain from the kernel's read-ahead.
_LARGE_BYTES = 256 << 10
_SYNC_FILE_RANGE_WRITE = 2


class _Intent(threading.local):
    once = False
    """Whether no other process wants the bytes that this thread now reads."""
    buffer: memoryview | None = None


intent = _Intent()


def read_at(descriptor: int, position: int, into: memoryview) -> bool:
    """Fill `into`, however little each call gives. False if the file ends first."""
    done = 0
    if len(into) >= _LARGE_BYTES and intent.once and sys.platform == "linux":
        with contextlib.suppress(OSError):  # If it matters, the plain read meets it too.
            done = _read_once(descriptor, position, into)
    while done < len(into):
        count = os.preadv(descriptor, [into[done:]], position + done)
        if not count:
            return False
        done += count
    return True


def write_at(descriptor: int, position: int, data: bytes | memoryview) -> None:
    """Write all of `data`, however little each call takes."""
    rest = memoryview(data)
    while rest:
        count = os.pwrite(descriptor, rest, position)
        if not count:
            raise OSError(errno.EIO, "the disk took no more bytes")
        position += count
        rest = rest[count:]


def start_write_back(descriptor: int, position: int, nbytes: int) -> None:
    """Only a hint, which Linux takes without waiting: whatever goes wrong in it, fsync reports."""
    if function := _sync_file_range():
        function(descriptor, position, nbytes, _SYNC_FILE_RANGE_WRITE)


def drop_from_cache(descriptor: int, position: int, nbytes: int) -> None:
    """The pages that a local disk has taken. Only a hint too: pages that are still to be written stay."""
    with contextlib.suppress(OSError):
        if _is_block_device(os.fstat(descriptor).st_dev):
            os.posix_fadvise(descriptor, position, nbytes, os.POSIX_FADV_DONTNEED)


@functools.cache
def _sync_file_range() -> Callable[[int, int, int, int], int] | None:
    function = getattr(ctypes.CDLL(None), "sync_file_range", None)
    if function is not None:
        function.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    return function


def _huge_pages(nbytes: int) -> memoryview:
    """New memory that starts at a huge page, and is made of them if the kernel has any."""
    memory = mmap.mmap(-1, nbytes + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_DONTFORK)  # A fork in the middle of a direct read could lose it.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)[-ctypes.addressof(ctypes.c_char.from_buffer(memory)) % _HUGE_PAGE_BYTES :][:nbytes]


def _read_once(descriptor: int, position: int, into: memoryview) -> int:
    """How many of the first bytes it has read."""
    if _is_cached(descriptor, position + len(into) // 2):
        return 0
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # What follows a rank's run is another rank's.
    if not _is_block_device(os.fstat(descriptor).st_dev):
        return 0
    import numpy  # Unlike a memoryview, it lets other threads run while it copies.

    buffer = intent.buffer = intent.buffer or _huge_pages(_HUGE_PAGE_BYTES)
    direct, done = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_DIRECT), 0
    try:
        while done < len(into):
            skip = (position + done) % _BLOCK_BYTES
            wanted = skip + len(into) - done
            count = os.preadv(direct, [buffer[: wanted + -wanted % _BLOCK_BYTES]], position + done - skip)
            if not (part := buffer[skip : min(count, wanted)]):
                break
            numpy.copyto(numpy.frombuffer(into, "u1", len(part), done), numpy.frombuffer(part, "u1"))
            done += len(part)
    finally:
        os.close(direct)
    return done


@functools.cache
def _is_block_device(number: int) -> bool:
    """A major number is no sign of one: Lustre makes its device's number from a hash."""
    return os.path.exists(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}")


def _is_cached(descriptor: int, position: int) -> bool:
    """Whether one page is. Of a file that this user neither owns nor may write, the kernel always says so."""
    libc, resident = _libc(), ctypes.c_ubyte(0)
    address = libc.mmap(None, 1, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, position - position % mmap.PAGESIZE)
    if address != ctypes.c_void_p(-1).value:
        libc.mincore(address, 1, resident)
        libc.munmap(address, 1)
    return bool(resident.value & 1)


@functools.cache
def _libc() -> ctypes.PyDLL:
    """These calls are too short to be worth letting go of the GIL."""
    libc, address, size, number = ctypes.PyDLL(None), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes, libc.mmap.restype = (address, size, number, number, number, ctypes.c_int64), address
    libc.mincore.argtypes = (address, size, ctypes.POINTER(ctypes.c_ubyte))
    libc.munmap.argtypes = (address, size)
    return libc
