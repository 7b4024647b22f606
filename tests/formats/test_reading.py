"""Files, indexes and folders as people have them."""

import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.formats.helpers import SHARED, assert_same, loaded, needs_shared, read, saved, values, weights, write
from zeroload import CheckpointError, CheckpointNotFoundError, UnsupportedError
from zeroload.formats import detect

INDEX = "model.safetensors.index.json"
SAVERS = {
    "safetensors": save_file,
    "zip": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
}
PUBLIC = SHARED / "public-files"


def sharded(folder, state, save=save_file, index=INDEX, shard="part {}.safetensors"):
    folder.mkdir(exist_ok=True)
    weight_map = {name: shard.format(number) for number, name in enumerate(state)}
    for name, file in weight_map.items():
        save({name: state[name]}, folder / file)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=1))
    return folder


def with_header(path, header, data=b""):
    text = json.dumps(header).encode() if isinstance(header, dict) else header
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize("name", ["w.safetensors", "w.bin", "w.json", "mod\N{LATIN SMALL LETTER E WITH GRAVE}le 1"])
def test_format_is_told_by_content(tmp_path, kind, name):
    SAVERS[kind](weights(), tmp_path / name)
    assert_same(loaded(tmp_path / name), weights())


@pytest.mark.parametrize("kind", SAVERS)
def test_every_truncation_is_refused_at_once(tmp_path, kind):
    path = tmp_path / "cut"
    SAVERS[kind](weights(count=2), path)
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(CheckpointError, match=f"cut is {'truncated' if size else 'empty'}"):
            read(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html><body>Sign in</body></html>", "web page"),
        (bytes(1000), "starts with zeros"),
        (pickle.dumps(list(range(30))), "torch.save did not write"),
        (b'{"model_type": "llama", "size": 3}', "not an index"),
        (b'{"weight_map": {"a": "one", "a": "two"}}', "twice"),
        (b"Entry not found, sorry, try again", "starts with b'Entry not"),
    ],
)
def test_what_stands_in_for_weights_is_named(tmp_path, data, message):
    (tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(CheckpointError, match=rf"model\.safetensors .*{message}") as caught:
        read(tmp_path)
    assert not isinstance(caught.value, CheckpointNotFoundError)


@pytest.mark.parametrize(
    ("entries", "size", "message"),
    [
        ({"a": ([2], [0, 4])}, 4, "shape needs 8"),
        ({"a": ([1], [0, 4]), "b": ([1], [0, 4])}, 4, "overlap"),
        ({"a": ([1], [4, 8])}, 8, "gap"),
        ({"a": ([1], [0, 4])}, 5, "header describes"),
        ({"a": ([-1], [0, 4])}, 4, "malformed"),
        ({"a": ([1 << 62, 0], [0, 0])}, 0, "malformed"),
        ({"a": ([1 << 40], [0, 1 << 42])}, 4, "truncated"),
    ],
)
def test_a_safetensors_header_that_lies(tmp_path, entries, size, message):
    header = {name: {"dtype": "F32", "shape": shape, "data_offsets": ends} for name, (shape, ends) in entries.items()}
    with pytest.raises(CheckpointError, match=message):
        read(with_header(tmp_path / "w", header, bytes(size)))


def test_a_dtype_that_torch_lacks_is_named(tmp_path):
    header = {"a": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}
    assert "F6_E2M3" in read(with_header(tmp_path / "w", header, bytes(3))).unreadable["a"]


def test_version_1_of_our_metadata(tmp_path):
    """Spelled out, since every later release must read it."""
    text = """{"version": 1, "ties": {"b": "a", "real": "a", "lost": "gone"}, "extra_state": {"_extra_state":
        {"dict": [[{"tuple": [1, null]}, [true, 2.0, {"float": "-inf"}, {"bytes": "/w=="}, {"set": ["s"]}]],
                  ["t", {"tensor": ["int16", [2], "AQACAA=="]}]]}}}"""
    save_file({"a": torch.ones(2), "real": torch.zeros(2)}, tmp_path / "w", {"zeroload": text})
    catalog = read(tmp_path / "w")
    extra = {(1, None): [True, 2.0, -float("inf"), b"\xff", {"s"}], "t": torch.tensor([1, 2], dtype=torch.int16)}
    assert_same(
        values(catalog), {"a": torch.ones(2), "b": torch.ones(2), "real": torch.zeros(2), "_extra_state": extra}
    )
    assert catalog.tensors["a"] is catalog.tensors["b"]
    assert list(catalog.unreadable) == ["lost"]


def test_newer_or_broken_metadata_is_refused(tmp_path):
    save_file(weights(), tmp_path / "w", {"zeroload": '{"version": 2}'})
    with pytest.raises(UnsupportedError, match=r"version 2.*Upgrade"):
        read(tmp_path / "w")
    save_file(weights(), tmp_path / "w", {"zeroload": '{"version": 1'})
    with pytest.raises(CheckpointError, match="metadata is malformed"):
        read(tmp_path / "w")


@pytest.mark.parametrize("kind", SAVERS)
def test_shards_by_folder_or_index(tmp_path, kind):
    folder = sharded(tmp_path / "pytorch_model.bin", weights(), SAVERS[kind], "pytorch_model.bin.index.json")
    assert_same(loaded(folder), weights())
    assert_same(loaded(tmp_path), weights())
    assert_same(loaded(folder / "pytorch_model.bin.index.json"), weights())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-8"])
def test_an_index_as_an_editor_leaves_it(tmp_path, encoding):
    sharded(tmp_path, weights(), shard="pi\N{LATIN SMALL LETTER E WITH GRAVE}ce {}")
    text = json.dumps(json.loads((tmp_path / INDEX).read_text()), indent=1, ensure_ascii=False)
    text = " \n" + text.replace('"pi', '" ./pi').replace("\n", " \r\n") + "\r\n\r\n"
    (tmp_path / INDEX).write_bytes(text.encode(encoding))
    assert_same(loaded(tmp_path), weights())


def test_links_as_in_the_hub_cache_and_a_read_only_folder(tmp_path):
    blobs, snapshot = sharded(tmp_path / "blobs", weights()), tmp_path / "snapshot"
    snapshot.mkdir()
    for number, path in enumerate(list(blobs.iterdir())):
        (snapshot / path.name).symlink_to(f"../blobs/{path.rename(blobs / str(number)).name}")
    snapshot.chmod(0o555)
    assert_same(loaded(snapshot), weights())
    assert_same(loaded(snapshot / INDEX), weights())
    (snapshot / "part 1.safetensors").resolve().unlink()
    with pytest.raises(CheckpointError, match=r"part 1\.safetensors: it is a link to a file that is gone"):
        read(snapshot)


@pytest.mark.parametrize("shard", ["../secret", "{}/secret", "a/../../secret", "", ".", "a\0"])
def test_an_index_stays_inside_its_folder(tmp_path, shard):
    save_file({"a": torch.ones(1)}, tmp_path / "secret")
    (tmp_path / "model" / "a").mkdir(parents=True)
    (tmp_path / "model" / INDEX).write_text(json.dumps({"weight_map": {"a": shard.format(tmp_path)}}))
    with pytest.raises(CheckpointError, match="not a file inside its folder"):
        read(tmp_path / "model")


def test_shards_that_disagree_with_their_index(tmp_path):
    state = weights()
    sharded(tmp_path, state)
    first, second = tmp_path / "part 0.safetensors", tmp_path / "part 1.safetensors"
    save_file(load_file(first) | {"unlisted": torch.ones(1), "layer1.weight": torch.ones(1)}, tmp_path / "new")
    (tmp_path / "new").rename(first)
    assert_same(loaded(tmp_path), state | {"unlisted": torch.ones(1)})
    save_file({"other": torch.ones(1)}, second)
    with pytest.raises(CheckpointError, match=r"'layer1.weight' is in part 1.safetensors, which doesn't hold it"):
        read(tmp_path)
    first.unlink()
    second.unlink()
    with pytest.raises(CheckpointError, match=r"missing: part 0\.safetensors, part 1\.safetensors") as caught:
        read(tmp_path)
    assert not isinstance(caught.value, CheckpointNotFoundError)


def test_a_folder_is_searched_in_transformers_order(tmp_path):
    steps = [
        lambda state: saved(tmp_path / "final.pt", state),
        lambda state: sharded(tmp_path, state, torch.save, "pytorch_model.bin.index.json", "{}.bin"),
        lambda state: saved(tmp_path / "pytorch_model.bin", state),
        lambda state: sharded(tmp_path, state),
        lambda state: save_file(state, tmp_path / "model.safetensors"),
        lambda state: [
            save_file(state, tmp_path / "named.safetensors"),
            (tmp_path / "config.json").write_text('{"transformers_weights": "named.safetensors"}'),
        ],
    ]
    saved(tmp_path / "training_args.bin", {})
    for seed, add in enumerate(steps):
        add(weights(seed))
        assert_same(loaded(tmp_path), weights(seed))


def test_folders_without_one_checkpoint(tmp_path):
    (tmp_path / ".zeroload-draft-0-0").mkdir()
    save_file(weights(), tmp_path / ".zeroload-draft-0-0" / "model.safetensors")
    with pytest.raises(CheckpointNotFoundError, match="holds nothing"):
        read(tmp_path)
    for names, message in [(["a.pt", "b.pt"], "several"), (["model-00001-of-00002.safetensors"], "not their index")]:
        for name in names:
            saved(tmp_path / name, weights())
        with pytest.raises(CheckpointError, match=message) as caught:
            read(tmp_path)
        assert not isinstance(caught.value, CheckpointNotFoundError)


def test_a_save_between_the_index_and_its_shards_is_noticed(tmp_path, monkeypatch):
    write(tmp_path, weights(1), max_shard_size=1)
    read_weights = detect._read_weights

    def overtaken(file, key):
        if "00002-of" in file.path.name:
            write(tmp_path, weights(2), max_shard_size=1)
        return read_weights(file, key)

    monkeypatch.setattr(detect, "_read_weights", overtaken)
    with pytest.raises(CheckpointError, match="changed while it was being read"):
        read(tmp_path)


def test_a_save_after_opening_leaves_the_old_weights_readable(tmp_path, monkeypatch):
    monkeypatch.setattr("zeroload.storage.disk._PERMITS", [None] * 10)
    write(tmp_path, weights(1), max_shard_size=1)
    catalog = read(tmp_path)
    write(tmp_path, weights(2), max_shard_size=1)
    assert_same(values(catalog), weights(1))


def test_a_thousand_shards_need_few_descriptors_and_no_heavy_import(tmp_path):
    sharded(tmp_path / "in", {f"w{number}": torch.tensor([number]) for number in range(1000)})
    saved(tmp_path / "w.bin", weights())
    code = """if True:
        import resource, sys, zeroload
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        zeroload.convert("in", "out", max_shard_size=80, progress=False)
        zeroload.convert("w.bin", "w.safetensors", progress=False)
        print({"torch", "huggingface_hub", "deepspeed"} & set(sys.modules))
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment) == b"set()\n"
    found = {name: t.item() for path in (tmp_path / "out").glob("*.safetensors") for name, t in load_file(path).items()}
    assert found == {f"w{number}": number for number in range(1000)}


def flattened(tree, path=()):
    if isinstance(tree, torch.Tensor):
        return {".".join(path) or "tensor": tree}
    children = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, (list, tuple)) else ()
    return {name: t for key, child in children for name, t in flattened(child, (*path, str(key))).items()}


@needs_shared("public-files")
def test_other_projects_files_read_as_the_reference_readers_read_them():
    paths = [path for suffix in ("pt", "pth", "safetensors") for path in PUBLIC.rglob(f"*.{suffix}")]
    assert len(paths) > 50
    for path in paths:
        tree = load_file(path) if path.suffix == ".safetensors" else torch.load(path, weights_only=True)
        if isinstance(tree, dict):
            tree = tree.get("model_state_dict", tree)
        assert_same(loaded(path), flattened(tree))
        assert not read(path).hollow()
    (index,) = PUBLIC.rglob("*.index.json")
    shards = set(json.loads(index.read_text())["weight_map"].values())
    assert_same(loaded(index), {name: t for shard in shards for name, t in load_file(index.parent / shard).items()})
