"""A schedule as one rank's program: move A and B, multiply, and after the k loop move the sums to D.

On a 2-D grid with steps along k this is SUMMA, and with ranks along k too it is the 2.5-D algorithm.
"""

from dataclasses import dataclass, field
from functools import singledispatch
from math import prod

from distgemm.compiler.lower.block_scales import scaled_copies
from distgemm.compiler.lower.stripes import into_stripes, stripes
from distgemm.compiler.lower.transfers import (
    MoveEmitter,
    fetch,
    loaded_result_store,
    own_piece,
    result_store,
    write_back,
)
from distgemm.compiler.schedule.moves import Move
from distgemm.compiler.schedule.schedule import OutputPlan, Schedule, Step, StepPlanner
from distgemm.ir.buffers import BufferId, Use
from distgemm.ir.builder import Builder, LocalTile
from distgemm.ir.operations import ApplyEpilog, Contract, Copy, Multiply, MultiplyTriangle, Operation, Queue, Transfer
from distgemm.ir.program import Program
from distgemm.layout.indices import Region, Shape, lengths, volume
from distgemm.layout.triangle import Rectangles, Staircase
from distgemm.problem.elements import ElementType
from distgemm.problem.operands import Operand
from distgemm.problem.problem import Problem
from distgemm.problem.refs import PLAIN, EpilogTerms, Ref


@dataclass
class OutputChunk:
    """One chunk of D on its way."""

    plan: OutputPlan
    zone: int
    slot: int
    result: LocalTile | None  # holds the part of the chunk that this rank ends up with
    store: LocalTile | None  # where that part is put together: there, unless only a triangle of it is kept
    finished: LocalTile | None  # holds the part that this rank applies the epilog to
    sums: LocalTile | None = None
    has_sums: bool = False
    is_finished: bool = False
    operands: dict[str, Ref] = field(default_factory=dict)  # the problem's output operands, for the finished part
    epilog: EpilogTerms = PLAIN


@dataclass
class StepInputs:
    step: Step
    factors: list[Ref | None]  # this rank's tiles of the problem's factors
    output: OutputChunk


@singledispatch
def lower(problem: Problem, schedule: Schedule, rank: int) -> Program:
    """The program has no waits yet, and its products are not yet fitted to the kernels."""
    return Lowering(problem, schedule, rank).run()


def strided(tile: LocalTile | None, region: Region) -> Ref:
    ref = tile.view(region) if tile else None
    assert ref is not None
    return ref


def broadcast(ref: Ref, shape: Shape) -> Ref:
    return ref.seen_as(ref.view.broadcast(shape))


def _within(stairs: Staircase | None, whole: ApplyEpilog) -> list[ApplyEpilog]:
    """The operation on the staircase alone, if there is one."""

    def part(rectangles: Rectangles) -> ApplyEpilog:
        def cut(ref: Ref) -> Ref:
            return ref.seen_as(rectangles.of(ref.view))

        terms = whole.epilog.with_refs({name: cut(ref) for name, ref in whole.epilog.refs.items()})
        return ApplyEpilog(whole.sums and cut(whole.sums), cut(whole.dest), terms)

    return [part(each) for each in stairs.exactly()] if stairs else [whole]


