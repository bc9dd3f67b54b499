"""An emulated product as tiles that fit the packing buffer: encode A and B, multiply residues, reconstruct the sums."""

from functools import cache, partial
from itertools import groupby
from math import prod
from typing import NamedTuple

import numpy as np

from distgemm.backends.blas import transposed
from distgemm.backends.cuda.kernels.wgmma import MultiplyRuns
from distgemm.backends.rules import Rules
from distgemm.compiler.legalize.folding import merge_batch
from distgemm.compiler.legalize.packing import matrix_order, packed_array
from distgemm.emulation.moduli import Pass, passes
from distgemm.emulation.operations import CrtReconstruct, Encode, ExactMultiply, Rounding
from distgemm.errors import UnsupportedError
from distgemm.ir.operations import ApplyEpilog, Multiply, Operation
from distgemm.layout.indices import Shape
from distgemm.layout.view import View, boxes
from distgemm.problem.elements import FLOAT64, INT8, ElementType, narrowest_holding
from distgemm.problem.refs import PLAIN, Ref
from distgemm.quantities import ceil_div, round_up

_LARGEST_TERM = 128 * 128
_LONGEST_SIDE = 2**30  # BLAS dimensions are 32-bit
SHORTEST_REDUCED_SIDE = 1024  # below this the library's smaller tiles fill the card better
_LAUNCH_BYTES = 1 << 22  # the traffic that one more tile is worth


class Scratch(NamedTuple):
    a: Ref  # (channel, batch..., m, k)
    b: Ref  # (channel, batch..., n, k)
    channels: Ref  # (channel, batch..., m, n)
    planes: tuple[Ref, ...]  # if the tile's sums build up here
    rounded: Ref | None  # if an epilog or a conversion follows
    end: int


