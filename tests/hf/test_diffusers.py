"""diffusers' models: their file names, configs and variants."""

import os

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin
from diffusers import AutoencoderKL, UNet2DModel
from safetensors.torch import load_file, save_file

import zeroload
from tests.support import engines
from tests.support import transformers_models as hf
from tests.support.frameworks import accelerate_on_cpu, enabled
from zeroload import cli

WEIGHTS = "diffusion_pytorch_model.safetensors"


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [6]}
    return UNet2DModel(4, **blocks, layers_per_block=1, norm_num_groups=2, attention_head_dim=3)


def with_a_variant(folder, **options):
    """The variant has other values, so that taking the wrong one shows."""
    usual, half = hf.randomized(unet(), 1), hf.randomized(unet(), 2).half()
    usual.save_pretrained(folder, **options)
    half.save_pretrained(folder, variant="fp16", **options)
    return usual, half


@pytest.mark.ranks(3)
def test_in_and_out_of_a_partitioned_model(tmp_path):
    with engines.on_first_rank() as first:
        usual, half = with_a_variant(tmp_path / ("base" if first else f"copy{dist.get_rank()}"))
    engine = engines.engine("3-fp32", unet)
    zeroload.load(engine, tmp_path / "base", variant="fp16")
    engines.assert_same(hf.gathered(engine.module), hf.gathered(half.float()))
    zeroload.load(engine, tmp_path / "base")
    # Each replaces the last, of which diffusers would prefer a stale index.
    for options in ({}, {"max_shard_size": "8KB"}, {"resumable": True}):
        zeroload.save(engine, tmp_path / "out", **options)
        engines.assert_same(hf.gathered(UNet2DModel.from_pretrained(tmp_path / "out")), hf.gathered(usual))
        dist.barrier()
    assert sorted(name for name in os.listdir(tmp_path / "out") if "state" not in name) == ["config.json", WEIGHTS]
    assert (tmp_path / "out/config.json").read_text() == (tmp_path / "base/config.json").read_text()
    assert zeroload.resume(engine, tmp_path / "out").global_steps == 0
    zeroload.save(engine, tmp_path / "out/diffusion_pytorch_model.fp16.safetensors", dtype=torch.float16)
    saved = UNet2DModel.from_pretrained(tmp_path / "out", variant="fp16")
    engines.assert_same(hf.gathered(saved), hf.gathered(usual.half().float()))


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "8KB"}, {"safe_serialization": False}])
def test_open_and_convert_pick_a_variant(options, tmp_path, capsys):
    usual, half = with_a_variant(tmp_path / "base", **options)
    engines.assert_same(dict(zeroload.open(tmp_path / "base")), usual.state_dict())
    engines.assert_same(dict(zeroload.open(tmp_path / "base", variant="fp16")), half.state_dict())
    zeroload.convert(tmp_path / "base", tmp_path / "out", variant="fp16", dtype="fp32")
    engines.assert_same(UNet2DModel.from_pretrained(tmp_path / "out").state_dict(), half.float().state_dict())
    assert cli.main(["inspect", str(tmp_path / "base"), "--variant", "bf16"]) == 2
    assert "has no variant 'bf16'. It has fp16." in capsys.readouterr().err


def test_a_variant_of_transformers(tmp_path):
    (model := hf.tiny("llama")).save_pretrained(tmp_path, variant="x", max_shard_size="8KB")
    for variant in ("x", None):  # It is all that the folder has.
        engines.assert_same(dict(zeroload.open(tmp_path, variant=variant)), model.state_dict())


def test_the_old_names_of_a_vaes_attention(tmp_path):
    old, new = (hf.randomized(AutoencoderKL(block_out_channels=[4], norm_num_groups=2), seed) for seed in (1, 2))
    old.save_pretrained(tmp_path)
    renamed = {name.replace("to_q", "query"): value for name, value in load_file(tmp_path / WEIGHTS).items()}
    save_file(renamed, tmp_path / WEIGHTS)
    zeroload.load(new, tmp_path)
    zeroload.save(new, tmp_path)
    engines.assert_same(load_file(tmp_path / WEIGHTS), old.state_dict())


def test_a_save_neither_hides_behind_an_index_nor_removes_what_only_diffusers_reads(tmp_path):
    usual, _ = with_a_variant(tmp_path, max_shard_size="8KB")
    for name in (WEIGHTS, "diffusion_pytorch_model.fp16.safetensors"):
        with pytest.raises(zeroload.CheckpointError, match="diffusers would read the shards"):
            zeroload.save(unet(), tmp_path / name)
    zeroload.save(torch.nn.Linear(2, 3), tmp_path, overwrite=True)
    engines.assert_same(UNet2DModel.from_pretrained(tmp_path).state_dict(), usual.state_dict())


def loss_of(model, images):
    return torch.nn.functional.mse_loss(model(images, 3).sample, images)


def a_script(folder, steps):
    size, rank = dist.get_world_size(), dist.get_rank()
    config = engines.config("3-fp32", optimizer=None, gradient_accumulation_steps=1)
    with enabled(), accelerate_on_cpu():
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
        model = UNet2DModel.from_pretrained(folder / "base")
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3))
        if (folder / "state").exists():
            accelerator.load_state(folder / "state")
        for images in torch.load(folder / "data.pt")[model.global_steps : steps]:
            accelerator.backward(loss_of(model, images.chunk(size)[rank]))
            optimizer.step()
        accelerator.save_state(folder / "state")
        usual = {"is_main_process": accelerator.is_main_process, "state_dict": accelerator.get_state_dict(model)}
        accelerator.unwrap_model(model).save_pretrained(folder / "out", **usual)
        accelerator.unwrap_model(model).save_pretrained(folder / "out", variant="last")


@pytest.mark.cpu_only
def test_a_usual_script_trains_on_two_ranks_and_resumes_on_three(on_ranks, tmp_path):
    (plain := hf.randomized(unet())).save_pretrained(tmp_path / "base")
    torch.save(data := torch.rand(4, 6, 3, 4, 4, generator=torch.Generator().manual_seed(0)), tmp_path / "data.pt")
    on_ranks(2, a_script, folder=tmp_path, steps=2)
    on_ranks(3, a_script, folder=tmp_path, steps=4)
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.01, eps=1e-3)
    for images in data:
        optimizer.zero_grad()
        loss_of(plain, images).backward()
        optimizer.step()
    for variant in (None, "last"):
        saved = UNet2DModel.from_pretrained(tmp_path / "out", variant=variant)
        torch.testing.assert_close(saved.state_dict(), plain.state_dict(), rtol=0, atol=1e-5)
