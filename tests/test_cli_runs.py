"""`inspect`, `diff` and `prune` on a run's tags."""

import json
import os
import re
import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import zeroload
from tests.support import damage, engines, training
from tests.support.folders import catalog_of, tags_in
from tests.test_cli import command  # noqa: F401

pytestmark = pytest.mark.cpu_only


def train(folder):
    engine = training.start("3-bf16")
    for _ in range(4):
        engines.step(engine)
        zeroload.save(engine, folder, resumable=True, tag=f"step{engine.global_steps}")


@pytest.fixture(scope="module")
def original(on_ranks, tmp_path_factory):
    on_ranks(2, train, folder=(folder := tmp_path_factory.mktemp("run")))
    return folder


@pytest.fixture
def shell(original, command):  # noqa: F811
    shutil.copytree(original, "run")
    return command


def edit(path, change):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    state = {name: value.clone() for name, value in load_file(path).items()}
    change(state)
    save_file(state, path, metadata)


def test_inspect_lists_the_tags(shell):
    damage.flip(damage.state_file("run/step3"))
    shutil.rmtree(damage.state_file("run/step2").parent)
    for path in Path("run/step1").rglob("*"):
        os.utime(path, (time.time() - 3 * 3600 - 5,) * 2)
    code, out, _ = shell("inspect run")
    assert code == 0
    assert re.search(r"^step1 +1 +[\d.]+ \w+ +3 h +whole +yes$", out, re.MULTILINE)
    tags = json.loads(shell("inspect run --check --json")[1])["tags"]
    assert [(one["tag"], one["status"], one["resumable"]) for one in tags] == [
        ("step4", "whole", True),
        ("step3", "damaged", False),
        ("step2", "whole", False),
        ("step1", "whole", True),
    ]
    assert tags[0]["bytes"] == sum(map(len, catalog_of(Path("run/step4")).values()))


@pytest.mark.parametrize("role", ["masters", "optimizer.exp_avg", "random"])
def test_check_reads_the_training_state(shell, role):
    damage.flip(path := damage.state_file("run/step4", role))
    code, out, _ = shell("inspect run --check")
    assert (code, f"{path.name} is damaged" in out.splitlines()[-1]) == (1, True)


def test_check_finds_nan_in_a_moment(shell):
    edit(damage.state_file("run/step4"), lambda state: state["body.0.bias"].fill_(torch.nan))
    code, out, _ = shell("inspect run --check")
    assert (code, out.splitlines()[-1]) == (1, "damaged: 1 tensors hold NaN or inf: body.0.bias (exp_avg)")


def test_diff_compares_the_training_state(shell):
    shutil.copytree("run/step4", "copy")
    assert shell("diff run copy")[0] == 0
    edit(damage.state_file("copy"), lambda state: state["body.0.bias"].add_(0.5))
    code, out, _ = shell("diff run copy")
    assert (code, out.splitlines()[0]) == (1, "body.0.bias (exp_avg): differs by up to 0.5")
    assert shell("diff run copy --weights-only")[0] == 0
    assert "global_steps: 4 against 3" in shell("diff run run --tag-b step3")[1]
    damage.flip(damage.state_file("run/step4"))
    assert shell("diff run run")[0] == 2


def test_prune(shell):
    before = catalog_of(Path("run"))
    code, out, _ = shell("prune run --keep 2 --dry-run")
    assert (code, "step2: would remove it" in out, catalog_of(Path("run"))) == (0, True, before)
    os.symlink("step1", "run/best")
    assert shell("prune run --keep 2")[0] == 0
    assert catalog_of(Path("run")) == {name: data for name, data in before.items() if not name.startswith("step2")}


@pytest.mark.parametrize("harm", [damage.flip, Path.unlink])
def test_prune_does_not_count_a_damaged_tag(shell, harm):
    harm(damage.state_file("run/step4"))
    assert "step4: stays, since it is damaged" in shell("prune run --keep 1")[1]
    assert tags_in(Path("run")) == {"step3", "step4"}


def test_prune_can_keep_the_weights(shell, original):
    assert shell("prune run --weights-only")[0] == 0
    assert [path.parent.name for path in Path("run").glob("*/training-state-*")] == ["step4"]
    engines.assert_same(load_file("run/step1/model.safetensors"), load_file(original / "step1/model.safetensors"))
    assert shell("inspect run --tag step1 --check")[0] == 0
    assert shell("prune run --keep 1")[0] == 0
    assert tags_in(Path("run")) == {"step4"}


@pytest.mark.parametrize("line", ["prune run", "prune run --keep 0", "prune run/step1 --keep 1", "prune no --keep 1"])
def test_a_mistake_removes_nothing(shell, line, original):
    assert shell(line)[0] == 2
    assert catalog_of(Path("run")) == catalog_of(original)
