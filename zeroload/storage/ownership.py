"""What a save, `keep=` or a clean-up may remove. It is a pure function of what was found, and touches no file.

There is one rule. A save goes only if one that stays holds its like, and then only if it is in the new one's way, or
provably ours. `formats/survey` says what a folder holds.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from zeroload.core.errors import shorten
from zeroload.core.names import resolve_prefixes

# A script that is being tried out is started afresh into the same folder. A longer run that is, forgot to resume.
_TRIAL_STEPS = 100


class Flaw(IntEnum):
    """The worst value in a tensor. A mask holds inf on purpose, so there are two grades."""

    NONE = 0
    INF = 1
    NAN = 2


@dataclass(frozen=True)
class Save:
    """Files that belong together, and what they hold."""

    label: str
    files: tuple[str, ...] = ()
    shapes: Mapping[tuple[str, ...], tuple[int, ...] | None] = field(default_factory=dict)
    """By all the names of each value. Extra state has no shape."""
    besides: tuple[str, ...] = ()
    """What else it holds, in words."""
    step: int | None = None
    """None unless it has training state."""
    flaws: Mapping[str, Flaw] = field(default_factory=dict)
    """Every tensor that is not finite."""
    is_in_the_way: bool = False
    """Whether the new save can't be published unless it goes."""
    is_ours: bool = False
    """Whether we wrote it under this name, and nobody has changed it or points to it."""


class Verdict(NamedTuple):
    removed: list[Save]
    refusals: list[str]
    """If there are any, nothing may be changed."""


def decide(candidates: Sequence[Save], staying: Sequence[Save], overwrite: bool = False) -> Verdict:
    """Of the `candidates`, newest first, those that may go. `overwrite` gives up whatever is in the way."""
    staying, verdict = list(staying), Verdict([], [])
    for old in candidates:
        lost = min((_lost(old, new) for new in staying or [Save("nothing")]), key=len)
        if old.is_in_the_way and lost and not overwrite:
            verdict.refusals.append(f"{old.label} holds {', and '.join(lost)}")
        elif old.is_in_the_way or (old.is_ours and not lost):
            verdict.removed.append(old)
        elif old.is_ours:
            staying.append(old)
    return verdict


def _lost(old: Save, new: Save) -> list[str]:
    """What `old` holds that `new` has no like of."""
    lost = [what for what in old.besides if what not in new.besides]
    if old.step is not None and new.step is None:
        lost.append("training state, which only a save with resumable=True replaces")
    elif old.step is not None and new.step is not None and old.step > new.step + _TRIAL_STEPS * old.is_in_the_way:
        lost.append(f"step {old.step:,} of a run, and this job is at step {new.step:,} (did it resume?)")
    shapes = {name: shape for names, shape in new.shapes.items() for name in names}
    unwrapped = resolve_prefixes([name for names in old.shapes for name in names], shapes)
    absent, changed = [], {}
    for names, shape in old.shapes.items():
        found = [shapes[now] for name in names if (now := unwrapped.get(name, name)) in shapes]
        if not found:
            absent.append(names[0])
        elif shape and found[0] and shape != found[0]:
            changed[names[0]] = shape, found[0]
    if absent:
        lost.append(f"{len(absent):,} tensors that the new save lacks ({shorten(absent)})")
    elif 2 * len(changed) > len(old.shapes) and not _is_grown_vocabulary(changed.values()):
        lost.append(f"a model of other shapes ({shorten(changed)})")
    if old.shapes and (worse := [name for name, flaw in new.flaws.items() if old.flaws.get(name, Flaw.NONE) < flaw]):
        value = "NaN" if new.flaws[worse[0]] is Flaw.NAN else "inf"
        lost.append(f"weights without {value}, which the new ones have in {shorten(worse)}")
    return lost


def _is_grown_vocabulary(changes: Collection[tuple[tuple[int, ...], tuple[int, ...]]]) -> bool:
    """Some tables have more rows, and their biases more elements. In a wider model, the columns change too."""
    only_rows = all(old[1:] == new[1:] and old[0] < new[0] for old, new in changes)
    return only_rows and any(len(old) > 1 for old, _ in changes)
