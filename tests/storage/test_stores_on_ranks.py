"""The collective verbs, with real engines and a real S3 server."""

import itertools
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load, load_file, save

import zeroload
from tests.formats import runs
from tests.support import damage, engines, hardware, stores
from tests.support.models import Net, untied, weights
from zeroload import CheckpointError, UnsupportedError
from zeroload.ranks.background import BackgroundGroup


def flaky(bucket):
    """Every fifth request fails, but none twice."""
    count, failed = itertools.count(), set()

    def fault(request):
        key, number = (request.method, request.path, str(request.query)), next(count)
        if number % 5 or key in failed:
            return None
        failed.add(key)
        return [503, "cut" if "Range" in request.headers else "drop"][number % 2]

    bucket.proxy.fault = fault


def load_and_save(url, endpoint, stand_ins, monkeypatch):
    stores.use(endpoint, monkeypatch)
    monkeypatch.setattr("zeroload.storage.s3._S3Output.round_bytes", 200)
    if stand_ins:
        hardware.install(monkeypatch)
    engine = engines.engine("3-bf16")
    zeroload.load(engine, f"{url}/w.safetensors")
    engines.assert_holds(engine, weights())
    report = zeroload.save(engine, f"{url}/out", dtype=torch.float32, max_shard_size=600)
    assert (report.method, report.reason) == ("exchange", "an object has one writer")
    assert zeroload.verify(engine, f"{url}/out").ok
    if stand_ins:  # They would take the background's host memory for a GPU's.
        zeroload.save(engine, f"{url}/w.bin", dtype=torch.float32)
    else:
        made, new_group = [], BackgroundGroup._new_group
        monkeypatch.setattr(BackgroundGroup, "_new_group", lambda *given: made.append(1) or new_group(*given))
        zeroload.save_async(engine, f"{url}/w.bin", dtype=torch.float32)
        assert zeroload.verify(engine, f"{url}/w.bin".replace("s3:", "s3a:")).ok  # It waits for the save.
        assert len(made) <= 1
    with engines.all_raise(UnsupportedError, "an object has one writer"):
        zeroload.save(engine, f"{url}/out", method="direct")


@pytest.mark.parametrize(("size", "stand_ins"), [(2, False), pytest.param(3, True, marks=pytest.mark.slow)])
@pytest.mark.cpu_only
def test_load_verify_and_save_through_failures(on_ranks, bucket, tmp_path, size, stand_ins):
    bucket.put("w.safetensors", save(untied(weights())))
    flaky(bucket)
    on_ranks(size, load_and_save, url=bucket.url, endpoint=bucket.proxy.endpoint, stand_ins=stand_ins)
    bucket.download("", tmp_path)
    shards = sorted((tmp_path / "out").glob("*.safetensors"))
    found = {name: value for shard in shards for name, value in load_file(shard).items()}
    found["head.weight"] = found["embed.weight"]
    assert len(shards) > 1
    engines.assert_same(torch.load(tmp_path / "w.bin"), found)
    trained = [name for name in weights() if name.startswith(("embed", "body"))]
    engines.assert_same({name: found[name] for name in trained}, {name: weights()[name] for name in trained})
    assert not bucket.unfinished()


def load_damaged(url, endpoint, monkeypatch):
    stores.use(endpoint, monkeypatch)
    engine = engines.engine("3-bf16")
    for method in ("direct", "exchange"):
        with engines.all_raise(CheckpointError, f"{url} is damaged.*body.2.weight"):
            zeroload.load(engine, url, method=method)


@pytest.mark.cpu_only
def test_a_damaged_object_is_found(on_ranks, bucket, tmp_path):
    zeroload.convert(untied(weights()), path := tmp_path / "w.safetensors")
    damage.flip(path, "body.2.weight")
    on_ranks(2, load_damaged, url=bucket.put(path.name, path.read_bytes()), endpoint=bucket.proxy.endpoint)


def train_and_save(url, endpoint, monkeypatch):
    stores.use(endpoint, monkeypatch)
    engine = engines.engine("3-bf16", lr=0.01)
    assert zeroload.resume(engine, url, missing_ok=True) is None
    for step, tag in enumerate("abb"):
        engines.step(engine)
        zeroload.save(engine, url, resumable=True, tag=tag, keep=1, client_state={"step": step}, max_shard_size=400)
    engines.step(engine)
    return engines.masters(engine)


