"""Runs one case through the public calls, verifies every element of its result, and times it beside its baseline."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from distgemm.api import matmul, plan, redistribute
from distgemm.compiler.cost.products import CALL_SECONDS
from distgemm.diagnostics.benchmark import time_calls, to_device
from distgemm.diagnostics.check import oracle
from distgemm.diagnostics.check.baseline import Baseline, PlainWork
from distgemm.diagnostics.check.cases import MoveCase, ProductCase, rate_key
from distgemm.diagnostics.check.local_cases import LocalCase
from distgemm.diagnostics.check.oracle import Table
from distgemm.diagnostics.check.pieces import Family, Piece, piece_for
from distgemm.layout.indices import Shape
from distgemm.layout.layouts import Partial
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.runtime.context import Context
from distgemm.runtime.executable import Report
from distgemm.runtime.resources import Resources, report_of

_PHASE = "the check"


class Row(NamedTuple):
    name: str
    shape: Shape  # of the moved matrix, or the product's extents
    kernel: str
    collectives: list[str]
    error: float  # the largest on any rank
    wrong_ranks: list[int]
    seconds: float
    predicted_seconds: float
    baseline_seconds: float


class Runner:
    """Every method is collective."""

    def __init__(self, context: Context, grid: tuple[int, int], repeats: int) -> None:
        self._context, self._grid, self._repeats = context, grid, repeats
        self._team, self._baseline = Resources(context).team, Baseline(context)
        self._baseline_seconds: dict[PlainWork, float] = {}

    def move(self, case: MoveCase) -> Row:
        source, dest = (self._piece(family, case.shape) for family in (case.source, case.dest))
        table = oracle.moved_table()
        x = self._input(table, source, el.FLOAT32, on_host=False)
        results = [None]

        def call() -> None:
            results[0] = redistribute(x, source.layout, dest.layout, comm=self._context)

        seconds = self._seconds(call)
        errors = self._errors(results[0], table, dest, el.FLOAT32)
        return self._row(case, case.shape, report_of(self._context), errors, 0, seconds)

    def product(self, case: ProductCase) -> Row:
        *batch, m, n, k = case.extents
        shapes = (*batch, m, k), (*batch, k, n), (*batch, m, n)
        *pieces, dest = map(self._piece, case.families, shapes)
        *tables, right = oracle.product_tables(case.extents, case.type.is_complex, case.digits)
        a, b = (self._input(table, piece, case.type, case.on_host) for table, piece in zip(tables, pieces))
        keywords: dict[str, Any] = {
            "a_layout": pieces[0].layout,
            "b_layout": pieces[1].layout,
            "out_layout": dest.layout,
            "options": replace(case.options, type_a=case.type, type_b=case.type),  # CuPy has no fp8
            "split": case.split,
            "comm": self._context,
        }
        errors = []
        if case.kernel:  # a plan compiles it for the exact shape, and a plain call does not
            out = matmul(a, b, out=self._poisoned(dest, case.result_type, case.on_host), **keywords)
            errors = self._errors(out, right, dest, case.result_type)
        out = self._poisoned(dest, case.result_type, case.on_host)
        with plan(a, b, out=out, **keywords) as planned:
            seconds = self._seconds(lambda: planned(a, b, out=out))
            report = replace(report_of(planned), stats=planned.stats)  # which know of a guard's fallback
        planned_errors = self._errors(out, right, dest, case.result_type)
        errors = [*map(max, errors or planned_errors, planned_errors)]
        return self._row(case, case.extents, report, errors, case.tolerance, seconds)

    def local(self, case: LocalCase, alone: Context) -> Row:
        """`alone` has only this rank."""
        device = self._context.device

        def put(array: Table) -> Any:
            return self._team.check(lambda: array if device is None else to_device(array, device), _PHASE)

        factors, out = [*map(put, case.factors)], put(np.full_like(case.right, np.nan))
        arrays = {name: put(scale) for name, scale in case.scales.items()} | {case.output: out}
        with self._team.check(lambda: case.plan(*factors, **arrays, comm=alone), _PHASE) as planned:
            self._team.check(lambda: planned(*factors, **arrays), _PHASE)
            seconds = self._seconds(lambda: planned(*factors, **arrays))
            report = Report(planned.stats, None, predict=lambda: self._roofline(case))
        errors = self._team.allgather_checked(
            lambda: oracle.error_of(out if device is None else out.get(), case.right), _PHASE
        )
        return self._row(case, case.plain.extents, report, errors, case.tolerance, seconds)

    def _roofline(self, case: LocalCase) -> float:
        """At the model's rates. The planner has no price for a grouped product."""
        machine, (type_, extents, *_) = Resources(self._context).machine, case.plain
        assert type_
        multiplying = prod(extents) * type_.flops_per_term / machine.gemm_rates[rate_key(type_)]
        moving = sum(each.nbytes for each in (*case.factors, case.right)) / machine.memory_bandwidth
        return max(multiplying, moving, CALL_SECONDS)

    def _piece(self, family: Family, shape: Shape) -> Piece:
        return piece_for(family, shape, self._team.rank, self._grid)

    def _placed(self, piece: Piece, make: Callable[[oracle.Indices], Table], on_host: bool) -> Any:
        def place() -> Any:
            if piece.indices is None:
                return None
            device = self._context.device
            return make(piece.indices) if on_host or device is None else to_device(make(piece.indices), device)

        return self._team.check(place, _PHASE)

    def _input(self, table: Table, piece: Piece, type_: ElementType, on_host: bool) -> Any:
        if isinstance(piece.layout, Partial):
            table = oracle.addend(table, self._team.rank, self._team.size)
        return self._placed(piece, lambda indices: oracle.piece_of(table, indices, type_.dtype), on_host)

    def _poisoned(self, piece: Piece, type_: ElementType, on_host: bool) -> Any:
        poison = type_.largest if type_.is_integer else np.nan
        return self._placed(piece, lambda indices: np.full([*map(len, indices)], poison, type_.dtype), on_host)

    def _errors(self, result: Any, table: Table, piece: Piece, type_: ElementType) -> list[float]:
        """Each rank's error."""
        is_on_host = result is None or isinstance(result, np.ndarray)
        result = self._team.check(lambda: result if is_on_host else result.get(), _PHASE)
        if isinstance(piece.layout, Partial) and self._team.size > 1:
            result = self._team.add_up(result, _PHASE)

        def error() -> float:
            if piece.indices is None:
                return 0
            return oracle.error_of(result, oracle.piece_of(table, piece.indices, type_.dtype))

        return self._team.allgather_checked(error, _PHASE)

    def _seconds(self, call: Callable[[], object]) -> float:
        """The median time of the slowest rank, after a warm-up."""
        call()
        return float(median(map(max, zip(*time_calls(self._team, call, self._repeats, _PHASE)))))

    def _row(
        self,
        case: MoveCase | ProductCase | LocalCase,
        shape: Shape,
        report: Report,
        errors: list[float],
        tolerance: float,
        seconds: float,
    ) -> Row:
        if case.plain not in self._baseline_seconds:
            steps = self._baseline.steps(case.plain)
            self._baseline_seconds[case.plain] = self._seconds(lambda: [step() for step in steps])
        wrong = [rank for rank, error in enumerate(errors) if error > tolerance]
        kernel = self._team.on_first_rank(lambda: report.stats.kernel)
        times = seconds, report.predict(), self._baseline_seconds[case.plain]
        return Row(case.name, shape, kernel, report.stats.collectives, max(errors), wrong, *times)
