"""A transformers model's weights in an inference engine, by the manual's recipes, and in a moving average."""

import collections
import os
import subprocess
import sys
import types
from unittest import mock

import peft
import pytest
import requests
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import zeroload
from tests.hf.test_peft import adapted, lora
from tests.support import engines, inference_server
from tests.support import transformers_models as hf
from tests.test_docs import as_a_script, examples, quick_start
from zeroload.ops.launch import reserve_port

*STREAMS, SGLANG, VLLM = examples("docs/inference-engines.md")


def make(kind):
    return adapted(lora(), "tied") if kind == "lora" else hf.tiny(kind)


@pytest.mark.ranks(2, hardware="cpu")
def test_the_examples_of_a_stream(tmp_path):
    with as_a_script(tmp_path):
        names = quick_start()
        exec("\n".join(STREAMS), names)
    engines.assert_same(names.get("tensors", {}), zeroload.state_dict(names["engine"]))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", ["tied", "qwen3_moe", "lora"])
def test_a_checkpoints_names_are_those_that_its_library_saves(kind, tmp_path):
    expected = hf.files_of(hf.saved(make(kind), tmp_path / "theirs"))
    engine = engines.initialize(make(kind), "3-fp32")
    engines.assert_same(dict(zeroload.stream(engine, names="checkpoint", bucket_size="2KB")), expected)
    renamed = zeroload.state_dict(engine, names="checkpoint", rename={"": "text."}, rank=None)
    engines.assert_same(renamed, {f"text.{name}": value for name, value in expected.items()})


def test_a_merge_that_breaks_a_tie_gives_both_weights_and_says_so():
    model = adapted(lora(target_modules=["lm_head"]), "tied")
    with pytest.warns(UserWarning, match="tie_word_embeddings=False"):
        found = dict(zeroload.stream(model, names="checkpoint", merge_lora=True))
    assert not torch.equal(found["lm_head.weight"], found["model.embed_tokens.weight"])


@pytest.fixture
def server():
    command = [sys.executable, inference_server.__file__, str(port := reserve_port())]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.ranks(2, hardware="cpu")
def test_another_process_gives_the_trainers_logits_after_each_sync(server, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setitem(sys.modules, "sglang.srt.utils", inference_server)
    exec(SGLANG, names := {"url": server, "host": "127.0.0.1", "port": reserve_port(), "workers": 1})
    for kind in ("tied", "mixtral", "lora"):
        plain = hf.tiny("tied" if kind == "lora" else kind)
        stored, before = set(hf.files_of(hf.saved(plain, tmp_path / kind))), hf.logits(make(kind))
        engine = engines.initialize(make(kind), "3-fp32", lr=0.05)
        for _ in range(2):
            hf.step(engine)
            names["sync"](engine, merge_lora=kind == "lora", bucket_size="5KB")
            expected = hf.logits(engine)
            assert (expected - before).abs().max() > 0.001
            before = expected
            if dist.get_rank() == 0:
                body = {"config": plain.config.to_dict(), "tokens": hf.TOKENS.tolist()}
                answer = requests.post(f"{server}/logits", json=body, timeout=120).json()
                assert set(answer["names"]) == stored
                torch.testing.assert_close(torch.tensor(answer["logits"]), expected)
    if names["link"]:
        dist.destroy_process_group(names["link"])


@pytest.mark.ranks(2, hardware="cpu")
def test_vllms_sender_is_given_what_it_was_promised(tmp_path, monkeypatch):
    """As vLLM's does, the stand-in reads the metadata once, and goes through `iter_full` on every rank."""

    def trainer_init(settings, client, source):
        promised = source.metadata

        def send_weights():
            for meta, (name, tensor) in zip(promised, source.iter_full(), strict=True):
                assert meta == (name, tensor.dtype, tensor.shape)
                sent[name] = tensor

        return types.SimpleNamespace(send_weights=send_weights)

    vllm = types.SimpleNamespace(
        HTTPVLLMWeightSyncClient=str,
        NCCLTrainerInitInfo=dict,
        ParamMeta=collections.namedtuple("ParamMeta", "name dtype shape"),
        WeightSource=object,
        WeightTransferTrainerFactory=types.SimpleNamespace(trainer_init=trainer_init),
    )
    for name in ("vllm.distributed.weight_transfer", "vllm.distributed.weight_transfer.nccl_engine"):
        monkeypatch.setitem(sys.modules, name, vllm)
    sent, engine = {}, engines.initialize(make("mixtral"), "3-fp32")
    monkeypatch.setattr(requests, "post", post := mock.Mock())
    exec(VLLM, names := {"engine": engine, "url": "", "host": "", "port": 0, "workers": 1})
    names["sync"]()
    assert [call.args[0] for call in post.call_args_list] == ([] if dist.get_rank() else ["/pause", "/resume"])
    engines.assert_same(sent, hf.files_of(hf.saved(make("mixtral"), tmp_path / "theirs")))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["mixtral", "lora"])
def test_an_average_is_exported_as_an_ordinary_model_or_adapter(kind, tmp_path):
    truth, engine = make(kind), engines.initialize(make(kind), "3-fp32", lr=0.05)
    average = zeroload.Average(engine, 0.5)
    hf.step(engine)
    average.update()
    trained = hf.gathered(engine.module)
    truth.load_state_dict({name: old.lerp(trained[name].cpu(), 0.5) for name, old in truth.state_dict().items()})
    zeroload.save(average, tmp_path / "out")
    if kind == "lora":
        found = peft.PeftModel.from_pretrained(hf.tiny("tied"), tmp_path / "out")
        engines.assert_same(peft.get_peft_model_state_dict(found), peft.get_peft_model_state_dict(truth))
    zeroload.save(average, tmp_path / "whole", merge_lora=kind == "lora")
    whole = hf.plain(AutoModelForCausalLM, tmp_path / "whole", experts_implementation="eager")
    torch.testing.assert_close(hf.logits(whole), hf.logits(truth))

    resumed = zeroload.Average(engine)
    for source in (tmp_path / "out", average):
        zeroload.load(resumed, source)
        engines.assert_same(zeroload.state_dict(resumed, rank=None), truth.state_dict())
    if kind == "lora":
        with engines.all_raise(zeroload.MismatchError, "is frozen, so the Average reads it from the model"):
            zeroload.load(resumed, hf.tiny("tied", seed=5))
        engine.module.get_input_embeddings().requires_grad_()
        with engines.all_raise(zeroload.MismatchError, "unfrozen .*embed_tokens"):
            resumed.update()
    engines.assert_same(hf.gathered(engine.module), trained)
