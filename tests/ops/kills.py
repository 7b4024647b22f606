"""Kills real two-rank saves, and after each kill reads the folder with zeroload and with transformers.

    python -m tests.ops.kills each FOLDER      before each filesystem operation of each rank, in turn
    python -m tests.ops.kills soak FOLDER N    N times, at random moments

It is a program of its own so that it can import everything once, and fork new ranks for every kill.
"""

import builtins
import gc
import itertools
import logging
import multiprocessing
import multiprocessing.connection
import os
import random
import shutil
import signal
import socket
import sys
import time
from collections import Counter
from pathlib import Path

import deepspeed
import deepspeed.compile.backend  # The first engine would import it, in each rank.
import torch
import torch._dynamo  # It fails if first imported inside zero.Init.
import torch.distributed as dist
import transformers

import zeroload
from zeroload.formats import detect
from zeroload.ops.save import save

OPERATIONS = ("mkdir", "open", "ftruncate", "pwrite", "fsync", "close", "link", "rename", "replace", "unlink", "rmdir")
ONE, TWO, THREE = ({"max_shard_size": size} for size in ("5GB", 800, 500))
TORCH, RESUMABLE = {"format": "torch"}, {"resumable": True}
TAGGED = RESUMABLE | {"keep": 1}
NO_TOKENS = {"bos_token_id": 0, "eos_token_id": 0}
CONFIG = transformers.GPT2Config(n_layer=0, n_head=1, n_embd=10, vocab_size=17, n_positions=13, **NO_TOKENS)
FORK = multiprocessing.get_context("fork")
# The old save's options, the new one's, whether the ranks are on two hosts, and the ranks that are killed.
CHANGES = [
    (TWO, TWO, False, (0, 1)),
    (THREE, TWO, True, (0, 1)),
    (ONE, TWO | TORCH, False, (0,)),
    (TWO | TORCH, ONE, False, (0,)),
    (RESUMABLE, RESUMABLE, True, (0,)),
    (TAGGED, TAGGED, True, (0,)),
]


def weights(version):
    torch.manual_seed(version)
    return {name: value.uniform_() for name, value in transformers.GPT2Model(CONFIG).state_dict().items()}


def version_in(folder, candidates):
    newest = folder / (folder / "latest").read_text() if (folder / "latest").exists() else folder
    with zeroload.open(folder) as checkpoint:
        readings = [dict(checkpoint), transformers.GPT2Model.from_pretrained(newest).state_dict()]
    for version in candidates:
        truth = weights(version)
        if all(read.keys() == truth.keys() and all(torch.equal(read[n], truth[n]) for n in truth) for read in readings):
            assert_training_state_belongs(folder, version)
            return version
    raise AssertionError(f"{folder} holds none of the versions {candidates}: {sorted(os.listdir(folder))}")


def assert_training_state_belongs(folder, version):
    catalog, training = detect.read_run(folder)
    assert not catalog.notes
    if training:
        assert training.record.global_steps == version
        for moment in training.moments["exp_avg"].values():
            values = torch.empty(moment.numel)
            moment.read(0, values.view(torch.uint8).numpy().data)
            assert (values == version).all()
    catalog.close()


def trained(model, version):
    optimizer = {"type": "Adam", "params": {"lr": 0, "torch_adam": True}}
    zero = {"stage": 3, "reduce_bucket_size": 1000}
    settings = {"train_batch_size": 2, "optimizer": optimizer, "zero_optimization": zero}
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=settings)[0]
    engine.backward(engine(torch.tensor([[1, 2]])).last_hidden_state.sum())
    engine.step()
    engine.global_steps = version
    for state in engine.optimizer.optimizer.state.values():
        state["exp_avg"].fill_(version)
    return engine


