"""A save, `convert` and `keep=` destroy nothing of the user's. `test_ownership_machine` mixes these at random."""

import errno
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import zeroload
from tests.formats.helpers import assert_same, weights
from tests.support import engines, training
from tests.support.engines import all_raise
from tests.support.folders import RESUMABLE, catalog_of, killed_before, tags_in
from zeroload import CheckpointError, cli, convert
from zeroload.storage import drafts

pytestmark = pytest.mark.usefixtures("no_waiting_for_the_disk")


def tagged(run, *tags, source=RESUMABLE, **options):
    options = {"resumable": source is RESUMABLE} | options
    return [convert(source, run, tag=tag, **options) for tag in tags][-1]


def refused(folder, words, source, destination=None, **options):
    before = catalog_of(folder)
    with pytest.raises(CheckpointError, match=words):
        convert(source, destination or folder, **options)
    assert catalog_of(folder) == before


def with_value(value):
    state = dict(zeroload.open(RESUMABLE))
    state["body.0.weight"][-1, -1] = value
    return state


def rewrite(path):
    """In place, and to the same size."""
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 1))


CHANGES = {
    "copied": lambda run: shutil.copytree(run / "s1", run / "s0"),
    "renamed": lambda run: (run / "s1").rename(run / "s0"),
    "linked": lambda run: (run / "best").symlink_to("s1"),
    "a file linked": lambda run: ((run / "a").mkdir(), (run / "a/w").symlink_to(run / "s1/model.safetensors")),
    "weights renamed": lambda run: (run / "s1/model.safetensors").rename(run / "s1/good.safetensors"),
    "weights edited": lambda run: rewrite(run / "s1/model.safetensors"),
    "moments edited": lambda run: rewrite(next(run.glob("s1/*/optimizer.exp_avg.safetensors"))),
    "from another run": lambda run: (tagged(run.parent / "other", "s0"), (run.parent / "other/s0").rename(run / "s0")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_keep_leaves_a_tag_that_someone_has_touched(change, tmp_path):
    run = tmp_path / "run"
    tagged(run, "s1")
    CHANGES[change](run)
    folder = run / "s0" if (run / "s0").exists() else run / "s1"
    before = catalog_of(folder)
    report = tagged(run, "s2", "s3", "s4", keep=1)
    assert catalog_of(folder) == before
    assert tags_in(run) - {"best", "a"} == {folder.name, "s4"}
    assert report.notes[-1].endswith(f": {folder.name}")


def test_keep_goes_on_in_a_run_that_was_moved_and_leaves_added_files(tmp_path):
    tagged(tmp_path / "old", "s1", "s2")
    run = (tmp_path / "old").rename(tmp_path / "run")
    state = next(run.glob("s1/training-state-*"))
    mine = [run / "s1/eval.json", state / "notes.txt"]
    for path in mine:
        path.write_text("mine")
    tagged(run, "s3", keep=1)
    assert tags_in(run) == {"s1", "s3"}
    assert {run / "s1" / name for name in catalog_of(run / "s1")} == set(mine)


@pytest.mark.parametrize("damaged", ["model.safetensors", "*/optimizer.exp_avg.safetensors"])
def test_keep_leaves_the_last_tag_that_resumes(damaged, tmp_path):
    tagged(tmp_path, "s1", "s2", "s3")
    path = next((tmp_path / "s3").glob(damaged))
    os.truncate(path, 99) if damaged.startswith("model") else path.unlink()
    tagged(tmp_path, "export", resumable=False, keep=1)
    assert tags_in(tmp_path) - {"s3"} == {"s2", "export"}


def test_a_tag_with_a_file_of_its_state_put_aside_goes_only_for_one_that_resumes(tmp_path):
    tagged(tmp_path, "s1")
    (moments,) = tmp_path.glob("s1/*/optimizer.exp_avg_sq.safetensors")
    moments.rename(tmp_path / "aside")
    before = catalog_of(tmp_path / "s1")
    tagged(tmp_path, "export", resumable=False, keep=1)
    assert catalog_of(tmp_path / "s1") == before
    tagged(tmp_path, "s2", keep=1)
    assert tags_in(tmp_path) == {"s2"}


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_weights_that_are_not_finite_never_displace_the_last_that_are(value, dtype, tmp_path):
    tagged(tmp_path, "s1", "s2", resumable=False)
    tagged(tmp_path, "s3", "s4", source=with_value(value), dtype=dtype, keep=1)
    assert tags_in(tmp_path) == {"s2", "s4"}
    refused(tmp_path / "s2", r"without (NaN|inf).*body\.0\.weight", with_value(value), dtype=dtype)
    convert(with_value(value), tmp_path / "s4", dtype=dtype)  # As for a mask, which holds it in every save.


def test_a_value_that_is_nan_on_purpose_leaves_the_others_guarded(tmp_path):
    unset = {"best_loss": torch.tensor(torch.nan)}
    for tag, value in enumerate([1, 2, torch.nan, torch.nan]):
        convert(with_value(value) | unset, tmp_path, tag=f"s{tag}", keep=1)
    assert tags_in(tmp_path) == {"s1", "s3"}
    refused(tmp_path / "s1", r"without NaN.* in body\.0\.weight\.", with_value(torch.nan) | unset)


@pytest.mark.parametrize("name", ["ema.safetensors", "pytorch_model.bin"])
def test_the_users_weights_in_a_tag_outlive_it(name, tmp_path):
    tagged(tmp_path, "s1")
    torch.save(dict(zeroload.open(RESUMABLE)), tmp_path / "s1" / name)
    mine = catalog_of(tmp_path / "s1")[name]
    tagged(tmp_path, "s1", "s2", keep=1)
    assert {name: data for name, data in catalog_of(tmp_path / "s1").items() if name[0] != "."} == {name: mine}
    if name.startswith("ema"):
        with pytest.raises(CheckpointError, match="weights are gone"):
            zeroload.open(tmp_path, tag="s1")


def test_latest_may_be_a_link(tmp_path):
    tagged(tmp_path, "s1")
    (tmp_path / "latest").unlink()
    (tmp_path / "latest").symlink_to("s1")
    tagged(tmp_path, "s2", keep=1)
    assert (tags_in(tmp_path), (tmp_path / "latest").read_text()) == ({"s2"}, "s2")


def test_a_job_that_forgot_to_resume_replaces_no_long_run(tmp_path):
    convert(RESUMABLE, tmp_path, resumable=True)
    (record,) = tmp_path.glob("*/state.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"global_steps": 9000}))
    refused(tmp_path, "step 9,000 of a run, and this job is at step 2", RESUMABLE, resumable=True)


def test_a_model_replaces_the_old_style_folder_that_it_came_from(tmp_path):
    config = transformers.BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
    model = transformers.BertForSequenceClassification(config)
    old = {name.replace("Norm.weight", "Norm.gamma"): value for name, value in model.bert.state_dict().items()}
    torch.save(old | {"embeddings.position_ids": torch.arange(9)}, tmp_path / "pytorch_model.bin")
    zeroload.save(model, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors"]


def test_keep_never_gives_the_whole_model_for_a_part(tmp_path):
    tagged(tmp_path, "s1", "s2")
    tagged(tmp_path, "s3", "s4", include="body", keep=1)
    assert tags_in(tmp_path) == {"s2", "s4"}


@pytest.mark.ranks(2, hardware="cpu")
def test_live_saves_follow_the_same_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    engine = training.start("3-bf16")
    engines.step(engine, 2)
    zeroload.save(engine, "run", resumable=True, tag="step2", keep=1)
    zeroload.save(engine, "state", resumable=True)
    zeroload.save(engine, ".")
    before = engines.from_all_ranks(catalog_of(tmp_path))[0]
    for save in (zeroload.save, zeroload.save_async):
        with all_raise(CheckpointError, "training state.*overwrite=True"):
            save(engine, "state")
        with all_raise(CheckpointError, "frozen"):
            save(engine, ".", trainable_only=True)
        with all_raise(ValueError, "destination is empty"):
            save(engine, "")
    with_nan = engines.seen(engine)["gain.tiny"] * torch.nan
    zeroload.load(engine, {"body.2.bias": torch.cat([torch.ones(6), with_nan.float()])}, strict=False)  # On rank 1.
    with all_raise(CheckpointError, r"without NaN.*body\.2\.bias"):
        zeroload.save_async(engine, ".").result()
    assert engines.from_all_ranks(catalog_of(tmp_path))[0] == before
    zeroload.save(engine, "run", resumable=True, tag="diverged", keep=1)

    forgot_to_resume = training.start("3-bf16")
    for steps, left in [(1, {"step2", "new1"}), (2, {"new2"})]:
        engines.step(forgot_to_resume)
        zeroload.save(forgot_to_resume, "run", resumable=True, tag=f"new{steps}", keep=1)
        assert engines.from_all_ranks(tags_in(Path("run")))[0] - {"diverged"} == left


@pytest.mark.parametrize("inside", ["", "model.safetensors"])
def test_a_save_through_a_link_leaves_the_tag_alone(inside, tmp_path):
    tagged(tmp_path, "s1", resumable=False)
    (tmp_path / "best").symlink_to("s1")
    refused(tmp_path, "remove the link", with_value(1), tmp_path / "best" / inside)
    refused(tmp_path, "remove the link", with_value(1), tag="best")


def test_a_save_through_a_link_leaves_a_sibling_without_a_tag_alone(tmp_path):
    convert(weights(), tmp_path / "step1")
    (tmp_path / "best").symlink_to("step1")
    refused(tmp_path, "remove the link", weights(1), tmp_path / "best")


def test_a_folder_that_is_a_link_to_another_disk_is_saved_to_again_and_again(tmp_path):
    (tmp_path / "disk/scratch").mkdir(parents=True)
    (tmp_path / "out").symlink_to("disk/scratch")
    for seed in (1, 2):
        convert(weights(seed), tmp_path / "out")
        convert(weights(seed), tmp_path / "out/run", tag=f"s{seed}", keep=1)
    assert_same(load_file(tmp_path / "disk/scratch/model.safetensors"), weights(2))
    assert tags_in(tmp_path / "disk/scratch/run") == {"s2"}


def test_a_folder_of_links_to_a_tag_is_replaced_and_the_tag_stays(tmp_path):
    tagged(tmp_path, "s1")
    before = catalog_of(tmp_path / "s1")
    (tmp_path / "best").mkdir()
    for path in (tmp_path / "s1").glob("[!.]*"):
        (tmp_path / "best" / path.name).symlink_to(path)
    convert(RESUMABLE, tmp_path / "best", resumable=True)
    assert catalog_of(tmp_path / "s1") == before
    assert not any(path.is_symlink() for path in (tmp_path / "best").iterdir())


def test_a_save_takes_only_the_old_checkpoints_own_files(tmp_path):
    convert(RESUMABLE, tmp_path, resumable=True)
    (state,) = tmp_path.glob("training-state-*")
    shutil.copytree(state, tmp_path / "training-state-0123456789ab")
    save_file(weights(), tmp_path / "model-00009-of-00009.safetensors")
    for name in ("training-state-notes.txt", f"{state.name}/copy.safetensors"):
        (tmp_path / name).write_text("mine")
    own = {"model.safetensors", *(f"{state.name}/{name}" for name in os.listdir(state) if not name.startswith("copy"))}
    mine = {name: data for name, data in catalog_of(tmp_path).items() if name not in own}
    report = convert(RESUMABLE, tmp_path, resumable=True, max_shard_size=300)
    new = {str(path.relative_to(tmp_path)) for path in report.files}
    assert {name: data for name, data in catalog_of(tmp_path).items() if name not in new} == mine


@pytest.mark.parametrize("old", [{}, {"max_shard_size": 300}, {"format": "torch", "max_shard_size": 300}], ids=str)
def test_a_folder_is_replaced_only_by_its_like(old, tmp_path):
    convert(weights(), tmp_path, **old)
    refused(tmp_path, "layer3.weight", weights(count=3))
    refused(tmp_path, "other shapes", {name: torch.ones(5, 3) for name in weights()})
    convert({f"module.{name}": torch.ones(9, 7) for name in weights(count=5)}, tmp_path, **old)
    refused(tmp_path, "other shapes", weights(count=5))
    convert({name: torch.ones(9, 7) for name in weights(count=5)}, tmp_path, dtype="bf16")
    convert(weights(count=1), tmp_path, overwrite=True)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def mlp(width):
    return nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.Linear(width, width))


def gpt2(width=4, layers=1, words=9):
    config = transformers.GPT2Config(vocab_size=words, n_positions=4, n_embd=width, n_layer=layers, n_head=1)
    return transformers.GPT2LMHeadModel(config)


def lora(rank):
    return {"q.lora_A.weight": torch.ones(rank, 32), "q.lora_B.weight": torch.ones(32, rank)}


def table(words):
    return nn.Sequential(nn.Embedding(words, 4), nn.Linear(4, words)).state_dict()


@pytest.mark.parametrize(
    ("pair", "is_like"),
    [
        (lambda: (mlp(4).state_dict(), mlp(64).state_dict()), False),
        (lambda: (gpt2().state_dict(), gpt2(8, 2).state_dict()), False),
        (lambda: (lora(8), lora(16)), False),
        (lambda: (gpt2().state_dict(), gpt2(words=12).state_dict()), True),
        (lambda: (table(9), table(12)), True),
    ],
)
def test_a_larger_model_is_another_but_for_its_vocabulary(pair, is_like, tmp_path):
    old, new = pair()
    convert(old, tmp_path, tag="old")
    convert(old, tmp_path / "plain")
    convert(new, tmp_path, tag="new", keep=1)
    assert ("old" not in tags_in(tmp_path)) == is_like
    convert(new, tmp_path / "plain") if is_like else refused(tmp_path / "plain", "other shapes", new)


def test_no_number_of_masks_hides_a_weight_that_diverges(tmp_path):
    masks = {f"a{number}": torch.tensor([-torch.inf]) for number in range(20)}
    for tag, value in enumerate([1.0, 2.0, torch.inf, torch.inf, torch.inf]):
        convert(masks | {"z": torch.tensor([value])}, tmp_path, tag=f"s{tag}", keep=2)
    assert tags_in(tmp_path) == {"s1", "s3", "s4"}
    refused(tmp_path / "s1", r"without inf.* in z\.", masks | {"z": torch.tensor([torch.inf])})


def test_a_buffer_may_become_inf_but_not_nan(tmp_path):
    model = mlp(2)
    for value in (1.0, torch.inf):
        model.register_buffer("best_loss", torch.tensor(value))
        zeroload.save(model, tmp_path)
    model.best_loss.fill_(torch.nan)
    with pytest.raises(CheckpointError, match=r"without NaN.*best_loss"):
        zeroload.save(model, tmp_path)


def test_what_is_whole_of_a_damaged_checkpoint_still_counts(tmp_path):
    convert(weights(), tmp_path, max_shard_size=300)
    (tmp_path / "model.safetensors.index.json").write_text("{")
    os.truncate(tmp_path / "model-00001-of-00002.safetensors", 99)
    refused(tmp_path, "layer3.weight", weights(count=3))
    convert(weights(), tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_training_state_is_replaced_only_by_training_state(tmp_path, capsys):
    convert(RESUMABLE, tmp_path, resumable=True)
    for inside in ("", "model.safetensors"):
        refused(tmp_path, "training state", tmp_path, tmp_path / inside)
    refused(tmp_path, "a part of a checkpoint", tmp_path, next(tmp_path.glob("*/random.safetensors")))
    assert cli.main(["convert", str(RESUMABLE), str(tmp_path)]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert cli.main(["convert", str(RESUMABLE), str(tmp_path), "--overwrite"]) == 0
    assert os.listdir(tmp_path) == ["model.safetensors"]


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: torch.save({"model": weights(), "ema": weights(1), "epoch": 3}, path), "'epoch'.*ema.layer0"),
        (lambda path: torch.save(weights() | {"epoch": 3}, path), "'epoch'"),
        (lambda path: torch.save(nn.Linear(2, 2), path), "would destroy"),
        (lambda path: torch.save(torch.Generator().device, path), "an object"),
        (lambda path: path.write_bytes(bytes(range(200))), "other than weights"),
        (lambda path: save_file(weights(), path, {"alpha": "4"}), "metadata 'alpha'"),
    ],
)
def test_a_file_that_holds_more_than_weights_is_not_replaced(write, words, tmp_path):
    write(tmp_path / "ckpt.pt")
    refused(tmp_path, words, weights(), tmp_path / "ckpt.pt")
    convert(weights(), tmp_path / "ckpt.pt", overwrite=True)
    assert_same(torch.load(tmp_path / "ckpt.pt"), weights())


def test_the_ties_that_safetensors_notes_in_its_metadata_are_no_loss(tmp_path):
    model, path = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4, bias=False)), tmp_path / "tied.safetensors"
    model[1].weight = model[0].weight
    save_model(model, path)
    convert(path, tmp_path / "tied.bin")
    zeroload.save(model, path)
    for saved in (load_file(path), torch.load(tmp_path / "tied.bin")):
        assert_same(saved, {"0.weight": model[0].weight.detach()})