class Tiling:
    """The tiles of one emulated product. They fit `room` bytes if they can, and are at most `widest` and `tallest`."""

    def __init__(
        self, product: ExactMultiply, rules: Rules, room: int, widest: int = _LONGEST_SIDE, tallest: int = _LONGEST_SIDE
    ) -> None:
        self.product, self.rules, self.packing = product, rules, rules.packing(INT8, INT8)
        self.extents = (*product.a_norms.view.shape, product.a.view.shape[-1])
        batch, side = self.extents[:-3], min(self.extents[-3:-1])
        # That kernel takes one matrix at a time.
        self.reduces = rules.has_wgmma and side >= SHORTEST_REDUCED_SIDE * (1 if prod(batch) == 1 else 2)
        longest_k = ((1 << self.packing.sums.digits) - self.packing.sums.is_integer) // _LARGEST_TERM // 128 * 128
        limits = (*(1 if self.reduces else extent for extent in batch), tallest, widest, longest_k)
        self.tile = tuple(map(min, self.extents, limits))
        self.need, self.fewest = self._scratch(self.tile).end, prod(self._counts(self.tile))
        while self.need > room and (smaller := self._smaller()):
            self.tile, self.need = smaller, self._scratch(smaller).end
        self.count = prod(self._counts(self.tile))

    def _counts(self, tile: Shape) -> list[int]:
        return [ceil_div(extent, length) for extent, length in zip(self.extents, tile)]

    def _passes(self, tile: Shape) -> list[Pass]:
        return passes(self.product.exactness, tile[-1], self.product.sums.is_complex)

    def _smaller(self) -> Shape | None:
        """The tile with the axis halved that frees memory for the least extra traffic."""
        found, traffic = [], self._traffic(self.tile)
        for axis, length in enumerate(self.tile):
            least = self.packing.line if axis >= len(self.tile) - 3 else 1
            granule = max(least, 256 if length > 1024 and least > 1 else 1)
            if length > least:
                tile = (*self.tile[:axis], ceil_div(length, 2 * granule) * granule, *self.tile[axis + 1 :])
                freed = self.need - self._scratch(tile).end
                found.append((freed <= 0, (self._traffic(tile) - traffic) / max(freed, 1), -length, tile))
        return min(found)[-1] if found else None

    def _traffic(self, tile: Shape) -> int:
        scratch, (*batch, rows, columns, depth) = self._scratch(tile), self._counts(tile)
        tiles = prod(batch) * rows * columns * depth
        stays = depth == len(self._passes(tile)) == 1  # A's residues last through the loop over n
        # Each product reads the residues of both, and encoding them is worth two more passes.
        each = scratch.a.nbytes + 3 * scratch.b.nbytes + 2 * scratch.channels.nbytes + _LAUNCH_BYTES
        return tiles * each + tiles // (columns if stays else 1) * 2 * scratch.a.nbytes

    def _scratch(self, tile: Shape, shape: Shape | None = None) -> Scratch:
        """The arrays for a box of `shape`, each in the place that it has in a whole tile."""
        product, packing, every_pass = self.product, self.packing, self._passes(tile)
        count, end = max(each.basis.channels for each in every_pass), 0
        like = product.dest or product.planes[0]
        order, result_order = tuple(range(len(tile))), matrix_order(like.view)

        def shapes(box: Shape) -> list[Shape]:
            m, n, k = (round_up(extent, packing.line) for extent in box[-3:])
            a, b = _distinct_batch(product.a, product.a_norms, box), _distinct_batch(product.b, product.b_norms, box)
            return [(count, *a, m, k), (count, *b, n, k), (count, *box[:-3], m, n), box[:-1]]

        whole, used = shapes(tile), shapes(shape or tile)

        def take(type_: ElementType, which: int, order: tuple[int, ...]) -> Ref:
            nonlocal end
            start, end = end, packed_array(type_, whole[which], order, end)[1]
            return packed_array(type_, used[which], order, start)[0]

        a, b = take(packing.a, 0, order), take(packing.b, 1, order)
        channels = take(INT8 if self.reduces else packing.sums, 2, (0, *(axis + 1 for axis in result_order)))
        planes, rounded = tuple[Ref, ...](), None
        if dest := product.dest:
            if len(every_pass) > 1 or tile[-1] < self.extents[-1]:
                accumulator = narrowest_holding(product.sums, FLOAT64)
                planes = tuple(take(accumulator, 3, result_order) for _ in range(product.exactness.planes))
            if product.epilog != PLAIN or product.accumulate or dest.type is not product.sums or dest.conjugated:
                rounded = take(product.sums, 3, result_order)
        return Scratch(a, b, channels, planes, rounded, end)

    def operations(self) -> list[Operation]:
        operations: list[Operation] = []
        latest: dict[str, Encode] = {}
        every_pass, scratch_for = self._passes(self.tile), cache(partial(self._scratch, self.tile))
        for _, column in groupby(boxes(self.extents, self.tile), lambda box: box[0][:-1]):
            steps = [(box, each) for box in column for each in every_pass]
            for number, ((starts, shape), each) in enumerate(steps):
                scratch = scratch_for(shape)
                for name, encode in zip("ab", self._encodings(starts, shape, each, scratch)):
                    if latest.get(name) != encode:
                        operations.append(encode)
                        latest[name] = encode
                operations.append(self._multiply(scratch, each))
                operations += self._reconstruct(
                    starts[:-1], shape[:-1], each, scratch, not number, number == len(steps) - 1
                )
        return operations

    def _encodings(self, starts: Shape, shape: Shape, pass_: Pass, scratch: Scratch) -> list[Encode]:
        product, found = self.product, []
        b, b_norms = (ref.seen_as(transposed(ref.view)) for ref in (product.b, product.b_norms))
        sides = (product.a, product.a_norms, -3, scratch.a, pass_.a), (b, b_norms, -2, scratch.b, pass_.b)
        for ref, norms, lines, dest, part in sides:
            corner, box = (*starts[:-3], starts[lines]), (*_distinct_batch(ref, norms, shape), shape[lines])
            source = ref.seen_as(ref.view.window((*corner, starts[-1]), (*box, shape[-1])))
            along = View(norms.view.window(corner, box).offset, source.view.shape, (*norms.view.strides[:-1], 0))
            dest = _corner(dest, (pass_.basis.channels, *box, dest.view.shape[-1]))
            found.append(Encode(source, norms.seen_as(along), dest, product.exactness.width, part, pass_.basis))
        return found

    def _multiply(self, scratch: Scratch, pass_: Pass) -> Operation:
        """Padding rows hold whatever was there, and give entries that nothing reads."""
        a, b, dest = (_corner(ref, (pass_.basis.channels, *ref.view.shape[1:])) for ref in scratch[:3])
        if self.reduces:
            return _reduced_product(a, b, dest, pass_.basis.channel_moduli)
        a, b = (ref.seen_as(ref.view.broadcast((*dest.view.shape[:-2], *ref.view.shape[-2:]))) for ref in (a, b))
        product = merge_batch(Multiply(a, b.seen_as(transposed(b.view)), dest))
        if not self.rules.accepts(product):
            raise UnsupportedError(f"this device has no int8 kernel for the residues of extents {product.extents}")
        return product

    def _reconstruct(
        self, starts: Shape, shape: Shape, pass_: Pass, scratch: Scratch, is_first: bool, is_last: bool
    ) -> list[Operation]:
        product = self.product

        def cut(ref: Ref) -> Ref:
            return ref.seen_as(ref.view.window(starts, shape))

        planes = scratch.planes or tuple(map(cut, product.planes))
        addends = () if is_first and not (product.accumulate and product.planes) else planes
        channels = _corner(scratch.channels, (pass_.basis.channels, *shape))
        if not (is_last and product.dest):
            return [CrtReconstruct(product.exactness, addends, planes, channels, pass_)]
        rounding = Rounding(scratch.rounded or cut(product.dest), cut(product.a_norms), cut(product.b_norms))
        reconstruct = CrtReconstruct(product.exactness, addends, rounding, channels, pass_)
        if not scratch.rounded:
            return [reconstruct]
        epilog = product.epilog.with_refs({name: cut(ref) for name, ref in product.epilog.refs.items()})
        return [reconstruct, ApplyEpilog(scratch.rounded, cut(product.dest), epilog, product.accumulate)]


def _reduced_product(a: Ref, b: Ref, dest: Ref, moduli: list[int]) -> MultiplyRuns:
    """Each channel's product, reduced by its modulus. That leaves a quarter of the bytes that int32 sums take.

    The arrays are dense, with a matrix for each channel, and the lines of A and of B run along k.
    """
    if dest.view.strides[-1] != 1:
        a, b = b, a
    count, (m, k), n = len(moduli), a.view.shape[-2:], b.view.shape[-2]
    left, result = (
        ref.seen_as(View.dense((count * m, length), offset=ref.view.offset)) for ref, length in ((a, k), (dest, n))
    )
    right = b.seen_as(View.dense((count, k, n), (0, 2, 1), b.view.offset))
    return MultiplyRuns(left, right, result, np.full(count, m), np.arange(count), np.array(moduli))


def _distinct_batch(ref: Ref, norms: Ref, box: Shape) -> Shape:
    """A matrix that the batch shares is encoded once, unless other ranks' parts of k give it different norms."""
    return tuple(length if any(each) else 1 for length, *each in zip(box[:-3], ref.view.strides, norms.view.strides))


def _corner(ref: Ref, shape: Shape) -> Ref:
    return ref.seen_as(ref.view._replace(shape=shape))
