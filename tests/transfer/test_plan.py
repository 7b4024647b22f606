"""Plans for worlds of any size, followed in one process."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zeroload.core.runs import Placement, Run, Strided
from zeroload.transfer import buckets
from zeroload.transfer.plan import Allocate, Copy, Derive, Free, Round, plan
from zeroload.transfer.tensors import Derived, Elsewhere, Move, Region, Sink, Tensor

MIB = 1 << 20


def move(name, numel, senders, receivers):
    return Copy(Run(0, numel), name, 0, 1, 0, senders, receivers, "float32", "float32")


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

    def slices(route, peer):
        """What lies in the part of the buffer that belongs to a peer."""
        low = sum(route.sizes[:peer])
        places = [(start - low, each.name, run) for each, some in route.slices for run, start in some]
        mine = sorted(place for place in places if 0 <= place[0] < route.sizes[peer])
        ends = [start + 4 * run.length for start, _, run in mine]
        assert all(np.array(ends) <= [*(start for start, _, _ in mine[1:]), route.sizes[peer]][: len(ends)])
        return mine

    def shown(seen, end):
        """Which element lies at each place in the windows."""
        held = [(rank, *one) for rank, bucket in enumerate(seen) for one in buckets.held(bucket, end, rank)]
        if end is buckets.sole_senders:
            assert all(seen[0].windows[window].sender in (None, rank) for rank, window, _, _ in held)
        places = [
            ((window, first + 4 * at), (each.name, each.run.offset + at))
            for _, window, each, first in held
            for at in range(each.run.length)
        ]
        assert len(dict(places)) == len(places)
        return dict(places)

    def arrive(name, run, sender, receiver):
        each = moves[int(name)]
        assert each.senders.held_by(sender, run) == each.receivers.held_by(receiver, run) == run
        received[name][run.offset : run.stop] += 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "BUCKET_BYTES", 4096)
        patch.setattr(buckets, "THIN_BYTES", thin_bytes)
        for seen in zip(*(buckets.slice_buckets(moves, rank) for rank in range(size)), strict=True):
            assert len({tuple(window[:2] for window in bucket.windows) for bucket in seen}) == 1
            assert max(window.nbytes for window in seen[0].windows) <= 4096
            assert shown(seen, buckets.sole_senders) == shown(seen, lambda each: each.receivers)
            sends, receives = ([buckets.route(seen[r].own, r, size, out) for r in range(size)] for out in (True, False))
            assert max(sum(route.sizes) for route in sends + receives) <= 4096
            for sender, receiver in itertools.product(range(size), repeat=2):
                assert sends[sender].sizes[receiver] == receives[receiver].sizes[sender]
                if sends[sender].sizes[receiver]:
                    assert slices(sends[sender], receiver) == slices(receives[receiver], sender)
                    for _, name, run in slices(sends[sender], receiver):
                        arrive(name, run, sender, receiver)
            for rank in range(size):
                for kept in buckets.kept(seen[rank].own, rank):
                    arrive(kept.name, kept.run, rank, rank)
    assert all((counts == 1).all() for counts in received.values())


@pytest.mark.parametrize("size", [16, 4096])
@pytest.mark.parametrize("loading", [True, False])
def test_eight_workers_share_their_buckets_and_each_keeps_its_order(size, loading):
    numel, ranks = 32 * MIB, range(size)

    def cut(workers):
        ends = [(Placement.on(w), Placement.even(ranks, numel)) for w in buckets.share_out([numel] * 64, workers)]
        moves = [move(i, numel, *e[:: 1 if loading else -1]) for i, e in enumerate(ends)]
        return list(buckets.slice_buckets(moves, 2))

    alone, together = cut([0]), cut(range(0, 16, 2))
    assert len(together) < len(alone) / 5
    routes = [buckets.route(bucket.own, 2, size, loading) for bucket in together[:9]]
    done = [(each.name, each.run) for route in routes for each, _ in route.slices]
    assert done == sorted(done)
    assert sum(4 * run.length for _, run in done) / len(done) > 3 * MIB
    assert max(sum(route.sizes) for route in routes) <= buckets.BUCKET_BYTES


def test_workers_are_few_and_take_turns_by_host():
    assert buckets.workers([[0, 2, 4], [1], [3, 5]]) == [0, 1, 3, 2, 5]
    assert buckets.workers([range(first, first + 8) for first in range(0, 4096, 8)]) == list(range(0, 512, 8))


def test_items_are_shared_out_in_even_stretches():
    assert buckets.share_out([5, 5, 5, 5], [7, 3]) == [7, 7, 3, 3]
    assert buckets.share_out([9, 3, 3, 3], [7, 3]) == [7, 3, 3, 3]
    assert buckets.share_out([5], [7, 3]) == [7]
    assert buckets.share_out([], [7]) == []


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
    into = Sink(target, None)
    into.itemsize = itemsize
    ends = Tensor.of((9,), Elsewhere((9,), source), Placement.on(0)), Tensor.of((9,), into, Placement.on(1))
    ((_, _, (copy,), _),), _ = plan([Move("w", *ends, Run(0, 9))], 0, 2)
    assert copy.sent_as == sent


class Array:
    """The data of all ranks at once. `pickle` can't take it, so it would show in a schedule."""

    dtype, itemsize, __reduce__ = "float32", 4, None

    def __init__(self, values):
        self.values = values


