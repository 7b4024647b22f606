"""The examples in docs/clusters.md."""

import signal

import pytest
import torch
import torch.distributed as dist

from tests.support import engines
from tests.support.models import Net, weights
from tests.support.training import progress, start
from tests.test_docs import examples


@pytest.mark.ranks(2, hardware="cpu")
def test_a_warning_that_reaches_one_rank_stops_all_at_one_step(tmp_path, monkeypatch):
    def run(warned_in_step=None):
        def forward(*_):
            if dist.get_rank() == 1 and engine.global_steps + 1 == warned_in_step:
                signal.raise_signal(signal.SIGUSR1)

        engine = start("3-bf16")
        engine.register_forward_hook(forward)
        names = {"engine": engine, "batches": [Net.batch()] * 5}
        for example in examples("docs/clusters.md"):
            exec(example, names)
        return engine

    monkeypatch.chdir(tmp_path)
    engines.written(tmp_path / "pytorch_model.bin", torch.save, weights())
    unbroken = run()
    assert run(warned_in_step=3).global_steps == 3
    assert (tmp_path / "run/latest").read_text() == "step3"
    engines.assert_same(progress(run()), progress(unbroken))
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