class Lowering:
    def __init__(self, problem: Problem, schedule: Schedule, rank: int) -> None:
        self.problem, self.schedule, self.rank = problem, schedule, rank
        self.planner = StepPlanner(problem, schedule)
        self.builder = Builder(rank, schedule.overlap)
        self._own: dict[str, LocalTile | None] = {}
        self._fetches: dict[str, int] = {}
        self._resident: dict[str, tuple[Step, LocalTile | None]] = {}
        self._outputs = 0
        self._latest_products = range(0)  # their places in the program
        self._has_sent_output = False  # since those

    def run(self) -> Program:
        problem, builder = self.problem, self.builder
        if not prod(problem.output_shape):
            return builder.program
        self._prepare()
        # An upload keeps the host busy, so with host inputs the finished chunk is sent off first.
        looks_ahead = self.schedule.overlap and not any(operand.on_host.any() for operand in problem.inputs)
        # A triangle's chunk of D is loaded as it is opened, and a lone buffer is free only once the last has left.
        looks_ahead &= not (problem.triangle and self.schedule.lone_output)
        steps = self.planner.each_step()
        inputs = self._gather(next(steps), None)
        for step in steps:
            self._multiply(inputs)
            if not looks_ahead:
                self._write_output(inputs)
            following = self._gather(step, inputs.output)
            if looks_ahead:
                self._write_output(inputs)
            inputs = following
        self._multiply(inputs)
        self._write_output(inputs)
        return builder.program

    def _prepare(self) -> None:
        """Takes the snapshots, and clears what the rank's tiles do not cover of a new result or a Partial one."""
        problem, builder = self.problem, self.builder
        builder.phase = "prepare"
        for operand in (*problem.factors, *problem.output_operands.values()):
            self._own[operand.name] = own_piece(builder, operand, self.rank in self.planner.snapshots(operand))
        for operation in self._clearing():
            builder.emit(operation, Queue.COMPUTE)
        builder.fork()

    def _clearing(self) -> list[ApplyEpilog]:
        problem, whole = self.problem, self.problem.d.refs[self.rank]
        if whole and problem.triangle and problem.result.new_arrays[self.rank]:
            return [ApplyEpilog(None, whole)]
        if not (whole and self.planner.is_partial and not self.planner.covers_result):
            return []
        stairs = self._staircase(problem.d.distribution.region(self.rank))
        return _within(stairs, ApplyEpilog(None, whole))

    def _staircase(self, region: Region) -> Staircase | None:
        return self.problem.triangle and Staircase(self.problem.triangle, *region[-2:])

    def _fetch(self, operand: Operand, move: Move) -> Ref | None:
        self.builder.phase = f"move {operand.name}"
        count = self._fetches[operand.name] = self._fetches.get(operand.name, -1) + 1
        tile = fetch(self.builder, operand, self._own[operand.name], move, count % self.schedule.slots(2))
        return strided(tile, move.delivery.wanted.region(self.rank)) if tile else None

    def _factor(self, operand: Operand, step: Step) -> Ref | None:
        tile = self._resident_tile(operand, step)
        if tile and self.problem.triangle:
            return tile.view(operand.wanted_by(self.planner.computed(step)).region(self.rank))
        return tile.ref if tile else None

    def _resident_tile(self, operand: Operand, step: Step) -> LocalTile | None:
        """The factor's tile as products read it. It is fetched only when its chunk changes."""
        chunk = self.planner.chunk_of(operand, step)
        if operand.name not in self._resident or self._resident[operand.name][0] != chunk:
            move, tile = self.planner.move(operand, step), None
            if ref := self._fetch(operand, move):
                ref = ref._replace(conjugated=ref.conjugated != operand.conjugate)
                tile = self.scaled(operand, LocalTile(ref, move.delivery.wanted.region(self.rank)), step)
            self._resident[operand.name] = chunk, tile
        return self._resident[operand.name][1]

    def scaled(self, operand: Operand, tile: LocalTile, step: Step) -> LocalTile:
        """The tile times its block scales, if it has any. Those are whole on every rank, so no other takes part."""
        if not (scale := operand.block_scale):
            return tile
        scales, type_ = self._resident_tile(scale, step), getattr(self.problem.precision, operand.name)
        assert scales is not None
        scaled = self.builder.scratch(BufferId(Use.SCALED, operand.name), type_, tile.region, operand.order)
        for operation in scaled_copies(tile.ref, scales.ref, scale.block, scaled):
            self.builder.emit(operation, Queue.COMPUTE)
        return scaled

    def _gather(self, step: Step, output: OutputChunk | None) -> StepInputs:
        """Moves what a step reads. Its transfers run beside the products before them."""
        problem, start = self.problem, len(self.builder.program.instructions)
        if output is None or self.schedule.is_first_of_k(step):
            output = self._open_output(step)
        factors = [self._factor(operand, step) for operand in problem.factors]
        if self.schedule.is_last_of_k(step):
            shape, moves = lengths(output.plan.finished.region(self.rank)), output.plan.operand_moves
            refs = {name: self._fetch(problem.output_operands[name], move) for name, move in moves.items()}
            output.operands = {name: broadcast(ref, shape) for name, ref in refs.items() if ref}
            terms = {name: ref for name, ref in output.operands.items() if name in problem.extras}
            output.epilog = problem.epilog.with_refs(terms)
        if self._has_transfers_since(start):
            self.builder.mark_overlapped(self._latest_products)
        return StepInputs(step, factors, output)

    def _has_transfers_since(self, start: int) -> bool:
        later = self.builder.program.instructions[start:]
        return self.schedule.overlap and any(isinstance(each.operation, Transfer) for each in later)

    def _open_output(self, step: Step) -> OutputChunk:
        plan, d = self.planner.output_plan(step), self.problem.d
        self._outputs += 1
        zone, slot = self._outputs, (self._outputs - 1) % self.schedule.slots(2, is_output=True)
        wanted, triangle = plan.delivery.wanted.region(self.rank), self.problem.triangle
        result = store = (loaded_result_store if triangle else result_store)(self.builder, d, wanted, zone, slot)
        if triangle and result and not self.planner.multiplies_in_place(plan):
            store = self.scratch(Use.UNMASKED, slot, d.type, wanted)
        finished, here = None, plan.finished.region(self.rank)
        if volume(here):
            in_store = store and (store.view(here) or (self._takes_stripes(plan) and stripes(store, here)))
            finished = store if in_store else self.scratch(Use.FINISHED, slot, d.type, here)
        return OutputChunk(plan, zone, slot, result, store, finished)

    def scratch(self, use: Use, slot: int, type_: ElementType, region: Region, plane: int = 0) -> LocalTile:
        """A buffer for a region of D."""
        d = self.problem.d
        return self.builder.scratch(BufferId(use, d.name, slot, plane), type_, region, d.order)

    def is_direct(self, plan: OutputPlan) -> bool:
        """Whether one product gives a chunk its whole sums, on the rank that finishes them."""
        return self.schedule.has_whole_k(self.problem) and bool(self.problem.k) and not plan.moves_sums

    def _takes_stripes(self, plan: OutputPlan) -> bool:
        is_gemm = self.problem.partial_sums.are_plain and not (self.problem.contraction or self.problem.triangle)
        return self.is_direct(plan) and is_gemm and not self.planner.is_partial

    def _sums(self, output: OutputChunk) -> LocalTile:
        if output.sums is None:
            finished, type_ = output.finished, self.problem.precision.sums
            stays = not output.plan.moves_sums and self.rank not in self.problem.c_is_out
            if stays and finished and finished.ref.type is type_:
                output.sums = finished
            else:
                output.sums = self.scratch(Use.SUMS, output.slot, type_, output.plan.sums.region(self.rank))
        return output.sums

    def _multiply(self, inputs: StepInputs) -> None:
        builder, output, axes = self.builder, inputs.output, self.problem.axes
        tile = self.planner.computed(inputs.step).region(self.rank)
        a, b, *_ = *inputs.factors, None, None
        if not (a and b and volume(tile)):
            return
        builder.phase, start, shape = "multiply", len(builder.program.instructions), lengths(tile)
        a = broadcast(a, (*shape[axes.outer], shape[axes.m], *shape[axes.summed]))
        b = broadcast(b, (*shape[axes.outer], *shape[axes.summed], shape[axes.n]))
        for left, right in self.terms(a, b):
            builder.emit(self.product(left, right, inputs, tile[axes.outputs]), Queue.COMPUTE)
            output.is_finished = self.is_direct(output.plan)
            output.has_sums = not output.is_finished
        self._latest_products = range(start, len(builder.program.instructions))
        if self._has_sent_output:
            builder.mark_overlapped(self._latest_products)
        self._has_sent_output = False

    def terms(self, a: Ref, b: Ref) -> list[tuple[Ref, Ref]]:
        """Pairs of factors that one operation each takes, and whose products add up to that of two tiles."""
        return [(a, b)]

    def product(self, a: Ref, b: Ref, inputs: StepInputs, region: Region) -> Operation:
        """The operation that multiplies two tiles into `region` of the step's output."""
        output = inputs.output
        if not self.is_direct(output.plan):
            return self._operation(
                Multiply(a, b, strided(self._sums(output), region), PLAIN, output.has_sums), output, region
            )
        assert output.finished is not None
        if dest := output.finished.view(region):
            return self._operation(Multiply(a, b, dest, output.epilog), output, region)
        return into_stripes(a, b, output.finished, region, output.epilog)

    def _operation(self, plain: Multiply, output: OutputChunk, region: Region) -> Multiply:
        if contraction := self.problem.contraction:
            return Contract(plain.a, plain.b, plain.dest, plain.epilog, plain.accumulate, contraction.b is None)
        if stairs := self._staircase(region):
            return MultiplyTriangle.of(plain, stairs, self.planner.multiplies_in_place(output.plan))
        return plain

    def _write_output(self, inputs: StepInputs) -> None:
        """After the last step of k: reduces, applies the epilog and moves. That runs beside the next products."""
        if not self.schedule.is_last_of_k(inputs.step):
            return
        output, plan, builder, d = inputs.output, inputs.output.plan, self.builder, self.problem.d
        start = len(builder.program.instructions)
        sums = self.whole_sums(output)
        if output.finished and not output.is_finished and (sums != output.finished or output.epilog != PLAIN):
            builder.phase, here = "finish", plan.finished.region(self.rank)
            epilog = ApplyEpilog(sums and strided(sums, here), strided(output.finished, here), output.epilog)
            stairs = self._staircase(here) if output.finished is output.result else None
            for part in _within(stairs, epilog):
                builder.emit(part, Queue.TRANSFER if plan.moves_sums else Queue.COMPUTE)
        builder.phase = "move result"
        MoveEmitter(builder, d.type, d.order).deliver(plan.delivery, output.finished, output.store)
        wanted = plan.delivery.wanted.region(self.rank)
        if output.store is not output.result and (stairs := self._staircase(wanted)):
            source, dest = strided(output.store, wanted), strided(output.result, wanted)
            for each in stairs.exactly():
                copy = Copy(source.seen_as(each.of(source.view)), dest.seen_as(each.of(dest.view)))
                builder.emit(copy, Queue.TRANSFER)
        write_back(builder, d, output.result, output.zone)
        self._has_sent_output |= self._has_transfers_since(start)

    def whole_sums(self, output: OutputChunk) -> LocalTile | None:
        """Brings the sums over all of k to the ranks that finish them."""
        plan, builder, problem = output.plan, self.builder, self.problem
        precision, order = problem.precision, problem.d.order
        if not problem.k or not plan.moves_sums:
            return output.sums
        builder.phase = "sum"
        sums = None
        if volume(plan.sums.region(self.rank)):
            sums = self._sums(output)
            if not output.has_sums:
                builder.emit(ApplyEpilog(None, sums.ref), Queue.COMPUTE)
        if plan.reduction:
            into = None if plan.sums_route or self.rank in problem.c_is_out else output.finished
            buffer = BufferId(Use.REDUCE, problem.d.name)
            sums = MoveEmitter(builder, precision.wire, order).reduce(plan.reduction, sums, buffer, into)
        if plan.sums_route:
            here = plan.finished.region(self.rank)
            routed = self.scratch(Use.ROUTED_SUMS, 0, precision.sums, here) if volume(here) else None
            MoveEmitter(builder, precision.sums, order).deliver(plan.sums_route, sums, routed)
            sums = routed
        return sums
