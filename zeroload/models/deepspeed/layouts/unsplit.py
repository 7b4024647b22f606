"""What the layouts report."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from zeroload.models.tensors import Part


class Split(NamedTuple):
    """A parameter that is some parts of a larger tensor."""

    shape: tuple[int, ...]
    parts: tuple[Part, ...]


@dataclass
class Unsplit:
    modules: dict[str, nn.Module] = field(default_factory=dict)
    """This rank's, by the prefix of their tensors' names."""
    traced: dict[str, str] = field(default_factory=dict)
    """Each of those prefixes as PyTorch has it, with the names of wrappers."""
    children: dict[int, list[tuple[str, nn.Module]]] = field(default_factory=dict)
    """By a module's id, where they have other names in the unsplit model."""
    names: dict[int, list[str]] = field(default_factory=dict)
    """By a tensor's id, where they don't follow from its module's."""
    splits: dict[int, Split] = field(default_factory=dict)
    """By a tensor's id."""
    own: dict[str, str] = field(default_factory=dict)
    """The prefixes under which ranks have different modules, or renamed ones, each with the layout's name."""
    layouts: set[str] = field(default_factory=set)
    explained: set[int] = field(default_factory=set)
    """The ids of tensors whose marks of a split a layout has accounted for."""


def class_names(kind: type) -> list[str]:
    """By name, so that no model pays for importing what it doesn't use."""
    return [f"{base.__module__}.{base.__name__}" for base in kind.__mro__]
