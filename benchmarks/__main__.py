"""Runs rows of the benchmark, each beside its peer, and verifies the results."""

import argparse
import importlib
import json
import sys
import time
import traceback
from dataclasses import asdict
from pathlib import Path

from distgemm.model.quantities import format_seconds
from distgemm.runtime.launcher import is_first_rank

GPU_GROUPS = {
    "large": ("square", "narrow", "autotune"),
    "shapes": ("call", "small", "spectral", "baryon", "elemental", "odd"),
    "sweep": ("sweep",),
    "host": ("host", "streaming"),
    "paced": ("gather-gemm", "gemm-scatter", "auto-paced"),
}
GROUPS = {**GPU_GROUPS, "cpu": ("cpu", "pdgemm", "auto-cpu")}


def main():
    modules = {row: module for module, rows in GROUPS.items() for row in rows}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"default: all GPU rows. Out of: {', '.join(modules)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure here")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(modules):
        parser.error(f"no such rows: {', '.join(unknown)}")

    rows, failed = [], False
    for name in options.rows or [row for rows in GPU_GROUPS.values() for row in rows]:
        start = time.monotonic()
        try:
            for row in importlib.import_module(f"benchmarks.{modules[name]}").ROWS[name]():
                rows.append(asdict(row))
                if is_first_rank():
                    verdict = "met" if row.ratio >= row.target else "MISSED"
                    times = f"{format_seconds(row.seconds)} / {row.peer} {format_seconds(row.peer_seconds)}"
                    print(f"{row.name}: {row.problem}: {times} = {row.ratio:.3f}x, {verdict}", flush=True)
        except Exception:
            traceback.print_exc()
            failed = True
        if is_first_rank():
            print(f"({name} took {time.monotonic() - start:.0f} s)", file=sys.stderr)
        if options.json and is_first_rank():
            options.json.write_text(json.dumps(rows, indent=1))
    return int(failed)


sys.exit(main())
