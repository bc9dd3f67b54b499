"""An emulated Gram product: each line is encoded once, for both factors, and the lower tiles are mirrored."""

from dataclasses import replace
from functools import cache, partial
from itertools import product as combinations

from distgemm.backends.cuda.kernels.wgmma import MultiplyRuns
from distgemm.backends.rules import Rules
from distgemm.compiler.legalize.triangles import is_hermitian, mirror_copies
from distgemm.emulation.operations import ExactMultiply
from distgemm.emulation.tiling import Scratch, Tiling
from distgemm.ir.operations import Operation, aligned
from distgemm.layout.indices import Shape
from distgemm.layout.view import boxes
from distgemm.problem.refs import Ref
from distgemm.quantities import ceil_div

SHORTEST_SIDE, _FEWEST_TILES = 1024, 8  # along a side of the result, where they can be that long
SHORTEST_K = 2048


class GramTiling(Tiling):
    """For one pass of the warpgroup kernel. The tiles are square, and their side is a power of two.

    The buffer has the residues of every row of tiles, and then the rest of a tile's scratch. If k is split, each lower
    tile has its own.
    """

    def __init__(self, product: ExactMultiply, rules: Rules, room: int) -> None:
        length = product.a.view.shape[-2]
        self.side = max(SHORTEST_SIDE, 1 << (length // _FEWEST_TILES).bit_length() >> 1)
        self._rows = ceil_div(length, self.side)
        super().__init__(product, rules, room, self.side, self.side)

    def _smaller(self) -> Shape | None:
        *others, k = self.tile
        return (*others, ceil_div(k, 512) * 256) if k > SHORTEST_K else None

    def _scratch(self, tile: Shape, shape: Shape | None = None, row: int = 0, column: int = 0) -> Scratch:
        a, b, channels, planes, rounded, end = super()._scratch(tile, shape)
        residues, rows = b.byte_offset, self._rows
        rest = aligned(end) - 2 * residues
        later = partial(_moved, (rows - 2) * residues + bool(planes) * (row * (row + 1) // 2 + column) * rest)
        return Scratch(
            _moved(row * residues, a),
            _moved((column - 1) * residues, b),
            later(channels),
            tuple(map(later, planes)),
            rounded and later(rounded),
            rows * residues + rest * (rows * (rows + 1) // 2 if planes else 1),
        )

    def operations(self) -> list[Operation]:
        (pass_,), (*_, length, _, k), side = self._passes(self.tile), self.extents, self.side
        # Conjugating a factor swaps the two channels of each modulus.
        swaps = is_hermitian(self.product.a, self.product.b)
        matrices, parts = boxes(self.extents[:-3], self.tile[:-3]), boxes((k,), self.tile[-1:])
        lower = [(row, column) for row in range(self._rows) for column in range(row, -1, -1)]
        scratch_for = cache(partial(self._scratch, self.tile))
        operations: list[Operation] = []
        for (matrix, one), ((term,), (depth,)), (row, column) in combinations(matrices, parts, lower):
            starts = *matrix, row * side, column * side, term
            shape = *one, *(min(side, length - start) for start in starts[-3:-1]), depth
            scratch = scratch_for(shape, row, column)
            if row == column:  # as the factor whose channels the kernel takes in their order
                is_row_major = scratch.channels.view.strides[-1] == 1
                operations.append(self._encodings(starts, shape, pass_, scratch)[0 if is_row_major else 1])
            runs = self._multiply(scratch, pass_)
            assert isinstance(runs, MultiplyRuns)
            operations.append(replace(runs, matrices=runs.matrices ^ swaps))
            operations += self._reconstruct(starts[:-1], shape[:-1], pass_, scratch, not term, term + depth == k)
        assert self.product.dest
        return [*operations, *mirror_copies(self.product.dest, swaps, side)]


def _moved(nbytes: int, ref: Ref) -> Ref:
    return ref.seen_as(ref.view._replace(offset=ref.view.offset + nbytes // ref.type.size))
