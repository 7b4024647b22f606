"""Tensors made of blocks, against slicing in torch."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from zeroload.formats import views
from zeroload.transfer.memory import as_stored


@st.composite
def tilings(draw):
    """A shape, and blocks made by cutting it again and again."""
    shape = tuple(draw(st.lists(st.integers(1, 5), max_size=4)))
    extents = [((0,) * len(shape), shape)]
    for _ in range(draw(st.integers(0, 6)) if shape else 0):
        (origin, sizes), axis = (
            extents.pop(draw(st.integers(0, len(extents) - 1))),
            draw(st.integers(0, len(shape) - 1)),
        )
        cut = draw(st.integers(0, sizes[axis]))
        for start, size in ((origin[axis], cut), (origin[axis] + cut, sizes[axis] - cut)):
            extents.append(((*origin[:axis], start, *origin[axis + 1 :]), (*sizes[:axis], size, *sizes[axis + 1 :])))
    return shape, extents


def box(origin, sizes):
    return tuple(slice(start, start + size) for start, size in zip(origin, sizes, strict=True))


@settings(derandomize=True, deadline=None, database=None)
@given(tilings(), st.data())
def test_any_run_of_any_tiling(tiling, data):
    shape, extents = tiling
    whole = torch.arange(torch.Size(shape).numel(), dtype=torch.int32).view(shape)
    assert views.tiles(shape, extents)
    parts = [views.Block(*extent, as_stored(whole[box(*extent)])) for extent in extents]
    start, stop = sorted(data.draw(st.integers(0, whole.numel())) for _ in range(2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(views, "_BUFFER_BYTES", data.draw(st.sampled_from([4, 28, 4096])))
        for start, stop in ((start, stop), (0, whole.numel())):  # noqa: B020
            found = bytearray(4 * (stop - start))
            views.Assembled(shape, "int32", parts).read(start, memoryview(found))
            assert found == whole.flatten()[start:stop].numpy().tobytes()


def test_blocks_tile_only_if_they_hold_each_element_once():
    edges = [(start, size) for start in range(3) for size in range(1, 4 - start)]
    extents = [tuple(zip(*pair, strict=True)) for pair in itertools.product(edges[:5], edges[:5])]
    for chosen in itertools.chain(*(itertools.combinations_with_replacement(extents, n) for n in range(4))):
        counts, expected = torch.zeros(3, 3), torch.zeros(3, 3)
        expected[:2, :2] = 1
        for extent in chosen:
            counts[box(*extent)] += 1
        assert views.tiles((2, 2), chosen) == torch.equal(counts, expected)
