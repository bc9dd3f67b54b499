"""A contraction's axes as those of matrices, which is how the guard's and the product's kernels take them."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from distgemm.compiler.memory import MOST_STEPS
from distgemm.emulation.operations import ExactMultiply
from distgemm.errors import UnsupportedError
from distgemm.layout.view import View, merge_axes
from distgemm.problem.refs import Ref


def with_one_summed_axis(refs: Sequence[Ref], count: int) -> list[list[Ref]]:
    """Slices of refs whose last `count` axes are summed, each with one such axis, that together cover them.

    Those axes are merged as far as the strides of all allow. The longest that remains is k, and the rest are walked.
    """
    if count == 1:
        return [list(refs)]
    summed = merge_axes([ref.view.permute(range(-count, 0)) for ref in refs])
    extents = summed[0].shape
    k = extents.index(max(extents))
    if prod(extents) > MOST_STEPS * extents[k]:
        raise UnsupportedError(
            f"an emulated or reproducible contraction would take {prod(extents) // extents[k]} products, since its "
            "summed axes lie apart in memory; store them side by side, in the same order in both operands"
        )

    def sliced(ref: Ref, view: View, offset: int) -> Ref:
        _, shape, strides = ref.view
        return ref.seen_as(View(offset, (*shape[:-count], extents[k]), (*strides[:-count], view.strides[k])))

    walked = [axis for axis in range(len(extents)) if axis != k]
    offsets = zip(*(view.permute(walked).offsets() for view in summed))
    return [list(map(sliced, refs, summed, each)) for each in offsets]


def folded(product: ExactMultiply) -> ExactMultiply:
    """The product with each batch axis that continues m or n in all its arrays made part of that."""
    for axis in reversed(range(len(product.a.view.shape) - 2)):
        product = _fold(product, axis, -2) or _fold(product, axis, -1) or product
    return product


def _fold(product: ExactMultiply, axis: int, side: int) -> ExactMultiply | None:
    factor, shared = (product.a, product.b) if side == -2 else (product.b, product.a)
    norms, shared_norms = (product.a_norms, product.b_norms)[:: 1 if side == -2 else -1]
    results = [*filter(None, [product.dest]), *product.planes, *product.epilog.refs.values()]
    extent, length = factor.view.shape[axis], factor.view.shape[side]
    if extent == 1 or length == 1 or shared.view.strides[axis] or shared_norms.view.strides[axis]:
        return None
    if any(ref.view.strides[axis] != length * ref.view.strides[side] for ref in (factor, norms, *results)):
        return None

    def reshaped(ref: Ref, has_side: bool = True) -> Ref:
        shape = list(ref.view.shape)
        shape[axis], shape[side] = 1, shape[side] * (extent if has_side else 1)
        return ref.seen_as(ref.view._replace(shape=tuple(shape)))

    return replace(
        product,
        a=reshaped(product.a, side == -2),
        b=reshaped(product.b, side == -1),
        a_norms=reshaped(product.a_norms),
        b_norms=reshaped(product.b_norms),
        dest=product.dest and reshaped(product.dest),
        planes=tuple(map(reshaped, product.planes)),
        epilog=product.epilog.with_refs({name: reshaped(ref) for name, ref in product.epilog.refs.items()}),
    )
