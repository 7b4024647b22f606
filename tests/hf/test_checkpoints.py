"""A Trainer that reaches a step again writes over that checkpoint, and leaves what else is there."""

import os
import shutil

import pytest

import zeroload
from tests.formats.helpers import assert_same
from tests.support.folders import VERSION_1, Killed, catalog_of
from zeroload.hf.checkpoints import CheckpointDraft
from zeroload.ranks.group import RankGroup


def test_a_checkpoint_that_is_written_again_keeps_the_users_files(tmp_path):
    folder = shutil.copytree(VERSION_1 / "trainer/checkpoint-2", tmp_path / "checkpoint-2")
    (state,) = folder.glob("training-state-*")
    mine = ["notes.txt", "eval/scores.json", f"{state.name}/notes.txt", "ema.safetensors"]
    for name in (*mine, "latest", "global_step2/mp_rank_00_model_states.pt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    (folder / "base").symlink_to(VERSION_1 / "base")
    draft = CheckpointDraft(RankGroup("save", None, 1), folder, False)
    zeroload.convert(VERSION_1 / "base", draft.folder, max_shard_size=2000)
    written = catalog_of(draft.folder)
    draft.publish(RankGroup("save", None, 1))
    assert catalog_of(folder).items() >= (written | {name: name.encode() for name in mine}).items()
    assert (folder / "base").is_symlink()
    assert not {"model.safetensors", "latest", "global_step2"} & {path.name for path in folder.iterdir()}
    assert [path.name for path in state.iterdir()] == ["notes.txt"]
    assert_same(zeroload.open(folder), zeroload.open(VERSION_1 / "base"))


def test_two_jobs_never_share_a_draft_and_a_replaced_checkpoint_is_not_lost(tmp_path):
    def draft():
        made = CheckpointDraft(RankGroup("save", None, 1), tmp_path / "checkpoint-2", False)
        made.folder.mkdir()
        return made

    earlier, later = draft(), draft()
    earlier.folder.mkdir(parents=True)  # As the stock Trainer would, going on.
    with pytest.raises(zeroload.CheckpointError, match="another job"):
        earlier.publish(RankGroup("save", None, 1))
    (later.folder / "trainer_state.json").write_text("later")
    later.publish(RankGroup("save", None, 1))

    def die_after_the_first(*paths, rename=os.rename):
        rename(*paths)
        raise Killed

    killed = draft()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(os, "rename", die_after_the_first)
        killed.publish(RankGroup("save", None, 1))
    draft()
    assert (tmp_path / "checkpoint-2" / "trainer_state.json").read_text() == "later"
