"""A save to S3 gives the files of a save to a disk. Stopped anywhere, it leaves the old weights or the new ones."""

import contextlib
import io
import json
import socket
import threading
import tracemalloc
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

import zeroload
from tests.formats.drafts import drafted, fill, shuffled_runs
from tests.formats.helpers import assert_same, comparable, noise, weights, write
from tests.support import stores
from tests.support.folders import RESUMABLE
from zeroload import CheckpointError, CheckpointNotFoundError, UnsupportedError, cli
from zeroload.formats import layout, writer
from zeroload.storage import fs, s3

OLD, NEW = weights(1), weights(2)
# Four tensors of 140 bytes make one file, two shards or four.
ONE, TWO, FOUR = ({"max_shard_size": size} for size in (1000, 280, 140))
TORCH = {"format": "torch"}


def large(seed=0):
    """Three parts, with a tensor that spans them all."""
    state = {"bytes": noise((1001,), torch.int8), "none": torch.empty(0), "small": noise((33, 7))}
    return state | {"large": torch.rand(4_400_003, generator=torch.manual_seed(seed)), "last": noise((5,))}


def as_transformers_reads(bucket, prefix):
    keys = bucket.names(prefix)
    for name, read in (("model.safetensors", load), ("pytorch_model.bin", lambda data: torch.load(io.BytesIO(data)))):
        if name in keys:
            return read(bucket.get(prefix + name))
        if f"{name}.index.json" in keys:
            shards = set(json.loads(bucket.get(f"{prefix}{name}.index.json"))["weight_map"].values())
            return {key: value for shard in shards for key, value in read(bucket.get(prefix + shard)).items()}
    return None


def version(bucket, prefix="out/"):
    return [comparable(OLD), comparable(NEW), comparable(None)].index(comparable(as_transformers_reads(bucket, prefix)))


def after_each_change(bucket, look):
    """The bucket as it is then is what a kill at that moment would leave."""
    lock = threading.Lock()

    @contextlib.contextmanager
    def around(request):
        with lock:
            yield
            if request.changes_objects:
                look()

    bucket.proxy.around = around


def dies_after(bucket, changes):
    def fault(request):
        done = sum(one.changes_objects for one in bucket.proxy.requests if one is not request)
        return 403 if done >= changes else None

    bucket.proxy.reset()
    bucket.proxy.fault = fault


@pytest.mark.parametrize("name", ["w.safetensors", "w.bin"])
def test_runs_in_any_order_give_the_same_bytes_as_on_a_disk(bucket, tmp_path, name):
    state = large()
    with drafted(f"{bucket.url}/{name}", state) as (one,):
        for run in shuffled_runs(state, cuts=9):
            one.write(*run)
        assert not bucket.names()
    assert sum("partNumber" in request.query for request in bucket.proxy.requests) == 3
    write(tmp_path / name, state)
    assert bucket.get(name) == (tmp_path / name).read_bytes()
    assert_same(load(bucket.get(name)) if "safe" in name else torch.load(io.BytesIO(bucket.get(name))), state)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (TWO, TWO),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in [(ONE, ONE), (ONE, TWO), (TWO, ONE), (FOUR, TWO), (ONE, TWO | TORCH), (TWO | TORCH, ONE)]
        ),
    ],
    ids=str,
)
def test_a_kill_after_any_request(bucket, old, new):
    url, seen = f"{bucket.url}/out", []
    zeroload.convert(OLD, url, **old)
    bucket.put("out/tokenizer.json", b"mine")
    after_each_change(bucket, lambda: seen.append(version(bucket)))
    report = zeroload.convert(NEW, url, **new)
    assert seen == sorted(seen)
    assert (seen[0], seen[-1]) == (0, 1)
    assert bucket.names("out/") == sorted([*(file.name for file in report.files), "tokenizer.json"])
    assert not bucket.unfinished()
    assert f"{url}" in repr(report)
    bucket.proxy.reset()
    assert_same(zeroload.open(report.files[-1]), NEW)


