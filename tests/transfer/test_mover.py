"""The mover on real ranks, with buckets so small that every tensor takes several."""

import contextlib
import itertools
import types

import pytest
import torch
import torch.distributed as dist

from tests.support.engines import all_raise, from_all_ranks
from zeroload import CheckpointError
from zeroload.core.catalog import BytesTensor
from zeroload.core.progress import Progress
from zeroload.core.runs import Placement, Run
from zeroload.ranks.group import RankGroup
from zeroload.transfer import mover as mover_module
from zeroload.transfer import plan
from zeroload.transfer.ends import Memory, Stored
from zeroload.transfer.mover import Mover
from zeroload.transfer.parts import Scattered
from zeroload.transfer.plan import Move
from zeroload.transfer.sink import Sink

NUMEL = 401
VALUES = torch.arange(NUMEL) * 1.001


class Watched(BytesTensor):
    def __init__(self, on_read=lambda run: None, values=VALUES):
        super().__init__((NUMEL,), "float32", values.numpy().tobytes())
        self.on_read = on_read

    def read(self, offset, into):
        self.on_read(Run(offset, len(into) // 4))
        super().read(offset, into)


@contextlib.contextmanager
def moving(monkeypatch, thin_bytes=0):
    monkeypatch.setattr(plan, "BUCKET_BYTES", 800)
    monkeypatch.setattr(plan, "THIN_BYTES", thin_bytes)
    group = RankGroup("test", None, 60)
    with group.assembled():
        mover = Mover(group, Progress("", False))
        mover.watch([VALUES])
        yield mover


def only_mine(placement, dtype=torch.float32):
    """VALUES where this rank holds them, and -1 elsewhere."""
    run, values = placement.held_by(dist.get_rank(), Run(0, NUMEL)), torch.full((NUMEL,), -1, dtype=dtype)
    values[run.offset : run.stop] = VALUES[run.offset : run.stop]
    return values


@pytest.mark.ranks(3)
@pytest.mark.parametrize("thin_bytes", [0, 1000])
def test_from_every_placement_to_every_other(thin_bytes, monkeypatch):
    ranks = range(3)
    placements = [Placement.on(0), Placement.on(2), Placement.even(ranks, NUMEL), Placement(ranks, 250, 90)]
    moves, expected = [], []
    for source, target in itertools.product([*placements, Placement(ranks)], repeat=2):
        for dtype in (torch.float32, torch.bfloat16):
            found = torch.full((NUMEL,), -1, dtype=dtype)
            moves.append(Move("w", Memory.of(only_mine(source), source), Memory.of(found, target), Run(0, NUMEL)))
            expected.append((found, only_mine(target, dtype)))
    with moving(monkeypatch, thin_bytes) as mover:
        mover.move(moves)
        assert all(torch.equal(*pair) for pair in expected)


@pytest.mark.ranks(3)
def test_thin_slices_are_read_and_written_joined(monkeypatch):
    reads, writes, even = [], [], Placement.even(range(3), NUMEL)
    with moving(monkeypatch, thin_bytes=1000) as mover:
        monkeypatch.setattr(plan, "BUCKET_BYTES", 8000)
        model = Memory.of(torch.zeros(NUMEL), even)
        mover.move([Move("w", Stored(Watched(reads.append), Placement.on(1)), model, model.whole)])
        sink = Sink("float32", Placement.on(1), lambda run, values: writes.append((run, values.tolist())))
        mover.move([Move("w", model, sink, model.whole)])
    assert (reads, writes) == (([model.whole], [(model.whole, VALUES.tolist())]) if dist.get_rank() == 1 else ([], []))


@pytest.mark.cpu_only
@pytest.mark.ranks(2, hardware="cpu")
def test_the_next_bucket_is_read_while_the_last_is_sent(monkeypatch):
    events = []

    def all_to_all_single(*arguments, **options):
        work = dist.all_to_all_single(*arguments, **options)
        events.append("start")
        return types.SimpleNamespace(wait=lambda: (events.append("wait"), work.wait()))

    monkeypatch.setattr(mover_module, "dist", types.SimpleNamespace(all_to_all_single=all_to_all_single))
    source = Stored(Watched(lambda run: events.append("read")), Placement.on(0))
    sink = Sink("float32", Placement.on(1), lambda run, values: events.append("write"))
    with moving(monkeypatch) as mover:
        mover.move([Move("w", source, sink, source.whole)])
    reader, writer = (" ".join(event for event, _ in itertools.groupby(seen)) for seen in from_all_ranks(events))
    assert reader == "read start read wait start read wait start wait"
    assert writer == "start wait start write wait start write wait write"


@pytest.mark.ranks(3)
@pytest.mark.parametrize("side", ["read", "write"])
def test_a_failure_while_a_bucket_travels_leaves_the_group_usable(side, monkeypatch):
    def fail(where, run, *_):
        if where == side and run.offset >= 150:
            raise CheckpointError(f"can't {side}")

    source = Stored(Watched(lambda run: fail("read", run)), Placement.on(0))
    sink = Sink("float32", Placement.on(2), lambda run, _: fail("write", run))
    with all_raise(CheckpointError, f"can't {side}"), moving(monkeypatch) as mover:
        mover.move([Move("w", source, sink, source.whole)])
    found = torch.zeros(NUMEL)
    with moving(monkeypatch) as mover:
        mover.move([Move("w", Stored(Watched(), Placement.on(1)), Memory.of(found, mover.everyone), source.whole)])
    assert torch.equal(found, VALUES)


@pytest.mark.ranks(2)
def test_an_overflow_in_a_cast_before_sending_is_not_lost(monkeypatch):
    values = torch.cat([VALUES[:-1], torch.tensor([1e6])])
    target = Memory.of(torch.zeros(NUMEL, dtype=torch.float16), Placement.even(range(2), NUMEL))
    with moving(monkeypatch) as mover:
        mover.move([Move("w", Stored(Watched(values=values), Placement.on(0)), target, target.whole)])
    assert any(from_all_ranks(target.overflowed))


@pytest.mark.ranks(3)
def test_each_part_of_a_scattered_tensor_is_read_where_it_lies(monkeypatch):
    reads, config_dirs = [], {Run(0, 100): 2, Run(100, 100): 1, Run(200, 201): 2}
    parts = [(run, Stored(Watched(reads.append), Placement.on(rank))) for run, rank in config_dirs.items()]
    even, found = Placement.even(range(3), NUMEL), torch.full((NUMEL,), -1.0)
    with moving(monkeypatch) as mover:
        mover.move([Move("w", Scattered((NUMEL,), "float32", lambda: parts), Memory.of(found, even), Run(0, NUMEL))])
    assert torch.equal(found, only_mine(even))
    assert sum(run.length for run in reads) == [0, 100, 301][dist.get_rank()]
