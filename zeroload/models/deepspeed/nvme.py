"""NVMe offload. A swap file is a flat tensor's bytes, so we read and write its runs in place, and swap nothing."""

from __future__ import annotations

import os
from typing import Any

import torch

from zeroload.core.errors import UnsupportedError
from zeroload.core.runs import Run
from zeroload.storage.positioned import write_at
from zeroload.transfer.buffers import swap_file

_FILL_ELEMENTS = 1 << 20


def fill(file: str, run: Run, value: torch.Tensor) -> None:
    element = bytes(value.reshape(1).cpu().view(torch.uint8).tolist())
    with swap_file(file, os.O_WRONLY) as descriptor:
        for chunk in run.chunks(_FILL_ELEMENTS):
            write_at(descriptor, chunk.offset * len(element), element * chunk.length)


def partition_file(parameter: Any) -> str | None:
    """The file of a parameter whose partition lives on NVMe. A copy in DeepSpeed's buffers is first written back."""
    if getattr(parameter.ds_tensor, "final_location", None) != "nvme":
        return None
    swapper = parameter.nvme_swapper
    swapper.synchronize_reads()
    swapper.synchronize_writes()
    if parameter.ds_tensor.status.name == "AVAILABLE":
        swapper.swap_out_and_release([parameter])
    return _checked(swapper.get_path(parameter, must_exist=True), parameter.ds_tensor.ds_numel, parameter.dtype)


class SwappedGroup:
    """A sub-group whose master and moments live on NVMe. The tensors that stand for them are empty."""

    def __init__(self, swapper: Any, master: Any, numel: int) -> None:
        pipelined = getattr(swapper, "swap_ops", None)
        if any(pipelined.values()) if pipelined else master.numel():
            raise UnsupportedError("The optimizer's state is being swapped to NVMe. Call zeroload between steps.")
        self._master, self._info, self.numel = master, swapper.swap_params_info[master.ds_id], numel
        self._info.release_memory()  # The pipelined swapper leaves them pointing at buffers that it has given back.
        self.master_file = self.file_of(master)

    def file_of(self, tensor: Any) -> str:
        return _checked(self._path(tensor), self.numel, tensor.dtype)

    def add_state(self, state: dict[str, Any], keys: list[str]) -> None:
        """As DeepSpeed does after the first step. The files' contents are for the caller to set."""
        added = []
        for key in keys:
            tensor: Any = torch.empty(0, dtype=self._master.dtype)
            tensor.ds_id = f"{key}-{self._master.ds_id}"
            with swap_file(self._path(tensor), os.O_WRONLY | os.O_CREAT) as descriptor:
                os.ftruncate(descriptor, os.path.getsize(self.master_file))
            added.append(tensor)
        if added:
            self._info.add_state_tensors(added)
            state.update(zip(keys, added, strict=True))

    def drop_state(self) -> None:
        del self._info.tensors[1:]
        del getattr(self._info, "swap_paths", [])[1:]  # Older releases list them apart.
        self._info.has_state_tensors = False

    def _path(self, tensor: Any) -> str:
        return os.path.join(self._info.swap_folder, f"{tensor.ds_id}.tensor.swp")


def _checked(file: str, numel: int, dtype: torch.dtype) -> str:
    if not os.path.isfile(file) or os.path.getsize(file) < numel * dtype.itemsize:
        raise UnsupportedError(
            f"DeepSpeed's NVMe swap file {file} should hold {numel * dtype.itemsize:,} bytes, and is shorter or gone. "
            "Nothing was changed. Give each job an nvme_path of its own."
        )
    return file
