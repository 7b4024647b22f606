"""A Trainer's place in its data, counted in samples.

The stock Trainer works it out from the step count, which holds only if every step so far had today's global batch size.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, IterableDataset
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import has_length

from zeroload.core.errors import UnsupportedError
from zeroload.core.patching import replaced
from zeroload.ranks.group import RankGroup

FILE_NAME = "data_position.json"


class _Position(NamedTuple):
    epoch: int
    samples: int
    """Of that epoch, on all ranks together."""
    grouped_by: int | None
    """The batch size that the order of the samples depends on, if it does."""


class _Epoch(NamedTuple):
    number: int
    batches: int
    """All of them, the skipped ones too."""
    steps: int
    skipped_batches: int = 0
    shift: int = 0
    """The samples that are left out before the rest is cut into batches, since they make no whole step."""


class DataPosition:
    """Follows one `train()`, from `checkpoint` if there is one."""

    def __init__(self, trainer: Any, checkpoint: str | None) -> None:
        self._trainer, self._checkpoint = trainer, checkpoint and Path(checkpoint)
        self._loader: Any = None
        self._current: _Epoch | None = None
        self.first: _Epoch | None = None
        """The epoch that is resumed."""

    def plan(self, group: RankGroup, loader: Any, values: tuple[int, ...]) -> tuple[int, ...]:
        """Collective. The values of `set_initial_training_values`, for the data that is still to come."""
        self._loader, args = loader, self._trainer.args
        if not self._checkpoint or args.ignore_data_skip:
            return values
        epochs, steps, *sizes, batches, max_steps = values
        with group.assembled():
            global_step, position = self._read(group, self._checkpoint, batches)
            first = self.first = self._resumed(position, batches, steps, max_steps - global_step)
        if has_length(loader):
            left_in_epoch = first.steps - first.skipped_batches // args.gradient_accumulation_steps
            # How many more steps were taken than the same samples would take now.
            ahead = global_step - ((first.number + 1) * steps - left_in_epoch)
            if args.max_steps > 0:
                epochs = math.ceil((max_steps - ahead) / steps)
            else:
                max_steps += ahead
        return epochs, steps, *sizes, batches, max_steps

    @contextmanager
    def running(self, epoch: int, batches: int, steps: int) -> Iterator[tuple[int, int]]:
        """The span of an epoch. Gives its numbers of batches and of steps."""
        is_first = self.first is not None and self.first.number == epoch
        self._current = now = self.first if self.first and is_first else _Epoch(epoch, batches, steps)
        if hasattr(self._loader, "set_epoch"):  # The loader that skips batches doesn't pass it on to the sampler.
            self._loader.set_epoch(epoch)
        with self._shifted(now.shift):
            yield now.batches, now.steps

    def write(self, folder: Path) -> None:
        if now := self._current:
            done = round((self._trainer.state.epoch - now.number) * now.batches)
            position = self._position(now.number, done, now.batches, self._batch_size(), now.shift)
            (folder / FILE_NAME).write_text(json.dumps(position._asdict()) + "\n")

    def _read(self, group: RankGroup, folder: Path, batches: int) -> tuple[int, _Position]:
        def shared(name: str) -> Any:
            is_there = group.rank == 0 and (folder / name).exists()
            return group.share(f"reading {name}", json.loads((folder / name).read_text()) if is_there else None)

        trainer, state, recorded = self._trainer, shared(TRAINER_STATE_NAME), shared(FILE_NAME)
        if recorded:
            return state["global_step"], _Position(*(recorded[key] for key in _Position._fields))
        # The stock Trainer's checkpoint tells its batch size for one rank, and has a random state for each rank.
        numbers = [path.stem.rpartition("_")[2] for path in folder.glob("rng_state_*.pth")]
        ranks = (
            group.rendezvous("counting the run's ranks", max(map(int, filter(str.isdigit, numbers)), default=0), max)
            + 1
        )
        per_rank = state.get("train_batch_size") or trainer._train_batch_size
        size = self._batch_size() * per_rank // trainer._train_batch_size
        if not trainer.accelerator.split_batches:
            size = max(1, size * ranks // trainer.args.world_size)
        if not has_length(self._loader):
            epoch, done = 0, state["global_step"] * trainer.args.gradient_accumulation_steps
        else:
            if size != self._batch_size():
                rounded = math.floor if trainer.args.dataloader_drop_last else math.ceil
                batches = rounded(trainer.num_examples(self._loader) / size)
            epoch = int(state["epoch"])
            done = round((state["epoch"] - epoch) * batches)
        return state["global_step"], self._position(epoch, done, batches, size, per_rank=per_rank)

    def _position(self, epoch: int, done: int, batches: int, size: int, shift: int = 0, per_rank: int = 0) -> _Position:
        if has_length(self._loader) and done >= batches:
            return _Position(epoch + 1, 0, None)
        return _Position(epoch, done * size + shift, self._grouped_by(size, per_rank))

    def _resumed(self, position: _Position, batches: int, steps: int, steps_left: int) -> _Epoch:
        accumulated = self._trainer.args.gradient_accumulation_steps
        step_size = self._batch_size() * accumulated
        skipped, shift = divmod(position.samples, step_size)
        if position.samples and position.grouped_by != self._grouped_by(self._batch_size()):
            raise self._refusal("the order of the samples depends on the batch size", "the batch size of that run")
        if shift and self._batch_sampler() is None:
            raise self._refusal(
                f"this data can only be skipped by whole steps, which now take {step_size:,} samples",
                f"a global batch size that divides the {position.samples:,} samples that it has had in this epoch",
            )
        if not has_length(self._loader):
            steps = max(1, skipped + steps_left)
            return _Epoch(position.epoch, steps * accumulated, steps, skipped * accumulated)
        whole = len(self._loader)
        with self._shifted(shift):
            left = batches * len(self._loader) // max(1, whole)
        if left <= skipped * accumulated:
            return _Epoch(position.epoch + 1, batches, steps)
        return _Epoch(position.epoch, left, math.ceil(left / accumulated), skipped * accumulated, shift)

    def _refusal(self, cause: str, advice: str) -> UnsupportedError:
        return UnsupportedError(
            f"The data can't go on where {self._checkpoint} stopped: {cause}. Resume with {advice}, or set "
            "ignore_data_skip=True to start the epoch again."
        )

    def _batch_size(self) -> int:
        """The samples that all ranks take for one forward pass."""
        trainer = self._trainer
        if trainer.accelerator.split_batches:
            return trainer._train_batch_size
        return trainer.get_total_train_batch_size(trainer.args) // trainer.args.gradient_accumulation_steps

    def _grouped_by(self, size: int, per_rank: int = 0) -> int | None:
        args = self._trainer.args
        sizes = {"group_by_length": per_rank or self._trainer._train_batch_size, "batch_rebalance": size}
        grouping = sizes.get(args.train_sampling_strategy) if has_length(self._loader) else None
        return grouping and grouping * args.gradient_accumulation_steps

    def _batch_sampler(self) -> BatchSampler | None:
        """The one that cuts a sampler's order into batches, inside Accelerate's."""
        found: Any = self._loader
        while hasattr(found, "batch_sampler"):
            found = found.batch_sampler
        is_indexed = not isinstance(getattr(self._loader, "dataset", None), IterableDataset)
        return found if is_indexed and type(found) is BatchSampler else None

    def _shifted(self, samples: int) -> AbstractContextManager[None]:
        batches = self._batch_sampler()
        return replaced(batches, "sampler", _Tail(batches.sampler, samples)) if samples and batches else nullcontext()


class _Tail:
    """A sampler without its first samples."""

    def __init__(self, sampler: Any, start: int) -> None:
        self._sampler, self._start = sampler, start

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._sampler, self._start, None)

    def __len__(self) -> int:
        return max(0, len(self._sampler) - self._start)
