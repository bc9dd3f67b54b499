"""What the current GPU is."""

from functools import cache
from typing import NamedTuple

from cupy.cuda import runtime

from distgemm.cluster.capabilities import TensorCoreCapabilities
from distgemm.cluster.machine import H100_NODES, Machine

_CLOCK_RATE_KHZ = 13  # cudaDevAttrClockRate


class Card(NamedTuple):
    device: int
    name: str
    uuid: str
    version: tuple[int, int]
    sm_count: int
    capabilities: TensorCoreCapabilities

    @property
    def machine(self) -> Machine:
        """An H100's rates, scaled by the cards' peaks. `distgemm info --save` measures the real ones."""
        h100 = TensorCoreCapabilities.for_compute_capability(9, 0).peak_tflops
        factor = 1 if self.version == (9, 0) else max(self.capabilities.peak_tflops / h100, 0.01)
        return H100_NODES.scaled(f"{self.name} (nominal rates)", factor)


def current_card() -> Card:
    return _card(runtime.getDevice())


@cache
def _card(device: int) -> Card:
    facts = runtime.getDeviceProperties(device)
    version, sm_count = (facts["major"], facts["minor"]), facts["multiProcessorCount"]
    clock_ghz = runtime.deviceGetAttribute(_CLOCK_RATE_KHZ, device) / 1e6
    capabilities = TensorCoreCapabilities.for_compute_capability(*version, sm_count=sm_count, clock_ghz=clock_ghz)
    # CuPy cuts the UUID at a zero byte, so the bus address helps to tell cards apart.
    uuid = f"{bytes(facts['uuid'])[:16].hex()}@{runtime.deviceGetPCIBusId(device)}"
    return Card(device, facts["name"].decode(), uuid, version, sm_count, capabilities)
