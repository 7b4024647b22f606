"""One rank parses each copy of a checkpoint, and "auto" spares the storage reads that are too small."""

import os
import shutil
import time
import zipfile

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import zeroload
from tests.support import engines, internals
from tests.support.engines import all_raise, assert_holds, assert_same, from_all_ranks, on_first_rank, step, written
from tests.support.folders import save_shards
from tests.support.hosts import spread
from tests.support.models import Net, untied, weights
from tests.support.training import progress, save, start
from zeroload import CheckpointError, RankError
from zeroload.ops.sources import headers
from zeroload.ranks.group import RankGroup
from zeroload.transfer import buckets


def parsers(monkeypatch, action):
    """The ranks that parse during `action`."""
    parsed = []
    with monkeypatch.context() as patch:
        internals.before_parsing(patch, lambda: parsed.append(1))
        action()
    return [rank for rank, own in enumerate(from_all_ranks(parsed)) if own]


@pytest.mark.ranks(3, hardware="cpu")
def test_on_a_shared_disk_one_rank_parses_in_two_meetings(tmp_path, monkeypatch):
    def rendezvous(group, step, *rest, real=RankGroup.rendezvous):
        met.append(step)
        return real(group, step, *rest)

    engine, met = engines.engine("3-bf16"), []
    spread(monkeypatch, "abc")
    monkeypatch.setattr(RankGroup, "rendezvous", rendezvous)
    for seed, writer in enumerate((save_shards, torch.save)):
        path = written(tmp_path / str(seed), writer, weights(seed=seed))
        met.clear()
        assert parsers(monkeypatch, lambda path=path: zeroload.load(engine, path)) == [0]
        assert len([step for step in met if "source" in step]) == 2
        assert_holds(engine, weights(seed=seed))


@pytest.mark.ranks(3, hardware="cpu")
@pytest.mark.parametrize("writer", ["zeroload", "deepspeed"])
def test_one_rank_parses_a_run(writer, tmp_path, monkeypatch):
    engine, resumed = start("3-bf16"), start("3-bf16", seed=1)
    step(engine)
    save(engine, tmp_path, writer)
    assert parsers(monkeypatch, lambda: zeroload.resume(resumed, tmp_path)) == [0]
    step(engine), step(resumed)
    assert_same(progress(resumed), progress(engine))


@pytest.mark.ranks(3, hardware="cpu")
def test_each_copy_is_parsed_once_and_so_is_a_damaged_one(tmp_path, monkeypatch):
    def refused():
        with all_raise(CheckpointError, "truncated"):
            zeroload.load(engine, "w")

    engine = engines.engine("3-bf16")
    spread(monkeypatch, "abb", tmp_path)
    if dist.get_rank() < 2:
        save_file(untied(weights()), "w")
    dist.barrier()
    assert parsers(monkeypatch, lambda: zeroload.load(engine, "w")) == [0, 1]
    assert parsers(monkeypatch, lambda: zeroload.load(engine, "w" if dist.get_rank() else None)) == [1]
    assert_holds(engine, weights())
    os.truncate("w", 1500)
    dist.barrier()
    assert parsers(monkeypatch, refused) == [0, 1]


@pytest.mark.ranks(2, hardware="cpu")
def test_a_host_with_the_same_index_and_another_shard_or_none_is_found_out_first(tmp_path, monkeypatch):
    """As with hosts that were cloned from one image. Here the second host's shard lies elsewhere."""

    def redirected(real):
        return lambda path, *a, **k: real(other / "part1.safetensors" if str(path) == str(shard) else path, *a, **k)

    engine, shard = engines.engine("3-bf16"), tmp_path / "w" / "part1.safetensors"
    written(tmp_path / "w", save_shards, weights())
    other, before = written(tmp_path / "other", save_shards, weights(seed=2)), engines.snapshot(engine)
    if spread(monkeypatch, "ab") == "b":
        for name in ("open", "stat", "lstat"):
            monkeypatch.setattr(os, name, redirected(getattr(os, name)))
    with all_raise(RankError, "different weights"):
        zeroload.load(engine, tmp_path / "w")
    with on_first_rank() as first:
        if first:
            shutil.rmtree(other)
    with all_raise(CheckpointError, "On rank 1: .*missing: part1"):
        zeroload.load(engine, tmp_path / "w")
    assert_same(engines.snapshot(engine), before)


