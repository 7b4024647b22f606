"""Noticing a DeepSpeed release whose internals are not where zeroload looks."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from zeroload.core.errors import UnsupportedError
from zeroload.models.deepspeed.optimizers import Buffer
from zeroload.models.deepspeed.partitions import is_partitioned
from zeroload.transfer.tensors import Piece

_OLDEST, _FIRST_UNTESTED = (0, 16, 9), (0, 20, 5)


def _installed() -> str:
    return getattr(sys.modules.get("deepspeed"), "__version__", "")


def _is_untested() -> bool:
    release = tuple(map(int, re.findall(r"\d+", _installed())[:3]))
    return bool(release) and not _OLDEST <= release < _FIRST_UNTESTED


def _moved(what: object) -> UnsupportedError:
    oldest, newest = ".".join(map(str, _OLDEST)), ".".join(map(str, (*_FIRST_UNTESTED[:2], _FIRST_UNTESTED[2] - 1)))
    return UnsupportedError(
        f"DeepSpeed {_installed()} doesn't keep this model's weights where zeroload looks for them ({what}). Nothing "
        f"was changed. zeroload is tested with DeepSpeed {oldest} to {newest}: install one, or a newer zeroload."
    )


def check_layout(optimizer: Any, buffers: list[Buffer]) -> None:
    """On an untested release, DeepSpeed's own views must lie where we think. Values prove nothing: users set them."""
    for index, buffer in enumerate(buffers) if _is_untested() else ():
        for parameter, piece in buffer.pieces if not buffer.swapped and not buffer.offloaded else ():
            if piece.run.length and _own_start(optimizer, index, parameter, piece) not in (None, piece.start):
                raise _moved("a parameter's place in its master has changed")


def _own_start(optimizer: Any, index: int, parameter: Any, piece: Piece) -> int | None:
    if is_partitioned(parameter):  # A step copies the master over this buffer, of which the partitions are views.
        view, flat = parameter.ds_tensor, optimizer.fp16_partitioned_groups_flat[index]
    elif hasattr(parameter, "_hp_mapping") and not getattr(optimizer, "round_robin_gradients", False):
        view, flat = parameter._hp_mapping.get_hp_fragment(), piece.memory
    else:
        return None
    return None if flat is None or not view.numel() else (view.data_ptr() - flat.data_ptr()) // flat.element_size()


@contextmanager
def reading_internals() -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, ImportError, TypeError, ValueError) as error:
        if not _installed():
            raise
        raise _moved(f"{type(error).__name__}: {error}") from error
