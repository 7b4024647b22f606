"""How the Trainer's model gets into a folder: by `save`, or by code that needs its whole weights."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from transformers.trainer import PREFIX_CHECKPOINT_DIR, TRAINING_ARGS_NAME

from zeroload.core.catalog import Location
from zeroload.core.errors import UnsupportedError
from zeroload.core.patching import replaced
from zeroload.core.reports import SaveReport
from zeroload.formats.folder import ADAPTER_NAME
from zeroload.formats.ownership import Flaw
from zeroload.hf.accelerator import has_training_state, may_overwrite
from zeroload.hf.save_pretrained import as_plain, frozen_base, without
from zeroload.models.deepspeed import engines, partitions
from zeroload.models.deepspeed.partitions import is_partitioned
from zeroload.models.model import LiveModel
from zeroload.models.transformers import adapters
from zeroload.ops.fallback import fall_back, offering
from zeroload.ops.save import save
from zeroload.ops.stream import state_dict
from zeroload.ranks.group import RankGroup
from zeroload.storage import fs
from zeroload.storage.drafts import DRAFT_PREFIX
from zeroload.storage.urls import locate

T = TypeVar("T")


def group_of(trainer: Any, verb: str) -> RankGroup:
    return RankGroup(verb, None, trainer.args.ddp_timeout)


def on_rank_0(trainer: Any, verb: str, look: Callable[[], T]) -> T:
    """Collective. All ranks get what rank 0 finds on its disk, since another host may have one of its own."""
    group = group_of(trainer, verb)
    with group.assembled():
        return group.share("looking at the folder", look() if group.rank == 0 else None)


def adapter_folders(model: Any, folder: Path) -> list[tuple[str | None, Path]]:
    """Each adapter with its place. The first is in `folder` itself, and all but the default where PEFT puts them."""
    module = engines.unwrap(model)[0]
    if not (names := adapters.configs(module)):
        return [(None, folder)]
    first = "default" if "default" in names else adapters.chosen(module, None)[0]
    return [(first, folder), *((name, folder / name) for name in names if name != "default")]


@offering()
def save_weights(trainer: Any, model: Any, folder: Path, resumable: bool) -> dict[str, Flaw]:
    """Returns the tensors that are not finite."""
    save_to, flaws = partial(save, model, timeout=trainer.args.ddp_timeout), dict[str, Flaw]()
    inner: Any = getattr(getattr(model, "optimizer", None), "optimizer", None)
    if resumable and hasattr(inner, "train"):  # An evaluation leaves a schedule-free optimizer in its other mode.
        inner.train()
    for adapter, place in adapter_folders(model, folder):
        with_state = resumable and place == folder
        overwrite = may_overwrite(group_of(trainer, "save_model"), model, place)
        with schedule_in_engine(trainer) if with_state else nullcontext():
            elsewhere = _frozen_adapters(engines.unwrap(model)[0], but=adapter) if with_state else None
            report = save_to(
                place, adapter=adapter, resumable=with_state, overwrite=overwrite, rename=without(elsewhere)
            )
        flaws |= report._flaws
    return flaws


def _frozen_adapters(module: Any, but: str | None) -> set[str]:
    """The names of their weights, which a checkpoint has in the adapters' own folders."""
    others = adapters.configs(module).keys() - {but}
    named = module.named_parameters(remove_duplicate=False) if others else ()
    # An adapter's name comes last, or just before "weight" or "bias".
    return {name for name, one in named if not one.requires_grad and others & {*name.split(".")[-2:]}}


def is_this_steps_checkpoint(trainer: Any, folder: Path) -> bool:
    """Collective. Callbacks save the model into it once more, which must leave it one that resumes."""
    is_named = folder.name == f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
    has_state = on_rank_0(trainer, "save_model", lambda: is_named and has_training_state(folder))
    return has_state and engines.is_engine(trainer.model_wrapped)


