"""What precedes an emulated product: factors that are summed or uploaded, and the memory that the guard keeps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from distgemm.compiler.lower.redistribution import redistribution_seconds
from distgemm.compiler.memory import MOST_STEPS, PADDING_BYTES, moving_bytes
from distgemm.compiler.schedule.search import refusal
from distgemm.compiler.target import Target
from distgemm.emulation.error_bound import RangeStats, usual_width
from distgemm.emulation.moduli import Exactness
from distgemm.emulation.problem import EmulatedProblem, norms_of
from distgemm.layout.distribution import Axis, Distribution, Holding
from distgemm.layout.indices import EMPTY, IndexSet, Region, Shape, lengths, whole
from distgemm.layout.view import View
from distgemm.problem.elements import FLOAT64
from distgemm.problem.operands import Operand
from distgemm.problem.problem import Problem
from distgemm.problem.redistribution import Redistribution
from distgemm.problem.refs import Ref
from distgemm.problem.result import Result
from distgemm.quantities import ceil_div

RANGES = Ref("ranges", FLOAT64, View.dense((2, len(RangeStats._fields))))  # of A and of B
# A factor stays on the device if it takes a small share of a limit that has room to spare. Its memory is pooled.
_UPLOADED_SHARE, _LEAST_UPLOADING_LIMIT, _MOST_UPLOADED_BYTES = 1 / 8, 256 << 20, 1 << 30


@dataclass(frozen=True)
class Preparation:
    native: Problem  # with each Partial factor summed beforehand, and those on the host uploaded
    fetches: list[Redistribution]  # the moves that do so
    kept: dict[str, int]  # the bytes of the buffers that last from the guard's programs to the product's
    target: Target  # less those

    @property
    def usual(self) -> EmulatedProblem:
        """The product for ordinary data."""
        return EmulatedProblem.of(self.native, Exactness(usual_width(self.native.precision.sums, self.native.k)))


def prepare(problem: Problem, target: Target) -> Preparation:
    """Refuses a limit that is too low for the guard, and names one that is enough for the product too.

    The guard must see the very values that are multiplied, and two sums of the same addends may round differently.
    So a Partial factor is summed once, into stripes. One on the host is uploaded once, or else for each of the
    guard's two rounds too.
    """
    if problem.contraction:
        problem = replace(problem, a=_with_all_terms(problem, problem.a), b=_with_all_terms(problem, problem.b))
    factors = problem.a, problem.b
    fetched = {each.name: found for each in factors if (found := _fetched(each, target.memory_limit))}
    native = replace(problem, a=fetched.get("a", problem.a), b=fetched.get("b", problem.b))
    if fetched:  # a copy says nothing of where its values came from
        native = replace(native, shared_factors=frozenset())
    kept = {RANGES.buffer: RANGES.nbytes}
    for operand in (norms_of(native, native.a), norms_of(native, native.b), *fetched.values()):
        kept |= {ref.buffer: int(operand.distribution.sizes.max()) * ref.type.size for ref in operand.refs if ref}

    kept_bytes = sum(kept.values())
    margins = [_reading_bytes(each, each.name in fetched) for each in (native.a, native.b)]
    margin = max(ceil_div(kept_bytes, 3), *margins)
    target = replace(target, memory_limit=target.memory_limit - kept_bytes, kept_bytes=kept_bytes, kept_margin=margin)
    no_arrays = (None,) * problem.ranks
    fetches = [Redistribution(x, Result(fetched[x.name], (), no_arrays)) for x in factors if x.name in fetched]
    seconds = sum(redistribution_seconds(each, prod(each.source.distribution.shape) or 1, target) for each in fetches)
    target = replace(target, kept_seconds=seconds)
    preparation = Preparation(native, fetches, kept, target)
    if target.memory_limit < margin:
        raise refusal(preparation.usual, target)
    return preparation


def _with_all_terms(problem: Problem, factor: Operand) -> Operand:
    """The factor repeated along each summed axis that it lacks, since a line's norm must count every term."""
    first = problem.axes.m + (factor.name == "a")
    for place, axis in enumerate(range(len(problem.axes))[problem.axes.summed], first):
        if factor.axes[place] is None:
            factor = _repeated(factor, place, axis, problem.extents[axis])
    return factor


def _repeated(factor: Operand, place: int, axis: int, extent: int) -> Operand:
    """The factor with its axis `place`, of extent 1, repeated along the product's `axis`."""

    def changed(values: Sequence[Any], value: Any) -> tuple[Any, ...]:
        return (*values[:place], value, *values[place + 1 :])

    def repeated(view: View) -> View:
        return View(view.offset, changed(view.shape, extent), changed(view.strides, 0))

    old = factor.distribution
    held = old.axes[place].map(lambda part: IndexSet.span(0, extent) if part else EMPTY)
    distribution = Distribution(changed(old.shape, extent), changed(old.axes, held), old.holding)
    refs = tuple(ref and ref.seen_as(repeated(ref.view)) for ref in factor.refs)
    return replace(factor, distribution=distribution, refs=refs, axes=changed(factor.axes, axis))


def _fetched(factor: Operand, limit: int) -> Operand | None:
    """The factor in a buffer that outlasts the guard, or None if it is read where it lies."""
    place, room = factor.distribution, min(_UPLOADED_SHARE * limit, _MOST_UPLOADED_BYTES)
    fits = limit >= _LEAST_UPLOADING_LIMIT and int(place.sizes.max()) * factor.type.size <= room
    is_read_in_part = place.holding is Holding.REPLICAS and place.ranks > 1  # by each rank's guard and product
    if place.holding is Holding.ADDENDS:
        place = divided(place.shape, whole(place.shape), place.ranks)
    elif not (factor.on_host.any() and fits) or is_read_in_part:
        return None
    views = (View.dense(tuple(piece), factor.order) for piece in place.lengths.T.tolist())
    refs = tuple(Ref(f"{factor.name}.fetched", factor.type, view) if view.size else None for view in views)
    return replace(factor, distribution=place, refs=refs, stored=factor.type, snapshots=frozenset())


def divided(shape: Shape, region: Region, ranks: int) -> Distribution:
    """The region, cut evenly along its longest axis."""
    cut = int(np.argmax(lengths(region)))
    axes = [Axis.same(indices, ranks) for indices in region]
    axes[cut] = Axis.listed([region[cut].piece(rank, ranks) for rank in range(ranks)])
    return Distribution(shape, axes)


def _reading_bytes(factor: Operand, is_fetched: bool) -> int:
    """A limit within which the guard can fetch and read the factor."""
    if is_fetched:
        return 2 * moving_bytes(factor) + PADDING_BYTES  # type_a or type_b may have halved the addends
    if factor.on_host.any() or not factor.type.holds(factor.stored):
        chunk = ceil_div(int(factor.distribution.sizes.max()), MOST_STEPS)
        return 4 * chunk * (factor.stored.size + factor.type.size)
    return 0
