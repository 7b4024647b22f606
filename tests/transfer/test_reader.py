"""Reads that run ahead: how many are in flight, how they are merged, and how they end."""

import random
import threading
import time

import pytest
import torch
import torch.distributed as dist

from tests.support.engines import all_raise
from tests.transfer.test_execute import NUMEL, VALUES, moving, only_mine
from zeroload import CheckpointError
from zeroload.core.runs import Placement, Run
from zeroload.formats.views import Storage, View
from zeroload.transfer import buckets, copying, pool, reader
from zeroload.transfer.buffers import Buffer, Piece
from zeroload.transfer.tensors import Move, Tensor

DATA = VALUES.numpy().tobytes()


class Bytes:
    """VALUES as a file. It calls `on_read` in the thread that reads."""

    def __init__(self, on_read, is_remote=False):
        self.on_read, self.is_remote = on_read, is_remote

    def read_into(self, position, into):
        self.on_read(position, len(into))
        into[:] = DATA[position : position + len(into)]

    def source(self, placement, start=0, numel=NUMEL):
        return Tensor.of((numel,), View(Storage(self, 4 * start, 4 * numel), (numel,), "float32"), placement)


def shrink_chunks(monkeypatch):
    monkeypatch.setattr(pool, "CHUNK_BYTES", 32)
    monkeypatch.setattr(copying, "READ_BYTES", 32)
    monkeypatch.setattr(reader, "_has_spare_cores", lambda ranks: True)


@pytest.mark.ranks(2, hardware="cpu")
def test_a_rank_without_spare_cores_reads_by_itself_until_a_read_waits(monkeypatch):
    shrink_chunks(monkeypatch)
    monkeypatch.setattr(reader, "_has_spare_cores", lambda ranks: False)
    monkeypatch.setattr(reader, "_waits", lambda: len(waited))
    waited, by_itself, found = [], [], torch.zeros(NUMEL)

    def on_read(position, length):
        if threading.current_thread() is threading.main_thread():
            by_itself.append(position)
        if position == 64:
            waited.append(position)

    with moving(monkeypatch) as executor:
        source = Bytes(on_read).source(executor.everyone)
        executor.move([Move("w", source, Tensor.in_memory(found, executor.everyone), source.whole)])
    assert by_itself == [0, 32, 64] and torch.equal(found, VALUES)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("path", ["in place", "cast", "masters", "slices", "thin slices", "to all"])
def test_many_reads_are_in_flight_on_every_path(path, hardware, monkeypatch):
    shrink_chunks(monkeypatch)
    expected = 16 if hardware == "cpu" and path in ("in place", "masters") else 8  # Fewer, if they take memory.
    together, lock, counts = threading.Event(), threading.Lock(), {"now": 0, "most": 0}

    def on_read(position, length):
        with lock:
            counts["now"] += 1
            counts["most"] = max(counts.values())
            if counts["now"] == expected:
                together.set()
        assert together.wait(20), f"only {counts['most']} reads were in flight"
        with lock:
            counts["now"] -= 1

    is_sent = path in ("slices", "thin slices", "to all")
    where = Placement(range(2)) if path == "to all" else Placement.even(range(2), NUMEL)
    types = {"cast": [torch.bfloat16], "masters": [torch.float32, torch.float64]}.get(path, [torch.float32])
    pieces = [Piece(where, Run(0, NUMEL), torch.full((NUMEL,), -1, dtype=dtype)) for dtype in types]
    source = Bytes(on_read).source(Placement.on(0) if is_sent else Placement(range(2)))
    with moving(monkeypatch, thin_bytes=1000 * (path == "thin slices")) as executor:
        monkeypatch.setattr(buckets, "BUCKET_BYTES", 260)  # So that the reads span several.
        monkeypatch.setattr(pool, "CHUNK_BYTES", 64 if is_sent else 32)
        executor.move([Move("w", source, Tensor.of((NUMEL,), Buffer(pieces), where), source.whole)])
    assert all(torch.equal(piece.memory, only_mine(where, piece.memory.dtype)) for piece in pieces)
    assert counts["most"] == 0 if is_sent and dist.get_rank() else expected <= counts["most"] <= 16


@pytest.mark.ranks(2)
def test_neighbours_in_an_object_are_one_request_and_gaps_are_not_fetched(monkeypatch):
    requests, runs = [], [Run(0, 7), Run(7, 1), Run(8, 92), Run(101, 50), Run(151, 3)]
    file, found = Bytes(lambda *request: requests.append(request), is_remote=True), []
    with moving(monkeypatch) as executor:
        moves = []
        for index, run in enumerate(runs):
            source = file.source(executor.everyone, *run)
            found.append(torch.zeros(run.length, dtype=[torch.float32, torch.float64][index % 2]))
            moves.append(Move("w", source, Tensor.in_memory(found[-1], executor.everyone), source.whole))
        executor.move(moves)
    assert sorted(requests) == [(0, 400), (404, 212)]
    assert all(torch.equal(one.float(), VALUES[run.offset : run.stop]) for one, run in zip(found, runs, strict=True))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("seed", range(5))
def test_small_reads_of_a_disk_are_merged_in_any_order_and_where_they_overlap(seed, monkeypatch):
    monkeypatch.setattr(reader, "_SMALL_BYTES", 4 * 20)
    monkeypatch.setattr(reader, "_GAP_BYTES", 4 * 5)
    draw, requests = random.Random(seed), []
    runs = [Run(draw.randrange(NUMEL - 25), draw.randint(1, 25)) for _ in range(60)]
    found = [torch.zeros(run.length, dtype=draw.choice([torch.float32, torch.float64])) for run in runs]
    file = Bytes(lambda *request: requests.append(request))
    with moving(monkeypatch) as executor:
        ends = [
            (file.source(executor.everyone, *run), Tensor.in_memory(one, executor.everyone))
            for run, one in zip(runs, found, strict=True)
        ]
        executor.move([Move("w", source, target, source.whole) for source, target in ends])
    assert len(requests) < len(runs)
    assert all(torch.equal(one.float(), VALUES[run.offset : run.stop]) for one, run in zip(found, runs, strict=True))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("readers", [range(2), range(1)])
def test_a_failed_read_is_raised_on_all_ranks_once_no_other_is_running(readers, monkeypatch):
    shrink_chunks(monkeypatch)
    running, another_started = set(), threading.Event()

    def on_read(position, length):
        if position == 0:
            assert another_started.wait(20)
            raise CheckpointError("the disk broke")
        running.add(position)
        another_started.set()
        time.sleep(0.05)
        running.remove(position)

    source, even = Bytes(on_read).source(Placement(readers)), Placement.even(range(2), NUMEL)
    with all_raise(CheckpointError, "the disk broke"), moving(monkeypatch) as executor:
        try:
            executor.move([Move("w", source, Tensor.in_memory(torch.zeros(NUMEL), even), source.whole)])
        finally:
            left = {*running, *(thread for thread in threading.enumerate() if "zeroload-read" in thread.name)}
    assert not left
