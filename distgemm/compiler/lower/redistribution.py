"""`redistribute` as one rank's program: a lone move, in as many chunks as the memory limit asks for."""

from collections.abc import Iterator
from math import prod

import numpy as np

from distgemm.compiler.cost.moves import Bill, Site
from distgemm.compiler.lower.transfers import fetch, own_piece, result_store, write_back
from distgemm.compiler.memory import MOST_STEPS, Need, moving_bytes
from distgemm.compiler.schedule.moves import Move
from distgemm.compiler.schedule.schedule import move_operand
from distgemm.ir.operations import Finish, Queue
from distgemm.ir.program import Builder, Program
from distgemm.layout.distribution import Holding
from distgemm.layout.indices import IndexSet
from distgemm.layout.view import blocks
from distgemm.problem.redistribution import Relayout


def _moves(relayout: Relayout, chunk_elements: int) -> Iterator[Move]:
    operand, source, target = relayout.source, relayout.source.distribution, relayout.result.operand.distribution
    if target.holding is Holding.ADDENDS:
        # What a rank holds is its addend already. Of replicas, one counts.
        first = np.arange(source.ranks) == 0
        target = source.only(first) if source.holding is Holding.REPLICAS else source
        source = source.holding_as(Holding.REPLICAS)
    slowest_first = tuple(source.shape[axis] for axis in operand.order)
    for starts, shape in blocks(slowest_first, chunk_elements):
        spans = {axis: IndexSet.span(i, i + n) for axis, i, n in zip(operand.order, starts, shape)}
        yield move_operand(operand, source, target.within(tuple(spans[axis] for axis in sorted(spans))))


def relayout_bill(relayout: Relayout, chunk_elements: int, site: Site) -> Bill:
    """Of all steps, or of those up to the first that exceeds the memory limit."""
    bill = Bill(site)
    for move in _moves(relayout, chunk_elements):
        bill.fetch(relayout.source, move, slots=1, has_target=True)
        bill.download(relayout.result.operand, move.delivery.wanted, 1, move.delivery.spread)
        if bill.workspace.max() > site.memory_limit:
            break
    return bill


def choose_chunk(relayout: Relayout, site: Site) -> int:
    """The most elements of the global array that one step may move."""
    total = prod(relayout.source.distribution.shape)
    chunk, least = max(total, 1), -(-total // MOST_STEPS)
    while (need := int(relayout_bill(relayout, chunk, site).workspace.max())) > site.memory_limit:
        if chunk <= least:
            raise Need().refusal(max(need, moving_bytes(relayout.source)), site.memory_limit)
        chunk = max(least, min(chunk // 2, chunk * site.memory_limit // need * 2))
    return chunk


def lower_relayout(relayout: Relayout, chunk_elements: int, rank: int) -> Program:
    builder, result = Builder(rank, overlap=False), relayout.result.operand
    builder.phase = "redistribute"
    own = own_piece(builder, relayout.source)
    if result.distribution.holding is Holding.ADDENDS and (whole := result.refs[rank]):
        builder.emit(Finish(None, whole), Queue.COMPUTE)
    for zone, move in enumerate(_moves(relayout, chunk_elements)):
        store = result_store(builder, result, move.delivery.wanted.region(rank), zone, 0)
        fetch(builder, relayout.source, own, move, 0, into=store)
        write_back(builder, result, store, zone)
    return builder.program
