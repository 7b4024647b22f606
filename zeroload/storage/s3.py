"""S3, and the stores that speak its protocol, through s3fs.

It has no rename. A draft is a multipart upload for each file: no reader sees one until it is completed, and then it
replaces the object at once. A marker in the folder says whose turn it is, and holds the journal. A new transaction
aborts the uploads of any other and removes its marker, and each checks for its own before every step.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import copy
import hashlib
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import s3fs
from aiohttp import ClientError as StreamError
from botocore import exceptions, parsers
from botocore.config import Config

from zeroload.core.errors import CheckpointError, UnsupportedError
from zeroload.core.runs import Run
from zeroload.storage import drafts, stores
from zeroload.storage.base import RequestError
from zeroload.storage.drafts import Output, Transaction, Writable, cannot_write
from zeroload.storage.stores import Answer, Bucket
from zeroload.storage.urls import Url

T = TypeVar("T")

# S3 takes at most 10,000 parts, of 5 MiB to 5 GiB but for the last, and objects of up to 5 TiB:
# https://docs.aws.amazon.com/AmazonS3/latest/userguide/qfacts.html
MOST_PARTS, MOST_BYTES = 10_000, 5 << 40
PART_BYTES = 8 << 20
# A copy inside the store needs none of our memory.
_COPIED_PART_BYTES = 64 << 20
_TOKEN = "zeroload"
# For so long a signed request is used again. S3 takes it for 15 minutes, less the error of our clock.
_SIGNED_SECONDS = 30
# One connection to S3 carries a small part of what a host can send.
_PARTS_IN_FLIGHT = 12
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


class _Signed(NamedTuple):
    """A GET that went well, with the filesystem that signed it and the session that sent it."""

    filesystem: Any
    session: Any
    request: Any
    made: float

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() - self.made < _SIGNED_SECONDS


_getting: ContextVar[tuple[str, list[Any]]] = ContextVar("getting")
"""The range that a task wants, and the requests that the client has sent for it."""


def _add_range(request: Any, **_: object) -> None:
    wanted, sent = _getting.get()
    request.headers["Range"] = wanted
    sent.append(request)


class S3(Bucket, Writable[Url]):
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._signed: dict[tuple[str, str], _Signed] = {}
        files = (os.environ.get(variable, usual) for variable, usual in _CREDENTIAL_FILES.items())
        super().__init__(options, files)

    def _new_filesystem(self, options: dict[str, Any]) -> Any:
        filesystem = s3fs.S3FileSystem(**options)
        known = {name: value for name, value in _CONFIG.items() if name in Config.OPTION_DEFAULTS}
        filesystem.config_kwargs, filesystem.retries = known | filesystem.config_kwargs, 1
        return filesystem

    def begin(self, folder: Url, name: str, is_ours: Callable[[str], bool]) -> Transaction[Url]:
        return _S3Transaction(self, folder, name, is_ours)

    def output(self, folder: Url, ticket: Mapping[str, _Upload], heartbeat: Callable[[], None]) -> Output:
        return _S3Output(self, folder, ticket, heartbeat)

    async def call(self, method: str, url: Url, **arguments: Any) -> Any:
        """One of the API's requests about the object at `url`, with retries."""
        return await self.retried(lambda: self._attempt(method, Bucket=url.host, Key=url.key, **arguments))

    @contextlib.asynccontextmanager
    async def get(self, url: Url, start: int, stop: int) -> AsyncIterator[Answer]:
        wanted = f"bytes={start}-{stop - 1}"
        with _translated():
            response = await self._repeat_get(url, wanted) or await self._sign_get(url, wanted)
            try:  # aiohttp's stream hands out its buffers without joining them.
                yield Answer(response.headers, (data async for data, _ in response.content.iter_chunks()))
            finally:
                response.release()

    async def _sign_get(self, url: Url, wanted: str) -> Any:
        """The range is added once the request is signed, so that the same request can fetch other ranges."""
        filesystem, sent = self._filesystem, list[Any]()
        await filesystem.set_session()
        client = await filesystem.get_s3(url.host)
        client.meta.events.register_first("before-send.s3.GetObject", _add_range, unique_id=_TOKEN)
        _getting.set((wanted, sent))
        body = (await filesystem._call_s3("get_object", Bucket=url.host, Key=url.key))["Body"]
        self._signed.pop((url.host, url.key), None)  # So that they stay in the order of their age.
        while self._signed and not self._signed[oldest := next(iter(self._signed))].is_fresh:
            del self._signed[oldest]
        session = client._endpoint.http_session  # No public name leads to it.
        self._signed[url.host, url.key] = _Signed(filesystem, session, sent[-1], time.monotonic())
        return getattr(body, "raw_stream", body)

    async def _repeat_get(self, url: Url, wanted: str) -> Any:
        """None if it must be signed anew. Building and signing a request costs more than receiving its megabytes."""
        signed = self._signed.get((url.host, url.key))
        if not (signed and signed.is_fresh and signed.filesystem is self._filesystem):
            return None
        request = copy.copy(signed.request)
        request.headers = {**request.headers, "Range": wanted}
        response = (await signed.session.send(request)).raw
        if response.status < 300:
            return response
        response.release()
        self._signed.pop((url.host, url.key), None)
        if response.status > 403:  # Below, it is about the signature or the region.
            raise stores.refusal(response.status, retry_after=response.headers.get("Retry-After", ""))
        return None

    async def unfinished(self, folder: Url) -> Iterable[tuple[str, str]]:
        """The key and id of each multipart upload below a folder. A directory bucket takes no other prefix."""
        found: list[tuple[str, str]] = []
        after: dict[str, str] = {}
        while True:
            page = await self._page("list_multipart_uploads", folder, **after)
            found += [(one["Key"], one["UploadId"]) for one in page.get("Uploads", ())]
            if not page.get("IsTruncated"):
                return found
            after = {"KeyMarker": _marker(page, "NextKeyMarker")}
            if page.get("NextUploadIdMarker"):  # A directory bucket has none.
                after["UploadIdMarker"] = page["NextUploadIdMarker"]

    async def _size(self, url: Url) -> int:
        return (await self.call("head_object", url))["ContentLength"]

    async def _pages(self, url: Url, is_probe: bool) -> AsyncIterator[Iterable[str]]:
        arguments: dict[str, Any] = {"MaxKeys": 1} if is_probe else {"Delimiter": "/"}
        while True:
            page = await self._page("list_objects_v2", url, **arguments)
            yield [one.get("Key") or one["Prefix"] for one in page.get("Contents", []) + page.get("CommonPrefixes", [])]
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = _marker(page, "NextContinuationToken")

    async def _page(self, method: str, url: Url, **arguments: Any) -> Any:
        return await self.retried(lambda: self._attempt(method, Bucket=url.host, Prefix=url.prefix, **arguments))

    async def _attempt(self, method: str, **arguments: Any) -> Any:
        patience = None
        if "Body" in arguments:  # The client's own timeout starts only once all of that is sent.
            patience = stores.SILENCE_SECONDS * (2 + len(arguments["Body"]) / _LEAST_BYTES_PER_SILENCE)
            # The one checksum that all stores know but for directory buckets. Object Lock requires one.
            if not arguments["Bucket"].endswith("--x-s3"):
                arguments["ContentMD5"] = await asyncio.to_thread(_md5, arguments["Body"])
        with _translated():
            return await asyncio.wait_for(self._filesystem._call_s3(method, **arguments), patience)


