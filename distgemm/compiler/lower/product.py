"""A schedule as one rank's program: move A and B, multiply, and after the k loop move the sums to D."""

from dataclasses import dataclass, field
from math import prod

from distgemm.compiler.lower.stripes import into_stripes, stripes
from distgemm.compiler.lower.transfers import Mover, fetch, own_piece, result_store, write_back
from distgemm.compiler.memory import need_of
from distgemm.compiler.schedule.moves import Move
from distgemm.compiler.schedule.schedule import OutputPlan, Schedule, Step, Stepper
from distgemm.emulation.moduli import MOST_ADDENDS
from distgemm.emulation.operations import CrtReconstruct, ExactMultiply, Rounding
from distgemm.errors import UnsupportedError
from distgemm.ir.operations import PLAIN, ApplyEpilog, EpilogTerms, Multiply, Queue, Ref, Transfer
from distgemm.ir.program import Builder, LocalTile, Program
from distgemm.layout.indices import Region, Shape, lengths, volume
from distgemm.problem.operands import Operand
from distgemm.problem.problem import Problem


@dataclass
class _Output:
    """One chunk of D on its way."""

    plan: OutputPlan
    zone: int
    slot: int
    store: LocalTile | None  # holds the part of the chunk that this rank ends up with
    finished: LocalTile | None  # holds the part that this rank applies the epilog to
    sums: LocalTile | None = None
    has_sums: bool = False
    is_finished: bool = False
    epilog: EpilogTerms = PLAIN
    norms: list[Ref] = field(default_factory=list)  # of the finished part, in an emulated product


@dataclass
class _Work:
    step: Step
    a: Ref | None
    b: Ref | None
    norms: list[Ref | None]
    output: _Output


def lower(problem: Problem, schedule: Schedule, rank: int) -> Program:
    """The program has no waits yet, and its products are not yet fitted to a device."""
    program = (_ExactLowering if problem.precision.exactness else _Lowering)(problem, schedule, rank).run()
    program.need = need_of(problem, schedule.largest_tile)
    return program


def _mark_overlapped(program: Program) -> None:
    """An input's transfer runs beside the product before it, and a result's beside the product after it."""
    instructions, latest, follows_result = program.instructions, None, False
    for number, instruction in enumerate(instructions):
        if isinstance(instruction.operation, Multiply | ExactMultiply):
            instructions[number] = instruction._replace(overlaps_comm=follows_result)
            latest, follows_result = number, False
        elif isinstance(instruction.operation, Transfer):
            if instruction.phase in ("sum", "move result"):
                follows_result = True
            elif latest is not None:
                instructions[latest] = instructions[latest]._replace(overlaps_comm=True)


def _strided(held: LocalTile | None, region: Region) -> Ref:
    ref = held.view(region) if held else None
    assert ref is not None
    return ref


def _broadcast(ref: Ref, shape: Shape) -> Ref:
    return ref.seen_as(ref.view.broadcast(shape))


