"""Fuzz one of the parsers. Any outcome but a result or a refusal is a bug, and libFuzzer saves its input.

    pip install atheris
    python scripts/fuzz.py pickle -max_total_time=600
    python scripts/fuzz.py deepspeed --checkpoints run/global_step2 ... -max_total_time=600

Options with one dash go to libFuzzer. Give a saved input's path to run just that.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import atheris
import safetensors.torch
import torch

with atheris.instrument_imports(include=["zeroload"]):
    from zeroload.core.dtypes import ITEMSIZE
    from zeroload.core.errors import CheckpointError, UnsupportedError
    from zeroload.formats.detect import read

# A target's first inputs, and a function that turns an input into a path to read.
Target = tuple[list[bytes], Callable[[bytes], Path]]
ELEMENTS_READ = 512


def saved(**options: object) -> bytes:
    base = torch.arange(12.0).reshape(3, 4)
    state = {
        "weight": torch.nn.Parameter(base),
        "transposed": base.t(),
        "conjugate": torch.ones(2, dtype=torch.complex64).conj(),
        "float8": base.to(torch.float8_e5m2),
        "a._extra_state": {"set": {1, "a"}, (1, 2): [b"x", 2.5, None, 1 << 70, base[0]]},
    }
    file = io.BytesIO()
    torch.save({"model": state, "args": argparse.Namespace(size=base.shape)}, file, **options)
    return file.getvalue()


def members(data: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(files: dict[str, bytes], method: int = zipfile.ZIP_STORED) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def pickle_name(files: dict[str, bytes]) -> str:
    return next(name for name in files if name.endswith("/data.pkl"))


def written(path: Path, data: bytes) -> Path:
    path.write_bytes(data)
    return path


def safetensors_target(folder: Path, checkpoints: list[Path]) -> Target:
    extra = {"dict": [[{"tuple": [1]}, [{"set": [2]}, {"bytes": "AA=="}, {"tensor": ["int8", [1], "AA=="]}]]]}
    ours = json.dumps({"version": 1, "ties": {"c": "a"}, "extra_state": {"_extra_state": extra}})
    data = safetensors.torch.save({"a": torch.ones(2, 3), "b": torch.ones(0).bool()}, {"zeroload": ours})
    length = int.from_bytes(data[:8], "little")

    def build(header: bytes) -> Path:  # With the right length, or few inputs would get past it.
        return written(folder / "file", len(header).to_bytes(8, "little") + header + data[8 + length :])

    return [data[8 : 8 + length]], build


def pickle_target(folder: Path, checkpoints: list[Path]) -> Target:
    """The legacy format has no checksums, so every change reaches the unpickler."""
    seeds = [saved(pickle_protocol=protocol, _use_new_zipfile_serialization=False) for protocol in range(1, 6)]
    return seeds, lambda data: written(folder / "file", data)


def zip_target(folder: Path, checkpoints: list[Path]) -> Target:
    return [saved(), zipped(members(saved()), zipfile.ZIP_DEFLATED)], lambda data: written(folder / "file", data)


def index_target(folder: Path, checkpoints: list[Path]) -> Target:
    safetensors.torch.save_file({"a": torch.ones(2)}, folder / "one")
    torch.save({"b": torch.ones(2), "a": torch.ones(1)}, folder / "two")
    text = json.dumps({"metadata": {}, "weight_map": {"a": "one", "b": "./two"}})
    seeds = [text.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")]
    return seeds, lambda data: written(folder / "model.safetensors.index.json", data).parent


def deepspeed_target(folder: Path, checkpoints: list[Path]) -> Target:
    """An input is a byte that picks one file of the checkpoints, and then a new pickle for it."""
    if not checkpoints:
        sys.exit("Give some tag folders with --checkpoints.")
    copies = [shutil.copytree(path, folder / str(number)) for number, path in enumerate(checkpoints)]
    originals = [(path, path.read_bytes()) for copy in copies for path in sorted(copy.glob("*.pt"))][:256]
    archives = [members(data) for _, data in originals]
    last = 0

    def build(data: bytes) -> Path:
        nonlocal last
        written(*originals[last])
        last = data[0] % len(originals) if data else 0
        return written(originals[last][0], zipped(archives[last] | {pickle_name(archives[last]): data[1:]})).parent

    return [bytes([number]) + files[pickle_name(files)] for number, files in enumerate(archives)], build


def read_everything(path: Path) -> None:
    with contextlib.suppress(CheckpointError, UnsupportedError):
        catalog = read(path)
        try:
            for tensor in catalog.tensors.values():
                count = min(tensor.numel, ELEMENTS_READ)
                for offset in (0, tensor.numel - count):
                    tensor.read(offset, memoryview(bytearray(count * ITEMSIZE[tensor.dtype])))
            for check in catalog.checks:
                check()
        finally:
            catalog.close()


def main() -> None:
    targets = {name.removesuffix("_target"): value for name, value in globals().items() if name.endswith("_target")}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=targets)
    parser.add_argument("--checkpoints", type=Path, nargs="*", default=[], help="small DeepSpeed tag folders")
    arguments, rest = parser.parse_known_args()
    folder = Path(tempfile.mkdtemp(prefix="zeroload-fuzz-"))  # libFuzzer exits without unwinding, so this stays.
    (folder / "inputs").mkdir()
    seeds, build = targets[arguments.target](folder, arguments.checkpoints)
    for number, seed in enumerate(seeds):
        written(folder / "inputs" / str(number), seed)
    inputs = [] if any(not option.startswith("-") for option in rest) else [str(folder / "inputs")]
    atheris.Setup([sys.argv[0], "-timeout=30", *rest, *inputs], lambda data: read_everything(build(data)))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
