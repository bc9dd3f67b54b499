"""The lowering that leaves block scales to the kernel, and so converts no factor."""

from distgemm.compiler.lower.product import Lowering, StepInputs
from distgemm.compiler.schedule.schedule import Step
from distgemm.ir.builder import LocalTile
from distgemm.ir.operations import BlockScale, Multiply, MultiplyScaled, Operation
from distgemm.layout.indices import Region
from distgemm.problem.operands import Operand
from distgemm.problem.refs import Ref


class ScaledLowering(Lowering):
    def scaled(self, operand: Operand, tile: LocalTile, step: Step) -> LocalTile:
        return tile

    def product(self, a: Ref, b: Ref, inputs: StepInputs, region: Region) -> Operation:
        plain, (left, right) = super().product(a, b, inputs, region), inputs.factors[2:]
        a_scale, b_scale = self.problem.block_scales
        assert isinstance(plain, Multiply) and left and right
        rows, columns, terms = self.planner.computed(inputs.step).region(self.rank)[-3:]
        by_rows = BlockScale(left.seen_as(left.view.permute((-2, -1))), a_scale.block[-2], rows)
        by_columns = BlockScale(right.seen_as(right.view.permute((-1, -2))), b_scale.block[-1], columns)
        return MultiplyScaled.of(plain, (by_rows, by_columns), terms)
