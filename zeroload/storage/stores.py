"""What all stores share: the one policy of retries, and reading an object by ranged GETs into the caller's memory.

fsspec's filesystems supply the connections, the credentials and the event loop. We make the requests ourselves, since
their reads neither say which version they come from nor land in the caller's memory, and their listings are cached.
"""

from __future__ import annotations

import asyncio
import os
import random
import re
import threading
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple, TypeVar

from zeroload.storage.base import Description, File, FileSystem, Kind, RequestError, cannot_read
from zeroload.storage.urls import Url

T = TypeVar("T")

# The most requests that a process has open to one store.
CONNECTIONS = 32
# Seconds without a byte, after which a request counts as cut.
SILENCE_SECONDS = 60
# Before each new attempt, at most. Together they outlast a store's throttling or the restart of a gateway.
PAUSES_SECONDS = (0.1, 0.3, 1.0, 2.0, 4.0, 8.0, 15.0)
# The longest that a server may ask us to wait. All the waits together stay within the other ranks' usual timeout.
_LONGEST_PAUSE_SECONDS = 80
_STORES_KEPT = 8
_SETTING = re.compile(r"AWS_|GOOGLE_|STORAGE_|CLOUDSDK_|HOME$|(?i:.*_proxy$)")
_stores: dict[str, Store] = {}
_lock = threading.Lock()
_jitter = random.SystemRandom()  # The global generator is part of the training state.

# Long enough to outweigh a request's latency, and short enough that one tensor keeps many connections busy.
_REQUEST_BYTES = 8 << 20
# Most headers, pickles and zip directories. A checkpoint can have thousands of files, each with its windows.
_WINDOW_BYTES = 32 << 10
_WINDOWS = 3
# From a server that ignores Range we take a file whole, if it is as small as an index or a config.
_WHOLE_BYTES = 16 << 20
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_NO_RANGES = "the server doesn't send the range that it is asked for. Download the file, and pass the local path"


def refusal(status: int, code: str = "", retry_after: str = "") -> RequestError:
    may_pass = status in (408, 429, 500, 502, 503, 504) or code in ("RequestTimeout", "InternalError", "SlowDown")
    advice = "Check the credentials and their permissions" if status in (401, 403) else "Check the URL and the endpoint"
    advice = "Create the bucket, or check its name and the endpoint" if code == "NoSuchBucket" else advice
    answer = f"the server answered {status}" + (f" ({code})" if code and code != str(status) else "")
    pause = _seconds(retry_after)
    if may_pass and pause > _LONGEST_PAUSE_SECONDS:
        may_pass, advice = False, f"Try again in {pause:,.0f} s, as it asks"
    failure = RequestError(answer if may_pass else f"{answer}. {advice}", status, code, may_pass)
    failure.pause_seconds = pause
    return failure


def _seconds(retry_after: str) -> float:
    """The header has a number or a date."""
    with suppress(ValueError):
        return float(retry_after)
    date = parsedate_tz(retry_after)
    return mktime_tz(date) - time.time() if date else 0.0


def broken(error: BaseException) -> RequestError:
    """For a request that got no whole answer."""
    name = type(error).__name__
    if "SSL" in name or "Certificate" in name:
        return RequestError(f"no secure connection could be made ({name}). Check the server's certificate")
    return RequestError(f"the connection failed ({name})", may_pass=True)


class Answer(NamedTuple):
    headers: Mapping[str, str]
    """Found by their names in lower case."""
    body: AsyncIterator[bytes]


