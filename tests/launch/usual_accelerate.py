"""A script that knows nothing of zeroload. Without it, the load and the export fail, and no other size resumes."""

import os
import sys
from unittest import mock

import deepspeed
import torch
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, PartialState
from torch import nn

folder, steps = sys.argv[1], int(sys.argv[2])
# On a CPU, DeepSpeed would want a compiler, and Accelerate would count one process.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_CPU)).start()

config = {
    "train_micro_batch_size_per_gpu": 6 // int(os.environ["WORLD_SIZE"]),
    "gradient_clipping": 0,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 1000},
}
accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
model = nn.Sequential(nn.Linear(8, 3), nn.Tanh(), nn.Linear(3, 8))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
start = torch.load(f"{folder}/start.pt")
accelerator.unwrap_model(model).load_state_dict(start["model"])
if os.path.isdir(f"{folder}/state"):
    accelerator.load_state(f"{folder}/state")
    print("resumed at", model.global_steps)

for batch in start["data"][model.global_steps : steps]:
    batch = batch.chunk(accelerator.num_processes)[accelerator.process_index]
    accelerator.backward(nn.functional.mse_loss(model(batch), batch))
    optimizer.step()
accelerator.save_state(f"{folder}/state")
accelerator.save_model(model, folder, safe_serialization=False)
