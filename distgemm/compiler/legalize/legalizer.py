"""Fits a program's products to a device: whatever it does not take as it lies goes through packed tiles."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import singledispatch
from itertools import pairwise
from math import prod
from typing import NamedTuple

from distgemm.backends.rules import Packing, Rules
from distgemm.compiler.legalize.block_scales import NeedsConversion, with_packed_scales
from distgemm.compiler.legalize.contraction import cheapest_arrangement, elementwise
from distgemm.compiler.legalize.folding import merge_batch, simplify
from distgemm.compiler.legalize.packing import (
    PackingPlan,
    apply_packing,
    folding_order,
    matrix_order,
    packed_array,
    packed_to_fold,
    packing_plans,
)
from distgemm.compiler.legalize.triangles import Halved, gram_blocks, is_gram, is_hermitian, triangle_blocks
from distgemm.compiler.memory import MOST_STEPS
from distgemm.errors import MemoryLimitError, UnsupportedError
from distgemm.ir.buffers import PACKED
from distgemm.ir.operations import (
    ApplyEpilog,
    Contract,
    CustomOperation,
    Multiply,
    MultiplyGram,
    MultiplyScaled,
    MultiplyTriangle,
    Operation,
)
from distgemm.ir.program import Instruction, Program, add_waits
from distgemm.layout.triangle import Staircase
from distgemm.layout.view import View
from distgemm.problem.refs import PLAIN, Ref
from distgemm.quantities import ceil_div

_LARGEST_EXTENT = 2**30  # BLAS dimensions are 32-bit
_PART_GRANULE = 128
_TILES_SAMPLED = 256


Refusal = Callable[[int], Exception]  # is told the bytes that the moves take


class Expansion(NamedTuple):
    """A custom operation as those that kernels take, within the packing buffer if that can be."""

    packed_bytes: int
    splits: int  # the tiles that more room would spare
    operations: Callable[[], list[Operation]]


@singledispatch
def expand(operation: CustomOperation, rules: Rules, room: int) -> Expansion:
    """By default the operation stays as it is."""
    return Expansion(0, 0, lambda: [operation])


def legalize(
    lowered: Program, rules: Rules, limit: int, set_aside: int, refusal: Refusal, origins: dict[str, int]
) -> Program:
    """The program with its waits, and only products that `rules` can run. Its buffers leave `set_aside` of `limit`.

    `origins` names A and B if they share their first element, with its offset in each.
    """
    given = lowered, rules, limit, set_aside, refusal, origins
    legalizer = _Legalizer(*given)
    try:
        program = legalizer.run()
    except MemoryLimitError:
        if not legalizer.has_passed_over_kernel:
            raise
        program = _Legalizer(*given, takes_any_kernel=True).run()
    if PACKED.name in program.buffers:
        rules.leave_spare(limit - set_aside - program.workspace_bytes)
    add_waits(program)
    return program


class _Legalizer:
    """All packed tiles lie in one buffer, which only the compute queue uses.

    With `takes_any_kernel` it packs as little as it can, though a kernel that needs more packing would be faster.
    """

    def __init__(
        self,
        lowered: Program,
        rules: Rules,
        limit: int,
        set_aside: int,
        refusal: Refusal,
        origins: dict[str, int],
        takes_any_kernel: bool = False,
    ) -> None:
        self._lowered, self.rules, self._refuse, self._origins = lowered, rules, refusal, origins
        self._takes_any_kernel, self.has_passed_over_kernel = takes_any_kernel, False
        self.program = Program(lowered.rank, [], dict(lowered.buffers))
        self.taken = self.program.workspace_bytes + set_aside
        self._spare = limit - self.taken
        self.room = min(self._spare, rules.staging_cap)
        self.splits = 0
        self.terms_done = 0  # by the tiles so far

    def run(self) -> Program:
        self.rules.leave_spare(self._spare)
        instructions = self.program.instructions
        for instruction in self._lowered.instructions:
            for operation in self.fitted(instruction.operation):
                is_same = operation is instruction.operation
                instructions.append(instruction if is_same else Instruction(operation, *instruction[1:]))
        return self.program

    def _refusal(self) -> Exception:
        return self._refuse(self.taken)

    def _leaves_room(self, start: int, end: int) -> bool:
        """Whether this scratch takes at most half of what is free, since its products may have to be packed in turn."""
        return 2 * (end - start) <= self.room - start

    def fitted(self, operation: Operation | None) -> Sequence[Operation | None]:
        if isinstance(operation, Multiply):
            return self.rewrite(operation, 0)
        if not isinstance(operation, CustomOperation):
            return [operation]
        expansion = expand(operation, self.rules, self.room)
        if self.room < self.rules.staging_cap:  # else more memory would not make the tiles fewer
            self.splits += expansion.splits
        if expansion.packed_bytes > max(self.room, 0) or self.splits > MOST_STEPS:
            raise self._refusal()
        if expansion.packed_bytes:
            self.program.reserve_bytes(PACKED, expansion.packed_bytes)
        return expansion.operations()

    def rewrite(self, product: Multiply, start: int) -> list[Operation]:
        """`start` is the first free byte of the packing buffer."""
        terms_done = self.terms_done + prod(product.extents)
        operations = self._by_kind(product, start)
        self.terms_done = terms_done
        return operations

    def _by_kind(self, product: Multiply, start: int) -> list[Operation]:
        if type(product) is Contract:
            return self._contraction(product, start)
        if type(product) is MultiplyTriangle:
            return self._triangle(product, start)
        if type(product) is MultiplyScaled:
            return self._with_block_scales(product, start)
        product = merge_batch(product)
        if self._origins and is_gram(product, self._origins) and (halved := self._gram(product, start)):
            return halved
        return self._whole(product, start)

    def _whole(self, product: Multiply, start: int) -> list[Operation]:
        """A product with merged batch axes."""
        rules = self.rules
        if product.dest.view.shape[0] > 1:
            if rules.keeps_batch(product):
                return [product]
            product = simplify(product)
        packing, sides = rules.packing(product.a.type, product.b.type), product.extents[-3:]
        if max(sides) > _LARGEST_EXTENT:
            return self._halves(product, len(product.extents) - 3 + sides.index(max(sides)), packing, start)
        folded = packed_to_fold(product, rules, packing, start)
        if folded and self._leaves_room(start, folded.end):
            self.program.reserve(PACKED, *folded.scratch)
            return [*folded.operations[:-1], *self._whole(folded.core, folded.end)]
        if folding_order(product) is None:
            if (parts := rules.k_parts(product)) > 1 and (in_parts := self._in_parts(product, parts, packing, start)):
                return in_parts
            if rules.accepts(product):
                return [product]
        return self._packed(product, packing, start)

    def _packed(self, product: Multiply, packing: Packing, start: int) -> list[Operation]:
        """The product with the least packing that will do, in as many tiles as the room requires."""
        plans = [
            (plan, found) for plan in packing_plans(product) if (found := apply_packing(plan, product, packing, start))
        ]
        plans.sort(key=lambda each: (each[0].order is None, each[1].end, each[0].route.value))
        for plan, rewrite in plans:
            if not self.rules.can_run(rewrite.core):
                continue
            if not (self._takes_any_kernel or self.rules.accepts(rewrite.core)):
                self.has_passed_over_kernel = True
                continue
            if rewrite.end > self.room:
                return self._halves(product, self._axis_to_halve(plan, product), packing, start)
            for ref in rewrite.scratch:
                self.program.reserve(PACKED, ref)
            self.terms_done += prod(product.extents)
            return rewrite.operations
        raise UnsupportedError(
            f"this device has no kernel for {product.a.type} by {product.b.type} into {packing.sums}; "
            "widen the operands with type_a and type_b"
        )

    def _contraction(self, contraction: Contract, start: int) -> list[Operation]:
        if one_pass := elementwise(contraction):
            return [one_pass]
        arranged = cheapest_arrangement(contraction, self.rules, start)
        if arranged.scratch and not self._leaves_room(start, arranged.end):
            self.splits += 1
            extents, outputs = contraction.extents, len(contraction.dest.view.shape)
            largest = max((ref.view.distinct() for ref in arranged.scratch), key=lambda view: view.size)
            axes = [axis for axis, extent in enumerate(largest.shape) if extent > 1]
            if not axes or self._has_too_many_tiles():
                raise self._refusal()
            axis = max(axes, key=lambda axis: extents[axis] * (1 if axis < outputs else 0.25))
            return self._halves(contraction, axis, self.rules.packing(contraction.a.type, contraction.b.type), start)
        for ref in arranged.scratch:
            self.program.reserve(PACKED, ref)
        products = [each for product in arranged.products() for each in self.rewrite(product, arranged.end)]
        return [*arranged.copies, *products, *arranged.finish]

    def _with_block_scales(self, product: MultiplyScaled, start: int) -> list[Operation]:
        rewrite = with_packed_scales(product, self.rules, start)
        if rewrite is None or rewrite.end > self.room:
            raise NeedsConversion
        for ref in rewrite.scratch:
            self.program.reserve(PACKED, ref)
        return rewrite.operations

    def _triangle(self, product: MultiplyTriangle, start: int) -> list[Operation]:
        halved = triangle_blocks(product, self.rules, start)
        if not halved.scratch or self._leaves_room(start, halved.end):
            return self._blocks(halved)
        self.splits += 1
        shape, stairs = product.dest.view.shape, product.staircase
        axis = max(range(len(shape)), key=lambda axis: (shape[axis] > 1, axis < len(shape) - 2, shape[axis]))
        if shape[axis] == 1 or self.splits > MOST_STEPS:
            raise self._refusal()
        operations = []
        for first, stop in pairwise((0, shape[axis] // 2, shape[axis])):
            sides = enumerate((stairs.rows, stairs.columns), len(shape) - 2)
            part = Staircase(stairs.triangle, *(side.take(first, stop) if at == axis else side for at, side in sides))
            half = MultiplyTriangle.of(_window(product, axis, first, stop - first), part, product.is_masked)
            operations += self._triangle(half, start)
        return operations

    def _gram(self, product: Multiply, start: int) -> list[Operation]:
        """Half of the product, and its mirror image. Empty if that is not wanted or cannot be."""
        dest, epilog, sums, end = product.dest, product.epilog, None, start
        if self.rules.halves_itself(product):
            return []
        # The sums are symmetric, but what the epilog adds to them need not be, and alpha may be complex.
        if product.accumulate or epilog.refs or (is_hermitian(product.a, product.b) and epilog != PLAIN):
            packing = self.rules.packing(product.a.type, product.b.type)
            sums, end = packed_array(packing.sums, dest.view.shape, matrix_order(dest.view), start, packing.line)
            if not self._leaves_room(start, end):
                return []
        symmetric = merge_batch(Multiply(product.a, product.b, sums)) if sums else product
        gram = MultiplyGram(symmetric.a, symmetric.b, symmetric.dest, symmetric.epilog)
        self.rules.leave_spare(self._spare - end)
        halved = Halved([gram], []) if self.rules.halves_itself(gram) else gram_blocks(symmetric, self.rules)
        if halved is None:
            self.rules.leave_spare(self._spare)
            return []
        finish = [ApplyEpilog(sums, dest, epilog, product.accumulate)] if sums else []
        return [*self._blocks(halved._replace(scratch=sums, end=end)), *finish]

    def _blocks(self, halved: Halved) -> list[Operation]:
        if halved.scratch:
            self.program.reserve(PACKED, halved.scratch)
        products = (each for product in halved.products for each in self._whole(merge_batch(product), halved.end))
        return [*products, *halved.copies]

    def _in_parts(self, product: Multiply, wanted: int, packing: Packing, start: int) -> list[Operation]:
        """The parts of k as one more batch axis, and their sum. Empty if that is not wanted or cannot be."""
        *batch, m, n, k = product.extents
        length = ceil_div(k, wanted * _PART_GRANULE) * _PART_GRANULE
        count, rest = divmod(k, length)
        if count + bool(rest) < 2 or packing.sums.size < 4:
            return []
        order = tuple(axis + 1 for axis in matrix_order(product.dest.view))
        parts, end = packed_array(packing.sums, (count + bool(rest), *batch, m, n), (0, *order), start, packing.line)
        stride, one = parts.view.strides[0], parts.view.permute(range(1, len(batch) + 3))

        def stacked(ref: Ref, view: View, step: int) -> Ref:
            return ref.seen_as(View(view.offset, (count, *view.shape), (step, *view.strides)))

        first, last = _window(product, len(batch) + 2, 0, length), _window(product, len(batch) + 2, k - rest, rest)
        a, b = (stacked(ref, ref.view, length * ref.view.strides[axis]) for ref, axis in ((first.a, -1), (first.b, -2)))
        equal_parts = merge_batch(Multiply(a, b, stacked(parts, one, stride)))
        if not self._leaves_room(start, end) or not self.rules.accepts(equal_parts):
            return []
        self.program.reserve(PACKED, parts)
        last = Multiply(last.a, last.b, parts.seen_as(one._replace(offset=one.offset + count * stride)))
        products = [equal_parts, *(self._whole(merge_batch(last), end) if rest else ())]
        total = ApplyEpilog(
            parts.seen_as(one), product.dest, product.epilog, product.accumulate, parts.view.shape[0], stride
        )
        return [*products, total]

    def _axis_to_halve(self, plan: PackingPlan, product: Multiply) -> int:
        """The longest axis of the largest packed array. Halving k adds passes, and the batch none."""
        ndim = len(product.extents)
        packed = [
            (prod(ref.view.distinct().shape) * ref.type.size, axes, ref)
            for is_packed, ref, axes in (
                (plan.packs_a, product.a, (ndim - 3, ndim - 1)),
                (plan.packs_b, product.b, (ndim - 1, ndim - 2)),
                (plan.route.uses_scratch, product.dest, (ndim - 3, ndim - 2)),
            )
            if is_packed
        ]
        weights = [1024.0] * (ndim - 3) + [1.0, 1.0, 0.25]
        self.splits += 1
        for _, matrix_axes, ref in sorted(packed, key=lambda each: -each[0]):
            batch_axes = [axis for axis in range(ndim - 3) if ref.view.strides[axis]]
            axes = [axis for axis in (*batch_axes, *matrix_axes) if product.extents[axis] > 1]
            if axes and not self._has_too_many_tiles():
                return max(axes, key=lambda axis: product.extents[axis] * weights[axis])
        if self.room == self.rules.staging_cap:
            raise MemoryLimitError(
                f"a rank would have to pack its operands in more than {MOST_STEPS} tiles, whatever the memory_limit; "
                "use more ranks, or multiply in parts"
            )
        raise self._refusal()

    def _has_too_many_tiles(self) -> bool:
        """The first tiles tell how many there will be, so that a refusal need not wait for them all."""
        if self.splits == _TILES_SAMPLED:
            products = (each.operation for each in self._lowered.instructions if isinstance(each.operation, Multiply))
            return self.splits * sum(prod(each.extents) for each in products) > MOST_STEPS * self.terms_done
        return self.splits > MOST_STEPS

    def _halves(self, product: Multiply, axis: int, packing: Packing, start: int) -> list[Operation]:
        dest, outputs = product.dest, len(product.dest.view.shape)
        if axis >= outputs and not product.accumulate and (product.epilog != PLAIN or dest.type is not packing.sums):
            # The halves of k must add up unrounded, and the epilog follows once.
            sums, end = packed_array(packing.sums, dest.view.shape, dest.view.order, start)
            if 3 * (end - start) > self.room - start and dest.view.size > 1:
                return self._halves(product, max(range(outputs), key=product.extents.__getitem__), packing, start)
            if end > self.room:
                raise self._refusal()
            whole_sums = replace(product, dest=self.program.reserve(PACKED, sums), epilog=PLAIN)
            return [*self.rewrite(whole_sums, end), ApplyEpilog(sums, dest, product.epilog)]

        extent = product.extents[axis]
        granule = next(size for size in (256, 16, 1) if extent >= 2 * size or size == 1)
        cut = extent // 2 // granule * granule
        first, second = _window(product, axis, 0, cut), _window(product, axis, cut, extent - cut)
        if axis >= outputs:
            second = replace(second, accumulate=True)
        return self.rewrite(first, start) + self.rewrite(second, start)


def _window(product: Multiply, axis: int, start: int, length: int) -> Multiply:
    *batch, m, n = range(len(product.dest.view.shape))
    k = range(n + 1, len(product.extents))

    def cut(view: View, axes: list[int]) -> View:
        starts = [start if each == axis else 0 for each in axes]
        return view.window(starts, tuple(length if each == axis else old for each, old in zip(axes, view.shape)))

    results = [cut(ref.view, [*batch, m, n]) for ref in product.results]
    return product.with_views(cut(product.a.view, [*batch, m, *k]), cut(product.b.view, [*batch, *k, n]), results)
