"""A lowered program with its extents, offsets and strides left open, so that a new shape skips the early passes.

Under the stationary schedule every ref is a whole array: a caller's, or a dense buffer of an operand's shape. What
building the problem, choosing and lowering decide then depends only on what `template_key` holds. So filling in
the numbers gives the very program that those passes would.
"""

from collections.abc import Hashable, Sequence
from enum import IntEnum
from math import prod
from typing import NamedTuple

from distgemm.compiler.memory import move_budget
from distgemm.compiler.result_layout import LARGEST_REPLICATED_BYTES
from distgemm.compiler.schedule.schedule import Schedule
from distgemm.compiler.schedule.stationary import has_little_on_host, is_too_small_to_search
from distgemm.compiler.target import Target
from distgemm.ir.operations import ApplyEpilog, Collective, Contract, Copy, Multiply, Operation
from distgemm.ir.program import Instruction, Program
from distgemm.layout.distribution import Holding
from distgemm.layout.indices import lengths
from distgemm.layout.layouts import Cheapest, Replicated
from distgemm.layout.overlap import overlaps_itself
from distgemm.layout.view import Order, View
from distgemm.problem.call import OUT, ROLES, ArraySpec, Call
from distgemm.problem.operands import Operand
from distgemm.problem.problem import Problem
from distgemm.problem.refs import EpilogTerms, Ref

Specs = Sequence[ArraySpec | None]  # by role
_NONE = -1  # as an axis: the lists that it indexes end with an extent of 1, or a stride of 0


class Reach(IntEnum):
    """Which other arrays a template serves, beside those of other sizes."""

    ALIKE = 0
    ANY_ORDER = 1  # of their axes in memory
    ANY_MATRICES = 2  # also single and repeating axes, and conjugated factors


def template_key(call: Call, reach: Reach = Reach.ALIKE) -> Hashable:
    """The call without its sizes, and without what else the reach leaves open."""
    least = 1 if reach else 2  # of the strides that look alike
    key: list[Hashable] = [
        reach,
        call.settings,
        call.scalars,
        call.overlapping,
        call.c_is_out,
        call.shares_factors,
        call.is_redistribution,
    ]
    for place, spec in enumerate(call.specs):
        if spec is None:
            continue
        dtype, _, (_, shape, strides), library, device, conjugated, writable = spec
        if reach is Reach.ANY_MATRICES:
            key += place, dtype, library, device, conjugated and place > 1, writable, len(shape), 0 in shape
        else:
            kinds = [n if n < 2 else 2 + (step if 0 <= step < least else least) for n, step in zip(shape, strides)]
            key += place, dtype, library, device, conjugated, writable, tuple(kinds)
    return tuple(key)


class _Source(NamedTuple):
    """Where an array's strides come from."""

    place: int | None  # of the caller's array among the roles; None for a dense buffer
    axes: tuple[int, ...]  # for each axis of the operand: the array's own, or for a buffer the product's
    order: Order  # of a buffer


class _OpenRef(NamedTuple):
    ref: Ref  # conjugated where that is more than the caller's array is
    source: _Source
    axes: tuple[int, ...]  # the product's, which give its extents
    moving: tuple[int, ...] | None  # for each axis the source's, or _NONE where it repeats; None for a flat run
    is_input: bool  # whose single axes have no stride

    def filled(self, specs: Specs, extents: list[int]) -> Ref:
        (buffer, type_, _, conjugated, on_host, zone, is_packed), source, axes, moving, is_input = self
        shape = tuple([extents[axis] for axis in axes])
        if source.place is None:
            offset, _, strides = View.dense(tuple([extents[axis] for axis in source.axes]), source.order)
        else:
            _, _, (offset, own, strides), _, _, is_conjugate, _ = specs[source.place]  # type: ignore[misc]
            conjugated ^= is_conjugate
            if is_input and 1 in own:
                strides = tuple([stride * (extent > 1) for extent, stride in zip(own, strides)])
        if moving is None:
            view = View(offset, (prod(shape),), (1,))
        else:
            strides = (*strides, 0)
            view = View(offset, shape, tuple([strides[axis] for axis in moving]))
        return Ref(buffer, type_, view, conjugated, on_host, zone, is_packed)


