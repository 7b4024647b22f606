"""Reading and writing checkpoints, and comparing with torch's tensors bit for bit."""

import contextlib
import io
import os
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch

import zeroload
from zeroload.core import dtypes
from zeroload.core.catalog import Facts
from zeroload.formats import plain
from zeroload.transfer.memory import as_tensor

SHARED = Path(__file__).resolve().parents[3] / "shared"
ALL_DTYPES = [getattr(torch, name) for name in sorted(dtypes.ITEMSIZE) if hasattr(torch, name)]


def needs_shared(name):
    return pytest.mark.skipif(not (SHARED / name).is_dir(), reason=f"../shared/{name} is not beside the repository")


def raw(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if not tensor.is_contiguous():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    if not tensor.numel():
        return b""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().tobytes()


def comparable(value):
    """A value in a form whose equality is equality of types and bits."""
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape), raw(value)
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value), [comparable(item) for item in value]
    return type(value), repr(value) if isinstance(value, float) else value


def assert_same(actual, expected):
    assert comparable(dict(actual)) == comparable(dict(expected))


def values(catalog):
    return plain.thaw(catalog.tensors | catalog.extra_state, as_tensor)


def read(path, **options):
    """The description behind `open`, for what the mapping doesn't show. A `Path` is never taken for a Hub id."""
    return zeroload.open(Path(path), **options)._catalog


def loaded(path, **options):
    return dict(zeroload.open(Path(path), **options))


def bytes_read(monkeypatch):
    """A list that gets the size of each read from a disk."""
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: (counts.append(count := preadv(*given)), count)[1])
    return counts


def noise(shape, dtype=torch.float32, seed=0):
    """Random bits."""
    count = torch.Size(shape).numel()
    if not count:
        return torch.empty(shape, dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(2 if dtype == torch.bool else 256, (count * dtype.itemsize,), generator=generator)
    return data.to(torch.uint8).view(dtype).view(shape)


def weights(seed=0, count=4):
    generator = torch.Generator().manual_seed(seed)
    return {f"layer{index}.weight": torch.randn(5, 7, generator=generator) for index in range(count)}


def saved(path, value, **options):
    torch.save(value, path, **options)
    return path


def rezip(path, change=lambda name, data: (name, data), method=zipfile.ZIP_DEFLATED):
    """Rewrite an archive as another tool would. `change` gives each member's new name and bytes, or None."""
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w", method) as new:
        for name in old.namelist():
            if member := change(name, old.read(name)):
                new.writestr(*member)
    return path


def with_pickle(path, pickled):
    """A torch file whose pickle is these bytes. Its storage "0" holds four float32."""
    saved(path, torch.arange(4.0))
    return rezip(path, lambda name, data: (name, pickled if name.endswith("data.pkl") else data))


def write(destination, state, format=None, max_shard_size="5GB", side_files=None, **options):
    """Returns the files' paths."""
    with tempfile.TemporaryDirectory() if side_files else contextlib.nullcontext() as source:
        if source:
            (Path(source) / "pytorch_model.bin").write_bytes(saved(io.BytesIO(), state).getvalue())
            for name, data in side_files.items():
                (Path(source) / name).write_bytes(data)
        options |= {"format": format, "max_shard_size": max_shard_size, "progress": False}
        opened, first = zeroload.open(source or state), {}
        for name in () if source else opened._catalog.tensors:  # `open` takes a mapping's tensors as untied.
            opened._catalog.tensors[name] = first.setdefault(id(state[name]), opened._catalog.tensors[name])
        opened._catalog.facts = Facts(writer="zeroload")  # Empty tensors are meant.
        return zeroload.convert(opened, destination, **options).files
