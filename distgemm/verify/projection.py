"""A distributed matrix times a few vectors, on the host and in higher precision, a block at a time."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from distgemm.backends.host import Array, store
from distgemm.comm.team import Team
from distgemm.layout.distribution import Distribution, Holding
from distgemm.layout.indices import IndexSet, Shape
from distgemm.layout.view import blocks
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.operands import Operand
from distgemm.problem.problem import Problem

_BLOCK_ELEMENTS = 1 << 17
_BLOCKS_QUEUED = 256


class Shard(NamedTuple):
    """This rank's part of an array, on the host."""

    array: Array
    distribution: Distribution


class Probe(NamedTuple):
    """The vectors x by which a matrix is multiplied."""

    vectors: Array
    weights: Array  # for each column of the matrix, the square of the largest factor that it gets


class Projection(NamedTuple):
    """A matrix M as a probe shows it."""

    values: Array  # M·x
    squares: Array  # each row's sum of |M|²·weights


class _Elements(NamedTuple):
    """Some elements of a matrix, and where they lie in it."""

    array: Array
    indices: list[Array]  # along each axis
    shape: Shape  # of the whole
    rounded_to: ElementType | None = None  # before they are multiplied, as the product rounds them
    conjugate: bool = False
    scaled: Callable[[Array, Array, Array], Array] | None = None  # applies block scales, by rows and columns


