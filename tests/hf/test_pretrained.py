import warnings
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, initialization
from transformers.integrations import deepspeed as integration

import zeroload.hf
from tests.support import engines, internals
from tests.support import transformers_models as hf
from tests.support.hosts import spread
from zeroload.hf import masters


def rewritten(folder, change):
    path = folder / "model.safetensors"
    return engines.written(path, lambda path: save_file(change(load_file(path)), path, {"format": "pt"})).parent


@pytest.mark.ranks(3, hardware="cpu")
@pytest.mark.parametrize("kind", ["gpt2", "bert", "t5", "qwen3_moe"])
def test_loads_as_transformers_does_and_comes_back_out(kind, tmp_path):
    model = hf.tiny(kind)
    hf.assert_round_trip(type(model), hf.saved(model, tmp_path / "in"), tmp_path)


@pytest.mark.ranks(3)
def test_experts_spread_over_shards_load_and_train(tmp_path, monkeypatch):
    internals.shrink(monkeypatch, blank_elements=1)
    source = hf.saved(hf.tiny("mixtral"), tmp_path / "in", max_shard_size="10KB")
    model, truth = hf.assert_round_trip(
        AutoModelForCausalLM, source, tmp_path, "3-fp32", experts_implementation="eager"
    )
    engine = engines.initialize(model, "3-fp32")
    hf.step(engine)
    assert torch.equal(hf.logits(engine), hf.logits(truth))


@pytest.mark.ranks(2, hardware="cpu")
def test_a_rank_reads_only_its_slices_and_nothing_is_sent(tmp_path, monkeypatch):
    source, read = hf.saved(hf.tiny("mixtral"), tmp_path), []
    internals.before_reading(monkeypatch, read.append)
    sent = dist.group.WORLD._get_sequence_number_for_group()
    hf.partitioned(AutoModelForCausalLM, source)
    assert dist.group.WORLD._get_sequence_number_for_group() == sent
    total = sum(value.nbytes for value in hf.files_of(source).values())
    assert 0.49 * total < sum(read) < 0.55 * total


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("cls", [AutoModel, AutoModelForSequenceClassification])
def test_another_head_and_legacy_names(cls, tmp_path):
    def old_names(state):
        return {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): state[name] for name in state
        }

    source = rewritten(hf.saved(hf.tiny("bert"), tmp_path), old_names)
    torch.manual_seed(0)
    truth, expected = hf.plain(cls, source, output_loading_info=True)
    torch.manual_seed(dist.get_rank())
    model, info = hf.partitioned(cls, source, "3-fp32", output_loading_info=True)
    assert info == expected and info["missing_keys"] and info["unexpected_keys"]
    engines.assert_same(hf.gathered(model), hf.gathered(truth))


@pytest.mark.ranks(2, hardware="cpu")
def test_mismatched_sizes(tmp_path, monkeypatch):
    internals.shrink(monkeypatch, blank_elements=1)
    source = hf.saved(hf.tiny("tied"), tmp_path)
    with engines.all_raise(RuntimeError, "ignore_mismatched_sizes"):
        hf.partitioned(AutoModelForCausalLM, source, vocab_size=41)
    options = {"vocab_size": 41, "ignore_mismatched_sizes": True, "output_loading_info": True}
    torch.manual_seed(0)
    truth, expected = hf.plain(AutoModelForCausalLM, source, **options)
    torch.manual_seed(0)
    model, info = hf.partitioned(AutoModelForCausalLM, source, "3-fp32", **options)
    assert info == expected and info["mismatched_keys"] == {("model.embed_tokens.weight", (37, 24), (41, 24))}
    engines.assert_same(hf.gathered(model), hf.gathered(truth))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("head", ["alone", "equal", "different"])
def test_a_tied_head_in_the_file(head, tmp_path):
    def with_head(state):
        state["lm_head.weight"] = state["model.embed_tokens.weight"].clone()
        state["lm_head.weight"][-1, -1] += head == "different"
        return {name: value for name, value in state.items() if head != "alone" or "embed" not in name}

    source = rewritten(hf.saved(hf.tiny("tied"), tmp_path / "in"), with_head)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, _ = hf.assert_round_trip(AutoModelForCausalLM, source, tmp_path)
    assert bool(hf.ties(model)) == (head != "different") == (not any("stay apart" in str(w.message) for w in caught))


