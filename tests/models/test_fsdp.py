"""FSDP2, HSDP and tensor-parallel DTensors. The truth is `full_tensor()`, a forward pass, and plain PyTorch."""

import copy
import json

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import zeroload
from tests.support import engines
from tests.support import transformers_models as hf
from tests.support.engines import all_raise, assert_same, written
from tests.support.models import untied, weights
from tests.support.training import assert_close
from zeroload import MismatchError, UnsupportedError

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DATA = torch.randint(11, (6, 6, 4), generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    """A tie, a frozen layer, a buffer, and a tensor with fewer rows than there are ranks."""

    def __init__(self, vocabulary=11):
        super().__init__()
        self.embed, self.up, self.down = nn.Embedding(vocabulary, 7), nn.Linear(7, 10), nn.Linear(10, 7)
        self.gate, self.frozen = nn.Linear(7, 1), nn.Linear(7, 7).requires_grad_(False)
        self.head = nn.Linear(7, vocabulary, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.zeros(7))

    def forward(self, tokens):
        x = self.down(self.up(self.embed(tokens.to(self.shift.device))).tanh()) + self.shift
        return self.head(self.frozen(x) * self.gate(x).sigmoid()).square().mean() / 100


def sharded(layout="fsdp", model=None):
    model, size = Net() if model is None else model, dist.get_world_size()
    if layout in ("fsdp", "columns"):
        mesh = init_device_mesh(DEVICE, (size,))
    else:
        mesh = init_device_mesh(DEVICE, (2, size // 2)[:: 1 if layout == "hsdp" else -1], mesh_dim_names=("dp", "tp"))
    if "tp" in layout:
        parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        mesh = mesh["dp"]
    if layout == "tp":
        return model.to(DEVICE)
    fully_shard(model.up, mesh=mesh)
    fully_shard(
        model.down,
        mesh=mesh,
        shard_placement_fn=lambda one: Shard(one.ndim - 1) if layout == "columns" and one.ndim > 1 else None,
    )
    return fully_shard(model, mesh=mesh)


def whole(model):
    return {
        name: (one.full_tensor() if isinstance(one, DTensor) else one).cpu().clone()
        for name, one in model.state_dict().items()
    }


def plain(seed=1):
    model = Net()
    model.load_state_dict(weights(Net, seed))
    return model


def optimizer_of(model, kind=torch.optim.AdamW, **options):
    options |= {"eps": 1e-3} if kind is torch.optim.AdamW else {}
    optimizer = kind([one for one in model.parameters() if one.requires_grad], lr=0.02, foreach=False, **options)
    return optimizer, schedule(optimizer)


def schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def train(model, optimizer, scheduler, steps, rank=0, size=1):
    losses = []
    for step in steps:
        (loss := model(DATA[step].chunk(size)[rank])).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    return losses


def check_every_verb(layout, folder):
    model, truth = sharded(layout), weights(Net)
    model(DATA[0])  # It leaves the root's parameters gathered.
    zeroload.load(model, written(folder / "w.safetensors", save_file, untied(truth)))
    torch.testing.assert_close(model(DATA[0]).cpu(), plain()(DATA[0]))
    assert zeroload.verify(model, truth) and not zeroload.verify(model, weights(Net, 2))
    assert_same(whole(model), truth)

    for name, method in (("direct.bin", "direct"), ("exchange.bin", "exchange")):
        zeroload.save(model, folder / name, method=method)
        assert_same(torch.load(folder / name), truth)
    assert_same(zeroload.state_dict(model, rank=None), truth)
    assert_same(dict(zeroload.stream(model)), truth)

    other, average = sharded(), zeroload.Average(model, decay=0.5)
    zeroload.load(other, model)
    assert_same(whole(other), truth)
    zeroload.blend(model, weights(Net, 2), 0.5)
    blended = {name: value.lerp(weights(Net, 2)[name], 0.5) for name, value in truth.items()}
    assert_close(whole(model), blended)
    average.update()
    with average.applied():
        assert_close(whole(model), {name: value.lerp(blended[name], 0.5) for name, value in truth.items()})

    train(model, *(ours := optimizer_of(model)), range(2))
    zeroload.save(model, folder / "run", resumable=True, optimizer=ours[0], scheduler=ours[1])
    train(model, *ours, range(2, 4))
    for resumed in (sharded(layout), other):
        theirs = optimizer_of(resumed)
        assert zeroload.resume(resumed, folder / "run", optimizer=theirs[0], scheduler=theirs[1]).global_steps == 2
        train(resumed, *theirs, range(2, 4))
        (assert_close if resumed is other else assert_same)(whole(resumed), whole(model))


@pytest.mark.ranks(3)
def test_every_verb(tmp_path):
    check_every_verb("fsdp", tmp_path)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", ["tp", "columns"])
def test_every_verb_on_columns(layout, tmp_path):
    check_every_verb(layout, tmp_path)


@pytest.mark.slow
@pytest.mark.ranks(4, hardware="cpu")
@pytest.mark.parametrize("layout", ["hsdp", "fsdp+tp"])
def test_every_verb_on_a_mesh_of_two_dimensions(layout, tmp_path):
    check_every_verb(layout, tmp_path)
    model = sharded(layout, plain())
    torch.save(model.state_dict(), tmp_path / f"model_world_size_4_rank_{dist.get_rank()}.pt")
    dist.barrier()
    assert_same(dict(zeroload.open(tmp_path)), weights(Net))


def stretch_under_zero(setup, folder, steps):
    model = engines.build(setup, Net, seed=steps[0])
    optimizer, _ = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr=0.02, eps=1e-3), None
    engine = engines.initialize(model, setup, arguments={"optimizer": optimizer, "lr_scheduler": schedule})
    if not zeroload.resume(engine, folder, missing_ok=True):
        zeroload.load(engine, weights(Net))
    assert engine.global_steps == steps[0]
    losses = []
    for step in steps:
        engine.backward(loss := engine(DATA[step].chunk(dist.get_world_size())[dist.get_rank()]))
        engine.step()
        losses.append(loss.item())
    zeroload.save(engine, folder, resumable=True)
    return losses


def stretch_under_fsdp(folder, steps):
    with torch.device("meta"):
        model = sharded(model=Net())
    optimizer, scheduler = optimizer_of(model)
    zeroload.resume(model, folder, optimizer=optimizer, scheduler=scheduler)
    losses = train(model, optimizer, scheduler, steps, dist.get_rank(), dist.get_world_size())
    zeroload.save(model, folder, resumable=True, optimizer=optimizer, scheduler=scheduler)
    return losses


def test_a_run_goes_from_zero_3_through_fsdp_to_zero_2(on_ranks, tmp_path):
    stretches = [
        on_ranks(3, stretch_under_zero, setup="3-fp32", folder=tmp_path, steps=(0, 1)),
        on_ranks(2, stretch_under_fsdp, folder=tmp_path, steps=(2, 3)),
        on_ranks(2, stretch_under_zero, setup="2-fp32", folder=tmp_path, steps=(4, 5)),
    ]
    unbroken = plain()
    losses = train(unbroken, *optimizer_of(unbroken), range(6))
    torch.testing.assert_close(torch.cat([torch.tensor(some).mean(0) for some in stretches]), torch.tensor(losses))
    expected = {name: value for name, value in unbroken.state_dict().items() if name != "head.weight"}
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), expected)


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("form", ["application", "flattened"])
def test_a_run_goes_on_from_torchs_own_checkpoint(form, tmp_path):
    model = sharded(model=plain())
    train(model, *(ours := optimizer_of(model)), range(2))
    options = StateDictOptions(flatten_optimizer_state_dict=form == "flattened")
    state, optimizer = get_state_dict(model, ours[0], options=options)
    rest = {"optim": optimizer, "scheduler": ours[1].state_dict(), "position": 12}
    dcp.save(state | rest if form == "flattened" else {"app": {"model": state} | rest}, checkpoint_id=tmp_path / "run")
    train(model, *ours, range(2, 6))
    resumed = sharded()
    theirs = optimizer_of(resumed)
    report = zeroload.resume(resumed, tmp_path / "run", optimizer=theirs[0], scheduler=theirs[1])
    assert (report.global_steps, report.client_state["position"]) == (2, 12)
    train(resumed, *theirs, range(2, 6))
    assert_same(whole(resumed), whole(model))


