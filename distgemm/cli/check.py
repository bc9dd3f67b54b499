"""Verifies and times every collective, layout family, kernel and type on these ranks, and names slow links."""

import argparse
import os
from math import isfinite
from pathlib import Path
from typing import Any

from distgemm.cli import flags
from distgemm.cli.report import Report, table
from distgemm.cluster.machine import save_machine
from distgemm.diagnostics.calibration import measure_machine
from distgemm.diagnostics.check.rows import Row
from distgemm.diagnostics.check.run import CheckResult, run_check
from distgemm.errors import ArgumentError
from distgemm.quantities import format_seconds
from distgemm.runtime.context import Context
from distgemm.runtime.resources import Resources

_HEADINGS = "row", "size", "error", "time", "model", "baseline", "check", "ran"
_MOST_SLOW_SHOWN = 8


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save", type=Path, metavar="FILE", help="also measure the model, and write it for --machine")
    flags.add_context_flags(parser)


def execute(options: argparse.Namespace) -> Report:
    with flags.open_context(options) as context:
        team, file = Resources(context).team, options.save
        if file:
            team.on_first_rank(lambda: _check_folder(file))
        result = run_check(context, flags.squarest_grid(context.size))
        if file and result.failure:
            result.notes.append(f"{file} is not written, since the check failed")
        elif file:
            machine, _ = measure_machine(context)
            team.on_first_rank(lambda: save_machine(machine, file))
        return Report(_facts(context, result), _text(context, result), result.failure)


def _check_folder(file: Path) -> None:
    """Refuses a mistyped name before the minutes that the check takes."""
    if os.path.isdir(file) or not os.path.isdir(file.parent):
        raise ArgumentError(f"cannot write {file}: name a file in a folder that exists")


def _row_facts(row: Row) -> dict[str, Any]:
    return row._asdict() | {"error": row.error if isfinite(row.error) else None}


def _facts(context: Context, result: CheckResult) -> dict[str, Any]:
    return {
        "passed": not result.failure,
        "backend": context.backend,
        "transport": context.transport,
        "ranks": context.size,
        **vars(result),
        "rows": [*map(_row_facts, result.rows)],
    }


def _cells(row: Row) -> tuple[str, ...]:
    times = map(format_seconds, (row.seconds, row.predicted_seconds, row.baseline_seconds))
    ran = ", ".join(name for name in (row.kernel, *row.collectives) if name != "none")
    return (
        row.name,
        " x ".join(map(str, row.shape)),
        f"{row.error:.2g}",
        *times,
        "WRONG" if row.wrong_ranks else "ok",
        ran,
    )


def _text(context: Context, result: CheckResult) -> str:
    resources, rates = Resources(context), [rate / 1e12 for rate in result.gemm_rates]
    slow = result.slow[:_MOST_SLOW_SHOWN]
    if more := len(result.slow) - len(slow):
        slow.append(f"and {more} more, which --json lists")
    remarks = [
        ("ranks", f"{context.size} over {context.transport} ({resources.engine.description})"),
        ("model", resources.machine.name),
        *([("GEMM", f"{min(rates):.3g} to {max(rates):.3g} TFLOP/s a rank in float32")] if rates else []),
        *(
            ("links", f"{least / 1e9:.3g} to {most / 1e9:.3g} GB/s each way {level}")
            for level, (least, most) in result.link_bandwidths.items()
        ),
        *(("not run", f"{name}: {reason}") for name, reason in result.skipped.items()),
        *(("slow", each) for each in slow),
        *(("note", each) for each in result.notes),
        ("verdict", "FAILED" if result.failure else f"passed: all {len(result.rows)} rows are right"),
    ]
    return f"{table([_HEADINGS, *map(_cells, result.rows)])}\n\n{table(remarks)}"
