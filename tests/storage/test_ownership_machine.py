"""Our calls, mixed with what people do to folders. `ZEROLOAD_SEQUENCES=2000` runs it for longer.

The judge knows nothing of markers or journals. It reads the files before and after each call with the stock readers.
"""

import json
import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

import zeroload
from tests.support.folders import RESUMABLE, killed_before

NAMES = st.sampled_from(["s1", "s2", "s3", "s4", "best"])
PICK = st.integers(0, 999)
KINDS = st.fixed_dictionaries(
    {
        "layout": st.sampled_from(["resumable", "resumable", "resumable shards", "plain", "shards", "torch"]),
        "part": st.sampled_from([False, False, False, True]),
        "nan": st.sampled_from([False, False, False, True]),
    }
)
ENTRIES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
BASE = dict(zeroload.open(RESUMABLE))


class Held(NamedTuple):
    version: int
    names: frozenset
    is_finite: bool
    has_state: bool

    def stands_in_for(self, old):
        return self.names >= old.names and self.is_finite >= old.is_finite and self.has_state >= old.has_state


def held_in(folder):
    """None unless it has whole weights."""
    entry = next((folder / name for name in ENTRIES if (folder / name).exists()), None)
    try:
        if entry is None:
            return None
        if entry.suffix == ".bin":
            tensors, state = torch.load(entry), None
        else:
            shards = json.loads(entry.read_text())["weight_map"].values() if entry.suffix == ".json" else [entry.name]
            tensors = {name: t for shard in set(shards) for name, t in load_file(folder / shard).items()}
            with safe_open(folder / min(shards), "pt") as first:
                state = json.loads(first.metadata()["zeroload"]).get("training_state")
    except (OSError, ValueError, RuntimeError, SafetensorError, zipfile.BadZipFile):
        return None
    files = ("state.json", "optimizer.exp_avg.safetensors", "optimizer.exp_avg-00001.safetensors")
    has_state = bool(state) and sum((folder / state / name).exists() for name in files) == 2
    is_finite = not tensors["body.0.weight"].isnan().any()
    return Held(int(tensors["gain.count"]), frozenset(tensors) - {"head.weight"}, is_finite, has_state)


