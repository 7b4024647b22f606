"""AutoEP: from its own names back to the model's.

AutoEP replaces each MoE block with one that has `router` and `experts.w1`, `w2` and `w3`, and saves nothing of the
block that was there. But its presets all describe one layout, that of transformers 5, and the config names the preset.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from zeroload.core.catalog import Catalog
from zeroload.formats.deepspeed import joining, states
from zeroload.formats.deepspeed.experts import STACKED
from zeroload.formats.deepspeed.joining import Piece, Plan, Recipe
from zeroload.formats.deepspeed.states import lookup
from zeroload.formats.torch.torch_file import TorchFile

_PRESETS = ("mixtral", "qwen3_moe", "qwen3_5_moe", "deepseek_v2", "deepseek_v3", "minimax_m3")
# Each of these options describes a block that no preset does.
_OVERRIDES = (
    *("router_pattern", "expert_pattern", "expert_w1", "expert_w2", "expert_w3"),
    *("shared_experts_pattern", "shared_experts_gate_pattern"),
)
_FUSED = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
_OWN_CHILDREN = ("router", "experts", "shared_experts", "shared_experts_gate")


def plan(model: TorchFile, layers: Mapping[str, int], held: Catalog, notes: list[str]) -> Plan:
    """`layers` has each one's prefix and number of experts."""
    config = lookup(model.tree, "ds_config", "expert_parallel")
    preset = lookup(config, "preset_model")
    is_known = (
        isinstance(config, dict)
        and (preset in _PRESETS if preset else not config.get("moe_layer_pattern"))
        and not any(config.get(option) for option in _OVERRIDES)
    )
    if not is_known:
        notes.append(
            f"{held.label} doesn't show which blocks AutoEP replaced, so they have AutoEP's names: router.gate, and "
            "experts.w1 (gate), w3 (up) and w2 (down), each with all the experts."
        )
    elif preset in (None, "deepseek_v3"):
        notes.append(
            "The experts are fused, as transformers 5 has them. The checkpoint doesn't show whether the model's own "
            "code kept them otherwise."
        )
    result = joining.as_they_are(held)
    for layer, count in layers.items():
        own = {name.removeprefix(layer): result.pop(name) for name in list(result) if name.startswith(layer)}
        for name in [name for name in own if name.rpartition(".")[0] in (f"experts.{w}" for w in STACKED)]:
            del own[name]
        for name, stacked in (_FUSED if is_known else {w: (w,) for w in STACKED}).items():
            own[f"experts.{name}"] = _stack(model, held, [f"{layer}experts.{w}" for w in stacked], count)
        # The router is registered a second time, under the name that the model's hooks look for.
        children = {name: name.partition(".") for name in own}
        aliases = {
            name: f"router.{rest}"
            for name, (child, _, rest) in children.items()
            if child not in _OWN_CHILDREN and f"router.{rest}" in own
        }
        if is_known:
            is_qwen = any(child == "shared_experts_gate" for child, _, _ in children.values())
            own = {_original(name, is_qwen): recipe for name, recipe in own.items() if name not in aliases}
        else:
            own |= {alias: own[name] for alias, name in aliases.items()}
        result |= {layer + name: recipe for name, recipe in own.items()}
    return result


def _original(name: str, is_qwen: bool) -> str:
    if name.startswith("router."):
        return "gate." + name.removeprefix("router.").removeprefix("gate.")
    return name.replace("shared_experts", "shared_expert", 1) if is_qwen else name


def _stack(model: TorchFile, held: Catalog, names: Sequence[str], count: int) -> Recipe:
    """Each expert's matrices of `names`, one below the other."""
    parts = [(f"{name}.{number}", number, index) for number in range(count) for index, name in enumerate(names)]
    if absent := [name for name, _, _ in parts if name not in held.tensors]:
        return joining.whole(0, absent[0])
    shape, *others = {held.tensors[name].shape for name, _, _ in parts}
    if others or len(shape) != 2:
        raise states.malformed(model.file, f"the experts of {names[0]} are not matrices of one shape")
    rows, columns = shape
    pieces = tuple(Piece(0, name, (number, index * rows, 0), (1, rows, columns)) for name, number, index in parts)
    return Recipe(pieces, (count, len(names) * rows, columns))