class Projector:
    """Projects the arrays of one problem. Collective throughout."""

    def __init__(self, team: Team, problem: Problem, block_scales: Mapping[str, Array]) -> None:
        self._block_scales = block_scales
        self._team, self._problem, precision = team, problem, problem.precision
        needs_long_double = {el.FLOAT64, el.INT32} & {precision.d.real, precision.sums.real}
        self.real = np.dtype(np.longdouble if needs_long_double else np.float64)
        self.wide = np.result_type(self.real, np.complex64) if precision.d.is_complex else self.real

    def result(self, shard: Shard, probe: Probe) -> Projection:
        """The projection of D. Each rank projects its own replica whole, so that a single wrong one shows."""
        array, distribution = shard
        indices = [each.members() for each in distribution.region(self._team.rank)]
        own = self._project(_Elements(array, indices, distribution.shape), probe)
        return own if distribution.holding is Holding.REPLICAS else self._summed(own)

    def input(self, operand: Operand, shard: Shard, probe: Probe, terms: IndexSet | None = None) -> Projection:
        """The projection of C, or of op(A) or op(B) cut down to the indices `terms` along k."""
        elements = self._as_multiplied(operand, shard, terms)
        if shard.distribution.holding is Holding.REPLICAS:
            elements = self._part_of_replica(elements)
        return self._summed(self._project(elements, probe))

    def _as_multiplied(self, operand: Operand, shard: Shard, terms: IndexSet | None) -> _Elements:
        """The shard, transposed or broadcast as the product takes it. Its `terms` are numbered from 0."""
        (array, distribution), name = shard, operand.name
        options, matrix = self._problem.options, self._problem.extents[-3:-1]
        region, shape = list(distribution.region(self._team.rank)), list(distribution.shape)
        if name != "c" and any(getattr(options, f"{kind}transpose_{name}") for kind in ("", "conjugate_")):
            array, region[-2:], shape[-2:] = array.swapaxes(-1, -2), region[:-3:-1], shape[:-3:-1]
        if terms:
            axis = -1 if name == "a" else -2
            held = region[axis] & terms
            array = array[_along(axis, region[axis].positions(held))]
            region[axis], shape[axis] = IndexSet(tuple(edge - terms.first for edge in held.edges)), terms.size
        indices = [each.members() for each in region]
        if name == "c" and tuple(shape[-2:]) != matrix:
            shape = list(np.broadcast_shapes(tuple(shape), matrix))
            array, indices = np.broadcast_to(array, shape), [np.arange(extent) for extent in shape]
        rounded_to = None if operand.type.holds(operand.stored) else operand.type
        scaled = partial(self._scaled, operand, terms.first if terms else 0) if operand.block_scale else None
        return _Elements(array, indices, tuple(shape), rounded_to, operand.conjugate, scaled)

    def _scaled(self, factor: Operand, first_term: int, block: Array, rows: Array, columns: Array) -> Array:
        """A block of a factor times its block scales, rounded as the product rounds it."""
        scale, type_ = factor.block_scale, getattr(self._problem.precision, factor.name)
        assert scale is not None
        indices = (rows, columns + first_term) if factor.name == "a" else (rows + first_term, columns)
        scales = self._block_scales[scale.name][np.ix_(*map(np.floor_divide, indices, scale.block[-2:]))]
        rounded = np.empty(block.shape, type_.dtype)
        store(rounded, type_, block * scales.astype(float))
        return (rounded if type_.size > 2 else rounded.astype(float)).astype(self.wide)

    def _part_of_replica(self, elements: _Elements) -> _Elements:
        """This rank's part of the work: consecutive memory, along the slowest axis that has enough for all."""
        array, indices, team = elements.array, list(elements.indices), self._team
        axis = max(range(-array.ndim, 0), key=lambda i: (min(array.shape[i], 4 * team.size), array.strides[i]))
        mine = IndexSet.span(0, array.shape[axis]).piece(team.rank, team.size)
        indices[axis] = indices[axis][_along(-1, mine)]
        return elements._replace(array=array[_along(axis, mine)], indices=indices)

    def _widened(self, block: Array, elements: _Elements) -> Array:
        if elements.rounded_to:
            block, stored = np.empty(block.shape, elements.rounded_to.dtype), block
            store(block, elements.rounded_to, stored)
        block = (block if block.dtype.kind in "fc" and block.itemsize > 1 else block.astype(float)).astype(self.wide)
        return block.conj() if elements.conjugate else block

    def _project(self, elements: _Elements, probe: Probe) -> Projection:
        """This rank's addend of the projection. Local."""
        added, vectors = len(self._problem.extents) - 1 - elements.array.ndim, probe.vectors
        array, shape = elements.array[(None,) * added], (1,) * added + elements.shape
        indices = [np.zeros(1, int)] * added + elements.indices
        rows = (*np.broadcast_shapes(shape[:-2], vectors.shape[:-2]), shape[-2])
        total = Projection(np.zeros((*rows, vectors.shape[-1]), self.wide), np.zeros(rows, self.real))

        def project_block(window: tuple[Shape, Shape]) -> tuple[Any, Array, Array]:
            index = tuple(slice(start, start + n) for start, n in zip(*window))
            *batch, own_rows, columns = (each[part] for each, part in zip(indices, index))
            # A batch axis of 1 is broadcast, in the matrix or in the vectors.
            batch = [own if extent > 1 else np.arange(whole) for own, extent, whole in zip(batch, shape, rows)]
            picked = [own if extent > 1 else np.zeros(1, int) for own, extent in zip(batch, vectors.shape)]
            block = self._widened(np.asarray(array[index]), elements)
            with np.errstate(all="ignore"):
                block = elements.scaled(block, own_rows, columns) if elements.scaled else block
                values = block @ vectors[np.ix_(*picked, columns)]
                return np.ix_(*batch, own_rows), values, (block * block.conj()).real @ probe.weights[columns]

        pending = blocks(array.shape, _BLOCK_ELEMENTS)
        with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // self._team.size)) as pool:
            while queued := list(islice(pending, _BLOCKS_QUEUED)):
                for where, values, squares in pool.map(project_block, queued):
                    total.values[where] += values
                    total.squares[where] += squares
        return total

    def _summed(self, addend: Projection) -> Projection:
        """The sum over the ranks, in place."""
        if self._team.size > 1:
            for array in addend:
                flat = array.reshape(-1).view(self.real)
                flat[:] = self._team.add_up(flat, "verification")
        return addend


def _along(axis: int, interval: IndexSet) -> tuple[Any, ...]:
    """An index that takes `interval` along an axis, which counts from the end."""
    return ..., slice(interval.first, interval.first + interval.size), *[slice(None)] * (-1 - axis)
