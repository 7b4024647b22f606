"""`open` gives a lazy, read-only mapping of any source at rest."""

import pytest
import torch
from safetensors.torch import save_file

from tests.formats.helpers import assert_same, saved, weights
from zeroload import CheckpointNotFoundError
from zeroload import open as open_checkpoint
from zeroload.formats import hub
from zeroload.storage.disk import DiskFile

A, B, C = torch.ones(2), torch.zeros(3), torch.arange(4)


def test_it_is_a_mapping_that_a_plain_model_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model, other = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3)
    model(torch.randn(4, 3))
    saved(tmp_path / "w.pt", {"state_dict": model.state_dict()})
    with open_checkpoint("~/w.pt") as opened:
        assert (list(opened), len(opened)) == (list(model.state_dict()), 5)
        other.load_state_dict(opened)
        assert opened.get("absent") is None
        with pytest.raises(TypeError):
            opened["weight"] = A
    assert_same(other.state_dict(), model.state_dict())


def test_only_a_lookup_reads_and_it_gives_a_copy(tmp_path, monkeypatch):
    opened = open_checkpoint(saved(tmp_path / "w.pt", {"a": A, "_extra_state": [B]}))
    opened["a"].zero_()
    opened["_extra_state"].clear()
    assert_same(opened, {"a": A, "_extra_state": [B]})
    monkeypatch.setattr(DiskFile, "read_into", None)
    assert "a" in opened
    assert opened != open_checkpoint({"a": A})
    assert "1 tensors in" in repr(opened)


def test_unreadable_names_are_listed_and_renamed_too(tmp_path):
    path = saved(tmp_path / "w.pt", {"old.a": A, "old.b": B.to_sparse(), "drop.c": C})
    opened = open_checkpoint(path, rename={"old.": "new.", "drop.": None})
    assert (list(opened), list(opened.unreadable)) == (["new.a"], ["new.b"])
    assert "new.b" in repr(opened)
    with pytest.raises(KeyError, match="sparse"):
        opened["new.b"]


def test_later_sources_win_and_earlier_ones_fill_in(tmp_path):
    save_file({"a": A, "b": B}, tmp_path / "base")
    run = saved(tmp_path / "run", {"x": {"a": C, "b": B.to_sparse(), "lost": B.to_sparse()}})
    opened = open_checkpoint([tmp_path / "base", open_checkpoint(run, key="x"), {"c": A}])
    assert_same(opened, {"a": C, "b": B, "c": A})
    assert list(opened.unreadable) == ["lost"]
    assert opened.notes == [f"{run} can't give these, so they come from an earlier source: b"]


def test_overriding_half_of_a_tie_is_noted(tmp_path):
    opened = open_checkpoint([saved(tmp_path / "base", {"embed": A, "head": A}), {"embed": A + 1}])
    assert_same(opened, {"embed": A + 1, "head": A})
    assert "only some of embed, head" in opened.notes[0]


def test_a_name_that_is_no_path_goes_to_the_hub(tmp_path, monkeypatch):
    save_file(weights(), tmp_path / "model.safetensors")
    monkeypatch.setattr(hub, "download", lambda name, revision, variant: {("me/model", "v1"): tmp_path}[name, revision])
    assert_same(open_checkpoint("me/model", revision="v1"), weights())
    with pytest.raises(CheckpointNotFoundError, match="me/model"):
        open_checkpoint(type(tmp_path)("me/model"))


def test_wrong_arguments(tmp_path):
    path = saved(tmp_path / "w.pt", weights())
    for source, options, error in [
        (torch.nn.Linear(1, 1), {}, TypeError),
        (path, {"key": 1}, TypeError),
        ([], {}, ValueError),
        (path, {"revision": "main"}, ValueError),
        (open_checkpoint(path), {"key": "a"}, ValueError),
        (tmp_path, {"tag": "../other"}, ValueError),
    ]:
        with pytest.raises(error):
            open_checkpoint(source, **options)
