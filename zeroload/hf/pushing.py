"""What the Trainer uploads to the Hub: the newest weights alone, and never a draft or stray training state."""

from __future__ import annotations

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers import trainer as stock

from zeroload.core.errors import CheckpointError
from zeroload.core.patching import replaced, wrapped
from zeroload.ranks.group import RankGroup
from zeroload.storage import folder as folders

_SHARDS = ("model-*-of-*.safetensors", "pytorch_model-*-of-*.bin")


def require_own_folder(group: RankGroup, output_dir: Path, is_adapter: bool) -> None:
    """Collective. Each push copies weights into `output_dir`, so refuse what they would be mixed up with there."""
    rivals = [*folders.ENTRY_POINTS] if is_adapter else [*folders.ADAPTER_POINTS, folders.ADAPTER_CONFIG_NAME]
    with group.assembled():
        patterns = [*rivals, f"{folders.STATE_PREFIX}*/"] if group.rank == 0 else []
        if found := [name for pattern in patterns for name in glob.glob(pattern, root_dir=output_dir)]:
            raise CheckpointError(
                f"push_to_hub would put this {'adapter' if is_adapter else 'model'} beside {output_dir / found[0]}, "
                "which belongs to another save. Move that away, or choose another output_dir."
            )


@contextmanager
def uploading(output_dir: Path, checkpoint: Path | None = None) -> Iterator[None]:
    """Amend the Trainer's uploads. Before one of `output_dir`, it may have copied `checkpoint`'s weights there."""

    def upload_folder(api: HfApi, original: Any, **options: Any) -> Any:
        folder = Path(options["folder_path"])
        ignored, deleted = [f"*{folders.DRAFT_PREFIX}*"], []
        if folder == output_dir:
            if checkpoint:
                _remove_older_weights(output_dir, checkpoint)
            ignored.append(f"*{folders.STATE_PREFIX}*/*")
            deleted += _replaced_by(folder)
        elif folder == checkpoint:  # hub_strategy asks for it with its training state, in place of the last one.
            deleted.append("*")
        for key, patterns in (("ignore_patterns", ignored), ("delete_patterns", deleted)):
            given = options.get(key) or []
            options[key] = [*([given] if isinstance(given, str) else given), *patterns] or None
        return original(**options)

    # Earlier releases of transformers have imported the method, already bound.
    with wrapped(HfApi, "upload_folder", upload_folder), replaced(stock, "upload_folder", HfApi().upload_folder):
        yield


def _replaced_by(folder: Path) -> list[str]:
    """What in the repository would hide these weights, or be applied to them. The Hub keeps what is uploaded too."""
    if any((folder / name).exists() for name in folders.ENTRY_POINTS):
        return [*folders.ALL_POINTS, *_SHARDS, folders.ADAPTER_CONFIG_NAME]
    return [*folders.ADAPTER_POINTS] if any((folder / name).exists() for name in folders.ADAPTER_POINTS) else []


def _remove_older_weights(output_dir: Path, checkpoint: Path) -> None:
    for rivals in (folders.ENTRY_POINTS, folders.ADAPTER_POINTS):
        if new := _weight_files(checkpoint, rivals):
            for name in _weight_files(output_dir, rivals):
                if name not in new:
                    (output_dir / name).unlink(missing_ok=True)


def _weight_files(folder: Path, entries: tuple[str, ...]) -> list[str]:
    """The entry points first, so that no index outlives its shards."""
    found = [name for name in reversed(entries) if (folder / name).is_file()]
    if entries is folders.ENTRY_POINTS:
        found += [name for pattern in _SHARDS for name in glob.glob(pattern, root_dir=folder)]
    return found
