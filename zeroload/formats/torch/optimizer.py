"""The training state in a tree that `torch.distributed.checkpoint` saved, where `get_state_dict` has named it.

The optimizer's entry has `state` and `param_groups`, either nested or flattened into dotted keys.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

from zeroload.core.catalog import StoredTensor
from zeroload.core.errors import UnsupportedError, shorten
from zeroload.core.training import ADAM, MOMENT, Record, Scalars, Training, cohorts_of, scheduler_steps, simple_values
from zeroload.formats import plain, rounding
from zeroload.formats.torch.torch_file import as_stored

_WAY_OUT = "Resume it with torch.distributed.checkpoint, or take the weights alone with zeroload.load."


def is_optimizer(entry: object) -> bool:
    return isinstance(entry, dict) and any(str(key).partition(".")[0] == "param_groups" for key in entry)


def trains_any(saved: dict[Any, Any], names: Container[str]) -> bool:
    flat = (str(key).partition(".")[2].rpartition(".")[0] for key in saved)
    return any(name in names for name in (saved["state"] if isinstance(saved.get("state"), dict) else flat))


def training_of(
    label: str, weights: Mapping[str, StoredTensor], saved: dict[Any, Any], others: dict[Any, Any]
) -> Training[StoredTensor]:
    """`others` are the entries beside the model's and the optimizer's, which become `client_state`."""
    try:
        states, groups = (saved.get("state", {}), saved["param_groups"]) if "param_groups" in saved else _nested(saved)
        members = [(name, number) for number, group in enumerate(groups) for name in group["params"]]
        if strays := [repr(name) for name, _ in members if name not in weights]:
            raise UnsupportedError(
                f"The optimizer in {label} has parameters that its model doesn't name: {shorten(strays)}. Save what "
                f"get_state_dict gives. {_WAY_OUT}"
            )
        tensors: dict[str, dict[str, StoredTensor]] = {}
        parameters = [(n, group, _split(label, n, weights[n], states.get(n, {}), tensors)) for n, group in members]
        settings = [simple_values({k: _number(v) for k, v in one.items()}, ("params", "param_names")) for one in groups]
    except (AttributeError, LookupError, TypeError):
        raise UnsupportedError(f"The optimizer in {label} is not as get_state_dict gives it. {_WAY_OUT}") from None
    scheduled = next((steps for one in others.values() if (steps := scheduler_steps(one)) is not None), None)
    counts = [scalars["step"] for *_, scalars in parameters if 0 <= scalars.get("step", -1) < 2**63]
    record = Record(
        global_steps=int(max(counts, default=scheduled or 0)),
        global_samples=0,
        skipped_steps=0,
        scheduler_steps=scheduled,
        loss_scale={},
        optimizer=ADAM if settings and "amsgrad" in settings[0] else None,
        groups=settings,
        cohorts=cohorts_of(parameters),
        settings={},
        client_states=[{}],
    )
    for key, value in others.items():
        try:
            record.client_states[0] |= plain.freeze({key: value}, as_stored, instances=True)
        except plain.NotPlain as error:
            record.lost_client_state[str(key)] = f"it {error}"
        if scheduler_steps(value) is not None and key in record.client_states[0]:
            record.helpers["lr_scheduler"] = record.client_states[0][key]
    return Training(record, tensors)


def _nested(flat: dict[Any, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """There, each parameter has its own copy of its group's settings."""
    tables: dict[str, dict[str, Any]] = {"state": {}, "param_groups": {}}
    for path, value in flat.items():
        table, _, rest = path.partition(".")
        name, _, key = rest.rpartition(".")
        tables[table].setdefault(name, {})[key] = value
    groups: dict[str, dict[str, Any]] = {}
    for name, settings in tables["param_groups"].items():
        sign = repr(sorted(simple_values({key: _number(value) for key, value in settings.items()}).items()))
        groups.setdefault(sign, settings | {"params": []})["params"].append(name)
    return tables["state"], [*groups.values()]


def _split(
    label: str, name: str, weight: StoredTensor, state: dict[Any, Any], tensors: dict[str, dict[str, StoredTensor]]
) -> Scalars:
    """Put a parameter's moments into `tensors`, and return its scalars."""
    scalars = {}
    for key, value in state.items():
        is_moment = isinstance(value, StoredTensor) and value.shape == weight.shape and key != "step"
        if is_moment and str(key).isidentifier():
            tensors.setdefault(MOMENT + key, {})[name] = value
        elif type(number := _number(value)) in (int, float):
            scalars[str(key)] = number
        elif value is not None:
            raise UnsupportedError(
                f"The optimizer in {label} keeps {key!r} for {name}, which is neither one value for each element nor a "
                f"number. {_WAY_OUT}"
            )
    return scalars


def _number(value: Any) -> Any:
    if not (isinstance(value, StoredTensor) and value.numel == 1):
        return value
    values = rounding.values_of(value.bytes_of(0, 1), value.dtype)
    return value if values is None else values.item()
