"""What the entries of the kernels on the float64 tensor cores share."""

from distgemm.backends.cuda.entries.base import Entry
from distgemm.backends.cuda.kernels.operands import Types, has_fragments
from distgemm.ir.operations import Multiply
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.precision import FAST_MODES
from distgemm.problem.refs import EpilogTerms


class FragmentsEntry(Entry):
    """A kernel for the four BLAS types, which sums in float64 and applies alpha and beta itself."""

    def takes_types(self, a: ElementType, b: ElementType) -> bool:
        precision = self.setup.precision
        is_plain = a is b is precision.sums and precision.compute not in FAST_MODES
        return is_plain and a in el.BLAS_TYPES and has_fragments(self.setup.card)

    def applies(self, product: Multiply) -> bool:
        epilog = product.epilog
        is_uniform = all(ref.type is product.a.type for ref in product.results)
        is_finished = self.setup.precision.finish is product.a.type or not (epilog.scaled or epilog.c)
        return (
            len(product.extents) == 4
            and is_uniform
            and is_finished
            and epilog == EpilogTerms(epilog.scaled, c=epilog.c)
        )

    @staticmethod
    def types(type_: ElementType) -> Types:
        return Types(type_, type_, type_)
