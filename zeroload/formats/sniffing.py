"""Telling what a file is by its first bytes, and saying what it is instead when it is not weights."""

from __future__ import annotations

import codecs
from typing import Literal

from zeroload.core.errors import CheckpointError
from zeroload.formats import safetensors_file
from zeroload.formats.torch import torch_file
from zeroload.storage.local import File

# Enough to reach the mark of a tar archive.
_HEAD_BYTES = 512
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer, and not the weights. Run `git lfs pull` in its repository",
    b"<": "a web page, and not the weights. Download it again from the file's own link, logged in if need be",
    b"GGUF": "a GGUF file, which zeroload can't read. Use the model's safetensors or torch files",
    b"\x1f\x8b": "compressed with gzip. Decompress it first",
    b"\x89HDF": "an HDF5 file, which zeroload can't read. Use the model's safetensors or torch files",
    b"\x80": "a pickle that torch.save did not write. Save the state dict with torch.save",
}


def kind_of(file: File) -> Literal["safetensors", "torch", "json"]:
    head = file.read(0, min(_HEAD_BYTES, file.size))
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if safetensors_file.is_safetensors(head):
        return "safetensors"
    if torch_file.is_torch_file(head):
        return "torch"
    if text.startswith((b"{", *_UTF16_MARKS)) and head[4:8] != bytes(4):
        return "json"
    raise CheckpointError(f"{file.path} is {_describe(head, text)}.")


def _describe(head: bytes, text: bytes) -> str:
    if not head:
        return "empty. Copy, download or save it again"
    if len(head) < 24:
        return f"truncated, or not a checkpoint: it has only {len(head)} bytes. Copy or download it again"
    if not any(head[:16]):
        return "damaged: it starts with zeros, as an unfinished download or save can. Copy, download or save it again"
    if head[257:262] == b"ustar":
        return "a tar archive. Unpack it; or, if torch 0.1 wrote it, load it with torch and save it again"
    for start, description in _IMPOSTORS.items():
        if text.startswith(start):
            return description
    return f"damaged, or not safetensors, a torch.save file or an index: it starts with {head[:16]!r}"
