"""Real checkpoints of many DeepSpeed releases, each against the truth that was taken from its live engine."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

import zeroload
from tests.formats.helpers import SHARED, assert_same, needs_shared, read
from zeroload import CheckpointError, convert
from zeroload.formats.deepspeed import states
from zeroload.formats.deepspeed.checkpoint import ZeroCheckpoint
from zeroload.storage.fs import Files
from zeroload.transfer.memory import as_tensor

pytestmark = needs_shared("corpus")
CORPUS = SHARED / "corpus"
ABOUT = {path.parent.name: json.loads(path.read_text()) for path in sorted(CORPUS.glob("*/about.json"))}
SPLIT = [case for case, about in ABOUT.items() if about["layout"] not in ("plain", "universal")]


def truth(case, file="expected", suffix=""):
    """What the files can give, under the names of the unsplit model; and the names that they list and can't give."""
    about, lost = ABOUT[case], set(ABOUT[case]["not_recoverable"])
    state = load_file(CORPUS / case / f"{file}.safetensors")
    state = {name.removesuffix(suffix): value for name, value in state.items() if name.endswith(suffix)}
    if about["layout"] == "autoep":
        block = "model.layers.0.mlp."
        w1, w2, w3, router = (
            state.pop(block + n) for n in ("experts.w1", "experts.w2", "experts.w3", "router.gate.weight")
        )
        fused = {"experts.gate_up_proj": torch.cat([w1, w3], 1), "experts.down_proj": w2, "gate.weight": router}
        state |= {block + name: value for name, value in fused.items()}
    if about["layout"] == "pipeline":  # Layer 4 uses it too, through its own forward_fn.
        state["0.weight"] = state.pop("tied_modules.embed.weight")
    return {name: value for name, value in state.items() if name not in lost}, set() if case in SPLIT else lost


@pytest.mark.parametrize("case", ABOUT)
def test_weights(case):
    about, (expected, lost) = ABOUT[case], truth(case)
    with zeroload.open(CORPUS / case / "checkpoint") as opened:
        assert_same(opened, expected)
        is_nameless = "exclude-frozen" in case  # Those files don't hold even the names.
        assert set(opened.unreadable) == (set() if is_nameless else lost)
        assert bool(opened._catalog.incomplete) == is_nameless
        facts = opened._catalog.facts
    assert (facts.stage, facts.ranks, facts.step) == (
        about["stage"],
        about["world_size"],
        about["global_steps"],
    )
    assert facts.release == ("not recorded" if about["release"].startswith("0.3.") else about["release"])


@pytest.mark.parametrize("case", [case for case in ABOUT if ABOUT[case]["moments_recoverable"]])
def test_moments(case):
    tag = max(path for path in (CORPUS / case / "checkpoint").iterdir() if path.is_dir())
    for key in ("exp_avg", "exp_avg_sq"):
        if case in SPLIT:
            found = read(tag).training().moments[key]
        else:
            (shard,) = ZeroCheckpoint(Files(), states.classify(tag, set(os.listdir(tag)))).shards
            found = shard.with_ties(shard.masters.moments(key))
        expected, _ = truth(case, "expected_optimizer", f".{key}")
        assert_same({name: as_tensor(moment) for name, moment in found.items()}, expected)


@pytest.mark.parametrize("case", SPLIT)
def test_a_split_model_is_never_read_in_part(case, tmp_path):
    run = shutil.copytree(CORPUS / case / "checkpoint", tmp_path / "run", copy_function=shutil.copyfile)
    for path in sorted(run.glob("*/*.pt")):
        path.parent.chmod(0o755)
        path.rename(tmp_path / "aside")
        try:
            opened = zeroload.open(run)
        except CheckpointError:
            pass
        else:
            assert path.name.startswith(("expp_rank", "zero_pp_rank")) and "pp_rank_0_mp_rank_00_model" not in path.name
            assert_same(opened, truth(case)[0])
        (tmp_path / "aside").rename(path)
    first = min(run.glob("*/[mz]*rank_00_model_states.pt"))
    with pytest.raises(CheckpointError):
        convert(shutil.copy(first, tmp_path), tmp_path / "out")


@pytest.mark.parametrize("case", [case for case in ABOUT if case.endswith(("stage2-fp16-w3", "stage1-fp16-w2"))])
def test_swapped_rank_files_are_noticed_in_every_release(case, tmp_path):
    run = shutil.copytree(CORPUS / case / "checkpoint", tmp_path / "run", copy_function=shutil.copyfile)
    first, second, *_ = sorted(run.glob("*/*optim_states.pt"))
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)
    with pytest.raises(CheckpointError, match=second.name):
        zeroload.open(run)
