"""Rewrites of a local product that touch no data: fewer batch axes, and the batch folded into m or n."""

from distgemm.ir.operations import Multiply
from distgemm.layout.view import View, merge_axes


def simplify(product: Multiply) -> Multiply:
    """The same product with as few and as large matrices as its strides allow, and at least one batch axis."""
    product = merge_batch(product)
    if product.dest.view.shape[0] == 1:
        return product
    for axis in reversed(range(len(product.extents) - 3)):
        product = fold(product, axis, into_rows=True) or fold(product, axis, into_rows=False) or product
    return merge_batch(product)


def merge_batch(product: Multiply) -> Multiply:
    """The same product with as few batch axes as its strides allow. A batch of one has stride 0."""
    _, shape, strides = product.dest.view
    if len(shape) == 3 and (shape[0] > 1 or not (strides[0] or product.a.view.strides[0] or product.b.view.strides[0])):
        return product
    views = [ref.view for ref in (*product.results, product.a, product.b)]
    batches = merge_axes([View(view.offset, view.shape[:-2], view.strides[:-2]) for view in views])
    *results, a, b = (
        View(view.offset, batch.shape + view.shape[-2:], batch.strides + view.strides[-2:])
        for batch, view in zip(batches, views)
    )
    return product.with_views(a, b, results)


def fold(product: Multiply, axis: int, into_rows: bool) -> Multiply | None:
    """The product with a batch axis made part of m, if B is shared along it, or else of n."""
    shared, other = (product.b, product.a) if into_rows else (product.a, product.b)
    if shared.view.shape[axis] == 1 or shared.view.strides[axis]:
        return None
    side = len(shared.view.shape) - (2 if into_rows else 1)
    views = [ref.view for ref in (other, *product.results)]
    pairs = merge_axes([view.permute((axis, side)) for view in views])
    if len(pairs[0].shape) > 1:
        return None

    def rewritten(view: View, pair: View | None) -> View:
        shape, strides = list(view.shape), list(view.strides)
        shape[axis] = 1
        if pair:
            shape[side], strides[side] = pair.shape[0], pair.strides[0]
        return View(view.offset, tuple(shape), tuple(strides))

    folded, *results = (rewritten(view, pair) for view, pair in zip(views, pairs))
    single = rewritten(shared.view, None)
    return product.with_views(*((folded, single) if into_rows else (single, folded)), results)
