"""What a DeepSpeed checkpoint holds besides weights, by parameter name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from zeroload.core import limits
from zeroload.core.catalog import StoredTensor
from zeroload.core.errors import CheckpointError, UnsupportedError
from zeroload.core.names import resolve_prefixes
from zeroload.core.training import ADAM, AGES_KEY, BY_RANK, MOMENT, Record, Scalars, Training, cohorts_of, simple_values
from zeroload.formats import plain
from zeroload.formats.deepspeed import joining, settings, states
from zeroload.formats.deepspeed.by_rank import by_rank
from zeroload.formats.deepspeed.masters import FlatMasters, UniversalMasters
from zeroload.formats.deepspeed.states import lookup, scalar
from zeroload.formats.torch import torch_file
from zeroload.storage.local import list_folder

if TYPE_CHECKING:
    from zeroload.formats.deepspeed.checkpoint import ZeroCheckpoint
    from zeroload.formats.deepspeed.shard import Shard

# `client_state` is merged into the model file's top level, so it is whatever is not one of these.
ENGINE_KEYS = frozenset(
    {"module", "buffer_names", "param_shapes", "frozen_param_shapes", "frozen_param_fragments", "shared_params"}
    | {"optimizer", "lr_scheduler", "data_sampler", "random_ltd", "skipped_steps", "global_steps", "global_samples"}
    | {"dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions", "ds_config", "ds_version", "num_experts"}
    | {"universal_checkpoint_info", "ds_autoep_layers", "sparse_tensor_module_names", "csr_tensor_module_names"}
)
# If this many ranks saved none, the thousands of other files are not worth parsing.
_FILES_WITHOUT_CLIENT_STATE = 8
_USE_LOAD = "For the weights alone, use zeroload.load."

Parameters = dict[str, tuple[int, Scalars]]
"""Each trained parameter's group and scalars."""


def training_of(checkpoint: ZeroCheckpoint) -> Training[StoredTensor]:
    shards = [_training_of(shard) for shard in checkpoint.shards]
    training = joining.training(checkpoint.plan, shards) if checkpoint.layout else shards[0]
    training.tensors[BY_RANK] = by_rank(checkpoint)
    _add_ages(training.record, checkpoint)
    return training


def _add_ages(record: Record, checkpoint: ZeroCheckpoint) -> None:
    """Parameters that zeroload had stepping apart from their flat tensor. Its names are those of the unsplit model."""
    ages: dict[tuple[str, int], Scalars] = {}
    # Ranks that hold other experts list other names.
    flat = (shard.masters for shard in checkpoint.shards if isinstance(shard.masters, FlatMasters))
    for rank in (rank for masters in flat for rank in masters.ranks):
        listed = lookup(rank.inner, AGES_KEY)
        for age in listed if type(listed) is list else ():
            match age:
                case str(name), int(start), dict(scalars) if limits.is_count(start):
                    ages[name, start] = _scalars(rank.file.path, scalars, [])
    if not ages:
        return
    found = {(name, 0): (cohort.group, cohort.scalars) for cohort in record.cohorts for name in cohort.names}
    resolved = resolve_prefixes({name for name, _ in ages}, {name for name, _ in found})
    for (name, start), scalars in ages.items():
        if first := found.get((name := resolved.get(name, name), 0)):
            found[name, start] = first[0], scalars
    record.cohorts = cohorts_of((name, group, scalars, start) for (name, start), (group, scalars) in found.items())


