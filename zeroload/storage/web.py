"""Stores that are only read, by plain HTTP requests: any web server, and Google Cloud Storage."""

from __future__ import annotations

import asyncio
import contextlib
import html
import os
import re
from collections.abc import AsyncIterator, Mapping
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem

from zeroload.storage import stores
from zeroload.storage.base import Kind, RequestError, likely_names
from zeroload.storage.stores import Answer, Bucket, Store
from zeroload.storage.urls import Url

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=stores.SILENCE_SECONDS, sock_read=stores.SILENCE_SECONDS)
_LINK = re.compile(r"""<a\s[^<>]*?href=["']([^"'<>]+)["']""", re.IGNORECASE)
_PAGE_BYTES = 16 << 20
_GCLOUD_LOGIN = "application_default_credentials.json"


class _Proxied(aiohttp.ClientRequest):
    """Takes the environment's proxy. `trust_env` would also take logins from .netrc, and fail beside a token."""

    def __init__(self, method: str, url: yarl.URL, *, proxy: yarl.URL | None = None, **arguments: Any) -> None:
        address = None if proxy else getproxies().get(url.scheme)
        if address and not proxy_bypass(f"{url.host}:{url.port}"):
            proxy = yarl.URL(address if "://" in address else f"http://{address}")
        super().__init__(method, url, proxy=proxy, **arguments)


# A redirect may lead to a signed URL too.
_SESSION = {"requote_redirect_url": False, "request_class": _Proxied}


@contextlib.asynccontextmanager
async def _request(session: Any, address: str, **arguments: Any) -> AsyncIterator[aiohttp.ClientResponse]:
    try:
        # As it is: a signature covers the very spelling of a URL.
        async with session.get(yarl.URL(address, encoded=True), **{"timeout": _TIMEOUT} | arguments) as response:
            if response.status >= 300:
                raise stores.refusal(response.status, retry_after=response.headers.get("Retry-After", ""))
            yield response
    except RequestError:
        raise
    except aiohttp.ClientResponseError as error:
        raise (stores.refusal(error.status) if error.status >= 400 else stores.broken(error)) from None
    except (aiohttp.ClientError, OSError, asyncio.TimeoutError) as error:
        raise stores.broken(error) from None


def _range(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}


def _answer(response: Any) -> Answer:
    return Answer(response.headers, (data async for data, _ in response.content.iter_chunks()))


class Web(Store):
    def _new_filesystem(self, options: dict[str, Any]) -> Any:
        filesystem = HTTPFileSystem(**options)
        filesystem.client_kwargs = _SESSION | filesystem.client_kwargs
        return filesystem

    @contextlib.asynccontextmanager
    async def get(self, url: Url, start: int, stop: int) -> AsyncIterator[Answer]:
        async with await self._ask(url.address(), _range(start, stop)) as response:
            yield _answer(response)

    async def _kind(self, url: Url) -> Kind | None:
        try:
            content = await self._content_type(url)
        except RequestError as failure:  # Buckets on the web deny what they don't have.
            if failure.is_denial and await self._listing(url):
                return "folder"
            raise
        if content not in (None, "text/html"):
            return "file"
        if not url.name.endswith((".safetensors", ".json")) and await self._listing(url):
            return "folder"
        return "file" if content else None

    async def _listing(self, url: Url) -> dict[str, Kind]:
        if names := await self._links(url):
            return names
        found: dict[str, Kind] = {}
        for guesses in likely_names:
            found |= await self._those_there(url, guesses)
            if not found:
                break
        return found

    async def _links(self, url: Url) -> dict[str, Kind]:
        async def attempt() -> str:
            async with await self._ask(url.address(as_folder=True), {}) as response:
                page = bytearray()
                async for data in response.content.iter_any():
                    page += data
                    if response.content_type != "text/html" or len(page) > _PAGE_BYTES:
                        return ""
                return page.decode(errors="replace")

        try:
            page = await self.retried(attempt)
        except RequestError as failure:
            if not failure.status:
                raise
            return {}
        names: dict[str, Kind] = {}
        home = f"{url.scheme}://{url.host}/{url.prefix}"
        for link in _LINK.findall(page):
            with contextlib.suppress(ValueError):
                target = urlsplit(urljoin(home, html.unescape(link)))._replace(query="", fragment="").geturl()
                name = unquote(target).removeprefix(unquote(home))
                if name.rstrip("/") and "/" not in name.removesuffix("/"):
                    names[name.removesuffix("/")] = "folder" if name.endswith("/") else "file"
        return names

    async def _those_there(self, url: Url, names: tuple[str, ...]) -> dict[str, Kind]:
        async def is_there(name: str) -> bool:
            try:
                return await self._content_type(url / name) not in (None, "text/html")
            except RequestError as failure:
                if failure.is_denial:
                    return False
                raise

        there = await stores.together(map(is_there, names))
        return {name: "file" for name, is_so in zip(names, there, strict=True) if is_so}

    async def _content_type(self, url: Url) -> str | None:
        """None if nothing is there. Not by HEAD, which a URL that is signed for GET doesn't allow."""

        async def attempt() -> str:
            async with await self._ask(url.address(), _range(0, 1)) as response:
                return response.content_type

        try:
            return await self.retried(attempt)
        except RequestError as failure:
            if failure.status == 416:  # It is empty.
                return "application/octet-stream"
            if failure.is_absence:
                return None
            raise

    async def _ask(self, address: str, headers: dict[str, str]) -> contextlib.AbstractAsyncContextManager[Any]:
        arguments = self._filesystem.kwargs
        headers = {**arguments.get("headers", {}), **headers}
        return _request(await self._filesystem.set_session(), address, **arguments | {"headers": headers})