class Folders(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.run = self.root / "run"
        self.run.mkdir()
        self.version = 0
        self.mine = set()
        """The files that a person made or changed."""

    def teardown(self):
        shutil.rmtree(self.root)

    def files(self, folder=None):
        paths = (Path(top, name) for top, _, names in os.walk(folder or self.run) for name in names)
        return sorted(path for path in paths if ".zeroload-draft" not in str(path) and not path.is_symlink())

    def folders(self):
        return sorted(path for path in self.run.iterdir() if path.is_dir() and not path.name.startswith((".", "tr")))

    def claim(self, *paths):
        self.mine.update(paths)

    @initialize(kind=KINDS)
    def start(self, kind):
        self.save("s1", True, None, kind, None)

    @rule(name=NAMES, keep=st.integers(1, 2), kind=KINDS)
    def save_a_tag(self, name, keep, kind):
        self.save(name, True, keep, kind, None)

    @rule(
        name=st.just("") | NAMES,
        as_tag=st.booleans(),
        keep=st.none() | st.just(1),
        kind=KINDS,
        kill=st.none() | st.integers(0, 70),
    )
    def save(self, name, as_tag, keep, kind, kill):
        self.version += 1
        destination = self.run / name
        values = {"gain.count": torch.tensor(self.version), "body.0.weight": BASE["body.0.weight"].clone()}
        values["body.0.weight"][0, 0] = torch.nan if kind["nan"] else self.version
        options = {
            "resumable": "resumable" in kind["layout"],
            "max_shard_size": 400 if "shards" in kind["layout"] else "5GB",
            "format": "torch" if kind["layout"] == "torch" else None,
            "exclude": "frozen" if kind["part"] else None,
            **({"tag": name, "keep": keep} if as_tag and name else {}),
        }
        source = zeroload.open(RESUMABLE)
        source._catalog.tensors |= zeroload.open(values)._catalog.tensors
        before = {folder: held_in(folder) for folder in [self.run, *self.folders()]}
        files = {path: path.read_bytes() for path in self.files()}
        links = [path for path in self.run.iterdir() if path.is_symlink() and path.exists()]
        try:
            convert = lambda: zeroload.convert(source, self.run if "tag" in options else destination, **options)  # noqa: E731
            is_killed = killed_before(kill, convert)
        except zeroload.CheckpointError as error:
            assert "Nothing was changed" in str(error) or "a file is there" in str(error), error
            assert all(held_in(folder) == old for folder, old in before.items())
            assert all(path.read_bytes() == files[path] for path in self.mine if path in files)
            self.mine &= set(self.files())
            return
        after = {folder: held_in(folder) for folder in [self.run, *self.folders()]}
        assert is_killed or after[destination].version == self.version

        real = Path(os.path.realpath(destination))
        for folder, old in before.items():
            if old and after.get(folder) != old:
                if Path(os.path.realpath(folder)) == real:  # Replaced, whole and by its like.
                    assert after[folder].version == self.version and after[folder].stands_in_for(old)
                else:  # Pruned, because one that stays is as good.
                    assert options.get("keep") and not any(link.resolve() == folder.resolve() for link in links)
                    assert any(new and new.stands_in_for(old) for new in after.values())
        for path in sorted(self.mine & files.keys()):
            if not path.is_file() or path.read_bytes() != files[path]:
                # Only what a save was told to replace, which is the checkpoint in its own folder.
                assert path.name != "notes.txt" and not path.name.startswith("renamed"), path
                assert path.parent == real or path.match(f"{real}/training-*/*") or path == self.run / "latest", path
                self.mine.discard(path)
        if after.get(destination) != before.get(destination):  # What a kill left of the old one is replaced too.
            replaced = (path for path in self.mine if path.parent == real or path.match(f"{real}/training-*/*"))
            self.mine -= {path for path in replaced if not path.name.startswith(("notes", "renamed"))}

    @rule(pick=PICK, name=NAMES, how=st.sampled_from(["copy", "hard links", "rename", "link"]))
    def give_a_folder_another_name(self, pick, name, how):
        folders, new = [one for one in self.folders() if not one.is_symlink()], self.run / f"{name}0"
        if not folders or os.path.lexists(new := self.run / name if name == "best" else new):
            return
        old = folders[pick % len(folders)]
        if how == "link":
            new.symlink_to(old.name)
        elif how == "rename":
            old.rename(new)
        else:
            shutil.copytree(old, new, copy_function=shutil.copy2 if how == "copy" else os.link)
        if how != "link" and old.name != "best" and not list(new.glob(".zeroload-draft*")):
            self.claim(*self.files(new))
        self.mine &= set(self.files())

    @rule(pick=PICK, how=st.sampled_from(["edit", "cut", "rename", "add", "remove"]))
    def change_a_file(self, pick, how):
        if not (files := [path for path in self.files() if path.name != "notes.txt"]):
            return
        path = files[pick % len(files)]
        if how == "add":
            (path := path.with_name("notes.txt")).write_text("mine")
        elif how == "rename":
            path = path.rename(path.with_name(f"renamed-{path.name}"))
        elif how == "remove":
            path.unlink()
        elif path.suffix == ".safetensors" and not list(self.run.rglob(".zeroload-draft*")):
            data, old_ns = path.read_bytes(), path.stat().st_mtime_ns
            path.write_bytes(data[:-2] + b"\1" + data[-1:] if how == "edit" else data[:40])
            os.utime(path, ns=(0, old_ns + 1))  # No person is as fast as the clock's tick.
        else:
            return
        self.claim(path)
        self.mine &= set(self.files())


def test_nothing_is_lost(no_waiting_for_the_disk):
    options = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    sequences = int(os.environ.get("ZEROLOAD_SEQUENCES", "20"))
    run_state_machine_as_test(Folders, settings=settings(max_examples=sequences, stateful_step_count=14, **options))
