"""AutoEP: it replaces a block of experts with one that has this rank's, stacked, under names of its own.

It keeps no record of the block that it replaced. We know that of transformers' own models. Any other keeps AutoEP's
names, with all of the experts.
"""

from __future__ import annotations

import math
import sys
from typing import Any

from zeroload.core.runs import Run, Strided
from zeroload.formats.deepspeed.experts import FAMILIES, original_name, stacks
from zeroload.models.deepspeed.layouts.unsplit import Split, Unsplit
from zeroload.models.deepspeed.partitions import full_shape
from zeroload.models.tensors import Part

_NAME = "expert parallelism (AutoEP)"


def describe(layer: Any, prefix: str, found: Unsplit) -> None:
    experts, family = layer.experts, _family(found.modules.get(prefix[: prefix.rfind(".", 0, -1) + 1]))
    # Not the router's second name, which is only there for transformers to find its outputs.
    children = dict(layer.named_children())
    if family:
        shared = FAMILIES[family][1]
        for name, tensor in (*layer.router.named_parameters(), *layer.router.named_buffers()):
            found.names[id(tensor)] = [prefix + original_name(f"router.{name}", shared)]
        children = {original_name(name, shared): one for name, one in children.items()}
    places = {own: (name, at, len(some)) for name, some in stacks(bool(family)).items() for at, own in enumerate(some)}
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
    is_known = package == "transformers" and family in FAMILIES
    return family if is_known and int(sys.modules[package].__version__.partition(".")[0]) >= 5 else None
