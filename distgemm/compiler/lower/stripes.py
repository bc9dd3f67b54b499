"""Products whose rows or columns are evenly spaced stripes of the result."""

from math import prod

from distgemm.ir.builder import LocalTile
from distgemm.ir.operations import Multiply
from distgemm.layout.indices import Region, intersect, lengths
from distgemm.layout.strided_copies import strided_pieces
from distgemm.layout.view import View
from distgemm.problem.refs import EpilogTerms, Ref

NARROWEST_STRIPE = 64


def stripes(store: LocalTile, part: Region) -> View | None:
    """`part` of the store as evenly spaced stripes of rows and of columns, if it is that and they are wide.

    The view has two axes for each of the store's: the stripe, and the place in it.
    """
    if intersect(store.region, part) != part:
        return None
    ref, gather_indices = store.select(part)
    pieces = strided_pieces(ref.view, gather_indices, View.dense(lengths(part)), None) or []
    if len(pieces) != 1:
        return None
    counts, widths = pieces[0][0].shape[::2], pieces[0][0].shape[1::2]
    is_wide = all(count == 1 or width >= NARROWEST_STRIPE for count, width in zip(counts, widths))
    return pieces[0][0] if is_wide and prod(counts[:-2]) == 1 and 1 in counts[-2:] else None


def into_stripes(a: Ref, b: Ref, store: LocalTile, part: Region, epilog: EpilogTerms) -> Multiply:
    """Stripes become batch axes, so that a chunk woven from every owner's slice is written where it belongs."""
    striped = stripes(store, part)
    assert striped is not None
    *_, down, height, across, width = striped.shape

    def cut(ref: Ref, cuts_rows: bool, cuts_columns: bool) -> Ref:
        *batch, rows, columns = ref.view.shape
        *steps, row, column = ref.view.strides
        shape = *batch, down, across, height if cuts_rows else rows, width if cuts_columns else columns
        strides = *steps, height * row * cuts_rows, width * column * cuts_columns, row, column
        return ref.seen_as(View(ref.view.offset, shape, strides))

    end = len(striped.shape)
    dest = store.ref.seen_as(striped.permute([*range(1, end - 4, 2), end - 4, end - 2, end - 3, end - 1]))
    refs = {name: cut(ref, True, True) for name, ref in epilog.refs.items()}
    return Multiply(cut(a, True, False), cut(b, False, True), dest, epilog.with_refs(refs))
