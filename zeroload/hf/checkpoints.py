"""Publishing a Trainer's `checkpoint-N` with one rename, since it resumes from the highest N, finished or not."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

from zeroload.core.errors import CheckpointError
from zeroload.formats import survey
from zeroload.ranks.group import RankGroup
from zeroload.storage import drafts, local, ownership
from zeroload.storage import folder as folders
from zeroload.storage.publish import sync

# Made by rank 0, so a host that doesn't see it has a disk of its own; and gone if another job has taken over.
_MARKER = "rank0"
_REPLACED = "replaced-"
# What the stock Trainer leaves for DeepSpeed. Beside the new weights it would be taken for their masters.
_OF_DEEPSPEED = re.compile(r"latest|global_step\d+|zero_to_fp32\.py")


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
                _link_the_rest(self.destination, self.folder, (self.destination / folders.TRAINER_STATE_NAME).exists())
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


def _link_the_rest(old: Path, new: Path, is_older: bool) -> None:
    """The stock Trainer writes over an older checkpoint of the same step, and leaves all other files. So do we.

    Unless `is_older`, the folder has only what a subclass wrote there during this save. Files are linked and not
    renamed, so that the old folder is whole until the new one has its name.
    """
    names, written = local.list_folder(old), local.list_folder(new)
    gone: set[str] = set()
    for entries in (folders.ENTRY_POINTS, folders.ADAPTER_POINTS):
        if is_older and written.intersection(entries):
            found = [replace(one.save, is_in_the_way=True) for one in survey.saves_in(old, names)]
            found = [save for save in found if save.files[0] in entries]
            gone.update(name for save in ownership.decide(found, [], overwrite=True).removed for name in save.files)
            gone.update(filter(_OF_DEEPSPEED.fullmatch, names))

    def carry(name: str) -> None:
        source, target = old / name, new / name
        if name in gone or drafts.is_draft(name):
            return
        if source.is_symlink() or not source.is_dir():
            if not os.path.lexists(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                try:
                    os.link(source, target, follow_symlinks=False)
                except OSError:  # Some filesystems have no hard links.
                    shutil.copy2(source, target, follow_symlinks=False)
        elif target.is_dir():
            _link_the_rest(source, target, is_older)
        else:
            for child in os.listdir(source):
                carry(f"{name}/{child}")

    for name in names:
        carry(name)
