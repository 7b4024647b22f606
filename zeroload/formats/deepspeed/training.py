"""What a DeepSpeed run has besides weights: its optimizer's state by parameter name, its counters and its settings."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from zeroload.core import limits
from zeroload.core.catalog import BytesTensor, StoredTensor
from zeroload.core.errors import CheckpointError, UnsupportedError
from zeroload.core.names import resolve_prefixes, unwrapped
from zeroload.core.training import (
    ADAM,
    AGES_KEY,
    BY_RANK,
    MOMENT,
    Record,
    Scalars,
    Training,
    cohorts_of,
    scheduler_steps,
    simple_values,
)
from zeroload.formats import plain, training
from zeroload.formats.deepspeed import joining, states
from zeroload.formats.deepspeed.flat import FlatGroup, Partition, Place
from zeroload.formats.deepspeed.masters import FlatMasters, UniversalMasters
from zeroload.formats.deepspeed.shard import ModelShard
from zeroload.formats.deepspeed.states import lookup, scalar
from zeroload.formats.nested import is_extra_state
from zeroload.formats.torch import torch_file
from zeroload.storage.fs import list_folder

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

# Parsing thousands of files takes a minute. What is equal in this many, spread over all, is taken for equal in all.
_FILES_COMPARED = 16
# What a scheduler keeps that is its position and not its shape.
_POSITION = ("last_epoch", "last_batch_iteration", "T_cur", "T_i", "verbose")


def training_of(shards: Sequence[ModelShard], plan: joining.Recipes | None) -> Training[StoredTensor]:
    """`plan` joins the shards of a layout."""
    each = list(map(_training_of, shards))
    state = each[0] if plan is None else joining.training(plan, each)
    state.tensors[BY_RANK] = _by_rank(shards)
    _add_ages(state.record, shards)
    return state


def _add_ages(record: Record, shards: Sequence[ModelShard]) -> None:
    """Parameters that zeroload had stepping apart from their flat tensor. Its names are those of the unsplit model."""
    ages: dict[tuple[str, int], Scalars] = {}
    # Ranks that hold other experts list other names.
    flat = (shard.masters for shard in shards if isinstance(shard.masters, FlatMasters))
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


def _training_of(shard: ModelShard) -> Training[StoredTensor]:
    tree, masters = shard.model.tree, shard.masters
    steps, skipped, world_size = (scalar(tree.get(key)) for key in ("global_steps", "skipped_steps", "dp_world_size"))
    if not all(map(limits.is_count, (steps, skipped, world_size))) or not world_size:
        raise states.malformed(shard.model.file, "its counters are not numbers")
    if isinstance(masters, FlatMasters):
        wrapper, inner, keys, parameters = _flat(shard, masters)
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
    names = {name: first_names[tensor] for name, tensor in shard.with_ties(masters.tensors).items()}
    names = {name: first for name, first in names.items() if first in parameters} | {name: name for name in parameters}
    moments = {key: masters.moments(key) for key in keys}
    client_states, lost = _client_states(shard)
    default_lr = scalar(lookup(tree, "ds_config", "optimizer", "params", "lr"))
    # Under AutoTP, DeepSpeed counts the batch over all ranks. In a pipeline it counts one stage's.
    ranks = world_size * tree["mp_world_size"]
    counted = world_size if tree["module"] is None else ranks
    run = settings_of(shard.recorded("ds_config"), counted, tree.get("lr_scheduler"))
    run["world_size"] = ranks
    samples = scalar(tree.get("global_samples"))
    record = Record(
        global_steps=steps,
        global_samples=samples if limits.is_count(samples) else steps * run.get("train_batch_size", 0),
        skipped_steps=skipped,
        scheduler_steps=_scheduler_steps(tree.get("lr_scheduler")),
        loss_scale=loss_scale(lookup(wrapper, "loss_scaler")) or loss_scale(wrapper),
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


def _flat(shard: ModelShard, masters: FlatMasters) -> tuple[Any, Any, list[str], Parameters]:
    where = shard.model.file.path.parent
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


def _client_states(shard: ModelShard) -> tuple[list[dict[Any, Any]], dict[str, str]]:
    found: list[dict[Any, Any]] = []
    lost: dict[str, str] = {}
    for tree in shard.model_trees():
        found.append({})
        for key in [key for key in tree if key not in ENGINE_KEYS]:
            try:
                found[-1] |= plain.freeze({key: tree[key]}, torch_file.as_stored, instances=True)
            except plain.NotPlain as error:
                lost[str(key)] = f"it {error}"
        if len(found) == _FILES_WITHOUT_CLIENT_STATE and not any(found) and not lost:
            return [{}] * shard.model_files, lost
    return found, lost


def _by_rank(shards: Sequence[ModelShard]) -> dict[str, StoredTensor]:
    """The buffers and extra state that differ between the model files. Stage 3 has one for each rank."""
    tree = shards[0].model.tree
    listed = tree.get("buffer_names")
    buffers = {unwrapped(name) for name in listed if type(name) is str} if type(listed) is list else set()
    module = shards[0].module
    names = [
        name for name in (*module.tensors, *module.extra_state) if is_extra_state(name) or unwrapped(name) in buffers
    ]
    # In the order of the ranks, among which the shard changes fastest.
    of_shards = ([path for _, path in sorted(shard.files.models.items())] for shard in shards)
    paths = [path for row in zip(*of_shards, strict=False) for path in row]
    if not names or tree["module"] is None or not 1 < len(paths) == tree["dp_world_size"] * len(shards):
        return {}

    @functools.cache
    def held(rank: int) -> dict[str, Any]:
        # Anew, since a shard keeps only its first file's module.
        file = shards[0].open_raw(paths[rank])
        state = states.lookup(states.parse(file).tree, "module")
        try:
            return {name: _value(name, state[name]) for name in names if name in tree["module"]}
        except (LookupError, TypeError):
            raise states.malformed(file, "its buffers are not those of the first rank") from None
        except plain.NotPlain as error:
            raise UnsupportedError(f"The extra state in {file.path} can't be restored: it {error}.") from None

    compared = {at * (len(paths) - 1) // (_FILES_COMPARED - 1) for at in range(_FILES_COMPARED)}
    found: dict[str, StoredTensor] = {}
    for name, first in held(0).items():
        if len({_sign(held(rank)[name]) for rank in compared}) == 1:
            continue
        values = [held(rank)[name] for rank in range(len(paths))]
        if type(first) is bytes:
            width = max(map(len, values))
            found[name] = BytesTensor((len(paths), width), "uint8", b"".join(row.ljust(width) for row in values))
        elif len({(value.shape, value.dtype) for value in values}) == 1:
            joined = FlatGroup([Partition(rank, value) for rank, value in enumerate(values)])
            found[name] = joined.tensor(Place(0, 0, (len(paths), *first.shape)))
        else:
            raise UnsupportedError(
                f"The buffer {name} has different shapes in the model files beside {paths[0]}. Use DeepSpeed's "
                "load_checkpoint, or zeroload.load for the weights alone."
            )
    return found


def _value(name: str, value: object) -> StoredTensor | bytes:
    if is_extra_state(name):
        return training.encode_row(plain.freeze(value, torch_file.as_stored))
    if not isinstance(value, StoredTensor):
        raise TypeError("not a tensor")
    return value


def _sign(value: StoredTensor | bytes) -> object:
    return value if isinstance(value, bytes) else training.checksum(value)


def settings_of(config: object, world_size: int, scheduler_state: object) -> dict[str, Any]:
    """Only what is known: old releases saved no config, or just its path."""
    settings: dict[str, Any] = {"world_size": world_size}
    if isinstance(config, dict):

        def value(*path: str) -> Any:
            return scalar(lookup(config, *path))

        precisions = {"fp16": "fp16", "bf16": "bf16", "bfloat16": "bf16", "torch_autocast": "autocast"}
        settings["precision"] = next((name for key, name in precisions.items() if value(key, "enabled")), "fp32")
        settings["zero_stage"] = value("zero_optimization", "stage") or 0
        for offload in ("offload_optimizer", "offload_param"):
            settings[offload] = value("zero_optimization", offload, "device") or "none"
        settings["gradient_clipping"] = value("gradient_clipping")
        settings |= _batch_sizes(world_size, *map(value, _BATCH_KEYS))
    shape = lookup(config, "scheduler", "params")
    if shape is None:
        shape = {key: value for key, value in simple_values(scheduler_state, _POSITION).items() if key[:1] != "_"}
    else:
        settings["scheduler"] = scalar(lookup(config, "scheduler", "type"))
    if scheduler_state is None:
        settings["scheduler"] = None
    for key, one in simple_values(shape).items():
        # A list has a value for each group, and regrouping alone changes no setting.
        settings[f"scheduler.{key}"] = one[0] if type(one) is list and len(set(one)) == 1 else one
    return settings


_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def _batch_sizes(world_size: int, total: Any, micro: Any, steps: Any) -> dict[str, int]:
    """A config may give any one or two of the three."""
    total, micro, steps = (value if type(value) is int and value > 0 else None for value in (total, micro, steps))
    if not total and not micro:
        return {}
    steps = steps or (total // (micro * world_size) if total and micro else 1)
    micro = micro or total // (steps * world_size)
    return dict(zip(_BATCH_KEYS, (micro * steps * world_size, micro, steps), strict=True))


def _scheduler_steps(state: object) -> int | None:
    return scheduler_steps({key: scalar(lookup(state, key)) for key in ("last_batch_iteration", "last_epoch")})


def loss_scale(scaler: object) -> dict[str, int | float]:
    """The position of a dynamic loss scaler, from its attributes."""
    keys = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
    found = {key: value for key in keys if type(value := scalar(lookup(scaler, key))) in (int, float)}
    return found if "last_overflow_iter" in found else {}