@pytest.mark.ranks(2, hardware="cpu")
def test_ranks_that_name_different_parts_of_one_file_are_not_given_the_first(tmp_path):
    path = written(tmp_path / "two", torch.save, {"model": weights(), "ema": weights(seed=9)})
    with all_raise(RankError, "different weights"):
        zeroload.load(Net(), path, key=["model", "ema"][dist.get_rank()])


@pytest.mark.ranks(2, hardware="cpu")
def test_a_description_that_cannot_be_sent_leaves_each_rank_to_parse(tmp_path, monkeypatch):
    def deflated(state, path):
        torch.save(state | {"pad": torch.zeros(999)}, tmp_path / "plain")
        with zipfile.ZipFile(tmp_path / "plain") as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))

    def start_reading(catalog):
        catalog.tensors["pad"].read(0, memoryview(bytearray(4)))  # This leaves a decompressor's state.

    engine, path = engines.engine("3-bf16"), written(tmp_path / "w.bin", deflated, weights())
    internals.after_parsing(monkeypatch, start_reading)
    assert parsers(monkeypatch, lambda: zeroload.load(engine, path, exclude="pad")) == [0, 1]
    assert_holds(engine, weights())


@pytest.mark.slow
@pytest.mark.ranks(2, hardware="cpu")
def test_slow_parsing_outlasts_the_timeout_and_stalled_parsing_does_not(tmp_path, monkeypatch):
    def take_time():
        for pause in pauses:
            time.sleep(pause)

    path, pauses = written(tmp_path / "w", torch.save, weights()), [0.1] * 30
    internals.before_parsing(monkeypatch, take_time)
    assert zeroload.load(Net(), path, timeout=2).seconds > 2
    pauses = [5]
    dist.barrier()
    with all_raise(RankError, "rank 0 made no progress"):
        zeroload.load(Net(), path, timeout=1)


def test_small_jobs_check_every_file_and_large_ones_share_them_out():
    assert headers.checked_by(range(192), 63, 64) == list(range(192))
    shares = [headers.checked_by(range(4097), rank, 4096) for rank in range(4096)]
    assert {share[0] for share in shares} == {0} and max(map(len, shares)) == 5
    assert set().union(*shares) == set(range(4097))


@pytest.mark.ranks(3)
def test_auto_turns_to_an_exchange_for_small_slices_and_says_why(tmp_path, monkeypatch):
    engine, replicated = engines.engine("3-bf16"), engines.engine("2-bf16")
    path = written(tmp_path / "w", save_shards, weights())
    internals.shrink(monkeypatch, disk_ranks=3, disk_requests=30)
    report = zeroload.load(engine, path)
    assert (report.method, report.reason[:32]) == ("exchange", "the ranks would make 36 reads of")
    assert from_all_ranks(report.bytes_read > 0) == [True, True, False]
    assert_holds(engine, weights())
    engine.save_checkpoint(tmp_path / "run")
    for model, source in ((replicated, path), (engine, weights()), (engine, tmp_path / "run")):
        assert zeroload.load(model, source).method == "direct"
    assert zeroload.load(engine, path, method="direct").method == "direct"


@pytest.mark.parametrize(
    ("ranks", "tensors", "each", "partitioned", "remote", "exchanged"),
    [
        (2, 100_000, 100, True, False, False),
        (4096, 12, 100, True, False, False),
        (64, 2000, 64 << 18, True, False, False),
        (64, 2000, 63 << 18, True, False, True),
        (4096, 2000, 100, False, False, False),
        (1, 100_000, 100, False, True, False),
        (2, 12, 100, True, True, False),
        (8, 300, 50 << 20, True, True, False),
        (512, 300, 50 << 20, True, True, True),
        (2, 300, 50 << 20, False, True, True),
    ],
)
def test_the_rule(ranks, tensors, each, partitioned, remote, exchanged):
    reason = buckets.why_exchange(ranks, tensors, [each] * tensors, partitioned=partitioned, remote=remote)
    assert bool(reason) == exchanged
