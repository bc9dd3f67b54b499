"""A product of fp8 tiles whose block scales the kernel applies, with those scales packed as cuBLASLt wants them."""

from distgemm.backends.rules import Rules
from distgemm.compiler.legalize.packing import Rewrite, apply_packing, packed_array, packing_plans
from distgemm.compiler.lower.block_scales import runs_of
from distgemm.ir.operations import BlockScale, Copy, Multiply, MultiplyScaled, Operation
from distgemm.layout.indices import IndexSet
from distgemm.layout.view import View
from distgemm.problem.block_scales import BLOCK
from distgemm.problem.elements import FLOAT32
from distgemm.problem.refs import Ref
from distgemm.quantities import round_up


class NeedsConversion(Exception):
    """No kernel takes a product with its block scales, so they have to be applied to the factors first."""


def with_packed_scales(product: MultiplyScaled, rules: Rules, start: int) -> Rewrite | None:
    """The leanest form in which a kernel takes the product whole, if any does."""
    if product.dest.view.size != product.extents[-3] * product.extents[-2] or not _starts_a_block(product.terms):
        return None
    plain = Multiply(product.a, product.b, product.dest, product.epilog, product.accumulate)
    packing = rules.packing(product.a.type, product.b.type)
    # The library has no kernel for square blocks on both sides.
    is_square = [scale.side > 1 and _starts_a_block(scale.lines) for scale in product.scales]
    is_square[0] &= not is_square[1]
    rewrites = (apply_packing(plan, plain, packing, start) for plan in packing_plans(plain))
    for operations, core, scratch, end in sorted(filter(None, rewrites), key=lambda each: each.end):
        copies: list[Operation] = []
        scales = []
        for scale, length, stays_square in zip(product.scales, core.extents[-3:-1], is_square):
            packed, end = _packed(scale, length, stays_square, end)
            copies += _copies(scale, packed, stays_square)
            scales.append(BlockScale(packed, BLOCK if stays_square else 1, scale.lines))
        fused = MultiplyScaled.of(core, (scales[0], scales[1]), product.terms)
        if rules.accepts(fused):
            operations = [*copies, *(fused if each is core else each for each in operations)]
            return Rewrite(operations, fused, [*scratch, *(scale.ref for scale in scales)], end)
    return None


def _starts_a_block(indices: IndexSet) -> bool:
    return indices.is_interval and indices.first % BLOCK == 0


def _packed(scale: BlockScale, length: int, is_square: bool, start: int) -> tuple[Ref, int]:
    """Square blocks lie along k, in rows of whole vectors. The scales of single lines lie along the lines."""
    rows, blocks = scale.ref.view.shape
    if is_square:
        return packed_array(FLOAT32, (rows, round_up(blocks, 4)), (0, 1), start)
    return packed_array(FLOAT32, (length, blocks), (1, 0), start)


def _copies(scale: BlockScale, packed: Ref, is_square: bool) -> list[Copy]:
    source = scale.ref
    if is_square or scale.side == 1:
        return [Copy(source, packed.seen_as(packed.view._replace(shape=source.view.shape)))]
    (offset, (_, blocks), (down, across)), (start, _, (_, pitch)) = source.view, packed.view
    return [
        Copy(
            source.seen_as(View(offset + run.first_block * down, (run.blocks, run.width, blocks), (down, 0, across))),
            packed.seen_as(View(start + run.position, (run.blocks, run.width, blocks), (run.width, 1, pitch))),
        )
        for run in runs_of(scale.lines, scale.side)
    ]
