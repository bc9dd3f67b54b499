"""The arguments of the small-matrix kernel that serves every shape. Nothing here needs a GPU.

Each new shape runs this code, so tiles and paddings follow from rules where `small.design` searches.
"""

from functools import cache
from typing import NamedTuple

from distgemm.backends.cuda.jit.sources import Source
from distgemm.backends.cuda.kernels.small import THREADS, MatrixBatch, SmallProduct, small_source
from distgemm.backends.rules import VECTOR_BYTES
from distgemm.problem.elements import ElementType
from distgemm.problem.precision import addend_type
from distgemm.quantities import ceil_div, round_up

_GROUP_BYTES = 24 << 10
_MOST_GROUP_BYTES = 40 << 10  # padding adds up to half
_MOST_SHARED_BYTES = 64 << 10
_FEWEST_BLOCKS = 256  # a short batch is spread over the card
_TILES = (1, 1), (2, 2), (4, 2), (4, 4)  # as in small_generic.cu
_ACCUMULATOR_BYTES = 128  # of one thread's tile


class Variant(NamedTuple):
    """The kernel for one pair of types."""

    source: Source
    math: ElementType
    lanes: int  # elements in a vector
    tiles: list[tuple[int, int, int]]  # rows, columns, and instructions for each term


class GenericDesign(NamedTuple):
    source: Source
    group: int  # matrices for each block
    shared_bytes: int
    words: list[int]  # of the kernel's Arguments, after those that small.cu has too


@cache
def variant(input_: ElementType, dest: ElementType) -> Variant:
    math, lanes = addend_type(input_), min(4, VECTOR_BYTES // input_.size)
    source = small_source("small_generic", input_, dest, {"LANES": lanes}, _MOST_SHARED_BYTES)
    arithmetic, load = math.size // 4 * (1 + math.is_complex), 2 + math.size // 2
    tiles = [
        (rows, columns, rows * columns * arithmetic + (rows + columns) * load)
        for rows, columns in _TILES
        if rows * columns * math.size <= _ACCUMULATOR_BYTES
    ]
    return Variant(source, math, lanes, tiles)


def design(product: SmallProduct, batch: int) -> GenericDesign:
    source, math, lanes, tiles = variant(product.input, product.dest)
    (m, k), n, itemsize = product.a.shape, product.b.shape[1], product.input.size
    group = _group((m * k + k * n) * itemsize + m * n * math.size, batch, lanes)
    rows, columns = _tile(m, n, k, group, tiles)
    down, across = ceil_div(m, rows), ceil_div(n, columns)
    words = [m, n, k, group]
    words += rows * columns, down, across, _reciprocal(down * across), _reciprocal(across)

    start = 0
    strides: list[int] = []
    for operands, size, is_shared in (
        ((product.a,), itemsize, not product.a.strides[0]),
        ((product.b,), itemsize, not product.b.strides[0]),
        ((product.d, product.c or product.d), math.size, False),
    ):
        layout, global_strides, elements = _layout(operands, group, is_shared, lanes)
        words += *layout, start
        strides += global_strides
        start += round_up(elements * size, VECTOR_BYTES)
    return GenericDesign(source, group, start, words + strides)


def _reciprocal(divisor: int) -> int:
    return ceil_div(1 << 31, divisor)


def _group(matrix_bytes: int, batch: int, lanes: int) -> int:
    """The matrices for each block. `lanes` matrices of any size are a whole number of vectors."""
    most = min(_GROUP_BYTES // matrix_bytes, batch // _FEWEST_BLOCKS) or 1
    if most >= lanes:
        return most - most % lanes
    return lanes if lanes * matrix_bytes <= _MOST_GROUP_BYTES and 2 * most >= lanes else most


def _tile(m: int, n: int, k: int, group: int, tiles: list[tuple[int, int, int]]) -> tuple[int, int]:
    """The tile with the fewest instructions. An idle warp counts half, since its block still holds shared memory."""
    costs = []
    for rows, columns, per_term in tiles:
        tasks = group * ceil_div(m, rows) * ceil_div(n, columns)
        threads = round_up(tasks, 32) + round_up(tasks, THREADS)
        costs.append((threads * (k * per_term + 40 + 5 * rows * columns), rows, columns))
    return min(costs)[1:]


def _layout(
    operands: tuple[MatrixBatch, ...], group: int, is_shared: bool, lanes: int
) -> tuple[tuple[int, ...], list[int], int]:
    """The kernel's Layout for operands of one shape, their Strides, and the elements of shared memory."""
    lead = operands[0]
    fast = lead.fast_axis
    lines, run = lead.shape[1 - fast], lead.shape[fast]
    size = lines * run

    strides: list[int] = []
    is_dense = True
    in_lines = in_matrices = in_groups = True  # whether these are whole, aligned vectors
    for operand in operands:
        matrix, line, step = operand.copy_strides(fast)
        strides += matrix, line, step
        is_dense = is_dense and step == 1 and line == run and matrix == size
        is_aligned = step == 1 and operand.alignment >= lanes
        in_lines = in_lines and is_aligned and not (run | line | matrix) % lanes
        in_matrices = in_matrices and is_aligned and line == run and not (size | matrix) % lanes
        in_groups = in_groups and is_aligned and is_dense and not group * size % lanes

    # A pitch of an odd number of vectors, or of elements, keeps neighbours in different banks.
    if in_lines:
        line_pitch = run | lanes
        matrix_pitch = lines * line_pitch | lanes
    elif in_matrices:
        line_pitch, matrix_pitch = run, size | lanes
    elif in_groups or (is_dense and run % 2):
        line_pitch, matrix_pitch = run, size
    else:
        line_pitch = run | 1
        matrix_pitch = lines * line_pitch | 1
    row, column = (line_pitch, 1) if fast else (1, line_pitch)
    divisors = size, _reciprocal(size), run, _reciprocal(run)
    pitches = 0 if is_shared else matrix_pitch, line_pitch, row, column
    elements = matrix_pitch if is_shared else group * matrix_pitch
    has_vectors, is_flat = in_lines or in_matrices or in_groups, is_dense and matrix_pitch == size
    return (*divisors, *pitches, has_vectors, is_flat), strides, elements
