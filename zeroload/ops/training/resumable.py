"""What `save(resumable=True)` adds to the weights: masters, moments, each rank's own state and the record."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from zeroload.core.names import Rename, new_names
from zeroload.core.training import MASTERS, MOMENT, SAMPLES, Scalars, Training, cohorts_of, masters_of
from zeroload.formats import plain
from zeroload.models.deepspeed import optimizer_state
from zeroload.models.deepspeed.training import LiveTraining
from zeroload.models.hooks import saved_names
from zeroload.models.state import Exported, ModelState
from zeroload.ops.call import Call
from zeroload.ops.training import bases, rank_state
from zeroload.ops.training.optimizer import Moments
from zeroload.ranks.group import digest
from zeroload.transfer.memory import as_stored
from zeroload.transfer.tensors import Tensor


def training_state(
    call: Call, weights: list[Exported], exact: ModelState, rename: Rename, client_state: object
) -> Training[Tensor]:
    """Collective. `exact` gives the same names as `weights`, from the masters."""
    group, model, selection = call.group, call.model, exact.selection
    live = LiveTraining(model.deepspeed, group.size)
    # Patterns may go by the names that the model's own state_dict() gives.
    by_hooks = (
        {own for name, own in saved_names(model, call.executor).items() if name in selection} if exact.hooked else ()
    )
    model_names = [*model.by_name, *model.with_extra_state("get_extra_state")]
    names = new_names([name for name in model_names if name in selection or name in by_hooks], rename)
    moments = Moments(call)
    own: dict[tuple[str, int], tuple[int, Scalars]] = {}
    for flat, state in optimizer_state.read(live.schemas).items():
        for tensor, piece in model.updated_in(flat):
            own |= {(name, 0): (flat.group, state.scalars) for name in tensor.names}
            moments.add(tensor.names[0], flat, piece, state.moments)
        for (name, start, _), scalars in state.others:
            own |= {(twin, start): (flat.group, scalars or {}) for twin in model.by_name[name].names}
    of_all = model.of_all_ranks(group, "the optimizer's parameters", own)
    found = {place: about for some in of_all for place, about in some.items()}
    parameters = [(names[name], *about, start) for (name, start), about in found.items() if name in names]
    tensors: dict[str, dict[str, Tensor]] = {}
    for _, key, tensor, pieces in moments.of_all_ranks():
        if written_as := [names[name] for name in tensor.names if name in names]:
            tensors.setdefault(MOMENT + key, {}).update(dict.fromkeys(written_as, tensor.source(pieces)))
    left_out = bases.left_out(call, exact, selection)
    tensors |= rank_state.describe(call, live.engine.device, names, left_out)
    tensors[SAMPLES], sampled = bases.describe(call, left_out, rename)
    written = {name: tensor.dtype for tensor in weights for name in tensor.names}
    tensors[MASTERS] = masters_of({name: tensor.source for tensor in exact.tensors for name in tensor.names}, written)

    layout = [(role, name, source.shape) for role, named in tensors.items() for name, source in named.items()]
    group.agree(step=live.engine.global_steps, optimizer_state=digest(layout))
    client_states = group.rendezvous("collecting client_state", _frozen(client_state), _sharing_equals)
    record = replace(live.record(cohorts_of(parameters), client_states), sampled=sampled)
    return Training(group.share("describing the training state", record), tensors)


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
