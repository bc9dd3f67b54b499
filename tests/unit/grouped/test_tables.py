"""Overlaps, sorting, and the division of a grouped product among ranks."""

from itertools import combinations, pairwise

import numpy as np

import distgemm as dg
from distgemm.cluster.machine import CPU_CORES
from distgemm.compiler.target import Target
from distgemm.grouped.lowering import divide
from distgemm.grouped.overlap import overlapping_pair
from distgemm.grouped.tables import Blocks, Rows, grouped_by


def random_block(random, ld):
    """Its offset, shape and strides, and its elements' offsets."""
    while True:
        rows, columns = random.integers(1, 4, 2)
        down, across = (ld, 1) if ld else random.choice([-7, -1, 1, 1, 2, 5, 7], 2)
        offset = random.integers(90)
        elements = {offset + i * down + j * across for i in range(rows) for j in range(columns)}
        if len(elements) == rows * columns:
            return (offset, rows, columns, down, across), elements


def test_overlaps_are_those_of_the_elements():
    random, verdicts = np.random.default_rng(0), []
    for case in range(1500):
        forms, elements = zip(*(random_block(random, (0, 4, 9)[case % 3]) for _ in range(random.integers(1, 6))))
        meeting = [[i, j] for i, j in combinations(range(len(forms)), 2) if elements[i] & elements[j]]
        pair = overlapping_pair(Blocks(*np.array(forms).T, None), np.arange(len(forms)))
        assert pair in (meeting or [[]]), forms
        verdicts.append(bool(pair))
    assert 300 < sum(verdicts) < 1200


def test_sorting_is_stable_for_narrow_and_wide_keys():
    narrow = np.random.default_rng(0).integers(-2, 2, (3, 200))
    for columns in (narrow, narrow << 40):
        keys = list(zip(*columns.tolist()))
        order, starts_run = grouped_by(*columns)
        assert order.tolist() == sorted(range(200), key=keys.__getitem__)
        assert order[starts_run].tolist() == [keys.index(key) for key in sorted(set(keys))]


def test_ranks_get_equal_work_and_not_equal_counts():
    sides = np.array([3000] + [300] * 1000)
    products = dg.GroupedDesc(sides, sides, sides)._tables.products
    (edges,) = divide(products, 4, Target(CPU_CORES, np.zeros(4, int), 1 << 40), in_one_step=True)
    shares = [Rows(products).between(*rows) for rows in pairwise(edges)]
    work = [share.a.sizes @ share.b.columns for share in shares]
    assert sum(work) == (sides**3).sum() and max(work) < 1.06 * np.mean(work)
    assert shares[0].a.length == 1