def test_a_cast_never_removes_its_own_source(tmp_path):
    torch.save(weights(), tmp_path / "pytorch_model.bin")
    for source in (tmp_path, tmp_path / "pytorch_model.bin", [weights(), tmp_path]):
        refused(tmp_path, "the source itself", source, dtype="bf16")
    run = tmp_path / "run"
    convert(weights(), run, tag="exact")
    convert(run, run, tag="half", dtype="bf16", keep=1)
    assert tags_in(run) == {"exact", "half"}


def test_converting_in_place(tmp_path):
    path = tmp_path / "ckpt.pt"
    torch.save({"model": weights(), "ema": weights(1), "epoch": 3}, path)
    refused(tmp_path, "ema", path, path, dtype="bf16")
    torch.save(weights(), path)
    convert(path, path, dtype="fp32")
    refused(tmp_path, "the source itself", path, path, dtype="bf16")
    convert(path, path, dtype="bf16", overwrite=True)
    assert_same(torch.load(path), {name: value.bfloat16() for name, value in weights().items()})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.json", '{"train_batch_size": 8}'),
        ("config.json", '{"model_type": "x", "mine": 1}'),
        ("tokenizer.json", '"mine"'),
        ("train.py", "mine"),
    ],
)
def test_a_models_side_files_replace_none_of_the_users(name, text, tmp_path):
    convert(weights(), tmp_path / "source")
    (tmp_path / "source/config.json").write_text(json.dumps({"model_type": "x", "auto_map": {}}))
    (tmp_path / "source/train.py").write_text("theirs")
    (tmp_path / "source/tokenizer.json").write_text('"theirs"')
    (tmp_path / name).write_text(text)
    refused(tmp_path, name, tmp_path / "source")
    shutil.copy(tmp_path / "source" / name, tmp_path)
    convert(tmp_path / "source", tmp_path)


