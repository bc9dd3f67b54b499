"""A node's cores and memory, and which of them lie near a GPU, as Linux describes them."""

import re
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

Cpus = frozenset[int]  # hardware threads, by Linux's numbers
_SYS = Path("/sys")


def parse_list(text: str) -> Cpus:
    """Such as "0-3,8"."""
    runs = re.findall(r"(\d+)(?:-(\d+))?", text)
    return frozenset(number for first, last in runs for number in range(int(first), int(last or first) + 1))


def format_list(numbers: Iterable[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _read(path: Path) -> str:
    """Containers and virtual machines leave parts of /sys out."""
    try:
        return path.read_text()
    except OSError:
        return ""


def cpus_near(bus: str, root: Path = _SYS) -> Cpus:
    """Empty where Linux does not say."""
    return parse_list(_read(root / "bus/pci/devices" / bus / "local_cpulist"))


def _domains(root: Path) -> dict[int, Cpus]:
    nodes = root / "devices/system/node"
    return {node: parse_list(_read(nodes / f"node{node}/cpulist")) for node in parse_list(_read(nodes / "online"))}


def cores_of(cpus: Cpus, root: Path = _SYS) -> list[Cpus]:
    """The threads of each physical core, with the cores of a NUMA domain next to each other."""
    siblings = {
        cpus & parse_list(_read(root / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")) | {cpu}
        for cpu in cpus
    }
    domain = {cpu: node for node, members in _domains(root).items() for cpu in members}
    return sorted(siblings, key=lambda core: (domain.get(min(core), 0), min(core)))


def memory_near(cpus: Cpus, root: Path = _SYS) -> int | None:
    """The NUMA domain that has all of `cpus`, if it has memory too."""
    with_memory = parse_list(_read(root / "devices/system/node/has_memory"))
    return next((node for node, members in _domains(root).items() if cpus <= members and node in with_memory), None)


def installed_gpus(root: Path = _SYS) -> int:
    """NVIDIA's cards on the PCI bus, which show whether or not a driver does."""
    devices = (root / "bus/pci/devices").glob("*")
    return sum(_read(at / "vendor").strip() == "0x10de" and _read(at / "class").startswith("0x03") for at in devices)
