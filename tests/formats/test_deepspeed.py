"""Checkpoints of the installed DeepSpeed: whole, damaged, and as people keep them."""

import os
import shutil

import pytest
import torch
import transformers
from torch import nn

import zeroload
from tests.formats import runs
from tests.formats.helpers import assert_same, bytes_read, loaded, read, values, weights, write
from tests.formats.runs import truth
from tests.support import engines
from tests.support.models import Net, Stack
from zeroload import CheckpointError, CheckpointNotFoundError, UnsupportedError
from zeroload.core.runs import Run
from zeroload.formats import rounding
from zeroload.ops import open
from zeroload.ops.convert import convert
from zeroload.transfer.memory import as_stored, as_tensor

TAG = "global_step2"
OPTIMIZER = "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"
STAGE3_MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
MODEL = "mp_rank_00_model_states.pt"
BOTH_STAGES = pytest.mark.parametrize("setup", ["2-bf16", "3-bf16"])


@pytest.fixture(scope="module")
def trained(on_ranks, tmp_path_factory):
    """Each run is made once."""
    made = {}

    def make(setup, ranks=3, **options):
        key = setup, ranks, repr(options)
        if key not in made:
            folder = tmp_path_factory.mktemp("trained") / "run"
            on_ranks(ranks, runs.train, folder=folder, setup=setup, **options)
            made[key] = folder
        return made[key]

    return make


@pytest.fixture
def copy(trained, tmp_path):
    """A run that the test may change."""
    name = "a caf\N{LATIN SMALL LETTER E WITH ACUTE}"
    return lambda setup, **options: shutil.copytree(trained(setup, **options).parent, tmp_path / name) / "run"


@pytest.mark.parametrize("setup", engines.SETUPS)
def test_the_whole_model_and_its_moments(trained, setup):
    run = trained(setup)
    catalog = read(run)
    assert_same(values(catalog), truth(run))
    assert catalog.tensors["head.weight"] is catalog.tensors["embed.weight"]
    assert (catalog.facts.stage, catalog.facts.ranks, catalog.facts.step) == (int(setup[0]), 3, 2)
    assert (catalog.notes, catalog.unreadable, catalog.incomplete) == ([], {}, None)
    if expected := truth(run, "exp_avg"):
        moments = catalog.training().moments["exp_avg"]
        assert_same({name: as_tensor(moments[name]) for name in moments if name != "head.weight"}, expected)


@BOTH_STAGES
def test_every_run_of_every_tensor(trained, setup):
    expected = truth(trained(setup))
    for name, stored in read(trained(setup)).tensors.items():
        for run in [run for length in (1, 4, 30) for run in Run(0, stored.numel).chunks(length)]:
            part = torch.empty(run.length, dtype=expected[name].dtype)
            stored.read(run.offset, part.view(torch.uint8).numpy().data)
            assert torch.equal(part, expected[name].flatten()[run.offset : run.stop])


@pytest.mark.parametrize("setup", ["0-fp16-fused", "2-fp16", "3-fp16"])
def test_every_way_to_name_it_gives_the_fp32_weights(copy, setup, tmp_path):
    run = copy(setup)
    model_file = run / TAG / (STAGE3_MODEL.format(1) if setup[0] == "3" else MODEL)
    (tmp_path / "link.pt").symlink_to(model_file)
    for path, tag in [(run, TAG), (run / TAG, None), (model_file, None), (tmp_path / "link.pt", None)]:
        assert_same(loaded(path, tag=tag), truth(run))
    for text in (f"{TAG}\n".encode(), f" {TAG} \r\n\r\n".encode("utf-8-sig"), f"./{TAG}/\r\n".encode("utf-16")):
        (run / "latest").write_bytes(text)
        assert_same(loaded(run), truth(run))
    (run / "latest").unlink()
    with pytest.raises(CheckpointError, match="several tags and no `latest`: global_step2, global_step1"):
        read(run)
    shutil.rmtree(run / "global_step1")
    assert_same(loaded(run), truth(run))
    with pytest.raises(CheckpointNotFoundError, match=r"no tag 'best'\. It has global_step2"):
        read(run, tag="best")


