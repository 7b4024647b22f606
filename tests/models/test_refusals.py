"""Layouts that zeroload doesn't understand are refused by name, by every verb, on real engines."""

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.module_inject.layers import LinearLayer
from deepspeed.moe.layer import MoE
from deepspeed.pipe import PipelineModule
from torch import nn

import zeroload
from tests.support import engines
from tests.support.engines import all_raise, assert_holds, assert_same
from tests.support.layouts import Case, DataGroups
from tests.support.models import Net, Stack, weights


def experts_before_initialize():
    return Stack(moe=MoE(7, nn.Linear(7, 7), 2, ep_size=2, use_rts=False))


def one_expert():
    return Case("moe", "0-fp32").engine().module[2].deepspeed_moe.experts.deepspeed_experts[0]


def one_layer_of_a_pipeline():
    return PipelineModule([nn.Linear(4, 4), nn.Linear(4, 4)], num_stages=2).forward_funcs[0]


def hooks_on_one_stage():
    return PipelineModule([nn.Linear(4, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))], num_stages=2)


def megatron():
    model = Net()
    model.frozen.weight.tensor_model_parallel = True
    return model


def a_model_parallel_unit():
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    return engines.engine("0-fp32", arguments={"mpu": DataGroups(alone, dist.group.WORLD)})


def megatrons_stages():
    mpu = DataGroups([dist.new_group([rank]) for rank in range(2)][dist.get_rank()], dist.group.WORLD)
    mpu.get_tensor_model_parallel_world_size, mpu.get_pipeline_model_parallel_world_size = lambda: 1, lambda: 2
    return engines.engine("0-fp32", arguments={"mpu": mpu})


def a_module_beside_the_layers():
    model = PipelineModule([nn.Linear(4, 4), nn.Linear(4, 4)], num_stages=2)
    model.head = nn.Linear(4, 4)
    return model


def a_split_without_a_record():
    """As AutoTP leaves its layers before 0.20."""
    model = Net()
    model.frozen = LinearLayer(model.frozen, dist.group.WORLD, skip_partition=True)
    for parameter in model.frozen.parameters():
        vars(parameter).pop("ds_autotp_universal_checkpoint_meta", None)
    return model


def quantized():
    model = engines.build("3-bf16")
    model.frozen.weight.ds_tensor.ds_quant_scale = torch.ones(1)  # The real thing needs a GPU and its compiler.
    return model


def meta():
    return Net().to("meta")


def lazy():
    return nn.LazyLinear(3)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (experts_before_initialize, "after deepspeed.initialize"),
        (one_expert, "experts without"),
        (one_layer_of_a_pipeline, "without their PipelineModule"),
        (megatron, "other than AutoTP"),
        (a_model_parallel_unit, "other than AutoTP"),
        (megatrons_stages, "other than PipelineModule"),
        (a_module_beside_the_layers, "not among its layers"),
        (a_split_without_a_record, "from 0.20 on"),
        (quantized, "quantized"),
        (meta, "meta device"),
        (lazy, "lazy module"),
    ],
)
def test_refused(make, words, tmp_path):
    model = make()
    for verb in (
        lambda: zeroload.load(model, weights(), strict=False),
        lambda: zeroload.save(model, tmp_path / "out"),
        lambda: zeroload.state_dict(model),
        lambda: zeroload.load(Net(), model),
    ):
        with all_raise(zeroload.UnsupportedError, words):
            verb()
    assert not list(tmp_path.iterdir())


@pytest.mark.ranks(2, hardware="cpu")
def test_a_parameter_that_left_the_optimizers_buffer_is_refused():
    engine = engines.engine("2-bf16")
    weight = engine.module.body[0].weight
    view, weight.data = weight.data, weight.data.clone()
    with all_raise(zeroload.UnsupportedError, "moved or cast"):
        zeroload.load(engine, weights())
    weight.data = view
    zeroload.load(engine, weights())
    assert_holds(engine, weights())


@pytest.mark.ranks(2, hardware="cpu")
def test_a_destroyed_engines_model_is_a_plain_model_again():
    for setup in ("0-bf16", "2-bf16"):
        engine = engines.engine(setup)
        engine.destroy()
        zeroload.load(engine.module.body, weights(), rename={"body.": ""}, strict=False)
        assert torch.equal(engine.module.body[0].weight.cpu(), weights()["body.0.weight"].bfloat16())


@pytest.mark.ranks(2, hardware="cpu")
def test_hooks_that_only_one_stage_could_run_are_refused():
    with all_raise(zeroload.UnsupportedError, "pipeline.*hooks"):
        zeroload.load(hooks_on_one_stage(), {"0.bias": torch.ones(4)}, strict=False)


@pytest.mark.ranks(2, hardware="cpu")
def test_a_split_model_needs_all_of_its_ranks():
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    for model in (Case("pipeline", "0-fp32").engine(), engines.build("3-bf16")):
        with all_raise(zeroload.UnsupportedError, "Leave group= out"):
            zeroload.state_dict(model, group=alone)


@pytest.mark.ranks(2)
def test_an_unknown_optimizer_only_gives_what_forward_sees(tmp_path):
    engine = engines.engine("3-bf16")
    engine.optimizer.__class__ = type("Background", (type(engine.optimizer),), {})
    before = engines.seen(engine)
    for verb in (
        lambda: zeroload.load(engine, weights()),
        lambda: zeroload.save(engine, tmp_path / "out", dtype=torch.float32),
        lambda: zeroload.save(engine, tmp_path / "out", resumable=True),
        lambda: zeroload.resume(engine, tmp_path),
    ):
        with all_raise(zeroload.UnsupportedError, "Background"):
            verb()
    assert not list(tmp_path.iterdir())
    dist.barrier()
    assert zeroload.save(engine, tmp_path / "out.pt").method == "gather"
    assert_same(torch.load(tmp_path / "out.pt"), before)


def renamed(optimizer, monkeypatch):
    monkeypatch.delattr(optimizer, "grad_position")


def reordered(optimizer, monkeypatch):
    monkeypatch.setattr(deepspeed, "__version__", "0.99.0")
    sizes = [len(master) for master in optimizer.fp32_partitioned_groups_flat]
    backwards = {key: [at, sizes[at] - start - n, n] for key, (at, start, n) in optimizer.grad_position.items()}
    monkeypatch.setattr(optimizer, "grad_position", backwards)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("change", [renamed, reordered])
def test_a_release_whose_internals_have_moved_is_noticed_first(change, monkeypatch):
    engine = engines.engine("3-bf16")
    before = engines.snapshot(engine)
    with monkeypatch.context() as patch:
        change(engine.optimizer, patch)
        with all_raise(zeroload.UnsupportedError, f"DeepSpeed {deepspeed.__version__} doesn't keep"):
            zeroload.load(engine, weights())
    assert_same(engines.snapshot(engine), before)
    monkeypatch.setattr(deepspeed, "__version__", "0.99.0")
    zeroload.load(engine, weights())
    assert_holds(engine, weights())
