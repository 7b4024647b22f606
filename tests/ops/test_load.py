"""A load sticks, in every kind of model and engine."""

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_optimizer_state
from safetensors.torch import save_file
from torch import nn

import zeroload
from tests.support import engines, internals, transformers_models
from tests.support.engines import (
    MAIN_SETUPS,
    SETUPS,
    all_raise,
    assert_holds,
    assert_same,
    seen,
    snapshot,
    step,
    written,
)
from tests.support.models import Net, Stack, untied, weights


@pytest.mark.ranks(3)
@pytest.mark.parametrize("setup", [*SETUPS, "3-bf16-bf16masters"])
def test_a_load_sticks_on_a_new_engine_and_between_steps(setup, tmp_path):
    engine = engines.engine(setup)
    for seed, method in enumerate(["auto", "direct", "gather", "exchange"], 1):
        state = weights(seed=seed)
        report = zeroload.load(engine, written(tmp_path / f"{seed}.bin", torch.save, state), method=method)
        assert (report.method, *report) == (method.replace("auto", "direct"), [], [])
        assert_holds(engine, state)
        seen(engine)  # A forward without a step leaves gathered copies behind.


@pytest.mark.ranks(2)
@pytest.mark.parametrize("method", ["direct", "gather", "exchange"])
@pytest.mark.parametrize("setup", ["2-bf16", "3-bf16", "3-fp32"])
def test_tensors_larger_than_every_buffer(setup, method, tmp_path, monkeypatch):
    internals.shrink(monkeypatch, chunk_bytes=32, bucket_bytes=80, batch_bytes=200)
    engine, state = engines.engine(setup), weights()
    zeroload.load(engine, written(tmp_path / "w.safetensors", save_file, untied(state)), method=method)
    assert_holds(engine, state)
    zeroload.save(engine, tmp_path / "out.bin", dtype=torch.float32, method=method, exclude="frozen.*")
    shift = state["gain.shift"].to(engine.module.gain.shift.dtype).float()  # Older releases cast buffers too.
    assert_same(
        torch.load(tmp_path / "out.bin"),
        {name: t for name, t in state.items() if "frozen" not in name} | {"gain.shift": shift},
    )


@pytest.mark.ranks(2)
def test_forward_gives_the_plain_models_loss(tmp_path):
    plain = Net()
    plain.load_state_dict(weights())
    engine = engines.engine("3-fp32")
    zeroload.load(engine, written(tmp_path / "pytorch_model.bin", torch.save, plain.state_dict()))
    step(engine)
    assert engine(Net.batch()).item() == plain.to(engine.device)(Net.batch()).item()


@pytest.mark.ranks(2)
def test_the_next_step_does_not_undo_a_load_of_zeros():
    engine = engines.engine("3-bf16")
    step(engine, 2)
    zeros = {name: torch.zeros_like(value) for name, value in weights().items()}
    zeroload.load(engine, zeros)
    assert_holds(engine, zeros)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("method", ["direct", "gather"])
@pytest.mark.parametrize("setup", MAIN_SETUPS)
def test_before_initialize_the_values_are_rounded_and_the_report_says_so(setup, method):
    model, state = engines.build(setup).to(torch.bfloat16), weights()
    report = zeroload.load(model, state, method=method)
    assert "rounded" in str(report)
    engine = engines.initialize(model, setup)
    assert_holds(engine, {name: t.bfloat16() if t.is_floating_point() else t for name, t in state.items()})
    assert "rounded" not in str(zeroload.load(engine, state))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", [*MAIN_SETUPS, "1-bf16-fp32grads", "0-fp16-fused"])
def test_the_engine_is_found_from_its_module(setup):
    engine = engines.engine(setup)
    step(engine)
    zeroload.load(engine.module, weights())
    assert_holds(engine, weights())


@pytest.mark.ranks(3)
@pytest.mark.parametrize("setup", [*MAIN_SETUPS, "1-bf16-fp32grads", "0-fp16-fused"])
def test_a_submodule_changes_alone(setup):
    engine, old = engines.engine(setup), weights(seed=1)
    zeroload.load(engine, old)
    step(engine)
    body = {name.removeprefix("body."): t for name, t in weights(seed=2).items() if name.startswith("body.")}
    if setup.startswith("3"):
        zeroload.load(engine.module.body, body)
    else:
        with all_raise(ValueError, "engine="):
            zeroload.load(engine.module.body, body)
        assert_holds(engine, old)
        zeroload.load(engine.module.body, body, engine=engine)
    assert_holds(engine, old | {f"body.{name}": value for name, value in body.items()})


