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
from distgemm.cluster.cards import H100, PRESETS, CardSpec, typical_card
from distgemm.errors import ArgumentError

FORMAT, FORMAT_VERSION = "distgemm-machine", 2
_LONGEST_FILE = 1 << 20  # an array's file, named by mistake, is not read to its end
_MAY_BE_ZERO = ("switch_bandwidth", "transfer_overhead")
# Measured on an H100: GEMMs of 8192³, a plain copy, and the host's time to queue a transfer on a non-blocking NCCL
# communicator. Other cards are taken to reach the same shares of their peaks.
_H100_RATES = {
    "float64": 57e12,
    "float32": 51e12,
    "complex128": 51e12,
    "complex64": 55e12,
    "tf32": 388e12,
    "float16": 740e12,
    "fp8": 1350e12,
    "int8": 1380e12,
}
_H100_MEMORY_BANDWIDTH = 2.98e12
_NCCL_OVERHEAD = 280e-6
NETWORK_EFFICIENCY = 0.95  # the share of a network card's rating that is payload
# Whose peak a type runs at, where the card has none of its own.
_STAND_INS = {
    "complex128": "float64",
    "complex64": "float32",
    "tf32": "float32",
    "float16": "float32",
    "fp8": "float16",
    "int8": "float32",
}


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
    transport: str = "mpi"  # whose collectives are modelled: "nccl" has rings and trees, and "mpi" direct messages
    switch_bandwidth: float = 0.0  # of an all-reduce that a node's switch sums itself; 0 if it cannot
    transfer_overhead: float = 0.0  # the host's time to queue one transfer
    card: CardSpec | None = None  # None on the CPU. A machine file stores neither this nor the next.
    emulates: bool = True  # whether a product may be emulated without being asked

    @property
    def has_device(self) -> bool:
        """Whether products run outside host memory, with queues that work side by side."""
        return self.backend == "cuda"

    @property
    def uses_nccl(self) -> bool:
        return self.transport == "nccl"

    def over_nccl(self) -> "Machine":
        return replace(self, transport="nccl", transfer_overhead=_NCCL_OVERHEAD)

    def scaled(self, name: str, gemm_factor: float) -> "Machine":
        rates = {key: rate * gemm_factor for key, rate in self.gemm_rates.items()}
        return replace(self, name=name, gemm_rates=rates)

    @property
    def entries(self) -> dict[str, Any]:
        """What a machine file stores."""
        return {name: getattr(self, name) for name in _FILE_ENTRIES}

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": FORMAT_VERSION, **self.entries}, indent=2) + "\n"


_FILE_ENTRIES = tuple(field.name for field in fields(Machine) if field.name not in ("card", "emulates"))


def emulates_by_default() -> bool:
    """What DISTGEMM_EMULATION says."""
    value = os.environ.get("DISTGEMM_EMULATION") or "auto"
    if value.lower() not in ("auto", "on", "off"):
        raise ArgumentError(f"DISTGEMM_EMULATION is {value!r}; use off, or auto or on, which mean the same")
    return value.lower() != "off"


@cache
def machine_of(card: CardSpec) -> Machine:
    """A card's nominal figures, before a transport is chosen. `distgemm info --save` measures the real ones."""
    return Machine(
        name=f"{card.name} (nominal rates)",
        backend="cuda",
        gemm_rates={key: _gemm_rate(card, key) for key in _H100_RATES},
        memory_bytes=card.memory_gb * 1e9,
        memory_bandwidth=_H100_MEMORY_BANDWIDTH * (card.memory_bandwidth / H100.memory_bandwidth),
        operation_latency=8e-6,
        link_latency=card.node.link_microseconds / 1e6,
        link_bandwidth=card.node.link_bandwidth * 1e9,
        network_latency=30e-6,
        network_bandwidth=card.node.network_bandwidth * 1e9 * NETWORK_EFFICIENCY,
        host_bandwidth=27e9,
        ranks_per_node=card.node.cards,
        switch_bandwidth=card.node.switch_bandwidth * 1e9,
        card=card,
    )


