"""`PipelineModule`: a stage has only its own layers. The unsplit model is an `nn.Sequential` of all of them.

A tied module goes by the number of each layer that calls it. A layer with its own `forward_fn` is a function of the
module, and names it only where no other does.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from zeroload.core.errors import UnsupportedError
from zeroload.models.deepspeed.layouts.unsplit import Unsplit

NAME = "pipeline parallelism (PipelineModule)"


def describe(pipeline: Any, prefix: str, found: Unsplit) -> None:
    children = {name: child for name, child in pipeline._modules.items() if name.isdecimal()}
    others = {name: child for name, child in pipeline._modules.items() if name not in (*children, "tied_modules")}
    # Every stage has the loss, and only the last trains it.
    if list(others.pop("loss_fn", nn.Identity()).parameters()) and pipeline.stage_id == pipeline.num_stages - 1:
        children["loss_fn"] = pipeline.loss_fn
    strays = [
        *pipeline._parameters,
        *(name for name, child in others.items() if child is not None and list(child.parameters())),
    ]
    if strays:
        raise UnsupportedError(
            f"{prefix}{strays[0]} is in a PipelineModule but not among its layers, so zeroload can't tell which stage "
            "trains it. Nothing was changed. Make it part of a layer."
        )
    for key, module in pipeline.tied_modules.items():
        uses = {at: spec for at, spec in enumerate(pipeline._layer_specs) if _tie_of(spec) == key}
        own = {at: spec for at, spec in uses.items() if pipeline._local_start <= at < pipeline._local_stop}
        children.update(dict.fromkeys(map(str, _naming(own)), module))
        # Only these are kept equal between stages. The module's other tensors are each stage's own.
        shared = pipeline.tied_weight_attrs[key]
        for name in [shared] if isinstance(shared, str) else shared:
            found.names[id(module.get_parameter(name))] = [f"{prefix}{at}.{name}" for at in _naming(uses)]
    found.children[id(pipeline)] = sorted(children.items(), key=lambda child: (len(child[0]), child[0]))
    found.own[prefix] = NAME
    found.layouts.add(NAME)


def _tie_of(spec: Any) -> str | None:
    return spec.key if hasattr(spec, "tied_weight_attr") else None


def _naming(uses: dict[int, Any]) -> list[int]:
    return [at for at, spec in uses.items() if spec.forward_fn is None] or list(uses)
