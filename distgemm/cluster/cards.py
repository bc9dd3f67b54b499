"""The table of GPUs. A new card is one row."""

from typing import NamedTuple


class CardSpec(NamedTuple):
    """A model of GPU, as plain data."""

    name: str
    version: tuple[int, int]  # the compute capability
    sm_count: int
    clock_ghz: float  # the boost clock
    operations_per_sm_cycle: int  # on the tensor cores, in dense float16 with float16 sums

    @property
    def peak_tflops(self) -> float:
        return self.operations_per_sm_cycle * self.sm_count * self.clock_ghz / 1000


# The first card of each compute capability is its typical one.
CARDS = (
    CardSpec("V100", (7, 0), 80, 1.53, 1024),
    CardSpec("Jetson AGX Xavier", (7, 2), 8, 1.377, 1024),
    CardSpec("T4", (7, 5), 40, 1.59, 1024),
    CardSpec("A100", (8, 0), 108, 1.41, 2048),
    CardSpec("A40", (8, 6), 84, 1.74, 1024),
    CardSpec("Jetson AGX Orin", (8, 7), 16, 1.3, 2048),
    CardSpec("L40", (8, 9), 142, 2.49, 1024),
    CardSpec("H100", (9, 0), 132, 1.83, 4096),
    CardSpec("B200", (10, 0), 148, 1.86, 8192),
    CardSpec("Jetson AGX Thor", (11, 0), 20, 1.57, 8192),
    CardSpec("GeForce RTX 5090", (12, 0), 170, 2.407, 1024),
)


def typical_card(version: tuple[int, int]) -> CardSpec:
    """A card of this compute capability, with the figures of the nearest generation that the table has."""
    if earlier := [card for card in CARDS if card.version <= version]:
        return max(earlier, key=lambda card: card.version)._replace(version=version)
    return CARDS[0]._replace(version=version, operations_per_sm_cycle=0)


H100 = typical_card((9, 0))
