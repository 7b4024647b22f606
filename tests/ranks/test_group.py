"""Agreement between real ranks: whatever one of them does, all raise the same error and the next call works."""

import logging
import os
import pickle
import signal
import socket
import sys
import time

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch._C import _distributed_c10d as c10d

import zeroload
from tests.support import engines
from tests.support.engines import all_raise, from_all_ranks, written
from tests.support.models import untied, weights
from tests.support.pool import Pool
from zeroload import RankError, ZeroloadError
from zeroload.core import processes
from zeroload.ranks import rendezvous, roster
from zeroload.ranks.group import RankGroup, name_ranks


def roll_call(timeout=60, verb="test"):
    group = RankGroup(verb, None, timeout)
    with group.assembled():
        assert group.rendezvous("counting", group.rank, list) == list(group.ranks)


def store():
    return dist.distributed_c10d._get_default_store()


@pytest.mark.ranks(3)
def test_a_save_under_if_rank_is_0_names_the_absent_and_the_next_works(tmp_path):
    engine = engines.engine()
    for callers, absent in (([0], "ranks 1-2"), ([1, 2], "rank 0"), ([1], "ranks 0, 2")):
        if dist.get_rank() in callers:
            with pytest.raises(RankError, match=f"{absent} did not call save.*if rank == 0"):
                zeroload.save(engine, tmp_path / "lonely", timeout=0.2)
        dist.barrier()
        zeroload.save(engine, tmp_path / "w.safetensors")
        assert torch.equal(load_file(tmp_path / "w.safetensors")["body.0.bias"], engines.seen(engine)["body.0.bias"])
    assert not (tmp_path / "lonely").exists()


@pytest.mark.ranks(3)
def test_ranks_that_differ_in_call_options_or_model_are_refused(tmp_path):
    engine, odd, state = engines.engine(), dist.get_rank() == 1, weights()
    with all_raise(RankError, r"ranks 0, 2 in save\(\); rank 1 in load\(\)"):
        zeroload.load(engine, state) if odd else zeroload.save(engine, tmp_path)
    with all_raise(RankError, "disagree on the dtype .*rank 1: torch.float32"):
        zeroload.save(engine, tmp_path, dtype=torch.float32 if odd else None)
    with all_raise(RankError, "disagree on the destination"):
        zeroload.save(engine, tmp_path / str(dist.get_rank()))
    with all_raise(RankError, "disagree on the model"):
        zeroload.load(engine.module.body if odd else engine, state)
    with all_raise(RankError, "disagree on the names to load"):
        zeroload.load(engine, state, exclude="body.*" if odd else None)
    assert not os.listdir(tmp_path)
    zeroload.load(engine, state)
    engines.assert_holds(engine, state)


@pytest.mark.ranks(3, hardware="cpu")
def test_a_rank_that_comes_too_late_gets_the_same_error():
    group = RankGroup("test", None, 60 if dist.get_rank() == 2 else 1)
    dist.barrier()
    with all_raise(RankError, "rank 2 made no progress.*working"), group.assembled():
        if group.rank == 2:
            store().wait(["gave up 0", "gave up 1"])
        try:
            group.rendezvous("working")
        finally:
            store().set(f"gave up {group.rank}", "")
    store().delete_key(f"gave up {group.rank}")
    roll_call()


@pytest.mark.ranks(3, hardware="cpu")
def test_arrivals_around_the_deadline_never_split_the_ranks():
    for step in range(30):
        dist.barrier()
        group, outcome = RankGroup("test", None, 0.02), "met"
        time.sleep(step * 0.001 * (group.rank == step % 3))
        try:
            group.rendezvous("starting")
        except RankError:
            outcome = "gave up"
        assert len(set(from_all_ranks(outcome))) == 1
    roll_call()


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.ranks(3, hardware="cpu")
def test_an_error_on_one_rank_is_raised_on_all():
    for error, kind, text in [
        (KeyError("k"), KeyError, "On rank 1: k"),
        (Unpicklable(1, 2), ZeroloadError, "On rank 1: Unpicklable: 1 and 2"),
    ]:
        group = RankGroup("test", None, 60)
        with all_raise(kind, text), group.assembled():
            if group.rank == 1:
                raise error
            group.rendezvous("going on")
    group = RankGroup("test", None, 60)
    with all_raise(ZeroDivisionError), group.assembled():
        group.rendezvous("deciding", None, lambda notes: 1 / 0)
    roll_call()


@pytest.mark.ranks(2, hardware="cpu")
def test_work_that_is_declared_busy_outlasts_the_timeout():
    group = RankGroup("test", None, 1)
    dist.barrier()
    with group.assembled():
        if group.rank == 0:
            with group.busy():
                time.sleep(2)
        assert group.share("downloading", "done") == "done"


@pytest.mark.ranks(3, hardware="cpu")
def test_notes_and_verdicts_larger_than_the_store_takes():
    group = RankGroup("test", None, 60)
    notes = [bytes([rank]) * (9 << 20) for rank in group.ranks]
    with group.assembled():
        assert group.share("sharing", notes[1], 1) == notes[1]
        assert group.gather("gathering", notes[group.rank], to=2) == (notes if group.rank == 2 else [])


