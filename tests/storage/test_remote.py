"""Reading from S3, Google's API and the web gives what reading from a disk gives, or an error."""

import itertools
import json
import pickle
import random
import shutil
import ssl
import subprocess
import sys
import threading
import traceback
import zipfile

import pytest
import torch
from safetensors.torch import save, save_file

import zeroload
from tests.formats.helpers import assert_same, noise, rezip, saved, weights
from tests.support import stores
from zeroload import CheckpointError, CheckpointNotFoundError, UnsupportedError, cli
from zeroload.storage import fs, urls

STATE = weights() | {"large": noise((301, 307)), "empty": torch.empty(0, 3), "last": noise((11,), torch.int8)}
DATA = random.Random(0).randbytes(300_000)


@pytest.fixture
def web(tmp_path, monkeypatch):
    with stores.Web(tmp_path) as server:
        stores.use(server.endpoint, monkeypatch)
        yield server


@pytest.fixture(params=["s3", "gs", "http"])
def serve(request, tmp_path):
    """Call it for the URL of what is now in `tmp_path`, with its options and its server."""
    if request.param == "s3":
        bucket = request.getfixturevalue("bucket")
        return lambda: (bucket.upload(tmp_path), {}, bucket.proxy)
    server = request.getfixturevalue("web")
    if request.param == "gs":
        return lambda: ("gs://bucket", {"token": "anon", "endpoint_url": server.endpoint}, server)
    return lambda: (server.endpoint, {}, server)


