"""Between a transformers model's names and those of its checkpoints, by transformers' own rules and operations.

The operations run on traced tensors, so experts that are fused from many tensors are still read and written by slices.
"""

from __future__ import annotations

import copy
import importlib.util
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import torch

from zeroload.core import dtypes
from zeroload.core.errors import MismatchError, UnsupportedError, shorten
from zeroload.core.names import Selection
from zeroload.core.runs import Placement
from zeroload.formats.folder import ENTRY_POINTS
from zeroload.models.tensors import LiveTensor
from zeroload.models.transformers.models import is_transformers
from zeroload.models.transformers.tracing import Traced
from zeroload.transfer.tensors import Tensor


class Routed(NamedTuple):
    """Where the rules send one stored name."""

    name: str
    converter: Any = None
    pattern: str | None = None


class _WithTrueShapes:
    """The model as the operations see it. Some ask for a parameter's shape, which under ZeRO-3 would be `[0]`."""

    def __init__(self, model: Any, tensors: Mapping[str, Any]) -> None:
        self._model, self._tensors = model, tensors
        # transformers' own ZeRO-3 load also keeps the rules that it did not use, and would reverse them.
        rules = getattr(model, "_weight_conversions", None)
        self._weight_conversions = rules and used(rules)

    def get_parameter(self, name: str) -> torch.Tensor:
        tensor = self._tensors[name]
        return torch.empty(tensor.shape, dtype=dtypes.to_torch(tensor.dtype), device="meta")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def used(rules: list[Any]) -> list[Any]:
    """Those that have matched a name. Early 5.x releases don't keep track, and reverse them all."""
    return [rule for rule in rules if not hasattr(rule, "was_used") or rule.was_used()]


def _has_rules() -> bool:
    return importlib.util.find_spec("transformers.core_model_loading") is not None  # Since 5.0.


