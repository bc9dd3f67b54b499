"""When the long-k kernel applies, and its tiles. Nothing here needs a GPU."""

from itertools import product as combinations
from math import prod

from distgemm.backends.cuda.sources import Source, specialised
from distgemm.model import elements as el
from distgemm.model.operations import PLAIN, Multiply
from distgemm.model.precision import FAST_MODES, Precision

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
    target = product.target
    is_plain = product.epilogue == PLAIN and not product.accumulate and not target.conjugated
    return is_plain and target.type is product.a.type and suits(product, precision, version)


def is_fastest(product: Multiply) -> bool:
    """Where cuBLAS's tiles would be more than half empty."""
    m, n, k = product.extents[-3:]
    covered = prod(-(-extent // tile) * tile for extent in (m, n) if (tile := _CUBLAS_TILE // (1 + (extent <= 32))))
    return min(m, n) >= 24 and 2 * m * n < covered and k >= SHORTEST_K and prod(product.extents) >= LEAST_WORK


def blocks_per_sm(threads: int) -> int:
    """A thread's tiles need 128 registers."""
    return 2 if threads <= 256 else 1


def design(product: Multiply) -> Source:
    (m, n), type_ = product.extents[-3:-1], product.a.type
    uses_tensor_cores = type_ is el.COMPLEX128
    side, longest, worker_threads = (8, 3, 32) if uses_tensor_cores else (1, 5, 1)

    def grid(tile: tuple[int, ...]) -> tuple[int, int, int]:
        down, across = -(-m // (side * tile[0])), -(-n // (side * tile[1]))
        return down, across, max(128, -(-down * across * worker_threads // 32) * 32)

    def cost(tile: tuple[int, ...]) -> float:
        return grid(tile)[2] * (4 * tile[0] * tile[1] + 2 * sum(tile))

    tile = min(combinations(range(1, longest + 1), repeat=2), key=cost)
    down, across, threads = grid(tile)
    # The pitches keep the rows that a warp reads at once in different banks.
    slab, pitch = (16, 20) if uses_tensor_cores else (32, 33)
    constants = {"M": m, "N": n, "TM": tile[0], "TN": tile[1], "DOWN": down, "ACROSS": across, "THREADS": threads}
    constants |= {"SLAB": slab, "PITCH": pitch, "TENSOR_CORES": uses_tensor_cores}
    constants |= {"BLOCKS_PER_SM": blocks_per_sm(threads)}
    constants |= {"CONJUGATES_A": product.a.conjugated, "CONJUGATES_B": product.b.conjugated}
    for names, ref in (("A_ROW A_STEP", product.a), ("B_STEP B_ROW", product.b), ("D_ROW D_COLUMN", product.target)):
        constants |= dict(zip(names.split(), ref.view.strides[-2:]))
    shared_bytes = 2 * (down * tile[0] + across * tile[1]) * side * pitch * type_.size
    return Source(specialised("deep.cu", {"Math": type_}, constants), "deep", threads, shared_bytes)
