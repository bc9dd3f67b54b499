"""The entry of the kernel for small complex results with a long k."""

from math import prod

from distgemm.backends.cuda.card import Card
from distgemm.backends.cuda.kernels.deep import resident_blocks
from distgemm.backends.protocols import Launch
from distgemm.ir.operations import PLAIN, Multiply
from distgemm.problem.precision import FAST_MODES, Precision
from distgemm.quantities import ceil_div, round_up

SHORTEST_K = 512
LEAST_WORK = 2**28  # multiply-adds, below which compiling would not pay
_LARGEST_EXTENT = 80
_CUBLAS_TILE = 64


def suits(product: Multiply, precision: Precision, version: tuple[int, int]) -> bool:
    """Whether the kernel can do the product's sums. Its float64 instruction and its shared memory are Hopper's."""
    type_, (m, n) = product.a.type, product.extents[-3:-1]
    return (
        version == (9, 0)
        and type_.is_complex
        and type_ is product.b.type is precision.sums
        and precision.compute not in FAST_MODES
        and max(m, n) <= _LARGEST_EXTENT
        and len(product.extents) <= 5
    )


def can_run(product: Multiply, precision: Precision, version: tuple[int, int]) -> bool:
    dest = product.dest
    is_plain = product.epilog == PLAIN and not product.accumulate and not dest.conjugated
    return is_plain and dest.type is product.a.type and suits(product, precision, version)


def is_fastest(product: Multiply) -> bool:
    """Where cuBLAS's tiles would be more than half empty."""
    m, n, k = product.extents[-3:]
    covered = prod(round_up(extent, tile) for extent in (m, n) if (tile := _CUBLAS_TILE // (1 + (extent <= 32))))
    return min(m, n) >= 24 and 2 * m * n < covered and k >= SHORTEST_K and prod(product.extents) >= LEAST_WORK


class DeepKernel:
    name = "deep"

    def __init__(self, card: Card, precision: Precision) -> None:
        self._card, self._precision = card, precision

    def applies(self, product: Multiply) -> bool:
        return can_run(product, self._precision, self._card.version) and is_fastest(product)

    def k_parts(self, product: Multiply) -> int | None:
        """The fewest parts that fill the last wave of blocks nearly as well as any."""
        if not (suits(product, self._precision, self._card.version) and is_fastest(product)):
            return None
        *batch_axes, m, n, k = product.extents
        batch, wave = prod(batch_axes), self._card.sm_count * resident_blocks(m, n, product.a.type)
        most = max(1, min(k // SHORTEST_K, 4 * wave // batch)) if len(batch_axes) == 1 else 1
        return min(range(1, most + 1), key=lambda parts: ceil_div(batch * parts, wave) * (k / parts + 128))

    def bind(self, product: Multiply, overlaps_comm: bool) -> Launch:
        from distgemm.backends.cuda.kernels.launchers import bind_deep

        return bind_deep(product, self._card)
