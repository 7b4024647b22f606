"""Files of different saves never pass as one, and every verb takes a folder for the same save."""

import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import zeroload
from tests.formats.helpers import assert_same, weights
from tests.support import engines, training
from tests.support.engines import all_raise, on_first_rank
from tests.support.folders import RESUMABLE, VERSION_1
from zeroload import CheckpointError, CheckpointNotFoundError, cli, convert
from zeroload.formats.detect import read_run


@pytest.mark.parametrize("shard", ["model-00001-*", "model-00002-*", "pytorch_model-00002-*"])
def test_a_shard_of_another_save_is_refused(shard, tmp_path, capsys):
    for seed in (1, 2):
        convert(weights(seed), tmp_path / str(seed), max_shard_size=280, format="torch" if "torch" in shard else None)
    shutil.copy(next((tmp_path / "2").glob(shard)), tmp_path / "1")
    for read in (zeroload.open, lambda source: convert(source, tmp_path / "out")):
        with pytest.raises(CheckpointError, match="mixes the files of different saves"):
            read(tmp_path / "1")
    assert cli.main(["inspect", str(tmp_path / "1")]) == 1
    assert "damaged" in capsys.readouterr().out


def test_a_shard_of_version_1_is_another_saves_and_one_from_another_tool_is_an_edit(tmp_path):
    convert(VERSION_1 / "sharded", tmp_path, max_shard_size=200)
    shard = tmp_path / "model-00002-of-00003.safetensors"
    edited = {name: tensor + 1 for name, tensor in load_file(shard).items()}
    shutil.copy(VERSION_1 / "sharded" / shard.name, shard)
    with pytest.raises(CheckpointError, match="different saves"):
        zeroload.open(tmp_path)
    save_file(edited, shard)
    assert_same({name: zeroload.open(tmp_path)[name] for name in edited}, edited)


@pytest.mark.ranks(2, hardware="cpu")
def test_training_state_of_another_save_is_refused(tmp_path):
    engine = training.start("3-bf16")
    for name in ("old", "new"):
        engines.step(engine)
        zeroload.save(engine, tmp_path / name, resumable=True)
    before = training.progress(engine)
    for name in ("state.json", "masters.safetensors", "optimizer.exp_avg.safetensors", "random.safetensors"):
        with on_first_rank() as first:
            if first:
                shutil.copytree(tmp_path / "old", tmp_path / name[:4])
                shutil.copy(next(tmp_path.glob(f"new/*/{name}")), next(tmp_path.glob(f"{name[:4]}/*/{name}")))
                assert cli.main(["inspect", str(tmp_path / name[:4])]) == 1
        with all_raise(CheckpointError, f"different saves.*{name}"):
            zeroload.resume(engine, tmp_path / name[:4])
    engines.assert_same(training.progress(engine), before)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("writer", ["zeroload", "deepspeed"])
def test_a_run_with_an_export_in_it(writer, tmp_path):
    engine, other, run = training.start("3-bf16"), training.start("3-bf16", seed=1), tmp_path / "run"

    def assert_taken(*verbs, source=run):
        for verb in verbs:
            zeroload.load(other, training.weights(seed=3))
            verb(other, source)
            engines.assert_same(engines.seen(other), engines.seen(engine))

    engines.step(engine, 2)  # The warm-up starts at a rate of zero.
    zeroload.save(engine, run)
    engines.step(engine, 2)
    training.save(engine, run, writer, tag="step2")
    for verb in (zeroload.load, zeroload.verify, lambda _, source: convert(source, tmp_path / "out")):
        with all_raise(CheckpointError, r"two saves.*model\.safetensors.*tag='step2'"):
            verb(other, run)
    assert_taken(zeroload.resume)
    zeroload.save(engine, run)  # Of the same step, so they are one save.
    assert_taken(zeroload.load, zeroload.resume)
    at_the_tag = training.progress(engine)
    engines.step(engine)
    zeroload.save(engine, run)
    assert_taken(zeroload.load)
    assert "was saved after it" in " ".join(zeroload.resume(other, run, missing_ok=True).notes)
    engines.assert_same(training.progress(other), at_the_tag)
    assert_taken(zeroload.load, source=shutil.copytree(run, tmp_path / f"copy{dist.get_rank()}"))
    engines.step(engine)
    if writer == "zeroload":
        zeroload.save(engine, run / "step2", resumable=True)
    else:
        engine.save_checkpoint(str(run), "step2", save_latest=False)
    with all_raise(CheckpointError, "two saves"):
        zeroload.load(other, run)
    assert_taken(zeroload.resume)


