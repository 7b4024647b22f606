"""Without `enable`, a partitioned model from `from_pretrained` is never saved or merged without its weights."""

import copy
import pickle

import peft
import pytest
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM

import zeroload.hf
from tests.support import engines
from tests.support import transformers_models as hf
from tests.support.frameworks import accelerate_on_cpu, arguments, samples

pytestmark = pytest.mark.ranks(2, hardware="cpu")


def test_save_pretrained_is_refused_for_the_model_its_parts_and_its_wrappers(tmp_path):
    base = hf.saved(hf.tiny("llama"), tmp_path / "base")
    before = {path.name: path.read_bytes() for path in base.iterdir()}
    model = hf.partitioned(AutoModelForCausalLM, base, "3-fp32")
    zeroload.hf.enable()
    zeroload.hf.disable()
    for one in (model, model.model, copy.deepcopy(model)):
        with engines.all_raise(zeroload.CheckpointError, "without their data"):
            one.save_pretrained(base)
    if dist.get_rank() == 0:
        with pytest.raises(zeroload.CheckpointError, match="without their data"):
            model.save_pretrained(base)

    # The adapter is not partitioned yet, but PEFT would write the embedding that it lies on.
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=["embed_tokens", "q_proj"]))
    with engines.all_raise(zeroload.CheckpointError, "embed_tokens.base_layer.weight"):
        adapted.save_pretrained(base)
    engines.initialize(adapted, "3-fp32")
    with engines.all_raise(zeroload.UnsupportedError, "merge_lora=True"):
        adapted.merge_and_unload()
    assert {path.name: path.read_bytes() for path in base.iterdir()} == before

    whole = pickle.loads(pickle.dumps(hf.plain(AutoModelForCausalLM, base)))
    engines.assert_same(hf.files_of(hf.saved(whole, tmp_path / "whole")), hf.files_of(base))


def test_the_stock_trainer_does_not_delete_the_weights_that_it_cannot_replace(tmp_path):
    base = hf.saved(hf.tiny("tied", num_hidden_layers=1), tmp_path / "base")
    before = hf.files_of(base)
    with accelerate_on_cpu():
        args = arguments(tmp_path / "run", max_steps=1, save_strategy="no")
        model = zeroload.hf.from_pretrained(AutoModelForCausalLM, base)
        trainer = transformers.Trainer(model, args, train_dataset=samples())
        trainer.train()
        with engines.all_raise(zeroload.CheckpointError, "would delete model.safetensors"):
            trainer.save_model(str(base))
    engines.assert_same(hf.files_of(base), before)
