"""The entry for a very tall matrix times a tiny one, such as V·X of a block of vectors."""

from typing import TYPE_CHECKING

from distgemm.backends.blas import transposed_product
from distgemm.backends.cuda.entries.small import SmallEntry
from distgemm.backends.protocols import Launch
from distgemm.backends.rules import Figure
from distgemm.backends.workload import Workload, smaller
from distgemm.cluster.machine import Machine
from distgemm.ir.operations import Multiply
from distgemm.layout.view import View
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType

if TYPE_CHECKING:
    from distgemm.backends.cuda.card import Card

FEWEST_ROWS = 1 << 17  # below this cuBLAS takes little more than a launch
# Of the tiny matrix. Beyond these the library is as fast, and in float64 its tensor cores get there sooner.
_THIN_SIDE, _LONGEST_SIDE, LONGEST_FLOAT64_SIDE, BYTES_LIMIT = 24, 64, 32, 8 << 10
_RUN_BYTES, _SHORTEST_RUN, _LONGEST_RUN = 8192, 16, 512
_SLOWDOWN = 1.1  # beside the model of batches, on an H100


class TallEntry(SmallEntry):
    """Runs of rows make a batch of small matrices, which share the tiny one. The `small` kernel takes that."""

    name = "tall"
    example = el.FLOAT64, (1, 2_000_003, 3, 5)

    def suits(self, a: ElementType, b: ElementType, batch: Figure, m: Figure, n: Figure, k: Figure) -> Figure:
        is_tall = (m >= FEWEST_ROWS) | (n >= FEWEST_ROWS)
        if is_tall is False or not (a is b is self.setup.precision.sums and a in el.BLAS_TYPES):
            return False
        width, longest = smaller(m, n), LONGEST_FLOAT64_SIDE if a is el.FLOAT64 else _LONGEST_SIDE
        is_tiny = (width <= longest) & (k <= longest) & (width * k * a.size < BYTES_LIMIT)
        return is_tall & is_tiny & ((width <= _THIN_SIDE) | (k <= _THIN_SIDE)) & (batch == 1)

    def seconds(self, work: Workload, machine: Machine) -> Figure:
        width = smaller(work.m, work.n)
        run = 2 * _RUN_BYTES / ((width + work.k) * work.a.size)
        runs = work._replace(batch=work.m * work.n / width / run, m=run, n=width)
        return _SLOWDOWN * super().seconds(runs, machine)

    def bind(self, product: Multiply, card: "Card", overlaps_comm: bool) -> Launch:
        from distgemm.backends.cuda.kernels.elementwise import in_turn
        from distgemm.backends.cuda.kernels.launchers import bind_small

        _, m, n, k = product.extents
        if m < n:
            product, m, n = transposed_product(product), n, m
        # A power of two keeps every run as aligned as the first.
        run = 1 << (2 * _RUN_BYTES // ((n + k) * product.a.type.size)).bit_length() - 1
        count, rest = divmod(m, run := min(max(run, _SHORTEST_RUN), _LONGEST_RUN))
        config = self.setup.config
        parts = [(_runs(product, 0, count, run), config.is_planned), (_runs(product, m - rest, 1, rest), False)]
        return in_turn(
            [bind_small(each, card, config.alignments, is_exact) for each, is_exact in parts if each.dest.view.size]
        )


def _runs(product: Multiply, first: int, count: int, rows: int) -> Multiply:
    def cut(view: View) -> View:
        _, down, across = view.strides
        return View(view.offset + first * down, (count, rows, view.shape[2]), (rows * down, down, across))

    offset, (_, k, n), (_, *strides) = product.b.view
    shared = View(offset, (count, k, n), (0, *strides))
    return product.with_views(cut(product.a.view), shared, [cut(ref.view) for ref in product.results])
