"""Standing in for a framework's own code. Where zeroload can't do the job, it says so and lets that code run."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch import nn

from zeroload.core.errors import UnsupportedError, ZeroloadError
from zeroload.models import verbatim
from zeroload.models.deepspeed.optimizer_state import MUON
from zeroload.models.model import LiveModel
from zeroload.models.tensors import refuse_opaque
from zeroload.models.training import LiveTraining
from zeroload.models.transformers.adapters import has_adapters

# A framework's ranks wait for each other as long as DeepSpeed's process group does: one may still be downloading.
TIMEOUT_SECONDS = 1800
_OPTIONS = "strict|rename|include|exclude|on_mismatch|tag|key|adapter|method|overwrite|fallback|timeout"
_OPTION = re.compile(rf"(?<=\s)({_OPTIONS})=(?!\w+/)")
_SENTENCE = re.compile(r"(?<=\.)(?= [A-Z])|(?=\n)")


@contextmanager
def offering(*options: str) -> Iterator[None]:
    """Our errors advise the options of our own calls. Leave only the advice that a framework's caller can follow."""
    try:
        yield
    except ZeroloadError as error:
        first, *sentences = _SENTENCE.split(str(error))
        kept = [one for one in sentences if {*_OPTION.findall(one)} <= {*options} and "[base, " not in one]
        if kept != sentences:
            gap = "\n  " if "\n" in str(error) else " "
            way_out = (
                "Save to another folder."
                if "overwrite=" in str(error)
                else "zeroload's own calls have options for this."
            )
            error.args = ("".join([first, *kept, gap, way_out]),)
        raise


def fall_back(what: str, why: object) -> None:
    warnings.warn(f"zeroload leaves {what} to the library's own code. {why}", stacklevel=3)


def is_supported(
    model: nn.Module, what: str, training: bool = False, from_deepspeed: bool = False, as_adapter: bool = False
) -> bool:
    """Whether zeroload knows the model's layout and, if `training`, its optimizer's. If not, it says so.

    `from_deepspeed` says that the state is to come from DeepSpeed's own files, and `as_adapter` that only the adapter
    of a PEFT model is to move.
    """
    try:
        live = LiveModel(model, dist.group.WORLD)
        live.deepspeed.require_masters()
        if from_deepspeed or not (as_adapter and has_adapters(live.module)):
            refuse_opaque([one.names[0] for one in live.tensors if one.is_opaque], "")
        run = LiveTraining(live, dist.get_world_size()) if training else None
        if run and from_deepspeed and (run.why_verbatim or run.kind == MUON):
            raise UnsupportedError(f"Only DeepSpeed can read the state of {run.kind} from its own files.")
        if run and run.why_verbatim:
            verbatim.describe(live.flat_groups)
    except UnsupportedError as error:
        fall_back(what, error)
        return False
    return True
