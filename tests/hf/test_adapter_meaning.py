"""An adapter's weights give the model that was trained, wherever they are read, or they are refused."""

import copy
import json
import threading
from http.server import ThreadingHTTPServer

import huggingface_hub.constants
import peft
import pytest
import torch
import torch.distributed as dist
from peft import PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import zeroload
from tests.hf.test_peft import adapted, lora
from tests.storage.test_hub import Hub
from tests.support import engines
from tests.support import transformers_models as hf
from tests.support.stores import Web

pytestmark = pytest.mark.ranks(2, hardware="cpu")


def close(actual, expected):
    torch.testing.assert_close(hf.logits(actual), hf.logits(expected), rtol=0, atol=1e-5)


def trained(model):
    engine = engines.initialize(model, "3-fp32", lr=0.01)
    hf.step(engine)
    return engine


def use_hub(endpoint, cache, monkeypatch):
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
    settings |= {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


def test_the_config_is_checked_by_every_route(tmp_path, monkeypatch):
    other = adapted(lora(lora_alpha=64), seed=2)
    folder, base = hf.saved(other, tmp_path / "adapter"), hf.saved(hf.tiny("llama"), tmp_path / "base")
    model = adapted(lora())
    before = copy.deepcopy(model.state_dict())
    with zeroload.open([folder, base]) as both, Web(folder) as web, ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.folder, hub.status = folder, 200
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        use_hub(f"http://127.0.0.1:{hub.server_port}", tmp_path / "cache", monkeypatch)
        url = f"{engines.from_all_ranks(web.endpoint)[0]}/adapter_model.safetensors"
        on_the_last = folder if dist.get_rank() else tmp_path / "absent"
        file = folder / "adapter_model.safetensors"
        for source in (folder, file, url, "me/model", [base, folder], both, on_the_last, other):
            with pytest.raises(zeroload.MismatchError, match=r"lora_alpha=64, .* has lora_alpha=5"):
                zeroload.load(model, source)
        hub.shutdown()
    engines.assert_same(model.state_dict(), before)


def test_settings_that_change_the_meaning_and_settings_that_do_not(tmp_path):
    def tokens(indices):
        return lora(trainable_token_indices=indices)

    def loha(alpha):
        return peft.LoHaConfig(r=3, alpha=alpha, target_modules=["q_proj"])

    activated = lora(task_type="CAUSAL_LM", alora_invocation_tokens=[4])
    for at, (saved, live) in enumerate([(activated, lora()), (tokens([1, 2]), tokens([2, 1])), (loha(1), loha(2))]):
        folder = hf.saved(adapted(saved), tmp_path / str(at))
        with engines.all_raise(zeroload.MismatchError, "would give another model"):
            zeroload.load(adapted(live), folder)

    truth = adapted(lora(lora_dropout=0.5, init_lora_weights="gaussian", task_type="CAUSAL_LM"))
    folder = hf.saved(truth, tmp_path / "old")
    old = {"peft_type": "LORA", "r": 3, "lora_alpha": 5, "init_lora_weights": "gaussian", "lora_dropout": 0.5}
    engines.written(folder / "adapter_config.json", lambda path: path.write_text(json.dumps(old)))
    model = get_peft_model(hf.tiny("llama"), lora(target_modules=".*(q|down)_proj"))
    zeroload.load(model, folder)
    engines.assert_same(peft.get_peft_model_state_dict(model), hf.files_of(folder))
    with engines.all_raise(zeroload.MismatchError, "use_rslora=False"):
        zeroload.load(adapted(lora(use_rslora=True)), folder)


@pytest.mark.parametrize("way", ["pissa", "olora", "pissa_niter_1"])
def test_a_start_that_changes_the_base(way, tmp_path):
    def start(way, seed=0):
        torch.manual_seed(seed)
        return get_peft_model(hf.tiny("llama"), lora(init_lora_weights=way))

    base, engine = hf.saved(hf.tiny("llama"), tmp_path / "base"), trained(start(way))
    zeroload.save(engine, tmp_path / "adapter", resumable=True)
    close(PeftModel.from_pretrained(hf.tiny("llama"), tmp_path / "adapter"), engine)
    zeroload.save(engine, tmp_path / "merged", merge_lora=True)
    close(hf.plain(AutoModelForCausalLM, tmp_path / "merged"), engine)
    resumed = engines.initialize(start(way, seed=1), "3-fp32")
    zeroload.resume(resumed, tmp_path / "adapter")
    close(resumed, engine)

    with engines.all_raise(zeroload.MismatchError, "Load the base before the adapter is added"):
        zeroload.load(resumed, base)
    if "niter" in way:
        plain = start(True)
        zeroload.load(plain, [base, tmp_path / "adapter"])
        close(plain, engine)
        with engines.all_raise(zeroload.MismatchError, "differently each time"):
            zeroload.load(resumed, hf.saved(start(way), tmp_path / "theirs"))
    else:
        assert not any("base_layer" in name for name in hf.files_of(tmp_path / "adapter"))
        for model in (start(True), resumed):
            with engines.all_raise(zeroload.MismatchError, "init_lora_weights"):
                zeroload.load(model, [base, tmp_path / "adapter"])
    close(resumed, engine)


@pytest.mark.parametrize("inside", [False, True], ids=["PeftModel", "add_adapter"])
def test_weights_unfrozen_by_hand_go_with_the_adapter(inside, tmp_path):
    def start():
        model = hf.tiny("mixtral")
        if inside:
            model.add_adapter(lora(target_modules=["q_proj"]))
            return model
        model = get_peft_model(model, lora(target_modules=["q_proj"]))
        model.add_adapter("other", lora(target_modules=["v_proj"], modules_to_save=["lm_head"]))
        return model

    model = start()
    by_hand = ("model.norm.", "0.mlp.gate.", "1.mlp.experts.down", "q_proj.base", "v_proj.base", "lm_head.original")
    for name, parameter in model.named_parameters():
        parameter.requires_grad |= any(part in name for part in by_hand)
    engine = trained(model)
    zeroload.save(engine, tmp_path / "adapter")
    close(PeftModel.from_pretrained(hf.tiny("mixtral"), tmp_path / "adapter"), engine)

    frozen = start()
    zeroload.load(frozen, tmp_path / "adapter")
    close(frozen, engine)
    for at, again in enumerate([frozen, PeftModel.from_pretrained(hf.tiny("mixtral"), tmp_path / "adapter")]):
        zeroload.save(again, tmp_path / str(at))
        engines.assert_same(hf.files_of(tmp_path / str(at)), hf.files_of(tmp_path / "adapter"))


def test_a_run_gets_its_frozen_adapters_back(tmp_path):
    def start(seed):
        model = get_peft_model(hf.tiny("llama"), lora())
        torch.manual_seed(seed)
        model.add_adapter("ref", lora(modules_to_save=["lm_head"], init_lora_weights=False))
        return trained(model)

    engine, resumed = start(1), start(2)
    zeroload.save(engine, tmp_path, resumable=True)
    zeroload.resume(resumed, tmp_path)
    engines.assert_same(hf.gathered(resumed.module), hf.gathered(engine.module))
    close(PeftModel.from_pretrained(hf.tiny("llama"), tmp_path), engine)


def test_running_statistics_and_biases_go_with_the_adapter(tmp_path):
    def base():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 2))

    batch = torch.arange(12.0).view(4, 3)
    model = get_peft_model(base(), lora(target_modules=["0"], bias="all"))
    engine = engines.initialize(model, "3-fp32", lr=0.01)
    engine.backward(engine(batch).square().sum())
    engine.step()
    zeroload.save(engine, tmp_path)
    engine.eval()
    torch.testing.assert_close(PeftModel.from_pretrained(base(), tmp_path).eval()(batch), engine(batch))


