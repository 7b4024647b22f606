"""What every kind of store answers, and the one policy of retries.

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
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from email.utils import mktime_tz, parsedate_tz
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from zeroload.core.errors import UnsupportedError

if TYPE_CHECKING:
    from zeroload.storage.urls import Url

T = TypeVar("T")
Kind = Literal["file", "folder"]

# The most requests that a process has open to one store.
CONNECTIONS = 32
# Seconds without a byte, after which a request counts as cut.
SILENCE_SECONDS = 60
# Before each new attempt, at most. Together they outlast a store's throttling or the restart of a gateway.
PAUSES_SECONDS = (0.1, 0.3, 1.0, 2.0, 4.0, 8.0, 15.0)
# The longest that a server may ask us to wait. All the waits together stay within the other ranks' usual timeout.
_LONGEST_PAUSE_SECONDS = 80
_EXTRAS = {"s3": "s3", "gs": "gs", "http": "http", "https": "http"}
_STORES_KEPT = 8
_SETTING = re.compile(r"AWS_|GOOGLE_|STORAGE_|CLOUDSDK_|HOME$|(?i:.*_proxy$)")
_stores: dict[str, Store] = {}
_lock = threading.Lock()
_jitter = random.SystemRandom()  # The global generator is part of the training state.


class Failure(OSError):
    """A request failed. The text is all ours, since the libraries' can hold a signed URL or a key."""

    def __init__(self, text: str, status: int = 0, code: str = "", may_pass: bool = False) -> None:
        super().__init__(text)
        self.status, self.code, self.may_pass = status, code, may_pass
        self.pause_seconds = 0.0
        """That the server asked for."""

    @property
    def is_absence(self) -> bool:
        """A bucket that doesn't exist is a mistake, and not a run that has yet to start."""
        return self.status in (404, 410) and self.code != "NoSuchBucket"

    @property
    def is_denial(self) -> bool:
        return self.status in (401, 403)


def refusal(status: int, code: str = "", retry_after: str = "") -> Failure:
    may_pass = status in (408, 429, 500, 502, 503, 504) or code in ("RequestTimeout", "InternalError", "SlowDown")
    advice = "Check the credentials and their permissions" if status in (401, 403) else "Check the URL and the endpoint"
    advice = "Create the bucket, or check its name and the endpoint" if code == "NoSuchBucket" else advice
    answer = f"the server answered {status}" + (f" ({code})" if code and code != str(status) else "")
    pause = _seconds(retry_after)
    if may_pass and pause > _LONGEST_PAUSE_SECONDS:
        may_pass, advice = False, f"Try again in {pause:,.0f} s, as it asks"
    failure = Failure(answer if may_pass else f"{answer}. {advice}", status, code, may_pass)
    failure.pause_seconds = pause
    return failure


def _seconds(retry_after: str) -> float:
    """The header has a number or a date."""
    with suppress(ValueError):
        return float(retry_after)
    date = parsedate_tz(retry_after)
    return mktime_tz(date) - time.time() if date else 0.0


def broken(error: BaseException) -> Failure:
    """For a request that got no whole answer."""
    name = type(error).__name__
    if "SSL" in name or "Certificate" in name:
        return Failure(f"no secure connection could be made ({name}). Check the server's certificate")
    return Failure(f"the connection failed ({name})", may_pass=True)


class Answer(NamedTuple):
    headers: Mapping[str, str]
    """Found by their names in lower case."""
    body: AsyncIterator[bytes]


class Store(ABC):
    """Coroutines run on fsspec's event loop, through `run`. They raise `Failure`."""

    _has_tokens = False
    """Whether a new client may succeed where the last one got 401."""

    def __init__(self, options: Mapping[str, Any], credential_files: Iterable[str] = ()) -> None:
        self._connections = asyncio.Semaphore(CONNECTIONS)
        self._options = {**options, "skip_instance_cache": True}
        self._credential_files = [os.path.expanduser(path) for path in credential_files]
        self._made_with: object = None
        self.loop: asyncio.AbstractEventLoop = self._filesystem.loop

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
    async def kind(self, url: Url) -> Kind | None: ...

    @abstractmethod
    async def listing(self, url: Url) -> dict[str, Kind]:
        """What is directly inside. Empty if nothing is there."""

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
            except Failure as failure:
                if failure.status == 401 and may_renew:
                    self._made_with, may_renew = None, False
                    continue
                if not failure.may_pass:
                    raise
                if not pauses:
                    times = len(PAUSES_SECONDS) + 1
                    raise Failure(f"{failure} in the last of {times} attempts. Check the network and store") from None
                pause = max(pauses.pop(0) * _jitter.uniform(0.5, 1), failure.pause_seconds)
            await asyncio.sleep(pause)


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


def connect(scheme: str, options: Mapping[str, Any]) -> Store:
    """Making a client takes a good part of a second, so it is kept while the settings that it read stay the same."""
    import fsspec.config

    variables = sorted(item for item in os.environ.items() if _SETTING.match(item[0]))
    settings = repr((os.getpid(), scheme, options, fsspec.config.conf, variables))
    with _lock:
        if settings not in _stores:
            _stores[settings] = _new_store(scheme, options)
            if len(_stores) > _STORES_KEPT:
                del _stores[next(iter(_stores))]
        return _stores[settings]


def _new_store(scheme: str, options: Mapping[str, Any]) -> Store:
    try:
        if scheme == "s3":
            from zeroload.storage.s3 import S3

            return S3(options)
        from zeroload.storage.web import Google, Web

        return Google(options) if scheme == "gs" else Web(options)
    except ImportError as error:
        raise UnsupportedError(
            f"{scheme}:// needs a package that is missing ({error}). Run `pip install 'zeroload[{_EXTRAS[scheme]}]'`."
        ) from error
