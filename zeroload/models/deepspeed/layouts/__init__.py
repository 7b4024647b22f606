"""Layouts in which a rank's module is not the whole model. Each says what the unsplit model has in its place."""

from __future__ import annotations

from typing import Any

from torch import nn

from zeroload.models import wrappers
from zeroload.models.deepspeed.layouts import auto_ep, auto_tp, moe, pipeline
from zeroload.models.deepspeed.layouts.unsplit import Unsplit, class_names

__all__ = ["Unsplit", "class_names", "describe", "pipeline"]

_LAYOUTS = {
    "deepspeed.runtime.pipe.module.PipelineModule": pipeline.describe,
    "deepspeed.moe.sharded_moe.MOELayer": moe.describe,
    "deepspeed.module_inject.auto_ep_layer.AutoEPMoELayer": auto_ep.describe,
    "deepspeed.module_inject.layers.TensorParallel_Layer": auto_tp.describe,
    "torch.nn.modules.sparse.Embedding": auto_tp.describe_embedding,
}


def describe(root: nn.Module) -> Unsplit:
    found = Unsplit()
    known: dict[type, Any] = {}

    def walk(module: nn.Module, prefix: str, traced: str) -> None:
        module, through = wrappers.inside(module)
        found.modules[prefix], found.traced[prefix] = module, traced + through
        if (kind := type(module)) not in known:
            known[kind] = next(filter(None, map(_LAYOUTS.get, class_names(kind))), None)
        if known[kind]:
            known[kind](module, prefix, found)
        for name, child in found.children.get(id(module)) or module._modules.items():
            if child is not None:
                walk(child, f"{prefix}{name}.", f"{traced}{through}{name}.")

    walk(root, "", "")
    return found
