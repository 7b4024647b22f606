"""Weights and state that are away from the device: in `offload_states()`, or in NVMe swap files."""

import pytest
import torch
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from safetensors.torch import load_file, save_file
from torch import nn

import zeroload.hf
from tests.support import engines
from tests.support.engines import all_raise, assert_holds, assert_same, written
from tests.support.models import Net, Stack, untied, weights


def trained():
    """DeepSpeed can't offload a stage-3 model that has frozen parameters."""
    return Net().requires_grad_()


def offload(engine, *names):
    engine.offload_states(include=[OffloadStateTypeEnum[name] for name in names])


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize(
    ("setup", "method", "hpz"),
    [("2-bf16", "auto", 1), ("3-bf16", "auto", 1), ("3-bf16", "gather", 1), ("3-bf16", "auto", 2)],
)
def test_between_offload_states_and_reload_states(setup, method, hpz):
    engine = engines.engine(setup, trained, zero_optimization={"zero_hpz_partition_size": hpz})
    zeroload.load(engine, weights(seed=2))
    engines.step(engine)
    before = engines.seen(engine)
    offload(engine, "lp_params", *["hp_params", "optim_states"] * (setup[0] == "2"))
    assert_same(zeroload.state_dict(engine, rank=None, method=method), before)
    zeroload.load(engine, weights(), method=method)
    engine.reload_states()
    assert_holds(engine, weights())


def three_steps_with_a_break(make_engine, folder, around=lambda engine, call: call()):
    engine = make_engine()
    engines.step(engine, 2)
    around(engine, lambda: zeroload.save(engine, folder, resumable=True))
    engines.step(engine)
    unbroken = engines.snapshot(engine)
    engines.destroy_all()
    engine = make_engine()
    for _ in range(2):  # Before the optimizer has any state, and then over what it has.
        around(engine, lambda: zeroload.resume(engine, folder))
        engines.step(engine)
        assert_same(engines.snapshot(engine), unbroken)
    return engine


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("setup", ["2-bf16", pytest.param("3-bf16", marks=pytest.mark.slow)])
def test_resuming_while_offloaded(setup, tmp_path):
    def around(engine, call):
        offload(engine, "lp_params", "hp_params", "optim_states")
        call()
        engine.reload_states()

    optimizer = {"params": {"torch_adam": setup[0] == "2"}}  # Stage 3 offloads only FusedAdam's state.
    three_steps_with_a_break(lambda: engines.engine(setup, trained, lr=0.01, optimizer=optimizer), tmp_path, around)


def large():
    """Only partitions of 1 MiB go to the disk."""
    frozen = nn.Linear(1101, 1023).requires_grad_(False)
    return Stack(wide=nn.Linear(7, 1023), big=nn.Linear(1023, 1101), frozen=frozen, second=nn.Linear(1023, 1099))


def on_nvme(folder, pipelined=False, parameters=True):
    where = {"device": "nvme", "nvme_path": str(folder)}
    zero = {"offload_optimizer": where | {"pipeline_read": pipelined, "pipeline_write": pipelined, "buffer_count": 12}}
    if parameters:
        zero["offload_param"] = where | {"max_in_cpu": 0, "buffer_size": 1200000}
    zero |= {"reduce_bucket_size": 2000000, "sub_group_size": 500000}
    # Betas with exact powers: DeepSpeedCPUAdam multiplies them up as it goes, and calls pow() after a break.
    return {"zero_optimization": zero, "optimizer": {"params": {"torch_adam": False, "betas": (0.5, 0.75)}}}


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("method", ["direct", "exchange", "gather"])
def test_nvme(method, tmp_path, monkeypatch):
    settings, state = on_nvme(tmp_path / "swap"), weights(large)
    state |= {name: value.bfloat16().float() for name, value in state.items() if "frozen" in name}
    engine = engines.engine("3-bf16", large, **settings)
    assert engine.module.big.weight.ds_tensor.final_location == "nvme"
    assert not all(map(torch.numel, engine.optimizer.fp32_partitioned_groups_flat))
    engines.step(engine)
    source = written(tmp_path / "source.safetensors", save_file, untied(state))
    with monkeypatch.context() as patch:
        patch.delattr(type(engine.optimizer.optimizer_swapper), "swap_in_optimizer_state")
        zeroload.load(engine, source, method=method)
    assert_holds(engine, state)
    assert zeroload.verify(engine, source).ok
    zeroload.save(engine, tmp_path / "saved.safetensors", dtype=torch.float32, method=method)
    assert_same(load_file(tmp_path / "saved.safetensors"), state)
    with all_raise(zeroload.UnsupportedError, "its own source"):
        zeroload.load(engine, engine, rename={"big.": "second.", "second.": "big."}, on_mismatch="resize")


@pytest.mark.slow
@pytest.mark.ranks(2, hardware="cpu")
def test_nvme_before_initialize(tmp_path):
    settings = on_nvme(tmp_path)
    model = engines.build("3-bf16", large, **settings)
    zeroload.load(model, weights(large))
    rounded = {name: value.bfloat16() for name, value in weights(large).items()}
    assert_holds(engines.initialize(model, "3-bf16", **settings), rounded)


@pytest.mark.slow
@pytest.mark.ranks(2, hardware="cpu")
def test_from_pretrained_onto_nvme(tmp_path):
    from tests.support import transformers_models as hf

    truth = hf.tiny("llama", hidden_size=512, intermediate_size=2049, num_hidden_layers=1)
    config = engines.config("3-fp32", **on_nvme(tmp_path / "swap"))
    with hf.without_deepspeed():
        model = zeroload.hf.from_pretrained(type(truth), hf.saved(truth, tmp_path / "in"), deepspeed=config)
    assert model.model.layers[0].mlp.up_proj.weight.ds_tensor.final_location == "nvme"
    assert_same(hf.gathered(model), hf.gathered(truth))


@pytest.mark.slow
@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("pipelined", [False, True])
def test_resuming_on_nvme(pipelined, tmp_path):
    settings = on_nvme(tmp_path / "swap", pipelined, parameters=not pipelined)
    engine = three_steps_with_a_break(lambda: engines.engine("3-bf16", large, lr=0.01, **settings), tmp_path / "run")
    zeroload.load(engine, weights(large), reset_optimizer=True)
    engines.step(engine)
    after_reset = engines.snapshot(engine)
    engines.destroy_all()
    engine = engines.engine("3-bf16", large, lr=0.01, **settings)
    zeroload.load(engine, weights(large))
    engines.step(engine)
    assert_same(after_reset, engines.snapshot(engine))
