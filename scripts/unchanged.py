"""A ZeRO-3 script that knows nothing of zeroload. By itself, it fails in `load_state_dict`.

torchrun --standalone --nproc-per-node 2 -m zeroload.run scripts/unchanged.py out
"""

import sys

import deepspeed
import torch

CONFIG = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, "reduce_bucket_size": 1000}}

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # On a CPU, it would need a compiler.
torch.manual_seed(0)
pretrained = torch.nn.Linear(64, 33).state_dict()

deepspeed.init_distributed()
with deepspeed.zero.Init(config_dict_or_path=CONFIG):
    model = torch.nn.Linear(64, 33)
model.load_state_dict(pretrained)
engine, *_ = deepspeed.initialize(model=model, config=CONFIG)
engine.save_16bit_model(sys.argv[1])

if engine.global_rank == 0:
    torch.testing.assert_close(torch.load(f"{sys.argv[1]}/pytorch_model.bin"), pretrained, rtol=0, atol=0)
    print("load_state_dict and save_16bit_model gave back the same weights")
torch.distributed.destroy_process_group()
