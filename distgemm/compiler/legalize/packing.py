"""The ways to pass a product through packed arrays, of which the legalizer takes the cheapest that works."""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto
from itertools import product as combinations
from math import prod
from typing import NamedTuple

from distgemm.backends.rules import Figure, Packing, Rules
from distgemm.backends.workload import LONG_K, THIN_SIDE
from distgemm.cluster.machine import Machine
from distgemm.compiler.legalize.folding import simplify
from distgemm.ir.buffers import PACKED
from distgemm.ir.operations import ApplyEpilog, Copy, Multiply, Operation, aligned
from distgemm.layout.indices import Shape
from distgemm.layout.view import Order, View
from distgemm.problem.elements import ElementType
from distgemm.problem.refs import PLAIN, Ref
from distgemm.quantities import round_up

_COPY_SLOWDOWN = {"cuda": 1.2, "cpu": 3}  # of a copy that permutes axes, over one that does not
_LEAST_FOLDING_GAIN = 1.5  # the kernels' costs are good to about this factor


class OutputRoute(Enum):
    """Where the kernel writes, and what follows."""

    DEST = auto()
    DEST_THEN_EPILOG = auto()
    SCRATCH_THEN_COPY = auto()
    SCRATCH_THEN_EPILOG = auto()

    @property
    def uses_scratch(self) -> bool:
        return self in (OutputRoute.SCRATCH_THEN_COPY, OutputRoute.SCRATCH_THEN_EPILOG)


class PackingPlan(NamedTuple):
    packs_a: bool
    packs_b: bool
    route: OutputRoute
    order: Order | None = None  # of the scratch that the device writes, if not the destination's
    conjugates_all: bool = False  # conj(conj(A) · conj(B)) moves a conjugation to where it is cheaper


class Rewrite(NamedTuple):
    operations: list[Operation]
    core: Multiply
    scratch: list[Ref]
    end: int  # bytes of the packing buffer in use


def folding_order(product: Multiply) -> Order | None:
    """An order for the destination in which thin products with a shared operand would fold into one."""
    if len(shape := product.dest.view.shape) != 3 or shape[0] == 1:
        return None
    _, m, n, k = product.extents
    for shared, other, side, thin, wide in ((product.b, product.a, 1, m, n), (product.a, product.b, 2, n, m)):
        if not shared.view.strides[0] and thin < THIN_SIDE and k >= LONG_K and wide > 1:
            slow, fast = other.view.permute((0, side)).order
            pair = [(0, side)[slow], (0, side)[fast]]
            if thin == 1 or other.view.strides[pair[0]] == other.view.strides[pair[1]] * other.view.shape[pair[1]]:
                return (*pair, 2) if side == 1 else (1, *pair)
    return None


def packing_plans(product: Multiply) -> Iterator[PackingPlan]:
    if order := folding_order(product):
        yield PackingPlan(False, False, OutputRoute.SCRATCH_THEN_EPILOG, order)
    for packs_a, packs_b, route in combinations((False, True), (False, True), OutputRoute):
        yield PackingPlan(packs_a, packs_b, route)
        if route is OutputRoute.SCRATCH_THEN_EPILOG and (product.a.conjugated or product.b.conjugated):
            yield PackingPlan(packs_a, packs_b, route, conjugates_all=True)