@st.composite
def matrices(draw, world, values):
    """A matrix whole, in rows or in columns, as a tensor and a function that reads it back."""
    rows, width = values.shape
    numel, cut = values.size, draw(st.sampled_from(["whole", "rows", "columns"]))

    def placement(numel):
        return draw(st.sampled_from([Placement.on(world - 1), Placement.even(range(world), numel)]))

    if cut == "whole":
        picks = [(np.s_[:, :], {})]
    elif cut == "rows":
        row = draw(st.integers(1, rows - 1))
        picks = [(np.s_[:row], {}), (np.s_[row:], {"at": row * width})]
    else:
        edge = draw(st.integers(1, width - 1))
        picks = [(np.s_[:, a:b], {"columns": Strided(a, b - a, width, rows)}) for a, b in ((0, edge), (edge, width))]
    arrays = [Array(values[pick].flatten()) for pick, _ in picks]
    regions = [
        Region(array, placement(array.values.size), Run(0, array.values.size), **where)
        for array, (_, where) in zip(arrays, picks, strict=True)
    ]

    def read_back():
        for array, (pick, _) in zip(arrays, picks, strict=True):
            values[pick] = array.values.reshape(values[pick].shape)
        return values.reshape(numel)

    return Tensor((rows, width), "float32", regions), read_back


def follow(schedules, slots):
    """Run all ranks' schedules on NumPy arrays. Only a rank that holds an element may send it or take it."""
    places = {slot: (data.values, np.arange(data.values.size)) for slot, data in slots.items()}

    def carry_out(copy, run):
        (source, out_of), (target, into) = places[copy.source], places[copy.target]
        target[into[run.offset + copy.shift : run.stop + copy.shift]] = source[out_of[run.offset : run.stop]]

    for steps in zip(*schedules, strict=True):
        step = steps[0]
        if isinstance(step, Allocate):
            block = np.full(10_000, np.nan)
            places[step.slot] = block, np.arange(block.size)
            for slot, columns in step.views:
                places[slot] = block, np.array([columns.position(index) for index in range(columns.numel)])
        elif isinstance(step, Round):
            assert all(other[1:] == step[1:] for other in steps)
            for rank, copy in ((rank, copy) for rank, own in enumerate(steps) for copy in own.local):
                assert copy.senders.held_by(rank, copy.run) == copy.receivers.held_by(rank, copy.run) == copy.run
                carry_out(copy, copy.run)
            for copy in (*step.to_all, *step.to_some):
                for _, sent in copy.senders.holders(copy.run):
                    for _, run in copy.receivers.holders(sent):
                        carry_out(copy, run)
        else:
            assert all(places.pop(slot) for slot in step.slots)
    assert places.keys() == slots.keys()


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data(), st.sampled_from([1, 2, 3, 7]), st.integers(2, 9), st.integers(2, 9))
def test_any_cut_of_any_layout_gets_into_any_other_by_a_schedule_of_plain_data(data, world, rows, width):
    numel = rows * width
    source, _ = data.draw(matrices(world, np.arange(numel, dtype=float).reshape(rows, width)))
    target, read_back = data.draw(matrices(world, np.full((rows, width), -1.0)))
    turn, length = data.draw(st.integers(0, numel)), data.draw(st.integers(0, numel))
    rolled = Tensor.joined(source.shape, "float32", [(source, Run(turn, numel - turn)), (source, Run(0, turn))])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("zeroload.transfer.plan.BATCH_BYTES", 24)
        plans = [plan([Move("w", rolled, target, Run(0, length))], rank, world) for rank in range(world)]
    follow([pickle.loads(pickle.dumps(schedule)) for schedule, _ in plans], plans[0][1])
    assert read_back().tolist() == [*np.roll(np.arange(numel), -turn)[:length], *[-1] * (numel - length)]


def test_a_derived_tensor_lives_only_as_long_as_the_moves_that_need_it():
    everyone = Placement(range(2))
    first, second = (Tensor.of((4,), Derived("float32", None), everyone) for _ in range(2))
    moves = [
        Move("w", one, Tensor.of((4,), Sink("float32", None), everyone), Run(0, 4)) for one in (first, first, second)
    ]
    schedule, slots = plan(moves, 0, 2)
    assert [type(step) for step in schedule] == [Derive, Round, Free] * 2
    assert [slots[step.slot] for step in schedule[::3]] == [first.regions[0].data, second.regions[0].data]