def _training_of(checkpoint: Shard) -> Training[StoredTensor]:
    tree, masters = checkpoint.model.tree, checkpoint.masters
    steps, skipped, world_size = (scalar(tree.get(key)) for key in ("global_steps", "skipped_steps", "dp_world_size"))
    if not all(map(limits.is_count, (steps, skipped, world_size))) or not world_size:
        raise states.malformed(checkpoint.model.file, "its counters are not numbers")
    if isinstance(masters, FlatMasters):
        wrapper, inner, keys, parameters = _flat(checkpoint, masters)
    else:
        wrapper, inner, keys, parameters = _universal(masters)
    saved_groups = lookup(inner, "param_groups")
    groups = [simple_values(group, ("params", "step")) for group in saved_groups] if type(saved_groups) is list else []
    kind = ADAM if _is_adam(groups, keys, scalar(lookup(tree, "ds_config", "optimizer", "type"))) else None
    for group, scalars in parameters.values() if kind and keys else ():
        # Old releases count in the group, or nowhere.
        scalars.setdefault("step", scalar(lookup(saved_groups, group, "step")) or steps - skipped)

    # A tie is one parameter, and `with_ties` finds its other names by its master.
    first_names = {tensor: name for name, tensor in masters.tensors.items()}
    names = {name: first_names[tensor] for name, tensor in checkpoint.with_ties(masters.tensors).items()}
    names = {name: first for name, first in names.items() if first in parameters} | {name: name for name in parameters}
    moments = {key: masters.moments(key) for key in keys}
    client_states, lost = _client_states(checkpoint)
    default_lr = scalar(lookup(tree, "ds_config", "optimizer", "params", "lr"))
    # Under AutoTP, DeepSpeed counts the batch over all ranks. In a pipeline it counts one stage's.
    ranks = world_size * tree["mp_world_size"]
    counted = world_size if tree["module"] is None else ranks
    run = settings.settings_of(checkpoint.recorded("ds_config"), counted, tree.get("lr_scheduler"))
    run["world_size"] = ranks
    samples = scalar(tree.get("global_samples"))
    record = Record(
        global_steps=steps,
        global_samples=samples if limits.is_count(samples) else steps * run.get("train_batch_size", 0),
        skipped_steps=skipped,
        scheduler_steps=settings.scheduler_steps(tree.get("lr_scheduler")),
        loss_scale=settings.loss_scale(lookup(wrapper, "loss_scaler")) or settings.loss_scale(wrapper),
        optimizer=kind,
        groups=groups,
        cohorts=cohorts_of((name, *parameters[first]) for name, first in names.items()),
        settings=run,
        client_states=client_states,
        lost_client_state=lost,
        default_lr=default_lr if type(default_lr) in (int, float) else None,
        helpers=_helpers(tree),
    )
    tensors = {MOMENT + key: {name: named[first] for name, first in names.items()} for key, named in moments.items()}
    return Training(record, tensors)


def _flat(checkpoint: Shard, masters: FlatMasters) -> tuple[Any, Any, list[str], Parameters]:
    where = checkpoint.model.file.path.parent
    if not masters.ranks:
        raise CheckpointError(
            f"{where} has no optimizer files (*_optim_states.pt). Copy them there, or use another tag. {_USE_LOAD}"
        )
    first = masters.ranks[0]
    count = len(first.masters()) if first.masters_key else 0
    if not count or len({place.group for place in masters.places.values()}) < len(masters.holders):
        raise UnsupportedError(
            f"{where} doesn't say which parameter each part of its optimizer state belongs to, as at stage 0 in fp32. "
            "Restore it once with DeepSpeed's load_checkpoint, in the set-up that saved it, and save with "
            f"zeroload.save(..., resumable=True). {_USE_LOAD}"
        )
    if any(lookup(first.inner, "param_groups", group, "use_muon") for group in range(count)):
        raise UnsupportedError(
            f"{where} holds the state of DeepSpeed's Muon, which zeroload doesn't read. Restore it with DeepSpeed's "
            f"load_checkpoint. At stage 3, you can then save with zeroload.save(..., resumable=True). {_USE_LOAD}"
        )
    listed = first.inner if isinstance(first.inner, list) else lookup(first.inner, "state")
    by_index = [lookup(listed, index, 0) or lookup(listed, index) or {} for index in range(count)]
    if not all(isinstance(state, dict) for state in by_index):
        raise states.malformed(first.file, "its optimizer state is not a table")
    keys = [key for key, value in by_index[0].items() if _is_moment(key, value)]
    scalars = [_scalars(first.file.path, state, keys) for state in by_index]
    group_of = states.group_numbers(lookup(first.inner, "param_groups"))
    places = masters.parameter_places or masters.places
    flats = {name: masters.holders[place.group].group for name, place in places.items()}
    parameters = {name: (group_of.get(flat, flat), scalars[flat]) for name, flat in flats.items()}
    return first.state, first.inner, keys, parameters


