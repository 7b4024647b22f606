"""Plans for worlds of any size, followed in one process."""

import itertools
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zeroload.core.runs import Placement, Run
from zeroload.transfer import plan
from zeroload.transfer.plan import Move

MIB = 1 << 20


def move(name, numel, source, target, dtype="float32", target_dtype=None, itemsize=4):
    source = types.SimpleNamespace(placement=source, dtype=dtype)
    target = types.SimpleNamespace(placement=target, dtype=target_dtype, itemsize=itemsize)
    return Move(name, source, target, Run(0, numel))


@st.composite
def worlds(draw):
    size = draw(st.sampled_from([2, 3, 5, 40]))
    ranks, moves = range(size), []

    def placement(numel):
        start = draw(st.integers(0, 50))
        flat = Placement(ranks, -(-(start + numel) // size) + draw(st.integers(0, 9)), start)
        return draw(st.sampled_from([Placement.on(draw(st.sampled_from(ranks))), Placement.even(ranks, numel), flat]))

    for index, numel in enumerate(draw(st.lists(st.integers(1, 3000), min_size=1, max_size=5))):
        moves.append(move(str(index), numel, placement(numel), placement(numel)))
    return size, moves


@settings(derandomize=True, deadline=None, max_examples=60)
@given(worlds(), st.sampled_from([0, 400, MIB]))
def test_every_element_gets_from_its_holder_to_its_place_once(world, thin_bytes):
    size, moves = world
    received = {each.name: np.zeros(each.run.length, int) for each in moves}

    def parcels(route, peer):
        """What lies in the part of the buffer that belongs to a peer."""
        low = sum(route.sizes[:peer])
        places = [(start - low, each.name, run) for each, parcels in route.parcels for run, start in parcels]
        mine = sorted(place for place in places if 0 <= place[0] < route.sizes[peer])
        ends = [start + 4 * run.length for start, _, run in mine]
        assert all(np.array(ends) <= [*(start for start, _, _ in mine[1:]), route.sizes[peer]][: len(ends)])
        return mine

    def arrive(name, run, sender, receiver):
        each = moves[int(name)]
        assert each.source.placement.held_by(sender, run) == each.target.placement.held_by(receiver, run) == run
        received[name][run.offset : run.stop] += 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "BUCKET_BYTES", 4096)
        patch.setattr(plan, "THIN_BYTES", thin_bytes)
        for bucket in plan.slice_buckets(moves):
            sends, receives = ([plan.route(bucket, r, size, out) for r in range(size)] for out in (True, False))
            assert max(sum(route.sizes) for route in sends + receives) <= 4096
            for sender, receiver in itertools.product(range(size), repeat=2):
                assert sends[sender].sizes[receiver] == receives[receiver].sizes[sender]
                if sends[sender].sizes[receiver]:
                    assert parcels(sends[sender], receiver) == parcels(receives[receiver], sender)
                    for _, name, run in parcels(sends[sender], receiver):
                        arrive(name, run, sender, receiver)
            for rank in range(size):
                for kept in plan.kept(bucket, rank):
                    arrive(kept.name, kept.run, rank, rank)
    assert all((counts == 1).all() for counts in received.values())


@pytest.mark.parametrize("size", [16, 4096])
@pytest.mark.parametrize("loading", [True, False])
def test_eight_workers_share_their_buckets_and_each_keeps_its_order(size, loading):
    numel, ranks = 32 * MIB, range(size)

    def buckets(workers):
        ends = [(Placement.on(w), Placement.even(ranks, numel)) for w in plan.share_out([numel] * 64, workers)]
        return list(plan.slice_buckets(move(i, numel, *e[:: 1 if loading else -1]) for i, e in enumerate(ends)))

    alone, together = buckets([0]), buckets(range(0, 16, 2))
    assert len(together) < len(alone) / 5
    routes = [plan.route(bucket, 2, size, loading) for bucket in together[:9]]
    done = [(each.name, each.run) for route in routes for each, _ in route.parcels]
    assert done == sorted(done)
    assert sum(4 * run.length for _, run in done) / len(done) > 3 * MIB
    assert max(sum(route.sizes) for route in routes) <= plan.BUCKET_BYTES


def test_workers_are_few_and_take_turns_by_host():
    assert plan.workers([[0, 2, 4], [1], [3, 5]]) == [0, 1, 3, 2, 5]
    assert plan.workers([range(first, first + 8) for first in range(0, 4096, 8)]) == list(range(0, 512, 8))


def test_items_are_shared_out_in_even_stretches():
    assert plan.share_out([5, 5, 5, 5], [7, 3]) == [7, 7, 3, 3]
    assert plan.share_out([9, 3, 3, 3], [7, 3]) == [7, 3, 3, 3]
    assert plan.share_out([5], [7, 3]) == [7]
    assert plan.share_out([], [7]) == []


@pytest.mark.parametrize(
    ("source", "target", "itemsize", "sent"),
    [
        ("float32", "bfloat16", 2, "bfloat16"),
        ("float32", "bfloat16", 4, "float32"),  # There is a master.
        ("bfloat16", "float32", 4, "bfloat16"),
        ("float16", "bfloat16", 2, "float16"),
        ("int64", "int32", 4, "int64"),
    ],
)
def test_what_is_sent_is_the_narrower_type(source, target, itemsize, sent):
    assert move("w", 1, None, None, source, target, itemsize).wire_dtype == sent
