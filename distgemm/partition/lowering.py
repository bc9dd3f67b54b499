"""A schedule as one rank's program: move A and B, multiply, and after the k loop move the sums to D."""

from dataclasses import dataclass
from math import prod

from distgemm.model.indices import Region, Shape, lengths, volume
from distgemm.model.operands import Operand
from distgemm.model.operations import PLAIN, Epilogue, Finish, Multiply, Queue, Ref, Transfer
from distgemm.model.problem import Problem
from distgemm.partition.moves import Move
from distgemm.partition.program import Builder, Held, Program
from distgemm.partition.schedule import Conclusion, Schedule, Step, Stepper
from distgemm.partition.stripes import into_stripes, stripes
from distgemm.partition.transfers import Mover, fetch, own_piece, result_store, write_back


@dataclass
class _Output:
    """One chunk of D on its way."""

    plan: Conclusion
    zone: int
    slot: int
    store: Held | None  # holds the part of the chunk that this rank ends up with
    finished: Held | None  # holds the part that this rank applies the epilogue to
    sums: Held | None = None
    has_sums: bool = False
    is_finished: bool = False
    epilogue: Epilogue = PLAIN


@dataclass
class _Work:
    step: Step
    a: Ref | None
    b: Ref | None
    output: _Output


def lower(problem: Problem, schedule: Schedule, rank: int) -> Program:
    """The program has no waits yet, and its products are not yet fitted to a device."""
    return _Lowering(problem, schedule, rank).run()


def _mark_crowded(program: Program) -> None:
    """An input's transfer runs beside the product before it, and a result's beside the product after it."""
    instructions, latest, follows_result = program.instructions, None, False
    for number, instruction in enumerate(instructions):
        if isinstance(instruction.operation, Multiply):
            instructions[number] = instruction._replace(is_crowded=follows_result)
            latest, follows_result = number, False
        elif isinstance(instruction.operation, Transfer):
            if instruction.phase in ("sum", "move result"):
                follows_result = True
            elif latest is not None:
                instructions[latest] = instructions[latest]._replace(is_crowded=True)


def _strided(held: Held | None, region: Region) -> Ref:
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
        self.own: dict[str, Held | None] = {}
        self.fetched: dict[str, int] = {}
        self.resident: dict[str, tuple[Step, Ref | None]] = {}
        self.outputs = 0

    def run(self) -> Program:
        problem, builder = self.problem, self.builder
        if not prod(problem.extents[:-1]):
            return builder.program
        builder.phase = "prepare"
        clears = self.stepper.is_partial and not self.stepper.covers_result
        for operand in problem.inputs:
            self.own[operand.name] = own_piece(builder, operand, self.rank in self.stepper.snapshots(operand))
        if clears and (whole := problem.d.refs[self.rank]):
            builder.emit(Finish(None, whole), Queue.COMPUTE)
        builder.fork()

        # An upload keeps the host busy, so with host inputs the finished chunk is sent off first.
        looks_ahead = self.schedule.overlap and not any(operand.on_host.any() for operand in problem.inputs)
        steps = self.schedule.each_step()
        work = self._gather(next(steps), None)
        for step in steps:
            self._multiply(work)
            if not looks_ahead:
                self._conclude(work)
            following = self._gather(step, work.output)
            if looks_ahead:
                self._conclude(work)
            work = following
        self._multiply(work)
        self._conclude(work)
        if self.schedule.overlap:
            _mark_crowded(builder.program)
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
        work = _Work(step, self._factor(self.problem.a, step), self._factor(self.problem.b, step), output)
        if self._is_last_of_k(step):
            shape = lengths(output.plan.finished.region(self.rank))
            refs = {name: self._fetch(self.problem.extras[name], move) for name, move in output.plan.extras.items()}
            present = {name: _broadcast(ref, shape) for name, ref in refs.items() if ref}
            output.epilogue = self.problem.epilogue.with_refs(present)
        return work

    def _open_output(self, step: Step) -> _Output:
        plan, d = self.stepper.conclusion(step), self.problem.d
        self.outputs += 1
        zone, slot = self.outputs, (self.outputs - 1) % self.schedule.slots(2, is_output=True)
        store = result_store(self.builder, d, plan.delivery.wanted.region(self.rank), zone, slot)
        finished, here = None, plan.finished.region(self.rank)
        if volume(here):
            is_direct = self.schedule.steps[-1] == 1 and self.problem.extents[-1] and not (plan.fold or plan.carry)
            in_store = store and (
                store.view(here) or (is_direct and stripes(store, here) and not self.stepper.is_partial)
            )
            finished = store if in_store else self.builder.scratch(f"out.finished{slot}", d.type, here, d.order)
        return _Output(plan, zone, slot, store, finished)

    def _sums(self, output: _Output) -> Held:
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
        if self.schedule.steps[-1] == 1 and not (output.plan.fold or output.plan.carry):
            assert output.finished is not None
            if target := output.finished.view(tile[:-1]):
                product = Multiply(a, b, target, output.epilogue)
            else:
                product = into_stripes(a, b, output.finished, tile[:-1], output.epilogue)
            output.is_finished = True
        else:
            product = Multiply(a, b, _strided(self._sums(output), tile[:-1]), accumulate=output.has_sums)
            output.has_sums = True
        self.builder.emit(product, Queue.COMPUTE)

    def _conclude(self, work: _Work) -> None:
        if not self._is_last_of_k(work.step):
            return
        output, plan, builder, d = work.output, work.output.plan, self.builder, self.problem.d
        sums = self._whole_sums(output)
        if output.finished and not output.is_finished:
            builder.phase = "finish"
            here = plan.finished.region(self.rank)
            if sums != output.finished or output.epilogue != PLAIN:
                finish = Finish(sums and _strided(sums, here), _strided(output.finished, here), output.epilogue)
                builder.emit(finish, Queue.TRANSFER if plan.fold or plan.carry else Queue.COMPUTE)
        builder.phase = "move result"
        Mover(builder, d.type, d.order).deliver(plan.delivery, output.finished, output.store)
        write_back(builder, d, output.store, output.zone)

    def _whole_sums(self, output: _Output) -> Held | None:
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
                builder.emit(Finish(None, sums.ref), Queue.COMPUTE)
        if plan.fold:
            into = None if plan.carry or self.rank in problem.c_is_out else output.finished
            sums = Mover(builder, precision.wire, order).fold(plan.fold, sums, "out.fold", into)
        if plan.carry:
            here = plan.finished.region(self.rank)
            landing = builder.scratch("out.carried", precision.sums, here, order) if volume(here) else None
            Mover(builder, precision.sums, order).deliver(plan.carry, sums, landing)
            sums = landing
        return sums