@pytest.mark.ranks(2, hardware="cpu")
def test_state_that_was_made_on_the_meta_device_is_resumed(tmp_path):
    model = sharded(model=plain())
    train(model, *(ours := optimizer_of(model, torch.optim.Adagrad)), range(2))
    zeroload.save(model, tmp_path, resumable=True, optimizer=ours[0], scheduler=ours[1])
    with torch.device("meta"):
        resumed = sharded()
    theirs = optimizer_of(resumed, torch.optim.Adagrad)
    zeroload.resume(resumed, tmp_path, optimizer=theirs[0], scheduler=theirs[1])
    for run in ((model, *ours), (resumed, *theirs)):
        train(*run, range(2, 4))
    assert_same(whole(resumed), whole(model))


class Factored(torch.optim.Optimizer):
    """torch's Adafactor doesn't run on DTensors. This keeps a sharded sum for each row, and a partial one of all."""

    def __init__(self, parameters, lr, foreach):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for one in self.param_groups[0]["params"]:
            state, rows = self.state[one], one.grad.square().sum(-1, keepdim=True)
            state |= {
                key: state[key] + new if key in state else new for key, new in (("rows", rows), ("all", rows.sum()))
            }
            sizes = state["rows"].sum().full_tensor() + state["all"].full_tensor()
            one -= one.grad * (self.param_groups[0]["lr"] / (sizes.item() + 1e-6) ** 0.5)


