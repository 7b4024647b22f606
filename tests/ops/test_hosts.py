"""Loads, saves and resumes on several hosts, with a shared disk and without."""

import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import zeroload
from tests.storage.test_hub import server  # noqa: F401
from tests.support import engines, internals
from tests.support.engines import all_raise, assert_holds, assert_same, from_all_ranks, masters, step
from tests.support.folders import in_shards
from tests.support.hosts import spread
from tests.support.models import Stack, untied, weights
from tests.support.training import moments, progress, start
from zeroload import CheckpointError, RankError

ONE_GROUP = {"model_parameters": "one group"}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("setup", ["3-bf16", "2-bf16"])
def test_the_hosts_that_have_a_file_share_the_reading(setup, tmp_path, monkeypatch):
    internals.shrink(monkeypatch, bucket_bytes=400)
    if spread(monkeypatch, "abc", tmp_path) != "a":
        torch.save(weights(), "w.bin")
    engine = engines.engine(setup)
    report = zeroload.load(engine, "w.bin")
    assert (report.method, report.reason) == ("exchange", "rank 0 did not have w.bin")
    assert_holds(engine, weights())
    read, size = from_all_ranks(report.bytes_read), sum({v.data_ptr(): v.nbytes for v in weights().values()}.values())
    assert (read[0], sum(read)) == (0, size)
    assert min(read[1:]) > size / 4


@pytest.mark.ranks(2, hardware="cpu")
def test_files_under_one_name_that_differ_in_one_tensor_of_many_are_not_mixed(tmp_path, monkeypatch):
    model = nn.ParameterList(nn.Parameter(torch.zeros(100)) for _ in range(200))
    state = {str(index): torch.ones(100) for index in range(200)}
    if spread(monkeypatch, "ab", tmp_path) == "b":
        state["100"][30:] = 2
    save_file(state, "w.safetensors")
    for source in ("w.safetensors", state):
        with all_raise(RankError, "different weights"):
            zeroload.load(model, source)
    assert not any(parameter.any() for parameter in model)


@pytest.mark.ranks(3)
def test_on_a_shared_disk_each_file_has_one_writer(tmp_path, monkeypatch):
    def pwrite(descriptor, *arguments, real=os.pwrite):
        written.add(os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}")))
        return real(descriptor, *arguments)

    engine, written = start("3-bf16"), set()
    step(engine)
    spread(monkeypatch, "abc")
    monkeypatch.setattr(os, "pwrite", pwrite)
    report = zeroload.save(engine, tmp_path, max_shard_size=150, resumable=True)
    by_rank = from_all_ranks(written)
    assert report.method == "exchange"
    assert all(by_rank) and sum(map(len, by_rank)) == len(set().union(*by_rank))
    stored, seen = in_shards(tmp_path), engines.seen(engine)
    assert_same({"head.weight": stored["embed.weight"]} | stored, seen)
    resumed = start("3-bf16", seed=1)
    zeroload.resume(resumed, tmp_path)
    step(engine), step(resumed)
    assert_same(progress(resumed), progress(engine))


@pytest.mark.ranks(3)
def test_without_a_shared_disk_a_save_lands_on_the_first_host_and_resumes_from_there(tmp_path, monkeypatch):
    def lstat(path, real=os.lstat, **options):
        if ".zeroload-draft" in str(path):  # Rank 0 gives its path in full, which a real other host would not have.
            raise FileNotFoundError(path)
        return real(path, **options)

    engine = start("3-bf16")
    step(engine, 2)
    if spread(monkeypatch, "aba", tmp_path) == "b":
        monkeypatch.setattr(os, "lstat", lstat)
        monkeypatch.delattr(os, "pwrite")
    zeroload.save(engine, "run", resumable=True, client_state={"epoch": 4}, tag="two", max_shard_size=150)
    assert not os.listdir(tmp_path / "b")
    resumed = start("3-bf16", seed=1)
    report = zeroload.resume(resumed, "run")
    assert (report.method, report.client_state) == ("exchange", {"epoch": 4})
    step(engine), step(resumed)
    assert_same(progress(resumed), progress(engine))


