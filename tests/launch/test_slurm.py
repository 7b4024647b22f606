"""Every recipe in launch/, on a real two-node SLURM cluster, changed only where a user would change it."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.launch.test_launchers import HELLO, places
from tests.support.cluster import ROOT, Cluster, run_together, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("jobs")]
LAUNCH = ROOT / "launch"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    config = GPT2Config(vocab_size=101, n_embd=10, n_head=2, n_layer=1, bos_token_id=0, eos_token_id=0, **dropouts)
    GPT2LMHeadModel(config).save_pretrained(folder := tmp_path_factory.mktemp("tiny"))
    return folder


@pytest.fixture(scope="module")
def gpt2():
    from huggingface_hub import snapshot_download

    return snapshot_download("openai-community/gpt2", allow_patterns=["config.json", "model.safetensors"])


def config(folder, name="zero3.json", **changes):
    (folder / name).write_text(json.dumps(json.loads((LAUNCH / name).read_text()) | {"train_batch_size": 4} | changes))
    return folder / name


def submit(cluster, folder, name, tasks=1, **settings):
    """Edit the lines at the top of a recipe for these nodes, which have no GPUs, and submit it."""
    top, line, rest = (LAUNCH / name).read_text().partition("# Nothing below needs changing.")
    top = re.sub(r"#SBATCH --gpus.*\n", "", top).replace("--ntasks-per-node=8", f"--ntasks-per-node={tasks}")
    top = re.sub(r"--cpus-per-task=\d+", "--cpus-per-task=2", top)
    for variable, value in settings.items():
        top, count = re.subn(rf"(?m)^{variable}=.*", f"{variable}={value}", top)
        assert count == 1
    (folder / name).write_text(top + line + rest)
    (log := folder / "log").touch()
    return cluster.submit(folder / name, log), log


def training(model, settings, output, steps=1, script="launch/train.py"):
    return f"{script} --model {model} --config {settings} --output {output} --steps {steps}"


def assert_trained_from(export, source, steps=1):
    """An Adam step moves a weight by about the rate, which no misplaced or unloaded slice would be within."""
    from transformers import GPT2LMHeadModel

    new, old = (GPT2LMHeadModel.from_pretrained(path, dtype=torch.float32).state_dict() for path in (export, source))
    moved = max((new[name] - old[name]).abs().max().item() for name in old)
    assert 1e-5 < moved < 3e-5 * steps


@pytest.mark.parametrize("shared", [True, False], ids=["shared", "no-shared-disk"])
def test_gpt2_loads_trains_and_exports_on_2_nodes_of_2_tasks(cluster, gpt2, shared, tmp_path):
    model, output = (gpt2, tmp_path) if shared else (cluster.scratch / "gpt2", cluster.scratch / "run")
    if not shared:
        shutil.copytree(gpt2, cluster.disk("n01") / "gpt2")
    script = f"{'-m zeroload.run' * shared} tests/launch/counted.py"
    command = training(model, config(tmp_path, bf16={"enabled": False}), output, script=script)
    log = cluster.finish(*submit(cluster, tmp_path, "srun.sbatch", tasks=2, TRAIN=f"({command})"))

    counts = json.loads(re.search("counts: (.*)", log)[1])
    assert [rank["node"] for rank in counts] == ["n01", "n01", "n02", "n02"]
    carried, held = max(rank["carried"] for rank in counts), [rank["held"] for rank in counts]
    print(f"carried {carried:,} bytes; n02 holds {sum(held[2:]):,} of {sum(held):,}")
    assert carried < 0.01 * sum(held) if shared else 0.99 * sum(held[2:]) < carried < 1.1 * sum(held[2:])
    export = tmp_path / "export" if shared else cluster.disk("n01") / "run/export"
    assert_trained_from(export, gpt2)
    assert not (cluster.disk("n02") / "run").exists()
    for folder in (export, cluster.disk("n01") / "gpt2"):
        shutil.rmtree(folder, ignore_errors=True)


@pytest.mark.parametrize(
    ("name", "settings", "ranks"),
    [
        ("mpi.sbatch", {}, 2),
        ("mpi.sbatch", {"MPIRUN": "(mpirun.openmpi --allow-run-as-root)"}, 2),
    ],
    ids=["mpich", "open-mpi"],
)
def test_the_other_recipes(cluster, tiny, name, settings, ranks, tmp_path):
    command = training(tiny, config(tmp_path), tmp_path)
    log = cluster.finish(*submit(cluster, tmp_path, name, TRAIN=f"({command})", **settings))
    assert f"step 1 on {ranks} ranks" in log
    assert_trained_from(tmp_path / "export", tiny)


def test_under_torchrun_a_warning_to_the_task_alone_reaches_the_ranks(cluster, tiny, tmp_path):
    """proctrack/cgroup signals no process that a task has started."""
    command = training(tiny, config(tmp_path), tmp_path, steps=1000)
    job, log = submit(cluster, tmp_path, "torchrun.sbatch", RANKS_PER_NODE=2, TRAIN=f"({command})")
    wait_until(lambda: "step 1 on" in log.read_text() or cluster.state(job) == "FAILED", log.read_text)
    processes = [line.split() for line in cluster.run("scontrol", "listpids", f"{job}.0", node="n02").splitlines()]
    (task,) = (pid for pid, _, _, local_id, _ in processes if local_id == "0")
    cluster.run("kill", "-USR1", task, node="n02")
    text = cluster.finish(job, log)
    assert "step 1 on 4 ranks" in text
    stopped = re.search(r"stopped after step (\d+)", text)[1]
    assert (tmp_path / "checkpoints/latest").read_text().strip() == f"step{stopped}"


def test_the_hostfile_and_the_offload_config(cluster, tiny, tmp_path):
    hostfile = tmp_path / "hostfile"
    hostfile.write_text((LAUNCH / "hostfile").read_text().replace("node0", "n0").replace("slots=8", "slots=1"))
    launcher = f"deepspeed --hostfile {hostfile} --no_ssh --master_addr n01 --node_rank".split()
    command = training(tiny, config(tmp_path, "zero3-offload.json"), tmp_path).split()
    logs = run_together(*(cluster.command(node, *launcher, at, *command) for at, node in enumerate(["n01", "n02"])))
    assert "step 1 on 2 ranks" in logs[0]
    assert_trained_from(tmp_path / "export", tiny)


def test_a_preempted_job_resumes_on_fewer_nodes_as_if_unbroken(cluster, tiny, tmp_path):
    steps, settings = 100, config(tmp_path, bf16={"enabled": False}, train_batch_size=2)
    command = f"(launch/train.py --model {tiny} --config {settings} --steps {steps} --save-every 1000)"
    job, log = submit(cluster, tmp_path, "preemptible.sbatch", RANKS_PER_NODE=1, TRAIN=command, OUTPUT=tmp_path / "run")
    wait_until(lambda: "step 1 on" in log.read_text() or cluster.state(job) == "FAILED", log.read_text)
    assert "step 1 on 2 ranks" in log.read_text()
    cluster.run("scancel", "--signal=USR1", job)
    cluster.run("scontrol", "update", "NodeName=n01", "State=DRAIN", "Reason=test")
    try:
        wait_until(lambda: cluster.state(job) not in ("RUNNING", "COMPLETING"), log.read_text)
        assert cluster.state(job) == "PENDING", log.read_text()
        # SLURM would wait two minutes. It needs a moment, or the node takes the new launch for the old one.
        cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now+4")
        text = cluster.finish(job, log)
    finally:
        cluster.run("scontrol", "update", "NodeName=n01", "State=RESUME")
    stopped = int(re.search(r"stopped after step (\d+)", text)[1])
    done = [(int(step), int(ranks)) for step, ranks in re.findall(r"step (\d+) on (\d+) ranks", text)]
    assert done == [(step, 2 if step <= stopped else 1) for step in range(1, steps + 1)]

    cluster.run("python", *training(tiny, settings, tmp_path / "unbroken", steps).split(), node="n01")
    resumed, unbroken = (load_file(tmp_path / run / "export/model.safetensors") for run in ("run", "unbroken"))
    # Not the attention's bias: part of its gradient is only rounding, which Adam scales up.
    for name in (name for name in unbroken if not name.endswith("c_attn.bias")):
        torch.testing.assert_close(resumed[name], unbroken[name], rtol=0, atol=2e-6)


def test_srun_with_ranks_dealt_out_in_turn_on_hosts_whose_names_lead_to_loopback(cluster, tmp_path):
    script = tmp_path / "task"
    script.write_text(
        'sed "s/.* $(hostname)$/127.0.1.1 $(hostname)/" /etc/hosts > /run/hosts.$$\n'
        f"mount --bind /run/hosts.$$ /etc/hosts && exec python {HELLO}\n"
    )
    output = cluster.run("srun", "-N2", "-n3", "-m", "cyclic", "unshare", "--mount", "sh", "-e", script)
    assert places(output) == [("n01", 0), ("n02", 0), ("n01", 1)]
