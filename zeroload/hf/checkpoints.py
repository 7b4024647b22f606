"""A Trainer's output folder: publishing each `checkpoint-N`, removing old ones, and what is pushed to the Hub.

The Trainer resumes from the highest N, finished or not, so a checkpoint gets its name by one rename.
"""

from __future__ import annotations

import glob
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers import trainer as stock

from zeroload.core.errors import CheckpointError
from zeroload.core.patching import replaced, wrapped
from zeroload.formats import folder as folders
from zeroload.formats import ownership
from zeroload.formats.history import History
from zeroload.hf.accelerator import count_not_finite
from zeroload.ranks.group import RankGroup
from zeroload.storage import drafts, fs
from zeroload.storage.disk import sync

# Made by rank 0, so a host that doesn't see it has a disk of its own; and gone if another job has taken over.
_MARKER = "rank0"
_REPLACED = "replaced-"
RUN_FOLDER = "global_step_state"
"""Where a checkpoint has the whole model and its training state, if a subclass chose what its own folder holds.
Code that copies a checkpoint without its training state goes by how DeepSpeed's folders begin."""
REFERENCE_FOLDER = "global_step_reference"
"""Where it has a reference model that follows the policy."""
# What the Trainer, DeepSpeed and we write of a run beside its weights.
_OF_THE_RUN = re.compile(
    r"(trainer_state|data_position)\.json|(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.(bin|pt|pth)"
    r"|latest(_universal)?|global_step\d+(_universal)?|zero_to_(fp32|torch)\.py|\.zeroload-tag"
)
_SHARDS = ("model-*-of-*.safetensors", "pytorch_model-*-of-*.bin")
_CONFIGS = (folders.CONFIG_NAME, folders.ADAPTER_CONFIG_NAME, "generation_config.json")


class CheckpointDraft:
    """A hidden folder beside the checkpoints, in which the Trainer writes one as it always does."""

    def __init__(self, group: RankGroup, destination: Path, with_state: bool) -> None:
        """Collective."""
        self.destination = destination
        self.with_state = with_state
        """Whether zeroload saves the optimizer's state."""
        self.has_run = False
        """Whether zeroload has saved the whole model here."""
        self.flaws: dict[str, ownership.Flaw] = {}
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
            self._has_own_disk = leads_its_host and not fs.exists(self._home / _MARKER)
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
        # `prune` can't judge training state that DeepSpeed has written, and leaves a checkpoint without a marker.
        is_ours = self.has_run and not any(self.folder.glob("global_step[0-9]*"))
        if group.rank == 0 and is_ours and any((self.folder / name).exists() for name in folders.ALL_POINTS):
            files = [str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file()]
            History(self.destination.parent, self.destination.name, None).mark(self.folder, files, self.flaws)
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
        gone.update(_model_files(old), _model_files(old / RUN_FOLDER), _model_files(old / REFERENCE_FOLDER))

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
    names = fs.list_folder(folder) if folder.is_dir() else set()
    yield from (folder / name for one in ownership.saves_in(folder, names) for name in one.files)
    yield from (folder / name for name in _CONFIGS)
    if folders.ADAPTER_CONFIG_NAME in names or not any(name in names for name in folders.ENTRY_POINTS):
        for config in folder.glob(f"*/{folders.ADAPTER_CONFIG_NAME}"):
            yield from _model_files(config.parent)


class Rotation:
    """`save_total_limit` for one `train()`, under which a run that has diverged displaces no checkpoint from before.

    Making one and `after_saving` are collective.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._diverged = trainer, list[Path]()
        # A mask may hold infinities on purpose.
        self._infinite = count_not_finite(trainer.model_wrapped)[1] if trainer.args.save_total_limit else 0

    def after_saving(self, group: RankGroup, checkpoint: Path) -> None:
        args, best = self._trainer.args, self._trainer.state.best_model_checkpoint
        if not args.save_total_limit:
            return
        undefined, infinite = count_not_finite(self._trainer.model_wrapped)
        has_diverged = group.rendezvous("looking for NaN", bool(undefined) or infinite > self._infinite, any)
        # Of the checkpoints that have diverged, only the newest stays, and it doesn't count.
        for old in self._diverged if args.should_save else ():
            if old not in (checkpoint, best and Path(best)):
                shutil.rmtree(old, ignore_errors=True)
        self._diverged = [checkpoint] * has_diverged
        if args.should_save and not has_diverged:
            stock.rotate_checkpoints(str(checkpoint.parent), args.save_total_limit, best, use_mtime=True)


def require_own_folder(group: RankGroup, output_dir: Path, is_adapter: bool) -> None:
    """Collective. Each push copies weights into `output_dir`, so refuse what they would be mixed up with there."""
    rivals = [*folders.ENTRY_POINTS] if is_adapter else [*folders.ADAPTER_POINTS, folders.ADAPTER_CONFIG_NAME]
    with group.assembled():
        patterns = [*rivals, f"{folders.STATE_PREFIX}*/"] if group.rank == 0 else []
        if found := [name for pattern in patterns for name in glob.glob(pattern, root_dir=output_dir)]:
            raise CheckpointError(
                f"push_to_hub would put this {'adapter' if is_adapter else 'model'} beside {output_dir / found[0]}, "
                "which belongs to another save. Move that away, or choose another output_dir."
            )


@contextmanager
def uploading(output_dir: Path, checkpoint: Path | None = None) -> Iterator[None]:
    """Have the Trainer upload the newest weights alone, and never a draft or stray training state.

    Before an upload of `output_dir`, it may have copied `checkpoint`'s weights there.
    """

    def upload_folder(api: HfApi, original: Any, **options: Any) -> Any:
        folder = Path(options["folder_path"])
        ignored, deleted = [f"*{drafts.DRAFT_PREFIX}*"], []
        if folder == output_dir:
            if checkpoint:
                _remove_older_weights(output_dir, checkpoint)
            ignored.append(f"*{folders.STATE_PREFIX}*/*")
            deleted += _replaced_by(folder)
        elif folder == checkpoint:  # hub_strategy asks for it with its training state, in place of the last one.
            deleted.append("*")
        for key, patterns in (("ignore_patterns", ignored), ("delete_patterns", deleted)):
            given = options.get(key) or []
            options[key] = [*([given] if isinstance(given, str) else given), *patterns] or None
        return original(**options)

    # Earlier releases of transformers have imported the method, already bound.
    with wrapped(HfApi, "upload_folder", upload_folder), replaced(stock, "upload_folder", HfApi().upload_folder):
        yield


def _replaced_by(folder: Path) -> list[str]:
    """What in the repository would hide these weights, or be applied to them. The Hub keeps what is uploaded too."""
    if any((folder / name).exists() for name in folders.ENTRY_POINTS):
        return [*folders.ALL_POINTS, *_SHARDS, folders.ADAPTER_CONFIG_NAME]
    return [*folders.ADAPTER_POINTS] if any((folder / name).exists() for name in folders.ADAPTER_POINTS) else []


def _remove_older_weights(output_dir: Path, checkpoint: Path) -> None:
    for entries, shards in ((folders.ENTRY_POINTS, _SHARDS), (folders.ADAPTER_POINTS, ())):
        if any((checkpoint / name).is_file() for name in entries):
            # The entry points first, so that no index outlives its shards.
            for old in [path for pattern in (*reversed(entries), *shards) for path in output_dir.glob(pattern)]:
                if not (checkpoint / old.name).exists():
                    old.unlink(missing_ok=True)