def save_on_rank(rank, folder, version, options, two_hosts, before_operation, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    if hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    store = dist.TCPStore("127.0.0.1", pipe.recv() if rank else 0, 2, rank == 0, wait_for_workers=False)
    if rank == 0:
        pipe.send(store.port)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    zeroload.init_distributed()
    model = transformers.GPT2Model(CONFIG)
    model.load_state_dict(weights(version))
    if "resumable" in options:
        model = trained(model, version)
    else:
        deepspeed.zero.Init(module=model, dtype=torch.float32)
    if two_hosts:
        socket.gethostname = lambda: f"host{rank}"

    def watched(real):
        return lambda *arguments, **keywords: (before_operation(rank), real(*arguments, **keywords))[1]

    for module, name in [*((os, name) for name in OPERATIONS), (builtins, "open")]:
        setattr(module, name, watched(getattr(module, name)))
    pipe.send("saving")
    save(model, folder, tag=f"v{version}" if "keep" in options else None, overwrite=True, **options)
    pipe.send("saved")
    signal.pause()


def attempt(folder, version, options, two_hosts=False, before_operation=lambda rank: None, seconds=120):
    """Save until a rank dies or time is up, and kill what is left. Returns the seconds taken if the save ended."""
    pipes, theirs = zip(FORK.Pipe(), FORK.Pipe(), strict=True)
    arguments = (folder, version, options, two_hosts, before_operation)
    ranks = [FORK.Process(target=save_on_rank, args=(rank, *arguments, theirs[rank])) for rank in (0, 1)]
    deaths = []

    def hear(pipe, seconds=120):
        return multiprocessing.connection.wait([pipe, *deaths], seconds) and pipe.poll() and pipe.recv()

    try:
        for process in ranks:
            process.start()
            deaths.append(process.sentinel)
        pipes[1].send(hear(pipes[0]))
        assert hear(pipes[0]) == "saving"
        started = time.monotonic()
        return hear(pipes[0], seconds) and time.monotonic() - started
    finally:
        for process in ranks:
            process.kill()
        for process in ranks:
            process.join()
        assert -signal.SIGKILL in [process.exitcode for process in ranks], "the save failed by itself"


def assert_tidy(folder):
    assert not [name for name in os.listdir(folder) if name.startswith((".", "interim"))], os.listdir(folder)


def each(root):
    kills = 0
    for number, (old, new, two_hosts, victims) in enumerate(CHANGES):
        start, folder = root / f"old{number}", root / f"new{number}"
        assert attempt(start, 0, old)
        for victim in victims:
            seen = []
            for moment in itertools.count():
                shutil.rmtree(folder, ignore_errors=True)
                shutil.copytree(start, folder)

                def kill(rank, calls=itertools.count(), victim=victim, moment=moment):  # noqa: B008
                    if rank == victim and next(calls) == moment:
                        os.kill(os.getpid(), signal.SIGKILL)

                ended = attempt(folder, 1, new, two_hosts, kill)
                seen.append(version_in(folder, [0, 1]))
                if ended:
                    break
                kills += 1
            assert seen == sorted(seen) and seen[-1] == 1 and (victim or seen[0] == 0), seen
            assert_tidy(folder)
            print(f"{old} to {new}, rank {victim}: {seen.count(0)} old, {seen.count(1) - 1} new", flush=True)
    print(f"kills: {kills}")


def soak(folder, kills):
    """Always into the same folder, so that each save also meets what the dead ones left."""
    chance, current, found = random.Random(0), 0, Counter()
    kinds = [THREE, TWO, ONE, THREE | TORCH, TWO | TORCH, TORCH, RESUMABLE | TWO]

    def dawdle(rank):
        time.sleep(0.001)  # So that most of the time goes to the filesystem's part of a save.

    seconds = attempt(folder, 0, THREE, before_operation=dawdle)
    for version in itertools.count(1):
        ended = attempt(
            folder, version, chance.choice(kinds), chance.random() < 0.5, dawdle, chance.uniform(0, seconds)
        )
        current = version_in(folder, [version] if ended else [current, version])
        # Keep the moments around the switch, however fast the machine is just now.
        seconds *= 0.9 if ended else 1.04
        found["ended" if ended else "new" if current == version else "old"] += 1
        if found["old"] + found["new"] == kills:
            break
    assert attempt(folder, 0, THREE)
    assert version_in(folder, [0]) == 0
    assert_tidy(folder)
    print(f"kills: {kills}, {dict(found)}")
    assert found["old"] and found["new"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    deepspeed.utils.logger.setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()
    save(transformers.GPT2Model(CONFIG), Path(sys.argv[2]) / "imports")
    assert deepspeed.ops.__compatible_ops__  # Else every rank would spend seconds finding them.
    gc.freeze()
    each(Path(sys.argv[2])) if sys.argv[1] == "each" else soak(Path(sys.argv[2]) / "out", int(sys.argv[3]))
