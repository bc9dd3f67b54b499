"""From every rank's call to the problem. All ranks read the same calls, so all get the same problem or error."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from math import prod

import numpy as np

from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.layout.distribution import Holding
from distgemm.layout.indices import Shape
from distgemm.layout.layouts import AXIS_NAMES, Box, Cheapest, Layout, Partial, Replicated, Sharded
from distgemm.problem import elements as el
from distgemm.problem.axes import Axes, axis_names, matmul_axes
from distgemm.problem.block_scales import block_shapes, scaled_types, tied_to
from distgemm.problem.call import Call, ScalarKinds, Split
from distgemm.problem.elements import ElementType, element_type
from distgemm.problem.operands import (
    Operand,
    about,
    axis_count,
    completed,
    local_refs,
    numbered,
    read_distribution,
    simplest_holding,
    unanimous,
)
from distgemm.problem.options import Epilog, MatmulOptions, transposes
from distgemm.problem.precision import Precision, addend_type, resolve_precision
from distgemm.problem.problem import Problem
from distgemm.problem.refs import EpilogTerms
from distgemm.problem.result import PinnedResult, completed_by_out, inherited_shards, place_result, without_axes


def build_problem(calls: Sequence[Call], has_device: bool, pinned: PinnedResult | None = None) -> Problem:
    """`has_device` says whether the engine computes outside host memory."""
    if any(call.settings.contraction for call in calls):
        from distgemm.problem.contraction import ContractionReader

        return ContractionReader(calls, has_device, pinned).problem()
    return ProductReader(calls, has_device, pinned).problem()


class ProductReader:
    """Reads a product of matrices. A contraction's reader differs in how it ties arrays to the product's axes."""

    def __init__(self, calls: Sequence[Call], has_device: bool, pinned: PinnedResult | None) -> None:
        self.calls, self.has_device, self.pinned = calls, has_device, pinned
        self.options = common_options(calls)
        unanimous([call.settings.split for call in calls], "split")
        unanimous([call.stated_sizes for call in calls], "the descriptor's m, n, k and batch_count")
        self.scalars = _common_scalars(calls)
        self.block_scaled: set[str] = set()  # the roles of the scales that go with a factor
        self._count_axes()

    def _count_axes(self) -> None:
        self.ndims = {role: self._matrix_axes(role) for role in "ab"}
        self.inner_ndim = inner = max(*self.ndims.values(), 3)
        # As in numpy.matmul, the result lacks m if A is a vector, and n if B is. Two vectors give one element.
        lacking = [axis for axis, role in ((inner - 2, "a"), (inner - 1, "b")) if self.ndims[role] == 1]
        self.is_scalar, self.missing = len(lacking) == 2, lacking[0] if lacking else None
        self.result_axes = [axis for axis in range(inner - max(*self.ndims.values(), 2), inner) if axis != self.missing]
        self.ndim = len(self.result_axes)  # of the result as returned
        names = axis_names("m", "n", inner, False, False)
        if max(self.ndims.values()) > 2:
            names = {"batch": self.result_axes[0], **names}
        self.names = {name: self.result_axes.index(axis) for name, axis in names.items() if axis in self.result_axes}

    def _matrix_axes(self, role: str) -> int:
        with about(role):
            ndim = axis_count([call.spec(role) for call in self.calls])
            if ndim is None:
                raise ArgumentError("every rank passed None; pass an array")
            return ndim

    def _is_passed(self, role: str) -> bool:
        return any(call.spec(role) for call in self.calls)

    def _stored_type(self, role: str, declared: object = None) -> ElementType:
        names = [(spec := call.spec(role)) and spec.dtype for call in self.calls]
        if declared is not None and element_type(declared) in el.FP8:
            names = [element_type(declared).name if name == "uint8" else name for name in names]
        return element_type(unanimous(names, "the type"), "its type")

    def _layouts(self, role: str, ndim: int, names: Mapping[str, int]) -> list[Layout]:
        layouts = [call.settings.layout(role) for call in self.calls]
        if self.pinned and all(isinstance(layout, Cheapest) for layout in layouts):
            layouts = list(self.pinned.layouts)
        return numbered(layouts, ndim, names)

    def _input(self, role: str, ndim: int, names: Mapping[str, int], declared: object = None) -> Operand:
        """The operand in the shape in which it was passed, with the type to which it is rounded."""
        specs = [call.spec(role) for call in self.calls]
        distribution = simplest_holding(read_distribution(self._layouts(role, ndim, names), specs))
        stored = self._stored_type(role, declared)
        type_ = stored if declared is None else element_type(declared)
        if stored.is_complex and not type_.is_complex:
            raise ArgumentError(f"type_{role}={type_} would drop the imaginary parts; pass {role}.real")
        snapshots = frozenset(rank for rank, call in enumerate(self.calls) if role in call.overlapping)
        refs = local_refs(role, specs, stored, self.has_device)
        return Operand(role, distribution, refs, stored, type_, snapshots=snapshots)

    def _factor(self, role: str, rows: str, columns: str) -> Operand:
        conjugate = getattr(self.options, f"conjugate_transpose_{role}")
        transposed = transposes(self.options, role)
        ndim = self.ndims[role]
        names = axis_names(rows, columns, ndim, transposed, ndim == max(self.ndims.values()) > 2)
        if ndim == 1:
            names, transposed = {"k": 0}, role == "b"
        with about(role):
            operand = self._input(role, ndim, names, getattr(self.options, f"type_{role}"))
        conjugate = conjugate and operand.stored.is_complex
        return replace(operand.reshaped(self.inner_ndim, transposed), conjugate=conjugate)

    def _extents(self, a: Operand, b: Operand) -> Shape:
        (*a_batch, m, k), (*b_batch, b_rows, n) = a.distribution.shape, b.distribution.shape
        b_shape = b.distribution.shape[-self.ndims["b"] :] if self.ndims["b"] > 1 else (b_rows,)
        shapes = f"op(a) is {a.distribution.shape[-self.ndims['a'] :]} and op(b) is {b_shape} over all ranks"
        if k != b_rows:
            raise ArgumentError(f"{shapes}: k is {k} in a but {b_rows} in b; check transposes and layouts")
        if any(x != y and 1 not in (x, y) for x, y in zip(a_batch, b_batch)):
            raise ArgumentError(f"{shapes}: their batch axes must be equal or 1")
        return (*(y if x == 1 else x for x, y in zip(a_batch, b_batch)), m, n, k)

    def _factors(self) -> tuple[Axes, Shape, Operand, Operand]:
        """The product's axes and their extents, and A and B tied to them."""
        a, b = self._factor("a", "m", "k"), self._factor("b", "k", "n")
        extents = self._extents(a, b)
        axes = matmul_axes(self.inner_ndim - 2)
        if self.options.fill != "full" and (self.missing is not None or extents[axes.m] != extents[axes.n]):
            shape = () if self.is_scalar else tuple(extents[axis] for axis in self.result_axes)
            raise ArgumentError(f"fill is '{self.options.fill}', but the result of shape {shape} is no square matrix")
        batch = range(len(axes))[axes.outer]
        a = a.without_repeats().along([*batch, axes.m, axes.k], extents)
        b = b.without_repeats().along([*batch, axes.k, axes.n], extents)
        return axes, extents, self._with_block_scale(a, extents[axes.m]), self._with_block_scale(b, extents[axes.n])

    def _with_block_scale(self, factor: Operand, lines: int) -> Operand:
        """A scale that is constant along k stays with the epilog, whichever way its shape can be read."""
        role = f"{factor.name}_scale"
        if not self._is_passed(role):
            return factor
        with about(role):
            scale = self._input(role, axis_count([call.spec(role) for call in self.calls]) or 0, {})
            own, k = scale.distribution.shape, factor.distribution.shape[-1 if factor.name == "a" else -2]
            if own in _vector_shapes(role, lines):
                return factor
            if own not in (shapes := block_shapes(role, lines, k)):
                name, blocks = "m" if factor.name == "a" else "n", " or ".join(map(str, shapes))
                raise ArgumentError(
                    f"it has shape {own}, but needs one value, or {name} = {lines} values, or for blocks of 128 the "
                    f"shape {blocks}, whole on every rank"
                )
            self.block_scaled.add(role)
            return replace(factor, scales=(tied_to(scale, factor, shapes[own]),))

    def _as_result(self, operand: Operand, extents: Shape) -> Operand:
        """An array of the result's shape, tied to the product's axes."""
        return operand.reshaped(self.inner_ndim, missing=self.missing).along(range(self.inner_ndim), extents)

    def problem(self) -> Problem:
        axes, extents, a, b = self._factors()
        shape, pinned, k = tuple(extents[axis] for axis in self.result_axes), self.pinned, prod(extents[axes.summed])
        with about("out"):
            layouts = self._layouts("out", 0, {}) if self.is_scalar else self._layouts("out", self.ndim, self.names)
            out_type = self._stored_type("out", self.options.type_d) if self._is_passed("out") else None
        if pinned and out_type is None:
            out_type = pinned.type
        epilog = self._epilog(isinstance(layouts[0], Partial))
        precision = self._precision(a, b, k, out_type, isinstance(layouts[0], Partial), epilog)

        passed, unread = self._extras(shape, extents, precision), self._unread_roles(extents)
        extras = {role: operand for role, operand in passed.items() if role not in unread}
        with about("out"):
            layouts = self._result_layouts(layouts, a, b)
            if pinned and not self._is_passed("out"):
                layouts = list(pinned.layouts)
            result = place_result(self.calls, layouts, shape, precision.d, self.has_device)
        if self.is_scalar:
            result = without_axes(result)
        d = self._as_result(result.operand, extents)

        if self.options.reproducible:
            _refuse_addends([a, b, d, *extras.values()], self.calls[0])
        c_is_out = frozenset(rank for rank, call in enumerate(self.calls) if call.c_is_out)
        if "c" in extras and not _updates_in_place(extras["c"], d):
            extras["c"] = replace(extras["c"], snapshots=extras["c"].snapshots | c_is_out)
            c_is_out = frozenset()
        elif "c" in extras:
            # Under one name, it is plain to see which operations read and write the same memory.
            refs = tuple((d if rank in c_is_out else extras["c"]).refs[rank] for rank in range(len(self.calls)))
            extras["c"] = replace(extras["c"], refs=refs)
        if self.scalars.alpha_is_zero or not k:
            extents = (*extents[axes.outputs], *(0 for _ in extents[axes.summed]))
        return Problem(
            axes,
            extents,
            travelling(a, a.type if a.block_scale else precision.a),
            travelling(b, b.type if b.block_scale else precision.b),
            replace(result, operand=d),
            extras,
            epilog,
            precision,
            self.options,
            _forced_grid(self.calls[0].settings.split, len(self.calls)),
            c_is_out if "c" in extras else frozenset(),
            tuple(operand for role, operand in passed.items() if role in unread),
            shared_factors=frozenset(rank for rank, call in enumerate(self.calls) if call.shares_factors),
        )

    def _precision(
        self, a: Operand, b: Operand, k: int, out: ElementType | None, partial_result: bool, epilog: EpilogTerms
    ) -> Precision:
        has_scales = self.scalars.has_scales or any(self._is_passed(f"{role}_scale") for role in "abd")
        needs_fractions, may_wrap = has_scales or epilog.activation == "gelu", False
        if a.type.is_integer and b.type.is_integer:
            addends = [spec.dtype for call in self.calls for role in ("c", "bias") if (spec := call.spec(role))]
            needs_fractions |= any("int" not in str(name) for name in (*addends, self.options.type_c or "int"))
            # The addends of a Partial operand may add up to more than its type holds.
            counts = (len(self.calls) if each.distribution.holding is Holding.ADDENDS else 1 for each in (a, b))
            may_wrap = k * prod(counts) * (a.type.largest + 1) * (b.type.largest + 1) >= 2**31
        has_terms = not self.scalars.alpha_is_zero and 0 not in (*a.distribution.shape, *b.distribution.shape)
        types = a.type, b.type, out
        if self.block_scaled:
            types, may_wrap = scaled_types(a, b, out, self.options, partial_result), False
        return resolve_precision(
            *types,
            self.options,
            k=k * has_terms,
            partial_result=partial_result,
            needs_fractions=needs_fractions,
            may_wrap=may_wrap,
        )

    def _epilog(self, partial_result: bool) -> EpilogTerms:
        epilog = Epilog(self.options.epilog).value
        activation = next((name for name in ("relu", "gelu") if name in epilog), None)
        if "bias" in epilog and not self._is_passed("bias"):
            raise ArgumentError(f"epilog is {epilog!r}, but no bias was passed; pass one of length n")
        if activation and partial_result:
            raise UnsupportedError(
                f"{activation} needs the whole sum, so it cannot give a Partial result; use another out_layout"
            )
        return EpilogTerms(not self.scalars.alpha_is_one, not self.scalars.gain_is_one, activation)

    def _extras(self, shape: Shape, extents: Shape, precision: Precision) -> dict[str, Operand]:
        if self.scalars.beta_is_zero is False and not self._is_passed("c"):
            raise ArgumentError("beta is not 0, but no rank passed c; pass c, which may be `out` itself")
        if precision.d.is_complex and Epilog(self.options.epilog) not in (Epilog.DEFAULT, Epilog.BIAS):
            raise UnsupportedError(
                f"epilog '{self.options.epilog}' has no meaning for {precision.d}; use 'default' or 'bias'"
            )
        extras = {}
        for role in ("c", "bias", "a_scale", "b_scale", "d_scale"):
            if self._is_passed(role) and role not in self.block_scaled:
                with about(role):
                    operand = self._addend(shape) if role == "c" else self._vector(role, extents[:-1], precision)
                    if operand.stored.is_complex and not precision.d.is_complex:
                        raise ArgumentError(
                            f"it is {operand.stored}, but the result is {precision.d}; set type_d to "
                            f"{precision.d.complex}"
                        )
                extras[role] = operand.along(range(self.inner_ndim), extents)
        return extras

    def _unread_roles(self, extents: Shape) -> list[str]:
        unread = ["c"] * bool(self.scalars.beta_is_zero)
        if self.scalars.alpha_is_zero or not extents[-1]:
            unread += "a_scale", "b_scale"
        return unread

    def _addend(self, shape: Shape) -> Operand:
        ndim = axis_count([call.spec("c") for call in self.calls]) or 0
        names = self.names if ndim == self.ndim else axis_names("m", "n", ndim, False, False) if ndim > 1 else {}
        c = self._input("c", ndim, names, self.options.type_c)
        own = c.distribution.shape
        broadcasts = ndim <= self.ndim and all(x in (1, y) for x, y in zip(own[::-1], shape[::-1]))
        if own != shape and not (broadcasts and c.distribution.holding is Holding.REPLICAS):
            raise ArgumentError(
                f"it is {own} over all ranks, but the result is {shape}; only a Replicated c broadcasts"
            )
        c = travelling(c.reshaped(self.inner_ndim, missing=self.missing), c.type)
        return c.without_repeats() if c.distribution.holding is Holding.REPLICAS else c

    def _vector(self, role: str, shape: Shape, precision: Precision) -> Operand:
        """The bias or a scale, as a matrix that broadcasts over the result."""
        operand = self._input(role, axis_count([call.spec(role) for call in self.calls]) or 0, {})
        own, (m, n) = operand.distribution.shape, shape[-2:]
        if own not in _vector_shapes(role, m if role == "a_scale" else n):
            due = f"length n = {n}" if role == "bias" else "one value"
            raise ArgumentError(f"it has shape {own}, but needs {due}, whole on every rank")
        if role != "bias" and not operand.stored.is_complex:
            operand = replace(operand, type=precision.finish.real)
        return operand.reshaped(self.inner_ndim, transpose=role == "a_scale" and len(own) == 1)

    def _result_layouts(self, layouts: list[Layout], a: Operand, b: Operand) -> list[Layout]:
        """The layouts with what they leave open taken from `out`, from c, or from an input."""
        layout = layouts[0]
        if isinstance(layout, Cheapest):
            shards = inherited_shards([a, b], [] if self.is_scalar else self.result_axes)
            return [next(shards, Replicated())] * len(layouts)  # the planner may find a cheaper one
        if isinstance(layout, Sharded) and layout.sizes is not None:
            return layouts
        if self._is_passed("out"):
            return completed_by_out(self.calls, layouts, self.ndim)
        c_specs = [call.spec("c") for call in self.calls]
        if axis_count(c_specs) == self.ndim:
            c_layouts = self._layouts("c", self.ndim, self.names)
            both = (layout, c_layouts[0])
            same_axis = all(isinstance(each, Sharded) and each.axis == getattr(layout, "axis", 0) for each in both)
            if same_axis or all(isinstance(each, Box) for each in both):
                return completed(layouts, c_specs)
        if isinstance(layout, Sharded):
            axis = self.result_axes[int(layout.axis)]
            for operand in (a, b):
                if axis in operand.axes and isinstance(self.calls[0].settings.layout(operand.name), Sharded):
                    sizes = operand.distribution.lengths[operand.axes.index(axis)]
                    if np.sum(sizes) == operand.distribution.shape[operand.axes.index(axis)]:
                        return [replace(layout, sizes=sizes.tolist())] * len(layouts)
        return layouts