def test_a_model_file_on_its_own(trained, tmp_path):
    def alone(setup, name):
        return shutil.copy(trained(setup) / TAG / name, tmp_path / "model.safetensors")

    assert_same(loaded(alone("0-fp16-fused", MODEL)), truth(trained("0-fp16-fused")))
    catalog = read(alone("2-fp16", MODEL))
    assert_same(values(catalog), truth(trained("2-fp16"), "rounded"))
    assert "16-bit (float16) weights" in catalog.notes[0]
    with pytest.raises(CheckpointError, match="one rank's model file from ZeRO stage 3"):
        read(alone("3-bf16", STAGE3_MODEL.format(1)))
    state = torch.load(trained("3-bf16") / TAG / STAGE3_MODEL.format(0), weights_only=False)
    torch.save(state | {"ds_config": "config.json"}, tmp_path / MODEL)
    with pytest.raises(CheckpointError, match="one rank's model file from ZeRO stage 3"):
        read(tmp_path / MODEL)
    with pytest.raises(CheckpointError, match="Pass its folder"):
        read(trained("3-bf16") / TAG / OPTIMIZER.format(0))


def test_stage_3_without_its_optimizer_files(copy, tmp_path):
    run = copy("3-bf16")
    for path in run.glob("*/*optim_states.pt"):
        path.unlink()
    kept = {
        name: value for name, value in truth(run).items() if "frozen" in name or name in ("gain.shift", "gain.count")
    }
    with open.open(run) as opened:
        assert_same(opened, kept)
        assert opened.unreadable.keys() == truth(run).keys() - kept.keys()
    with pytest.raises(CheckpointError, match=r"embed\.weight \(at stage 3 only the optimizer files hold it"):
        convert(run, tmp_path / "out")
    convert(run, tmp_path / "out.bin", exclude=list(opened.unreadable))
    assert_same(torch.load(tmp_path / "out.bin"), kept)


@BOTH_STAGES
def test_excluded_frozen_parameters_come_from_a_base(trained, setup, tmp_path):
    run = trained(setup, exclude_frozen_parameters=True)
    with pytest.raises(CheckpointError, match="exclude_frozen_parameters"):
        convert(run, tmp_path / "out.bin")
    convert(run, tmp_path / "out.bin", include="*")
    assert_same(torch.load(tmp_path / "out.bin"), {name: t for name, t in truth(run).items() if "frozen" not in name})
    base = Net().state_dict()
    convert([base, run], tmp_path / "out.bin")
    assert_same(torch.load(tmp_path / "out.bin"), truth(run) | {name: base[name] for name in base if "frozen" in name})