class Store(FileSystem[Url]):
    """Coroutines run on fsspec's event loop, through `run`. They raise `RequestError`."""

    threads = 16  # A store answers slowly, but many requests at once.
    _has_tokens = False
    """Whether a new client may succeed where the last one got 401."""

    def __init__(self, options: Mapping[str, Any], credential_files: Iterable[str] = ()) -> None:
        self._connections = asyncio.Semaphore(CONNECTIONS)
        self._options = {**options, "skip_instance_cache": True}
        self._credential_files = [os.path.expanduser(path) for path in credential_files]
        self._made_with: object = None
        self.loop: asyncio.AbstractEventLoop = self._filesystem.loop

    @classmethod
    def connect(cls, options: Mapping[str, Any]) -> Store:
        """A client takes a good part of a second to make, so it is kept while the settings that it read stay."""
        import fsspec.config

        variables = sorted(item for item in os.environ.items() if _SETTING.match(item[0]))
        settings = repr((os.getpid(), cls, options, fsspec.config.conf, variables))
        with _lock:
            if settings not in _stores:
                _stores[settings] = cls(options)
                if len(_stores) > _STORES_KEPT:
                    del _stores[next(iter(_stores))]
            return _stores[settings]

    @property
    def _filesystem(self) -> Any:
        """A client reads its credentials once, so there is a new one whenever their files have been renewed."""
        versions = list(map(_version, self._credential_files))
        if versions != self._made_with:
            self._client, self._made_with = self._new_filesystem(self._options), versions
        return self._client

    @abstractmethod
    def _new_filesystem(self, options: dict[str, Any]) -> Any: ...

    @abstractmethod
    def get(self, url: Url, start: int, stop: int) -> AbstractAsyncContextManager[Answer]:
        """One attempt at a range."""

    @abstractmethod
    async def _kind(self, url: Url) -> Kind | None: ...

    @abstractmethod
    async def _listing(self, url: Url) -> dict[str, Kind]:
        """What is directly inside. Empty if nothing is there."""

    def open(self, path: Url) -> File:
        head, size, tag = self.run(self.retried(lambda: _first_window(self, path)))
        return _RemoteFile(self, Description(path, (str(path), size, tag)), head)

    def reopen(self, description: Description) -> File:
        return _RemoteFile(self, description)

    def kind(self, path: Url) -> Kind | None:
        seen = path.access.seen
        if path.key not in seen and (kind := self.run(self._kind(path))):
            seen[path.key] = kind
        return seen.get(path.key)

    def list(self, folder: Url) -> set[str]:
        # Keys are literal, so a store can list these, and `/` would take them for another folder.
        names = {name: kind for name, kind in self.run(self._listing(folder)).items() if name not in ("", ".", "..")}
        folder.access.seen |= {(folder / name).key: kind for name, kind in names.items()}
        return set(names)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self.loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C.

    async def retried(self, attempt: Callable[[], Awaitable[T]]) -> T:
        pauses, may_renew = list(PAUSES_SECONDS), self._has_tokens
        while True:
            try:
                async with self._connections:
                    return await attempt()
            except RequestError as failure:
                if failure.status == 401 and may_renew:
                    self._made_with, may_renew = None, False
                    continue
                if not failure.may_pass:
                    raise
                if not pauses:
                    times = len(PAUSES_SECONDS) + 1
                    raise RequestError(
                        f"{failure} in the last of {times} attempts. Check the network and store"
                    ) from None
                pause = max(pauses.pop(0) * _jitter.uniform(0.5, 1), failure.pause_seconds)
            await asyncio.sleep(pause)


class Bucket(Store):
    """A store of flat keys, in which a folder is a prefix."""

    @abstractmethod
    async def _size(self, url: Url) -> int: ...

    @abstractmethod
    def _pages(self, url: Url, is_probe: bool) -> AsyncIterator[Iterable[str]]:
        """The keys directly below it, and the prefixes, which end in "/". A probe needs just one key, at any depth.

        Any page may be empty, the first too.
        """

    async def _kind(self, url: Url) -> Kind | None:
        size, denial = None, None
        try:
            size = await self._size(url) if url.key else None
        except RequestError as failure:
            if not (failure.is_absence or failure.is_denial):  # A policy may allow only what is below a prefix.
                raise
            denial = failure if failure.is_denial else None
        if size:  # Some tools mark a folder with an empty object.
            return "file"
        async for page in self._pages(url, is_probe=True):
            if page or not url.key:
                return "folder"
        if denial:
            raise denial
        return None if size is None else "file"

    async def _listing(self, url: Url) -> dict[str, Kind]:
        keys = sorted([key.removeprefix(url.prefix) async for page in self._pages(url, False) for key in page])
        return {key.removesuffix("/"): "folder" if key.endswith("/") else "file" for key in keys}


def _version(path: str) -> object:
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


