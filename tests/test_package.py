"""The package as users install it, and the scripts as they run them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import zeroload
from zeroload.ops.launch import reserve_port

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_is_light():
    loaded = run(sys.executable, "-c", "import sys, zeroload, zeroload.hf; print(*sys.modules)", cwd=ROOT).split()
    assert not {"torch", "deepspeed", "transformers", "numpy"} & set(loaded)


def test_every_public_name_resolves():
    assert all(getattr(zeroload, name).__name__ == name for name in zeroload.__all__)
    assert not hasattr(zeroload, "absent")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_works_outside_the_checkout(way, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    requirement = f"git+{ROOT.as_uri()}"
    if way == "wheel":
        run("git", "clone", "--quiet", ROOT, tmp_path / "clone")  # A build leaves files behind.
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, tmp_path / "clone")
        (requirement,) = tmp_path.glob("zeroload-*.whl")
    run(*pip, "install", "--no-deps", "--target", tmp_path / "site", requirement)
    program = """if True:
        import sys, torch, zeroload
        saved, loaded = torch.nn.Linear(3, 5), torch.nn.Linear(3, 5)
        zeroload.save(saved, "out")
        zeroload.load(loaded, "out")
        assert torch.equal(saved.weight, loaded.weight)
        [getattr(zeroload, name) for name in zeroload.__all__]
        print(*(module.__file__ for name, module in sys.modules.items() if name.startswith("zeroload")))
    """
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert all(Path(file).is_relative_to(tmp_path) for file in run(sys.executable, "-c", program, **outside).split())
    assert run(tmp_path / "site" / "bin" / "zeroload", "inspect", "out", **outside).endswith("whole\n")
    assert (tmp_path / "site/zeroload/py.typed").exists()
    launcher = [BIN / "torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", reserve_port()]
    script = shutil.copy(ROOT / "scripts/unchanged.py", tmp_path)
    assert "the same weights" in run(*launcher, "-m", "zeroload.run", script, "exported", **outside)


@pytest.mark.slow
@pytest.mark.xdist_group("jobs")
def test_the_demo():
    output = run(ROOT / "scripts" / "demo", env=os.environ | {"ZEROLOAD_VENV": sys.prefix})
    assert all(text in output for text in ("torch.Size([0])", "gave back the same weights", "bit for bit"))


@pytest.mark.slow
@pytest.mark.xdist_group("jobs")
def test_gpt2_on_8_ranks_under_the_deepspeed_launcher(tmp_path):
    def script(ranks, name, *arguments):
        launcher = [BIN / "deepspeed", "--num_gpus", ranks, "--master_port", reserve_port()]
        return run(*launcher, ROOT / "scripts" / name, model, *arguments, env=os.environ | {"OMP_NUM_THREADS": "1"})

    model, log = "openai-community/gpt2", tmp_path / "log"
    log.write_text(script(8, "load.py"))
    assert "by the direct method" in log.read_text()
    script(3, "export.py", tmp_path / "out", "--max-shard-size", "200MB")
    assert "bit for bit" in run(sys.executable, ROOT / "scripts" / "compare.py", model, log, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.xdist_group("jobs")
def test_the_benchmark_runs_and_its_results_are_right(tmp_path):
    tables = run(sys.executable, ROOT / "scripts" / "benchmark.py", "--tiny", "--repeats", "1", "--folder", tmp_path)
    assert all(
        peer in tables for peer in ("GatheredParameters", "save_16bit_model", "zero_to_fp32", "ds_to_universal", "S3")
    )
