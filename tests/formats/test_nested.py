"""Which dict is taken from a tree, what its leaves are called, and what counts as plain data."""

import collections
import enum
import io

import pytest
import torch

from tests.formats.helpers import assert_same, comparable, read, saved, values
from zeroload import CheckpointError
from zeroload.formats import nested, plain
from zeroload.transfer.memory import as_stored, as_tensor

A, B = torch.ones(2), torch.zeros(3)
LOOP = []
LOOP.append(LOOP)


class Color(enum.IntEnum):
    RED = 1


@pytest.fixture(params=["memory", "file"])
def describe(request, tmp_path):
    if request.param == "memory":
        return lambda tree, key=None: nested.catalog_of("the mapping", tree, key, as_stored)
    return lambda tree, key=None: read(saved(tmp_path / "w", tree), key=key)


@pytest.mark.parametrize(
    ("tree", "key", "expected"),
    [
        (A, None, {"tensor": A}),
        ({}, None, {}),
        ({"a": A, "epoch": 3, "config": {"size": [1]}}, None, {"a": A}),
        *[({name: {"a": A}, "optimizer": {0: B}}, None, {"a": A}) for name in nested.USUAL_KEYS],
        ({"model": {"size": 3}, "state_dict": {"a": A}}, None, {"a": A}),
        ({"model": A, "b": B}, None, {"model": A, "b": B}),
        ({"model": {"a": A}, "module": {"a": B}}, None, {"model.a": A, "module.a": B}),
        ({"x": {"y": {0: A}}, "z": [1, B]}, None, {"x.y.0": A, "z.1": B}),
        ({"model": {"a": A}, "ema": {"a": B}}, "ema", {"a": B}),
        ({"x": {"ema": {"a": B}}}, "x.ema", {"a": B}),
        ({"x.ema": {"a": A}, "x": {"ema": {"a": B}}}, "x.ema", {"a": A}),
        ({"a": A, "loop": LOOP}, None, {"a": A}),
    ],
)
def test_names(describe, tree, key, expected):
    assert_same(values(describe(tree, key)), expected)


def test_a_note_says_what_was_passed_over(describe):
    (note,) = describe({"model": {"a": A}, "ema": {"a": B}, "epoch": 1}).notes
    assert "'ema'" in note
    assert "epoch" not in note


def test_a_wrong_key_lists_the_right_ones(describe):
    with pytest.raises(CheckpointError, match=r"no key 'emma'.*'model', 'ema'"):
        describe({"model": {"a": A}, "ema": {"a": B}}, "emma")


def test_two_values_with_one_name(describe):
    with pytest.raises(CheckpointError, match=r"two values named 'a\.b'"):
        describe({"a.b": A, "a": {"b": B}})


def test_extra_state(describe):
    state = {
        "_extra_state": None,
        "a._extra_state": {"n": 1, (1, "k"): [2.5, b"", b"\xff", {3}, (A,)]},
        "b._extra_state": B,
    }
    catalog = describe(state | {"c._extra_state": {"buffer": io.BytesIO()}})
    assert_same(values(catalog), state)
    assert list(catalog.tensors) == ["b._extra_state"]
    assert "BytesIO" in catalog.unreadable["c._extra_state"]


def test_freezing_copies():
    value = collections.OrderedDict(size=torch.Size([2]), items=[torch.ones(2)])
    frozen = plain.freeze(value, as_stored)
    value["items"][0].zero_()
    value["items"].append(1)
    assert comparable(plain.thaw(frozen, as_tensor)) == comparable({"size": (2,), "items": [torch.ones(2)]})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Color.RED, "Color"),
        ([collections.Counter()], "Counter"),
        ({(A,): 1}, "has a key that"),
        ({1 << 70}, "has a key that"),
        (LOOP, "contains itself"),
        (1 << 3000, "integer"),
        (torch.eye(2).to_sparse(), "sparse"),
        ([torch.ones(1).expand(1 << 30)], "over the limit"),
    ],
    ids=range(8),
)
def test_what_is_not_plain(value, message):
    with pytest.raises(plain.NotPlain, match=message):
        plain.freeze(value, as_stored)
