"""What a format is: how it reads a file into a `Catalog`, and how it lays one out. `table` lists the formats."""

from __future__ import annotations

import codecs
import json
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from zeroload.core.catalog import Catalog, Facts, Location
from zeroload.core.checksums import Damage, crc32
from zeroload.core.dtypes import ITEMSIZE
from zeroload.core.errors import CheckpointError
from zeroload.storage import fs
from zeroload.storage.base import File

# A million names of 64 characters, with their shards.
_JSON_BYTES = 128 << 20
# A value takes up to 80 bytes in memory and as few as 3 in the text. A tensor's entry in a header has about 10.
_JSON_VALUES = 10_000_000
# Enough to reach the mark of a tar archive.
_HEAD_BYTES = 512
_SIGNATURE = b"{".ljust(8)
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer, and not the weights. Run `git lfs pull` in its repository",
    b"<": "a web page, and not the weights. Download it again from the file's own link, logged in if need be",
    b"GGUF": "a GGUF file, which zeroload can't read. Use the model's safetensors or torch files",
    b"\x1f\x8b": "compressed with gzip. Decompress it first",
    b"\x89HDF": "an HDF5 file, which zeroload can't read. Use the model's safetensors or torch files",
    b"\x80": "a pickle that torch.save did not write. Save the state dict with torch.save",
}


class Entry(NamedTuple):
    """A tensor to write. It has several names if they are tied, and safetensors stores it under the first."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    is_buffer: bool = False
    """Only a live model knows."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]


class Extras(NamedTuple):
    """What a checkpoint's first file holds besides tensors."""

    extra_state: Mapping[str, Any] = {}
    versions: Mapping[str, int] = {}
    state_folder: str | None = None
    """Where the training state that belongs to these weights is."""
    identity: Mapping[str, str] = {}
    """What `layout.Identity` gives. Every file of a save has this, and the metadata."""
    metadata: Mapping[str, str] = {}
    """Other tools' entries in a safetensors header."""


class Frame(NamedTuple):
    """Everything in a file but its entries' bytes."""

    size: int
    starts: Sequence[int]
    """Where each entry's bytes go."""
    opening: bytes
    before: Callable[[int, int], bytes] | None = None
    """Given an entry's index and CRC-32, the bytes just before it."""
    sealing: Callable[[Sequence[int]], tuple[int, bytes]] | None = None
    """Given each entry's CRC-32, the position and the bytes of what is written last."""


class Format(NamedTuple):
    """A kind of file that holds named tensors. Shards, indexes, tags and stores come with it."""

    name: str
    """What `format=` takes."""
    suffixes: tuple[str, ...]
    """A folder's files get the first."""
    recognises: Callable[[bytes], bool]
    """By the first bytes of a file."""
    read: Callable[[File], Catalog]
    frame: Callable[[Sequence[Entry], Extras], Frame]
    """It raises `UnsupportedError` for a dtype, a tie or extra state that the file can't hold."""
    stem: str = "model"
    """Of the files in a folder."""
    has_metadata: bool = False
    """Whether it keeps `Extras.metadata`."""
    shows_all_names: bool = False
    """Whether other readers see its aliases and extra state, so that an index must list them."""
    read_key: Callable[[File, str], Catalog] | None = None
    """One dict, if its files nest them."""
    read_all: Callable[[File], tuple[Catalog, tuple[str, ...]]] | None = None
    """If `read` may pass over some of a file: all its tensors, and whatever else it holds, in words."""


class FolderFormat(NamedTuple):
    """A kind of checkpoint that is a folder of its own design. It is only read."""

    recognises: Callable[[Collection[str]], bool]
    """By the names in a folder."""
    read: Callable[[fs.Files, Location, set[str], str | None], Catalog]
    """Given those names, and any `key=`."""


def our_facts(identity: object) -> Facts:
    """Of a file that we wrote, from the JSON of its `Extras.identity`."""
    texts = {key: value for key, value in identity.items() if isinstance(value, str)} if type(identity) is dict else {}
    updates = int(texts["updates"]) if re.fullmatch("[0-9]{1,18}", texts.get("updates", "")) else None
    return Facts(writer="zeroload", save=texts.get("save"), after=texts.get("after"), updates=updates)


def signed(opening: bytes, rest: bytes) -> bytes:
    """A JSON object of ours: `opening`, the CRC-32 of `rest`, and `rest`.

    Its first brace is followed by spaces, which any tool drops that parses the text and writes it again. So such a
    tool's file is a new one, whatever checksums it has carried along.
    """
    return b"%b%b%08x%b" % (_SIGNATURE, opening, crc32(rest.rstrip()), rest)


def is_signed(file: File, text: bytes, opening: bytes) -> bool:
    """Whether the text is as `signed` made it. If it says so and has changed, that is an error."""
    if not text.startswith(_SIGNATURE):
        return False
    text = text.replace(b"\r\n", b"\n")  # As git may check a text file out.
    if text != signed(opening, text[len(_SIGNATURE) + len(opening) + 8 :]):
        raise Damage(
            f"{file.path} is damaged: the checksum of its JSON text doesn't match. Copy or download it again, or use "
            "another save. If that text was edited on purpose, load it with a JSON library, and write it again."
        )
    return True


def head_of(file: File) -> bytes:
    return file.read(0, min(_HEAD_BYTES, file.size))


def refuse_impostor(file: File, head: bytes) -> None:
    """Raise if a file that no format recognises is one of the usual mistakes, and say which."""
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    what = next((what for start, what in _IMPOSTORS.items() if text.startswith(start)), None)
    if not head:
        what = "empty. Copy, download or save it again"
    elif len(head) < 24:
        what = f"truncated, or not a checkpoint: it has only {len(head)} bytes. Copy or download it again"
    elif not any(head[:16]):
        what = "damaged: it starts with zeros, as an unfinished download or save can. Copy, download or save it again"
    elif head[257:262] == b"ustar":
        what = "a tar archive. Unpack it; or, if torch 0.1 wrote it, load it with torch and save it again"
    if what:
        raise CheckpointError(f"{file.path} is {what}.")


def damaged(file: File, cause: str) -> CheckpointError:
    return CheckpointError(f"{file.path} is damaged: {cause}. Copy or download it again.")


def read_json(file: File, unique: bool = True, opening: bytes | None = None) -> Any:
    """With an `opening`, the text may be `signed`."""
    if file.size > _JSON_BYTES:
        raise CheckpointError(f"{file.path} has {file.size:,} bytes, over the limit of {_JSON_BYTES:,} for JSON.")
    text = file.read(0, file.size)
    if opening:
        is_signed(file, text, opening)
    try:
        return parse_json(text, unique)
    except ValueError as error:
        raise CheckpointError(f"{file.path} is not valid JSON ({error}). Copy or download it again.") from error


def parse_json(text: bytes, unique: bool = True) -> Any:
    """Parse JSON in any Unicode encoding, in bounded memory. With `unique`, a repeated key is a `ValueError` too."""
    if len(text) > _JSON_VALUES and sum(map(text.count, (b",", b"[", b"{"))) > _JSON_VALUES:
        raise ValueError(f"it is over the limit of {_JSON_VALUES:,} values")
    try:
        return json.loads(text, object_pairs_hook=_unique if unique else None)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError("a name appears twice")
    return result