class Conversions:
    """Stored names to a model's. `tensors` are the model's own. With `rules`, every source is taken to need them."""

    def __init__(
        self, model: Any, tensors: Mapping[str, LiveTensor], everyone: Placement, rules: list[Any] | None = None
    ) -> None:
        self._model, self._tensors, self._everyone, self._rules = model, tensors, everyone, rules

    def apply(self, values: dict[str, Any], label: str, selection: Selection) -> dict[str, Any]:
        """The values under the model's names, but for a `base_model_prefix` where nothing else changes."""
        if not is_transformers(self._model):
            return values
        routes = self._routes(values) if _has_rules() else self._routes_before_5(values)
        if self._rules is None and not any(self._proves_stored(n, values[n], to, label) for n, to in routes.items()):
            return values  # A state dict or a DeepSpeed checkpoint: some rules would swap names that are right.
        converted = {name: value for name, value in values.items() if name not in routes}
        groups: dict[str, dict[str, Routed]] = {}
        for name, route in routes.items():
            if route.converter and route.name in self._tensors:
                groups.setdefault(route.name, {})[name] = route
            elif route.converter:
                first, *_ = targets = route.converter.target_patterns
                converted.update({route.name.replace(first, target): values[name] for target in targets})
            else:
                converted[name if route.name in converted else route.name] = values[name]
        for target, group in groups.items():
            if target in converted:  # The source has it both ways, and an exact match wins.
                converted.update({name: values[name] for name in group})
                continue
            try:
                converted.update(self._convert(target, group, values, label))
            except (MismatchError, UnsupportedError):
                if target in selection:
                    raise
        return converted

    def _proves_stored(self, name: str, value: Any, route: Routed, label: str) -> bool:
        """Whether this name shows that the source is laid out as transformers saves, and not as the model is."""
        if name not in self._tensors:
            return route.name in self._tensors
        in_place = route.converter is not None and route.name == name
        return in_place and (value.shape != self._tensors[name].shape or PurePath(label).name in ENTRY_POINTS)

    def _routes(self, values: Mapping[str, Any]) -> dict[str, Routed]:
        """For the names that a rule changes, in the order in which a converter takes its tensors."""
        from transformers import core_model_loading as core

        rules = self._default_rules() if self._rules is None else self._rules
        renamings = [rule for rule in rules if isinstance(rule, core.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, core.WeightConverter)]
        if self._rules is None and not converters and all(name in self._tensors for name in values):
            return {}  # Nothing could show that these names are not the model's own.
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        prefix, routes = self._model.base_model_prefix, {}
        for name in sorted((n for n, value in values.items() if isinstance(value, Tensor)), key=core.dot_natural_key):
            new, pattern = core.rename_source_key(name, renamings, converters)
            if new != name or pattern:
                new, _ = core.rename_source_key(new, [], [], prefix, self._tensors)
                if new in self._tensors or name not in self._tensors:
                    routes[name] = Routed(new, by_pattern.get(pattern), pattern)
        return routes

    def _default_rules(self) -> list[Any]:
        from transformers.conversion_mapping import get_model_conversion_mapping

        def identity(rule: Any) -> object:
            return rule.source_patterns, rule.target_patterns, getattr(rule, "scope_prefix", None)

        rules = get_model_conversion_mapping(self._model)
        known = list(map(identity, rules))
        # A save reverses the `key_mapping` that the model was loaded with, so a load must know it too.
        own = [rule for rule in getattr(self._model, "_weight_conversions", None) or () if identity(rule) not in known]
        return copy.deepcopy(own) + rules

    def _routes_before_5(self, values: Mapping[str, Any]) -> dict[str, Routed]:
        model, routes = self._model, {}
        prefix = f"{model.base_model_prefix}."
        for name in values:
            new, _ = model._fix_state_dict_key_on_load(name)
            for pattern, replacement in getattr(model, "_checkpoint_conversion_mapping", {}).items():
                new, count = re.subn(pattern, replacement, new)
                if count:
                    break
            if new != name and name not in self._tensors:
                fitting = (n for n in (new, new.removeprefix(prefix), prefix + new) if n in self._tensors)
                routes[name] = Routed(next(fitting, new))
        return routes

    def _convert(self, target: str, group: dict[str, Routed], values: Mapping[str, Any], label: str) -> dict[str, Any]:
        if hollow := [values[name] for name in group if values[name].shape == (0,)]:
            return {target: hollow[0]}
        converter = copy.deepcopy(next(iter(group.values())).converter)
        unfit = f"{target} can't be made from the tensors of {label} ({shorten(group)})"
        for name, route in group.items():
            assert route.pattern
            due = len(converter.collected_tensors[route.pattern])
            number = re.search(r"(\d+)" + route.pattern.rpartition("*")[2], name) if ".*." in route.pattern else None
            if number and int(number[1]) != due:
                raise MismatchError(f"{unfit}: number {due} is missing before {name}. Leave it out with exclude=.")
            converter.add_tensor(target, name, route.pattern, Traced(values[name], self._everyone))
        try:
            made = converter.convert(
                target, model=_WithTrueShapes(self._model, self._tensors), config=self._model.config
            )
        except UnsupportedError as error:
            raise UnsupportedError(
                f"{unfit} by slices: {error}. Load it once with plain transformers, and save it again."
            ) from error
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise MismatchError(
                f"{unfit}: some are missing or have other shapes ({error}). Leave it out with exclude=."
            ) from error
        return {name: _source(value) for name, value in made.items()}


def revert(model: Any, state: dict[str, Any], everyone: Placement) -> dict[str, Any]:
    """A state dict of sources as `save_pretrained` would write it."""
    if not is_transformers(model) or not _has_rules():
        return state
    from transformers.core_model_loading import revert_weight_conversion

    sources = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    traced = {name: Traced(source, everyone) for name, source in sources.items()}
    try:
        stored = revert_weight_conversion(_WithTrueShapes(model, sources), traced)
    except (RuntimeError, ValueError, KeyError, IndexError) as error:
        raise UnsupportedError(
            f"The tensors of this {type(model).__name__} can't be put back as its checkpoints have them ({error}). "
            "Save to one .safetensors file, which keeps the model's own names."
        ) from error
    result = {name: _source(value) for name, value in stored.items()}
    return result | {name: value for name, value in state.items() if name not in sources}


def _source(value: Any) -> Tensor:
    return (value[0] if isinstance(value, list) else value).source