def save_apart(setup, hosts, disks, monkeypatch, tags=("older", "newer")):
    """DeepSpeed's own save, which leaves each host its ranks' files, and `latest` on the first."""
    engine = start(setup, arguments=ONE_GROUP)
    spread(monkeypatch, hosts, disks)
    for tag in tags:
        step(engine, 2)
        os.makedirs(f"run/{tag}", exist_ok=True)
        engine.save_checkpoint("run", tag, {"mine": torch.tensor([dist.get_rank()] * 3)})
    return engine


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("setup", "hosts"), [("3-bf16-subgroups", "abc"), ("3-fp32", "aba"), ("2-bf16", "abb")])
def test_a_checkpoint_scattered_over_the_hosts_disks_loads_and_resumes(setup, hosts, tmp_path, monkeypatch):
    engine = save_apart(setup, hosts, tmp_path, monkeypatch)
    assert from_all_ranks(os.path.exists("run/latest")) == [host == "a" for host in hosts]
    expected = engines.seen(engine) | masters(engine)
    expected["head.weight"] = expected["embed.weight"]
    for source, options in (("run", {}), ("run/newer", {}), ("run", {"tag": "newer", "method": "gather"})):
        other = engines.engine(setup, seed=1)
        zeroload.load(other, source, **options)
        assert_holds(other, expected)
    assert zeroload.verify(engine, "run").ok
    assert not zeroload.verify(engine, "run", tag="older").ok

    resumed = start(setup, seed=1, arguments=ONE_GROUP)
    report = zeroload.resume(resumed, "run", missing_ok=True)
    assert report.method == "exchange" and "spread over" in report.reason
    savers = range(3 if setup.startswith("3") else 1)
    assert [state["mine"].tolist() for state in report.client_states] == [[rank] * 3 for rank in savers]
    step(engine, 2), step(resumed, 2)
    assert_same(progress(resumed), progress(engine))


def with_a_strided_buffer():
    model = Stack()
    model.register_buffer("table", torch.rand(3, 5).t())
    return model


@pytest.mark.ranks(2)
def test_a_scattered_checkpoint_with_a_strided_tensor_and_a_file_beside_it(tmp_path, monkeypatch):
    engine, other = (engines.engine("3-fp32", with_a_strided_buffer, seed) for seed in (0, 1))
    spread(monkeypatch, "ab", tmp_path)
    os.makedirs("run/tag")
    engine.save_checkpoint("run", "tag")
    zeroload.load(other, "run")
    assert_holds(other, engines.seen(engine))
    exported = weights(with_a_strided_buffer, seed=2)
    if dist.get_rank() == 0:
        torch.save(exported, "run/pytorch_model.bin")
    zeroload.load(other, "run")
    assert_holds(other, exported)


def _save_on_three_hosts(disks, monkeypatch):
    engine = save_apart("3-bf16", "abc", disks, monkeypatch)
    return masters(engine) | moments(engine)


def _resume_on_two(disks, monkeypatch):
    engine = start("2-bf16", seed=1, arguments=ONE_GROUP)
    spread(monkeypatch, "ba", disks)
    assert zeroload.resume(engine, "run").global_steps == 4
    return masters(engine) | moments(engine)


def test_a_scattered_checkpoint_resumes_on_other_ranks_hosts_and_stages(on_ranks, tmp_path):
    saved, *_ = on_ranks(3, _save_on_three_hosts, disks=tmp_path)
    shutil.copytree(tmp_path / "c", tmp_path / "a", dirs_exist_ok=True)  # So rank 1 has the first and last files.
    for restored in on_ranks(2, _resume_on_two, disks=tmp_path):
        assert_same(restored, saved)


