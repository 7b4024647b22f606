"""Loading from an S3 server on loopback, which shares the cores with the ranks."""

import http.client
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import zeroload
from bench import limits, peers
from bench.harness import check_partitions, clear_partitions, own_ranges

_REQUEST_BYTES, _CONNECTIONS = 8 << 20, 16


def run(bench):
    sys.path.append(str(Path(__file__).resolve().parents[2]))
    from boto3.s3.transfer import TransferConfig

    from tests.support import stores

    path, folder = bench.checkpoint(), bench.folder / "s3"
    folder.mkdir()
    with stores.s3_server(folder) as (server, endpoint):
        os.environ.update(stores.environment(endpoint), RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0")
        client = stores.client(endpoint)
        client.create_bucket(Bucket="bench")
        in_turn = TransferConfig(use_threads=False)  # A new SeaweedFS fails some of its first uploads if they overlap.
        client.upload_file(str(path), "bench", path.name, Config=in_turn)
        signed = client.generate_presigned_url("get_object", {"Bucket": "bench", "Key": path.name})
        yield f"Load from S3 ({server}), 2 ranks", bench.on_ranks(2, _race, path, signed)


def _race(bench, path, signed):
    model, url = bench.partitioned_model(), f"s3://bench/{path.name}"
    contenders = {
        "zeroload.load": lambda: zeroload.load(model, url, progress=False),
        "bare ranged GETs": _ranged_gets(signed, own_ranges(model, path)),
        "Run:ai Model Streamer": peers.model_streamer(model, path, url),
    }
    for contender in filter(callable, contenders.values()):
        contender()  # A process makes its client once.
    size = path.stat().st_size
    return bench.race(
        contenders, lambda _: clear_partitions(model), lambda _: check_partitions(model, path), None, size
    )


def _ranged_gets(signed, ranges):
    """From a URL that is signed once, over kept connections, straight into the partitions."""
    url, own = urlsplit(signed), threading.local()
    requests = [
        (position + at, limits.as_bytes(values)[at : at + _REQUEST_BYTES])
        for values, position in ranges
        for at in range(0, values.nbytes, _REQUEST_BYTES)
    ]

    def get(position, into):
        if not hasattr(own, "connection"):
            own.connection = http.client.HTTPConnection(url.netloc)
        headers = {"Range": f"bytes={position}-{position + len(into) - 1}"}
        own.connection.request("GET", f"{url.path}?{url.query}", headers=headers)
        own.connection.getresponse().readinto(into)

    def run():
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            list(pool.map(get, *zip(*requests, strict=True)))

    return run
