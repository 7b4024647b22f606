"""Hub ids, through the real client, against a small Hub on loopback."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import huggingface_hub.constants
import pytest

from tests.formats.helpers import assert_same, loaded, weights, write
from zeroload import CheckpointError, CheckpointNotFoundError
from zeroload.formats import hub

COMMIT = "a" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `server.folder` as the repository `me/model`."""

    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        if self.server.status != 200:
            return self.answer(b"{}", self.server.status)
        if "/me/model" not in path:
            return self.answer(b"{}", 404, {"X-Error-Code": "RepoNotFound"})
        if "/absent" in path:
            return self.answer(b"{}", 404, {"X-Error-Code": "RevisionNotFound"})
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            return self.answer(json.dumps(listing).encode())
        if path.startswith("/api/"):
            info = {"id": "me/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(json.dumps(info).encode())
        data = files[path.rpartition("/")[2]]
        return self.answer(data, 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()})

    do_HEAD = do_GET

    def answer(self, body, status=200, headers=None):
        self.send_response(status)
        for header in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.status = tmp_path / "repository", 200
    server.folder.mkdir()
    endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(("format", "size"), [("safetensors", 1000), ("safetensors", 280), ("torch", 280)])
def test_one_set_of_weights_is_fetched_and_then_works_offline(server, monkeypatch, format, size):
    paths = write(server.folder, weights(), format, size, {"config.json": b"{}", "tokenizer.json": b"{ }"})
    for other in ("model.onnx", "consolidated.safetensors", *(["pytorch_model.bin"] if format != "torch" else [])):
        (server.folder / other).write_text(other)
    folder = hub.download("me/model")
    assert {path.name for path in folder.iterdir()} == {*(path.name for path in paths), "config.json", "tokenizer.json"}
    assert_same(loaded(folder), weights())
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert hub.download("me/model") == folder


@pytest.mark.parametrize("name", ["./model", "/absent", "~/model", "a/b/c", "w.bin", "repository/model", "a b", ""])
def test_what_is_shaped_like_a_path_never_reaches_the_hub(server, name):
    server.status = 500
    with pytest.raises(CheckpointNotFoundError, match=f"no file or folder at {name}. Check the path"):
        hub.download(name)


def test_absence_is_told_from_trouble(server):
    with pytest.raises(CheckpointNotFoundError, match=r"me/other.*no such repository"):
        hub.download("me/other")
    with pytest.raises(CheckpointNotFoundError, match="no safetensors or torch weights"):
        hub.download("me/model")
    with pytest.raises(CheckpointError, match="no revision 'absent'") as revision:
        hub.download("me/model", "absent")
    server.status = 403
    with pytest.raises(CheckpointError, match="asking the Hub failed") as trouble:
        hub.download("me/model")
    assert not any(isinstance(caught.value, CheckpointNotFoundError) for caught in (revision, trouble))
