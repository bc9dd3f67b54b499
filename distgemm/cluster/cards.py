"""The table of GPUs. A new card is one row."""

import re
from typing import NamedTuple


class Peaks(NamedTuple):
    """A data sheet's dense GEMM rates, in TFLOP/s or TOP/s. 0 stands for a type that the card lacks."""

    float64: float
    float32: float
    tf32: float
    float16: float
    fp8: float
    int8: float


class Node(NamedTuple):
    """The usual node around a card. Bandwidths are for one card and direction, in GB/s."""

    cards: int
    link_microseconds: float
    link_bandwidth: float  # what NCCL reaches
    switch_bandwidth: float  # of an all-reduce that the switch sums itself
    network_bandwidth: float  # as rated


# Links are fitted to published runs of nccl-tests, except NVLink 2, which is scaled from its rating.
_PCIE = Node(8, 4.5, 26, 0, 12.5)
_NVLINK_2 = Node(8, 6.5, 125, 0, 6.25)
_NVLINK_3 = Node(8, 6.5, 240, 0, 25)
_NVLINK_4 = Node(8, 4.5, 390, 310, 50)
_NVLINK_4_MESH = Node(4, 4.5, 390, 0, 25)
_NVLINK_5 = Node(8, 6.5, 740, 510, 50)


class CardSpec(NamedTuple):
    """A model of GPU, as plain data."""

    name: str  # words of the name that the device reports
    version: tuple[int, int]  # the compute capability
    sm_count: int
    clock_ghz: float  # the boost clock
    operations_per_sm_cycle: int  # on the tensor cores, in dense float16 with float16 sums
    peaks: Peaks
    memory_gb: float
    memory_bandwidth: float  # as rated, in GB/s
    node: Node = _PCIE
    preset: str = ""  # its name for --machine

    @property
    def is_hopper(self) -> bool:
        """Whether it has warpgroup instructions, and cuBLASLt's fp8 scales for blocks of 128."""
        return self.version == (9, 0)

    @property
    def peak_tflops(self) -> float:
        return self.operations_per_sm_cycle * self.sm_count * self.clock_ghz / 1000


_AMPERE, _HOPPER = Peaks(19.5, 19.5, 156, 312, 0, 624), Peaks(67, 67, 495, 989, 1979, 1979)
# The first card of each compute capability is its typical one.
CARDS = (
    CardSpec("V100", (7, 0), 80, 1.53, 1024, Peaks(7.8, 15.7, 0, 125, 0, 0), 32, 900, _NVLINK_2, "v100"),
    CardSpec("Jetson AGX Xavier", (7, 2), 8, 1.377, 1024, Peaks(0.044, 1.4, 0, 11, 0, 22), 32, 137),
    CardSpec("T4", (7, 5), 40, 1.59, 1024, Peaks(0.25, 8.1, 0, 65, 0, 130), 16, 320),
    CardSpec("A100", (8, 0), 108, 1.41, 2048, _AMPERE, 80, 2039, _NVLINK_3, "a100"),
    CardSpec("A100 40GB", (8, 0), 108, 1.41, 2048, _AMPERE, 40, 1555, _NVLINK_3),
    CardSpec("A40", (8, 6), 84, 1.74, 1024, Peaks(0.58, 37.4, 75, 150, 0, 299), 48, 696),
    CardSpec("Jetson AGX Orin", (8, 7), 16, 1.3, 2048, Peaks(0.083, 5.3, 21, 43, 0, 85), 64, 205),
    CardSpec("L40", (8, 9), 142, 2.49, 1024, Peaks(1.41, 90.5, 90.5, 181, 362, 362), 48, 864),
    CardSpec("L40S", (8, 9), 142, 2.52, 1024, Peaks(1.43, 91.6, 183, 362, 733, 733), 48, 864, _PCIE, "l40s"),
    CardSpec("GeForce RTX 4090", (8, 9), 128, 2.52, 1024, Peaks(1.29, 82.6, 82.6, 165, 330, 661), 24, 1008),
    CardSpec("H100", (9, 0), 132, 1.83, 4096, _HOPPER, 80, 3350, _NVLINK_4, "h100"),
    CardSpec("H100 PCIe", (9, 0), 114, 1.62, 4096, Peaks(51, 51, 378, 756, 1513, 1513), 80, 2000),
    CardSpec("H200", (9, 0), 132, 1.83, 4096, _HOPPER, 141, 4800, _NVLINK_4, "h200"),
    CardSpec("GH200", (9, 0), 132, 1.83, 4096, _HOPPER, 96, 4000, _NVLINK_4_MESH, "gh200"),
    CardSpec("B200", (10, 0), 148, 1.86, 8192, Peaks(37, 75, 1100, 2250, 4500, 4500), 180, 7700, _NVLINK_5, "b200"),
    CardSpec("Jetson AGX Thor", (11, 0), 20, 1.57, 8192, Peaks(0.126, 8, 128, 257, 517, 517), 128, 273),
    CardSpec("GeForce RTX 5090", (12, 0), 170, 2.407, 1024, Peaks(1.64, 105, 105, 210, 419, 838), 32, 1792),
)
PRESETS = {card.preset: card for card in CARDS if card.preset}
H100 = PRESETS["h100"]
_FAST_FLOAT64 = 4  # a card whose float64 is at most this many times slower than its float32 is built for it
_STACKED_MEMORY_BITS = 4096  # only cards with so wide a bus come on boards with NVLink


