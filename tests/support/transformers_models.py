"""Tiny transformers models, and the truth about them as plain transformers and DeepSpeed's own gathering give it."""

import contextlib
import gc
import os
import re
from pathlib import Path

import deepspeed
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations import deepspeed as integration

import zeroload.hf
from tests.support import engines

TEXT = {"vocab_size": 37, "hidden_size": 24, "intermediate_size": 13, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = TEXT | {"num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# More than ten experts, since 10 sorts before 2 as text.
_TINY = {
    "llama": ("LlamaForCausalLM", DECODER),
    "tied": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 37, "n_embd": 12, "n_layer": 1, "n_head": 2, "n_positions": 16}),
    "bert": ("BertForMaskedLM", TEXT),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 37, "d_model": 12, "d_kv": 4, "d_ff": 7, "num_layers": 1, "decoder_start_token_id": 0},
    ),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 11, "experts_implementation": "eager"}),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        DECODER | {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 5},
    ),
}
TOKENS = torch.tensor([[1, 4, 9, 2, 30, 7]])


def randomized(model, seed=1):
    """With fp32 values that no 16-bit type holds, and no two tensors alike."""
    generator = torch.Generator().manual_seed(seed)
    for value in model.state_dict().values():
        if value.is_floating_point():
            value.copy_(torch.rand(value.shape, generator=generator) / 4 + 0.01)
    return model.eval()


def tiny(kind, seed=1, **changes):
    name, settings = _TINY[kind]
    cls = getattr(transformers, name)
    with without_deepspeed():
        return randomized(cls(cls.config_class(**settings | changes)), seed)


def saved(model, folder, **options):
    """transformers' own save, which only rank 0 writes."""
    return engines.written(folder, model.save_pretrained, **options)


@contextlib.contextmanager
def without_deepspeed():
    active = integration._hf_deepspeed_config_weak_ref
    integration.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        integration._hf_deepspeed_config_weak_ref = active


def plain(cls, folder, **options):
    with without_deepspeed():
        return cls.from_pretrained(folder, **options)


def partitioned(cls, folder, setup="3-bf16", **options):
    """Leaves no config active, so that the next test on this rank starts as a new process does."""
    with without_deepspeed():
        return zeroload.hf.from_pretrained(cls, folder, deepspeed=engines.config(setup), **options)


def gathered(model):
    """Every parameter and buffer, the ones that no checkpoint stores too."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    with deepspeed.zero.GatheredParameters(list(parameters.values())):
        values = {name: parameter.detach().clone() for name, parameter in parameters.items()}
    return values | {name: buffer.clone() for name, buffer in model.named_buffers(remove_duplicate=False)}


def ties(model):
    names = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return sorted(group for group in names.values() if len(group) > 1)


def files_of(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def step(engine, tokens=TOKENS):
    engine.train()
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()


def logits(model):
    model.eval()
    with torch.no_grad():
        return model(input_ids=TOKENS).logits


def peak_mib(function, *arguments, **options):
    """How far the call raises this process's resident memory."""

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    gc.collect()  # Garbage that went during the call would hide as much of its rise.
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    function(*arguments, **options)
    return peak() - before


def assert_round_trip(cls, source, folder, setup="3-bf16", **options):
    """It loads as plain transformers loads it, and comes out as that model's `save_pretrained` writes it."""
    truth, expected = plain(cls, source, dtype=engines.dtype_of(setup), output_loading_info=True, **options)
    model, info = partitioned(cls, source, setup, output_loading_info=True, **options)
    assert all(hasattr(parameter, "ds_id") for parameter in model.parameters())
    assert info == expected
    engines.assert_same(gathered(model), gathered(truth))
    assert ties(model) == ties(truth)

    zeroload.save(model, folder / "ours")
    saved(truth, folder / "theirs")
    engines.assert_same(files_of(folder / "ours"), files_of(folder / "theirs"))
    assert sorted(os.listdir(folder / "ours")) == sorted(os.listdir(folder / "theirs"))
    for path in (folder / "theirs").glob("*.json"):
        assert (folder / "ours" / path.name).read_text() == path.read_text()
    return model, truth
