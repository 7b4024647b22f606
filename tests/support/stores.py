"""Stores on loopback: a real S3 server behind a proxy that records and fails, and a folder on the web."""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

from zeroload.ops.launch import reserve_port

KEY, SECRET = "dummy-key", "dummy-secret"


def environment(endpoint):
    """Leaves the libraries no other credentials to look for, and no other place to go."""
    return {
        **dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"], endpoint),
        **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull),
        **dict.fromkeys(["NO_PROXY", "no_proxy"], "127.0.0.1"),
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false",
    }


def use(endpoint, monkeypatch):
    from zeroload.storage import stores

    for name, value in environment(endpoint).items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(stores, "PAUSES_SECONDS", (0,) * 3)


def client(endpoint):
    import boto3
    from botocore.config import Config

    config = Config(signature_version="s3v4", proxies={}, retries={"total_max_attempts": 1})
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return boto3.Session().client("s3", "us-east-1", endpoint_url=endpoint, config=config, **keys)


@contextlib.contextmanager
def s3_server(folder):
    """Gives its name and endpoint: SeaweedFS if `weed` is on the PATH, and otherwise moto's server."""
    ports = [reserve_port() for _ in range(8)]
    if shutil.which("weed"):
        user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        name, command = "SeaweedFS", ["weed", "server", "-s3", "-s3.config=s3.json", "-dir=.", "-ip=127.0.0.1"]
        command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-volume.max=1000", "-volume.minFreeSpace=0"]
        command += ["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]
        command += [f"-{option}={port}" for option, port in zip(names, ports, strict=True)]
    else:
        name, command = "moto", [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(ports[0])]
    with open(folder / "log", "w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 300
        while not _listens(ports[0]):
            assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.05)
        yield name, f"http://127.0.0.1:{ports[0]}"
    finally:
        server.kill()
        server.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes
    sent: range = range(0)
    """The bytes of the object that the answer carried."""

    @property
    def changes_objects(self):
        is_part = "partNumber" in self.query or "uploads" in self.query
        is_abort = self.method == "DELETE" and "uploadId" in self.query
        return self.method in ("PUT", "POST", "DELETE") and not is_part and not is_abort


class Server(ThreadingHTTPServer):
    """`fault(request)` may give a status to answer with, "drop" to hang up before serving, "lose" to hang up after,
    or "cut" to hang up halfway through the answer."""

    request_queue_size = 128

    def __init__(self, context=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http{'s' * bool(context)}://127.0.0.1:{self.server_port}"
        if context:
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.requests, self.fault, self.around = [], lambda request: None, lambda request: contextlib.nullcontext()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], OSError):  # A client may hang up.
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def serve(self):
        parts, server = urlsplit(self.path), self.server
        query = {key: values[0] for key, values in parse_qs(parts.query, keep_blank_values=True).items()}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, unquote(parts.path), query, self.headers, body)
        server.requests.append(request)
        fault = server.fault(request)
        if isinstance(fault, int):
            code = {503: "SlowDown", 403: "AccessDenied"}.get(fault, "InternalError")
            status, headers, body = fault, {}, f"<Error><Code>{code}</Code><Message>{KEY}</Message></Error>".encode()
        elif fault != "drop":
            with server.around(request):
                status, headers, body = server.answer(request, self.path)
        self.close_connection = fault in ("drop", "lose", "cut")
        if fault in ("drop", "lose"):
            return
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        body = b"" if self.command == "HEAD" else body[: len(body) // 2] if fault == "cut" else body
        if match := re.match(r"bytes (\d+)", headers.get("content-range", "")):
            request.sent = range(int(match[1]), int(match[1]) + len(body))
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def log_message(self, *arguments):
        pass


class Proxy(Server):
    def __init__(self, upstream, context=None):
        self.upstream = upstream
        super().__init__(context)

    def answer(self, request, target):
        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.upstream).netloc)) as connection:
            connection.request(request.method, target, request.body, dict(request.headers))
            response = connection.getresponse()
            headers = {name.lower(): value for name, value in response.getheaders()}
            kept = {name: value for name, value in headers.items() if name not in ("connection", "transfer-encoding")}
            return response.status, kept, response.read()


class Web(Server):
    """A folder, as a web server gives it, and as the bucket "bucket" of Google's JSON API."""

    def __init__(self, folder, context=None):
        self.folder, self.lists, self.has_ranges, self.has_tags = folder, True, True, True
        super().__init__(context)

    def answer(self, request, target):
        name = request.path.removeprefix("/storage/v1/b/bucket/o")
        path, is_google = self.folder / name.strip("/"), name != request.path
        if is_google and not name:
            return 200, {"content-type": "application/json"}, json.dumps(self._page(**request.query)).encode()
        if path.is_dir() and self.lists and not is_google:
            if not name.endswith("/"):
                return 301, {"location": quote(name) + "/"}, b""
            links = ["../", "?C=N", *(quote(one.name) + "/" * one.is_dir() for one in path.iterdir())]
            return 200, {"content-type": "text/html"}, "".join(f'<a href="{one}">x</a>' for one in links).encode()
        if not path.is_file():
            return 404, {}, b""
        data = path.read_bytes()
        if is_google and "alt" not in request.query:
            return 200, {"content-type": "application/json"}, json.dumps({"size": str(len(data))}).encode()
        headers = {"x-goog-generation" if is_google else "etag": hash(data)} if self.has_tags else {}
        if not self.has_ranges or "Range" not in request.headers:
            return 200, headers, data
        first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
        if first >= len(data):
            return 416, {}, b""
        headers["content-range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        return 206, headers, data[first : last + 1]

    def _page(self, prefix, delimiter=None, pageToken=0, maxResults=3):  # Google's names.
        keys = [str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file()]
        below = (key.removeprefix(prefix) for key in keys if key.startswith(prefix))
        names = sorted({prefix + ("".join(key.partition("/")[:2]) if delimiter else key) for key in below})
        start, stop = int(pageToken), int(pageToken) + int(maxResults)
        items = [{"name": name} for name in names[start:stop] if not name.endswith("/")]
        page = {"items": items, "prefixes": [name for name in names[start:stop] if name.endswith("/")]}
        return page | ({"nextPageToken": str(stop)} if stop < len(names) else {})


class Bucket:
    """Seen through boto3, and not through the proxy."""

    def __init__(self, s3, proxy, name):
        self.s3, self.proxy, self.name, self.url = s3, proxy, name, f"s3://{name}"
        s3.create_bucket(Bucket=name)

    def names(self, prefix=""):
        found = self.s3.list_objects_v2(Bucket=self.name, Prefix=prefix).get("Contents", [])
        return sorted(one["Key"].removeprefix(prefix) for one in found if not one["Key"].endswith("/"))

    def unfinished(self):
        return [one["Key"] for one in self.s3.list_multipart_uploads(Bucket=self.name).get("Uploads", [])]

    def get(self, key):
        return self.s3.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, data):
        self.s3.put_object(Bucket=self.name, Key=key, Body=data)
        return f"{self.url}/{key}"

    def upload(self, folder):
        files = [path for path in folder.rglob("*") if path.is_file()]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda path: self.put(str(path.relative_to(folder)), path.read_bytes()), files))
        return self.url

    def download(self, prefix, folder):
        for key in self.names(prefix):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(self.get(prefix + key))
        return folder