class _Upload(NamedTuple):
    """A multipart upload. Any process can send its parts."""

    key: str
    id: str
    size: int = 0


class _S3Transaction(Transaction[Url]):
    def __init__(self, store: S3, folder: Url, name: str, is_ours: Callable[[str], bool]) -> None:
        super().__init__(folder, name, is_ours)
        self._store, self._marker, self._token = store, folder / name, os.urandom(8).hex()
        self._is_marked = self._has_begun = False
        self._uploads: dict[str, _Upload] = {}
        self._unfinished: set[_Upload] = set()

    def open(self, journal: bytes = b"") -> None:
        if self.name.startswith(drafts.prefix()):  # One file goes live in one step, and needs no marker.
            self._call("put_object", self._marker, Body=journal)
            self._is_marked = True

    def create(self, sizes: Mapping[str, int], interim: Mapping[str, str], like: Sequence[str]) -> dict[str, _Upload]:
        self.sizes, self.interim = sizes, interim
        if large := [name for name, size in sizes.items() if size > MOST_BYTES]:
            raise UnsupportedError(
                f"{large[0]} would be over S3's limit of 5 TiB. Save to a folder, in smaller shards."
            )
        if not self._is_marked:
            self._abort_others()
        uploads = self._each(lambda name: self._start(interim.get(name, name), sizes[name]), sizes)
        self._uploads = dict(zip(sizes, uploads, strict=True))
        return self._uploads

    def prepare(self, receipts: Mapping[str, list[str]], small_files: Mapping[str, bytes], journal: bytes) -> None:
        """Some stores keep a request's framing as part of its body, so nothing goes live before its size is checked."""
        self._etags, self._small_files = receipts, small_files
        if holed := [name for name in self.sizes if not all(receipts.get(name, [""]))]:
            raise CheckpointError(
                f"Parts of {self.folder / holed[0]} were never written. This is a bug in zeroload. {drafts.UNTOUCHED}"
            )
        self._step(self._check_parts, [*self.sizes])
        if self._is_marked:
            self._call("put_object", self._marker, Body=journal)
            _require_size(self._marker, self._call("head_object", self._marker)["ContentLength"], len(journal))
        self._has_begun = True

    def publish(self, names: Sequence[str]) -> None:
        def publish(name: str) -> None:
            if name in self._small_files:
                self._call("put_object", self.folder / name, Body=self._small_files[name])
            else:
                self._complete(self._uploads[name], self._etags[name])

        self._copy([name for name in names if name in self.interim])
        self._step(publish, [name for name in names if name not in self.interim])

    def publish_interim(self) -> None:
        self._step(lambda name: self._complete(self._uploads[name], self._etags[name]), [*self.interim])

    def put(self, name: str, data: bytes) -> None:
        self._step(lambda name: self._call("put_object", self.folder / name, Body=data), [name])

    def remove(self, names: Sequence[str]) -> None:
        self._step(lambda name: self._call("delete_object", self.folder / name), names)

    def journal(self) -> bytes:
        try:
            return (file := self._store.open(self._marker)).read(0, file.size)
        except (RequestError, CheckpointError):
            return b""

    def silent_seconds(self) -> float:
        return time.time() - self._call("head_object", self._marker)["LastModified"].timestamp()

    def clear(self) -> None:
        self._abort_others()
        self._call("delete_object", self._marker)

    def _end_others(self) -> list[bytes]:
        names = self._rivals(self._store.list(self.folder)) if self._is_marked else []
        others = [self._store.begin(self.folder, name, self._is_ours) for name in names]
        journals = [other.journal() for other in others]
        if any(journals):
            self.put(self.name, b"\n".join(journals))
        for other in others:
            other.clear()
        return journals

    def _close(self, has_failed: bool) -> None:
        """A marker that stays tells readers that the save was cut short, and has the next one clear up."""
        with contextlib.suppress(RequestError):
            self._each(self._abort, [*self._unfinished])
            if self._is_marked and not (has_failed and self._has_begun):
                self._call("delete_object", self._marker)

    def _check_parts(self, name: str) -> None:
        upload, size, after = self._uploads[name], 0, 0
        with _unless_withheld():
            while True:
                page = self._call("list_parts", self.folder.at(upload.key), UploadId=upload.id, PartNumberMarker=after)
                size += sum(part["Size"] for part in page.get("Parts", ()))
                if not page.get("IsTruncated"):
                    return _require_size(self.folder / name, size, upload.size)
                after = page["NextPartNumberMarker"]

    def _copy(self, names: list[str]) -> None:
        """From their interim names to their own, inside the store."""
        uploads = dict(zip(names, self._step(lambda name: self._start(name, self.sizes[name]), names), strict=True))
        runs = {
            name: [*Run(0, up.size).chunks(part_bytes(up.size, _COPIED_PART_BYTES))] for name, up in uploads.items()
        }

        def copy_part(part: tuple[str, int]) -> str:
            name, at = part
            run, source = runs[name][at], {"Bucket": self.folder.host, "Key": self._uploads[name].key}
            arguments = {"UploadId": uploads[name].id, "PartNumber": at + 1, "CopySource": source}
            if len(runs[name]) > 1:  # S3 refuses a range of an object under 5 MiB.
                arguments["CopySourceRange"] = f"bytes={run.offset}-{run.stop - 1}"
            return self._call("upload_part_copy", self.folder / name, **arguments)["CopyPartResult"]["ETag"]

        parts = [(name, at) for name in names for at in range(len(runs[name]))]
        etags = dict(zip(parts, self._each(copy_part, parts), strict=True))
        self._step(
            lambda name: self._complete(uploads[name], [etags[name, at] for at in range(len(runs[name]))]), names
        )

    def _start(self, name: str, size: int) -> _Upload:
        answer = self._call("create_multipart_upload", self.folder / name, Metadata={_TOKEN: self._token})
        upload = _Upload((self.folder / name).key, answer["UploadId"], size)
        self._unfinished.add(upload)
        return upload

    def _complete(self, upload: _Upload, etags: list[str]) -> None:
        url, parts = self.folder.at(upload.key), [{"PartNumber": at + 1, "ETag": etag} for at, etag in enumerate(etags)]
        try:
            self._call("complete_multipart_upload", url, UploadId=upload.id, MultipartUpload={"Parts": parts})
        except RequestError as failure:
            # If the answer to an earlier attempt was lost, the upload is gone because it is complete.
            metadata = self._call("head_object", url)["Metadata"] if failure.is_absence else {}
            if {key.lower(): value for key, value in metadata.items()}.get(_TOKEN) != self._token:
                raise
        self._unfinished.discard(upload)

    def _abort(self, upload: _Upload) -> None:
        try:
            self._call("abort_multipart_upload", self.folder.at(upload.key), UploadId=upload.id)
        except RequestError as failure:
            if not failure.is_absence:
                raise

    def _abort_others(self) -> None:
        with _unless_withheld():
            found = (_Upload(key, id) for key, id in self._store.run(self._store.unfinished(self.folder)))
            self._each(self._abort, [one for one in found if self._is_ours(one.key.removeprefix(self.folder.prefix))])

    def _step(self, function: Callable[[str], T], names: Sequence[str]) -> list[T]:
        if names and self._is_marked:
            self._call("head_object", self._marker)
        return self._each(function, names)

    def _each(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        results = []
        with ThreadPoolExecutor(self._store.threads) as pool:
            for result in pool.map(function, items):
                results.append(result)
                self.heartbeat()
        return results

    def _call(self, method: str, url: Url, **arguments: Any) -> Any:
        return self._store.run(self._store.call(method, url, **arguments))


class _S3Output(Output):
    """A part is sent as soon as it is full. So memory is the parts being sent, and those that are partly filled."""

    round_bytes = 64 << 20

    def __init__(self, store: S3, folder: Url, uploads: Mapping[str, _Upload], heartbeat: Callable[[], None]) -> None:
        self._store, self._folder, self._uploads, self._heartbeat = store, folder, uploads, heartbeat
        self._filling: dict[tuple[str, int], tuple[bytearray, int]] = {}
        self._sending: deque[tuple[str, int, Future[Any]]] = deque()
        self._etags: dict[str, list[str]] = {}

    def write(self, name: str, position: int, data: bytes | memoryview) -> None:
        rest, size = memoryview(data), self._uploads[name].size
        step = part_bytes(size, PART_BYTES)
        if name not in self._etags:
            self._etags[name] = [""] * -(-size // step)
        while rest:
            number, start = divmod(position, step)
            if (name, number) not in self._filling:
                self._filling[name, number] = bytearray(min(step, size - number * step)), 0
            part, filled = self._filling.pop((name, number))
            count = min(len(rest), len(part) - start)
            memoryview(part)[start : start + count] = rest[:count]
            if filled + count == len(part):
                self._send(name, number, part)
            else:
                self._filling[name, number] = part, filled + count
            position, rest = position + count, rest[count:]

    def flush(self) -> dict[str, list[str]]:
        while self._sending:
            self._wait_for_one()
        return self._etags

    def close(self) -> None:
        wait([future for *_, future in self._sending])  # A part that lands after the abort would be kept, and billed.

    def _send(self, name: str, number: int, part: bytearray) -> None:
        while len(self._sending) >= _PARTS_IN_FLIGHT:
            self._wait_for_one()
        key, upload, _ = self._uploads[name]
        request = self._store.call(
            "upload_part", self._folder.at(key), UploadId=upload, PartNumber=number + 1, Body=part
        )
        self._sending.append((name, number, asyncio.run_coroutine_threadsafe(request, self._store.loop)))

    def _wait_for_one(self) -> None:
        name, number, future = self._sending[0]
        try:
            self._etags[name][number] = future.result()["ETag"]
        except OSError as error:
            raise cannot_write(self._folder / name, error) from error
        self._sending.popleft()
        self._heartbeat()


def part_bytes(size: int, least: int) -> int:
    """The same for all parts but the last, as some stores insist."""
    return max(least, -(-size // MOST_PARTS))


def _require_size(url: Url, stored: int, sent: int) -> None:
    if stored != sent:
        raise RequestError(
            f"the store holds {stored:,} bytes of {url.name}, and was sent {sent:,}. It may not understand checksums "
            "in uploads: set AWS_REQUEST_CHECKSUM_CALCULATION=when_required"
        )


@contextlib.contextmanager
def _unless_withheld() -> Iterator[None]:
    """Saving needs no right to list uploads or their parts, and some stores can't."""
    try:
        yield
    except RequestError as failure:
        if not failure.is_denial and failure.status != 501:
            raise


def _marker(page: Mapping[str, str], name: str) -> str:
    if not page.get(name):
        raise RequestError(f"the store cut its listing short, and gave no {name} to go on from. Check the endpoint")
    return page[name]


def _md5(data: bytes) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except (*_CUT, OSError, StreamError, asyncio.TimeoutError, parsers.ResponseParserError) as error:
        if isinstance(cause := error.__cause__, exceptions.ClientError):  # As s3fs wraps it.
            answer, code = cause.response.get("ResponseMetadata", {}), cause.response["Error"].get("Code", "")
            retry_after = answer.get("HTTPHeaders", {}).get("retry-after", "")
            raise stores.refusal(answer.get("HTTPStatusCode", 0), code, retry_after) from None
        raise stores.broken(error) from None
    except exceptions.NoCredentialsError:
        raise RequestError(
            "there are no credentials. Set them as for the AWS tools, or for a public bucket, FSSPEC_S3_ANON=true"
        ) from None
    except (exceptions.BotoCoreError, exceptions.ClientError, ValueError) as error:
        raise RequestError(
            f"the client could make no request ({type(error).__name__}). Check the bucket's name and the AWS settings"
        ) from None
