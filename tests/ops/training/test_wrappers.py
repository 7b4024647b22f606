"""No wrapper leaves a trace in any name."""

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper

import zeroload
from tests.support import engines
from tests.support.engines import assert_same, step
from tests.support.models import Net, weights
from tests.support.training import save, start

WRAPPERS = {
    "checkpoint": checkpoint_wrapper,
    "offload": offload_wrapper,
    "compile": lambda module: torch.compile(module, backend="eager"),
    "parallel": nn.DataParallel,
}


def wrapped(kind, model):
    model.body[2] = WRAPPERS[kind](model.body[2])
    model.body, model.gain = WRAPPERS[kind](model.body), WRAPPERS[kind](model.gain)
    return model


def values(engine):
    return dict(enumerate(engines.masters(engine).values()))


@pytest.mark.parametrize("kind", WRAPPERS)
@pytest.mark.parametrize("hooked", [False, True])
def test_a_wrapped_model_has_the_plain_ones_names(kind, hooked):
    model, state = wrapped(kind, Net()), weights()
    if hooked:
        model.register_state_dict_post_hook(lambda *_: None)
        model.register_load_state_dict_post_hook(lambda *_: None)
    zeroload.load(model, state)
    assert_same(zeroload.state_dict(model), state)
    other = wrapped(kind, Net())
    zeroload.load(other, model.state_dict())
    assert_same(other.state_dict(), model.state_dict())
    assert isinstance(model.gain, type(WRAPPERS[kind](nn.Identity())))


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize(("setup", "writer"), [("3-bf16", "zeroload"), ("2-bf16", "zeroload")])
def test_a_run_goes_on_with_the_wrapper_on_either_side(setup, writer, tmp_path):
    unbroken = start(setup)
    step(unbroken, 4)
    for at, kind in enumerate(["checkpoint", None, "checkpoint", "checkpoint"]):
        model = wrapped(kind, engines.build(setup)) if kind else engines.build(setup)
        zeroload.load(model, weights(seed=at))
        engine = engines.initialize(model, setup, lr=0.01, scheduler=unbroken.config["scheduler"])
        report = zeroload.resume(engine, tmp_path, missing_ok=True)
        assert not (report and report.fresh_keys)
        step(engine)
        save(engine, tmp_path, writer, tag=str(at))
    assert_same(values(engine), values(unbroken))
    assert not any(b"_wrapped" in path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file())


class WithValueHead(nn.Module):
    """Its state dict is the inner model's and a head, and nothing undoes that on the way back."""

    batch = staticmethod(Net.batch)

    def __init__(self):
        super().__init__()
        self.pretrained_model, self.v_head = Net(), nn.Linear(1, 1)

    def forward(self, tokens):
        return self.v_head(self.pretrained_model(tokens).to(self.v_head.weight.dtype)[None]).float().sum()

    def state_dict(self, *args, **kwargs):
        head = {f"v_head.{name}": value for name, value in self.v_head.state_dict().items()}
        return self.pretrained_model.state_dict(*args, **kwargs) | head


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize(
    ("setup", "writer"), [("3-bf16", "zeroload"), ("2-bf16", "deepspeed"), ("3-bf16", "deepspeed")]
)
def test_a_wrapper_whose_state_dict_drops_a_prefix_resumes(setup, writer, tmp_path):
    old, new = start(setup, WithValueHead), start(setup, WithValueHead, seed=1)
    step(old, 2)
    save(old, tmp_path, writer)
    assert zeroload.resume(new, tmp_path).fresh_keys == []
    for engine in (old, new):
        step(engine, 2)
    assert_same(engines.snapshot(new), engines.snapshot(old))


@pytest.mark.parametrize("kind", ["checkpoint", "compile"])
def test_an_adapter_inside_wrappers_has_pefts_own_names(kind, tmp_path):
    def adapted(seed):
        torch.manual_seed(seed)
        config = peft.LoraConfig(target_modules=["body.0"], modules_to_save=["body.2"], init_lora_weights=False)
        return peft.get_peft_model(Net(), config)

    old, new = adapted(0), adapted(1)
    expected = peft.get_peft_model_state_dict(old) | dict(old.named_buffers())
    for model in (old, new):
        model.base_model.model.body = WRAPPERS[kind](model.base_model.model.body)
    zeroload.save(old, tmp_path)
    assert_same(load_file(tmp_path / "adapter_model.safetensors"), expected)
    zeroload.load(new, tmp_path)
    assert_same(*(zeroload.state_dict(model, include="*.default.*") for model in (new, old)))