def test_a_base_does_not_overwrite_the_head_that_an_adapter_brought(tmp_path):
    config = lora(modules_to_save=["lm_head"])
    base, adapter = hf.saved(hf.tiny("llama"), tmp_path / "base"), hf.saved(adapted(config), tmp_path / "adapter")
    truth = PeftModel.from_pretrained(hf.tiny("llama"), adapter)
    in_a_list, in_turn = adapted(config, seed=2), adapted(config, seed=2)
    by_peft = PeftModel.from_pretrained(hf.tiny("llama", seed=2), adapter)
    zeroload.load(in_a_list, [adapter, base])
    zeroload.load(in_turn, adapter)
    zeroload.load(in_turn, base)
    zeroload.load(by_peft, base)
    for model in (in_a_list, in_turn, by_peft):
        close(model, truth)


@pytest.mark.parametrize("size", ["5GB", "10KB"])
def test_ties_that_transformers_does_not_know_are_read_back(size, tmp_path):
    model = hf.tiny("tied")
    model.model.layers[1].mlp = model.model.layers[0].mlp
    model.config.tie_word_embeddings = size == "5GB"
    engine = trained(model)
    zeroload.save(engine, tmp_path, max_shard_size=size, resumable=True)
    read, info = hf.plain(AutoModelForCausalLM, tmp_path, output_loading_info=True)
    assert not any(info.values()) and ("lm_head.weight" in hf.files_of(tmp_path)) == (size != "5GB")
    close(read, engine)
    before = engines.masters(engine)
    hf.step(engine)
    assert zeroload.resume(engine, tmp_path).fresh_keys == []
    engines.assert_same(engines.masters(engine), before)
