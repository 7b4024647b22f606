"""A load that would leave wrong values in the model is an error."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from deepspeed.compile import backend
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.initialization import no_init_weights

import zeroload
from tests.support import engines, transformers_models
from tests.support.engines import all_raise, assert_holds, assert_same, snapshot, written
from tests.support.models import Net, untied, weights
from zeroload import MismatchError, UnsupportedError

FP8 = torch.float8_e4m3fn


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", ["2-fp16", "3-fp16"])
def test_values_too_large_for_fp16_leave_the_model_untouched(setup, tmp_path):
    engine, state = engines.engine(setup), weights()
    before = snapshot(engine)
    state["body.0.weight"][0, 0] = float("inf")
    state["body.2.weight"][-1, -1] = -65520
    live = engines.build("3-fp32")
    zeroload.load(live, state)
    file = written(tmp_path / "w.safetensors", save_file, untied(state))
    for source in (file, state, state if dist.get_rank() else None, live):
        with all_raise(MismatchError, r"unchanged.*\n.*\(1\):\n *body.2.weight has finite values that are too large"):
            zeroload.load(engine, source, strict=False, on_mismatch="skip")
    assert_same(snapshot(engine), before)
    state["body.2.weight"][-1, -1] = -65519
    zeroload.load(engine, state)
    assert engines.seen(engine)["body.2.weight"][-1, -1] == -65504


@pytest.mark.ranks(2)
def test_fp32_is_read_once_for_bf16_and_an_overflow_is_still_an_error(tmp_path):
    engine, state = engines.engine("3-bf16"), weights()
    del state["head.weight"]
    report = zeroload.load(engine, written(tmp_path / "w.safetensors", save_file, state), exclude="gain.*")
    stored = sum(value.nbytes for name, value in state.items() if not name.startswith("gain."))
    assert sum(engines.from_all_ranks(report.bytes_read)) == stored
    state["body.2.weight"][-1, -1] = torch.finfo(torch.float32).max
    with all_raise(MismatchError, r"now inf, in: body.2.weight\. The model has been changed"):
        zeroload.load(engine, state)


@pytest.mark.parametrize(("dtype", "value"), [(torch.bfloat16, torch.finfo().min), (FP8, 500.0)])
def test_a_buffer_that_would_overflow(dtype, value):
    model = nn.Module()
    model.register_buffer("mask", torch.zeros(3, dtype=dtype))
    with pytest.raises(MismatchError, match="mask has finite values that are too large"):
        zeroload.load(model, {"mask": torch.tensor([1, 2, value])})
    assert not model.mask.float().any()


@pytest.mark.ranks(2, hardware="cpu")
def test_from_pretrained_refuses_an_overflow_and_experts_without_their_scales(tmp_path):
    model = transformers_models.tiny("qwen3_moe")
    folder = transformers_models.saved(model, tmp_path)
    state = untied(load_file(folder / "model.safetensors"))
    written(folder / "model.safetensors", save_file, state | {"model.norm.weight": torch.full((24,), 1e5)})
    with all_raise(MismatchError, "model.norm.weight has finite values"):
        transformers_models.partitioned(type(model), folder, "3-fp16")

    for name in [name for name in state if ".experts." in name]:
        state |= {name: (state[name] * 448).to(FP8), f"{name}_scale_inv": torch.full((1, 1), 1 / 448)}
    written(folder / "model.safetensors", save_file, state)
    with all_raise(UnsupportedError, r"scale tensors beside them.*experts\.0\."):
        transformers_models.partitioned(type(model), folder)
    with all_raise(UnsupportedError, r"scale tensors beside them.*experts\.0\."):
        zeroload.load(model, folder, strict=False)


@pytest.mark.parametrize("scale", ["weight_scale_inv", "scale_weight", "weight.absmax", "weight_quantizer._scale"])
def test_no_option_parts_quantized_weights_from_their_scales(scale):
    weight, scales = {"0.weight": torch.ones(2, 3).to(FP8)}, {f"0.{scale}": torch.ones(1)}
    model = nn.Sequential(nn.Linear(3, 2, bias=False))
    for source, options in (
        (weight | scales, {"rename": lambda name: name if name in weight else None}),
        (weight | scales, {"include": "0.weight"}),
        ([weight, scales], {"strict": False}),
    ):
        with pytest.raises(UnsupportedError, match="scale tensors beside them"):
            zeroload.load(model, source, **options)
    zeroload.load(model, weight)  # With no scales, float8 is a type like any other.
    assert model[0].weight.eq(1).all()
    with pytest.raises(UnsupportedError, match=f"no place for their scales: 0.{scale}"):
        zeroload.load(model.to(FP8), weight | scales, strict=False)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_transformers_model_from_the_meta_device(kind, tmp_path):
    true = transformers_models.tiny(kind)
    folder = transformers_models.saved(true, tmp_path)
    with torch.device("meta"):
        model = type(true)(true.config)
    with all_raise(UnsupportedError, "on the meta device") as caught:
        zeroload.load(model, folder)
    assert "to_empty" not in str(caught.value)
    for buffer in model.to_empty(device="cpu").buffers():
        buffer.fill_(3)  # Memory that was in use before can hold anything.
    with all_raise(UnsupportedError, r"rotary_emb\.inv_freq|embeddings\.position_ids"):
        zeroload.load(model, folder)
    for name, buffer in model.named_buffers():
        buffer.copy_(true.get_buffer(name))
    model.tie_weights()
    zeroload.load(model.eval(), folder)
    assert torch.equal(model(transformers_models.TOKENS).logits, true(transformers_models.TOKENS).logits)


def test_buffers_that_were_changed_on_purpose_stay():
    true = transformers_models.tiny("llama")
    with no_init_weights():
        uninitialized = type(true)(true.config)
    zeroload.load(uninitialized, true)
    for model in (uninitialized, copy.deepcopy(true)):
        model.model.rotary_emb.inv_freq /= 4
        zeroload.load(model, true)
        assert torch.equal(model.model.rotary_emb.inv_freq * 4, true.model.rotary_emb.inv_freq)


def test_a_table_that_was_computed_in_bf16_is_no_garbage():
    config = transformers.GPTJConfig(vocab_size=11, n_embd=16, n_head=2, n_layer=1, rotary_dim=8)
    with no_init_weights():
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    assert zeroload.load(model, transformers.GPTJModel(config)).tensors
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("garbage", [0, float("nan"), 1e-41])
def test_any_other_model_from_the_meta_device(garbage):
    def make():
        model = Net(tied=False)
        model.register_buffer("table", torch.arange(5.0), persistent=False)
        return model

    with torch.device("meta"):
        model = make()
    model.to_empty(device="cpu")
    for tensor in (*model.parameters(), model.table):
        tensor.data.fill_(garbage)  # Through `data` it leaves no trace, as if the memory had held this before.
    with pytest.raises(UnsupportedError, match="no checkpoint has them: table"):
        zeroload.load(model, weights(make))
    model.table = torch.arange(5.0)
    zeroload.load(model, weights(make))

    copied = copy.deepcopy(make())
    copied.table = torch.zeros(5)
    with pytest.warns(UserWarning, match="never written.*table"):
        zeroload.load(copied, weights(make))


@pytest.mark.parametrize("garbage", [0, float("nan"), 1e-41])
def test_resetting_the_parameters_does_not_hide_an_unwritten_buffer(garbage):
    model = nn.Linear(8, 8, device="meta")
    model.register_buffer("table", torch.arange(5.0, device="meta"), persistent=False)
    model.to_empty(device="cpu").reset_parameters()
    model.table.data.fill_(garbage)
    meant = copy.deepcopy(model)
    meant.table.copy_(meant.table.clone())
    with pytest.warns(UserWarning, match="no checkpoint has them: table"):
        assert zeroload.load(model, nn.Linear(8, 8)).notes
    assert not zeroload.load(meant, nn.Linear(8, 8)).notes


@pytest.mark.ranks(2, hardware="cpu")
def test_a_deep_copy_of_a_partitioned_model_has_no_weights_to_save(tmp_path):
    hollow = copy.deepcopy(engines.build("3-bf16"))
    with all_raise(UnsupportedError, "copy of a ZeRO-3 model.*embed.weight"):
        zeroload.save(hollow, tmp_path / "w.safetensors")
    assert not list(tmp_path.iterdir())


def test_a_lenient_load_of_nothing():
    model = Net()
    with pytest.raises(MismatchError, match=r"No name in the mapping.*Try rename=\{'old\.': ''\}"):
        zeroload.load(model, {f"old.{name}": value for name, value in weights().items()}, strict=False)
    with pytest.raises(MismatchError, match="No name in the mapping"):
        zeroload.load(model, {"embed.weight": torch.ones(11, 7)}, include="body.*", strict=False)
    assert zeroload.load(model, {}, strict=False).missing_keys


@pytest.mark.ranks(2, hardware="cpu")
def test_an_engine_that_has_run_under_deepcompile(monkeypatch):
    """DeepCompile needs CUDA, so this sets what `engine.compile()` and then a forward pass leave."""
    engine = engines.engine("3-bf16")
    with monkeypatch.context() as patch:
        patch.setitem(vars(engine), "launch_compile_passes", backend.launch_compile_passes)
        patch.setattr(engine, "_deepcompile_active", True)
        zeroload.load(engine, weights(seed=1))
        patch.setitem(backend.profiling_results, 0, None)
        with all_raise(UnsupportedError, "DeepCompile"):
            zeroload.load(engine.module, weights(seed=2))
    assert_holds(engine, weights(seed=1))


def test_a_value_out_of_range_is_refused_after_a_hook_has_computed_with_the_parameter():
    model = nn.Linear(2, 1, bias=False).half()
    before = model.weight.detach().clone()
    model.register_load_state_dict_pre_hook(lambda module, *_: module.weight.sum())
    with pytest.raises(MismatchError, match=r"weight are too large for torch.float16"):
        zeroload.load(model, {"weight": torch.tensor([[1.0, 1e5]])})
    assert torch.equal(model.weight, before)
