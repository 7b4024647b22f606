import numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from zeroload.core.runs import Placement, Run, boxes

seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(st.lists(st.integers(1, 5), max_size=4), st.data())
def test_boxes_hold_exactly_the_run_in_order(shape, data):
    numbered = numpy.arange(numpy.prod(shape, dtype=int)).reshape(shape)
    offset = data.draw(st.integers(0, numbered.size))
    run = Run(offset, data.draw(st.integers(0, numbered.size - offset)))
    cut = list(boxes(shape, run))
    assert [value for box in cut for value in numbered[box].flat] == list(range(run.offset, run.stop))
    assert len(cut) <= max(1, 2 * len(shape) - 1)


@seeded
@given(st.integers(1, 9), st.integers(1, 7), st.data())
def test_a_split_gives_each_element_to_the_rank_whose_share_of_the_buffer_it_is_in(size, share, data):
    start = data.draw(st.integers(0, size * share))
    numel = data.draw(st.integers(0, size * share - start))
    placement = Placement(range(size), share, start)
    expected = [((start + element) // share, element) for element in range(numel)]
    by_holders = [(rank, e) for rank, run in placement.holders(Run(0, numel)) for e in range(run.offset, run.stop)]
    held = [(rank, placement.held_by(rank, Run(0, numel))) for rank in range(size)]
    assert by_holders == [(rank, e) for rank, run in held for e in range(run.offset, run.stop)] == expected
