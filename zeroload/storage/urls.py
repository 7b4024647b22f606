"""A URL that stands in for a `Path`, so that the code that finds its way around a checkpoint serves stores too."""

from __future__ import annotations

import io
import os
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import quote, unquote

from zeroload.core.errors import UnsupportedError

if TYPE_CHECKING:
    from zeroload.storage.stores import Kind, Store

_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "http": "http", "https": "https"}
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
        self.seen: dict[str, Kind] = {}
        self.store: tuple[int, Store] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Secrets stay in this process. Whoever unpickles a URL may bring their own, with `Unpickler`."""
        return _Access, ({}, "", "", self.is_withheld or bool(self.options or self.login or self.query))

    def __deepcopy__(self, memo: object) -> _Access:
        return self


@dataclass(frozen=True, order=True, repr=False)
class Url:
    """It prints without its password and its query. Its methods raise `OSError`."""

    scheme: str
    host: str
    """Or the bucket."""
    key: str
    """With no slash at its ends. On the web it is quoted."""
    _access: _Access = field(compare=False)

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

    @property
    def store(self) -> Store:
        from zeroload.storage import stores

        access = self._access
        if access.is_withheld:
            raise UnsupportedError(f"{self} was opened with secrets, which stay in their process. Open it here too.")
        if access.store is None or access.store[0] != os.getpid():  # The event loop doesn't survive a fork.
            access.store = os.getpid(), stores.connect(self.scheme, access.options)
        return access.store[1]

    def address(self, as_folder: bool = False) -> str:
        """For a request on the web, and never for a message."""
        key = self.prefix if as_folder else self.key
        return f"{self.scheme}://{self._access.login}{self.host}/{key}{self._access.query}"

    @property
    def query(self) -> str:
        """It may pick the file, and may be a secret."""
        return self._access.query

    def kind(self) -> Kind | None:
        seen = self._access.seen
        if self.key not in seen and (kind := self.store.run(self.store.kind(self))):
            seen[self.key] = kind
        return seen.get(self.key)

    def listing(self) -> dict[str, Kind]:
        found = self.store.run(self.store.listing(self))
        # Keys are literal, so a store can list these, and `/` would take them for another folder.
        names = {name: kind for name, kind in found.items() if name not in ("", ".", "..")}
        self._access.seen |= {(self / name).key: kind for name, kind in names.items()}
        return names

    @property
    def _is_web(self) -> bool:
        return self.scheme.startswith("http")


class Unpickler(pickle.Unpickler):
    """Gives the URLs in another rank's pickle the secrets that this rank has for `own`."""

    def __init__(self, data: bytes, own: object) -> None:
        super().__init__(io.BytesIO(data))
        self._own = as_url(own)

    def find_class(self, module: str, name: str) -> Any:
        found, own = super().find_class(module, name), self._own
        return (lambda *_: own._access) if found is _Access and own else found


def as_url(path: object) -> Url | None:
    return path if isinstance(path, Url) else None


def as_path(url: Url) -> Path:
    """It has `/`, `parent`, `name` and `suffix`. For anything that touches storage, there is `storage.local`."""
    return cast(Path, url)


def locate(place: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Path:
    """The path or URL that a user means. Nothing is asked of a disk or a store."""
    if url := as_url(place):
        old = url._access
        return as_path(replace(url, _access=_Access(options or old.options, old.login, old.query, old.is_withheld)))
    text = os.fspath(place)
    match = _URL.fullmatch(text)
    if not match:
        if (scheme := text.partition(":/")[0]) in _SCHEMES and scheme != text:
            raise ValueError(f"A URL starts with {scheme}://, and a Path drops one of the slashes. Pass it as a str.")
        return Path(os.path.expanduser(text))
    if match[1].lower() not in _SCHEMES:
        raise UnsupportedError(
            f"zeroload can't reach {match[1]}:// URLs, only s3://, gs://, https:// and http://. Pass a local path."
        )
    scheme = _SCHEMES[match[1].lower()]
    is_web = scheme.startswith("http")
    parts = (_WEB if is_web else _BUCKET).fullmatch(match[2])
    if not parts:  # It may hold a secret, so it is not repeated.
        form = "host/path" if is_web else "bucket/key, with the credentials in the environment or in storage_options"
        raise ValueError(f"The URL is not of the form {scheme}://{form}.")
    key, login, query = (parts.groupdict().get(name) or "" for name in ("key", "login", "query"))
    if is_web:
        key, query = quote(key, _KEPT_IN_A_URL), quote(query, _KEPT_IN_A_URL)
    return as_path(Url(scheme, parts["host"], key.rstrip("/"), _Access(dict(options or {}), login, query)))


def shown(place: str | os.PathLike[str]) -> str:
    """As the user gave it, less any secret."""
    return str(as_url(locate(place)) or os.fspath(place))