@pytest.mark.parametrize("changes", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 4, 5, 7, 8))])
def test_the_next_save_clears_what_a_dead_one_left(bucket, changes):
    url = f"{bucket.url}/out"
    zeroload.convert(OLD, url, **TWO)
    tidy = bucket.names()
    bucket.s3.create_multipart_upload(Bucket=bucket.name, Key="out/someone's.log")
    dies_after(bucket, changes)
    with pytest.raises(CheckpointError, match=r"Can't write .*403"):
        zeroload.convert(NEW, url, **TWO)
    bucket.proxy.reset()
    assert_same(zeroload.open(url), [OLD, NEW][version(bucket)])
    assert bucket.names() != tidy
    zeroload.convert(OLD, url, **TWO)
    assert (version(bucket), bucket.names(), bucket.unfinished()) == (0, tidy, ["out/someone's.log"])


@pytest.mark.parametrize("changes", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 3))])
def test_so_it_does_if_the_one_between_died_while_clearing_up(bucket, changes):
    url = f"{bucket.url}/out"
    zeroload.convert(OLD, url, **TWO)
    tidy = bucket.names()
    for allowed in (4, changes):
        dies_after(bucket, allowed)
        with pytest.raises(CheckpointError, match="403"):
            zeroload.convert(NEW, url, **TWO)
        assert any("interim" in name for name in bucket.names())
    bucket.proxy.reset()
    zeroload.convert(OLD, url, **TWO)
    assert (version(bucket), bucket.names()) == (0, tidy)


def test_a_first_save_that_is_cut_short_is_no_checkpoint(bucket):
    bucket.proxy.fault = lambda request: 403 if request.changes_objects and "index" in request.path else None
    with pytest.raises(CheckpointError, match="403"):
        zeroload.convert(NEW, f"{bucket.url}/out", **TWO)
    assert "model-00002-of-00002.safetensors" in bucket.names("out/")
    with pytest.raises(CheckpointNotFoundError):
        zeroload.open(f"{bucket.url}/out")


def test_every_request_fails_once(bucket):
    zeroload.convert(OLD, f"{bucket.url}/out", **TWO)
    tidy, tried = bucket.names(), set()

    def fault(request):
        key = request.method, request.path, str(request.query)
        if key in tried:
            return None
        tried.add(key)
        return "lose" if request.changes_objects else [503, "drop", 500][len(tried) % 3]

    bucket.proxy.fault = fault
    zeroload.convert(NEW, f"{bucket.url}/out", **TWO)
    assert (version(bucket), bucket.names(), bucket.unfinished()) == (1, tidy, [])


def test_a_failed_upload_is_aborted(bucket):
    zeroload.convert(OLD, f"{bucket.url}/out", **TWO)
    tidy = bucket.names()
    bucket.proxy.fault = lambda request: 503 if "partNumber" in request.query and "00002-of" in request.path else None
    with pytest.raises(CheckpointError, match=r"00002.safetensors: .*503.* 4 attempts.* old checkpoint is untouched"):
        zeroload.convert(NEW, f"{bucket.url}/out", **TWO)
    assert (version(bucket), bucket.names(), bucket.unfinished()) == (0, tidy, [])


def test_a_save_that_is_overtaken_fails_and_changes_nothing(bucket):
    url = f"{bucket.url}/out"
    with pytest.raises(CheckpointError, match="another job saves to the same place"), drafted(url, OLD) as (one,):
        fill(one, OLD)
        one.output.flush()
        zeroload.convert(NEW, url, **TWO)
        tidy = bucket.names()
    assert (version(bucket), bucket.names(), bucket.unfinished()) == (1, tidy, [])


@pytest.mark.slow
def test_shards_of_several_parts_are_copied_to_their_names(bucket, monkeypatch):
    monkeypatch.setattr(s3, "_COPIED_PART_BYTES", 6 << 20)
    for seed in (0, 1):
        zeroload.convert(large(seed), f"{bucket.url}/out", max_shard_size="1MB")
    assert sum("x-amz-copy-source-range" in request.headers for request in bucket.proxy.requests) == 3
    assert_same(as_transformers_reads(bucket, "out/"), large(1))


