"""Writing a draft by hand, as no verb would: in any order, with holes, or with another job in between."""

import contextlib
import itertools
import random

from tests.formats.helpers import raw
from zeroload.core import dtypes
from zeroload.formats import layout, writer
from zeroload.formats.destination import Destination


@contextlib.contextmanager
def drafted(destination, state, writers=1, max_shard_size="5GB", unwritten_bytes=0):
    """Gives the writers, and publishes after the block. Only the shapes and dtypes of `state` count."""
    target = Destination(destination)
    entries = [layout.Entry((name,), tuple(t.shape), dtypes.from_torch(t.dtype)) for name, t in state.items()]
    planned = layout.plan(target.path, entries, layout.Extras(), None, max_shard_size, target.new_identity())
    with target.draft(planned) as draft, contextlib.ExitStack() as stack:
        some = [stack.enter_context(writer.Writer(planned, draft.ticket)) for _ in range(writers)]
        for other in some[1:]:
            other.owned = set()
        yield some
        tally = writer.merged([*(one.tally() for one in some), writer.Tally(unwritten_bytes, {}, {})])
        receipts = {name: receipt for one in some for name, receipt in one.seal(tally).items()}
        target.publish(draft, planned, {}, tally.flaws, receipts)


def shuffled_runs(state, seed=0, cuts=3):
    """The arguments of `Writer.write`, for every tensor cut at random."""
    chance, runs = random.Random(seed), []
    for index, tensor in enumerate(state.values()):
        data, size = memoryview(raw(tensor)), tensor.element_size()
        edges = sorted([0, tensor.numel(), *(chance.randint(0, tensor.numel()) for _ in range(cuts))])
        runs += [(index, start, data[start * size : stop * size]) for start, stop in itertools.pairwise(edges)]
    chance.shuffle(runs)
    return runs


def fill(one, state):
    for run in shuffled_runs(state):
        one.write(*run)
