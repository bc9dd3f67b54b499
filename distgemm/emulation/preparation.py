"""What precedes an emulated product: sums of Partial factors, and the memory that the guard keeps."""

from dataclasses import dataclass, replace

import numpy as np

from distgemm.compiler.memory import MOST_STEPS, PADDING_BYTES, moving_bytes
from distgemm.compiler.schedule.search import refusal
from distgemm.compiler.target import Target
from distgemm.emulation.error_bound import RangeStats, usual_width
from distgemm.emulation.moduli import Exactness
from distgemm.emulation.problem import EmulatedProblem, norms_of
from distgemm.errors import UnsupportedError
from distgemm.ir.operations import Ref
from distgemm.layout.distribution import Axis, Distribution, Holding
from distgemm.layout.indices import Region, Shape, lengths, whole
from distgemm.layout.view import View
from distgemm.problem.elements import FLOAT64
from distgemm.problem.operands import Operand
from distgemm.problem.problem import Problem
from distgemm.problem.redistribution import Redistribution
from distgemm.problem.result import Result
from distgemm.quantities import ceil_div

RANGES = Ref("ranges", FLOAT64, View.dense((2, len(RangeStats._fields))))  # of A and of B


@dataclass(frozen=True)
class Preparation:
    native: Problem  # with each Partial factor summed beforehand
    summations: list[Redistribution]  # the moves that do so
    kept: dict[str, int]  # the bytes of the buffers that last from the guard's programs to the product's
    target: Target  # less those

    @property
    def usual(self) -> EmulatedProblem:
        """The product for ordinary data."""
        return EmulatedProblem.of(self.native, Exactness(usual_width(self.native.precision.sums, self.native.k)))


def prepare(problem: Problem, target: Target) -> Preparation:
    """Refuses a limit that is too low for the guard, and names one that is enough for the product too.

    The guard must see the very values that are multiplied, and two sums of the same addends may round differently.
    So a Partial factor is summed once, into stripes.
    """
    if len(problem.extents[problem.axes.summed]) > 1:
        raise UnsupportedError("emulated and reproducible products sum over one axis; merge the summed axes first")
    factors = problem.a, problem.b
    summed = {each.name: _striped(each) for each in factors if each.distribution.holding is Holding.ADDENDS}
    native = replace(problem, a=summed.get("a", problem.a), b=summed.get("b", problem.b))
    kept = {RANGES.buffer: RANGES.nbytes}
    for operand in (norms_of(native, native.a), norms_of(native, native.b), *summed.values()):
        kept |= {ref.buffer: int(operand.distribution.sizes.max()) * ref.type.size for ref in operand.refs if ref}

    kept_bytes = sum(kept.values())
    margins = [_reading_bytes(each, each.name in summed) for each in (native.a, native.b)]
    margin = max(ceil_div(kept_bytes, 3), *margins)
    target = replace(target, memory_limit=target.memory_limit - kept_bytes, kept_bytes=kept_bytes, kept_margin=margin)
    no_arrays = (None,) * problem.ranks
    summations = [Redistribution(x, Result(summed[x.name], (), no_arrays)) for x in factors if x.name in summed]
    preparation = Preparation(native, summations, kept, target)
    if target.memory_limit < margin:
        raise refusal(preparation.usual, target)
    return preparation


def _striped(factor: Operand) -> Operand:
    shape = factor.distribution.shape
    stripes = divided(shape, whole(shape), factor.distribution.ranks)
    views = (View.dense(tuple(piece), factor.order) for piece in stripes.lengths.T.tolist())
    refs = tuple(Ref(f"{factor.name}.summed", factor.type, view) if view.size else None for view in views)
    return replace(factor, distribution=stripes, refs=refs, stored=factor.type, snapshots=frozenset())


def divided(shape: Shape, region: Region, ranks: int) -> Distribution:
    """The region, cut evenly along its longest axis."""
    cut = int(np.argmax(lengths(region)))
    axes = [Axis.same(indices, ranks) for indices in region]
    axes[cut] = Axis.listed([region[cut].piece(rank, ranks) for rank in range(ranks)])
    return Distribution(shape, axes)


def _reading_bytes(factor: Operand, is_summed: bool) -> int:
    """A limit within which the guard can sum and read the factor."""
    if is_summed:
        return 2 * moving_bytes(factor) + PADDING_BYTES  # type_a or type_b may have halved the addends
    if factor.on_host.any() or not factor.type.holds(factor.stored):
        chunk = ceil_div(int(factor.distribution.sizes.max()), MOST_STEPS)
        return 4 * chunk * (factor.stored.size + factor.type.size)
    return 0
