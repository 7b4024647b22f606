"""What starts training in the middle of a run gets the updates that plain PyTorch gives it, in any group."""

import json

import pytest
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from torch import nn

import zeroload
from tests.support import engines
from tests.support.engines import masters, step
from tests.support.models import Net, weights
from tests.support.training import assert_close, save


class Fused(FusedAdam):
    """FusedAdam's own `step`, with its kernel in Python, so that it needs no compiler."""

    def __init__(self, parameters, lr):
        defaults = {"lr": lr, "bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
        torch.optim.Optimizer.__init__(self, parameters, defaults | {"amsgrad": False})
        self.adam_w_mode, self.set_grad_none, self._dummy_overflow_buf = 1, True, None

    @staticmethod
    def multi_tensor_adam(_chunk, _flag, lists, lr, beta1, beta2, eps, count, *_):
        for grad, weight, first, second in zip(*lists, strict=True):
            first.lerp_(grad, 1 - beta1), second.lerp_(grad * grad, 1 - beta2)
            weight -= lr * first / (1 - beta1**count) / ((second / (1 - beta2**count)).sqrt() + eps)


class OnCpu(DeepSpeedCPUAdam):
    """The same for DeepSpeedCPUAdam."""

    def __init__(self, parameters, lr):
        Fused.__init__(self, parameters, lr)
        self.fp32_optimizer_states, self.opt_id, self.ds_opt_adam = True, 0, self

    def adam_update(self, _id, count, lr, beta1, beta2, eps, _decay, _corrected, weight, grad, first, second):
        Fused.multi_tensor_adam(0, 0, [[grad], [weight], [first], [second]], lr, beta1, beta2, eps, count)

    def adam_update_scaled_copy(self, *arguments):
        *usual, _scale, copy = arguments
        self.adam_update(*usual)
        copy.copy_(usual[8])

    adam_copy_supported = adam_block_numel = destroy_adam = staticmethod(lambda *_: 1)
    adam_grad_scale_supported = staticmethod(lambda: False)


OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, lr=0.01),
    "Adam": lambda parameters: torch.optim.Adam(parameters, lr=0.01),
    "NAdam": lambda parameters: torch.optim.NAdam(parameters, lr=0.01),
    "Adagrad": lambda parameters: torch.optim.Adagrad(parameters, lr=0.01, lr_decay=0.5),
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.001, momentum=0.9, dampening=0.5),
    "Fused": lambda parameters: Fused(parameters, lr=0.01),
    "OnCpu": lambda parameters: OnCpu(parameters, lr=0.01),
}


def start(setup, name, make=Net, frozen=(), seed=0):
    """All that trains is in one group."""
    model = engines.build(setup, make)
    zeroload.load(model, weights(make, seed))
    for own, parameter in model.named_parameters():
        parameter.requires_grad_(not own.startswith(frozen))
    optimizer = OPTIMIZERS[name]([parameter for parameter in model.parameters() if parameter.requires_grad])
    untested = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    return engines.initialize(model, setup, arguments={"optimizer": optimizer}, **untested)


class Plain:
    def __init__(self, name):
        self.model = Net()
        self.model.load_state_dict(weights(seed=0))
        self.optimizer = OPTIMIZERS["Adam" if name == "Fused" else name](self.model.parameters())

    def step(self, times, frozen=()):
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(not name.startswith(frozen))
        for _ in range(times):
            self.optimizer.zero_grad()
            self.model(Net.batch()).backward()
            self.optimizer.step()
        return {name: parameter.detach() for name, parameter in self.model.named_parameters()}


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize(
    ("setup", "name", "writer"),
    [
        ("3-fp32-subgroups", "AdamW", "zeroload"),
        ("3-fp32", "Fused", "deepspeed"),
        ("2-fp32", "NAdam", "deepspeed"),
        ("2-fp32-offload", "Adagrad", "zeroload"),
        ("3-fp32", "SGD", "zeroload"),
        ("0-fp32", "Fused", "zeroload"),
    ],
)
def test_layers_unfrozen_into_a_shared_group_follow_plain_pytorch_through_later_resumes(setup, name, writer, tmp_path):
    plain, engine = Plain(name), None
    for steps, frozen in [(4, ("frozen", "gain")), (2, ("gain",)), (0, ()), (3, ())]:
        engine, is_first = start(setup, name, frozen=frozen, seed=int(engine is not None)), engine is None
        if not is_first:
            zeroload.resume(engine, tmp_path)
        step(engine, steps)
        expected = plain.step(steps, frozen)
        if steps or name != "SGD":  # It has no count that would tell a saved momentum of zero from none.
            save(engine, tmp_path, writer, tag=f"{engine.global_steps}-{len(frozen)}")
    assert_close(masters(engine), expected)


