"""What tests of behaviour must change inside zeroload. They reach it only from here, so a redesign edits one file."""

import contextlib
import functools
import gc

from zeroload.core.patching import without_collections
from zeroload.formats import detect
from zeroload.models.deepspeed import refusals
from zeroload.models.model import LiveModel
from zeroload.ops import save
from zeroload.storage import fs
from zeroload.transfer import reader, spreading
from zeroload.transfer.pool import Pool

_LIMITS = {
    "chunk_bytes": ["transfer.pool.CHUNK_BYTES"],
    "bucket_bytes": ["transfer.buckets.BUCKET_BYTES"],
    "thin_bytes": ["transfer.buckets.THIN_BYTES"],
    "batch_bytes": ["transfer.plan.BATCH_BYTES"],
    "kept_bytes": ["ops.sources.state.KEPT_BYTES", "models.state.KEPT_BYTES"],
    "fingerprint_bytes": ["ops.sources.fingerprints._CHUNK_BYTES"],
    "blank_elements": ["models.deepspeed.building._BLANK_ELEMENTS"],
    "merge_elements": ["models.transformers.merging._BLOCK_ELEMENTS"],
    "disk_ranks": ["transfer.buckets._DISK_RANKS"],
    "disk_requests": ["transfer.buckets._DISK_REQUESTS"],
}


def shrink(monkeypatch, **limits):
    """Lower budgets and thresholds, so that a tiny model takes the paths of a large one."""
    for limit, value in limits.items():
        for name in _LIMITS[limit]:
            monkeypatch.setattr(f"zeroload.{name}", value)


def refuse_embeddings(monkeypatch):
    """Make any model with an embedding one whose layout zeroload doesn't know."""
    monkeypatch.setitem(refusals._SPLIT_MODULES, "torch.nn.modules.sparse.Embedding", "embeddings")


def before_reading(monkeypatch, action):
    """Call `action(nbytes)` before each read of stored tensors' bytes."""
    real = reader._read_together

    def read(file, reads, ledger):
        action(sum(len(one.into) for one in reads))
        real(file, reads, ledger)

    monkeypatch.setattr(reader, "_read_together", read)


def note_collectives(monkeypatch):
    """A list that gets the name of each collective that spreads bytes, as it starts."""
    started = []

    def noting(name, real):
        return lambda *arguments, **options: started.append(name) or real(*arguments, **options)

    for name in ("all_gather_into_tensor", "all_reduce", "broadcast"):
        monkeypatch.setattr(spreading.dist, name, noting(name, getattr(spreading.dist, name)))
    return started


def before_opening(monkeypatch, action):
    """Call `action(path)` before each file is opened for reading."""
    real = fs.open
    monkeypatch.setattr(fs, "open", lambda path: action(path) or real(path))


def before_parsing(monkeypatch, action):
    """Call `action()` on each rank that is about to parse a checkpoint."""
    real = detect.read
    monkeypatch.setattr(detect, "read", lambda *arguments, **options: action() or real(*arguments, **options))


def after_parsing(monkeypatch, action):
    """Call `action(catalog)` on each rank that has parsed a checkpoint, before the others learn of it."""
    real = detect.read

    def read(*arguments, **options):
        catalog = real(*arguments, **options)
        action(catalog)
        return catalog

    monkeypatch.setattr(detect, "read", read)


def before_writing(monkeypatch, action):
    """Call `action()` before a save writes anything, in the background if the save is."""
    real = save.write_and_publish
    monkeypatch.setattr(save, "write_and_publish", lambda *arguments: action() or real(*arguments))


def shard_the_trainers_saves(monkeypatch, size):
    monkeypatch.setattr("zeroload.hf.saving.save", functools.partial(save.save, max_shard_size=size))


@contextlib.contextmanager
def leaving_nothing():
    """The block runs without Python's collector. None of the pools and descriptions that it makes may outlive it."""

    def alive():
        return {one for one in gc.get_objects() if issubclass(type(one), (Pool, LiveModel))}

    with without_collections():
        before = alive()
        yield
        assert alive() == before
