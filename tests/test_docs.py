"""The manual's examples, run as they stand. Those of a topic page run in order, after the quick start."""

import contextlib
import io
import os
import re
import shlex
import signal
import sys
from pathlib import Path
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import zeroload
import zeroload.cli
import zeroload.hf
from tests.support import engines
from tests.support.cluster import environment, run_together

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
# These need more than the quick start. The first two run below, and the others beside the tests of their subject.
OWN_TESTS = [
    "quick-start",
    "recipes",
    "frameworks",
    "object-stores",
    "deepspeed-checkpoints",
    "formats",
    "inference-engines",
    "fsdp",
    "quantized",
]


def examples(page, language="python", section=None):
    text = (ROOT / page).read_text()
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def recipe(title, language="python"):
    return "\n".join(examples("docs/recipes.md", language, title))


def in_a_shell(folder, commands):
    loopback = environment(PET_LOCAL_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    return run_together((["bash", "-ec", f"cd {shlex.quote(str(folder))}\n{commands}"], loopback))[0]


@contextlib.contextmanager
def as_a_script(folder):
    """Lets a whole script run on a pool's rank, which must keep its process group and be left with no engine."""

    def initialize(*arguments, original=deepspeed.initialize, **options):
        result = original(*arguments, **options)
        stack.callback(result[0].destroy)
        return result

    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        stack.enter_context(mock.patch.object(dist, "destroy_process_group"))
        stack.enter_context(mock.patch.object(deepspeed, "initialize", initialize))
        yield


def run(example, names):
    if dist.get_rank() == 0 or not example.startswith("# In one process"):
        exec(example, names)
    dist.barrier()
    return names


def quick_start(up_to=None):
    """The names that it has made when it comes to this text."""
    (script,) = examples("docs/quick-start.md")
    names = {}
    exec(script[: script.index(up_to)] if up_to else script, names)
    return names


def test_the_quick_start_runs_as_pasted(tmp_path):
    (script,), (commands,) = examples("docs/quick-start.md"), examples("docs/quick-start.md", "sh")
    (tmp_path / "quick_start.py").write_text(script)
    assert in_a_shell(tmp_path, commands).endswith("whole\n")

    first, plain = torch.load(tmp_path / "pytorch_model.bin"), quick_start("zeroload.init_distributed()")["Net"]()
    plain.load_state_dict(first)
    optimizer = torch.optim.Adam(plain.parameters(), lr=0.01)
    for _ in range(6):
        optimizer.zero_grad()
        ((plain(torch.arange(20)) + plain(torch.arange(20) + 1)) / 2).backward()
        optimizer.step()
    trained = load_file(tmp_path / "trained/model.safetensors")
    for name, expected in plain.named_parameters():  # The script computes in bf16, so it only comes close.
        assert (trained[name] - expected).abs().mean() < (first[name] - expected).abs().mean() / 3


def write_the_files_that_pages_name(names):
    state = torch.load("pytorch_model.bin")
    with engines.on_first_rank() as first:
        if first:
            torch.save(names["Net"](90).state_dict(), "smaller_vocabulary.bin")
            torch.save({name.replace("body.", "encoder."): value for name, value in state.items()}, "old_names.bin")
            save_file({name[5:]: value for name, value in state.items() if name[:5] == "body."}, "body.safetensors")
    names["engine"].save_checkpoint("deepspeed_run")


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page) and Path(page).stem not in OWN_TESTS])
def test_a_page_continues_the_quick_start(page, tmp_path):
    with as_a_script(tmp_path):
        names = quick_start()
        write_the_files_that_pages_name(names)
        for example in examples(page):
            run(example, names)
        run("engine.backward(engine(batches[0])); engine.step()", names)


