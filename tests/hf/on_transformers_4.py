"""Run by test_models.py, with transformers 4.x first on the path."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

import zeroload.hf
from tests.support import engines
from tests.support import transformers_models as hf
from tests.support.pool import Pools


def load_and_save(folder, kind):
    assert transformers.__version__.startswith("4.")
    truth = hf.tiny(kind)
    source = hf.saved(truth, folder / "in")
    legacy = {name.replace("LayerNorm.weight", "LayerNorm.gamma"): value for name, value in hf.files_of(source).items()}
    engine = engines.initialize(hf.tiny(kind, seed=2))
    zeroload.load(engine, engines.written(folder / "legacy.safetensors", save_file, legacy))
    hf.step(engine)
    zeroload.save(engine, folder / "out", dtype=torch.float32)
    engines.assert_same(hf.files_of(folder / "out"), hf.files_of(source))
    engines.assert_same(hf.plain(type(truth), folder / "out", dtype="auto").state_dict(), truth.state_dict())


def fall_back(folder):
    truth = hf.tiny("llama")
    with pytest.warns(UserWarning, match="from_pretrained to the library's own code"):
        model = hf.partitioned(type(truth), hf.saved(truth, folder), "3-fp32")
    engines.assert_same(hf.gathered(model), hf.gathered(truth))
    with pytest.warns(UserWarning, match="library's own code") as caught:
        zeroload.hf.enable()
    assert any("leaves Trainer" in str(warning.message) for warning in caught)
    zeroload.hf.disable()


if __name__ == "__main__":
    pools, root = Pools(), Path(sys.argv[1])
    try:
        for kind in ("tied", "bert", "t5", "gpt2"):
            pools.run(2, load_and_save, {"folder": root / kind, "kind": kind})
        pools.run(2, fall_back, {"folder": root / "fallback"})
    finally:
        pools.close()
