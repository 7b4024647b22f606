"""Checkpoints of split models give the unsplit model, whole or not at all."""

import os
import shutil

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_optimizer_state
from torch import nn

import zeroload
from tests.formats import split_runs
from tests.formats.helpers import assert_same, bytes_read, loaded, read, values
from tests.formats.split_runs import Block, Mixture, autoep, autotp, mixtral, mixture, pipeline, sequential, truth
from tests.support import engines
from tests.support.hosts import spread
from zeroload import CheckpointError, UnsupportedError, convert
from zeroload.transfer.memory import as_tensor

MODEL = "mp_rank_{:02}_model_states.pt"


@pytest.fixture(scope="module")
def saved(on_ranks, tmp_path_factory):
    """Each run is made once."""
    made = {}

    def make(maker, setup, ranks=2, **options):
        key = maker, setup, ranks, repr(options)
        if key not in made:
            folder = tmp_path_factory.mktemp("split") / "run"
            on_ranks(ranks, maker, folder=folder, setup=setup, **options)
            made[key] = folder / "tag"
        return made[key]

    return make


@pytest.fixture
def copy(saved, tmp_path):
    return lambda *arguments, **options: shutil.copytree(saved(*arguments, **options), tmp_path / "copy")


def rewrite(paths, change):
    for path in paths:
        state = torch.load(path, weights_only=False)
        change(state)
        torch.save(state, path)


def case(maker, plain, /, setup, ranks=2, quick=False, **options):
    words = [maker.__name__, setup, str(ranks), *(str(getattr(v, "__name__", f"{k}={v}")) for k, v in options.items())]
    marks = () if quick else pytest.mark.slow
    return pytest.param(maker, plain, setup, ranks, options, id="-".join(words), marks=marks)


CASES = [
    case(mixture, Mixture, "2-bf16", quick=True),
    *(case(mixture, Mixture, setup) for setup in ("0-fp32", "0-bf16", "1-fp16", "1-bf16-fp32grads")),
    case(mixture, Mixture, "2-bf16-roundrobin", 4, sizes=(2, 4)),
    case(mixture, Mixture, "0-bf16", 4, sizes=(2, 4), consecutive=True),
    case(mixture, Mixture, "2-bf16", 4, sizes=(1, 2), consecutive=True),
    case(mixture, Mixture, "1-bf16", 4, consecutive=True, config_file=True),
    case(autoep, mixtral, "3-bf16", preset_model="mixtral"),
    *(case(autoep, mixtral, setup, 4, preset_model="mixtral") for setup in ("0-fp32", "2-bf16", "3-bf16-subgroups")),
    case(autoep, split_runs.qwen, "3-fp32", plain=None),
    case(autoep, split_runs.deepseek, "1-fp32", plain=None),
    case(pipeline, sequential, "1-bf16", quick=True),
    case(pipeline, sequential, "0-fp32", quick=True),
    case(pipeline, sequential, "1-bf16-fp32grads", 4),
    case(pipeline, sequential, "1-fp16", 3, stages=3),
    case(pipeline, sequential, "0-bf16", 4),
    case(autotp, Block, "2-bf16", quick=True),
    *(case(autotp, Block, setup) for setup in ("0-fp32", "0-bf16", "0-fp16-fused")),
    *(case(autotp, split_runs.uneven_block, setup, 4, plain=None) for setup in ("1-fp32", "2-bf16", "3-bf16")),
    *(case(split_runs.replicated, sequential, "3-bf16", 4, variant=variant) for variant in ("hpz", "mesh", "ulysses")),
    case(split_runs.replicated, sequential, "2-bf16", 4, variant="ulysses"),
]


@pytest.mark.parametrize(("maker", "plain", "setup", "ranks", "options"), CASES)
def test_convert_gives_the_unsplit_model(saved, maker, plain, setup, ranks, options, tmp_path):
    tag = saved(maker, setup, ranks, **(options | {"plain": plain} if "plain" in options else options))
    convert(tag.parent, tmp_path / "out.bin")
    state = torch.load(tmp_path / "out.bin")
    assert_same(state, truth(plain, setup))
    plain().load_state_dict(state)
    catalog = read(tag)
    assert (catalog.unreadable, catalog.incomplete, catalog.facts.ranks) == ({}, None, ranks)
    if setup[0] != "3":
        assert_same(loaded(tag, key="module"), truth(plain, setup, rounded=True))
    if setup[0] != "0":
        model = plain().state_dict(keep_vars=True)
        assert len(catalog.ties()) == len(set(map(id, model.values())))
        training = catalog.training()
        for key in split_runs.MOMENTS:
            expected = split_runs.moments(plain, setup, key)
            assert_same({name: as_tensor(moment) for name, moment in training.moments[key].items()}, expected)
            assert sorted(training.parameter_names()) == sorted(expected)


