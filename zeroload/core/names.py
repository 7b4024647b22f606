"""From the names that are read to the names that are written: renames, filters and wrapper prefixes."""

from __future__ import annotations

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

from zeroload.core.errors import shorten

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None
Patterns = str | Iterable[str] | None
T = TypeVar("T")

# DDP and DeepSpeed, and Lightning. torch.compile and activation checkpointing also wrap inner modules.
_INNER_WRAPPERS = r"_orig_mod\.|_checkpoint_wrapped_module\."
_WRAPPERS = re.compile(rf"^(?:module\.|_forward_module\.|{_INNER_WRAPPERS})+|(?<=\.)(?:{_INNER_WRAPPERS})")


def new_names(names: Iterable[str], rename: Rename) -> dict[str, str]:
    """Map each name that `rename` keeps to its new name. Of several prefixes that fit, the longest applies."""
    function = _as_function(rename)
    old_of: dict[str, str] = {}
    for name in names:
        new = function(name)
        if new is None:
            continue
        if not isinstance(new, str):
            raise TypeError(f"rename must give a name or None, but for {name!r} it gave {new!r}")
        if old_of.setdefault(new, name) != name:
            raise ValueError(f"rename turns both {old_of[new]!r} and {name!r} into {new!r}; drop one with None")
    return {old: new for new, old in old_of.items()}


def rekeyed(values: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    """`values` under the new names; those without one are dropped."""
    return {names[name]: value for name, value in values.items() if name in names}


def _as_function(rename: Rename) -> Callable[[str], str | None]:
    if rename is None:
        return lambda name: name
    if callable(rename):
        return rename
    if not isinstance(rename, Mapping) or not all(
        isinstance(old, str) and isinstance(new, str | None) for old, new in rename.items()
    ):
        raise TypeError(f"rename must be {{old_prefix: new_prefix}} or a function of the name, not {rename!r}")
    longest_first = sorted(rename.items(), key=lambda rule: -len(rule[0]))

    def by_prefix(name: str) -> str | None:
        for old, new in longest_first:
            if name.startswith(old):
                return None if new is None else new + name[len(old) :]
        return name

    return by_prefix


class Selection:
    """The names that `include` and `exclude` leave in: `name in selection`."""

    def __init__(self, include: Patterns = None, exclude: Patterns = None) -> None:
        include, exclude = _globs("include", include), _globs("exclude", exclude)
        self._include, self._exclude = _compile(include), _compile(exclude)
        self._globs = [*(include or ()), *(exclude or ())]

    def __contains__(self, name: str) -> bool:
        if self._include and not self._include.match(name):
            return False
        return not (self._exclude and self._exclude.match(name))

    def of(self, names: Collection[str]) -> list[str]:
        """The selected names. Selecting none is a mistake in the patterns."""
        selected = [name for name in names if name in self] if self._include or self._exclude else list(names)
        if names and not selected:
            raise ValueError(
                f"include and exclude leave out every name. They are modules' names, or glob patterns such as "
                f"'*.bias'. The names are {shorten(names)}"
            )
        return selected

    def require_matches(self, names: Collection[str]) -> None:
        """A pattern that matches nothing is a mistake that would leave weights out, or let them in."""
        if idle := [repr(glob) for glob in self._globs if not any(map(re.compile(_expression(glob)).match, names))]:
            raise ValueError(
                f"In include or exclude, no name matches {shorten(idle)}. Correct it or take it out. "
                f"The names are {shorten(dict.fromkeys(names))}."
            )


def _globs(option: str, patterns: Patterns) -> list[str] | None:
    if patterns is None:
        return None
    globs = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"{option} must be a glob pattern or a list of them, not {patterns!r}")
    return globs


def _compile(globs: list[str] | None) -> re.Pattern[str] | None:
    return None if globs is None else re.compile("|".join(map(_expression, globs)) or "(?!)")


def _expression(glob: str) -> str:
    """A module's name means all its tensors."""
    return f"{fnmatch.translate(glob)}|{fnmatch.translate(glob.removesuffix('.') + '.*')}"


def without_inner_wrappers(name: str) -> str:
    """Those that no module is called by chance, as it may be `module`."""
    return re.sub(rf"(?<![^.])(?:{_INNER_WRAPPERS})", "", name) if "_mod" in name else name


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def resolve_prefixes(names: Collection[str], model_names: Collection[str], base_prefix: str = "") -> dict[str, str]:
    """New names for those that differ from the model's only by wrappers or by `base_prefix`.

    An exact match always wins, and where two names could mean the same one, neither does.
    """

    def by_core(candidates: Iterable[str]) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for name in candidates:
            groups[unwrapped(name).removeprefix(base_prefix)].append(name)
        return groups

    loose = by_core(name for name in names if name not in model_names)
    free = by_core(name for name in model_names if name not in names) if loose else {}
    model_is_wrapped = bool(loose) and any(_WRAPPERS.search(name) for name in model_names)
    resolved = {}
    for core, (name, *rivals) in loose.items():
        if rivals:
            continue
        bare = unwrapped(name)
        if len(free.get(core, ())) == 1:
            resolved[name] = free[core][0]
        elif bare not in names and bare not in model_names and not model_is_wrapped:
            resolved[name] = bare  # The model has no such name, but a load hook or `exclude` may know it.
    return resolved


def prefix_changes(pairs: Iterable[tuple[str, str]]) -> Counter[tuple[str, str]]:
    """Count the `(old_prefix, new_prefix)` rules that turn the first name of each pair into the second."""
    changes: Counter[tuple[str, str]] = Counter()
    for old_name, new_name in pairs:
        old, new = old_name.split("."), new_name.split(".")
        while old and new and old[-1] == new[-1]:
            old.pop()
            new.pop()
        changes["".join(f"{part}." for part in old), "".join(f"{part}." for part in new)] += 1
    return changes


def suggest_rename(unexpected: Mapping[str, object], missing: Mapping[str, object]) -> dict[str, str] | None:
    """The one prefix rule that turns the most unexpected names into missing ones. The values are shapes."""
    # A rule that fits many names fits the first few, so trying those keeps this linear.
    probes, rules_tried = list(unexpected)[:8], 16
    pairs = [
        (old, new)
        for old in probes
        for new, shape in missing.items()
        if shape == unexpected[old] and old.rpartition(".")[2] == new.rpartition(".")[2]
    ]

    def fits(rule: tuple[str, str]) -> int:
        old, new = rule
        moved = ((new + name[len(old) :], shape) for name, shape in unexpected.items() if name.startswith(old))
        return sum(name in missing and missing[name] == shape for name, shape in moved)

    shortest_first = sorted(prefix_changes(pairs).items(), key=lambda item: (-item[1], len("".join(item[0]))))
    rules = [rule for rule, _ in shortest_first[:rules_tried]]
    return dict([max(rules, key=fits)]) if rules else None