def _universal(masters: UniversalMasters) -> tuple[Any, Any, list[str], Parameters]:
    wrapper = masters.open(masters.folder / "optimizer_state.pt").tree
    flat_states = lookup(wrapper, "optimizer_state_dict", "state")  # Only from stage 3.
    group_of = states.group_numbers(lookup(wrapper, "param_groups"))
    parameters: Parameters = {}
    keys: list[str] = []
    for index, names in enumerate(masters.groups):
        for name in names:
            held = {file.removesuffix(".pt") for file in list_folder(masters.folder_of(name))}
            keys = keys or sorted(key for key in held - {"fp32", "step"} if key.isidentifier())
            state = lookup(flat_states, index) or {}
            if "step" in held:
                state = {"step": masters.open(masters.folder_of(name) / "step.pt").tree}
            parameters[name] = group_of.get(index, index), _scalars(masters.folder, state, keys)
    return wrapper, wrapper, keys, parameters


def _is_moment(key: object, value: object) -> bool:
    """A 0-dim parameter's moments have no dimensions either, so those of the usual optimizers go by name."""
    usual = key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
    return (
        isinstance(key, str) and key.isidentifier() and isinstance(value, StoredTensor) and (usual or bool(value.shape))
    )


def _scalars(where: object, state: dict[Any, Any], moments: list[str]) -> dict[str, int | float]:
    scalars = {str(key): scalar(value) for key, value in state.items() if key not in moments and value is not None}
    if odd := [key for key, value in scalars.items() if type(value) not in (int, float)]:
        raise UnsupportedError(
            f"The optimizer state {odd[0]!r} in {where} is neither a number nor one for each element. {_USE_LOAD}"
        )
    return scalars


def _is_adam(groups: list[dict[str, Any]], keys: list[str], stated: object) -> bool:
    """A checkpoint doesn't name the optimizer's class, but only Adam's implementations have these settings."""
    if not groups:
        return "adam" in str(stated or "adam").lower() and set(keys) == {"exp_avg", "exp_avg_sq"}
    return "max_coeff" not in groups[0] and bool({"amsgrad", "bias_correction", "correct_bias"} & set(groups[0]))


def _helpers(tree: dict[Any, Any]) -> dict[str, Any]:
    """One that is not plain data becomes the reason why, for an engine that needs it."""
    helpers = {}
    for key in (key for key in ("lr_scheduler", "data_sampler", "random_ltd") if tree.get(key)):
        try:
            helpers[key] = plain.freeze(tree[key], torch_file.as_stored, instances=True)
        except plain.NotPlain as error:
            helpers[key] = f"it {error}"
    return helpers


def _client_states(checkpoint: Shard) -> tuple[list[dict[Any, Any]], dict[str, str]]:
    found: list[dict[Any, Any]] = []
    lost: dict[str, str] = {}
    for tree in checkpoint.model_trees():
        found.append({})
        for key in [key for key in tree if key not in ENGINE_KEYS]:
            try:
                found[-1] |= plain.freeze({key: tree[key]}, torch_file.as_stored, instances=True)
            except plain.NotPlain as error:
                lost[str(key)] = f"it {error}"
        if len(found) == _FILES_WITHOUT_CLIENT_STATE and not any(found) and not lost:
            return [{}] * checkpoint.model_files, lost
    return found, lost
