"""Pools of real DeepSpeed ranks over gloo. They fork from a server that has done the slow imports once."""

import multiprocessing
import multiprocessing.connection
import os
import time

import psutil
import pytest

from zeroload.ops.launch import reserve_port

_TEST_SECONDS = 300
# After one rank has failed, the others mostly wait for it in vain.
_AFTER_FAILURE_SECONDS = 5
# Process groups that tests leave behind keep threads that poll, even while their pool is idle.
_MOST_THREADS = 100
# Each rank would import these with its first engine. The server passes over those that a release lacks.
_LATE_IMPORTS = [
    "deepspeed.compile.backend",
    "deepspeed.moe.ep_router",
    "deepspeed.runtime.zero.muon.original_muon",
    "torch._inductor.compile_fx",
    "torch.utils.cpp_extension",
]
TEST_MODULES = set()
"""Those whose tests will run on ranks. The server imports them, so that no rank has to."""


def check_descriptor(descriptor):
    """In place of `os.fsync`, whose waiting no test can see the effect of."""
    os.fstat(descriptor)


def _serve(*arguments):
    from tests.support import rank

    rank.serve(*arguments)


class Pool:
    def __init__(self, size):
        context = multiprocessing.get_context("forkserver")
        on_cpu = os.environ.get("DS_ACCELERATOR") != "cuda"  # Importing DeepSpeed starts CUDA, which can't be forked.
        everything = ["tests.support.rank", *_LATE_IMPORTS, *sorted(TEST_MODULES)]
        context.set_forkserver_preload(everything if on_cpu else ["torch", "torch._dynamo"])
        port = reserve_port()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(rank, size, port, theirs), daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, function, arguments, hardware="cpu"):
        """Each rank's `(succeeded, result or traceback)`."""
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, arguments, hardware))
        outcomes = {}
        deadline = time.monotonic() + _TEST_SECONDS
        while waiting := [pipe for pipe in self.pipes if pipe not in outcomes]:
            ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                break
            for pipe in ready:
                try:
                    outcomes[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    outcomes[pipe] = (None, "died")
                if outcomes[pipe][0] is False:
                    deadline = min(deadline, time.monotonic() + _AFTER_FAILURE_SECONDS)
        return [outcomes.get(pipe, (None, "did not finish")) for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


class Pools:
    def __init__(self):
        self._by_size = {}

    def run(self, size, function, arguments, hardware="cpu"):
        if size not in self._by_size:
            self._by_size[size] = Pool(size)
        outcomes = self._by_size[size].run(function, arguments, hardware)
        failures = {}
        for rank, (succeeded, text) in enumerate(outcomes):
            if not succeeded:
                failures.setdefault(text, []).append(rank)
        if failures:
            self._by_size.pop(size).close()  # Its ranks may be out of step.
            pytest.fail("\n".join(f"--- ranks {ranks}: {text}" for text, ranks in failures.items()), pytrace=False)
        if psutil.Process(self._by_size[size].processes[0].pid).num_threads() > _MOST_THREADS:
            self._by_size.pop(size).close()
        return [result for _, result in outcomes]

    def close(self):
        while self._by_size:
            self._by_size.popitem()[1].close()
