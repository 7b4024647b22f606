"""Engines of every layout, each with the plain PyTorch model that it stands for."""

import contextlib
import dataclasses

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from torch import nn

from tests.support import engines

TOKENS = torch.tensor([[1, 4, 6, 2, 0, 5, 3, 3]])
EXPERTS = 4


class Block(nn.Module):
    """What tensor parallelism splits: by rows, by columns, and three fused projections each by themselves."""

    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.fused, self.out = nn.Linear(width, 3 * hidden), nn.Linear(hidden, width, bias=False)
        self.norm = nn.LayerNorm(width)
        self.register_buffer("shift", torch.zeros(width))

    def forward(self, x):
        x = self.down(self.up(x).tanh())
        query, key, value = self.fused(x).tanh().chunk(3, -1)
        return self.norm(x + self.out(query * key + value)) + self.shift.to(x.dtype)


class PlainMoE(nn.Module):
    """DeepSpeed's layer with one expert a token, in plain PyTorch and under the same names."""

    def __init__(self, width):
        super().__init__()
        self.deepspeed_moe = nn.ModuleDict({"gate": nn.Module(), "experts": nn.Module()})
        self.deepspeed_moe.gate.wg = nn.Linear(width, EXPERTS, bias=False)
        self.deepspeed_moe.experts.deepspeed_experts = nn.ModuleList(nn.Linear(width, width) for _ in range(EXPERTS))

    def forward(self, x):
        weight, chosen = (x.float() @ self.deepspeed_moe.gate.wg.weight.float().T).softmax(-1).max(-1, keepdim=True)
        outputs = torch.stack([expert(x) for expert in self.deepspeed_moe.experts.deepspeed_experts])
        return ((weight.to(x.dtype) * outputs.take_along_dim(chosen[None], 0)[0]),)


class Model(nn.Sequential):
    def forward(self, x):
        x = x.to(self[0].weight.device)
        for layer in self:
            x = layer(x)
            x = x[0] if isinstance(x, tuple) else x
        return x


def _mixtral(tied):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 7, "num_hidden_layers": 1, "num_local_experts": EXPERTS}
    return MixtralForCausalLM(MixtralConfig(tie_word_embeddings=tied, experts_implementation="eager", **sizes))


def loss_of(output, _=None):
    return (output.float() - 0.5).square().mean()


