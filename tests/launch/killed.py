"""A job that restarts unattended, and is killed at a random moment of each of its first starts.

    python tests/launch/killed.py FOLDER KILLS STEPS

It runs torchrun in this process, after the slow imports, so that the ranks fork and a restart takes no time.
"""

import os
import random
import signal
import sys
import threading
from pathlib import Path

import deepspeed.compile.backend  # noqa: F401
import torch
import torch._dynamo  # It fails if first imported inside zero.Init.
import torch.distributed as dist
import torch.distributed.run

import zeroload
from tests.support import damage, engines, training
from zeroload.ops.launch import reserve_port

folder, kills, steps = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])


def kill(start):
    (folder / f"kill{start}").touch()
    os.kill(os.getpid(), signal.SIGKILL)


def train(start):
    rng, run = random.Random(start), folder / "run"
    zeroload.init_distributed()
    engine = training.start("3-bf16", training.Dropping, seed=start, scheduler=None)
    is_doomed, victim, seconds = start < kills, rng.randrange(2), rng.uniform(0, 0.6)
    with engines.on_first_rank() as first:
        if first and start % 3 == 2 and len(list(run.glob("step*/.zeroload-tag"))) > 1:
            newest = run / (run / "latest").read_text()
            if not (folder / newest.name).exists():  # Once each, or it would be mended.
                (folder / newest.name).touch()
                damage.flip(rng.choice(sorted(newest.rglob("[mo]*.safetensors"))))
    if is_doomed and dist.get_rank() == victim:
        threading.Timer(seconds, kill, [start]).start()

    if not (report := zeroload.resume(engine, run, missing_ok=True, fallback=True)):
        zeroload.load(engine, training.weights(training.Dropping))
        torch.manual_seed(dist.get_rank())
    elif report.passed_over and first:
        print("\npassed over:", *report.passed_over, flush=True)
    while engine.global_steps < steps:
        engines.step(engine)
        zeroload.save(engine, run, resumable=True, tag=f"step{engine.global_steps}", keep=3)
    if is_doomed:
        signal.pause()
    masters = engines.masters(engine)
    if first:
        torch.save((start, masters), folder / "result")


if start := os.environ.get("TORCHELASTIC_RESTART_COUNT"):
    train(int(start))
else:
    where = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {reserve_port()}"
    how = f"--max-restarts {kills} --start-method fork --run-path"
    torch.distributed.run.main([*where.split(), *how.split(), __file__, *sys.argv[1:]])
