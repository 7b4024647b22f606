"""What NFS and Lustre do, injected under real ranks; and saves that meet loads or other saves."""

import datetime
import errno
import fcntl
import itertools
import os
import time

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import zeroload
from tests.support import engines, internals
from tests.support.engines import all_raise, assert_holds, assert_same, from_all_ranks, on_first_rank
from tests.support.folders import in_shards
from tests.support.hosts import spread
from tests.support.models import untied, weights
from zeroload import CheckpointError


def failure(code):
    return OSError(code, os.strerror(code))


def saved(folder, seed=1):
    with on_first_rank() as first:
        if first:
            zeroload.convert(untied(weights(seed=seed)), folder, max_shard_size=300)
    return folder


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_short_reads_and_writes_and_no_locks(hosts, tmp_path, monkeypatch):
    def unsupported(*_):
        raise failure(errno.ENOSYS)

    engine, source = engines.engine(), saved(tmp_path / "in")
    spread(monkeypatch, hosts)
    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", lambda fd, into, at, real=os.preadv: real(fd, [into[0][:7]], at))
        patch.setattr(os, "pwrite", lambda fd, data, at, real=os.pwrite: real(fd, data[:5], at))
        for module, name in ((fcntl, "flock"), (fcntl, "lockf"), (os, "posix_fallocate"), (os, "link")):
            patch.setattr(module, name, unsupported)
        zeroload.load(engine, source, method="exchange" if hosts == "ab" else "direct")
        for _ in range(2):
            zeroload.save(engine, tmp_path / "out", format="torch", dtype=torch.float32, max_shard_size=300)
    assert_holds(engine, weights())
    assert torch.equal(in_shards(tmp_path / "out")["body.0.weight"], weights()["body.0.weight"])


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("call", ["open", "lstat", "preadv", "listdir"])
def test_a_stale_handle_is_retried(call, tmp_path, monkeypatch):
    def stale_every_other_time(*arguments, **options):
        if next(calls) % 2 == 0:
            raise failure(errno.ESTALE)
        return real(*arguments, **options)

    real, calls = getattr(os, call), itertools.count()
    engine, source = engines.engine(), saved(tmp_path)
    with monkeypatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr(os, call, stale_every_other_time)
        assert zeroload.load(engine, source).method == "direct"
    assert_holds(engine, weights())


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("hidden", ["run", "run/out/model-00002-of-0000"])
def test_a_cached_absent_is_looked_past(hidden, tmp_path, monkeypatch):
    """As on NFS, a name that was once absent stays so until its folder is opened."""
    hidden, cached = str(tmp_path / hidden), [dist.get_rank() == 1]

    def lookup(real, opens_folder):
        def call(path, *arguments, **options):
            if cached[0] and str(path).startswith(hidden):
                raise failure(errno.ENOENT)
            cached[0] &= not (opens_folder and str(path) == os.path.dirname(hidden))
            return real(path, *arguments, **options)

        return call

    engine, source = engines.engine(), saved(tmp_path / "run/out")
    with monkeypatch.context() as patch:
        for name in ("stat", "lstat", "open", "listdir", "scandir"):
            patch.setattr(os, name, lookup(getattr(os, name), name in ("listdir", "scandir")))
        zeroload.load(engine, source / "model.safetensors.index.json", method="direct")
    assert_holds(engine, weights())


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("hosts", ["aa", "ab"])
@pytest.mark.parametrize(("call", "code"), [("close", errno.EDQUOT), ("fsync", errno.EDQUOT), ("pwrite", errno.ESTALE)])
def test_an_error_that_comes_late_on_another_writer_publishes_nothing(call, code, hosts, tmp_path, monkeypatch):
    def late(descriptor, *arguments):
        is_draft = ".zeroload-draft" in os.readlink(f"/proc/self/fd/{descriptor}")
        result = real(descriptor, *arguments)
        if is_draft:
            raise failure(code)
        return result

    engine, folder, real = engines.engine(), saved(tmp_path), getattr(os, call)
    old = {path: path.read_bytes() for path in folder.iterdir()}
    spread(monkeypatch, hosts)
    with monkeypatch.context() as patch, all_raise(CheckpointError, f"On rank 1: .*{os.strerror(code)}.*untouched"):
        if dist.get_rank() == 1:
            patch.setattr(os, call, late)
        zeroload.save(engine, folder, max_shard_size=150)
    assert {path: path.read_bytes() for path in folder.iterdir()} == old
    dist.barrier()
    zeroload.save(engine, folder, max_shard_size=150)
    assert torch.equal(in_shards(folder)["body.0.bias"], engines.seen(engine)["body.0.bias"])


@pytest.mark.ranks(2, hardware="cpu")
def test_a_slow_reader_outlasts_the_timeouts_of_the_call_and_of_the_group(tmp_path, monkeypatch):
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    length = 5001  # Each takes a read of its own.
    model = nn.ParameterList(nn.Parameter(torch.zeros(length)) for _ in range(8))
    state = {str(index): torch.full((length,), index + 1.0) for index in range(8)}
    path = engines.written(tmp_path / "w.safetensors", save_file, state)
    monkeypatch.setattr(os, "preadv", lambda *arguments, real=os.preadv: (time.sleep(0.2), real(*arguments))[1])
    assert zeroload.load(model, None if dist.get_rank() else path, group=group, timeout=1).seconds > 2
    assert_same(model.state_dict(), state)


@pytest.mark.ranks(2, hardware="cpu")
def test_ranks_that_open_a_file_before_and_after_a_save_never_mix_the_two(tmp_path, monkeypatch):
    """The versions differ in one element that no sample takes."""
    model, path, new = nn.Linear(1000, 1, bias=False), tmp_path / "w.safetensors", torch.zeros(1, 1000)
    new[0, 100] = 1
    engines.written(path, save_file, {"weight": torch.zeros(1, 1000)})

    def replace_it(_):
        if dist.get_rank() == 0:  # The other looks at the file only after this.
            save_file({"weight": new}, tmp_path / "next")
            os.replace(tmp_path / "next", path)

    with monkeypatch.context() as patch, all_raise(CheckpointError, "changed while it was being read"):
        internals.after_parsing(patch, replace_it)
        zeroload.load(model, path)
    zeroload.load(model, path)
    assert torch.equal(model.weight, new)


@pytest.mark.ranks(3, hardware="cpu")
def test_loads_beside_two_jobs_that_save_to_one_folder_get_a_whole_version_or_an_error(tmp_path):
    alone = [dist.new_group([rank]) for rank in range(3)][dist.get_rank()]
    model = nn.ParameterList(nn.Parameter(torch.zeros(50)) for _ in range(6))
    with on_first_rank() as first:
        if first:
            zeroload.save(model, tmp_path, max_shard_size=400, group=alone)
    whole = 0
    for turn in range(1, 31):
        for parameter in model:
            parameter.data.fill_(turn * 3 + dist.get_rank())
        try:
            if dist.get_rank():
                zeroload.save(model, tmp_path, max_shard_size=400 if turn % 3 else 200, group=alone)
            else:
                zeroload.load(model, tmp_path, group=alone)
                assert torch.cat(list(model)).unique().numel() == 1
            whole += 1
        except CheckpointError:
            pass
    assert sum(from_all_ranks(whole)[1:])
    with zeroload.open(tmp_path) as checkpoint:
        assert torch.cat(list(checkpoint.values())).unique().numel() == 1