@dataclasses.dataclass(frozen=True)
class Case:
    layout: str
    setup: str
    ways: int = 2
    """The size of the layout's groups, or its number of stages."""
    vocabulary: int = 7
    width: int = 5
    hidden: int = 7
    tied: bool = True
    frozen: tuple = ()
    built_whole: bool = True
    """Whether AutoTP gets a model that was not built under `zero.Init`."""

    def __str__(self):
        return f"{self.layout}{self.ways}-{self.setup}"

    def plain(self, moe=PlainMoE):
        if self.layout == "autoep":
            return _mixtral(self.tied)
        width = self.width
        middle = moe(width) if self.layout == "moe" else nn.Linear(width, width)
        blocks = Block(width, self.hidden), middle, Block(width, self.hidden)
        model = Model(nn.Embedding(self.vocabulary, width), *blocks, nn.Linear(width, self.vocabulary))
        if self.tied:
            model[4].weight = model[0].weight
        for name in self.frozen:
            model.get_submodule(name).requires_grad_(False)
        return model

    def weights(self, seed=1):
        """A state dict of fp32 values that no 16-bit type holds."""
        torch.manual_seed(seed)
        state = self.plain().state_dict(keep_vars=True)
        for value in state.values():
            value.data.uniform_(-0.9, 0.9)
            if not isinstance(value, nn.Parameter):  # Whether a buffer is cast depends on how the model was built.
                value.mul_(64).round_().div_(64)
        return {name: value.detach() for name, value in state.items()}

    def engine(self, lr=0.0, seed=0, **changes):
        engines.forget_groups()
        torch.manual_seed(seed)
        return getattr(self, f"_{self.layout}")(lr, changes)

    def output(self, engine):
        with torch.no_grad():
            if self.layout != "pipeline":
                return self._forward(engine).float().cpu()
            outputs = []
            with engine.module.register_forward_hook(lambda *seen: outputs.append(seen[2].float().cpu())):
                engine.eval_batch(self._batches())
        return engines.from_all_ranks(outputs[0])[-1]

    def step(self, engine, times=1):
        for _ in range(times):
            if self.layout == "pipeline":
                engine.train_batch(self._batches())
            else:
                engine.backward(loss_of(self._forward(engine)))
                engine.step()

    def save_checkpoint(self, engine, folder):
        """Data-parallel subgroups would write the same files at once, so each has its own folder."""
        replica = dist.get_rank() % (dist.get_world_size() // self.ways) if self.layout == "subgroups" else 0
        engine.save_checkpoint(folder / f"theirs{replica}")
        return folder / "theirs0"

    def assert_computes(self, engine, weights, steps=True):
        """As the plain model does with these weights, before and after a step at a rate of zero."""
        dtype, plain = engines.dtype_of(self.setup), self.plain().to(engine.device)
        plain.load_state_dict(weights)
        for parameter in plain.parameters():
            parameter.data = parameter.data.to(dtype)
        with torch.no_grad():
            expected = self._forward(plain).float().cpu()
        # Sums that are split over ranks round differently. A misplaced weight is off by the weights' own size.
        tolerance = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.15}[dtype]
        for _ in range(1 + steps):
            torch.testing.assert_close(self.output(engine), expected, rtol=0, atol=tolerance)
            self.step(engine, steps)

    def _forward(self, model):
        output = model(TOKENS.to(deepspeed.get_accelerator().current_device_name()))
        return getattr(output, "logits", output)

    def _batches(self):
        return iter([(TOKENS, TOKENS)])

    def _ordinary(self, lr, changes):
        return engines.engine(self.setup, self.plain, lr=lr, **changes)

    def _hpz(self, lr, changes):
        return self._ordinary(
            lr, engines.merged(changes, {"zero_optimization": {"zero_hpz_partition_size": self.ways}})
        )

    def _sequence(self, lr, changes):
        model = engines.build(self.setup + "-noinit", self.plain)
        mesh = (dist.get_world_size() // self.ways, self.ways)
        return engines.initialize(model, self.setup, lr, {"mesh_param": mesh}, **changes)

    def _subgroups(self, lr, changes):
        size = dist.get_world_size()
        made = [dist.new_group(list(range(first, size, size // self.ways))) for first in range(size // self.ways)]
        mpu = DataGroups(made[dist.get_rank() % len(made)], [dist.new_group([r]) for r in range(size)][dist.get_rank()])
        config = engines.config(self.setup) | {"train_batch_size": size}
        partitioned = self.setup.startswith("3")
        init = deepspeed.zero.Init(config_dict_or_path=config, data_parallel_group=mpu.group) if partitioned else None
        with init or contextlib.nullcontext():
            model = self.plain()
        return engines.initialize(model, self.setup, lr, {"mpu": mpu}, **changes)

    def _moe(self, lr, changes):
        def moe(width):
            return MoE(width, nn.Linear(width, width), EXPERTS, self.ways, 1, EXPERTS, EXPERTS, use_rts=False)

        model = self.plain(moe)
        trained = {"params": [p for p in model.parameters() if p.requires_grad], "name": "all"}
        arguments = {"model_parameters": split_params_into_different_moe_groups_for_optimizer(trained)}
        return engines.initialize(model, self.setup, lr, arguments, **changes)

    def _pipeline(self, lr, changes):
        layers = list(self.plain())
        if self.tied and self.ways > 1:
            layers[0] = TiedLayerSpec("embed", nn.Embedding, self.vocabulary, self.width)
            layers[4] = TiedLayerSpec("embed", nn.Linear, self.width, self.vocabulary)
        layers[2] = layers[2] if "2" in self.frozen else LayerSpec(nn.Linear, self.width, self.width)
        model = PipelineModule(layers, self.ways, loss_fn=loss_of, partition_method="uniform")
        return engines.initialize(model, self.setup, lr, **changes)

    def _autotp(self, lr, changes):
        specs = [
            {"patterns": [r".*up\.weight$"], "partition_type": "column"},
            {"patterns": [r".*fused\.weight$"], "partition_type": "column", "shape": [3, -1], "partition_dim": 0},
            {"patterns": [r".*(down|out)\.weight$"], "partition_type": "row"},
        ]
        split = {"autotp_size": self.ways, "partition_config": {"use_default_specs": False, "layer_specs": specs}}
        model = engines.build(self.setup + "-noinit" * self.built_whole, self.plain)
        return engines.initialize(model, self.setup, lr, tensor_parallel=split, **changes)

    def _autoep(self, lr, changes):
        split = {"enabled": True, "autoep_size": self.ways, "preset_model": "mixtral", "use_grouped_mm": False}
        model = self.plain()
        return engines.initialize(model, self.setup, lr, {"model_parameters": None}, expert_parallel=split, **changes)


class DataGroups:
    """An `mpu` that has data-parallel subgroups, and splits no tensor."""

    def __init__(self, group, alone):
        self.group, self.alone = group, alone

    def get_data_parallel_group(self):
        return self.group

    def get_data_parallel_rank(self):
        return self.group.rank()

    def get_data_parallel_world_size(self):
        return self.group.size()

    def get_model_parallel_group(self):
        return self.alone

    def get_model_parallel_rank(self):
        return self.alone.rank()

    def get_model_parallel_world_size(self):
        return self.alone.size()