async def together(works: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """All at once. If one fails, the others have stopped by the time it is raised."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


class _Changed(RequestError):
    pass


class _RemoteFile(File):
    """Every answer must show the version that was opened. A request that is cut goes on from the byte that it reached.

    Headers are read in small pieces, so those reads fetch a window, which later reads use and don't fetch again.
    """

    is_remote = True
    path: Url

    def __init__(self, store: Store, description: Description, head: bytes = b"") -> None:
        super().__init__(description)
        self._store, self._windows = store, [(0, head)]

    def read(self, position: int, length: int) -> bytes:
        self.require(position + length)
        if length >= _WINDOW_BYTES or not any(self._gaps(position, position + length)):
            return super().read(position, length)
        start = max(0, min(position, self.size - _WINDOW_BYTES))  # A zip archive is read backwards from its end.
        window = super().read(start, min(_WINDOW_BYTES, self.size - start))
        self._windows = [*self._windows[:1], *self._windows[1:][2 - _WINDOWS :], (start, window)]
        return window[position - start :][:length]

    def read_into(self, position: int, into: memoryview) -> None:
        stop = position + len(into)
        self.require(stop)
        windows = self._windows
        for start, window in windows:
            low, high = max(start, position), min(start + len(window), stop)
            if low < high:
                into[low - position : high - position] = memoryview(window)[low - start : high - start]
        pieces = [
            (start, into[start - position : min(start + _REQUEST_BYTES, high) - position])
            for low, high in self._gaps(position, stop, windows)
            for start in range(low, high, _REQUEST_BYTES)
        ]
        if pieces:
            self._fetch_all(pieces)

    def require_current(self) -> None:
        if self.size:
            self._fetch_all([(0, memoryview(bytearray(1)))])

    def close(self) -> None:
        self._windows = []

    def _gaps(self, start: int, stop: int, windows: list[tuple[int, bytes]] | None = None) -> Iterator[tuple[int, int]]:
        """The stretches of a range that no window holds."""
        for low, window in sorted(self._windows if windows is None else windows, key=lambda one: one[0]):
            if start < min(low, stop):
                yield start, min(low, stop)
            start = max(start, low + len(window))
        if start < stop:
            yield start, stop

    def _fetch_all(self, pieces: list[tuple[int, memoryview]]) -> None:
        try:
            self._store.run(together(self._fetch(*piece) for piece in pieces))
        except RequestError as failure:
            if isinstance(failure, _Changed) or failure.is_absence or failure.status == 416:
                raise self._changed() from None
            raise cannot_read(self.path, failure) from failure

    async def _fetch(self, position: int, into: memoryview) -> None:
        done = 0

        async def attempt() -> None:
            nonlocal done
            if done == len(into):
                return
            async with self._store.get(self.path, position + done, position + len(into)) as answer:
                sent = _range_of(answer.headers)
                if _tag(answer.headers) != self.version[2] or (sent and sent[2] != self.size):
                    raise _Changed("it has changed")
                if (sent or (0, self.size, self.size)) != (position + done, position + len(into), self.size):
                    raise RequestError(_NO_RANGES)
                async for data in answer.body:
                    if done + len(data) > len(into):
                        raise RequestError(_NO_RANGES)
                    into[done : done + len(data)] = data
                    done += len(data)
            if done < len(into):
                raise RequestError("the answer ended early", may_pass=True)

        await self._store.retried(attempt)


async def _first_window(store: Store, url: Url) -> tuple[bytes, int, str]:
    """With the object's size and version, so that opening takes one request."""
    try:
        async with store.get(url, 0, _WINDOW_BYTES) as answer:
            sent, tag, head = _range_of(answer.headers), _tag(answer.headers), bytearray()
            if not sent and int(answer.headers.get("content-length", 0)) > _WHOLE_BYTES:
                raise RequestError(_NO_RANGES)
            async for data in answer.body:
                head += data
                if len(head) > _WHOLE_BYTES:
                    raise RequestError(_NO_RANGES)
    except RequestError as failure:
        if failure.status == 416:  # An empty object has no first byte.
            return b"", 0, ""
        raise
    start, stop, size = sent or (0, len(head), len(head))
    if start or len(head) > stop:
        raise RequestError(_NO_RANGES)
    if len(head) < stop:
        raise RequestError("the answer ended early", may_pass=True)
    if stop < size and not tag:
        raise RequestError(
            "the server gives neither an ETag nor a date, so a change to the file would go unseen. "
            "Download it, and pass the local path"
        )
    return bytes(head), size, tag


def _range_of(headers: Mapping[str, str]) -> tuple[int, int, int] | None:
    """The start and stop of what is sent, and the size of the whole. None if the whole is sent."""
    if "content-range" not in headers:
        return None
    match = _CONTENT_RANGE.fullmatch(headers["content-range"])
    if not match or headers.get("content-encoding", "identity") not in ("identity", "aws-chunked", ""):
        raise RequestError(_NO_RANGES)
    return int(match[1]), int(match[2]) + 1, int(match[3])


def _tag(headers: Mapping[str, str]) -> str:
    return next((headers[name] for name in ("x-goog-generation", "etag", "last-modified") if name in headers), "")
