"""An O(n²) check of a distributed product: D·x against A·(B·x) for random x, in higher precision."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from math import prod, sqrt
from typing import Any, NamedTuple

import numpy as np

from distgemm.backends.host import Array, store
from distgemm.comm.team import Team
from distgemm.layout.distribution import Distribution, Holding
from distgemm.layout.indices import IndexSet, Shape, even_sizes
from distgemm.layout.view import blocks
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.operands import Operand
from distgemm.problem.problem import Problem

_BLOCK_ELEMENTS = 1 << 17
_BLOCKS_QUEUED = 256
_SAMPLED_COLUMNS = (6, 65)  # the least and most
_SAFETY = 6  # a residual is a random projection of a row's errors, so it may be several times their norm
_MOST_TOLERATED = 0.25  # of a row's typical size, however much rounding could explain
_FP8_SUM_ROUNDOFF = 2.0**-13  # fp8 tensor cores keep about this many bits of a running sum


class Shard(NamedTuple):
    """This rank's part of an array, on the host."""

    array: Array
    distribution: Distribution


class Verdict(NamedTuple):
    error: float  # an estimate of the relative Frobenius error
    failure: str | None


def verify(
    team: Team,
    problem: Problem,
    inputs: Mapping[str, Shard],
    result: Shard,
    scalars: Mapping[str, Any],
    k_step: int | None = None,
) -> Verdict:
    """Collective. Its memory grows with the result's rows and columns, and with `k_step`, by default all of k."""
    if 0 in problem.extents[:-1]:
        return Verdict(0.0, None)
    with np.errstate(all="ignore"):
        error, excess = _Check(team, problem, inputs, scalars).against(result, k_step or problem.extents[-1])
    errors, excesses = zip(*team.allgather_checked(lambda: (error, excess), "verification"))
    if not np.isfinite(excesses).all():
        return Verdict(float("nan"), "verification failed: the result or an input holds NaN or infinity")
    if max(excesses) > 1:
        return Verdict(
            max(errors), f"verification failed: a row's error is {max(excesses):.3g} times what rounding explains"
        )
    return Verdict(max(errors), None)