class _Tie(NamedTuple):
    own: int  # an array's axis
    axis: int  # the product's
    broadcasts: bool  # it may have extent 1 whatever the product has
    grows: bool  # it may be longer where A has extent 1


class Filled(NamedTuple):
    lowered: Program
    extents: list[int]  # of this rank's tile
    new_array: ArraySpec | None


class Template:
    def __init__(self, problem: Problem, target: Target, schedule: Schedule, lowered: Program, call: Call) -> None:
        self.problem, self.target, self._lowered = problem, target, lowered
        self.shared_axes = [axis for axis, count in enumerate(schedule.grid) if count == 1]  # whole on every rank
        self._budget, self._new_array = move_budget(problem, target), problem.result.new_arrays[lowered.rank]
        self._result_axes = problem.result_axes
        self._operands = {each.name: each for each in (*problem.inputs, *problem.unread, problem.d)}
        self._passed = {role: spec for role, spec in zip(ROLES, call.specs) if spec}
        self.reach = Reach.ALIKE
        if problem.ranks == 1 and not lowered.buffers:
            are_matrices = all(role in ROLES[:4] and len(spec.view.shape) > 1 for role, spec in self._passed.items())
            is_plain = (
                are_matrices
                and not problem.contraction
                and not any(call.settings.layout(role) != Replicated() for role in self._passed)
            )
            self.reach = Reach.ANY_MATRICES if is_plain else Reach.ANY_ORDER
        has_sizes = any(getattr(call.settings.layout(role), "sizes", None) for role in self._operands)
        tile = lengths(schedule.tiles.region(lowered.rank))
        self._stated = [(axis, tile[axis]) for axis, count in enumerate(schedule.grid) if has_sizes and count > 1]
        is_chosen = isinstance(call.settings.out_layout, Cheapest) and problem.ranks > 1
        self._is_replicated_by_choice = is_chosen and problem.d.distribution.holding is Holding.REPLICAS
        self._ties = [(ROLES.index(role), self._tied_axes(role)) for role in self._passed]
        # Buffers follow the order of an operand's axes in memory, and a collective uses a dense array in place.
        self._arrangements = [
            (ROLES.index(role), _arrangement(spec.view)) for role, spec in self._passed.items() if lowered.buffers
        ]
        pieces = (operand.refs[lowered.rank] for operand in self._operands.values())
        self._on_host = [self._opened(ref, None) for ref in pieces if ref and ref.on_host]
        self._refs = [
            [self._opened(*each, place != 2) for place, each in enumerate(self._labelled_refs(op))]
            for op, *_ in lowered.instructions
        ]

    @staticmethod
    def of(
        problem: Problem, target: Target, schedule: Schedule, lowered: Program, calls: Sequence[Call]
    ) -> "Template | None":
        """None unless other sizes would be lowered alike."""
        operands = *problem.inputs, *problem.unread, problem.d
        layouts = (calls[0].settings.layout(operand.name) for operand in operands)
        passed = {role for role, spec in zip(ROLES, calls[lowered.rank].specs) if spec}
        precision = problem.precision
        may_widen = precision.a.is_integer and precision.b.is_integer and not precision.d.is_integer  # for a long k
        is_open = (
            schedule.is_stationary
            and all(layout._fits_any_shape(problem.ranks) for layout in layouts)
            and passed <= {operand.name for operand in operands}
            and all(len({ref.view.order for ref in operand.refs if ref}) == 1 for operand in operands)
            and not (may_widen or problem.triangle or problem.block_scales)
            and not (problem.ranks > 1 and any(map(_repeats, calls)))
            and not _has_diagonal(problem)
            and all(_is_whole(instruction.operation) for instruction in lowered.instructions)
        )
        return Template(problem, target, schedule, lowered, calls[lowered.rank]) if is_open else None

    def _tied_axes(self, role: str) -> list[_Tie]:
        """Those that may be longer than 1. A repeated batch axis keeps its place."""
        operand, shape = self._operands[role], self._passed[role].view.shape
        is_open, batch = self.reach is Reach.ANY_MATRICES, len(operand.axes) - 2
        return [
            _Tie(
                own,
                place if axis is None else axis,
                is_open and (role == "c" or (role != "out" and place < batch)),
                role == "b" and place < batch,
            )
            for place, (own, axis) in enumerate(zip(operand.passed_axes, operand.axes))
            if own is not None and (is_open or shape[own] > 1)
        ]

    def _labelled_refs(self, operation: Operation | None) -> list[tuple[Ref, tuple[int, ...] | None]]:
        """An operation's refs, each with the product's axes that it spans, or None for those of its operand."""
        axes = self.problem.axes
        outer, outputs = tuple(range(len(axes))[axes.outer]), tuple(range(len(axes))[axes.outputs])
        match operation:
            case Multiply():
                summed = range(len(axes))[axes.summed]
                factors = (operation.a, (*outer, axes.m, *summed)), (operation.b, (*outer, *summed, axes.n))
                return [*factors, *((ref, outputs) for ref in operation.results)]
            case ApplyEpilog(sums=Ref() as sums):
                return [(ref, outputs) for ref in (sums, operation.dest, *operation.epilog.refs.values())]
            case Copy():
                return [(operation.source, None), (operation.dest, None)]
            case Collective(send=Ref() as send, receive=Ref() as receive):
                return [(send, None), (receive, None)]
        raise TypeError(operation)

    def _opened(self, ref: Ref, spanned: tuple[int, ...] | None, is_input: bool = True) -> _OpenRef:
        buffer = self._lowered.buffers.get(ref.buffer)
        operand = self._operands[buffer.id.operand if buffer else ref.buffer]
        own_axes = _or_none(operand.axes)
        if buffer or ref.buffer not in self._passed:
            source = _Source(None, own_axes, operand.order if buffer else _passed_order(operand))
            origins: Sequence[int] = range(len(own_axes))
        else:
            origins = _or_none(operand.passed_axes)
            source = _Source(ROLES.index(ref.buffer), origins, ())
            ref = ref._replace(conjugated=ref.conjugated != self._passed[ref.buffer].conjugated)
        is_open = self.reach is Reach.ANY_MATRICES
        moves = [own is not None for own in operand.passed_axes] if is_open else ref.view.strides
        moving = tuple(origin if does else _NONE for origin, does in zip(origins, moves))
        return _OpenRef(
            ref, source, spanned or own_axes, moving if len(ref.view.shape) > 1 else None, is_open and is_input
        )

    def fill(self, specs: Specs) -> Filled | None:
        """This rank's program for arrays with the template's key. None if it takes the early passes to tell.

        That includes all wrong arguments. The ranks have yet to compare their extents along the shared axes.
        """
        problem, extents = self.problem, [0] * (len(self.problem.axes) + 1)
        for place, ties in self._ties:
            shape = specs[place].view.shape  # type: ignore[union-attr]
            for own, axis, broadcasts, grows in ties:
                if extents[axis] <= grows:
                    extents[axis] = shape[own]
                elif extents[axis] != shape[own] and not (broadcasts and shape[own] == 1):
                    return None
        extents = [extent or 1 for extent in extents]
        if (out := specs[OUT]) and overlaps_itself(out.view):
            return None
        if any(_arrangement(specs[place].view) != known for place, known in self._arrangements):  # type: ignore[union-attr]
            return None
        tile = problem.ranks > 1 and problem.axes.by_group(extents)
        if tile and not (is_too_small_to_search(problem, self.target.machine, tile) and self._keeps_layouts(extents)):
            return None
        if self._on_host and not has_little_on_host(each.filled(specs, extents) for each in self._on_host):
            return None

        program, buffers = Program(self._lowered.rank), self._lowered.buffers
        for (operation, queue, phase, *_), open_refs in zip(self._lowered.instructions, self._refs):
            refs = [each.filled(specs, extents) for each in open_refs]
            program.instructions.append(Instruction(_with_refs(operation, refs), queue, phase))
            for ref in refs if buffers else ():
                if ref.buffer in buffers:
                    program.reserve(buffers[ref.buffer].id, ref)
        # The search goes by a bound, which counts an operand at most three times.
        if buffers and 3 * program.workspace_bytes > self._budget:
            return None
        return Filled(program, extents[:-1], self._new_array and self._resized(self._new_array, extents))

    def _keeps_layouts(self, extents: list[int]) -> bool:
        """Whether shards have the sizes that their layouts state, and the planner would choose the same layout."""
        nbytes = self._is_replicated_by_choice and prod(extents[self.problem.axes.outputs]) * self.problem.d.type.size
        if nbytes > LARGEST_REPLICATED_BYTES:
            return False
        return all(extents[axis] == size for axis, size in self._stated)

    def whole(self, role: str, specs: Specs, filled: Filled) -> Ref:
        """The ref to all of this rank's piece of an input."""
        ref = self._operands[role].refs[self._lowered.rank]
        assert ref is not None
        return self._opened(ref, None).filled(specs, [*filled.extents, 1])

    def _resized(self, result: ArraySpec, extents: list[int]) -> ArraySpec:
        shape = tuple([extents[axis] for axis in self._result_axes])
        return ArraySpec(result.dtype, result.itemsize, View.dense(shape), result.library, result.device)