@pytest.mark.ranks(2, hardware="stand-ins")
@pytest.mark.parametrize(("setup", "name"), [("3-fp32", "AdamW"), ("2-fp32", "AdamW"), ("0-fp32", "Fused")])
def test_a_part_whose_optimizer_is_reset_starts_as_under_a_new_one(setup, name, tmp_path):
    plain, engine = Plain(name), start(setup, name)
    step(engine, 4)
    plain.step(4)
    zeroload.load(engine, engine, include=["body.0", "gain"], reset_optimizer=True)
    for parameter in (*plain.model.body[0].parameters(), *plain.model.gain.parameters()):
        del plain.optimizer.state[parameter]
    step(engine, 2)
    engine.save_checkpoint(str(tmp_path))
    step(engine, 2)
    engine.load_checkpoint(str(tmp_path))
    step(engine)
    assert_close(masters(engine), plain.step(3))


class Sloped(nn.Module):
    """Every gradient is 1, for which each of Adam's updates is the learning rate."""

    batch = staticmethod(Net.batch)

    def __init__(self, rows):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(rows, 3))

    def forward(self, _):
        return self.table.sum()


@pytest.mark.ranks(2, hardware="cpu")
@pytest.mark.parametrize("setups", [("3-fp32", "2-fp32", "0-fp32"), ("0-fp32", "0-fp32", "3-fp32")])
def test_added_rows_start_fresh(setups, tmp_path):
    for rows, setup in zip((3, 5, 8), setups, strict=True):
        engine = start(setup, "Adam", lambda rows=rows: Sloped(rows))
        zeroload.resume(engine, tmp_path, on_mismatch="resize", missing_ok=True)
        for _ in range(3):
            before = masters(engine)["table"]
            step(engine)
            assert_close(masters(engine), {"table": before - 0.01})
        zeroload.save(engine, tmp_path, resumable=True, tag=str(rows))


@pytest.mark.ranks(2, hardware="cpu")
def test_fused_adams_one_count_is_every_parameters(tmp_path):
    plain, old = Plain("Adam"), start("0-fp32", "Fused")
    step(old, 3)
    zeroload.save(old, tmp_path, resumable=True)
    (path,) = tmp_path.glob("*/state.json")
    record, expected = json.loads(path.read_text()), plain.step(5)
    ((names, scalars),) = ((cohort["names"], cohort["scalars"]) for cohort in record["cohorts"])
    assert scalars == {"step": 3}
    # As version 1 recorded it.
    record |= {"version": 1, "settings": {"optimizer": "FusedAdam"}}
    record["cohorts"] = [
        {"names": names[:-1], "group": 0, "scalars": {"step": 0}},
        {"names": names[-1:], "group": 0, "scalars": scalars},
    ]
    engines.written(path, lambda path: path.write_text(json.dumps(record)))
    new = start("3-fp32", "Adam", seed=1)
    zeroload.resume(new, tmp_path)
    step(new, 2)
    assert_close(masters(new), expected)


@pytest.mark.ranks(2, hardware="cpu")
def test_cpu_adam_sends_each_piece_to_its_own_place():
    """With a GPU, DeepSpeed has the kernel hand over the new weights piece by piece."""
    engine = start("3-bf16-offload", "OnCpu")
    step(engine, 2)
    zeroload.load(engine, engine, include="body.0", reset_optimizer=True)
    (master,), inner = engine.optimizer.fp32_partitioned_groups_flat, engine.basic_optimizer
    sent, master.grad, inner.param_groups[0]["params"] = torch.zeros_like(master), torch.ones_like(master), [master]

    def send(_, start, count, values):
        sent[start : start + count] = values

    inner.step(bf16_copy=(16, lambda _, __, count: torch.empty(count, dtype=torch.bfloat16), send))
    assert torch.equal(sent, master.bfloat16().float())