class _Check:
    def __init__(self, team: Team, problem: Problem, inputs: Mapping[str, Shard], scalars: Mapping[str, Any]) -> None:
        self.team, self.problem, self.inputs, self.scalars = team, problem, inputs, scalars
        precision = problem.precision
        self.real = np.dtype(
            np.longdouble if {el.FLOAT64, el.INT32} & {precision.d.real, precision.sums.real} else np.float64
        )
        self.wide = np.result_type(self.real, np.complex64) if precision.d.is_complex else self.real
        self.roundoff = float(np.spacing(np.ones(1, self.real))[0])
        self.ndim = len(problem.extents) - 1

    def _vector(self, role: str, default: complex) -> Array:
        given = self.inputs[role].array.ravel() if role in self.inputs else self.scalars.get(role)
        return np.atleast_1d(default if given is None else given).astype(
            np.complex128 if self.wide.kind == "c" else float
        )

    def _input_times(
        self, operand: Operand, vectors: Array, weights: Array, terms: IndexSet | None = None
    ) -> tuple[Array, Array]:
        """Of A or B only the indices `terms` along k count, and they are numbered from 0."""
        array, distribution = self.inputs[operand.name]
        options, name = self.problem.options, operand.name
        transposed = name != "c" and any(getattr(options, f"{kind}transpose_{name}") for kind in ("", "conjugate_"))
        region, shape = list(distribution.region(self.team.rank)), list(distribution.shape)
        if transposed:
            array, region[-2:], shape[-2:] = array.swapaxes(-1, -2), region[:-3:-1], shape[:-3:-1]
        if terms:
            axis = -1 if name == "a" else -2
            held = region[axis].positions(region[axis] & terms)
            array = array[_along(axis, held)]
            region[axis] = IndexSet(tuple(edge - terms.first for edge in (region[axis] & terms).edges))
            shape[axis] = terms.size
        members = [indices.members() for indices in region]
        if name == "c" and tuple(shape[-2:]) != self.problem.extents[-3:-1]:
            shape = list(np.broadcast_shapes(tuple(shape), self.problem.extents[-3:-1]))
            array, members = np.broadcast_to(array, shape), [np.arange(extent) for extent in shape]
        if distribution.holding is Holding.REPLICAS:
            # Each rank takes consecutive memory, along the slowest axis that has enough for all.
            axis = max(range(-array.ndim, 0), key=lambda i: (min(array.shape[i], 4 * self.team.size), array.strides[i]))
            mine = IndexSet.span(0, array.shape[axis]).piece(self.team.rank, self.team.size)
            array, members[axis] = array[_along(axis, mine)], members[axis][_along(-1, mine)]
        rounded_to = None if operand.type.holds(operand.stored) else operand.type
        return self._summed(*self._times(array, members, tuple(shape), vectors, weights, rounded_to, operand.conjugate))

    def _times(
        self,
        array: Array,
        members: list[Array],
        shape: Shape,
        vectors: Array,
        weights: Array,
        rounded_to: ElementType | None = None,
        conjugate: bool = False,
    ) -> tuple[Array, Array]:
        """This rank's addends of M·vectors, and of each row's sum of |M|²·weights."""
        added = self.ndim - array.ndim
        array, shape, members = array[(None,) * added], (1,) * added + shape, [np.zeros(1, int)] * added + members
        rows = (*np.broadcast_shapes(shape[:-2], vectors.shape[:-2]), shape[-2])
        products, squares = np.zeros((*rows, vectors.shape[-1]), self.wide), np.zeros(rows, self.real)

        def multiply(box: tuple[Shape, Shape]) -> tuple[Any, Array, Array]:
            index = tuple(slice(start, start + n) for start, n in zip(*box))
            block, (*batch, own_rows, columns) = array[index], (each[part] for each, part in zip(members, index))
            if rounded_to:
                block, stored = np.empty(block.shape, rounded_to.dtype), block
                store(block, rounded_to, stored)
            block = (block if block.dtype.kind in "fc" and block.itemsize > 1 else block.astype(float)).astype(
                self.wide
            )
            batch = [own if extent > 1 else np.arange(whole) for own, extent, whole in zip(batch, shape, rows)]
            picked = [own if extent > 1 else np.zeros(1, int) for own, extent in zip(batch, vectors.shape)]
            with np.errstate(all="ignore"):
                product = (block.conj() if conjugate else block) @ vectors[np.ix_(*picked, columns)]
                square = (block * block.conj()).real @ weights[columns]
            return np.ix_(*batch, own_rows), product, square

        threads = max(1, len(os.sched_getaffinity(0)) // self.team.size)
        pending = blocks(array.shape, _BLOCK_ELEMENTS)
        with ThreadPoolExecutor(threads) as pool:
            while queued := list(islice(pending, _BLOCKS_QUEUED)):
                for where, product, square in pool.map(multiply, queued):
                    products[where] += product
                    squares[where] += square
        return products, squares

    def _summed(self, products: Array, squares: Array) -> tuple[Array, Array]:
        if self.team.size > 1:
            for array in (products, squares):
                flat = array.reshape(-1).view(self.real)
                flat[:] = self.team.add_up(flat, "verification")
        return products, squares

    def _product_times(self, x: Array, weights: Array, k_step: int) -> list[Array]:
        """A·(B·x), the sum of squares in each row of A, and the weighted one of each matrix of B."""
        k, totals = self.problem.extents[-1], [np.zeros(())] * 3
        for first in range(0, k, k_step):
            terms = IndexSet.span(first, min(first + k_step, k))
            y, b_squares = self._input_times(self.problem.b, x, weights, terms)
            addends = (
                *self._input_times(self.problem.a, y, np.ones(terms.size), terms),
                b_squares.sum(-1, keepdims=True),
            )
            totals = [total + addend for total, addend in zip(totals, addends)]
        return totals

    def _integer_bound(self) -> float:
        """Collective. No element of an integer product's result is larger, before it wraps."""

        def largest(role: str, default: float = 1) -> float:
            return float(np.abs(self._vector(role, default)).max(initial=0))

        bound = 2**14 * self.problem.extents[-1] * prod(map(largest, ("alpha", "a_scale", "b_scale")))
        if "c" in self.problem.extras:
            c, distribution = self.inputs["c"]
            if distribution.holding is Holding.REPLICAS:
                c = c[self.team.rank :: self.team.size]
            peaks = self.team.allgather_checked(
                lambda: max(float(c.max()), -float(c.min())) if c.size else 0, "verification"
            )
            bound += largest("beta") * (sum(peaks) if distribution.holding is Holding.ADDENDS else max(peaks))
        return largest("d_scale") * (bound + largest("bias", 0))

    def against(self, result: Shard, k_step: int) -> tuple[float, float]:
        """The relative error, and the largest ratio of a row's residual to its tolerance."""
        problem, precision, random = self.problem, self.problem.precision, np.random.default_rng(0)
        n, k = problem.extents[-2:]
        # Activations, saturation and wrapping are not linear, so with them whole columns are sampled instead.
        may_wrap = precision.d is el.INT32 and self._integer_bound() >= 2**31
        is_linear = not problem.epilog.activation and precision.d.size > 1 and not may_wrap
        if is_linear:
            x = random.choice([-1, 1], (n, 2)) * random.integers(512, 1024, (n, 2)) / 1024
        else:
            x = (np.arange(n)[:, None] == sampled_columns(n, self.team.size)).astype(float)
        seen, x = np.abs(x).max(axis=1, initial=0) ** 2, x.astype(self.wide)[(None,) * (self.ndim - 2)]

        members = [indices.members() for indices in result.distribution.region(self.team.rank)]
        found, sizes = self._times(result.array, members, result.distribution.shape, x, seen)
        if result.distribution.holding is not Holding.REPLICAS:
            found, sizes = self._summed(found, sizes)

        due, slack = np.zeros_like(found), np.zeros_like(sizes)
        finish = 8 * max(precision.finish.roundoff, precision.scale.roundoff, self.roundoff)
        if k:
            b_scale = np.broadcast_to(self._vector("b_scale", 1), n)
            z, a_squares, b_squares = self._product_times(x * b_scale[:, None], seen * np.abs(b_scale) ** 2, k_step)
            factor = self._vector("alpha", 1) * self._vector("a_scale", 1)
            due += factor[:, None] * z
            bound = np.abs(factor) * np.sqrt(a_squares * b_squares)
            # Errors mostly add up like √k. On data of one sign a part of them adds up like k, but then D is large.
            rounding = (self._sum_roundoff(k) + finish) * bound + k / 16 * self._term_roundoff() * np.sqrt(sizes)
            typical = np.maximum(bound / sqrt(k), np.sqrt(sizes))
            slack += np.minimum(rounding, _MOST_TOLERATED / _SAFETY * typical)
            if not precision.sums.is_integer:
                slack += np.abs(factor) * np.sqrt(k * seen.sum()) * self.real.type(precision.sums.smallest)
        if "c" in problem.extras:
            z, c_squares = self._input_times(problem.extras["c"], x, seen)
            due += self._vector("beta", 1) * z
            slack += finish * np.abs(self._vector("beta", 1)) * np.sqrt(c_squares * self.team.size)
        bias = np.broadcast_to(self._vector("bias", 0), n)
        due += (bias @ x)[..., None, :]
        slack += finish * np.sqrt(np.abs(bias) ** 2 @ seen)

        # A multiple of fp8's rounding of a whole row would excuse any result, so that counts for each element alone.
        gain, row_roundoff = self._vector("d_scale", 1), min(precision.d.roundoff, el.BFLOAT16.roundoff)
        if problem.epilog.activation == "gelu":
            slack += row_roundoff * np.abs(due).max(axis=-1, initial=0)
        if may_wrap and precision.finish.is_integer:
            due = _wrapped(due)
        due = gain * _activated(due, problem.epilog.activation)
        if precision.d.size == 1:
            due = due.clip(-precision.d.largest - precision.d.is_integer, precision.d.largest)
        if may_wrap:
            due = _wrapped(due)
        is_exact = precision.d.is_integer and problem.epilog.activation != "gelu" and _are_whole(self)
        quantum = 0 if is_exact else self.real.type(precision.d.smallest) / 2 * sqrt(seen.sum())
        tolerance = _SAFETY * (np.abs(gain) * slack + row_roundoff * np.sqrt(sizes) + quantum)[..., None]
        if precision.d in el.FP8:
            tolerance = tolerance + precision.d.roundoff * np.abs(due)
        residual = np.abs(found - due)
        excess = np.where(residual == 0, 0, residual / tolerance).max(initial=0)
        if not np.isfinite(sizes).all():
            return float("nan"), float("nan")
        error = np.sqrt((residual**2).sum() / (np.abs(due) ** 2).sum()) if residual.any() else 0
        return float(error), float(excess if np.isnan(excess) else min(excess, 1e300))

    def _term_roundoff(self) -> float:
        """The relative error of adding one term to a running sum."""
        is_coarse = self.problem.options.fast_accum
        return _FP8_SUM_ROUNDOFF if is_coarse else max(self.problem.precision.sums.roundoff, self.roundoff)

    def _sum_roundoff(self, k: int) -> float:
        precision = self.problem.precision
        roundoff = (2 + sqrt(k)) * self._term_roundoff() + 4 * _FP8_SUM_ROUNDOFF * (precision.rate_key == "fp8")
        return roundoff + 2 * precision.operand_roundoff + sqrt(self.team.size) * precision.wire.roundoff


def sampled_columns(n: int, ranks: int) -> Array:
    """The first column, and the last of each rank's even share, since a faulty rank may spoil no others."""
    least, most = _SAMPLED_COLUMNS
    shares = min(n, max(least - 1, min(ranks, most - 1)))
    return np.unique([0, *np.cumsum(even_sizes(n, shares)) - 1])


def _along(axis: int, interval: IndexSet) -> tuple[Any, ...]:
    """An index that takes `interval` along an axis, which counts from the end."""
    return ..., slice(interval.first, interval.first + interval.size), *[slice(None)] * (-1 - axis)


def _are_whole(check: _Check) -> bool:
    factors = [check._vector(role, 1) for role in ("alpha", "beta", "bias", "a_scale", "b_scale", "d_scale")]
    c = check.problem.extras.get("c")
    return all((each == np.rint(each)).all() for each in factors) and (c is None or c.type.is_integer)


def _wrapped(values: Array) -> Array:
    wrapped: Array = (values + 2**31) % 2**32 - 2**31
    return wrapped


def _activated(values: Array, activation: str | None) -> Array:
    if activation == "gelu":
        gelu: Array = 0.5 * values * (1 + np.tanh(sqrt(2 / np.pi) * (values + 0.044715 * values**3)))
        return gelu
    return np.maximum(values, 0) if activation else values
