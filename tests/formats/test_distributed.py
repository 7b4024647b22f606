"""Folders that torch.distributed.checkpoint wrote from several ranks."""

import os
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import zeroload
from tests.formats.helpers import assert_same, loaded, noise, read
from tests.support import engines
from tests.support.models import Net, weights
from zeroload import CheckpointError, UnsupportedError, convert

PLACEMENTS = {"rows": Shard(0), "columns": Shard(1), "cube": Shard(1), "short": Shard(0), "everywhere": Replicate()}


def whole():
    shapes = {"rows": (7, 5), "columns": (5, 7), "cube": (2, 4, 3), "short": (1, 3), "everywhere": (4,)}
    state = {name: noise(shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    state |= {"count": torch.tensor(3), "empty": torch.empty(0, 2), "strided": noise((3, 4), torch.bfloat16).t()}
    return state | {"norm._extra_state": {"calls": 3, "seen": [torch.ones(2), "text"]}}


def save_sharded(folder):
    mesh, state = init_device_mesh("cpu", (3,)), whole()
    state |= {name: distribute_tensor(state[name], mesh, [how], src_data_rank=None) for name, how in PLACEMENTS.items()}
    dcp.save({"model": state, "optimizer": {"lr": 0.1, "state": [state["columns"]]}}, checkpoint_id=folder)


@pytest.fixture(scope="module")
def folder(on_ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed") / "step"
    on_ranks(3, save_sharded, folder=folder)
    return folder


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def test_the_model_is_taken_and_key_picks_another_dict(folder, tmp_path):
    catalog = read(folder)
    assert "not 'optimizer'" in catalog.notes[0] and catalog.facts.shards == 3
    for check in catalog.checks:
        check()
    assert_same(loaded(folder), whole())
    assert_same(loaded(folder, key="optimizer"), {"state.0": whole()["columns"]})
    convert(folder, tmp_path / "out.bin")
    assert_same(torch.load(tmp_path / "out.bin"), whole())


def edit(change):
    def damage(folder):
        metadata = pickle.loads((folder / ".metadata").read_bytes())
        change(metadata)
        (folder / ".metadata").write_bytes(pickle.dumps(metadata))

    return damage


def first_place(metadata):
    return next(iter(metadata.storage_data.values()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.remove(folder / "__1_0.distcp"), "lacks __1_0.distcp"),
        (lambda folder: os.truncate(folder / "__2_0.distcp", 2000), "__2_0.distcp is truncated"),
        (lambda folder: (folder / "__1_0.distcp").write_bytes(bytes(99999)), "__1_0.distcp doesn't hold what"),
        (lambda folder: os.truncate(folder / ".metadata", 500), "ends early"),
        (lambda folder: (folder / ".metadata").write_bytes(pickle.dumps({})), "no sound state_dict_metadata"),
        (edit(lambda m: m.state_dict_metadata["model.columns"].chunks.pop()), r"model\.columns .* leave gaps"),
        (edit(lambda m: m.storage_data.clear()), "doesn't say which file holds"),
        (edit(lambda m: setattr(first_place(m), "relative_path", "../x")), "can't be the name of a file"),
    ],
)
def test_damage_is_found_on_opening(copy, damage, message):
    damage(copy)
    with pytest.raises(CheckpointError, match=message):
        read(copy)


def test_a_chunk_that_is_not_as_listed_is_never_read(copy):
    edit(lambda m: setattr(m.state_dict_metadata["model.rows"].properties, "dtype", torch.int32))(copy)
    with pytest.raises(CheckpointError, match=r"doesn't hold the chunk of model\.rows"):
        loaded(copy)


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_one_of_its_files_is_not_taken_for_the_whole(folder, name):
    with pytest.raises(CheckpointError, match="Pass its folder"):
        read(folder / name)


def test_a_model_inside_the_state_of_an_application_is_found(tmp_path):
    dcp.save({"app": {"model": weights(), "optim": {"state": torch.ones(1)}}}, checkpoint_id=tmp_path, no_dist=True)
    assert_same(loaded(tmp_path), weights())
    assert_same(loaded(tmp_path, key="app.model"), weights())


def save_in_another_form(folder, form):
    mesh, state = init_device_mesh("cpu", (3,)), tensors_of_whole()
    state |= {name: distribute_tensor(state[name], mesh, [how], src_data_rank=None) for name, how in PLACEMENTS.items()}
    if form == "verl":
        torch.save(state, folder / f"model_world_size_3_rank_{mesh.get_rank()}.pt")
    elif form == "huggingface":
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True))
    elif form == "safetensors":
        format = dcp.filesystem.SerializationFormat.SAFETENSORS
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, serialization_format=format))
    else:
        dcp.save(state, checkpoint_id=folder, use_collectives=False)