class WithTable(transformers.PreTrainedModel):
    config_class = transformers.PretrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = nn.Linear(3, 5)
        self.own = nn.Parameter(torch.empty(1 << 18).fill_(3))
        self.register_buffer("table", self.positions(), persistent=False)
        self.post_init()

    @staticmethod
    def positions():
        return torch.tensor(numpy.arange(301, dtype=numpy.float32) / 7)

    def _init_weights(self, module):
        if module is self:
            initialization.copy_(self.table, self.positions())


@pytest.mark.ranks(2, hardware="cpu")
def test_what_no_checkpoint_stores_is_as_the_constructor_made_it(tmp_path):
    source = hf.saved(hf.randomized(WithTable(transformers.PretrainedConfig())), tmp_path)
    rewritten(source, lambda state: {name: value for name, value in state.items() if name != "own"})
    model = hf.partitioned(WithTable, source)
    assert (hf.gathered(model)["own"] == 3).all()
    assert model.layer.weight.dtype == model.config.dtype == torch.bfloat16
    engines.assert_same({"table": model.table}, {"table": hf.plain(WithTable, source).table})
    assert model.table.dtype == torch.float32


@pytest.mark.ranks(2, hardware="cpu")
def test_arguments_of_the_original(tmp_path):
    truth = hf.tiny("llama")
    state = {name.replace("mlp", "ffn"): value for name, value in truth.state_dict().items()}
    engines.written(tmp_path / "sub" / "pytorch_model.x.bin", torch.save, state)
    engines.written(tmp_path / "sub" / "config.json", truth.config.to_json_file)
    options = {"config": truth.config, "key_mapping": {"ffn": "mlp"}}
    model = hf.partitioned(type(truth), tmp_path, "3-fp32", subfolder="sub", variant="x", **options)
    engines.assert_same(hf.gathered(model), hf.gathered(truth))
    model = hf.partitioned(type(truth), None, "3-fp32", state_dict=state, **options)
    engines.assert_same(hf.gathered(model), hf.gathered(truth))

    zeroload.save(model, tmp_path / "out")
    engines.assert_same(hf.files_of(tmp_path / "out"), state)
    assert zeroload.verify(model, tmp_path / "out")


@pytest.mark.ranks(2, hardware="cpu")
def test_which_config_counts(tmp_path):
    source = hf.saved(hf.tiny("llama"), tmp_path)
    embedding = hf.files_of(source)["model.embed_tokens.weight"]
    with hf.without_deepspeed():
        with pytest.raises(ValueError, match="every rank would get the whole model"):
            zeroload.hf.from_pretrained(AutoModel, source)
        with pytest.raises(ValueError, match=r'bf16\.enabled at "auto"'):
            zeroload.hf.from_pretrained(AutoModel, source, deepspeed=engines.config(bf16={"enabled": "auto"}))
        assert integration.deepspeed_config() is None

        model = zeroload.hf.from_pretrained(AutoModel, source, deepspeed=engines.config())
        model.resize_token_embeddings(41, mean_resizing=False)
        assert torch.equal(hf.gathered(model)["embed_tokens.weight"][:37], embedding.bfloat16())

        active = integration.HfDeepSpeedConfig(engines.config("3-fp32"))
        whole = zeroload.hf.from_pretrained(AutoModel, source, deepspeed=engines.config("2-bf16"))
        assert whole.norm.weight.shape == (24,) and integration.deepspeed_config() is active.config
        assert zeroload.hf.from_pretrained(AutoModel, source).norm.weight.ds_tensor.dtype == torch.float32


@pytest.mark.ranks(2, hardware="cpu")
def test_a_hollow_file_is_refused(tmp_path):
    def hollow(state):
        return {name: torch.empty(0) if "experts.3" in name else value for name, value in state.items()}

    source = rewritten(hf.saved(hf.tiny("mixtral"), tmp_path), hollow)
    with engines.all_raise(zeroload.CheckpointError, "is hollow"):
        hf.partitioned(AutoModelForCausalLM, source)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("refused", [False, True])
