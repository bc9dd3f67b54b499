"""The lowering of emulated products, whose unfinished sums are planes of limbs, rounded only when they are whole."""

from distgemm.backends.blas import transposed
from distgemm.backends.rules import Rules
from distgemm.compiler.legalize.legalizer import Expansion, expand
from distgemm.compiler.lower.product import Lowering, OutputChunk, StepInputs, broadcast, lower, strided
from distgemm.compiler.lower.transfers import MoveEmitter
from distgemm.compiler.schedule.schedule import Schedule
from distgemm.emulation.merging import folded, with_one_summed_axis
from distgemm.emulation.moduli import MOST_ADDENDS
from distgemm.emulation.operations import CrtReconstruct, ExactMultiply, Rounding
from distgemm.emulation.problem import EmulatedProblem
from distgemm.emulation.tiling import Tiling
from distgemm.errors import UnsupportedError
from distgemm.ir.buffers import BufferId, Use
from distgemm.ir.builder import LocalTile
from distgemm.ir.operations import ApplyEpilog, Queue
from distgemm.ir.program import Program
from distgemm.layout.indices import Region, lengths, volume
from distgemm.problem.refs import PLAIN, Ref


@lower.register
def _lower(problem: EmulatedProblem, schedule: Schedule, rank: int) -> Program:
    return _ExactLowering(problem, schedule, rank).run()


@expand.register
def _expand(product: ExactMultiply, rules: Rules, room: int) -> Expansion:
    tiling = Tiling(product, rules, room)
    return Expansion(tiling.need, tiling.count // tiling.fewest - 1, tiling.operations)


class _ExactLowering(Lowering):
    problem: EmulatedProblem

    def _planes(self, output: OutputChunk) -> list[LocalTile]:
        sums, region = self.problem.partial_sums, output.plan.sums.region(self.rank)
        return [self.scratch(Use.SUMS, output.slot, sums.type, region, plane) for plane in range(sums.planes)]

    def terms(self, a: Ref, b: Ref) -> list[tuple[Ref, Ref]]:
        axes, last = self.problem.axes, len(b.view.shape) - 1
        by_columns = b.seen_as(b.view.permute([*range(axes.m), last, *range(axes.m, last)]))
        pairs = with_one_summed_axis([a, by_columns], len(axes) - 1 - axes.n)
        return [(left, right.seen_as(transposed(right.view))) for left, right in pairs]

    def product(self, a: Ref, b: Ref, inputs: StepInputs, region: Region) -> ExactMultiply:
        output = inputs.output
        a_norms, b_norms = (broadcast(ref, lengths(region)) for ref in inputs.factors[2:] if ref)
        common = a, b, a_norms, b_norms, self.problem.exactness, self.problem.precision.sums
        if self.is_direct(output.plan):
            product = ExactMultiply(*common, strided(output.finished, region), output.epilog)
        else:
            planes = tuple(strided(plane, region) for plane in self._planes(output))
            product = ExactMultiply(*common, planes=planes, accumulate=output.has_sums)
        return folded(product) if self.problem.contraction else product

    def whole_sums(self, output: OutputChunk) -> LocalTile | None:
        plan, problem = output.plan, self.problem
        if not (volume(plan.sums.region(self.rank)) and (output.has_sums or plan.reduction)):
            return None
        self.builder.phase = "sum"
        totals, rounded, here = self._reduced_planes(output), output.finished, plan.finished.region(self.rank)
        if rounded is None:
            return None
        if output.epilog != PLAIN or rounded.ref.type is not problem.precision.sums or rounded.ref.conjugated:
            rounded = self.scratch(Use.ROUNDED, output.slot, problem.precision.sums, here)
        norms = (ref for name, ref in output.operands.items() if name not in problem.extras)
        addends, rounding = tuple(strided(total, here) for total in totals), Rounding(strided(rounded, here), *norms)
        queue = Queue.TRANSFER if plan.reduction else Queue.COMPUTE
        self.builder.emit(CrtReconstruct(problem.exactness, addends, rounding), queue)
        return rounded

    def _reduced_planes(self, output: OutputChunk) -> list[LocalTile | None]:
        reduction, planes, d = output.plan.reduction, self._planes(output), self.problem.d
        for plane in [] if output.has_sums else planes:
            self.builder.emit(ApplyEpilog(None, plane.ref), Queue.COMPUTE)
        if reduction is None:
            return [*planes]
        if reduction.shares.members.max() > MOST_ADDENDS:
            raise UnsupportedError(f"exact sums can be split over at most {MOST_ADDENDS} ranks; split k less")
        emitter = MoveEmitter(self.builder, self.problem.partial_sums.wire, d.order)
        buffers = (BufferId(Use.REDUCE, d.name, plane=number) for number in range(len(planes)))
        return [emitter.reduce(reduction, plane, buffer) for plane, buffer in zip(planes, buffers)]