@BOTH_STAGES
@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("damage", ["missing", "truncated", "another step", "another run", "another size"])
def test_a_bad_rank_file_is_named(trained, copy, setup, rank, damage):
    run = copy(setup)
    path = run / TAG / OPTIMIZER.format(rank)
    if damage == "missing":
        path.unlink()
    elif damage == "truncated":
        os.truncate(path, path.stat().st_size // 2)
    elif damage == "another step":
        shutil.copy(run / "global_step1" / path.name, path)
    elif damage == "another run":  # At stage 3, one with all the same settings would leave no trace.
        shutil.copy(trained(setup, seed=1, lr=0.01 if setup[0] == "2" else 0.02) / TAG / path.name, path)
    else:
        shutil.copy(trained(setup, ranks=2) / TAG / OPTIMIZER.format(0), path)
    with pytest.raises(CheckpointError, match="whole, and tag= picks one: global_step1") as caught:
        read(run)
    assert path.name in str(caught.value)
    assert OPTIMIZER.format(2 - rank) + "," not in str(caught.value)
    assert not isinstance(caught.value, CheckpointNotFoundError)
    if setup[0] == "2":
        assert_same(loaded(run, key="module"), truth(run, "rounded"))


@pytest.mark.parametrize(
    ("setup", "name"), [("2-bf16", MODEL), ("3-bf16", STAGE3_MODEL.format(0)), ("3-bf16", STAGE3_MODEL.format(2))]
)
def test_a_bad_model_file_is_named(copy, setup, name):
    run = copy(setup)
    path = run / TAG / name
    damages = [
        lambda: path.write_bytes(bytes(100) + path.read_bytes()[100:]),
        lambda: shutil.copy(run / "global_step1" / name, path),
        path.unlink,
    ]
    for damage in damages:
        damage()
        with pytest.raises(CheckpointError, match=f"{name}.*global_step1"):
            read(run)


def test_quantized_fragments_are_not_taken_for_weights(copy):
    run = copy("3-bf16")
    for path in (run / TAG).glob("*model_states.pt"):
        state = torch.load(path, weights_only=False)
        fragments = state["frozen_param_fragments"]
        fragments["frozen.weight"] = fragments["frozen.weight"].to(torch.int8)
        torch.save(state, path)
    assert read(run).unreadable == {"frozen.weight": "it was saved as quantized codes without their scales"}


def test_files_left_by_a_larger_run_are_named(trained, copy):
    run = copy("2-bf16")
    shutil.copytree(trained("2-bf16", ranks=2) / TAG, run / TAG, dirs_exist_ok=True)
    with pytest.raises(CheckpointError, match=f"number of ranks is 3 in {OPTIMIZER.format(2)}"):
        read(run)


@pytest.mark.parametrize(
    ("text", "message"),
    [("gone", "no tag 'gone'.*picks one: global_step2"), ("../run", "should name"), ("", "should name")],
)
def test_a_bad_latest_is_not_taken_for_no_checkpoint(copy, text, message):
    run = copy("2-bf16")
    (run / "latest").write_text(text)
    with pytest.raises(CheckpointError, match=message) as caught:
        read(run)
    assert not isinstance(caught.value, CheckpointNotFoundError)


def test_a_latest_that_leads_in_a_circle(tmp_path):
    (tmp_path / "latest").symlink_to(".")
    with pytest.raises(CheckpointError, match="a tag within a tag"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("layer_01-model_01-model_states.pt", "pipeline with tensor parallelism"),
        ("expert_1_mp_rank_00_model_states.pt", "MoE model from before"),
        ("mp_rank_00_model_states.pt-0.2", "fast checkpoint writer"),
    ],
)
def test_other_layouts_are_refused_by_name(copy, name, layout):
    run = copy("2-bf16")
    (run / TAG / name).touch()
    with pytest.raises(UnsupportedError, match=layout):
        read(run)


@BOTH_STAGES
def test_ties_survive_conversion(trained, setup, tmp_path):
    convert(trained(setup), tmp_path / "out.bin")
    state = torch.load(tmp_path / "out.bin", weights_only=True)
    assert_same(state, truth(trained(setup)))
    assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
    Net().load_state_dict(state)


@pytest.mark.parametrize("setup", ["2-fp32", "3-fp32"])
@pytest.mark.parametrize("name", ["out.bin", "out.safetensors"])
def test_buffers_and_extra_state_survive_conversion(trained, setup, name, tmp_path):
    run = trained(setup, make=runs.with_state, steps=3)
    convert(run, tmp_path / name, dtype=torch.float32)
    model = runs.with_state()
    model.load_state_dict(torch.load(tmp_path / name) if name == "out.bin" else open.open(tmp_path / name))
    saved = torch.load(min(run.glob("global_step3/*model_states.pt")), weights_only=False)["module"]
    assert model.stateful.calls == {"count": 3, "names": ["a"]}
    assert open.open(tmp_path / name)["norm.num_batches_tracked"].dtype == torch.int64
    assert_same(
        dict(model.norm.named_buffers("norm")), {name: saved[name] for name, _ in model.norm.named_buffers("norm")}
    )


