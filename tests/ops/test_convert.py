"""`convert` writes what stock readers read. Its DeepSpeed sources are in formats/test_deepspeed.py."""

import io
import json
import os
import tracemalloc

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.formats.helpers import assert_same, loaded, noise, saved, weights
from tests.formats.runs import tiny_gpt2
from tests.support import internals
from zeroload import CheckpointError, UnsupportedError, convert


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, "fp16", torch.float64, torch.float8_e5m2])
def test_a_cast_is_torchs_and_leaves_integers_alone(tmp_path, monkeypatch, dtype):
    internals.shrink(monkeypatch, chunk_bytes=24)
    floats = {"a": weights()["layer0.weight"].t(), "b": torch.tensor([1.5, -torch.inf]).half(), "c": torch.ones(0, 2)}
    others = {"count": torch.tensor(2**40 + 1), "mask": torch.tensor([True])}
    report = convert(saved(tmp_path / "in", floats | others), tmp_path / "out.safetensors", dtype=dtype)
    target = torch.float16 if dtype == "fp16" else dtype
    expected = {name: value.to(target or value.dtype) for name, value in floats.items()} | others
    assert_same(load_file(tmp_path / "out.safetensors"), expected)
    assert (report.tensors, report.bytes_written) == (5, sum(value.nbytes for value in expected.values()))


def test_filters_see_the_new_names(tmp_path):
    tied = torch.ones(2)
    source = saved(tmp_path / "in", {"m.a": tied, "m.b": tied, "m.c": tied + 1, "other": tied + 2, "m._extra_state": 3})
    convert(source, tmp_path / "out.bin", rename={"m.": "n."}, include="n.*", exclude="n.a")
    assert_same(torch.load(tmp_path / "out.bin"), {"n.b": tied, "n.c": tied + 1, "n._extra_state": 3})


@pytest.mark.parametrize(
    ("state", "dtype", "error", "message"),
    [
        (
            {"a": torch.tensor([7e4]), "ok": torch.ones(1), "b": torch.tensor([-7e4])},
            "fp16",
            CheckpointError,
            "inf in: a, b",
        ),
        (
            {"l.weight": torch.ones(2).to(torch.float8_e4m3fn), "l.scale": torch.ones(1)},
            "bf16",
            UnsupportedError,
            "scale",
        ),
        ({"embed.weight": torch.ones(0), "b": torch.ones(2)}, None, CheckpointError, r"hollow.*embed\.weight"),
        ({"a": torch.eye(2).to_sparse(), "b": torch.ones(2)}, None, CheckpointError, r"a \(it is a sparse"),
        ({"epoch": 3}, None, CheckpointError, "nothing to write"),
        (weights(), torch.int8, ValueError, "floating-point"),
    ],
    ids=["overflow", "scaled float8", "hollow", "sparse", "no tensors", "integer dtype"],
)
def test_a_refusal_leaves_the_destination_as_it_was(tmp_path, state, dtype, error, message):
    convert(weights(), tmp_path / "out")
    with pytest.raises(error, match=message):
        convert(saved(tmp_path / "in", state), tmp_path / "out", dtype=dtype, overwrite=True)
    assert os.listdir(tmp_path / "out") == ["model.safetensors"]
    assert_same(loaded(tmp_path / "out"), weights())


def test_a_failed_read_stops_every_thread_and_publishes_nothing(tmp_path, monkeypatch):
    def fail(nbytes):
        raise CheckpointError("the disk broke")

    source = saved(tmp_path / "in", weights(count=50))
    internals.before_reading(monkeypatch, fail)
    with pytest.raises(CheckpointError, match="the disk broke"):
        convert(source, tmp_path / "out")
    assert os.listdir(tmp_path) == ["in"]


def test_extra_state_that_is_not_plain_is_left_out_only_if_asked(tmp_path):
    source = saved(tmp_path / "in", weights() | {"a._extra_state": io.BytesIO()})
    with pytest.raises(CheckpointError, match=r"a\._extra_state.*exclude="):
        convert(source, tmp_path / "out.bin")
    convert(source, tmp_path / "out.bin", exclude="a._extra_state")
    assert_same(torch.load(tmp_path / "out.bin"), weights())


@pytest.mark.parametrize("destination", ["in", "out"], ids=["in place", "elsewhere"])
@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_transformers_reads_the_result_in_the_new_dtype(tmp_path, destination, format):
    model = tiny_gpt2()
    model.save_pretrained(tmp_path / "in", max_shard_size=2000)
    for name in ("tokenizer.json", "merges.txt", "notes.txt", "train.py"):
        (tmp_path / "in" / name).write_text(name)
    report = convert(
        tmp_path / "in",
        tmp_path / destination,
        dtype=torch.bfloat16,
        overwrite=True,
        format=format,
        max_shard_size=1000,
    )
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / destination)
    assert_same(again.state_dict(), model.to(torch.bfloat16).state_dict())
    others = {"config.json", "generation_config.json", "tokenizer.json", "merges.txt"}
    others |= {"notes.txt", "train.py"} if destination == "in" else set()
    assert set(os.listdir(tmp_path / destination)) == others | {path.name for path in report.files}


def test_a_config_states_the_dtype_everywhere_and_brings_its_code(tmp_path):
    kept = {"auto_map": {"AutoModel": "net.Net"}, "quantization_config": {"dtype": "float32"}}
    config = kept | {"torch_dtype": "float32", "text": {"dtype": "float32"}, "transformers_weights": "w.safetensors"}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    (tmp_path / "net.py").write_text("raise SystemExit")
    save_file(weights(), tmp_path / "w.safetensors")
    convert(tmp_path, tmp_path / "out", dtype="fp16")
    expected = kept | {"torch_dtype": "float16", "text": {"dtype": "float16"}}
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == expected
    assert (tmp_path / "out" / "net.py").read_text() == "raise SystemExit"


@pytest.mark.parametrize("transposed", [False, True])
def test_memory_does_not_follow_the_tensor(tmp_path, transposed):
    tensor = noise((100, 1000)).repeat(1, 500)
    tensor = tensor.t() if transposed else tensor
    source = saved(tmp_path / "in", {"a": tensor})
    tracemalloc.start()
    try:
        convert(source, tmp_path / "out.safetensors")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < tensor.nbytes / 3
    assert torch.equal(load_file(tmp_path / "out.safetensors")["a"].view(torch.int32), tensor.view(torch.int32))
