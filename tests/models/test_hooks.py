"""A module's own hooks give what they give under plain PyTorch."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import zeroload
from tests.support import engines, internals
from tests.support.engines import all_raise, assert_holds, assert_same, seen, snapshot, step, written
from tests.support.models import Stack, weights
from zeroload.models import hooks


class Transposed(nn.Linear):
    """Its file holds the weight transposed, under another name."""

    def __init__(self):
        super().__init__(7, 7)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "kernel"] = destination.pop(prefix + "weight").t()

    def _load_from_state_dict(self, state, prefix, *rest):
        if prefix + "kernel" in state:
            state[prefix + "weight"] = state.pop(prefix + "kernel").t()
        super()._load_from_state_dict(state, prefix, *rest)


class Halves(nn.Linear):
    """It writes its parameters itself, in parts."""

    def __init__(self):
        super().__init__(7, 7)
        self.register_state_dict_post_hook(Halves.split)

    def split(self, state, prefix, _):
        state[prefix + "top"], state[prefix + "bottom"] = state.pop(prefix + "weight").split(
            [3, self.weight.shape[0] - 3]
        )

    def _load_from_state_dict(self, state, prefix, _metadata, _strict, missing, *_):
        if prefix + "bottom" not in state:
            missing.append(prefix + "bottom")
            return
        self.weight.data[:3].copy_(state[prefix + "top"])
        self.weight.data[3:] = state[prefix + "bottom"]
        self.bias.data = state[prefix + "bias"]


def clamped():
    def clamp(module, _):
        module.weight.data.clamp_(max=0.5)

    layer = nn.Linear(7, 7)
    layer.register_load_state_dict_post_hook(clamp)
    return layer


def hooked():
    return Stack(a=Transposed(), b=Halves(), plain=nn.Linear(7, 7), c=clamped(), d=Transposed())


def two_layers():
    return Stack(a=nn.Linear(7, 7), b=nn.Linear(7, 7))


def renaming(model=None):
    def on_save(_, state, prefix, __):
        for name in list(state):
            state[f"net.{name}"] = state.pop(name)

    def on_load(_, state, *__):
        for name in list(state):
            state[name.removeprefix("net.")] = state.pop(name)

    model = model or two_layers()
    model.b = checkpoint_wrapper(model.b)
    model.register_state_dict_post_hook(on_save)
    model.register_load_state_dict_pre_hook(on_load)
    return model


def loaded_plainly(make, state):
    model = make()
    model.load_state_dict(state)
    return model


def by_own_names(model):
    return {name: parameter.detach() for name, parameter in nn.Module.named_parameters(model)}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kept_bytes", [0, 32 << 20])
@pytest.mark.parametrize("setup", ["2-bf16", "3-bf16"])
def test_hooks_that_compute(setup, kept_bytes, tmp_path, monkeypatch):
    internals.shrink(monkeypatch, kept_bytes=kept_bytes)
    engine = engines.engine(setup, hooked)
    for seed, method in enumerate(["auto", "gather", "exchange"]):
        state = weights(hooked, seed)
        plain = loaded_plainly(hooked, state)
        path = written(tmp_path / f"{seed}.bin", torch.save, state)
        assert not zeroload.verify(engine, path).ok
        assert zeroload.load(engine, path, method=method).method == "gather"
        assert_holds(engine, by_own_names(plain))
        assert zeroload.verify(engine, path).ok
        zeroload.save(engine, tmp_path / "out.bin", dtype=torch.float32, method=method)
        assert_same(torch.load(tmp_path / "out.bin"), plain.state_dict())
        assert_same(dict(zeroload.stream(engine)), plain.bfloat16().state_dict())


@pytest.mark.ranks(2)
def test_hooks_that_only_rename_make_nothing_whole(tmp_path, monkeypatch):
    monkeypatch.delattr(hooks.StandIn, "whole")
    engine, state = engines.initialize(renaming(engines.build("3-fp32", two_layers)), "3-fp32"), weights(renaming)
    report = zeroload.load(engine, written(tmp_path / "w.bin", torch.save, state))
    assert sum(engines.from_all_ranks(report.bytes_read)) == sum(value.nbytes for value in state.values())
    step(engine)
    assert engine(Stack.batch()).item() == loaded_plainly(renaming, state).to(engine.device)(Stack.batch()).item()
    assert_same(zeroload.state_dict(engine, rank=None), state)


@pytest.mark.ranks(2)
def test_problems_under_hooks_are_found_before_anything_is_written():
    engine, state = engines.engine("3-bf16", hooked), weights(hooked)
    before = snapshot(engine)
    wrong = state | {"d.kernel": torch.ones(7, 8), "a.stray": torch.ones(1)}
    del wrong["c.bias"], wrong["b.bottom"]
    with all_raise(zeroload.MismatchError, r"d\.weight is \[8, 7\] in the source and \[7, 7\]") as caught:
        zeroload.load(engine, wrong)
    assert (*caught.value.report,) == (["c.bias", "b.bottom"], ["a.stray"])
    with all_raise(KeyError, "b.top"):
        zeroload.load(engine, {name: value for name, value in state.items() if name != "b.top"})
    with all_raise(zeroload.CheckpointError, "hollow"):
        zeroload.load(engine, state | {"c.weight": torch.empty(0)})
    assert_same(snapshot(engine), before)
    zeroload.load(engine, state | wrong, strict=False, on_mismatch="resize", exclude="c.*")
    assert_holds(
        engine,
        by_own_names(loaded_plainly(hooked, state))
        | {"d.weight": torch.ones(7, 7), "c.weight": before["c.weight"], "c.bias": before["c.bias"]},
    )


class Growing(nn.Linear):
    """Like a quantization observer: the file decides its buffer's shape. It also keeps a value for itself."""

    def __init__(self):
        super().__init__(7, 7)
        self.register_buffer("history", torch.zeros(0, dtype=torch.float32))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.history.resize_(state[prefix + "history"].shape)
        self.kept = state.pop(prefix + "kept")
        state[prefix + "bias"] = torch.rand(7)
        super()._load_from_state_dict(state, prefix, *rest)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", ["2-bf16", "3-bf16"])
