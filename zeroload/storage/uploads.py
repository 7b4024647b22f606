"""Publishing a save in S3, which has no rename.

The draft is a multipart upload for each file: no reader sees one until it is completed, and then it replaces the object
at once. They are completed in the order in which a local draft is moved in. If the old shards have the names that the
new ones need, the new ones are uploaded under interim names, go live, and are then copied inside the store.

A marker in the folder says whose turn it is, and holds the journal. A new save aborts the uploads of any other, dead or
alive, and removes its marker. A save checks for its own before each step, so one that was overtaken fails.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from zeroload.core.errors import CheckpointError, UnsupportedError
from zeroload.storage import drafts, local
from zeroload.storage import folder as folders
from zeroload.storage.publish import Draft, Target
from zeroload.storage.stores import Failure
from zeroload.storage.urls import Url, as_path

if TYPE_CHECKING:
    from zeroload.storage.s3 import S3

T = TypeVar("T")

# S3 takes at most 10,000 parts, of 5 MiB to 5 GiB but for the last, and objects of up to 5 TiB:
# https://docs.aws.amazon.com/AmazonS3/latest/userguide/qfacts.html
MOST_PARTS, MOST_BYTES = 10_000, 5 << 40
PART_BYTES = 8 << 20
# A copy inside the store needs none of our memory.
_COPIED_PART_BYTES = 64 << 20
_TOKEN = "zeroload"


def part_bytes(size: int, least: int) -> int:
    """The same for all parts but the last, as some stores insist."""
    return max(least, -(-size // MOST_PARTS))


def call(method: str, url: Url, **arguments: Any) -> Any:
    return url.store.run(_s3(url).call(method, url, **arguments))


def put(url: Url, data: bytes) -> None:
    call("put_object", url, Body=data)


def delete(url: Url) -> None:
    call("delete_object", url)


class Upload(NamedTuple):
    """A multipart upload. Any process can send its parts."""

    key: str
    id: str

    def send(self, bucket: Url, number: int, data: bytearray) -> Coroutine[Any, Any, Any]:
        """Parts count from 0. The answer has the ETag that completing needs."""
        url = bucket.at(self.key)
        return _s3(url).call("upload_part", url, UploadId=self.id, PartNumber=number + 1, Body=data)

    def abort(self, bucket: Url) -> None:
        try:
            call("abort_multipart_upload", bucket.at(self.key), UploadId=self.id)
        except Failure as failure:
            if not failure.is_absence:
                raise


def journal_in(marker: Url) -> bytes:
    try:
        return (file := local.File(as_path(marker))).read(0, file.size)
    except CheckpointError:
        return b""


def end_drafts(folder: Url, markers: Sequence[str]) -> None:
    """End these saves into a folder."""
    if markers:
        _abort_unfinished(folder, lambda key: folders.is_weights_or_state(key.removeprefix(folder.prefix)))
    for name in markers:
        delete(folder / name)


class StoreDraft(Draft):
    def __init__(self, layout: Target, index: bytes, heartbeat: Callable[[], None] = lambda: None) -> None:
        """`index` is the text of the last file, if that is an index."""
        super().__init__(layout, heartbeat)
        self._index, self._url, self._marker = index, cast(Url, self._home), cast(Url, self.folder)
        self._is_marked = self._has_remains = False
        self._side_files: Mapping[str, bytes] = {}
        self._unfinished: set[Upload] = set()
        self.uploads: dict[str, Upload] = {}
        """By the name of the file."""
        self.etags: dict[str, list[str]] = {}
        """Those of each file's parts. The writers give them before it is published."""

    def _make_files(self) -> None:
        if self._layout.is_folder:
            put(self._marker, b"")
            self._is_marked = True
            others = [name for name in self._url.listing() if drafts.is_draft(name) and name != self._marker.name]
            self.inherited = [journal_in(self._url / name) for name in others]
            end_drafts(self._url, others)
        else:
            _abort_unfinished(self._url, (self._url / self._layout.destination.name).key.__eq__)

    def _choose_interim_names(self) -> None:
        super()._choose_interim_names()
        names = list(self._layout.sizes)
        uploads = self._each(lambda name: self._begin(self.interim.get(name, name)), names)
        self.uploads = dict(zip(names, uploads, strict=True))

    def _remove_draft(self) -> None:
        # If this fails too, the marker stays, and the next save clears up.
        with contextlib.suppress(Failure):
            local.for_each(self._url, lambda upload: upload.abort(self._url), list(self._unfinished))
            if self._is_marked and not self._has_remains:
                delete(self._marker)

    def _check_destination(self) -> None:
        destination = self._layout.destination
        if self._layout.is_folder and local.is_file(destination):
            raise CheckpointError(f"Can't save a folder at {destination}: a file is there. Choose another name.")
        if large := [name for name, size in self._layout.sizes.items() if size > MOST_BYTES]:
            raise UnsupportedError(
                f"{large[0]} would be over S3's limit of 5 TiB. Save to a folder, in smaller shards."
            )
        self._check_config()

    def _present(self) -> set[str]:
        return set(self._url.listing())

    def _prepare(self, side_files: Mapping[str, bytes], journal: bytes) -> None:
        """Some stores keep a request's framing as part of its body, so nothing goes live before its size is checked."""
        self._side_files = side_files
        self._step(self._check_parts, list(self._layout.sizes))
        if self._is_marked:
            put(self._marker, journal)
            _require_size(self._marker, call("head_object", self._marker)["ContentLength"], len(journal))

    def _check_parts(self, name: str) -> None:
        upload, size, after = self.uploads[name], 0, 0
        while True:
            try:
                page = call("list_parts", self._url.at(upload.key), UploadId=upload.id, PartNumberMarker=after)
            except Failure as failure:
                if _is_withheld(failure):
                    return
                raise
            size += sum(part["Size"] for part in page.get("Parts", ()))
            if not page.get("IsTruncated"):
                return _require_size(self._url / name, size, self._layout.sizes[name])
            after = page["NextPartNumberMarker"]

    def _publish_folder(self, side_files: Mapping[str, bytes], removed: Sequence[str]) -> None:
        self._has_remains = True  # The marker tells readers that shards without an index are a save cut short.
        super()._publish_folder(side_files, removed)
        self._has_remains = False

    def _publish_interim(self, entry: str) -> None:
        self._step(lambda name: self._complete(self.uploads[name], self.etags[name]), list(self.interim))
        self._put(entry, self._interim_index(self._index))

    def _free(self, names: Iterable[str]) -> None:
        """`_move_out` has."""

    def _put(self, name: str, data: bytes) -> None:
        self._step(lambda name: put(self._url / name, data), [name])

    def _move_in(self, names: Iterable[str]) -> None:
        names = list(names)
        self._copy([name for name in names if name in self.interim])

        def move_in(name: str) -> None:
            if name in self._side_files:
                put(self._url / name, self._side_files[name])
            else:
                self._complete(self.uploads[name], self.etags[name])

        self._step(move_in, [name for name in names if name not in self.interim])

    def _move_out(self, names: Iterable[str]) -> None:
        def remove(name: str) -> None:
            delete(self._url / name)

        names = list(names)
        entries = [name for name in names if name in folders.ALL_POINTS]
        for name in entries:  # Their order matters.
            self._step(remove, [name])
        self._step(remove, [name for name in names if name not in entries])

    def _copy(self, names: list[str]) -> None:
        """From their interim names to their own."""
        uploads = dict(zip(names, self._step(self._begin, names), strict=True))
        parts = []
        for name in names:
            size = self._layout.sizes[name]
            step = part_bytes(size, _COPIED_PART_BYTES)
            parts += [(name, start // step, start, min(start + step, size)) for start in range(0, size, step)]

        def copy(part: tuple[str, int, int, int]) -> str:
            name, number, start, stop = part
            arguments = {"CopySource": {"Bucket": self._url.host, "Key": self.uploads[name].key}}
            # S3 refuses a range of an object under 5 MiB.
            span = {"CopySourceRange": f"bytes={start}-{stop - 1}"} if stop - start < self._layout.sizes[name] else {}
            answer = call(
                "upload_part_copy",
                self._url / name,
                UploadId=uploads[name].id,
                PartNumber=number + 1,
                **arguments,
                **span,
            )
            return answer["CopyPartResult"]["ETag"]

        etags: dict[str, list[str]] = {name: [] for name in names}
        for (name, *_), etag in zip(parts, self._each(copy, parts), strict=True):
            etags[name].append(etag)
        self._step(lambda name: self._complete(uploads[name], etags[name]), names)

    def _begin(self, name: str) -> Upload:
        url = self._url / name
        upload = Upload(url.key, call("create_multipart_upload", url, Metadata={_TOKEN: self._token})["UploadId"])
        self._unfinished.add(upload)
        return upload

    def _complete(self, upload: Upload, etags: list[str]) -> None:
        url, parts = self._url.at(upload.key), [{"PartNumber": at + 1, "ETag": etag} for at, etag in enumerate(etags)]
        try:
            call("complete_multipart_upload", url, UploadId=upload.id, MultipartUpload={"Parts": parts})
        except Failure as failure:
            # If the answer to an earlier attempt was lost, the upload is gone because it is complete.
            if not failure.is_absence or self._token_of(url) != self._token:
                raise
        self._unfinished.discard(upload)

    def _token_of(self, url: Url) -> str | None:
        return {key.lower(): value for key, value in call("head_object", url)["Metadata"].items()}.get(_TOKEN)

    def _step(self, function: Callable[[str], T], names: list[str]) -> list[T]:
        if names and self._is_marked:
            call("head_object", self._marker)
        return self._each(function, names)

    def _each(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        results = []
        with ThreadPoolExecutor(local.REMOTE_THREADS) as pool:
            for result in pool.map(function, items):
                results.append(result)
                self.heartbeat()
        return results


def _abort_unfinished(folder: Url, is_ours: Callable[[str], bool]) -> None:
    try:
        found = folder.store.run(_s3(folder).unfinished(folder, folder.prefix))  # A directory bucket takes no other.
        local.for_each(folder, lambda one: Upload(*one).abort(folder), [one for one in found if is_ours(one[0])])
    except Failure as failure:
        if not _is_withheld(failure):
            raise


def _is_withheld(failure: Failure) -> bool:
    """Saving needs no right to list uploads or their parts, and some stores can't."""
    return failure.is_denial or failure.status == 501


def _require_size(url: Url, stored: int, sent: int) -> None:
    if stored != sent:
        raise Failure(
            f"the store holds {stored:,} bytes of {url.name}, and was sent {sent:,}. It may not understand checksums "
            "in uploads: set AWS_REQUEST_CHECKSUM_CALCULATION=when_required"
        )


def _s3(url: Url) -> S3:
    return cast("S3", url.store)