class _Lowering:
    def __init__(self, problem: Problem, schedule: Schedule, rank: int) -> None:
        self.problem, self.schedule, self.rank = problem, schedule, rank
        self.stepper = Stepper(problem, schedule)
        self.builder = Builder(rank, schedule.overlap)
        self.own: dict[str, LocalTile | None] = {}
        self.fetched: dict[str, int] = {}
        self.resident: dict[str, tuple[Step, Ref | None]] = {}
        self.outputs = 0

    def run(self) -> Program:
        problem, builder = self.problem, self.builder
        if not prod(problem.extents[:-1]):
            return builder.program
        builder.phase = "prepare"
        clears = self.stepper.is_partial and not self.stepper.covers_result
        read = {operand.name: operand for operand in (*problem.inputs, *problem.norms)} | problem.finishers
        for name, operand in read.items():
            self.own[name] = own_piece(builder, operand, self.rank in self.stepper.snapshots(operand))
        if clears and (whole := problem.d.refs[self.rank]):
            builder.emit(ApplyEpilog(None, whole), Queue.COMPUTE)
        builder.fork()

        # An upload keeps the host busy, so with host inputs the finished chunk is sent off first.
        looks_ahead = self.schedule.overlap and not any(operand.on_host.any() for operand in problem.inputs)
        steps = self.schedule.each_step()
        work = self._gather(next(steps), None)
        for step in steps:
            self._multiply(work)
            if not looks_ahead:
                self._write_output(work)
            following = self._gather(step, work.output)
            if looks_ahead:
                self._write_output(work)
            work = following
        self._multiply(work)
        self._write_output(work)
        if self.schedule.overlap:
            _mark_overlapped(builder.program)
        return builder.program

    def _is_last_of_k(self, step: Step) -> bool:
        return step[-1] == self.schedule.steps[-1] - 1

    def _fetch(self, operand: Operand, move: Move) -> Ref | None:
        self.builder.phase = f"move {operand.name}"
        count = self.fetched[operand.name] = self.fetched.get(operand.name, -1) + 1
        held = fetch(self.builder, operand, self.own[operand.name], move, count % self.schedule.slots(2))
        return _strided(held, move.delivery.wanted.region(self.rank)) if held else None

    def _factor(self, operand: Operand, step: Step) -> Ref | None:
        if not self.problem.extents[-1]:
            return None
        chunk = self.stepper.chunk_of(operand, step)
        if operand.name not in self.resident or self.resident[operand.name][0] != chunk:
            ref = self._fetch(operand, self.stepper.move(operand, step))
            self.resident[operand.name] = (chunk, ref and ref._replace(conjugated=ref.conjugated != operand.conjugate))
        return self.resident[operand.name][1]

    def _gather(self, step: Step, output: _Output | None) -> _Work:
        if output is None or step[-1] == 0:
            output = self._open_output(step)
        problem = self.problem
        a, b, *norms = (self._factor(operand, step) for operand in (problem.a, problem.b, *problem.norms))
        if self._is_last_of_k(step):
            shape = lengths(output.plan.finished.region(self.rank))
            refs = {name: self._fetch(problem.finishers[name], move) for name, move in output.plan.extras.items()}
            present = {name: _broadcast(ref, shape) for name, ref in refs.items() if ref}
            output.norms = [present.pop(name) for name in list(present) if name not in problem.extras]
            output.epilog = problem.epilog.with_refs(present)
        return _Work(step, a, b, norms, output)

    def _open_output(self, step: Step) -> _Output:
        plan, d = self.stepper.output_plan(step), self.problem.d
        self.outputs += 1
        zone, slot = self.outputs, (self.outputs - 1) % self.schedule.slots(2, is_output=True)
        store = result_store(self.builder, d, plan.delivery.wanted.region(self.rank), zone, slot)
        finished, here = None, plan.finished.region(self.rank)
        if volume(here):
            takes_stripes = self._is_direct(plan) and not (self.stepper.is_partial or self.problem.precision.exactness)
            in_store = store and (store.view(here) or (takes_stripes and stripes(store, here)))
            finished = store if in_store else self.builder.scratch(f"out.finished{slot}", d.type, here, d.order)
        return _Output(plan, zone, slot, store, finished)

    def _is_direct(self, plan: OutputPlan) -> bool:
        """Whether one product gives a chunk its whole sums, on the rank that finishes them."""
        return self.schedule.steps[-1] == 1 and bool(self.problem.extents[-1]) and not (plan.fold or plan.carry)

    def _sums(self, output: _Output) -> LocalTile:
        if output.sums is None:
            finished, type_ = output.finished, self.problem.precision.sums
            stays = not (output.plan.fold or output.plan.carry) and self.rank not in self.problem.c_is_out
            if stays and finished and finished.ref.type is type_:
                output.sums = finished
            else:
                region = output.plan.sums.region(self.rank)
                output.sums = self.builder.scratch(f"out.sums{output.slot}", type_, region, self.problem.d.order)
        return output.sums

    def _multiply(self, work: _Work) -> None:
        output, tile = work.output, self.stepper.tiles(work.step).region(self.rank)
        if not (work.a and work.b and volume(tile)):
            return
        self.builder.phase = "multiply"
        *batch, m, n, k = lengths(tile)
        a, b = _broadcast(work.a, (*batch, m, k)), _broadcast(work.b, (*batch, k, n))
        self.builder.emit(self._product(a, b, work, tile[:-1]), Queue.COMPUTE)
        output.is_finished = self._is_direct(output.plan)
        output.has_sums = not output.is_finished

    def _product(self, a: Ref, b: Ref, work: _Work, region: Region) -> Multiply | ExactMultiply:
        output = work.output
        if not self._is_direct(output.plan):
            return Multiply(a, b, _strided(self._sums(output), region), accumulate=output.has_sums)
        assert output.finished is not None
        if dest := output.finished.view(region):
            return Multiply(a, b, dest, output.epilog)
        return into_stripes(a, b, output.finished, region, output.epilog)

    def _write_output(self, work: _Work) -> None:
        if not self._is_last_of_k(work.step):
            return
        output, plan, builder, d = work.output, work.output.plan, self.builder, self.problem.d
        sums = self._whole_sums(output)
        if output.finished and not output.is_finished:
            builder.phase = "finish"
            here = plan.finished.region(self.rank)
            if sums != output.finished or output.epilog != PLAIN:
                finish = ApplyEpilog(sums and _strided(sums, here), _strided(output.finished, here), output.epilog)
                builder.emit(finish, Queue.TRANSFER if plan.fold or plan.carry else Queue.COMPUTE)
        builder.phase = "move result"
        Mover(builder, d.type, d.order).deliver(plan.delivery, output.finished, output.store)
        write_back(builder, d, output.store, output.zone)

    def _whole_sums(self, output: _Output) -> LocalTile | None:
        """Brings the sums over all of k to the ranks that finish them."""
        plan, builder, problem = output.plan, self.builder, self.problem
        precision, order = problem.precision, problem.d.order
        if not problem.extents[-1] or not (plan.fold or plan.carry):
            return output.sums
        builder.phase = "sum"
        sums, region = None, plan.sums.region(self.rank)
        if volume(region):
            sums = self._sums(output)
            if not output.has_sums:
                builder.emit(ApplyEpilog(None, sums.ref), Queue.COMPUTE)
        if plan.fold:
            into = None if plan.carry or self.rank in problem.c_is_out else output.finished
            sums = Mover(builder, precision.wire, order).fold(plan.fold, sums, "out.fold", into)
        if plan.carry:
            here = plan.finished.region(self.rank)
            landing = builder.scratch("out.carried", precision.sums, here, order) if volume(here) else None
            Mover(builder, precision.sums, order).deliver(plan.carry, sums, landing)
            sums = landing
        return sums