class Google(Bucket):
    """By its JSON API, with gcsfs's session and credentials."""

    _has_tokens = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        gcloud = os.path.join(os.environ.get("CLOUDSDK_CONFIG", "~/.config/gcloud"), _GCLOUD_LOGIN)
        files = (options.get("token"), os.environ.get("GOOGLE_APPLICATION_CREDENTIALS", gcloud))
        super().__init__(options, (path for path in files if isinstance(path, str)))

    def _new_filesystem(self, options: dict[str, Any]) -> Any:
        from gcsfs.core import GCSFileSystem

        filesystem = GCSFileSystem(**options)
        filesystem.session_kwargs = _SESSION | filesystem.session_kwargs
        return filesystem

    @contextlib.asynccontextmanager
    async def get(self, url: Url, start: int, stop: int) -> AsyncIterator[Answer]:
        async with await self._ask(url, f"/{quote(url.key, safe='')}", _range(start, stop), alt="media") as response:
            yield _answer(response)

    async def _size(self, url: Url) -> int:
        return int((await self._json(url, f"/{quote(url.key, safe='')}"))["size"])

    async def _pages(self, url: Url, is_probe: bool) -> AsyncIterator[list[str]]:
        query = {"maxResults": "1"} if is_probe else {"delimiter": "/"}
        while True:
            page = await self._json(url, "", prefix=url.prefix, **query)
            yield [*(one["name"] for one in page.get("items", ())), *page.get("prefixes", ())]
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]

    async def _json(self, url: Url, path: str, **query: str) -> Any:
        async def attempt() -> Any:
            async with await self._ask(url, path, {}, **query) as response:
                return await response.json()

        return await self.retried(attempt)

    async def _ask(
        self, url: Url, path: str, headers: dict[str, str], **query: str
    ) -> contextlib.AbstractAsyncContextManager[Any]:
        from gcsfs.retry import HttpError, NonRetryableError
        from google.auth.exceptions import GoogleAuthError

        filesystem = self._filesystem
        try:
            filesystem.credentials.apply(headers)
        except NonRetryableError:
            raise RequestError("the credentials have expired, and can't be renewed. Log in again") from None
        except (GoogleAuthError, HttpError) as error:  # gcsfs makes the second of a failure to refresh.
            text = f"the credentials, which may need a new login, gave no token ({type(error).__name__})"
            raise RequestError(text, may_pass=True) from None
        pairs = "&".join(f"{key}={quote(value, safe='')}" for key, value in filesystem._get_params(query).items())
        address = f"{filesystem.base}b/{quote(url.host)}/o{path}?{pairs}"
        return _request(await filesystem._set_session(), address, headers=headers)
