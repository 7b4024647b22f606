"""A save without the frozen weights resumes only on those that it was trained on."""

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn

import zeroload
from tests.support import engines
from tests.support.engines import all_raise, assert_same, step
from tests.support.models import Stack, weights
from tests.support.training import progress, start


def make():
    base = nn.Sequential(nn.Linear(7, 301), nn.Linear(301, 7)).requires_grad_(False)
    return Stack(base=base, top=nn.Linear(7, 7))


def base(dtype=torch.float32):
    return {name: value.to(dtype) for name, value in weights(make, 0).items() if name.startswith("base")}


@pytest.mark.ranks(2, hardware="stand-ins")
def test_another_base_is_refused_before_anything_changes(tmp_path):
    old, new = start("3-fp32", make), start("2-fp32", make, seed=1)
    step(old)
    zeroload.save(old, tmp_path, resumable=True, exclude="base")
    before, tuned = progress(new), base()
    tuned["base.0.weight"][-1] *= 1.0001
    with all_raise(zeroload.MismatchError, r"other frozen weights.*1 differ, such as base\.0\.weight"):
        zeroload.resume(new, [tuned, tmp_path])
    for options in ({"strict": False}, {"exclude": "base"}):
        with all_raise(zeroload.MismatchError, "4 differ"):
            zeroload.resume(new, tmp_path, **options)
    assert_same(progress(new), before)
    zeroload.resume(new, [tuned, tmp_path], on_mismatch={"base.0.*": "skip"})
    zeroload.load(new, base(), strict=False)
    assert zeroload.resume(new, tmp_path, strict=False).global_steps == 1


def save_partly(folder):
    engine = start("3-bf16", make)
    step(engine)
    zeroload.save_async(engine, folder, resumable=True, trainable_only=True).result()


def resume_at_any_precision(folder):
    for setup in ("2-fp32", "3-fp16", "3-bf16"):
        engine = start(setup, make, seed=1)
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            zeroload.resume(engine, [base(dtype), folder])
        with all_raise(zeroload.MismatchError, "other frozen weights"):
            zeroload.resume(engine, [{name: value * 1.02 for name, value in base().items()}, folder])


def test_the_same_base_serves_on_other_ranks_at_any_stage_and_precision(on_ranks, tmp_path):
    on_ranks(3, save_partly, folder=tmp_path)
    on_ranks(2, resume_at_any_precision, folder=tmp_path)


def lora(base_seed, seed):
    model = Stack(inner=nn.Linear(7, 7), norm=nn.BatchNorm1d(7), head=nn.Linear(7, 7))
    model.load_state_dict(
        weights(lambda: Stack(inner=nn.Linear(7, 7), norm=nn.BatchNorm1d(7)), base_seed), strict=False
    )
    torch.manual_seed(seed)
    model.head.reset_parameters()
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["inner"], modules_to_save=["head"]))
    return engines.initialize(model, "3-fp32-noinit", lr=0.01)


@pytest.mark.ranks(2, hardware="cpu")
def test_an_adapter_knows_its_base_and_keeps_the_bases_running_statistics(tmp_path):
    old = lora(0, 0)
    old.backward(old(torch.tensor([[1, 2 + dist.get_rank(), 5]])))
    old.step()
    zeroload.save(old, tmp_path, resumable=True)
    with all_raise(zeroload.MismatchError, r"other frozen weights.*inner\.base_layer\.weight"):
        zeroload.resume(lora(1, 0), tmp_path)
    new = lora(0, 1)  # The head that `modules_to_save` has replaced is another.
    zeroload.resume(new, tmp_path)
    assert_same(dict(new.named_buffers()) | engines.masters(new), dict(old.named_buffers()) | engines.masters(old))