def tensors_of_whole():
    return {name: value.contiguous() for name, value in whole().items() if torch.is_tensor(value) and value.numel()}


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("form", "of_rank_1"),
    [("verl", "*rank_1.pt"), ("huggingface", "shard-00002*"), ("safetensors", "__1_*"), ("no collectives", "__1*")],
)
def test_the_other_forms_and_a_rank_whose_files_are_lost(form, of_rank_1, on_ranks, tmp_path):
    on_ranks(3, save_in_another_form, folder=tmp_path, form=form)
    assert_same(loaded(tmp_path), tensors_of_whole())
    for path in tmp_path.glob(of_rank_1):
        path.unlink()
    with pytest.raises(CheckpointError, match=r"lacks|gaps"):
        read(tmp_path)


def test_an_unknown_extension_is_refused(copy):
    edit(lambda m: setattr(first_place(m), "transform_descriptors", ["stream.rot13/1"]))(copy)
    with pytest.raises(UnsupportedError, match="transformed by an extension"):
        read(copy)


@pytest.mark.ranks(3, hardware="cpu")
@pytest.mark.cpu_only
def test_compressed_chunks(tmp_path):
    torch.manual_seed(1)
    model, other = nn.Linear(500, 701), engines.engine("3-fp32", lambda: nn.Linear(500, 701))
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
    writer = dcp.FileSystemWriter(tmp_path, _extensions=[ZStandard()])
    dcp.save({"model": model.state_dict(), "epoch": 3}, storage_writer=writer)
    zeroload.load(other, tmp_path)
    engines.assert_same(engines.masters(other), expected)
    with engines.on_first_rank() as first:
        if first:
            data = bytearray((path := tmp_path / "__1_0.distcp").read_bytes())
            data[len(data) // 2] ^= 1
            path.write_bytes(data)
    with engines.all_raise(CheckpointError, "__1_0.distcp"):
        zeroload.load(other, tmp_path)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.cpu_only
def test_what_fsdp_saved_loads_into_zero(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 1))

    torch.manual_seed(1)
    model = make()
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    state, optimizer = get_state_dict(model, torch.optim.Adam(model.parameters(), lr=0))
    dcp.save({"app": {"model": state, "optimizer": optimizer}}, checkpoint_id=tmp_path / "fsdp")
    engine = engines.engine("3-bf16", make)
    assert zeroload.load(engine, tmp_path / "fsdp", key="app.model").method == "direct"
    masters = engines.masters(engine)
    engines.assert_same(masters, {name: expected[name] for name in masters})


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.cpu_only
def test_a_tie_that_was_saved_twice_loads_by_columns(tmp_path):
    mesh, state = init_device_mesh("cpu", (2,)), weights()
    dcp.save(
        {name: distribute_tensor(t, mesh, [Shard(1)]) if t.ndim == 2 else t for name, t in state.items()},
        checkpoint_id=tmp_path / "flat",
    )
    engine = engines.engine("3-bf16", Net)
    zeroload.load(engine, tmp_path / "flat")
    engines.assert_holds(engine, state)
