"""A Hub id, downloaded once for each cache: once in all where hosts share it, and otherwise once on each host."""

from __future__ import annotations

import os
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path

from zeroload.formats import hub
from zeroload.ranks.group import RankGroup, ranks_by_value

_MARK_PREFIX = ".zeroload-probe-"


def download(group: RankGroup, name: str | None) -> Path | None:
    """Collective. The local folder of a Hub id, on the ranks that give it. It is downloaded once for each cache."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE).resolve()
    host = next(at for at, ranks in enumerate(group.hosts()) if group.rank in ranks)
    alike = group.rendezvous(
        "finding the Hub's cache", (name, host, cache), lambda notes: [*ranks_by_value(notes).values()]
    )
    downloader = next(ranks[0] for ranks in alike if group.rank in ranks)
    if len(alike) > 1:
        earlier = _earlier_with_the_same_cache(group, cache, name if group.rank == downloader else None)
        while downloader in earlier:  # NFS can show one host a mark that it still hides from another.
            downloader = earlier[downloader]
    inside = None
    if name and group.rank == downloader:
        with group.busy():  # The Hub's client has timeouts of its own.
            inside = os.path.relpath(hub.download(name).resolve(), cache)
    found = group.rendezvous(
        "downloading", inside, lambda notes: {rank: note for rank, note in enumerate(notes) if note}
    )
    return cache / found[downloader] if name else None


def _earlier_with_the_same_cache(group: RankGroup, cache: Path, name: str | None) -> dict[int, int]:
    """Collective. Each rank that gives a name leaves a mark in its cache, and looks for those of earlier ranks."""
    token = group.share("naming the marks", os.urandom(8).hex())
    prefix = f"{_MARK_PREFIX}{token}-{zlib.crc32(os.fsencode(name or '')):08x}-"
    mark, seen = cache / f"{prefix}{group.rank}", [group.rank]
    with ExitStack() as cleanup:
        if name:
            with suppress(OSError):  # A cache that can't be written may still have the model.
                mark.mkdir(parents=True)
                cleanup.callback(mark.rmdir)
        group.rendezvous("marking the Hub's cache")
        if name:
            with suppress(OSError):
                seen += [int(other.removeprefix(prefix)) for other in os.listdir(cache) if other.startswith(prefix)]
        return group.rendezvous(
            "reading the marks", min(seen), lambda notes: {r: n for r, n in enumerate(notes) if n != r}
        )
