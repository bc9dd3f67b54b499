"""The GPU that this process uses."""

from functools import cache
from typing import NamedTuple

from cupy.cuda import runtime

from distgemm.cluster.capabilities import TensorCoreCapabilities, capabilities_of
from distgemm.cluster.cards import CardSpec, DeviceFacts, card_of

_CLOCK_RATE_KHZ = 13  # cudaDevAttrClockRate
_MEMORY_CLOCK_KHZ = 36  # cudaDevAttrMemoryClockRate
_MEMORY_BUS_BITS = 37  # cudaDevAttrGlobalMemoryBusWidth
_FLOAT64_SLOWDOWN = 87  # cudaDevAttrSingleToDoublePrecisionPerfRatio


class Card(NamedTuple):
    """One GPU of this node. Its `spec` is its row of the table, or is made from what the device reports."""

    device: int
    uuid: str
    spec: CardSpec

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def version(self) -> tuple[int, int]:
        return self.spec.version

    @property
    def sm_count(self) -> int:
        return self.spec.sm_count

    @property
    def capabilities(self) -> TensorCoreCapabilities:
        return capabilities_of(self.spec)


def current_card() -> Card:
    return _card(runtime.getDevice())


@cache
def _card(device: int) -> Card:
    facts = runtime.getDeviceProperties(device)
    reported = DeviceFacts(
        name=facts["name"].decode(),
        version=(facts["major"], facts["minor"]),
        sm_count=facts["multiProcessorCount"],
        clock_ghz=runtime.deviceGetAttribute(_CLOCK_RATE_KHZ, device) / 1e6,
        memory_bytes=facts["totalGlobalMem"],
        memory_clock_ghz=runtime.deviceGetAttribute(_MEMORY_CLOCK_KHZ, device) / 1e6,
        memory_bus_bits=runtime.deviceGetAttribute(_MEMORY_BUS_BITS, device),
        float64_slowdown=runtime.deviceGetAttribute(_FLOAT64_SLOWDOWN, device),
    )
    # CuPy cuts the UUID at a zero byte, so the bus address helps to tell cards apart.
    uuid = f"{bytes(facts['uuid'])[:16].hex()}@{runtime.deviceGetPCIBusId(device)}"
    return Card(device, uuid, card_of(reported))