class DeviceFacts(NamedTuple):
    """What a GPU reports about itself."""

    name: str
    version: tuple[int, int]
    sm_count: int
    clock_ghz: float
    memory_bytes: int
    memory_clock_ghz: float
    memory_bus_bits: int
    float64_slowdown: int  # beside float32


def typical_card(version: tuple[int, int]) -> CardSpec:
    """A card of this compute capability, with the figures of the nearest generation that the table has."""
    if earlier := [card for card in CARDS if card.version <= version]:
        return max(earlier, key=lambda card: card.version)._replace(version=version)
    return CARDS[0]._replace(version=version, operations_per_sm_cycle=0, peaks=CARDS[0].peaks._replace(float16=0))


def card_of(device: DeviceFacts) -> CardSpec:
    """The device's row, or else one that is made from its attributes. Name, clock and memory are its own."""
    words = _words(device.name)
    alike = (card for card in CARDS if (card.version, card.sm_count) == (device.version, device.sm_count))
    rows = [card for card in alike if _words(card.name) <= words]
    card = max(rows, key=lambda card: len(card.name)) if rows else _estimated(device)
    node = _PCIE if words & {"PCIE", "NVL"} else card.node
    return card._replace(name=device.name, clock_ghz=device.clock_ghz, memory_gb=device.memory_bytes / 1e9, node=node)


def _estimated(device: DeviceFacts) -> CardSpec:
    """Its generation's typical card, scaled by SMs and clock."""
    card = typical_card(device.version)
    scale = device.sm_count * (device.clock_ghz or card.clock_ghz) / (card.sm_count * card.clock_ghz)
    peaks = Peaks(*(scale * peak for peak in card.peaks))
    if device.float64_slowdown > _FAST_FLOAT64:
        peaks = peaks._replace(float64=peaks.float32 / device.float64_slowdown)
    bandwidth = 2 * device.memory_clock_ghz * device.memory_bus_bits / 8 or card.memory_bandwidth
    node = card.node if device.memory_bus_bits >= _STACKED_MEMORY_BITS else _PCIE
    return card._replace(sm_count=device.sm_count, peaks=peaks, memory_bandwidth=bandwidth, node=node, preset="")


def _words(name: str) -> set[str]:
    return set(re.findall(r"[A-Z0-9]+", name.upper()))
