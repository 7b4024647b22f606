"""Stores that do what their protocols allow and a usual one doesn't, and secrets that stay on their rank."""

import base64
import datetime
import email.utils
import hashlib
import pickle
import ssl
import subprocess
import time
import zlib

import google.auth.credentials
import google.auth.exceptions
import pytest
import torch.distributed as dist
from safetensors.torch import load, save, save_file

import zeroload
from tests.formats.helpers import assert_same
from tests.storage.test_remote import STATE, serve, sharded, web  # noqa: F401
from tests.support import engines, stores
from tests.support.models import untied, weights
from zeroload import CheckpointError
from zeroload.ranks.rendezvous import Mailbox
from zeroload.storage import fs
from zeroload.storage import stores as zeroload_stores


def answering(server, monkeypatch, special):
    """`special(request, target)` may give another answer than the server's own."""
    usual = server.answer
    monkeypatch.setattr(server, "answer", lambda *asked: special(*asked) or usual(*asked))


@pytest.mark.parametrize("serve", ["s3", "gs"], indirect=True)
def test_a_listing_whose_first_page_is_empty(serve, tmp_path, monkeypatch):  # noqa: F811
    def paged(request, target):
        if "list-type" in request.query and "continuation-token" not in request.query:
            more = "<IsTruncated>true</IsTruncated><NextContinuationToken>start</NextContinuationToken>"
            return 200, {}, f"<ListBucketResult>{more}</ListBucketResult>".encode()
        if request.query.get("continuation-token") == "start":
            return stores.Proxy.answer(server, request, target.replace("continuation-token=start", "other=1"))
        if request.path.endswith("/o") and "pageToken" not in request.query:
            return 200, {"content-type": "application/json"}, b'{"nextPageToken": "0"}'
        return None

    sharded(tmp_path / "model")
    url, options, server = serve()
    answering(server, monkeypatch, paged)
    assert_same(zeroload.open(f"{url}/model", storage_options=options), STATE)


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_obeyed(serve, as_date, tmp_path, monkeypatch):  # noqa: F811
    async def sleep(seconds, real=zeroload_stores.asyncio.sleep):
        slept.append(seconds)
        await real(0)

    def busy(request, target):
        if not waits:
            return None
        wait = waits.pop()
        return 429, {"Retry-After": email.utils.formatdate(time.time() + wait, usegmt=True) if as_date else wait}, b""

    save_file(STATE, tmp_path / "w.safetensors")
    (url, options, server), slept, waits = serve(), [], [70]
    answering(server, monkeypatch, busy)
    monkeypatch.setattr(zeroload_stores.asyncio, "sleep", sleep)
    assert_same(zeroload.open(f"{url}/w.safetensors", storage_options=options), STATE)
    assert 30 < max(slept) <= 70
    waits.append(3600)
    with pytest.raises(CheckpointError, match=r"429. Try again in 3,\d\d\d s"):
        zeroload.open(f"{url}/w.safetensors", storage_options=options)


def test_the_environments_proxy_and_its_exceptions(serve, tmp_path, monkeypatch):  # noqa: F811
    save_file(STATE, tmp_path / "w.safetensors")
    url, options, server = serve()
    (tmp_path / "netrc").write_text("default login me password mine")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    options |= {"headers": {"Authorization": "Bearer mine"}} if url.startswith("http") else {}
    with stores.Proxy(server.endpoint) as proxy:
        monkeypatch.setenv("http_proxy", proxy.endpoint)
        for exceptions in ("127.0.0.1", "elsewhere"):
            for name in ("NO_PROXY", "no_proxy"):
                monkeypatch.setenv(name, exceptions)
            assert_same(zeroload.open(f"{url}/w.safetensors", storage_options=options), STATE)
            assert bool(proxy.requests) == (exceptions == "elsewhere")


def test_a_redirect_is_followed_as_it_is_spelt(web, tmp_path, monkeypatch):  # noqa: F811
    signed = "/w.safetensors?credential=a%2Fb%3Ac&signature=%7E%2b"

    def signing(request, target):
        if request.path == "/link.safetensors":
            return 302, {"Location": web.endpoint + signed}, b""
        return None if target == signed else (403, {}, b"")

    save_file(STATE, tmp_path / "w.safetensors")
    answering(web, monkeypatch, signing)
    assert_same(zeroload.open(f"{web.endpoint}/link.safetensors"), STATE)