@pytest.mark.ranks(3)
def test_factored_state_goes_on_in_the_same_set_up(tmp_path):
    def start(seed):
        model = sharded(model=plain(seed))
        return model, *optimizer_of(model, Factored)

    old, new = start(1), start(2)
    train(*old, range(2))
    zeroload.save(old[0], tmp_path, resumable=True, optimizer=old[1], scheduler=old[2])
    zeroload.resume(new[0], tmp_path, optimizer=new[1], scheduler=new[2])
    for run in (old, new):
        train(*run, range(2, 4))
    assert_same(whole(new[0]), whole(old[0]))


@pytest.mark.ranks(2, hardware="cpu")
def test_rows_that_a_resume_adds_start_with_a_new_optimizer(tmp_path):
    model = sharded(model=plain())
    train(model, *(ours := optimizer_of(model)), range(2))
    zeroload.save(model, tmp_path, resumable=True, optimizer=ours[0], scheduler=ours[1])
    results = []
    for grown in (Net(14), Net(14)):
        grown.load_state_dict(weights(lambda: Net(14)))
        grown = sharded(model=grown) if results else grown
        theirs = optimizer_of(grown)
        zeroload.resume(grown, tmp_path, optimizer=theirs[0], scheduler=theirs[1], on_mismatch="resize")
        train(grown, *theirs, range(2, 4))
        results.append(whole(grown))
    assert_close(*results)


