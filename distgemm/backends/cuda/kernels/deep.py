"""The tiles of the long-k kernel. Nothing here needs a GPU."""

from functools import cache, lru_cache
from itertools import product as combinations
from typing import NamedTuple

from distgemm.backends.cuda.jit.sources import KERNELS, Design, Source, specialised
from distgemm.ir.operations import Multiply
from distgemm.problem import elements as el
from distgemm.quantities import ceil_div, round_up

LARGEST_SIDE = 80  # of the result
_SHAPE_MACROS = "A_ROW", "A_STEP", "B_STEP", "B_ROW", "D_ROW", "D_COLUMN", "CONJUGATES_A", "CONJUGATES_B"


class DeepProduct(NamedTuple):
    """Everything that the exact kernel is compiled for: a product less its k, its batch and its addresses."""

    type: el.ElementType
    m: int
    n: int
    layout: tuple[int, ...]  # as in _SHAPE_MACROS


def describe(product: Multiply) -> DeepProduct:
    a, b, d = product.a, product.b, product.dest
    layout = *a.view.strides[-2:], *b.view.strides[-2:], *d.view.strides[-2:], a.conjugated, b.conjugated
    return DeepProduct(a.type, d.view.shape[-2], d.view.shape[-1], layout)


def arguments(product: Multiply, described: DeepProduct) -> list[int]:
    """The words of the kernel's Arguments, with zeros for the addresses."""
    inner_batch = (*product.extents[:-3], 1)[1]
    strides = [stride for ref in (product.a, product.b, product.dest) for stride in (*ref.view.strides[:-2], 0)[:2]]
    return [0, 0, 0, product.extents[-1], inner_batch, *strides, described.m, described.n, *described.layout]


def blocks_per_sm(threads: int) -> int:
    """The blocks that an SM has registers for. A thread's tiles need 128."""
    return 2 if threads <= 256 else 1


def _warp_grid(m: int, n: int) -> dict[str, int]:
    """Four warps across, one for each of an SM's tensor cores, with up to 3 x 3 tiles each."""
    rows, columns = ceil_div(m, 8), ceil_div(n, 8)
    down = ceil_div(rows, 3)
    grid = {"TM": ceil_div(rows, down), "TN": ceil_div(columns, 4), "DOWN": down, "ACROSS": 4, "THREADS": 128 * down}
    slab = 32 // blocks_per_sm(grid["THREADS"])  # the longest that fits, since each costs a barrier
    grid |= {"STAGES": 2, "FETCH_TURNS": slab * 3 // 16}
    # The pitch keeps the rows that a warp reads at once in different banks.
    return grid | {"A_ROWS": 8 * down * grid["TM"], "B_ROWS": 8 * columns, "SLAB": slab, "PITCH": slab + 4}


def _thread_grid(m: int, n: int) -> dict[str, int]:
    """The threads and their tiles, of up to 5 x 5 elements, that take the fewest instructions."""

    def grid(rows: int, columns: int) -> dict[str, int]:
        down, across = ceil_div(m, rows), ceil_div(n, columns)
        threads = max(128, round_up(down * across, 32))
        tiles = {"TM": rows, "TN": columns, "DOWN": down, "ACROSS": across, "THREADS": threads}
        return tiles | {
            "A_ROWS": down * rows,
            "B_ROWS": across * columns,
            "SLAB": 32,
            "PITCH": 33,
            "STAGES": 2,
            "FETCH_TURNS": 1,
        }

    def instructions(each: dict[str, int]) -> int:
        return each["THREADS"] * (4 * each["TM"] * each["TN"] + 2 * (each["TM"] + each["TN"]))

    return min((grid(*tile) for tile in combinations(range(1, 6), repeat=2)), key=instructions)


@lru_cache(maxsize=1024)
def _grid(m: int, n: int, type_: el.ElementType) -> dict[str, int]:
    return (_warp_grid if type_ is el.COMPLEX128 else _thread_grid)(m, n)


def resident_blocks(m: int, n: int, type_: el.ElementType) -> int:
    """The blocks that an SM holds at once, of which each computes one m x n result."""
    return blocks_per_sm(_grid(m, n, type_)["THREADS"])


def design(product: DeepProduct) -> Design:
    macros = dict(zip(_SHAPE_MACROS, product.layout, strict=True))
    return Design(_source(product.m, product.n, product.type, macros | {"GENERIC": False}))


@cache
def generic_source(type_: el.ElementType) -> Source:
    """The kernel that serves every shape. It has the grid of the largest, and skips what it can of it."""
    return _source(LARGEST_SIDE, LARGEST_SIDE, type_, {"GENERIC": True})


def _source(m: int, n: int, type_: el.ElementType, macros: dict[str, int]) -> Source:
    grid = _grid(m, n, type_)
    constants = grid | macros | {"MOST_M": m, "MOST_N": n, "TENSOR_CORES": type_ is el.COMPLEX128}
    constants["BLOCKS_PER_SM"] = blocks_per_sm(grid["THREADS"])
    shared_bytes = grid["STAGES"] * (grid["A_ROWS"] + grid["B_ROWS"]) * grid["PITCH"] * type_.size
    text = specialised([KERNELS + "products.cuh", KERNELS + "deep.cu"], {"Math": type_}, constants)
    return Source(text, "deep", grid["THREADS"], shared_bytes)
