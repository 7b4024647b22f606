import pytest

from zeroload.core.names import Selection, new_names, resolve_prefixes, suggest_rename


def test_the_longest_prefix_applies_and_none_drops():
    rename = {"a.": "x.", "a.b.": "y.", "c.": None}
    assert new_names(["a.w", "a.b.w", "c.w", "d.a.w"], rename) == {"a.w": "x.w", "a.b.w": "y.w", "d.a.w": "d.a.w"}


def test_two_names_never_become_one():
    with pytest.raises(ValueError, match=r"'a\.w' and 'b\.w'"):
        new_names(["a.w", "b.w"], {"a.": "b."})


def test_patterns_match_whole_names_and_exclude_wins():
    selection = Selection(["body.*", "head.weight"], "*.bias")
    assert selection.of(["body.0.weight", "body.0.bias", "head.weight", "x.head.weight"]) == [
        "body.0.weight",
        "head.weight",
    ]


@pytest.mark.parametrize(
    ("names", "model", "resolved"),
    [
        (["module.w"], ["w"], {"module.w": "w"}),
        (["w"], ["module.w"], {"w": "module.w"}),
        (["_forward_module.module.a._orig_mod.w"], ["a.w"], {"_forward_module.module.a._orig_mod.w": "a.w"}),
        (["h.w", "head.w"], ["base.h.w", "head.w"], {"h.w": "base.h.w"}),
        (["base.h.w"], ["h.w"], {"base.h.w": "h.w"}),
        (["module.w"], ["module.w", "w"], {}),
        (["module.w", "w"], ["w"], {}),
        (["module.w", "_orig_mod.w"], ["w"], {}),
        (["a.module.w"], ["a.w"], {}),
    ],
)
def test_prefixes_are_resolved_only_where_that_is_unambiguous(names, model, resolved):
    found = resolve_prefixes(names, model, "base.")
    assert {old: new for old, new in found.items() if old != new} == resolved


def test_the_suggested_rename_is_the_one_that_fits_most():
    model = {f"encoder.{n}.{end}": [n] for n in range(300) for end in ("weight", "bias")}
    source = {name.replace("encoder.", "net.enc."): shape for name, shape in model.items()}
    assert suggest_rename(source, model) == {"net.enc.": "encoder."}
    assert suggest_rename({"a.weight": [1]}, {"b.weight": [2]}) is None
