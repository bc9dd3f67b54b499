"""The arithmetic of an epilog, which all engines share."""

from distgemm.ir.operations import ApplyEpilog
from distgemm.problem.elements import ElementType
from distgemm.problem.precision import Precision, addend_type
from distgemm.problem.refs import PLAIN


def wraps_sums(finish: ApplyEpilog, precision: Precision | None) -> bool:
    """Whether integer sums were made in floating point, and have yet to wrap into int32."""
    return bool(finish.sums and precision and precision.sums.is_integer and not finish.sums.type.is_integer)


def is_strict(finish: ApplyEpilog, precision: Precision | None) -> bool:
    """Whether an ApplyEpilog must round each operation by itself, and write only one kind of NaN."""
    is_last_step = not finish.accumulate and (finish.sums or finish.epilog != PLAIN)
    return bool(precision and precision.is_reproducible and is_last_step)


def epilog_arithmetic(finish: ApplyEpilog, precision: Precision | None) -> ElementType | None:
    """The type in which an ApplyEpilog is evaluated, or None if it only converts or clears."""
    if precision is None:
        return None
    if finish.epilog != PLAIN or (is_strict(finish, precision) and not precision.sums.is_integer):
        return precision.finish
    if finish.accumulate:
        return addend_type(finish.dest.type)
    return addend_type(precision.sums) if finish.parts > 1 or wraps_sums(finish, precision) else None