def resume_and_step(url, endpoint, monkeypatch):
    stores.use(endpoint, monkeypatch)
    engine = engines.engine("3-bf16", seed=5, lr=0.01)
    report = zeroload.resume(engine, url)
    engines.step(engine)
    return report.global_steps, engines.masters(engine)


@pytest.mark.slow
def test_a_run_goes_on_from_its_resumable_save(on_ranks, bucket):
    place = {"url": f"{bucket.url}/run", "endpoint": bucket.proxy.endpoint}
    expected = on_ranks(2, train_and_save, **place)[0]
    assert {key.partition("/")[0] for key in bucket.names("run/")} == {"b", "latest"}
    assert sum(key.endswith("state.json") for key in bucket.names()) == 1
    steps, masters = on_ranks(2, resume_and_step, **place)[0]
    assert steps == 3
    engines.assert_same(masters, expected)


@pytest.mark.slow
@pytest.mark.parametrize("setup", ["2-bf16", "3-bf16"])
def test_deepspeed_checkpoints(on_ranks, bucket, tmp_path, setup):
    on_ranks(2, runs.train, folder=tmp_path / "run", setup=setup)
    url, truth, endpoint = bucket.upload(tmp_path) + "/run", runs.truth(tmp_path / "run"), bucket.proxy.endpoint
    zeroload.convert(url, f"{bucket.url}/out")
    found = load(bucket.get("out/model.safetensors"))
    engines.assert_same(found | {"head.weight": found["embed.weight"]}, truth)
    with stores.Web(tmp_path) as web:
        engines.assert_same(dict(zeroload.open(f"{web.endpoint}/run")), truth)
    from_s3, from_disk = (on_ranks(2, resume_and_step, url=u, endpoint=endpoint)[0] for u in (url, tmp_path / "run"))
    assert from_s3[0] == 2
    engines.assert_same(from_s3[1], from_disk[1])


def fail_to_save(url, endpoint, monkeypatch):
    stores.use(endpoint, monkeypatch)
    engine = engines.engine("3-bf16")
    with engines.all_raise(CheckpointError, "On rank 1: Can't write .*503"):
        zeroload.save(engine, f"{url}/out", max_shard_size=400)
    zeroload.save(engine, f"{url}/w.bin")


@pytest.mark.slow
def test_a_failure_on_one_rank_is_raised_on_all_and_leaves_nothing(on_ranks, bucket):
    bucket.proxy.fault = lambda request: 503 if "partNumber" in request.query and "index" in request.path else None
    on_ranks(2, fail_to_save, url=bucket.url, endpoint=bucket.proxy.endpoint)
    assert (bucket.names(), bucket.unfinished()) == (["w.bin"], [])


def guard_adapters(url, endpoint, monkeypatch):
    from tests.hf.test_peft import adapted, lora

    stores.use(endpoint, monkeypatch)
    model = adapted(lora())
    zeroload.save(adapted(lora(lora_alpha=7)), url)
    with engines.all_raise(zeroload.MismatchError, "lora_alpha=7"):
        zeroload.load(model, url)
    with engines.all_raise(CheckpointError, "Readers would still apply"):
        zeroload.save(model, url, merge_lora=True)


@pytest.mark.slow
def test_an_adapter_in_a_store_has_the_guards_of_one_on_a_disk(on_ranks, bucket):
    on_ranks(2, guard_adapters, url=f"{bucket.url}/adapter", endpoint=bucket.proxy.endpoint)


def run_examples(url, endpoint, monkeypatch):
    stores.use(endpoint, monkeypatch)
    page = (Path(__file__).parents[2] / "docs" / "object-stores.md").read_text().replace("s3://my-bucket", url)
    names = {"engine": engines.engine("3-bf16", Net), "zeroload": zeroload, "torch": torch}
    for name, value in {"BASE_URL": endpoint, "BASE_KEY": stores.KEY, "BASE_SECRET": stores.SECRET}.items():
        monkeypatch.setenv(name, value)
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
        dist.barrier()


@pytest.mark.slow
def test_the_examples_in_the_manual(on_ranks, bucket):
    bucket.put("base/model.safetensors", save(untied(weights())))
    on_ranks(2, run_examples, url=bucket.url, endpoint=bucket.proxy.endpoint)
    assert {"run/latest", "tuned/model.safetensors"} <= set(bucket.names())