def sharded_llama(model):
    for layer in model.get_decoder().layers:
        fully_shard(layer, mesh=init_device_mesh(DEVICE, (dist.get_world_size(),)))
    return fully_shard(model, mesh=init_device_mesh(DEVICE, (dist.get_world_size(),)))


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("kind", ["tied", "mixtral"])
def test_a_transformers_model_on_the_meta_device(kind, tmp_path):
    source = hf.saved(truth := hf.tiny(kind), tmp_path / "source")
    with torch.device("meta"):
        model = sharded_llama(type(truth)(copy.deepcopy(truth.config)))
    for options in ({"exclude": "model.norm"}, {"rename": {"model.norm": "other"}}):
        with all_raise(MismatchError, "model.norm.weight"):
            zeroload.load(model, source, **options)
        assert all(one.is_meta for one in (*model.parameters(), *model.buffers()))
    assert zeroload.resume(model, tmp_path / "none", missing_ok=True, optimizer=optimizer_of(model)[0]) is None
    assert all(one.is_meta for one in model.parameters())
    zeroload.load(model, source)
    torch.testing.assert_close(hf.logits(model), hf.logits(truth))
    assert hf.ties(model) == hf.ties(truth)
    zeroload.save(model, tmp_path / "out")
    assert_same(hf.files_of(tmp_path / "out"), hf.files_of(source))
    assert json.loads((tmp_path / "out/config.json").read_text()) == json.loads((source / "config.json").read_text())


@pytest.mark.ranks(2, hardware="cpu")
def test_an_adapter(tmp_path):
    truth = hf.randomized(peft.get_peft_model(hf.tiny("llama"), peft.LoraConfig(r=3, target_modules=["q_proj"])))
    model = sharded_llama(copy.deepcopy(truth))
    zeroload.save(model, tmp_path / "ours")
    assert_same(hf.files_of(tmp_path / "ours"), hf.files_of(written(tmp_path / "theirs", truth.save_pretrained)))
    zeroload.save(model, tmp_path / "merged", merge_lora=True)
    merged = hf.plain(transformers.AutoModelForCausalLM, tmp_path / "merged")
    torch.testing.assert_close(hf.logits(merged), hf.logits(truth))


@pytest.mark.ranks(2, hardware="cpu")
def test_a_load_hook_runs_and_fsdp_keeps_its_parameters():
    def halve(module, state, prefix, *_):
        state[prefix + "bias"] = state[prefix + "bias"] / 2

    model, truth = sharded(), plain()
    model.up.register_load_state_dict_pre_hook(halve)
    zeroload.load(model, weights(Net))
    truth.up.bias.data /= 2
    for one in (model, truth):
        train(one, *optimizer_of(one), range(2))
    assert_close(whole(model), whole(truth))


@pytest.mark.ranks(2, hardware="cpu")
def test_refusals(tmp_path):
    early, model = torch.optim.Adam((net := Net()).parameters()), sharded(model=net)
    with all_raise(ValueError, "Make the optimizer after fully_shard"):
        zeroload.save(model, tmp_path, resumable=True, optimizer=early)
    with all_raise(ValueError, "without DeepSpeed, pass optimizer="):
        zeroload.save(model, tmp_path, resumable=True)
    with all_raise(ValueError, "add resumable=True"):
        zeroload.save(model, tmp_path, optimizer=optimizer_of(model)[0])
    wrapper = ZeroRedundancyOptimizer((other := Net()).parameters(), torch.optim.Adam)
    with all_raise(UnsupportedError, "wraps another"):
        zeroload.save(other, tmp_path, resumable=True, optimizer=wrapper)

    stream = zeroload.stream(model, bucket_size=64)
    next(stream)
    model(DATA[0]).backward()
    torch.optim.Adam(model.parameters(), foreach=True).step()
    with all_raise(zeroload.ZeroloadError, "has taken a step"):
        list(stream)

    with torch.device("meta"):
        (model := Net()).register_buffer("table", torch.arange(3), persistent=False)
    with all_raise(UnsupportedError, "no checkpoint has them: table"):
        zeroload.load(sharded(model=model), weights(Net))
    partial = DTensor.from_local(torch.ones(2), init_device_mesh(DEVICE, (2,)), [Partial()])
    with all_raise(UnsupportedError, "doesn't know which of its elements"):
        zeroload.save(nn.ParameterList([partial]), tmp_path)
