"""Publishing a Trainer's `checkpoint-N` with one rename, since it resumes from the highest N, finished or not."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from zeroload.core.errors import CheckpointError
from zeroload.formats import survey
from zeroload.ranks.group import RankGroup
from zeroload.storage import drafts, local
from zeroload.storage import folder as folders
from zeroload.storage.publish import sync

# Made by rank 0, so a host that doesn't see it has a disk of its own; and gone if another job has taken over.
_MARKER = "rank0"
_REPLACED = "replaced-"
RUN_FOLDER = "global_step_state"
"""Where a checkpoint has the whole model and its training state, if a subclass chose what its own folder holds.
Code that copies a checkpoint without its training state goes by how DeepSpeed's folders begin."""
# What the Trainer, DeepSpeed and we write of a run beside its weights.
_OF_THE_RUN = re.compile(
    r"(trainer_state|data_position)\.json|(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.(bin|pt|pth)"
    r"|latest(_universal)?|global_step\d+(_universal)?|zero_to_(fp32|torch)\.py"
)
_CONFIGS = (folders.CONFIG_NAME, folders.ADAPTER_CONFIG_NAME, "generation_config.json")


class CheckpointDraft:
    """A hidden folder beside the checkpoints, in which the Trainer writes one as it always does."""

    def __init__(self, group: RankGroup, destination: Path, with_state: bool) -> None:
        """Collective."""
        self.destination = destination
        self.has_our_state = self.wants_state = with_state
        """Whether zeroload saves the optimizer's state, and whether it has yet to."""
        with group.assembled():
            self._home = destination.with_name(
                drafts.TRAINER_PREFIX + group.share("naming the draft", os.urandom(8).hex())
            )
            self.folder = self._home / destination.name
            if group.rank == 0:
                self._clear_other_drafts()
                self._home.mkdir(parents=True)
                (self._home / _MARKER).touch()
            group.rendezvous("making the draft")
            leads_its_host = any(ranks[0] == group.rank for ranks in group.hosts())
            self._has_own_disk = leads_its_host and not local.exists(self._home / _MARKER)
            if self._has_own_disk:
                self._clear_other_drafts()

    def publish(self, group: RankGroup) -> None:
        """Collective."""
        group.rendezvous("finishing the checkpoint")
        if group.rank == 0 and not os.path.lexists(self._home / _MARKER):
            raise CheckpointError(
                f"Can't write {self.destination}: its draft was removed, as happens when another job saves to the "
                "same place. Give each job its own output_dir."
            )
        if (group.rank == 0 or self._has_own_disk) and self.folder.is_dir():
            for path in [*self.folder.iterdir(), self.folder]:
                sync(path)
            if os.path.lexists(self.destination):
                _link_the_rest(self.destination, self.folder)
                os.rename(self.destination, self._home / (_REPLACED + self.destination.name))
            os.rename(self.folder, self.destination)
            sync(self.destination.parent)
            shutil.rmtree(self._home, ignore_errors=True)
        group.rendezvous("publishing the checkpoint")

    def _clear_other_drafts(self) -> None:
        for draft in list(self.destination.parent.glob(f"{drafts.TRAINER_PREFIX}*")):
            for old in draft.glob(f"{_REPLACED}*"):  # A kill between two renames leaves the only copy here.
                place = draft.with_name(old.name.removeprefix(_REPLACED))
                if not os.path.lexists(place):
                    os.rename(old, place)
            if draft != self._home:
                (draft / _MARKER).unlink(missing_ok=True)  # First, in case its owner is alive.
                shutil.rmtree(draft, ignore_errors=True)


def _link_the_rest(old: Path, new: Path) -> None:
    """A checkpoint that is written again keeps nothing of the older one, and all that others have put in its folder.

    Files are linked and not renamed, so that the old folder is whole until the new one has its name.
    """
    gone = {old / name for name in os.listdir(old) if _OF_THE_RUN.fullmatch(name)}
    if gone:  # Else the folder has only what a subclass wrote there during this save.
        gone.update(_model_files(old), _model_files(old / RUN_FOLDER))

    def carry(source: Path) -> None:
        target = new / source.relative_to(old)
        if source in gone or drafts.is_draft(source.name):
            return
        if source.is_dir() and not source.is_symlink():
            for child in source.iterdir():
                carry(child)
        elif not os.path.lexists(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(source, target, follow_symlinks=False)
            except OSError:  # Some filesystems have no hard links.
                shutil.copy2(source, target, follow_symlinks=False)

    for path in old.iterdir():
        carry(path)


def _model_files(folder: Path) -> Iterator[Path]:
    """The weights in a folder, with their configs and training state. A model's other adapters are in subfolders."""
    names = local.list_folder(folder) if folder.is_dir() else set()
    yield from (folder / name for one in survey.saves_in(folder, names) for name in one.save.files)
    yield from (folder / name for name in _CONFIGS)
    if folders.ADAPTER_CONFIG_NAME in names or not any(name in names for name in folders.ENTRY_POINTS):
        for config in folder.glob(f"*/{folders.ADAPTER_CONFIG_NAME}"):
            yield from _model_files(config.parent)
