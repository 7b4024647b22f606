"""A script that knows nothing of zeroload. Without it, the load fails, and neither export nor resume works."""

import argparse

import deepspeed
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("steps", type=int)
parser.add_argument("--local_rank", type=int, required=True)
options = parser.parse_args()

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It needs a compiler.
deepspeed.init_distributed()
config = {
    "train_batch_size": 6,
    "gradient_clipping": 0,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.01, "torch_adam": True}},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 1000},
}
with deepspeed.zero.Init(config_dict_or_path=config):
    model = nn.Sequential(nn.Linear(8, 3), nn.Tanh(), nn.Linear(3, 8))
start = torch.load(f"{options.folder}/start.pt")
model.load_state_dict(start["model"])
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
if engine.load_checkpoint(f"{options.folder}/run")[0]:
    print("resumed at", engine.global_steps)

for batch in start["data"][engine.global_steps : options.steps]:
    batch = batch.chunk(engine.world_size)[engine.global_rank]
    engine.backward(nn.functional.mse_loss(engine(batch), batch))
    engine.step()
engine.save_checkpoint(f"{options.folder}/run")
engine.save_16bit_model(options.folder)
