"""Writing a universal checkpoint: what `ds_to_universal` makes, and DeepSpeed resumes at any stage and world size.

Each trained parameter has a folder, with a torch file for its master, each of Adam's moments and its step. The rest is
in one model file. All of it is written as a draft, and becomes the destination in one rename.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import math
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from zeroload.core.catalog import BytesTensor, Catalog
from zeroload.core.errors import CheckpointError, UnsupportedError, shorten
from zeroload.core.training import ADAM, BY_RANK, VERBATIM, Record, StateGroup, Training
from zeroload.formats.base import Entry, Extras
from zeroload.formats.destination import Destination, Draft, Flaws
from zeroload.formats.layout import Layout, PlannedFile, text_file
from zeroload.formats.torch import torch_file
from zeroload.storage import fs
from zeroload.storage.base import stays_inside
from zeroload.storage.disk import sync

T = TypeVar("T", bound=Any)

_MOMENTS = ("exp_avg", "exp_avg_sq")
# Schedulers whose whole progress is the number of steps, beside the groups' rates.
_OF_DEEPSPEED = {"WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest"}
_WITH_FUNCTIONS = {"LambdaLR", "MultiplicativeLR"}
_OF_TORCH = {"StepLR", "MultiStepLR", "ConstantLR", "LinearLR", "ExponentialLR", "PolynomialLR", "CosineAnnealingLR"}
_OF_TORCH |= {"OneCycleLR", *_WITH_FUNCTIONS}
_WEIGHTS_ALONE = "Nothing was written. The weights alone can be converted to an ordinary checkpoint."


class Universal(Generic[T]):
    """`weights` are under the model's own names, as `training` is."""

    def __init__(self, weights: Catalog[T], training: Training[T], tag: str | None) -> None:
        self.sources: list[T] = []
        """Those of the layout's entries."""
        self.notes = ['To resume from it, add "checkpoint": {"load_universal": true} to the DeepSpeed config.']
        self._entries: list[Entry] = []
        self._files: list[PlannedFile] = []
        record = training.record
        self._tag = tag or f"global_step{record.global_steps}"
        trained = _trained(weights, training)
        names: list[list[str]] = [[] for _ in record.groups]
        for name, cohort in trained.items():
            names[cohort.group].append(name)
            moments = {key: named[name] for key, named in training.moments.items() if name in named}
            for key, tensor in {"fp32": weights.tensors[name], **moments}.items():
                self._add(f"zero/{name}/{key}.pt", {"param": self._entry(name, tensor, "float32")})
            if moments:
                self._add(f"zero/{name}/step.pt", _step(cohort, record))
        release = {"ds_version": importlib.metadata.version("deepspeed")}
        groups = [group | {"params": [number]} for number, group in enumerate(record.groups)]
        self._add("zero/optimizer_state.pt", release | {"param_groups": groups, "param_group_param_names": names})
        self._add("mp_rank_00_model_states.pt", self._progress(record) | release | self._model(weights, names))
        if len({*map(id, record.client_states)}) > 1 or training.tensors.get(BY_RANK):
            self.notes.append("DeepSpeed gives every rank the buffers and the client_state that rank 0 had.")
        if scale := record.loss_scale.get("cur_scale"):
            self.notes.append(f"The loss scale starts anew. Set fp16.initial_scale_power to {math.log2(scale):.0f}.")

    def layout(self, folder: Path, side_files: Mapping[str, bytes]) -> Layout:
        """Its names start at the folder's own, since that is what is published."""
        texts = [text_file(name, data) for name, data in {**side_files, "latest_universal": self._tag.encode()}.items()]
        files = tuple(file._replace(name=f"{folder.name}/{file.name}") for file in (*self._files, *texts))
        places = tuple((file.name, start) for file in files for start in file.frame.starts)
        entries, nbytes = tuple(self._entries), sum(entry.nbytes for entry in self._entries)
        return Layout(folder, False, torch_file.FORMAT, entries, files, places, nbytes, entries, Extras(), None)

    def _entry(self, name: str, tensor: T, dtype: str) -> Entry:
        self.sources.append(tensor)
        self._entries.append(Entry((name,), tensor.shape, dtype))
        return self._entries[-1]

    def _add(self, name: str, tree: object) -> None:
        """A file, with the entries that were made since the last."""
        own = range(self._files[-1].entries.stop if self._files else 0, len(self._entries))
        frame = torch_file.frame_of_tree(tree, self._entries[own.start :])
        self._files.append(PlannedFile(f"{self._tag}/{name}", own, frame))

    def _model(self, weights: Catalog[T], groups: list[list[str]]) -> dict[str, Any]:
        """DeepSpeed takes only buffers from `module`. The rest is there so that the checkpoint is a whole model."""
        trained, module = {name for names in groups for name in names}, dict(weights.extra_state)
        for tensor, names in weights.ties().items():
            if trained.isdisjoint(names):
                module |= dict.fromkeys(names, self._entry(names[0], tensor, tensor.dtype))
        if module or weights.facts.adapter:
            self.notes.append(
                "DeepSpeed restores trained parameters and buffers. Frozen parameters and extra state stay as the "
                "script builds them."
            )
        shapes = [{name: weights.tensors[name].shape for name in names} for names in groups]
        return {"module": module, "param_shapes": shapes}

    def _progress(self, record: Record) -> dict[Any, Any]:
        counters = {key: getattr(record, key) for key in ("global_steps", "global_samples", "skipped_steps")}
        sizes = {
            "dp_world_size": record.settings.get("world_size", 1),
            "mp_world_size": 1,
            "lr_scheduler": _schedule(record),
        }
        if record.settings.get("scheduler") and not (sizes["lr_scheduler"] or record.helpers.get("lr_scheduler")):
            self.notes.append(
                f"The checkpoint has no state for {record.settings['scheduler']}. Pass load_lr_scheduler_states=False "
                f"to load_checkpoint, and move the scheduler to step {record.scheduler_steps} yourself."
            )
        return next(iter(record.client_states), {}) | counters | sizes | record.helpers