def packed_array(type_: ElementType, shape: Shape, order: Order, start: int, line: int = 1) -> tuple[Ref, int]:
    """A packed array whose rows begin at multiples of `line`, and the first free byte after it."""
    stored = list(shape)
    stored[order[-1]] = round_up(stored[order[-1]], line)
    view = View.dense(tuple(stored), order, start // type_.size)._replace(shape=shape)
    return Ref(PACKED.name, type_, view, is_packed=True), aligned(start + prod(stored) * type_.size)


def packing_seconds(nbytes: Figure, machine: Machine) -> Figure:
    """The modelled time of the copy that fills a packed array."""
    return machine.operation_latency + 2 * _COPY_SLOWDOWN[machine.backend] * nbytes / machine.memory_bandwidth


def matrix_order(view: View, fastest: int | None = None) -> Order:
    ndim = len(view.shape)
    if fastest is None:
        fastest = [axis for axis in view.order if axis >= ndim - 2][-1] - ndim
    return (*range(ndim - 2), *((ndim - 2, ndim - 1) if fastest == -1 else (ndim - 1, ndim - 2)))


def apply_packing(plan: PackingPlan, product: Multiply, packing: Packing, start: int) -> Rewrite | None:
    dest, epilog, route = product.dest, product.epilog, plan.route
    uses_scratch = route.uses_scratch
    if route is OutputRoute.SCRATCH_THEN_COPY and (product.accumulate or epilog.refs):
        return None
    if route is OutputRoute.DEST_THEN_EPILOG:
        is_c = epilog.c is not None and epilog.c.buffer == dest.buffer
        if product.accumulate or epilog == PLAIN or is_c or dest.type is not packing.sums:
            return None

    # An axis can be padded if every array that has it is packed.
    *batch, m, n, k = product.extents
    line = packing.line if packing.pads_extents else 1
    free = (plan.packs_a and uses_scratch, plan.packs_b and uses_scratch, plan.packs_a and plan.packs_b)
    m, n, k = (round_up(extent, line) if is_free else extent for extent, is_free in zip((m, n, k), free))

    operations: list[Operation] = []
    scratch: list[Ref] = []
    factors = []
    for is_packed, ref, type_, shape, k_axis in (
        (plan.packs_a, product.a, packing.a, (m, k), -1),
        (plan.packs_b, product.b, packing.b, (k, n), -2),
    ):
        ref = ref._replace(conjugated=ref.conjugated != (plan.conjugates_all and ref.type.is_complex))
        if is_packed:
            source = ref.view._replace(shape=ref.view.distinct().shape[:-2] + ref.view.shape[-2:])
            order = matrix_order(source, k_axis if packing.k_fastest else None)
            packed, start = packed_array(type_, source.shape[:-2] + shape, order, start, packing.line)
            scratch.append(packed)
            operations += _fill(ref.seen_as(source), packed, packing)
            repeats = packed.view.broadcast((*batch, *shape)).strides[:-2]
            ref = packed.seen_as(View(packed.view.offset, (*batch, *shape), repeats + packed.view.strides[-2:]))
        factors.append(ref)

    core, after = replace(product, a=factors[0], b=factors[1]), list[Operation]()
    if route is OutputRoute.DEST_THEN_EPILOG:
        core, after = replace(core, epilog=PLAIN), [ApplyEpilog(dest, dest, epilog)]
    elif uses_scratch:
        copies = route is OutputRoute.SCRATCH_THEN_COPY
        order, line = (plan.order, 1) if plan.order else (matrix_order(dest.view), packing.line)
        written, start = packed_array(dest.type if copies else packing.sums, (*batch, m, n), order, start, line)
        scratch.append(written)
        core = Multiply(core.a, core.b, written, epilog if copies else PLAIN)
        useful = written._replace(view=written.view._replace(shape=dest.view.shape), conjugated=plan.conjugates_all)
        after = [ApplyEpilog(useful, dest, PLAIN if copies else epilog, product.accumulate)]
    core = simplify(core)
    return Rewrite([*operations, core, *after], core, scratch, start)


def packed_to_fold(product: Multiply, rules: Rules, packing: Packing, start: int) -> Rewrite | None:
    """A batch as one product, by packing the factor that it does not share. None unless that works and pays."""
    a, b = product.a, product.b
    plan = PackingPlan(bool(a.view.strides[0]), bool(b.view.strides[0]), OutputRoute.DEST)
    if plan.packs_a == plan.packs_b or len(a.view.shape) > 3 or (a.type, b.type) != (packing.a, packing.b):
        return None
    rewrite = apply_packing(plan, product, packing._replace(k_fastest=True), start)
    if rewrite is None or rewrite.core.dest.view.shape[0] > 1:
        return None
    copying = packing_seconds(rewrite.end - start, rules.nominal)
    pays = folding_pays(copying, rules.product_seconds(rewrite.core), rules.product_seconds(product))
    return rewrite if pays else None


def folding_pays(copying: Figure, folded: Figure, as_batch: Figure) -> Figure:
    """Whether a copy and one GEMM beat the batch, from their times with their launches."""
    return copying + _LEAST_FOLDING_GAIN * folded <= as_batch


def _fill(source: Ref, packed: Ref, packing: Packing) -> list[Operation]:
    """Copies `source` into the corner of `packed`, and clears the rest."""
    shape, full = source.view.shape, packed.view.shape
    corner = packed.seen_as(packed.view._replace(shape=shape))
    operations: list[Operation] = [Copy(source, corner, rounding=packing.rounding)]
    for axis in range(len(shape))[-2:]:
        if full[axis] > shape[axis]:
            starts = [shape[axis] if each == axis else 0 for each in range(len(shape))]
            strip = packed.view.window(starts, tuple(n - skipped for n, skipped in zip(full, starts)))
            operations.append(ApplyEpilog(None, packed.seen_as(strip)))
    return operations
