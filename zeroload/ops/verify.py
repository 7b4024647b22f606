"""`verify`: stored against live."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import nn

from zeroload.core.names import Patterns, Rename, Selection
from zeroload.core.reports import Diff, LoadReport
from zeroload.formats import plain
from zeroload.models.transformers.views import Inbound
from zeroload.ops.call import Call, collective
from zeroload.ops.checking import match_part, refuse_damage
from zeroload.ops.matching import OnMismatch, check_on_mismatch
from zeroload.ops.offers import Offer, Part
from zeroload.ops.sources.opening import open_sources
from zeroload.ranks.group import digest
from zeroload.transfer.comparing import Checks
from zeroload.transfer.memory import as_stored


def verify(
    model: nn.Module,
    source: Any,
    *,
    strict: bool = True,
    rename: Rename = None,
    include: Patterns = None,
    exclude: Patterns = None,
    on_mismatch: OnMismatch = "error",
    reset_optimizer: bool = False,
    tag: str | None = None,
    key: str | None = None,
    adapter: str | None = None,
    engine: Any = None,
    method: str = "auto",
    group: dist.ProcessGroup | None = None,
    timeout: float = 600,
    progress: bool | None = None,
) -> Diff:
    """Compare what forward sees with what `load` would put there, given the same arguments. Call it on every rank."""
    with collective("verify", model, engine, method, group, timeout, progress, strict=strict) as call:
        check_on_mismatch(on_mismatch)
        view = Inbound(call.model, call.mover, adapter)
        offer = Offer(call, open_sources(call, source, key, tag), rename, Selection(include, exclude), view)
        report, different = LoadReport(), set()
        for part in offer.parts():
            matched = match_part(offer, part, on_mismatch, report)
            refuse_damage(offer, matched, "")
            checks = Checks(call.mover)
            for name, stored, tensor, run in [*matched.pairs, *(twin for _, twin in matched.twins)]:
                checks.is_held(name, stored, run, tensor)
            call.group.agree(names_to_compare=digest([pair.name for pair in matched.pairs]))
            call.mover.progress.expect(sum(pair.source.nbytes for pair in matched.pairs))
            with call.mover.progress.counting():
                different |= checks.failed()
            different |= {*matched.problems, *part.new_buffers, *_changed_extra_state(call, offer, part)}
    names_fit = not strict or not (report.missing_keys or report.unexpected_keys)
    return Diff(names_fit and not different, sorted(different), report.missing_keys, report.unexpected_keys)


def _changed_extra_state(call: Call, offer: Offer, part: Part) -> set[str]:
    def comparable(value: Any) -> Any:
        try:
            return plain.comparable(plain.freeze(value, as_stored))
        except plain.NotPlain:
            return value

    given = part.extra_state(call.mover)
    changed = [
        n for n, v in given.items() if comparable(v) != comparable(offer.extra_state_owners[n].get_extra_state())
    ]
    return set(call.group.share("comparing extra state", changed)) if given else set()
