"""Products of which about half is multiplied, in blocks: those of a triangle, and Gram products."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from distgemm.backends.blas import transposed
from distgemm.backends.rules import Rules
from distgemm.compiler.legalize.packing import matrix_order, packed_array
from distgemm.ir.operations import Copy, Multiply, MultiplyTriangle
from distgemm.layout.indices import whole
from distgemm.layout.triangle import COLUMN, PACKED_COLUMN, PACKED_ROW, ROW, Rectangles, Staircase, Triangle
from distgemm.problem.refs import Ref

_LOWEST_BLOCK, _MOST_BLOCKS = 64, 32
# The kernels' costs leave out the last, partly filled wave of a product. It is taken to be worth this many launches.
_TAIL_LAUNCHES = 4
_WORTHWHILE = 0.93  # half a Gram product has to beat the whole by this factor


class Halved(NamedTuple):
    """Products, and the copies that follow them."""

    products: list[Multiply]
    copies: list[Copy]
    scratch: Ref | None = None
    end: int = 0  # of the scratch, in the packing buffer


def triangle_blocks(product: MultiplyTriangle, rules: Rules, start: int) -> Halved:
    """The cheapest blocks. Where the other triangle has to stay, the diagonal blocks go through scratch."""
    stairs, dest = product.staircase, product.dest
    _, height, pieces = _cheapest_cover(product, stairs, rules)
    if not product.is_masked or not (blocks := stairs.diagonal_blocks(height)):
        return Halved(pieces, [], None, start)

    shape = *dest.view.shape[:-2], *stairs.packed_shape(height)
    line = rules.packing(product.a.type, product.b.type).line
    scratch, end = packed_array(dest.type, shape, matrix_order(dest.view), start, line)

    def packed(rectangles: Rectangles) -> Ref:
        return scratch.seen_as(rectangles.of(scratch.view, PACKED_ROW, PACKED_COLUMN))

    def into_scratch(blocks: list[Rectangles]) -> list[Multiply]:
        return [replace(piece, dest=packed(block)) for piece, block in zip(_pieces(product, blocks), blocks)]

    # One batch fills a GPU unless k is long, and then single products do, since the library splits their k.
    ways = into_scratch(blocks), into_scratch([each for block in blocks for each in block.singly()])
    inner = _pieces(product, stairs.inner_blocks(height)), _pieces(product, stairs.halved_blocks(height))
    products = [piece for each in (inner, ways) for piece in min(each, key=lambda way: _seconds(way, rules))]
    copies = [Copy(packed(each), dest.seen_as(each.of(dest.view))) for each in stairs.within_diagonal_blocks(height)]
    return Halved(products, copies, scratch, end)


def is_gram(product: Multiply, origins: dict[str, int]) -> bool:
    """Whether B is A transposed. `origins` has the offset of one element in each buffer that shares it."""
    a, b = product.a, product.b
    if a.buffer not in origins or b.buffer not in origins or a.type is not b.type:
        return False
    return transposed(a.view)._replace(offset=a.view.offset - origins[a.buffer] + origins[b.buffer]) == b.view


def is_hermitian(a: Ref, b: Ref) -> bool:
    """Of a Gram product's factors: whether its mirror image is conjugated."""
    return a.type.is_complex and a.conjugated != b.conjugated


def gram_blocks(product: Multiply, rules: Rules) -> Halved | None:
    """The lower blocks of a Gram product and their mirror images, if that saves time."""
    dest, stairs = product.dest, Staircase(Triangle.LOWER, *whole(product.dest.view.shape[-2:]))
    seconds, height, pieces = _cheapest_cover(product, stairs, rules)
    copies = mirror_copies(dest, is_hermitian(product.a, product.b), height)
    mirroring = dest.nbytes / rules.nominal.memory_bandwidth + len(copies) * rules.nominal.operation_latency
    return Halved(pieces, copies) if seconds + mirroring <= _WORTHWHILE * _seconds([product], rules) else None


def mirror_copies(dest: Ref, conjugates: bool, height: int) -> list[Copy]:
    """From below the diagonal blocks to above them."""
    blocks = Staircase(Triangle.LOWER, *whole(dest.view.shape[-2:])).halved_blocks(height)
    mirror = dest._replace(view=transposed(dest.view), conjugated=dest.conjugated != conjugates)
    return [Copy(dest.seen_as(each.of(dest.view)), mirror.seen_as(each.of(mirror.view))) for each in blocks]


def _cheapest_cover(product: Multiply, stairs: Staircase, rules: Rules) -> tuple[float, int, list[Multiply]]:
    """Its time, the height of its diagonal blocks, and its products: block rows, or a few batches of squares."""
    covers = [
        (height, _pieces(product, blocks))
        for height in _heights(stairs)
        for blocks in (stairs.block_rows(height), stairs.halved_blocks(height) + stairs.diagonal_blocks(height))
    ]
    return min(((_seconds(pieces, rules), height, pieces) for height, pieces in covers), key=lambda each: each[0])


def _heights(stairs: Staircase) -> Iterator[int]:
    """From one block down."""
    height = 1 << stairs.length.bit_length()
    yield height
    while (height := height // 2) >= max(_LOWEST_BLOCK, stairs.length / _MOST_BLOCKS):
        yield height


def _pieces(product: Multiply, blocks: list[Rectangles]) -> list[Multiply]:
    a, b = product.a.view, product.b.view
    return [
        product.with_views(each.of(a, ROW, None), each.of(b, None, COLUMN), [each.of(x.view) for x in product.results])
        for each in blocks
    ]


def _seconds(products: list[Multiply], rules: Rules) -> float:
    return sum(rules.product_seconds(each) + _TAIL_LAUNCHES * rules.nominal.operation_latency for each in products)
