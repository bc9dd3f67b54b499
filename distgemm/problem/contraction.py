"""From every rank's call of a contraction to the problem: its indices become the labelled axes of a product."""

from collections.abc import Sequence
from dataclasses import replace

from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.layout.distribution import Distribution
from distgemm.layout.indices import IndexSet, Shape
from distgemm.layout.view import View
from distgemm.problem.axes import Axes, Group
from distgemm.problem.call import Call
from distgemm.problem.operands import Operand, about, axis_count, unanimous
from distgemm.problem.options import MatmulOptions
from distgemm.problem.precision import Precision
from distgemm.problem.problem import Problem
from distgemm.problem.product import ProductReader, travelling
from distgemm.problem.result import PinnedResult
from distgemm.problem.subscripts import index_extents

_TRANSPOSES = "transpose_a", "transpose_b", "conjugate_transpose_a", "conjugate_transpose_b"


def check_options(options: MatmulOptions) -> None:
    """Refuses the options that speak of a matrix's rows and columns."""
    for name in _TRANSPOSES:
        if getattr(options, name):
            raise UnsupportedError(
                f"a contraction does not take {name}; order the subscripts instead, and conjugate the operand itself"
            )
    if "bias" in options.epilog:
        raise UnsupportedError(
            f"a contraction has no bias for epilog '{options.epilog}'; put it in `out`, and set beta"
        )
    if options.fill != "full":
        raise UnsupportedError("a contraction computes its whole result; use matmul for a triangle")


class ContractionReader(ProductReader):
    """An array without axes has one of extent 1 here, as in its spec."""

    def __init__(self, calls: Sequence[Call], has_device: bool, pinned: PinnedResult | None) -> None:
        everyone = [call.settings.contraction for call in calls]
        unanimous([repr(each.text) if each else "none" for each in everyone], "the subscripts")
        for role in "ab":
            unanimous([len(getattr(each, role) or "") for each in everyone], f"the number of axes of {role}")
        unanimous([each and f"{each.a},{each.b}->{each.out}" for each in everyone], "the order of the products")
        assert everyone[0] is not None
        self.contraction = everyone[0]
        super().__init__(calls, has_device, pinned)
        check_options(self.options)

    def _count_axes(self) -> None:
        self.ndim, self.is_scalar, self.names = max(len(self.contraction.out), 1), not self.contraction.out, {}

    def _factors(self) -> tuple[Axes, Shape, Operand, Operand]:
        terms, operands = (self.contraction.a, self.contraction.b or ""), []
        for role, term in zip("ab", terms):
            with about(role):
                ndim = axis_count([call.spec(role) for call in self.calls])
                if ndim != max(len(term), 1):
                    raise ArgumentError(f"it has {ndim} axes, but {self.contraction.text!r} names {len(term)}")
                operands.append(self._input(role, ndim, {}, getattr(self.options, f"type_{role}")))
        shapes = [each.distribution.shape[: len(term)] for each, term in zip(operands, terms)]
        by_index = index_extents(terms, shapes, self.contraction.text)

        def spanned(term: str, shape: Shape) -> set[str]:
            return {index for index, extent in zip(term, shape) if extent == by_index[index]}

        self.axes = axes = _labelled_axes(terms, self.contraction.out, *map(spanned, terms, shapes))
        self.extents = tuple(by_index.get(label, 1) for label in axes.labels)
        self.result_axes = [axes.labels.index(index) for index in self.contraction.out] or [axes.n]
        self.inner_ndim = axes.n + 1
        outer, summed = range(len(axes))[axes.outer], range(len(axes))[axes.summed]
        a = self._tied(operands[0], terms[0], [*outer, axes.m, *summed])
        b = self._tied(operands[1], terms[1], [*outer, *summed, axes.n])
        return axes, self.extents, a, b

    def _tied(self, operand: Operand, term: str, axes: Sequence[int]) -> Operand:
        """The operand with these of the product's axes, and with extent 1 along those that its term lacks."""
        for place in reversed(range(len(term))):
            if (first := term.index(term[place])) < place:
                operand = _diagonal(operand, first, place)
        own = list(dict.fromkeys(term))
        missing, added = iter(range(len(axes))), len(axes) - len(own)
        labels = (self.axes.labels[axis] for axis in axes)
        order = [added + own.index(label) if label in own else next(missing) for label in labels]
        return operand.permuted(order).along(axes, self.extents)

    def _as_result(self, operand: Operand, extents: Shape) -> Operand:
        return self._tied(operand, self.contraction.out, range(len(self.axes))[self.axes.outputs])

    def _extras(self, shape: Shape, extents: Shape, precision: Precision) -> dict[str, Operand]:
        if self.scalars.beta_is_zero is False and not self._is_passed("c"):
            raise ArgumentError("beta is not 0, but there is nothing for it to scale; pass `out`, or to a file job --c")
        return super()._extras(shape, extents, precision)

    def _addend(self, shape: Shape) -> Operand:
        c = self._input("c", axis_count([call.spec("c") for call in self.calls]) or 0, {}, self.options.type_c)
        if c.distribution.shape != shape:
            raise ArgumentError(f"what beta scales is {c.distribution.shape} over all ranks, but the result is {shape}")
        return self._as_result(travelling(c, c.type), self.extents)

    def problem(self) -> Problem:
        return replace(super().problem(), contraction=self.contraction)


