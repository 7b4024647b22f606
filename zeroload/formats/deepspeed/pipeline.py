"""`PipelineModule`: the names that the same layers have in an `nn.Sequential`.

Each layer that is a module has a file, and each stage is a shard with the masters of its own layers. A tied module's
masters are called `tied_modules.<key>.*`, and nothing records which layers use it. So they go to each layer that has no
masters of its own, and whose weights they round to.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zeroload.core.catalog import Catalog, Location, StoredTensor
from zeroload.core.errors import CheckpointError, shorten
from zeroload.core.runs import Run
from zeroload.formats import rounding
from zeroload.formats.deepspeed import flat as pairing
from zeroload.formats.deepspeed import joining, states
from zeroload.formats.deepspeed.joining import Recipe, Recipes
from zeroload.formats.deepspeed.shard import ModelShard
from zeroload.formats.deepspeed.states import lookup
from zeroload.formats.torch.torch_file import TorchFile

_TIED, _LOSS = "tied_modules.", "loss_fn."


def read_layers(tag: states.TagFiles, open: Callable[[Location], TorchFile]) -> dict[int, Any]:
    if not tag.layers:
        raise states.missing(tag.folder, ["every layer_*-model_states.pt of its pipeline"])
    layers = {number: open(path) for number, path in sorted(tag.layers.items())}
    for saved in layers.values():
        if not isinstance(saved.tree, dict):
            raise states.malformed(saved.file, "it is not a state dict")
    return {number: saved.tree for number, saved in layers.items()}


class Pipeline:
    def __init__(self, tag: states.TagFiles, stages: Sequence[ModelShard]) -> None:
        self._tag, self._stages, self._module = tag, stages, stages[0].module
        self._layers: dict[int, dict[str, StoredTensor]] = {number: {} for number in sorted(tag.layers)}
        for name, tensor in self._module.tensors.items():
            layer, _, rest = name.partition(".")
            self._layers[int(layer)][rest] = tensor
        self._owners = {0: 0}
        """The stage of each layer, where that is recorded."""
        self._tied: dict[tuple[int, str], dict[str, tuple[int, ...]]] = defaultdict(dict)
        """The trained parameters of each stage's tied modules."""
        self._trained: set[int] = set()
        self._used: set[tuple[int, str]] = set()
        """The stages' tied modules for which `plan` has found a layer."""
        for number, stage in enumerate(stages):
            self._list(number, stage)

    def _list(self, stage: int, shard: ModelShard) -> None:
        model = shard.model
        groups = states.shapes_of(model.file, model.tree.get("param_shapes") or {})
        shapes = {name: shape for group in groups for name, shape in group.items()}
        if not shapes and shard.files.optimizers:
            shapes = {name: master.shape for name, master in shard.masters.tensors.items()}
        buffers = model.tree.get("buffer_names")
        for name in (*shapes, *map(str, buffers if isinstance(buffers, list) else ())):
            first, _, rest = name.partition(".")
            if name.startswith(_TIED) and name in shapes:
                key, _, rest = rest.partition(".")
                self._tied[stage, key][rest] = shapes[name]
            elif first.isdecimal() and len(first) < 8:
                if int(first) not in self._layers:
                    raise states.missing(self._tag.folder, [f"layer_{int(first):02}-model_states.pt"])
                if self._owners.setdefault(int(first), stage) != stage:
                    raise states.unsupported(self._tag.folder, states.SLICED_PIPELINE)
                if name in shapes:
                    self._trained.add(int(first))

    def plan(self, notes: list[str]) -> Recipes:
        plan = joining.as_they_are(self._module)
        trained: Recipes = {}
        for number, stage in reversed(list(enumerate(self._stages))):
            own = stage.with_ties(stage.masters.tensors)
            trained |= {name: joining.whole(number, name) for name in own if name in plan}
        for layer in [layer for layer in self._layers if layer not in self._trained]:
            users = [(stage, key) for stage, key in self._tied if self._may_use(layer, stage, key)]
            self._used.update(users)
            choices = [{f"{layer}.{name}": self._master(*user, name) for name in self._tied[user]} for user in users]
            for name in choices[0] if choices else ():
                recipe, *rivals = {choice.get(name) for choice in choices}
                if rivals:
                    notes.append(f"Several tied masters round to {name}, so it is as the model held it.")
                elif recipe:
                    trained[name] = recipe
        if lost := sorted({key for _, key in self._tied} - {key for _, key in self._used}):
            raise CheckpointError(
                f"No layer's file in {self._tag.folder} holds the tied module {shorten(map(repr, lost))}. That file is "
                "missing or from another save: copy it again. If every use has its own forward_fn, none was written: "
                "export the weights from the job."
            )
        copies = pairing.copies(self._module.tensors, trained)
        plan |= trained | {alias: trained[name] for alias, name in copies.items()}
        return plan | self._without_a_layer(set(plan.values()))

    def _without_a_layer(self, taken: set[Recipe]) -> Recipes:
        """What was trained, and is in no layer's file: the loss, and what a `forward_fn` uses of its stage's own."""
        last = len(self._stages) - 1
        plan = {
            name: joining.whole(last, name) for name in self._stages[last].masters.tensors if name.startswith(_LOSS)
        }
        for (stage, key), attributes in self._tied.items():
            for attribute in attributes:
                name = f"{_TIED}{key}.{attribute}"
                own = joining.whole(stage, name)
                if own not in taken and self._master(stage, key, attribute) == own:
                    plan[f"stage{stage}.{name}"] = own
        return plan

    def _may_use(self, layer: int, stage: int, key: str) -> bool:
        if any(owner != stage and (owner - stage) * (other - layer) <= 0 for other, owner in self._owners.items()):
            return False  # Stages hold the layers in order.
        masters = self._stages[stage].masters.tensors
        for name, shape in self._tied[stage, key].items():
            held, master = self._layers[layer].get(name), masters.get(f"{_TIED}{key}.{name}")
            if held is None or held.shape != shape:
                return False
            is_comparable = master and {master.dtype, held.dtype} <= rounding.DTYPES
            if master and is_comparable and not rounding.agree(master, held, Run(0, held.numel)):
                return False
        return True

    def _master(self, stage: int, key: str, attribute: str) -> Recipe | None:
        """The first stage's, if this is one of the module's parameters that the stages keep in step."""
        name, own = f"{_TIED}{key}.{attribute}", self._stages[stage]
        if name not in own.masters.tensors:
            return None
        for number, other in enumerate(self._stages[:stage]):
            if name in other.masters.tensors:
                weights, moments = (
                    (s.masters.tensors[name] for s in (other, own)),
                    (_moment(s, name) for s in (other, own)),
                )
                if _move_together(*weights, *moments):
                    return joining.whole(number, name)
        return joining.whole(stage, name)

    def check_unnamed(self, catalog: Catalog) -> None:
        """At stage 0, mostly no file lists the layers. But the layers must account for all that the optimizers have."""
        if self._trained or self._tied:
            firsts = {key: stage for stage, key in sorted(self._tied, reverse=True)}
            if unseen := sorted(key for key, stage in firsts.items() if (stage, key) not in self._used):
                _doubt(catalog, f"no file holds the first use of the tied module {shorten(map(repr, unseen))}")
            return
        listed = [stage.model.tree.get("buffer_names") for stage in self._stages]
        buffers = {str(name) for names in listed if isinstance(names, list) for name in names}
        held = [tensor for name, tensor in self._module.tensors.items() if name not in buffers]
        optimizers = [stage.masters.ranks[0] for stage in self._stages if stage.masters.ranks]
        states_of = [_shaped_state(optimizer) for optimizer in optimizers]
        if all(states_of):
            surplus = Counter(t.shape for own in states_of for t in own) - Counter(t.shape for t in held)
            tied = self._tied_shapes(states_of, surplus)
            if surplus - Counter(tied):
                _doubt(catalog, "its optimizers have more parameters than its layers' files")
            for shape in tied:
                # A use with its own forward_fn writes no file, for the tied weight or for the rest of its module.
                layers = [Counter(t.shape for t in layer.values()) for layer in self._layers.values()]
                users = sorted((layer for layer in layers if shape in layer), key=lambda layer: layer.total())
                surplus -= users[-1] if users else Counter()
            if surplus:
                advice = f" Its optimizers have more parameters of shape {shorten(map(list, surplus))} than its layers."
                raise states.missing(self._tag.folder, ["a layer_*-model_states.pt"], advice)
            return
        flat = [one for own in optimizers if own.masters_key == "fp32_groups_flat" for one in own.masters()]
        count = sum(len(states.group_numbers(lookup(own.inner, "param_groups"))) for own in optimizers)
        if sum(getattr(one, "numel", 0) for one in flat) > sum(t.numel for t in held) if flat else count > len(held):
            _doubt(catalog, "its optimizers have more parameters than its layers' files")

    @staticmethod
    def _tied_shapes(states_of: list[list[StoredTensor]], shapes: Mapping[Any, int]) -> list[tuple[int, ...]]:
        """For each parameter of one of `shapes` that an earlier stage has too, its shape."""
        return [
            tensor.shape
            for stage, own in enumerate(states_of)
            for tensor in own
            if tensor.shape in shapes and rounding.varies(tensor)
            if any(rounding.are_close(tensor, other) for other in itertools.chain(*states_of[:stage]))
        ]


