"""What `resume` does about a damaged tag: it names the whole ones, or under `fallback` it goes back through them.

A failure ends a collective call, so each tag is tried in a call of its own. All ranks get the same error, and so take
the same turn.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from zeroload.core.catalog import Location
from zeroload.core.checksums import Damage
from zeroload.core.errors import CheckpointError, CheckpointNotFoundError, ZeroloadError, shorten
from zeroload.core.reports import ResumeReport
from zeroload.formats import detect, history, tags
from zeroload.formats.folder import ALL_POINTS
from zeroload.ranks.group import RankGroup
from zeroload.storage import fs
from zeroload.storage.base import SourceError

T = TypeVar("T")
Attempt = Callable[[str | None], ResumeReport | None]
"""Resumes from a tag, or with None from what the run stands for."""
_log = logging.getLogger("zeroload")


@dataclass
class Recovery:
    source: Any
    """The run, as this rank gave it."""
    new_group: Callable[[], RankGroup]

    def or_refuse(self, attempt: Attempt, tag: str | None) -> ResumeReport | None:
        try:
            return attempt(tag)
        except Damage as error:  # An error from the headers has its offer already.
            offer = self._look(lambda run: detect.offer_tags(run, _tried(run, tag), resumable=True))
            error.args = (f"{error}{offer or ''}",)
            raise

    def or_go_back(self, attempt: Attempt, tag: str | None) -> ResumeReport | None:
        try:
            return attempt(tag)
        except CheckpointError as error:
            found = self._look(lambda run: _older(run, tag)) if _is_the_tags_fault(error) else None
            if not found or not found[1]:
                raise
            passed = {} if isinstance(error, tags.SeveralTags) else {found[0] or str(self._run()): error}
        for older in found[1]:
            try:
                report = attempt(older)
            except CheckpointError as error:
                # The same error for two tags is that of something else, such as their base.
                if not _is_the_tags_fault(error) or str(error) in map(str, passed.values()):
                    raise _after(passed, error) from None
                passed[older] = error
            except ZeroloadError as error:
                raise _after(passed, error) from None
            else:
                assert report
                return self._reported(report, older, passed)
        raise CheckpointError(f"No tag of the run can be resumed. {_listed(passed)}")

    def _reported(self, report: ResumeReport, tag: str, passed: dict[str, CheckpointError]) -> ResumeReport:
        report.passed_over = {name: _cause(error) for name, error in passed.items()}
        if run := self._run():
            damaged = (one for one, why in passed.items() if Damage in (type(why), type(why.__cause__)))
            history.found_damaged.update(fs.resolved(run / one) for one in damaged)
        if passed and self.new_group().rank == 0:
            _log.warning("Resumed the tag %r, at step %d. %s", tag, report.global_steps, _listed(passed))
        return report

    def _run(self) -> Location | None:
        path = fs.find(self.source) if isinstance(self.source, str | os.PathLike) else None
        return path if path and fs.is_folder(path) else None

    def _look(self, look: Callable[[Location], T]) -> T | None:
        """Collective. What the first rank that has the run's folder finds there."""
        group = self.new_group()
        with group.assembled():
            run = self._run()
            first = group.rendezvous("finding the run", bool(run), lambda has: has.index(max(has)))
            with group.working():
                found = look(run) if run and group.rank == first else None
            return group.share("listing its tags", found, first)


def _is_the_tags_fault(error: CheckpointError) -> bool:
    """A disk that fails, or a store that refuses, says nothing against a tag."""
    return isinstance(error, tags.SeveralTags) or not isinstance(error, SourceError | CheckpointNotFoundError)


def _tried(run: Location, tag: str | None) -> str | None:
    """The tag that was asked for. None for the folder's own weights, and if `latest` can't be read."""
    names = fs.list_folder(run)
    if tag is not None or not names.isdisjoint(ALL_POINTS):
        return None if tag is None else str(tag)
    try:
        return tags.latest(run, names) or next(iter(tags.newest_first(run)), None)
    except CheckpointError:
        return None


def _older(run: Location, tag: str | None) -> tuple[str | None, list[str]]:
    """The tag that failed, and those to try in its place. A tag that is newer than `latest` was set aside."""
    order, names = tags.newest_first(run), fs.list_folder(run)
    if tag is None and len(order) > 1 and names.isdisjoint((*tags.POINTERS, *ALL_POINTS)):
        return None, order
    tried = _tried(run, tag)
    target = fs.resolved(run / tried).name if tried and fs.is_link(run / tried) else tried
    if target in order:
        return tried, order[order.index(target) + 1 :]
    return tried, order if tag is None else []  # Nothing says which are older than one that isn't there.


def _cause(error: Exception) -> str:
    return str(error).partition(detect.OFFER)[0]


def _listed(passed: dict[str, CheckpointError]) -> str:
    return "Passed over:\n  " + shorten((f"{tag}: {_cause(error)}" for tag, error in passed.items()), "\n  ")


def _after(passed: dict[str, CheckpointError], error: ZeroloadError) -> ZeroloadError:
    if passed:
        error.args = (f"{error}\nThat was an older tag. {_listed(passed)}",)
    return error
