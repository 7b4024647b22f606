"""What 9cd612e stored still opens, resumes and is pruned. The fixture was written by that commit, on two ranks."""

import os
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import zeroload.hf
from tests.support import engines, training
from tests.support import transformers_models as hf
from tests.support.engines import assert_same
from tests.support.folders import RESUMABLE, VERSION_1, catalog_of, tags_in
from tests.support.frameworks import accelerate_on_cpu, arguments, samples
from zeroload import cli


def expected(name):
    return load_file(VERSION_1 / "expected" / f"{name}.safetensors")


@pytest.mark.parametrize("name", ["sharded", "sharded-torch", "tagged"])
def test_the_weights_open_whole(name):
    masters = expected("masters") if name == "tagged" else {}
    masters |= {"head.weight": masters["embed.weight"]} if masters else {}
    assert_same(zeroload.open(VERSION_1 / name), expected("weights") | masters)
    assert cli.main(["inspect", "--check", str(VERSION_1 / name)]) == 0


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.cpu_only
def test_a_tagged_run_goes_on_as_it_did():
    engine = training.start("3-bf16", seed=1)
    assert zeroload.resume(engine, VERSION_1 / "tagged").client_state == {"position": 3}
    assert_same(engines.masters(engine) | training.moments(engine), expected("masters") | expected("moments"))
    engines.step(engine, 2)
    # Another processor may round bfloat16 products in another way.
    torch.testing.assert_close(engines.masters(engine), expected("masters-at-step-5"), rtol=0, atol=1e-3)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("name", ["trainer", "trainer-adapter", "converted"])
def test_a_trainers_checkpoint_resumes(name, tmp_path):
    checkpoint = VERSION_1 / name.replace("converted", "trainer") / "checkpoint-2"
    if name == "converted":
        checkpoint = engines.written(tmp_path / "converted", zeroload.convert, checkpoint, resumable=True)
    with accelerate_on_cpu():
        args = arguments(tmp_path / "run", save_strategy="no")
        model = zeroload.hf.from_pretrained(AutoModelForCausalLM, VERSION_1 / "base")
        if "adapter" in name:
            model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
        zeroload.hf.Trainer(model, args, train_dataset=samples()).train(str(checkpoint))
        training.assert_close(hf.gathered(model), expected(name.replace("converted", "trainer")))


def test_an_adapter_loads():
    model = AutoModelForCausalLM.from_pretrained(VERSION_1 / "base")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    zeroload.load(model, VERSION_1 / "adapter")
    assert_same(hf.gathered(model), expected("trainer-adapter"))


def test_keep_prunes_only_the_tags_that_are_provably_the_loops_own(tmp_path):
    run = shutil.copytree(VERSION_1 / "tagged", tmp_path / "run", copy_function=shutil.copy)
    shutil.copytree(run / "step1", run / "best")
    shutil.copytree(run / "step2", run / "step02")  # One of these two is a copy.
    best = catalog_of(run / "best")
    zeroload.convert(run, run, resumable=True, tag="step4", keep=2)
    assert tags_in(run) == {"best", "step2", "step02", "step3", "step4"}
    shutil.rmtree(run / "step02")
    os.utime(run / "step2/model.safetensors", (0, os.path.getmtime(run / "latest") + 3600))
    zeroload.convert(run, run, resumable=True, tag="step5", keep=1)
    assert tags_in(run) == {"best", "step2", "step5"}
    assert catalog_of(run / "best") == best


def test_a_save_replaces_one_of_version_1(tmp_path):
    folder = shutil.copytree(VERSION_1 / "tagged/step3", tmp_path / "out")
    report = zeroload.convert(RESUMABLE, folder, resumable=True)
    assert {folder / name for name in catalog_of(folder)} == {*report.files, folder / ".zeroload-tag"}
