"""A command's report, as text and as JSON."""

from collections.abc import Sequence
from math import isfinite, prod
from typing import Any, NamedTuple

from distgemm.compiler.explain import format_grid
from distgemm.problem.elements import ElementType
from distgemm.quantities import format_bytes, format_seconds
from distgemm.runtime.context import Context
from distgemm.runtime.resources import Resources
from distgemm.verify import Outcome


class Report(NamedTuple):
    facts: dict[str, Any]  # for --json
    text: str
    failure: str | None = None


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows)


def headline(context: Context, outcome: Outcome, type_: ElementType) -> str:
    """The line that says what was multiplied, and on what."""
    (*batch, m, n, k), resources = outcome.extents, Resources(context)
    shared = f", shared by {resources.sharers} ranks" * (resources.sharers > 1 and context.backend == "cuda")
    return (
        f"{type_}, {f'{prod(batch)} x ' * (prod(batch) != 1)}({m} x {n} x {k}) on {context.size} "
        f"rank{'s' * (context.size > 1)} over {context.transport} ({resources.engine.description}{shared})"
    )


def facts_of(context: Context, outcome: Outcome) -> dict[str, Any]:
    """An outcome for --json."""
    verdict = outcome.verdict
    return {
        "seconds": outcome.seconds,
        "tflops": outcome.tflops,
        "error": verdict.error if verdict and isfinite(verdict.error) else None,
        "verified": verdict is not None and not verdict.failure,
        "backend": context.backend,
        "transport": context.transport,
        "ranks": context.size,
        **vars(outcome.stats),
    }


def columns_of(outcome: Outcome) -> dict[str, str]:
    """An outcome for a table, by heading."""
    stats, verdict = outcome.stats, outcome.verdict
    return {
        "grid": format_grid(stats.split),
        "collectives": ", ".join(stats.collectives) or "none",
        "received": format_bytes(stats.bytes_received),
        "time": format_seconds(outcome.seconds),
        "TFLOP/s": f"{outcome.tflops:.4g}",
        "error": f"{verdict.error:.1e}" if verdict else "-",
        "check": "not run" if not verdict else "FAILED" if verdict.failure else "ok",
    }
