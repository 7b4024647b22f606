"""A background save holds the model as it was at the call, whatever the ranks do meanwhile."""

import contextlib
import errno
import inspect
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, wait

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import zeroload
from tests.ops.test_save import exact_state, read_folder, trained
from tests.support import cluster, engines, internals
from tests.support.engines import all_raise, assert_same, from_all_ranks, seen, step
from tests.support.hosts import spread
from tests.support.models import Net, Stack, weights
from tests.support.training import progress, start
from zeroload import CheckpointError
from zeroload.ops import save, snapshot
from zeroload.ops.launch import reserve_port
from zeroload.transfer import device


@contextlib.contextmanager
def held_back(monkeypatch):
    """Background saves write nothing until the block ends, or the event is set."""

    def wait():
        assert go.wait(60)

    go = threading.Event()
    with monkeypatch.context() as patch:
        internals.before_writing(patch, wait)
        try:
            yield go
        finally:
            go.set()


def fill_the_disk(patch):
    def fsync(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if dist.get_rank() == 1:
        patch.setattr(os, "fsync", fsync)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("setup", ["2-bf16", "3-bf16"])
def test_the_file_holds_the_weights_as_at_the_call(setup, tmp_path, monkeypatch):
    engine = trained(setup)
    for method, dtype in (("auto", None), ("gather", torch.float32), ("direct", torch.float16)):
        state = exact_state(engine) if dtype == torch.float32 else seen(engine)
        state = {name: t.to(dtype) if dtype and t.is_floating_point() else t for name, t in state.items()}
        path = tmp_path / f"{method}.bin"
        with held_back(monkeypatch):
            future = zeroload.save_async(engine, path, dtype=dtype, method=method)
            step(engine)
            engine.module.gain.shift.add_(1)
            assert isinstance(future, Future) and not future.cancel() and not path.exists()
            dist.barrier()
        report = future.result()
        assert (report.files, report.method) == ([path], method.replace("auto", "direct"))
        assert_same(torch.load(path, weights_only=True), state)


@pytest.mark.ranks(3, hardware="cpu")
@pytest.mark.parametrize("hosts", ["aaa", "aba"])
def test_resumable_saves_beside_training_and_other_calls(hosts, tmp_path, monkeypatch):
    def on_main_thread_only(real):
        def call(group, *arguments, **options):
            if threading.current_thread() is not threading.main_thread():
                used.append(group)
            return real(group, *arguments, **options)

        return call

    used = []
    for name in ("alltoall_base", "all_to_all_single", "allreduce", "broadcast"):
        if hasattr(dist.ProcessGroup, name):
            monkeypatch.setattr(dist.ProcessGroup, name, on_main_thread_only(getattr(dist.ProcessGroup, name)))
    internals.shrink(monkeypatch, bucket_bytes=4096)
    engine, expected = start("3-bf16"), {}
    spread(monkeypatch, hosts)
    for tag in "abc":
        step(engine)
        expected[tag], client = progress(engine), {"tags": [tag]}
        future = zeroload.save_async(engine, tmp_path, resumable=True, client_state=client, tag=tag, keep=2)
        client["tags"].clear()
        zeroload.state_dict(engine)
    assert future.result().method == ("direct" if hosts == "aaa" else "exchange")
    assert len(set(used)) == (hosts != "aaa") and not set(used) & set(dist.distributed_c10d._world.pg_map)
    assert sorted(os.listdir(tmp_path)) == ["b", "c", "latest"]
    for tag in "bc":
        resumed = start("3-bf16", seed=1)
        assert zeroload.resume(resumed, tmp_path, tag=tag).client_state == {"tags": [tag]}
        assert_same(progress(resumed), expected[tag])
    step(engine), step(resumed)
    assert_same(progress(resumed), progress(engine))


@pytest.mark.ranks(2, hardware="cpu")
def test_only_saves_and_loads_of_the_same_place_wait(tmp_path, monkeypatch):
    engine, other = trained("3-fp32"), engines.engine("3-fp32", seed=1)
    monkeypatch.chdir(tmp_path)
    zeroload.save(other, "run2")
    for source in ("run", tmp_path / "run" / "model.safetensors"):
        step(engine)
        with held_back(monkeypatch) as go:
            future = zeroload.save_async(engine, "run")
            zeroload.load(other, "run2")
            assert not future.done()
            threading.Timer(0.1, go.set).start()
            zeroload.load(other, source if dist.get_rank() else None)
        assert_same(seen(other), seen(engine))

    with held_back(monkeypatch) as go:
        first, old = zeroload.save_async(engine, "first.bin"), seen(engine)
        monkeypatch.chdir("run")
        step(engine)
        threading.Timer(0.1, go.set).start()
        second = zeroload.save_async(engine, "second.bin")
        assert first.done()
    second.result()
    assert_same(torch.load(tmp_path / "first.bin"), old)
    assert_same(torch.load(tmp_path / "run" / "second.bin"), seen(engine))


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("method", ["direct", "exchange"])
def test_a_failure_is_raised_once_and_on_all_ranks(method, tmp_path, monkeypatch):
    def failing():
        with monkeypatch.context() as patch:
            fill_the_disk(patch)
            wait([future := zeroload.save_async(engine, tmp_path, method=method, max_shard_size=100)])
        return future

    engine = trained("3-fp32")
    zeroload.save(engine, tmp_path)
    old = read_folder(tmp_path)
    step(engine)
    with all_raise(CheckpointError, "On rank 1: .*No space left"):
        failing().result()
    for verb in (zeroload.save, zeroload.save_async, zeroload.load):
        future = failing()
        if dist.get_rank() == 0 and verb is zeroload.save:
            assert future.exception()
        with all_raise(CheckpointError, "An earlier save_async to .*No space left"):
            verb(engine, tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert_same(read_folder(tmp_path), old)
    dist.barrier()
    zeroload.save_async(engine, tmp_path, method=method).result()
    assert torch.equal(read_folder(tmp_path)["body.0.weight"], seen(engine)["body.0.weight"])


@pytest.mark.ranks(2)
def test_what_can_be_checked_is_raised_by_the_call(tmp_path):
    engine, state = engines.engine("3-bf16"), weights()
    state["body.0.weight"][-1, -1] = 1e6
    zeroload.load(engine, state)
    with all_raise(CheckpointError, r"inf in: body\.0\.weight"):
        zeroload.save_async(engine, tmp_path, dtype=torch.float16)
    with all_raise(ValueError, "format"):
        zeroload.save_async(engine, tmp_path, format="onnx")
    with all_raise(TypeError, "save_async.*'dtyp'"):
        zeroload.save_async(engine, tmp_path, dtyp=None)
    assert not os.listdir(tmp_path)


class Doubled(nn.Linear):
    def __init__(self):
        super().__init__(7, 7)
        self.calls = [1]

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = 2 * destination[prefix + "weight"].t()

    def get_extra_state(self):
        return self.calls


@pytest.mark.ranks(2)
def test_hooks_and_extra_state_are_taken_at_the_call(tmp_path, monkeypatch):
    engine = engines.engine("3-fp32", lambda: Stack(own=Doubled()), lr=0.1)
    state = seen(engine)
    with held_back(monkeypatch):
        future = zeroload.save_async(engine, tmp_path / "w.bin")
        engine.module.own.calls.append(2)
        step(engine)
    future.result()
    changed = {"own.weight": 2 * state["own.weight"].t(), "own._extra_state": [1]}
    assert_same(torch.load(tmp_path / "w.bin"), state | changed)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_an_adapter_and_a_merged_model(tmp_path, monkeypatch):
    def make():
        import peft

        return peft.get_peft_model(Net(), peft.LoraConfig(r=3, target_modules=["body.0"], init_lora_weights=False))

    engine = engines.engine("3-fp32", make, lr=0.1)
    for merge in (False, True):
        zeroload.save(engine, now := tmp_path / f"now{merge}", merge_lora=merge)
        with held_back(monkeypatch):
            future = zeroload.save_async(engine, later := tmp_path / f"later{merge}", merge_lora=merge)
            step(engine)
        future.result()
        assert {p.name: p.read_bytes() for p in later.iterdir()} == {p.name: p.read_bytes() for p in now.iterdir()}


@pytest.mark.ranks(3, hardware="cpu")
def test_a_group_of_some_ranks_connects_without_the_others(tmp_path):
    pair = dist.new_group([1, 2])
    if dist.get_rank():
        model = Net()
        model.load_state_dict(weights())
        zeroload.save_async(model, tmp_path, group=pair, method="exchange", max_shard_size=200, format="torch").result()
        assert_same(read_folder(tmp_path), weights())
    assert from_all_ranks(dist.new_group([0, 1, 2]).size()) == [3] * 3


@pytest.mark.slow
@pytest.mark.ranks(2, hardware="cpu")
def test_a_call_that_waits_for_a_slow_save_outlasts_its_timeout(tmp_path, monkeypatch):
    engine = engines.engine("3-bf16", lambda: Stack(**{f"layer{n}": nn.Linear(7, 7) for n in range(7)}))
    if dist.get_rank() == 1:
        monkeypatch.setattr(os, "pwrite", lambda *given, real=os.pwrite: (time.sleep(0.4), real(*given))[1])
    zeroload.save_async(engine, tmp_path, timeout=3)
    assert zeroload.verify(engine, tmp_path if dist.get_rank() else None, timeout=3).ok


@pytest.mark.ranks(2)
def test_the_host_copy_is_one_share_and_is_reused(tmp_path, monkeypatch):
    def host_buffer(nbytes, pinned, real=device.host_buffer):
        if sys._getframe(1).f_globals["__name__"] == snapshot.__name__:
            made.append(nbytes)
        return real(nbytes, pinned)

    made, engine = [], engines.engine("3-fp32", lambda: nn.Sequential(*(nn.Linear(300, 301) for _ in range(7))))
    monkeypatch.setattr(snapshot, "_blocks", {})
    monkeypatch.setattr(device, "host_buffer", host_buffer)
    with torch.inference_mode():
        report = zeroload.save_async(engine, tmp_path).result()
    assert report.bytes_written / 2 <= sum(made) < report.bytes_written * 0.7
    made.clear()
    for dtype in (torch.bfloat16, None):
        zeroload.save_async(engine, tmp_path, dtype=dtype).result()
    assert not made


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(0, 5000), min_size=1, max_size=30), st.lists(st.sampled_from([64, 4096]), max_size=2))
def test_packed_items_never_overlap_and_fit_again(sizes, old):
    places, added = snapshot.pack(sizes, old)
    blocks = [*old, *added]
    taken = [(block, byte) for size, (block, at) in zip(sizes, places, strict=True) for byte in range(at, at + size)]
    assert len(set(taken)) == sum(sizes) and all(byte < blocks[block] for block, byte in taken)
    assert all(size & (size - 1) == 0 for size in added)
    assert snapshot.pack(sizes, blocks) == (places, [])