def _repeats(call: Call) -> bool:
    """Whether an array repeats along an axis. It may then span all ranks' extent there, and not its own rank's."""
    return any(spec and spec.view.distinct().shape != spec.view.shape for spec in call.specs)


def _or_none(axes: Sequence[int | None]) -> tuple[int, ...]:
    return tuple(_NONE if axis is None else axis for axis in axes)


def _passed_order(operand: Operand) -> Order:
    """The order in memory of a row-major array as the caller sees it. The axes that were added come first."""
    origins = _or_none(operand.passed_axes)
    return tuple(sorted(range(len(origins)), key=origins.__getitem__))


def _has_diagonal(problem: Problem) -> bool:
    """A diagonal's stride is none of the caller's array's."""
    terms = (problem.contraction.a, problem.contraction.b or "") if problem.contraction else ()
    return any(len(set(term)) < len(term) for term in terms)


def _arrangement(view: View) -> tuple[Order, bool]:
    order = view.order
    return order, view.is_dense(order)


def _is_whole(operation: Operation | None) -> bool:
    """Whether an operation of a stationary program takes its arrays whole."""
    if isinstance(operation, Collective):
        return operation.kind == "all_reduce"
    return isinstance(operation, Multiply | Copy) or (isinstance(operation, ApplyEpilog) and operation.sums is not None)


def _with_refs(operation: Operation | None, refs: list[Ref]) -> Operation:
    """The refs are in the order of `Template._labelled_refs`."""
    match operation:
        case Multiply():
            fields = refs[0], refs[1], refs[2], _with_terms(operation.epilog, refs[3:]), operation.accumulate
            return Contract(*fields, operation.b_is_one) if type(operation) is Contract else Multiply(*fields)
        case ApplyEpilog():
            return ApplyEpilog(refs[0], refs[1], _with_terms(operation.epilog, refs[2:]), operation.accumulate)
        case Collective():
            return Collective(operation.kind, operation.members, refs[0], refs[1], operation.root)
    return Copy(refs[0], refs[1])


def _with_terms(epilog: EpilogTerms, refs: list[Ref]) -> EpilogTerms:
    return epilog.with_refs(dict(zip(epilog.refs, refs))) if refs else epilog
