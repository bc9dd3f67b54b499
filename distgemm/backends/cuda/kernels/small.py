"""The tiles and shared-memory layout of the small-matrix kernel for one exact shape. Nothing here needs a GPU."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product as combinations
from math import gcd
from typing import NamedTuple

from distgemm.backends.cuda.jit.background import yield_to_callers
from distgemm.backends.cuda.jit.sources import KERNELS, Design, Source, specialised
from distgemm.backends.rules import VECTOR_BYTES, Alignments, alignment
from distgemm.ir.operations import Multiply
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.precision import addend_type
from distgemm.problem.refs import Ref
from distgemm.quantities import ceil_div, round_up

THREADS = 128
_GROUP_BYTES = 16 << 10  # small enough for many blocks on an SM, so that some load while others multiply
_ACCUMULATOR_BYTES = 256  # of one thread's tile


class MatrixBatch(NamedTuple):
    """How a batch of matrices lies in global memory."""

    shape: tuple[int, ...]  # rows, columns
    strides: tuple[int, ...]  # batch, row, column
    alignment: int  # of the first matrix, in elements

    @property
    def fast_axis(self) -> int:
        """The axis of a matrix along which it is copied."""
        (rows, columns), (_, row, column) = self.shape, self.strides
        return 0 if columns == 1 or (rows > 1 and 0 < abs(row) < abs(column)) else 1

    def copy_strides(self, fast: int) -> tuple[int, int, int]:
        """The strides of a matrix, of a line along axis `fast`, and of an element in that line."""
        lines, run = self.shape[1 - fast], self.shape[fast]
        return self.strides[0], self.strides[2 - fast] if lines > 1 else run, self.strides[1 + fast] if run > 1 else 1


class SmallProduct(NamedTuple):
    """Everything that the exact kernel is compiled for: a product less its batch count and its addresses."""

    input: ElementType
    dest: ElementType
    a: MatrixBatch
    b: MatrixBatch
    d: MatrixBatch
    c: MatrixBatch | None
    conjugates: tuple[bool, bool]
    scaled: bool


def describe(product: Multiply, alignments: Alignments) -> SmallProduct:
    def matrices(ref: Ref) -> MatrixBatch:
        aligned = min(alignment(ref, alignments), VECTOR_BYTES) // ref.type.size
        return MatrixBatch(ref.view.shape[1:], ref.view.strides, aligned)

    a, b, d = product.a, product.b, product.dest
    c = d if product.accumulate else product.epilog.c
    operands = matrices(a), matrices(b), matrices(d), matrices(c) if c else None
    return SmallProduct(a.type, d.type, *operands, (a.conjugated, b.conjugated), product.epilog.scaled)


def small_source(
    name: str, input_: ElementType, dest: ElementType, constants: dict[str, int], shared_bytes: int
) -> Source:
    """The source of the exact or the generic kernel. It is strict, so that the two round alike."""
    files = [KERNELS + file for file in ("products.cuh", "operands.cuh", "small.cuh", f"{name}.cu")]
    types = dict.fromkeys(("Input", "TypeA", "TypeB"), input_) | {"Dest": dest}
    types |= dict.fromkeys(("Math", "Finish"), addend_type(input_))
    text = specialised(files, types, constants | {"THREADS": THREADS})
    return Source(text, name, THREADS, shared_bytes, is_strict=True)


class _Layout(NamedTuple):
    """How a group of matrices is copied, and how it lies in shared memory."""

    fast_axis: int
    levels: tuple[int, int, int]  # blocks, lines in a block, elements in a line
    lanes: int
    pitches: tuple[int, int]  # of a block and of a line
    strides: tuple[int, int, int]  # of a matrix, a row and a column

    @property
    def elements(self) -> int:
        return self.levels[0] * self.pitches[0]


def _layouts(operands: Sequence[MatrixBatch], group: int, is_input: bool) -> Iterator[_Layout]:
    """The ways to copy `operands`, which have one shape, with the same index arithmetic."""
    lead = operands[0]
    fast = lead.fast_axis
    count = 1 if is_input and not lead.strides[0] else group
    lines, run = lead.shape[1 - fast], lead.shape[fast]

    def layout(levels: tuple[int, int, int], lanes: int, pitches: tuple[int, int], matrix: int, line: int) -> _Layout:
        strides = (matrix * (count > 1), *((line, 1) if fast else (1, line)))
        return _Layout(fast, levels, lanes, pitches, strides)

    batch_strides, line_strides, steps = zip(*(each.copy_strides(fast) for each in operands))
    widest = gcd(*(each.alignment for each in operands)) if set(steps) == {1} else 1
    size = lines * run
    if set(steps) == {1} and set(line_strides) == {run}:
        if set(batch_strides) == {size}:
            yield layout((1, 1, count * size), gcd(widest, count * size), (count * size,) * 2, size, run)
        lanes = gcd(widest, size, *batch_strides)
        for pad in range(0, 8, lanes):
            yield layout((count, 1, size), lanes, (size + pad,) * 2, size + pad, run)
    lanes = gcd(widest, run, *line_strides, *batch_strides)
    for line_pad, pad in combinations(range(0, 5, lanes), (0, lanes, 2 * lanes, 4 * lanes)):
        pitch = lines * (run + line_pad) + pad
        yield layout((count, lines, run), lanes, (pitch, run + line_pad), pitch, run + line_pad)


def _wavefronts(offsets: Sequence[int], itemsize: int) -> int:
    """The passes that shared memory needs for a warp's accesses: 128 bytes each, one word from each bank."""
    unit = max(itemsize, 4)
    banks = 128 // unit
    words = [offset * itemsize // unit for offset in offsets]
    groups = (set(words[start : start + banks]) for start in range(0, len(words), banks))
    return sum(max(Counter(word % banks for word in group).values()) for group in groups)


def _tile(m: int, n: int, k: int, math: ElementType, itemsize: int) -> tuple[int, ...]:
    """The tile with the fewest instructions that keeps a block's threads busy, and the matrices in a group."""
    matrix_bytes = (m * k + k * n) * itemsize + m * n * math.size
    most = max(1, _GROUP_BYTES // matrix_bytes)

    def cost(choice: tuple[int, ...]) -> float:
        rows, columns, group = choice
        tasks = group * ceil_div(m, rows) * ceil_div(n, columns)
        arithmetic = rows * columns * (4 if math.is_complex else 1) * (2 if math.real is el.FLOAT64 else 1)
        loads = (rows + columns) * max(2, itemsize)
        warps = ceil_div(tasks, 32)
        # Idle warps cost no issue slots, but the block holds its memory for longer.
        return (k * (arithmetic + loads) + 30) * (warps + round_up(warps * 32, THREADS) / 32) / group

    sides = [sorted({ceil_div(extent, parts) for parts in range(1, extent + 1)} & set(range(9))) for extent in (m, n)]
    # A multiple of 8 matrices of any size is a whole number of vectors.
    groups = (
        {most // 8 * 8, most // 8 * 8 + 8}
        if most >= 8
        else {each for each in (1, 2, 4, 8) if most <= 2 * each <= 4 * most}
    )
    groups = {each for each in groups if each == 1 or each * matrix_bytes <= 2.5 * _GROUP_BYTES}
    choices = (
        each for each in combinations(*sides, sorted(groups)) if each[0] * each[1] * math.size <= _ACCUMULATOR_BYTES
    )
    return min(choices, key=cost)


@lru_cache(maxsize=256)
def design(product: SmallProduct) -> Design:
    math, (m, k), n = addend_type(product.input), product.a.shape, product.b.shape[1]
    tile_rows, tile_columns, group = _tile(m, n, k, math, product.input.size)
    down, across = ceil_div(m, tile_rows), ceil_div(n, tile_columns)
    warp = [
        (task // (down * across), task // across % down, task % across)
        for task in range(min(32, group * down * across))
    ]
    constants = {"M": m, "N": n, "K": k, "TM": tile_rows, "TN": tile_columns, "GROUP": group}
    constants |= {"UNROLL": k if k * tile_rows * tile_columns <= 256 and k <= 32 else 4}
    constants |= {"CONJUGATES_A": product.conjugates[0], "CONJUGATES_B": product.conjugates[1]}
    constants |= {"SCALED": product.scaled, "HAS_C": product.c is not None}

    start = 0
    for letters, operands, itemsize, accesses, used in (
        ("A", [product.a], product.input.size, k * tile_rows, (1, 1, 0)),
        ("B", [product.b], product.input.size, k * tile_columns, (1, 0, 1)),
        ("DC", [product.d, product.c or product.d], math.size, tile_rows * tile_columns, (1, 1, 1)),
    ):

        def cost(
            layout: _Layout, itemsize: int = itemsize, accesses: int = accesses, used: tuple[int, ...] = used
        ) -> float:
            yield_to_callers()
            offsets = [sum(i * stride * on for i, stride, on in zip(task, layout.strides, used)) for task in warp]
            reading = _wavefronts(offsets, itemsize) * accesses * group * down * across / len(warp)
            blocks, lines, run = layout.levels
            copying = blocks * lines * run / layout.lanes / 32 * (2 + (blocks > 1) + (lines > 1))
            return reading + copying + layout.elements * itemsize / 64

        layout = min(_layouts(operands, group, letters != "DC"), key=cost)
        for letter, operand in zip(letters, operands):
            constants |= {f"{letter}_{name}": value for name, value in _geometry(layout, operand, start).items()}
        start += round_up(layout.elements * itemsize, VECTOR_BYTES)
    return Design(small_source("small", product.input, product.dest, constants, start), group)


def _geometry(layout: _Layout, operand: MatrixBatch, start: int) -> dict[str, int]:
    """The macros that small.cu has for one operand."""
    blocks, lines, run = layout.levels
    matrix, line, step = operand.copy_strides(layout.fast_axis)
    return {
        "BLOCKS": blocks,
        "LINES": lines,
        "RUN": run,
        "LANES": layout.lanes,
        "MATRIX_ELEMENTS": operand.shape[0] * operand.shape[1],
        "GLOBAL_MATRIX": matrix,
        "GLOBAL_BLOCK": matrix,
        "GLOBAL_LINE": line,
        "GLOBAL_STEP": step,
        "SHARED_BLOCK": layout.pitches[0],
        "SHARED_LINE": layout.pitches[1],
        "SHARED_MATRIX": layout.strides[0],
        "ROW": layout.strides[1],
        "COLUMN": layout.strides[2],
        "START": start,
    }
