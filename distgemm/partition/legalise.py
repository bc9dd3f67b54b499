"""Fits a program's products to a device: whatever it does not take as it lies goes through packed tiles."""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto
from itertools import product as combinations
from math import prod
from typing import NamedTuple

from distgemm.errors import MemoryLimitError, UnsupportedError
from distgemm.model.elements import ElementType
from distgemm.model.indices import Shape
from distgemm.model.operations import PLAIN, Copy, Finish, Multiply, Operation, Ref, aligned
from distgemm.model.rules import Packing, Rules
from distgemm.model.view import Order, View
from distgemm.partition.folding import merge_batch, simplify
from distgemm.partition.program import Program, add_waits
from distgemm.partition.search import over_limit
from distgemm.partition.stepping import MOST_STEPS

_LARGEST_EXTENT = 2**30  # BLAS dimensions are 32-bit
_PART_GRANULE = 128
_THIN = 64  # matrices with fewer rows or columns leave most of a kernel's tile idle


class _Landing(Enum):
    """Where the device writes."""

    TARGET = auto()
    TARGET_THEN_FINISH = auto()
    SCRATCH_THEN_COPY = auto()
    SCRATCH_THEN_FINISH = auto()


class _Recipe(NamedTuple):
    packs_a: bool
    packs_b: bool
    landing: _Landing
    order: Order | None = None  # of the scratch that the device writes, if not the target's
    flips: bool = False  # conj(conj(A) · conj(B)) moves a conjugation to where it is cheaper


class _Rewrite(NamedTuple):
    operations: list[Operation]
    core: Multiply
    scratch: list[Ref]
    end: int  # bytes of the packing buffer in use


def legalise(program: Program, rules: Rules, limit: int) -> None:
    """Rewrites the program so that `rules` accept each product and its buffers stay within `limit`."""
    legaliser = _Legaliser(program, rules, limit)
    program.instructions = [
        instruction._replace(operation=operation)
        for instruction in program.instructions
        for operation in (
            legaliser.rewrite(instruction.operation, 0)
            if isinstance(instruction.operation, Multiply)
            else [instruction.operation]
        )
    ]
    add_waits(program)


