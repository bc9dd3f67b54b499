"""What the tensor cores of each GPU generation can do."""

from dataclasses import dataclass, replace

from distgemm.cluster.cards import CardSpec, typical_card
from distgemm.layout.layouts import whole_number


@dataclass(frozen=True)
class TensorCoreCapabilities:
    """The types that a GPU's tensor cores take, as the CUDA Programming Guide lists them.

    `peak_tflops` is for dense float16.
    """

    wmma_supported: bool = False
    fp16_supported: bool = False
    bf16_supported: bool = False
    tf32_supported: bool = False
    fp64_supported: bool = False
    fp8_supported: bool = False
    int8_supported: bool = False
    int4_supported: bool = False
    sparsity_supported: bool = False
    transformer_engine_supported: bool = False
    max_wmma_m: int = 0
    max_wmma_n: int = 0
    max_wmma_k: int = 0
    peak_tflops: float = 0.0

    @classmethod
    def for_compute_capability(
        cls, major: int, minor: int, *, sm_count: int | None = None, clock_ghz: float | None = None
    ) -> "TensorCoreCapabilities":
        """The capabilities of a generation. Without an SM count and a clock, the peak is a typical card's."""
        version = whole_number(major, "major"), whole_number(minor, "minor")
        if version < (7, 0):
            return cls()
        card = typical_card(version)
        card = card._replace(sm_count=sm_count or card.sm_count, clock_ghz=clock_ghz or card.clock_ghz)
        return cls(
            wmma_supported=True,
            fp16_supported=True,
            bf16_supported=version >= (8, 0),
            tf32_supported=version >= (8, 0),
            fp64_supported=version in ((8, 0), (9, 0), (10, 0)),
            fp8_supported=version >= (8, 9),
            int8_supported=version >= (7, 2),
            int4_supported=(7, 5) <= version < (9, 0),
            sparsity_supported=version >= (8, 0),
            transformer_engine_supported=version >= (8, 9),
            # The float16 WMMA shapes are 16x16x16, 32x8x16 and 8x32x16 in every generation.
            max_wmma_m=32,
            max_wmma_n=32,
            max_wmma_k=16,
            peak_tflops=card.peak_tflops,
        )


def capabilities_of(card: CardSpec) -> TensorCoreCapabilities:
    generation = TensorCoreCapabilities.for_compute_capability(*card.version)
    return replace(generation, peak_tflops=card.peak_tflops)
