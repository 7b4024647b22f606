"""Stop a save anywhere: a reader finds the whole old weights or the whole new ones."""

import contextlib
import errno
import itertools
import json
import os
import shutil

import pytest
import torch
import transformers

from tests.formats.drafts import drafted, fill
from tests.formats.helpers import assert_same, comparable, loaded, weights, write
from zeroload import CheckpointError, CheckpointNotFoundError, UnsupportedError

OPERATIONS = ("mkdir", "ftruncate", "fsync", "link", "rename", "replace", "unlink", "rmdir")
# Four tensors of 140 bytes make one file, two shards or four.
KINDS = [(format, size) for format in ("safetensors", "torch") for size in (1000, 280, 140)]
OLD, NEW = weights(1), weights(2)
pytestmark = pytest.mark.usefixtures("no_waiting_for_the_disk")


@contextlib.contextmanager
def before_each_operation(action):
    """The disk as it is then is what a kill at that moment would leave."""
    busy = False

    def watched(real):
        def operation(*arguments, **options):
            nonlocal busy
            if not busy:
                busy = True
                try:
                    action(real.__name__)
                finally:
                    busy = False
            return real(*arguments, **options)

        return operation

    with pytest.MonkeyPatch.context() as patch:
        for name in OPERATIONS:
            patch.setattr(os, name, watched(getattr(os, name)))
        yield


def version(path):
    return [comparable(OLD), comparable(NEW)].index(comparable(loaded(path)))


@pytest.mark.parametrize("new", KINDS, ids=str)
@pytest.mark.parametrize("old", KINDS, ids=str)
def test_a_kill_before_any_operation(tmp_path, old, new):
    folder, seen, remains = tmp_path / "out", [], []
    write(folder, OLD, *old)
    (folder / "tokenizer.json").write_text("mine")

    def kill(operation):
        seen.append(version(folder))
        if operation != "fsync":
            remains.append(shutil.copytree(folder, tmp_path / str(len(seen))))

    with before_each_operation(kill):
        paths = write(folder, NEW, *new)
    assert seen == sorted(seen)
    assert (seen[0], seen[-1]) == (0, 1)
    tidy = sorted([*(path.name for path in paths), "tokenizer.json"])
    assert sorted(os.listdir(folder)) == tidy
    for left in remains[::3]:  # The next save clears what a dead one left.
        write(left, OLD, *new)
        assert (version(left), sorted(os.listdir(left))) == (0, tidy)


def test_a_kill_of_the_save_that_clears_up_after_a_kill(tmp_path):
    def remains(folder):
        copies = []

        def kill(operation):
            if operation in ("rename", "replace", "unlink"):
                copies.append(shutil.copytree(folder, f"{folder}-{len(copies)}"))

        with before_each_operation(kill):
            write(folder, NEW, *KINDS[1])
        return [tmp_path / copy for copy in copies]

    tidy = {path.name for path in write(tmp_path / "out", OLD, *KINDS[1])}
    untidy = [once for once in remains(tmp_path / "out") if any(once.glob("interim-*"))]
    for twice in (*remains(untidy[0]), *remains(untidy[-1])):
        write(twice, OLD, *KINDS[1])
        assert (version(twice), set(os.listdir(twice))) == (0, tidy)


