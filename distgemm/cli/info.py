"""Shows versions, the ranks' GPUs and their capabilities, and measures the machine."""

import argparse
import platform
import sys
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from distgemm import __version__
from distgemm.cli import flags
from distgemm.cli.measure import measure
from distgemm.cli.report import Report, table
from distgemm.errors import ArgumentError
from distgemm.model.machine import Machine
from distgemm.model.quantities import format_bytes, format_seconds
from distgemm.runtime.launcher import load_mpi, node_name

_PACKAGES = ("numpy", "mpi4py", "ml_dtypes", "cupy-cuda12x", "cupy-cuda13x", "nvmath-python", "nccl4py")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the measured model, for --machine")
    flags.add_context_flags(parser)


def _versions() -> dict[str, str]:
    versions = {"distgemm": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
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
    return rows


def execute(options: argparse.Namespace) -> Report:
    with flags.open_context(options) as context:
        team, engine = context._dispatcher.team, context._dispatcher.engine
        machine, unmeasured = measure(context)

        def save() -> None:
            try:
                if options.save and team.rank == 0:
                    options.save.write_text(machine.to_json())
            except OSError as error:
                raise ArgumentError(f"cannot write {options.save}: {error.strerror}") from None

        team.share(save)
        places = team.share(
            lambda: {"rank": team.rank, "node": node_name(), "device": engine.device, "engine": engine.description}
        )
        mpi, versions, capabilities = load_mpi(), _versions(), asdict(engine.capabilities)
        vendor = "{} {}.{}.{}".format(mpi.get_vendor()[0], *mpi.get_vendor()[1]) if mpi else "none"
        supported = [name.removesuffix("_supported") for name, value in capabilities.items() if value is True]
        peak = f"; peak {engine.capabilities.peak_tflops:.0f} TFLOP/s in float16" * bool(supported)
        rows = [
            ("versions", ", ".join(f"{name} {version}" for name, version in versions.items())),
            ("MPI", vendor),
            ("back end", f"{context.backend}, over {context.transport}"),
            *((f"rank {place['rank']}", f"{place['node']}, {place['engine']}") for place in places),
            ("tensor cores", (", ".join(supported) or "none") + peak),
            *_model_rows(machine, unmeasured),
        ]
        facts = {"backend": context.backend, "transport": context.transport, "ranks": context.size, "mpi": vendor}
        more = {"capabilities": capabilities, "versions": versions, "placement": places, "machine": asdict(machine)}
        return Report({**facts, **more, "unmeasured": unmeasured}, table(rows))