def _doubt(catalog: Catalog, sign: str) -> None:
    catalog.incomplete = f"{sign}, so a file is missing unless a tied layer has its own forward_fn"
    catalog.notes.append(f"{catalog.label} may lack a layer: {catalog.incomplete}.")


def _shaped_state(optimizer: states.OptimizerState) -> list[StoredTensor]:
    """For each parameter, a tensor of its shape: its first moment, or its master. Empty if the groups are flat."""
    if optimizer.masters_key == "fp32_groups_flat":
        return []
    table = lookup(optimizer.inner, "state")
    found = [_first_moment(state) for state in table.values()] if isinstance(table, dict) else []
    masters = optimizer.masters() if optimizer.masters_key else []
    return [tensor for tensor in (found if len(found) >= len(masters) else masters) if isinstance(tensor, StoredTensor)]


def _first_moment(state: object) -> Any:
    return lookup(state, "exp_avg") or lookup(state, "momentum_buffer")


def _moment(stage: ModelShard, name: str) -> StoredTensor | None:
    for key in ("exp_avg", "momentum_buffer"):
        if lookup(stage.masters.ranks[0].moments(key), 0):
            return stage.masters.moments(key)[name]
    return None


def _move_together(
    one: StoredTensor, other: StoredTensor, moment: StoredTensor | None, other_moment: StoredTensor | None
) -> bool:
    """Stages sum a tied weight's gradients in different orders, so their copies can drift by rounding errors."""
    if not moment or not other_moment:
        return rounding.are_alike(one, other)
    if not rounding.are_close(moment, other_moment):
        return False
    return rounding.are_close(one, other) if rounding.varies(moment) else rounding.are_alike(one, other)
