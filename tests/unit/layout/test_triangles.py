"""The rectangles of a triangle, against a comparison of every row's index with every column's."""

import numpy as np
import pytest

from distgemm.layout.distribution import Axis
from distgemm.layout.indices import IndexSet
from distgemm.layout.triangle import PACKED_COLUMN, PACKED_ROW, Staircase, Triangle
from distgemm.layout.view import View


def mask_of(triangle, rows, columns):
    compare = np.greater_equal if triangle is Triangle.LOWER else np.less_equal
    return compare.outer(rows.members(), columns.members())


def times_covered(rectangles, shape, *coordinates):
    offsets = [offset for each in rectangles for offset in each.of(View.dense(shape), *coordinates).offsets()]
    return np.bincount(np.array(offsets, int), minlength=np.prod(shape)).reshape(shape)


@pytest.mark.parametrize("triangle", Triangle)
def test_rectangles_cover_what_they_should_once(triangle):
    for seed in range(40):
        random = np.random.default_rng(seed)
        rows, columns = (
            IndexSet.blocks(range(int(random.integers(9)), 45, int(length * random.integers(1, 4))), int(length), 45)
            for length in random.integers(1, 9, 2)
        )
        stairs, mask, height = Staircase(triangle, rows, columns), mask_of(triangle, rows, columns), 1 << seed % 5
        inner, diagonal = stairs.inner_blocks(height), stairs.diagonal_blocks(height)
        np.testing.assert_array_equal(times_covered(stairs.exactly(), mask.shape), mask)
        np.testing.assert_array_equal(times_covered(inner + stairs.within_diagonal_blocks(height), mask.shape), mask)
        halved = stairs.halved_blocks(height)
        np.testing.assert_array_equal(times_covered(halved, mask.shape), times_covered(inner, mask.shape))
        rough = times_covered(stairs.block_rows(height), mask.shape)
        np.testing.assert_array_equal(times_covered(inner + diagonal, mask.shape), rough)
        assert (mask <= rough).all() and rough.max() <= 1
        assert times_covered(diagonal, stairs.packed_shape(height), PACKED_ROW, PACKED_COLUMN).max(initial=0) <= 1


def test_a_large_triangle_is_a_few_batches():
    whole, cyclic = IndexSet.span(0, 10_007), IndexSet.blocks(range(0, 16_384, 256), 64, 16_384)
    assert len(Staircase(Triangle.LOWER, whole, whole).exactly()) <= 2 * 14
    assert len(Staircase(Triangle.UPPER, cyclic, IndexSet.span(0, 16_384)).within_diagonal_blocks(1024)) <= 2 * 14


@pytest.mark.parametrize("triangle", Triangle)
def test_shares_are_close(triangle):
    parts = [IndexSet.span(0, 300), IndexSet.span(300, 640), IndexSet.blocks(range(5, 640, 30), 10, 640)]
    rows, columns = [row for row in parts for _ in parts], parts * 3
    shares = triangle.shares(Axis.listed(rows), Axis.listed(columns), 640)
    np.testing.assert_allclose(shares, [mask_of(triangle, *pair).mean() for pair in zip(rows, columns)], atol=0.04)