@pytest.mark.parametrize("error", [google.auth.exceptions.TransportError, google.auth.exceptions.RefreshError, None])
def test_a_google_token_that_fails_once(web, error, tmp_path):  # noqa: F811
    class Credentials(google.auth.credentials.Credentials):
        def refresh(self, request):
            if error and failures:
                raise failures.pop()
            self.token, self.expiry = "token", datetime.datetime(2999, 1, 1)

    save_file(STATE, tmp_path / "w.safetensors")
    failures = [error or 401]
    web.fault = lambda request: failures.pop() if failures else None
    options = {"token": Credentials(), "endpoint_url": web.endpoint, "project": "mine"}
    assert_same(zeroload.open("gs://bucket/w.safetensors", storage_options=options), STATE)
    assert not failures
    assert web.requests[-1].headers["Authorization"] == "Bearer token"


def test_renewed_keys_are_used_even_by_a_checkpoint_that_is_open(bucket, tmp_path, monkeypatch):
    def renew(key):
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=secret\n")
        bucket.proxy.fault = lambda request: None if f"={key}/" in request.headers["Authorization"] else 403

    url = bucket.put("w.safetensors", save(STATE))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    renew("first")
    with zeroload.open(url) as opened:
        renew("second")
        bucket.proxy.reset()
        assert_same(opened, STATE)
    assert all("=second/" in request.headers["Authorization"] for request in bucket.proxy.requests)


def test_bodies_go_plain_over_tls(bucket, tmp_path, monkeypatch):
    """The client frames them only there."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate"
    command += " -subj /CN=loopback -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    save_file(STATE, tmp_path / "w.safetensors")
    with stores.Proxy(bucket.proxy.upstream, context) as secure:
        stores.use(secure.endpoint, monkeypatch)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "certificate"))
        zeroload.convert(tmp_path / "w.safetensors", f"{bucket.url}/model")
    assert_same(load(bucket.get("model/model.safetensors")), STATE)
    for request in (request for request in secure.requests if request.method == "PUT"):
        assert "Content-Encoding" not in request.headers
        assert base64.b64decode(request.headers["Content-MD5"]) == hashlib.md5(request.body).digest()


def test_a_url_that_has_lost_its_secrets_in_a_pickle_makes_no_request(web):  # noqa: F811
    copy = pickle.loads(pickle.dumps(fs.find(f"{web.endpoint}/w?sig=hunter")))
    with pytest.raises(zeroload.UnsupportedError, match="stay in their process"):
        zeroload.open(copy)
    assert not web.requests


def load_with_own_secrets(endpoint, monkeypatch):
    def append(mailbox, key, value, real=Mailbox._append):
        posted.append(pickle.dumps(value))
        if "payload" in key:
            posted.append(zlib.decompress(value[-1]))
        real(mailbox, key, value)

    stores.use(endpoint, monkeypatch)
    posted, engine = [], engines.engine("3-bf16")
    monkeypatch.setattr(Mailbox, "_append", append)
    home = endpoint.replace("://", f"://me:hunter{dist.get_rank()}@")
    url, options = f"{home}/model?sig=hunter", {"headers": {"Token": "hunter"}}
    for source in (url, zeroload.open(url, storage_options=options), url if dist.get_rank() else None):
        assert "hunter" not in repr(zeroload.load(engine, source))
        engines.assert_holds(engine, weights())
    with engines.all_raise(CheckpointError, "no file or folder"):
        zeroload.load(engine, f"{home}/absent?sig=hunter")
    assert any(b"safetensors" in one for one in posted)
    assert not any(b"hunter" in one for one in posted)


def test_each_rank_keeps_and_uses_its_own_secrets(web, tmp_path, on_ranks):  # noqa: F811
    sharded(tmp_path / "model", untied(weights()))
    on_ranks(2, load_with_own_secrets, endpoint=web.endpoint)
    assert all(request.query == {"sig": "hunter"} for request in web.requests if "shard" in request.path)
    logins = {base64.b64decode(request.headers["Authorization"].split()[1]) for request in web.requests}
    assert logins == {b"me:hunter0", b"me:hunter1"}
