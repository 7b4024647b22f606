"""Bad input gets the same clear error on every rank, and the model stays as it was."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import zeroload
from tests.support import engines
from tests.support.engines import all_raise, assert_holds, assert_same, on_first_rank, seen, snapshot, written
from tests.support.folders import save_shards
from tests.support.models import Net, untied, weights


@contextlib.contextmanager
def refused(engine, kind, match):
    before = snapshot(engine)
    with all_raise(kind, match) as caught:
        yield caught
    assert_same(snapshot(engine), before)
    assert "[0]" not in str(caught.value)


@pytest.mark.ranks(2)
def test_damaged_files(tmp_path):
    engine = engines.engine("3-bf16")
    with on_first_rank() as first:
        if first:
            torch.save(weights(), tmp_path / "cut.bin")
            save_file(untied(weights()), tmp_path / "cut.safetensors")
            for path in list(tmp_path.iterdir()):
                path.write_bytes(path.read_bytes()[:-40])
            (tmp_path / "empty.bin").touch()
            (tmp_path / "lfs.bin").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n")
            (tmp_path / "page.safetensors").write_text("<!DOCTYPE html><html><body>Sign in</body></html>")
            save_shards(weights(), tmp_path / "shards")
            (tmp_path / "shards" / "part1.safetensors").unlink()
    causes = {"cut.bin": "cut short|truncated", "cut.safetensors": "cut short|truncated", "empty.bin": "is empty"}
    causes |= {"lfs.bin": "LFS", "page.safetensors": "web page", "shards": "part1.safetensors"}
    for name, cause in causes.items():
        with refused(engine, zeroload.CheckpointError, cause) as caught:
            zeroload.load(engine, tmp_path / name)
        assert name in str(caught.value)
        assert not isinstance(caught.value, zeroload.CheckpointNotFoundError)
    for absent in (tmp_path / "absent", str(tmp_path / "absent.bin")):
        with refused(engine, FileNotFoundError, "absent") as caught:
            zeroload.load(engine, absent)
        assert isinstance(caught.value, zeroload.CheckpointNotFoundError)
    zeroload.load(engine, weights())
    assert_holds(engine, weights())


@pytest.mark.ranks(2)
def test_hollow_sources(tmp_path):
    engine = engines.engine("3-bf16")
    path = written(tmp_path / "w.bin", torch.save, weights() | {"embed.weight": torch.empty(0)})
    for options in ({}, {"strict": False, "on_mismatch": "skip"}):
        with refused(engine, zeroload.CheckpointError, r"w\.bin is hollow.*without their data.*embed\.weight"):
            zeroload.load(engine, path, **options)
    with refused(engine, zeroload.CheckpointError, "hollow"):
        zeroload.load(engine, engines.engine("3-bf16").module.state_dict())


@pytest.mark.ranks(2)
def test_every_problem_is_listed_with_true_shapes():
    engine, state = engines.engine("3-bf16"), weights()
    state |= {
        "body.0.weight": torch.ones(7, 5),
        "body.2.weight": torch.ones(7, 5, dtype=torch.int8),
        "new": torch.ones(2),
    }
    del state["frozen.weight"]
    with refused(engine, zeroload.MismatchError, "unchanged") as caught:
        zeroload.load(engine, state)
    for words in (
        "body.0.weight is [7, 5] in the source and [5, 7]",
        "body.2.weight is int8",
        "frozen.weight [7, 7]",
        "new [2]",
    ):
        assert words in str(caught.value)
    report = caught.value.report
    assert (*report, report.mismatched_keys) == (["frozen.weight"], ["new"], ["body.0.weight", "body.2.weight"])
    with refused(engine, zeroload.MismatchError, "body.0.weight"):
        zeroload.load(engine, state, strict=False)

    before = seen(engine) | engines.masters(engine)
    missing, unexpected = zeroload.load(engine, state, strict=False, on_mismatch={"body.*": "skip"})
    assert (missing, unexpected) == (["frozen.weight"], ["new"])
    assert_holds(engine, state | {name: before[name] for name in ("body.0.weight", "body.2.weight", "frozen.weight")})


@pytest.mark.ranks(2)
def test_the_error_gives_the_rename_that_fits():
    engine = engines.engine("3-bf16")
    state = {name.replace("body.", "encoder.layers."): value for name, value in weights().items()}
    with refused(engine, zeroload.MismatchError, r"Try rename=\{'encoder\.layers\.': 'body\.'\}"):
        zeroload.load(engine, state)
    zeroload.load(engine, state, rename={"encoder.layers.": "body."})
    assert_holds(engine, weights())


@pytest.mark.ranks(3)
@pytest.mark.parametrize("on_one_rank", [False, True])
def test_tied_names_must_hold_the_same_values(on_one_rank):
    def load(state, **options):
        return zeroload.load(engine, None if on_one_rank and dist.get_rank() else state, **options)

    engine, state = engines.engine("3-bf16"), untied(weights())
    load(state | {"embed.weight": state["embed.weight"].bfloat16()})
    assert_holds(engine, state)
    state["head.weight"][-1, -1] += 1e-6
    with refused(engine, zeroload.MismatchError, "embed.weight and head.weight are one tensor"):
        load(state)
    load(state, exclude="embed.*")
    assert_holds(engine, state | {"embed.weight": state["head.weight"]})


@pytest.mark.ranks(3)
@pytest.mark.parametrize("method", ["direct", "gather"])
@pytest.mark.parametrize("vocabulary", [10, 13])
@pytest.mark.parametrize("setup", ["2-bf16", "3-bf16"])
def test_resize_copies_the_rows_that_both_have(setup, vocabulary, method):
    engine, state = engines.engine(setup), weights(lambda: Net(vocabulary), seed=2)
    zeroload.load(engine, weights())
    report = zeroload.load(engine, state, on_mismatch="resize", method=method)
    assert report.mismatched_keys == ["embed.weight", "head.weight"]
    rows = torch.cat([state["embed.weight"][:11], weights()["embed.weight"][vocabulary:]])
    assert_holds(engine, state | {"embed.weight": rows, "head.weight": rows})
    with refused(engine, zeroload.MismatchError, r"body\.0\.weight is \[5, 8\]"):
        zeroload.load(engine, weights() | {"body.0.weight": torch.ones(5, 8)}, on_mismatch="resize")


def test_casts_other_than_between_floats_must_keep_every_value():
    model = nn.Module()
    model.register_buffer("mask", torch.zeros(2, dtype=torch.uint8))
    zeroload.load(model, {"mask": torch.tensor([1.0, 200.0])})
    for wrong in (torch.tensor([0.5, 1.0]), torch.tensor([300, 1]), torch.tensor([-1, 1], dtype=torch.int8)):
        with pytest.raises(zeroload.MismatchError, match="can't hold"):
            zeroload.load(model, {"mask": wrong})
    assert model.mask.tolist() == [1, 200]


def test_loading_nothing_at_all_is_never_silent():
    with pytest.raises(zeroload.MismatchError, match="No name in the mapping"):
        zeroload.load(Net(), {"other": torch.ones(1)}, strict=False)
    with pytest.raises(ValueError, match="leave out every name"):
        zeroload.load(Net(), weights(), include="bodi.*")


@pytest.mark.parametrize(
    ("kind", "source", "options"),
    [
        (TypeError, 3, {}),
        (ValueError, None, {}),
        (ValueError, [], {}),
        (ValueError, {}, {"on_mismatch": "ignore"}),
        (ValueError, {}, {"timeout": 0}),
        (TypeError, {}, {"rename": "module."}),
        (TypeError, {}, {"include": 3}),
        (TypeError, {}, {"engine": Net()}),
    ],
)
def test_wrong_arguments(kind, source, options):
    with pytest.raises(kind, match=next(iter(options), "source")):
        zeroload.load(Net(), source, **options)
