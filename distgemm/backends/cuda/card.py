"""The GPU that this process uses."""

from functools import cache
from typing import NamedTuple

from cupy.cuda import runtime

from distgemm.cluster.capabilities import TensorCoreCapabilities, capabilities_of
from distgemm.cluster.cards import CardSpec, typical_card

_CLOCK_RATE_KHZ = 13  # cudaDevAttrClockRate


class Card(NamedTuple):
    """One GPU of this node. Its `spec` has the figures that the device itself reports."""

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
    spec = typical_card((facts["major"], facts["minor"]))._replace(
        name=facts["name"].decode(),
        sm_count=facts["multiProcessorCount"],
        clock_ghz=runtime.deviceGetAttribute(_CLOCK_RATE_KHZ, device) / 1e6,
    )
    # CuPy cuts the UUID at a zero byte, so the bus address helps to tell cards apart.
    uuid = f"{bytes(facts['uuid'])[:16].hex()}@{runtime.deviceGetPCIBusId(device)}"
    return Card(device, uuid, spec)