def test_a_hook_may_resize_a_buffer_keep_a_tensor_and_draw_random_numbers(setup, tmp_path):
    engine = engines.engine(setup, lambda: Stack(a=Growing()))
    state = weights(lambda: Stack(a=Growing())) | {"a.history": torch.arange(3.0), "a.kept": torch.ones(2)}
    path = written(tmp_path / "w.bin", torch.save, state)
    torch.manual_seed(0)
    first_ranks = torch.rand(7)
    torch.manual_seed(dist.get_rank())
    zeroload.load(engine, path)
    assert_holds(engine, state | {"a.bias": first_ranks})
    assert type(engine.module.a.kept) is torch.Tensor
    assert engine.module.a.kept.tolist() == [1, 1]


@pytest.mark.ranks(2)
def test_a_hook_that_gathers_on_one_rank_only_does_not_hang():
    engine = engines.engine("3-bf16", lambda: Stack(a=nn.Linear(7, 7)))
    engine.module.a.register_state_dict_pre_hook(lambda module, *_: dist.get_rank() or module.weight.sum())
    with all_raise(zeroload.RankError, "not in the same call"):
        zeroload.state_dict(engine)
    assert seen(engine)["a.weight"].shape == (7, 7)


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = -state[prefix + "weight"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("way", ["mapping", "model", "torch.save", "out.bin", "out.safetensors", "unversioned"])
def test_hooks_get_the_version_of_the_module_that_was_saved(way, tmp_path):
    old, new = Stack(old=Versioned(7, 7)), Stack(new=Versioned(7, 7))
    source = {"mapping": old.state_dict(), "model": old, "unversioned": dict(old.state_dict())}.get(way, tmp_path / way)
    if way == "torch.save":
        torch.save({"model": old.state_dict()}, source)
    elif way.startswith("out"):
        zeroload.save(old, source)
    zeroload.load(new, source, rename={"old.": "new."})
    assert torch.equal(new.new.weight, -old.old.weight if way == "unversioned" else old.old.weight)


def test_pytorchs_own_hooks():
    def make(norm=nn.utils.parametrizations.weight_norm):
        return nn.Sequential(
            norm(nn.Linear(3, 5)), nn.utils.spectral_norm(nn.Linear(5, 5)), nn.InstanceNorm1d(5), nn.LSTM(5, 2)
        )

    with pytest.warns(FutureWarning):
        old = weights(lambda: make(nn.utils.weight_norm))
    model = make()
    zeroload.load(model, old)
    assert_same(zeroload.state_dict(model), loaded_plainly(make, old).state_dict())


def test_a_root_with_its_own_methods():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(3, 5)

        def state_dict(self):
            return self.inner.state_dict()

        def load_state_dict(self, state, strict=True):
            return self.inner.load_state_dict(state, strict)

    model, state = Wrapper(), weights(Wrapper)
    zeroload.load(model, state)
    assert_same(model.inner.state_dict(), state)
    assert_same(zeroload.state_dict(model), state)
    with pytest.raises(zeroload.MismatchError, match="bias"):
        zeroload.load(model, {"weight": state["weight"]})


def paired(change, old="weight"):
    """A layer whose state dict holds `change(weight)` under the name `old`, where `change` undoes itself."""

    def on_save(_, state, prefix, __):
        state[prefix + old] = change(state.pop(prefix + "weight"))

    def on_load(_, state, prefix, *__):
        state[prefix + "weight"] = change(state.pop(prefix + old))

    layer = nn.Linear(7, 7)
    layer.register_state_dict_post_hook(on_save)
    layer.register_load_state_dict_pre_hook(on_load)
    return layer


@pytest.mark.ranks(2, hardware="stand-ins")
@pytest.mark.parametrize("setup", ["2-fp32", "3-fp32"])
def test_deepspeeds_masters_never_saw_the_hooks(setup, tmp_path):
    def make():
        layers = {"a": paired(torch.t), "b": paired(torch.t, "kernel"), "c": paired(lambda weight: weight, "old")}
        return Stack(**layers, d=paired(torch.t).requires_grad_(False), plain=nn.Linear(7, 7))

    unbroken, resumed = (engines.engine(setup, make, seed, lr=0.01) for seed in (0, 1))
    step(unbroken, 2)
    unbroken.save_checkpoint(str(tmp_path))
    assert zeroload.resume(resumed, tmp_path).fresh_keys == []
    for engine in (unbroken, resumed):
        step(engine, 2)
    assert_same(snapshot(resumed), snapshot(unbroken))
