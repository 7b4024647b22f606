"""S3, and the stores that speak its protocol, through s3fs."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import hashlib
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import s3fs
from aiohttp import ClientError as StreamError
from botocore import exceptions, parsers
from botocore.config import Config

from zeroload.storage import stores
from zeroload.storage.stores import Answer, Failure, Kind, Store
from zeroload.storage.urls import Url

_CONFIG = {
    "max_pool_connections": stores.CONNECTIONS,
    "read_timeout": stores.SILENCE_SECONDS,
    "retries": {"total_max_attempts": 1},  # Or the libraries' attempts would multiply with ours.
    # Otherwise bodies go in the aws-chunked framing, which some stores keep as if it were part of the object.
    "request_checksum_calculation": "when_required",
}
_CREDENTIAL_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
# An upload that is slower than this counts as cut.
_LEAST_BYTES_PER_SILENCE = 4 << 20
_CUT = (exceptions.HTTPClientError, exceptions.ConnectionError, exceptions.IncompleteReadError)


class S3(Store):
    def __init__(self, options: Mapping[str, Any]) -> None:
        files = (os.environ.get(variable, usual) for variable, usual in _CREDENTIAL_FILES.items())
        super().__init__(options, files)

    def _new_filesystem(self, options: dict[str, Any]) -> Any:
        filesystem = s3fs.S3FileSystem(**options)
        known = {name: value for name, value in _CONFIG.items() if name in Config.OPTION_DEFAULTS}
        filesystem.config_kwargs, filesystem.retries = known | filesystem.config_kwargs, 1
        return filesystem

    async def call(self, method: str, url: Url, **arguments: Any) -> Any:
        """One of the API's requests about the object at `url`, with retries."""
        return await self.retried(lambda: self._attempt(method, Bucket=url.host, Key=url.key, **arguments))

    @contextlib.asynccontextmanager
    async def get(self, url: Url, start: int, stop: int) -> AsyncIterator[Answer]:
        answer = await self._attempt("get_object", Bucket=url.host, Key=url.key, Range=f"bytes={start}-{stop - 1}")
        response = answer["Body"]  # It passes for aiohttp's, whose stream hands out its buffers without joining them.
        response = getattr(response, "raw_stream", response)
        try:
            with _translated():
                yield Answer(
                    answer["ResponseMetadata"]["HTTPHeaders"], (b async for b, _ in response.content.iter_chunks())
                )
        finally:
            response.release()

    async def kind(self, url: Url) -> Kind | None:
        found, denial = None, None
        try:
            found = await self.call("head_object", url) if url.key else None
        except Failure as failure:
            if not (failure.is_absence or failure.is_denial):  # A policy may allow only what is below a prefix.
                raise
            denial = failure if failure.is_denial else None
        if found and found["ContentLength"]:  # Some tools mark a folder with an empty object.
            return "file"
        async for page in self._objects(url, MaxKeys=1):
            if page.get("Contents") or not url.key:
                return "folder"
        if denial:
            raise denial
        return "file" if found else None

    async def listing(self, url: Url) -> dict[str, Kind]:
        names: dict[str, Kind] = {}
        async for page in self._objects(url, Delimiter="/"):
            names |= {one["Key"].removeprefix(url.prefix): "file" for one in page.get("Contents", ())}
            names |= {one["Prefix"].removeprefix(url.prefix)[:-1]: "folder" for one in page.get("CommonPrefixes", ())}
        return names

    async def unfinished(self, url: Url, prefix: str) -> list[tuple[str, str]]:
        """The key and id of each multipart upload in this bucket whose key starts with `prefix`."""
        found: list[tuple[str, str]] = []
        after: dict[str, str] = {}
        while True:
            page = await self._page("list_multipart_uploads", url, Prefix=prefix, **after)
            found += [(one["Key"], one["UploadId"]) for one in page.get("Uploads", ())]
            if not page.get("IsTruncated"):
                return found
            after = {"KeyMarker": _marker(page, "NextKeyMarker")}
            if page.get("NextUploadIdMarker"):  # A directory bucket has none.
                after["UploadIdMarker"] = page["NextUploadIdMarker"]

    async def _objects(self, url: Url, **arguments: Any) -> AsyncIterator[Any]:
        """Any page may be empty, the first too."""
        while True:
            page = await self._page("list_objects_v2", url, **arguments)
            yield page
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = _marker(page, "NextContinuationToken")

    async def _page(self, method: str, url: Url, **arguments: Any) -> Any:
        return await self.retried(lambda: self._attempt(method, Bucket=url.host, **{"Prefix": url.prefix} | arguments))

    async def _attempt(self, method: str, **arguments: Any) -> Any:
        patience = None
        if "Body" in arguments:  # The client's own timeout starts only once all of that is sent.
            patience = stores.SILENCE_SECONDS * (2 + len(arguments["Body"]) / _LEAST_BYTES_PER_SILENCE)
            # The one checksum that all stores know but for directory buckets. Object Lock requires one.
            if not arguments["Bucket"].endswith("--x-s3"):
                arguments["ContentMD5"] = await asyncio.to_thread(_md5, arguments["Body"])
        with _translated():
            return await asyncio.wait_for(self._filesystem._call_s3(method, **arguments), patience)


def _marker(page: Mapping[str, str], name: str) -> str:
    if not page.get(name):
        raise Failure(f"the store cut its listing short, and gave no {name} to go on from. Check the endpoint")
    return page[name]


def _md5(data: bytes) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except Failure:
        raise
    except (*_CUT, OSError, StreamError, asyncio.TimeoutError, parsers.ResponseParserError) as error:
        if isinstance(cause := error.__cause__, exceptions.ClientError):  # As s3fs wraps it.
            answer, code = cause.response.get("ResponseMetadata", {}), cause.response["Error"].get("Code", "")
            retry_after = answer.get("HTTPHeaders", {}).get("retry-after", "")
            raise stores.refusal(answer.get("HTTPStatusCode", 0), code, retry_after) from None
        raise stores.broken(error) from None
    except exceptions.NoCredentialsError:
        raise Failure(
            "there are no credentials. Set them as for the AWS tools, or for a public bucket, FSSPEC_S3_ANON=true"
        ) from None
    except (exceptions.BotoCoreError, exceptions.ClientError, ValueError) as error:
        raise Failure(
            f"the client could make no request ({type(error).__name__}). Check the bucket's name and the AWS settings"
        ) from None