def test_tags(bucket):
    bucket.put("run/mine/model.safetensors", b"")
    dies_after(bucket, 1)
    with pytest.raises(CheckpointError):
        zeroload.convert(OLD, f"{bucket.url}/run", tag="killed")
    bucket.proxy.reset()
    for tag, state in (("b", OLD), ("c", OLD), ("a", NEW)):
        zeroload.convert(state, f"{bucket.url}/run", tag=tag, keep=2)
    assert {key.partition("/")[0] for key in bucket.names("run/")} == {"a", "c", "latest", "mine"}
    assert (bucket.get("run/latest"), version(bucket, "run/a/")) == (b"a", 1)
    assert_same(zeroload.open(f"{bucket.url}/run"), NEW)


def test_a_key_with_two_dots_takes_no_other_folder_along(bucket):
    zeroload.convert(OLD, f"{bucket.url}/run", tag="old")
    bucket.put("run/old/../notes", b"")
    bucket.put("run/logs/first", b"")
    zeroload.convert(NEW, f"{bucket.url}/run", tag="new", keep=1)
    assert (version(bucket, "run/old/"), version(bucket, "run/new/")) == (2, 1)
    assert {"latest", "logs/first"} <= set(bucket.names("run/"))


def test_an_upload_to_a_store_that_stops_reading_ends(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        stores.use(f"http://127.0.0.1:{deaf.getsockname()[1]}", monkeypatch)
        monkeypatch.setattr("zeroload.storage.stores.SILENCE_SECONDS", 0.02)
        with pytest.raises(OSError, match="in the last of 4 attempts"):
            fs.put(fs.find("s3://bucket/key"), bytes(32 << 20))


def test_the_command_line_carries_the_config_along(bucket, tmp_path):
    write(tmp_path / "model", NEW, side_files={"config.json": b'{"dtype": "float32"}', "tokenizer.json": b"mine"})
    assert cli.main(["convert", str(tmp_path / "model"), f"{bucket.url}/a", "--max-shard-size", "280"]) == 0
    assert cli.main(["convert", f"{bucket.url}/a", f"{bucket.url}/b", "--dtype", "bf16"]) == 0
    assert_same(as_transformers_reads(bucket, "b/"), {name: value.bfloat16() for name, value in NEW.items()})
    assert (json.loads(bucket.get("b/config.json")), bucket.get("b/tokenizer.json")) == ({"dtype": "bfloat16"}, b"mine")
    assert [cli.main(["diff", str(tmp_path / "model"), f"{bucket.url}/{name}"]) for name in "ab"] == [0, 1]


def test_destinations_that_are_refused(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UnsupportedError, match="only reads from http://"):
        zeroload.convert(NEW, f"{bucket.proxy.endpoint}/out")
    with pytest.raises(ValueError, match="Pass it as a str"):
        zeroload.convert(NEW, Path(bucket.url) / "out")
    with pytest.raises(CheckpointError, match="a file is there"):
        zeroload.convert(NEW, bucket.put("file", b"mine"))
    with pytest.raises(CheckpointError, match="NoSuchBucket"):
        zeroload.convert(NEW, f"{bucket.url}-misspelt/w.bin")
    huge = {"w": torch.empty(5 << 40, dtype=torch.uint8, device="meta")}
    with pytest.raises(UnsupportedError, match="5 TiB"), drafted(f"{bucket.url}/w.bin", huge):
        pass
    assert (bucket.names(), list(tmp_path.iterdir())) == (["file"], [])


@pytest.mark.parametrize("size", [1, 5 << 20, 80_000 << 20, (80_000 << 20) + 1, 5 << 40])
def test_parts_are_within_the_limits_of_s3(size):
    part = s3.part_bytes(size, s3.PART_BYTES)
    assert 5 << 20 <= part <= 5 << 30
    assert part * 10_000 >= size


@pytest.mark.parametrize("name", ["w.safetensors", "w.bin"])
def test_memory_is_bounded_whatever_the_order_within_a_round(bucket, name, monkeypatch):
    sizes, zeros, sent = [3, 30_001] * 100 + [3_000_001], memoryview(bytes(40_000)), []
    monkeypatch.setattr(s3, "PART_BYTES", 1 << 16)
    monkeypatch.setattr(s3._S3Output, "_send", lambda output, name, number, part: sent.append(len(part)))
    entries = [layout.Entry((f"w{at}",), (size,), ["float32", "int16"][at % 3 == 1]) for at, size in enumerate(sizes)]
    planned = layout.plan(fs.find(f"{bucket.url}/{name}"), entries, layout.Extras(), None, "5GB", layout.Identity(""))
    one = writer.Writer(planned, {name: s3._Upload(name, "", planned.sizes[name])})
    tracemalloc.start()
    try:
        for indexes in writer.rounds(planned, dict.fromkeys(range(len(entries)), 0), 1 << 18):
            for index in sorted(indexes, key=lambda index: -entries[index].nbytes):  # The small ones leave holes.
                nbytes, itemsize = entries[index].nbytes, entries[index].nbytes // sizes[index]
                for start in range(0, nbytes, len(zeros)):
                    one.write(index, start // itemsize, zeros[: nbytes - start])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sum(sent) == planned.sizes[name] > 20_000_000
    assert peak < 1_000_000


@pytest.mark.parametrize(("name", "framed"), [("out", "partNumber"), ("w.bin", "partNumber"), ("out", "no part")])
def test_a_store_that_keeps_a_requests_framing_replaces_nothing(bucket, monkeypatch, name, framed):
    zeroload.convert(OLD, f"{bucket.url}/{name}")
    answer = bucket.proxy.answer

    def keeping(request, target):
        if request.method == "PUT" and ("partNumber" in request.query) == (framed == "partNumber"):
            request.body += b"\r\n0\r\n\r\n"
            request.headers.replace_header("Content-Length", str(len(request.body)))
        return answer(request, target)

    monkeypatch.setattr(bucket.proxy, "answer", keeping)
    with pytest.raises(CheckpointError, match=r"the store holds .* was sent .* untouched"):
        zeroload.convert(NEW, f"{bucket.url}/{name}")
    assert_same(zeroload.open(f"{bucket.url}/{name}"), OLD)
    assert (len(bucket.names()), bucket.unfinished()) == (1, [])


def test_a_directory_bucket_lists_only_whole_folders(bucket):
    bucket.s3.create_multipart_upload(Bucket=bucket.name, Key="a/w.bin")
    bucket.s3.create_multipart_upload(Bucket=bucket.name, Key="a/w.bin.other")
    bucket.proxy.fault = lambda request: None if request.query.get("prefix", "/").endswith("/") else 400
    zeroload.convert(NEW, f"{bucket.url}/a/w.bin")
    assert (bucket.names(), bucket.unfinished()) == (["a/w.bin"], ["a/w.bin.other"])


def test_a_link_that_is_signed_for_the_weights_alone_gives_them(bucket):
    zeroload.convert(RESUMABLE, f"{bucket.url}/run", resumable=True, dtype="bf16")
    url = bucket.s3.generate_presigned_url("get_object", {"Bucket": bucket.name, "Key": "run/model.safetensors"})
    url = url.replace(bucket.proxy.upstream, bucket.proxy.endpoint)
    bucket.proxy.fault = lambda request: None if request.path.endswith("/model.safetensors") else 403
    with zeroload.open(url) as opened:
        stored = load(bucket.get("run/model.safetensors"))
        assert_same({name: opened[name] for name in stored}, stored)
        assert "without its masters" in opened.notes[0]
    bucket.proxy.fault = lambda request: None if request.path.endswith("/model.safetensors") else 503
    with pytest.raises(CheckpointError, match="503"):
        zeroload.open(url)
