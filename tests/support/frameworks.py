"""What Accelerate, the Trainer and Lightning need to run DeepSpeed on CPU ranks, and a tiny run with each."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import DistributedType
from tokenizers import Tokenizer, models, pre_tokenizers

import zeroload
from tests.support import transformers_models as hf

ZERO = {"stage3_param_persistence_threshold": 10, "reduce_bucket_size": 10000, "allgather_bucket_size": 10000}
WORDS = "one two three four five six seven eight nine ten".split()  # noqa: SIM905


@contextlib.contextmanager
def accelerate_on_cpu():
    """Accelerate counts one process on a CPU, however many there are. Afterwards it has forgotten the run."""
    backend = mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_CPU))
    with backend, mock.patch.dict(os.environ, OMP_NUM_THREADS="1"), hf.without_deepspeed():
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


@contextlib.contextmanager
def enabled(package=zeroload):
    package.enable()
    try:
        yield
    finally:
        package.disable()


def tokenizer():
    """Of the tiny models' 37 tokens."""
    vocabulary = ["<pad>", "<s>", "</s>", *WORDS, *(f"w{at}" for at in range(24))]
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(vocabulary)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def arguments(folder, stage=3, config=(), kind=transformers.TrainingArguments, **options):
    """Six samples make a step, on 2 ranks as on 3. With no stage, there is no DeepSpeed."""
    batches = dict.fromkeys(
        ["train_micro_batch_size_per_gpu", "train_batch_size", "gradient_accumulation_steps"], "auto"
    )
    defaults = {
        "deepspeed": {"zero_optimization": {"stage": stage, **ZERO}, **batches, **dict(config)} if stage else None,
        "per_device_train_batch_size": 6 // (dist.get_world_size() if dist.is_initialized() else 1),
        "max_steps": 4,
        "save_steps": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,  # Else gradients of almost zero turn rounding into whole steps.
        "max_grad_norm": 0,
        "optim": "adamw_torch",
        "train_sampling_strategy": "sequential",
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
    }
    return kind(str(folder), **defaults | options)


def samples():
    tokens = torch.randint(3, 37, (36, 5), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]