def test_a_script_may_save_its_config_before_its_model(tmp_path):
    model = gpt2()
    model.config.save_pretrained(tmp_path)
    model.generation_config.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("mine")
    model.config.use_cache, model.generation_config.max_length = False, 3
    zeroload.save(model, tmp_path)
    assert not transformers.AutoConfig.from_pretrained(tmp_path).use_cache
    assert (tmp_path / "tokenizer.json").read_text() == "mine"
    transformers.BertConfig().save_pretrained(tmp_path / "other")
    with pytest.raises(CheckpointError, match=r"config\.json"):
        zeroload.save(model, tmp_path / "other")


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_whole_model_never_goes_into_an_adapters_folder(overwrite, tmp_path):
    shutil.copytree(RESUMABLE.parents[1] / "adapter", tmp_path, dirs_exist_ok=True)
    for inside in ("", "model.safetensors"):
        refused(tmp_path, "Readers would still apply", weights(), tmp_path / inside, overwrite=overwrite)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444])
def test_new_files_have_the_mode_of_those_that_they_replace(mode, tmp_path):
    for destination in (tmp_path / "w.bin", tmp_path / "out"):
        for path in convert(RESUMABLE, destination).files:
            path.chmod(mode)
    report = convert(RESUMABLE, tmp_path / "out", resumable=True, max_shard_size=300)
    paths = [*report.files, *convert(RESUMABLE, tmp_path / "w.bin").files]
    assert {path.stat().st_mode & 0o777 for path in paths} == {mode}


