"""Training state at rest: DeepSpeed's from every release, and the first version of ours."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import zeroload
from tests.formats import test_corpus
from tests.support import engines, training
from tests.support.engines import assert_same
from zeroload.cli import main
from zeroload.formats.detect import read_run
from zeroload.transfer.memory import as_tensor

CORPUS = Path(__file__).parents[3] / "shared" / "corpus"
CASES = sorted(path.parent for path in CORPUS.glob("*/about.json"))
# Written by zeroload 0.1.0 and never to be rewritten: `training.start("3-bf16")` after two steps on two ranks.
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "resumable-1"


@pytest.mark.skipif(not CASES, reason="needs the corpus of checkpoints from old releases")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_corpus_gives_its_moments_or_refuses(case, tmp_path):
    about = json.loads((case / "about.json").read_text())
    truth = case / "expected_optimizer.safetensors"
    if truth.exists() and not about["moments_recoverable"]:
        with pytest.raises(zeroload.UnsupportedError):
            read_run(case / "checkpoint")
        return
    catalog, state = read_run(case / "checkpoint")
    assert state.record.global_steps == about["global_steps"]
    if not truth.exists():
        assert "exp_avg" not in state.moments
        return
    expected = {
        f"{name}.{key}": moment
        for key in ("exp_avg", "exp_avg_sq")
        for name, moment in test_corpus.truth(case.name, truth.stem, f".{key}")[0].items()
    }
    zeroload.convert(case / "checkpoint", tmp_path, resumable=True, include="*", exclude=list(catalog.unreadable))
    for found in (state, read_run(tmp_path)[1]):
        moments = {f"{name}.{key}": as_tensor(t) for key, named in found.moments.items() for name, t in named.items()}
        assert_same(moments, expected)
        assert found.record.optimizer == "Adam"
        assert all(cohort.scalars["step"] >= about["global_steps"] for cohort in found.record.cohorts)
    catalog.close()


@pytest.mark.ranks(2, hardware="cpu")
def test_version_1_resumes():
    engine = training.start("3-bf16", seed=1)
    report = zeroload.resume(engine, VERSION_1)
    assert (report.global_steps, report.changed, report.fresh_keys) == (2, {}, [])
    assert [state["rank"] for state in report.client_states] == [0, 1]
    truth = load_file(VERSION_1.with_suffix(".expected.safetensors"))
    assert torch.equal(torch.rand(3), truth.pop("next random numbers"))
    assert_same(engines.snapshot(engine) | training.moments(engine), truth)
    engines.step(engine)


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"version": 3}, zeroload.UnsupportedError, "version 3.*Upgrade"),
        ({"global_steps": "2"}, zeroload.CheckpointError, "state.json"),
        ({"cohorts": [{"names": 3}]}, zeroload.CheckpointError, "state.json"),
        ({"files": {"masters": ["../../other.safetensors"]}}, zeroload.CheckpointError, "state.json"),
    ],
)
def test_a_newer_or_damaged_record_is_refused(change, kind, words, tmp_path):
    (record,) = shutil.copytree(VERSION_1, tmp_path / "copy").glob("*/state.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(kind, match=words):
        zeroload.open(tmp_path / "copy")


def test_inspect_finds_damaged_moments(tmp_path, capsys):
    (moments,) = shutil.copytree(VERSION_1, tmp_path / "copy").glob("*/optimizer.exp_avg.safetensors")
    assert main(["convert", str(tmp_path / "copy"), str(tmp_path / "again"), "--resumable"]) == 0
    assert read_run(tmp_path / "again")[1].moments.keys() == {"exp_avg", "exp_avg_sq"}
    moments.write_bytes(moments.read_bytes()[:-1])
    assert main(["inspect", str(tmp_path / "copy")]) == 1
    assert f"{moments.name} is truncated" in capsys.readouterr().out


def test_without_its_state_a_resumable_save_is_still_its_weights(tmp_path):
    shutil.copy(VERSION_1 / "model.safetensors", tmp_path)
    with zeroload.open(tmp_path) as opened:
        assert opened["embed.weight"].dtype == torch.bfloat16
        assert "can't be resumed" in opened.notes[0]