class _ExactLowering(_Lowering):
    """Unfinished sums are planes of limbs, which add up exactly in any order, and are rounded when they are whole."""

    def _planes(self, output: _Output) -> list[LocalTile]:
        precision, region, order = self.problem.precision, output.plan.sums.region(self.rank), self.problem.d.order
        names = (f"out.sums{output.slot}.{plane}" for plane in range(precision.planes))
        return [self.builder.scratch(name, precision.accumulator, region, order) for name in names]

    def _product(self, a: Ref, b: Ref, work: _Work, region: Region) -> ExactMultiply:
        output, precision = work.output, self.problem.precision
        assert precision.exactness
        a_norms, b_norms = (_broadcast(ref, lengths(region)) for ref in work.norms if ref)
        common = a, b, a_norms, b_norms, precision.exactness, precision.sums
        if self._is_direct(output.plan):
            return ExactMultiply(*common, _strided(output.finished, region), output.epilog)
        planes = tuple(_strided(plane, region) for plane in self._planes(output))
        return ExactMultiply(*common, planes=planes, accumulate=output.has_sums)

    def _whole_sums(self, output: _Output) -> LocalTile | None:
        plan, builder, precision, order = output.plan, self.builder, self.problem.precision, self.problem.d.order
        assert precision.exactness
        if not (volume(plan.sums.region(self.rank)) and (output.has_sums or plan.fold)):
            return None
        builder.phase, planes = "sum", self._planes(output)
        for plane in [] if output.has_sums else planes:
            builder.emit(ApplyEpilog(None, plane.ref), Queue.COMPUTE)
        totals: list[LocalTile | None] = [*planes]
        if plan.fold:
            if plan.fold.sharing.members.max() > MOST_ADDENDS:
                raise UnsupportedError(f"exact sums can be split over at most {MOST_ADDENDS} ranks; split k less")
            mover = Mover(builder, precision.carrier, order)
            totals = [mover.fold(plan.fold, plane, f"out.fold{number}") for number, plane in enumerate(planes)]
        here, rounded = plan.finished.region(self.rank), output.finished
        if rounded is None:
            return None
        if output.epilog != PLAIN or rounded.ref.type is not precision.sums or rounded.ref.conjugated:
            rounded = builder.scratch(f"out.rounded{output.slot}", precision.sums, here, order)
        addends = tuple(_strided(total, here) for total in totals)
        rebuild = CrtReconstruct(precision.exactness, addends, Rounding(_strided(rounded, here), *output.norms))
        builder.emit(rebuild, Queue.TRANSFER if plan.fold else Queue.COMPUTE)
        return rounded
