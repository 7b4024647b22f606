"""`zeroload prune`: what `keep=` does at a save, for a run that is there already."""

from __future__ import annotations

import os
from typing import NamedTuple

from zeroload.core.errors import CheckpointNotFoundError
from zeroload.formats import tags
from zeroload.formats.folder import read_trainer_state
from zeroload.formats.history import History, has_state
from zeroload.storage import fs
from zeroload.storage.drafts import cannot_write


class Outcome(NamedTuple):
    tag: str
    freed_bytes: int
    why: str = ""
    """Why it stays as it is, if it does."""


def prune(place: str, keep: int, weights_only: bool, dry_run: bool) -> list[Outcome]:
    """Remove the tags that are older than the newest `keep` whole ones, or just their training state."""
    if not (run := fs.find(place)):
        raise fs.not_found(place)
    fs.require_writable(run)
    if not (order := tags.newest_first(run) if fs.is_folder(run) else []):
        raise CheckpointNotFoundError(f"{run} has no tags. Pass the folder that holds the run's checkpoints.")
    newest = tags.latest(run, fs.list_folder(run)) or order[0]
    spared = {newest: "it is the latest"}
    for state in (read_trainer_state(run / tag) for tag in order[:keep]):
        if isinstance(best := state.get("best_model_checkpoint"), str):
            spared[os.path.basename(best)] = "the Trainer has it as its best"
    history = History(run, newest, None)
    plan, freed = history.plan(keep, spared, weights_only), {}
    for save in plan.removed:
        freed[save.label] = sum(fs.stamp(run / save.label / name)[0] for name in save.files)
        try:
            if not dry_run:
                history.remove(save)
        except OSError as error:
            raise cannot_write(run / save.label, error, "The tags that were to stay are untouched.") from error
    reasons = spared | dict.fromkeys(plan.kept, f"it is among the newest {keep}")
    reasons |= dict.fromkeys(plan.damaged, "it is damaged, so it doesn't count")

    def why(tag: str) -> str:
        if tag in reasons or not tags.read_marker(run / tag):
            return reasons.get(tag, "zeroload did not save it")
        if weights_only and not has_state(run / tag):
            return "it has no training state"
        return "it was copied, changed or linked to, or it holds what the newer ones lack"

    return [Outcome(tag, freed[tag]) if tag in freed else Outcome(tag, 0, why(tag)) for tag in order]
