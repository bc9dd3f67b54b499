"""The programs that let the guard read A and B where they lie. Only its sums over each line cross ranks."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from distgemm.compiler.cost.moves import Target
from distgemm.compiler.memory import MOST_STEPS, RANGES, SUMMED, Need, guard_bytes, kept_buffers
from distgemm.compiler.schedule.search import refusal
from distgemm.emulation.error_bound import Field, RangeStats
from distgemm.emulation.operations import RowScales, RowStats
from distgemm.ir.operations import ApplyEpilog, Queue, Ref
from distgemm.ir.program import Builder, LocalTile, Program
from distgemm.layout.distribution import Axis, Distribution, Holding
from distgemm.layout.indices import IndexSet, Region, Shape, intersect, lengths, volume, whole
from distgemm.layout.view import View, blocks
from distgemm.problem.elements import FLOAT64, opaque_type
from distgemm.problem.operands import Operand
from distgemm.problem.problem import Problem
from distgemm.problem.redistribution import Redistribution
from distgemm.problem.result import Result

_WORD = opaque_type(np.dtype(np.int64))
_MOST_LINES = 1 << 18
_MOST_STAGED_BYTES = 256 << 20
BYTES_PER_LINE = 512  # of the tables in the workspace, and of the host's arithmetic on them


class Block(NamedTuple):
    """Consecutive lines of an operand, and one rank's programs. Their workspaces start with the buffer "table"."""

    shape: Shape  # the batch axes, then the lines
    mine: Region  # positions in the block
    rounds: list[Program]  # over its part of the lines; none if it has no part
    judgement: Program  # of all the lines


def summed_first(problem: Problem) -> tuple[Problem, list[Redistribution]]:
    """The problem with each Partial factor summed into stripes beforehand, and the moves that do so.

    The guard must see the very values that are multiplied, and two sums of the same addends may round differently.
    """
    redistributions, factors = [], {}
    for factor in (problem.a, problem.b):
        if factor.distribution.holding is Holding.ADDENDS:
            stripes = _divided(factor.distribution.shape, whole(factor.distribution.shape), problem.ranks)
            views = (View.dense(tuple(shape), factor.order) for shape in stripes.lengths.T.tolist())
            refs = tuple(Ref(factor.name + SUMMED, factor.type, view) if view.size else None for view in views)
            summed = replace(factor, distribution=stripes, refs=refs, stored=factor.type, snapshots=frozenset())
            factors[factor.name] = summed
            redistributions.append(Redistribution(factor, Result(summed, (), (None,) * problem.ranks)))
    return replace(problem, a=factors.get("a", problem.a), b=factors.get("b", problem.b)), redistributions


def check_guard_fits(problem: Problem, target: Target) -> None:
    """Refuses a limit that is too low for the guard, and names one that is enough for the product too."""
    left = target.memory_limit - sum(kept_buffers(problem).values())
    if left < guard_bytes(problem):
        raise refusal(problem, replace(target, memory_limit=left))


def limit_beside(kept: dict[str, int], limit: int) -> int:
    """What the kept buffers leave of the memory limit."""
    if 4 * sum(kept.values()) > 3 * limit:
        raise Need().refusal(sum(kept.values()), limit)
    return limit - sum(kept.values())


def _divided(shape: Shape, region: Region, ranks: int) -> Distribution:
    cut = int(np.argmax(lengths(region)))
    axes = [Axis.same(indices, ranks) for indices in region]
    axes[cut] = Axis.listed([region[cut].piece(rank, ranks) for rank in range(ranks)])
    return Distribution(shape, axes)


def survey(problem: Problem, rank: int, limit: int) -> Iterator[Block]:
    """Every rank gets the same blocks."""
    is_first = True
    for side, factor in enumerate((problem.a, problem.b)):
        first_line, spread = 0, RANGES.seen_as(View.dense(RANGES.view.shape[1:], offset=side * len(RangeStats._fields)))
        for shape, mine, rounds in _rounds_in_blocks(factor, rank, limit):
            builder, table = _builder(rank, (prod(shape),))
            if is_first:
                builder.emit(ApplyEpilog(None, RANGES), Queue.COMPUTE)
            norms = Ref(problem.norms[side].name, FLOAT64, View.dense((prod(shape),), offset=first_line))
            builder.emit(RowScales(table, norms, spread, problem.extents[-1]), Queue.COMPUTE)
            yield Block(shape, mine, rounds, builder.program)
            first_line, is_first = first_line + prod(shape), False


def _builder(rank: int, lines: Shape) -> tuple[Builder, Ref]:
    builder = Builder(rank, overlap=False)
    builder.phase = "guard"
    return builder, builder.program.reserve(Ref("table", _WORD, View.dense((len(Field), *lines))))


def _rounds_in_blocks(factor: Operand, rank: int, limit: int) -> Iterator[tuple[Shape, Region, list[Program]]]:
    factor = factor.reshaped(len(factor.axes), transpose=factor.name == "b")
    shape, ref = factor.distribution.shape, factor.refs[rank]
    most_lines = max(1, min(_MOST_LINES, limit // 2 // BYTES_PER_LINE))
    for starts, extents in blocks(shape[:-1], most_lines):
        region = tuple(IndexSet.span(i, i + n) for i, n in zip((*starts, 0), (*extents, shape[-1])))
        own = factor.distribution.region(rank)
        if factor.distribution.holding is Holding.REPLICAS:
            read = _divided(shape, region, factor.distribution.ranks).region(rank)
        else:
            read = intersect(own, region)
        source = LocalTile(ref, own).view(read) if ref and volume(read) else None
        rounds = [_round(factor, source, rank, limit // 4, is_second) for is_second in (False, True)] if source else []
        mine = tuple(block.positions(indices) for block, indices in zip(region[:-1], read))
        yield extents, mine, rounds


def _round(factor: Operand, source: Ref, rank: int, room: int, is_second: bool) -> Program:
    shape = source.view.shape
    builder, table = _builder(rank, shape[:-1])
    if not is_second:
        builder.emit(ApplyEpilog(None, table._replace(type=FLOAT64)), Queue.COMPUTE)
    # What is uploaded, and what is rounded to type_a or type_b, passes through the workspace in chunks.
    stages = {"upload": source.type} if source.on_host else {}
    stages |= {} if factor.type.holds(source.type) else {"rounded": factor.type}
    staged = sum(type_.size for type_ in stages.values())
    most = max(1, min(room, _MOST_STAGED_BYTES) // staged) if staged else prod(shape)
    if prod(shape) > most * MOST_STEPS:
        raise Need().refusal(3 * staged * prod(shape) // MOST_STEPS, 4 * room)

    order = source.view.order
    for starts, extents in blocks(shape, most, order):
        chunk = LocalTile(source._replace(conjugated=False, view=source.view.window(starts, extents)), whole(extents))
        for name, type_ in stages.items():
            staging = builder.scratch(name, type_, chunk.region, order)
            builder.copy(chunk, staging, chunk.region)
            chunk = staging
        sums = table.seen_as(table.view.window((0, *starts[:-1]), (len(Field), *extents[:-1])))
        builder.emit(RowStats(chunk.ref, sums, is_second), Queue.COMPUTE)
    return builder.program
