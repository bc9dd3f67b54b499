"""The programs that let the guard read A and B where they lie. Only its sums over each line cross ranks."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from distgemm.compiler.memory import MOST_STEPS, MemoryNeed
from distgemm.compiler.target import Target
from distgemm.emulation.error_bound import Field, RangeStats, bounds_each_part
from distgemm.emulation.merging import with_one_summed_axis
from distgemm.emulation.operations import RowScales, RowStats
from distgemm.emulation.preparation import RANGES, divided
from distgemm.emulation.problem import EmulatedProblem
from distgemm.ir.buffers import BufferId, Use
from distgemm.ir.builder import Builder, LocalTile
from distgemm.ir.operations import ApplyEpilog, Queue
from distgemm.ir.program import Program
from distgemm.layout.distribution import Holding
from distgemm.layout.indices import IndexSet, Region, Shape, intersect, volume, whole
from distgemm.layout.view import View, blocks
from distgemm.problem.elements import FLOAT64, opaque_type
from distgemm.problem.operands import Operand
from distgemm.problem.refs import Ref

TABLE = BufferId(Use.TABLE)
WORD = opaque_type(np.dtype(np.int64))
_MOST_LINES = 1 << 18
_MOST_STAGED_BYTES = 256 << 20
BYTES_PER_LINE = 512  # of the tables in the workspace, and of the host's arithmetic on them


class Block(NamedTuple):
    """Consecutive lines of an operand, and one rank's programs. Their workspaces start with TABLE."""

    shape: Shape  # the batch axes, then the lines
    mine: Region  # positions in the block
    rounds: list[Program]  # over its part of the lines; none if it has no part
    scaling: Program  # of all the lines


def guard_blocks(problem: EmulatedProblem, rank: int, target: Target) -> Iterator[Block]:
    """The blocks of A's lines, then of B's. Every rank gets the same."""
    is_first, outer, by_parts = True, problem.axes.m, bounds_each_part(problem.precision)
    for side, factor in enumerate((problem.a, problem.b)):
        first_line, ranges = 0, RANGES.seen_as(View.dense(RANGES.view.shape[1:], offset=side * len(RangeStats._fields)))
        for shape, mine, rounds in _rounds_in_blocks(_by_lines(factor, outer), outer + 1, by_parts, rank, target):
            builder, table = _builder(rank, (prod(shape),))
            if is_first:
                builder.emit(ApplyEpilog(None, RANGES), Queue.COMPUTE)
            norms = Ref(factor.scales[0].name, FLOAT64, View.dense((prod(shape),), offset=first_line))
            builder.emit(RowScales(table, norms, ranges, problem.k * (1 + by_parts)), Queue.COMPUTE)
            yield Block(shape, mine, rounds, builder.program)
            first_line, is_first = first_line + prod(shape), False


def _builder(rank: int, lines: Shape) -> tuple[Builder, Ref]:
    builder = Builder(rank, overlap=False)
    builder.phase = "guard"
    return builder, builder.program.reserve(TABLE, Ref(TABLE.name, WORD, View.dense((len(Field), *lines))))


def _by_lines(factor: Operand, outer: int) -> Operand:
    """The factor with its summed axes last."""
    last = len(factor.axes) - 1
    return factor if factor.name == "a" else factor.permuted([*range(outer), last, *range(outer, last)])


def _rounds_in_blocks(
    factor: Operand, lines: int, by_parts: bool, rank: int, target: Target
) -> Iterator[tuple[Shape, Region, list[Program]]]:
    """`lines` is the number of axes before the summed ones."""
    shape, ref = factor.distribution.shape, factor.refs[rank]
    most_lines = max(1, min(_MOST_LINES, target.memory_limit // 2 // BYTES_PER_LINE))
    for starts, extents in blocks(shape[:lines], most_lines):
        region = (*(IndexSet.span(i, i + n) for i, n in zip(starts, extents)), *whole(shape[lines:]))
        own = factor.distribution.region(rank)
        if factor.distribution.holding is Holding.REPLICAS:
            read = divided(shape, region, factor.distribution.ranks).region(rank)
        else:
            read = intersect(own, region)
        source = LocalTile(ref, own).view(read) if ref and volume(read) else None
        rounds = [_round(factor, source, lines, by_parts, rank, target, each) for each in (False, True) if source]
        mine = tuple(block.positions(indices) for block, indices in zip(region[:lines], read))
        yield extents, mine, rounds


def _round(
    factor: Operand, source: Ref, lines: int, by_parts: bool, rank: int, target: Target, is_second: bool
) -> Program:
    shape = source.view.shape
    builder, table = _builder(rank, shape[:lines])
    if not is_second:
        builder.emit(ApplyEpilog(None, table._replace(type=FLOAT64)), Queue.COMPUTE)
    # What is uploaded, and what is rounded to type_a or type_b, passes through the workspace in chunks.
    stages = {Use.UPLOAD: source.type} if source.on_host else {}
    stages |= {} if factor.type.holds(source.type) else {Use.ROUNDED: factor.type}
    staged = sum(type_.size for type_ in stages.values())
    most = max(1, min(target.memory_limit // 4, _MOST_STAGED_BYTES) // staged) if staged else prod(shape)
    if prod(shape) > most * MOST_STEPS:
        raise MemoryNeed(target).refusal(3 * staged * prod(shape) // MOST_STEPS)

    order = source.view.order
    for starts, extents in blocks(shape, most, order):
        chunk = LocalTile(source._replace(conjugated=False, view=source.view.window(starts, extents)), whole(extents))
        for use, type_ in stages.items():
            staging = builder.scratch(BufferId(use), type_, chunk.region, order)
            builder.copy(chunk, staging, chunk.region)
            chunk = staging
        sums = table.seen_as(table.view.window((0, *starts[:lines]), (len(Field), *extents[:lines])))
        for (terms,) in with_one_summed_axis([chunk.ref], len(shape) - lines):
            for values in real_parts(terms) if by_parts and terms.type.is_complex else [terms]:
                builder.emit(RowStats(values, sums, is_second), Queue.COMPUTE)
    return builder.program


def real_parts(lines: Ref) -> list[Ref]:
    """The real and imaginary parts of complex lines, as real lines: in one piece where the values are adjacent."""
    offset, shape, strides = lines.view
    parts = View(2 * offset, (*shape, 2), (*(2 * stride for stride in strides), 1))
    return [each for (each,) in with_one_summed_axis([lines._replace(type=lines.type.real, view=parts)], 2)]