def complete_adapters(trainer: Any, folder: Path) -> None:
    """Add to the files that PEFT wrote of an unpartitioned model what was trained beside its adapters."""
    if not trainer.args.should_save or not adapters.has_adapters(engines.unwrap(trainer.model)[0]):
        return
    try:
        model = LiveModel(trainer.model_wrapped, dist.group.WORLD)
    except UnsupportedError as error:
        return fall_back("save_model", error)
    for adapter, place in adapter_folders(trainer.model, folder):
        path = place / ADAPTER_NAME["safetensors"]
        if not (adapter and path.exists() and (rest := adapters.beyond_adapter(model, adapter, resumable=False))):
            continue
        saved = load_file(path)
        beyond = {new: model.by_name[name].tensor.detach() for name, new in rest.items() if new not in saved}
        if beyond:
            draft = path.with_name(DRAFT_PREFIX + path.name)
            copies = {name: one.to("cpu", copy=True).contiguous() for name, one in beyond.items()}
            save_file(saved | copies, draft, {"format": "pt"})
            draft.replace(path)
            for name, data in adapters.side_files(model, adapter, beyond).items():
                (place / name).write_bytes(data)


def follows_a_metric(trainer: Any) -> bool:
    return type(trainer.lr_scheduler).__name__ in ("ReduceLROnPlateau", "GreedyLR")


def schedule_in_engine(trainer: Any) -> AbstractContextManager[None]:
    """The Trainer mostly steps its schedule itself. For the moment it is the engine's, to be recorded or moved."""
    if trainer.model_wrapped.lr_scheduler is not None or follows_a_metric(trainer):
        return nullcontext()
    return replaced(trainer.model_wrapped, "lr_scheduler", trainer.lr_scheduler)


def save_side_files(trainer: Any, folder: Path) -> None:
    if trainer.args.should_save:
        folder.mkdir(parents=True, exist_ok=True)
        if (processor := _processor_of(trainer)) is not None:
            processor.save_pretrained(folder)
        torch.save(trainer.args, folder / TRAINING_ARGS_NAME)


def export(trainer: Any, folder: Any, options: dict[str, Any]) -> SaveReport:
    model = trainer.model if getattr(trainer, "deepspeed", None) is None else trainer.deepspeed
    module = engines.unwrap(model)[0]
    if not isinstance(base := adapters.base_of(module), transformers.PreTrainedModel):
        raise UnsupportedError(
            f"pipeline() runs transformers' models, and this is a {type(base).__name__}. Use save_model."
        )
    options = {"merge_lora": adapters.has_adapters(module), "timeout": trainer.args.ddp_timeout} | options
    return save(model, folder, processor=_ForServing(trainer, locate(folder)), **options)


class _ForServing(NamedTuple):
    """All that goes with the weights, in the form of a processor."""

    trainer: Any
    destination: Location

    def save_pretrained(self, folder: str) -> None:
        if (processor := _processor_of(self.trainer)) is not None:
            processor.save_pretrained(folder)
        if not fs.exists(self.destination / "README.md"):  # Someone may have written in it.
            with replaced(self.trainer.args, "output_dir", folder):
                self.trainer.create_model_card(model_name=self.destination.name)


def _processor_of(trainer: Any) -> Any:
    processor = trainer.processing_class
    return getattr(trainer.data_collator, "tokenizer", None) if processor is None else processor


def has_own_save(trainer: Any) -> bool:
    return getattr(trainer._save, "__func__", None) is not transformers.Trainer._save


def save_by_subclass(trainer: Any, folder: Path) -> None:
    """Hand a subclass's `_save` the gathered state dict, as the stock Trainer does, on the ranks that write."""
    model = trainer.model_wrapped if getattr(trainer, "deepspeed", None) is None else trainer.deepspeed
    module, args = engines.unwrap(model)[0], trainer.args
    state = state_dict(
        model,
        rank=None if args.save_on_each_node else 0,
        rename=without(frozen_base(module)),
        timeout=args.ddp_timeout,
    )
    group = group_of(trainer, "save_model")
    with group.assembled():
        if args.should_save:
            with group.working(), as_plain(module, state):
                trainer._save(str(folder), state_dict=state)


def encodes_prompt(model: Any) -> bool:
    return any(map(adapters.encodes_prompt, adapters.configs(engines.unwrap(model)[0]).values()))


def save_encoded_prompt(trainer: Any, folder: Path) -> None:
    """PEFT runs the encoder to save its output, and a partitioned one runs only if it does on all ranks."""
    model: Any = engines.unwrap(trainer.model)[0]
    own = [one for name, one in model.named_parameters() if not model.peft_config.keys().isdisjoint(name.split("."))]
    with partitions.gathered([*filter(is_partitioned, own)], writing=False), torch.no_grad():
        model.save_pretrained(str(folder), is_main_process=trainer.args.should_save)