def test_hpz_takes_our_path_and_a_layout_that_we_refuse_takes_transformers_own(refused, tmp_path, monkeypatch):
    truth = hf.tiny("llama")
    source = hf.saved(truth, tmp_path)
    config = engines.config("3-fp32", zero_optimization={"zero_hpz_partition_size": 2})
    if refused:
        internals.refuse_embeddings(monkeypatch)
    with hf.without_deepspeed(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = zeroload.hf.from_pretrained(AutoModelForCausalLM, source, deepspeed=config)
    assert any("library's own code" in str(warning.message) for warning in caught) == refused
    engines.assert_same(hf.gathered(model), hf.gathered(truth))


@pytest.mark.ranks(2, hardware="cpu")
def test_a_quantizer_takes_transformers_own_path(tmp_path):
    from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
    from transformers.utils.quantization_config import QuantizationConfigMixin

    @register_quantization_config("unchanged")
    class Config(QuantizationConfigMixin):
        def __init__(self):
            self.quant_method = "unchanged"

    @register_quantizer("unchanged")
    class Unchanged(HfQuantizer):
        is_trainable = True

        def is_serializable(self):
            return True

    truth = hf.tiny("llama")
    model = hf.partitioned(AutoModelForCausalLM, hf.saved(truth, tmp_path), quantization_config=Config())
    engines.assert_same(model.state_dict(), truth.state_dict())


@pytest.mark.slow
@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize(
    ("cls", "name"),
    [
        ("AutoModelForCausalLM", "openai-community/gpt2"),
        ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("AutoModelForSeq2SeqLM", "google-t5/t5-small"),
        ("AutoModelForMaskedLM", "google-bert/bert-base-uncased"),
        ("AutoModelForImageClassification", "microsoft/resnet-50"),
    ],
)
def test_models_from_the_hub(cls, name, tmp_path):
    setup = "3-bf16" if "SmolLM" in name else "3-fp32"
    model, _ = hf.assert_round_trip(getattr(transformers, cls), name, tmp_path, setup)
    assert zeroload.verify(model, name, strict=False) and zeroload.verify(model, tmp_path / "ours")
    with engines.on_first_rank() as first:
        for path in tmp_path.glob("*/*.safetensors") if first else ():
            path.unlink()


@pytest.mark.ranks(2, hardware="cpu")
def test_a_save_between_two_shards_gives_an_error_and_never_a_mix(tmp_path, monkeypatch):
    folder, newer = tmp_path / "model", [hf.tiny("llama", seed=2)]
    zeroload.save(hf.tiny("llama"), folder, max_shard_size="10KB")

    def save_meanwhile(path):
        if path.name.startswith("model-00002") and newer:
            zeroload.convert(newer.pop().state_dict(), folder, max_shard_size="10KB")

    internals.before_parsing(monkeypatch, lambda: internals.before_opening(monkeypatch, save_meanwhile))
    with engines.all_raise(zeroload.CheckpointError, "changed"):
        zeroload.hf.from_pretrained(AutoModelForCausalLM, folder, deepspeed=engines.config("3-fp32"))


@pytest.mark.ranks(2, hardware="cpu")
def test_a_new_parameter_keeps_what_its_constructor_wrote_through_data(tmp_path, monkeypatch):
    class Extended(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.table = nn.Parameter(torch.empty(5, 7))
            self.table.data.fill_(0.5)

    internals.shrink(monkeypatch, blank_elements=1)
    source = hf.saved(hf.tiny("llama"), tmp_path / "in")
    model = zeroload.hf.from_pretrained(Extended, source, deepspeed=engines.config("3-fp32"))
    assert torch.equal(hf.gathered(model)["table"], torch.full((5, 7), 0.5))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("hosts", "size"), [("abb", "5GB"), ("bab", "8KB")])
def test_a_folder_that_only_one_host_has(hosts, size, tmp_path, monkeypatch):
    truth = hf.tiny("mixtral", num_hidden_layers=1)
    truth.generation_config.max_length = 7
    hf.saved(truth, tmp_path / "a/models/base", max_shard_size=size)
    spread(monkeypatch, hosts, tmp_path)
    if size == "8KB":
        Path("models/base").mkdir(parents=True, exist_ok=True)  # As a mount point is.
    model = hf.partitioned(AutoModelForCausalLM, "models/base", "3-bf16")
    assert (model.name_or_path, model.config.name_or_path) == ("models/base",) * 2
    assert model.generation_config.max_length == 7
    engine = engines.initialize(model, "3-bf16")
    masters.make_exact(engine)
    engines.assert_same(engines.masters(engine), dict(truth.named_parameters()))


@pytest.mark.ranks(2, hardware="cpu")
def test_a_mistyped_folder_is_not_blamed_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(hf.saved(hf.tiny("llama"), tmp_path / "models/base").parents[1])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with engines.all_raise(zeroload.CheckpointNotFoundError, r"Did you mean models/base\?"):
        hf.partitioned(AutoModelForCausalLM, "model/base")
    with engines.all_raise(zeroload.CheckpointError, r"Did you mean models/base\?"):
        zeroload.load(hf.tiny("llama"), "model/base")
