"""AutoEP: it replaces a block of experts with one that has this rank's, stacked, under names of its own.

It keeps no record of the block that it replaced. We know that of transformers' own models. Any other keeps AutoEP's
names, with all of the experts.
"""

from __future__ import annotations

import math
import sys
from typing import Any

from zeroload.core.runs import Run, Strided
from zeroload.models.deepspeed.layouts.unsplit import Split, Unsplit
from zeroload.models.deepspeed.partitions import full_shape
from zeroload.models.tensors import Part

_NAME = "expert parallelism (AutoEP)"
# The families whose gate and up projections are one [experts, 2 * width, hidden] tensor, with their shared experts.
_SHARED_EXPERTS = {
    "mixtral": "",
    "qwen2_moe": "shared_expert",
    "qwen3_moe": "",
    "qwen3_5_moe": "shared_expert",
    "deepseek_v2": "shared_experts",
    "deepseek_v3": "shared_experts",
    "minimax_m3_vl": "shared_experts",
}


def describe(layer: Any, prefix: str, found: Unsplit) -> None:
    experts, family = layer.experts, _family(found.modules.get(prefix[: prefix.rfind(".", 0, -1) + 1]))
    # Not the router's second name, which is only there for transformers to find its outputs.
    children = dict(layer.named_children())
    places = {"w1": ("w1", 0, 1), "w2": ("w2", 0, 1), "w3": ("w3", 0, 1)}
    if family:
        places = {"w1": ("gate_up_proj", 0, 2), "w2": ("down_proj", 0, 1), "w3": ("gate_up_proj", 1, 2)}
        for name, tensor in (*layer.router.named_parameters(), *layer.router.named_buffers()):
            found.names[id(tensor)] = [f"{prefix}gate.{name.removeprefix('gate.')}"]
        children = {name.replace("shared_experts", _SHARED_EXPERTS[family]): one for name, one in children.items()}
    found.children[id(layer)] = list(children.items())
    for own_name, (name, slot, slots) in places.items():
        weight = getattr(experts, own_name)
        count, rows, *rest = full_shape(weight)
        size, first = math.prod([rows, *rest]), layer.ep_rank * count
        runs = ((Run(((first + at) * slots + slot) * size, size), Run(at * size, size)) for at in range(count))
        parts = tuple(Part(Strided.of(whole), Strided.of(own)) for whole, own in runs)
        found.splits[id(weight)] = Split((layer.num_experts, rows * slots, *rest), parts)
        found.names[id(weight)] = [f"{prefix}experts.{name}"]
        found.explained.add(id(weight))
    found.own[prefix] = _NAME
    found.layouts.add(_NAME)


def _family(parent: object) -> str | None:
    package, _, rest = type(parent).__module__.partition(".models.")
    family = rest.partition(".")[0]
    is_known = package == "transformers" and family in _SHARED_EXPERTS
    return family if is_known and int(sys.modules[package].__version__.partition(".")[0]) >= 5 else None
