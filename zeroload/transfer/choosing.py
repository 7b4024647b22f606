"""When `"auto"` has a few ranks read for all, although every rank could read for itself. A pure function."""

from __future__ import annotations

from collections.abc import Iterable

from zeroload.core.reports import format_bytes
from zeroload.transfer import plan

# Fewer ranks or requests than this are no load for a parallel filesystem, and an exchange has costs of its own.
_DISK_RANKS, _DISK_REQUESTS = 64, 100_000
# A store's requests each take tens of milliseconds, and are charged for.
_STORE_RANKS, _STORE_REQUESTS = 2, 1_000


def why_exchange(
    ranks: int, tensors: int, sizes: Iterable[int], *, partitioned: bool, remote: bool, saved_in_slices: bool = False
) -> str | None:
    """`sizes` are the tensors' bytes. A checkpoint that was `saved_in_slices` has no larger runs to read."""
    if remote and ranks > 1 and not partitioned:
        return "each rank would fetch all of it from the store"
    least_ranks, least_requests = (_STORE_RANKS, _STORE_REQUESTS) if remote else (_DISK_RANKS, _DISK_REQUESTS)
    requests = ranks * tensors
    if saved_in_slices or not partitioned or ranks < least_ranks or requests < least_requests:
        return None
    mean = sum(sizes) // requests
    if mean >= plan.THIN_BYTES:
        return None
    return f"the ranks would make {requests:,} reads of {format_bytes(mean)} on average"
