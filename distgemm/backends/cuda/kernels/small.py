"""The tiles and shared-memory layout of the small-matrix kernel. Nothing here needs a GPU."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product as combinations
from math import gcd
from typing import NamedTuple

from distgemm.backends.cuda.jit.sources import KERNELS, Source, specialised
from distgemm.backends.rules import VECTOR_BYTES, Alignments, alignment
from distgemm.ir.operations import Multiply
from distgemm.layout.view import View
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.precision import addend_type
from distgemm.quantities import ceil_div, round_up

THREADS = 128
_GROUP_BYTES = 16 << 10  # small enough for many blocks on an SM, so that some load while others multiply
_ACCUMULATOR_BYTES = 256  # of one thread's tile


class Operand(NamedTuple):
    """One matrix of a batch in global memory."""

    shape: tuple[int, int]
    strides: tuple[int, ...]  # batch, row, column
    alignment: int  # of the first matrix, in elements


class Shape(NamedTuple):
    """Everything that the kernel is compiled for."""

    input: ElementType
    dest: ElementType
    a: Operand
    b: Operand
    d: Operand
    c: Operand | None
    conjugates: tuple[bool, bool]
    scaled: bool


class Design(NamedTuple):
    source: Source
    group: int  # matrices for each block


def shape_of(product: Multiply, alignments: Alignments) -> Shape:
    def operand(number: int) -> Operand:
        ref = refs[number]
        assert ref is not None
        aligned = min(alignment(ref, alignments), VECTOR_BYTES) // ref.type.size
        return Operand((ref.view.shape[1], ref.view.shape[2]), ref.view.strides, aligned)

    refs = product.a, product.b, product.dest, product.dest if product.accumulate else product.epilog.c
    conjugates = product.a.conjugated, product.b.conjugated
    operands = operand(0), operand(1), operand(2), operand(3) if refs[3] else None
    return Shape(product.a.type, product.dest.type, *operands, conjugates, product.epilog.scaled)


class _Layout(NamedTuple):
    """How a group of matrices is copied, and how it lies in shared memory."""

    axes: tuple[int, int]  # of a matrix: the slow one, then the fast one
    levels: tuple[int, int, int]  # blocks, lines in a block, elements in a line
    lanes: int
    pitches: tuple[int, int]  # of a block and of a line
    strides: tuple[int, int, int]  # of a matrix, a row and a column

    @property
    def elements(self) -> int:
        return self.levels[0] * self.pitches[0]


def _layouts(operands: Sequence[Operand], group: int, is_input: bool) -> Iterator[_Layout]:
    """The ways to copy `operands`, which have one shape, with the same index arithmetic."""
    lead = operands[0]
    slow, fast = View(0, lead.shape, lead.strides[1:]).order
    if lead.shape[fast] == 1:
        slow, fast = fast, slow
    count = 1 if is_input and not lead.strides[0] else group
    lines, run = lead.shape[slow], lead.shape[fast]

    def layout(levels: tuple[int, int, int], lanes: int, pitches: tuple[int, int], matrix: int, line: int) -> _Layout:
        strides = (matrix * (count > 1), *((line, 1) if fast else (1, line)))
        return _Layout((slow, fast), levels, lanes, pitches, strides)

    steps = [each.strides[1 + fast] if run > 1 else 1 for each in operands]
    line_strides = [each.strides[1 + slow] if lines > 1 else run for each in operands]
    batch_strides = [each.strides[0] for each in operands]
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
def design(shape: Shape) -> Design:
    math, (m, k), n = addend_type(shape.input), shape.a.shape, shape.b.shape[1]
    tile_rows, tile_columns, group = _tile(m, n, k, math, shape.input.size)
    down, across = ceil_div(m, tile_rows), ceil_div(n, tile_columns)
    warp = [
        (task // (down * across), task // across % down, task % across)
        for task in range(min(32, group * down * across))
    ]
    constants = {"M": m, "N": n, "K": k, "TM": tile_rows, "TN": tile_columns, "GROUP": group, "THREADS": THREADS}
    constants |= {"UNROLL": k if k * tile_rows * tile_columns <= 256 and k <= 32 else 4}
    constants |= {"CONJUGATES_A": shape.conjugates[0], "CONJUGATES_B": shape.conjugates[1]}
    constants |= {"SCALED": shape.scaled, "HAS_C": shape.c is not None}

    start = 0
    for letters, operands, itemsize, accesses, used in (
        ("A", [shape.a], shape.input.size, k * tile_rows, (1, 1, 0)),
        ("B", [shape.b], shape.input.size, k * tile_columns, (1, 0, 1)),
        ("DC", [shape.d, shape.c or shape.d], math.size, tile_rows * tile_columns, (1, 1, 1)),
    ):

        def cost(
            layout: _Layout, itemsize: int = itemsize, accesses: int = accesses, used: tuple[int, ...] = used
        ) -> float:
            offsets = [sum(i * stride * on for i, stride, on in zip(task, layout.strides, used)) for task in warp]
            reading = _wavefronts(offsets, itemsize) * accesses * group * down * across / len(warp)
            blocks, lines, run = layout.levels
            copying = blocks * lines * run / layout.lanes / 32 * (2 + (blocks > 1) + (lines > 1))
            return reading + copying + layout.elements * itemsize / 64

        layout = min(_layouts(operands, group, letters != "DC"), key=cost)
        for letter, operand in zip(letters, operands):
            constants |= {f"{letter}_{name}": value for name, value in _geometry(layout, operand, start).items()}
        start += round_up(layout.elements * itemsize, VECTOR_BYTES)
    types = {"Input": shape.input, "Math": math, "Target": shape.dest}
    return Design(
        Source(
            specialised([KERNELS + "products.cuh", KERNELS + "small.cu"], types, constants), "small", THREADS, start
        ),
        group,
    )


def _geometry(layout: _Layout, operand: Operand, start: int) -> dict[str, int]:
    (slow, fast), (blocks, lines, run) = layout.axes, layout.levels
    return {
        "BLOCKS": blocks,
        "LINES": lines,
        "RUN": run,
        "LANES": layout.lanes,
        "MATRIX_ELEMENTS": operand.shape[0] * operand.shape[1],
        "GLOBAL_MATRIX": operand.strides[0],
        "GLOBAL_BLOCK": operand.strides[0],
        "GLOBAL_LINE": operand.strides[1 + slow],
        "GLOBAL_STEP": operand.strides[1 + fast] if operand.shape[fast] > 1 else 1,
        "SHARED_BLOCK": layout.pitches[0],
        "SHARED_LINE": layout.pitches[1],
        "SHARED_MATRIX": layout.strides[0],
        "ROW": layout.strides[1],
        "COLUMN": layout.strides[2],
        "START": start,
    }