@pytest.mark.ranks(2, hardware="cpu")
def test_the_loop_that_resumes_finds_its_run_finished(tmp_path):
    with as_a_script(tmp_path):
        jobs = [run(examples("docs/resuming.md")[0], quick_start("for batch in")) for _ in range(2)]
        assert jobs[0]["report"] is None
        assert (jobs[1]["position"], jobs[1]["engine"].global_steps) == (6, 6)
        engines.assert_same(*(engines.masters(job["engine"]) for job in jobs))


def run_resume_py(folder, last_step, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["resume.py", last_step])
    with as_a_script(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        run(recipe("Resume on other ranks"), {})
    return output.getvalue()


@pytest.mark.cpu_only
@pytest.mark.parametrize("launcher", ["pool", pytest.param("torchrun", marks=pytest.mark.slow)])
def test_the_recipe_that_resumes_on_other_ranks(launcher, on_ranks, tmp_path):
    (tmp_path / "resume.py").write_text(recipe("Resume on other ranks"))
    for command in recipe("Resume on other ranks", "sh").splitlines():
        *_, ranks, _, last_step = command.split()
        if launcher == "torchrun":
            output = in_a_shell(tmp_path, command)
        else:
            output = on_ranks(int(ranks), run_resume_py, folder=tmp_path, last_step=last_step)[0]
    assert "Resumed at step 2." in output  # Starting again would end with the same weights.

    torch.manual_seed(0)
    data, plain = torch.randn(1200, 8), nn.Sequential(nn.Linear(8, 3), nn.Tanh(), nn.Linear(3, 8))
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.01)
    for batch in data.split(12)[:6]:
        optimizer.zero_grad()
        nn.functional.mse_loss(plain(batch), batch).backward()
        optimizer.step()
    torch.testing.assert_close(load_file(tmp_path / "run/step6/model.safetensors"), dict(plain.state_dict()))
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["latest", "step4", "step6"]


@pytest.mark.ranks(2, hardware="cpu")
def test_the_recipe_that_replaces_zero_to_fp32(tmp_path):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    with as_a_script(tmp_path):
        quick_start()["engine"].save_checkpoint("run")
        with engines.on_first_rank() as first:
            if first:
                expected = get_fp32_state_dict_from_zero_checkpoint("run")
                exec(recipe("Replace `zero_to_fp32.py`"), {})
                os.rename("fp32", "from_python")
                for command in recipe("Replace `zero_to_fp32.py`", "sh").splitlines():
                    assert zeroload.cli.main(command.split()[1:]) == 0
                engines.assert_same(torch.load("pytorch_model.bin"), expected)
                del expected["head.weight"]
                for folder in ("fp32", "from_python"):
                    engines.assert_same(load_file(f"{folder}/model.safetensors"), expected)


@pytest.mark.ranks(2, hardware="cpu")
def test_a_warning_that_reaches_one_rank_stops_the_recipe_on_all_at_one_step(tmp_path):
    def job(warned_in_step=None):
        def forward(*_):
            if dist.get_rank() == 1 and engine.global_steps + 1 == warned_in_step:
                signal.raise_signal(signal.SIGUSR1)

        torch.manual_seed(0)
        names = quick_start("for batch in")
        engine = names["engine"]
        engine.register_forward_hook(forward)
        run(recipe("Survive pre-emption under SLURM"), names)
        stopped = Path("run/stopped").exists()
        dist.barrier()
        return {"steps": engine.global_steps, "stopped": stopped} | engines.masters(engine)

    with as_a_script(tmp_path):
        unbroken, warned = job(), job(warned_in_step=3)
        assert (warned["steps"], warned["stopped"], Path("run/latest").read_text()) == (3, True, "step3")
        engines.assert_same(job(), unbroken)
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)


def test_the_api_reference_has_every_public_name():
    public = {f"{module.__name__}.{name}" for module in (zeroload, zeroload.hf) for name in module.__all__}
    listed = re.findall(r"^::: (.*)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert set(listed) == public | {"zeroload.lightning.DeepSpeedStrategy"}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    """In the repository, whose anchors may differ from those that `scripts/docs` checks."""
    page = ROOT / page
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
