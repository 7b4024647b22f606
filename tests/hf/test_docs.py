import pytest
import torch
import transformers
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from peft import PeftModel
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import zeroload
from tests import test_lightning
from tests.support import engines, quantized
from tests.support import transformers_models as hf
from tests.support.frameworks import accelerate_on_cpu, samples
from tests.support.models import Net
from tests.test_docs import as_a_script, examples, in_a_shell, recipe, run
from zeroload import cli

*TRANSFORMERS, LIGHTNING = examples("docs/frameworks.md")
TEXT = "Put your own data here."


@pytest.fixture
def base(tmp_path):
    """A tiny GPT-2 with a tokenizer, where the recipes' commands find it in place of the Hub's."""
    folder = tmp_path / "distilbert/distilgpt2"
    hf.tiny("gpt2").save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(["?", *TEXT.split()])}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_the_recipes_that_start_from_a_checkpoint_and_export(base, tmp_path):
    (tmp_path / "finetune.py").write_text(recipe("Start from a checkpoint") + recipe("Export"))
    in_a_shell(tmp_path, recipe("Start from a checkpoint", "sh"))
    first, exact = hf.files_of(base), hf.files_of(tmp_path / "export-fp32")
    # Two steps move a weight by at most 2e-4. Masters that had started from bf16 would be up to 5e-4 further off.
    torch.testing.assert_close(exact, first, rtol=0, atol=2.1e-4)
    assert not any(torch.equal(exact[name], first[name]) for name in first)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    engines.assert_same(dict(exported.named_parameters()), {name: value.bfloat16() for name, value in exact.items()})
    assert AutoTokenizer.from_pretrained(tmp_path / "export")(TEXT).input_ids == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_the_recipe_for_lora(base, tmp_path):
    (tmp_path / "lora.py").write_text(recipe("Train a LoRA adapter"))
    in_a_shell(tmp_path, recipe("Train a LoRA adapter", "sh"))
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged").state_dict()
    torch.testing.assert_close(merged, adapted.merge_and_unload().state_dict(), rtol=0, atol=1e-7)
    torch.testing.assert_close(hf.files_of(tmp_path / "merged-later"), hf.files_of(tmp_path / "merged"))
    changed = [name for name, value in hf.files_of(base).items() if (value - merged[name]).abs().max() > 1e-5]
    assert changed == ["transformer.h.0.attn.c_attn.weight"]


@pytest.mark.slow
@pytest.mark.ranks(2, hardware="cpu")
def test_transformers_and_peft(tmp_path):
    hf.saved(hf.tiny("llama"), tmp_path / "base")
    config = engines.config("3-fp32", optimizer=None, gradient_clipping=None, zero_allow_untested_optimizer=True)
    names = {"config": config, "dataset": samples()}
    with as_a_script(tmp_path), accelerate_on_cpu():
        for example in TRANSFORMERS:
            run(example, names)
    for folder in ("out", "merged"):  # A new adapter adds nothing.
        engines.assert_same(hf.files_of(tmp_path / folder), hf.files_of(tmp_path / "base"))


def lightning_example(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("zeroload.lightning.DeepSpeedStrategy", test_lightning.Ours)
    settings = {"accelerator": "cpu", "devices": 2, "max_epochs": 3, "plugins": [TorchElasticEnvironment()]}
    settings |= {"logger": False, "enable_checkpointing": False}
    names = {"settings": settings, "module": test_lightning.Module(seed=1), "loader": DataLoader(Net.batch())}
    with test_lightning.without_a_gpu():
        exec(LIGHTNING, names)
    return names["trainer"].global_step, names["module"].restored["global_step"]


@pytest.mark.slow
def test_lightning_example(on_ranks, tmp_path):
    test_lightning.run(steps=2, save=tmp_path / "plain.ckpt")
    assert on_ranks(2, lightning_example, folder=tmp_path) == [(3, 2)] * 2


def run_the_quantized_page(folder):
    with as_a_script(folder):
        for example in (*examples("docs/quantized.md"), examples("docs/quantized.md")[-1]):
            with hf.without_deepspeed():
                names = run(example, {})
        return names["engine"].global_steps


@pytest.mark.cpu_only
def test_the_page_on_quantized_models(on_ranks, tmp_path, monkeypatch):
    quantized.make("fp8 llama", tmp_path / "fp8_model")
    assert on_ranks(2, run_the_quantized_page, folder=tmp_path) == [2, 2]
    monkeypatch.chdir(tmp_path)
    assert [cli.main(line.split()[1:]) for line in examples("docs/quantized.md", "sh")[0].splitlines()] == [0, 0]


@pytest.mark.slow
@pytest.mark.xdist_group("jobs")
def test_the_page_on_fsdp_which_never_imports_deepspeed(base, tmp_path):
    (script,), (commands,) = examples("docs/fsdp.md"), examples("docs/fsdp.md", "sh")
    check = 'assert "deepspeed" not in sys.modules\nprint("resumed at", report and report.global_steps)\n'
    (tmp_path / "fsdp.py").write_text(script + check)
    assert "resumed at 2" in in_a_shell(tmp_path, commands)
    trained, first = (AutoModelForCausalLM.from_pretrained(one) for one in (tmp_path / "fsdp_run", base))
    assert 0 < (trained.lm_head.weight - first.lm_head.weight).abs().max() < 1e-3


@pytest.mark.ranks(2, hardware="cpu")
def test_a_processor_makes_the_folder_one_that_a_pipeline_runs(base, tmp_path):
    model, tokenizer = hf.partitioned(AutoModelForCausalLM, base, "3-fp32"), AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = "{{ messages[0].content }}"
    zeroload.save(model, tmp_path / "out", processor=tokenizer)
    with hf.without_deepspeed():
        ours, theirs = (
            transformers.pipeline("text-generation", str(one), device="cpu") for one in (tmp_path / "out", base)
        )
        assert ours(TEXT, max_new_tokens=2, do_sample=False) == theirs(TEXT, max_new_tokens=2, do_sample=False)
    assert ours.tokenizer.chat_template == tokenizer.chat_template