@pytest.mark.ranks(2, hardware="cpu")
def test_the_engine_of_another_model_is_refused():
    first, second = engines.engine("2-bf16"), engines.engine("2-bf16")
    with all_raise(ValueError, "another model"):
        zeroload.load(first.module.body, {}, engine=second)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("part", ["engine", "submodule"])
def test_an_engine_without_an_optimizer_drops_its_gathered_copies(part):
    engine, state = engines.engine("3-bf16", optimizer=None), weights()
    for _ in range(3):
        before = seen(engine)
    if part == "engine":
        zeroload.load(engine, state)
    else:
        zeroload.load(engine.module.body, state, rename={"body.": ""}, strict=False)
        state = before | {name: value for name, value in state.items() if name.startswith("body.")}
    after = seen(engine)
    assert_same(after, {name: state[name].to(value.dtype) for name, value in after.items()})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", ["2-bf16", "3-bf16"])
def test_in_the_middle_of_gradient_accumulation(setup):
    engine = engines.engine(setup, gradient_accumulation_steps=2)
    step(engine, 3)
    zeroload.load(engine, weights())
    assert_holds(engine, weights())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", MAIN_SETUPS)
def test_a_parameter_frozen_after_initialize_keeps_its_load(setup):
    engine = engines.engine(setup)
    step(engine)
    engine.module.body[0].weight.requires_grad_(False)
    zeroload.load(engine, weights())
    engine.module.body[0].weight.requires_grad_(True)
    assert_holds(engine, weights())


@pytest.mark.ranks(3)
def test_partitioned_and_plain_parameters_in_one_model():
    model = engines.build("3-fp32")
    model.body[2] = nn.Linear(5, 7)
    zeroload.load(model, weights())
    assert_same(zeroload.state_dict(model, rank=None), weights())
    assert_holds(engines.initialize(model, "3-fp32"), weights())


@pytest.mark.ranks(3)
def test_padding_is_zeroed():
    engine = engines.engine("3-bf16")
    partition = engine.module.gain.tiny.ds_tensor
    partition.fill_(float("nan"))
    zeroload.load(engine, weights())
    assert dist.get_rank() == 0 or partition.item() == 0
    assert_holds(engine, weights())


@pytest.mark.ranks(2)
def test_a_parameter_without_elements():
    def make():
        return nn.ParameterDict({"none": nn.Parameter(torch.zeros(0, 3)), "some": nn.Parameter(torch.zeros(3))})

    model, state = engines.build("3-fp32", make), weights(make)
    for method in ("direct", "gather"):
        zeroload.load(model, state, method=method)
        assert_same(zeroload.state_dict(model, rank=None, method=method), state)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", [*MAIN_SETUPS, "0-fp32", "0-fp16-fused", "1-bf16-fp32grads"])
def test_moments_stay_unless_reset(setup):
    def moved_by_momentum(**options):
        engine = engines.engine(setup, lr=0.1)
        step(engine, 2)
        zeroload.load(engine, weights(), include="body.0.*", **options)
        before = engines.masters(engine)
        engine.backward(engine(Net.batch()) * 0)
        engine.step()
        return {name for name, master in engines.masters(engine).items() if not torch.equal(master, before[name])}

    kept = moved_by_momentum()
    assert kept > {"body.0.weight", "body.0.bias"}
    assert moved_by_momentum(reset_optimizer=True) == kept - {"body.0.weight", "body.0.bias"}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", MAIN_SETUPS)
def test_a_whole_reset_trains_like_a_new_engine(setup):
    used, new = engines.engine(setup, lr=0.1), engines.engine(setup, lr=0.1)
    step(used, 3)
    for engine in (used, new):
        zeroload.load(engine, weights(), reset_optimizer=True)
        step(engine, 2)
    assert_same(snapshot(used), snapshot(new))


