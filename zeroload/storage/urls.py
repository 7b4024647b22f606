"""URLs, which name a place in a store as a `Path` does on a disk, and keep their secrets to themselves."""

from __future__ import annotations

import io
import os
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from zeroload.core.errors import UnsupportedError


class Scheme(NamedTuple):
    filesystem: str
    """Its module and class, which are imported on first use."""
    extra: str
    """What `pip install` needs for it."""
    is_writable: bool = False


SCHEMES = {
    "s3": Scheme("zeroload.storage.s3:S3", "s3", is_writable=True),
    "gs": Scheme("zeroload.storage.web:Google", "gs"),
    "https": Scheme("zeroload.storage.web:Web", "http"),
    "http": Scheme("zeroload.storage.web:Web", "http"),
}
_SPELLINGS = {"s3a": "s3", "gcs": "gs", **{name: name for name in SCHEMES}}
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_BUCKET = re.compile(r"(?P<host>[\w.-]+)(/(?P<key>.*))?", re.DOTALL)
_WEB = re.compile(
    r"(?P<login>[^/?#]*@)?(?P<host>([\w.-]+|\[[\w:.]+\])(:\d{1,5})?)(/(?P<key>[^?#]*))?(?P<query>\?[^#]*)?(#.*)?"
)
_KEPT_IN_A_URL = "%/:?@!$&'()*+,;=[]"


class _Access:
    """What a URL shares with those made from it: the secrets, the connection, and what has been seen to exist."""

    def __init__(self, options: Mapping[str, Any], login: str = "", query: str = "", is_withheld: bool = False) -> None:
        self.options, self.login, self.query = options, login, query
        self.is_withheld = is_withheld
        """Whether it had any of those in another process. Without them a request could go to another endpoint."""
        self.seen: dict[str, Any] = {}
        self.connections: dict[int, Any] = {}
        """By process, since an event loop doesn't survive a fork."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Secrets stay in this process. Whoever unpickles a URL may bring their own, with `UrlUnpickler`."""
        return _Access, ({}, "", "", self.is_withheld or bool(self.options or self.login or self.query))

    def __deepcopy__(self, memo: object) -> _Access:
        return self


@dataclass(frozen=True, order=True, repr=False)
class Url:
    """It prints without its password and its query."""

    scheme: str
    host: str
    """Or the bucket."""
    key: str
    """With no slash at its ends. On the web it is quoted."""
    access: _Access = field(compare=False)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}/{self.key}".removesuffix("/")

    __fspath__ = __repr__ = __str__

    def __truediv__(self, name: str | os.PathLike[str]) -> Url:
        url = self
        for part in PurePosixPath(name).parts:
            url = url.parent if part == os.pardir else url.at(url.prefix + (quote(part) if url._is_web else part))
        return url

    def at(self, key: str) -> Url:
        return replace(self, key=key)

    @property
    def parent(self) -> Url:
        return self.at(self.key.rpartition("/")[0])

    @property
    def name(self) -> str:
        name = self.key.rpartition("/")[2]
        return unquote(name) if self._is_web else name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def prefix(self) -> str:
        """Of the keys below it."""
        return self.key + "/" if self.key else ""

    def address(self, as_folder: bool = False) -> str:
        """For a request on the web, and never for a message."""
        key = self.prefix if as_folder else self.key
        return f"{self.scheme}://{self.access.login}{self.host}/{key}{self.access.query}"

    @property
    def _is_web(self) -> bool:
        return self.scheme.startswith("http")


class UrlUnpickler(pickle.Unpickler):
    """Gives the URLs in another rank's pickle the secrets that this rank has for `own`."""

    def __init__(self, data: bytes, own: object) -> None:
        super().__init__(io.BytesIO(data))
        self._own = own

    def find_class(self, module: str, name: str) -> Any:
        found, own = super().find_class(module, name), self._own
        return (lambda *_: own.access) if found is _Access and isinstance(own, Url) else found


def locate(place: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Path | Url:
    """The path or URL that a user means. Nothing is asked of a disk or a store."""
    if isinstance(place, Url):
        old = place.access
        return replace(place, access=_Access(options or old.options, old.login, old.query, old.is_withheld))
    text = os.fspath(place)
    match = _URL.fullmatch(text)
    if not match:
        if (scheme := text.partition(":/")[0]) in _SPELLINGS and scheme != text:
            raise ValueError(f"A URL starts with {scheme}://, and a Path drops one of the slashes. Pass it as a str.")
        return Path(os.path.expanduser(text))
    if match[1].lower() not in _SPELLINGS:
        known = ", ".join(f"{name}://" for name in SCHEMES)
        raise UnsupportedError(f"zeroload can't reach {match[1]}:// URLs, only {known}. Pass a local path.")
    scheme = _SPELLINGS[match[1].lower()]
    is_web = scheme.startswith("http")
    parts = (_WEB if is_web else _BUCKET).fullmatch(match[2])
    if not parts:  # It may hold a secret, so it is not repeated.
        form = "host/path" if is_web else "bucket/key, with the credentials in the environment or in storage_options"
        raise ValueError(f"The URL is not of the form {scheme}://{form}.")
    key, login, query = (parts.groupdict().get(name) or "" for name in ("key", "login", "query"))
    if is_web:
        key, query = quote(key, _KEPT_IN_A_URL), quote(query, _KEPT_IN_A_URL)
    return Url(scheme, parts["host"], key.rstrip("/"), _Access(dict(options or {}), login, query))


def shown(place: str | os.PathLike[str]) -> str:
    """As the user gave it, less any secret."""
    return os.fspath(url if isinstance(url := locate(place), Url) else place)