def tags_while_writing(monkeypatch, run):
    """What else is in the run when a save writes its first bytes."""
    seen, pwrite = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *given: (seen or seen.append(tags_in(run)), pwrite(*given))[1])
    return seen


def test_a_dead_save_of_another_tag_is_cleared_before_the_next_one_writes(tmp_path, monkeypatch):
    code = "import os, sys, zeroload; os.pwrite = lambda *_: os._exit(9); zeroload.convert(*sys.argv[1:], tag='dead')"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", code, RESUMABLE, tmp_path], env=environment).returncode == 9
    (draft,) = (tmp_path / "dead").iterdir()
    living = draft.name.rpartition("-")[0] + f"-{os.getppid()}"
    elsewhere = f"{drafts.prefix()}{'0' * 16}-{'0' * 8}-1"
    for tag, name in [("living", living), ("elsewhere", elsewhere), ("long silent", elsewhere)]:
        (tmp_path / tag / name).mkdir(parents=True)
    os.utime(tmp_path / "long silent" / elsewhere, (0, time.time() - 3600))
    seen = tags_while_writing(monkeypatch, tmp_path)
    tagged(tmp_path, "next")
    assert seen == [{"living", "elsewhere", "next"}]


def test_a_kill_at_any_moment_of_a_tagged_save_leaves_nothing_but_whole_tags(tmp_path):
    tagged(tmp_path / "start", "s1")
    for moment in range(0, 999, 2):
        run = shutil.copytree(tmp_path / "start", tmp_path / str(moment))
        if not killed_before(moment, lambda run=run: tagged(run, "s2", keep=1)):
            break
        tagged(run, "s3")
        for tag in tags_in(run):
            with zeroload.open(run, tag=tag) as opened:
                assert not opened.notes
        assert not list(run.rglob(".zeroload-draft-*"))
    assert moment > 20 and tags_in(run) == {"s2"}


