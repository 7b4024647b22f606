"""The executor on real ranks, with buckets so small that every tensor takes several."""

import contextlib
import itertools
import types

import pytest
import torch
import torch.distributed as dist

from tests.support.engines import all_raise, from_all_ranks
from zeroload import CheckpointError
from zeroload.core.catalog import BytesTensor
from zeroload.core.reports import Progress
from zeroload.core.runs import Placement, Run
from zeroload.ranks.group import RankGroup
from zeroload.transfer import buckets, exchange
from zeroload.transfer.execute import Executor
from zeroload.transfer.tensors import Derived, Move, Region, Sink, Tensor

NUMEL = 401
VALUES = torch.arange(NUMEL) * 1.001


class Watched(BytesTensor):
    def __init__(self, on_read=lambda run: None, values=VALUES):
        super().__init__((NUMEL,), "float32", values.numpy().tobytes())
        self.on_read = on_read

    def read(self, offset, into):
        self.on_read(Run(offset, len(into) // 4))
        super().read(offset, into)


def stored(data, placement):
    return Tensor.of(data.shape, data, placement)


def sink_at(placement, take):
    return Tensor.of((NUMEL,), Sink("float32", take), placement)


@contextlib.contextmanager
def moving(monkeypatch, thin_bytes=0):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 800)
    monkeypatch.setattr(buckets, "THIN_BYTES", thin_bytes)
    group = RankGroup("test", None, 60)
    with group.assembled():
        executor = Executor(group, Progress("", False))
        executor.watch([VALUES])
        yield executor


def only_mine(placement, dtype=torch.float32):
    """VALUES where this rank holds them, and -1 elsewhere."""
    run, values = placement.held_by(dist.get_rank(), Run(0, NUMEL)), torch.full((NUMEL,), -1, dtype=dtype)
    values[run.offset : run.stop] = VALUES[run.offset : run.stop]
    return values


@pytest.mark.ranks(3)
@pytest.mark.parametrize("thin_bytes", [0, 100, 1000])
def test_from_every_placement_to_every_other(thin_bytes, monkeypatch):
    ranks = range(3)
    placements = [Placement.on(0), Placement.on(2), Placement.even(ranks, NUMEL), Placement(ranks, 250, 90)]
    moves, expected = [], []
    for source, target in itertools.product([*placements, Placement(ranks)], repeat=2):
        for dtype in (torch.float32, torch.bfloat16):
            found = torch.full((NUMEL,), -1, dtype=dtype)
            moves.append(
                Move("w", Tensor.in_memory(only_mine(source), source), Tensor.in_memory(found, target), Run(0, NUMEL))
            )
            expected.append((found, only_mine(target, dtype)))
    with moving(monkeypatch, thin_bytes) as executor:
        executor.move(moves)
        assert all(torch.equal(*pair) for pair in expected)


@pytest.mark.ranks(3)
def test_thin_slices_are_read_and_written_joined(monkeypatch):
    reads, writes, even = [], [], Placement.even(range(3), NUMEL)
    with moving(monkeypatch, thin_bytes=1000) as executor:
        monkeypatch.setattr(buckets, "BUCKET_BYTES", 8000)
        model = Tensor.in_memory(torch.zeros(NUMEL), even)
        executor.move([Move("w", stored(Watched(reads.append), Placement.on(1)), model, model.whole)])
        sink = sink_at(Placement.on(1), lambda run, values: writes.append((run, values.cast("f").tolist())))
        executor.move([Move("w", model, sink, model.whole)])
    assert (reads, writes) == (([model.whole], [(model.whole, VALUES.tolist())]) if dist.get_rank() == 1 else ([], []))


@pytest.mark.cpu_only
@pytest.mark.ranks(2, hardware="cpu")
def test_the_next_bucket_is_read_while_the_last_is_sent(monkeypatch):
    events = []

    def all_to_all_single(*arguments, **options):
        work = dist.all_to_all_single(*arguments, **options)
        events.append("start")
        return types.SimpleNamespace(wait=lambda: (events.append("wait"), work.wait()))

    monkeypatch.setattr(exchange, "dist", types.SimpleNamespace(all_to_all_single=all_to_all_single))
    source = stored(Watched(lambda run: events.append("read")), Placement.on(0))
    sink = sink_at(Placement.on(1), lambda run, values: events.append("write"))
    with moving(monkeypatch) as executor:
        executor.move([Move("w", source, sink, source.whole)])
    reader, writer = (" ".join(event for event, _ in itertools.groupby(seen)) for seen in from_all_ranks(events))
    assert reader == "read start read wait start read wait start wait"
    assert writer == "start wait start write wait start write wait write"


@pytest.mark.ranks(3)
@pytest.mark.parametrize("side", ["read", "write"])
def test_a_failure_while_a_bucket_travels_leaves_the_group_usable(side, monkeypatch):
    def fail(where, run, *_):
        if where == side and run.offset >= 150:
            raise CheckpointError(f"can't {side}")

    source = stored(Watched(lambda run: fail("read", run)), Placement.on(0))
    sink = sink_at(Placement.on(2), lambda run, _: fail("write", run))
    with all_raise(CheckpointError, f"can't {side}"), moving(monkeypatch) as executor:
        executor.move([Move("w", source, sink, source.whole)])
    found = torch.zeros(NUMEL)
    with moving(monkeypatch) as executor:
        executor.move(
            [Move("w", stored(Watched(), Placement.on(1)), Tensor.in_memory(found, executor.everyone), source.whole)]
        )
    assert torch.equal(found, VALUES)


@pytest.mark.ranks(2)
def test_an_overflow_in_a_cast_before_sending_is_not_lost(monkeypatch):
    values = torch.cat([VALUES[:-1], torch.tensor([1e6])])
    target = Tensor.in_memory(torch.zeros(NUMEL, dtype=torch.float16), Placement.even(range(2), NUMEL))
    with moving(monkeypatch) as executor:
        assert executor.move([Move("w", stored(Watched(values=values), Placement.on(0)), target, target.whole)]) == {
            "w"
        }


@pytest.mark.ranks(3)
def test_each_part_of_a_scattered_tensor_is_read_where_it_lies(monkeypatch):
    reads, owners = [], {Run(0, 100): 2, Run(100, 100): 1, Run(200, 201): 2}
    source = Tensor(
        (NUMEL,), "float32", [Region(Watched(reads.append), Placement.on(r), run) for run, r in owners.items()]
    )
    even, found = Placement.even(range(3), NUMEL), torch.full((NUMEL,), -1.0)
    with moving(monkeypatch) as executor:
        executor.move([Move("w", source, Tensor.in_memory(found, even), Run(0, NUMEL))])
    assert torch.equal(found, only_mine(even))
    assert sum(run.length for run in reads) == [0, 100, 301][dist.get_rank()]


@pytest.mark.ranks(3)
def test_runs_of_stored_and_derived_tensors_join_and_each_derived_one_is_computed_once(monkeypatch):
    def negated(values):
        calls.append(len(values))
        return -values

    calls, even, found = [], Placement.even(range(3), NUMEL), torch.zeros(NUMEL)
    with moving(monkeypatch) as executor:
        plain = stored(Watched(), Placement.on(1))
        derived = Tensor.of((NUMEL,), Derived("float32", negated, [plain]), executor.everyone)
        spans = [(derived, Run(300, 100)), (plain, Run(1, 200)), (derived, Run(0, 100)), (plain, Run(400, 1))]
        source = Tensor.joined((NUMEL,), "float32", spans)
        executor.move([Move("w", source, Tensor.in_memory(found, even), source.whole)])
    mine = even.held_by(dist.get_rank(), source.whole)
    expected = torch.cat([-VALUES[300:400], VALUES[1:201], -VALUES[:100], VALUES[400:]])
    assert torch.equal(found[mine.offset : mine.stop], expected[mine.offset : mine.stop]) and calls == [NUMEL]