@pytest.mark.parametrize(
    ("old", "new"), [(KINDS[1], KINDS[1]), (KINDS[0], KINDS[1]), (KINDS[0], KINDS[4]), (KINDS[4], KINDS[0])], ids=str
)
def test_a_failure_of_any_operation(tmp_path, old, new):
    for failing in itertools.count():
        folder, calls = tmp_path / str(failing), itertools.count()
        write(folder, OLD, *old)

        def fail(operation, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        try:
            with before_each_operation(fail):
                write(folder, NEW, *new)
            allowed = [1]
        except CheckpointError as error:
            assert "No space left" in str(error)
            left = [path.name for path in folder.glob(".*/*")]
            assert not list(folder.glob(".*")) or ("untouched" not in str(error) and left == [".journal"])
            allowed = [0] if "untouched" in str(error) else [0, 1]
        assert version(folder) in allowed
        assert set(write(folder, NEW, *new)) == set(folder.iterdir())
        if next(calls) <= failing:
            break


def test_a_hidden_stale_checkpoint_never_shows(tmp_path):
    for kind in (KINDS[1], KINDS[3], KINDS[4]):
        write(tmp_path / "stale", weights(3), *kind)
        shutil.copytree(tmp_path / "stale", tmp_path / "out", dirs_exist_ok=True)
    write(tmp_path / "out" / "model.safetensors", OLD)
    with pytest.raises(CheckpointError, match=r"two saves, model\.safetensors and model\.safetensors\.index"):
        version(tmp_path / "out")
    (tmp_path / "out" / ".zeroload-draft-00000000-killed").mkdir()  # As when a save got only so far.
    with before_each_operation(lambda operation: version(tmp_path / "out")):
        paths = write(tmp_path / "out", NEW, *KINDS[4])
    assert (version(tmp_path / "out"), set((tmp_path / "out").iterdir())) == (1, set(paths))


def test_a_first_save_is_absent_or_whole_with_its_config(tmp_path):
    folder, found = tmp_path / "a" / "b", []

    def look(operation):
        with contextlib.suppress(CheckpointNotFoundError):
            found.append(
                folder.exists() and version(folder) and json.loads((folder / "config.json").read_text())["dtype"]
            )

    with before_each_operation(look):
        write(folder, NEW, max_shard_size=1000, side_files={"config.json": b"{}"})
    assert set(found) == {False, "float32"}


def test_a_draft_that_is_not_published_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), drafted(tmp_path / "a" / "b", NEW, max_shard_size=280):
        assert len(list(tmp_path.glob("a/b/.*/model*"))) == 3
        raise KeyboardInterrupt
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(("old", "new"), [("safetensors", 1500), ("torch", 1500), ("safetensors", "5GB")])
def test_transformers_never_sees_a_mix_or_a_cast(tmp_path, old, new):
    config = transformers.GPT2Config(
        n_layer=1, n_head=1, n_embd=4, vocab_size=9, bos_token_id=0, eos_token_id=0, n_positions=99
    )
    states, configs = [], []
    for seed, dtype in enumerate([torch.bfloat16, torch.float32]):
        torch.manual_seed(seed)
        states.append(transformers.GPT2Model(config).to(dtype).state_dict())
        configs.append({"config.json": json.dumps(config.to_dict() | {"dtype": str(dtype)[6:]}).encode()})
    write(tmp_path, states[0], old, 750, configs[0])
    seen = []

    def look(operation):
        if operation in ("replace", "rmdir"):
            state = transformers.GPT2Model.from_pretrained(tmp_path).state_dict()
            seen.append([comparable(one) for one in states].index(comparable(state)))

    with before_each_operation(look):
        write(tmp_path, states[1], None, new, configs[1])
    assert (seen[0], seen[-1]) == (0, 1)
    assert json.loads((tmp_path / "config.json").read_text()) == json.loads(configs[1]["config.json"])


def test_a_second_job_overtakes_the_first_at_any_point(tmp_path):
    third = weights(3)
    for moment in itertools.count():
        folder, calls = tmp_path / str(moment), itertools.count()
        paths = write(folder, OLD, max_shard_size=280)

        def overtake(operation, calls=calls, moment=moment, folder=folder):
            if next(calls) == moment:
                write(folder, third, max_shard_size=280)

        try:
            with contextlib.ExitStack() as watching, drafted(folder, NEW, max_shard_size=280) as (one,):
                watching.enter_context(before_each_operation(overtake))
                fill(one, NEW)
        except CheckpointError as error:
            assert "another job" in str(error)
        overtaken = next(calls) > moment
        assert_same(loaded(folder), third if overtaken else NEW)
        assert set(folder.iterdir()) == set(paths)
        if not overtaken:
            break


def test_saves_of_two_files_in_one_folder_leave_each_other_alone(tmp_path):
    with drafted(tmp_path / "a.bin", NEW) as (one,):
        write(tmp_path / "b.bin", OLD)
        write(tmp_path, OLD)
        fill(one, NEW)
    assert [version(tmp_path / name) for name in sorted(os.listdir(tmp_path))] == [1, 0, 0]


def test_without_hard_links(tmp_path, monkeypatch):
    def link(*arguments):
        raise OSError(errno.EPERM, "no links here")

    write(tmp_path, OLD, max_shard_size=280)
    monkeypatch.setattr(os, "link", link)
    with before_each_operation(lambda operation: version(tmp_path)):
        write(tmp_path, NEW, max_shard_size=280)
    assert version(tmp_path) == 1


@pytest.mark.parametrize("size", [1000, 280])
def test_links_are_replaced_and_not_written_through(tmp_path, size):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    write(blobs, OLD, None, size, {"config.json": b'{"dtype": "float16"}'})
    before = {path: path.read_bytes() for path in blobs.iterdir()}
    snapshot.mkdir()
    for path in before:
        (snapshot / path.name).symlink_to(path)
    write(snapshot, NEW, None, size, {"config.json": b'{"dtype": "float32"}'})
    assert version(snapshot) == 1
    assert {path: path.read_bytes() for path in blobs.iterdir()} == before


def test_an_old_index_takes_only_its_own_weights_with_it(tmp_path):
    names = ["odd name.safetensors", "notes.txt", "unlisted.safetensors"]
    for name in names:
        (tmp_path / name).write_text("data")
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict(zip("ab", names, strict=False))})
    )
    write(tmp_path, NEW)
    assert sorted(os.listdir(tmp_path)) == ["model.safetensors", *names[1:]]


def test_destinations_that_are_in_the_way(tmp_path):
    (tmp_path / "w.bin").mkdir()
    with pytest.raises(CheckpointError, match="a folder is there"):
        write(tmp_path / "w.bin", NEW)
    (tmp_path / "config.json").write_text('{"transformers_weights": "other.safetensors"}')
    with pytest.raises(CheckpointError, match="a file is there"):
        write(tmp_path / "config.json", NEW)
    with pytest.raises(UnsupportedError, match="transformers_weights"):
        write(tmp_path, NEW)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "w.bin"]
