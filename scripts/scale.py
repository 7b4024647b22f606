#!/usr/bin/env python
"""Plan the load of two real models on 8 to 4,096 ranks, in one process and with no data, and print the tables.

It fails unless each plan covers every byte exactly once.
"""

import functools
import gc
import math
import time
from collections import Counter
from operator import attrgetter
from typing import NamedTuple

from zeroload.core.runs import Placement, Run, batches
from zeroload.transfer import buckets
from zeroload.transfer.copying import READ_BYTES
from zeroload.transfer.plan import BATCH_BYTES, plan
from zeroload.transfer.tensors import Elsewhere, Move, Sink, Tensor

RANKS = (8, 64, 512, 4096)
_RANKS_PER_HOST, _SHARD_BYTES, _ITEMSIZE = 8, 5 * 10**9, 2


def dense_405b():
    """Llama 3.1's shapes."""
    width, hidden, keys, vocabulary = 16384, 53248, 1024, 128256
    attention = [(width, width), (keys, width), (keys, width), (width, width)]
    layer = [*attention, *_mlp(width, hidden), (width,), (width,)]
    return [(vocabulary, width), *layer * 126, (width,), (vocabulary, width)]


def moe_671b():
    """DeepSeek-V3's shapes, with a tensor for each expert."""
    width, heads, experts, vocabulary = 7168, 128, 256, 129280
    queries = [(1536, width), (1536,), (heads * 192, 1536)]
    keys = [(576, width), (512,), (heads * 256, 512)]
    attention = [*queries, *keys, (width, heads * 128), (width,), (width,)]
    dense = attention + _mlp(width, 18432)
    sparse = [*attention, (experts, width), (experts,), *_mlp(width, 2048) * (experts + 1)]
    return [(vocabulary, width), *dense * 3, *sparse * 58, (width,), (vocabulary, width)]


def _mlp(width, hidden):
    return [(hidden, width), (hidden, width), (width, hidden)]


class Cost(NamedTuple):
    """Of all ranks together."""

    requests: int
    bytes_read: int
    opens: int
    rounds: int = 0
    """Of collectives."""
    seconds: tuple = ()
    """That the busiest rank spends on planning: before its first read, and in all."""


class Job:
    """A bf16 checkpoint in shards of 5 GB, and a ZeRO-3 model on hosts of 8 ranks."""

    def __init__(self, shapes, size):
        self.shapes, self.ranks = shapes, range(size)
        self.sizes = [math.prod(shape) * _ITEMSIZE for shape in shapes]
        shards = list(batches(range(len(shapes)), self.sizes.__getitem__, _SHARD_BYTES))
        self.files, self.file_of = len(shards), {at: file for file, shard in enumerate(shards) for at in shard}
        self.readers = buckets.workers(
            self.ranks[first : first + _RANKS_PER_HOST] for first in self.ranks[::_RANKS_PER_HOST]
        )

    @property
    def auto(self):
        reason = buckets.why_exchange(len(self.ranks), len(self.sizes), self.sizes, partitioned=True, remote=False)
        return "exchange" if reason else "direct"

    def planned(self, places):
        """The moves, and rank 0's one round."""
        moves = []
        for at, (shape, place) in enumerate(zip(self.shapes, places, strict=True)):
            source = Tensor.of(shape, Elsewhere(shape, "bfloat16"), place)
            target = Tensor.of(shape, Sink("bfloat16", None), Placement.even(self.ranks, source.whole.length))
            moves.append(Move(at, source, target, source.whole))
        (step,), _ = plan(moves, 0, len(self.ranks))
        return moves, step

    def direct(self):
        started = time.process_time()
        moves, step = self.planned([Placement(self.ranks)] * len(self.shapes))
        assert not step.to_all and not step.to_some
        for copy in step.local:
            _reads(copy.run)
        seconds, requests = time.process_time() - started, 0
        for (placement, run), count in Counter((move.target.regions[0].placement, move.run) for move in moves).items():
            reads = [read for rank in self.ranks for read in _reads(placement.held_by(rank, run))]
            _require_tiling(reads, run)
            requests += count * len(reads)
        return Cost(requests, sum(self.sizes), self.files * len(self.ranks), seconds=(seconds, seconds))

    def exchange(self):
        started = time.process_time()
        readers = buckets.share_out(self.sizes, self.readers)
        moves, step = self.planned(map(Placement.on, readers))
        rounds, first = 0, None
        for bucket in buckets.slice_buckets(step.to_some, 0):
            for end in (buckets.sole_senders, attrgetter("receivers")):
                assert sum(part.sent_bytes for _, part, _ in buckets.held(bucket, end, 0)) <= buckets.BUCKET_BYTES
            rounds, first = rounds + 1, first or time.process_time() - started
        seconds = first, time.process_time() - started

        @functools.cache
        def require_shares(placement, run):
            _require_tiling([held for _, held in placement.holders(run)], run)

        parts = [[] for _ in moves]
        for part in step.local:
            parts[part.name].append(part.run)
        for reader in self.readers:  # Each reader's parts are those that it would cut if it were alone.
            own = [copy for copy in step.to_some if reader in copy.senders.ranks]
            for part in (part for bucket in buckets.slice_buckets(own, reader) for part in bucket.own):
                parts[part.name].append(part.run)
                require_shares(part.receivers, part.run)
        for move in moves:
            _require_tiling(parts[move.name], move.run)
        opens = len({(reader, self.file_of[at]) for at, reader in enumerate(readers)})
        return Cost(sum(map(len, parts)), sum(self.sizes), opens, rounds, seconds)

    def gather(self):
        requests = sum(-(-size // READ_BYTES) for size in self.sizes)
        rounds = len(list(batches(self.sizes, int, BATCH_BYTES)))
        return Cost(*(len(self.ranks) * each for each in (requests, sum(self.sizes), self.files)), rounds)


def _reads(run):
    return list(run.chunks(READ_BYTES // _ITEMSIZE))


def _require_tiling(runs, whole):
    ends = [whole.offset, *(run.stop for run in runs)]
    if [*(run.offset for run in runs), whole.stop] != ends:
        raise SystemExit(f"a plan doesn't cover {Run(*whole)} exactly once")


def table(shapes):
    yield "| Ranks | Method | Reads | Mean KiB | File opens | TB read | Rounds | Seconds to plan: first, all |"
    yield "|---|---|---|---|---|---|---|---|"
    for size in RANKS:
        job = Job(shapes, size)
        for method in ("direct", "exchange", "gather"):
            requests, nbytes, opens, rounds, seconds = getattr(job, method)()
            name = f"**{method}**" if method == job.auto else method
            timed = ", ".join(f"{each:.2f}" for each in seconds)
            counts = f"{requests:,} | {nbytes / requests / 1024:,.0f} | {opens:,} | {nbytes / 1e12:,.2f} | {rounds:,}"
            yield f"| {size:,} | {name} | {counts} | {timed} |"


if __name__ == "__main__":
    gc.disable()  # As a rank does while it plans.
    for model in (dense_405b, moe_671b):
        shapes = model()
        print(f"\n**{model.__doc__[:-1]}**: {sum(map(math.prod, shapes)):,} parameters in {len(shapes):,} tensors\n")
        for line in table(shapes):
            print(line, flush=True)
