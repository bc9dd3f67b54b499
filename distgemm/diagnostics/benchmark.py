"""A product of host arrays that the commands run, time and verify."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from statistics import median
from typing import Any

import numpy as np

from distgemm.api import plan
from distgemm.backends.cpu.engine import available_host_bytes
from distgemm.backends.host import Array
from distgemm.compiler.explain import Stats, format_grid
from distgemm.layout.indices import Shape, lengths
from distgemm.layout.layouts import AXIS_NAMES, Partial, Root
from distgemm.problem import elements as el
from distgemm.problem.call import Settings
from distgemm.problem.elements import ElementType, element_type
from distgemm.problem.precision import Precision, resolve_precision
from distgemm.quantities import format_bytes, format_seconds
from distgemm.runtime.context import Context
from distgemm.verify.freivalds import Shard, Verdict, verify


@dataclass(frozen=True)
class Outcome:
    stats: Stats
    extents: Shape
    seconds: float
    tflops: float
    verdict: Verdict | None

    @property
    def failure(self) -> str | None:
        return self.verdict.failure if self.verdict else None

    def facts(self, context: Context) -> dict[str, Any]:
        error = self.verdict.error if self.verdict else None
        return {
            "seconds": self.seconds,
            "tflops": self.tflops,
            "error": error if error is not None and np.isfinite(error) else None,
            "verified": self.verdict is not None and not self.failure,
            "backend": context.backend,
            "transport": context.transport,
            "ranks": context.size,
            **vars(self.stats),
        }

    def columns(self) -> dict[str, str]:
        check = "not run" if not self.verdict else "FAILED" if self.failure else "ok"
        return {
            "grid": format_grid(self.stats.split),
            "collectives": ", ".join(self.stats.collectives) or "none",
            "received": format_bytes(self.stats.bytes_received),
            "time": format_seconds(self.seconds),
            "TFLOP/s": f"{self.tflops:.4g}",
            "error": f"{self.verdict.error:.1e}" if self.verdict else "-",
            "check": check,
        }


def headline(context: Context, outcome: Outcome, type_: ElementType) -> str:
    *batch, m, n, k = outcome.extents
    planner = context._dispatcher.planner
    shared = f", shared by {planner.sharers} ranks" * (planner.sharers > 1 and context.backend == "cuda")
    return (
        f"{type_}, {f'{prod(batch)} x ' * (prod(batch) != 1)}({m} x {n} x {k}) on {context.size} "
        f"rank{'s' * (context.size > 1)} over {context.transport} ({planner.engine.description}{shared})"
    )


def precision_of(a: ElementType, b: ElementType, settings: Settings) -> Precision:
    options = settings.options
    a, b = (own if asked is None else element_type(asked) for own, asked in ((a, options.type_a), (b, options.type_b)))
    return resolve_precision(
        a, b, None, options, partial_result=isinstance(settings.out_layout, Partial), needs_fractions=True
    )


def host_bytes_each(context: Context) -> int:
    """Collective. The free memory that a rank can count on, beside the others on its node."""
    planner = context._dispatcher.planner
    neighbours = int((planner.nodes == planner.nodes[context.rank]).sum())
    return min(planner.team.allgather_checked(lambda: available_host_bytes() // neighbours))


def to_device(array: Array, device: int) -> Any:
    import cupy

    # CuPy holds fp8 as bytes, and int4 as int8.
    type_ = element_type(array.dtype)
    cupy.cuda.Device(device).use()
    return cupy.asarray(
        array.view(np.uint8) if type_ in el.FP8 else array.astype(np.int8) if type_ is el.INT4 else array
    )


def run_product(
    context: Context,
    inputs: Mapping[str, Shard],
    settings: Settings,
    scalars: Mapping[str, Any],
    *,
    on_device: bool,
    repeats: int,
) -> Outcome:
    """Times `repeats` calls after a warm-up, and verifies the last. A time is that of the slowest rank."""
    team, options = context._dispatcher.team, settings.options
    held: dict[str, Any] = {role: piece.array for role, piece in inputs.items()}
    if on_device and context.device is not None:
        device = context.device
        team.allgather_checked(lambda: held.update({role: to_device(array, device) for role, array in held.items()}))
        declared: dict[str, Any] = {f"type_{role}": inputs[role].array.dtype for role in "abc" if role in inputs}
        options = replace(
            options, **{name: dtype for name, dtype in declared.items() if getattr(options, name) is None}
        )
    arrays: dict[str, Any] = {
        role: None if is_absent(settings, role, team.rank) else array for role, array in held.items()
    }
    # A result of fp8 comes back from CuPy as bytes, and then has to be declared.
    type_a, type_b = (element_type(inputs[role].array.dtype) for role in "ab")
    options = replace(options, type_d=precision_of(type_a, type_b, settings).d)

    with plan(**arrays, **scalars, **keywords_of(replace(settings, options=options)), comm=context) as product:
        out, times = None, []
        for _ in range(repeats + 1):
            team.allgather_checked(lambda: None, "timing")
            start = time.perf_counter()
            out = product(**arrays, out=out)
            times.append(time.perf_counter() - start)
        seconds = median(map(max, zip(*team.allgather_checked(lambda: times[1:], "timing"))))
        compiled = product._cache.latest
    assert compiled is not None and compiled.report.problem is not None
    problem = compiled.report.problem
    distribution = problem.d.distribution
    if out is None:
        out = np.empty(lengths(distribution.region(team.rank)), problem.precision.d.dtype)
    elif not isinstance(out, np.ndarray):
        out = out.get().view(problem.precision.d.dtype)
    result = Shard(out.reshape(lengths(distribution.region(team.rank))), distribution)
    verdict = verify(team, problem, inputs, result, scalars)
    return Outcome(compiled.report.stats, problem.extents, seconds, problem.flops / seconds / 1e12, verdict)


def keywords_of(settings: Settings) -> dict[str, Any]:
    split = settings.split if isinstance(settings.split, str) else dict(zip(AXIS_NAMES, settings.split))
    layouts = {f"{role}_layout": settings.layout(role) for role in ("a", "b", "c", "out")}
    return {**layouts, "options": settings.options, "split": split}


def is_absent(settings: Settings, role: str, rank: int) -> bool:
    layout = settings.layout(role)
    return isinstance(layout, Root) and layout.rank != rank
