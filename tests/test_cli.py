"""The command, and the examples in its pages."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.formats import runs
from tests.formats.helpers import assert_same, raw, saved, weights
from tests.support import engines
from tests.support.models import Net
from zeroload.cli import main

DOCS = Path(__file__).parents[1] / "docs"
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs in `tmp_path`, and gives the exit code, the output and the errors."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        try:
            code = main(shlex.split(line, comments=True))
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


def test_inspect(command):
    tied = torch.ones(2, 3)
    saved("w", {"a": tied, "b": tied, "c": torch.ones(5, dtype=torch.int8), "_extra_state": 1})
    code, out, _ = command("inspect w")
    assert code == 0
    assert re.search(r"^b +float32 +\[2, 3\] +tied to a$", out, re.MULTILINE)
    assert out.endswith("6 float32, 5 int8\nsize:     29 B\nwhole\n")
    facts = json.loads(command("inspect w --json")[1])
    assert (facts["status"], facts["format"], facts["bytes"], facts["extra_state"]) == (
        "whole",
        "torch",
        29,
        ["_extra_state"],
    )
    assert facts["tensors"]["c"] == {"dtype": "int8", "shape": [5], "bytes": 5}


@pytest.mark.parametrize(
    ("change", "quick", "thorough", "named"),
    [
        ({"embed.weight": torch.ones(0)}, "hollow", "hollow", "embed.weight"),
        ({"device_marker": torch.ones(0)}, "whole", "whole", ""),
        ({"sparse": torch.eye(2).to_sparse()}, "incomplete", "incomplete", "sparse"),
        ({"bad": torch.tensor([1, torch.nan]).bfloat16()}, "whole", "damaged", "NaN or inf: bad"),
        ({"bad": torch.tensor([torch.inf]).to(torch.float8_e5m2)}, "whole", "damaged", "NaN or inf: bad"),
        (lambda data: data.replace(raw(weights()["layer1.weight"]), bytes(140)), "whole", "damaged", "checksum"),
        (lambda data: data[:-9], "damaged", "damaged", "truncated"),
    ],
)
def test_inspect_says_what_is_wrong(command, change, quick, thorough, named):
    path = saved(Path("w"), weights() if callable(change) else weights() | change)
    if callable(change):
        path.write_bytes(change(path.read_bytes()))
    for option, status in [("", quick), ("--check", thorough)]:
        code, out, _ = command(f"inspect w {option}")
        assert (code, out.splitlines()[-1].partition(":")[0]) == (int(status != "whole"), status)
        assert json.loads(command(f"inspect w --json {option}")[1])["status"] == status
    assert named in out.splitlines()[-1]


def test_the_version_is_the_changelogs(command):
    version = re.search(r"^## (.*)", (DOCS.parent / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert command("--version")[:2] == (0, f"zeroload {version}\n")


def test_convert_options(command):
    saved("w", {"ema": {f"m.{name}": value for name, value in weights().items()}, "model": weights(1)})
    save_file({"extra": torch.ones(1)}, "base")
    options = (
        "--key ema --rename m.= --exclude 'layer[01]*' --base base --dtype bf16 --format torch --max-shard-size 80"
    )
    assert command(f"convert w out {options}")[0] == 0
    shards = [torch.load(path) for path in sorted(Path("out").glob("*.bin"))]
    assert [list(shard) for shard in shards] == [["extra", "layer2.weight"], ["layer3.weight"]]
    assert_same(shards[1], {"layer3.weight": weights()["layer3.weight"].bfloat16()})


@pytest.mark.parametrize(
    ("a", "b", "options", "code", "text"),
    [
        (torch.tensor([1.5, torch.nan, 0.0]), torch.tensor([1.5, torch.nan, -0.0]).bfloat16(), "", 0, "another dtype"),
        (torch.tensor([1.0, 2.0]), torch.tensor([1.25, 1.5]), "", 1, "x: differs by up to 0.5"),
        (torch.tensor([1.0, 2.0]), torch.tensor([1.25, 1.5]), "--atol 0.5", 0, "largest difference is 0.5, in x"),
        (torch.tensor([1.0]), torch.tensor([torch.nan]), "--atol 1e9", 1, "up to inf"),
        (torch.tensor([2**60]), torch.tensor([2**60 + 1]), "", 1, "up to 1"),
        (torch.tensor([0], dtype=torch.uint8), torch.tensor([255], dtype=torch.uint8), "", 1, "up to 255"),
        (torch.tensor([True]), torch.tensor([False]), "", 1, "up to 1"),
        (torch.tensor([3 + 4j]), torch.tensor([0j]), "", 1, "up to 5"),
        (torch.ones(2, 3), torch.ones(3, 2), "", 1, "x: shape [2, 3] against [3, 2]"),
        (torch.ones(1), {"y": torch.ones(1)}, "", 1, "x: only in A\nx.y: only in B"),
        ({"_extra_state": {"a": 1, "b": 2}}, {"_extra_state": {"b": 2, "a": 1}}, "", 0, "equal"),
        ({"_extra_state": [1]}, {"_extra_state": [2]}, "", 1, "extra state differs"),
        (torch.ones(1), torch.ones(1).to_sparse(), "", 2, "x: unreadable"),
    ],
)
def test_diff(command, a, b, options, code, text):
    saved("a", {"x": a})
    saved("b", {"x": b})
    outcome = command(f"diff a b {options}")
    assert outcome[0] == code
    assert text in outcome[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required"),
        ("inspect ./absent", "no file or folder at ./absent"),
        ("inspect w --key nope", "no key 'nope'"),
        ("inspect w --tag t", "Leave --tag 't' out"),
        ("inspect ftp://127.0.0.1/w", "can't reach ftp://"),
        ("convert w", "required: destination"),
        ("convert w out --dtype int4", "int4"),
        ("convert w out --max-shard-size huge", "huge"),
        ("convert w out --include typo", "no name matches 'typo'"),
        ("convert w w/below/out", "Not a directory"),
        ("diff w empty", "empty is empty"),
        ("diff w w --atol -1", "--atol"),
    ],
)
def test_a_mistake_is_one_line(command, line, message):
    saved("w", weights())
    Path("empty").touch()
    code, out, err = command(line)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_names_from_a_file_cannot_steer_the_terminal(command):
    saved("w", {"a\x1b[2J\n\x9b\N{RIGHT-TO-LEFT OVERRIDE}\ud800.weight": torch.ones(0)})
    saved("other", {})
    for line in ("inspect w", "inspect w --json", "inspect w --key k", "diff w other", "convert w out"):
        text = "".join(command(line)[1:])
        assert "[2J\\n" in text
        assert text.replace("\n", "").isprintable()


@pytest.fixture(scope="module")
def run(on_ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "run"
    on_ranks(2, runs.train, folder=folder, setup="2-fp16")
    return folder


def test_a_deepspeed_checkpoint_needs_no_heavy_import(run, tmp_path):
    for arguments in (["inspect", run], ["convert", run, "w.safetensors"], ["diff", run, "w.safetensors"]):
        line = [sys.executable, "-X", "importtime", "-m", "zeroload", *arguments]
        done = subprocess.run(line, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True, check=True)
        assert "zeroload.cli" in done.stderr
        heavy = "torch|deepspeed|huggingface_hub" + "|numpy" * (arguments[0] == "inspect")
        assert not re.search(rf"\| +({heavy})$", done.stderr, re.MULTILINE)
    expected = runs.truth(run)
    del expected["head.weight"]
    assert_same(load_file(tmp_path / "w.safetensors"), expected)


def test_a_closed_pipe_is_quiet(tmp_path):
    saved(tmp_path / "w", weights())
    reader, writer = os.pipe()
    os.close(reader)
    line = [sys.executable, "-m", "zeroload", "inspect", tmp_path / "w"]
    done = subprocess.run(line, env=ENVIRONMENT, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)


def run_python_examples(folder, blocks):
    """On each rank, with the names that the pages take as given."""
    before = os.getcwd()
    os.chdir(folder)
    try:
        for block in blocks:
            exec(block, {"Net": Net, "config": engines.config("3-bf16"), "engine": engines.engine("3-bf16")})
    finally:
        os.chdir(before)


@pytest.mark.parametrize("page", ["command-line.md", "deepspeed-checkpoints.md", "formats.md"])
def test_the_examples_run(page, run, command, on_ranks, tmp_path):
    Path("run").symlink_to(run)
    saved("base.bin", Net().state_dict())
    saved("training.pt", {"model": weights(), "ema": weights(1)})
    lines = [line for block in examples(page, "sh") for line in block.splitlines()]
    for line in lines:
        code, _, err = command(line.removeprefix("zeroload "))
        assert code == (1 if "exit 1" in line else 0), err
    if blocks := examples(page, "python"):
        on_ranks(1, run_python_examples, folder=tmp_path, blocks=blocks)
    assert lines or blocks
