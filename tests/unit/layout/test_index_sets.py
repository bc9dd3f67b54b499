"""Index sets and strided views, against plain lists."""

from itertools import product

import numpy as np

from distgemm.layout.indices import IndexSet
from distgemm.layout.overlap import overlaps_itself, share_memory
from distgemm.layout.strided_copies import strided_pieces
from distgemm.layout.view import View


def random_set(random):
    members = np.flatnonzero(random.random(random.choice([60, 600])) < random.random()).tolist()
    return IndexSet.of((i, i + 1) for i in members), members


def test_index_sets_agree_with_lists():
    random = np.random.default_rng(0)
    for _ in range(300):
        (x, xs), (y, ys) = random_set(random), random_set(random)
        both = sorted({*xs} & {*ys})
        assert (x & y).members().tolist() == both and (x & y) == IndexSet.of((i, i + 1) for i in both)
        assert x.positions(x & y).members().tolist() == [xs.index(i) for i in both]
        assert IndexSet.union([x, y]).members().tolist() == sorted({*xs, *ys})
        assert [i for n in range(7) for i in x.piece(n, 7).members()] == xs


def test_large_pieces_begin_on_tensor_core_boundaries():
    for extent, count in product((1000, 8191, 100_003), (2, 3, 7)):
        pieces = [IndexSet.span(0, extent).piece(i, count, 256) for i in range(count)]
        assert all(each.first % 16 == 0 and each.size < 1.13 * extent / count for each in pieces)


def test_block_cyclic_picks_become_a_few_strided_copies():
    own, other = IndexSet.blocks(range(32, 10**5, 64), 32, 10**5), IndexSet.blocks(range(512, 10**5, 768), 256, 10**5)
    common = own & other & IndexSet.span(777, 99_000)
    picks = own.positions(common), other.positions(common)
    pieces = strided_pieces(View.dense((own.size,)), picks[:1], View.dense((other.size,)), picks[1:])
    copied = sorted(pair for views in pieces for pair in zip(*(view.offsets() for view in views)))
    assert len(pieces) <= 6 and copied == list(zip(*(each.members().tolist() for each in picks)))


def test_self_overlap_agrees_with_listing_the_offsets():
    random = np.random.default_rng(0)
    for _ in range(1000):
        view = View(0, tuple(random.integers(1, 5, 3).tolist()), tuple(random.integers(-9, 14, 3).tolist()))
        assert overlaps_itself(view) == (len(set(view.offsets())) < view.size), view


def test_blocks_of_one_matrix_meet_where_their_offsets_do():
    random = np.random.default_rng(0)
    for _ in range(3000):
        ld = int(random.integers(2, 8))
        left, right = (
            View(int(random.integers(20)), tuple(random.integers(1, 6, 2).tolist()), (ld, 1)[:: random.choice([1, -1])])
            for _ in range(2)
        )
        distance = int(random.integers(-12, 12))
        meet = bool({*left.offsets()} & {offset + distance for offset in right.offsets()})
        assert share_memory(left, 8, right, 8, 8 * distance) == meet, (left, right, distance)
        assert overlaps_itself(left) == (len({*left.offsets()}) < left.size), left
