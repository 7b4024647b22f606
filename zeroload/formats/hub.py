"""Hub ids: fetching the one set of weights that we would read, with its config and tokenizer, into the Hub's cache."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path

from zeroload.core.errors import CheckpointError, CheckpointNotFoundError
from zeroload.formats import folder as folders
from zeroload.storage import fs
from zeroload.storage.base import SourceError
from zeroload.storage.fs import not_found

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]+")


def download(name: str, revision: str | None = None, variant: str | None = None) -> Path:
    """The local folder of the repository `name`, which is not a local path."""
    looks_local = name.endswith((*folders.WEIGHTS_SUFFIXES, ".json")) or os.path.isdir(name.partition("/")[0])
    if looks_local or not _HUB_ID.fullmatch(name):
        raise not_found(name)
    import huggingface_hub
    from huggingface_hub import errors

    try:
        info = huggingface_hub.HfApi().model_info(name, revision=revision)
    except errors.GatedRepoError as error:
        raise SourceError(f"{name} is gated. Ask for access on its Hub page, and run `hf auth login`.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointNotFoundError(
            f"{not_found(name)} The Hub has no such repository either. For a private one, run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise SourceError(f"{name} has no revision {revision!r} on the Hub. Check its name.") from error
    except Exception as error:  # Each release of the client has other classes for a broken network.
        return _cached(name, revision, error)

    names = {file.rfilename for file in info.siblings or () if "/" not in file.rfilename}
    try:
        # By the revision's own name first, since that is what the cache must know to work offline.
        folder = Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=[*folders.SIDE_FILES]))

        def fetch(wanted: set[str]) -> None:
            patterns = [glob.escape(file) for file in wanted]
            huggingface_hub.snapshot_download(name, revision=folder.name, allow_patterns=patterns)

        entry = folders.entry_point(folder, names) if variant is None else folders.variant_point(name, names, variant)
        entry = entry or folders.only_checkpoint(name, names)
        if entry is None:
            raise CheckpointNotFoundError(f"The Hub's repository {name} has no safetensors or torch weights.")
        fetch({entry})
        if entry.endswith(".json"):
            fetch(set(folders.read_index(fs.open(folder / entry)).values()))
    except CheckpointError:
        raise
    except Exception as error:
        raise SourceError(f"Can't download {name} from the Hub: {_said(error)} Check the network and disk.") from None
    return folder


def _cached(name: str, revision: str | None, cause: Exception) -> Path:
    import huggingface_hub

    for file in (*folders.ALL_POINTS, folders.CONFIG_NAME):
        path = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
        if isinstance(path, str) and any(
            other.endswith(folders.WEIGHTS_SUFFIXES) for other in os.listdir(Path(path).parent)
        ):
            return Path(path).parent
    raise SourceError(
        f"{not_found(name)} As a Hub id, it is not in the cache, and asking the Hub failed: {_said(cause)} "
        "If it is one, check the network and `hf auth login`."
    ) from None


def _said(error: Exception) -> str:
    """Without the logins and queries of its URLs: the Hub redirects to signed ones."""
    return _SECRETS.sub("", " ".join(f"{type(error).__name__}: {error}".split())).removesuffix(".") + "."
