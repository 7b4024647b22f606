"""include= and exclude= mean the same in every verb."""

import pytest
import torch
from safetensors.torch import load_file

import zeroload
from tests.support.engines import assert_same
from tests.support.models import Net, weights

BODY = ["body.0.bias", "body.0.weight", "body.2.bias", "body.2.weight"]


@pytest.mark.parametrize("module", ["frozen", "frozen.", "fro*n"])
def test_a_modules_name_means_its_tensors(module, tmp_path):
    chosen, include = [*BODY, "frozen.bias", "frozen.weight"], ["body.*", module]
    model = Net()
    expected = {name: weights()[name] if name in chosen else old.clone() for name, old in model.state_dict().items()}
    zeroload.load(model, weights(), include=include)
    assert_same(model.state_dict(), expected)
    zeroload.save(model, tmp_path / "saved.safetensors", include=include)
    zeroload.convert(weights(), tmp_path / "converted.safetensors", include=include)
    for names in (*map(load_file, tmp_path.iterdir()), dict(zeroload.stream(model, include=include))):
        assert sorted(names) == chosen
    assert sorted(zeroload.state_dict(model, include=include, exclude=module)) == BODY


@pytest.mark.parametrize("option", ["include", "exclude"])
def test_a_pattern_that_matches_nothing_is_refused(option, tmp_path):
    model, patterns = Net(), {option: ["body", "fro"]}
    before = model.body[0].weight.clone(), model.frozen.weight.clone()
    for verb in (
        lambda: zeroload.load(model, weights(), **patterns),
        lambda: zeroload.verify(model, weights(), **patterns),
        lambda: zeroload.save(model, tmp_path, **patterns),
        lambda: zeroload.state_dict(model, **patterns),
        lambda: zeroload.convert(weights(), tmp_path, **patterns),
    ):
        with pytest.raises(ValueError, match="no name matches 'fro'"):
            verb()
    assert torch.equal(model.body[0].weight, before[0]) and torch.equal(model.frozen.weight, before[1])
    assert not list(tmp_path.iterdir())
