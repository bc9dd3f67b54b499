"""`GroupedDesc`, and the products that it describes in flat buffers."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from distgemm.errors import ArgumentError
from distgemm.grouped.overlap import overlapping_pair
from distgemm.grouped.tables import Blocks, Column, Products, bounds, constant, grouped_by
from distgemm.layout.layouts import whole_number
from distgemm.layout.view import View
from distgemm.problem.descriptor import GemmDesc
from distgemm.problem.elements import FLOAT64
from distgemm.problem.operands import about
from distgemm.problem.refs import Ref
from distgemm.runtime.adapters import ADAPTERS

INTEGER_FIELDS = "m", "n", "k", "lda", "ldb", "ldc", "a_offset", "b_offset", "c_offset"
_MOST_ELEMENTS = 2**58  # keeps offsets in bytes within 64 bits


@dataclass(frozen=True, eq=False)
class GroupedDesc:
    """Products of unequal shapes in three flat buffers: C[i] = alpha · op(A[i]) · op(B[i]) + beta · C[i].

    Extents, leading dimensions and offsets count elements. Each is an integer array with one entry a product, which is
    copied, or one number for all. Unset leading dimensions are tight, and without offsets one matrix follows another.
    Products that name the same block of C add into it, and beta is applied to it once.
    """

    m: Any
    n: Any
    k: Any
    _: KW_ONLY
    alpha: complex = 1
    beta: complex = 0
    trans_a: str = "N"
    trans_b: str = "N"
    order: str = "row"
    lda: Any = None
    ldb: Any = None
    ldc: Any = None
    a_offset: Any = None
    b_offset: Any = None
    c_offset: Any = None

    def __post_init__(self) -> None:
        plain = GemmDesc(0, 0, 0, trans_a=self.trans_a, trans_b=self.trans_b, order=self.order)
        settled = {name: getattr(plain, name) for name in ("trans_a", "trans_b", "order")}
        for name in INTEGER_FIELDS:
            if (value := getattr(self, name)) is not None or name in ("m", "n", "k"):
                settled[name] = integers(value, name)
        for name, value in settled.items():
            object.__setattr__(self, name, value)
        # Leading dimensions and offsets may differ from rank to rank, so the call checks them, where all hear of it.
        _refuse_negative(_columns(self), "mnk")

    @cached_property
    def _tables(self) -> "Tables":
        return _tables_of(self)


def integers(values: Any, name: str) -> int | Column:
    """A number, or a read-only copy of an array of them."""
    with about(name):
        ADAPTERS[type(values)]  # refuses a mask or a unit
    if not isinstance(values, np.ndarray) and hasattr(values, "tolist"):
        values = values.tolist()  # perhaps from a GPU
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{name} must be an array of integers: {error}") from None
    if not array.ndim:
        return whole_number(values, name)
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        raise ArgumentError(f"{name} must be integers along one axis, not {array.dtype} of shape {array.shape}")
    column = array.astype(np.int64)
    column.flags.writeable = False
    return column


class Tables(NamedTuple):
    """A descriptor's products, as if each buffer were dense."""

    products: Products
    fields: dict[str, Column]  # that ranks have to agree on
    ends: dict[str, Column]  # by operand, the elements that each product needs its buffer to have


def _columns(desc: GroupedDesc) -> dict[str, Column]:
    """The fields that are set, with one entry a product."""
    given = {name: value for name in INTEGER_FIELDS if (value := getattr(desc, name)) is not None}
    lengths = {name: len(value) for name, value in given.items() if np.ndim(value)}
    if len(set(lengths.values())) > 1:
        short, long = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
        raise ArgumentError(
            f"{long} has {lengths[long]} entries, but {short} has {lengths[short]}, so product {lengths[short]} "
            f"has no {short}; give one entry for each product, or one number for all"
        )
    count = next(iter(lengths.values()), 1)
    return {name: value if name in lengths else constant(value, count) for name, value in given.items()}


def _refuse_negative(fields: dict[str, Column], names: Iterable[str]) -> None:
    for name in names:
        for product in np.flatnonzero(fields[name] < 0)[:1]:
            value = fields[name][product]
            raise ArgumentError(f"product {product}: {name} is {value}, but must lie between 0 and 2**63")


def _stored(fields: dict[str, Column], role: str, lines: Column, run: Column, order: str) -> Blocks:
    """An operand's matrices as contiguous lines."""
    ld, offset = fields.get(f"ld{role}", run), fields.get(f"{role}_offset")
    for product in np.flatnonzero(ld < run)[:1]:
        raise ArgumentError(
            f"product {product}: ld{role} is {ld[product]}, but its {order}-major matrix needs at least {run[product]}"
        )
    sizes = np.multiply(lines, ld, dtype=float)
    for product in np.flatnonzero((sizes.cumsum() if offset is None else sizes + offset) > _MOST_ELEMENTS)[:1]:
        raise ArgumentError(f"product {product}: its block of {role} ends beyond any buffer")
    offset = bounds(lines * ld)[:-1] if offset is None else offset
    return Blocks(offset, lines, run, ld, constant(1, len(ld)), Ref(role, FLOAT64, View.dense((0,))))


def _tables_of(desc: GroupedDesc) -> Tables:
    fields, blocks, ends = _columns(desc), {}, {}
    _refuse_negative(fields, fields)
    for role, axes, trans in (("a", "mk", desc.trans_a), ("b", "kn", desc.trans_b), ("c", "mn", "N")):
        by_rows = (desc.order == "row") == (trans == "N")
        lines, run = (fields[axis] for axis in axes[:: 1 if by_rows else -1])
        stored = _stored(fields, role, lines, run, desc.order)
        ends[role] = (stored.offset + (lines - 1) * stored.row_stride + run) * (np.minimum(lines, run) > 0)
        blocks[role] = stored if by_rows else stored.transposed
    leaders = None if desc.c_offset is None else _leaders(stored)
    products = Products.of(blocks["a"], blocks["b"], blocks["c"], leaders)
    shared = {"the first product with its block of c": np.arange(stored.length) if leaders is None else leaders}
    # Results are cut between rows, which should be the contiguous lines.
    return Tables(
        products if desc.order == "row" else products.transposed, {x: fields[x] for x in "mnk"} | shared, ends
    )


def _leaders(c: Blocks) -> Column | None:
    """For each product, the first with the same block of C. None if no two share one. Other overlaps are refused."""
    kept = np.flatnonzero(c.sizes)
    blocks = c.take(kept) if len(kept) < c.length else c
    order, is_first = grouped_by(blocks.offset)
    order, firsts = kept[order], np.flatnonzero(is_first)
    distinct, leaders = order[firsts], np.arange(c.length)
    leaders[order] = np.repeat(distinct, np.diff(firsts, append=len(order)))
    differs = np.zeros(c.length, bool)
    for column in (c.rows, c.columns, c.row_stride * (c.rows > 1)) if len(distinct) < len(kept) else ():
        differs |= column != column[leaders]
    pair = [each for product in np.flatnonzero(differs)[:1] for each in (leaders[product], product)]
    if pair := pair or overlapping_pair(c.take(distinct), distinct):
        raise ArgumentError(
            f"the blocks of c of product {pair[0]} and product {pair[1]} partly overlap; to add into one block, give "
            "both the same c_offset, m, n and ldc"
        )
    return leaders if len(distinct) < len(kept) else None
