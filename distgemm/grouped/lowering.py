"""One rank's program for a grouped product: alone, divided among ranks by cost, or with rows sent to their groups."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from distgemm.backends.cuda.kernels import wgmma
from distgemm.backends.cuda.kernels.operands import LARGEST_SPAN
from distgemm.backends.protocols import KernelConfig
from distgemm.backends.rules import NumpyRules, Rules
from distgemm.compiler.memory import MOST_STEPS, MemoryNeed
from distgemm.compiler.schedule.moves import PADDING_RATIO
from distgemm.compiler.target import Target
from distgemm.grouped.forms import RowGroups
from distgemm.grouped.operations import CopyBlocks, MultiplyBlocks
from distgemm.grouped.runs import as_runs
from distgemm.grouped.tables import Blocks, Column, Products, Rows, bounds
from distgemm.ir.buffers import BufferId, Use
from distgemm.ir.builder import Builder, run_of
from distgemm.ir.operations import ApplyEpilog, Collective, Copy, Exchange, Multiply, Operation, Queue
from distgemm.layout.indices import Shape
from distgemm.layout.view import View
from distgemm.problem.elements import FLOAT32, ElementType
from distgemm.problem.options import MatmulOptions
from distgemm.problem.refs import PLAIN, EpilogTerms, Ref
from distgemm.quantities import ceil_div

_LARGEST_STEP_BYTES = 256 << 20  # larger steps gain nothing
_LARGEST_COPY = 1 << 16  # elements of a block in a table of copies, which has an entry for each 256


def divide(products: Products, ranks: int, target: Target, in_one_step: bool) -> Column:
    """For each step, the rows at which the ranks' shares begin, and the row at which the last ends.

    The result's rows are numbered through. A step has what fits the memory limit, and its shares cost the same.
    """
    a, b, dest, counts, _ = products
    rows, elements = bounds(dest.rows), bounds(dest.sizes)
    slack = float(NumpyRules.half_rate_extent)
    terms = np.prod([extent + slack for extent in (a.rows, a.columns, b.columns)], axis=0)
    cost = np.append(0, terms.cumsum())[bounds(counts)]
    nbytes, room = int(elements[-1]) * dest.buffer.type.size, min(target.memory_limit // 4, _LARGEST_STEP_BYTES)
    steps = 1 if in_one_step else min(ceil_div(nbytes, max(room, 1)), MOST_STEPS)
    edges = np.unique(np.interp(np.linspace(0, elements[-1], steps + 1), elements, rows).round())
    costs = np.interp(edges, rows, cost)
    cuts: Column = np.interp(np.linspace(costs[:-1], costs[1:], ranks + 1, axis=1), cost, rows).round().astype(np.int64)
    cuts[:, 0], cuts[:, -1] = edges[:-1], edges[1:]
    return cuts


class GroupedLowering:
    """`small` is the most elements that a product or a block in a table may have."""

    def __init__(self, rank: int, config: KernelConfig, rules: Rules, target: Target, small: int, scaled: bool) -> None:
        assert config.precision
        self.rank, self.precision, self.target, self.small, self.scaled = rank, config.precision, target, small, scaled
        self._alignments, self._has_wgmma = config.alignments, rules.has_wgmma and self.precision.finish is FLOAT32
        self.builder = Builder(rank, overlap=False)

    def _emit(self, phase: str, operation: Operation) -> None:
        self.builder.phase = phase
        self.builder.emit(operation, Queue.COMPUTE)

    def _scratch(self, use: Use, operand: str, type_: ElementType, shape: Shape, offset: int = 0) -> Ref:
        buffer = BufferId(use, operand)
        ref = Ref(buffer.name, type_, View.dense(shape, offset=offset))
        return self.builder.program.reserve(buffer, ref) if ref.view.size else ref

    def multiply(self, products: Products) -> None:
        if not products.dest.length:
            return
        if self._has_wgmma and (runs := as_runs(products, self.scaled)) and wgmma.takes(runs, self._alignments):
            self._emit("multiply", runs)
            return
        a, b, dest, counts, c = products
        is_large = (products.elements > self.small) | a.spans_beyond(LARGEST_SPAN) | b.spans_beyond(LARGEST_SPAN)
        is_large = np.logical_or.reduceat(is_large, bounds(counts)[:-1])
        is_large |= dest.spans_beyond(LARGEST_SPAN) | (c is not None and c.spans_beyond(LARGEST_SPAN))
        if not is_large.all():
            small = products.take(np.flatnonzero(~is_large)) if is_large.any() else products
            self._emit("multiply", MultiplyBlocks(small, self.scaled))
        if is_large.any():
            large = products.take(np.flatnonzero(is_large))
            for block, terms in enumerate(pairwise(bounds(large.counts).tolist())):
                self._multiply_large(large, block, [term for term in range(*terms) if large.a.columns[term]])

    def _multiply_large(self, products: Products, block: int, terms: list[int]) -> None:
        factors = [(products.a.matrix(term), products.b.matrix(term)) for term in terms]
        dest, c = products.dest.matrix(block), products.c and products.c.matrix(block)
        if len(factors) < 2:
            epilog = EpilogTerms(self.scaled, c=c)
            self._emit("multiply", Multiply(*factors[0], dest, epilog) if factors else ApplyEpilog(None, dest, epilog))
            return
        (_, m, n), type_ = dest.view.shape, self.precision.sums
        height = max(self.target.memory_limit // 8 // (n * type_.size), 1)
        for first in range(0, m, height):
            sums = self._scratch(Use.SUMS, "out", type_, (1, min(height, m - first), n))
            rows = first, first + sums.view.shape[1]
            for number, (a, b) in enumerate(factors):
                self._emit("multiply", Multiply(_rows_of(a, *rows), b, sums, PLAIN, accumulate=number > 0))
            epilog = EpilogTerms(self.scaled, c=c and _rows_of(c, *rows))
            self._emit("finish", ApplyEpilog(sums, _rows_of(dest, *rows), epilog))

    def _copy(self, phase: str, source: Blocks, dest: Blocks) -> None:
        if not dest.length:
            return
        sizes, largest = dest.sizes, min(self.small, _LARGEST_COPY)
        is_large = (sizes > largest) | source.spans_beyond(LARGEST_SPAN) | dest.spans_beyond(LARGEST_SPAN)
        if len(small := np.flatnonzero((sizes > 0) & ~is_large)):
            self._emit(phase, CopyBlocks(source.take(small), dest.take(small)))
        for block in np.flatnonzero((sizes > 0) & is_large).tolist():
            self._emit(phase, Copy(source.matrix(block), dest.matrix(block)))

    def divided(self, products: Products, cuts: Column) -> None:
        """In each step a rank packs its share of the result, gets the others', and copies them all into place."""
        rows, own = Rows(products), self.rank if cuts.shape[1] > 2 else 0  # a lone share is this rank's
        for edges in cuts.tolist():
            shares = [rows.dest(first, stop) for first, stop in pairwise(edges)]
            sizes = [int(share.rows @ share.columns) for share in shares]
            is_gather = max(sizes) * len(sizes) <= PADDING_RATIO * sum(sizes)
            starts = bounds(np.array([max(sizes)] * len(sizes) if is_gather else sizes)).tolist()
            whole = self._scratch(Use.GATHER, "out", self.precision.d, (starts[-1],))
            runs = [run_of(whole, first, stop - first) for first, stop in pairwise(starts)]
            packed = [Blocks.packed(share.rows, share.columns, run) for share, run in zip(shares, runs)]
            self.multiply(rows.between(*edges[own : own + 2])._replace(dest=packed[own]))
            if not is_gather:
                self._exchange("move result", [runs[self.rank]] * len(runs), runs)
            elif len(runs) > 1:
                self._emit("move result", Collective("all_gather", tuple(range(len(runs))), runs[self.rank], whole))
            self._copy("move result", _joined(packed), _joined(shares))

    def _exchange(self, phase: str, sends: Sequence[Ref], receives: Sequence[Ref]) -> None:
        """Of dense refs, by rank. This rank's own are left out."""

        def messages(refs: Sequence[Ref]) -> tuple[tuple[int, Ref], ...]:
            runs = enumerate(run_of(ref, ref.view.offset, ref.view.size) for ref in refs)
            return tuple((peer, run) for peer, run in runs if peer != self.rank and run.view.size)

        self._emit(phase, Exchange(messages(sends), messages(receives)))

    def routed(
        self, x: Ref, w: Ref, out: Ref, sizes: Column, groups: Column, options: MatmulOptions, in_one_step: bool
    ) -> None:
        """Sends rows to the ranks that have their groups, and the results back.

        `sizes` is by rank and group, and `groups` has the first group of each rank and the end of the last.
        """
        edges = np.cumsum(np.pad(sizes, ((0, 0), (1, 0))), axis=1)
        starts, counts = edges[:, groups[:-1]], np.diff(edges[:, groups])  # by the rank that sends, and that receives
        row_bytes = x.view.shape[1] * x.type.size + out.view.shape[1] * out.type.size
        nbytes = int((counts.sum(axis=1) + 2 * counts.sum(axis=0)).max()) * row_bytes
        steps = 1 if in_one_step else min(ceil_div(nbytes, max(self.target.memory_limit // 3, 1)), int(counts.max()))
        if steps > MOST_STEPS:
            raise MemoryNeed(self.target).refusal(3 * nbytes // MOST_STEPS)
        mine = edges[:, groups[self.rank] : groups[self.rank + 1] + 1]
        for step in range(steps):
            first, stop = (starts + counts * each // steps for each in (step, step + 1))
            own = list(zip(first[self.rank].tolist(), stop[self.rank].tolist()))
            arriving = np.diff(mine.clip(first[:, self.rank, None], stop[:, self.rank, None]))
            xs, outs = ([_rows_of(ref, *rows) for rows in own] for ref in (x, out))
            self._route(xs, outs, w, arriving, options)

    def _route(self, xs: list[Ref], outs: list[Ref], w: Ref, sizes: Column, options: MatmulOptions) -> None:
        """One step. `xs` and `outs` are by the rank that multiplies them, and `sizes` by sender and own group."""
        rank, total, counts = self.rank, int(sizes.sum()), sizes.ravel()
        by_group = bounds(sizes.T.ravel())[:-1].reshape(sizes.T.shape).T.ravel()

        def arranged(use: Use, like: Ref, firsts: Column) -> Blocks:
            rows = self._scratch(use, like.buffer, like.type, (total, like.view.shape[1]))
            return Blocks.stacked(rows, firsts, counts)

        def by_sender(blocks: Blocks) -> list[Ref]:
            return [_rows_of(blocks.buffer, *rows) for rows in pairwise(bounds(sizes.sum(axis=1)).tolist())]

        arrived, factors = arranged(Use.RECEIVE, xs[0], bounds(counts)[:-1]), arranged(Use.TILE, xs[0], by_group)
        leaving, results = arranged(Use.SEND, outs[0], bounds(counts)[:-1]), arranged(Use.FINISHED, outs[0], by_group)
        sent, received = self._dense(xs, Use.SEND), self._dense(outs, Use.RECEIVE)
        sent[rank], received[rank] = by_sender(arrived)[rank], by_sender(leaving)[rank]
        self._copy_rows("move a", xs, sent)
        self._exchange("move a", sent, by_sender(arrived))
        self._copy("move a", arrived, factors)
        self.multiply(RowGroups(sizes.sum(axis=0)).products(factors.buffer, w, results.buffer, options))
        self._copy("move result", results, leaving)
        self._exchange("move result", by_sender(leaving), received)
        self._copy_rows("move result", received, outs)

    def _dense(self, matrices: list[Ref], use: Use) -> list[Ref]:
        """Each matrix where a transport can use it as it lies, and else a place for it in a buffer."""
        starts = bounds(np.array([ref.view.size for ref in matrices])).tolist()
        return [
            ref
            if peer == self.rank or (ref.view.is_dense((0, 1)) and not ref.conjugated)
            else self._scratch(use, ref.buffer, ref.type, ref.view.shape, starts[peer])
            for peer, ref in enumerate(matrices)
        ]

    def _copy_rows(self, phase: str, sources: list[Ref], dests: list[Ref]) -> None:
        for source, dest in zip(sources, dests):
            if source is not dest and dest.view.size:
                self._emit(phase, Copy(source, dest))


def _rows_of(matrix: Ref, first: int, stop: int) -> Ref:
    *batch, _, columns = matrix.view.shape
    return matrix.seen_as(matrix.view.window([*(0 for _ in batch), first, 0], (*batch, stop - first, columns)))


def _joined(parts: list[Blocks]) -> Blocks:
    offset, rows, columns, down, across = (np.concatenate([part[field] for part in parts]) for field in range(5))
    return Blocks(offset, rows, columns, down, across, parts[0].buffer)