def resume_unsplit(tag, plain, setup):
    engine = engines.initialize(plain(), "3-bf16", arguments={"model_parameters": "one group"})
    assert zeroload.resume(engine, tag).global_steps == 1
    masters, expected = engines.masters(engine), split_runs.moments(plain, setup, "exp_avg")
    engines.assert_same(masters, {name: truth(plain, setup)[name] for name in masters})
    moments = {name: safe_get_full_optimizer_state(engine.module.get_parameter(name), "exp_avg") for name in masters}
    engines.assert_same(moments, {name: expected[name] for name in masters})


@pytest.mark.parametrize(("maker", "plain", "setup"), [(pipeline, sequential, "1-bf16"), (autotp, Block, "2-bf16")])
def test_an_unsplit_engine_resumes(saved, on_ranks, maker, plain, setup):
    on_ranks(2, resume_unsplit, tag=saved(maker, setup), plain=plain, setup=setup)


@pytest.mark.parametrize(
    ("maker", "setup", "name"),
    [
        (mixture, "2-bf16", "layer_1_expert_11_mp_rank_00_model_states.pt"),
        (mixture, "2-bf16", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        (pipeline, "1-bf16", "layer_00-model_states.pt"),
        (pipeline, "1-bf16", "layer_04-model_states.pt"),
        (pipeline, "1-bf16", MODEL.format(1)),
        (pipeline, "0-fp32", "layer_01-model_states.pt"),
        (autotp, "2-bf16", MODEL.format(1)),
        (autotp, "2-bf16", "bf16_zero_pp_rank_0_mp_rank_01_optim_states.pt"),
    ],
)
def test_a_missing_or_truncated_file_is_an_error(copy, maker, setup, name, tmp_path):
    tag = copy(maker, setup)
    os.truncate(tag / name, 700)
    with pytest.raises(CheckpointError, match=name):
        convert(tag, tmp_path / "out")
    (tag / name).unlink()
    with pytest.raises(CheckpointError, match=f"{name}|lacks a layer_|first use of the tied module 'ends'"):
        convert(tag, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_pipeline_that_cannot_vouch_for_its_layers_converts_only_on_request(copy, tmp_path):
    tag = copy(pipeline, "0-fp32")
    rewrite(tag.glob("mp_rank*"), lambda state: state["optimizer"]["state"].clear())  # As before the first step.
    assert read(tag).incomplete is None
    (tag / "layer_04-model_states.pt").unlink()
    with pytest.raises(CheckpointError, match="a file is missing unless"):
        convert(tag, tmp_path / "out.bin")
    convert(tag, tmp_path / "out.bin", include="*")


def test_what_a_forward_fn_trained_is_kept_where_it_was_saved(saved):
    expected = truth(split_runs.without_last_use, "1-bf16")
    expected["stage1.tied_modules.ends.bias"] = truth(sequential, "1-bf16")["5.bias"]
    assert_same(loaded(saved(pipeline, "1-bf16", last_use=False)), expected)
    assert_same(loaded(saved(pipeline, "0-fp32", last_use=False)), truth(split_runs.without_last_use, "0-fp32"))


def test_tied_copies_that_drifted_by_rounding_are_still_tied(copy):
    tag = copy(pipeline, "1-bf16")

    def drift(state):
        for master in state["optimizer_state_dict"]["single_partition_of_fp32_groups"]:
            master.data.mul_(1 + 2**-20)

    rewrite(tag.glob("*mp_rank_01_optim*"), drift)
    tensors = read(tag).tensors
    assert tensors["5.weight"] is tensors["0.weight"] and tensors["5.bias"] is not tensors["0.bias"]
    assert_same({"w": as_tensor(tensors["5.weight"])}, {"w": truth(sequential, "1-bf16")["0.weight"]})


def test_swapped_ranks_of_experts_are_noticed(copy):
    tag = copy(mixture, "2-bf16")
    first, second = sorted(tag.glob("*optim_states.pt"))
    states = [torch.load(path, weights_only=False) for path in (first, second)]
    ours, theirs = (state["optimizer_state_dict"]["single_partition_of_fp32_groups"] for state in states)
    ours[1:], theirs[1:] = theirs[1:], ours[1:]
    torch.save(states[0], first), torch.save(states[1], second)
    with pytest.raises(CheckpointError, match="don't round to"):
        read(tag)


def test_experts_as_releases_before_0_19_3_saved_them(copy):
    tag = copy(mixture, "2-bf16")
    keys = ("param_shapes", "shared_params", "buffer_names", "frozen_param_shapes", "ds_config", "ds_version")
    rewrite([tag / MODEL.format(0)], lambda state: [state.pop(key) for key in keys])
    assert_same(loaded(tag), truth(Mixture, "2-bf16"))


@pytest.mark.slow
def test_blocks_that_no_preset_describes_keep_autoeps_names(copy):
    tag = copy(autoep, "3-bf16", preset_model="mixtral")
    rewrite(tag.glob("*model_states.pt"), lambda state: state.update(ds_config="config.json"))
    catalog, expected = read(tag), truth(mixtral, "3-bf16")
    for block in ("model.layers.0.mlp.", "model.layers.1.mlp."):
        w1, w3 = expected.pop(block + "experts.gate_up_proj").chunk(2, 1)
        router, w2 = expected.pop(block + "gate.weight"), expected.pop(block + "experts.down_proj")
        own = {"experts.w1": w1, "experts.w2": w2, "experts.w3": w3, "router.gate.weight": router}
        expected |= {block + name: value for name, value in (own | {"gate.gate.weight": router}).items()}
    assert_same(values(catalog), expected)
    assert "AutoEP's names" in catalog.notes[0] and not catalog.unreadable


def as_before_the_affine_map(state):
    record = state["universal_checkpoint_info"]
    del record["affine_map"]
    record["parameter_with_sub_params"] = [
        {"patterns": [r"^pair\.weight$"], "shape": [2, -1], "partition_dim": 0},
        {"patterns": [r"^triple\.weight$"], "shape": [(6, 2, 2), -1], "partition_dim": 0},
    ]


def test_autotp_as_releases_up_to_0_19_5_recorded_it(copy):
    tag = copy(autotp, "2-bf16")
    rewrite(tag.glob("mp_rank*"), as_before_the_affine_map)
    assert_same(loaded(tag), truth(Block, "2-bf16"))
    # That record calls the layers that AutoTP interleaves by itself plain.
    rewrite(tag.glob("mp_rank*"), lambda state: state["module"].update({"qkv_proj.weight": torch.ones(6, 5)}))
    with pytest.raises(UnsupportedError, match=r"how qkv_proj\.weight is split"):
        read(tag)


def first_piece(state):
    return state["universal_checkpoint_info"]["affine_map"]["params"][r"^down\.weight$"]["ranks"][0]["pieces"][0]


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (lambda state: state.pop("universal_checkpoint_info"), UnsupportedError, "did not record its split"),
        (lambda state: first_piece(state).update(scale=0.5), UnsupportedError, r"how down\.weight is split"),
        (lambda state: first_piece(state).update(source=[1, [6, 1]]), UnsupportedError, r"how down\.weight is split"),
        (lambda state: first_piece(state).update(dest=None), CheckpointError, "not sound"),
        (lambda state: state["module"]["table"].neg_(), CheckpointError, "table should be the same on every rank"),
        (lambda state: state.update(global_steps=7), CheckpointError, "different steps"),
    ],
)
def test_shards_without_a_true_record_are_refused(copy, change, kind, message):
    tag = copy(autotp, "2-bf16")
    rewrite([tag / MODEL.format(0)], change)
    with pytest.raises(kind, match=message):
        read(tag)


