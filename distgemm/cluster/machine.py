"""The machine model on which schedules are priced, and its file format."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

from distgemm.atomic_files import write_atomically
from distgemm.cluster.cards import H100, CardSpec, typical_card
from distgemm.errors import ArgumentError

FORMAT, FORMAT_VERSION = "distgemm-machine", 1
_LONGEST_FILE = 1 << 20  # an array's file, named by mistake, is not read to its end


@dataclass(frozen=True)
class Machine:
    """The rates of a cluster. Figures are for one rank, in seconds, bytes and real floating-point operations."""

    name: str
    backend: str
    gemm_rates: Mapping[str, float]
    memory_bytes: float
    memory_bandwidth: float  # read plus written
    operation_latency: float  # the least time that any operation takes
    link_latency: float  # inside a node
    link_bandwidth: float
    network_latency: float  # between nodes
    network_bandwidth: float
    host_bandwidth: float  # between a caller's host array and the device
    ranks_per_node: int
    card: CardSpec | None = None  # None on the CPU. A machine file does not store it.

    @property
    def has_device(self) -> bool:
        """Whether products run outside host memory, with queues that work side by side."""
        return self.backend == "cuda"

    def scaled(self, name: str, gemm_factor: float) -> "Machine":
        rates = {key: rate * gemm_factor for key, rate in self.gemm_rates.items()}
        return replace(self, name=name, gemm_rates=rates)

    @property
    def entries(self) -> dict[str, Any]:
        """What a machine file stores."""
        return {name: getattr(self, name) for name in _FILE_ENTRIES}

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": FORMAT_VERSION, **self.entries}, indent=2) + "\n"


_FILE_ENTRIES = tuple(field.name for field in fields(Machine) if field.name != "card")


# GEMM and memory rates are those of an H100 at 8192³. Link figures are nominal: NVLink 4 and 400 Gb/s.
H100_NODES = Machine(
    name="H100, 8 to a node (nominal links)",
    backend="cuda",
    gemm_rates={
        "float64": 57e12,
        "float32": 51e12,
        "complex128": 51e12,
        "complex64": 55e12,
        "tf32": 388e12,
        "float16": 740e12,
        "fp8": 1350e12,
        "int8": 1380e12,
    },
    memory_bytes=80e9,
    memory_bandwidth=2.98e12,
    operation_latency=8e-6,
    link_latency=10e-6,
    link_bandwidth=300e9,
    network_latency=20e-6,
    network_bandwidth=45e9,
    host_bandwidth=27e9,
    ranks_per_node=8,
    card=H100,
)
CPU_CORES = Machine(
    name="one CPU core a rank (nominal)",
    backend="cpu",
    gemm_rates={key: 50e9 if key in ("float64", "complex128", "int8") else 100e9 for key in H100_NODES.gemm_rates},
    memory_bytes=4e9,
    memory_bandwidth=16e9,
    operation_latency=5e-6,
    link_latency=20e-6,
    link_bandwidth=5e9,
    network_latency=25e-6,
    network_bandwidth=1e9,
    host_bandwidth=8e9,
    ranks_per_node=64,
)


def nominal_machine(backend: str) -> Machine:
    return CPU_CORES if backend == "cpu" else H100_NODES


@cache
def machine_of(card: CardSpec) -> Machine:
    """A card's nominal rates: an H100's, scaled by the two peaks. `distgemm info --save` measures the real ones."""
    factor = 1 if card.version == H100.version else max(card.peak_tflops / H100.peak_tflops, 0.01)
    return replace(H100_NODES.scaled(f"{card.name} (nominal rates)", factor), card=card)


def save_machine(machine: Machine, path: Path) -> None:
    """Writes a machine file, so that a reader never sees a part. A link is followed, and the permissions stay."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device is written to, never replaced
            path.write_text(machine.to_json())
        else:
            write_atomically(Path(os.path.realpath(path)), machine.to_json().encode())
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None


def load_machine(path: str | PathLike[str]) -> Machine:
    remedy = "write one with `distgemm info --save FILE`"
    try:
        with Path(path).open("rb") as file:
            content = json.loads(file.read(_LONGEST_FILE))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise ArgumentError(f"cannot read the machine file {path}: {error}; {remedy}") from None
    if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
        raise ArgumentError(f"{path} is not a machine file; {remedy}")
    if (version := content.pop("version", None)) != FORMAT_VERSION:
        raise ArgumentError(f"{path} has format version {version}, and this release reads {FORMAT_VERSION}")
    if odd := set(content) ^ set(_FILE_ENTRIES):
        raise ArgumentError(f"{path} has missing or unknown entries: {', '.join(sorted(odd))}; {remedy}")

    rates = content["gemm_rates"]
    if not isinstance(rates, dict) or not set(rates) >= set(H100_NODES.gemm_rates):
        raise ArgumentError(f"{path}: gemm_rates needs {', '.join(H100_NODES.gemm_rates)}; {remedy}")
    if content["backend"] not in ("cuda", "cpu"):
        raise ArgumentError(f"{path}: backend is {content['backend']!r}; use 'cuda' or 'cpu'")
    if not isinstance(content["name"], str):
        raise ArgumentError(f"{path}: name is {content['name']!r}, but must be a text")
    figures = [(key, value) for key, value in content.items() if key not in ("name", "backend", "gemm_rates")]
    for key, value in (*figures, *rates.items()):
        if not _is_positive(value):
            raise ArgumentError(f"{path}: {key} is {value!r}, but must be a positive number")
    card = _card_named(content["name"]) if content["backend"] == "cuda" else None
    return Machine(**{**content, "ranks_per_node": math.ceil(content["ranks_per_node"])}, card=card)


def _card_named(name: str) -> CardSpec:
    """The card of a machine file, whose name has the compute capability if `info` wrote it. Else an H100."""
    match = re.search(r"compute capability (\d{1,2})\.(\d)", name)
    return typical_card((int(match[1]), int(match[2]))) if match else H100


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-30 < value < 1e30