def _gemm_rate(card: CardSpec, key: str) -> float:
    own = key if key in card.peaks._fields else _STAND_INS[key]
    if not (peak := getattr(card.peaks, own)):
        return _gemm_rate(card, _STAND_INS[key])
    return _H100_RATES[key] * float(peak / getattr(H100.peaks, own))


def preset(name: str) -> Machine:
    """A cluster of the card's usual nodes, over NCCL."""
    return replace(machine_of(PRESETS[name]).over_nccl(), name=f"{PRESETS[name].name} (nominal rates and links)")


H100_NODES = preset("h100")
CPU_CORES = Machine(
    name="one CPU core a rank (nominal)",
    backend="cpu",
    gemm_rates={key: 50e9 if key in ("float64", "complex128", "int8") else 100e9 for key in _H100_RATES},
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


def find_machine(source: str | PathLike[str]) -> Machine:
    """The machine in a file, or else the preset of that name."""
    is_name = isinstance(source, str) and source.lower() in PRESETS
    if is_name and (os.path.isdir(source) or not os.path.lexists(source)):
        return preset(str(source).lower())
    return load_machine(source)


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
    presets = ", ".join(PRESETS)
    try:
        with Path(path).open("rb") as file:
            content = json.loads(file.read(_LONGEST_FILE))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise ArgumentError(
            f"cannot read the machine file {path}: {error}; {remedy}, or name one of {presets}"
        ) from None
    if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
        raise ArgumentError(f"{path} is not a machine file; {remedy}")
    if (version := content.pop("version", None)) not in (1, FORMAT_VERSION):
        raise ArgumentError(f"{path} has format version {version}, and this release reads 1 and {FORMAT_VERSION}")
    if version == 1:
        nominal = H100_NODES if content.get("backend") == "cuda" else CPU_CORES
        added = {"transport": nominal.transport, "transfer_overhead": nominal.transfer_overhead, "switch_bandwidth": 0}
        content = added | content
    if odd := set(content) ^ set(_FILE_ENTRIES):
        raise ArgumentError(f"{path} has missing or unknown entries: {', '.join(sorted(odd))}; {remedy}")

    rates = content["gemm_rates"]
    if not isinstance(rates, dict) or not set(rates) >= set(H100_NODES.gemm_rates):
        raise ArgumentError(f"{path}: gemm_rates needs {', '.join(H100_NODES.gemm_rates)}; {remedy}")
    if content["backend"] not in ("cuda", "cpu"):
        raise ArgumentError(f"{path}: backend is {content['backend']!r}; use 'cuda' or 'cpu'")
    if content["transport"] not in ("mpi", *["nccl"] * (content["backend"] == "cuda")):
        raise ArgumentError(f"{path}: transport is {content['transport']!r}; use 'mpi', or on a GPU 'nccl'")
    if not isinstance(content["name"], str):
        raise ArgumentError(f"{path}: name is {content['name']!r}, but must be a text")
    checked = "name", "backend", "transport", "gemm_rates"
    figures = [(key, value) for key, value in content.items() if key not in checked]
    for key, value in (*figures, *rates.items()):
        if not (_is_positive(value) or (key in _MAY_BE_ZERO and value == 0)):
            raise ArgumentError(f"{path}: {key} is {value!r}, but must be a positive number")
    card = _card_named(content["name"]) if content["backend"] == "cuda" else None
    return Machine(**{**content, "ranks_per_node": math.ceil(content["ranks_per_node"])}, card=card)


def _card_named(name: str) -> CardSpec:
    """The card of a machine file, whose name has the compute capability if `info` wrote it. Else an H100."""
    match = re.search(r"compute capability (\d{1,2})\.(\d)", name)
    return typical_card((int(match[1]), int(match[2]))) if match else H100


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-30 < value < 1e30
