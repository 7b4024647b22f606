"""Reading and writing through the format layer, and comparing with torch's tensors bit for bit."""

import io
import random
import zipfile
from pathlib import Path

import pytest
import torch

from zeroload.core import dtypes
from zeroload.formats import layout, plain, writing
from zeroload.formats.destination import Destination
from zeroload.formats.detect import read
from zeroload.transfer.memory import as_stored, as_tensor

SHARED = Path(__file__).resolve().parents[3] / "shared"
IDENTITY = layout.Identity("0" * 12)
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


def loaded(path, **options):
    return values(read(Path(path), **options))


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


def plan(destination, state, format=None, max_shard_size="5GB"):
    ties = {}
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            ties.setdefault(id(value), []).append(name)
    tensors = {tuple(names): state[names[0]] for names in ties.values()}
    entries = [layout.Entry(names, tuple(t.shape), dtypes.from_torch(t.dtype)) for names, t in tensors.items()]
    extra = {name: plain.freeze(value, as_stored) for name, value in state.items() if not torch.is_tensor(value)}
    return layout.plan(
        destination, entries, layout.Extras(extra), format, max_shard_size, Destination(destination).new_identity()
    )


def fill(planned, folder, state, writers=3, seed=0):
    """Cut every tensor at random, and have several writers write the parts in a random order."""
    chance = random.Random(seed)
    parts = []
    for index, entry in enumerate(planned.entries):
        tensor = state[entry.names[0]]
        data, size = memoryview(raw(tensor)), tensor.element_size()
        cuts = sorted([0, tensor.numel(), *(chance.randint(0, tensor.numel()) for _ in range(writers))])
        parts += [(index, a, data[a * size : b * size]) for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    chance.shuffle(parts)
    checksums = []
    for number in range(writers):
        with writing.Writer(planned, folder) as writer:
            for part in parts[number::writers]:
                writer.write(*part)
            checksums.append(writer.finish())
    writing.seal(planned, folder, writing.merge_checksums(checksums))


def write(destination, state, format=None, max_shard_size="5GB", side_files=None, overwrite=False, **options):
    planned = plan(destination, state, format, max_shard_size)
    target = Destination(destination, overwrite=overwrite)
    with target.draft(planned) as draft:
        fill(planned, draft.folder, state, **options)
        target.publish(draft, planned, side_files or {}, {})
    return planned
