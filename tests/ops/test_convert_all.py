"""`convert` keeps all that the source holds, or refuses."""

import shutil

import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForCausalLM

import zeroload
from tests.formats.helpers import assert_same, weights
from tests.support import engines
from tests.support import transformers_models as hf
from tests.support.folders import VERSION_1
from zeroload import UnsupportedError, cli, convert


@pytest.mark.parametrize("options", [{}, {"format": "torch", "max_shard_size": 1}], ids=str)
@pytest.mark.parametrize("inside", ["", "adapter_model.safetensors"])
def test_an_adapter_stays_one_that_peft_reads(inside, options, tmp_path):
    convert(VERSION_1 / "adapter" / inside, tmp_path, **options)
    model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(VERSION_1 / "base"), tmp_path)
    assert_same(hf.gathered(model), load_file(VERSION_1 / "expected/trainer-adapter.safetensors"))


def test_an_adapter_over_its_base_is_refused(tmp_path, capsys):
    alone = shutil.copy(VERSION_1 / "adapter/adapter_model.safetensors", tmp_path / "lora.safetensors")
    for adapter in (VERSION_1 / "adapter", alone):
        assert cli.main(["convert", str(adapter), str(tmp_path / "out"), "--base", str(VERSION_1 / "base")]) == 2
        assert "--merge-lora" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_trainers_checkpoint_with_a_second_adapter_is_not_made_resumable_without_it(tmp_path):
    source = shutil.copytree(VERSION_1 / "trainer-adapter/checkpoint-2", tmp_path / "checkpoint-2")
    shutil.copytree(VERSION_1 / "adapter", source / "reference")
    with pytest.raises(UnsupportedError, match="weights in reference"):
        convert(source, tmp_path / "out", resumable=True)


def test_metadata_is_kept_or_the_conversion_refused(tmp_path):
    metadata = {"format": "pt", "lora_adapter_metadata": '{"lora_alpha": 64}'}
    save_file(weights(), tmp_path / "in.safetensors", metadata)
    convert(tmp_path / "in.safetensors", tmp_path / "shards", max_shard_size=280, dtype="bf16")
    for source in (tmp_path / "shards", tmp_path / "in.safetensors"):
        convert(source, tmp_path / "in.safetensors")
        with safe_open(tmp_path / "in.safetensors", "pt") as file:
            assert file.metadata().items() >= metadata.items()
    with pytest.raises(UnsupportedError, match=r"lora_adapter_metadata.*include='\*'"):
        convert(tmp_path / "in.safetensors", tmp_path / "out.bin")
    convert(tmp_path / "in.safetensors", tmp_path / "out.bin", include="*")


def test_a_folder_without_a_config_is_said_to_lack_one(tmp_path, capsys):
    for source, lacks in [(VERSION_1 / "tagged", True), (VERSION_1 / "base", False)]:
        assert cli.main(["convert", str(source), str(tmp_path / source.name)]) == 0
        assert ("has no config.json" in capsys.readouterr().out) == lacks


def test_a_tie_that_one_side_stores_once_is_no_difference(tmp_path):
    model = hf.tiny("tied")
    model.save_pretrained(tmp_path / "folder")
    state = model.state_dict()
    torch.save(state, tmp_path / "tied.bin")
    torch.save(state | {"lm_head.weight": state["lm_head.weight"] + 1}, tmp_path / "untied.bin")
    pairs = [("tied.bin", "folder"), ("folder", "tied.bin"), ("untied.bin", "folder")]
    assert [cli.main(["diff", str(tmp_path / a), str(tmp_path / b)]) for a, b in pairs] == [0, 0, 1]


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("setup", ["2-bf16", "3-bf16"])
def test_the_save_checkpoint_of_wrapped_layers(setup, tmp_path):
    model = engines.build(setup)
    for name in ("body", "frozen", "gain", "head"):
        setattr(model, name, checkpoint_wrapper(getattr(model, name)))
    engine = engines.initialize(model, setup, lr=0.01)
    engines.step(engine)
    engine.save_checkpoint(str(tmp_path / "run"))
    masters = {name.replace("_checkpoint_wrapped_module.", ""): one for name, one in engines.masters(engine).items()}
    converted = engines.written(tmp_path / "out", convert, tmp_path / "run", resumable=True)
    plain = engines.engine(setup, seed=1)
    assert set(zeroload.open(converted)) == set(plain.module.state_dict())
    assert not zeroload.resume(plain, converted).fresh_keys
    engines.assert_same(engines.masters(plain), masters)
