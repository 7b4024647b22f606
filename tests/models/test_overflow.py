import pytest
import torch
from torch import nn

import zeroload


def test_a_value_out_of_range_is_refused_after_a_hook_has_computed_with_the_parameter():
    model = nn.Linear(2, 1, bias=False).half()
    before = model.weight.detach().clone()
    model.register_load_state_dict_pre_hook(lambda module, *_: module.weight.sum())
    with pytest.raises(zeroload.MismatchError, match=r"weight are too large for torch.float16"):
        zeroload.load(model, {"weight": torch.tensor([[1.0, 1e5]])})
    assert torch.equal(model.weight, before)
