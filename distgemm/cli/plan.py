"""Plans and prices a product without MPI or a GPU."""

import argparse
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from distgemm.cli import flags
from distgemm.cli.report import Report, table
from distgemm.cluster.machine import find_machine, nominal_machine
from distgemm.compiler.dry_run import DryRun
from distgemm.compiler.explain import format_grid
from distgemm.errors import ArgumentError
from distgemm.quantities import format_bytes, format_seconds, parse_bytes, parse_scalar

_MOST_RANKS = 1 << 17


def _rank_counts(text: str) -> list[int]:
    counts = [flags.count(1)(part) for part in text.strip(",").split(",")]
    if max(counts) > _MOST_RANKS:
        raise argparse.ArgumentTypeError(f"at most {_MOST_RANKS} ranks can be planned")
    return counts


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks", type=_rank_counts, nargs="+", required=True, metavar="P", help="one count, or several"
    )
    flags.add_size_flags(parser)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the partition and the predicted scaling")
    flags.add_product_flags(parser, "replicated", parse_scalar)
    flags.add_target_flags(parser).add_argument(
        "--ranks-per-node", type=flags.count(1), metavar="N", help="in place of the machine's own number"
    )


def _dry_run(options: argparse.Namespace, ranks: int) -> DryRun:
    machine = find_machine(options.machine) if options.machine else nominal_machine(options.backend)
    if options.backend not in ("auto", machine.backend):
        raise ArgumentError(f"{options.machine} describes the {machine.backend} back end, not {options.backend}")
    if options.ranks_per_node:
        machine = replace(machine, ranks_per_node=options.ranks_per_node)
    limit = options.memory_limit
    if limit is None and (text := os.environ.get("DISTGEMM_MEMORY_LIMIT")):
        limit = parse_bytes(text, "DISTGEMM_MEMORY_LIMIT")
    return flags.generated_product(options, ranks).dry_run(ranks, machine, limit)


def _facts(run: DryRun) -> dict[str, Any]:
    schedule, cost = run.choice
    return {
        "ranks": run.problem.ranks,
        **vars(run.stats),
        "lower_bound_bytes": run.lower_bound_bytes,
        "predicted_seconds": cost.call_seconds,
        "operand_bytes": run.operand_bytes,
        "fits": run.fits,
        "ranks_per_node": run.target.machine.ranks_per_node,
        "steps": schedule.step_count,
        "overlap": schedule.overlap,
        "machine": run.target.machine.name,
        "notes": run.notes,
    }


def _scaling_table(runs: list[DryRun]) -> str:
    first = runs[0].choice.cost.seconds * runs[0].problem.ranks
    rows = [["ranks", "grid", "steps", "received", "lower bound", "workspace", "modelled time", "efficiency"]]
    for run in runs:
        schedule, cost = run.choice
        sizes = run.stats.bytes_received, run.lower_bound_bytes, run.stats.peak_workspace_bytes
        efficiency = f"{first / (cost.seconds * run.problem.ranks):.0%}" if cost.seconds else "-"
        counts = str(run.problem.ranks), format_grid(run.stats.split), str(schedule.step_count)
        rows.append([*counts, *map(format_bytes, sizes), format_seconds(cost.seconds), efficiency])
    notes = [f"\non {run.problem.ranks} ranks, {note}" for run in runs for note in run.notes]
    machine = runs[0].target.machine
    heading = f"Modelled on {machine.name}, {machine.ranks_per_node} to a node; figures are for the busiest rank."
    return f"{heading}\n\n{table(rows)}{''.join(notes)}"


def execute(options: argparse.Namespace) -> Report:
    runs = [_dry_run(options, ranks) for ranks in sorted({ranks for counts in options.ranks for ranks in counts})]
    if options.plot:
        from distgemm.cli.plot import draw

        draw(runs, options.plot)
    largest = runs[-1]
    if len(runs) > 1:
        return Report({**_facts(largest), "scaling": [_facts(run) for run in runs]}, _scaling_table(runs))
    bound = f"lower bound  {format_bytes(largest.lower_bound_bytes)} received, if each operand is stored once"
    return Report(_facts(largest), largest.explain(ranks_shown=8).replace("\nkernel ", f"\n{bound}\nkernel ", 1))
