"""The formats, and telling which one a file has."""

from __future__ import annotations

import codecs
import importlib

from zeroload.core.catalog import Location
from zeroload.core.errors import CheckpointError
from zeroload.formats.base import FolderFormat, Format, head_of, refuse_impostor
from zeroload.storage.base import File

# Each has a `FORMAT`. Where a folder holds several, the earlier wins, as in transformers.
_MODULES = (
    "safetensors_file",
    "torch.torch_file",
    "deepspeed.checkpoint",
    "torch.distributed",
    "torch.by_rank",
)
_ALL = [importlib.import_module(f"zeroload.formats.{module}").FORMAT for module in _MODULES]
FORMATS = {one.name: one for one in _ALL if isinstance(one, Format)}
FOLDER_FORMATS = [one for one in _ALL if isinstance(one, FolderFormat)]
_JSON_STARTS = (b"{", codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def format_of(destination: Location) -> Format | None:
    """Of a destination that is one file, by its suffix. Any other is a folder."""
    return next((one for one in FORMATS.values() if destination.suffix.lower() in one.suffixes), None)


def recognise(file: File) -> Format | None:
    """By its first bytes. None for JSON, and anything else raises."""
    head = head_of(file)
    found = next((one for one in FORMATS.values() if one.recognises(head)), None)
    if found or (head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(_JSON_STARTS) and head[4:8] != bytes(4)):
        return found
    refuse_impostor(file, head)
    known = ", ".join(FORMATS)
    raise CheckpointError(f"{file.path} is damaged, or not {known} or an index: it starts with {head[:16]!r}.")