@pytest.mark.ranks(3, hardware="cpu")
def test_the_store_does_not_fill_up():
    def keys_after(calls):
        for _ in range(calls):
            roll_call()
        dist.barrier()
        count = store().num_keys()
        dist.barrier()
        return count

    assert keys_after(2) >= keys_after(20)


def _requests():
    """What a call costs a rank: its requests to the store, polls aside, and the bytes that it sends."""
    real, counts = c10d.PrefixStore, [0, 0]

    class Counting:
        def __init__(self, prefix, store):
            self.store = real(prefix, store.store if isinstance(store, Counting) else store)

        def __getattr__(self, name):
            def request(key, *values):
                counts[0] += values not in [(0,), (b"?", b"?")]
                counts[1] += len(pickle.dumps(values)) if name == "append" else 0
                return getattr(self.store, name)(key, *values)

            return request

    roll_call()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(c10d, "PrefixStore", Counting)
        group = RankGroup("test", None, 60)
        with group.assembled():
            for _ in range(10):
                group.agree(model="the same")
    return counts


def test_the_cost_for_each_rank_does_not_grow_with_the_world(on_ranks):
    (few_requests, few_bytes), (requests, nbytes) = (
        [sum(column) / size for column in zip(*on_ranks(size, _requests), strict=True)] for size in (2, 3)
    )
    assert 0 < requests < few_requests
    assert 0 < nbytes <= few_bytes


@pytest.mark.ranks(3, hardware="cpu")
def test_hosts(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: f"host{dist.get_rank() % 2}")
    group = RankGroup("test", None, 60)
    with group.assembled():
        assert group.hosts() == [[0, 2], [1]]


def _die_in(verb, method, victim, folder):
    engine = engines.engine()
    path = written(folder / "w.safetensors", save_file, untied(weights()))

    def die(*_, **__):
        os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == victim and method == "exchange":
        dist.all_to_all_single = die
    elif dist.get_rank() == victim:
        os.preadv = os.pwrite = die
    with pytest.raises(RankError) as caught:
        getattr(zeroload, verb)(engine, path, method=method)
    engines._engines.clear()  # Destroying an engine is collective.
    return str(caught.value)


@pytest.mark.parametrize(
    ("verb", "method", "victim", "text"),
    [("load", "exchange", 1, "rank 1 died"), ("save", "direct", 1, "rank 1 died"), ("save", "direct", 0, "died")],
)
def test_a_rank_that_dies_ends_the_others_with_an_error(verb, method, victim, text, tmp_path):
    pool = Pool(2)
    try:
        outcomes = pool.run(_die_in, {"verb": verb, "method": method, "victim": victim, "folder": tmp_path})
    finally:
        pool.close()
    assert outcomes.pop(victim) == (None, "died")
    ((succeeded, message),) = outcomes
    assert succeeded and text in message, message
    engines.assert_same(load_file(tmp_path / "w.safetensors"), weights())


def _lose_a_host():
    processes.host = lambda digits: f"host{dist.get_rank()}"
    roster.SILENT_SECONDS = 2 * roster.PULSE_SECONDS
    group = RankGroup("test", dist.new_group(), 600)
    with pytest.raises(RankError) as caught, group.assembled():
        if group.rank == 1:
            time.sleep(2 * roster.SILENT_SECONDS)  # Slow is not dead.
        group.rendezvous("waiting")
        if group.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        group.rendezvous("working")
    return str(caught.value)


@pytest.mark.slow
def test_a_host_that_goes_silent_is_noticed_long_before_the_timeout():
    pool = Pool(2)
    try:
        (succeeded, message), _ = pool.run(_lose_a_host, {})
    finally:
        pool.close()
    assert succeeded and "rank 1 died, or lost the network, while the others were in test() (working)" in message


@pytest.mark.ranks(3, hardware="cpu")
def test_one_rank_says_for_whom_it_waits(monkeypatch):
    monkeypatch.setattr(rendezvous, "QUIET_SECONDS", 0.1)
    monkeypatch.setattr(logging.getLogger("zeroload"), "warning", (said := []).append)
    dist.barrier()
    time.sleep(1 * (dist.get_rank() == 2))
    roll_call(timeout=4, verb="save")
    (message,) = (one for some in from_all_ranks(said) for one in some)
    assert "in zeroload.save() for rank 2 to call it" in message


@pytest.mark.ranks(3, hardware="cpu")
def test_new_processes_pass_over_what_the_dead_ones_left_in_the_store():
    roll_call()
    if dist.get_rank() == 0:  # It is killed while it waits, and so are the others.
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(time, "sleep", sys.exit)
            RankGroup("load", None, 60).rendezvous("starting")
    dist.barrier()
    rendezvous._groups.clear()
    roll_call()


def test_ranks_are_named_in_spans():
    assert name_ranks([3]) == "rank 3"
    assert name_ranks([0, 1, 2, 5, 7, 8]) == "ranks 0-2, 5, 7-8"


@pytest.mark.parametrize(("timeout", "kind"), [(0, ValueError), (float("nan"), ValueError), ("1", TypeError)])
def test_a_wrong_timeout(timeout, kind):
    with pytest.raises(kind, match="timeout"):
        RankGroup("test", None, timeout)