@pytest.mark.ranks(2)
def test_tensors_left_out_keep_every_bit():
    engine = engines.engine("3-bf16", lr=0.1)
    step(engine, 2)
    before = snapshot(engine)
    moment = safe_get_full_optimizer_state(engine.module.embed.weight, "exp_avg").clone()
    zeroload.load(engine, weights(), include="body.*", reset_optimizer=True)
    after = snapshot(engine)
    assert_same(
        {n: t for n, t in after.items() if "body" not in n}, {n: t for n, t in before.items() if "body" not in n}
    )
    assert torch.equal(safe_get_full_optimizer_state(engine.module.embed.weight, "exp_avg"), moment)


@pytest.mark.ranks(3, hardware="cpu")
@pytest.mark.parametrize("name", ["w.safetensors", "w.bin"])
def test_each_rank_reads_its_share_and_sends_nothing(name, tmp_path):
    def make():
        return nn.Sequential(*(nn.Linear(501, 499) for _ in range(4)))

    def bytes_read_by_process():
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1])

    state = weights(make)
    path = written(tmp_path / name, torch.save if name.endswith("bin") else save_file, state)
    model = engines.build("3-fp32", make)
    zeroload.load(model, path)  # The first call reads Python modules too.
    collectives, before = dist.group.WORLD._get_sequence_number_for_group(), bytes_read_by_process()
    report = zeroload.load(model, path)
    read = bytes_read_by_process() - before
    assert dist.group.WORLD._get_sequence_number_for_group() == collectives
    assert report.bytes_read <= read <= path.stat().st_size * (1 / 3 + 0.01)
    assert sum(engines.from_all_ranks(report.bytes_read)) == sum(value.nbytes for value in state.values())


@pytest.mark.ranks(2, hardware="cpu")
def test_inside_gathered_parameters_is_refused():
    engine = engines.engine("3-bf16")
    with (
        deepspeed.zero.GatheredParameters(engine.module.embed.weight, modifier_rank=0),
        all_raise(zeroload.UnsupportedError, "GatheredParameters"),
    ):
        zeroload.load(engine, weights())


@pytest.mark.ranks(2, hardware="cpu")
def test_inside_zero_init():
    state = weights()
    with deepspeed.zero.Init(config_dict_or_path=engines.config("3-fp32")):
        model = Net()
        zeroload.load(model, state if dist.get_rank() == 0 else None)
    assert_holds(engines.initialize(model, "3-fp32"), state)


class Counter(nn.Linear):
    def __init__(self, state=None):
        super().__init__(7, 7)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["out.safetensors", "out.bin", "out"])
def test_extra_state_travels(name, tmp_path):
    plain = {"calls": 3, "kind": ("a", None, b"\xff"), 7: [1.5]}

    def make(*states):
        return Stack(a=Counter(states[0]), b=Counter(states[1]), c=Counter(states[2]))

    old = engines.engine("3-bf16", lambda: make(plain, torch.arange(5.0, dtype=torch.float64), {"t": torch.arange(3)}))
    zeroload.save(old, tmp_path / name, dtype=torch.float32, max_shard_size=200)
    new = engines.engine("3-bf16", lambda: make(None, None, None), seed=1)
    assert zeroload.verify(new, tmp_path / name, include="*_extra_state").different == [
        "a._extra_state",
        "b._extra_state",
        "c._extra_state",
    ]
    zeroload.load(new, tmp_path / name)
    step(new)
    assert new.module.a.state == plain
    assert_same({"b": new.module.b.state, **new.module.c.state}, {"b": old.module.b.state, "t": torch.arange(3)})
    assert zeroload.verify(new, tmp_path / name).ok
    assert zeroload.state_dict(new, rank=None)["a._extra_state"] == plain


@pytest.mark.ranks(2, hardware="cpu")
def test_extra_state_that_is_not_plain_is_named(tmp_path):
    engine = engines.engine("3-bf16", lambda: Stack(a=Counter(range(3))))
    with all_raise(zeroload.UnsupportedError, r"a\._extra_state"):
        zeroload.save(engine, tmp_path / "out.bin")
    zeroload.save(engine, tmp_path / "out.bin", exclude="a._extra_state")
    with all_raise(zeroload.MismatchError, r"a\._extra_state"):
        zeroload.load(engine, tmp_path / "out.bin")
    state = zeroload.state_dict(engine, rank=None)
    with all_raise(zeroload.CheckpointError, r"a\._extra_state.*not plain data"):
        zeroload.load(engine, written(tmp_path / "torch.bin", torch.save, state))