def _trained(weights: Catalog[T], training: Training[T]) -> dict[str, StateGroup]:
    record = training.record
    if record.optimizer != ADAM or VERBATIM in record.helpers or not training.moments.keys() <= {*_MOMENTS}:
        raise UnsupportedError(
            f"A universal checkpoint holds the two moments of Adam or AdamW, and {weights.label} has the state of "
            f"{record.optimizer or 'another optimizer'} ({shorten(training.moments)}). {_WEIGHTS_ALONE}"
        )
    steps: dict[int, object] = {}
    for cohort in record.cohorts:
        if cohort.start or steps.setdefault(cohort.group, cohort.scalars) != cohort.scalars:
            raise UnsupportedError(
                f"DeepSpeed counts one step for each parameter group, and in {weights.label}, {cohort.names[0]} has "
                f"taken another number than the rest of its group. {_WEIGHTS_ALONE}"
            )
    trained = {name: cohort for cohort in record.cohorts for name in cohort.names}
    if lost := [name for name in trained if name not in weights.tensors or "/" in name or not stays_inside(name)]:
        raise UnsupportedError(
            f"{weights.label} has no weights under the names of the parameters {shorten(lost)}. Nothing was written. "
            "Resume it with zeroload, and call engine.save_checkpoint."
        )
    return trained


def _step(cohort: StateGroup, record: Record) -> object:
    """PyTorch's Adam counts in a tensor, and DeepSpeed's in an integer."""
    step, is_deepspeeds = cohort.scalars.get("step", 0), "bias_correction" in record.groups[cohort.group]
    return int(step) if is_deepspeeds else BytesTensor((), "float32", struct.pack("<f", step))


def _schedule(record: Record) -> dict[str, Any] | None:
    kind, steps = record.settings.get("scheduler"), record.scheduler_steps
    if steps is None or kind not in _OF_DEEPSPEED | _OF_TORCH:
        return None
    if kind in _OF_DEEPSPEED:
        return {"last_batch_iteration": steps - 1}
    state = {"last_epoch": steps, "_step_count": steps + 1, "_last_lr": [group["lr"] for group in record.groups]}
    return state | ({"lr_lambdas": [None] * len(record.groups)} if kind in _WITH_FUNCTIONS else {})


class NewFolder(Destination):
    """One on a disk that holds nothing yet."""

    path: Path

    def __init__(self, place: str | os.PathLike[str], tag: str | None) -> None:
        if not isinstance(Destination(place, tag).path, Path):
            raise UnsupportedError("DeepSpeed reads checkpoints only from a disk. Convert to a local folder.")
        super().__init__(os.path.realpath(os.path.expanduser(place)))
        if fs.exists(self.path) and not (fs.is_folder(self.path) and not fs.list_folder(self.path)):
            raise CheckpointError(f"{self.path} is in use, and a universal checkpoint needs a new or empty folder.")

    @contextlib.contextmanager
    def draft(self, layout: Layout, heartbeat: Callable[[], None] = lambda: None) -> Iterator[Draft]:
        with (
            self._writing("Nothing was changed."),
            fs.begin(self.path.parent, self.path.name, lambda _: False) as transaction,
        ):
            yield Draft(transaction, transaction.create(layout.sizes, {}, ()))

    def publish(
        self, draft: Draft, layout: Layout, side_files: Mapping[str, bytes], flaws: Flaws, receipts: Mapping[str, Any]
    ) -> None:
        for folder, *_ in os.walk(draft.ticket):
            sync(Path(folder))
        draft.transaction.prepare(receipts, {}, b"")
        draft.transaction.publish([self.path.name])
