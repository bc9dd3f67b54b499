"""Shows versions, the ranks' GPUs and their capabilities, measures the machine, and names faults of the set-up."""

import argparse
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from distgemm.cli import flags
from distgemm.cli.report import Report, table
from distgemm.cluster.cublas_bugs import BUGS, Bug
from distgemm.cluster.launcher import load_mpi
from distgemm.cluster.machine import Machine, save_machine
from distgemm.cluster.topology import format_list
from distgemm.diagnostics.calibration import measure_machine
from distgemm.diagnostics.findings import Finding, Request, diagnose
from distgemm.diagnostics.inspection import RankSetup, inspect_rank
from distgemm.errors import DistGemmError
from distgemm.quantities import format_bytes, format_seconds
from distgemm.runtime.context import Context
from distgemm.runtime.resources import Resources


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the measured model, for --machine")
    flags.add_context_flags(parser)


def _library_versions() -> dict[str, str]:
    versions = {}
    if lt := sys.modules.get("nvmath.bindings.cublasLt"):
        versions["cuBLASLt"] = str(lt.get_version())
    if nccl := sys.modules.get("nccl.bindings.nccl"):
        versions["NCCL"] = str(nccl.get_version())
    return versions


def _model_rows(machine: Machine, unmeasured: list[str]) -> list[tuple[str, str]]:
    rows = [
        ("GEMM, TFLOP/s", ", ".join(f"{key} {rate / 1e12:.3g}" for key, rate in machine.gemm_rates.items())),
        ("memory", f"{format_bytes(machine.memory_bytes)} a rank, {machine.memory_bandwidth / 1e9:.4g} GB/s"),
    ]
    if machine.has_device:
        rows.append(("host to GPU", f"{machine.host_bandwidth / 1e9:.3g} GB/s"))
    for name, label in (("link", "inside a node"), ("network", "between nodes")):
        latency, bandwidth = getattr(machine, f"{name}_latency"), getattr(machine, f"{name}_bandwidth")
        nominal = " (nominal: this job has no such link)" * (name in unmeasured)
        rows.append((label, f"{format_seconds(latency)}, {bandwidth / 1e9:.3g} GB/s{nominal}"))
    if machine.uses_nccl:
        switch = f"; the switch sums {machine.switch_bandwidth / 1e9:.3g} GB/s" * bool(machine.switch_bandwidth)
        nominal = " (nominal)" * ("link" in unmeasured)
        rows.append(("NCCL", f"{format_seconds(machine.transfer_overhead)} to queue a transfer{switch}{nominal}"))
    return rows


def _place(rank: int, setup: RankSetup, device: int | None, engine: str) -> dict[str, Any]:
    visible = [gpu.uuid for gpu in setup.gpus]
    where = {"node": setup.node, "cpus": format_list(setup.cpus), "visible_gpus": visible}
    return {"rank": rank, **where, "device": device, "engine": engine}


def _place_row(place: dict[str, Any]) -> tuple[str, str]:
    # A bound rank's GPU is always number 0, so the start of its UUID is shown, as nvidia-smi -L prints it.
    uuid = "" if place["device"] is None else f" (GPU-{place['visible_gpus'][place['device']][:8]})"
    return f"rank {place['rank']}", f"{place['node']}, CPUs {place['cpus']}, {place['engine']}{uuid}"


def _finding_rows(findings: list[Finding]) -> list[tuple[str, str]]:
    return [row for each in findings for row in (("problem", each.problem), ("  remedy", each.remedy))]


def _bug_rows(bug: Bug) -> list[tuple[str, str]]:
    return [("cuBLAS bug", f"{bug.problem} (NVIDIA's {bug.id})"), ("  avoided", bug.avoidance), ("  fix", bug.remedy)]


def _bug_facts(bug: Bug) -> dict[str, str]:
    return {"id": bug.id, "problem": bug.problem, "avoidance": bug.avoidance, "remedy": bug.remedy}


def _request(options: argparse.Namespace) -> Request:
    backend, transport = (
        os.environ.get(f"DISTGEMM_{name.upper()}", given).lower() if given == "auto" else given
        for name, given in (("backend", options.backend), ("transport", options.transport))
    )
    return Request(backend, transport, options.device)


def execute(options: argparse.Namespace) -> Report:
    """The set-up is inspected without a GPU, so that it can explain a context that does not open."""
    with Context(backend="cpu", transport="mpi", timeout=options.timeout) as plain:
        setups = Resources(plain).team.allgather_checked(inspect_rank, "the survey of the set-up")
    findings = diagnose(setups, _request(options))
    try:
        with flags.open_context(options) as context:
            return _report(context, options.save, setups, findings)
    except DistGemmError as error:
        if findings:
            error.args = (f"{error}\n{table(_finding_rows(findings))}",)
        raise


def _report(context: Context, file: Path | None, setups: list[RankSetup], findings: list[Finding]) -> Report:
    resources = Resources(context)
    team, engine = resources.team, resources.engine
    machine, unmeasured = measure_machine(context)

    team.allgather_checked(lambda: save_machine(machine, file) if file and team.rank == 0 else None)
    bug_ids = team.allgather_checked(lambda: [bug.id for bug in getattr(engine, "cublas_bugs", ())])
    bugs = [bug for bug in BUGS if any(bug.id in ids for ids in bug_ids)]
    places = team.allgather_checked(lambda: _place(team.rank, setups[team.rank], engine.device, engine.description))
    mpi, versions, capabilities = load_mpi(), setups[0].versions | _library_versions(), asdict(engine.capabilities)
    vendor = "{} {}.{}.{}".format(mpi.get_vendor()[0], *mpi.get_vendor()[1]) if mpi else "none"
    supported = [name.removesuffix("_supported") for name, value in capabilities.items() if value is True]
    peak = f"; peak {engine.capabilities.peak_tflops:.0f} TFLOP/s in float16" * bool(supported)
    rows = [
        ("versions", ", ".join(f"{name} {version}" for name, version in versions.items())),
        ("MPI", vendor),
        ("back end", f"{context.backend}, over {context.transport}"),
        *map(_place_row, places),
        ("tensor cores", (", ".join(supported) or "none") + peak),
        *_model_rows(machine, unmeasured),
        *(row for bug in bugs for row in _bug_rows(bug)),
        *(_finding_rows(findings) or [("problems", "none found")]),
    ]
    facts = {"backend": context.backend, "transport": context.transport, "ranks": context.size, "mpi": vendor}
    more = {"capabilities": capabilities, "versions": versions, "placement": places, "machine": machine.entries}
    problems = [each._asdict() for each in findings]
    notes = {"unmeasured": unmeasured, "problems": problems, "cublas_bugs": [*map(_bug_facts, bugs)]}
    return Report({**facts, **more, **notes}, table(rows))
