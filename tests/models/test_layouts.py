"""Every layout takes and gives an ordinary checkpoint of the unsplit model."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from safetensors.torch import save_file
from torch import nn

import zeroload
from tests.support import engines, internals, models
from tests.support.engines import all_raise, assert_same, written
from tests.support.layouts import TOKENS, Case, loss_of
from tests.support.models import untied

METHODS = ["direct", "exchange", "gather"]
ON_TWO = [
    Case("moe", "2-bf16"),
    Case("pipeline", "0-fp32"),
    Case("autotp", "0-fp32"),
]
ON_FOUR = [
    Case("hpz", "3-bf16", frozen=("2",)),
    Case("subgroups", "3-bf16"),
    Case("sequence", "3-bf16"),
    Case("pipeline", "1-bf16"),
    Case("autotp", "2-bf16"),
    Case("autotp", "3-bf16"),
    Case("autoep", "3-bf16"),
    Case("subgroups", "2-fp32"),
    Case("sequence", "1-bf16"),
    Case("moe", "0-fp32"),
    Case("moe", "1-fp16", ways=4),
    Case("moe", "2-bf16"),
    Case("pipeline", "0-bf16", ways=4),
    Case("autotp", "1-fp16", ways=4),
    Case("autotp", "3-fp32", ways=4),
    Case("autoep", "0-fp32", tied=False),
    Case("autoep", "2-bf16", ways=4),
]


def exact(case, weights):
    """What a save in fp32 gives: only tensors that train have a master."""
    plain, dtype = case.plain(), engines.dtype_of(case.setup)
    frozen = {name for name, one in plain.named_parameters(remove_duplicate=False) if not one.requires_grad}
    return {name: value.to(dtype).float() if name in frozen else value for name, value in weights.items()}


def round_trip(case, folder, method="auto"):
    weights, engine = case.weights(), case.engine()
    case.step(engine)
    source = written(folder / "source.pt", torch.save, weights)
    assert not zeroload.verify(engine, source).ok
    zeroload.load(engine, source, method=method)
    case.assert_computes(engine, weights)
    assert zeroload.verify(engine, source).ok
    zeroload.save(engine, folder / "saved.pt", dtype=torch.float32, method=method)
    assert_same(torch.load(folder / "saved.pt"), exact(case, weights))
    return engine, weights


def every_verb(case, folder):
    engine, weights = round_trip(case, folder)
    run = case.save_checkpoint(engine, folder)
    written(folder / "converted.pt", lambda path: zeroload.convert(run, path, dtype=torch.float32))
    assert_same(torch.load(folder / "converted.pt"), exact(case, weights))

    # From one rank's memory, and out again to every rank's.
    other = {name: -value for name, value in weights.items()}
    zeroload.load(engine, other if dist.get_rank() == 1 else None)
    case.assert_computes(engine, other)
    assert_same(zeroload.state_dict(engine, dtype=torch.float32, rank=None), exact(case, other))
    plain = case.plain()
    zeroload.load(plain, engine)
    dtype = engines.dtype_of(case.setup)
    assert_same(plain.state_dict(), {name: value.to(dtype).float() for name, value in other.items()})
    assert_same(dict(zeroload.stream(engine, dtype=torch.float32, bucket_size=300)), exact(case, other))

    # A second model. Halfway between a value and its opposite is zero.
    average = zeroload.Average(engine, 0.5)
    zeroload.load(engine, weights)
    zeroload.blend(engine, exact(case, other), 0.5)
    assert not any(value.any() for value in zeroload.state_dict(engine, dtype=torch.float32).values())
    average.update()
    halves = {name: value / 2 for name, value in exact(case, other).items()}
    with average.applied():
        case.assert_computes(engine, halves, steps=False)
        if case.layout == "pipeline":
            with all_raise(zeroload.ZeroloadError, "inside Average"):
                case.step(engine)
    assert not any(value.any() for value in zeroload.state_dict(engine).values())
    zeroload.load(engine, average)
    case.assert_computes(engine, halves)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", ON_TWO, ids=str)
def test_on_two_ranks(case, tmp_path):
    every_verb(case, tmp_path)


@pytest.mark.slow
@pytest.mark.ranks(4, hardware="stand-ins")
@pytest.mark.parametrize("case", ON_FOUR, ids=str)
def test_on_four_ranks(case, tmp_path):
    every_verb(case, tmp_path)


@pytest.mark.ranks(4, hardware="cpu")
@pytest.mark.parametrize("case", [Case("autotp", "0-bf16"), Case("subgroups", "3-bf16")], ids=str)
def test_between_models_that_are_split_alike_nothing_is_sent(case):
    policy, reference = case.engine(), case.engine()
    zeroload.load(policy, case.weights())
    parameters = [name for name, _ in case.plain().named_parameters()]
    assert zeroload.load(reference, policy, include=parameters).method == "direct"
    assert zeroload.blend(reference, policy, 0.5, include=parameters).method == "direct"
    assert zeroload.verify(reference, case.weights(), include=parameters)


@pytest.mark.ranks(2, hardware="cpu")
def test_autotps_columns_are_read_once_and_traded_a_block_at_a_time(tmp_path, monkeypatch):
    internals.shrink(monkeypatch, batch_bytes=24)
    case = Case("autotp", "2-fp32", tied=False)
    engine, weights = round_trip(case, tmp_path)
    split = [name for name in weights if name.endswith(("up.weight", "fused.weight", "down.weight", "out.weight"))]
    report = zeroload.load(engine, tmp_path / "source.pt", include=split)
    assert sum(engines.from_all_ranks(report.bytes_read)) == sum(weights[name].nbytes for name in split)
    assert (report.method, "columns" in report.reason) == ("exchange", True)


@pytest.mark.ranks(2, hardware="cpu")
def test_a_stage_reads_only_its_own_layers(tmp_path):
    case = Case("pipeline", "1-fp32")
    engine, weights = case.engine(), case.weights()
    report = zeroload.load(engine, written(tmp_path / "source.safetensors", save_file, untied(weights)))
    own = ("0.", "1.", "2.") if dist.get_rank() == 0 else ("3.", "4.")
    compared_tie = 2 * weights["0.weight"].nbytes
    assert 0 <= report.bytes_read - sum(v.nbytes for name, v in weights.items() if name.startswith(own)) <= compared_tie
    case.assert_computes(engine, weights)
    with all_raise(zeroload.MismatchError, r"Missing from the source \(1\): 3.up.bias"):
        zeroload.load(engine, {name: value for name, value in weights.items() if name != "3.up.bias"})


@pytest.mark.ranks(2, hardware="cpu")
def test_a_tied_module_that_a_function_reuses(tmp_path):
    def project(embedding, x):
        return x @ embedding.weight.T

    tied = TiedLayerSpec("embed", nn.Embedding, 7, 5), TiedLayerSpec("embed", nn.Embedding, 7, 5, forward_fn=project)
    model = PipelineModule([tied[0], nn.BatchNorm1d(5), nn.Linear(5, 5), tied[1]], 2, partition_method="uniform")
    plain = nn.Sequential(nn.Embedding(7, 5), nn.BatchNorm1d(5), nn.Linear(5, 5))
    weights = models.weights(lambda: plain)
    zeroload.load(model, weights)
    assert torch.equal(model.tied_modules["embed"].weight.cpu(), weights["0.weight"])
    zeroload.save(model, tmp_path / "saved.pt")
    saved = torch.load(tmp_path / "saved.pt")
    assert_same(saved, weights)
    assert list(saved) == list(weights)


@pytest.mark.ranks(2, hardware="cpu")
def test_autotps_sliced_embeddings_fused_columns_and_a_grown_vocabulary(tmp_path):
    specs = [
        {"patterns": [r"0\.weight$"], "partition_type": "row"},
        {"patterns": [r"1\.weight$"], "partition_type": "row", "shape": [5, [4, 2, 6]], "partition_dim": 1},
        {"patterns": [r"2\.weight$"], "partition_type": "column"},
    ]

    def make(rows=9):
        return nn.Sequential(nn.Embedding(rows, 7), nn.Linear(12, 5), nn.Linear(5, rows))

    def split(state):
        model = make()
        model.load_state_dict(state)
        config = {"autotp_size": 2, "partition_config": {"use_default_specs": False, "layer_specs": specs}}
        return engines.initialize(model, "0-fp32", optimizer=None, tensor_parallel=config)

    old, fewer = models.weights(make), models.weights(lambda: make(6), seed=2)
    expected = {name: torch.cat([value, old[name][len(value) :]]) for name, value in fewer.items()}
    engine = split(old)
    assert [list(layer.weight.shape) for layer in engine.module][1] == [5, 6]
    zeroload.load(engine, fewer, on_mismatch="resize")
    assert_same(engine.module.state_dict(), split(expected).module.state_dict())
    assert_same(zeroload.state_dict(engine, rank=None), expected)
    engine.save_checkpoint(tmp_path)
    assert_same(dict(zeroload.open(tmp_path)), expected)


class ScaledLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(6))

    def forward(self, output, _):
        return loss_of(output * self.scale)


@pytest.mark.ranks(2, hardware="cpu")
def test_a_loss_that_only_the_last_stage_trains(tmp_path):
    def make():
        model = PipelineModule(
            [nn.Embedding(7, 5), nn.Linear(5, 6)], 2, loss_fn=ScaledLoss(), partition_method="uniform"
        )
        return engines.initialize(model, "1-fp32", 0.1, {"model_parameters": "one group"})

    engine = make()
    engine.train_batch(iter([(TOKENS, TOKENS)]))
    trained = engines.from_all_ranks(engine.module.loss_fn.scale.detach().cpu())[-1]
    assert not torch.equal(trained, torch.ones(6))
    zeroload.save(engine, tmp_path / "ours", resumable=True)
    engine.save_checkpoint(tmp_path / "theirs")
    for run in (tmp_path / "ours", tmp_path / "theirs"):
        zeroload.resume(engine := make(), run)
        assert torch.equal(engines.from_all_ranks(engine.module.loss_fn.scale.detach().cpu())[-1], trained)


@pytest.mark.ranks(2, hardware="cpu")
def test_autotp_on_a_model_that_was_built_partitioned(tmp_path):
    case = Case("autotp", "3-fp32", built_whole=False)
    engine, _ = round_trip(case, tmp_path)
    run = case.save_checkpoint(engine, tmp_path)
    with all_raise(zeroload.UnsupportedError, "built under zero.Init"):
        zeroload.resume(engine, run)


@pytest.mark.ranks(2, hardware="cpu")
def test_two_autotp_tensors_for_one_tie_are_compared():
    engine, plain = Case("autotp", "0-fp32").engine(), Case("autotp", "0-fp32").plain()
    plain[3].up.weight = plain[1].up.weight
    with all_raise(zeroload.MismatchError, "one tensor in the model but differ"):
        zeroload.load(plain, engine)
    values = torch.arange(plain[1].up.weight.numel()).view_as(plain[1].up.weight).float()
    zeroload.load(engine, dict.fromkeys(["1.up.weight", "3.up.weight"], values), strict=False)
    zeroload.load(plain, engine)
    assert torch.equal(plain[3].up.weight, values)


@pytest.mark.ranks(2, hardware="cpu")
def test_verify_sees_one_wrong_element_in_one_autotp_shard():
    case = Case("autotp", "0-fp32")
    engine = case.engine()
    zeroload.load(engine, case.weights())
    if dist.get_rank() == 1:
        engine.module[3].down.weight.data[-1, -1] += 1
        engine.module[2].bias.data[0] += 1
    assert zeroload.verify(engine, case.weights()).different == ["2.bias", "3.down.weight"]


@pytest.mark.ranks(4, hardware="cpu")
def test_hpz_before_initialize_and_for_a_part_of_the_model():
    case, hpz = Case("hpz", "3-fp32"), {"zero_optimization": {"zero_hpz_partition_size": 2}}
    model, weights = engines.build(case.setup, case.plain, **hpz), case.weights()
    zeroload.load(model, case.weights(2) | {name: value for name, value in weights.items() if name[0] != "3"})
    zeroload.load(model[3], weights, rename=lambda name: name[2:] if name[0] == "3" else None)
    case.assert_computes(engines.initialize(model, case.setup, **hpz), weights)


@pytest.mark.slow
@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("setup", ["2-bf16", "3-bf16"])
def test_a_llama_under_its_own_tensor_parallel_plan(setup, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 24, "intermediate_size": 15, "num_attention_heads": 6, "num_key_value_heads": 3}
    config = LlamaConfig(vocab_size=11, num_hidden_layers=2, tie_word_embeddings=False, **sizes)
    torch.manual_seed(1)
    plain = LlamaForCausalLM(config)
    written(tmp_path / "in", plain.save_pretrained)
    engine = engines.initialize(LlamaForCausalLM(copy.deepcopy(config)), setup, tensor_parallel={"autotp_size": 2})
    assert "Allreduce" in type(engine.module.model.layers[0].mlp.down_proj).__name__
    zeroload.load(engine, tmp_path / "in")
    tokens = TOKENS.to(engine.device)
    engine.backward(engine(tokens).logits.float().square().mean())
    engine.step()
    torch.testing.assert_close(engine(tokens).logits.float().cpu(), plain(TOKENS).logits, rtol=0, atol=0.01)
    zeroload.save(engine, tmp_path / "out", dtype=torch.float32)
    assert_same(LlamaForCausalLM.from_pretrained(tmp_path / "out").state_dict(), plain.state_dict())


def drawn(seed):
    draw = random.Random(seed)
    stages = {"ordinary": "0123", "hpz": "3", "subgroups": "0123", "sequence": "0123", "moe": "012"}
    stages |= {"pipeline": "01", "autotp": "0123", "autoep": "0123"}
    layout = list(stages)[seed % len(stages)]
    frozen = (
        () if layout == "autoep" else tuple(draw.sample(["1.up", "1.norm", "3.down", "3.fused"], draw.randrange(3)))
    )
    setup = f"{draw.choice(stages[layout])}-{draw.choice(['fp32', 'bf16', 'fp16'])}"
    ways = draw.choice([2, 4]) if layout in ("moe", "pipeline", "autotp", "autoep") else 2
    if setup[0] == "3":
        setup += draw.choice(["", "-subgroups", "-offload"] if layout != "autoep" else [""])
    sizes = {"vocabulary": draw.randint(7, 13), "width": draw.randint(3, 9), "hidden": draw.randint(4, 11)}
    return Case(layout, setup, ways, tied=draw.random() < 0.5, frozen=frozen, **sizes), draw.choice(METHODS)


@pytest.mark.ranks(4, hardware="cpu")
@pytest.mark.parametrize(
    "seed",
    [0, 6, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 40))],
    ids=lambda seed: f"{seed}-{drawn(seed)[0]}",
)
def test_any_model_in_any_layout_is_plain_pytorchs(seed, tmp_path):
    case, method = drawn(seed)
    round_trip(case, tmp_path, method)
