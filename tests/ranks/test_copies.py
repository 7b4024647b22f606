"""Ranks that have their own copies of a source never mix different ones."""

import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import zeroload
from tests.support.engines import all_raise
from tests.support.hosts import spread
from zeroload import RankError
from zeroload.ops.sources import fingerprints


@pytest.mark.ranks(3, hardware="cpu")
def test_copies_that_differ_in_one_or_two_values(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_CHUNK_BYTES", 20_000)
    host, model = spread(monkeypatch, "aab", tmp_path), nn.Embedding(1001, 13)

    def sources(change):
        values = torch.arange(13_013.0)
        if host == "b":
            values[list(change)] = torch.tensor([*change.values()])
        state = {"weight": values.view(1001, 13)}
        dist.barrier()
        if dist.get_rank():
            save_file(state, "w.safetensors")
            os.utime("w.safetensors", (1, 1))
        dist.barrier()
        return "w.safetensors", state

    for source in sources({}):
        assert zeroload.load(model, source).method == "direct"
    for change in ({777: 0.0}, {9990: 0.0}, {5100: 5102.0, 5102: 5100.0}, {100: 2148.0, 2148: 100.0}):
        for source in sources(change):
            with all_raise(RankError, r"different weights as source 1 of 1 \(ranks 0-1 against rank 2\)"):
                zeroload.load(model, source)
    assert torch.equal(model.weight.flatten(), torch.arange(13_013.0))