def test_without_a_process_group(tmp_path):
    def make():
        model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.Linear(3, 7))
        model[2].weight = nn.Parameter(torch.empty(3, 7).t())
        return model.to(memory_format=torch.channels_last)

    model, state = make(), weights(make)
    torch.save(state, tmp_path / "w.pt")
    report = zeroload.load(model, str(tmp_path / "w.pt"))
    assert_same(model.state_dict(), state)
    assert report.bytes_read == sum(value.nbytes for value in state.values())
    assert str(report).startswith("Loaded 9 tensors")
    zeroload.save(model, tmp_path / "out.pt")
    assert_same(torch.load(tmp_path / "out.pt"), state)


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_wrappers_are_looked_through(wrap):
    model = Net()
    zeroload.load(wrap(model), weights())
    assert_same(model.state_dict(), weights())
    assert list(zeroload.state_dict(wrap(model))) == list(weights())


def test_a_missing_batch_counter_is_forgiven_as_in_pytorch():
    model, state = nn.BatchNorm1d(3), weights(lambda: nn.BatchNorm1d(3))
    del state["num_batches_tracked"]
    report = zeroload.load(model, state)
    assert (report.method, report.missing_keys) == ("direct", [])
    assert_same(model.state_dict(), state | {"num_batches_tracked": torch.tensor(0)})


def test_one_progress_bar_when_asked(capsys):
    zeroload.load(Net(), weights())
    assert capsys.readouterr().err == ""
    zeroload.load(Net(), weights(), progress=True)
    bar = capsys.readouterr().err
    assert "zeroload.load: 100%" in bar
    assert bar.count("\n") == 1


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("setup", ["0-bf16", "2-bf16"])
def test_a_module_that_was_initialized_twice(setup):
    engine = engines.initialize(engines.engine(setup).module, setup)
    for seed, model in enumerate((engine, engine.module)):
        zeroload.load(model, weights(seed=seed))
        assert_holds(engine, weights(seed=seed))


def test_key_and_tag_are_never_ignored(tmp_path):
    torch.save({"model": weights(), "ema": weights(seed=2)}, tmp_path / "two.pt")
    for source, options in ((zeroload.open(tmp_path / "two.pt"), {"key": "ema"}), (weights(), {"tag": "step1"})):
        with pytest.raises(ValueError, match=r"zeroload\.open"):
            zeroload.load(Net(), source, **options)


@pytest.mark.slow
@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize(("method", "most_mib"), [("direct", 64), ("exchange", 128)])
def test_memory_does_not_grow_with_the_model(method, most_mib, tmp_path):
    """With a cast, which fills the whole pool once reads run in threads. Any read that waits may start them."""

    def peaks_mib(layers):
        def make():
            return nn.ParameterList(nn.Parameter(torch.ones(5001, 5001)) for _ in range(layers))  # 100 MB each

        def load():
            return transformers_models.peak_mib(zeroload.load, engines.build("3-bf16", make), folder, method=method)

        folder = tmp_path / str(layers)
        zeroload.save(engines.build("3-fp32", make), folder, max_shard_size="150MB")
        cold = load()  # A save leaves most of its files out of the cache.
        for path in folder.iterdir():
            path.read_bytes()
        return cold, load()

    assert max(*peaks_mib(2), *peaks_mib(8)) < most_mib


def test_a_tensor_can_still_be_resized_after_a_load_and_a_save(tmp_path):
    model = nn.Module()
    model.register_buffer("table", torch.zeros(5))
    save_file({"table": torch.ones(5)}, tmp_path / "in.safetensors")
    zeroload.load(model, tmp_path / "in.safetensors")
    zeroload.save(model, tmp_path / "out.safetensors")
    assert model.table.resize_(1000)[:5].tolist() == [1] * 5


@pytest.mark.parametrize("nbytes", [0, 16])
def test_a_weight_whose_storage_was_freed_is_refused(nbytes, tmp_path):
    model, path = nn.Linear(8, 8), tmp_path / "w.safetensors"
    save_file(nn.Linear(8, 8).state_dict(), path)
    model.weight.untyped_storage().resize_(nbytes)
    for verb in (zeroload.load, zeroload.save, zeroload.verify):
        with pytest.raises(zeroload.UnsupportedError, match="storage has been freed of weight"):
            verb(model, path)