def test_it_has_the_options_of_save():
    def defaults(function):
        return {name: given.default for name, given in inspect.signature(function).parameters.items()}

    own = defaults(save._Options) | defaults(zeroload.save_async)
    assert own == defaults(zeroload.save) | {"save_options": inspect.Parameter.empty}


ENDS_AT_ONCE = """
import atexit, errno, os, sys, threading, time, torch, torch.distributed as dist, zeroload
import pytest
from tests.support import internals

def late():
    ending.wait()
    time.sleep(0.3)

def full(_):
    raise OSError(errno.ENOSPC, "No space left")

atexit.register(print, "other handlers ran")
dist.init_process_group("gloo")
ending = threading.Event()
internals.before_writing(pytest.MonkeyPatch(), late)
if sys.argv[2] == "fails" and dist.get_rank() == 1:
    os.fsync = full
model = torch.nn.ParameterList(torch.arange(9.0) + n for n in range(2))
zeroload.save_async(model, sys.argv[1], method="exchange", max_shard_size=40)
dist.destroy_process_group()
ending.set()
"""


@pytest.mark.slow
@pytest.mark.parametrize("outcome", ["works", "fails"])
def test_exit_waits_and_reports_after_the_process_group_is_destroyed(outcome, tmp_path):
    job = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(reserve_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command, pipes = [sys.executable, "-c", ENDS_AT_ONCE, tmp_path, outcome], {"stdout": -1, "stderr": -2, "text": True}
    with contextlib.ExitStack() as stack:
        ranks = [subprocess.Popen(command, env=cluster.environment(RANK=rank, **job), **pipes) for rank in "01"]
        for rank in ranks:
            stack.callback(rank.kill)
        for rank in ranks:
            output = rank.communicate(timeout=300)[0]
            failed = outcome == "fails"
            assert (rank.returncode, "No space left" in output) == (failed, failed), output
            assert "other handlers ran" in output
    if outcome == "fails":
        assert not os.listdir(tmp_path)
    else:
        assert load_file(tmp_path / "model-00002-of-00002.safetensors")["1"].tolist() == list(range(1, 10))