@pytest.mark.ranks(3, hardware="cpu")
def test_a_scattered_checkpoint_that_is_stale_mixed_or_short_of_a_file_is_refused(tmp_path, monkeypatch):
    save_apart("3-bf16", "abc", tmp_path, monkeypatch)
    engine, last = start("3-bf16", seed=1, arguments=ONE_GROUP), dist.get_rank() == 2
    before, name = engines.snapshot(engine), "bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt"
    with all_raise(CheckpointError, "method='direct'"):
        zeroload.load(engine, "run", method="direct")
    for damage, kind, text in [
        (lambda: Path("run/latest").write_text("older"), RankError, "'newer' on rank 0; 'older' on rank 2"),
        (lambda: (os.remove("run/latest"), os.truncate(f"run/newer/{name}", 900)), CheckpointError, "truncated"),
        (lambda: shutil.copy(f"run/older/{name}", "run/newer"), CheckpointError, "mixes files from different steps"),
        (lambda: os.remove(f"run/newer/{name}"), CheckpointError, f"lacks {name}"),
        (lambda: shutil.rmtree("run"), CheckpointError, f"lacks {name}"),
    ]:
        if last:
            damage()
        with all_raise(kind, text):
            zeroload.resume(engine, "run", missing_ok=True)
    assert_same(engines.snapshot(engine), before)


def _load_from_the_hub(endpoint, hosts, caches, monkeypatch):
    def snapshot_download(*arguments, real=huggingface_hub.snapshot_download, **options):
        downloads.append(arguments)
        return real(*arguments, **options)

    constants, downloads = huggingface_hub.constants, []
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(caches[dist.get_rank()]))
    for name, value in {"OFFLINE": False, "DISABLE_IMPLICIT_TOKEN": True, "DISABLE_TELEMETRY": True}.items():
        monkeypatch.setattr(constants, f"HF_HUB_{name}", value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    spread(monkeypatch, hosts)
    engine = engines.engine("3-bf16", Stack)
    assert zeroload.load(engine, "me/model").method == "direct"
    assert_holds(engine, weights(Stack))
    with all_raise(zeroload.CheckpointNotFoundError, "no such repository"):
        zeroload.load(engine, "me/absent")
    assert os.listdir(constants.HF_HUB_CACHE).count("models--me--model") == 1
    assert not [name for name in os.listdir(constants.HF_HUB_CACHE) if "zeroload" in name]
    return bool(downloads)


@pytest.mark.parametrize(("caches", "downloaded"), [("xxx", [True, False, False]), ("xyx", [True, True, False])])
def test_a_hub_id_is_downloaded_once_for_each_cache(caches, downloaded, server, on_ranks, tmp_path):  # noqa: F811
    save_file(untied(weights(Stack)), server.folder / "model.safetensors")
    endpoint, caches = f"http://127.0.0.1:{server.server_port}", [tmp_path / name for name in caches]
    assert on_ranks(3, _load_from_the_hub, endpoint=endpoint, hosts="aba", caches=caches) == downloaded


@pytest.mark.ranks(3, hardware="cpu")
def test_copies_that_differ_in_one_or_two_values(tmp_path, monkeypatch):
    internals.shrink(monkeypatch, fingerprint_bytes=20_000)
    host, model = spread(monkeypatch, "aab", tmp_path), nn.Embedding(1001, 13)

    def sources(change):
        values = torch.arange(13_013.0)
        if host == "b":
            values[list(change)] = torch.tensor([*change.values()])
        state = {"weight": values.view(1001, 13)}
        dist.barrier()
        if dist.get_rank():
            save_file(state, "w.safetensors")
            os.utime("w.safetensors", (1, 1))
        dist.barrier()
        return "w.safetensors", state

    for source in sources({}):
        assert zeroload.load(model, source).method == "direct"
    for change in ({777: 0.0}, {9990: 0.0}, {5100: 5102.0, 5102: 5100.0}, {100: 2148.0, 2148: 100.0}):
        for source in sources(change):
            with all_raise(RankError, r"different weights as source 1 of 1 \(ranks 0-1 against rank 2\)"):
                zeroload.load(model, source)
    assert torch.equal(model.weight.flatten(), torch.arange(13_013.0))