def test_a_row_of_a_tensor_parallel_weight_reads_only_that_row(saved, monkeypatch):
    stored = read(saved(autotp, "2-bf16")).tensors["down.weight"]
    counts = bytes_read(monkeypatch)
    row = torch.empty(6)
    stored.read(12, row.view(torch.uint8).numpy().data)
    assert torch.equal(row, truth(Block, "2-bf16")["down.weight"][2])
    assert counts == [12, 12, 6, 6]  # The masters, and then the weights.


def load_scattered(tag, disks, plain, setup, monkeypatch):
    """The files are dealt out to two hosts."""
    spread(monkeypatch, "ab", disks)
    os.makedirs("run/tag")
    for path in sorted(tag.iterdir())[dist.get_rank() :: 2]:
        shutil.copy(path, "run/tag")
    expected = truth(plain, setup)
    model = nn.Module()  # Only the names, since a MoE layer would want an engine.
    for name, value in expected.items():
        owner, (*path, leaf) = model, name.split(".")
        for step in path:
            owner = owner._modules.setdefault(step, nn.Module())
        owner.register_buffer(leaf, torch.zeros_like(value))
    if plain is Block:
        with engines.all_raise(UnsupportedError, "tensor-parallel run, which can't be read while its files are spread"):
            zeroload.load(model, "run")
    else:
        assert "spread over" in zeroload.load(model, "run").reason
        engines.assert_same(model.state_dict(), expected)


@pytest.mark.parametrize(
    ("maker", "plain", "setup", "options"),
    [
        (mixture, Mixture, "2-bf16", {}),
        pytest.param(autoep, mixtral, "3-bf16", {"preset_model": "mixtral"}, marks=pytest.mark.slow),
        (pipeline, sequential, "1-bf16", {}),
        (autotp, Block, "2-bf16", {}),
    ],
)
def test_files_spread_over_hosts_are_read_rightly_or_refused(saved, on_ranks, maker, plain, setup, options, tmp_path):
    on_ranks(2, load_scattered, tag=saved(maker, setup, **options), disks=tmp_path, plain=plain, setup=setup)
