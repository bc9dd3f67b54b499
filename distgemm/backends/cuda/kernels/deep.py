"""The tiles of the long-k kernel. Nothing here needs a GPU."""

from itertools import product as combinations

from distgemm.backends.cuda.jit.sources import KERNELS, Source, specialised
from distgemm.ir.operations import Multiply
from distgemm.problem import elements as el
from distgemm.quantities import ceil_div, round_up


def blocks_per_sm(threads: int) -> int:
    """A thread's tiles need 128 registers."""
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


def resident_blocks(m: int, n: int, type_: el.ElementType) -> int:
    """The blocks that an SM holds at once, of which each computes one m x n result."""
    return blocks_per_sm((_warp_grid if type_ is el.COMPLEX128 else _thread_grid)(m, n)["THREADS"])


def design(product: Multiply) -> Source:
    (m, n), type_ = product.extents[-3:-1], product.a.type
    uses_tensor_cores = type_ is el.COMPLEX128
    constants = (_warp_grid if uses_tensor_cores else _thread_grid)(m, n)
    constants |= {
        "M": m,
        "N": n,
        "TENSOR_CORES": uses_tensor_cores,
        "BLOCKS_PER_SM": blocks_per_sm(constants["THREADS"]),
    }
    constants |= {"CONJUGATES_A": product.a.conjugated, "CONJUGATES_B": product.b.conjugated}
    for names, ref in (("A_ROW A_STEP", product.a), ("B_STEP B_ROW", product.b), ("D_ROW D_COLUMN", product.dest)):
        constants |= dict(zip(names.split(), ref.view.strides[-2:]))
    shared_bytes = constants["STAGES"] * (constants["A_ROWS"] + constants["B_ROWS"]) * constants["PITCH"] * type_.size
    return Source(
        specialised([KERNELS + "products.cuh", KERNELS + "deep.cu"], {"Math": type_}, constants),
        "deep",
        constants["THREADS"],
        shared_bytes,
    )