def _vector_shapes(role: str, length: int) -> list[Shape]:
    line: list[Shape] = [(length,), (length, 1) if role == "a_scale" else (1, length)]
    return line * (role != "d_scale") + [(1,), (1, 1)] * (role != "bias")


def common_options(calls: Sequence[Call]) -> MatmulOptions:
    everyone = [call.settings.options for call in calls]
    if len(set(everyone)) > 1:
        for field in fields(MatmulOptions):
            unanimous([str(getattr(options, field.name)) for options in everyone], f"options.{field.name}")
    return everyone[0]


def _common_scalars(calls: Sequence[Call]) -> ScalarKinds:
    """The values themselves are compared on every call, before any plan is built."""
    stated = [call.scalars for call in calls if call.scalars.beta_is_zero is not None]
    return (stated or [calls[0].scalars])[0]._replace(has_scales=any(call.scalars.has_scales for call in calls))


def _refuse_addends(operands: list[Operand], call: Call) -> None:
    """Also on one rank, so that a program does not begin to fail when it is scaled up."""
    for role in (operand.name for operand in operands):
        if isinstance(call.settings.layout(role), Partial):
            raise UnsupportedError(
                f"{role} is Partial, and the sum of its addends depends on the rank count, which reproducible=True "
                f"rules out; use another {role}_layout, or compute_type='emulated'"
            )


def travelling(operand: Operand, rounded_to: ElementType) -> Operand:
    """The operand with the narrowest type that keeps its values, and no rounding of a sum unasked."""
    if not rounded_to.holds(operand.stored):
        return replace(operand, type=rounded_to)
    is_sum = operand.distribution.holding is Holding.ADDENDS
    return replace(operand, type=addend_type(operand.stored) if is_sum else operand.stored)


def _updates_in_place(c: Operand, d: Operand) -> bool:
    """Whether each element of C is read before the element of D in its place is written.

    That holds if they are the same element of the same distribution, because the one depends on the other.
    """
    left, right = c.distribution, d.distribution
    if left.shape != right.shape or left.holding is not right.holding:
        return False
    return bool(((left & right).sizes == np.maximum(left.sizes, right.sizes)).all())


def _forced_grid(split: Split, ranks: int) -> tuple[int, ...] | None:
    if isinstance(split, str):
        return None if split in ("auto", "tune") else tuple(ranks if name == split else 1 for name in AXIS_NAMES)
    if prod(split) > ranks:
        grid = dict(zip(AXIS_NAMES, split))
        raise ArgumentError(f"split {grid} needs {prod(split)} ranks, but there are {ranks}; use a smaller grid")
    return split
