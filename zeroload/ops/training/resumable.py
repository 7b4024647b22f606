"""What `save(resumable=True)` adds to the weights: masters, moments, each rank's own state and the record."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from zeroload.core.errors import UnsupportedError
from zeroload.core.names import Rename, new_names
from zeroload.core.training import MASTERS, MOMENT, SAMPLES, VERBATIM, Scalars, Training, cohorts_of, masters_of
from zeroload.formats import plain
from zeroload.models import joining
from zeroload.models.deepspeed import optimizer_state
from zeroload.models.hooks import saved_names
from zeroload.models.state import Exported, ModelState
from zeroload.models.training import LiveTraining
from zeroload.ops.call import Call
from zeroload.ops.training import bases, rank_state, verbatim
from zeroload.ops.training.optimizer import Moments
from zeroload.ranks.group import digest
from zeroload.transfer.memory import as_stored
from zeroload.transfer.tensors import Tensor

_Places = dict[tuple[str, int], tuple[int, Scalars]]
"""For each name and element from which on they apply, the parameter group and the scalars."""


def training_state(
    call: Call, weights: list[Exported], exact: ModelState, rename: Rename, client_state: object, scheduler: Any
) -> Training[Tensor]:
    """Collective. `exact` gives the same names as `weights`, from the masters."""
    group, model, selection = call.group, call.model, exact.selection
    live = LiveTraining(model, group.size, scheduler)
    # Patterns may go by the names that the model's own state_dict() gives.
    by_hooks = (
        {own for name, own in saved_names(model, call.executor).items() if name in selection} if exact.hooked else ()
    )
    model_names = [*model.by_name, *model.with_extra_state("get_extra_state")]
    names = new_names([name for name in model_names if name in selection or name in by_hooks], rename)
    _require_train_mode(live)
    helpers = {}
    if not (by_name := _by_name(call, live, names)):
        helpers[VERBATIM], own = verbatim.describe(call, live, {old for old, new in names.items() if old == new})
        groups: _Places = {
            (name, 0): (flat.group, {}) for flat in live.flats for t, _ in model.updated_in(flat) for name in t.names
        }
        of_all = model.of_all_ranks(group, "the optimizer's parameters", groups)
        by_name = {place: about for some in of_all for place, about in some.items()}, {VERBATIM: own}
    found, tensors = by_name
    parameters = [(names[name], *about, start) for (name, start), about in found.items() if name in names]
    left_out = bases.left_out(call, exact, selection)
    tensors |= rank_state.describe(call, live.progress.device, names, left_out)
    tensors[SAMPLES], sampled = bases.describe(call, left_out, rename)
    written = {name: tensor.dtype for tensor in weights for name in tensor.names}
    tensors[MASTERS] = masters_of({name: tensor.source for tensor in exact.tensors for name in tensor.names}, written)

    layout = [(role, name, source.shape) for role, named in tensors.items() for name, source in named.items()]
    group.agree(step=live.progress.counts().steps, optimizer_state=digest(layout))
    client_states = group.rendezvous("collecting client_state", _frozen(client_state), _sharing_equals)
    record = replace(live.record(cohorts_of(parameters), client_states), sampled=sampled)
    record.helpers |= helpers
    return Training(group.share("describing the training state", record), tensors)


def _by_name(
    call: Call, live: LiveTraining, names: Mapping[str, str]
) -> tuple[_Places, dict[str, dict[str, Tensor]]] | None:
    """Collective. The scalars and the moments. None if there is other state, or the ranks' scalars differ."""
    model, moments = call.model, Moments(call, writing=False)
    own: _Places = {}
    try:
        states = optimizer_state.read(live.schemas)
    except optimizer_state.NotSplittable:
        states = {}
    for flat, state in states.items():
        for tensor, piece in model.updated_in(flat):
            own |= {(name, 0): (flat.group, state.scalars) for name in tensor.names}
            moments.add(tensor.names[0], flat, piece, state.moments)
        for (name, start, _), scalars in state.others:
            own |= {(twin, start): (flat.group, scalars or {}) for twin in model.by_name[name].names}
    counted = {key for schema in live.schemas.values() for key in schema.progress}
    progress = [[group.get(key) for key in sorted(counted)] for group in live.groups()]
    of_all = [
        one for _, one in joining.variants(call.group, "the optimizer's scalars", (own if states else None, progress))
    ]
    found = {place: about for some, _ in of_all for place, about in (some or {}).items()}
    if any(some is None or other != progress or any(found[at] != some[at] for at in some) for some, other in of_all):
        return None
    tensors: dict[str, dict[str, Tensor]] = {}
    for _, key, tensor, pieces in moments.of_all_ranks():
        if written_as := [names[name] for name in tensor.names if name in names]:
            tensors.setdefault(MOMENT + key, {}).update(dict.fromkeys(written_as, tensor.source(pieces)))
    return found, tensors


def _require_train_mode(live: LiveTraining) -> None:
    """A schedule-free optimizer's `eval()` moves the masters away from the weights, which would win over them."""
    for flat in live.flats:
        is_copy = bool(flat.pieces) and flat.memory is not flat.pieces[0][0]
        if (
            is_copy
            and live.param_groups[flat.group].get("train_mode") is False
            and flat.optimizer.state.get(flat.memory)
        ):
            raise UnsupportedError(
                "The optimizer is in eval mode, which DeepSpeed doesn't follow. Call its train() first."
            )


def _frozen(client_state: object) -> dict[Any, Any]:
    if client_state is None:
        return {}
    if not isinstance(client_state, Mapping):
        raise TypeError(f"client_state must be a dict, not {type(client_state).__name__}")
    frozen: dict[Any, Any] = {}
    budget = plain.new_budget()
    for key, value in client_state.items():
        try:
            frozen |= plain.freeze({key: value}, as_stored, budget, instances=True)
        except plain.NotPlain as error:
            raise TypeError(
                f"client_state[{key!r}] can't be saved: it {error}. "
                "Use numbers, text, lists, dicts, arrays and tensors."
            ) from None
    return frozen


def _sharing_equals(states: list[dict[Any, Any]]) -> list[dict[Any, Any]]:
    """One object for equal states, so that thousands of ranks with the same one cost no more than one."""
    distinct: dict[str, dict[Any, Any]] = {}
    return [distinct.setdefault(json.dumps(plain.to_json(state)), state) for state in states]
