"""The ways to state a grouped product: a descriptor, lists of matrices, and rows in groups."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.grouped.descriptor import GroupedDesc
from distgemm.grouped.tables import Blocks, Column, Products, bounds
from distgemm.layout.indices import Shape
from distgemm.layout.view import View, merge_axes
from distgemm.problem.options import MatmulOptions, transposes
from distgemm.problem.refs import Ref


class Form(ABC):
    """What a call says about its products, beside the three arrays that stand for its operands."""

    name: str  # which ranks have to agree on
    out_name = "out"
    overlaps = False  # the result may share memory with an input, though the three arrays do not show it

    @abstractmethod
    def result_shape(self, a: View, b: View, out: View | None, options: MatmulOptions) -> Shape:
        """The shape of the array that stands for the result. It raises if the operands do not fit."""

    @abstractmethod
    def fields(self) -> dict[str, Column]:
        """What ranks with replicated operands have to agree on, with one entry a product."""

    @abstractmethod
    def products(self, a: Ref, b: Ref, out: Ref, options: MatmulOptions) -> Products: ...


def _conjugated(ref: Ref, wanted: bool) -> Ref:
    return ref._replace(conjugated=ref.type.is_complex and ref.conjugated != wanted)


@dataclass(frozen=True, eq=False)
class Described(Form):
    """A descriptor's products in flat buffers."""

    desc: GroupedDesc
    out_name = "c"

    @property
    def name(self) -> str:  # type: ignore[override]
        desc = self.desc
        return f"a GroupedDesc with trans_a={desc.trans_a!r}, trans_b={desc.trans_b!r} and order={desc.order!r}"

    def result_shape(self, a: View, b: View, out: View | None, options: MatmulOptions) -> Shape:
        if transposes(options, "a") or transposes(options, "b"):
            raise ArgumentError("transposes come from the GroupedDesc's trans_a and trans_b; leave them out of options")
        if out is None:
            raise ArgumentError("c is None; pass the buffer that the products update")
        for (role, ends), view in zip(self.desc._tables.ends.items(), (a, b, out)):
            if view.size and len(merge_axes([view])[0].shape) > 1:
                raise ArgumentError(
                    f"{role}: an array of shape {view.shape} and strides {view.strides} is not a flat buffer; pass "
                    "the array that it is a view of"
                )
            for product in np.flatnonzero(ends > view.size)[:1]:
                raise ArgumentError(
                    f"product {product}: its block of {role} needs {ends[product]} elements, but the buffer has "
                    f"{view.size}"
                )
        return out.shape

    def fields(self) -> dict[str, Column]:
        return self.desc._tables.fields

    def products(self, a: Ref, b: Ref, out: Ref, options: MatmulOptions) -> Products:
        desc = self.desc
        refs = {"a": _conjugated(a, desc.trans_a == "C"), "b": _conjugated(b, desc.trans_b == "C"), "c": out}

        def placed(blocks: Blocks) -> Blocks:
            offset, rows, columns, down, across, (role, *_) = blocks
            flat = merge_axes([refs[role].view])[0]
            if (start := flat.offset, step := flat.strides[0] if flat.size > 1 else 1) != (0, 1):
                offset, down, across = start + offset * step, down * step, across * step
            return Blocks(offset, rows, columns, down, across, refs[role])

        left, right, dest, counts, _ = desc._tables.products
        return Products(placed(left), placed(right), placed(dest), counts)


@dataclass(frozen=True, eq=False)
class Listed(Form):
    """Matrices of their own, by their offsets from one matrix of each list. Without `out` the result is one run."""

    a: Blocks
    b: Blocks
    out: Blocks | None
    overlaps: bool
    name = "lists of matrices"

    def result_shape(self, a: View, b: View, out: View | None, options: MatmulOptions) -> Shape:
        return out.shape if out else (int(self.a.rows @ self.b.columns),)

    def fields(self) -> dict[str, Column]:
        return {"m": self.a.rows, "n": self.b.columns, "k": self.a.columns}

    def products(self, a: Ref, b: Ref, out: Ref, options: MatmulOptions) -> Products:
        left = self.a._replace(buffer=_conjugated(a, options.conjugate_transpose_a))
        right = self.b._replace(buffer=_conjugated(b, options.conjugate_transpose_b))
        dest = self.out._replace(buffer=out) if self.out else Blocks.packed(left.rows, right.columns, out)
        return Products.of(left, right, dest)


@dataclass(frozen=True, eq=False)
class RowGroups(Form):
    """A's rows in consecutive groups, each with its own matrix of B."""

    sizes: Column
    name = "rows in groups"

    def result_shape(self, a: View, b: View, out: View | None, options: MatmulOptions) -> Shape:
        if transposes(options, "a"):
            raise UnsupportedError("the groups are rows of a as it is passed; pass a.T in place of transposing it")
        k, n = b.shape[:0:-1] if transposes(options, "b") else b.shape[1:]
        if a.shape[1] != k:
            raise ArgumentError(f"k is {a.shape[1]} in a but {k} in b; check transposes")
        for group in np.flatnonzero((self.sizes < 0) | (self.sizes > a.shape[0]))[:1]:
            raise ArgumentError(f"product {group}: its size is {self.sizes[group]}, but a has {a.shape[0]} rows")
        if (ends := bounds(self.sizes))[-1] != a.shape[0]:
            last = min(int(np.searchsorted(ends, a.shape[0], "right")), len(self.sizes))
            where = f"; product {last - 1} ends at row {ends[last]}" if last else ""
            raise ArgumentError(f"sizes sum to {ends[-1]}, but a has {a.shape[0]} rows{where}")
        return a.shape[0], n

    def fields(self) -> dict[str, Column]:
        return {"its size": self.sizes}

    def products(self, a: Ref, b: Ref, out: Ref, options: MatmulOptions) -> Products:
        """B need have no more than the groups that this rank multiplies itself."""
        firsts, b = bounds(self.sizes)[:-1], _conjugated(b, options.conjugate_transpose_b)
        weights = Blocks.batch(b.seen_as(b.view._replace(shape=(len(self.sizes), *b.view.shape[1:]))))
        weights = weights.transposed if transposes(options, "b") else weights
        return Products.of(Blocks.stacked(a, firsts, self.sizes), weights, Blocks.stacked(out, firsts, self.sizes))
