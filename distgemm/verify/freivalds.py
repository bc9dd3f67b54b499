"""Freivalds' check: D·x against A·(B·x) for random vectors x, with a tolerance for each row that rounding explains."""

from collections.abc import Iterator, Mapping
from math import prod, sqrt
from typing import Any, NamedTuple

import numpy as np

from distgemm.backends.host import Array
from distgemm.comm.team import Team
from distgemm.layout.distribution import Holding
from distgemm.layout.indices import IndexSet, even_sizes
from distgemm.problem import elements as el
from distgemm.problem.problem import Problem
from distgemm.verify.projection import Probe, Projector, Shard

_SAMPLED_COLUMNS = (6, 65)  # the least and most
_SAFETY = 6  # a residual is a random projection of a row's errors, so it may be several times their norm
_MOST_TOLERATED = 0.25  # of a row's typical size, however much rounding could explain
_FP8_SUM_ROUNDOFF = 2.0**-13  # fp8 tensor cores keep about this many bits of a running sum


class _Term(NamedTuple):
    """An addend of alpha·A·B + beta·C + bias, times x."""

    values: Array
    slack: Array  # the error that rounding may leave in each row


class FreivaldsCheck:
    """The check of one product. Collective throughout."""

    def __init__(self, team: Team, problem: Problem, inputs: Mapping[str, Shard], scalars: Mapping[str, Any]) -> None:
        self._team, self._problem, self._inputs, self._scalars = team, problem, inputs, scalars
        self._precision = precision = problem.precision
        self._block_scales = {each.name: inputs[each.name].array for each in problem.block_scales}
        self._projector = Projector(team, problem, self._block_scales)
        self._own_roundoff = float(np.spacing(np.ones(1, self._projector.real))[0])
        self._epilog_roundoff = 8 * max(precision.finish.roundoff, precision.scale.roundoff, self._own_roundoff)
        self._may_wrap = precision.d is el.INT32 and self._integer_bound() >= 2**31

    def run(self, result: Shard, k_step: int) -> tuple[float, float]:
        """The relative error, and the largest ratio of a row's residual to its tolerance."""
        probe = self._probe()
        found, squares = self._projector.result(result, probe)
        norms = np.sqrt(squares)
        total = _Term(np.zeros_like(found), np.zeros_like(norms))
        for term in self._terms(probe, norms, k_step):
            total = _Term(total.values + term.values, total.slack + term.slack)
        due = self._after_epilog(total.values)
        residual = np.abs(found - due)
        excess = np.where(residual == 0, 0, residual / self._tolerance(total, due, norms, probe)).max(initial=0)
        if not np.isfinite(norms).all():
            return float("nan"), float("nan")
        error = np.sqrt((residual**2).sum() / (np.abs(due) ** 2).sum()) if residual.any() else 0
        return float(error), float(excess if np.isnan(excess) else min(excess, 1e300))

    def _probe(self) -> Probe:
        """Two random vectors. Activations, saturation and wrapping are not linear, so there x picks whole columns."""
        problem, random, n = self._problem, np.random.default_rng(0), self._problem.extents[-2]
        if problem.epilog.activation or self._precision.d.size == 1 or self._may_wrap:
            x = (np.arange(n)[:, None] == sampled_columns(n, self._team.size)).astype(float)
        else:
            x = random.choice([-1, 1], (n, 2)) * random.integers(512, 1024, (n, 2)) / 1024
        vectors = x.astype(self._projector.wide)[(None,) * (len(problem.extents) - 3)]
        return Probe(vectors, np.abs(x).max(axis=1, initial=0) ** 2)

    def _factor(self, role: str, default: complex = 1) -> Array:
        """A scalar, a scale of the epilog or the bias, as a vector."""
        is_array = role in self._inputs and role not in self._block_scales
        given = self._inputs[role].array.ravel() if is_array else self._scalars.get(role)
        dtype = np.complex128 if self._precision.d.is_complex else float
        return np.atleast_1d(default if given is None else given).astype(dtype)

    def _terms(self, probe: Probe, norms: Array, k_step: int) -> Iterator[_Term]:
        """The product, C and the bias in turn. `norms` are the weighted ones of D's rows."""
        n, k = self._problem.extents[-2:]
        if k:
            yield self._product_term(probe, norms, k_step)
        if c := self._problem.extras.get("c"):
            beta, (values, squares) = self._factor("beta"), self._projector.input(c, self._inputs["c"], probe)
            yield _Term(beta * values, self._epilog_roundoff * np.abs(beta) * np.sqrt(squares * self._team.size))
        bias = np.broadcast_to(self._factor("bias", 0), n)
        norm = np.sqrt(np.abs(bias) ** 2 @ probe.weights)
        yield _Term((bias @ probe.vectors)[..., None, :], self._epilog_roundoff * norm)

    def _product_term(self, probe: Probe, norms: Array, k_step: int) -> _Term:
        """alpha·A·(B·x), with the scales of A and B."""
        (n, k), sums = self._problem.extents[-2:], self._precision.sums
        b_scale, factor = np.broadcast_to(self._factor("b_scale"), n), self._factor("alpha") * self._factor("a_scale")
        scaled = Probe(probe.vectors * b_scale[:, None], probe.weights * np.abs(b_scale) ** 2)
        values, a_squares, b_squares = self._project_twice(scaled, k_step)
        bound = np.abs(factor) * np.sqrt(a_squares * b_squares)  # Cauchy-Schwarz
        # Errors mostly add up like √k. On data of one sign a part of them adds up like k, but then D is large.
        rounding = (self._sum_roundoff(k) + self._epilog_roundoff) * bound + k / 16 * self._addition_roundoff() * norms
        slack = np.minimum(rounding, _MOST_TOLERATED / _SAFETY * np.maximum(bound / sqrt(k), norms))
        if not sums.is_integer:  # underflow
            slack += np.abs(factor) * np.sqrt(k * probe.weights.sum()) * self._projector.real.type(sums.smallest)
        return _Term(factor[:, None] * values, slack)

    def _project_twice(self, probe: Probe, k_step: int) -> list[Array]:
        """A·(B·x), the sum of squares in each row of A, and the weighted one of each matrix of B."""
        problem, k, totals = self._problem, self._problem.extents[-1], [np.zeros(())] * 3
        for first in range(0, k, k_step):
            terms = IndexSet.span(first, min(first + k_step, k))
            of_b = self._projector.input(problem.b, self._inputs["b"], probe, terms)
            of_a = self._projector.input(problem.a, self._inputs["a"], Probe(of_b.values, np.ones(terms.size)), terms)
            totals = [total + addend for total, addend in zip(totals, (*of_a, of_b.squares.sum(-1, keepdims=True)))]
        return totals

    def _after_epilog(self, values: Array) -> Array:
        """The sum of the terms, activated, scaled, and saturated or wrapped as the result's type demands."""
        d = self._precision.d
        if self._may_wrap and self._precision.finish.is_integer:
            values = _wrapped(values)
        values = self._factor("d_scale") * _activated(values, self._problem.epilog.activation)
        if d.size == 1:
            values = values.clip(-d.largest - d.is_integer, d.largest)
        return _wrapped(values) if self._may_wrap else values

    def _tolerance(self, total: _Term, due: Array, norms: Array, probe: Probe) -> Array:
        """The largest residual that passes: the terms' slack, and the rounding to the result's type."""
        d, slack, is_gelu = self._precision.d, total.slack, self._problem.epilog.activation == "gelu"
        # A multiple of fp8's rounding of a whole row would excuse any result, so that counts for each element alone.
        row_roundoff = min(d.roundoff, el.BFLOAT16.roundoff)
        if is_gelu:
            slack = slack + row_roundoff * np.abs(total.values).max(axis=-1, initial=0)
        is_exact = d.is_integer and not is_gelu and self._has_whole_factors()
        quantum = 0 if is_exact else self._projector.real.type(d.smallest) / 2 * sqrt(probe.weights.sum())
        of_row: Array = _SAFETY * (np.abs(self._factor("d_scale")) * slack + row_roundoff * norms + quantum)[..., None]
        return of_row + d.roundoff * np.abs(due) if d in el.FP8 else of_row

    def _addition_roundoff(self) -> float:
        """The relative error of adding one product to a running sum."""
        is_coarse = self._problem.options.fast_accum
        return _FP8_SUM_ROUNDOFF if is_coarse else max(self._precision.sums.roundoff, self._own_roundoff)

    def _sum_roundoff(self, k: int) -> float:
        """The relative error of a sum of k products, with that of its operands and of the reduction over ranks."""
        precision = self._precision
        is_fp8 = precision.rate_key == "fp8" or self._problem.is_scaled_fp8
        roundoff = (2 + sqrt(k)) * self._addition_roundoff() + 4 * _FP8_SUM_ROUNDOFF * is_fp8
        return roundoff + 2 * precision.operand_roundoff + sqrt(self._team.size) * precision.wire.roundoff

    def _has_whole_factors(self) -> bool:
        """Whether C and all scalars, scales and the bias are integers."""
        factors = map(self._factor, ("alpha", "beta", "bias", "a_scale", "b_scale", "d_scale"))
        c = self._problem.extras.get("c")
        return all((each == np.rint(each)).all() for each in factors) and (c is None or c.type.is_integer)

    def _integer_bound(self) -> float:
        """A bound on the elements of an integer product's result, before they wrap."""

        def largest(role: str, default: float = 1) -> float:
            return float(np.abs(self._factor(role, default)).max(initial=0))

        team = self._team
        bound = 2**14 * self._problem.extents[-1] * prod(map(largest, ("alpha", "a_scale", "b_scale")))
        if "c" in self._problem.extras:
            c, distribution = self._inputs["c"]
            if distribution.holding is Holding.REPLICAS:
                c = c[team.rank :: team.size]
            peaks = team.allgather_checked(
                lambda: max(float(np.max(c)), -float(np.min(c))) if c.size else 0, "verification"
            )
            bound += largest("beta") * (sum(peaks) if distribution.holding is Holding.ADDENDS else max(peaks))
        return largest("d_scale") * (bound + largest("bias", 0))


def sampled_columns(n: int, ranks: int) -> Array:
    """The first column, and the last of each rank's even share, since a faulty rank may spoil no others."""
    least, most = _SAMPLED_COLUMNS
    shares = min(n, max(least - 1, min(ranks, most - 1)))
    return np.unique([0, *np.cumsum(even_sizes(n, shares)) - 1])


def _wrapped(values: Array) -> Array:
    wrapped: Array = (values + 2**31) % 2**32 - 2**31
    return wrapped


def _activated(values: Array, activation: str | None) -> Array:
    if activation == "gelu":
        gelu: Array = 0.5 * values * (1 + np.tanh(sqrt(2 / np.pi) * (values + 0.044715 * values**3)))
        return gelu
    return np.maximum(values, 0) if activation else values