def test_a_name_that_a_hook_changed_still_gets_its_master(trained):
    run = trained("2-bf16", make=runs.with_renaming_hook)
    expected = truth(run)
    expected["renamed"] = expected.pop("layer.weight")
    assert_same(loaded(run), expected)


def twins():
    return Stack(one=nn.LayerNorm(7, bias=False), other=nn.LayerNorm(7, bias=False))


def test_unnamed_masters_that_look_alike_are_not_guessed(trained):
    run = trained("0-bf16", make=twins, lr=1e-5)
    catalog = read(run)
    assert_same(values(catalog), truth(run, "rounded") | {"embed.weight": truth(run)["embed.weight"]})
    assert "14 master values were saved without names" in catalog.notes[0]


def wide():
    return Stack(up=nn.Linear(7, 50_000), down=nn.Linear(50_000, 7))


def test_conversion_reads_the_masters_and_not_the_moments(trained, tmp_path, monkeypatch):
    run = trained("3-bf16", make=wide, steps=1)
    counts = bytes_read(monkeypatch)
    convert(run, tmp_path / "out.bin")
    assert sum(counts) < 0.35 * sum(path.stat().st_size for path in run.glob("*/*optim_states.pt"))
    assert_same(torch.load(tmp_path / "out.bin"), truth(run))


def test_a_trainer_folder(on_ranks, tmp_path):
    run = tmp_path / "output" / "checkpoint-1"
    on_ranks(2, runs.train_like_trainer, folder=run)
    for source in (run, run.parent, run / "global_step1"):
        convert(source, tmp_path / "out")
        assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), truth(run))
        assert (tmp_path / "out" / "tokenizer.json").exists()
        shutil.rmtree(tmp_path / "out")
    assert convert(run, tmp_path / "out.bin").files == [tmp_path / "out.bin"]

    # Weights saved there later are what a reader must find, however little they differ.
    rounded = loaded(run / "model.safetensors")
    write(run, rounded)
    assert_same(loaded(run), rounded)
    (run / "model.safetensors").unlink()
    for state in (weights(), {name: -value for name, value in rounded.items()}):
        torch.save(state, run / "pytorch_model.bin")
        assert_same(loaded(run), state)
    torch.save({name: torch.empty(0) for name in rounded}, run / "pytorch_model.bin")
    assert_same(loaded(run), truth(run))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_our_rounding_is_torchs(dtype):
    torch.manual_seed(0)
    edges = torch.tensor([65519.9, 65520, 3.4e38, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 2**-25, torch.inf, torch.nan])
    for exact in torch.cat([edges, -edges, torch.randn(2000) * 10.0 ** torch.randint(-9, 7, (2000,))]).split(100):
        assert rounding.agree(as_stored(exact), as_stored(exact.to(dtype)), Run(0, len(exact)))
        assert not rounding.agree(as_stored(exact * 1.01), as_stored(exact.to(dtype)), Run(0, len(exact)))


def load_and_train_everything(run, setup):
    engine = engines.engine(setup, lambda: Net().requires_grad_(True), seed=5)
    report = zeroload.load(engine, run)
    assert (report.method, *report) == ("direct", [], [])
    assert "frozen.weight" in engines.masters(engine)
    engines.assert_holds(engine, truth(run))


@pytest.mark.parametrize(("saved_as", "loaded_as"), [("2-bf16", "3-bf16"), ("3-bf16", "2-fp32")])
def test_a_new_run_of_another_size_trains_what_was_frozen(trained, on_ranks, saved_as, loaded_as):
    on_ranks(2, load_and_train_everything, run=trained(saved_as), setup=loaded_as)