class _Legaliser:
    """All packed tiles lie in one buffer, which only the compute queue uses."""

    def __init__(self, program: Program, rules: Rules, limit: int) -> None:
        self.program, self.rules, self.limit = program, rules, limit
        self.taken = program.workspace_bytes
        self.room = min(limit - self.taken, rules.staging_cap)
        self.splits = 0

    def rewrite(self, product: Multiply, start: int) -> list[Operation]:
        """`start` is the first free byte of the packing buffer."""
        if self.rules.keeps_batch(merged := merge_batch(product)):
            return [merged]
        product = simplify(product)
        packing = self.rules.packing(product.a.type, product.b.type)
        extents = product.extents
        if max(extents[-3:]) > _LARGEST_EXTENT:
            return self._halves(product, extents.index(max(extents[-3:]), len(extents) - 3), packing, start)
        if _folding_order(product) is None:
            if in_parts := self._in_parts(product, packing, start):
                return in_parts
            if self.rules.accepts(product):
                return [product]

        recipes = [
            (recipe, found) for recipe in _recipes(product) if (found := _apply(recipe, product, packing, start))
        ]
        recipes.sort(key=lambda each: (each[0].order is None, each[1].end, each[0].landing.value))
        for recipe, rewrite in recipes:
            if not self.rules.accepts(rewrite.core):
                continue
            if rewrite.end > self.room:
                return self._halves(product, self._axis_to_halve(recipe, product, rewrite.end), packing, start)
            for ref in rewrite.scratch:
                self.program.reserve(ref)
            return rewrite.operations
        raise UnsupportedError(
            f"this device has no kernel for {product.a.type} by {product.b.type} into {packing.sums}; "
            "widen the operands with type_a and type_b"
        )

    def _in_parts(self, product: Multiply, packing: Packing, start: int) -> list[Operation]:
        """The parts of k as one more batch axis, and their sum. Empty if that is not wanted or cannot be."""
        *batch, m, n, k = product.extents
        length = -(-k // (self.rules.k_parts(product) * _PART_GRANULE)) * _PART_GRANULE
        count, rest = divmod(k, length)
        if count + bool(rest) < 2 or packing.sums.size < 4:
            return []
        order = tuple(axis + 1 for axis in _matrix_order(product.target.view))
        parts, end = _scratch(packing.sums, (count + bool(rest), *batch, m, n), (0, *order), start, packing.line)
        stride, one = parts.view.strides[0], parts.view.permute(range(1, len(batch) + 3))

        def stacked(ref: Ref, view: View, step: int) -> Ref:
            return ref.seen_as(View(view.offset, (count, *view.shape), (step, *view.strides)))

        first, last = _window(product, len(batch) + 2, 0, length), _window(product, len(batch) + 2, k - rest, rest)
        a, b = (stacked(ref, ref.view, length * ref.view.strides[axis]) for ref, axis in ((first.a, -1), (first.b, -2)))
        products = [merge_batch(Multiply(a, b, stacked(parts, one, stride)))]
        if rest:
            products.append(Multiply(last.a, last.b, parts.seen_as(one._replace(offset=one.offset + count * stride))))
        if end > self.room or not all(map(self.rules.accepts, products)):
            return []
        self.program.reserve(parts)
        total = Finish(
            parts.seen_as(one), product.target, product.epilogue, product.accumulate, parts.view.shape[0], stride
        )
        return [*products, total]

    def _axis_to_halve(self, recipe: _Recipe, product: Multiply, need: int) -> int:
        """The longest axis of the largest packed array. Halving k adds passes, and the batch none."""
        ndim = len(product.extents)
        packed = [
            (prod(ref.view.distinct().shape) * ref.type.size, axes, ref)
            for is_packed, ref, axes in (
                (recipe.packs_a, product.a, (ndim - 3, ndim - 1)),
                (recipe.packs_b, product.b, (ndim - 1, ndim - 2)),
                (recipe.landing.name.startswith("SCRATCH"), product.target, (ndim - 3, ndim - 2)),
            )
            if is_packed
        ]
        weights = [1024.0] * (ndim - 3) + [1.0, 1.0, 0.25]
        self.splits += 1
        for _, matrix_axes, ref in sorted(packed, key=lambda each: -each[0]):
            batch_axes = [axis for axis in range(ndim - 3) if ref.view.strides[axis]]
            axes = [axis for axis in (*batch_axes, *matrix_axes) if product.extents[axis] > 1]
            if axes and self.splits <= MOST_STEPS:
                return max(axes, key=lambda axis: product.extents[axis] * weights[axis])
        raise MemoryLimitError(over_limit(self.taken + need, self.limit))

    def _halves(self, product: Multiply, axis: int, packing: Packing, start: int) -> list[Operation]:
        ndim, target = len(product.extents), product.target
        if (
            axis == ndim - 1
            and not product.accumulate
            and (product.epilogue != PLAIN or target.type is not packing.sums)
        ):
            # The halves of k must add up unrounded, and the epilogue follows once.
            sums, end = _scratch(packing.sums, target.view.shape, target.view.order, start)
            if 3 * (end - start) > self.room - start and target.view.size > 1:
                return self._halves(product, max(range(ndim - 1), key=product.extents.__getitem__), packing, start)
            if end > self.room:
                raise MemoryLimitError(over_limit(self.taken + end, self.limit))
            whole_sums = Multiply(product.a, product.b, self.program.reserve(sums))
            return [*self.rewrite(whole_sums, end), Finish(sums, target, product.epilogue)]

        extent = product.extents[axis]
        granule = next(size for size in (256, 16, 1) if extent >= 2 * size or size == 1)
        cut = extent // 2 // granule * granule
        first, second = _window(product, axis, 0, cut), _window(product, axis, cut, extent - cut)
        if axis == ndim - 1:
            second = replace(second, accumulate=True)
        return self.rewrite(first, start) + self.rewrite(second, start)


def _window(product: Multiply, axis: int, start: int, length: int) -> Multiply:
    *batch, m, n, k = range(len(product.extents))

    def cut(view: View, axes: list[int]) -> View:
        starts = [start if each == axis else 0 for each in axes]
        return view.window(starts, tuple(length if each == axis else old for each, old in zip(axes, view.shape)))

    results = [cut(ref.view, [*batch, m, n]) for ref in product.results]
    return product.with_views(cut(product.a.view, [*batch, m, k]), cut(product.b.view, [*batch, k, n]), results)


def _folding_order(product: Multiply) -> Order | None:
    """An order for the target in which thin products with a shared operand would fold into one."""
    if len(product.extents) != 4:
        return None
    batch, m, n, k = product.extents
    for shared, other, side, thin, wide in ((product.b, product.a, 1, m, n), (product.a, product.b, 2, n, m)):
        if batch > 1 and not shared.view.strides[0] and thin < _THIN and k >= 4 * _THIN and wide > 1:
            slow, fast = other.view.permute((0, side)).order
            pair = [(0, side)[slow], (0, side)[fast]]
            if thin == 1 or other.view.strides[pair[0]] == other.view.strides[pair[1]] * other.view.shape[pair[1]]:
                return (*pair, 2) if side == 1 else (1, *pair)
    return None


def _recipes(product: Multiply) -> Iterator[_Recipe]:
    if order := _folding_order(product):
        yield _Recipe(False, False, _Landing.SCRATCH_THEN_FINISH, order)
    for packs_a, packs_b, landing in combinations((False, True), (False, True), _Landing):
        yield _Recipe(packs_a, packs_b, landing)
        if landing is _Landing.SCRATCH_THEN_FINISH and (product.a.conjugated or product.b.conjugated):
            yield _Recipe(packs_a, packs_b, landing, flips=True)


def _scratch(type_: ElementType, shape: Shape, order: Order, start: int, line: int = 1) -> tuple[Ref, int]:
    """A packed array whose rows begin at multiples of `line`, and the first free byte after it."""
    stored = list(shape)
    stored[order[-1]] = -(-stored[order[-1]] // line) * line
    view = View.dense(tuple(stored), order, start // type_.size)._replace(shape=shape)
    return Ref("packed", type_, view), aligned(start + prod(stored) * type_.size)


def _matrix_order(view: View, fastest: int | None = None) -> Order:
    ndim = len(view.shape)
    if fastest is None:
        fastest = [axis for axis in view.order if axis >= ndim - 2][-1] - ndim
    return (*range(ndim - 2), *((ndim - 2, ndim - 1) if fastest == -1 else (ndim - 1, ndim - 2)))


def _apply(recipe: _Recipe, product: Multiply, packing: Packing, start: int) -> _Rewrite | None:
    target, epilogue, landing = product.target, product.epilogue, recipe.landing
    uses_scratch = landing in (_Landing.SCRATCH_THEN_COPY, _Landing.SCRATCH_THEN_FINISH)
    if landing is _Landing.SCRATCH_THEN_COPY and (product.accumulate or epilogue.refs):
        return None
    if landing is _Landing.TARGET_THEN_FINISH:
        is_c = epilogue.c is not None and epilogue.c.buffer == target.buffer
        if product.accumulate or epilogue == PLAIN or is_c or target.type is not packing.sums:
            return None

    # An axis can be padded if every array that has it is packed.
    *batch, m, n, k = product.extents
    line = packing.line if packing.pads_extents else 1
    free = (recipe.packs_a and uses_scratch, recipe.packs_b and uses_scratch, recipe.packs_a and recipe.packs_b)
    m, n, k = (-(-extent // line) * line if is_free else extent for extent, is_free in zip((m, n, k), free))

    operations: list[Operation] = []
    scratch: list[Ref] = []
    factors = []
    for is_packed, ref, type_, shape, k_axis in (
        (recipe.packs_a, product.a, packing.a, (m, k), -1),
        (recipe.packs_b, product.b, packing.b, (k, n), -2),
    ):
        ref = ref._replace(conjugated=ref.conjugated != (recipe.flips and ref.type.is_complex))
        if is_packed:
            source = ref.view._replace(shape=ref.view.distinct().shape[:-2] + ref.view.shape[-2:])
            order = _matrix_order(source, k_axis if packing.k_fastest else None)
            packed, start = _scratch(type_, source.shape[:-2] + shape, order, start, packing.line)
            scratch.append(packed)
            operations += _fill(ref.seen_as(source), packed, packing)
            repeats = packed.view.broadcast((*batch, *shape)).strides[:-2]
            ref = packed.seen_as(View(packed.view.offset, (*batch, *shape), repeats + packed.view.strides[-2:]))
        factors.append(ref)

    core, after = replace(product, a=factors[0], b=factors[1]), list[Operation]()
    if landing is _Landing.TARGET_THEN_FINISH:
        core, after = replace(core, epilogue=PLAIN), [Finish(target, target, epilogue)]
    elif uses_scratch:
        copies = landing is _Landing.SCRATCH_THEN_COPY
        order, line = (recipe.order, 1) if recipe.order else (_matrix_order(target.view), packing.line)
        written, start = _scratch(target.type if copies else packing.sums, (*batch, m, n), order, start, line)
        scratch.append(written)
        core = Multiply(core.a, core.b, written, epilogue if copies else PLAIN)
        useful = written._replace(view=written.view._replace(shape=target.view.shape), conjugated=recipe.flips)
        after = [Finish(useful, target, PLAIN if copies else epilogue, product.accumulate)]
    core = simplify(core)
    return _Rewrite([*operations, core, *after], core, scratch, start)


def _fill(source: Ref, packed: Ref, packing: Packing) -> list[Operation]:
    """Copies `source` into the corner of `packed`, and clears the rest."""
    shape, full = source.view.shape, packed.view.shape
    corner = packed.seen_as(packed.view._replace(shape=shape))
    operations: list[Operation] = [Copy(source, corner, rounding=packing.rounding)]
    for axis in range(len(shape))[-2:]:
        if full[axis] > shape[axis]:
            starts = [shape[axis] if each == axis else 0 for each in range(len(shape))]
            strip = packed.view.window(starts, tuple(n - skipped for n, skipped in zip(full, starts)))
            operations.append(Finish(None, packed.seen_as(strip)))
    return operations