def test_a_removed_file_that_nfs_keeps_open_fails_no_save(tmp_path, monkeypatch):
    tagged(tmp_path, "s1")
    unlink, held = os.unlink, (tmp_path / "s1/model.safetensors").stat().st_ino

    def as_on_nfs(path, **options):
        if os.lstat(path, **options).st_ino != held:
            unlink(path, **options)
        elif os.path.basename(path) == ".nfs0001":
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        else:
            os.rename(path, Path(path).with_name(".nfs0001"))

    monkeypatch.setattr(os, "unlink", as_on_nfs)
    tagged(tmp_path, "s2", "s3", keep=1)
    assert tags_in(tmp_path) == {"s1", "s3"}
    unlink(next(tmp_path.rglob(".nfs0001")))  # Its reader has closed it.
    monkeypatch.undo()
    tagged(tmp_path, "s4", keep=1)
    assert tags_in(tmp_path) == {"s4"}


def test_a_mount_that_renames_no_folder_works_and_one_that_renames_nothing_is_named(tmp_path, monkeypatch):
    def renaming(allowed, real=os.replace):
        def rename(source, target):
            if not allowed(source):
                raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
            real(source, target)

        monkeypatch.setattr(os, "rename", rename)
        monkeypatch.setattr(os, "replace", rename)

    renaming(os.path.isfile)
    (tmp_path / "s1" / f"{drafts.prefix()}dead").mkdir(parents=True)
    tagged(tmp_path, "s1", "s1", "s2", keep=1, max_shard_size=300)
    assert tags_in(tmp_path) == {"s2"}
    renaming(lambda source: False)
    refused(tmp_path, "mountpoint-s3.*s3://", RESUMABLE, tag="s3")


def test_the_same_rules_hold_in_a_store(bucket):
    run = f"{bucket.url}/run"
    tagged(run, "s1", "s2", resumable=False)
    for name in bucket.names("run/s1/"):
        bucket.put(f"run/best/{name}", bucket.get(f"run/s1/{name}"))
    bucket.put("run/s1/notes.txt", b"mine")
    edited = bucket.get("run/s2/model.safetensors")[:-1] + b"\1"
    bucket.put("run/s2/model.safetensors", edited)
    tagged(run, "s3", resumable=False, keep=1)
    assert bucket.names("run/s1/") == ["notes.txt"]
    assert bucket.get("run/s2/model.safetensors") == edited
    before = bucket.names()
    assert "run/best/model.safetensors" in before
    with pytest.raises(CheckpointError, match="would destroy"):
        convert(RESUMABLE, f"{run}/s3", include="body")
    assert (bucket.names(), bucket.unfinished()) == (before, [])
