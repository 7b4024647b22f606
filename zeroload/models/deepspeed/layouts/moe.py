"""`deepspeed.moe`: every rank numbers its own experts from 0. The unsplit model has all of them, in rank order."""

from __future__ import annotations

from typing import Any

from zeroload.core.errors import UnsupportedError
from zeroload.models.deepspeed.layouts.unsplit import Unsplit

_NAME = "expert parallelism (deepspeed.moe)"


def describe(layer: Any, prefix: str, found: Unsplit) -> None:
    experts = layer.experts.deepspeed_experts
    found.explained.update(map(id, experts.parameters()))
    if layer.ep_size == 1:
        return
    if layer.ep_group is None:
        raise UnsupportedError(
            f"{prefix[:-1]} has ep_size={layer.ep_size}, and deepspeed.initialize has yet to say which of its experts "
            "are this rank's. Call zeroload after deepspeed.initialize."
        )
    first = layer.ep_group.rank() * len(experts)
    found.children[id(experts)] = [(str(first + at), expert) for at, expert in enumerate(experts)]
    found.own[f"{prefix}experts.deepspeed_experts."] = _NAME
    found.layouts.add(_NAME)
