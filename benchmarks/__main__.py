"""Runs rows of the benchmark, each beside its peer, and verifies the results."""

import argparse
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import traceback
from dataclasses import asdict
from pathlib import Path

from benchmarks import report
from benchmarks.harness import Row, Unavailable
from distgemm.cluster.launcher import is_first_rank
from distgemm.quantities import format_seconds
from distgemm.runtime.selection import visible_gpus

# By section of the manual's page, then by module.
SECTIONS = {
    "cpu": {
        "cpu": ("cpu", "pdgemm", "auto-cpu", "tune-cpu", "basis-cpu", "replicas", "syrk-cpu", "grouped-cpu"),
        "arrays": ("arrays",),
        "lu_cpu": ("lu-cpu",),
        "planning": ("cube", "planning"),
        "c_call": ("c-call",),
    },
    "gpu": {
        "programs": ("new-shape", "trailing", "basis", "tokens", "host-small", "graph", "called-once"),
        "large": ("square", "narrow", "autotune", "emulated"),
        "shapes": ("call", "small", "spectral", "baryon", "elemental", "odd"),
        "default": ("default", "large-int8", "block-scales"),
        "grouped": ("stacks", "ragged-small", "ragged-mid", "ragged-large", "experts"),
        "kernels": ("mid", "skinny", "syrk"),
        "first_calls": ("first-small", "first-call"),
        "contractions": ("einsum",),
        "host": ("host", "streaming"),
        "paced": ("gather-gemm", "gemm-scatter", "auto-paced"),
        "sweep": ("sweep",),
    },
}
PLACES = {
    row: (section, module) for section, modules in SECTIONS.items() for module, rows in modules.items() for row in rows
}


def hardware(section):
    if section == "cpu":
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        return f"{os.cpu_count()} cores of an {model[1] if model else 'unnamed CPU'}"
    import torch
    from nvmath.bindings import cublasLt

    version = ".".join(str(cublasLt.get_version() // unit % 100) for unit in (10000, 100))
    software = f"cuBLAS {version}, PyTorch {torch.__version__}"
    return f"one {torch.cuda.get_device_name()} with {software} and {os.cpu_count()} host cores"


def on_two_ranks(name):
    with tempfile.NamedTemporaryFile("r") as file:
        command = ["mpirun", "-n", "2", sys.executable, "-m", "benchmarks", name, "--on-ranks", "--json", file.name]
        subprocess.run(command, check=True, env=dict(os.environ))
        return [Row(**row) for row in json.load(file)["cpu"]["rows"]]


def here(name):
    for row in importlib.import_module(f"benchmarks.{PLACES[name][1]}").ROWS[name]():
        if is_first_rank():
            times = f"{format_seconds(row.seconds)} / {row.peer} {format_seconds(row.peer_seconds)}"
            print(
                f"{name}: {row.problem}: {times} = {row.ratio:.3f}x, {'met' if row.ratio >= row.target else 'MISSED'}",
                flush=True,
            )
        yield row


def measure(names, on_ranks):
    results, failed = {}, False
    for name in names:
        section, module = PLACES[name]
        rows = results.setdefault(section, {"hardware": hardware(section), "rows": []})["rows"]
        try:
            rows += map(asdict, on_two_ranks(name) if module == "cpu" and not on_ranks else here(name))
        except Unavailable as reason:
            print(f"{name} is skipped: {reason}", file=sys.stderr)
        except Exception:
            traceback.print_exc()
            failed = True
    return results, failed


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "rows", nargs="*", help=f"default: all that this machine can run. cpu-rows, gpu-rows, or {', '.join(PLACES)}"
    )
    parser.add_argument(
        "--write", type=Path, metavar="PAGE", help="rewrite the tables and the plot of docs/performance.md"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure here")
    parser.add_argument("--load", type=Path, metavar="FILE", help="take the figures from such a file, and run nothing")
    parser.add_argument("--on-ranks", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    asked = options.rows or ["cpu-rows", *["gpu-rows"] * bool(visible_gpus())]
    if unknown := set(asked) - {*PLACES, "cpu-rows", "gpu-rows"}:
        parser.error(f"no such rows: {', '.join(unknown)}")

    names = [name for name, (section, _) in PLACES.items() if name in asked or f"{section}-rows" in asked]
    results, failed = (
        (json.loads(options.load.read_text()), False) if options.load else measure(names, options.on_ranks)
    )
    if options.json and is_first_rank():
        options.json.write_text(json.dumps(results, indent=1))
    for section, found in results.items() if options.write else ():
        report.write(options.write, section, found["hardware"], [Row(**row) for row in found["rows"]])
    return int(failed)


sys.exit(main())
