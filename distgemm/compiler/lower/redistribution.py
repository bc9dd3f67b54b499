"""`redistribute` as one rank's program: a lone move, in as many chunks as the memory limit asks for."""

from collections.abc import Iterator
from math import prod

import numpy as np

from distgemm.compiler.cost.moves import MoveCost
from distgemm.compiler.cost.schedules import stage_cost
from distgemm.compiler.lower.transfers import fetch, own_piece, result_store, write_back
from distgemm.compiler.memory import MOST_STEPS, MemoryNeed, moving_bytes
from distgemm.compiler.schedule.moves import Move
from distgemm.compiler.schedule.schedule import move_operand
from distgemm.compiler.target import Target
from distgemm.ir.builder import Builder
from distgemm.ir.operations import ApplyEpilog, Queue
from distgemm.ir.program import Program
from distgemm.layout.distribution import Holding
from distgemm.layout.indices import IndexSet
from distgemm.layout.view import blocks
from distgemm.problem.redistribution import Redistribution
from distgemm.quantities import ceil_div


def _moves(redistribution: Redistribution, chunk_elements: int) -> Iterator[Move]:
    operand = redistribution.source
    source, dest = operand.distribution, redistribution.result.operand.distribution
    if dest.holding is Holding.ADDENDS:
        # What a rank holds is its addend already. Of replicas, one counts.
        first = np.arange(source.ranks) == 0
        dest = source.only(first) if source.holding is Holding.REPLICAS else source
        source = source.holding_as(Holding.REPLICAS)
    slowest_first = tuple(source.shape[axis] for axis in operand.order)
    for starts, shape in blocks(slowest_first, chunk_elements):
        spans = {axis: IndexSet.span(i, i + n) for axis, i, n in zip(operand.order, starts, shape)}
        yield move_operand(operand, source, dest.within(tuple(spans[axis] for axis in sorted(spans))))


def redistribution_cost(redistribution: Redistribution, chunk_elements: int, target: Target) -> MoveCost:
    """Of all steps, or of those up to the first that exceeds the memory limit."""
    cost = MoveCost(target)
    for move in _moves(redistribution, chunk_elements):
        cost.fetch(redistribution.source, move, slots=1, has_dest=True)
        cost.download(redistribution.result.operand, move.delivery.wanted, 1, move.delivery.replication)
        if cost.workspace.max() > target.memory_limit:
            break
    return cost


def redistribution_seconds(redistribution: Redistribution, chunk_elements: int, target: Target) -> float:
    """The modelled time, with one operation after another."""
    stage = stage_cost(redistribution_cost(redistribution, chunk_elements, target), 1)
    return float(stage.seconds + stage.operations * target.machine.operation_latency)


def choose_chunk(redistribution: Redistribution, target: Target) -> int:
    """The most elements of the global array that one step may move."""
    total = prod(redistribution.source.distribution.shape)
    chunk, least = max(total, 1), ceil_div(total, MOST_STEPS)
    while (need := int(redistribution_cost(redistribution, chunk, target).workspace.max())) > target.memory_limit:
        if chunk <= least:
            raise MemoryNeed(target).refusal(max(need, moving_bytes(redistribution.source)))
        chunk = max(least, min(chunk // 2, chunk * target.memory_limit // need * 2))
    return chunk


def lower_redistribution(redistribution: Redistribution, chunk_elements: int, rank: int) -> Program:
    builder, result = Builder(rank, overlap=False), redistribution.result.operand
    builder.phase = "redistribute"
    own = own_piece(builder, redistribution.source)
    if result.distribution.holding is Holding.ADDENDS and (whole := result.refs[rank]):
        builder.emit(ApplyEpilog(None, whole), Queue.COMPUTE)
    for zone, move in enumerate(_moves(redistribution, chunk_elements)):
        store = result_store(builder, result, move.delivery.wanted.region(rank), zone, 0)
        fetch(builder, redistribution.source, own, move, 0, into=store)
        write_back(builder, result, store, zone)
    return builder.program