def sharded(folder, state=STATE):
    folder.mkdir(parents=True)
    weight_map = {name: f"shard {at % 2} of 100%.safetensors" for at, name in enumerate(state)}
    for shard in set(weight_map.values()):
        save_file({name: state[name] for name in state if weight_map[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def fetched(server):
    return sorted(itertools.chain.from_iterable(request.sent for request in server.requests))


def test_every_format(serve, tmp_path):
    save_file(STATE, tmp_path / "one.safetensors")
    saved(tmp_path / "zip.bin", STATE)
    saved(tmp_path / "legacy.bin", STATE, _use_new_zipfile_serialization=False)
    rezip(saved(tmp_path / "deflated.bin", STATE))
    rezip(saved(tmp_path / "stored.bin", STATE), method=zipfile.ZIP_STORED)
    sharded(tmp_path / "run" / "step 2")
    (tmp_path / "run" / "latest").write_text("step 2")
    url, options, _ = serve()
    for name in ("one.safetensors", "zip.bin", "legacy.bin", "deflated.bin", "stored.bin", "run/", "run/step 2"):
        with zeroload.open(f"{url}/{name}", storage_options=options) as opened:
            assert_same(opened, STATE)
    with pytest.raises(CheckpointNotFoundError, match=r"has no tag 'step 3'\. It has step 2\."):
        zeroload.open(f"{url}/run", tag="step 3", storage_options=options)
    with pytest.raises(CheckpointNotFoundError, match=f"no file or folder at {url}/ru\\."):
        zeroload.open(f"{url}/ru", storage_options=options)


def test_each_byte_is_fetched_once_through_failures_and_a_change_is_an_error(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("zeroload.storage.stores._REQUEST_BYTES", 70_001)
    (tmp_path / "file").write_bytes(DATA)
    (tmp_path / "empty").write_bytes(b"")
    url, options, server = serve()
    assert fs.open(fs.find(f"{url}/empty", options)).size == 0
    file = fs.open(fs.find(f"{url}/file", options))
    assert file.is_remote
    assert file.read(0, len(DATA)) == DATA
    assert fetched(server) == list(range(len(DATA)))

    faults = [503, "cut", "drop"]
    server.fault = lambda request: faults.pop() if faults else None
    again = fs.reopened(urls.UrlUnpickler(pickle.dumps(file.description), file.path).load())
    assert again.read(100_000, 60_000) == DATA[100_000:160_000]
    assert not faults

    (tmp_path / "file").write_bytes(DATA[::-1])
    serve()
    for use in (lambda: file.read(200_000, 5), lambda: again.read(0, 5), file.require_current):
        with pytest.raises(CheckpointError, match=f"{url}/file changed while it was being read"):
            use()


def test_the_requests_of_one_read_are_open_at_once(web, tmp_path, monkeypatch):
    monkeypatch.setattr("zeroload.storage.stores._REQUEST_BYTES", 10_000)
    (tmp_path / "file").write_bytes(DATA)
    file, all_there = fs.open(fs.find(f"{web.endpoint}/file")), threading.Barrier(16, timeout=60)

    def hold(request):
        all_there.wait()

    web.fault = hold
    assert file.read(100_000, 160_000) == DATA[100_000:260_000]


@pytest.mark.parametrize("name", ["w.safetensors", "w.bin"])
def test_headers_take_few_requests(web, tmp_path, name):
    state = {f"w{index}": noise((3001 + index,)) for index in range(150)} | {"none": torch.empty(0)}
    (save_file if name == "w.safetensors" else torch.save)(state, tmp_path / name)
    zeroload.convert(tmp_path / name, tmp_path / f"ours-{name}")
    for one in (name, f"ours-{name}"):
        web.reset()
        with zeroload.open(f"{web.endpoint}/{one}") as opened:
            assert len(web.requests) <= 3
            assert_same(opened, state)
        once = fetched(web)[1:]  # The first byte is also how a server says that the file exists.
        assert len(once) == len(set(once))


def test_retries_end_and_a_failing_store_is_never_taken_for_an_empty_one(serve, tmp_path):
    save_file(STATE, tmp_path / "w.safetensors")
    url, options, server = serve()
    with zeroload.open(f"{url}/w.safetensors", storage_options=options) as opened:
        server.reset()
        server.fault = lambda request: 503
        with pytest.raises(CheckpointError, match=r"w.safetensors: the server answered 503.* last of 4 attempts"):
            opened["large"]
    assert len(server.requests) == 4
    for fault, message in ((403, "answered 403.* Check the credentials"), ("drop", "connection failed")):
        server.fault = lambda request, fault=fault: fault
        with pytest.raises(CheckpointError, match=message) as caught:
            zeroload.open(f"{url}/w.safetensors", storage_options=options)
        assert not isinstance(caught.value, CheckpointNotFoundError)
        assert stores.KEY not in "".join(traceback.format_exception(caught.value))


def test_a_signed_request_serves_many_ranges_until_it_is_old_or_refused(bucket, monkeypatch):
    file = fs.open(fs.find(bucket.put("file", DATA)))

    def signings():
        """How many the client has made, once it has read two more ranges."""
        for start in (100_000, 200_000):
            assert file.read(start, 50_000) == DATA[start : start + 50_000]
        return len({request.headers["amz-sdk-invocation-id"] for request in bucket.proxy.requests})

    first, refusals = signings(), [403]
    assert signings() == first
    bucket.proxy.fault = lambda request: refusals.pop() if refusals else None
    assert signings() == first + 1
    monkeypatch.setattr("zeroload.storage.s3._SIGNED_SECONDS", 0)
    assert signings() == first + 3


def test_a_missing_bucket_is_not_a_run_that_has_yet_to_start(bucket):
    with pytest.raises(CheckpointError, match="NoSuchBucket") as caught:
        zeroload.open(f"{bucket.url}-misspelt/run")
    assert not isinstance(caught.value, CheckpointNotFoundError)


def test_storage_options_and_a_listing_of_several_pages(bucket, tmp_path, monkeypatch):
    sharded(tmp_path / "model")
    url = bucket.upload(tmp_path) + "/model"
    bucket.put("model/", b"")
    with stores.Web(tmp_path) as wrong:
        stores.use(wrong.endpoint, monkeypatch)
        options = {"endpoint_url": bucket.proxy.endpoint, "s3_additional_kwargs": {"MaxKeys": 2}}
        model = torch.nn.ParameterDict({"large": torch.zeros(301, 307)})
        zeroload.load(model, zeroload.open(url, storage_options=options), include="large")
    assert_same(model.state_dict(), {"large": STATE["large"]})
    assert not wrong.requests
    assert any("continuation-token" in request.query for request in bucket.proxy.requests)
    with pytest.raises(ValueError, match="storage_options are for URLs"):
        zeroload.open(tmp_path / "model", storage_options=options)


def test_a_web_server_that_lists_nothing(web, tmp_path):
    web.lists = False
    sharded(tmp_path / "model")
    (tmp_path / "model" / "config.json").write_text('{"dtype": "float32"}')
    zeroload.convert(f"{web.endpoint}/model", tmp_path / "copy")
    assert_same(zeroload.open(tmp_path / "copy"), STATE)
    assert json.loads((tmp_path / "copy" / "config.json").read_text()) == {"dtype": "float32"}


def test_a_web_server_without_ranges_or_versions(web, tmp_path, monkeypatch):
    url = f"{web.endpoint}/{saved(tmp_path / 'w.bin', STATE).name}"
    opened = zeroload.open(url)
    web.has_ranges = False
    with pytest.raises(CheckpointError, match="doesn't send the range"):
        opened["large"]
    assert_same(zeroload.open(url), STATE)  # It is small, so it is taken whole.
    monkeypatch.setattr("zeroload.storage.stores._WHOLE_BYTES", 100_000)
    with pytest.raises(CheckpointError, match="doesn't send the range"):
        zeroload.open(url)
    web.has_ranges, web.has_tags = True, False
    with pytest.raises(CheckpointError, match="a change to the file would go unseen"):
        zeroload.open(url)


def test_a_presigned_url(bucket):
    key = "a b+c/w.safetensors"
    bucket.put(key, save(STATE))
    url = bucket.s3.generate_presigned_url("get_object", {"Bucket": bucket.name, "Key": key})
    with zeroload.open(url) as opened:
        assert_same(opened, STATE)
        assert "Signature" not in repr(opened)


def test_secrets_reach_the_server_and_no_message(web, tmp_path, capsys):
    save_file(STATE, tmp_path / "w.safetensors")
    (tmp_path / "empty").write_bytes(b"")
    home = web.endpoint.replace("://", "://me:hunter2@")
    for name, code in (("w.safetensors", 0), ("empty", 1), ("absent", 2)):
        assert cli.main(["inspect", "--json", f"{home}/{name}?sig=hunter2"]) == code
    assert all(r.query == {"sig": "hunter2"} and "Authorization" in r.headers for r in web.requests)
    for fault in (403, "drop"):
        web.fault = lambda request, fault=fault: fault
        assert cli.main(["inspect", f"{home}/w.safetensors?sig=hunter2"]) == 2
    for url in ("s3://me:hunter2/x@bucket/w", "http://me:hunter2/x@127.0.0.1/w", "ftp://me:hunter2@127.0.0.1/w"):
        assert cli.main(["inspect", url]) == 2
    said = "".join(capsys.readouterr())
    assert f"{web.endpoint}/w.safetensors" in said
    assert "hunter2" not in said


@pytest.mark.skipif(not shutil.which("openssl"), reason="it needs openssl to make a certificate")
def test_https(tmp_path):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate"
    command += " -subj /CN=loopback -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    sharded(tmp_path / "model")
    with stores.Web(tmp_path, context) as server:
        options = {"ssl": ssl.create_default_context(cafile=tmp_path / "certificate"), "headers": {"Token": "mine"}}
        assert_same(zeroload.open(f"{server.endpoint}/model", storage_options=options), STATE)
        assert all(request.headers["Token"] == "mine" for request in server.requests)
        with pytest.raises(CheckpointError, match="Check the server's certificate"):
            zeroload.open(f"{server.endpoint}/model")


@pytest.mark.parametrize(("scheme", "package"), [("s3", "s3fs"), ("gs", "gcsfs.core"), ("http", "aiohttp")])
def test_a_missing_extra_is_named(web, scheme, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    for module in ("s3", "web"):
        monkeypatch.delitem(sys.modules, f"zeroload.storage.{module}", raising=False)
    url = f"{web.endpoint}/w" if scheme == "http" else f"{scheme}://bucket/w"
    with pytest.raises(UnsupportedError, match=rf"pip install 'zeroload\[{scheme}\]'"):
        zeroload.open(url, storage_options={"token": "anon", "endpoint_url": web.endpoint})