def _labelled_axes(terms: tuple[str, str], out: str, in_a: set[str], in_b: set[str]) -> Axes:
    """`in_a` and `in_b` are the indices along which a factor is not broadcast.

    The order follows the subscripts alone, so that a template serves all extents. A group without an index gets an
    axis of extent 1 under its own name, which is in brackets, since "m" may be an index too.
    """
    m = next((index for index in reversed(out) if index not in terms[1]), "(m)")
    n = next((index for index in reversed(out) if index not in terms[0]), "(n)")
    groups = {
        index: Group.BATCH if (index in in_a) == (index in in_b) else Group.M if index in in_a else Group.N
        for index in out
        if index not in (m, n)
    }
    if Group.BATCH not in groups.values():
        groups = {"(batch)": Group.BATCH, **groups}
    summed = [index for index in "".join(terms) if index not in out] or ["(k)"]
    groups |= {m: Group.M, n: Group.N, **dict.fromkeys(summed, Group.K)}
    return Axes(list(groups), list(groups.values()))


def _diagonal(operand: Operand, kept: int, dropped: int) -> Operand:
    """The operand's elements with equal indices along two axes. Each rank holds those that lie in its piece."""
    old = operand.distribution
    axes = list(old.axes)
    axes[kept] = axes[kept].pair(axes[dropped], IndexSet.__and__)
    others = [axis for axis in range(len(axes)) if axis != dropped]
    distribution = Distribution(old.shape, axes, old.holding).permute(others)

    refs = list(operand.refs)
    for rank, ref in enumerate(refs):
        held, indices = old.region(rank), distribution.region(rank)[kept]
        if ref is None or not indices:
            refs[rank] = None
            continue
        if not (held[kept].holds_in_one_run(indices) and held[dropped].holds_in_one_run(indices)):
            raise UnsupportedError(f"{operand.name}: a rank's part of its diagonal is not evenly spaced; shard it")
        starts = [held[axis].position(indices.first) if axis in (kept, dropped) else 0 for axis in range(len(axes))]
        shape, strides = list(ref.view.shape), list(ref.view.strides)
        shape[kept], strides[kept] = indices.size, (strides[kept] + strides[dropped]) * (indices.size > 1)
        refs[rank] = ref.seen_as(View(ref.view.window(starts, ()).offset, tuple(shape), tuple(strides)).permute(others))
    return replace(operand, distribution=distribution, refs=tuple(refs))
