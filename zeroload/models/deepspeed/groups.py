"""DeepSpeed's process groups, in the numbering of the group that makes a call."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from zeroload.core.errors import UnsupportedError
from zeroload.core.runs import Placement, Ranks, Run, as_ranks


class Groups:
    def __init__(self, calling: dist.ProcessGroup | None) -> None:
        self.rank, self.ranks = (calling.rank(), range(calling.size())) if calling is not None else (0, range(1))
        self._numbers = {member: at for at, member in enumerate(_members(calling))}
        self._known: dict[Any, Ranks] = {}

    @property
    def has_subgroups(self) -> bool:
        return any(ranks != self.ranks for ranks in self._known.values())

    def ranks_of(self, group: Any) -> Ranks:
        if group not in self._known:
            self._known[group] = self._numbered(_members(group))
        return self._known[group]

    def partition(self, parameter: Any) -> tuple[Placement, Run]:
        """How a ZeRO-3 parameter is spread, and this rank's run of it."""
        placement = Placement.even(self.ranks_of(parameter.ds_process_group), parameter.ds_numel)
        return placement, placement.held_by(self.rank, Run(0, parameter.ds_numel))

    def require_world(self) -> None:
        self._numbered(_members(None))

    def _numbered(self, members: list[int]) -> Ranks:
        if absent := sum(member not in self._numbers for member in members):
            raise UnsupportedError(
                f"The model is split over {len(members)} ranks, and {absent} of them are not among the "
                f"{len(self.ranks)} of this call. Leave group= out, and call on every rank."
            )
        return as_ranks([self._numbers[member] for member in members])


def _members(group: Any) -> list[int]:
    return dist.get_process_group_ranks(group or dist.group.WORLD) if dist.is_initialized() else [0]