@pytest.mark.ranks(2, hardware="cpu")
def test_an_export_inside_a_deepspeed_tag(tmp_path):
    engine, other = training.start("3-bf16"), training.start("3-bf16", seed=1)
    engines.step(engine, 2)
    engine.save_checkpoint(str(tmp_path), "last")
    zeroload.save(engine, tmp_path / "last")
    assert zeroload.resume(other, tmp_path).global_steps == 2
    engines.step(engine)
    engine.save_checkpoint(str(tmp_path), "last")
    with all_raise(CheckpointError, "two saves"):
        zeroload.load(other, tmp_path)
    zeroload.resume(other, tmp_path)
    engines.assert_same(training.progress(other), training.progress(engine))


@pytest.mark.parametrize("how", ["renamed", "without metadata"])
def test_weights_that_have_lost_their_training_state_are_said_to(how, tmp_path):
    convert(RESUMABLE, tmp_path, resumable=True)
    path = tmp_path / "model.safetensors"
    path.rename(tmp_path / "final.safetensors") if how == "renamed" else save_file(weights(), path)
    with pytest.raises(CheckpointError, match="doesn't name the training state"):
        read_run(tmp_path)


@pytest.mark.parametrize("then", ["copied", "the tag's weights removed", "the tag saved again", "the tag rewritten"])
def test_an_export_stays_the_newer_until_the_tag_is_written_again(then, tmp_path):
    convert(weights(1), tmp_path / "run", tag="s1")
    convert(weights(2), tmp_path / "run")
    run = shutil.copytree(tmp_path / "run", tmp_path / "copy", copy_function=shutil.copy)
    if then == "the tag's weights removed":
        (run / "s1/model.safetensors").unlink()
    elif then != "copied":
        (convert if "saved" in then else save_file)(weights(3), run / "s1/model.safetensors")
        with pytest.raises(CheckpointError, match="two saves"):
            zeroload.open(run)
        return
    assert_same(zeroload.open(run), weights(2))


def test_a_tag_of_the_source_is_not_taken_for_the_new_one(tmp_path):
    for seed in (1, 3):
        convert(weights(seed), tmp_path / "run", tag=f"step{seed}")
    with pytest.raises(ValueError, match=r"open\(source, tag='step1'\)"):
        convert(tmp_path / "run", tmp_path / "out", tag="step1")
    convert(tmp_path / "run", tmp_path / "out", tag="step3")
    assert_same(zeroload.open(tmp_path / "out"), weights(3))


def test_a_later_file_that_readers_would_pass_over_is_not_hidden_in_silence(tmp_path):
    convert(weights(1), tmp_path)
    convert(weights(1), tmp_path / "pytorch_model.bin")
    assert_same(zeroload.open(tmp_path), weights(1))
    convert(weights(2), tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"two saves, model\.safetensors and pytorch_model\.bin"):
        zeroload.open(tmp_path)


def test_an_export_that_differs_from_its_tag_where_no_sample_shows_it(tmp_path):
    table = torch.rand(9_999)
    convert({"table": table}, tmp_path)
    table[0] = 7
    convert({"table": table}, tmp_path, tag="later")
    with pytest.raises(CheckpointError, match=r"differ in some weights.*tag='later'"):
        zeroload.open(tmp_path)["table"]


@pytest.mark.ranks(2, hardware="cpu")
def test_accelerates_two_models_are_not_taken_for_two_steps(tmp_path):
    actor, critic = training.start("3-bf16"), training.start("3-bf16", seed=1)
    actor.save_checkpoint(str(tmp_path), "pytorch_model")
    zeroload.load(critic, tmp_path)
    zeroload.load(critic, training.weights(seed=1))
    critic.save_checkpoint(str(tmp_path), "pytorch_model_1")
    for verb in (zeroload.load, zeroload.resume):
        with all_raise(CheckpointError, "several models.*pytorch_model, pytorch_model_1"):
            verb(critic, tmp_path)
    zeroload.resume(critic, tmp_path, tag="pytorch_model")
    engines.assert_same(engines.seen(critic), engines.seen(actor))


def test_a_run_without_latest_is_never_taken_for_one_that_has_yet_to_start(tmp_path):
    run = shutil.copytree(VERSION_1 / "trainer-adapter", tmp_path / "run")
    assert_same(zeroload.open(run), load_file(run / "checkpoint-2/adapter_model.safetensors"))
    shutil.copytree(run / "checkpoint-2", run / "checkpoint-4")
    with pytest.raises(CheckpointError, match=r"several tags.*checkpoint-4, checkpoint-2"):
        zeroload.open(run)
    tag = shutil.copytree(RESUMABLE, tmp_path / "other" / "step2")
    (tag / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match="weights are gone") as caught:
        zeroload.open(tag.parent)
    assert not isinstance(caught.value, CheckpointNotFoundError)
